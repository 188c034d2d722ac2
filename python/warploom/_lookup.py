"""The arrays that a rule looks up while it is traced, and PyTorch's spelling of expressions."""

import operator
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from warploom import _core, expr
from warploom._frameworks import dtype_name
from warploom.expr import Expr

TRACED_ARRAYS: ContextVar[list[Any]] = ContextVar("traced_arrays")


def lookup(array: Any, *indices: Any) -> Expr:
    arrays = TRACED_ARRAYS.get(None)
    if arrays is None:
        raise TypeError(
            f"Expr: an operand is of type {type(array).__name__}; outside a rule, expected an Expr or a number"
        )
    number = next((i for i, known in enumerate(arrays) if known is array), len(arrays))
    arrays[number : number + 1] = [array]
    return Expr(_core.lookup(number, dtype_name(array.dtype), array.ndim, [expr.node_of(index) for index in indices]))


class _Indexed:
    """`array[i]`, on its way to `array[i][j]`."""

    def __init__(self, array: Any, indices: tuple[Any, ...] = ()) -> None:
        self.array, self.indices = array, indices

    def __getitem__(self, key: Any) -> Any:
        indices = (*self.indices, *(key if isinstance(key, tuple) else (key,)))
        return _Indexed(self.array, indices) if len(indices) < self.array.ndim else lookup(self.array, *indices)


def _clamp(x: Expr, min: Any = None, max: Any = None) -> Expr:
    raised = x if min is None else expr.maximum(x, min)
    return raised if max is None else expr.minimum(raised, max)


def _on_expressions(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: function(*(Expr(expr.node_of(x)) for x in operands))


_OPERATORS: dict[str, Callable[..., Any]] = {
    "div": operator.truediv, "floor_divide": operator.floordiv, "remainder": operator.mod,
    "and": operator.and_, "or": operator.or_, "logical_and": operator.and_, "logical_or": operator.or_,
    "logical_xor": operator.xor, "logical_not": operator.invert, "square": lambda x: x * x, "exp2": lambda x: 2.0**x,
    "log2": lambda x: expr.log(x) * 1.4426950408889634, "float": lambda x: x.to("float32"),
    "int": lambda x: x.to("int32"), "long": lambda x: x.to("int32"),
}  # fmt: skip
_AS_IN_PYTHON = "add sub mul truediv floordiv mod pow neg abs xor eq ne lt le gt ge"
_AS_IN_EXPR = (
    "floor ceil round sqrt rsqrt reciprocal exp expm1 log log1p sin cos tan tanh erf erfc sigmoid relu minimum maximum"
    " fmod where"
)

# By the name of PyTorch's function or method.
TORCH_FUNCTIONS: dict[str, Callable[..., Any]] = (
    {name: _on_expressions(function) for name, function in _OPERATORS.items()}
    | {name: _on_expressions(getattr(operator, name)) for name in _AS_IN_PYTHON.split()}
    | {name: getattr(expr, name) for name in _AS_IN_EXPR.split()}
    | {"clamp": _clamp, "getitem": lambda array, key: _Indexed(array)[key]}
    # FlexAttention's and_masks and or_masks start from these.
    | {"new_ones": lambda *_, **__: True, "new_zeros": lambda *_, **__: False}
)
