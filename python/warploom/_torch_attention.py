"""Attention and its gradients as PyTorch operators, and the autograd function that joins them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from warploom import _core
from warploom._errors import InvalidArgumentError
from warploom._frameworks import dtype_name
from warploom._quantize import quantize
from warploom._torch_ops import RULES, SCORES, attention_results, listed, operator

# What both operators start with.
_INPUTS = (
    f"Tensor q, Tensor k, Tensor v, {SCORES}, Tensor? bias, Tensor? mask, float? softcap, Tensor? alibi_slopes,"
    f" Tensor? sinks, {RULES}, Tensor? block_mask, float dropout, Tensor? dropout_seed, Tensor? dropout_mask,"
    " Tensor? q_lengths, Tensor? kv_lengths, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, Tensor? q_scales,"
    " Tensor? k_scales, Tensor? v_scales, bool tiled_scales, str? quantize, Tensor? out_scale, bool batch_invariant,"
    " bool deterministic, str engine"
)
_TYPES = {name: kind for kind, name in map(str.split, _INPUTS.split(", "))}
_PLACE = {name: place for place, name in enumerate(_TYPES)}
_TENSORS = [_PLACE[name] for name, kind in _TYPES.items() if kind in ("Tensor", "Tensor?")]
_OPTIONAL_GRADIENTS = [_PLACE[name] for name in ("bias", "alibi_slopes", "sinks")]
_ARRAYS = _PLACE["arrays"]


def _retyped(x: Any, dtype: str | None) -> Any:
    return x if dtype is None or getattr(torch, dtype) == x.dtype else x.new_empty(x.shape, dtype=getattr(torch, dtype))


def _empty_results(q: Any, _k: Any, v: Any, *rest: Any) -> list[Any]:
    dtype, has_amax, has_lse, has_max_sum = rest[-4:]
    out, *statistics = attention_results(q, v.size(-1), has_lse + 2 * has_max_sum)
    return [_retyped(out, dtype), *[q.new_empty(2, dtype=torch.float32)] * has_amax, *statistics]


_forward = operator(
    "attention",
    f"({_INPUTS}, str? out_dtype, bool return_amax, bool return_lse, bool return_max_sum) -> Tensor[]",
    _empty_results,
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
    dtype, has_amax = rest[-3:-1]
    gradients = [_retyped(x, dtype) for x in (torch.empty_like(q), k.new_empty(k.shape), v.new_empty(v.shape))]
    return [*gradients, *(x.new_empty(x.shape) for x in wanted), *[q.new_empty(4, dtype=torch.float32)] * has_amax]


# `wanted` has a bit for the bias, the slopes, the sinks, and each array of the rules.
attention_backward = operator(
    "attention_backward",
    f"({_INPUTS}, Tensor out, Tensor? lse, Tensor? row_max, Tensor? row_sum,"
    " Tensor grad, Tensor? grad_lse, Tensor? grad_scales, Tensor? result_scales, str? result_dtype,"
    " bool return_amax, int wanted) -> Tensor[]",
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
    grad_lse, needs = grads[-3] if ctx.has_lse else None, ctx.needs_input_grad[4:]
    wanted = sum(needed << place for place, needed in enumerate(needs))
    grad_scales, dtype = None, dtype_name(out.dtype)
    if inputs[0].itemsize == 1:
        coded = quantize(grad, "mxfp8" if inputs[_PLACE["tiled_scales"]] else "e5m2")
        grad, grad_scales = coded.data, coded.scales
    arguments = *inputs, out, None, row_max, row_sum, grad, grad_lse, grad_scales, None, dtype, False, wanted
    grad_q, grad_k, grad_v, *others = _run("attention_backward", attention_backward, arguments)
    return None, grad_q, grad_k, grad_v, *(others.pop(0) if needed else None for needed in needs)


_backward_once = once_differentiable(_backward)


class _Attention(torch.autograd.Function):  # type: ignore[misc]
    """Each argument costs host time, so only those that may have a gradient are shown to autograd."""

    @staticmethod
    def forward(ctx: Any, arguments: tuple[Any, ...], *_shown: Any) -> tuple[Any, ...]:
        results = _run("attention", _forward, (*arguments[:-1], True))
        ctx.save_for_backward(results[0], *results[-2:], *(arguments[place] for place in _TENSORS), *arguments[_ARRAYS])
        ctx.options = options = list(arguments[:-4])
        ctx.has_lse = arguments[-2]
        for place in (*_TENSORS, _ARRAYS):
            options[place] = None
        ctx.mark_non_differentiable(*results[1 : 1 + arguments[-3]], *results[-2:])
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return (_backward_once if torch.is_grad_enabled() else _backward)(ctx, *grads)


def attention(*arguments: Any) -> Any:
    shown = *arguments[:3], *_differentiable(arguments)
    if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in shown):
        q, dtype = arguments[0], arguments[-4]
        if (
            q.itemsize == 1
            or (dtype is not None and getattr(torch, dtype) != q.dtype)
            or arguments[_PLACE["out_scale"]] is not None
        ):
            raise InvalidArgumentError(
                "attention: an input requires a gradient, but there are codes or an out_scale;"
                " expected fp8_attention, attention_backward or no_grad"
            )
        results = _Attention.apply(arguments, *shown)[: 1 + arguments[-3] + arguments[-2] + 2 * arguments[-1]]
    else:
        results = _run("attention", _forward, arguments)
    return results[0] if len(results) == 1 else tuple(results)


def attention_of_codes(q: Any, k: Any, v: Any, *arguments: Any) -> Any:
    """`arguments` hold the codes of `q`, `k` and `v`, which get the gradients."""
    return _Attention.apply(arguments, q, k, v, *_differentiable(arguments))[0]


# Dynamo need not read any of this. The tracing after it does, with fake tensors.
torch.compiler.allow_in_graph([attention, attention_of_codes])
