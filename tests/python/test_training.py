"""Attention's gradients and dropout, against PyTorch's autograd."""

from functools import partial

import numpy as np
import pytest
import torch
from conftest import needs_gpu
from oracle import assert_rows_close, check, check_attention, plain_attention
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import warploom


def qkv(randn, queries=70, keys=150, channels=64):
    return randn(2, queries, 4, channels), randn(2, keys, 2, channels), randn(2, keys, 2, channels)


def gradients(function, *inputs):
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = function(*leaves)
    return out, *torch.autograd.grad(out.square().sum(), leaves)


@pytest.mark.parametrize(
    "options", [{}, {"causal": True, "softcap": 4}, {"window": (20, 5), "alignment": "top_left", "scale": -0.1}]
)
@pytest.mark.parametrize("deterministic", [False, True])
def test_gradients(randn, options, deterministic):
    ours = partial(warploom.attention, return_lse=True, deterministic=deterministic, **options)
    check_attention(ours, partial(plain_attention, **options), *qkv(randn))


@pytest.mark.parametrize("bias_shape", [(2, 4, 70, 150), (4, 1, 150)])
def test_gradients_of_bias_slopes_and_sinks(randn, device, bias_shape):
    options = {
        "mask": torch.rand(70, 150, device=device) < 0.8,
        "dropout": 0.25,
        "dropout_mask": torch.rand(2, 4, 70, 150, device=device) < 0.75,
    }

    def calling(function):
        return lambda q, k, v, bias, slopes, sinks: function(
            q, k, v, bias=bias, alibi_slopes=slopes, sinks=sinks, **options
        )

    inputs = *qkv(randn), randn(*bias_shape), torch.rand(2, 4, device=device) / 16, torch.randn(4, device=device) + 3
    check_attention(calling(partial(warploom.attention, return_lse=True)), calling(plain_attention), *inputs)


def test_rows_with_no_key_have_no_gradient(randn, device):
    mask = torch.zeros(8, 8, dtype=torch.bool, device=device)
    mask[:4, :4] = True
    for x in gradients(partial(warploom.attention, mask=mask), *qkv(randn, 8, 8)):
        assert x[:, :4].abs().sum(-1).min() > 0 and not x[:, 4:].any()


def test_packed_sequences(randn, device):
    ends = {"q": [0, 0, 0, 40, 90], "k": [0, 0, 1, 131, 131]}
    offsets = {f"cu_seqlens_{side}": torch.tensor(own, dtype=torch.int32, device=device) for side, own in ends.items()}

    def theirs(q, k, v):
        out = plain_attention(q[None, :40], k[None, 1:], v[None, 1:], causal=True)[0][0]
        return torch.cat([out, torch.zeros_like(q[40:])])

    check(
        partial(warploom.attention, causal=True, **offsets), theirs, *(x[0] for x in qkv(randn, 90, 131)), roundings=2
    )


def test_backward_without_autograd():
    q, k, v, grad = np.random.default_rng(0).normal(size=(4, 1, 9, 2, 8))
    sinks = np.ones(2)
    out, lse = warploom.attention(q, k, v, causal=True, sinks=sinks, return_lse=True)
    got = warploom.attention_backward(grad, out, lse, q, k, v, causal=True, sinks=sinks, wanted=["sinks"])
    leaves = [torch.tensor(x, requires_grad=True) for x in (q, k, v, sinks)]
    want = torch.autograd.grad(
        plain_attention(*leaves[:3], causal=True, sinks=leaves[3])[0], leaves, torch.tensor(grad)
    )
    for mine, exact in zip(got, want, strict=True):
        assert_rows_close(torch.tensor(mine), exact)


def test_a_row_that_a_bias_hides_shares_its_gradient():
    q, k, v = torch.randn(3, 1, 4, 1, 8)
    bias = torch.full((4, 4), torch.finfo(torch.float32).min)
    out, *statistics = warploom.attention(q, k, v, bias=bias, return_max_sum=True)
    grad_v = warploom.attention_backward(torch.ones_like(q), out, tuple(statistics), q, k, v, bias=bias)[2]
    assert torch.equal(grad_v, torch.ones_like(v))
    assert torch.equal(torch.autograd.grad(warploom.attention(q, k, v.requires_grad_(), bias=bias).sum(), v)[0], grad_v)


def kept_weights(device, dropout, **options):
    """With equal scores and the identity as V, the output shows each weight."""
    q, v = torch.zeros(3, 256, 2, 256, device=device).bfloat16(), torch.eye(256, device=device).bfloat16()
    return (
        warploom.attention(q, q, v[None, :, None].expand(3, -1, 2, -1), dropout=dropout, **options).transpose(1, 2)
        * 256
    )


def test_dropout_follows_the_generator_with_no_bias(device):
    first, second = kept_weights(device, 0.1), kept_weights(device, 0.1)
    torch.manual_seed(0)
    assert torch.equal(kept_weights(device, 0.1), first)
    assert torch.equal(first.unique().cpu(), torch.tensor([0, 1 / 0.9]).bfloat16())
    kept = (first != 0).double() - 0.9
    assert kept.mean().abs() < 4 * 0.3 / kept.numel() ** 0.5
    shifted = [kept.roll(step, axis) for axis in range(4) for step in (1, 2, 8, 16) if step < kept.size(axis)]
    for other in (*shifted, kept.mT.triu(1), (second != 0).double() - 0.9):
        assert (kept * other).mean().abs() < 4 * 0.09 / kept.numel() ** 0.5
    assert not kept_weights(device, 1.0).any()


