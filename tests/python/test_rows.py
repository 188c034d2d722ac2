"""Norms, softmax and activations against PyTorch in float64, with their gradients."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from oracle import assert_rows_close, check
from torch.nn import functional

import warploom


def test_layer_norm(randn):
    check(
        warploom.layer_norm,
        lambda x, w, b: functional.layer_norm(x, [200], w, b),
        randn(3, 70, 200),
        randn(200),
        randn(200),
    )


def test_rms_norm_with_a_residual(randn):
    def plain(x, residual, weight):
        return functional.rms_norm(x + residual, [96], 1 + weight, 0.01), x + residual

    check(
        lambda x, r, w: warploom.rms_norm(x, w, residual=r, eps=0.01, zero_centered=True),
        plain,
        randn(50, 96),
        randn(50, 96),
        randn(96),
    )


def test_adaptive_norm_with_a_clamp(device):
    x, weight, bias = (torch.randn(3, rows, 36, device=device) for rows in (40, 1, 1))
    check(
        partial(warploom.layer_norm, clamp=(0, 1.5)),
        lambda x, w, b: (functional.layer_norm(x, [36]) * w + b).clamp(0, 1.5),
        x,
        weight,
        bias,
    )


def test_the_explicit_backward_calls_on_numpy():
    x, weight, bias, grad = (
        torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(5, 20), (20,), (20,), (5, 20)]
    )
    a_x, a_weight, a_bias, a_grad = (t.detach().numpy() for t in (x, weight, bias, grad))
    y, mean, rstd, mask = warploom.layer_norm(a_x, a_weight, a_bias, clamp=(0, 6), return_statistics=True)
    np.testing.assert_array_equal(mask, np.packbits((y > 0) & (y < 6), -1, "little"))
    np.testing.assert_allclose(rstd, (a_x.var(-1, keepdims=True) + 1e-5) ** -0.5)
    got = [
        *warploom.norm_backward(a_grad, a_x, a_weight, mean, rstd, clamp_mask=mask),
        warploom.softmax_backward(a_grad, warploom.softmax(a_x, scale=3), scale=3),
        *warploom.activate_backward(a_grad, a_x, "silu", bias=a_bias, return_column_sums=True),
    ]
    want = [
        *torch.autograd.grad(functional.layer_norm(x, [20], weight, bias).clamp(0, 6), (x, weight, bias), grad),
        *torch.autograd.grad((3 * x).softmax(-1), x, grad),
        *torch.autograd.grad(functional.silu(x + bias), (x, bias), grad),
    ]
    for mine, exact in zip(got, want, strict=True):
        np.testing.assert_allclose(mine, exact.numpy(), atol=1e-12)


@pytest.mark.parametrize("log", [False, True])
def test_masked_causal_softmax(device, log):
    mask = torch.rand(2, 1, 30, 45, device=device) > 0.3
    kept = mask & torch.ones(30, 45, dtype=torch.bool, device=device).tril(15)

    def plain(x):
        scores = (0.7 * x).masked_fill(~kept, -math.inf)
        return (scores.log_softmax(-1) if log else scores.softmax(-1)).where(kept, 0)

    check(
        lambda x: warploom.softmax(x, scale=0.7, mask=mask, causal=True, log=log).where(kept, 0),
        plain,
        torch.randn(2, 3, 30, 45, device=device),
    )


def test_a_fully_masked_row_gives_zeros_and_no_gradient(device):
    x = torch.randn(2, 8, device=device, requires_grad=True)
    y = warploom.softmax(x, mask=torch.tensor([[False], [True]], device=device))
    assert not y[0].any() and not torch.autograd.grad(y, x, torch.randn_like(y))[0][0].any()


@pytest.mark.parametrize("kind", ["gelu", "gelu_tanh", "silu", "relu"])
def test_activations(randn, kind):
    plain = partial(functional.gelu, approximate="tanh") if kind == "gelu_tanh" else getattr(functional, kind)
    check(lambda x, b: warploom.activate(x, kind, bias=b), lambda x, b: plain(x + b), randn(33, 50), randn(50))
    check(partial(warploom.activate, kind=kind, gated=True), lambda x: plain(x[:, :24]) * x[:, 24:], randn(33, 48))


def test_second_derivatives():
    x, weight = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(2, 6), (6,)])
    assert torch.autograd.gradgradcheck(
        lambda x, w: warploom.softmax(warploom.gelu(warploom.layer_norm(x, w), gated=True)), (x, weight)
    )


def block(x, residual, weight, mask):
    y, total = warploom.rms_norm(x, weight, residual=residual)
    y = warploom.softmax(warploom.silu(warploom.layer_norm(y, weight, weight), gated=True), scale=0.5, mask=mask)
    return y, total, warploom.quantize(y, "mxfp8", transposed=True).T.dequantize()


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_training_compiles_with_no_graph_break(device, backend):
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend=backend)
    for rows in (5, 9):
        inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in [(rows, 64), (rows, 64), (64,)]]
        mask, results = torch.rand(32, device=device) > 0.2, []
        for function in (block, compiled):
            y, total, restored = function(*inputs, mask)
            results.append([y, restored, *torch.autograd.grad(y.square().sum() + total.sum(), inputs)])
        torch.testing.assert_close(*results)


def test_autocast_keeps_the_activations_type_and_the_parameters(device):
    linear, weight = torch.nn.Linear(16, 32, device=device), torch.ones(32, device=device, requires_grad=True)
    with torch.autocast(device, torch.bfloat16):
        hidden = linear(torch.randn(8, 16, device=device))
        y, wide = warploom.layer_norm(hidden, weight), warploom.softmax(hidden, dtype=torch.float32)
    y.square().sum().backward()
    assert (y.dtype, weight.grad.dtype, linear.weight.grad.dtype) == (torch.bfloat16, torch.float32, torch.float32)
    assert_rows_close(wide, hidden.double().softmax(-1).detach(), 1e-6)


def test_mistakes_are_named():
    x = torch.ones(4, 7)
    with pytest.raises(ValueError, match=r"layer_norm: bias is float32 \[8\] on cpu; expected shape \[7\]"):
        warploom.layer_norm(x, None, torch.ones(8))
    with pytest.raises(ValueError, match="softmax: mask is float32; expected bool"):
        warploom.softmax(x, mask=x)
    with pytest.raises(ValueError, match="do not suit a split: it has 7 where it needs 6"):
        warploom.gelu(x, gated=True)
    with pytest.raises(TypeError, match="eps is of type str"):
        warploom.rms_norm(x, eps="small")
    with pytest.raises(ValueError, match="the result is not quantised"):
        warploom.rms_norm(x, scale=torch.ones(()))
