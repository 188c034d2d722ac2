"""Softmax over the last axis."""

from typing import Any

from warploom._dispatch import Array
from warploom._named import run


def softmax(
    x: Array,
    *,
    scale: float = 1.0,
    mask: Array | None = None,
    causal: bool = False,
    log: bool = False,
    dtype: Any = None,
    batch_invariant: bool = False,
) -> Array:
    """softmax(scale * x) over the last axis, in float32. A row with nothing kept gives zeros, or with `log` -inf.

    Args:
        mask: Boolean, True keeps; broadcasts to `x`.
        causal: Over the last two axes, aligned bottom-right.
        log: Gives the logarithm.
        dtype: Of the result; by default that of `x`.
        batch_invariant: Give a row's result the same bits in any batch.
    """
    spec = "softmax", "x #scale mask", "out", dtype, int(causal), log, batch_invariant, None
    y: Array = run(spec, (x, scale, mask))
    return y


def softmax_backward(
    grad: Array,
    y: Array,
    *,
    scale: float = 1.0,
    mask: Array | None = None,
    causal: bool = False,
    log: bool = False,
    batch_invariant: bool = False,
) -> Array:
    """The gradient of `x`, from the result `y` and the options of `softmax`. PyTorch's autograd does this by itself."""
    spec = "softmax_backward", "y grad #scale mask", "out", None, int(causal), log, batch_invariant, None
    gradient: Array = run(spec, (y, grad, scale, mask))
    return gradient