def test_dropout_has_the_gradients_of_its_mask(randn, device):
    seed = torch.tensor([77], device=device)
    mask = kept_weights(device, 0.3, dropout_seed=seed)[:2, :, :70, :150] != 0
    q, k, v = qkv(randn)
    check_attention(
        partial(warploom.attention, dropout=0.3, dropout_seed=seed, return_lse=True),
        partial(plain_attention, dropout=0.3, dropout_mask=mask),
        q[:, :, :2],
        k,
        v,
    )


@needs_gpu
def test_each_replay_of_a_graph_drops_other_weights():
    graph = torch.cuda.CUDAGraph()
    kept_weights("cuda", 0.5)
    with torch.cuda.graph(graph):
        out = kept_weights("cuda", 0.5)
    graph.replay()
    first = out.clone()
    graph.replay()
    assert 0.45 < (first != out).float().mean() < 0.55


@needs_gpu
def test_follows_use_deterministic_algorithms():
    inputs = qkv(partial(torch.randn, device="cuda", dtype=torch.float16), 2000, 2000)
    want = gradients(partial(warploom.attention, deterministic=True), *inputs)
    torch.use_deterministic_algorithms(True)
    try:
        assert all(map(torch.equal, gradients(warploom.attention, *inputs), want))
    finally:
        torch.use_deterministic_algorithms(False)


def block(q, k, v, bias):
    return warploom.attention(q * 2, k, v, bias=bias, dropout=0.2, deterministic=True).sin()


@pytest.mark.parametrize("way", ["reentrant", "plain", "selective"])
def test_checkpointing(randn, way):
    inputs = *qkv(randn), randn(70, 150)
    options = {"use_reentrant": way == "reentrant"}
    if way == "selective":
        options["context_fn"] = partial(create_selective_checkpoint_contexts, [torch.ops.warploom.attention.default])
    results = []
    for function in (block, partial(checkpoint, block, **options)):
        torch.manual_seed(1)
        leaves = [x.detach().requires_grad_() for x in inputs]
        function(*leaves).sum().backward()
        results.append([x.grad for x in leaves])
    assert all(map(torch.equal, *results))


def test_compiles_whole_with_any_length(device):
    table = torch.randn(4, 9, device=device, requires_grad=True)
    rule = warploom.ScoreMod(lambda score, b, h, i, j: score + table[h, (i - j).clamp(0, 8)])

    def function(q, k, v, sinks):
        return warploom.attention(q, k, v, causal=True, sinks=sinks, score_mod=rule, deterministic=True)

    compiled = torch.compile(function, fullgraph=True, dynamic=True)
    randn = partial(torch.randn, device=device)
    for length in (20, 33):
        inputs = [x.requires_grad_() for x in (*qkv(randn, length, 2 * length), randn(4))]
        got, want = (torch.autograd.grad(f(*inputs).sum(), [*inputs, table]) for f in (compiled, function))
        assert all(map(torch.equal, got, want))


def test_compiled_dropout_is_the_same_in_both_directions(device):
    q, v = torch.zeros(1, 16, 1, 16, device=device), torch.eye(16, device=device)[None, :, None].requires_grad_()
    compiled = torch.compile(lambda v: warploom.attention(q, q, v, dropout=0.5), fullgraph=True)
    out = compiled(v)
    assert torch.equal(torch.autograd.grad(out, v, v)[0][0, :, 0].T != 0, out[0, :, 0] != 0)
    assert not torch.equal(out, compiled(v))


def test_autocast(device):
    inputs = qkv(partial(torch.randn, device=device))
    ours = partial(warploom.attention, deterministic=True)
    with torch.autocast(device, torch.bfloat16):
        out, *got = gradients(ours, *inputs)
    want = gradients(ours, *(x.bfloat16() for x in inputs))
    assert out.dtype == torch.bfloat16 and torch.equal(out, want[0])
    assert all(x.dtype == torch.float32 and torch.equal(x, y.float()) for x, y in zip(got, want[1:], strict=True))


@needs_gpu
def test_more_than_2_to_the_31_elements():
    q, grad = torch.randn(2, 1, 2**17 + 100, 128, 128, device="cuda", dtype=torch.bfloat16)
    k, v = torch.randn(2, 1, 130, 128, 128, device="cuda", dtype=torch.bfloat16)
    grad[:, :-90] = 0
    out, lse = warploom.attention(q, k, v, return_lse=True)
    want = warploom.attention_backward(grad[:, -90:], out[:, -90:], lse[..., -90:], q[:, -90:], k, v)
    for engine in ("hopper:one_pass=1", "") if torch.cuda.get_device_capability()[0] == 9 else ("",):
        grad_q, grad_k, grad_v = warploom.attention_backward(grad, out, lse, q, k, v, engine=engine)
        for mine, exact in zip((grad_q[:, -90:], grad_k, grad_v), want, strict=True):
            assert_rows_close(mine, exact.double())
        del grad_q
