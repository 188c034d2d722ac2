import pytest
import torch
from conftest import needs_gpu
from oracle import assert_rows_close, plain_attention
from real_model import LAYERS, activations
from sentiment_model import calibrated, captured_calls, texts
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import warploom


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_error_is_at_most_twice_that_of_pytorchs_fused_attention(device, dtype, layer):
    q, k, v = (x.to(device, dtype) for x in activations(layer))
    want = plain_attention(q, k, v, causal=True)[0]
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        fused = scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), is_causal=True, enable_gqa=True)
    ours, theirs = (out.double() - want for out in (warploom.attention(q, k, v, causal=True), fused.transpose(1, 2)))
    print(f"error against PyTorch's: {ours.norm() / theirs.norm():.3f} in norm")
    assert ours.norm() <= 2 * theirs.norm()
    assert ours.abs().max() <= 2 * theirs.abs().max()


@needs_gpu
@pytest.mark.parametrize("format", [None, "fp8", "int8", "int4"])
def test_the_cpu_quantises_and_attends_as_the_gpu_does(format):
    """The perplexity figures come from the CPU reference."""
    results = []
    for device in ("cpu", "cuda"):
        q, k, v = (x.to(device, torch.bfloat16) for x in activations(11))
        cache = warploom.KVCache(16, 64, 3, 64, dtype=q.dtype, format=format, device=device)
        cache.storage.zero_()
        table, lengths = torch.arange(16, device=device).int()[None], torch.tensor([1000], device=device).int()
        prefill = warploom.paged_attention(q, cache, table, lengths, k=k, v=v)
        results.append(
            [x.cpu() for x in (cache.storage, prefill, warploom.paged_attention(q[:, -4:], cache, table, lengths))]
        )
    (cpu_bytes, *cpu), (gpu_bytes, *gpu) = results
    assert torch.equal(cpu_bytes, gpu_bytes)
    for got, want in zip(gpu, cpu, strict=True):
        assert_rows_close(got, want.double())


def test_a_classifier_gives_the_same_answers_with_int8_attention():
    inputs = sorted(set(texts(260, seed=2)))
    exact, rounded = (torch.stack([calibrated().logits(text, in_int8) for text in inputs]) for in_int8 in (False, True))
    agree, positive = (exact.argmax(1) == rounded.argmax(1)).sum(), exact.argmax(1).sum()
    print(
        f"{agree} of {len(inputs)} agree; {positive} are positive; logits move by {(exact - rounded).abs().mean():.3f}"
    )
    assert len(inputs) >= 200
    assert 0.2 * len(inputs) < positive < 0.8 * len(inputs)
    assert agree >= 0.98 * len(inputs)


@needs_gpu
def test_the_cpu_rounds_int8_attention_as_the_gpu_does():
    """The classifier's answers come from the CPU reference."""
    for call in captured_calls():
        on_gpu = warploom.qkv_attention(**{name: x.cuda() for name, x in call.items()})
        difference = (on_gpu.cpu().int() - warploom.qkv_attention(**call).int()).abs()
        print(f"{int(difference.count_nonzero())} of {difference.numel()} codes differ")
        assert difference.max() <= 1
        assert difference.float().mean() < 1e-3


@needs_gpu
@pytest.mark.parametrize(("format", "limit"), [("int8", 0.03), ("e4m3", 0.1)])
def test_quantising_real_activations(format, limit):
    for layer in LAYERS:
        q, k, v = (x.cuda() for x in activations(layer))
        want = plain_attention(q, k, v, causal=True)[0]
        by_block = warploom.attention(q, k, v, causal=True, quantize=format)
        by_tensor = warploom.attention(*(warploom.quantize(x, format) for x in (q, k, v)), causal=True)
        error, coarse = (float((out - want).norm() / want.norm()) for out in (by_block, by_tensor))
        print(f"{format}, layer {layer}: error {error:.2%}, or {coarse:.2%} with one scale for each tensor")
        assert error < min(limit, coarse)
