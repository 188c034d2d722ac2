"""Graphs and named operations in PyTorch: one operator for all of them, and one autograd function."""

import ast
from collections.abc import Sequence
from functools import cache, cached_property
from typing import Any

import torch

from warploom import _core
from warploom._frameworks import dtype_name
from warploom._graph import PLANS
from warploom._named import RECIPES, Spec
from warploom._torch_ops import listed

# Names a graph: a plan's key, or a spec with its arguments' kinds; and then each step of differentiation.
Path = tuple[Any, ...]


class Resolved:
    def __init__(
        self, graph: _core.Graph, name: str, batch_invariant: bool, plan: _core.GraphPlan | None = None
    ) -> None:
        self.graph, self.name, self.batch_invariant = graph, name, batch_invariant
        self.plan = plan or graph.compile(name, batch_invariant, True, 0, {})
        self.inputs, self.outputs = ([port.name for port in ports] for ports in (self.plan.inputs, self.plan.outputs))
        self.scalars = {port.name for port in self.plan.inputs if port.is_scalar}

    @cached_property
    def prefix(self) -> str:
        """For the names of its gradients."""
        prefix = "grad_"
        while any(name.startswith(prefix) for name in self.inputs + self.outputs):
            prefix += "_"
        return prefix


@cache
def resolve(path: Path) -> Resolved:
    *earlier, last = path
    if isinstance(last, str):
        return Resolved(PLANS[last]._graph, "graph", PLANS[last]._batch_invariant, PLANS[last]._plan)
    if not earlier:
        spec, kinds = last
        return Resolved(RECIPES[spec].graph(kinds), spec[0], spec[6])
    base, (wrt, seeded) = resolve(tuple(earlier)), last
    graph = base.graph.for_training(wrt) if seeded is None else base.graph.backward(wrt, seeded, base.prefix)
    return Resolved(graph, base.name + " backward" * (seeded is not None), base.batch_invariant)


@cache
def _training(path: Path, wrt: tuple[str, ...]) -> tuple[Path, tuple[str, ...], list[str]]:
    """The forward graph, its differentiable outputs, and the values that its gradients read."""
    training = (*path, (wrt, None))
    seeded = tuple(resolve(training).graph.differentiable_outputs(wrt))
    forward, backward = resolve(training), resolve((*training, (wrt, seeded)))
    return (
        training,
        seeded,
        [name for name in forward.inputs + forward.outputs if name in backward.inputs and name not in forward.scalars],
    )


@cache
def _backward(training: Path, wrt: tuple[str, ...], seeded: tuple[str, ...]) -> tuple[Path, dict[str, int]]:
    """The graph of the gradients, and which of its outputs each is. Equal ones are written once."""
    forward = resolve(training)
    values = forward.graph.backward(wrt, seeded, forward.prefix).outputs
    twins = {
        name: next(other for other in wrt if values[forward.prefix + other].is_same(values[forward.prefix + name]))
        for name in wrt
    }
    distinct = tuple(dict.fromkeys(twins.values()))
    return (*training, (distinct, seeded)), {name: distinct.index(twin) for name, twin in twins.items()}


@cache
def _parsed(text: str) -> Resolved:
    return resolve(ast.literal_eval(text))


def _in_order(graph: Resolved, tensors: Sequence[Any], numbers: Sequence[Any]) -> tuple[Any, ...]:
    sources = iter(tensors), iter(numbers)
    return tuple(next(sources[name in graph.scalars]) for name in graph.inputs)


def _run_operator(path: str, tensors: Sequence[Any], numbers: Sequence[Any]) -> list[Any]:
    return listed(_parsed(path).plan.run(_in_order(_parsed(path), tensors, numbers), True))


def _empty_results(path: str, tensors: Sequence[Any], numbers: Sequence[Any]) -> list[Any]:
    graph = _parsed(path)
    first = next(port for port in graph.plan.inputs if not port.is_scalar)
    # The formulas are the library's own, and hold no text of the user's.
    names = {
        "s": [getattr(x, "shape", None) for x in _in_order(graph, tensors, numbers)],
        "min": torch.sym_min,
        "max": torch.sym_max,
    }
    return [
        torch.empty_like(tensors[0])
        if port.is_like(first)
        else tensors[0].new_empty([eval(size, names) for size in port.size_formulas], dtype=getattr(torch, port.dtype))
        for port in graph.plan.outputs
    ]


