"""Calls an operation that the library builds as a graph."""

from functools import cache
from typing import Any

from warploom import _core
from warploom._dispatch import is_tracing, through_torch
from warploom._frameworks import dtype_name
from warploom.expr import Expr, node_of

# The arguments of `_core.Recipe`. It is a tuple of constants so that torch.compile can follow it.
Spec = tuple[Any, ...]


@cache
def recipe(spec: Spec) -> _core.Recipe:
    return _core.Recipe(*spec)


def run(spec: Spec, arguments: tuple[Any, ...]) -> Any:
    """Gives the one wanted result, or a tuple of them. Expressions give expressions."""
    if type(arguments[0]) is Expr:
        nodes = recipe(spec).formulas([None if argument is None else node_of(argument) for argument in arguments])
        return Expr(nodes[0]) if len(nodes) == 1 else tuple(map(Expr, nodes))
    if is_tracing() or (results := recipe(spec).run(arguments, False)) is None:
        return through_torch(spec, arguments)
    return results


def optional_name(dtype: Any) -> str | None:
    return None if dtype is None else dtype_name(dtype)
