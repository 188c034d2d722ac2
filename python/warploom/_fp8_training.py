"""A product in FP8 with its two gradients, and the ways to scale its three tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch.autograd.function import once_differentiable

from warploom._activation import Activation, activate, activate_backward
from warploom._dispatch import autocast
from warploom._errors import InvalidArgumentError
from warploom._matmul import linear
from warploom._norm import layer_norm, norm_backward, rms_norm
from warploom._quantize import Quantization, QuantizedTensor, quantize, update_scaling

Scaling = Literal["delayed", "current", "block"]
INPUT, WEIGHT, GRADIENT = range(3)


class Fp8State(torch.nn.Module):  # type: ignore[misc]
    """Scales one product's input, weight and gradient. Only delayed scaling has anything to save."""

    def __init__(
        self, scaling: Scaling, history: int = 16, margin: int = 0, device: Any = None, ranks: Any = None
    ) -> None:
        super().__init__()
        if scaling not in ("delayed", "current", "block"):
            raise InvalidArgumentError(f"fp8 is {scaling!r}; expected 'delayed', 'current' or 'block'")
        if history < 1:
            raise InvalidArgumentError(f"history is {history}; expected at least 1")
        self.scaling, self.margin, self.ranks = scaling, margin, ranks
        self.has_scale = [False] * 3
        if scaling == "delayed":
            # The bits of float32, which casting the model would round. Each row is a scale and then its history.
            self.register_buffer("scale_bits", torch.zeros(3, 1 + history, dtype=torch.int32, device=device))

    def extra_repr(self) -> str:
        return self.scaling

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        if self.scaling == "delayed":
            self.has_scale = (self.scale_bits[:, 0] != 0).tolist()

    def quantize(self, role: int, producer: Callable[..., Any], transposed: bool) -> Any:
        """`producer` takes a `Quantization` and a scale. It gives a `QuantizedTensor`, or a tuple that starts so."""
        if self.scaling == "block":
            return producer(Quantization("e4m3", "square" if role == WEIGHT else "block", transposed), None)
        format: Literal["e4m3", "e5m2"] = "e5m2" if role == GRADIENT else "e4m3"
        if self.scaling == "current":
            return producer(Quantization(format, transposed=transposed), None)
        row = self.scale_bits[role].view(torch.float32)
        # The first step has no past, and scales by its own values.
        results = producer(
            Quantization(format, transposed=transposed, amax=True), row[0] if self.has_scale[role] else None
        )
        if self.training:
            if not self.has_scale[role]:
                row[0] = 1
            amax = (results[0] if isinstance(results, tuple) else results).amax
            if self.ranks is not None:
                amax = self.ranks.all_reduce(amax, "max")
            history, scale = update_scaling(row[1:], row[0], amax, format=format, margin=self.margin)
            torch.cat([scale[None], history], out=row)
            self.has_scale[role] = True
        return results


@dataclass(frozen=True)
class Norm:
    """Comes before a product, in the kernel that quantises its input."""

    is_rms: bool
    eps: float
    zero_centered: bool = False

    def __call__(self, x: Any, weight: Any, bias: Any, **options: Any) -> Any:
        norm = rms_norm if self.is_rms else layer_norm
        return norm(x, weight, bias, eps=self.eps, zero_centered=self.zero_centered, **options)

    def quantized(self, x: Any, weight: Any, bias: Any, how: Quantization, scale: Any) -> Any:
        return self(x, weight, bias, quantize=how, scale=scale, return_statistics=True)

    def backward(self, grad: Any, x: Any, weight: Any, *statistics: Any) -> Any:
        mean = None if self.is_rms else statistics[0]
        return norm_backward(grad, x, weight, mean, statistics[-1], zero_centered=self.zero_centered)


@dataclass(frozen=True)
class Activate:
    """The same for an activation."""

    kind: Activation
    gated: bool

    def quantized(self, x: Any, _weight: None, _bias: None, how: Quantization, scale: Any) -> Any:
        return (activate(x, self.kind, gated=self.gated, quantize=how, scale=scale),)

    def backward(self, grad: Any, x: Any, _weight: None) -> Any:
        return activate_backward(grad, x, self.kind, gated=self.gated), None, None


def _quantized(x: Any, how: Quantization, scale: Any, **options: Any) -> Any:
    return quantize(x, how, scale=scale, **options)


def _detached(tensors: tuple[Any, ...]) -> list[Any]:
    return [x if x is None else x.detach() for x in tensors]


class _Product(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, state: Fp8State, before: Norm | Activate | None, dtype: Any, *tensors: Any) -> Any:
        x, weight, bias, residual, norm_weight, norm_bias = _detached(tensors)
        needs = ctx.needs_input_grad[3:]
        ctx.needs_input = needs[0] or needs[4] or needs[5]
        if before is None:
            left, statistics = state.quantize(INPUT, partial(_quantized, x), needs[1]), []
        else:
            left, *statistics = state.quantize(INPUT, partial(before.quantized, x, norm_weight, norm_bias), needs[1])
        right = state.quantize(WEIGHT, partial(_quantized, weight), ctx.needs_input)
        ctx.state, ctx.before, ctx.dtypes = state, before, (x.dtype, weight.dtype)
        ctx.quantizations = left.quantization, right.quantization
        transposes = (part for factor in (left, right) for part in (factor.transposed_data, factor.transposed_scales))
        ctx.save_for_backward(*transposes, *(() if before is None else (x, norm_weight, *statistics)))
        return linear(left, right, bias, residual=residual, dtype=dtype)

    @staticmethod
    @once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, grad: Any) -> tuple[Any, ...]:
        saved, needs = ctx.saved_tensors, ctx.needs_input_grad[3:]
        left, right = (QuantizedTensor(how, *saved[2 * i : 2 * i + 2]) for i, how in enumerate(ctx.quantizations))
        results = ctx.state.quantize(GRADIENT, partial(_quantized, grad, return_column_sums=needs[2]), needs[1])
        coded, of_bias = results if needs[2] else (results, None)
        of_weight = linear(coded.T, left, dtype=ctx.dtypes[1]) if needs[1] else None
        of_x = linear(coded, right, dtype=ctx.dtypes[0]) if ctx.needs_input else None
        of_norm = [None, None]
        if ctx.before is not None and ctx.needs_input:
            of_x, *of_norm = ctx.before.backward(of_x, *saved[4:])
        gradients = of_x, of_weight, of_bias, grad, *of_norm
        return None, None, None, *(x if needed else None for x, needed in zip(gradients, needs, strict=True))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def fp8_linear(
    state: Fp8State,
    x: Any,
    weight: Any,
    bias: Any = None,
    residual: Any = None,
    before: Norm | Activate | None = None,
    norm_parameters: tuple[Any, Any] = (None, None),
) -> Any:
    """`linear(before(x), weight, bias) + residual`. Autograd keeps the factors as codes."""
    dtype = autocast(x.new_empty(0))[0].dtype
    with torch.autocast(x.device.type, enabled=False):
        tensors = x, weight, bias, residual, *norm_parameters
        # With this, a forward call knows that nothing will need its transposes.
        return _Product.apply(state, before, dtype, *(tensors if torch.is_grad_enabled() else _detached(tensors)))
