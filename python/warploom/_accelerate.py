"""One call that puts Warploom's kernels into a Hugging Face model. PyTorch and transformers load only then."""

import sys
from dataclasses import dataclass, field
from typing import Any, Literal

from warploom._errors import InvalidArgumentError


@dataclass(frozen=True)
class Options:
    cache_format: Literal["fp8", "int8", "int4"] | None = None
    weights: Literal["fp8", "int8", "int4"] | None = None
    fp8_training: Literal["current", "block"] | None = None
    batch_invariant: bool = False
    cuda_graphs: bool = True

    def __post_init__(self) -> None:
        formats = (None, "fp8", "int8", "int4")
        for name, known in {
            "cache_format": formats,
            "weights": formats,
            "fp8_training": (None, "current", "block"),
        }.items():
            if getattr(self, name) not in known:
                raise InvalidArgumentError(f"accelerate: {name} is {getattr(self, name)!r}; expected one of {known}")


@dataclass
class Report:
    """How many modules of each class were replaced, and how many that have weights were left as they are."""

    replaced: dict[str, int] = field(default_factory=dict)
    untouched: dict[str, int] = field(default_factory=dict)

    def __str__(self) -> str:
        def listed(counts: dict[str, int]) -> str:
            return ", ".join(f"{count} {name}" for name, count in counts.items()) or "nothing"

        return f"Warploom replaced {listed(self.replaced)}. It left {listed(self.untouched)}."


def accelerate(
    model: Any,
    *,
    cache_format: Literal["fp8", "int8", "int4"] | None = None,
    weights: Literal["fp8", "int8", "int4"] | None = None,
    fp8_training: Literal["current", "block"] | None = None,
    batch_invariant: bool = False,
    cuda_graphs: bool = True,
    verbose: bool = True,
) -> Any:
    """Changes `model` in place, and returns it. Its parameters keep their names and values.

    The report is printed to standard error if `verbose`, and kept as `model.warploom_report`. Calling this again
    changes the options.

    Args:
        cache_format: Of the paged cache, for decoders.
        weights: Inference reads a copy of each matrix in this format. Training and saving use the originals.
        fp8_training: Trains the layers' products in FP8, with this kind of scaling.
        batch_invariant: Give a sequence's results the same bits alone and in any batch.
        cuda_graphs: Replay decode steps as CUDA graphs.
    """
    from warploom._models.families import convert

    report = convert(model, Options(cache_format, weights, fp8_training, batch_invariant, cuda_graphs))
    model.warploom_report = report
    if verbose:
        print(report, file=sys.stderr)
    return model


def paged_cache(model: Any) -> Any:
    """An empty `past_key_values` for an accelerated decoder, for loops of your own. `generate` makes one by itself."""
    from warploom._models.decoder import cache_for

    return cache_for(model)
