"""Warploom's operations as PyTorch operators, for torch.compile, dispatch modes and tensor subclasses."""

from typing import Any

import torch

from warploom import _core


@torch.library.custom_op(
    "warploom::attention",
    mutates_args=(),
    schema="(Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? mask, Tensor? alibi_slopes, Tensor? sinks,"
    " Tensor? q_lengths, Tensor? kv_lengths, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, bool causal, float? scale,"
    " SymInt? window_left, SymInt? window_right, str alignment, float? softcap, str engine, bool return_lse,"
    " bool return_max_sum) -> Tensor[]",
)
def attention(*arguments: Any) -> Any:
    return _core.attention(*arguments, dispatched=True)


@attention.register_fake
def _attention_shapes(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *rest: Any) -> list[torch.Tensor]:
    return_lse, return_max_sum = rest[-2:]
    out = torch.empty_like(q) if q.size(-1) == v.size(-1) else q.new_empty(*q.shape[:-1], v.size(-1))
    rows, dtype = (*q.shape[:-3], q.size(-2), q.size(-3)), torch.promote_types(q.dtype, torch.float32)
    return [out, *(q.new_empty(rows, dtype=dtype) for _ in range(return_lse + 2 * return_max_sum))]
