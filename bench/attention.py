"""Attention forward beside what PyTorch brings. Every tensor is [batch, position, head, channel]."""

import random
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

import warploom
from bench.results import OURS, Row
from bench.timing import Function, host_microseconds, randn, time_together

BACKENDS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "FlashAttention-2": SDPBackend.FLASH_ATTENTION,
    "xFormers": SDPBackend.EFFICIENT_ATTENTION,
}


@dataclass(frozen=True)
class Shape:
    batch: int
    heads: int
    kv_heads: int
    length: int
    channels: int
    causal: bool = False
    value_channels: int | None = None
    dtype: Any = torch.bfloat16

    def __str__(self) -> str:
        size = f"d{self.channels}" + (f"/{self.value_channels}" if self.value_channels else "")
        dtype = "" if self.dtype == torch.bfloat16 else " " + str(self.dtype).removeprefix("torch.")
        return f"b{self.batch} h{self.heads}/{self.kv_heads} s{self.length} {size}{' causal' * self.causal}{dtype}"

    @property
    def both_widths(self) -> int:
        return self.channels + (self.value_channels or self.channels)

    @property
    def nbytes(self) -> float:
        return float(self.batch * self.length * (self.heads + self.kv_heads) * self.both_widths * self.dtype.itemsize)

    def flops(self, scores: float | None = None) -> float:
        return 2 * self.batch * self.heads * self.both_widths * (scores or self.length**2 / (1 + self.causal))

    def inputs(self) -> list[Any]:
        sizes = (
            (self.heads, self.channels),
            (self.kv_heads, self.channels),
            (self.kv_heads, self.both_widths - self.channels),
        )
        return [randn(self.batch, self.length, *size, dtype=self.dtype) for size in sizes]


def heads_first(function: Function, **options: Any) -> Function:
    return lambda q, k, v, *rest: function(
        q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), *rest, **options
    ).transpose(1, 2)


def sdpa(peer: str, **options: Any) -> Function:
    def run(q: Any, k: Any, v: Any, bias: Any = None) -> Any:
        with sdpa_kernel(BACKENDS[peer]):
            return scaled_dot_product_attention(q, k, v, bias, enable_gqa=q.size(1) != k.size(1), **options)

    return heads_first(run)


def plain(family: str, shape: Shape, peers: tuple[str, ...] = ("cuDNN",), engine: str = "") -> Row:
    functions = {OURS: partial(warploom.attention, causal=shape.causal, engine=engine)}
    times = time_together(
        functions | {peer: sdpa(peer, is_causal=shape.causal) for peer in peers}, shape.inputs, shape.nbytes
    )
    return Row(family, str(shape) + f" {engine}" * bool(engine), times, shape.flops())


LONG = [
    Shape(*sizes, causal=causal)
    for sizes in [
        (16, 16, 16, 1024, 128),
        (4, 16, 16, 4096, 128),
        (1, 16, 16, 16384, 128),
        (2, 32, 8, 8192, 128),
        (4, 32, 32, 4096, 64),
        (4, 8, 8, 4096, 256),
    ]
    for causal in (False, True)
]


def long(_seed: int) -> Iterator[Row]:
    for shape in LONG:
        yield plain("long", shape)


