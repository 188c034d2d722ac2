"""Attention over tensors."""

import sys
from collections.abc import Sequence
from typing import Any, Literal

from warploom._coded import CODED, coded_gradient, codes_and_scales, result_type
from warploom._dispatch import Array, autocast, call
from warploom._errors import InvalidArgumentError
from warploom._quantize import quantize as quantized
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
    q_scales: Any = None, k_scales: Any = None, v_scales: Any = None, quantize: str | None = None,
    out_scale: Any = None, batch_invariant: bool = False, deterministic: bool = False, engine: str = "",
) -> tuple[Any, ...]:  # fmt: skip
    """In the order of the operators' schemas in _torch_attention.py."""
    tiled = False
    if isinstance(q, CODED) or isinstance(k, CODED) or isinstance(v, CODED):
        if q_scales is not None or k_scales is not None or v_scales is not None:
            raise InvalidArgumentError(
                "attention: scales are given for quantised tensors; expected plain codes with them"
            )
        (q, k, v), (q_scales, k_scales, v_scales), tiled = codes_and_scales(q, k, v)
    return (
        q, k, v, causal, scale, *window_sides("attention", window), alignment, bias, mask, softcap, alibi_slopes, sinks,
        *rule_arguments(score_mod, mask_mod), block_mask, dropout, dropout_seed, dropout_mask, q_lengths, kv_lengths,
        cu_seqlens_q, cu_seqlens_k, q_scales, k_scales, v_scales, tiled, quantize, out_scale, batch_invariant,
        deterministic, engine,
    )  # fmt: skip


_TILED = -6  # Its place among those.


