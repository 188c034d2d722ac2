"""Codes and scales, bit for bit, against Transformer Engine's published formulas written out in PyTorch."""

import math

import pytest
import torch

import warploom

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
TYPES = {"e4m3": E4M3, "e5m2": E5M2, "mxfp8": E4M3, "mxfp8_e5m2": E5M2}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


@pytest.fixture
def x():
    torch.manual_seed(0)
    return (torch.randn(256, 384) * 2 ** (6 * torch.randn(256, 1))).bfloat16()


def same_bits(got, want):
    return got.dtype == want.dtype and torch.equal(
        *(t.cpu().contiguous().view(-1).view(torch.uint8) for t in (got, want))
    )


def fp8(x, dtype):
    return x.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype)


def block_amax(x, rows, columns):
    return x.float().abs().unflatten(1, (-1, columns)).unflatten(0, (-1, rows)).amax((1, 3))


def spread(scales, x):
    return scales.repeat_interleave(x.size(0) // scales.size(0), 0).repeat_interleave(x.size(1) // scales.size(1), 1)


def tiled(scales):
    rows, columns = scales.shape
    tiles = torch.zeros(-(-rows // 128), -(-columns // 4), 512, dtype=torch.uint8)
    r, c = torch.meshgrid(torch.arange(rows), torch.arange(columns), indexing="ij")
    tiles[r // 128, c // 4, 16 * (r % 32) + 4 * (r % 128 // 32) + c % 4] = scales.view(torch.uint8)
    return tiles.view(scales.dtype)


@pytest.mark.parametrize("format", ["e4m3", "e5m2"])
@pytest.mark.parametrize(
    ("granularity", "block"), [("tensor", None), ("row", (1, None)), ("block", (1, 128)), ("square", (128, 128))]
)
def test_fp8(device, x, format, granularity, block):
    quantized = warploom.quantize(x.to(device), format, granularity=granularity, transposed=True)
    for got, values in ((quantized, x), (quantized.T, x.T)):
        rows, columns = block or values.shape
        scale = torch.tensor(torch.finfo(TYPES[format]).max) / block_amax(values, rows, columns or values.size(1))
        if granularity in ("block", "square"):
            scale = (scale.view(torch.int32) & 0x7F800000).view(torch.float32)
        assert same_bits(got.data, fp8(values.float() * spread(scale, values), TYPES[format]))
        assert same_bits(got.scales, 1 / scale)
        assert torch.equal(got.dequantize().cpu(), got.data.cpu().float() * spread(1 / scale, values))


@pytest.mark.parametrize("format", ["mxfp8", "mxfp8_e5m2"])
def test_mxfp8(device, x, format):
    x = x[:160, :352]
    quantized = warploom.quantize(x.to(device), format, transposed=True)
    for got, values in ((quantized, x), (quantized.T, x.T)):
        exponent = (block_amax(values, 1, 32) * torch.tensor(1 / torch.finfo(TYPES[format]).max)).double().log2().ceil()
        assert same_bits(got.data, fp8(values.float() * spread(2**-exponent, values).float(), TYPES[format]))
        assert same_bits(got.scales, tiled((exponent + 127).byte().view(torch.float8_e8m0fnu)))
        assert torch.equal(got.dequantize().cpu(), got.data.cpu().float() * spread(2**exponent, values).float())


def e2m1_steps(scaled):
    # Even codes come first, so that they win ties.
    order = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])
    return order[(scaled.abs().clamp_max(6).double()[..., None] - E2M1[order]).abs().argmin(-1)]


def nvfp4(x, granularity, measure=None, top=448):
    """The codes, the scales, the tensor scale and the values."""
    x, rows = x.float(), 16 if granularity == "square" else 1
    amax = x.abs().amax(1, keepdim=True) if granularity == "row" else x.abs().max()
    whole, largest = torch.tensor(6.0 * top) / amax, block_amax(x, rows, 16).repeat_interleave(rows, 0)

    def steps_under(scales):
        return e2m1_steps(x * spread(1 / (scales * (1 / whole)), x))

    def errors_under(scales):
        errors = E2M1[steps_under(scales)] * spread(scales, x) * amax / torch.tensor(6.0 * top) - x.abs()
        sums = sum((errors.abs() if measure == "mae" else errors * errors).unflatten(1, (-1, 16)).unbind(2))
        sums = sums.unflatten(0, (-1, rows))
        while sums.size(1) > 1:
            sums = torch.add(*sums.chunk(2, 1))
        return sums[:, 0].repeat_interleave(rows, 0)

    scales = fp8(largest * (whole * torch.tensor(1 / 6)), E4M3).float()
    if measure:
        four, six = (fp8(largest / torch.tensor(6.0) * whole * factor, E4M3).float() for factor in (1.5, 1))
        scales = torch.where(errors_under(four) < errors_under(six), four, six)
    steps = steps_under(scales)
    codes = (steps + 8 * x.signbit()).byte()
    values = E2M1[steps].copysign(x) * spread(scales, x) * (1 / whole)
    return codes[:, ::2] | codes[:, 1::2] << 4, tiled(scales.to(E4M3)), 1 / whole, values


@pytest.mark.parametrize(
    ("granularity", "measure", "top"),
    [
        ("block", None, 0),
        ("square", None, 0),
        ("row", None, 0),
        ("block", "mae", 0),
        ("square", "mse", 448),
        ("row", "mae", 0),
    ],
)
def test_nvfp4(device, granularity, measure, top):
    torch.manual_seed(0)
    x = (torch.randn(96, 160) * 2 ** torch.randn(96, 1)).bfloat16()
    quantized = warploom.quantize(
        x.to(device), "nvfp4", granularity=granularity, four_over_six=measure, largest_scale=top, transposed=True
    )
    for got, values in ((quantized, x), (quantized.T, x.T)):
        data, scales, tensor_scale, want = nvfp4(values, granularity, measure, top or (256 if measure else 448))
        assert same_bits(got.data, data) and same_bits(got.scales, scales) and same_bits(got.tensor_scale, tensor_scale)
        assert torch.equal(got.dequantize().cpu(), want)


def test_four_over_six_lowers_the_error():
    torch.manual_seed(0)
    x = torch.randn(50, 126)
    plain, chosen = (warploom.quantize(x, "nvfp4", four_over_six=way).dequantize() - x for way in (None, "mse"))
    assert chosen.square().mean() < 0.9 * plain.square().mean()
    with pytest.raises(ValueError, match="not NVFP4"):
        warploom.quantize(x, four_over_six="mae")


def test_products_of_nvfp4_by_row(device):
    torch.manual_seed(0)
    x, weights = (
        warploom.quantize((torch.randn(*rows, 64) * 4 ** torch.randn(*rows, 1)).to(device), "nvfp4", granularity="row")
        for rows in ((10,), (2, 24))
    )
    left, right = x.dequantize().double(), weights.dequantize().double()
    sizes = left.abs() @ right.abs().mT
    assert ((warploom.linear(x, weights, dtype=torch.float32) - left @ right.mT).abs() <= 1e-6 * sizes).all()
    got = warploom.grouped_linear(
        x, weights, torch.tensor([0, 10], dtype=torch.int32, device=device), dtype=torch.float32
    )
    assert ((got - left @ right[1].T).abs() <= 1e-6 * sizes[1]).all()


def test_nvfp4_scales_rounded_up(device, x):
    got = warploom.quantize(
        x.to(device), "nvfp4", scale=torch.ones((), device=device), round_scales_up=True, tiled_scales=False
    )
    every = torch.arange(127).byte().view(E4M3).float()
    assert torch.equal(
        got.scales.cpu().float(), every[torch.searchsorted(every, block_amax(x, 1, 16) / 6).clamp_max(126)]
    )


def test_nvfp4_rounds_at_random_with_no_bias(device):
    row = torch.tensor([6, 0, -0.1, 0.5, 0.7, -1.2, 1.9, 2, 2.25, -3.5, 3.9, 4, 4.5, -5.8, 0.25, 1.5])
    x, one = row.repeat(4096, 1).to(device), torch.ones((), device=device)
    first, again, other = (
        warploom.quantize(x, "nvfp4", scale=one, seed=torch.tensor([seed], dtype=torch.int32, device=device))
        for seed in (7, 7, 8)
    )
    assert same_bits(first.data, again.data) and not same_bits(first.data, other.data)
    got = first.dequantize().cpu()
    below = E2M1[torch.searchsorted(E2M1, row.abs(), right=True) - 1]
    above = E2M1[torch.searchsorted(E2M1, row.abs())]
    assert ((got.abs() == below) | (got.abs() == above)).all()
    variance = (row.abs() - below) * (above - row.abs())
    assert ((got.mean(0) - row).abs() <= 4 * (variance / len(got)).sqrt()).all()
    errors = torch.cat([got, other.dequantize().cpu()], 1)[:, (variance > 0).repeat(2)]
    assert torch.corrcoef(errors.T).fill_diagonal_(0).abs().max() < 5 / len(got) ** 0.5


def test_hadamard_rotation(device):
    torch.manual_seed(0)
    signs = torch.tensor([1.0, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1])
    matrix = signs[:, None] * torch.tensor([[(-1) ** (i & j).bit_count() / 4 for j in range(16)] for i in range(16)])
    x, grad = torch.randint(-9, 9, (48, 6)).float().to(device).T.requires_grad_(), torch.randn(6, 48)
    want = (x.detach().cpu().reshape(-1, 16) @ matrix).view(6, 48)
    got = warploom.hadamard_rotate(x)
    assert torch.equal(got.cpu(), want)
    got.backward(grad.to(device))
    torch.testing.assert_close(x.grad.cpu(), (grad.view(-1, 16) @ matrix.T).view(6, 48))
    fused = warploom.hadamard_rotate(x.detach(), quantize="nvfp4")
    assert torch.equal(fused.dequantize().cpu(), warploom.quantize(want, "nvfp4").dequantize())


def test_bad_seeds_and_rotations():
    x, seed = torch.ones(2, 16), torch.zeros(1, dtype=torch.int32)
    with pytest.raises(ValueError, match="only NVFP4"):
        warploom.quantize(x, seed=seed)
    with pytest.raises(ValueError, match="seed is float32"):
        warploom.quantize(x, "nvfp4", seed=seed.float())
    with pytest.raises(ValueError, match="not quantised"):
        warploom.hadamard_rotate(x, seed=seed)
    with pytest.raises(ValueError, match="multiple of 16"):
        warploom.hadamard_rotate(torch.ones(2, 24))


def test_int8_by_row(device, x):
    got, scale = warploom.quantize(x.to(device), "int8", granularity="row"), torch.tensor(127.0) / block_amax(x, 1, 384)
    assert same_bits(got.data, (x.float() * scale).round().to(torch.int8)) and same_bits(got.scales, 1 / scale)


def test_delayed_scaling(device, x):
    history, scale = torch.zeros(2, 3, device=device), torch.ones(2, device=device)
    for step in range(5):
        tensors = [(x * 2.0**-step).to(device), x[:7, :9].to(device).requires_grad_()]
        results = warploom.quantize_many(tensors, scales=scale.unbind(), transposed=True)
        for got, values, factor in zip(results, tensors, scale, strict=True):
            assert (
                same_bits(got.T.data, fp8(values.detach().float() * factor, E4M3).T) and got.amax == values.abs().max()
            )
        history, scale = warploom.update_scaling(history, scale, torch.stack([got.amax for got in results]))
        assert scale[0].cpu() == torch.tensor(448.0) / (x.abs().max().float() * 2.0 ** -max(step - 2, 0))


def test_column_sums_are_of_the_values_before_rounding(device, x):
    quantized, sums = warploom.quantize(x.to(device).float().view(2, 128, 384), return_column_sums=True)
    torch.testing.assert_close(sums.cpu(), x.double().sum(0).float(), rtol=1e-4, atol=1)
    codes, sums = warploom.transpose(quantized.data.flatten(0, 1), scale=quantized.scales, return_column_sums=True)
    assert same_bits(codes, quantized.data.flatten(0, 1).T)
    torch.testing.assert_close(sums, quantized.dequantize().sum((0, 1)), rtol=1e-4, atol=1)


@pytest.mark.parametrize("amax", [0, 1e-37])
@pytest.mark.parametrize("format", ["e4m3", "int8", "mxfp8", "nvfp4"])
def test_a_tiny_amax_gives_finite_results(device, format, amax):
    restored = warploom.quantize(torch.full((2, 32), float(amax), device=device), format).dequantize()
    torch.testing.assert_close(restored, torch.full_like(restored, amax), rtol=0.1, atol=0)


def test_nan_survives(device):
    x = torch.ones(1, 64, device=device)
    x[0, 3] = math.nan
    assert warploom.quantize(x, "mxfp8", tiled_scales=False).scales.view(torch.uint8).tolist() == [[255, 119]]
    for format, count in {"e4m3": 1, "mxfp8": 32, "nvfp4": 16, "int8": 64}.items():
        assert warploom.quantize(x, format).dequantize().isnan().sum() == count


def test_mistakes_are_named():
    x = torch.ones(4, 32)
    with pytest.raises(ValueError, match="format is 'fp9'"):
        warploom.quantize(x, "fp9")
    with pytest.raises(ValueError, match="scaled by block or by square"):
        warploom.quantize(x, "mxfp8", granularity="row")
    with pytest.raises(ValueError, match=r"given_scale is float32 \[4\] on cpu; expected shape \[1\]"):
        warploom.quantize(x, scale=torch.ones(4))
    with pytest.raises(ValueError, match="NVFP4"):
        warploom.quantize(x[:, :31], "nvfp4")


@pytest.mark.parametrize("shape", [(16,), (0, 32), (2, 3, 32)])
def test_rotation_keeps_dot_products(device, shape):
    torch.manual_seed(0)
    x, y = torch.randn(2, *shape, device=device)
    torch.testing.assert_close((warploom.hadamard_rotate(x) * warploom.hadamard_rotate(y)).sum(-1), (x * y).sum(-1))
    assert warploom.hadamard_rotate(x.bfloat16()).dtype == torch.bfloat16
