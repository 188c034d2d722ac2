"""Short sequences and 8-bit attention. Every tensor is [batch, position, head, channel]."""

import random
from collections.abc import Iterator
from functools import partial
from itertools import accumulate
from typing import Any

import torch

import warploom
from bench.attention import LONG, Shape, sdpa
from bench.results import OURS, Row
from bench.timing import Function, randn, time_together
from bench.training import backward_inputs

SHORT = [
    Shape(batch, heads, heads, length, channels)
    for batch, heads, length, channels in [
        (1, 12, 128, 64),
        (256, 12, 64, 64),
        (64, 12, 128, 64),
        (32, 16, 384, 64),
        (32, 12, 512, 64),
        (64, 12, 197, 64),
        (4096, 3, 49, 32),
    ]
]
PEERS = ("cuDNN", "FlashAttention-2")


def short(family: str, shape: Shape, has_bias: bool = False) -> Row:
    functions: dict[str, Function] = {OURS: lambda q, k, v, bias=None: warploom.attention(q, k, v, bias=bias)}
    functions |= {peer: sdpa(peer) for peer in (("cuDNN", "xFormers") if has_bias else PEERS)}

    def inputs() -> list[Any]:
        return [*shape.inputs(), *[randn(1, shape.heads, shape.length, shape.length)] * has_bias]

    return Row(family, f"{shape}{' bias' * has_bias}", time_together(functions, inputs, shape.nbytes), 0, shape.nbytes)


def encoder(_seed: int) -> Iterator[Row]:
    yield from (short("encoder", shape) for shape in SHORT)
    yield from (short("encoder", shape, has_bias=True) for shape in (SHORT[4], SHORT[6]))


