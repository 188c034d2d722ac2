"""One rank of test_distributed.py. Each check compares with PyTorch on the whole problem, in float64."""

import copy
import os
import sys
import time
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.nn import functional

import warploom
import warploom.nn
from warploom import distributed


def assert_close(got, want):
    tolerance = 2e-5 if ranks.device.type == "cpu" else 3e-2
    want = want.detach().double()
    torch.testing.assert_close(got.double(), want, rtol=tolerance, atol=tolerance * float(want.square().mean().sqrt()))


def share(x, dim=0):
    return x.chunk(ranks.size, dim)[ranks.rank]


def leaf(x, wide=False):
    return (x.double() if wide else x).detach().requires_grad_()


def collectives():
    x, count = torch.arange(2 * ranks.size, dtype=torch.int32, device=ranks.device), ranks.size
    assert torch.equal(ranks.all_gather(share(x)), x)
    assert torch.equal(ranks.reduce_scatter(x), share(x) * count)
    others = []
    assert torch.equal(ranks.all_reduce(x + ranks.rank, "max", beside=lambda: others.append(x * 2)), x + count - 1)
    assert torch.equal(others[0], x * 2)
    with pytest.raises(warploom.InvalidArgumentError, match=r"rank 0 calls sum of int32 \[1\], and rank 1 .* \[2\]"):
        ranks.all_reduce(x[: 1 + ranks.rank])


def parallel_layers():
    whole = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.SiLU(), torch.nn.Linear(64, 32)).to(randn(1))
    exact, (x, grad) = copy.deepcopy(whole).double(), randn(2, 12 * ranks.size, 9, 32)
    want = exact(wide := leaf(x, True)) + wide
    want.backward(grad.double())
    for split in (True, False):
        first = distributed.ColumnParallelLinear(ranks, whole[0], sequence_parallel=split)
        second = copy.deepcopy(distributed.RowParallelLinear(ranks, whole[2], sequence_parallel=split))
        part = share if split else lambda x: x
        own = leaf(part(x))
        got = second(functional.silu(first(own)), residual=own)
        got.backward(part(grad))
        assert_close(got, part(want))
        assert_close(own.grad, part(wide.grad))
        assert_close(first.weight.grad, share(exact[0].weight.grad))
        assert_close(first.bias.grad, share(exact[0].bias.grad))
        assert_close(second.weight.grad, share(exact[2].weight.grad, 1))
        assert_close(second.bias.grad, exact[2].bias.grad)


def quantised_factors():
    x, weight = randn(128 * ranks.size, 128), randn(16, 128)
    for how in (
        "e4m3",
        "mxfp8",
        "nvfp4",
        warploom.Quantization("e4m3", "row"),
        warploom.Quantization("e4m3", "square"),
    ):
        want = torch.cat([warploom.linear(warploom.quantize(part, how), weight) for part in x.chunk(ranks.size)])
        assert_close(distributed.all_gather_linear(ranks, warploom.quantize(share(x), how), weight), want)
        codes = warploom.quantize(x, how)
        want = warploom.linear(codes, weight) * ranks.size
        assert_close(distributed.linear_reduce_scatter(ranks, codes, weight), share(want))
        assert_close(distributed.linear_all_reduce(ranks, codes, weight), want)


def delayed_scales_stay_equal():
    layer = warploom.nn.Linear(16, 16, device=ranks.device, dtype=torch.bfloat16, fp8="delayed", ranks=ranks)
    layer(randn(16, 16).bfloat16() * (1 + ranks.rank)).square().sum().backward()
    scales = ranks.all_gather(layer.fp8.scale_bits[None])
    assert scales[0, :, 0].all()
    assert (scales == scales[0]).all()


def context_parallel_attention():
    q, grad = randn(2, 2, 40 * ranks.size, 4, 64)
    k, v = randn(2, 2, 40 * ranks.size, 2, 64)
    exact = [leaf(x, True) for x in (q, k, v)]
    want = functional.scaled_dot_product_attention(*(x.transpose(1, 2) for x in exact), is_causal=True, enable_gqa=True)
    want.transpose(1, 2).backward(grad.double())
    part = partial(distributed.causal_share, ranks)
    own = [leaf(part(x)) for x in (q, k, v)]
    got = distributed.ring_attention(ranks, *own, causal=True)
    got.backward(part(grad))
    assert_close(got, part(want.transpose(1, 2)))
    for mine, theirs in zip(own, exact, strict=True):
        assert_close(mine.grad, part(theirs.grad))

    # Decode, with token t in the cache of rank t mod n.
    cache = warploom.KVCache.from_pools(*(x[:, ranks.rank :: ranks.size][:, :32].contiguous() for x in (k, v)))
    pages, lengths = (torch.tensor(x, dtype=torch.int32, device=ranks.device) for x in ([[0], [1]], [32, 32]))
    last = 32 * ranks.size - 1
    state = warploom.paged_attention(q[:, last, None], cache, pages, lengths, return_lse=True)
    assert_close(distributed.merge_attention(ranks, state)[0][:, 0], want[:, :, last])


def batch_norm():
    x, grad, residual = randn(3, 3 * ranks.size, 8, 5, 4)
    weight, bias = randn(2, 8).float()
    running, exact_running = torch.ones(2, 8, device=ranks.device), torch.ones(2, 8, device=ranks.device).double()
    own, exact = [leaf(t) for t in (share(x), weight, bias)], [leaf(t, True) for t in (x, weight, bias)]
    want = functional.silu(functional.batch_norm(exact[0], *exact_running, *exact[1:], True) + residual)
    got = distributed.batch_norm(ranks, own[0], *running, *own[1:], residual=share(residual), activation="silu")
    want.backward(grad.double())
    got.backward(share(grad))
    assert_close(got, share(want))
    assert_close(running, exact_running)
    assert_close(own[0].grad, share(exact[0].grad))
    for i in (1, 2):
        assert_close(ranks.all_reduce(own[i].grad), exact[i].grad)


def a_rank_dies():
    hasty = distributed.Communicator(device=ranks.device, timeout=10)
    x = randn(64)
    hasty.all_reduce(x)
    hasty.synchronize()
    dist.barrier()
    if ranks.rank == 0:
        os._exit(0)
    start = time.monotonic()
    with pytest.raises(RuntimeError):
        hasty.all_reduce(x)
        hasty.synchronize()
    assert time.monotonic() - start < 60


if __name__ == "__main__":
    device, store, rank, size = sys.argv[1:]
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=50), int(size), int(rank))
    ranks = distributed.Communicator(device=device)
    randn = partial(torch.randn, device=device, dtype=torch.float32 if device == "cpu" else torch.bfloat16)
    for check in (
        collectives,
        parallel_layers,
        quantised_factors,
        delayed_scales_stay_equal,
        context_parallel_attention,
        batch_norm,
        a_rank_dies,
    ):
        torch.manual_seed(0)
        check()
    os._exit(0)
