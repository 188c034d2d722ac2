"""Tensor parallelism, context parallelism and batch norm across the ranks of a PyTorch process group."""

from typing import Any

import torch
from torch.autograd.function import once_differentiable

from warploom._activation import Activation, variant_of
from warploom._communicator import Communicator
from warploom._dispatch import autocast
from warploom._errors import InvalidArgumentError
from warploom._parallel_linear import (
    ColumnParallelLinear,
    RowParallelLinear,
    all_gather_linear,
    linear_all_reduce,
    linear_reduce_scatter,
)

__all__ = [
    "ColumnParallelLinear",
    "Communicator",
    "RowParallelLinear",
    "all_gather_linear",
    "batch_norm",
    "causal_share",
    "linear_all_reduce",
    "linear_reduce_scatter",
    "merge_attention",
    "ring_attention",
]


def _statistics(x: Any, *shape: int) -> Any:
    return x.new_empty(shape, dtype=torch.promote_types(x.dtype, torch.float32))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def merge_attention(ranks: Communicator, own: tuple[Any, Any]) -> tuple[Any, Any]:
    """From each rank's output and log-sum-exp over its own keys, as `return_lse` gives them, to those over all keys."""
    if own[0].requires_grad and torch.is_grad_enabled():
        raise InvalidArgumentError("merge_attention: across ranks it gives no gradient; train with ring_attention")
    out, lse = map(torch.empty_like, own)
    ranks._run("merge_attention", out, lse, *own)
    return out, lse


def causal_share(ranks: Communicator, x: Any, dim: int = 1) -> Any:
    """The positions of a whole sequence that this rank holds in a causal `ring_attention`."""
    if x.shape[dim] % (2 * ranks.size):
        raise InvalidArgumentError(
            f"causal_share: x has {x.shape[dim]} positions; expected a multiple of {2 * ranks.size}"
        )
    runs = x.tensor_split(2 * ranks.size, dim)
    return torch.cat([runs[ranks.rank], runs[-1 - ranks.rank]], dim)


class _Ring(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, ranks: Communicator, options: tuple[Any, ...], q: Any, k: Any, v: Any) -> Any:
        out, lse = q.new_empty((*q.shape[:3], v.shape[-1])), _statistics(q, q.shape[0], q.shape[2], q.shape[1])
        ranks._run("ring_attention", out, lse, q, k, v, *options, False)
        ctx.ranks, ctx.options = ranks, options
        ctx.save_for_backward(out, lse, q, k, v)
        return out

    @staticmethod
    @once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, grad: Any) -> tuple[Any, ...]:
        saved, deterministic = ctx.saved_tensors, torch.are_deterministic_algorithms_enabled()
        gradients = [torch.empty_like(x) for x in saved[2:]]
        ctx.ranks._run("ring_attention_backward", *saved, *ctx.options, deterministic, [*gradients, grad.detach()])
        return None, None, *gradients


@torch.compiler.disable  # type: ignore[untyped-decorator]
def ring_attention(
    ranks: Communicator,
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool = False,
    scale: float | None = None,
    softcap: float | None = None,
) -> Any:
    """Self-attention over a sequence that is split between the ranks: if `causal`, as `causal_share` splits it."""
    if q.ndim != 4:
        raise InvalidArgumentError(f"ring_attention: q is {list(q.shape)}; expected [batch, position, head, channel]")
    return _Ring.apply(ranks, (causal, scale, softcap), *autocast(q, k, v))


class _BatchNorm(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, ranks: Communicator, options: tuple[Any, ...], *tensors: Any) -> Any:
        (x, weight, bias, residual), (*running, eps, momentum, variant) = tensors, options
        mean, rstd = _statistics(x, 2, x.shape[1])
        ctx.ranks, ctx.variant = ranks, variant
        ctx.save_for_backward(*tensors, mean, rstd)
        return ranks._run(
            "batch_norm", torch.empty_like(x), x, weight, bias, *running, eps, momentum, residual, variant, mean, rstd
        )

    @staticmethod
    @once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, grad: Any) -> tuple[Any, ...]:
        x, weight, bias, residual, *statistics = saved = ctx.saved_tensors
        gradients = [
            torch.empty_like(own) if needed else None
            for own, needed in zip(saved, ctx.needs_input_grad[2:], strict=False)
        ]
        options = weight, bias, None, None, 0.0, 0.0, residual, ctx.variant, *statistics
        ctx.ranks._run("batch_norm_backward", grad, x, *options, *gradients)
        return None, None, *gradients


@torch.compiler.disable  # type: ignore[untyped-decorator]
def batch_norm(
    ranks: Communicator,
    x: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    residual: Any = None,
    activation: Activation | None = None,
) -> Any:
    """`warploom.batch_norm` in training, with the statistics of all ranks. Their batches may differ in size.

    The gradients of the weight and the bias are this rank's share, as data parallelism expects.
    """
    if x.ndim < 2:
        raise InvalidArgumentError(f"batch_norm: x is {list(x.shape)}; expected a batch and channels")
    options = running_mean, running_var, eps, momentum, variant_of(activation)
    return _BatchNorm.apply(ranks, options, x, weight, bias, residual)
