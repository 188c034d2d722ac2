"""Products against PyTorch in float64, with their gradients."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from conftest import needs_gpu
from oracle import assert_rows_close, check
from torch.nn import functional

import warploom


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((33, 40), (40, 24)),
        ((2, 9, 40), (40, 24)),
        ((9, 40), (3, 40, 24)),
        ((2, 1, 9, 16), (3, 16, 24)),
        ((40,), (40, 24)),
        ((24, 40), (40,)),
        ((2, 3, 2, 9, 16), (3, 1, 16, 24)),
    ],
)
def test_matmul_broadcasts_as_pytorch_does(randn, left, right):
    check(warploom.matmul, torch.matmul, randn(left), randn(right), roundings=2)


@pytest.mark.parametrize(("left", "right"), [((0, 8), (8, 4)), ((4, 0), (0, 4)), ((0, 3, 8), (8, 4)), ((4, 8), (8, 0))])
def test_empty_factors(device, left, right):
    a, b = (torch.ones(shape, device=device, requires_grad=True) for shape in (left, right))
    out = warploom.matmul(a, b)
    assert torch.equal(out, a @ b)
    assert all(not grad.any() for grad in torch.autograd.grad(out.sum(), (a, b)))


def test_linear_with_its_epilogues(randn):
    x, weight, bias, residual = randn(2, 19, 64), randn(48, 64) / 8, randn(48), randn(2, 19, 48)
    check(warploom.linear, functional.linear, x, weight, bias)
    check(
        lambda x, w, b, r: warploom.linear(x, w, b, activation="gelu", residual=r),
        lambda x, w, b, r: functional.gelu(functional.linear(x, w, b)) + r,
        x,
        weight,
        bias,
        residual,
        roundings=2,
    )

    def swiglu(*inputs):
        gate, up = functional.linear(*inputs).chunk(2, -1)
        return functional.silu(gate) * up

    ours = partial(warploom.linear, activation="silu", gated=True)
    check(ours, swiglu, x, weight, bias, roundings=2)
    assert_rows_close(ours(x, weight, bias), swiglu(x.double(), weight.double(), bias.double()), 2**-8)


def test_saved_input_column_sums_and_quantised_result(device):
    x, weight, scale = (
        torch.randn(50, 64, device=device),
        torch.randn(32, 64, device=device),
        torch.tensor(3.0, device=device),
    )
    options = {"activation": "relu", "return_preactivation": True, "return_column_sums": True}
    codes, before, sums = warploom.linear(x, weight, quantize="e4m3", scale=scale, **options)
    exact = x.double() @ weight.double().T
    assert_rows_close(before, exact, 1e-6)
    assert_rows_close(sums, exact.relu().sum(0), 1e-6)
    assert_rows_close(codes.dequantize(), exact.relu(), 2**-4)
    assert codes.amax == before.max()


def test_second_derivatives():
    x, weights = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((4, 3), (2, 4, 3)))
    ends, order = torch.tensor([3, 7], dtype=torch.int32), torch.randperm(8, dtype=torch.int32)
    assert torch.autograd.gradgradcheck(lambda x, w: warploom.linear(x, w[0], activation="silu"), (x, weights))
    assert torch.autograd.gradgradcheck(
        lambda x, w: warploom.grouped_linear(x, w, ends, gather=order, top_k=2), (x, weights)
    )


def test_float32_keeps_every_bit_and_its_infinities(device):
    size = 1536 if device == "cuda" else 48
    x = torch.randn(size, size, device=device) * 10.0 ** torch.randint(-20, 20, (size, 1), device=device)
    x[0, 0] = torch.finfo(torch.float32).max
    assert torch.equal(warploom.matmul(x, torch.eye(size, device=device)), x)
    x[1, 1] = math.inf
    assert warploom.matmul(x, torch.ones_like(x))[1].eq(math.inf).all()


def test_complex(device):
    a, b = (
        torch.randn(shape, dtype=torch.complex64, device=device, requires_grad=True) for shape in ((2, 9, 20), (20, 7))
    )
    got, want = warploom.matmul(a, b.conj()), a @ b.conj()
    seed = torch.randn_like(got)
    torch.testing.assert_close(
        [got, *torch.autograd.grad(got, (a, b), seed)],
        [want, *torch.autograd.grad(want, (a, b), seed)],
        rtol=1e-5,
        atol=1e-5,
    )
    left, right = a.detach().cpu().numpy(), b.detach().cpu().numpy()
    np.testing.assert_allclose(warploom.matmul(left, right), left @ right, atol=1e-5)


def test_int8_is_exact(device):
    x, weight = (torch.randint(-128, 128, shape, dtype=torch.int8, device=device) for shape in ((21, 4000), (40, 4000)))
    x[0], weight[0] = -128, -128
    assert torch.equal(warploom.linear(x, weight), (x.double() @ weight.double().T).int())


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ({}, {}),
        ({"granularity": "row"}, {"granularity": "row"}),
        ({"granularity": "block"}, {"granularity": "square"}),
        ({"format": "mxfp8"}, {"format": "mxfp8_e5m2"}),
        ({"format": "nvfp4"}, {"format": "nvfp4"}),
        ({"format": "int8", "granularity": "row"}, {"format": "int8"}),
    ],
)
@pytest.mark.parametrize("rows", [1, 150])
def test_quantised_factors(device, left, right, rows):
    x, weight = (
        warploom.quantize(torch.randn(2, rows, 256, device=device), **left),
        warploom.quantize(torch.randn(200, 256, device=device), **right),
    )
    assert_rows_close(warploom.linear(x, weight), x.dequantize().double() @ weight.dequantize().double().T, 2**-7)


@pytest.mark.parametrize(("bits", "group"), [(4, 128), (4, 32), (8, 0)])
def test_weights_in_groups_and_the_gradient_through_them(randn, bits, group):
    weight = randn(40, 320)
    packed = warploom.quantize_weight(weight, bits=bits, group=group)
    values = packed.dequantize()
    assert (values - weight).abs().max() <= 0.51 * packed.scales.max() + 2**-7 * weight.abs().max()
    check(lambda x: warploom.linear(x, packed), lambda x: x @ values.double().T, randn(5, 320))


def pack(fields, bits, order):
    """Along the last axis, into int32."""
    words = sum(fields[:, place :: len(order)] << bits * i for i, place in enumerate(order))
    return torch.where(words >= 2**31, words - 2**32, words).int()


@pytest.mark.parametrize(
    ("format", "bits", "shuffled"), [("gptq", 4, False), ("gptq", 4, True), ("gptq_v2", 8, True), ("awq", 4, False)]
)
def test_checkpoints_import(device, format, bits, shuffled):
    codes, zeros = (torch.randint(2**bits, shape, device=device) for shape in ((128, 48), (4, 48)))
    scales, groups = torch.rand(4, 48, device=device).half(), torch.arange(128, device=device) // 32
    groups = groups[torch.randperm(128)] if shuffled else groups
    weight = ((codes - zeros[groups]) * scales[groups].float()).T
    order = [0, 2, 4, 6, 1, 3, 5, 7] if format == "awq" else range(32 // bits)
    qweight = pack(codes, bits, order) if format == "awq" else pack(codes.T, bits, order).T.contiguous()
    qzeros = pack((zeros - int(format == "gptq")) % 2**bits, bits, order)
    imported = warploom.import_weight(
        qweight, qzeros, scales, format=format, bits=bits, group=32, g_idx=None if format == "awq" else groups.int()
    )
    assert torch.equal(imported.dequantize(), weight)
    x = torch.randn(3, 128, device=device).half()
    assert_rows_close(warploom.linear(x, imported), x.double() @ weight.double().T, 2**-10)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.int8])
@pytest.mark.parametrize("rows", [5, 64])
def test_sparse_weights(device, dtype, rows):
    x, weight = ((torch.randn(size, 128, device=device) * 9).to(dtype) for size in (rows, 96))
    fours = weight.view(-1, 4)
    kept = fours.float().abs().argsort(dim=1, descending=True, stable=True)[:, :2]
    pruned = torch.zeros_like(fours).scatter(1, kept, fours.gather(1, kept)).view_as(weight)
    assert torch.equal(warploom.prune(weight), pruned)
    assert_rows_close(
        warploom.linear(x, warploom.sparsify(weight)),
        x.double() @ pruned.double().T,
        1e-30 if dtype == torch.int8 else 2**-8,
    )


def test_a_mixture_of_experts(randn, device):
    chosen = torch.tensor([0, 2, 3], device=device)[torch.randint(3, (21, 2), device=device)].flatten()
    order, ends = chosen.argsort().int(), chosen.bincount(minlength=4).cumsum(0).int()

    def ours(x, up, down):
        hidden = warploom.grouped_linear(x, up, ends, gather=order, top_k=2, activation="silu", gated=True)
        return warploom.grouped_linear(hidden, down, ends, scatter=order)

    def theirs(x, up, down):
        gate, value = torch.einsum("sk,snk->sn", x.repeat_interleave(2, 0), up[chosen]).chunk(2, -1)
        return torch.einsum("sk,snk->sn", functional.silu(gate) * value, down[chosen])

    check(ours, theirs, randn(21, 32), randn(4, 48, 32) / 6, randn(4, 32, 24), roundings=4)


@needs_gpu
@pytest.mark.parametrize("kind", ["bfloat16", "float32", "e4m3", "int4"])
def test_batch_invariance(kind):
    x, weight = (
        torch.randn(rows, 2048, device="cuda", dtype=torch.float32 if kind == "float32" else torch.bfloat16)
        for rows in (2100, 1000)
    )
    if kind == "e4m3":
        x, weight = x.to(torch.float8_e4m3fn), weight.to(torch.float8_e4m3fn)
    product = partial(
        warploom.linear, weight=warploom.quantize_weight(weight) if kind == "int4" else weight, batch_invariant=True
    )
    whole = product(x)
    warploom.tune(lambda: warploom.linear(x[:16], weight))
    for rows in (1, 3, 16, 50, 130, 700):
        assert torch.equal(product(x[-rows:]), whole[-rows:]), rows


@needs_gpu
def test_more_than_2_to_the_31_elements():
    x, weight = (
        torch.randn(2**17 + 3, 64, device="cuda").bfloat16(),
        torch.randn(2**14 + 8, 64, device="cuda").bfloat16(),
    )
    out = warploom.linear(x, weight)
    assert_rows_close(out[-130:], x[-130:].double() @ weight.double().T, 2**-8)
    assert_rows_close(warploom.matmul(out, weight)[-130:], out[-130:].double() @ weight.double(), 2**-8)


@needs_gpu
def test_block_scales_on_large_tiles():
    x, weight = (
        warploom.quantize(torch.randn(rows, 768, device="cuda") * torch.rand(768, device="cuda") ** 8, granularity=how)
        for rows, how in ((8192, "block"), (3072, "square"))
    )
    assert_rows_close(warploom.linear(x, weight), x.dequantize().double() @ weight.dequantize().double().T, 2**-8)


def test_autocast_and_torch_compile(device):
    x, weight = (torch.randn(shape, device=device, requires_grad=True) for shape in ((2, 7, 32), (16, 32)))
    packed = warploom.quantize_weight(weight.detach().bfloat16(), group=32)

    def layer(x, weight):
        with torch.autocast(device, torch.bfloat16):
            return warploom.matmul(warploom.linear(x, weight, activation="relu") + warploom.linear(x, packed), weight)

    eager, compiled = (
        layer(x, weight),
        torch.compile(layer, fullgraph=True, backend="aot_eager", dynamic=True)(x, weight),
    )
    assert eager.dtype == torch.bfloat16
    torch.testing.assert_close(
        [compiled, *torch.autograd.grad(compiled.sum(), (x, weight))],
        [eager, *torch.autograd.grad(eager.sum(), (x, weight))],
    )


def test_a_graph_with_work_before_and_after(device):
    graph = warploom.Graph()
    a, b = graph.input("a", "bfloat16", [None, 32]), graph.input("b", "bfloat16", [32, 24])
    graph.output("y", warploom.relu(abs(a) @ b * graph.scalar("alpha")).to("float32"))
    left, right = torch.randn(9, 32, device=device).bfloat16(), torch.randn(32, 24, device=device).bfloat16()
    assert_rows_close(graph.compile()(left, right, 0.5), (left.double().abs() @ right.double() / 2).relu(), 1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: warploom.linear(x, x[:, :5]), r"linear: weight is .*\[4, 5\].*expected shape \[4, 8\]"),
        (lambda x: warploom.linear(x, x.int()), "linear: weight is int32; expected a floating type"),
        (lambda x: warploom.linear(x, x, x[0]), r"linear: bias is .*expected shape \[4\]"),
        (lambda x: warploom.linear(x, x, gated=True), "gated, but has no activation"),
        (
            lambda x: warploom.linear(x, warploom.ScaledTensor(x, x, (1, 4))),
            r"weight_scales is .*expected shape \[4, 2\]",
        ),
        (lambda x: warploom.grouped_linear(x, x[None], x[0]), "ends is float32 .*expected a vector of int32"),
        (lambda x: warploom.sparsify(x), "multiples of 32"),
        (lambda x: warploom.quantize_weight(x, group=48), "a group is 48"),
    ],
)
def test_errors_name_the_cause(call, message):
    with pytest.raises(warploom.InvalidArgumentError, match=message):
        call(torch.ones(4, 8))
