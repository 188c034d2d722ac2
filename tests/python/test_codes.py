"""8-bit attention and the plugin's layouts, against PyTorch on the values that the codes stand for."""

from functools import partial

import pytest
import torch
from conftest import needs_gpu
from oracle import assert_rows_close, plain_attention

import warploom

FP8 = torch.float8_e4m3fn


def error(got, want):
    return float((got.double() - want).norm() / want.norm())


def qkv(device, channels=64):
    return [
        torch.randn(2, length, heads, channels, device=device).bfloat16()
        for length, heads in ((150, 4), (200, 2), (200, 2))
    ]


def exact_gradients(values, grad, **options):
    leaves = [x.detach().double().requires_grad_() for x in values]
    return torch.autograd.grad(plain_attention(*leaves, **options)[0], leaves, grad.double())


@pytest.mark.parametrize(
    ("how", "limit"),
    [
        (warploom.Quantization("int8"), 0.012),
        (warploom.Quantization("e4m3"), 0.03),
        (warploom.Quantization("e5m2"), 0.03),
        (warploom.Quantization("e4m3", "row"), 0.006),
        (warploom.Quantization("int8", "block"), 0.006),
        (warploom.Quantization("e4m3", "square"), 0.006),
        (warploom.Quantization("mxfp8"), 0.004),
        (warploom.Quantization("mxfp8", tiled_scales=False), 0.004),
        (warploom.Quantization("nvfp4"), 0.006),
    ],
)
def test_every_quantised_tensor(device, how, limit):
    coded = [warploom.quantize(x, how) for x in qkv(device, 160)]
    want, lse = plain_attention(*(x.dequantize() for x in coded), causal=True)
    out, got_lse = warploom.attention(*coded, causal=True, return_lse=True)
    assert out.dtype == torch.bfloat16
    assert error(out, want) < limit
    assert (got_lse - lse).abs().max() < 0.02


def test_values_scaled_along_the_sequence(device):
    q, k, v = qkv(device)
    turned = warploom.quantize(v.permute(0, 2, 3, 1), "mxfp8", tiled_scales=False)
    scales = turned.scales.reshape(2, 2, 64, -1).permute(0, 3, 1, 2)
    out = warploom.attention(q.to(FP8), k.to(FP8), turned.data.permute(0, 3, 1, 2), v_scales=scales)
    want = plain_attention(q.to(FP8).float(), k.to(FP8).float(), turned.dequantize().permute(0, 3, 1, 2))[0]
    assert error(out, want) < 0.004


@pytest.mark.parametrize("compiled", [False, True])
def test_delayed_scaling_both_ways(device, compiled):
    coded = [warploom.quantize(x, scale=torch.tensor(40.0, device=device)) for x in qkv(device, 128)]
    grad = warploom.quantize(torch.randn(2, 150, 4, 128, device=device), "e5m2")
    out_scale, scales = torch.tensor(0.01, device=device), torch.tensor([0.01, 0.02, 0.03], device=device)

    def both_ways(grad, *coded):
        options = {"causal": True, "out_scale": out_scale}
        out, amax, lse = warploom.attention(*coded, return_amax=True, return_lse=True, **options)
        results = warploom.attention_backward(grad, out, lse, *coded, result_scales=scales, return_amax=True, **options)
        return out, amax, *results

    function = torch.compile(both_ways, fullgraph=True, backend="aot_eager") if compiled else both_ways
    out, amax, *gradients, gradient_amax = function(grad, *coded)
    values = [x.dequantize() for x in coded]
    wanted = plain_attention(*values, causal=True)[0], *exact_gradients(values, grad.dequantize(), causal=True)
    for got, scale, top, want in zip(
        (out, *gradients), (out_scale, *scales), (amax[0], *gradient_amax[:3]), wanted, strict=True
    ):
        assert got.dtype == FP8
        assert error(got.float() * scale, want) < 0.05
        assert float(top) == pytest.approx(float(want.abs().max()), rel=0.05)
    assert 0 < amax[1] <= 1


@pytest.mark.parametrize("format", ["e4m3", "mxfp8"])
@pytest.mark.parametrize("compiled", [False, True])
def test_fp8_autograd(device, format, compiled):
    leaves = [x.requires_grad_() for x in qkv(device, 128)]
    sinks = torch.randn(4, device=device, requires_grad=True)
    function = partial(warploom.fp8_attention, format=format, causal=True, sinks=sinks)
    out = (torch.compile(function, fullgraph=True, backend="aot_eager") if compiled else function)(*leaves)
    grad = torch.randn_like(out)
    wanted = torch.autograd.grad(plain_attention(*leaves, causal=True, sinks=sinks)[0], [*leaves, sinks], grad.double())
    for got, want in zip(torch.autograd.grad(out, [*leaves, sinks], grad), wanted, strict=True):
        assert got.dtype == want.dtype
        assert error(got, want.double()) < 0.15


