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

    def __init__(self, plan: _core.GraphPlan) -> None:
        self._graph, self._plan, self._batch_invariant = plan.graph, plan, plan.batch_invariant
        self._names = tuple(port.name for port in plan.inputs)
        # torch.compile keeps code on disk, where a number alone could mean another process's graph.
        ports = [(port.name, port.dtype, port.size_formulas) for port in plan.inputs + plan.outputs]
        content = repr([ports, [str(value) for value in self._graph.outputs.values()]])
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

    def save(self, targets: Sequence[int] | None = None, largest: int = 8192) -> bytes:
        """The graph, its options, and the kernels for row-major arrays whose dynamic sizes go up to `largest`.

        Args:
            targets: Architectures, such as 90. By default the `target` it was compiled for, or this machine's GPUs.
        """
        return self._plan.save(targets, largest)

    @staticmethod
    def load(saved: bytes) -> "GraphPlan":
        """Needs no NVRTC for the saved kernels. They are code: load only what you trust."""
        return GraphPlan(_core.GraphPlan.load(bytes(memoryview(saved))))

    def __reduce__(self) -> tuple[Any, ...]:
        return GraphPlan.load, (self.save(targets=[]),)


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
        return GraphPlan(self._graph.compile("graph", batch_invariant, lazy, target, dict(config or {})))

    def save(self) -> bytes:
        """Bytes that this release and every later one can load."""
        return self._graph.save()

    @staticmethod
    def load(saved: bytes) -> "Graph":
        """Also reads the graph of a saved plan."""
        graph = Graph()
        graph._graph = _core.Graph.load(bytes(memoryview(saved)))
        return graph

    def key(self) -> str:
        """Equal for graphs that were built by the same calls, in any process."""
        return self._graph.key()
