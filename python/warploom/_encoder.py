"""Self-attention over one tensor that holds Q, K and V."""

from typing import Any

from warploom._attention import attention
from warploom._dispatch import Array, call
from warploom._errors import InvalidArgumentError


def qkv_attention(
    qkv: Array,
    *,
    heads: int = 0,
    lengths: Array | None = None,
    cu_seqlens: Array | None = None,
    scale: float | None = None,
    qkv_scale: Array | None = None,
    out_scale: Array | None = None,
    engine: str = "",
) -> Any:
    """Reads the layouts of TensorRT's BERT plugin in place. For more options, give `attention` views of the first two.

    Args:
        qkv: [position, batch, head, 3, channel]; [token, head, 3, channel] with `cu_seqlens`; or interleaved 8-bit
            codes, [3 x heads x channels / 32, token, 32] with `cu_seqlens`.
        heads: For the interleaved layout.
        lengths: int32 [batch], for the first layout. Keys past a length are padding.
        cu_seqlens: int32 [batch + 1], the running total of lengths.
        scale: 1/sqrt(channels) by default.
        qkv_scale: One float32, which the codes in `qkv` are multiplied by.
        out_scale: The same for the result, which then has the type of `qkv`.

    Returns:
        An array laid out like `qkv`, without its threefold axis.
    """
    x: Any = qkv
    if lengths is not None and x.ndim != 5:
        raise InvalidArgumentError("qkv_attention: lengths are given for packed tokens; expected cu_seqlens alone")
    if x.ndim == 3:
        return call("interleaved_attention", (x, heads, scale, cu_seqlens, qkv_scale, out_scale, engine))
    if x.ndim not in (4, 5) or x.shape[-2] != 3 or heads not in (0, x.shape[-3]):
        raise InvalidArgumentError(
            f"qkv_attention: qkv has shape {list(x.shape)}; expected [position, batch, {heads or 'head'}, 3, channel],"
            " the same with tokens for the first two axes, or [3 x channels / 32, token, 32]"
        )
    # Through views, which keeps autograd.
    fixed = x.ndim == 5
    x = x.swapaxes(0, 1) if fixed else x
    out = attention(
        x[..., 0, :], x[..., 1, :], x[..., 2, :], scale=scale, kv_lengths=lengths, cu_seqlens_q=cu_seqlens,
        cu_seqlens_k=cu_seqlens, q_scales=qkv_scale, k_scales=qkv_scale, v_scales=qkv_scale, out_scale=out_scale,
        engine=engine,
    )  # fmt: skip
    return out.swapaxes(0, 1) if fixed else out
