"""Attention over tensors."""

import sys
from collections.abc import Sequence
from typing import Any, Literal

from warploom._dispatch import Array, autocast, call
from warploom._errors import InvalidArgumentError
from warploom._rules import MaskFunction, ScoreFunction, rule_arguments

Alignment = Literal["bottom_right", "top_left"]
Window = tuple[int | None, int | None]


def window_sides(operation: str, window: Window) -> Window:
    try:
        left, right = window
    except (TypeError, ValueError):
        raise TypeError(f"{operation}: window is {window!r}; expected a pair (left, right)") from None
    return left, right


def _drawn_seed(like: Any) -> Any:
    """Drawn on the device, so each replay of a CUDA graph gets a new one, and a checkpoint's replay the same."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(like, torch.Tensor):
        return None
    return torch.randint(2**63 - 1, (1,), dtype=torch.int64, device=like.device)


def _inputs(
    q: Any, k: Any, v: Any, causal: bool = False, scale: float | None = None, window: Window = (None, None),
    alignment: str = "bottom_right", bias: Any = None, mask: Any = None, softcap: float | None = None,
    alibi_slopes: Any = None, sinks: Any = None, score_mod: ScoreFunction = None, mask_mod: MaskFunction = None,
    block_mask: Any = None, dropout: float = 0.0, dropout_seed: Any = None, dropout_mask: Any = None,
    q_lengths: Any = None, kv_lengths: Any = None, cu_seqlens_q: Any = None, cu_seqlens_k: Any = None,
    batch_invariant: bool = False, deterministic: bool = False, engine: str = "",
) -> tuple[Any, ...]:  # fmt: skip
    """In the order of the operators' schemas in _torch_attention.py."""
    return (
        q, k, v, causal, scale, *window_sides("attention", window), alignment, bias, mask, softcap, alibi_slopes, sinks,
        *rule_arguments(score_mod, mask_mod), block_mask, dropout, dropout_seed, dropout_mask, q_lengths, kv_lengths,
        cu_seqlens_q, cu_seqlens_k, batch_invariant, deterministic, engine,
    )  # fmt: skip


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
    score_mod: ScoreFunction = None,
    mask_mod: MaskFunction = None,
    block_mask: Array | None = None,
    dropout: float = 0.0,
    dropout_seed: Array | None = None,
    dropout_mask: Array | None = None,
    q_lengths: Array | None = None,
    kv_lengths: Array | None = None,
    cu_seqlens_q: Array | None = None,
    cu_seqlens_k: Array | None = None,
    batch_invariant: bool = False,
    deterministic: bool = False,
    return_lse: bool = False,
    return_max_sum: bool = False,
    engine: str = "",
) -> Any:
    """Computes softmax(scale * q k^T) v. All options combine, and PyTorch tensors get gradients.

    Scores are scaled, capped, given bias and ALiBi, passed to `score_mod` and masked, in that order. A row that sees no
    key gives zeros.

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
        score_mod: Gives a new score from (score, batch, head, query, key), which are `Expr`s. It may index arrays.
        mask_mod: Says from (batch, head, query, key) whether to keep a score.
        block_mask: For each 128 x 128 scores: 0 skips them, 1 applies the masks, and 2 does not. See `block_mask`.
        dropout: The chance that a weight becomes zero. The others are divided by 1 - dropout.
        dropout_seed: One int32 or int64 beside `q`. With PyTorch it is drawn from the device's generator by default.
        dropout_mask: In place of a seed: boolean, True keeps; broadcasts like `bias`.
        q_lengths: int32 [batch]. Rows past a length give zeros.
        kv_lengths: int32 [batch]. Keys past a length may hold anything.
        cu_seqlens_q: int32 [batch + 1], the running total of query lengths.
        cu_seqlens_k: The same for keys.
        batch_invariant: Give a sequence's result the same bits in any batch, at some cost in speed.
        deterministic: Give gradients the same bits on every run. `torch.use_deterministic_algorithms` does so too.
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
    q, k, v, bias = autocast(q, k, v, bias)
    if dropout and dropout_seed is None and dropout_mask is None:
        dropout_seed = _drawn_seed(q)
    inputs = _inputs(
        q, k, v, causal, scale, window, alignment, bias, mask, softcap, alibi_slopes, sinks, score_mod, mask_mod,
        block_mask, dropout, dropout_seed, dropout_mask, q_lengths, kv_lengths, cu_seqlens_q, cu_seqlens_k,
        batch_invariant, deterministic, engine,
    )  # fmt: skip
    return call("attention", (*inputs, return_lse, return_max_sum))


def attention_backward(
    grad: Array,
    out: Array,
    lse: Array | tuple[Array, Array],
    q: Array,
    k: Array,
    v: Array,
    *,
    grad_lse: Array | None = None,
    wanted: Sequence[Literal["bias", "alibi_slopes", "sinks"]] = (),
    **options: Any,
) -> tuple[Array, ...]:
    """The gradients of `q`, `k` and `v`, and then those of `wanted`, for arrays with no autograd.

    `out`, `lse` and `options` are those of the forward call. `out` and `lse` may also have been merged over more keys.
    In place of `lse`, the pair from `return_max_sum` stays exact where a bias pushes a whole row toward -inf.
    """
    names = ("bias", "alibi_slopes", "sinks")
    if any(name not in names or options.get(name) is None for name in wanted):
        raise InvalidArgumentError(f"attention_backward: wanted is {wanted}; expected those of {names} that are given")
    statistics = (None, *lse) if isinstance(lse, tuple) else (lse, None, None)
    bits = sum(1 << names.index(name) for name in set(wanted))
    results = call("attention_backward", (*_inputs(q, k, v, **options), out, *statistics, grad, grad_lse, bits))
    in_order = [name for name in names if name in wanted]
    return (*results[:3], *(results[3 + in_order.index(name)] for name in wanted))


def merge_attention(first: tuple[Array, Array], second: tuple[Array, Array]) -> tuple[Array, Array]:
    """Combines attention over two disjoint sets of keys into attention over both.

    Each state is a pair of output and log-sum-exp, as `return_lse` gives it. Give a sink to only one of them.
    """
    (out, lse), (other_out, other_lse) = first, second
    merged: tuple[Array, Array] = call("merge_attention", (out, lse, other_out, other_lse))
    return merged
