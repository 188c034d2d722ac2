"""Convolution, pooling and resampling, over one to three axes of positions."""

import math
import operator
from collections.abc import Sequence
from typing import Any, Literal

from warploom._activation import Activation, variant_of
from warploom._dispatch import Array, autocast
from warploom._errors import InvalidArgumentError
from warploom._named import run
from warploom._weights import PLAIN

# A value for all axes of positions, or one for each.
Sizes = int | Sequence[int]
# The same, where each may also be a pair for before and after.
Padding = int | Sequence[int | tuple[int, int]]


def _sizes(given: Sizes | None) -> tuple[int, ...]:
    return () if given is None else tuple(map(operator.index, given if isinstance(given, Sequence) else [given]))


def spatial_sizes(
    window: Sizes = (),
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    channels_last: bool = False,
    groups: int = 1,
) -> tuple[Any, ...]:
    each = padding if isinstance(padding, Sequence) else [padding]
    if isinstance(padding, str) or any(isinstance(side, Sequence) and len(side) != 2 for side in each):
        raise InvalidArgumentError(f"padding is {padding!r}; expected a number for each axis, or a pair")
    before, after = (_sizes([side[i] if isinstance(side, Sequence) else side for side in each]) for i in (0, 1))
    return _sizes(window), _sizes(stride), before, after, _sizes(dilation), channels_last, groups


def _lies_channels_last(x: Any) -> bool:
    """JAX arrays and expressions have no strides."""
    if hasattr(x, "stride"):
        return bool(x.ndim > 2 and x.stride(1) == 1 and x.stride(-1) != 1)
    return hasattr(x, "strides") and x.ndim > 2 and bool(x.strides[1] == x.itemsize != x.strides[-1])


def _moved(x: Any, to_last: bool) -> Any:
    if x is None:
        return None
    order = (0, *range(2, x.ndim), 1) if to_last else (0, x.ndim - 1, *range(1, x.ndim - 1))
    return x.permute(order) if hasattr(x, "permute") else x.transpose(order)


def _run_over_channels(name: str, wanted: str, variant: int, sizes: tuple[Any, ...], x: Any) -> Any:
    """The results lie in memory as `x` does."""
    turns = not sizes[5] and _lies_channels_last(x)
    spec = name, "x", wanted, None, variant, False, False, None, (*sizes[:5], sizes[5] or turns, 1), None
    if not turns:
        return run(spec, (x,))
    results = run(spec, (_moved(x, True),))
    return tuple(_moved(y, False) for y in results) if isinstance(results, tuple) else _moved(results, False)


