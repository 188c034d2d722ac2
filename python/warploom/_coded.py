"""Takes quantised tensors apart into the codes and scales that attention reads."""

from typing import Any

from warploom._frameworks import dtype_name
from warploom._quantize import QuantizedTensor
from warploom._weights import ScaledTensor

CODED = (QuantizedTensor, ScaledTensor)
CODE_TYPES = ("int8", "float8_e4m3fn", "float8_e5m2")


def _is_tiled(x: QuantizedTensor | ScaledTensor) -> bool:
    if isinstance(x, ScaledTensor):
        return x.tiled_scales
    return x.quantization.tiled_scales and x.quantization.format.startswith("mx")


def _is_readable(x: Any) -> bool:
    """Whether its values are whole bytes times scales, each for a part of one row or for everything."""
    if not isinstance(x, CODED) or x.tensor_scale is not None or dtype_name(x.data.dtype) not in CODE_TYPES:
        return False
    if isinstance(x, QuantizedTensor):
        return x.quantization.granularity != "square"
    rows, columns = x.block
    if x.zeros is not None or x.order is not None:
        return False
    if x.tiled_scales:
        return (rows, columns) == (1, 32)
    return x.scales is None or x.scales.ndim == 0 or (rows == 1 and columns & (columns - 1) == 0)


def _scales_of(x: QuantizedTensor | ScaledTensor) -> Any:
    scales = x.scales
    if scales is None or _is_tiled(x) or scales.ndim != 2 or scales.shape[0] == 1:
        return scales
    return scales.reshape(*x.data.shape[:-1], scales.shape[1])


def codes_and_scales(*inputs: Any) -> tuple[list[Any], list[Any], bool]:
    """The codes, their scales, and whether those are tiled. Inputs that differ in kind become plain values."""
    if all(_is_readable(x) for x in inputs) and len({(_is_tiled(x), x.data.dtype) for x in inputs}) == 1:
        return [x.data for x in inputs], [_scales_of(x) for x in inputs], _is_tiled(inputs[0])
    dtype = next((x.dtype for x in inputs if not isinstance(x, CODED)), "bfloat16")
    return [x.dequantize(dtype) if isinstance(x, CODED) else x for x in inputs], [None] * len(inputs), False


def result_type(inputs: Any, given: Any, is_scaled: bool) -> str:
    """Codes give bfloat16, unless the result has a scale."""
    name = dtype_name(inputs.dtype if given is None else given)
    return "bfloat16" if given is None and name in CODE_TYPES and not is_scaled else name


def coded_gradient(grad: Any, tiled: bool) -> tuple[Any, Any]:
    """Its codes and scales, which have to lie as those of q do."""
    if not isinstance(grad, CODED):
        return grad, None
    return (
        (grad.data, _scales_of(grad))
        if _is_readable(grad) and _is_tiled(grad) == tiled
        else (grad.dequantize("bfloat16"), None)
    )
