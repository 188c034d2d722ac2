"""Warploom's operations as PyTorch operators, for torch.compile, dispatch modes and tensor subclasses."""

from typing import Any

import torch

from warploom import _attention
from warploom._frameworks import Torch

_TORCH = Torch(torch)
_ATTENTION_ARRAYS = 11


@torch.library.custom_op(
    "warploom::attention",
    mutates_args=(),
    schema="(Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? mask, Tensor? alibi_slopes, Tensor? sinks,"
    " Tensor? q_lengths, Tensor? kv_lengths, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, bool causal, float? scale,"
    " SymInt? window_left, SymInt? window_right, str alignment, float? softcap, str engine, bool return_lse,"
    " bool return_max_sum) -> Tensor[]",
)
def attention(*arguments: Any) -> list[torch.Tensor]:
    results = _attention.run(arguments[:_ATTENTION_ARRAYS], arguments[_ATTENTION_ARRAYS:-2], *arguments[-2:])
    return [result for result in results if result is not None]


@attention.register_fake
def _attention_shapes(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *rest: Any) -> list[torch.Tensor]:
    return [result for result in _attention.allocate_results(_TORCH, q, v, *rest[-2:]) if result is not None]
