"""Attention with its gradients, and with rules. Every tensor is [batch, position, head, channel]."""

import random
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import warploom
from bench.attention import LONG, Shape, fresh_shapes, heads_first, sdpa
from bench.results import OURS, Row
from bench.timing import Function, host_microseconds, randn, time_together, with_backward


def inputs_with_seed(shape: Shape, *more: Any) -> list[Any]:
    q, k, v = shape.inputs()
    return [q, k, v, *(x.clone() for x in more), randn(*q.shape[:-1], v.size(-1), dtype=q.dtype)]


def both_ways(
    family: str,
    shape: Shape,
    functions: dict[str, Function],
    *more: Any,
    name: str = "",
    scores: float | None = None,
    tolerance: float | None = 2e-2,
) -> Row:
    functions = {peer: with_backward(function) for peer, function in functions.items()}
    times = time_together(functions, partial(inputs_with_seed, shape, *more), 3 * shape.nbytes, tolerance)
    return Row(family, f"fwd+bwd {shape} {name}".strip(), times, 3.5 * shape.flops(scores))


def plain(family: str, shape: Shape) -> Row:
    return both_ways(
        family,
        shape,
        {OURS: partial(warploom.attention, causal=shape.causal), "cuDNN": sdpa("cuDNN", is_causal=shape.causal)},
    )


def training(_seed: int) -> Iterator[Row]:
    return (plain("training", shape) for shape in LONG)


def fresh_training(seed: int) -> Iterator[Row]:
    return (plain("fresh_training", shape) for shape in fresh_shapes(seed))


def backward_inputs(shape: Shape) -> list[Any]:
    *qkv, grad = inputs_with_seed(shape)
    return [grad, *warploom.attention(*qkv, causal=shape.causal, return_lse=True), *qkv]


def backward(_seed: int) -> Iterator[Row]:
    for shape in LONG:
        ours = partial(warploom.attention_backward, causal=shape.causal)
        functions: dict[str, Function] = {OURS: ours, "its deterministic mode": partial(ours, deterministic=True)}
        times = time_together(functions, partial(backward_inputs, shape), 2 * shape.nbytes)
        yield Row("backward", f"{shape} backward", times, 2.5 * shape.flops())


def with_rules(family: str, shape: Shape, kind: int, cap: int, window: int, ends: list[int]) -> Iterator[Row]:
    """Both sides get the same functions, and a block mask made beforehand. `ends` divide the documents."""
    places = torch.arange(shape.length, device="cuda")
    slopes = 2 ** (-8 * torch.arange(1, shape.heads + 1, device="cuda") / shape.heads)
    document = torch.bucketize(places, torch.tensor(ends, device="cuda"))
    kinds: list[tuple[str, Function | None, Function]] = [
        (f"softcap {cap} causal", lambda s, b, h, i, j: cap * torch.tanh(s / cap), lambda b, h, i, j: i >= j),
        ("alibi causal", lambda s, b, h, i, j: s + slopes[h] * (j - i), lambda b, h, i, j: i >= j),
        (f"window {window}", None, lambda b, h, i, j: (i >= j) & (i - j < window)),
        (f"{len(ends) + 1} documents causal", None, lambda b, h, i, j: (i >= j) & (document[i] == document[j])),
    ]
    name, score_mod, mask_mod = kinds[kind]
    torch.compiler.reset()
    blocks = create_block_mask(mask_mod, None, None, shape.length, shape.length)
    ours = partial(warploom.attention, score_mod=score_mod, mask_mod=mask_mod)
    flex = torch.compile(flex_attention, dynamic=False)
    functions: dict[str, Function] = {
        OURS: partial(ours, block_mask=warploom.block_mask(places, shape.length, shape.length, mask_mod=mask_mod)),
        "FlexAttention": heads_first(
            flex, score_mod=score_mod, block_mask=blocks, enable_gqa=shape.heads != shape.kv_heads
        ),
        "itself with no block mask": ours,
    }
    scores = int(mask_mod(0, 0, places[:, None], places).sum())
    yield Row(family, f"{shape} {name}", time_together(functions, shape.inputs, shape.nbytes), shape.flops(scores))
    yield both_ways(f"{family}_training", shape, functions, name=name, scores=scores)


def rules(_seed: int) -> Iterator[Row]:
    for kind in range(4):
        yield from with_rules("rules", Shape(2, 16, 16, 8192, 128), kind, 50, 1024, [300, 2100, 2500, 6000, 6700])


