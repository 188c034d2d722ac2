"""Sends a call straight to the library, or through PyTorch's dispatcher when PyTorch has to see it."""

import sys
from typing import Any, TypeVar

from warploom import _core

Array = TypeVar("Array")


def call(name: str, arguments: tuple[Any, ...]) -> Any:
    """`arguments` follow the operator's schema in _torch_ops.py."""
    torch = sys.modules.get("torch")
    compiling = torch is not None and torch.compiler.is_dynamo_compiling()
    if compiling or (results := getattr(_core, name)(arguments, False)) is None:
        from warploom import _torch_ops

        return getattr(_torch_ops, name)(*arguments)
    return results
