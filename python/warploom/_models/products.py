"""Linear layers, alone or several in one product."""

from collections.abc import Sequence
from typing import Any

import torch

from warploom._accelerate import Options
from warploom._activation import Activation, activate
from warploom._fp8_training import Activate, Fp8State, fp8_linear
from warploom._matmul import linear
from warploom._models.swap import Replacement, is_plain
from warploom._quantize import quantize
from warploom._weights import quantize_weight


def _are_adjacent(tensors: Sequence[Any]) -> bool:
    first, end = tensors[0], tensors[0].data_ptr()
    for x in tensors:
        if x.data_ptr() != end or not x.is_contiguous() or x.dtype != first.dtype:
            return False
        end += x.nbytes
    storage = first.untyped_storage()
    return bool(end <= storage.data_ptr() + storage.nbytes())


def _span(tensors: Sequence[Any]) -> Any:
    first = tensors[0].detach()
    return first.as_strided((sum(x.size(0) for x in tensors), *first.shape[1:]), first.stride())


class _Span(torch.autograd.Function):  # type: ignore[misc]
    """A concatenation that copies nothing."""

    @staticmethod
    def forward(ctx: Any, *tensors: Any) -> Any:
        ctx.sizes = [x.size(0) for x in tensors]
        return _span(tensors)

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        return grad.split(ctx.sizes)


def _joined(tensors: Sequence[Any]) -> Any:
    if len(tensors) == 1 or tensors[0] is None:
        return tensors[0]
    if (
        torch.compiler.is_compiling()
        or any(type(x) is not torch.nn.Parameter for x in tensors)
        or not _are_adjacent(tensors)
    ):
        return torch.cat(tensors)
    return _Span.apply(*tensors) if torch.is_grad_enabled() else _span(tensors)


def place_together(layers: Sequence[Any]) -> None:
    """Moves the layers' weights into one block of memory, and their biases into another."""
    if not all(isinstance(layer, Linear) for layer in layers):
        return
    for name in ("weight", "bias"):
        parameters = [getattr(layer, name) for layer in layers]
        if any(type(x) is not torch.nn.Parameter or x.is_meta for x in parameters) or _are_adjacent(parameters):
            continue
        if len({(x.dtype, x.device) for x in parameters}) == 1:
            parts = torch.cat([x.data for x in parameters]).split([x.size(0) for x in parameters])
            for parameter, part in zip(parameters, parts, strict=True):
                parameter.data = part


class QuantizedCopy:
    """Of some weights, for inference. It is made again when they have changed."""

    def __init__(self) -> None:
        self.key: Any = None
        self.copy: Any = None

    def of(self, weights: Sequence[Any], format: str | None) -> Any:
        key = format, [(x.data_ptr(), 0 if x.is_inference() else x._version) for x in weights]
        if key != self.key:
            whole = _joined(weights).detach()
            is_fp8, bits = format == "fp8", 4 if format == "int4" else 8
            self.copy = quantize(whole, "e4m3", granularity="row") if is_fp8 else quantize_weight(whole, bits=bits)
            self.key = key
        return self.copy


class Quantizable(Replacement):
    def prepare(self) -> None:
        self.warploom_copies = QuantizedCopy(), QuantizedCopy()

    def train(self, mode: bool = True) -> Any:
        # Some optimisers write to weights in ways that leave no trace.
        if mode != self.training:
            self.prepare()
        return super().train(mode)

    def reads_copies(self) -> bool:
        return self.warploom.weights is not None and not self.training and not torch.is_grad_enabled()


class Linear(Quantizable):
    def matrix(self) -> Any:
        return self.weight

    def forward(self, x: Any) -> Any:
        return _multiply(x, [self])


class TransposedLinear(Linear):
    """GPT-2's."""

    def matrix(self) -> Any:
        return self.weight.t()


def _trains_in_fp8(layer: Any) -> bool:
    return layer.warploom.fp8_training is not None and layer.training


def _multiply(x: Any, layers: Sequence[Any], residual: Any = None, before: Activate | None = None, **fused: Any) -> Any:
    first = layers[0]
    options: Options = first.warploom
    matrices, bias = [layer.matrix() for layer in layers], _joined([layer.bias for layer in layers])
    if first.reads_copies():
        weight = first.warploom_copies[len(layers) > 1].of(matrices, options.weights)
    else:
        weight = _joined(matrices)
    if options.fp8_training is not None and first.training:
        return fp8_linear(_STATES[options.fp8_training], x, weight, bias, residual, before)
    return linear(x, weight, bias, residual=residual, batch_invariant=options.batch_invariant, **fused)


_STATES = {"current": Fp8State("current"), "block": Fp8State("block")}


def _can_join(layers: Sequence[Any]) -> bool:
    return all(is_plain(layer, Linear) and (layer.bias is None) == (layers[0].bias is None) for layer in layers)


def project(x: Any, *layers: Any) -> Any:
    """Each layer's result, from one product if they can share it."""
    if not _can_join(layers):
        return [layer(x) for layer in layers]
    return _multiply(x, layers).split([layer.out_features for layer in layers], -1)


def project_onto(x: Any, layer: Any, residual: Any) -> Any:
    if residual is None:
        return layer(x)
    # Under autocast the sum is wider than the product.
    return _multiply(x, [layer], residual) if _can_join([layer]) and x.dtype == residual.dtype else layer(x) + residual


def feed_forward(x: Any, first: Sequence[Any], kind: Activation, last: Any, residual: Any = None) -> Any:
    """Two layers in `first` are a gate and what it multiplies."""
    gated = len(first) == 2
    if not _can_join(first) or not _can_join([last]):
        x = activate(torch.cat(project(x, *first), -1), kind, gated=gated)
    elif _trains_in_fp8(last):
        return _multiply(_multiply(x, first), [last], residual, Activate(kind, gated))
    else:
        x = _multiply(x, first, activation=kind, gated=gated)
    return project_onto(x, last, residual)
