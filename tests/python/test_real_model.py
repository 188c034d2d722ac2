import pytest
import torch
from oracle import plain_attention
from real_model import LAYERS, activations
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
