"""Warploom as one of transformers' attention implementations."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import bidirectional_mask_function, prepare_padding_mask, sdpa_mask

from warploom._attention import attention
from warploom._paged_attention import paged_attention
from warploom._rope import Rope

NAME = "warploom"


@dataclass
class Batch:
    """Passed down to every layer in place of a mask. With `offsets`, all tokens lie in one row with no padding."""

    lengths: Any
    offsets: Any = None
    cache: Any = None
    new_tokens: Any = None  # For one position: whether each sequence has a token there.


def attend(
    module: Any,
    q: Any,
    k: Any,
    v: Any,
    mask: Any,
    *,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Any = None,
    sliding_window: int | None = None,
    warploom_batch: Batch | None = None,
    rope: Rope | None = None,
    position_ids: Any = None,
    **_others: Any,
) -> Any:
    """Tensors are [batch, position, head, channel]. Only a call with a cache may leave `rope` to this."""
    # Another model may share the config that names this implementation.
    invariant = hasattr(module, "warploom") and module.warploom.batch_invariant
    options: dict[str, Any] = {"scale": scaling, "batch_invariant": invariant}
    if q.dtype != v.dtype:  # Under autocast.
        q, k = q.to(v.dtype), k.to(v.dtype)
    if (batch := warploom_batch) is None:
        if mask is None:
            causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
            options |= {"causal": causal and q.size(1) > 1, "alignment": "top_left"}
        elif mask.dtype == torch.bool:
            options["mask"] = mask
        else:
            position_bias = mask if position_bias is None else position_bias + mask
        return attention(q, k, v, bias=position_bias, dropout=dropout, **options)

    if batch.offsets is not None:
        q, k, v = q[0], k[0], v[0]
    if batch.cache is None:
        offsets = {"cu_seqlens_q": batch.offsets, "cu_seqlens_k": batch.offsets}
        return attention(q, k, v, kv_lengths=batch.lengths, dropout=dropout, **offsets, **options)[None]
    positions = (
        None if rope is None else position_ids.expand(q.shape[:-2]) if batch.offsets is None else position_ids[0]
    )
    out = paged_attention(
        q, batch.cache.pages_of(module.layer_idx, k), batch.cache.table, batch.lengths, k=k, v=v,
        q_lengths=batch.new_tokens, cu_seqlens_q=batch.offsets, rope=rope, positions=positions,
        window=(None if sliding_window is None else sliding_window - 1, None), **options,
    )  # fmt: skip
    return out if batch.offsets is None else out[None]


def _interface(module: Any, q: Any, k: Any, v: Any, attention_mask: Any, **options: Any) -> tuple[Any, None]:
    return attend(module, q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), attention_mask, **options), None


def _mask(**request: Any) -> Any:
    """Padding alone needs one row of a mask, and no look at its values."""
    if request.get("mask_function") is not bidirectional_mask_function:
        return sdpa_mask(**request)
    length, offset = request["kv_length"], request.get("kv_offset", 0)
    padding = prepare_padding_mask(request.get("attention_mask"), length, offset)
    if padding is None:
        return sdpa_mask(**request)
    return padding[:, None, None, offset : offset + length].expand(-1, 1, request["q_length"], -1)


AttentionInterface.register(NAME, _interface)
AttentionMaskInterface.register(NAME, _mask)