def fresh_rules(seed: int) -> Iterator[Row]:
    draw = random.Random(seed)
    for kind in range(4):
        length, heads = int(2 ** draw.uniform(10, 13.8)), draw.choice([8, 12, 24, 32])
        shape = Shape(1 + 12000 // length, heads, heads // draw.choice([1, 4]), length, draw.choice([64, 128]))
        ends = sorted(draw.sample(range(length), draw.randint(2, 9)))
        yield from with_rules("fresh_rules", shape, kind, draw.randint(20, 80), draw.randint(200, length // 2), ends)


def packed(seed: int) -> Row:
    draw = random.Random(seed)
    lengths = [int(2 ** draw.uniform(5, 12.5)) for _ in range(24)]
    offsets, longest = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device="cuda"), max(lengths)
    sizes = offsets, offsets, longest, longest
    functions: dict[str, Function] = {
        OURS: lambda q, k, v: warploom.flash_attn_varlen_func(
            q.squeeze(0), k.squeeze(0), v.squeeze(0), *sizes, causal=True
        ).unsqueeze(0),
        "FlashAttention-2": lambda q, k, v: torch.ops.aten._flash_attention_forward(
            q.squeeze(0), k.squeeze(0), v.squeeze(0), *sizes, 0.0, True, False
        )[0].unsqueeze(0),
    }
    return both_ways(
        "training_options",
        Shape(1, 32, 8, sum(lengths), 128, causal=True),
        functions,
        name="in 24 packed sequences",
        scores=sum(n * n for n in lengths) / 2,
    )


def training_options(seed: int) -> Iterator[Row]:
    """Through the drop-in function, where it has the option."""
    shape, row = Shape(4, 16, 16, 2048, 128), partial(both_ways, "training_options")
    ours = partial(heads_first, warploom.scaled_dot_product_attention)
    for own in (shape, replace(shape, channels=64)):
        yield row(
            own, {OURS: ours(dropout_p=0.1), "cuDNN": sdpa("cuDNN", dropout_p=0.1)}, name="dropout", tolerance=None
        )
    bias, mask = randn(1, 16, 2048, 2048), randn(4, 1, 2048, 2048) > -1
    for name, tensor in {"bias": bias, "mask": mask}.items():
        functions: dict[str, Function] = {OURS: ours(attn_mask=tensor)}
        functions["cuDNN"] = lambda q, k, v, tensor=tensor: sdpa("cuDNN")(q, k, v, tensor)
        yield row(shape, functions, name=f"{name} {list(tensor.shape)}")
    yield row(shape, {OURS: ours(), "xFormers": sdpa("xFormers")}, bias, name="with the bias's gradient")
    yield packed(seed)
    yield row(shape, {OURS: torch.compile(ours(), fullgraph=True), "cuDNN": sdpa("cuDNN")}, name="under torch.compile")
    yield row(replace(shape, dtype=torch.float32, channels=64), {OURS: ours(), "xFormers": sdpa("xFormers")})
    yield row(
        shape,
        {OURS: partial(warploom.attention, engine="portable"), "FlashAttention-2": sdpa("FlashAttention-2")},
        name="portable",
    )


def training_host(_seed: int) -> Iterator[Row]:
    def warm(functions: dict[str, Function], inputs: list[Any]) -> dict[str, float]:
        return {name: min(host_microseconds(f, inputs, 100) for _ in range(5)) for name, f in functions.items()}

    *qkv, grad = (x.transpose(1, 2) for x in inputs_with_seed(Shape(1, 8, 8, 128, 64)))
    functions = {
        OURS: with_backward(warploom.scaled_dot_product_attention),
        "PyTorch": with_backward(torch.nn.functional.scaled_dot_product_attention),
    }
    yield Row("host", "attention forward and backward, warm call", warm(functions, [*qkv, grad]))

    def score_mod(score: Any, _batch: Any, _head: Any, query: Any, key: Any) -> Any:
        return score + 0.01 * (key - query)

    functions = {
        OURS: partial(warploom.attention, score_mod=warploom.ScoreMod(score_mod)),
        "itself with a bare function": partial(warploom.attention, score_mod=score_mod),
        "FlexAttention": partial(torch.compile(flex_attention), score_mod=score_mod),
    }
    yield Row("host", "attention with a rule, warm call", warm(functions, qkv))
