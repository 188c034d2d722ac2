import random
from itertools import accumulate, pairwise

import pytest
import torch
from oracle import assert_rows_close, plain_attention
from torch.nn.functional import scaled_dot_product_attention

import warploom


def qkv(device, dtype=torch.bfloat16, queries=37, keys=53, channels=64):
    return [
        torch.randn(2, length, heads, channels, device=device, dtype=dtype)
        for length, heads in ((queries, 4), (keys, 2), (keys, 2))
    ]


def ints(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("causal", [False, True])
def test_agrees_with_pytorchs_attention(device, dtype, causal):
    q, k, v = qkv(device, dtype, 300, 300)
    want = scaled_dot_product_attention(
        *(x.double().transpose(1, 2) for x in (q, k, v)), is_causal=causal, enable_gqa=True
    )
    assert_rows_close(warploom.attention(q, k, v, causal=causal), want.transpose(1, 2))


@pytest.mark.parametrize("seed", range(10))
def test_random_options_agree_with_the_definition(device, seed):
    draw = random.Random(seed)
    queries, keys = draw.randint(1, 200), draw.randint(1, 200)
    q, k, v = qkv(device, torch.float64 if device == "cpu" else torch.float16, queries, keys)
    choices = {
        "causal": True,
        "scale": draw.uniform(-0.3, 0.3),
        "window": (draw.randint(0, 90), draw.choice([None, 7])),
        "alignment": "top_left",
        "bias": torch.randn(4, queries, keys, device=device),
        "mask": torch.rand(2, 1, queries, keys, device=device) < 0.6,
        "softcap": draw.uniform(0.5, 30),
        "alibi_slopes": torch.rand(2, 4, device=device) / 4,
        "sinks": torch.randn(4, device=device),
    }
    options = {name: value for name, value in choices.items() if draw.random() < 0.5}
    out, lse, top, total = warploom.attention(q, k, v[..., :40], return_lse=True, return_max_sum=True, **options)
    want, want_lse = plain_attention(q, k, v[..., :40], **options)
    assert_rows_close(out, want)
    for got in (lse, top + total.log()):
        torch.testing.assert_close(got.double(), want_lse, atol=1e-4, rtol=1e-5)


def test_packed_and_padded_sequences_equal_separate_calls(device):
    query_lengths, key_lengths = [5, 0, 140, 33], [9, 4, 140, 0]
    q, k, v = (torch.randn(4, 140, 2, 64, device=device, dtype=torch.bfloat16) for _ in range(3))
    padded = warploom.attention(
        q, k, v, causal=True, q_lengths=ints(query_lengths, device), kv_lengths=ints(key_lengths, device)
    )
    starts_q, starts_k = [0, *accumulate(query_lengths)], [0, *accumulate(key_lengths)]

    def pack(x, lengths):
        return torch.cat([row[:length] for row, length in zip(x, lengths, strict=True)])

    packed, lse = warploom.attention(
        pack(q, query_lengths),
        pack(k, key_lengths),
        pack(v, key_lengths),
        causal=True,
        cu_seqlens_q=ints(starts_q, device),
        cu_seqlens_k=ints(starts_k, device),
        return_lse=True,
    )
    for i, (begin, end) in enumerate(pairwise(starts_q)):
        want, want_lse = plain_attention(
            q[i : i + 1, : end - begin], k[i : i + 1, : key_lengths[i]], v[i : i + 1, : key_lengths[i]], causal=True
        )
        assert_rows_close(packed[begin:end], want[0])
        assert_rows_close(padded[i, : end - begin], want[0])
        assert not padded[i, end - begin :].any()
        torch.testing.assert_close(lse[:, begin:end].double(), want_lse[0], atol=1e-4, rtol=1e-5)


def test_views_of_one_projection(device):
    q, k, v = torch.randn(50, 2, 3, 4, 64, device=device, dtype=torch.bfloat16).transpose(0, 1).unbind(2)
    assert_rows_close(warploom.attention(q, k, v), plain_attention(q, k, v)[0])


def test_a_bad_length_gives_nan_and_sets_the_flag(device):
    out = warploom.attention(*qkv(device), kv_lengths=ints([53, 54], device))
    assert out[0].isfinite().all() and out[1].isnan().all()
    gpu = None if device == "cpu" else 0
    assert warploom.take_index_error(gpu)
    assert not warploom.take_index_error(gpu)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": [1.0]}, TypeError, "q is of type list"),
        ({"v": None}, TypeError, "v is of type NoneType"),
        ({"sinks": 1.0}, TypeError, "sinks is of type float"),
        ({"window": 4}, TypeError, "expected a pair"),
        ({"q": torch.tensor(1.0).bfloat16()}, ValueError, r"q is bfloat16 \[\]"),
        ({"k": torch.zeros(2, 53, 3, 64).bfloat16()}, ValueError, "a head count that divides q's 4"),
        ({"mask": torch.zeros(37, 53)}, warploom.InvalidArgumentError, "mask is float32 .* expected bool"),
        ({"bias": torch.zeros(37, 53, dtype=torch.complex64)}, ValueError, "bias has an unsupported 64-bit type"),
        ({"alignment": "left"}, ValueError, "alignment is 'left'"),
        ({"engine": "hopper"}, ValueError, "CPU tensors run only"),
    ],
)
def test_wrong_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        warploom.attention(**dict(zip("qkv", qkv("cpu"), strict=True)) | change)
