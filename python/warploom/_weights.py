"""Weights in fewer bytes: codes with block scales, and 2:4 sparsity."""

from dataclasses import dataclass
from typing import Any, Literal

from warploom import _core
from warploom._dispatch import Array, call
from warploom._errors import InvalidArgumentError
from warploom._named import Spec, run

PLAIN = (None, 1, 0, False)


@dataclass(frozen=True)
class ScaledTensor:
    """A factor for `linear`, whose values are (code - zero) x scale x tensor scale.

    Attributes:
        data: [..., rows, columns] of any floating or 8-bit type; with `packing`, half as many columns of uint8.
        scales: One for each block of each matrix. With just two axes, they treat all leading axes as rows.
        block: The rows and columns that share a scale. Zero is all. Blocks at the edges may be partial.
        zeros: uint8, shaped like the scales. Without them the zero is 8 for "uint4", and otherwise 0.
        packing: Two codes to a byte, the first in the low half.
        tiled_scales: As in `Quantization`.
        order: If given, column i of the codes multiplies column `order[i]` of the input.
    """

    data: Any
    scales: Any = None
    block: tuple[int, int] = (1, 0)
    zeros: Any = None
    packing: Literal["uint4", "int4", "e2m1"] | None = None
    tensor_scale: Any = None
    tiled_scales: bool = False
    order: Any = None

    def _format(self) -> tuple[Any, ...]:
        return self.packing, *self.block, self.tiled_scales

    def dequantize(self, dtype: Any = None) -> Any:
        """The values, by default in float32."""
        spec = _spec("values_of", "weight weight_scales weight_zeros weight_tensor_scale", "out", self._format(), dtype)
        values = run(spec, (self.data, self.scales, self.zeros, self.tensor_scale))
        return values if self.order is None else values[..., self.order.argsort()]


def _spec(operation: str, parameters: str, wanted: str, format: Any, dtype: Any = None, variant: int = 0) -> Spec:
    return operation, parameters, wanted, dtype, variant, False, False, (PLAIN, format, False, False, 1), None


def _grouped(
    operation: str,
    parameters: str,
    arguments: tuple[Any, ...],
    bits: int,
    group: int,
    variant: int = 0,
    order: Any = None,
) -> ScaledTensor:
    if bits not in (4, 8):
        raise InvalidArgumentError(f"{operation}: bits is {bits!r}; expected 4 or 8")
    packing: Literal["uint4"] | None = "uint4" if bits == 4 else None
    group = 0 if group == -1 else group  # As checkpoints say it.
    spec = _spec(operation, parameters, "data group_scales zeros", (packing, 1, group, False), variant=variant)
    data, scales, zeros = run(spec, arguments)
    return ScaledTensor(data, scales, (1, group), zeros, packing, order=order)


def quantize_weight(weight: Array, *, bits: int = 4, group: int = 128) -> ScaledTensor:
    """Rounds [..., N, K] to unsigned codes that span the range of each `group` values of a row; 0 is the whole row."""
    return _grouped("quantize_weight", "matrix", (weight,), bits, group)


def import_weight(
    qweight: Any,
    qzeros: Array,
    scales: Any,
    *,
    format: Literal["gptq", "gptq_v2", "awq"],
    bits: int = 4,
    group: int = 128,
    g_idx: Any = None,
) -> ScaledTensor:
    """Rearranges one layer of a checkpoint, and changes no value.

    Args:
        format: "gptq" stores each zero less one, and "gptq_v2" as it is. "awq" is AutoAWQ's GEMM layout.
        g_idx: GPTQ's group of each input. If it is out of order, `linear` reorders its input first.
    """
    formats = ("gptq", "gptq_v2", "awq")
    if format not in formats:
        raise InvalidArgumentError(f"import_weight: format is {format!r}; expected one of {formats}")
    order = None
    if g_idx is not None:
        groups = g_idx.tolist()
        size = group if group > 0 else len(groups)
        if (
            format == "awq"
            or len(groups) * bits != 32 * len(qweight)
            or sorted(groups) != [i // size for i in range(len(groups))]
        ):
            raise InvalidArgumentError(f"import_weight: g_idx does not put GPTQ's inputs in groups of {size}")
        if groups != sorted(groups):
            order = g_idx.argsort()
            qweight = _reordered(qweight, order, bits)
    return _grouped(
        "import_weight", "qweight qzeros scales", (qweight, qzeros, scales), bits, group, formats.index(format), order
    )


def _reordered(words: Any, order: Any, bits: int) -> Any:
    count, result = 32 // bits, words * 0
    for field in range(count):
        inputs = order[field::count]
        result |= (words[inputs // count] >> (inputs % count * bits)[:, None] & (1 << bits) - 1) << field * bits
    return result


def prune(weight: Array) -> Any:
    """Keeps the two largest of each four neighbours in a row, and sets the others to zero."""
    return run(("prune", "matrix", "out", None, 0, False, False, None), (weight,))


@dataclass(frozen=True)
class SparseWeight:
    """A weight for `linear` that `sparsify` made. Its bytes may differ between releases of cuSPARSELt: store the pruned
    matrix, not these."""

    data: Any
    shape: tuple[int, int]
    dtype: Any

    def _multiply(self, x: Any) -> Any:
        if x.dtype != self.dtype or x.shape[-1:] != self.shape[1:]:
            raise InvalidArgumentError(
                f"linear: x is {x.dtype} {list(x.shape)}; expected {self.dtype} [..., {self.shape[1]}]"
            )
        return call("sparse_linear", (x.reshape(-1, self.shape[1]), self.data, self.shape[0])).reshape(
            *x.shape[:-1], self.shape[0]
        )


def sparsify(weight: Any) -> SparseWeight:
    """Prunes [N, K] of float16, bfloat16 or int8 to 2:4, and compresses it. N and K are multiples of 32."""
    data = _core.sparsify((weight.detach() if hasattr(weight, "detach") else weight,), True)
    return SparseWeight(data, (weight.shape[0], weight.shape[1]), weight.dtype)
