from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import Any

DTYPE_NAMES: tuple[str, ...]

def version() -> str: ...
def load_bundle(path: str | PathLike[str]) -> int: ...
def forbid_compiling(forbidden: bool = True) -> None: ...
def gpu_count() -> int:
    """How many NVIDIA GPUs this process sees; zero if there is no driver."""

def take_index_error(gpu: int | None) -> bool:
    """Whether a finished operation on that GPU (None: the CPU) met a bad index or length since the last call."""

def add_library_directory(directory: str, /) -> None: ...
def synchronize_default_stream(gpu: int, /) -> None: ...
def run_command(arguments: Sequence[str], /) -> int: ...
def cache_layout(
    page_size: int, kv_heads: int, head_dim: int, dtype: str, format: str | None, value_dim: int, values_in_keys: bool
) -> tuple[list[int], int]: ...

# An operation takes its arguments, and whether they have been through PyTorch's dispatcher. It gives None if they must.
_Operation = Callable[[tuple[Any, ...], bool], Any]
attention: _Operation
attention_backward: _Operation
interleaved_attention: _Operation
block_mask: _Operation
paged_attention: _Operation
merge_attention: _Operation
apply_rope: _Operation
cache_append: _Operation
cache_write: _Operation
cache_gather: _Operation
cache_copy: _Operation
sparsify: _Operation
sparse_linear: _Operation

# The functions over nodes, by name; see expr.py.
functions: Any

class Node:
    def __init__(self, value: float, /) -> None: ...
    @staticmethod
    def variable(name: str, kind: str, /) -> Node: ...
    @property
    def dtype(self) -> str: ...
    @property
    def shape(self) -> list[int]: ...
    def is_same(self, other: Node, /) -> bool: ...
    def evaluate(self, variables: Mapping[str, float], /) -> float: ...

def lookup(number: int, dtype: str, rank: int, indices: Sequence[Node], /) -> Node: ...
def score_rule(formula: Node, /) -> tuple[str, list[int]]: ...
def mask_rule(formula: Node, /) -> tuple[str, list[int]]: ...
def score_rule_arrays(key: str, /) -> int: ...

class Port:
    name: str
    dtype: str
    is_scalar: bool
    size_formulas: list[str]
    def is_like(self, other: Port, /) -> bool: ...

class GraphPlan:
    inputs: list[Port]
    outputs: list[Port]
    run: _Operation
    graph: Graph
    batch_invariant: bool
    def save(self, targets: Sequence[int] | None, largest: int, /) -> bytes: ...
    @staticmethod
    def load(saved: bytes, /) -> GraphPlan: ...
    def explain(self) -> str: ...
    def graphviz(self) -> str: ...

class Graph:
    outputs: dict[str, Node]
    def save(self) -> bytes: ...
    @staticmethod
    def load(saved: bytes, /) -> Graph: ...
    def key(self) -> str: ...
    def input(self, name: str, dtype: str, shape: Sequence[int], /) -> Node: ...
    def scalar(self, name: str, kind: str, /) -> Node: ...
    def output(self, name: str, value: Node, /) -> None: ...
    def compile(
        self, name: str, batch_invariant: bool, lazy: bool, target: int, config: Mapping[str, int], /
    ) -> GraphPlan: ...
    def differentiable_outputs(self, wrt: Sequence[str], /) -> list[str]: ...
    def for_training(self, wrt: Sequence[str], /) -> Graph: ...
    def backward(self, wrt: Sequence[str], seeded: Sequence[str], prefix: str, /) -> Graph: ...

class Recipe:
    run: _Operation
    def __init__(
        self,
        operation: str,
        parameters: Sequence[str],
        wanted: Sequence[str],
        dtype: str | None,
        variant: int,
        flag: bool,
        batch_invariant: bool,
        quantization: tuple[Any, ...] | None,
        product: tuple[Any, ...] | None,
        spatial: tuple[Any, ...] | None,
        /,
    ) -> None: ...
    def run_many(self, calls: Sequence[tuple[Any, ...]], /) -> list[Any] | None: ...
    def formulas(self, arguments: Sequence[Node | None], /) -> list[Node]: ...
    def graph(self, kinds: Sequence[tuple[str, Sequence[int]] | None], /) -> Graph: ...

class Knob:
    name: str
    value: int
    low: int
    high: int
    step: int

class Candidate:
    plan: str
    knobs: list[Knob]
    workspace_size: int
    microseconds: float
    rejection: str

class Survey:
    operation: str
    rows: int
    sizes: list[int]
    untuned: Candidate
    candidates: list[Candidate]
    from_store: bool

class PlanOptions:
    def __init__(
        self, plan: str, max_workspace: int = ..., max_shared_bytes: int = 0, max_multiprocessors: int = 0
    ) -> None: ...

class Communicator:
    @staticmethod
    def new_id() -> bytes: ...
    @staticmethod
    def on_gpu(id: bytes, rank: int, size: int, gpu: int, options: tuple[Any, ...], /) -> Communicator: ...
    @staticmethod
    def on_cpu(start: Any, compare: Any, rank: int, size: int, options: tuple[Any, ...], /) -> Communicator: ...
    def synchronize(self) -> None: ...

class PlanScope:
    def __init__(self, family: str, options: PlanOptions, /) -> None: ...
    def close(self) -> None: ...

def list_plans(calls: Callable[[], Any], limits: PlanOptions, /) -> list[Survey]: ...
def tune(calls: Callable[[], Any], limits: PlanOptions, again: bool, store: bool, /) -> list[Survey]: ...
def tuning_store() -> str:
    """The file that `tune` writes and all calls read."""

def use_tuning_store(path: str, /) -> None: ...
