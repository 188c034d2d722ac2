"""Rotary position embedding."""

from dataclasses import dataclass, field
from typing import Any, Literal

from warploom._dispatch import Array, call
from warploom._errors import InvalidArgumentError

_SCALINGS = (None, "linear", "dynamic", "yarn", "llama3")


@dataclass(frozen=True)
class Rope:
    """Pair i of a head turns by base^(-2i / channels) radians a position, before scaling.

    Attributes:
        channels: How many are rotated. None means all from `first_channel` on.
        interleaved: Pairs are (2i, 2i + 1), not (i, i + channels / 2).
        scaling: How the context is stretched by `factor`.
        original_length: The trained context, for dynamic, yarn and llama3.
        beta_fast: With `beta_slow`, YaRN's ramp, in turns over the trained context.
        truncate: Whether that ramp starts and ends on whole pairs.
        attention_factor: Scales the rotated channels. None means 1, or YaRN's 0.1 ln(factor) + 1.
        low_freq_factor: With `high_freq_factor`, Llama-3's ramp.
        sections: M-RoPE: how many pairs follow time, height and width.
        sections_interleaved: Pairs take the three in turn, not in runs.
    """

    base: float = 10000.0
    channels: int | None = None
    first_channel: int = 0
    interleaved: bool = False
    scaling: Literal["linear", "dynamic", "yarn", "llama3"] | None = None
    factor: float = 1.0
    original_length: int | None = None
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    attention_factor: float | None = None
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    sections: tuple[int, int, int] | None = None
    sections_interleaved: bool = False
    _numbers: tuple[float, ...] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.scaling not in _SCALINGS:
            raise InvalidArgumentError(f"Rope: scaling is {self.scaling!r}; expected one of {_SCALINGS}")
        if self.sections is not None and len(self.sections) != 3:
            raise InvalidArgumentError(f"Rope: sections is {self.sections!r}; expected three counts")
        numbers = (
            self.base, self.channels or 0, self.first_channel, self.interleaved, _SCALINGS.index(self.scaling),
            self.factor, self.original_length or 0, self.beta_fast, self.beta_slow, self.truncate,
            self.attention_factor or 0, self.low_freq_factor, self.high_freq_factor, *(self.sections or (0, 0, 0)),
            self.sections_interleaved,
        )  # fmt: skip
        object.__setattr__(self, "_numbers", tuple(float(number) for number in numbers))


def rope_numbers(operation: str, rope: Rope | None) -> Any:
    if rope is not None and not isinstance(rope, Rope):
        raise TypeError(f"{operation}: rope is of type {type(rope).__name__}; expected a warploom.Rope")
    return None if rope is None else rope._numbers


def apply_rope(
    x: Array,
    rope: Rope | None = None,
    *,
    positions: Array | None = None,
    rope_bases: Array | None = None,
    starts: Array | None = None,
    cu_seqlens: Array | None = None,
) -> Array:
    """Rotates queries or keys. Differentiable in PyTorch.

    Args:
        x: [batch, position, head, channel], or [token, head, channel] with `cu_seqlens` or `positions`.
        rope: `Rope()` by default.
        positions: int32 or int64, [batch, position] or [token]; M-RoPE adds a first axis of three. By default a
            token's position is its place in its sequence.
        rope_bases: float32 [batch], a base for each sequence.
        starts: int32 [batch], the place of each sequence's first token. Zero by default.
        cu_seqlens: int32 [batch + 1], the running total of lengths.
    """
    numbers = rope_numbers("apply_rope", Rope() if rope is None else rope)
    rotated: Array = call("apply_rope", (x, numbers, positions, rope_bases, starts, cu_seqlens, False))
    return rotated
