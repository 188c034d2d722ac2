"""Norms, softmax, activations and quantisation, beside the same formulas under torch.compile."""

import math
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.nn import functional

import warploom
from bench.results import OURS, Row
from bench.timing import Function, host_microseconds, randn, time_together, with_backward

FP8 = torch.float8_e4m3fn


@dataclass(frozen=True)
class Case:
    """`ours` and `theirs` give the same first result. `inputs` takes the rows and the columns."""

    name: str
    ours: Function
    theirs: Function
    inputs: Callable[[int, int], Sequence[Any]]
    bytes_per_element: float
    backward: bool = False
    tolerance: float | None = 2e-2

    def time(self, family: str, rows: int, columns: int, size: str = "") -> Row:
        torch.compiler.reset()
        functions = {OURS: self.ours, "torch.compile": torch.compile(self.theirs, dynamic=False)}
        if self.backward:
            functions = {name: with_backward(function) for name, function in functions.items()}
        nbytes = self.bytes_per_element * rows * columns
        times = time_together(functions, partial(self.inputs, rows, columns), nbytes, self.tolerance)
        return Row(family, f"{self.name} {size or f'm{rows} n{columns}'}", times, nbytes=nbytes)


def matrices(layout: str) -> Callable[[int, int], list[Any]]:
    """One input for each letter: a matrix, a matrix of twice the width, a vector, or a scale."""

    def make(rows: int, columns: int) -> list[Any]:
        shapes = {"m": (rows, columns), "w": (rows, 2 * columns), "v": (columns,)}
        return [torch.full((), 50.0, device="cuda") if kind == "s" else randn(*shapes[kind]) for kind in layout]

    return make


def to_fp8(x: Any, scale: Any) -> Any:
    return (x.float() * scale).clamp(-448, 448).to(FP8)


def by_blocks(x: Any, rows: int, columns: int) -> tuple[Any, Any]:
    blocks = x.float().unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    scales = (blocks.abs().amax((1, 3), keepdim=True) / 448).log2().ceil().exp2()
    return (blocks / scales).to(FP8).view(x.shape), scales


def codes(x: warploom.QuantizedTensor, *rest: Any) -> tuple[Any, ...]:
    return x.data, x, *rest


def add_norm_fp8(x: Any, residual: Any, weight: Any) -> tuple[Any, ...]:
    total = x + residual
    y = functional.rms_norm(total, weight.shape, weight, 1e-6).float()
    scale = y.abs().amax(-1, keepdim=True).clamp_min(1e-12) / 448
    return (y / scale).to(FP8), scale, total


def cast_transpose(x: Any, scale: Any) -> tuple[Any, ...]:
    y = to_fp8(x, scale)
    return y, y.t().contiguous(), x.abs().amax().float()


def gelu_gradient_cast_transpose(grad: Any, x: Any, scale: Any) -> tuple[Any, ...]:
    y = torch.ops.aten.gelu_backward(grad.float(), x.float(), approximate="tanh")
    return *cast_transpose(y, scale), y.sum(0)


def swiglu(x: Any) -> Any:
    gate, up = x.chunk(2, -1)
    return functional.silu(gate) * up


def torch_layer_norm(x: Any, weight: Any, bias: Any) -> Any:
    return functional.layer_norm(x, weight.shape, weight, bias)


def torch_rms_norm(x: Any, weight: Any) -> Any:
    return functional.rms_norm(x, weight.shape, weight, 1e-6)


