"""Score and mask rules. The oracle calls the same functions on tensors."""

from functools import partial

import numpy as np
import pytest
import torch
from oracle import assert_rows_close, check_attention, plain_attention
from torch.nn.attention.flex_attention import and_masks, create_block_mask, or_masks

import warploom
from warploom import expr


def qkv(randn, length=600):
    return [randn(1, length, 2, 64) for _ in range(3)]


def causal(b, h, i, j):
    return i >= j


@pytest.mark.parametrize("name", ["softcap", "alibi", "documents", "logarithm"])
def test_rules_written_for_flex_attention(randn, device, name):
    slopes, ends = torch.tensor([0.5, 0.01], device=device), torch.tensor([100, 400], device=device)
    document = torch.bucketize(torch.arange(600, device=device), ends)
    score_mod, mask_mod = {
        "softcap": (lambda s, b, h, i, j: 5 * torch.tanh(s / 5), causal),
        "alibi": (lambda s, b, h, i, j: s + slopes[h] * (j - i), causal),
        "documents": (
            None,
            or_masks(and_masks(causal, lambda b, h, i, j: document[i] == document[j]), lambda b, h, i, j: j < 2),
        ),
        # Where the mask hides it, this is not a number.
        "logarithm": (lambda s, b, h, i, j: torch.where(h == 0, s, s - torch.log(1.0 + i - j)), causal),
    }[name]
    options = {"score_mod": score_mod, "mask_mod": mask_mod}
    check_attention(
        partial(warploom.attention, return_lse=True, **options),
        partial(plain_attention, **options),
        *qkv(randn),
    )


@pytest.mark.parametrize("deterministic", [False, True])
def test_arrays_of_a_rule_get_gradients(randn, device, deterministic):
    def calling(function):
        def run(q, k, v, table, temperature):
            return function(
                q, k, v, softcap=9, score_mod=lambda s, b, h, i, j: temperature[0] * s + table[h, (j - i).clamp(-9, 9)]
            )

        return run

    ours = partial(warploom.attention, return_lse=True, deterministic=deterministic)
    check_attention(
        calling(ours),
        calling(plain_attention),
        *qkv(randn, 150),
        torch.randn(2, 19, device=device),
        torch.ones(1, device=device),
    )


def test_a_rule_sees_new_values_and_keeps_its_key(device):
    q, k, v = qkv(partial(torch.randn, device=device), 40)
    table, factor = torch.zeros(2, 40, device=device), torch.ones((), device=device)
    rule = warploom.ScoreMod(lambda s, b, h, i, j: factor * s + table[h][j])
    table.normal_(), factor.fill_(0.5)
    assert_rows_close(
        warploom.attention(q, k, v, score_mod=rule), plain_attention(q, k, v, scale=1 / 16, bias=table[:, None])[0]
    )
    other = torch.zeros(7, 3)
    assert warploom.ScoreMod(lambda s, b, h, i, j: factor * s + other[h][j]).key == rule.key


def test_indices_outside_an_array_read_its_last_element():
    q, table = np.zeros((1, 1, 1, 9)), np.array([1.0, 2, 3])
    out = warploom.attention(
        q,
        np.zeros((1, 9, 1, 9)),
        np.eye(9)[None, :, None],
        score_mod=lambda s, b, h, i, j: expr.log(expr.lookup(table, j - 4)),
    )
    np.testing.assert_allclose(out[0, 0, 0] * 21, [3, 1, 2, 3, 1, 2, 3, 3, 3])


def test_block_mask(randn, device):
    def rule(b, h, i, j):
        return (i >= j) & (i - j < 200 + 300 * h)

    q, k, v = qkv(randn, 640)
    blocks = warploom.block_mask(q, 640, 640, mask_mod=rule, heads=2)
    theirs = create_block_mask(rule, None, 2, 640, 640, device="cpu")
    assert torch.equal(blocks.cpu() != 0, theirs.to_dense() != 0)
    assert torch.equal((blocks == 2).sum(-1).cpu(), theirs.full_kv_num_blocks)
    assert torch.equal(
        warploom.attention(q, k, v, mask_mod=rule, block_mask=blocks), warploom.attention(q, k, v, mask_mod=rule)
    )
    dense = (blocks != 0).repeat_interleave(128, 2).repeat_interleave(128, 3)
    assert torch.equal(warploom.block_mask(q, 640, 640, mask=dense, heads=2), 2 * (blocks != 0).byte())
    check_attention(
        partial(warploom.attention, block_mask=blocks != 0, return_lse=True),
        partial(plain_attention, mask=dense),
        q,
        k,
        v,
    )


@pytest.mark.parametrize("queries", [1, 3, 100])
def test_rules_over_a_paged_cache_see_positions(randn, device, queries):
    q, k, v = qkv(randn, 320)
    slopes = torch.tensor([0.5, 0.01], device=device)
    options = {
        "causal": True,
        "score_mod": lambda s, b, h, i, j: s + slopes[h] * (j - i),
        "mask_mod": lambda b, h, i, j: (i // 128 == j // 128) | (j < 4),
    }
    cache = warploom.KVCache.from_pools(k.view(-1, 16, 2, 64), v.view(-1, 16, 2, 64))
    table, lengths = torch.arange(20, device=device).int()[None], torch.tensor([300], device=device).int()
    got = warploom.paged_attention(q[:, 300 - queries : 300], cache, table, lengths, **options)
    assert_rows_close(got, plain_attention(q, k, v, **options)[0][:, 300 - queries : 300])


def test_a_bare_function_works_under_compile():
    q, k, v = qkv(torch.randn, 20)
    compiled = torch.compile(lambda q: warploom.attention(q, k, v, mask_mod=causal), backend="aot_eager")
    assert torch.equal(compiled(q), warploom.attention(q, k, v, causal=True))


def test_bad_rules():
    q, table = torch.zeros(1, 4, 1, 8), torch.zeros(3)
    many = [torch.zeros(()) for _ in range(9)]
    for error, message, options in [
        (ValueError, "expected a boolean", {"mask_mod": lambda b, h, i, j: i - j}),
        (ValueError, "expected a number", {"score_mod": lambda s, b, h, i, j: i > j}),
        (ValueError, "expected an integer", {"score_mod": lambda s, b, h, i, j: table[s]}),
        (ValueError, "2 indices for 1 axes", {"score_mod": lambda s, b, h, i, j: table[i, j]}),
        (ValueError, "not one of its arguments", {"score_mod": lambda s, b, h, i, j: s + expr.variable("dot")}),
        (ValueError, "the limit is 8", {"score_mod": lambda s, b, h, i, j: sum(many, s)}),
        (ValueError, "1 to 2", {"score_mod": lambda s, b, h, i, j: s + table[:0][i]}),
        (TypeError, "no truth value", {"mask_mod": lambda b, h, i, j: i > j and j > 0}),
        (TypeError, "expected a function", {"mask_mod": table}),
        (ValueError, "block_mask", {"block_mask": torch.ones(2, 2, dtype=torch.bool)}),
        (ValueError, "dropout is 1.5", {"dropout": 1.5}),
    ]:
        with pytest.raises(error, match=message):
            warploom.attention(q, q, q, **options)
