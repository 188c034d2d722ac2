from functools import partial

import pytest
import torch
from oracle import assert_rows_close, check, check_attention, plain_attention
from torch.nn.functional import scaled_dot_product_attention

import warploom


def test_pytorchs_own_samples(randn, device):
    from torch.testing._internal.common_methods_invocations import op_db

    (info,) = (op for op in op_db if op.name == "nn.functional.scaled_dot_product_attention")
    samples = list(info.sample_inputs(device, randn(()).dtype))
    assert len(samples) > 10
    for sample in samples:
        inputs, options = [x / 9 for x in (sample.input, *sample.args)], sample.kwargs | {"dropout_p": 0.0}
        mask = options.get("attn_mask")
        exact = options | {"attn_mask": mask.double() if mask is not None and mask.is_floating_point() else mask}
        check(
            partial(warploom.scaled_dot_product_attention, **options),
            partial(scaled_dot_product_attention, **exact),
            *inputs,
            roundings=2,
        )
        assert warploom.scaled_dot_product_attention(*inputs, **sample.kwargs).isfinite().all()


@pytest.mark.parametrize(
    "shapes",
    [
        [(5, 8), (7, 8), (7, 4), (5, 7)],
        [(2, 3, 1, 5, 8), (3, 2, 7, 8), (2, 7, 8), (3, 1, 5, 7)],
        [(2, 2, 5, 8), (1, 1, 7, 8), (1, 1, 7, 8), (1, 7)],
        [(0, 2, 5, 8), (0, 2, 7, 8), (0, 2, 7, 8), (5, 7)],
    ],
)
def test_leading_axes_broadcast(device, shapes):
    check(
        warploom.scaled_dot_product_attention,
        scaled_dot_product_attention,
        *(torch.randn(shape, device=device) for shape in shapes),
    )


def test_grouped_heads_have_to_be_asked_for():
    q, k = torch.zeros(1, 4, 3, 8), torch.zeros(1, 2, 3, 8)
    with pytest.raises(ValueError, match="enable_gqa"):
        warploom.scaled_dot_product_attention(q, k, k)


def test_flash_attn_func_and_varlen(randn, device):
    q, k, v = randn(2, 30, 4, 64), randn(2, 48, 2, 64), randn(2, 48, 2, 64)
    slopes = torch.rand(4, device=device) / 8
    theirs = partial(plain_attention, scale=0.1, causal=True, window=(9, None), softcap=5, alibi_slopes=slopes)
    options = 0.0, 0.1, True, (9, -1), 5.0, slopes
    check_attention(lambda *x: warploom.flash_attn_func(*x, *options, return_attn_probs=True)[:2], theirs, q, k, v)
    steps = torch.arange(3, dtype=torch.int32, device=device)

    def varlen(q, k, v, **more):
        return warploom.flash_attn_varlen_func(
            q.flatten(0, 1), k, v, 30 * steps, 48 * steps, 30, 48, *options, **more
        ).view(q.shape)

    check(lambda q, k, v: varlen(q, k.flatten(0, 1), v.flatten(0, 1)), lambda *x: theirs(*x)[0], q, k, v, roundings=2)
    table = torch.arange(6, dtype=torch.int32, device=device).view(2, 3)
    assert_rows_close(varlen(q, k.view(6, 16, 2, 64), v.view(6, 16, 2, 64), block_table=table), theirs(q, k, v)[0])


def rotated(x, angles, interleaved):
    part = x[..., :32].double()
    pairs = part.unflatten(-1, (16, 2)) if interleaved else part.unflatten(-1, (2, 16)).mT
    turned = torch.view_as_real(
        torch.complex(*pairs.unbind(-1)) * torch.polar(torch.ones_like(angles), angles)[:, None]
    )
    return torch.cat([(turned if interleaved else turned.mT).flatten(-2), x[..., 32:]], -1).to(x.dtype)


@pytest.mark.parametrize(
    ("layout", "new", "causal"),
    [("plain", 0, False), ("plain", 3, True), ("chosen", 2, False), ("paged", 3, True), ("padded", 3, True)],
)
def test_flash_attn_with_kvcache(randn, device, layout, new, causal):
    ints = partial(torch.tensor, dtype=torch.int32, device=device)
    q, caches, fresh = randn(2, 3, 4, 64), randn(2, 3, 1000, 2, 64), randn(2, 2, new, 2, 64)
    lengths, rows, pads = (
        [700, 41],
        [2, 0] if layout == "chosen" else [0, 1],
        [300, 5] if layout == "padded" else [0, 0],
    )
    angles = torch.randn(1000, 16, dtype=torch.float64, device=device)
    options = {"cache_seqlens": ints(lengths), "causal": causal, "rotary_interleaved": causal}
    options |= {"k": fresh[0], "v": fresh[1], "rotary_cos": angles.cos(), "rotary_sin": angles.sin()} if new else {}
    options |= {
        "chosen": {"cache_batch_idx": ints(rows)},
        "paged": {"block_table": ints(range(10)).view(2, 5)},
        "padded": {"cache_leftpad": ints(pads)},
    }.get(layout, {})
    want = caches.clone()
    got = warploom.flash_attn_with_kvcache(
        q, *(caches.view(2, -1, 200, 2, 64) if layout == "paged" else caches), **options
    )
    for i, (length, row, pad) in enumerate(zip(lengths, rows, pads, strict=True)):
        own = rotated(q[i], angles[length : length + (3 if causal else 1)], causal) if new else q[i]
        want[0, row, length : length + new] = rotated(fresh[0, i], angles[length : length + new], causal)
        want[1, row, length : length + new] = fresh[1, i]
        assert_rows_close(
            got[i], plain_attention(own[None], *want[:, row, None, pad : length + new], causal=causal)[0][0]
        )
    assert_rows_close(caches, want.double())
