"""Attention over a paged cache. Pages are shuffled, and each call applies RoPE and appends its tokens.

Peers get the same keys and values from an unpaged 16-bit cache, with queries that are already rotated.
"""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch

import warploom
from bench.attention import sdpa
from bench.results import OURS, Row
from bench.timing import Function, host_microseconds, randn, time_together

Format = Literal["fp8", "int8", "int4"] | None
FORMATS: tuple[Format, ...] = (None, "int8", "fp8", "int4")


@dataclass(frozen=True)
class Batch:
    lengths: Sequence[int]
    heads: int = 32
    kv_heads: int = 8
    channels: int = 128
    format: Format = None
    queries: int = 1
    page_size: int = 64
    latent: bool = False
    dtype: Any = torch.bfloat16

    def __str__(self) -> str:
        even = min(self.lengths) == max(self.lengths)
        context = f"context{self.lengths[0]}" if even else f"contexts {min(self.lengths)} to {max(self.lengths)}"
        extras = f" q{self.queries}" * (self.queries > 1) + f" page{self.page_size}" * (self.page_size != 64)
        sizes = f"b{len(self.lengths)} h{self.heads}/{self.kv_heads} {context} d{self.channels}"
        return f"{sizes}{extras} {self.format or '16-bit'}"

    @property
    def nbytes(self) -> float:
        row = {None: 2 * self.channels, "int4": self.channels // 2 + 4}.get(self.format, self.channels + 4)
        return float(sum(self.lengths) * self.kv_heads * row * (1 if self.latent else 2))

    @property
    def rope(self) -> warploom.Rope:
        return warploom.Rope(first_channel=512 if self.latent else 0)

    def tokens(self, count: int, heads: int, batch: int | None = None) -> Any:
        return randn(batch or len(self.lengths), count, heads, self.channels, dtype=self.dtype)

    def inputs(self) -> list[Any]:
        pages = [-(-length // self.page_size) for length in self.lengths]
        cache = warploom.KVCache(
            sum(pages), self.page_size, self.kv_heads, self.channels, dtype=self.dtype, format=self.format,
            device="cuda", value_dim=512 if self.latent else None, values_in_keys=self.latent,
        )  # fmt: skip
        slots = sum(pages) * self.page_size
        k, v = (self.tokens(slots, self.kv_heads, 1)[0] for _ in "kv")
        cache.write(k, None if self.latent else v, torch.arange(slots, device="cuda"))
        table = torch.nn.utils.rnn.pad_sequence(torch.randperm(sum(pages)).split(pages), batch_first=True).int().cuda()
        q, k, v = (self.tokens(self.queries, heads) for heads in (self.heads, self.kv_heads, self.kv_heads))
        return [
            q,
            cache,
            table,
            torch.tensor(self.lengths, dtype=torch.int32, device="cuda"),
            k,
            None if self.latent else v,
        ]

    def attend(
        self, q: Any, cache: Any, table: Any, lengths: Any, k: Any, v: Any, *_unpaged: Any, **options: Any
    ) -> Any:
        return warploom.paged_attention(q, cache, table, lengths, k=k, v=v, rope=self.rope, **options)

    def inputs_with_unpaged(self) -> list[Any]:
        q, cache, table, lengths, *_ = inputs = self.inputs()
        self.attend(*inputs)
        rotated = warploom.apply_rope(q, self.rope, starts=lengths - self.queries)
        return [*inputs, rotated, *cache.gather(table, lengths, max_length=max(self.lengths))]


def unpaged(function: Function) -> Function:
    return lambda *inputs: function(*inputs[-3:])


def beside_cudnn(family: str, batch: Batch) -> Row:
    functions = {OURS: batch.attend, "16-bit cuDNN": unpaged(sdpa("cuDNN"))}
    return Row(
        family, str(batch), time_together(functions, batch.inputs_with_unpaged, batch.nbytes), nbytes=batch.nbytes
    )


DECODE = [
    Batch([context] * batch, heads, kv_heads)
    for batch, heads, kv_heads, context in [
        (1, 32, 8, 1024), (1, 32, 8, 32768), (16, 32, 8, 8192), (64, 32, 8, 4096), (256, 32, 8, 1024),
        (32, 64, 8, 8192), (32, 32, 32, 2048),
    ]
]  # fmt: skip


def decode(_seed: int) -> Iterator[Row]:
    for format in FORMATS:
        for batch in DECODE[bool(format) :]:
            yield beside_cudnn("decode", replace(batch, format=format))


def fresh_decode(seed: int) -> Iterator[Row]:
    """Shapes that nobody tuned for."""
    draw = random.Random(seed)
    for i in range(12):
        kv_heads, context = draw.choice([1, 2, 4, 8]), int(2 ** draw.uniform(8, 15))
        lengths = [context] * draw.randint(1, min(200, 300_000 // context))
        heads, channels = kv_heads * draw.choice([1, 3, 4, 7, 16]), draw.choice([64, 128, 128, 192, 256])
        yield beside_cudnn(
            "fresh_decode",
            Batch(lengths, heads, kv_heads, channels, FORMATS[i % 4], page_size=draw.choice([16, 32, 64, 256])),
        )


def beside_itself(name: str, batch: Batch, other_name: str, other: Batch, **options: Any) -> Row:
    functions = {
        OURS: lambda own, _: batch.attend(*own, **options),
        other_name: lambda _, theirs: other.attend(*theirs),
    }
    times = time_together(functions, lambda: [batch.inputs(), other.inputs()], batch.nbytes, tolerance=None)
    return Row("serving", f"{batch}{name}", times, nbytes=batch.nbytes)


def serving(_seed: int) -> Iterator[Row]:
    skewed, even = [65536] + [500] * 63, Batch([4096] * 64)
    for format in (None, "int4"):
        yield beside_itself(
            "", Batch(skewed, format=format), "an even batch", Batch([sum(skewed) // 64] * 64, format=format)
        )
    for batch in (
        replace(even, page_size=16),
        replace(even, page_size=1),
        replace(even, queries=4),
        replace(even, queries=8),
    ):
        yield beside_itself("", batch, "an even batch", even)
    for batch in (even, DECODE[1]):
        yield beside_itself(", batch invariant", batch, "an even batch", batch, batch_invariant=True)
    for heads in (16, 128):
        batch = Batch([4096] * 128, heads, 1, 576, latent=True)
        yield Row(
            "serving",
            f"MLA {batch}",
            time_together({OURS: batch.attend}, batch.inputs, batch.nbytes),
            nbytes=batch.nbytes,
        )


def prefill(_seed: int) -> Iterator[Row]:
    """Attention alone, and then with RoPE and append."""
    whole = Batch([8192] * 2, queries=8192)
    chunk = Batch([16384] * 4, queries=1024)
    cases = [
        whole,
        chunk,
        *(replace(chunk, page_size=size) for size in (16, 1)),
        *(replace(chunk, format=f) for f in FORMATS[1:]),
    ]
    for batch in cases:
        functions = {
            OURS: lambda q, cache, table, lengths, k, v, rotated, *_: warploom.paged_attention(
                rotated, cache, table, lengths
            ),
            "unpaged 16-bit Warploom": unpaged(partial(warploom.attention, causal=True)),
            "itself with RoPE and append": batch.attend,
        }
        scores = sum(batch.queries * (length - batch.queries / 2) for length in batch.lengths)
        times = time_together(functions, batch.inputs_with_unpaged, batch.nbytes)
        yield Row("prefill", str(batch), times, 4 * batch.heads * batch.channels * scores)


def serving_host(_seed: int) -> Iterator[Row]:
    batch = DECODE[0]
    q, cache, table, lengths, k, v = batch.inputs()
    step = partial(warploom.paged_attention, k=k, v=v, rope=batch.rope)
    yield Row(
        "host",
        "paged_attention with RoPE and append, warm call",
        {OURS: min(host_microseconds(step, [q, cache, table, lengths], 200) for _ in range(10))},
    )
