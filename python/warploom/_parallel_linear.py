"""Tensor parallelism. With sequence parallelism, the first axis of an input is split between the ranks."""

import math
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from warploom._communicator import Communicator
from warploom._dispatch import autocast
from warploom._errors import InvalidArgumentError
from warploom._matmul import factor_parts, linear
from warploom._weights import ScaledTensor


def _as_matrix(x: Any) -> Any:
    return x if x is None else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _product(ranks: Communicator, name: str, fp8_payload: bool, x: Any, weight: Any, bias: Any, residual: Any) -> Any:
    if type(weight) is ScaledTensor and weight.order is not None:
        x = x[..., weight.order]
    (left, *left_rest), left_format = factor_parts(x)
    right, right_format = factor_parts(weight)
    if left.ndim < 2 or right[0].ndim != 2:
        raise InvalidArgumentError(
            f"{name}: x is {list(left.shape)} and weight is {list(right[0].shape)}; expected matrices"
        )
    first = (
        len(left) * ranks.size
        if name == "all_gather_linear"
        else len(left)
        if name == "linear_all_reduce"
        else ranks._share(name, left)
    )
    types = [own.dtype for own in (left, right[0]) if own.dtype.is_floating_point and own.dtype.itemsize > 1]
    dtype = torch.promote_types(types[0], types[-1]) if types else torch.bfloat16
    out = left.new_empty((first, *left.shape[1:-1], len(right[0])), dtype=dtype)
    left_rest = [part if part is None or part.ndim <= 2 else _as_matrix(part) for part in left_rest]
    factors = _as_matrix(left), *left_rest, left_format, *right, right_format
    if residual is not None and residual.shape != out.shape:
        raise InvalidArgumentError(f"{name}: residual is {list(residual.shape)}; expected {list(out.shape)}")
    ranks._run(name, _as_matrix(out), *factors, bias, _as_matrix(residual), fp8_payload)
    return out


class _Product(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, ranks: Communicator, name: str, fp8_payload: bool, *tensors: Any) -> Any:
        ctx.ranks, ctx.name = ranks, name
        ctx.save_for_backward(*tensors[:3])
        return _product(ranks, name, fp8_payload, *tensors)

    @staticmethod
    @once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, grad: Any) -> tuple[Any, ...]:
        (x, weight, _), needs, rows = ctx.saved_tensors, ctx.needs_input_grad[3:], _as_matrix(grad)
        if ctx.name == "linear_all_reduce":
            of_x = linear(grad, weight.T, dtype=x.dtype) if needs[0] else None
            of_weight = linear(rows.T, _as_matrix(x).T, dtype=weight.dtype) if needs[1] else None
            of_bias = rows.sum(0) if needs[2] else None
        else:
            pairs = zip(ctx.saved_tensors, needs, strict=False)
            of_x, of_weight, of_bias = (own.new_empty(own.shape) if needed else None for own, needed in pairs)
            ctx.ranks._run(
                f"{ctx.name}_backward", rows, _as_matrix(x), weight, _as_matrix(of_x), of_weight, of_bias, None
            )
        return None, None, None, of_x, of_weight, of_bias, grad if needs[3] else None


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _run(
    ranks: Communicator, name: str, x: Any, weight: Any, bias: Any, residual: Any, fp8_payload: bool = False
) -> Any:
    tensors = *autocast(x, weight, bias), residual
    if isinstance(x, torch.Tensor) and isinstance(weight, torch.Tensor):
        return _Product.apply(ranks, name, fp8_payload, *tensors)
    if torch.is_grad_enabled() and any(getattr(own, "requires_grad", False) for own in tensors):
        raise InvalidArgumentError(f"{name}: a factor is quantised, so it gives no gradients; use torch.no_grad")
    return _product(ranks, name, fp8_payload, *tensors)


def all_gather_linear(ranks: Communicator, x: Any, weight: Any, bias: Any = None, *, residual: Any = None) -> Any:
    """`linear` of every rank's `x`, joined along the first axis. A quantised `x` travels as its codes and scales."""
    return _run(ranks, "all_gather_linear", x, weight, bias, residual)


def linear_reduce_scatter(
    ranks: Communicator, x: Any, weight: Any, bias: Any = None, *, residual: Any = None, fp8_payload: bool = False
) -> Any:
    """This rank's part of the first axis of the sum of all ranks' `linear`. The bias is added once.

    Args:
        fp8_payload: Products travel as E4M3, with a scale for each row.
    """
    return _run(ranks, "linear_reduce_scatter", x, weight, bias, residual, fp8_payload)


def linear_all_reduce(ranks: Communicator, x: Any, weight: Any, bias: Any = None, *, residual: Any = None) -> Any:
    """The sum of all ranks' `linear`. The bias and the residual, which are the same on all, are added once."""
    return _run(ranks, "linear_all_reduce", x, weight, bias, residual)


class _SharedInput(torch.autograd.Function):  # type: ignore[misc]
    """Every rank has the same `x`, whose gradient is then the sum of theirs."""

    @staticmethod
    def forward(ctx: Any, ranks: Communicator, x: Any) -> Any:
        ctx.ranks = ranks
        return x.view_as(x)

    @staticmethod
    @once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, grad: Any) -> tuple[Any, ...]:
        return None, ctx.ranks.all_reduce(grad)


class _ParallelLinear(torch.nn.Module):  # type: ignore[misc]
    _split_axis: int

    def __init__(self, ranks: Communicator, whole: Any, *, sequence_parallel: bool = False) -> None:
        """Keeps this rank's part of `whole`, a `torch.nn.Linear` that is the same on all ranks."""
        super().__init__()
        self.ranks, self.sequence_parallel = ranks, sequence_parallel
        if whole.weight.shape[self._split_axis] % ranks.size:
            raise InvalidArgumentError(
                f"{type(self).__name__}: weight is {list(whole.weight.shape)}; "
                f"expected {ranks.size} ranks to share axis {self._split_axis}"
            )

        def kept(x: Any, is_split: bool) -> Any:
            part = x.detach().chunk(ranks.size, self._split_axis)[ranks.rank] if is_split else x.detach()
            return torch.nn.Parameter(part.clone(memory_format=torch.contiguous_format), x.requires_grad)

        self.weight = kept(whole.weight, True)
        self.bias = None if whole.bias is None else kept(whole.bias, self._split_axis == 0)


class ColumnParallelLinear(_ParallelLinear):
    """Each rank gives its part of the output features."""

    _split_axis = 0

    def forward(self, x: Any) -> Any:
        if self.sequence_parallel:
            return all_gather_linear(self.ranks, x, self.weight, self.bias)
        return linear(_SharedInput.apply(self.ranks, x), self.weight, self.bias)


class RowParallelLinear(_ParallelLinear):
    """Each rank takes its part of the input features."""

    _split_axis = 1

    def forward(self, x: Any, residual: Any = None) -> Any:
        product = linear_reduce_scatter if self.sequence_parallel else linear_all_reduce
        return product(self.ranks, x, self.weight, self.bias, residual=residual)
