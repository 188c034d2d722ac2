"""Choosing engines and knobs, by hand or by measurement."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from warploom import _core
from warploom._core import Survey


def _on_this_thread() -> AbstractContextManager[Any]:
    """PyTorch would run a backward pass on a thread of its own."""
    torch = sys.modules.get("torch")
    return nullcontext() if torch is None else torch.autograd.set_multithreading_enabled(False)


@contextmanager
def plan_scope(family: str = "", plan: str = "", **limits: int) -> Iterator[None]:
    """Makes this thread's calls of a family, such as "matmul", use a plan, such as "hopper:rows=128,columns=256".

    Args:
        limits: `max_workspace`, `max_shared_bytes` and `max_multiprocessors`. With no family they hold for all.
    """
    scope = _core.PlanScope(family, _core.PlanOptions(plan, **limits))
    try:
        with _on_this_thread():
            yield
    finally:
        scope.close()


def list_plans(calls: Callable[[], Any], plan: str = "", **limits: int) -> list[Survey]:
    """Runs `calls`, and gives each GPU operation's candidates, with their knobs. `plan` may fix an engine and knobs."""
    with _on_this_thread():
        return _core.list_plans(calls, _core.PlanOptions(plan, **limits))


def tune(
    calls: Callable[[], Any], plan: str = "", *, again: bool = False, store: bool = True, **limits: int
) -> list[Survey]:
    """Runs `calls`, and tunes each GPU operation as it comes. Later calls and processes use the winners by themselves.

    Args:
        again: Also tune what the store has.
        store: Keep the results.
    """
    with _on_this_thread():
        return _core.tune(calls, _core.PlanOptions(plan, **limits), again, store)


def use_tuning_store(path: str | os.PathLike[str]) -> None:
    """Reads that file now, and uses it from here on."""
    _core.use_tuning_store(os.fspath(path))
