"""FP8, MXFP8, NVFP4 and int8."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from warploom._dispatch import Array, is_tracing
from warploom._errors import InvalidArgumentError
from warploom._named import RECIPES, Spec, run

Format = Literal["e4m3", "e5m2", "int8", "mxfp8", "mxfp8_e5m2", "nvfp4"]
Granularity = Literal["tensor", "row", "block", "square"]


@dataclass(frozen=True)
class Quantization:
    """How to quantise, and which further results are wanted.

    Attributes:
        format: "e4m3", "e5m2" and "int8" have float32 scales. MXFP8 has a power of two for each 32 values. NVFP4 has
            two values to a byte, an E4M3 scale for each 16, and a float32 scale for the tensor.
        granularity: What shares a scale. A block is 128 values of a row, or 32 in MXFP8 and 16 in NVFP4; a square is as
            many rows of those. By default the tensor for float32 scales, and otherwise the block. NVFP4 by row keeps
            its blocks, and has a `tensor_scale` for each row.
        transposed: Also quantise the transpose.
        amax: Also give the largest magnitude. With a given scale that is always done.
        power_of_two: Rounds float32 scales. By default, for FP8 blocks and squares.
        min_amax: For float32 scales: a smaller largest magnitude counts as this.
        tiled_scales: MXFP8 and NVFP4 scales are padded and lie in tiles of 128 x 4.
        round_scales_up: NVFP4: no value clips, as in cuDNN.
        four_over_six: NVFP4: a block's largest value becomes 4 in place of 6, where that lowers its mean absolute or
            mean squared error.
        largest_scale: NVFP4: the scale of the block with the largest value. Zero is 448, or 256 with `four_over_six`.
    """

    format: Format = "e4m3"
    granularity: Granularity | None = None
    transposed: bool = False
    amax: bool = False
    power_of_two: bool | None = None
    min_amax: float = 0.0
    tiled_scales: bool = True
    round_scales_up: bool = False
    four_over_six: Literal["mae", "mse"] | None = None
    largest_scale: int = 0

    def _fields(self) -> tuple[Any, ...]:
        return (
            self.format,
            self.granularity,
            self.power_of_two,
            self.min_amax,
            self.tiled_scales,
            self.round_scales_up,
            self.four_over_six,
            self.largest_scale,
        )

    def _parts(self, scale_is_given: bool) -> tuple[str, ...]:
        # A result that the kernel with the most work can write comes first.
        parts = (
            ("data",) + ("transposed_data",) * self.transposed + ("amax",) * (self.amax or scale_is_given) + ("scales",)
        )
        own_scales = self.transposed and (
            self.granularity not in (None, "tensor") or self.format.startswith(("mx", "nv"))
        )
        parts += ("transposed_scales",) * own_scales
        if self.format != "nvfp4":
            return parts
        return (*parts, "tensor_scale") + ("transposed_tensor_scale",) * (self.transposed and self.granularity == "row")


@dataclass(frozen=True)
class QuantizedTensor:
    """A value is its code in `data`, times its entry of `scales`, times any `tensor_scale`.

    Scales and the transpose treat the tensor as a matrix, whose columns are the last axis.
    """

    quantization: Quantization
    data: Any
    scales: Any
    tensor_scale: Any = None
    amax: Any = None
    transposed_data: Any = None
    transposed_scales: Any = None
    transposed_tensor_scale: Any = None

    @property
    def T(self) -> "QuantizedTensor":
        if self.transposed_data is None:
            raise InvalidArgumentError("QuantizedTensor: it has no transpose; quantise with transposed=True")
        return replace(
            self,
            data=self.transposed_data,
            scales=self.transposed_scales,
            tensor_scale=self.transposed_tensor_scale,
            transposed_data=self.data,
            transposed_tensor_scale=self.tensor_scale,
            transposed_scales=self.scales,
        )

    def dequantize(self, dtype: Any = None) -> Any:
        """The values, by default in float32."""
        spec = (
            "dequantize",
            "data scales tensor_scale",
            "out",
            dtype,
            0,
            False,
            False,
            self.quantization._fields(),
        )
        return run(spec, (self.data, self.scales, self.tensor_scale))


def _as_quantization(how: Format | Quantization) -> Quantization:
    return how if isinstance(how, Quantization) else Quantization(how)


def _assembled(how: Quantization, names: Sequence[str], results: Sequence[Any]) -> QuantizedTensor:
    parts = {name: results[i] for i, name in enumerate(names)}
    if how.transposed:
        parts.setdefault("transposed_scales", parts["scales"])
        parts.setdefault("transposed_tensor_scale", parts.get("tensor_scale"))
    return QuantizedTensor(how, **parts)


def _quantizing(spec: Spec, how: Quantization, names: tuple[str, ...]) -> Spec:
    operation, parameters, wanted, *options, _ = spec
    return operation, parameters, " ".join(names) + wanted.removeprefix("out"), *options, how._fields()


def run_quantizing(spec: Spec, arguments: tuple[Any, ...], how: Format | Quantization) -> Any:
    """`run`, with the first result quantised. The last argument is the given scale."""
    how = _as_quantization(how)
    names = how._parts(arguments[-1] is not None)
    results = run(_quantizing(spec, how, names), arguments)
    quantized = _assembled(how, names, results)
    return (quantized, *results[len(names) :]) if len(results) > len(names) else quantized


def _quantize_spec(column_sums: bool) -> Spec:
    return "quantize", "x seed given_scale", "out" + " column_sums" * column_sums, None, 0, False, False, None


def quantize(
    x: Array,
    format: Format | Quantization = "e4m3",
    *,
    scale: Array | None = None,
    seed: Array | None = None,
    return_column_sums: bool = False,
    **fields: Any,
) -> Any:
    """Gives a `QuantizedTensor`, whose codes match Transformer Engine's. It has no gradient.

    Args:
        format: A `Quantization`, or its format, with its other fields as keywords.
        scale: For delayed scaling: one float32 that multiplies the values, in place of one derived from them.
        seed: For NVFP4: one int32. Values then round up or down at random, with no bias. Change it at each step.
        return_column_sums: Also return the sums of `x` over all axes but the last: the gradient of a bias.
    """
    how = _as_quantization(format)
    return run_quantizing(
        _quantize_spec(return_column_sums), (x, seed, scale), replace(how, **fields) if fields else how
    )


def quantize_many(
    tensors: Sequence[Array],
    format: Format | Quantization = "e4m3",
    *,
    scales: Sequence[Array] | None = None,
    **fields: Any,
) -> list[QuantizedTensor]:
    """`quantize` for each of `tensors`, in one launch or a few."""
    how = replace(_as_quantization(format), **fields)
    if scales is not None and len(scales) != len(tensors):
        raise InvalidArgumentError(f"quantize_many: there are {len(scales)} scales for {len(tensors)} tensors")
    names = how._parts(scales is not None)
    spec = _quantizing(_quantize_spec(False), how, names)
    calls = [
        (x.detach() if hasattr(x, "detach") else x, None, None if scales is None else scales[i])
        for i, x in enumerate(tensors)
    ]
    if is_tracing() or (results := RECIPES[spec].run_many(calls)) is None:
        results = [run(spec, arguments) for arguments in calls]
    return [_assembled(how, names, parts) for parts in results]


def hadamard_rotate(
    x: Array, *, quantize: Format | Quantization | None = None, scale: Array | None = None, seed: Array | None = None
) -> Any:
    """Rotates each 16 values of a row, which spreads outliers and keeps dot products.

    Args:
        quantize: Gives a `QuantizedTensor`, for which `scale` and `seed` are as in `quantize`.
    """
    spec = "hadamard_rotate", "x seed given_scale", "out", None, 0, False, False, None
    return run(spec, (x, seed, scale)) if quantize is None else run_quantizing(spec, (x, seed, scale), quantize)


def dequantize(x: QuantizedTensor, dtype: Any = None) -> Any:
    """The values, by default in float32."""
    return x.dequantize(dtype)


def update_scaling(
    history: Array,
    scale: Array,
    amax: Array,
    *,
    format: Literal["e4m3", "e5m2", "int8"] = "e4m3",
    margin: int = 0,
    most_recent: bool = False,
) -> tuple[Array, Array]:
    """One step of delayed scaling, for one tensor or many at once. Gives the new history and the new scale.

    If the amax in use is zero or not finite, the scale stays as it is.

    Args:
        history: float32 [..., length]: past values of amax, the newest first.
        scale: float32 [...], and `amax` likewise.
        margin: Each unit halves the scale.
        most_recent: Use `amax` itself, not the largest of the history.
    """
    formats = ("e4m3", "e5m2", "int8")
    if format not in formats:
        raise InvalidArgumentError(f"update_scaling: format is {format!r}; expected one of {formats}")
    spec = (
        "update_scaling",
        "history scale amax #margin_factor",
        "new_history new_scale",
        None,
        formats.index(format),
        most_recent,
        False,
        None,
    )
    updated: tuple[Array, Array] = run(spec, (history, scale, amax, 2.0**-margin))
    return updated


def transpose(x: Array, *, return_column_sums: bool = False, scale: Array | None = None) -> Any:
    """A copy with the last two axes exchanged.

    Args:
        return_column_sums: Also return the sums of `x` times `scale`, over all axes but the last.
        scale: One float32, for FP8 codes.
    """
    return run(
        ("transpose", "x descale", "out" + " column_sums" * return_column_sums, None, 0, False, False, None),
        (x, scale),
    )
