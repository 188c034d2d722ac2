"""Attention over tensors."""

from typing import Any, Literal

from warploom._dispatch import Array, call

Alignment = Literal["bottom_right", "top_left"]
Window = tuple[int | None, int | None]


def window_sides(operation: str, window: Window) -> Window:
    try:
        left, right = window
    except (TypeError, ValueError):
        raise TypeError(f"{operation}: window is {window!r}; expected a pair (left, right)") from None
    return left, right


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: Window = (None, None),
    alignment: Alignment = "bottom_right",
    bias: Array | None = None,
    mask: Array | None = None,
    softcap: float | None = None,
    alibi_slopes: Array | None = None,
    sinks: Array | None = None,
    q_lengths: Array | None = None,
    kv_lengths: Array | None = None,
    cu_seqlens_q: Array | None = None,
    cu_seqlens_k: Array | None = None,
    batch_invariant: bool = False,
    return_lse: bool = False,
    return_max_sum: bool = False,
    engine: str = "",
) -> Any:
    """Computes softmax(scale * q k^T) v. All options combine.

    Scores are scaled, capped, given bias and ALiBi, and masked, in that order. A row that sees no key gives zeros.

    Args:
        q: [batch, position, head, channel], or [token, head, channel] with `cu_seqlens_q`. Any strides.
        k: Like `q`. Its head count divides that of `q`.
        v: Like `k`, with a head count and channels of its own.
        causal: Hide the keys after the diagonal.
        scale: 1/sqrt(channels) by default.
        window: Keys kept before and after the diagonal; None for no limit.
        alignment: Which corner of the scores the diagonal passes through.
        bias: float32 or the type of `q`; broadcasts to [batch, head, query, key].
        mask: Boolean, True keeps; broadcasts like `bias`.
        softcap: A score s becomes softcap * tanh(s / softcap).
        alibi_slopes: [head] or [batch, head]; adds -slope * |distance from the diagonal|.
        sinks: [head]; a logit, not scaled, that joins the softmax and has no value.
        q_lengths: int32 [batch]. Rows past a length give zeros.
        kv_lengths: int32 [batch]. Keys past a length may hold anything.
        cu_seqlens_q: int32 [batch + 1], the running total of query lengths.
        cu_seqlens_k: The same for keys.
        batch_invariant: Give a sequence's result the same bits in any batch, at some cost in speed.
        return_lse: Also return the natural logarithm of the softmax's denominator.
        return_max_sum: Also return each row's largest score, and its sum of exp(score - largest).
        engine: Overrides the choice of kernel, as in "portable" or "hopper:block_keys=96".

    Returns:
        The output, shaped like `q` with the channels of `v`. With `return_lse` or `return_max_sum`, a tuple of it and
        those statistics, in that order: float32 [batch, head, query], or [head, token] for packed queries.

    Raises:
        InvalidArgumentError: An argument is wrong; the message names it.
        UnavailableError: GPU arrays were given, and the driver or NVRTC is missing.
    """
    arguments = (
        q, k, v, causal, scale, *window_sides("attention", window), alignment, bias, mask, softcap, alibi_slopes, sinks,
        q_lengths, kv_lengths, cu_seqlens_q, cu_seqlens_k, batch_invariant, engine, return_lse, return_max_sum,
    )  # fmt: skip
    return call("attention", arguments)


def merge_attention(first: tuple[Array, Array], second: tuple[Array, Array]) -> tuple[Array, Array]:
    """Combines attention over two disjoint sets of keys into attention over both.

    Each state is a pair of output and log-sum-exp, as `return_lse` gives it. Give a sink to only one of them.
    """
    (out, lse), (other_out, other_lse) = first, second
    merged: tuple[Array, Array] = call("merge_attention", (out, lse, other_out, other_lse))
    return merged
