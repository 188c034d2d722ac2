"""Attention on PyTorch tensors, with PyTorch's and FlashAttention's signatures and conventions."""

import math
from typing import Any

from warploom._attention import attention
from warploom._errors import InvalidArgumentError
from warploom._kv_cache import KVCache
from warploom._paged_attention import paged_attention


def scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """As `torch.nn.functional.scaled_dot_product_attention`: tensors are [..., head, position, channel]."""
    import torch

    tensors = [query, key, value]
    if min(x.ndim for x in tensors) < 2:
        raise InvalidArgumentError(
            f"scaled_dot_product_attention: the ranks are {[x.ndim for x in tensors]}; expected two or more"
        )
    rank = max(x.ndim for x in tensors)
    heads = [x.size(-3) if x.ndim > 2 else 1 for x in tensors]
    if not enable_gqa and len({*heads} - {1}) > 1:
        raise InvalidArgumentError(
            f"scaled_dot_product_attention: the head counts are {heads}; expected equal ones, or enable_gqa"
        )
    is_usual = (
        query.ndim == key.ndim == value.ndim == 4
        and query.size(0) == key.size(0) == value.size(0)
        and heads[0] >= max(heads)
    )
    if not is_usual:
        batch = torch.broadcast_shapes(*(x.shape[:-3] for x in tensors))

        def with_four_axes(x: Any, heads: int = -1) -> Any:
            x = x[(None,) * (3 - x.ndim)]
            return x.expand(*batch, heads, -1, -1).reshape(math.prod(batch), max(heads, x.size(-3)), *x.shape[-2:])

        tensors = [with_four_axes(query, max(heads)), with_four_axes(key), with_four_axes(value)]
        if attn_mask is not None and attn_mask.ndim > 3:
            attn_mask = with_four_axes(attn_mask)
    is_boolean = attn_mask is not None and attn_mask.dtype == torch.bool
    out = attention(
        *(x.transpose(1, 2) for x in tensors),
        causal=is_causal,
        alignment="top_left",
        scale=scale,
        dropout=dropout_p,
        mask=attn_mask if is_boolean else None,
        bias=None if is_boolean else attn_mask,
    ).transpose(1, 2)
    return out if is_usual else out.reshape((*batch, *out.shape[1:])[-rank:])


def _flash_options(
    scale: float | None, causal: bool, window: tuple[int, int], softcap: float, slopes: Any
) -> dict[str, Any]:
    sides = tuple(None if side < 0 else side for side in window)
    return {
        "scale": scale,
        "causal": causal,
        "window": sides,
        "softcap": softcap if softcap > 0 else None,
        "alibi_slopes": slopes,
    }


def flash_attn_func(
    q: Any,
    k: Any,
    v: Any,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Any = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """As FlashAttention's. With `return_attn_probs` it gives the output, the log-sum-exp and None."""
    options = _flash_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    results = attention(
        q, k, v, dropout=dropout_p, deterministic=deterministic, return_lse=return_attn_probs, **options
    )
    return (*results, None) if return_attn_probs else results


def flash_attn_varlen_func(
    q: Any,
    k: Any,
    v: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Any = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Any = None,
) -> Any:
    """As FlashAttention's. The longest lengths are not needed, and not read."""
    options = _flash_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= {"cu_seqlens_q": cu_seqlens_q, "return_lse": return_attn_probs}
    if block_table is None:
        results = attention(
            q, k, v, cu_seqlens_k=cu_seqlens_k, dropout=dropout_p, deterministic=deterministic, **options
        )
    elif dropout_p:
        raise InvalidArgumentError(f"flash_attn_varlen_func: dropout_p is {dropout_p}; expected 0 with a block_table")
    else:
        results = paged_attention(q, KVCache.from_pools(k, v), block_table, cu_seqlens_k.diff(), **options)
    return (*results, None) if return_attn_probs else results


def _rotated(x: Any, cos: Any, sin: Any, positions: Any, interleaved: bool) -> Any:
    pairs, out = cos.size(-1), x.clone()
    parts = (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else (slice(pairs), slice(pairs, 2 * pairs))
    first, second = (x[..., part].float() for part in parts)
    cos, sin = (table[positions][:, :, None].float() for table in (cos, sin))
    out[..., parts[0]], out[..., parts[1]] = first * cos - second * sin, first * sin + second * cos
    return out


def flash_attn_with_kvcache(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    k: Any = None,
    v: Any = None,
    rotary_cos: Any = None,
    rotary_sin: Any = None,
    cache_seqlens: Any = None,
    cache_batch_idx: Any = None,
    cache_leftpad: Any = None,
    block_table: Any = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Any = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """As FlashAttention's: stores `k` and `v` at `cache_seqlens`, and attends over the cache."""
    import torch

    batch, lengths = q.size(0), cache_seqlens
    if (
        (k is None) != (v is None)
        or (k is not None and lengths is None)
        or (rotary_cos is None) != (rotary_sin is None)
        or (rotary_cos is not None and k is None)
    ):
        raise InvalidArgumentError(
            "flash_attn_with_kvcache: expected k with v and cache_seqlens, and rotary_cos with rotary_sin and k"
        )
    if not isinstance(lengths, torch.Tensor):
        capacity = k_cache.size(1) * (1 if block_table is None else block_table.size(1))
        lengths = q.new_full((batch,), capacity if lengths is None else lengths, dtype=torch.int32)
    options = _flash_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options["return_lse"] = return_softmax_lse
    if cache_leftpad is not None:
        options["mask_mod"] = lambda batch, _head, _query, key: key >= cache_leftpad[batch]
    if k is None and block_table is None and cache_batch_idx is None:
        return attention(q, k_cache[:batch], v_cache[:batch], kv_lengths=lengths, **options)

    if rotary_cos is not None:
        starts = lengths[:, None]
        is_local = causal or max(window_size) >= 0
        q = _rotated(
            q, rotary_cos, rotary_sin, starts + is_local * torch.arange(q.size(1), device=q.device), rotary_interleaved
        )
        k = _rotated(k, rotary_cos, rotary_sin, starts + torch.arange(k.size(1), device=q.device), rotary_interleaved)
    # A cache with no table is a pool with one page for each sequence.
    cache, table = KVCache.from_pools(k_cache, v_cache), block_table
    if table is None:
        table = (
            torch.arange(batch, dtype=torch.int32, device=q.device) if cache_batch_idx is None else cache_batch_idx
        )[:, None]
    if k is None:
        return paged_attention(q, cache, table, lengths, **options)
    if k.size(1) == q.size(1):
        return paged_attention(q, cache, table, lengths + k.size(1), k=k, v=v, **options)
    cache.append(k, v, table, lengths)
    return paged_attention(q, cache, table, lengths + k.size(1), **options)
