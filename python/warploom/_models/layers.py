"""The parts of a transformer layer. Each finds its weights under any of the names that the known families give them."""

from typing import Any

import torch

from warploom._activation import Activation
from warploom._matmul import grouped_linear
from warploom._models.attention import NAME, attend
from warploom._models.products import Quantizable, feed_forward, place_together, project, project_onto
from warploom._models.rope import rope_of
from warploom._models.swap import Replacement, is_plain, is_watched
from warploom._norm import layer_norm, rms_norm
from warploom._rope import apply_rope

_ACTIVATIONS: dict[str, Activation] = {
    "GELUActivation": "gelu",
    "NewGELUActivation": "gelu_tanh",
    "GELUTanh": "gelu_tanh",
    "SiLUActivation": "silu",
    "SiLU": "silu",
    "ReLU": "relu",
}


def _activation_of(module: Any) -> Any:
    """An `Activation`, or None."""
    return next(
        (_ACTIVATIONS[name] for child in module.children() if (name := type(child).__name__) in _ACTIVATIONS), None
    )


def _drops(module: Any) -> bool:
    return bool(module.training and "dropout" in module._modules and module.dropout.p > 0)


class RmsNorm(Replacement):
    def forward(self, hidden_states: Any) -> Any:
        # T5 returns to its weight's type after a layer that it keeps in float32.
        dtype = None if hidden_states.dtype == self.weight.dtype else self.weight.dtype
        return rms_norm(
            hidden_states,
            self.weight,
            eps=self.variance_epsilon,
            dtype=dtype,
            batch_invariant=self.warploom.batch_invariant,
        )


class LayerNorm(Replacement):
    def accepts(self) -> bool:
        return len(self.normalized_shape) == 1

    def forward(self, x: Any) -> Any:
        return layer_norm(x, self.weight, self.bias, eps=self.eps, batch_invariant=self.warploom.batch_invariant)


class Mlp(Replacement):
    _NAMES = (
        ("gate_proj", "up_proj", "down_proj"),
        ("wi_0", "wi_1", "wo"),
        ("wi", "wo"),
        ("c_fc", "c_proj"),
        ("fc1", "fc2"),
    )

    def accepts(self) -> bool:
        return _activation_of(self) is not None

    def prepare(self) -> None:
        self.warploom_kind = _activation_of(self)
        self.warploom_names = next(names for names in self._NAMES if names[0] in self._modules)
        if len(self.warploom_names) == 3:
            place_together([self._modules[name] for name in self.warploom_names[:2]])

    def forward(self, x: Any, residual: Any = None) -> Any:
        *first, last = (self._modules[name] for name in self.warploom_names)
        if _drops(self) or first[0].weight.dtype != last.weight.dtype:
            return super().forward(x) if residual is None else super().forward(x) + residual
        return feed_forward(x, first, self.warploom_kind, last, residual)


