"""Convolution, pooling, resampling and batch norm, with their gradients, against PyTorch in float64."""

import random
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn import functional

import warploom

CONV = {1: functional.conv1d, 2: functional.conv2d, 3: functional.conv3d}


def assert_matches(ours, theirs, *inputs, tolerance=None):
    """The results, and the gradient of each input."""
    own, exact = [x.detach().requires_grad_() for x in inputs], [x.double().requires_grad_() for x in inputs]
    got, want = ours(*own), theirs(*exact)
    assert (got.shape, got.dtype) == (want.shape, inputs[0].dtype)
    grad = torch.randn_like(got)
    pairs = zip(
        (got, *torch.autograd.grad(got, own, grad)),
        (want, *torch.autograd.grad(want, exact, grad.double())),
        strict=True,
    )
    tolerance = tolerance or (2e-5 if got.dtype == torch.float32 else 2e-2)
    for number, (a, b) in enumerate(pairs):
        torch.testing.assert_close(
            a.double(),
            b,
            rtol=tolerance,
            atol=tolerance * float(b.detach().square().mean().sqrt()),
            msg=lambda text, number=number: f"result {number}: {text}",
        )


def lying_channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def pad(x, sides, value=0.0):
    return functional.pad(x, [side for pair in reversed(sides) for side in pair], value=value)


@pytest.mark.parametrize("seed", range(24))
def test_random_convolutions(device, seed):
    draw, axes = random.Random(seed), 1 + seed % 3
    randn = partial(torch.randn, device=device, dtype=torch.bfloat16 if seed % 4 == 3 else torch.float32)
    groups, channels = draw.choice([(1, 3), (1, 8), (2, 4), (6, 1)])
    window, stride, dilation = ([draw.randint(1, most) for _ in range(axes)] for most in (4, 3, 2))
    sides = [(draw.randint(0, 3), draw.randint(0, 3)) for _ in range(axes)]
    x = randn(2, groups * channels, *(draw.randint(7, 10) for _ in range(axes)))
    weight = randn(groups * draw.choice([1, 2, 5]), channels, *window)
    options = {"stride": stride, "dilation": dilation, "groups": groups}
    assert_matches(
        partial(warploom.conv, padding=sides, **options),
        lambda x, w, b: CONV[axes](pad(x, sides), w, b, **options),
        lying_channels_last(x) if seed % 2 else x,
        weight,
        randn(len(weight)),
    )


def test_convolution_fuses_and_keeps_its_layout(randn):
    x, weight, residual = lying_channels_last(randn(2, 8, 6, 5)), randn(16, 8, 2, 3) / 7, randn(2, 16, 6, 5)
    assert warploom.conv(x, weight).is_contiguous(memory_format=torch.channels_last)
    assert warploom.conv(x.contiguous(), weight).is_contiguous()
    assert_matches(
        lambda x, w, b, r: warploom.conv(x, w, b, padding="same", residual=r, activation="silu"),
        lambda x, w, b, r: functional.silu(functional.conv2d(pad(x, [(0, 1), (1, 1)]), w, b) + r),
        *(x, weight, randn(16), residual),
    )


def test_convolution_of_codes_and_of_other_arrays(device):
    x, weight = (torch.randint(-127, 127, shape, dtype=torch.int8) for shape in ((1, 16, 5, 5), (4, 16, 3, 3)))
    want = functional.conv2d(x.double(), weight.double(), padding=1)
    assert torch.equal(warploom.conv(x.to(device), weight.to(device), padding=1).cpu(), want.int())
    assert np.array_equal(warploom.conv(lying_channels_last(x).numpy(), weight.numpy(), padding=1), want.int())
    codes = [(own / 32).to(torch.float8_e4m3fn) for own in (x, weight)]
    got = warploom.conv(*(own.to(device) for own in codes), dtype=torch.float32)
    torch.testing.assert_close(got.cpu(), functional.conv2d(*(own.float() for own in codes)), atol=0.1, rtol=2e-3)


