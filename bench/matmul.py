"""Products, beside what PyTorch calls: cuBLAS, cuBLASLt, cuSPARSELt, CUTLASS and tinygemm."""

import random
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch.nn import functional

import warploom
from bench.results import OURS, Row
from bench.timing import Function, host_microseconds, randn, time_together, with_backward

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
Shape = tuple[int, int, int]
LARGE = [(4096, 4096, 4096), (8192, 8192, 8192), (8192, 3072, 768), (512, 4096, 14336), (128, 4096, 4096)]
SKINNY = [(1, 4096, 4096), (16, 4096, 4096), (16, 28672, 4096), (64, 4096, 14336)]


def timed(
    family: str, name: str, shape: Shape, functions: dict[str, Function], make: Any, nbytes: float, **more: Any
) -> Row:
    m, n, k = shape
    flops = more.get("terms", 2) * m * n * k
    times = time_together(functions, make, nbytes, more.get("tolerance", 2e-2))
    # The rate that is shown is the one that limits.
    return Row(family, f"{name} m{m} n{n} k{k}", times, flops=flops if flops > 200 * nbytes else 0, nbytes=nbytes)


def dense(family: str, shape: Shape, dtype: Any = BF16, name: str = "bf16") -> Row:
    m, n, k = shape
    functions: dict[str, Function] = {OURS: warploom.linear, "cuBLAS": functional.linear}
    nbytes = dtype.itemsize * (k * (m + n) + m * n)
    return timed(family, name, shape, functions, lambda: (randn(m, k, dtype=dtype), randn(n, k, dtype=dtype)), nbytes)