def fresh_short_shapes(seed: int) -> Iterator[Shape]:
    draw = random.Random(seed)
    for _ in range(12):
        heads, length = draw.choice([4, 6, 12, 16]), int(2 ** draw.uniform(4.5, 9.2))
        yield Shape(int(2 ** draw.uniform(10, 15)) // length, heads, heads, length, draw.choice([32, 64, 64, 64, 80]))


def with_codes(shape: Shape, form: Any) -> list[Any]:
    """The values, and then their codes, which have one scale for each tensor."""
    values = shape.inputs()
    return [*values, *(warploom.quantize(x, form) for x in values)]


def int8(family: str, shape: Shape) -> Row:
    """To int8, whose codes no peer's result can be compared with."""
    scale = torch.tensor(0.01, device="cuda")
    functions: dict[str, Function] = {OURS: lambda *x: warploom.attention(*x[3:], out_scale=scale)}
    functions |= {f"16-bit {peer}": lambda *x, peer=peer: sdpa(peer)(*x[:3]) for peer in PEERS}
    times = time_together(functions, partial(with_codes, shape, "int8"), shape.nbytes / 2, None)
    return Row(family, f"{shape} int8", times, 0, shape.nbytes / 2)


def encoder_int8(_seed: int) -> Iterator[Row]:
    return (int8("encoder_int8", shape) for shape in SHORT if shape.channels == 64)


def fresh_encoder(seed: int) -> Iterator[Row]:
    for i, shape in enumerate(fresh_short_shapes(seed)):
        yield short("fresh_encoder", shape, has_bias=i % 4 == 3)
        if i % 4 == 0:
            yield int8("fresh_encoder_int8", shape)


def encoder_layouts(seed: int) -> Iterator[Row]:
    """The plugin's layouts, with lengths from a quarter of the longest up. The peer reads packed float16."""
    draw, scale = random.Random(seed), torch.tensor(0.02, device="cuda")
    codes = partial(torch.randint, -127, 127, dtype=torch.int8, device="cuda")
    for batch, longest in ((64, 128), (32, 384)):
        sizes = [draw.randint(longest // 4, longest) for _ in range(batch)]
        offsets, tokens = torch.tensor([0, *accumulate(sizes)], dtype=torch.int32, device="cuda"), sum(sizes)
        packed = partial(warploom.qkv_attention, cu_seqlens=offsets)
        half = partial(randn, tokens, 12, 3, 64, dtype=torch.float16)
        kinds: dict[str, tuple[Function, Function]] = {
            "padded float16": (
                partial(warploom.qkv_attention, lengths=offsets.diff()),
                partial(randn, longest, batch, 12, 3, 64, dtype=torch.float16),
            ),
            "packed float16": (packed, half),
            "packed int8": (partial(packed, qkv_scale=scale, out_scale=scale), partial(codes, (tokens, 12, 3, 64))),
            "interleaved int8": (
                partial(packed, heads=12, qkv_scale=scale, out_scale=scale),
                partial(codes, (72, tokens, 32)),
            ),
        }
        sizes_for_peer = offsets, offsets, longest, longest, 0.0, False, False
        for name, (ours, make) in kinds.items():
            functions: dict[str, Function] = {
                OURS: lambda x, _, ours=ours: ours(x),
                "FlashAttention-2": lambda _, x, rest=sizes_for_peer: torch.ops.aten._flash_attention_forward(
                    *x.unbind(2), *rest
                )[0],
            }
            times = time_together(functions, partial(lambda a, b: (a(), b()), make, half), 3072 * tokens, None)
            yield Row("encoder_layouts", f"b{batch} h12 up to s{longest} d64, {name}", times)


def fp8_forward(family: str, shape: Shape) -> Row:
    functions: dict[str, Function] = {
        OURS: lambda *x: warploom.attention(*x[3:], causal=shape.causal),
        "bf16 cuDNN": lambda *x: sdpa("cuDNN", is_causal=shape.causal)(*x[:3]),
    }
    times = time_together(functions, partial(with_codes, shape, "e4m3"), shape.nbytes, 0.08)
    return Row(family, f"{shape} fp8", times, shape.flops())


def fp8_backward(family: str, shape: Shape, form: Any = "e4m3", grad_form: Any = "e5m2") -> Row:
    backward = partial(warploom.attention_backward, causal=shape.causal)

    def inputs() -> list[Any]:
        values = backward_inputs(shape)
        qkv = [warploom.quantize(x, form) for x in values[3:]]
        results = warploom.attention(*qkv, causal=shape.causal, return_lse=True)
        return [values, [warploom.quantize(values[0], grad_form), *results, *qkv]]

    functions: dict[str, Function] = {OURS: lambda _, x: backward(*x), "its bf16": lambda x, _: backward(*x)}
    times = time_together(functions, inputs, 2 * shape.nbytes, 0.15)
    return Row(family, f"{shape} {'fp8' if form == 'e4m3' else form} backward", times, 2.5 * shape.flops())


def fp8(_seed: int) -> Iterator[Row]:
    yield from (fp8_forward("fp8", shape) for shape in LONG)
    yield from (fp8_backward("fp8_backward", shape) for shape in LONG if shape.channels == 128)
    yield fp8_backward("fp8_backward", LONG[3], "mxfp8", "mxfp8")


def fresh_fp8(seed: int) -> Iterator[Row]:
    draw = random.Random(seed)
    for causal in (False, True, False, True):
        length, heads = int(2 ** draw.uniform(12, 14)), draw.choice([12, 24, 28, 40])
        shape = Shape(1 + 12000 // length, heads, heads // draw.choice([1, 4]), length, 128, causal)
        yield fp8_forward("fresh_fp8", shape)
        yield fp8_backward("fresh_fp8", shape)


def quantizing(_seed: int) -> Iterator[Row]:
    """From bfloat16, with the quantisation included. MXFP8 comes quantised."""
    for shape in (LONG[2], LONG[4], LONG[7], LONG[8], LONG[10]):
        ours = partial(warploom.attention, causal=shape.causal)
        for form in ("e4m3", "int8"):
            functions: dict[str, Function] = {OURS: partial(ours, quantize=form), "its bf16": ours}
            functions["bf16 cuDNN"] = sdpa("cuDNN", is_causal=shape.causal)
            times = time_together(functions, shape.inputs, shape.nbytes, 0.08)
            yield Row("quantizing", f"{shape} quantize={form}", times, shape.flops())
    shape = LONG[2]
    functions = {OURS: lambda *x: warploom.attention(*x[3:]), "its bf16": lambda *x: warploom.attention(*x[:3])}
    functions["bf16 cuDNN"] = lambda *x: sdpa("cuDNN")(*x[:3])
    times = time_together(functions, partial(with_codes, shape, "mxfp8"), shape.nbytes, 0.08)
    yield Row("quantizing", f"{shape} mxfp8", times, shape.flops())
