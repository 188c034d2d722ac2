"""Times several functions on the same inputs, under the same conditions."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

Function = Callable[..., Any]
ROTATION_BYTES = 200e6  # Four times an H100's L2.
ROUNDS = 7
LAUNCH_CYCLES = 1_000_000


def randn(*shape: int, dtype: Any = torch.bfloat16) -> Any:
    return torch.randn(*shape, device="cuda", dtype=dtype)


def with_backward(function: Function) -> Function:
    def run(*arguments: Any) -> Any:
        *inputs, grad = arguments
        # Fresh leaves belong to the stream that is being captured.
        leaves = [x.detach().requires_grad_() for x in inputs]
        return torch.autograd.grad(function(*leaves), leaves, grad)

    return run


def capture(function: Function, inputs: Sequence[Sequence[Any]], calls: int) -> tuple[Any, list[Any]]:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(2):
            function(*inputs[0])
    with torch.cuda.graph(graph, stream=stream):
        # The results stay alive, so that outputs rotate too.
        results = [function(*inputs[i % len(inputs)]) for i in range(calls)]
    return graph, results


def replay_microseconds(graph: Any, calls: int) -> float:
    # The card slows within tens of milliseconds of heavy work. Resting for as long as the burst lasted keeps one
    # function's heat from being charged to the next.
    start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    # The GPU is kept busy while the graph is queued, or the host's time to launch it would count too.
    torch.cuda._sleep(LAUNCH_CYCLES)
    start.record()
    graph.replay()
    stop.record()
    stop.synchronize()
    milliseconds = float(start.elapsed_time(stop))
    time.sleep(max(0.01, milliseconds / 1e3))
    return milliseconds * 1e3 / calls


def first_result(calls: Sequence[Any]) -> Any:
    return (calls[0][0] if isinstance(calls[0], tuple) else calls[0]).float()


def time_together(
    functions: Mapping[str, Function],
    make_inputs: Callable[[], Sequence[Any]],
    nbytes: float,
    tolerance: float | None = 2e-2,
) -> dict[str, float]:
    """Median microseconds a call, from CUDA graphs replayed in turn on inputs that rotate out of L2.

    Unless `tolerance` is None, each function's result must agree with the first's.
    """
    inputs = [make_inputs() for _ in range(min(64, max(2, math.ceil(ROTATION_BYTES / nbytes))))]
    calls = max(len(inputs), 6)
    graphs = {name: capture(function, inputs, calls) for name, function in functions.items()}
    samples: dict[str, list[float]] = {name: [] for name in graphs}
    for _ in range(1 + ROUNDS):
        for name, (graph, _results) in graphs.items():
            samples[name].append(replay_microseconds(graph, calls))

    first, *others = graphs
    expected = first_result(graphs[first][1])
    for name in others if tolerance is not None else ():
        error = float((first_result(graphs[name][1]) - expected).norm() / expected.norm())
        if not error <= (tolerance or 0):
            raise AssertionError(f"{name} and {first} differ by {error:.3g}")
    return {name: round(statistics.median(times[1:]), 2) for name, times in samples.items()}


def host_microseconds(function: Function, arguments: Sequence[Any], repeats: int = 1) -> float:
    """Wall-clock time to queue a call."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        function(*arguments)
    return round((time.perf_counter() - start) / repeats * 1e6, 2)