def conv(
    x: Array,
    weight: Any,
    bias: Any = None,
    *,
    stride: Sizes = 1,
    padding: Padding | Literal["same", "valid"] = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    residual: Any = None,
    activation: Activation | None = None,
    dtype: Any = None,
    tf32: bool = False,
    channels_last: bool = False,
) -> Any:
    """`activation(convolution + bias + residual)`. The result lies in memory as `x` does.

    Args:
        x: [batch, channel, positions...], with any strides.
        weight: [filters, channels / groups, window...]. It is not flipped.
        dtype: Of the result. By default the factors' floating type, int32 for int8, and bfloat16 for FP8.
        tf32: Let float32 factors be rounded to 11 bits.
        channels_last: `x`, `residual` and the result are [batch, positions..., channel].
    """
    x, weight, bias = autocast(x, weight, bias)
    if None in (shape := tuple(weight.shape)):
        raise InvalidArgumentError(f"conv: weight is {list(shape)}; expected fixed sizes")
    sides: Any = 0 if padding == "valid" else padding
    if padding == "same":
        if set(_sizes(stride)) != {1}:
            raise InvalidArgumentError(f"conv: padding is 'same' and stride is {stride}; expected a stride of 1")
        spans = [(size - 1) * step for size, step in zip(shape[2:], _sizes(dilation) * 3, strict=False)]
        sides = [(span // 2, span - span // 2) for span in spans]
    turns = not channels_last and _lies_channels_last(x)
    sizes = spatial_sizes(shape, stride, sides, dilation, channels_last or turns, groups)
    product = PLAIN, PLAIN, tf32, False, 1
    spec = "conv", "x weight bias residual", "out", dtype, variant_of(activation), False, False, product, sizes, None
    if not turns:
        return run(spec, (x, weight, bias, residual))
    return _moved(run(spec, (_moved(x, True), weight, bias, _moved(residual, True))), False)


def max_pool(
    x: Array,
    window: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    return_indices: bool = False,
    channels_last: bool = False,
) -> Any:
    """The largest value in each window, which by default do not overlap.

    Args:
        return_indices: Also return int32: the row-major position in its channel of each first largest value.
    """
    sizes = spatial_sizes(window, stride, padding, dilation, channels_last)
    return _run_over_channels("pool", "out indices" if return_indices else "out", 0, sizes, x)


def avg_pool(
    x: Array,
    window: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Padding = 0,
    count_include_pad: bool = True,
    channels_last: bool = False,
) -> Any:
    """The mean of each window, which by default do not overlap."""
    sizes = spatial_sizes(window, stride, padding, 1, channels_last)
    return _run_over_channels("pool", "out", 1 if count_include_pad else 2, sizes, x)


def resample(
    x: Any,
    size: Sizes | None = None,
    *,
    scale: Sizes | None = None,
    mode: Literal["nearest", "linear", "bilinear", "trilinear"] = "nearest",
    channels_last: bool = False,
) -> Any:
    """To `size` positions, or to a whole `scale` times as many. Corners are not aligned, as by PyTorch's default."""
    if mode not in ("nearest", "linear", "bilinear", "trilinear"):
        raise InvalidArgumentError(f"resample: mode is {mode!r}; expected 'nearest' or 'linear'")
    if (size is None) == (scale is None):
        raise InvalidArgumentError("resample: expected exactly one of size and scale")
    up, down = _sizes(scale), _sizes(1)
    if size is not None:
        old = tuple(x.shape[1:-1] if channels_last else x.shape[2:])
        new = _sizes(size) * (1 if isinstance(size, Sequence) else len(old))
        if len(new) != len(old) or None in old:
            raise InvalidArgumentError(f"resample: size is {size}; expected one for each fixed size of {list(old)}")
        common = [math.gcd(a, operator.index(b)) or 1 for a, b in zip(new, old, strict=True)]
        up, down = (tuple(n // c for n, c in zip(side, common, strict=True)) for side in (new, old))
    sizes = spatial_sizes(up, down, channels_last=channels_last)
    return _run_over_channels("resample", "out", int(mode != "nearest"), sizes, x)


def _causal(wanted: str, activation: Activation | None, arguments: tuple[Any, ...]) -> Any:
    sizes = spatial_sizes(tuple(arguments[1].shape[-1:]))
    parameters = "x weight bias state sequence_ids"
    return run(
        ("causal_conv1d", parameters, wanted, None, variant_of(activation), False, False, None, sizes, None), arguments
    )


def causal_conv1d(
    x: Array,
    weight: Any,
    bias: Any = None,
    *,
    activation: Activation | None = None,
    state: Any = None,
    sequence_ids: Any = None,
    return_state: bool = False,
) -> Any:
    """Depthwise, over the current position and those before it.

    Args:
        x: [batch, channel, position], with any strides.
        weight: [channel, width]. Its last tap meets the current position.
        state: [batch, channel, width - 1]: what came before the first position. Zeros by default.
        sequence_ids: int32 [batch, position], for packed sequences: a position sees only those with its own number.
        return_state: Also return the state after these positions.
    """
    return _causal("out new_state" if return_state else "out", activation, (x, weight, bias, state, sequence_ids))


def causal_conv1d_update(
    x: Any, state: Any, weight: Any, bias: Any = None, *, activation: Activation | None = None
) -> Any:
    """For decoding: `x` is [batch, channel], or has a few positions, and `state` moves on past it in place."""
    out, state[...] = _causal(
        "out new_state", activation, (x[..., None] if x.ndim == 2 else x, weight, bias, state, None)
    )
    return out[..., 0] if x.ndim == 2 else out