def test_a_graph_gives_a_convolution_its_statistics(device):
    graph = warploom.Graph()
    x, weight = graph.input("x", "float32", [None, None, None, 4]), graph.input("weight", "float32", [8, 4, 3, 3])
    y = warploom.conv(warploom.relu(2 * x - 1), weight, padding=1, channels_last=True)
    for name, value in {"y": y, "sums": y.sum([0, 1, 2]), "squares": (y * y).sum([0, 1, 2])}.items():
        graph.output(name, value)
    x, weight = torch.randn(3, 4, 5, 6, device=device), torch.randn(8, 4, 3, 3, device=device)
    y, sums, squares = warploom.GraphPlan.load(graph.save())(x.movedim(1, -1), weight)
    scale, shift, _, _ = warploom.batch_norm_finalize(sums, squares, 90)
    want = functional.conv2d((2 * x.double() - 1).relu(), weight.double(), padding=1)
    want = functional.batch_norm(want, None, None, training=True).movedim(1, -1).float()
    torch.testing.assert_close(y * scale + shift, want, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, w: warploom.conv(x, w[:, :2]), r"x is float32 \[1, 3, 5, 5\].*expected shape \[1, 2, 5, 5\]"),
        (lambda x, w: warploom.conv(x, w, groups=3), "groups that divide"),
        (lambda x, w: warploom.conv(x, w, stride=0), r"stride is \[0\]"),
        (lambda x, w: warploom.conv(x, w, padding=(1, 1, 1)), "expected 1 or 2 values"),
        (lambda x, w: warploom.conv(x, w, padding="full"), "padding is 'full'"),
        (lambda x, w: warploom.conv(x, w, dilation=3), "do not suit a window"),
        (lambda x, w: warploom.conv(x, w, w[0, 0, 0]), "bias"),
        (lambda x, w: warploom.conv(x[0, 0], w), "x has 2 axes"),
        (lambda x, w: warploom.batch_norm(x, None, None), "needs running_mean"),
        (lambda x, w: warploom.resample(x, 0), r"up is \[0, 0\]"),
        (lambda x, w: warploom.causal_conv1d(x[0], w[0, 0]), "weight"),
    ],
)
def test_wrong_arguments_are_named(call, message):
    with pytest.raises(warploom.InvalidArgumentError, match=message):
        call(torch.ones(1, 3, 5, 5), torch.ones(4, 3, 3, 3))


@pytest.mark.parametrize(
    ("window", "stride", "padding"), [(2, None, 0), (3, 2, 1), ((2, 3), (4, 1), (1, 0)), (7, 3, 2)]
)
def test_pooling(randn, window, stride, padding):
    x, options = randn(2, 8, 11, 12), {"stride": stride, "padding": padding}
    # Ties go to the first.
    for own in (x, lying_channels_last(x.round())):
        assert_matches(
            lambda x: warploom.max_pool(x, window, **options),
            lambda x: functional.max_pool2d(x, window, **options),
            own,
        )
        indices = warploom.max_pool(own, window, return_indices=True, **options)[1]
        assert torch.equal(indices.long(), functional.max_pool2d(own, window, return_indices=True, **options)[1])
    for counts in (True, False):
        assert_matches(
            partial(warploom.avg_pool, window=window, count_include_pad=counts, **options),
            partial(functional.avg_pool2d, kernel_size=window, count_include_pad=counts, **options),
            x,
        )


def test_pooling_of_padding_and_of_nan(device):
    x = torch.tensor([[[1, torch.nan, -torch.inf, -torch.inf]]], device=device)
    values, indices = warploom.max_pool(x, 2, padding=2, return_indices=True)
    assert str(values.tolist()) == "[[[-inf, nan, -inf, -inf]]]"
    assert indices.tolist() == [[[-1, 1, 2, -1]]]
    assert warploom.avg_pool(x[..., :1], 2, padding=[(2, 1)], count_include_pad=False).tolist() == [[[0, 1]]]


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
@pytest.mark.parametrize("size", [(12, 20), (3, 5), (7, 23), (4, 1), (6, 400)])
def test_resampling(randn, mode, size):
    assert_matches(
        partial(warploom.resample, size=size, mode=mode),
        partial(functional.interpolate, size=size, mode=mode),
        randn(2, 3, 6, 10),
    )


def test_resampling_in_any_ratio(device):
    for old, new in [(a, b) for a in (1, 2, 5, 12) for b in (1, 3, 4, 13)]:
        x = torch.randn(1, 1, old, device=device)
        assert_matches(
            partial(warploom.resample, size=new, mode="linear"),
            partial(functional.interpolate, size=new, mode="linear"),
            x,
        )