@pytest.mark.parametrize(("format", "limit"), [("int8", 0.025), ("e4m3", 0.07)])
def test_quantising_inside_keeps_gradients(device, format, limit):
    leaves = [x.requires_grad_() for x in qkv(device)]
    out = warploom.attention(*leaves, quantize=format)
    assert error(out.detach(), plain_attention(*leaves)[0].detach()) < limit
    grad = torch.randn_like(out)
    for got, want in zip(torch.autograd.grad(out, leaves, grad), exact_gradients(leaves, grad), strict=True):
        assert error(got, want) < limit


def test_fixed_layout_with_padding(device):
    x = torch.randn(100, 3, 4, 3, 26, device=device, dtype=torch.float16, requires_grad=True)
    lengths = [100, 7, 64]
    out = warploom.qkv_attention(x, lengths=torch.tensor(lengths, device=device).int())
    mask = (torch.arange(100) < torch.tensor(lengths)[:, None]).to(device)[:, None, None]
    want = plain_attention(*x.transpose(0, 1).unbind(3), mask=mask)[0].transpose(0, 1)
    assert_rows_close(out, want)
    got_gradient, gradient = (torch.autograd.grad(y.square().sum(), x)[0] for y in (out, want))
    assert error(got_gradient, gradient.double()) < 2e-3


@pytest.mark.parametrize("compiled", [False, True])
def test_interleaved_layout_matches_the_packed_one(device, compiled):
    x = torch.randint(-128, 128, (300, 3, 3, 64), dtype=torch.int8, device=device)
    scales = {"qkv_scale": torch.tensor(0.02, device=device), "out_scale": torch.tensor(0.015, device=device)}
    attend = partial(
        warploom.qkv_attention, heads=3, cu_seqlens=torch.tensor([0, 170, 170, 300], device=device).int(), **scales
    )
    packed = attend(x)
    want = plain_attention(*(x[None, :170] * 0.02).unbind(3))[0][0]
    assert error(packed[:170] * 0.015, want) < 0.02
    interleaved = x.transpose(1, 2).reshape(300, 18, 32).transpose(0, 1).contiguous()
    out = (torch.compile(attend, fullgraph=True, backend="aot_eager") if compiled else attend)(interleaved)
    assert torch.equal(out.transpose(0, 1).reshape(300, 3, 64), packed)


@needs_gpu
def test_a_long_context_is_as_exact_as_a_short_one():
    """Tensor cores keep 14 bits of a sum of FP8, which values of one sign would show."""
    errors = []
    for keys in (4096, 65536):
        q, k, v = (torch.randn(1, length, 2, 128, device="cuda") for length in (256, keys, keys))
        q, k, v = q.to(FP8), k.to(FP8), (v + 2).to(FP8)
        want = plain_attention(q.float(), k.float(), v.float(), scale=0.01)[0]
        errors.append(error(warploom.attention(q, k, v, scale=0.01, out_dtype=torch.float32), want))
    assert errors[1] <= 1.1 * errors[0] < 0.004


@needs_gpu
def test_a_graph_replay_starts_amax_afresh():
    q, k, v = (x.to(FP8) for x in qkv("cuda"))
    scale = torch.ones((), device="cuda")
    first = warploom.attention(q, k, v, v_scales=scale, return_amax=True)[1]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        amax = warploom.attention(q, k, v, v_scales=scale, return_amax=True)[1]
    graph.replay()
    scale.fill_(0.25)
    graph.replay()
    assert amax.tolist() == [first[0] / 4, first[1]]


def test_codes_in_a_graph(device):
    q, k, v = (x.to(FP8) for x in qkv(device))
    scale = torch.tensor(0.5, device=device)
    graph = warploom.Graph()
    nodes = [graph.input(name, x.dtype, x.shape) for name, x in zip("qkvs", (q, k, v, scale), strict=True)]
    graph.output("out", warploom.expr.attention(*nodes[:3], k_scales=nodes[3]))
    assert torch.equal(graph.compile()(q=q, k=k, v=v, s=scale), warploom.attention(q, k, v, k_scales=scale))


def test_mistakes_are_named(device):
    q, k, v = qkv(device)
    one = torch.ones((), device=device)
    with pytest.raises(warploom.InvalidArgumentError, match="quantize is 'int4'"):
        warploom.attention(q, k, v, quantize="int4")
    with pytest.raises(warploom.InvalidArgumentError, match="scales are given for quantised tensors"):
        warploom.attention(warploom.quantize(q), k, v, q_scales=one)
    with pytest.raises(warploom.InvalidArgumentError, match="k is bfloat16"):
        warploom.attention(q.to(FP8), k, v)
    with pytest.raises(warploom.InvalidArgumentError, match="requires a gradient"):
        warploom.attention(q.requires_grad_(), k, v, out_scale=one, out_dtype=FP8)
    with pytest.raises(warploom.InvalidArgumentError, match=r"qkv has shape \[2, 200, 2, 64\]"):
        warploom.qkv_attention(k)