def fresh_shapes(seed: int) -> Iterator[Shape]:
    """Shapes that nobody tuned for, from a few microseconds of work to a few milliseconds."""
    draw = random.Random(seed)
    for _ in range(12):
        kv_heads, length = draw.choice([1, 2, 4, 6, 8]), int(2 ** draw.uniform(7, 13.5))
        channels, value_channels = draw.choice(
            [(64, None), (80, None), (96, None), (128, None), (128, None), (192, 128), (256, None)]
        )
        batch = draw.randint(1, max(1, min(32, 16384 // length)))
        heads = kv_heads * draw.choice([2, 3, 4, 7])
        yield Shape(batch, heads, kv_heads, length, channels, draw.random() < 0.6, value_channels)


def fresh(seed: int) -> Iterator[Row]:
    return (plain("fresh", shape) for shape in fresh_shapes(seed))


def variants(_seed: int) -> Iterator[Row]:
    shape = Shape(2, 16, 16, 8192, 128)
    slopes = 2 ** (-8 * torch.arange(1, shape.heads + 1, device="cuda") / shape.heads)
    flex = torch.compile(flex_attention, dynamic=False)

    def variant(name: str, keys: int, score_mod: Function | None, **options: Any) -> Row:
        blocks = create_block_mask(lambda b, h, i, j: (i >= j) & (i - j < keys), None, None, shape.length, shape.length)
        functions: dict[str, Function] = {
            OURS: partial(warploom.attention, causal=True, **options),
            "FlexAttention": heads_first(flex, score_mod=score_mod, block_mask=blocks),
        }
        scores = sum(min(row + 1, keys) for row in range(shape.length))
        return Row(
            "variants", f"{shape} {name}", time_together(functions, shape.inputs, shape.nbytes), shape.flops(scores)
        )

    yield variant("softcap 50 causal", shape.length, lambda s, b, h, i, j: 50 * torch.tanh(s / 50), softcap=50)
    yield variant("alibi causal", shape.length, lambda s, b, h, i, j: s + slopes[h] * (j - i), alibi_slopes=slopes)
    yield variant("window 1024", 1024, None, window=(1023, 0))


def with_score_tensor(shape: Shape, name: str, tensor: Any) -> Row:
    functions: dict[str, Function] = {
        OURS: lambda q, k, v, x: warploom.attention(q, k, v, **{name: x}),
        "cuDNN": sdpa("cuDNN"),
    }
    times = time_together(functions, lambda: [*shape.inputs(), tensor.clone()], shape.nbytes)
    return Row("options", f"{shape} {name} {list(tensor.shape)}", times, shape.flops())


def packed(seed: int) -> Row:
    draw = random.Random(seed)
    lengths = [int(2 ** draw.uniform(5, 12.5)) for _ in range(24)]
    offsets, longest = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device="cuda"), max(lengths)
    shape = Shape(1, 32, 8, sum(lengths), 128, causal=True)
    flash = torch.ops.aten._flash_attention_forward
    functions: dict[str, Function] = {
        OURS: partial(warploom.attention, causal=True, cu_seqlens_q=offsets, cu_seqlens_k=offsets),
        "FlashAttention-2": lambda q, k, v: flash(q, k, v, offsets, offsets, longest, longest, 0.0, True, False)[0],
    }
    times = time_together(functions, lambda: [x[0] for x in shape.inputs()], shape.nbytes)
    return Row(
        "options",
        f"24 packed sequences, h32/8 {shape.length} tokens d128 causal",
        times,
        shape.flops(sum(n * n for n in lengths) / 2),
    )


def options(seed: int) -> Iterator[Row]:
    shape = Shape(4, 16, 16, 2048, 128)
    yield with_score_tensor(shape, "bias", randn(1, 16, 2048, 2048))
    yield with_score_tensor(shape, "mask", randn(4, 1, 2048, 2048) > -1)
    yield with_score_tensor(shape, "mask", randn(4, 1, 1, 2048) > -1)
    yield packed(seed)
    yield plain("options", replace(shape, causal=True, dtype=torch.float16))
    yield plain("options", replace(shape, channels=96))
    yield plain("options", replace(shape, channels=192, value_channels=128, causal=True))
    yield plain("options", replace(shape, heads=4, kv_heads=4, channels=512), ("xFormers",))
    for channels in (64, 128):
        yield plain("options", replace(shape, channels=channels, dtype=torch.float32), ("xFormers",))
        yield plain("options", replace(shape, channels=channels), ("FlashAttention-2",), "portable")


def interfaces(_seed: int) -> Iterator[Row]:
    """The same function twice shows the harness's own noise."""
    shape = Shape(4, 16, 16, 4096, 128, causal=True)
    ours = partial(warploom.attention, causal=True)
    functions: dict[str, Function] = {
        OURS: ours,
        "itself": ours,
        "itself under torch.compile": torch.compile(lambda q, k, v: ours(q, k, v), fullgraph=True),
    }
    yield Row("interfaces", str(shape), time_together(functions, shape.inputs, shape.nbytes), shape.flops())


def host(_seed: int) -> Iterator[Row]:
    warm, new_length = {}, {}
    functions: dict[str, Function] = {OURS: warploom.attention, "cuDNN": scaled_dot_product_attention}
    for name, function in functions.items():

        def inputs(length: int, name: str = name) -> list[Any]:
            return [x if name == OURS else x.transpose(1, 2) for x in Shape(1, 8, 8, length, 64).inputs()]

        with sdpa_kernel(BACKENDS["cuDNN"]):
            warm[name] = min(host_microseconds(function, inputs(128), 200) for _ in range(10))
            new_length[name] = statistics.median(
                host_microseconds(function, inputs(length)) for length in (192, 320, 448)
            )
    yield Row("host", "attention, warm call", warm)
    yield Row("host", "attention, first call at a new length", new_length)
