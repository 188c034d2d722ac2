"""Formulas over scalars and over the tensors of a `Graph`. They broadcast as in NumPy.

Arithmetic is done in float32 or int32, and nothing is rounded before `to` or an output.
"""

from collections.abc import Callable, Sequence
from functools import partial
from numbers import Integral, Real
from typing import Any, Literal, NoReturn, Union

from warploom import _core
from warploom._frameworks import dtype_name

Operand = Union["Expr", bool, int, float]
Axes = int | Sequence[int] | None
Reduction = Literal["sum", "product", "min", "max", "amax", "mean", "norm1", "norm2", "product_no_zeros"]
Kind = type[bool] | type[int] | type[float]


def node_of(x: object) -> _core.Node:
    if isinstance(x, Expr):
        return x.node
    if not isinstance(x, Real):
        if getattr(x, "ndim", None) == 0:
            return lookup(x).node
        raise TypeError(f"Expr: an operand is of type {type(x).__name__}; expected an Expr or a number")
    return _core.Node(x if isinstance(x, bool) else int(x) if isinstance(x, Integral) else float(x))


def lookup(array: Any, *indices: Operand) -> "Expr":
    """In a rule of attention, an element of an array. For a PyTorch tensor, `array[i, j]` does the same.

    A negative index counts from the end, and one that is still outside reads the last.
    """
    from warploom import _lookup

    return _lookup.lookup(array, *indices)


def _torch_function(name: str) -> Callable[..., Any] | None:
    from warploom._lookup import TORCH_FUNCTIONS

    return TORCH_FUNCTIONS.get(name.removeprefix("__").removesuffix("__"))


def _apply(name: str, x: Operand, *rest: Any) -> "Expr":
    return Expr(getattr(_core.functions, name)(node_of(x), *rest))


def _unary(name: str) -> Callable[[Operand], "Expr"]:
    return lambda x: _apply(name, x)


def _binary(name: str, swapped: bool = False) -> Callable[[Operand, Operand], "Expr"]:
    return lambda x, y: _apply(name, y, node_of(x)) if swapped else _apply(name, x, node_of(y))


def _remainder(x: Operand, y: Operand) -> "Expr":
    rest = fmod(x, y)
    return where((rest != 0) & ((rest < 0) ^ (y < 0)), rest + y, rest)


def _reduction(mode: Reduction) -> Callable[..., "Expr"]:
    return lambda x, axis=None, keepdims=False: reduce(x, mode, axis, keepdims)


