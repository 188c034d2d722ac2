"""Products: dense, scaled and grouped."""

import sys
from typing import Any

from warploom._activation import Activation, variant_of
from warploom._dispatch import Array, autocast
from warploom._errors import InvalidArgumentError
from warploom._named import run
from warploom._quantize import Format, Quantization, QuantizedTensor, run_quantizing
from warploom._weights import PLAIN, ScaledTensor, SparseWeight

_FACTORS = "x x_scales x_zeros x_tensor_scale weight weight_scales weight_zeros weight_tensor_scale"
_LINEAR = f"{_FACTORS} ends gather scatter bias residual given_scale"
_PLAIN_LINEAR = "linear", "x weight bias residual", "out", None, 0, False, False, (PLAIN, PLAIN, False, False, 1), None
_FORMATS = (QuantizedTensor, ScaledTensor, SparseWeight)


def factor_parts(x: Any) -> tuple[tuple[Any, ...], Any]:
    """The arrays of a factor, and its format."""
    if type(x) is QuantizedTensor:
        return (x.data, x.scales, None, x.tensor_scale), x.quantization._fields()
    if type(x) is ScaledTensor:
        return (x.data, x.scales, x.zeros, x.tensor_scale), x._format()
    return (x, None, None, None), PLAIN


def linear(
    x: Any,
    weight: Any,
    bias: Array | None = None,
    *,
    activation: Activation | None = None,
    gated: bool = False,
    residual: Array | None = None,
    quantize: Format | Quantization | None = None,
    scale: Array | None = None,
    return_preactivation: bool = False,
    return_column_sums: bool = False,
    dtype: Any = None,
    tf32: bool = False,
    fast_accumulation: bool = False,
    batch_invariant: bool = False,
    _routing: tuple[Any, Any, Any, int] = (None, None, None, 1),
) -> Any:
    """`activation(x @ weight.T + bias) + residual`, in one kernel.

    Args:
        x: [..., K]: an array, a `QuantizedTensor` or a `ScaledTensor`.
        weight: [N, K]: the same, or a `SparseWeight`.
        gated: The activation of each row's first half, times its second half.
        quantize: Gives the result as a `QuantizedTensor`. For `scale`, see `warploom.quantize`.
        return_preactivation: Also return what the activation took.
        return_column_sums: Also return the result's sums over all axes but the last.
        dtype: Of the result. By default the factors' floating type, int32 for unscaled int8, and otherwise bfloat16.
        tf32: Let float32 factors be rounded to 11 bits.
        fast_accumulation: Let a sum of FP8 products keep only 14 bits.
        batch_invariant: Give a row's results the same bits whatever the number of rows.
    """
    x, weight, bias = autocast(x, weight, bias)
    has_options = activation or gated or quantize or return_preactivation or return_column_sums or batch_invariant
    has_options = has_options or tf32 or dtype is not None or scale is not None or _routing[0] is not None
    if not has_options and type(x) not in _FORMATS and type(weight) not in _FORMATS:
        return run(_PLAIN_LINEAR, (x, weight, bias, residual))  # Reading fewer arguments saves a tenth of the call.
    if type(weight) is SparseWeight:
        if has_options:
            raise InvalidArgumentError("linear: a sparse weight takes no option but bias and residual")
        out = weight._multiply(x)
        for term in (bias, residual):
            out = out if term is None else out + term
        return out
    if type(weight) is ScaledTensor and weight.order is not None:
        x = x[..., weight.order]
    (left, left_format), (right, right_format) = factor_parts(x), factor_parts(weight)
    ends, gather, scatter, top_k = _routing
    spec = (
        "linear" if ends is None else "grouped_linear",
        _LINEAR,
        "out" + " preactivation" * return_preactivation + " column_sums" * return_column_sums,
        dtype,
        variant_of(activation),
        gated,
        batch_invariant,
        (left_format, right_format, tf32, fast_accumulation, top_k),
        None,
    )
    arguments = (*left, *right, ends, gather, scatter, bias, residual, scale)
    return run(spec, arguments) if quantize is None else run_quantizing(spec, arguments, quantize)


def grouped_linear(
    x: Any,
    weights: Any,
    ends: Array,
    *,
    gather: Array | None = None,
    scatter: Array | None = None,
    top_k: int = 1,
    **options: Any,
) -> Any:
    """Each row of `x` [rows, K] times the transpose of its expert's matrix in `weights` [experts, N, K].

    It takes the options of `linear`. The lists are int32, on the device.

    Args:
        ends: [experts]: where each expert's rows end. Rows after the last give zeros.
        gather: [rows]: the slots 0 to rows - 1, sorted by expert. Row r is then read from `x[gather[r] // top_k]`.
        scatter: [rows]: the same kind of order. Row r is then written to row `scatter[r]`.
    """
    if ends is None:
        raise InvalidArgumentError("grouped_linear: ends is None; expected a vector of int32")
    return linear(x, weights, _routing=(ends, gather, scatter, top_k), **options)


def grouped_weight_gradient(
    grad: Array,
    x: Array,
    ends: Array,
    *,
    gather: Array | None = None,
    scatter: Array | None = None,
    top_k: int = 1,
    dtype: Any = None,
) -> Any:
    """The gradient of the weights of `grouped_linear`. An expert with no rows gets zeros."""
    product = (PLAIN, PLAIN, False, False, top_k)
    spec = "grouped_weight_gradient", "grad x ends gather scatter", "out", dtype, 0, False, False, product, None
    return run(spec, (grad, x, ends, gather, scatter))


def _is_complex(x: Any) -> bool:
    dtype = getattr(x, "dtype", None)
    return getattr(dtype, "is_complex", False) or getattr(dtype, "kind", "") == "c"


def _with_parts(x: Any) -> Any:
    if not _is_complex(x) or x.ndim < 2:
        raise InvalidArgumentError(f"matmul: a factor is {x.dtype} {list(x.shape)}; expected two complex matrices")
    return (
        sys.modules["torch"].view_as_real(x.resolve_conj())
        if hasattr(x, "resolve_conj")
        else x[..., None].view(x.real.dtype)
    )


def matmul(
    a: Any,
    b: Any,
    *,
    dtype: Any = None,
    tf32: bool = False,
    fast_accumulation: bool = False,
    batch_invariant: bool = False,
) -> Any:
    """`a @ b` as in NumPy, for real or complex arrays with any strides. For the options, see `linear`."""
    if type(a) in _FORMATS or type(b) in _FORMATS:
        raise InvalidArgumentError(
            "matmul: a factor is scaled or sparse; pass it to linear, whose factors both sum along rows"
        )
    a, b = autocast(a, b)
    options = ("a b", "out", dtype, 0, False, batch_invariant, (PLAIN, PLAIN, tf32, fast_accumulation, 1), None)
    if not _is_complex(a) and not _is_complex(b):
        return run(("matmul", *options), (a, b))
    parts = run(("complex_matmul", *options), (_with_parts(a), _with_parts(b)))
    return (
        sys.modules["torch"].view_as_complex(parts.contiguous())
        if hasattr(a, "resolve_conj")
        else parts.view(a.dtype)[..., 0]
    )
