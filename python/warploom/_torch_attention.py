"""Attention and its gradients as PyTorch operators, and the autograd function that joins them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from warploom import _core
from warploom._torch_ops import RULES, SCORES, attention_results, listed, operator

# What both operators start with.
_INPUTS = (
    f"Tensor q, Tensor k, Tensor v, {SCORES}, Tensor? bias, Tensor? mask, float? softcap, Tensor? alibi_slopes,"
    f" Tensor? sinks, {RULES}, Tensor? block_mask, float dropout, Tensor? dropout_seed, Tensor? dropout_mask,"
    " Tensor? q_lengths, Tensor? kv_lengths, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, bool batch_invariant,"
    " bool deterministic, str engine"
)
_TYPES = {name: kind for kind, name in map(str.split, _INPUTS.split(", "))}
_PLACE = {name: place for place, name in enumerate(_TYPES)}
_TENSORS = [_PLACE[name] for name, kind in _TYPES.items() if kind in ("Tensor", "Tensor?")]
_OPTIONAL_GRADIENTS = [_PLACE[name] for name in ("bias", "alibi_slopes", "sinks")]
_ARRAYS = _PLACE["arrays"]

_forward = operator(
    "attention",
    f"({_INPUTS}, bool return_lse, bool return_max_sum) -> Tensor[]",
    lambda q, k, v, *rest: attention_results(q, v.size(-1), rest[-2] + 2 * rest[-1]),
    listed,
)


def _differentiable(inputs: Sequence[Any]) -> tuple[Any, ...]:
    """Those that may have a gradient besides q, k and v, in the order of the bits of `wanted`."""
    key = inputs[_PLACE["score_mod"]]
    return *(inputs[place] for place in _OPTIONAL_GRADIENTS), *inputs[_ARRAYS][
        : _core.score_rule_arrays(key) if key else 0
    ]


def _empty_gradients(q: Any, k: Any, v: Any, *rest: Any) -> list[Any]:
    wanted = [x for place, x in enumerate(_differentiable((q, k, v, *rest))) if rest[-1] >> place & 1]
    return [torch.empty_like(q), *(x.new_empty(x.shape) for x in (k, v, *wanted))]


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


def _backward(ctx: Any, grad: Any, *grads: Any) -> tuple[Any, ...]:
    out, row_max, row_sum, *tensors = ctx.saved_tensors
    inputs = list(ctx.options)
    for place, tensor in zip(_TENSORS, tensors, strict=False):
        inputs[place] = tensor
    inputs[_ARRAYS] = tensors[len(_TENSORS) :]
    inputs[_PLACE["deterministic"]] |= torch.are_deterministic_algorithms_enabled()
    # The knobs of a forward engine mean nothing to a backward one.
    inputs[_PLACE["engine"]] = "portable" if inputs[_PLACE["engine"]].startswith("portable") else ""
    # The gradient of a sum has strides of zero, which the fast kernels cannot read.
    grad = torch.zeros_like(out) if grad is None else grad if grad.stride(-1) == 1 else grad.contiguous()
    grad_lse, needs = grads[0] if len(grads) == 3 else None, ctx.needs_input_grad[4:]
    wanted = sum(needed << place for place, needed in enumerate(needs))
    arguments = *inputs, out, None, row_max, row_sum, grad, grad_lse, wanted
    grad_q, grad_k, grad_v, *others = _run("attention_backward", attention_backward, arguments)
    return None, grad_q, grad_k, grad_v, *(others.pop(0) if needed else None for needed in needs)


_backward_once = once_differentiable(_backward)


class _Attention(torch.autograd.Function):  # type: ignore[misc]
    """Each argument costs host time, so only those that may have a gradient are shown to autograd."""

    @staticmethod
    def forward(ctx: Any, arguments: tuple[Any, ...], *_shown: Any) -> tuple[Any, ...]:
        results = _run("attention", _forward, (*arguments[:-1], True))
        ctx.save_for_backward(results[0], *results[-2:], *(arguments[place] for place in _TENSORS), *arguments[_ARRAYS])
        ctx.options = options = list(arguments[:-2])
        for place in (*_TENSORS, _ARRAYS):
            options[place] = None
        ctx.mark_non_differentiable(*results[-2:])
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return (_backward_once if torch.is_grad_enabled() else _backward)(ctx, *grads)


def attention(*arguments: Any) -> Any:
    shown = *arguments[:3], *_differentiable(arguments)
    if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in shown):
        results = _Attention.apply(arguments, *shown)[: 1 + arguments[-2] + 2 * arguments[-1]]
    else:
        results = _run("attention", _forward, arguments)
    return results[0] if len(results) == 1 else tuple(results)


# Dynamo need not read any of this. The tracing after it does, with fake tensors.
torch.compiler.allow_in_graph(attention)