_operator = torch.library.custom_op(
    "warploom::graph",
    _run_operator,
    mutates_args=(),
    schema="(str path, Tensor[] tensors, Scalar[] numbers) -> Tensor[]",
)
_operator.register_fake(_empty_results)


def _execute(path: Path, arguments: tuple[Any, ...]) -> list[Any]:
    graph = resolve(path)
    if (results := graph.plan.run(arguments, False)) is not None:
        return listed(results)
    tensors, numbers = (
        [x for name, x in zip(graph.inputs, arguments, strict=True) if (name in graph.scalars) == side]
        for side in (False, True)
    )
    return list(_operator(repr(path), tensors, numbers))


class _Differentiable(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, path: Path, wrt: tuple[str, ...], *arguments: Any) -> tuple[Any, ...]:
        ctx.wrt = wrt
        ctx.training, seeded, ctx.saved_names = _training(path, wrt)
        graph, results = resolve(ctx.training), _execute(ctx.training, arguments)
        values = dict(zip(graph.inputs + graph.outputs, (*arguments, *results), strict=True))
        ctx.save_for_backward(*(values[name] for name in ctx.saved_names))
        ctx.unsaved = {
            name: x if name in graph.scalars else (x.shape, x.dtype, x.device)
            for name, x in zip(graph.inputs, arguments, strict=True)
        }
        ctx.mark_non_differentiable(*(values[name] for name in graph.outputs if name not in seeded))
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        forward = resolve(ctx.training)
        seeded = _training(ctx.training[:-1], ctx.wrt)[1]
        seeds = {
            name: grad for name, grad in zip(forward.outputs, grads, strict=True) if grad is not None and name in seeded
        }
        if not seeds:
            return (None,) * (2 + len(forward.inputs))
        path, places = _backward(ctx.training, ctx.wrt, tuple(seeds))
        values = dict(zip(ctx.saved_names, ctx.saved_tensors, strict=True)) | {
            forward.prefix + name: grad for name, grad in seeds.items()
        }

        def unsaved(name: str) -> Any:
            if name in forward.scalars:
                return ctx.unsaved[name]
            shape, dtype, device = ctx.unsaved[name]  # Only its sizes are read.
            return torch.empty((), dtype=dtype, device=device).expand(shape)

        results = _differentiably(
            path, tuple(values[name] if name in values else unsaved(name) for name in resolve(path).inputs)
        )
        return None, None, *(results[places[name]] if name in places else None for name in forward.inputs)


def _differentiably(path: Path, arguments: tuple[Any, ...]) -> Sequence[Any]:
    graph = resolve(path)
    wrt = tuple(name for name, x in zip(graph.inputs, arguments, strict=True) if getattr(x, "requires_grad", False))
    if wrt and torch.is_grad_enabled():
        results: Sequence[Any] = _Differentiable.apply(path, wrt, *arguments)[: len(graph.outputs)]
        return results
    return _execute(path, arguments)


def _kind(x: Any) -> Any:
    if isinstance(x, torch.Tensor):
        return dtype_name(x.dtype), tuple(1 if size == 1 else 2 for size in x.shape)
    return None if x is None else ("float32", ())


def _constant(x: Any) -> Any:
    """Something that survives as text. With dynamic shapes, an option that is a number may have been made symbolic."""
    if isinstance(x, tuple):
        return tuple(map(_constant, x))
    if isinstance(x, torch.SymFloat | torch.SymInt):
        return float(x) if isinstance(x, torch.SymFloat) else int(x)
    return x if isinstance(x, str | int | float | None) else dtype_name(x)


def call(target: Spec | str, *arguments: Any) -> Any:
    if isinstance(target, str):
        results = _differentiably((target,), arguments)
    else:
        results = _differentiably(
            ((_constant(target), tuple(map(_kind, arguments))),), tuple(x for x in arguments if x is not None)
        )
    return results[0] if len(results) == 1 else tuple(results)


# Dynamo need not read any of this. The tracing after it does, with fake tensors.
torch.compiler.allow_in_graph(call)
