"""Sends a call straight to the library, or through PyTorch's dispatcher when PyTorch has to see it."""

import sys
from typing import Any, TypeVar

from warploom import _core

Array = TypeVar("Array")


def is_tracing() -> bool:
    """Whether torch.compile is reading this code, and so cannot follow it into the library."""
    torch = sys.modules.get("torch")
    return torch is not None and torch.compiler.is_dynamo_compiling()


def autocast(*arrays: Any) -> tuple[Any, ...]:
    torch = sys.modules.get("torch")
    if torch is None or not torch._C._is_any_autocast_enabled():
        return arrays

    def lowered(x: Any) -> Any:
        if not isinstance(x, torch.Tensor) or x.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            return x
        return x.to(torch.get_autocast_dtype(x.device.type)) if torch.is_autocast_enabled(x.device.type) else x

    return tuple(lowered(x) for x in arrays)


def call(name: str, arguments: tuple[Any, ...]) -> Any:
    """`arguments` follow the operator's schema in _torch_ops.py or _torch_attention.py."""
    if is_tracing() or (results := getattr(_core, name)(arguments, False)) is None:
        from warploom import _torch_attention, _torch_ops

        return getattr(_torch_attention if name.startswith("attention") else _torch_ops, name)(*arguments)
    return results


def through_torch(target: Any, arguments: tuple[Any, ...]) -> Any:
    """Runs a graph, given its plan's key or a named operation's spec."""
    from warploom import _torch_graphs

    return _torch_graphs.call(target, *arguments)
