"""Batch norm. Parameters and statistics are [channel]."""

from typing import Any

from warploom._activation import Activation, variant_of
from warploom._conv import spatial_sizes
from warploom._dispatch import Array
from warploom._errors import InvalidArgumentError
from warploom._named import Spec, run
from warploom.expr import Expr

_PARAMETERS = "running_mean running_variance weight bias #eps #momentum"


def _run_and_update(spec: Spec, arguments: tuple[Any, ...], running_mean: Any, running_var: Any) -> Any:
    running = {name: x for name, x in (("new_mean", running_mean), ("new_variance", running_var)) if x is not None}
    if not running:
        return run(spec, arguments)
    if type(arguments[0]) is Expr:
        raise InvalidArgumentError(f"{spec[0]}: a graph cannot change its inputs; expected no running statistics")
    results = run((*spec[:2], " ".join([spec[2], *running]), *spec[3:]), arguments)
    own = results[: -len(running)]
    for old, new in zip(running.values(), results[len(own) :], strict=True):
        old[...] = new
    return own[0] if len(own) == 1 else own


def batch_norm(
    x: Array,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    residual: Any = None,
    activation: Activation | None = None,
    return_statistics: bool = False,
    channels_last: bool = False,
) -> Any:
    """`activation(normalised * weight + bias + residual)`, with the arguments of PyTorch's function.

    Args:
        x: [batch, channel, positions...], with any strides; with `channels_last`, [batch, positions..., channel].
        training: Normalise by the batch's statistics, and move any running ones toward them in place.
        return_statistics: In training, also return the batch's mean and 1 / sqrt(variance + eps).
    """
    wanted, sizes = "out" + " mean rstd" * return_statistics, spatial_sizes(channels_last=channels_last)
    parameters = f"x {_PARAMETERS} residual"
    spec = "batch_norm", parameters, wanted, None, variant_of(activation), training, False, None, sizes, None
    arguments = x, running_mean, running_var, weight, bias, eps, momentum, residual
    return _run_and_update(spec, arguments, running_mean, running_var) if training else run(spec, arguments)


def batch_norm_finalize(
    sums: Array,
    sums_of_squares: Array,
    count: float,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> tuple[Array, Array, Array, Array]:
    """From each channel's sums over `count` elements to the scale and the shift that normalise it, its mean and
    1 / sqrt(variance + eps). Any running statistics move in place."""
    parameters = f"sum sum_of_squares #count {_PARAMETERS}"
    spec = "batch_norm_finalize", parameters, "scale shift mean rstd", None, 0, True, False, None, spatial_sizes(), None
    arguments = sums, sums_of_squares, count, running_mean, running_var, weight, bias, eps, momentum
    results: tuple[Array, Array, Array, Array] = _run_and_update(spec, arguments, running_mean, running_var)
    return results
