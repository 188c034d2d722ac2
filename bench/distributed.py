"""Times operations across the GPUs of a node: torchrun --nproc-per-node 8 -m bench.distributed

The peer is the same work with PyTorch's own collectives and cuBLAS, one after the other. With one rank, it gives the
cost of cutting a product into chunks.
"""

import argparse
import os
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.nn import functional

import warploom
from bench.timing import randn
from warploom import distributed

Calls = dict[str, Callable[[], Any]]
WIDTH, HIDDEN, PLANNED_RANKS = 8192, 28672, 8  # Llama 70B


def slowest_microseconds(function: Callable[[], Any], calls: int = 10) -> float:
    start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    dist.barrier()
    function()
    start.record()
    for _ in range(calls):
        function()
    stop.record()
    stop.synchronize()
    time = torch.tensor(start.elapsed_time(stop) * 1e3 / calls)
    dist.all_reduce(time, dist.ReduceOp.MAX)
    return float(time)


def cases(ranks: distributed.Communicator, tokens: int) -> Iterator[tuple[str, Calls]]:
    hidden = HIDDEN // (ranks.size if ranks.size > 1 else PLANNED_RANKS)
    x, up, middle, down = (
        randn(tokens // ranks.size, WIDTH),
        randn(2 * hidden, WIDTH),
        randn(tokens, hidden),
        randn(WIDTH, hidden),
    )

    def gather_first() -> Any:
        dist.all_gather_into_tensor(whole := x.new_empty(tokens, WIDTH), x)
        return functional.linear(whole, up)

    def scatter_after() -> Any:
        dist.reduce_scatter_tensor(out := torch.empty_like(x), functional.linear(middle, down))
        return out

    def reduce_after() -> Any:
        dist.all_reduce(out := functional.linear(middle, down))
        return out

    for ours, theirs, factors in (
        (distributed.all_gather_linear, gather_first, (x, up)),
        (distributed.linear_reduce_scatter, scatter_after, (middle, down)),
        (distributed.linear_all_reduce, reduce_after, (middle, down)),
    ):
        alone = partial(warploom.linear, factors[0] if factors[0] is middle else randn(tokens, WIDTH), factors[1])
        yield ours.__name__, {"Warploom": partial(ours, ranks, *factors), "PyTorch": theirs, "our product alone": alone}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--timeline", metavar="PREFIX", help="also record each case, as Chrome traces")
    timeline = parser.parse_args().timeline
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("cpu:gloo,cuda:nccl")
    ranks = distributed.Communicator()
    for tokens in (1024, 8192):
        for name, calls in cases(ranks, tokens):
            rounds = [{peer: slowest_microseconds(call) for peer, call in calls.items()} for _ in range(5)]
            if ranks.rank == 0:
                times = (f"{peer} {statistics.median(one[peer] for one in rounds):,.0f} us" for peer in calls)
                print(f"{name}, {tokens} tokens on {ranks.size} ranks: {', '.join(times)}", flush=True)
            if timeline:
                with torch.profiler.profile() as profile:
                    slowest_microseconds(calls["Warploom"], 2)
                profile.export_chrome_trace(f"{timeline}{name}_{tokens}_rank{ranks.rank}.json")
    ranks.synchronize()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
