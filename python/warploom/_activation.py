"""Activations and their gated forms."""

from typing import Any, Literal

from warploom._dispatch import Array
from warploom._errors import InvalidArgumentError
from warploom._named import run
from warploom._quantize import Format, Quantization, run_quantizing

Activation = Literal["gelu", "gelu_tanh", "silu", "relu"]
_KINDS = ("gelu", "gelu_tanh", "silu", "relu")


def number_of(kind: Activation) -> int:
    if kind not in _KINDS:
        raise InvalidArgumentError(f"the activation is {kind!r}; expected one of {_KINDS}")
    return _KINDS.index(kind)


def variant_of(activation: Activation | None) -> int:
    return 0 if activation is None else 1 + number_of(activation)


def activate(
    x: Array,
    kind: Activation,
    *,
    gated: bool = False,
    bias: Array | None = None,
    quantize: Format | Quantization | None = None,
    scale: Array | None = None,
    dtype: Any = None,
) -> Any:
    """An activation of `x + bias`.

    Args:
        gated: The activation of each row's first half, times its second half: GEGLU, SwiGLU or ReGLU.
        quantize: Gives the result as a `QuantizedTensor`. For `scale`, see `warploom.quantize`.
        dtype: Of the result; by default that of `x`.
    """
    spec = (
        "activate",
        "x bias given_scale",
        "out",
        dtype,
        number_of(kind),
        gated,
        False,
        None,
    )
    arguments = (x, bias, scale)
    return run(spec, arguments) if quantize is None else run_quantizing(spec, arguments, quantize)


def activate_backward(
    grad: Array,
    x: Array,
    kind: Activation,
    *,
    gated: bool = False,
    bias: Array | None = None,
    quantize: Format | Quantization | None = None,
    scale: Array | None = None,
    return_column_sums: bool = False,
) -> Any:
    """The gradient of `x` in `activate`, which may be quantised. Its column sums are the gradient of the bias."""
    wanted = "out" + " column_sums" * return_column_sums
    spec = "activate_backward", "x grad bias given_scale", wanted, None, number_of(kind), gated, False, None
    arguments = (x, grad, bias, scale)
    return run(spec, arguments) if quantize is None else run_quantizing(spec, arguments, quantize)


def gelu(x: Array, *, approximate: Literal["none", "tanh"] = "none", **options: Any) -> Any:
    """Takes the options of `activate`."""
    if approximate not in ("none", "tanh"):
        raise InvalidArgumentError(f"gelu: approximate is {approximate!r}; expected 'none' or 'tanh'")
    return activate(x, "gelu_tanh" if approximate == "tanh" else "gelu", **options)


def silu(x: Array, **options: Any) -> Any:
    """Takes the options of `activate`."""
    return activate(x, "silu", **options)


def relu(x: Array, **options: Any) -> Any:
    """Takes the options of `activate`."""
    return activate(x, "relu", **options)
