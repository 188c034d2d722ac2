"""Calls an operation that the library builds as a graph."""

from typing import Any

from warploom import _core
from warploom._dispatch import is_tracing, through_torch
from warploom._frameworks import dtype_name
from warploom.expr import Expr, node_of

# The operation; its parameters and its wanted results, each as words in one string; and then the other arguments of
# `_core.Recipe`, with any product's, and then any sizes of windows, before the quantisation.
# It is a tuple of constants so that torch.compile can follow it, and flat so that it hashes quickly.
Spec = tuple[Any, ...]


class _Recipes(dict[Spec, _core.Recipe]):
    def __missing__(self, spec: Spec) -> _core.Recipe:
        operation, parameters, wanted, dtype, variant, flag, batch_invariant, *more, quantization = spec
        names = parameters.split(), wanted.split(), None if dtype is None else dtype_name(dtype)
        made = _core.Recipe(operation, *names, variant, flag, batch_invariant, quantization, *[*more, None, None][:2])
        return self.setdefault(spec, made)


RECIPES = _Recipes()


def run(spec: Spec, arguments: tuple[Any, ...]) -> Any:
    """Gives the one wanted result, or a tuple of them. Expressions give expressions."""
    if type(arguments[0]) is Expr:
        nodes = RECIPES[spec].formulas([None if argument is None else node_of(argument) for argument in arguments])
        return Expr(nodes[0]) if len(nodes) == 1 else tuple(map(Expr, nodes))
    if is_tracing() or (results := RECIPES[spec].run(arguments, False)) is None:
        return through_torch(spec, arguments)
    return results
