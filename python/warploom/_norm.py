"""Norms over the last axis."""

from typing import Any

from warploom._dispatch import Array
from warploom._named import run
from warploom._quantize import Format, Quantization, run_quantizing

_PARAMETERS = "x weight bias #eps residual #low #high given_scale"


def layer_norm(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    eps: float = 1e-5,
    zero_centered: bool = False,
    residual: Array | None = None,
    clamp: tuple[float, float] | None = None,
    quantize: Format | Quantization | None = None,
    scale: Array | None = None,
    dtype: Any = None,
    return_statistics: bool = False,
    batch_invariant: bool = False,
) -> Any:
    """(x - mean) / sqrt(variance + eps) * weight + bias, over the last axis and in float32.

    Args:
        weight: Broadcasts to `x`, as does `bias`: [width] is the usual case, and [batch, 1, width] gives adaptive norm.
        zero_centered: The factor is 1 + weight.
        residual: What is normalised is `x + residual`, rounded to the residual's type.
        clamp: The lowest and the highest result.
        quantize: Gives the result as a `QuantizedTensor`. For `scale`, see `warploom.quantize`.
        dtype: Of the result; by default that of `x`.
        return_statistics: Also return what `norm_backward` needs.
        batch_invariant: Give a row's result the same bits in any batch.

    Returns:
        The result. With `residual` or `return_statistics`, a tuple: the result; then the sum; then the mean and the
        reciprocal of the deviation, float32 with a last size of one; then with `clamp` the bit mask of what lay inside.
    """
    wanted = "out" + " sum" * (residual is not None)
    if return_statistics:
        wanted += " mean rstd" + " clamp_mask" * (clamp is not None)
    low, high = clamp or (None, None)
    spec = "layer_norm", _PARAMETERS, wanted, dtype, 0, zero_centered, batch_invariant, None
    arguments = (x, weight, bias, eps, residual, low, high, scale)
    return run(spec, arguments) if quantize is None else run_quantizing(spec, arguments, quantize)


def rms_norm(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    eps: float = 1e-6,
    zero_centered: bool = False,
    residual: Array | None = None,
    clamp: tuple[float, float] | None = None,
    quantize: Format | Quantization | None = None,
    scale: Array | None = None,
    dtype: Any = None,
    return_statistics: bool = False,
    batch_invariant: bool = False,
) -> Any:
    """x / sqrt(mean(x^2) + eps) * weight + bias. All else is as in `layer_norm`, but its statistics have no mean."""
    wanted = "out" + " sum" * (residual is not None)
    if return_statistics:
        wanted += " rstd" + " clamp_mask" * (clamp is not None)
    low, high = clamp or (None, None)
    spec = "rms_norm", _PARAMETERS, wanted, dtype, 0, zero_centered, batch_invariant, None
    arguments = (x, weight, bias, eps, residual, low, high, scale)
    return run(spec, arguments) if quantize is None else run_quantizing(spec, arguments, quantize)


def norm_backward(
    grad: Array,
    x: Array,
    weight: Array | None,
    mean: Array | None,
    rstd: Array,
    *,
    clamp_mask: Array | None = None,
    sum_grad: Array | None = None,
    zero_centered: bool = False,
    batch_invariant: bool = False,
) -> tuple[Array, Array, Array]:
    """The gradients of `x`, the weight and the bias. PyTorch's autograd does this by itself.

    Args:
        x: With a residual, the sum. `sum_grad` is then that result's gradient.
        mean: None for RMS norm.
    """
    parameters = "x grad weight mean rstd clamp_mask sum_grad"
    spec = (
        "norm_backward",
        parameters,
        "out weight_grad bias_grad",
        None,
        0,
        zero_centered,
        batch_invariant,
        None,
    )
    gradients: tuple[Array, Array, Array] = run(spec, (x, grad, weight, mean, rstd, clamp_mask, sum_grad))
    return gradients
