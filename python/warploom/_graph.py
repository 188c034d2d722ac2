"""Graphs of expressions, fused into few kernels."""

import hashlib
import itertools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from warploom import _core
from warploom._dispatch import is_tracing, through_torch
from warploom._errors import InvalidArgumentError
from warploom._frameworks import dtype_name
from warploom.expr import Expr, Kind, Operand, node_of

# PyTorch's operators can refer to a plan only by text.
PLANS: "weakref.WeakValueDictionary[str, GraphPlan]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


class GraphPlan:
    """A compiled graph. Call it with the inputs, by position or by name. It gives the output, or a tuple of them.

    Arrays may have any strides. With PyTorch it is differentiable, and traces under `torch.compile`.
    """

    def __init__(self, graph: _core.Graph, plan: _core.GraphPlan, batch_invariant: bool) -> None:
        self._graph, self._plan, self._batch_invariant = graph, plan, batch_invariant
        self._names = tuple(port.name for port in plan.inputs)
        # torch.compile keeps code on disk, where a number alone could mean another process's graph.
        ports = [(port.name, port.dtype, port.size_formulas) for port in plan.inputs + plan.outputs]
        content = repr([ports, [str(value) for value in graph.outputs.values()]])
        self._key = f"{next(_numbers)}_{hashlib.sha256(content.encode()).hexdigest()[:32]}"
        PLANS[self._key] = self

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        if named or len(inputs) != len(self._names):
            rest = self._names[len(inputs) :]
            if len(inputs) > len(self._names) or sorted(named) != sorted(rest):
                got = f"{len(inputs)} inputs by position and {list(named)} by name"
                raise InvalidArgumentError(f"graph: it got {got}; expected {list(self._names)}")
            inputs = (*inputs, *(named[name] for name in rest))
        if is_tracing() or (results := self._plan.run(inputs, False)) is None:
            return through_torch(self._key, inputs)
        return results

    def explain(self) -> str:
        """The kernels that row-major arrays get, one to a line."""
        return self._plan.explain()

    def graphviz(self) -> str:
        """The same as a drawing, for Graphviz's `dot`."""
        return self._plan.graphviz()


class Graph:
    """Named inputs, and outputs that are expressions over them. Norms, softmax and `quantize` take expressions too.

    graph = Graph()
    x, bias = graph.input("x", "bfloat16", [None, 4096]), graph.input("bias", "bfloat16", [4096])
    graph.output("y", gelu(x + bias))
    y = graph.compile()(x=x_array, bias=bias_array)
    """

    def __init__(self) -> None:
        self._graph = _core.Graph()

    def input(self, name: str, dtype: Any, shape: Sequence[int | None]) -> Expr:
        """A size of None is dynamic. It never broadcasts, even when it turns out to be one."""
        return Expr(self._graph.input(name, dtype_name(dtype), [-1 if size is None else size for size in shape]))

    def scalar(self, name: str, kind: Kind = float) -> Expr:
        """A number that is given at each call. One that is written into an expression is compiled in."""
        return Expr(self._graph.scalar(name, kind.__name__))

    def output(self, name: str, value: Operand) -> None:
        self._graph.output(name, node_of(value))

    def compile(
        self,
        *,
        batch_invariant: bool = False,
        lazy: bool = False,
        target: int = 0,
        config: Mapping[str, int] | None = None,
    ) -> GraphPlan:
        """Fuses the graph, and compiles the kernels for row-major arrays of any allowed size.

        Args:
            batch_invariant: Give a row's results the same bits whatever the number of rows.
            lazy: Compile each kernel only when a call needs it.
            target: The architecture to compile for, such as 90. By default that of the first GPU, if there is one.
            config: Overrides the knobs of every fused kernel.
        """
        plan = self._graph.compile("graph", batch_invariant, lazy, target, dict(config or {}))
        return GraphPlan(_core.Graph(self._graph), plan, batch_invariant)