class Experts(Quantizable):
    def accepts(self) -> bool:
        return _activation_of(self) is not None

    def prepare(self) -> None:
        super().prepare()
        self.warploom_kind = _activation_of(self)

    def forward(self, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
        first, last = self.gate_up_proj, self.down_proj
        if self.reads_copies():
            first, last = (
                copy.of([x], self.warploom.weights) for copy, x in zip(self.warploom_copies, (first, last), strict=True)
            )
        experts, order = top_k_index.flatten().sort(stable=True)
        ends = torch.searchsorted(
            experts, torch.arange(self.num_experts, device=experts.device), right=True, out_int32=True
        )
        order, top_k, invariant = order.int(), top_k_index.size(1), self.warploom.batch_invariant
        x = grouped_linear(
            hidden_states,
            first,
            ends,
            gather=order,
            top_k=top_k,
            activation=self.warploom_kind,
            gated=True,
            batch_invariant=invariant,
        )
        x = grouped_linear(x, last, ends, scatter=order, batch_invariant=invariant).unflatten(0, (-1, top_k))
        weighted = x * top_k_weights[..., None]
        # PyTorch's own sum may change its order with the batch.
        total: Any = sum(weighted.unbind(1)) if invariant else weighted.sum(1)
        return total.to(hidden_states.dtype)


class AnyAttention(Replacement):
    """Keeps its own `forward`, which reaches Warploom through transformers' interface."""


class Attention(Replacement):
    """With one product for Q, K and V, and any RoPE applied by Warploom."""

    def prepare(self) -> None:
        self.warploom_rope = rope_of(self.config)
        place_together([self.q_proj, self.k_proj, self.v_proj])

    def is_fused(self) -> bool:
        knows_rope = self.warploom_rope is not None or not hasattr(self.config, "rope_parameters")
        return knows_rope and bool(self.config._attn_implementation == NAME)

    def forward(self, hidden_states: Any, *arguments: Any, residual: Any = None, **options: Any) -> Any:
        rope = self.warploom_rope
        if not self.is_fused() or (rope is not None and (arguments or options.get("position_ids") is None)):
            out, weights = super().forward(hidden_states, *arguments, **options)
            return out if residual is None else out + residual, weights
        q, k, v = (
            x.unflatten(-1, (-1, self.head_dim)) for x in project(hidden_states, self.q_proj, self.k_proj, self.v_proj)
        )
        if "q_norm" in self._modules:
            q, k = self.q_norm(q), self.k_norm(k)
        if rope is not None and "warploom_batch" not in options:
            q, k = (apply_rope(x, rope, positions=options["position_ids"].expand(x.shape[:2])) for x in (q, k))
            rope = None
        if (cache := options.get("past_key_values")) is not None:
            k, v = (x.transpose(1, 2) for x in cache.update(k.transpose(1, 2), v.transpose(1, 2), self.layer_idx))
        mask = arguments[0] if arguments else options.get("attention_mask")
        window = getattr(
            self,
            "sliding_window",
            getattr(self.config, "sliding_window", None) if self.config.model_type != "llama" else None,
        )
        dropout = self.attention_dropout if self.training else 0.0
        out = attend(
            self, q, k, v, mask, dropout=dropout, scaling=self.scaling, sliding_window=window, rope=rope, **options
        )
        return project_onto(out.flatten(-2), self.o_proj, residual), None


class DecoderLayer(Replacement):
    """Adds each residual in the product before it."""

    def forward(self, hidden_states: Any, *arguments: Any, **options: Any) -> Any:
        if arguments or not is_plain(self.self_attn, Attention):
            return super().forward(hidden_states, *arguments, **options)
        x = self.self_attn(self.input_layernorm(hidden_states), residual=hidden_states, **options)[0]
        normed = self.post_attention_layernorm(x)
        return self.mlp(normed, x) if is_plain(self.mlp, Mlp) else x + self.mlp(normed)


class BertLayer(Replacement):
    def accepts(self) -> bool:
        return not self.is_decoder and _activation_of(self.intermediate) is not None

    def prepare(self) -> None:
        own = self.attention.self
        self.warploom_kind = _activation_of(self.intermediate)
        place_together([own.query, own.key, own.value])

    def forward(self, hidden_states: Any, attention_mask: Any = None, *arguments: Any, **options: Any) -> Any:
        own, middle, last = self.attention.self, self.attention.output, self.output
        parts = self.attention, own, middle, self.intermediate, last
        if own.config._attn_implementation != NAME or _drops(middle) or _drops(last) or any(map(is_watched, parts)):
            return super().forward(hidden_states, attention_mask, *arguments, **options)
        q, k, v = (
            x.unflatten(-1, (-1, own.attention_head_size))
            for x in project(hidden_states, own.query, own.key, own.value)
        )
        out = attend(
            own,
            q,
            k,
            v,
            attention_mask,
            dropout=own.dropout.p if self.training else 0.0,
            scaling=own.scaling,
            **options,
        )
        x = middle.LayerNorm(project_onto(out.flatten(-2), middle.dense, hidden_states))
        return last.LayerNorm(feed_forward(x, [self.intermediate.dense], self.warploom_kind, last.dense, x))