def causal(x, weight, bias):
    return functional.silu(
        functional.conv1d(pad(x, [(weight.size(1) - 1, 0)]), weight[:, None], bias, groups=len(bias))
    )


@pytest.mark.parametrize("width", [1, 2, 4, 33, 256])
def test_causal_convolution(randn, width):
    inputs = randn(2, 6, 37), randn(6, width) / width**0.5, randn(6)
    assert_matches(partial(warploom.causal_conv1d, activation="silu"), causal, *inputs)


def test_packed_sequences_do_not_meet(randn):
    lengths, x = [1, 4095, 3], randn(1, 2, 4099)
    ids = torch.repeat_interleave(torch.tensor(lengths)).int().to(x.device)[None]
    assert_matches(
        partial(warploom.causal_conv1d, activation="silu", sequence_ids=ids),
        lambda x, w, b: torch.cat([causal(part, w, b) for part in x.split(lengths, 2)], 2),
        *(x, randn(2, 4) / 2, randn(2)),
    )


def test_decoding_continues_a_prompt(randn):
    x, weight, bias = randn(2, 6, 7), randn(6, 4), randn(6)
    prompt, state = warploom.causal_conv1d(x[..., :2], weight, bias, activation="silu", return_state=True)
    steps = [warploom.causal_conv1d_update(x[..., i], state, weight, bias, activation="silu") for i in range(2, 7)]
    whole = warploom.causal_conv1d(x, weight, bias, activation="silu")
    assert torch.equal(torch.cat([prompt, torch.stack(steps, 2)], 2), whole)
    assert torch.equal(state, x[..., 4:])


@pytest.mark.parametrize("shape", [(40, 8), (4, 8, 5, 6), (1, 3, 4, 3, 2)])
@pytest.mark.parametrize("training", [True, False])
def test_batch_norm(randn, shape, training):
    x, running = randn(shape), torch.rand(2, shape[1], device=randn(1).device) + 0.5
    ours, theirs = running.clone(), running.double()
    for own in (x, lying_channels_last(x)):
        assert_matches(
            lambda x, w, b, r: warploom.batch_norm(x, *ours, w, b, training, 0.3, residual=r, activation="silu"),
            lambda x, w, b, r: functional.silu(functional.batch_norm(x, *theirs, w, b, training, 0.3) + r),
            *(own, randn(shape[1]).float(), randn(shape[1]).float(), randn(shape)),
        )
    torch.testing.assert_close(ours, theirs.float())


def test_batch_norm_of_a_mean_that_dwarfs_its_spread(device):
    x = 1000 + 0.01 * torch.randn(64, 2, 50, device=device)
    x[0, 1, 0] = 0
    _, mean, rstd = warploom.batch_norm(x, None, None, training=True, eps=0, return_statistics=True)
    torch.testing.assert_close(mean, x.double().mean((0, 2)).float())
    torch.testing.assert_close(rstd, x.double().var((0, 2), correction=0).rsqrt().float(), rtol=1e-4, atol=0)


def test_second_derivatives():
    x, weight = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((2, 2, 5), (2, 2, 2)))

    def block(x, weight):
        y = warploom.batch_norm(warploom.conv(x, weight, stride=2, padding=1), None, None, training=True)
        return warploom.max_pool(warploom.avg_pool(warploom.resample(y, 9, mode="linear"), 2), 3, stride=1).square()

    assert torch.autograd.gradgradcheck(block, (x, weight))


def test_a_block_compiles_whole(randn):
    def block(x, weight, running):
        y = warploom.conv(x, weight, padding=1)
        y = warploom.batch_norm(y, running[0], running[1], training=True, activation="relu")
        return warploom.resample(warploom.max_pool(y, 2), scale=2)

    x, weight = lying_channels_last(randn(2, 8, 6, 6)), randn(8, 8, 3, 3).requires_grad_()
    results = []
    for function in (block, torch.compile(block, fullgraph=True, backend="aot_eager")):
        running = torch.ones(2, 8, device=x.device)
        y = function(x, weight, running)
        results.append((y, running, *torch.autograd.grad(y.square().sum(), weight)))
    assert all(map(torch.equal, *results))