def attention(
    q: Any,
    k: Any,
    v: Any,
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
    q_scales: Array | None = None,
    k_scales: Array | None = None,
    v_scales: Array | None = None,
    quantize: Literal["int8", "e4m3"] | None = None,
    out_scale: Array | None = None,
    out_dtype: Any = None,
    batch_invariant: bool = False,
    deterministic: bool = False,
    return_amax: bool = False,
    return_lse: bool = False,
    return_max_sum: bool = False,
    engine: str = "",
) -> Any:
    """Computes softmax(scale * q k^T) v. All options combine, and PyTorch tensors get gradients.

    Scores are scaled, capped, given bias and ALiBi, passed to `score_mod` and masked, in that order. A row that sees no
    key gives zeros.

    Args:
        q: [batch, position, head, channel], or [token, head, channel] with `cu_seqlens_q`. Any strides. It may
            also be int8 or FP8: plain codes, a `QuantizedTensor` or a `ScaledTensor`.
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
        q_scales: What the codes in `q` are multiplied by: float32 or E8M0, with the axes of `q` or the last few. An
            axis has one scale, or one for each block of a power of two of places.
        k_scales: The same for `k`.
        v_scales: The same for `v`.
        quantize: Lets 16-bit inputs be quantised to this type, in blocks, where 8-bit products can run.
        out_scale: One float32, which divides the result before it is rounded.
        out_dtype: That of `q`, int8 or FP8. For codes it may be any floating type, and is bfloat16 with no `out_scale`.
        batch_invariant: Give a sequence's result the same bits in any batch, at some cost in speed.
        deterministic: Give gradients the same bits on every run. `torch.use_deterministic_algorithms` does so too.
        return_amax: Also return float32 [2]: the largest magnitudes of the unscaled result, and of the weights.
        return_lse: Also return the natural logarithm of the softmax's denominator.
        return_max_sum: Also return each row's largest score, and its sum of exp(score - largest).
        engine: Overrides the choice of kernel, as in "portable" or "hopper:block_keys=96".

    Returns:
        The output, shaped like `q` with the channels of `v`. With any `return_` option, a tuple of it and those
        results, in that order. Statistics are float32 [batch, head, query], or [head, token] for packed queries.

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
        q_scales, k_scales, v_scales, quantize, out_scale, batch_invariant, deterministic, engine,
    )  # fmt: skip
    is_plain = out_dtype is None and getattr(inputs[0], "itemsize", 0) > 1
    dtype = (
        None
        if is_plain or not hasattr(inputs[0], "dtype")
        else result_type(inputs[0], out_dtype, out_scale is not None)
    )
    return call("attention", (*inputs, dtype, return_amax, return_lse, return_max_sum))


def fp8_attention(q: Any, k: Any, v: Any, *, format: Literal["e4m3", "mxfp8"] = "e4m3", **options: Any) -> Any:
    """`attention` for training in FP8 with current scaling, on 16-bit PyTorch tensors. Autograd keeps only their codes.

    With "e4m3" each tensor has one scale, and the output's gradient is E5M2. `options` are those of `attention`, but
    for those about results.
    """
    from warploom import _torch_attention

    if format not in ("e4m3", "mxfp8"):
        raise InvalidArgumentError(f"fp8_attention: format is {format!r}; expected 'e4m3' or 'mxfp8'")
    values = autocast(q, k, v)
    if options.get("dropout") and options.get("dropout_seed") is None and options.get("dropout_mask") is None:
        options["dropout_seed"] = _drawn_seed(q)
    q, k, v = (quantized(x.detach(), format) for x in values)
    results = result_type(values[0], None, False), False, False, False
    return _torch_attention.attention_of_codes(*values, *_inputs(q, k, v, **options), *results)


def attention_backward(
    grad: Any,
    out: Array,
    lse: Array | tuple[Array, Array],
    q: Any,
    k: Any,
    v: Any,
    *,
    grad_lse: Array | None = None,
    wanted: Sequence[Literal["bias", "alibi_slopes", "sinks"]] = (),
    result_scales: Array | None = None,
    result_dtype: Any = None,
    return_amax: bool = False,
    **options: Any,
) -> tuple[Array, ...]:
    """The gradients of `q`, `k` and `v`, and then those of `wanted`, for arrays with no autograd.

    `out`, `lse` and `options` are those of the forward call. `out` and `lse` may also have been merged over more keys.
    In place of `lse`, the pair from `return_max_sum` stays exact where a bias pushes a whole row toward -inf.

    With 8-bit inputs, `grad` may be quantised too. `result_scales`, float32 [3], and `result_dtype` are to the three
    gradients what `out_scale` and `out_dtype` are to the output. `return_amax` adds a last result, float32 [4]: their
    largest magnitudes, and that of the gradient of the dot products.
    """
    names = ("bias", "alibi_slopes", "sinks")
    if any(name not in names or options.get(name) is None for name in wanted):
        raise InvalidArgumentError(f"attention_backward: wanted is {wanted}; expected those of {names} that are given")
    statistics = (None, *lse) if isinstance(lse, tuple) else (lse, None, None)
    bits = sum(1 << names.index(name) for name in set(wanted))
    inputs = _inputs(q, k, v, **options)
    grad, grad_scales = coded_gradient(grad, inputs[_TILED])
    encoding = grad_scales, result_scales, result_type(inputs[0], result_dtype, result_scales is not None), return_amax
    results = call("attention_backward", (*inputs, out, *statistics, grad, grad_lse, *encoding, bits))
    in_order = [name for name in names if name in wanted]
    return (*results[:3], *(results[3 + in_order.index(name)] for name in wanted), *results[3 + len(in_order) :])


def merge_attention(first: tuple[Array, Array], second: tuple[Array, Array]) -> tuple[Array, Array]:
    """Combines attention over two disjoint sets of keys into attention over both.

    Each state is a pair of output and log-sum-exp, as `return_lse` gives it. Give a sink to only one of them.
    """
    (out, lse), (other_out, other_lse) = first, second
    merged: tuple[Array, Array] = call("merge_attention", (out, lse, other_out, other_lse))
    return merged