BY_ROW, TRANSPOSED = warploom.Quantization(granularity="row"), warploom.Quantization(transposed=True)
RMS = Case("rms_norm", warploom.rms_norm, torch_rms_norm, matrices("mv"), 4)
LAYER = Case("layer_norm", warploom.layer_norm, torch_layer_norm, matrices("mvv"), 4)
LAYER_BACKWARD = Case("layer_norm fwd+bwd", warploom.layer_norm, torch_layer_norm, matrices("mvvm"), 10, True)
ADD_NORM = Case(
    "add+rms_norm+fp8",
    lambda x, r, w: codes(*warploom.rms_norm(x, w, residual=r, quantize=BY_ROW)),
    add_norm_fp8,
    matrices("mmv"),
    7,
    tolerance=4e-2,
)
CAST = Case(
    "cast+transpose+amax",
    lambda x, s: codes(warploom.quantize(x, TRANSPOSED, scale=s)),
    cast_transpose,
    matrices("ms"),
    4,
)
SOFTMAX = Case("softmax", warploom.softmax, lambda x: torch.softmax(x, -1), matrices("m"), 4)
TRANSPOSE = Case("transpose", warploom.transpose, lambda x: x.t().contiguous(), matrices("m"), 4)
MASKED = Case(
    "masked softmax",
    lambda x, mask: warploom.softmax(x, scale=0.125, mask=mask),
    lambda x, mask: torch.softmax((x * 0.125).masked_fill(~mask, -math.inf), -1),
    lambda rows, n: (randn(rows // (16 * n), 16, n, n), randn(rows // (16 * n), 1, n, n) < 1),
    4 + 1 / 16,
)
GELU = Case("gelu", warploom.gelu, functional.gelu, matrices("m"), 4)
SWIGLU = Case("swiglu", partial(warploom.silu, gated=True), swiglu, matrices("w"), 6)


def to_nvfp4(x: Any) -> Any:
    """With random rounding. It gives the codes, and the scales of the blocks."""
    blocks, whole = x.float().view(len(x), -1, 16), 448 * 6 / x.abs().amax().float()
    scales = (blocks.abs().amax(-1, keepdim=True) * whole / 6).to(FP8)
    size = (blocks.abs() * whole / scales.float()).clamp(max=6)
    steps = torch.where(size < 2, 2 * size, torch.where(size < 4, size + 2, size / 2 + 4))
    nibbles = (steps + torch.rand_like(steps)).to(torch.uint8) | (blocks < 0).to(torch.uint8) << 3
    return nibbles[..., ::2] | nibbles[..., 1::2] << 4, scales


def to_nvfp4_by_row(x: Any, tops: tuple[int, ...]) -> Any:
    """Each block's largest value becomes whichever of `tops` gives the least error."""
    blocks, whole = x.float().view(len(x), -1, 16), 256 * 6 / x.abs().amax(1).float().view(-1, 1, 1)
    best: Any = None
    for top in tops:
        scales = (blocks.abs().amax(-1, keepdim=True) * whole / top).to(FP8).float()
        size = (blocks.abs() * whole / scales).clamp(max=6)
        steps = torch.where(size < 2, 2 * size, torch.where(size < 4, size + 2, size / 2 + 4)).round()
        value = torch.where(steps < 4, steps / 2, torch.where(steps < 6, steps - 2, 2 * steps - 8))
        own = ((value * scales / whole - blocks.abs()).abs().sum(-1, keepdim=True), steps, scales)
        best = (
            own if best is None else tuple(torch.where(own[0] < best[0], a, b) for a, b in zip(own, best, strict=True))
        )
    nibbles = best[1].to(torch.uint8) | (blocks < 0).to(torch.uint8) << 3
    return nibbles[..., ::2] | nibbles[..., 1::2] << 4, best[2].to(FP8), whole


def with_seed(rows: int, columns: int) -> list[Any]:
    return [randn(rows, columns), torch.ones((), dtype=torch.int32, device="cuda")]


def with_rotation(rows: int, columns: int) -> list[Any]:
    return [randn(rows, columns), warploom.hadamard_rotate(torch.eye(16, device="cuda")).bfloat16()]


MORE = [
    GELU,
    SWIGLU,
    *(
        Case(
            "nvfp4 by row" + ", four over six" * bool(way),
            lambda x, way=way: warploom.quantize(x, "nvfp4", granularity="row", four_over_six=way).data,
            partial(to_nvfp4_by_row, tops=tops),
            matrices("m"),
            2.56,
            tolerance=None,
        )
        for way, tops in ((None, (6,)), ("mae", (6, 4)))
    ),
    Case("swiglu fwd+bwd", SWIGLU.ours, swiglu, matrices("wm"), 16, True),
    Case("rms_norm fwd+bwd", RMS.ours, RMS.theirs, matrices("mvm"), 10, True),
    Case("softmax fwd+bwd", SOFTMAX.ours, SOFTMAX.theirs, matrices("mm"), 10, True),
    Case(
        "dgelu+cast+transpose+dbias",
        lambda g, x, s: codes(
            *warploom.activate_backward(g, x, "gelu_tanh", quantize=TRANSPOSED, scale=s, return_column_sums=True)
        ),
        gelu_gradient_cast_transpose,
        matrices("mms"),
        6,
    ),
    Case(
        "fp8, current scaling",
        lambda x: codes(warploom.quantize(x)),
        lambda x: to_fp8(x, 448 / x.abs().amax().float()),
        matrices("m"),
        5,
    ),
    *(
        Case(
            name,
            lambda x, how=how: codes(warploom.quantize(x, how)),
            partial(by_blocks, rows=rows, columns=columns),
            matrices("m"),
            3,
        )
        for name, how, rows, columns in [
            ("fp8 1x128", warploom.Quantization(granularity="block"), 1, 128),
            ("fp8 128x128", warploom.Quantization(granularity="square"), 128, 128),
            ("mxfp8", warploom.Quantization("mxfp8"), 1, 32),
        ]
    ),
    Case(
        "nvfp4, random rounding",
        lambda x, seed: warploom.quantize(x, "nvfp4", seed=seed).data,
        lambda x, _: to_nvfp4(x),
        with_seed,
        4.56,
        tolerance=None,
    ),
    Case(
        "hadamard",
        lambda x, _: warploom.hadamard_rotate(x),
        lambda x, matrix: (x.view(-1, 16) @ matrix).view_as(x),
        with_rotation,
        4,
    ),
]


def rows(_seed: int) -> Iterator[Row]:
    large = [(32768, 768), (16384, 4096), (4096, 16384)]
    for case in (RMS, LAYER, ADD_NORM, LAYER_BACKWARD, CAST):
        for size in [(16, 4096)] * (case in (RMS, LAYER, ADD_NORM)) + large:
            yield case.time("rows", *size)
    yield MASKED.time("rows", 4 * 16 * 2048, 2048, "b4 h16 s2048")
    yield SOFTMAX.time("rows", 1024, 131072)
    yield TRANSPOSE.time("rows", 16384, 4096)


def fresh_rows(seed: int) -> Iterator[Row]:
    """Shapes that nobody tuned for. Every third has an odd width."""
    draw = random.Random(seed)
    for i, case in enumerate(
        [RMS, LAYER, SOFTMAX, ADD_NORM, LAYER_BACKWARD, TRANSPOSE, CAST, SWIGLU, GELU, SOFTMAX, RMS, LAYER]
    ):
        columns = int(2 ** draw.uniform(3, 12)) * 8 + (i % 3 == 2)
        yield case.time("fresh_rows", 8 * max(int(2 ** draw.uniform(19, 26.5)) // (8 * columns), 1), columns)


def more_rows(_seed: int) -> Iterator[Row]:
    for case in MORE:
        yield case.time("more_rows", 8192, 7168)


_FIRST_CALL = """
import time, torch, warploom
from bench import rows
x, residual, weight = rows.ADD_NORM.inputs(128, 1024)
function = rows.ADD_NORM.ours if {ours} else torch.compile(rows.ADD_NORM.theirs)
(warploom.relu if {ours} else torch.compile(torch.relu))(x)  # Loads the compiler.
start = time.perf_counter()
function(x, residual, weight)
print((time.perf_counter() - start) * 1e6)
"""


def cold_microseconds(ours: bool) -> float:
    with tempfile.TemporaryDirectory() as empty:
        caches = dict.fromkeys(("WARPLOOM_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"), empty)
        return round(
            float(
                subprocess.check_output([sys.executable, "-c", _FIRST_CALL.format(ours=ours)], env=os.environ | caches)
            )
        )


def rows_host(_seed: int) -> Iterator[Row]:
    functions: dict[str, Function] = {
        OURS: warploom.rms_norm,
        "eager PyTorch": torch_rms_norm,
        "torch.compile": torch.compile(torch_rms_norm),
    }
    inputs = RMS.inputs(128, 1024)
    yield Row(
        "host",
        "rms_norm, warm call",
        {name: min(host_microseconds(f, inputs, 200) for _ in range(10)) for name, f in functions.items()},
    )
    yield Row(
        "host",
        "add+rms_norm+fp8, first call with a cold cache",
        {OURS: cold_microseconds(True), "torch.compile": cold_microseconds(False)},
    )