def fp8(family: str, shape: Shape, blocks: bool = False) -> Row:
    m, n, k = shape
    sizes = [(k // 128, m), (n // 128, k // 128)] if blocks else [(), ()]
    left, right = (torch.rand(size, device="cuda") + 0.5 for size in sizes)
    left = left.t()
    if blocks and k % 512:  # cuBLASLt reads the weight's scales as if each row were padded to a multiple of four.
        right = torch.ones(4 * right.numel(), device="cuda")[: right.numel()].view_as(right)

    def ours(x: Any, w: Any) -> Any:
        block = 128 * blocks
        return warploom.linear(
            warploom.ScaledTensor(x, left, (int(blocks), block)), warploom.ScaledTensor(w, right, (block, block))
        )

    functions = {OURS: ours, "cuBLASLt": lambda x, w: torch._scaled_mm(x, w.t(), left, right.t(), out_dtype=BF16)}
    name = "fp8 block-scaled" if blocks else "fp8"
    return timed(
        family, name, shape, functions, lambda: (randn(m, k).to(FP8), randn(n, k).to(FP8)), k * (m + n) + 2 * m * n
    )


def int8(family: str, shape: Shape) -> Row:
    m, n, k = shape
    codes = partial(torch.randint, -127, 127, device="cuda", dtype=torch.int8)
    functions = {OURS: warploom.linear, "cuBLASLt": lambda x, w: torch._int_mm(x, w.t())}
    return timed(
        family, "int8", shape, functions, lambda: (codes((m, k)), codes((n, k))), k * (m + n) + 4 * m * n, tolerance=0
    )


def int4(family: str, shape: Shape) -> Row:
    m, n, k = shape

    def make() -> tuple[Any, ...]:
        ours = warploom.quantize_weight(randn(n, k))
        theirs = torch._convert_weight_to_int4pack(ours.data << 4 | ours.data >> 4, 8)
        scales = torch.stack([ours.scales, (8 - ours.zeros.to(BF16)) * ours.scales], -1).transpose(0, 1).contiguous()
        return randn(m, k), ours, theirs, scales, ours.dequantize(BF16)

    functions: dict[str, Function] = {
        OURS: lambda x, w, *_: warploom.linear(x, w),
        "tinygemm": lambda x, _, w, scales, __: torch._weight_int4pack_mm(x, w, 128, scales),
        "bf16 cuBLAS": lambda x, *rest: functional.linear(x, rest[-1]),
    }
    return timed(family, "int4 weights", shape, functions, make, n * k * (1 / 2 + 3 / 128) + 2 * m * (k + n))


def sparse(size: int) -> Row:
    def make() -> tuple[Any, ...]:
        weight = warploom.prune(randn(size, size))
        return randn(size, size), warploom.sparsify(weight), torch._cslt_compress(weight)

    functions: dict[str, Function] = {
        OURS: lambda x, w, _: warploom.linear(x, w),
        "cuSPARSELt": lambda x, _, w: torch._cslt_sparse_mm(w, x.t()).t(),
    }
    return timed("matmul", "2:4 sparse bf16", (size, size, size), functions, make, 5.125 * size**2)


def matmul(_seed: int) -> Iterator[Row]:
    for shape in LARGE + SKINNY:
        yield dense("matmul", shape)
    for shape in [(4096, 4096, 4096), (512, 1024, 1024), (16, 4096, 4096)]:
        yield dense("matmul", shape, torch.float32, "float32")
    functions = {OURS: warploom.matmul, "cuBLAS": torch.mm}
    real = {name: lambda a, b, f=f: torch.view_as_real(f(a, b)) for name, f in functions.items()}
    yield timed(
        "matmul",
        "complex64",
        (2048,) * 3,
        real,
        lambda: [randn(2048, 2048, dtype=torch.complex64) for _ in "ab"],
        24 * 2048**2,
        terms=8,
        tolerance=1e-5,
    )
    yield sparse(8192)
    yield sparse(4096)


def quantized(_seed: int) -> Iterator[Row]:
    yield from (fp8("quantized", shape) for shape in LARGE + SKINNY)
    yield from (fp8("quantized", shape, blocks=True) for shape in LARGE)
    yield from (int8("quantized", shape) for shape in LARGE)
    yield from (int4("quantized", shape) for shape in [*SKINNY, LARGE[-1], LARGE[0]])


def own_kernel(_seed: int) -> Iterator[Row]:
    """With cuBLASLt left out as an engine."""
    with warploom.plan_scope("matmul", "hopper"):
        for shape in [*LARGE, SKINNY[-1], (1000, 5120, 1408), (3000, 11008, 4096)]:
            yield dense("own_kernel", shape)
            yield fp8("own_kernel", shape)
        yield from (fp8("own_kernel", shape, blocks=True) for shape in LARGE)


def torch_swiglu(x: Any, weight: Any) -> Any:
    gate, up = functional.linear(x, weight).chunk(2, -1)
    return functional.silu(gate) * up


def beside_compiled(ours: Function, theirs: Function, backward: bool = False) -> dict[str, Function]:
    torch.compiler.reset()
    functions = {OURS: ours, "torch.compile": torch.compile(theirs, dynamic=False)}
    return {name: with_backward(f) for name, f in functions.items()} if backward else functions


def fused(_seed: int) -> Iterator[Row]:
    for m, n, k in [(8192, 14336, 4096), (16, 14336, 4096)]:
        functions = beside_compiled(partial(warploom.linear, activation="silu", gated=True), torch_swiglu)
        yield timed(
            "fused",
            "SwiGLU",
            (m, 2 * n, k),
            functions,
            lambda m=m, n=n, k=k: (randn(m, k), randn(2 * n, k)),
            2 * (m * k + 2 * n * k + m * n),
        )

    def inputs(m: int, n: int, k: int, count: int) -> list[Any]:
        return [randn(m, k), randn(n, k) / k**0.5, randn(n), randn(m, n)][:count]

    for m, n, k in [(8192, 3072, 768), (8192, 4096, 4096)]:
        nbytes = 2 * (m * k + n * k + m * n)
        gelu = partial(warploom.linear, activation="gelu"), lambda *all: functional.gelu(functional.linear(*all))
        yield timed("fused", "bias+GELU", (m, n, k), beside_compiled(*gelu), partial(inputs, m, n, k, 3), nbytes)
        yield timed(
            "fused",
            "bias+GELU fwd+bwd",
            (m, n, k),
            beside_compiled(*gelu, True),
            partial(inputs, m, n, k, 4),
            3 * nbytes,
            terms=6,
        )
        functions = beside_compiled(
            lambda x, w, b, r: warploom.linear(x, w, b, residual=r), lambda x, w, b, r: functional.linear(x, w, b) + r
        )
        yield timed("fused", "bias+residual", (m, n, k), functions, partial(inputs, m, n, k, 4), nbytes)


def experts(count: int, shape: Shape, backward: bool = False) -> Row:
    m, n, k = shape
    torch.manual_seed(0)
    sizes = torch.bincount(torch.multinomial(torch.rand(count, device="cuda") ** 2 + 0.05, m, True), minlength=count)
    ends = sizes.cumsum(0).int()
    functions: dict[str, Function] = {
        OURS: lambda x, w: warploom.grouped_linear(x, w, ends),
        "CUTLASS": lambda x, w: torch._grouped_mm(x, w.transpose(1, 2), ends),
    }
    if backward:
        functions = {name: with_backward(function) for name, function in functions.items()}
    nbytes = 2 * (int((sizes > 0).sum()) * n * k + m * (n + k)) * (3 if backward else 1)
    name = f"e{count}{' fwd+bwd' * backward}"
    return timed(
        "grouped",
        name,
        shape,
        functions,
        lambda: [randn(m, k), randn(count, n, k), randn(m, n)][: 2 + backward],
        nbytes,
        terms=6 if backward else 2,
    )


def grouped(_seed: int) -> Iterator[Row]:
    yield experts(8, (16384, 14336, 4096))
    yield experts(128, (32768, 1536, 2048))
    yield experts(128, (512, 1536, 2048))
    yield experts(32, (16384, 2048, 2048), backward=True)


def fresh_matmul(seed: int) -> Iterator[Row]:
    """Shapes that nobody tuned for."""
    draw = random.Random(seed)
    for i in range(24):
        m = int(2 ** draw.uniform(0, 13.5))
        n, k = (int(2 ** draw.uniform(2, 7.7)) * 64 for _ in "nk")
        yield dense("fresh_matmul", (m, n, k)) if i % 4 else fp8("fresh_matmul", (m, n, k))
    yield dense("fresh_matmul", (1000, 1001, 1003))
    for name, left, right in [
        ("batch 64", (64, 512, 64), (64, 64, 512)),
        ("batch 256", (256, 197, 200), (256, 200, 64)),
    ]:
        shape = left[1], right[2], left[2]
        nbytes = 2 * left[0] * (shape[2] * (shape[0] + shape[1]) + shape[0] * shape[1])
        functions = {OURS: warploom.matmul, "cuBLAS": torch.matmul}
        yield timed(
            "fresh_matmul", name, shape, functions, lambda a=left, b=right: (randn(*a), randn(*b)), nbytes, terms=0
        )
    functions = {OURS: lambda a, b: warploom.matmul(a.t(), b), "cuBLAS": lambda a, b: a.t() @ b}
    for size in (768, 4096):
        yield timed(
            "fresh_matmul",
            "weight gradient",
            (size, size, 16384),
            functions,
            lambda n=size: (randn(16384, n), randn(16384, n)),
            4 * 16384 * size,
        )


def matmul_host(_seed: int) -> Iterator[Row]:
    functions: dict[str, Function] = {OURS: warploom.linear, "cuBLAS": functional.linear}
    weight = randn(1024, 1024)
    for rows in (4, 256):
        inputs = randn(rows, 1024), weight
        times = {name: min(host_microseconds(f, inputs, 200) for _ in range(10)) for name, f in functions.items()}
        yield Row("host", f"linear, {rows} rows, warm call", times)
