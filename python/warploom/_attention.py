"""Attention over tensors."""

from typing import Any, Literal, TypeVar

from warploom import _core
from warploom._frameworks import Framework, framework_of, needs_dispatcher

Array = TypeVar("Array")
Alignment = Literal["bottom_right", "top_left"]
Window = tuple[int | None, int | None]


def allocate_results(framework: Framework, q: Any, v: Any, return_lse: bool, return_max_sum: bool) -> list[Any]:
    """The output, log-sum-exp, row maximum and row sum, with None for those not wanted."""
    shape = q.shape
    try:
        same_width = shape[-1] == v.shape[-1]
    except (AttributeError, IndexError):
        same_width = True  # The library reports what is wrong with them.
    out = framework.empty_like(q) if same_width else framework.empty(q, (*shape[:-1], v.shape[-1]))
    if not (return_lse or return_max_sum):
        return [out, None, None, None]
    rows, dtype = (*shape[:-3], *shape[-2:-1], *shape[-3:-2]), framework.statistics_type(q)
    wanted = (return_lse, return_max_sum, return_max_sum)
    return [out, *(framework.empty(q, rows, dtype) if want else None for want in wanted)]


def run(arrays: tuple[Any, ...], settings: tuple[Any, ...], return_lse: bool, return_max_sum: bool) -> list[Any]:
    q = arrays[0]
    framework = framework_of("attention", "q", q)
    results = allocate_results(framework, q, arrays[2], return_lse, return_max_sum)
    _core.attention(framework, *results, *arrays, *settings)
    framework.finish(q)
    return results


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
    arrays = (q, k, v, bias, mask, alibi_slopes, sinks, q_lengths, kv_lengths, cu_seqlens_q, cu_seqlens_k)
    try:
        left, right = window
    except (TypeError, ValueError):
        raise TypeError(f"attention: window is {window!r}; expected a pair (left, right)") from None
    settings = (causal, scale, left, right, alignment, softcap, engine)
    if needs_dispatcher(arrays):
        from warploom import _torch_ops

        results = _torch_ops.attention(*arrays, *settings, return_lse, return_max_sum)
    else:
        results = run(arrays, settings, return_lse, return_max_sum)
    return tuple(x for x in results if x is not None) if return_lse or return_max_sum else results[0]
