"""Expressions and graphs against PyTorch."""

import shutil
import subprocess

import numpy as np
import pytest
import torch
from torch.nn import functional as nn

import warploom
from warploom import expr as e


def plan_of(function, *inputs, **options):
    graph = warploom.Graph()
    results = function(
        *(graph.input(f"x{i}", x.dtype, [1 if n == 1 else None for n in x.shape]) for i, x in enumerate(inputs))
    )
    for i, result in enumerate(results):
        graph.output(f"y{i}", result)
    return graph.compile(lazy=True, **options)


def check(pairs, *inputs):
    """Each pair is one function over expressions and over tensors. Values and gradients must agree."""
    inputs = [x.requires_grad_() for x in inputs]
    exact = [x.detach().double().requires_grad_() for x in inputs]
    got = plan_of(lambda *xs: [ours(*xs) for ours, _ in pairs], *inputs)(*inputs)
    want = [(theirs or ours)(*exact) for ours, theirs in pairs]
    for mine, right in zip(got, want, strict=True):
        torch.testing.assert_close(mine, right.to(mine.dtype), rtol=2e-5, atol=2e-5)
    chosen = [i for i, y in enumerate(got) if y.requires_grad]
    seeds = [torch.randn_like(got[i]) for i in chosen]
    mine = torch.autograd.grad([got[i] for i in chosen], inputs, seeds)
    right = torch.autograd.grad(
        [want[i] for i in chosen], exact, [seed.double() for seed in seeds], materialize_grads=True
    )
    torch.testing.assert_close(mine, [x.float() for x in right], rtol=1e-4, atol=1e-4)


def named(name, source=torch):
    return lambda x, y: getattr(e, name)(x), lambda x, y: getattr(source, name)(x)


