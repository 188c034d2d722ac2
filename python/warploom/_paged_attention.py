"""Attention over a paged cache."""

from typing import Any

from warploom._attention import Alignment, Window, window_sides
from warploom._dispatch import Array, call
from warploom._kv_cache import KVCache, PageTable, table_pair
from warploom._rope import Rope, rope_numbers
from warploom._rules import MaskFunction, ScoreFunction, rule_arguments


def paged_attention(
    q: Array,
    cache: KVCache,
    page_table: PageTable,
    kv_lengths: Array,
    *,
    k: Array | None = None,
    v: Array | None = None,
    q_lengths: Array | None = None,
    cu_seqlens_q: Array | None = None,
    q_bias: Array | None = None,
    k_bias: Array | None = None,
    v_bias: Array | None = None,
    rope: Rope | None = None,
    positions: Array | None = None,
    rope_bases: Array | None = None,
    logn_length: int | None = None,
    read_only_lengths: Array | None = None,
    causal: bool = True,
    scale: float | None = None,
    window: Window = (None, None),
    alignment: Alignment = "bottom_right",
    softcap: float | None = None,
    alibi_slopes: Array | None = None,
    sinks: Array | None = None,
    score_mod: ScoreFunction = None,
    mask_mod: MaskFunction = None,
    batch_invariant: bool = False,
    return_lse: bool = False,
    engine: str = "",
) -> Any:
    """Attention of each sequence's last queries over its cached keys: decode, chunked prefill, or a mix.

    New tokens get their bias, the rope and log-n scaling, in that order. Options not listed are those of `attention`.

    Args:
        q: [batch, position, head, channel], or [token, head, channel] with `cu_seqlens_q`.
        kv_lengths: int32 [batch], counting this call's tokens too. A sequence of length zero gives zeros.
        k: With `v`, one for each query. They are stored at the end of each sequence before it is read.
        q_bias: [head, channel], of the type of `q`. Likewise `k_bias` and `v_bias`.
        rope: Rotates `q` and `k`. For `positions` and `rope_bases`, see `apply_rope`.
        logn_length: A query at a position p past this is scaled by log(p) / log(logn_length).
        read_only_lengths: int32 [batch]. Positions before these are in pages that others share, and are not written.
        score_mod: To it and to `mask_mod`, a query's index is its position in the sequence.

    Returns:
        The output, or with `return_lse` a pair of it and the log-sum-exp.
    """
    if not isinstance(cache, KVCache):
        raise TypeError(f"paged_attention: cache is of type {type(cache).__name__}; expected a warploom.KVCache")
    arguments = (
        q, cache.storage, *cache._rest, *table_pair(page_table), kv_lengths, k, v, q_lengths, cu_seqlens_q,
        q_bias, k_bias, v_bias, rope_numbers("paged_attention", rope), positions, rope_bases, logn_length,
        read_only_lengths, causal, scale, *window_sides("paged_attention", window), alignment, softcap, alibi_slopes,
        sinks, batch_invariant, *rule_arguments(score_mod, mask_mod), engine, return_lse,
    )  # fmt: skip
    return call("paged_attention", arguments)