class Expr:
    """Python's operators build these. For logic use `&`, `|`, `^` and `~`."""

    __array_ufunc__ = None  # NumPy's scalars then defer to the operators here.

    def __init__(self, node: _core.Node) -> None:
        self.node = node

    @property
    def dtype(self) -> str:
        """What the value is stored as if it is an output, such as "bfloat16". The widest floating operand decides."""
        return self.node.dtype

    @property
    def shape(self) -> tuple[int | None, ...]:
        """With None for a dynamic size."""
        return tuple(None if size < 0 else size for size in self.node.shape)

    @property
    def ndim(self) -> int:
        return len(self.node.shape)

    def __matmul__(self, other: "Expr") -> "Expr":
        from warploom._matmul import matmul

        product: Expr = matmul(self, other)
        return product

    def evaluate(self, **variables: float) -> float:
        """The value of a scalar formula."""
        return self.node.evaluate(variables)

    def to(self, dtype: Any) -> "Expr":
        """Rounds to a type of any library, or one given by name. FP8 and integers saturate."""
        return _apply("cast", self, dtype_name(dtype))

    def permute(self, *order: int) -> "Expr":
        return _apply("permute", self, order)

    def transpose(self, first: int = -2, second: int = -1) -> "Expr":
        return _apply("transpose", self, first, second)

    def reshape(self, *shape: int | None) -> "Expr":
        """One size may be -1 or None. So may more, for leading or trailing dynamic axes that stay as they are."""
        return _apply("reshape", self, [-1 if size is None else size for size in shape])

    def split(self, parts: int, axis: int = -1) -> list["Expr"]:
        """Into that many equal parts."""
        return [Expr(part) for part in _core.functions.split(self.node, parts, axis)]

    def __getitem__(self, key: Any) -> "Expr":
        """Takes slices, with any step, and one `...`."""
        keys = list(key) if isinstance(key, tuple) else [key]
        if ... in keys:
            keys[keys.index(...) : keys.index(...) + 1] = [slice(None)] * (self.ndim - len(keys) + 1)
        result = self
        for axis, part in enumerate(keys):
            if not isinstance(part, slice):
                raise TypeError(f"Expr: an index is {part!r}; expected a slice")
            result = _apply("slice", result, axis, part.start, part.stop, 1 if part.step is None else part.step)
        return result

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """So that a rule written for FlexAttention works as it is."""
        own = _torch_function(function.__name__)
        return NotImplemented if own is None else own(*args, **kwargs or {})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or (own := _torch_function(name)) is None:
            raise AttributeError(f"Expr has no attribute {name!r}")
        return partial(own, self)

    def __invert__(self) -> "Expr":
        return _apply("logical_not", self) if self.dtype == "bool" else self ^ -1

    def __bool__(self) -> NoReturn:
        raise TypeError("Expr: a formula has no truth value; use where, & and |")

    def __repr__(self) -> str:
        return str(self.node)

    sum, prod, mean = _reduction("sum"), _reduction("product"), _reduction("mean")
    min, max = _reduction("min"), _reduction("max")

    __neg__, __abs__ = _unary("negate"), _unary("abs")
    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("subtract"), _binary("subtract", True)
    __mul__, __rmul__ = _binary("multiply"), _binary("multiply", True)
    __truediv__, __rtruediv__ = _binary("divide"), _binary("divide", True)
    __floordiv__, __rfloordiv__ = _binary("floor_divide"), _binary("floor_divide", True)
    __pow__, __rpow__ = _binary("pow"), _binary("pow", True)
    __lshift__, __rlshift__ = _binary("shift_left"), _binary("shift_left", True)
    __rshift__, __rrshift__ = _binary("shift_right"), _binary("shift_right", True)
    __and__ = __rand__ = _binary("and")
    __or__ = __ror__ = _binary("or")
    __xor__ = __rxor__ = _binary("xor")
    __lt__, __gt__ = _binary("less"), _binary("less", True)
    __le__, __ge__ = _binary("less_equal"), _binary("less_equal", True)
    __eq__, __ne__ = _binary("equal"), _binary("not_equal")  # type: ignore[assignment]

    def __mod__(self, other: Operand) -> "Expr":
        """With the sign of the divisor, as in Python. See also `fmod`."""
        return _remainder(self, other)

    def __rmod__(self, other: Operand) -> "Expr":
        return _remainder(other, self)


floor, ceil, round = _unary("floor"), _unary("ceil"), _unary("round")
sqrt, rsqrt, reciprocal = _unary("sqrt"), _unary("rsqrt"), _unary("reciprocal")
exp, expm1, log, log1p = _unary("exp"), _unary("expm1"), _unary("log"), _unary("log1p")
sin, cos, tan, tanh = _unary("sin"), _unary("cos"), _unary("tan"), _unary("tanh")
erf, erfc, sigmoid = _unary("erf"), _unary("erfc"), _unary("sigmoid")
gelu, gelu_tanh, stop_gradient = _unary("gelu"), _unary("gelu_tanh"), _unary("stop_gradient")
minimum, maximum, fmod, add_square = _binary("minimum"), _binary("maximum"), _binary("fmod"), _binary("add_square")


def variable(name: str, kind: Kind = float) -> Expr:
    """A scalar, for `Expr.evaluate`."""
    return Expr(_core.Node.variable(name, kind.__name__))