POINTWISE = {
    "arithmetic": [
        (lambda x, y: -x + y * 2 - abs(x) / y, None),
        (lambda x, y: y**x + x**2 + 2**x, None),
        (lambda x, y: x % y + x // y, lambda x, y: x % y + (x // y).detach()),
        (e.fmod, torch.fmod),
        (e.minimum, torch.minimum),
        (e.maximum, torch.maximum),
        (e.add_square, lambda x, y: x + y * y),
    ],
    "roots": [
        (lambda x, y, n=n: getattr(e, n)(y), lambda x, y, n=n: getattr(torch, n)(y))
        for n in ("sqrt", "rsqrt", "reciprocal", "log", "log1p", "tan")
    ],
    "unary": [named(name) for name in ("ceil", "floor", "round", "exp", "expm1", "sin", "cos", "erf", "erfc", "tanh")],
    "activations": [
        *(named(name, nn) for name in ("relu", "sigmoid", "elu", "gelu", "softplus", "silu")),
        (lambda x, y: e.relu(x, -0.5, 1, 0.1), lambda x, y: (nn.leaky_relu(x + 0.5, 0.1) - 0.5).clamp_max(1)),
        (lambda x, y: e.gelu_tanh(x), lambda x, y: nn.gelu(x, approximate="tanh")),
        (lambda x, y: e.softplus(x, 3) + e.elu(x, 2), lambda x, y: nn.softplus(x, 3) + nn.elu(x, 2)),
        (e.silu, lambda x, y: x * torch.sigmoid(y * x)),
    ],
    "logic": [
        (lambda x, y: (x < y) & ~(x <= 0) | (x >= 1) ^ (x > y) & (x != y) | (x == 0), None),
        (lambda x, y: e.where(x > 0, x, y), lambda x, y: torch.where(x > 0, x, y)),
        (
            lambda x, y: (e.index(x, 1) - 9) // 4 + ((e.index(x, 1) - 9) % 5 << 2),
            lambda x, y: ((i := torch.arange(24, device=x.device)[None] - 9) // 4) + (i % 5 << 2),
        ),
    ],
}


@pytest.mark.parametrize("family", POINTWISE)
def test_pointwise_modes_and_their_gradients(device, family):
    check(POINTWISE[family], torch.randn(16, 24, device=device), torch.rand(24, device=device) + 0.3)


@pytest.mark.parametrize("axes", [(0,), (2,), (0, 2), (0, 1, 2)], ids=str)
def test_reductions_and_their_gradients(device, axes):
    def product(x):
        return x.movedim(axes, tuple(range(len(axes)))).flatten(0, len(axes) - 1).prod(0)

    plain = {
        "sum": lambda x: x.sum(axes),
        "product": product,
        "min": lambda x: x.amin(axes),
        "max": lambda x: x.amax(axes),
        "amax": lambda x: x.abs().amax(axes),
        "mean": lambda x: x.mean(axes),
        "norm1": lambda x: x.abs().sum(axes),
        "norm2": lambda x: x.square().sum(axes).sqrt(),
        "product_no_zeros": lambda x: product(x.where(x != 0, 1)),
    }
    x = (1 + 0.1 * torch.randn(3, 4, 9, device=device)) * torch.randn(3, 4, 9, device=device).sign()
    x[1, 2, 3] = 0
    check([(lambda x, mode=mode: e.reduce(x, mode, axes), function) for mode, function in plain.items()], x)


def test_layout_changes_and_their_gradients(device):
    pairs = [
        (lambda x, y: x.permute(2, 0, 1).reshape(-1, 7)[1:-2:3, 2:], None),
        (lambda x, y: x[..., 8:1:-2] * y[:, :, :1], lambda x, y: x[..., 2:9:2].flip(-1) * y[:, :, :1]),
        (
            lambda x, y: e.concatenate([x.transpose(0, 1), e.exp(y).transpose(0, 1)], 2),
            lambda x, y: torch.cat([x, y.exp()], 2).transpose(0, 1),
        ),
        (lambda x, y: x.split(2)[1].reshape(None, None, 5, 1)[100:], lambda x, y: x[..., 5:, None][100:]),
    ]
    check(pairs, torch.randn(4, 7, 10, device=device), torch.randn(4, 7, 3, device=device))


def test_scalar_formulas():
    x = e.variable("x")
    assert e.gradient(e.gelu(x), x).evaluate(x=0) == 0.5
    assert str(np.float32(2) * x < np.int64(1)) == "((2 * x) < 1)"
    with pytest.raises(TypeError, match="no truth value"):
        bool(x < 1)


@pytest.fixture
def fused():
    graph = warploom.Graph()
    alpha, x, weight = (
        graph.scalar("alpha"),
        graph.input("x", "float32", [None, 64]),
        graph.input("weight", np.float32, [64]),
    )
    y = warploom.rms_norm(alpha * x, weight, eps=1.0)
    graph.output("y", y)
    graph.output("codes", warploom.quantize(y, granularity="row").data)
    return graph.compile()


def test_a_plan_trains_under_torch_compile(device, fused):
    x, weight = (torch.randn(shape, device=device, requires_grad=True) for shape in [(5, 64), (64,)])
    y = torch.compile(lambda x, w: fused(2.0, x, weight=w)[0], fullgraph=True, backend="aot_eager")(x, weight)
    want = nn.rms_norm(2 * x, [64], weight, 1.0)
    torch.testing.assert_close(*([out, *torch.autograd.grad(out.sin().sum(), (x, weight))] for out in (y, want)))


def test_explain(fused):
    assert fused.explain() == "1. row kernel over [?, 64] with row sum, row amax: (alpha, x, weight) -> (y, codes)\n"
    assert '"weight" -> 1;' in fused.graphviz()


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_graphviz_reads_the_drawing(fused):
    assert b"<svg" in subprocess.check_output(["dot", "-Tsvg"], input=fused.graphviz().encode())


def test_attention_is_a_node(device):
    q, k = torch.randn(2, 1, 40, 2, 64, device=device).bfloat16()
    plan = plan_of(lambda q, k: [e.attention(2 * q, k, k, causal=True, window=(9, 0))], q, k)
    assert torch.equal(plan(q, k), warploom.attention(2 * q, k, k, causal=True, window=(9, 0)))


def test_mistakes_are_named(fused):
    graph = warploom.Graph()
    x = graph.input("x", "float16", [3, 4])
    for message, mistake in {
        "do not broadcast": lambda: x + x.transpose(),
        "the name 'x' is taken": lambda: graph.output("x", x),
        "expected a letter": lambda: graph.output('y"]; evil', x),
        "differ in their number of elements": lambda: x.reshape(5, -1),
        "the axis is 2": lambda: x.sum(2),
        "the type is 'half'": lambda: x.to("half"),
        r"expected \['alpha', 'x', 'weight'\]": lambda: fused(1.0),
        r"x is float32 \[2, 3\] on cpu; expected shape \[2, 64\]": lambda: fused(1.0, torch.ones(2, 3), torch.ones(64)),
    }.items():
        with pytest.raises(ValueError, match=message):
            mistake()
    graph.output("y", x + warploom.Graph().input("stray", "float16", [4]))
    with pytest.raises(ValueError, match="stray is not an input of this graph"):
        graph.compile()
