"""The modules of `warploom.nn`, against PyTorch's."""

import copy
import io
from pathlib import Path

import pytest
import torch
from tiny_models import error
from torch.nn import functional

import warploom
from warploom import nn

SCALINGS = ["delayed", "current", "block"]


def plain_mlp(module, x):
    first, second = module.fc1, module.fc2
    if first.norm.is_rms:
        x = functional.rms_norm(x, x.shape[-1:], 1 + first.norm_weight, 1e-5)
    else:
        x = functional.layer_norm(x, x.shape[-1:], first.norm_weight, first.norm_bias)
    x = functional.linear(x, first.weight, first.bias)
    x = functional.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1] if module.activation.gated else functional.gelu(x)
    return functional.linear(x, second.weight, second.bias)


@pytest.mark.parametrize("fp8", [None, *SCALINGS])
@pytest.mark.parametrize("gated", [False, True])
def test_results_and_gradients(device, fp8, gated):
    options = (
        {"activation": "silu", "gated": True, "norm": "rms", "zero_centered": True, "bias": False} if gated else {}
    )
    module = nn.LayerNormMLP(144, 272, device=device, fp8=fp8, **options)
    # Delayed scaling differs from its second step on.
    for _ in range(2):
        x = torch.randn(2, 75, 144, device=device, requires_grad=True)
        grad, leaves = 1e-6 * torch.randn_like(x), [x, *module.parameters()]
        got, want = module(x, residual=0.1 * x), plain_mlp(module, x) + 0.1 * x
        for ours, theirs in zip(
            (got, *torch.autograd.grad(got, leaves, grad)),
            (want, *torch.autograd.grad(want, leaves, grad)),
            strict=True,
        ):
            assert error(ours, theirs) < (1e-5 if fp8 is None else 0.12)
    assert (error(got, want) > 1e-2) == (fp8 is not None)


@pytest.mark.parametrize("fp8", SCALINGS)
def test_autocast_frozen_weights_and_no_grad(device, fp8):
    module = nn.LayerNormLinear(128, 40, device=device, fp8=fp8)
    module.weight.requires_grad_(False)
    x = torch.randn(33, 128, device=device)
    with torch.autocast(device, torch.bfloat16):
        out = module(x)
    out.square().sum().backward()
    assert out.dtype == torch.bfloat16
    assert [x.grad is not None for x in module.parameters()] == [False, True, True, True]
    with torch.no_grad():
        assert error(module.eval()(x), out) < 0.05


def test_a_checkpoint_resumes_delayed_scaling(device):
    module = nn.LayerNormMLP(128, 128, device=device, fp8="delayed", history=4).bfloat16()
    inputs = [size * torch.randn(32, 128, device=device).bfloat16() for size in (1, 9, 3)]

    def step(module, x):
        return torch.autograd.grad(module(x).mul(x).sum(), module.fc1.weight)[0]

    for x in inputs[:2]:
        step(module, x)
    file, resumed = io.BytesIO(), nn.LayerNormMLP(128, 128, device=device, fp8="delayed", history=4).bfloat16()
    torch.save(module.state_dict(), file)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    fresh = copy.deepcopy(resumed)
    fresh.load_state_dict({key: x for key, x in module.state_dict().items() if "fp8" not in key})
    want = step(module, inputs[2])
    assert torch.equal(step(resumed, inputs[2]), want)
    assert not torch.equal(step(fresh, inputs[2]), want)
    scales = module.fc1.fp8.scale_bits.view(torch.float32)
    assert float(scales[1, 0]) == pytest.approx(448 / float(module.fc1.weight.detach().abs().max()))


class Speller(torch.nn.Module):
    """Predicts the next byte of a text."""

    def __init__(self, width, **options):
        super().__init__()
        self.embedding = torch.nn.Embedding(128, width)
        self.qkv, self.out = nn.LayerNormLinear(width, 3 * width, **options), nn.Linear(width, width, **options)
        self.mlp, self.head = nn.LayerNormMLP(width, 2 * width, **options), nn.LayerNormLinear(width, 128)

    def forward(self, ids):
        x = self.embedding(ids)
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, -1)).unbind(2)
        x = self.out(warploom.attention(warploom.apply_rope(q), warploom.apply_rope(k), v, causal=True).flatten(2), x)
        return self.head(self.mlp(x, x))


def losses(device, fp8):
    torch.manual_seed(0)
    width, rows = (128, 16) if device == "cuda" else (32, 3)
    model = Speller(width, fp8=fp8).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    text = torch.tensor(list(" ".join((Path(__file__).parents[2] / "LICENSE").read_text().split()).encode()))
    curve = []
    for _ in range(300):
        ids = text.unfold(0, 17, 1)[torch.randint(len(text) - 17, (rows,))].to(device)
        with torch.autocast(device, torch.bfloat16):
            loss = functional.cross_entropy(model(ids[:, :-1]).flatten(0, 1).float(), ids[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        curve.append(loss.detach())
    return torch.stack(curve).view(-1, 50).mean(1)


def test_the_loss_in_fp8_follows_that_in_bfloat16(device):
    want = losses(device, None)
    assert want[-1] < 0.7 * want[0]
    for fp8 in SCALINGS:
        gap = (losses(device, fp8) / want - 1).abs().max()
        print(f"{fp8}: at most {float(gap):.2%} from {[round(x, 2) for x in want.tolist()]}")
        assert 0 < gap < 0.03


def test_mistakes_are_named():
    with pytest.raises(warploom.InvalidArgumentError, match="fp8 is 'hybrid'"):
        nn.Linear(4, 4, fp8="hybrid")
    with pytest.raises(warploom.InvalidArgumentError, match="norm is 'batch'"):
        nn.LayerNormLinear(4, 4, norm="batch")