def where(condition: Operand, if_true: Operand, if_false: Operand) -> Expr:
    return _apply("where", condition, node_of(if_true), node_of(if_false))


def fma(x: Operand, y: Operand, z: Operand) -> Expr:
    """x * y + z, rounded once."""
    return _apply("fma", x, node_of(y), node_of(z))


def clamp(x: Operand, low: Operand, high: Operand) -> Expr:
    return _apply("clamp", x, node_of(low), node_of(high))


def relu(x: Operand, lower: Operand = 0, upper: Operand | None = None, slope: Operand | None = None) -> Expr:
    """`x` between `lower` and `upper`. Below `lower` it falls with `slope`."""
    return _apply("relu", x, *(None if value is None else node_of(value) for value in (lower, upper, slope)))


def elu(x: Operand, alpha: Operand = 1) -> Expr:
    return _apply("elu", x, node_of(alpha))


def softplus(x: Operand, beta: Operand = 1) -> Expr:
    return _apply("softplus", x, node_of(beta))


def silu(x: Operand, beta: Operand = 1) -> Expr:
    """x * sigmoid(beta x), also called swish."""
    return _apply("silu", x, node_of(beta))


def gradient(y: Expr, x: Expr, seed: Operand = 1.0) -> Expr:
    """The gradient with respect to `x` of a loss whose gradient with respect to `y` is `seed`."""
    return _apply("gradient", y, x.node, node_of(seed))


def index(x: Expr, axis: int) -> Expr:
    """Each element's position along `axis`, as an integer that broadcasts to `x`."""
    return _apply("index", x, axis)


def size(x: Expr, axis: int) -> Expr:
    """The size of an axis, as a real scalar."""
    return _apply("size", x, axis)


def broadcast(x: Operand, like: Expr) -> Expr:
    """`x` repeated to the shape of `like`."""
    return _apply("broadcast", x, like.node)


def concatenate(parts: Sequence[Expr], axis: int = 0) -> Expr:
    return Expr(_core.functions.concatenate([node_of(part) for part in parts], axis))


def reduce(x: Expr, mode: Reduction, axis: Axes = None, keepdims: bool = False) -> Expr:
    """Over one axis, several, or by default all. The order of operations is fixed."""
    return _apply("reduce", x, mode, [axis] if isinstance(axis, int) else axis or [], keepdims)


def pack_bits(x: Expr) -> Expr:
    """Booleans as uint8, eight to a byte along the last axis, lowest bit first."""
    return _apply("pack_bits", x)


def unpack_bits(packed: Expr, like: Expr) -> Expr:
    """The reverse of `pack_bits`. The last axis gets the size of that of `like`."""
    return _apply("unpack_bits", packed, like.node)


def attention(
    q: Expr,
    k: Expr,
    v: Expr,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: tuple[int | None, int | None] = (None, None),
    alignment: Literal["bottom_right", "top_left"] = "bottom_right",
    bias: Expr | None = None,
    mask: Expr | None = None,
    softcap: float | None = None,
    alibi_slopes: Expr | None = None,
    sinks: Expr | None = None,
    block_mask: Expr | None = None,
    dropout: float = 0.0,
    dropout_seed: Expr | None = None,
    dropout_mask: Expr | None = None,
    q_lengths: Expr | None = None,
    kv_lengths: Expr | None = None,
    cu_seqlens_q: Expr | None = None,
    cu_seqlens_k: Expr | None = None,
    q_scales: Expr | None = None,
    k_scales: Expr | None = None,
    v_scales: Expr | None = None,
    quantize: Literal["int8", "e4m3"] | None = None,
    batch_invariant: bool = False,
) -> Expr:
    """`warploom.attention` as a node. It takes no rules, and has no gradient."""
    options = {name: value.node if isinstance(value, Expr) else value for name, value in locals().items()}
    return _apply("attention", q, node_of(k), node_of(v), options | {"left": window[0], "right": window[1]})
