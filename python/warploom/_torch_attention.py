"""Attention and its gradients as PyTorch operators, and the autograd function that joins them."""

from typing import Any, NamedTuple

import torch
from torch.autograd.function import once_differentiable

from warploom import _core
from warploom._torch_ops import RULES, SCORES, attention_results, listed, operator


class Inputs(NamedTuple):
    """What both operators start with."""

    q: Any
    k: Any
    v: Any
    causal: bool
    scale: float | None
    window_left: int | None
    window_right: int | None
    alignment: str
    bias: Any
    mask: Any
    softcap: float | None
    alibi_slopes: Any
    sinks: Any
    score_mod: str | None
    mask_mod: str | None
    arrays: list[Any]
    block_mask: Any
    dropout: float
    dropout_seed: Any
    dropout_mask: Any
    q_lengths: Any
    kv_lengths: Any
    cu_seqlens_q: Any
    cu_seqlens_k: Any
    batch_invariant: bool
    deterministic: bool
    engine: str


_INPUTS = (
    f"Tensor q, Tensor k, Tensor v, {SCORES}, Tensor? bias, Tensor? mask, float? softcap, Tensor? alibi_slopes,"
    f" Tensor? sinks, {RULES}, Tensor? block_mask, float dropout, Tensor? dropout_seed, Tensor? dropout_mask,"
    " Tensor? q_lengths, Tensor? kv_lengths, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, bool batch_invariant,"
    " bool deterministic, str engine"
)
_COUNT = len(Inputs._fields)
_OPTIONAL_GRADIENTS = ("bias", "alibi_slopes", "sinks")

_forward = operator(
    "attention",
    f"({_INPUTS}, bool return_lse, bool return_max_sum) -> Tensor[]",
    lambda q, k, v, *rest: attention_results(q, v.size(-1), rest[-2] + 2 * rest[-1]),
    listed,
)


def _empty_gradients(*arguments: Any) -> list[Any]:
    inputs = Inputs(*arguments[:_COUNT])
    optional = [*(getattr(inputs, name) for name in _OPTIONAL_GRADIENTS), *inputs.arrays]
    wanted = [x for place, x in enumerate(optional) if arguments[-1] >> place & 1]
    return [torch.empty_like(inputs.q), *(x.new_empty(x.shape) for x in (inputs.k, inputs.v, *wanted))]


# `wanted` has a bit for the bias, the slopes, the sinks, and each array of the rules.
attention_backward = operator(
    "attention_backward",
    f"({_INPUTS}, Tensor out, Tensor? lse, Tensor? row_max, Tensor? row_sum,"
    " Tensor grad, Tensor? grad_lse, int wanted) -> Tensor[]",
    _empty_gradients,
    listed,
)


def _run(name: str, through_dispatcher: Any, arguments: tuple[Any, ...]) -> list[Any]:
    results = getattr(_core, name)(arguments, False)
    return through_dispatcher(*arguments) if results is None else listed(results)


class _Attention(torch.autograd.Function):  # type: ignore[misc]
    """Autograd looks into no list, so the rules' arrays follow the other arguments."""

    @staticmethod
    def forward(ctx: Any, return_lse: bool, *flat: Any) -> tuple[Any, ...]:
        results = _run("attention", _forward, (*_unflattened(flat), return_lse, True))
        ctx.places = [place for place, x in enumerate(flat) if isinstance(x, torch.Tensor)]
        ctx.others = [None if isinstance(x, torch.Tensor) else x for x in flat]
        ctx.save_for_backward(results[0], *results[-2:], *(flat[place] for place in ctx.places))
        ctx.mark_non_differentiable(*results[-2:])
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    @once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, grad: Any, *grads: Any) -> tuple[Any, ...]:
        out, row_max, row_sum, *tensors = ctx.saved_tensors
        flat = list(ctx.others)
        for place, tensor in zip(ctx.places, tensors, strict=True):
            flat[place] = tensor
        inputs = _unflattened(flat)
        # The knobs of a forward engine mean nothing to a backward one.
        inputs = inputs._replace(
            deterministic=inputs.deterministic or torch.are_deterministic_algorithms_enabled(),
            engine="portable" if inputs.engine.startswith("portable") else "",
        )
        optional = [*map(Inputs._fields.index, _OPTIONAL_GRADIENTS), *range(_COUNT, _COUNT + _score_arrays(inputs))]
        wanted = [place for place in optional if ctx.needs_input_grad[1 + place]]
        # The gradient of a sum has strides of zero, which the fast kernels cannot read.
        grad = torch.zeros_like(out) if grad is None else grad if grad.stride(-1) == 1 else grad.contiguous()
        bits = sum(1 << optional.index(place) for place in wanted)
        results = _run(
            "attention_backward",
            attention_backward,
            (*inputs, out, None, row_max, row_sum, grad, grads[0] if len(grads) == 3 else None, bits),
        )
        gradients = dict(zip((0, 1, 2, *wanted), results, strict=True))
        return None, *(gradients.get(place) for place in range(len(flat)))


def _score_arrays(inputs: Inputs) -> int:
    return 0 if inputs.score_mod is None else _core.score_rule_arrays(inputs.score_mod)


def _unflattened(flat: Any) -> Inputs:
    return Inputs(*flat[:_COUNT])._replace(arrays=list(flat[_COUNT:]))


def attention(*arguments: Any) -> Any:
    inputs, (return_lse, return_max_sum) = Inputs(*arguments[:_COUNT]), arguments[_COUNT:]
    flat = (*inputs._replace(arrays=[]), *inputs.arrays)
    if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in flat):
        results = _Attention.apply(return_lse, *flat)[: 1 + return_lse + 2 * return_max_sum]
    else:
        results = _run("attention", _forward, arguments)
    return results[0] if len(results) == 1 else tuple(results)


# Dynamo need not read any of this. The tracing after it does, with fake tensors.
torch.compiler.allow_in_graph(attention)
