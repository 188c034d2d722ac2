"""Convolution, batch norm, pooling and causal convolution, beside cuDNN and torch.compile."""

import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn import functional

import warploom
from bench.results import OURS, Row
from bench.timing import Function, randn, time_together, with_backward


def channels_last(*shape: int) -> Any:
    return randn(*shape).contiguous(memory_format=torch.channels_last)


def compiled(function: Function) -> dict[str, Function]:
    torch.compiler.reset()
    return {"torch.compile": torch.compile(function, dynamic=False)}


class Shape(NamedTuple):
    batch: int
    channels: int
    side: int
    filters: int
    window: int
    stride: int = 1

    def rows(self, family: str) -> Iterator[Row]:
        n, c, hw, k, r, stride = self
        options: dict[str, Any] = {"stride": stride, "padding": r // 2 * (r != stride)}
        side = (hw + 2 * options["padding"] - r) // stride + 1
        flops, nbytes = 2 * n * side**2 * k * c * r * r, 2 * (n * c * hw * hw + n * k * side**2 + k * c * r * r)
        ours: Function = partial(warploom.conv, **options)
        theirs = partial(functional.conv2d, **options)

        def row(name: str, functions: dict[str, Function], results: int, passes: int = 1) -> Row:
            def inputs() -> list[Any]:
                like_result = [channels_last(n, k, side, side), randn(k)][:results]
                return [channels_last(n, c, hw, hw), channels_last(k, c, r, r), *like_result]

            times = time_together(functions, inputs, nbytes)
            return Row(family, f"conv {name} n{n} c{c} hw{hw} k{k} r{r} stride{stride}", times, flops=passes * flops)

        yield row("fwd", {OURS: ours, "cuDNN": theirs}, 0)
        yield row("fwd+bwd", {OURS: with_backward(ours), "cuDNN": with_backward(theirs)}, 1, 3)
        fused = {OURS: lambda x, w, other, bias: ours(x, w, bias=bias, residual=other, activation="relu")}
        yield row("bias residual relu", fused | compiled(lambda x, w, other, b: (theirs(x, w, b) + other).relu()), 2)


def convolution(_seed: int) -> Iterator[Row]:
    for shape in (
        Shape(128, 64, 56, 64, 3),
        Shape(128, 256, 14, 256, 3),
        Shape(128, 256, 56, 64, 1),
        Shape(128, 3, 224, 64, 7, 2),
        Shape(128, 3, 224, 768, 16, 16),
        Shape(8, 512, 128, 512, 3),
    ):
        yield from shape.rows("convolution")


def fresh_convolution(seed: int) -> Iterator[Row]:
    draw = random.Random(seed)
    for _ in range(5):
        channels, filters = (32 * draw.randint(1, 12) for _ in range(2))
        window, stride = draw.choice([(1, 1), (3, 1), (3, 2), (5, 1)])
        shape = Shape(draw.choice([1, 8, 32]), channels, draw.randint(7, 64), filters, window, stride)
        yield from shape.rows("fresh_convolution")


def positions(_seed: int) -> Iterator[Row]:
    def row(name: str, ours: Function, theirs: Function, inputs: Callable[[], Sequence[Any]], nbytes: float) -> Row:
        return Row("positions", name, time_together({OURS: ours} | compiled(theirs), inputs, nbytes), nbytes=nbytes)

    image = 128, 256, 56, 56
    elements = torch.Size(image).numel()
    yield row(
        "batch_norm+relu train n128 c256 hw56",
        lambda x, w, b: warploom.batch_norm(x, None, None, w, b, True, activation="relu"),
        lambda x, w, b: functional.batch_norm(x, None, None, w, b, True).relu(),
        lambda: (channels_last(*image), *randn(2, 256, dtype=torch.float32)),
        6 * elements,
    )
    yield row(
        "max_pool 3x3 stride2 n128 c256 hw56",
        partial(warploom.max_pool, window=3, stride=2, padding=1),
        lambda x: functional.max_pool2d(x, 3, 2, 1),
        lambda: (channels_last(*image),),
        2.5 * elements,
    )
    yield row(
        "bilinear x2 n32 c256 hw56",
        partial(warploom.resample, scale=2, mode="bilinear"),
        lambda x: functional.interpolate(x, scale_factor=2, mode="bilinear"),
        lambda: (channels_last(32, *image[1:]),),
        2.5 * elements,
    )
    yield row(
        "causal_conv1d+silu b8 c4096 s4096 w4",
        partial(warploom.causal_conv1d, activation="silu"),
        lambda x, w, b: functional.silu(functional.conv1d(x, w[:, None], b, padding=3, groups=4096)[..., :4096]),
        lambda: (randn(8, 4096, 4096), randn(4096, 4), randn(4096)),
        4 * 8 * 4096**2,
    )
