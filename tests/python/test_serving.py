"""The paged cache and RoPE through Python, against oracles that share nothing with the library."""

import math

import numpy as np
import pytest
import torch
from conftest import needs_gpu
from oracle import assert_rows_close, plain_attention

import warploom
from warploom import KVCache, Rope


def ints(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def shuffled_table(batch, pages, device):
    return torch.randperm(batch * pages, device=device).int().view(batch, pages)


def turned(x, base=10000.0):
    half = x.size(-1) // 2
    angles = torch.arange(x.size(1), device=x.device)[:, None, None] * base ** (
        -torch.arange(half, device=x.device).double() / half
    )
    pairs = torch.complex(*x.double().chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([pairs.real, pairs.imag], -1)


@pytest.mark.parametrize(("format", "tolerance"), [(None, 2**-9), ("int8", 0.03), ("fp8", 0.12), ("int4", 0.35)])
def test_chunked_prefill_then_decode_equals_causal_attention(device, format, tolerance):
    q, k, v = (torch.randn(2, 100, heads, 64, device=device, dtype=torch.float16) for heads in (6, 2, 2))
    biases = {name: x[0, 0] / 4 for name, x in (("q_bias", q), ("k_bias", k), ("v_bias", v))}
    cache, table = KVCache(14, 16, 2, 64, dtype=q.dtype, format=format, device=device), shuffled_table(2, 7, device)
    outputs = [
        warploom.paged_attention(
            q[:, a:b],
            cache,
            table,
            ints([b, b], device),
            k=k[:, a:b],
            v=v[:, a:b],
            rope=Rope(),
            logn_length=50,
            **biases,
        )
        for a, b in [(0, 60), (60, 95), (95, 99), (99, 100)]
    ]
    q, k, v = (x.double() + bias for x, bias in zip((q, k, v), biases.values(), strict=True))
    logn = (torch.arange(100, device=device).clamp_min(50).log() / math.log(50))[:, None, None]
    assert_rows_close(torch.cat(outputs, 1), plain_attention(turned(q) * logn, turned(k), v, causal=True)[0], tolerance)


@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_pools_that_exist_already(device, layout):
    both = torch.randn(12, 2, 8, 3, 64, device=device, dtype=torch.bfloat16)
    tables, q = (shuffled_table(2, 6, device), shuffled_table(2, 6, device)), both[:2, 0, :1].repeat(1, 1, 2, 1)
    pools = (both.transpose(2, 3).contiguous() if layout == "HND" else both).unbind(1)
    out, lse = warploom.paged_attention(
        q, KVCache.from_pools(*pools, layout=layout), tables, ints([45, 45], device), return_lse=True
    )
    k, v = (both[table.long(), side].flatten(1, 2)[:, :45] for side, table in enumerate(tables))
    want, want_lse = plain_attention(q, k, v)
    assert_rows_close(out, want)
    torch.testing.assert_close(lse, want_lse.float(), atol=1e-3, rtol=0)


def test_write_copy_gather_and_merge(device):
    cache = KVCache(4, 4, 1, 64, dtype=torch.float32, device=device)
    k, v, q = torch.randn(3, 1, 6, 1, 64, device=device)
    cache.write(k[:, :4], v[:, :4], torch.arange(4, 8, device=device)[None])
    cache.copy_pages(ints([1], device), ints([3], device))
    table = ints([[3, 0]], device)
    cache.append(k[:, 4:], v[:, 4:], table, ints([4], device))
    keys, values = cache.gather(table, ints([6], device))
    assert keys.shape == (1, 8, 1, 64) and torch.equal(keys[:, :6], k) and torch.equal(values[:, :6], v)
    assert not keys[:, 6:].any()
    states = (warploom.attention(q, k[:, part], v[:, part], return_lse=True) for part in (slice(2), slice(2, 6)))
    assert_rows_close(warploom.merge_attention(*states)[0], plain_attention(q, k, v)[0])


@pytest.mark.parametrize(
    ("parameters", "rope"),
    [
        ({"rope_type": "linear", "factor": 4.0}, {"scaling": "linear", "factor": 4}),
        ({"rope_type": "dynamic", "factor": 2.0}, {"scaling": "dynamic", "factor": 2, "original_length": 128}),
        (
            {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 16},
            {"scaling": "yarn", "factor": 8, "original_length": 16},
        ),
        (
            {
                "rope_type": "llama3",
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 64,
            },
            {"scaling": "llama3", "factor": 8, "original_length": 64},
        ),
    ],
)
def test_rope_scalings_match_transformers(parameters, rope):
    from transformers.models.llama import modeling_llama as llama

    config = llama.LlamaConfig(
        head_dim=64, max_position_embeddings=128, rope_parameters={"rope_theta": 5e4, **parameters}
    )
    x = torch.randn(1, 300, 2, 64)
    cos, sin = llama.LlamaRotaryEmbedding(config)(x, torch.arange(300)[None])
    assert_rows_close(
        warploom.apply_rope(x, Rope(base=5e4, **rope)), llama.apply_rotary_pos_emb(x, x, cos, sin, 2)[0].double(), 1e-4
    )


@pytest.mark.parametrize(("interleaved", "axes"), [(False, [0, 0, 0, 0, 1, 1, 2, 2]), (True, [0, 1, 2, 0, 1, 2, 0, 0])])
def test_sections_and_adjacent_pairs(device, interleaved, axes):
    x, positions = torch.randn(1, 1, 16, device=device), ints([[3], [50], [700]], device)
    rope = Rope(interleaved=True, sections=(4, 2, 2), sections_interleaved=interleaved)
    angles = positions[axes, 0] * 1e4 ** (-torch.arange(8, device=device).double() / 8)
    want = torch.view_as_real(torch.view_as_complex(x.double().view(1, 1, 8, 2)) * torch.exp(1j * angles)).flatten(2)
    assert_rows_close(warploom.apply_rope(x, rope, positions=positions), want)


def test_rope_has_a_gradient():
    x = torch.randn(1, 3, 2, 8, dtype=torch.float64, requires_grad=True)
    rope = Rope(channels=4, scaling="yarn", factor=4, original_length=8)
    assert torch.autograd.gradcheck(lambda x: warploom.apply_rope(x, rope), x)


def test_a_step_compiles_with_no_graph_break(device):
    q, k, v = torch.randn(3, 2, 5, 2, 64, device=device, dtype=torch.bfloat16)
    table, rope, zero = shuffled_table(2, 3, device), Rope(), ints([0, 0], device)

    def step(cache):
        cache.append(k, v, table, zero)
        out = warploom.paged_attention(q, cache, table, zero + 10, k=k, v=v, rope=rope)
        return out, *cache.gather(table, zero + 10), warploom.apply_rope(q, rope)

    eager, compiled = (KVCache(6, 4, 2, 64, dtype=q.dtype, format="int4", device=device) for _ in range(2))
    for got, want in zip(torch.compile(step, fullgraph=True, backend="aot_eager")(compiled), step(eager), strict=True):
        assert torch.equal(got, want)
    assert torch.equal(compiled.gather(table, zero + 10)[0], eager.gather(table, zero + 10)[0])


@needs_gpu
def test_one_graph_serves_changing_lengths():
    cache, table = (
        KVCache(400, 64, 2, 128, dtype=torch.bfloat16, format="int8", device="cuda"),
        shuffled_table(4, 100, "cuda"),
    )
    history, q = (
        torch.randn(4, 6400, 2, 128, device="cuda").bfloat16(),
        torch.randn(4, 1, 8, 128, device="cuda").bfloat16(),
    )
    lengths, graph = ints([0] * 4, "cuda"), torch.cuda.CUDAGraph()
    cache.append(history, history, table, lengths)
    with torch.cuda.graph(graph):
        out = warploom.paged_attention(q, cache, table, lengths)
    for values in ([6400] * 4, [1, 0, 6000, 77], [3, 3, 3, 3]):
        lengths.copy_(ints(values, "cuda"))
        graph.replay()
        assert torch.equal(out, warploom.paged_attention(q, cache, table, lengths))
        assert_rows_close(
            out,
            warploom.attention(
                q.float(), *(x.float() for x in cache.gather(table, lengths)), kv_lengths=lengths
            ).double(),
        )


def test_numpy_and_bad_arguments():
    cache = KVCache(2, 4, 1, 8, dtype=np.float32, device="cpu")
    x, table, lengths = np.ones((1, 3, 1, 8), np.float32), np.array([[1]], np.int32), np.array([3], np.int32)
    np.testing.assert_allclose(warploom.paged_attention(x, cache, table, lengths, k=x, v=2 * x), 2 * x)
    cache.storage.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        warploom.paged_attention(x, cache, table, lengths, k=x, v=x)
    with pytest.raises(ValueError, match="format is 'int3'"):
        KVCache(2, 4, 1, 64, dtype=torch.float16, format="int3", device="cpu")
    with pytest.raises(TypeError, match="scale is of type str"):
        warploom.paged_attention(x, cache, table, lengths, scale="1")
