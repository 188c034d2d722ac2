"""Attention in plain PyTorch and float64. It shares nothing with the library."""

import torch

TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 2**-10, torch.bfloat16: 2**-7}


def plain_attention(
    q,
    k,
    v,
    *,
    causal=False,
    scale=None,
    window=(None, None),
    alignment="bottom_right",
    bias=None,
    mask=None,
    softcap=None,
    alibi_slopes=None,
    sinks=None,
    score_mod=None,
    mask_mod=None,
    dropout=0,
    dropout_mask=None,
):
    """Returns the output and the log-sum-exp."""
    heads, queries, keys = q.size(2), q.size(1), k.size(1)
    q, k, v = (x.double().repeat_interleave(heads // x.size(2), 2).transpose(1, 2) for x in (q, k, v))
    scores = q @ k.mT * (q.size(-1) ** -0.5 if scale is None else scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if bias is not None:
        scores = scores + bias.double()
    diagonal = torch.arange(queries, device=q.device)[:, None] + (keys - queries if alignment == "bottom_right" else 0)
    distance = torch.arange(keys, device=q.device) - diagonal
    if alibi_slopes is not None:
        scores = scores - alibi_slopes.double()[..., None, None] * distance.abs()
    place = torch.meshgrid(*(torch.arange(size, device=q.device) for size in scores.shape), indexing="ij")
    if score_mod:
        scores = score_mod(scores, *place)
    if mask_mod:
        scores = scores.masked_fill(~mask_mod(*place), -torch.inf)
    left, right = window[0], 0 if causal else window[1]
    for keep in (mask, None if left is None else distance >= -left, None if right is None else distance <= right):
        if keep is not None:
            scores = scores.masked_fill(~keep, -torch.inf)
    logits = (
        scores if sinks is None else torch.cat([scores, sinks.double()[:, None, None].expand(*scores.shape[:3], 1)], -1)
    )
    blind = (logits == -torch.inf).all(-1, keepdim=True)
    lse = logits.masked_fill(blind, 0).logsumexp(-1, keepdim=True)
    weights = (scores - lse).exp() * (1 if dropout_mask is None else dropout_mask.double() / (1 - dropout))
    return (weights @ v).transpose(1, 2), lse.masked_fill(blind, -torch.inf)[..., 0]


def assert_rows_close(got, want, tolerance=None):
    error = (got.double() - want).norm(dim=-1) / want.norm(dim=-1).clamp_min(0.5)
    assert got.shape == want.shape
    assert (error <= (tolerance or TOLERANCE[got.dtype])).all(), f"worst row error {error.max()}"


def check(ours, theirs, *inputs, roundings=1, exact_seeds=lambda got, want, seeds: seeds):
    """Every result and every gradient. `roundings` counts the 16-bit values stored on the way."""
    leaves = [[x.detach().to(dtype or x.dtype).requires_grad_() for x in inputs] for dtype in (None, torch.float64)]
    got, want = ([*y] if isinstance(y, tuple) else [y] for y in (ours(*leaves[0]), theirs(*leaves[1])))
    seeds = [torch.randn_like(y) for y in got]
    got += torch.autograd.grad(got, leaves[0], seeds)
    want += torch.autograd.grad(want, leaves[1], exact_seeds(got, want, [seed.double() for seed in seeds]))
    for mine, exact in zip(got, want, strict=True):
        assert_rows_close(mine, exact.detach(), 1e-5 if inputs[0].dtype == torch.float32 else roundings * 2**-7)


def check_attention(ours, theirs, *inputs):
    """For functions that give (out, lse). Gradients start from the rounded output, which acts as a seed for lse."""

    def exact_seeds(got, want, seeds):
        return seeds[0], seeds[1] - (seeds[0] * (got[0] - want[0]).detach()).sum(-1).mT

    check(ours, theirs, *inputs, exact_seeds=exact_seeds)
