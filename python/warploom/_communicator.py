"""The ranks of a PyTorch process group, as Warploom's operations across ranks take them."""

import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
import torch.distributed as dist

from warploom import _core
from warploom._errors import InvalidArgumentError

_EXCHANGE, _ALL_GATHER, _REDUCE_SCATTER, _SUM, _MAX = range(5)
Beside = Callable[[], object] | None


def _memory(address: int, nbytes: int) -> Any:
    return torch.frombuffer((ctypes.c_char * nbytes).from_address(address), dtype=torch.uint8)


def _start_on_cpu(group: Any, transfers: list[tuple[Any, ...]]) -> Callable[[], None]:
    works = []
    for kind, out_address, out_bytes, in_address, in_bytes, dtype, to, source in transfers:
        if in_bytes == 0:
            continue
        out, x = _memory(out_address, out_bytes), _memory(in_address, in_bytes)
        if kind == _EXCHANGE:
            works += [dist.isend(x, group=group, group_dst=to), dist.irecv(out, group=group, group_src=source)]
        elif kind == _ALL_GATHER:
            works.append(dist.all_gather_into_tensor(out, x.clone(), group, async_op=True))
        else:
            out, x = out.view(getattr(torch, dtype)), x.view(getattr(torch, dtype))
            if kind == _REDUCE_SCATTER:
                works.append(dist.reduce_scatter_tensor(out, x, group=group, async_op=True))
            else:
                op = dist.ReduceOp.SUM if kind == _SUM else dist.ReduceOp.MAX
                works.append(dist.all_reduce(out.copy_(x), op, group, async_op=True))

    def wait() -> None:
        for work in works:
            work.wait()

    return wait


def _from_all(group: Any, own: Any) -> list[Any]:
    values = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, own, group)
    return values


class Communicator:
    """Every rank of `group` makes one, and then makes the same calls in the same order.

    Args:
        device: By default the current GPU, or with none the CPU. GPUs get NCCL communicators of their own, whatever the
            group's backend is. On the CPU the group moves the data, under its own timeout.
        timeout: Seconds that NCCL may wait for another rank. After that, every call raises `warploom.Error`.
        multiprocessors: For NCCL. Kernels that run beside a transfer leave them free.
        chunks: Of `linear_all_reduce`.
        compares_every_call: Otherwise, ranks compare their shapes only when they first meet them.
    """

    def __init__(
        self,
        group: Any = None,
        device: Any = None,
        *,
        timeout: float = 300,
        multiprocessors: int = 16,
        chunks: int = 4,
        compares_every_call: bool = False,
    ) -> None:
        self.rank: int = dist.get_rank(group)
        self.size: int = dist.get_world_size(group)
        self.device = torch.empty(
            0, device=("cuda" if torch.cuda.is_available() else "cpu") if device is None else device
        ).device
        options = timeout, multiprocessors, chunks, compares_every_call
        if self.device.type == "cuda":
            with torch.cuda.device(self.device):
                shared = _from_all(group, _core.Communicator.new_id() if self.rank == 0 else None)[0]
            self._ranks = _core.Communicator.on_gpu(shared, self.rank, self.size, self.device.index, options)
        else:
            transport = partial(_start_on_cpu, group), partial(_from_all, group)
            self._ranks = _core.Communicator.on_cpu(*transport, self.rank, self.size, options)

    def __deepcopy__(self, _memo: Any) -> "Communicator":
        return self

    def _run(self, name: str, *arguments: Any) -> Any:
        getattr(self._ranks, name)(tuple(x.detach() if isinstance(x, torch.Tensor) else x for x in arguments))
        return arguments[0]

    def _collective(self, op: str, shape: Any, x: Any, beside: Beside) -> Any:
        if x.requires_grad and torch.is_grad_enabled():
            raise InvalidArgumentError(f"{op}: x needs a gradient, which this does not give; detach it")
        return self._run("collective", x.new_empty(shape), x.contiguous(), op, beside)

    def _share(self, operation: str, x: Any) -> int:
        if x.ndim == 0 or x.shape[0] % self.size:
            raise InvalidArgumentError(
                f"{operation}: x is {list(x.shape)}; expected a first axis that {self.size} ranks can share"
            )
        return int(x.shape[0] // self.size)

    def all_gather(self, x: Any, beside: Beside = None) -> Any:
        """Joins along the first axis. The work that `beside` queues runs at the same time, and must not change `x`."""
        x = torch.atleast_1d(x)
        return self._collective("all_gather", (len(x) * self.size, *x.shape[1:]), x, beside)

    def reduce_scatter(self, x: Any, beside: Beside = None) -> Any:
        """This rank's part of the first axis of the sum."""
        return self._collective("reduce_scatter", (self._share("reduce_scatter", x), *x.shape[1:]), x, beside)

    def all_reduce(self, x: Any, op: Literal["sum", "max"] = "sum", beside: Beside = None) -> Any:
        if op not in ("sum", "max"):
            raise InvalidArgumentError(f"all_reduce: op is {op!r}; expected 'sum' or 'max'")
        return self._collective(op, x.shape, x, beside)

    def synchronize(self) -> None:
        """Waits for all transfers, and raises if one has failed. Call it before you save results."""
        self._ranks.synchronize()
