"""PyTorch modules that train in FP8, in place of Transformer Engine's.

Each takes `fp8`: "delayed", "current" or "block" scaling, or None for the parameters' own type. With delayed scaling,
`history` is how many past steps set a scale, each unit of `margin` halves it, and `state_dict` includes both. With
`ranks`, a `warploom.distributed.Communicator`, each amax is the largest of all ranks, which keeps their scales equal.
"""

from typing import Any, Literal

import torch

from warploom._activation import Activation, number_of
from warploom._errors import InvalidArgumentError
from warploom._fp8_training import Activate, Fp8State, Norm, Scaling, fp8_linear
from warploom._matmul import linear

__all__ = ["LayerNormLinear", "LayerNormMLP", "Linear"]


class Linear(torch.nn.Linear):  # type: ignore[misc]
    """`torch.nn.Linear`, whose checkpoints it loads. `forward` adds any `residual` in the same kernel."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        fp8: Scaling | None = None,
        history: int = 16,
        margin: int = 0,
        ranks: Any = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.fp8 = None if fp8 is None else Fp8State(fp8, history, margin, device, ranks)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        # A checkpoint from before FP8 was turned on starts the scales afresh.
        for name, buffer in self.named_buffers():
            state.setdefault(prefix + name, torch.zeros_like(buffer))
        super()._load_from_state_dict(state, prefix, *rest)

    def forward(self, x: Any, residual: Any = None) -> Any:
        if self.fp8 is None:
            return linear(x, self.weight, self.bias, residual=residual)
        return fp8_linear(self.fp8, x, self.weight, self.bias, residual)


class LayerNormLinear(Linear):
    """A norm over the last axis, and then `Linear`. In FP8, the norm's kernel writes the codes."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        norm: Literal["layer", "rms"] = "layer",
        eps: float = 1e-5,
        zero_centered: bool = False,
        **scaling: Any,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype, **scaling)
        if norm not in ("layer", "rms"):
            raise InvalidArgumentError(f"norm is {norm!r}; expected 'layer' or 'rms'")
        self.norm = Norm(norm == "rms", eps, zero_centered)
        self.norm_weight = torch.nn.Parameter(self.weight.new_full((in_features,), 0 if zero_centered else 1))
        self.norm_bias = None if norm == "rms" else torch.nn.Parameter(self.weight.new_zeros(in_features))

    def forward(self, x: Any, residual: Any = None) -> Any:
        parameters = self.norm_weight, self.norm_bias
        if self.fp8 is None:
            return linear(self.norm(x, *parameters), self.weight, self.bias, residual=residual)
        return fp8_linear(self.fp8, x, self.weight, self.bias, residual, self.norm, parameters)


class LayerNormMLP(torch.nn.Module):  # type: ignore[misc]
    """A norm, `fc1`, an activation and `fc2`. With `gated`, the first half of `fc1` gates its second half."""

    def __init__(
        self,
        features: int,
        hidden_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        activation: Activation = "gelu",
        gated: bool = False,
        norm: Literal["layer", "rms"] = "layer",
        eps: float = 1e-5,
        zero_centered: bool = False,
        **scaling: Any,
    ) -> None:
        super().__init__()
        number_of(activation)
        self.activation = Activate(activation, gated)
        wide, rest = hidden_features * (2 if gated else 1), (bias, device, dtype)
        self.fc1 = LayerNormLinear(features, wide, *rest, norm=norm, eps=eps, zero_centered=zero_centered, **scaling)
        self.fc2 = Linear(hidden_features, features, *rest, **scaling)

    def forward(self, x: Any, residual: Any = None) -> Any:
        first, second = self.fc1, self.fc2
        if second.fp8 is not None:
            return fp8_linear(second.fp8, first(x), second.weight, second.bias, residual, self.activation)
        x = first.norm(x, first.norm_weight, first.norm_bias)
        x = linear(x, first.weight, first.bias, activation=self.activation.kind, gated=self.activation.gated)
        return second(x, residual)
