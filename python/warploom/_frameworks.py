"""What DLPack leaves to each array library: making results, and naming the stream. The bindings read these."""

import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from warploom import _core
from warploom._errors import InvalidArgumentError


class NumPy:
    def __init__(self, module: Any) -> None:
        self.module = module

    def empty(self, like: Any, shape: Sequence[int], dtype: str) -> Any:
        """A new array on the device of `like`."""
        return self.module.empty(shape, dtype)

    def empty_like(self, like: Any) -> Any:
        return self.empty(like, like.shape, like.dtype)

    def stream(self, like: Any) -> int:
        return 0


class CuPy(NumPy):
    def empty(self, like: Any, shape: Sequence[int], dtype: str) -> Any:
        with like.device:
            return super().empty(like, shape, dtype)

    def stream(self, like: Any) -> int:
        return int(self.module.cuda.get_current_stream(like.device.id).ptr)


class Jax(NumPy):
    """JAX shows no stream, so calls use the default stream and wait for it."""

    def empty(self, like: Any, shape: Sequence[int], dtype: str) -> Any:
        return self.module.numpy.zeros(shape, dtype, device=like.device).block_until_ready()

    def finish(self, like: Any) -> None:
        if like.device.platform != "cpu":
            _core.synchronize_default_stream(like.__dlpack_device__()[1])


class Torch:
    def __init__(self, module: Any) -> None:
        self.module = module
        self.empty_like = module.empty_like
        self.plain_types = (module.Tensor, module.nn.Parameter)
        self.grad_enabled = module.is_grad_enabled
        native = module._C
        self.watchers = (native._len_torch_dispatch_stack, native._is_tracing)

    def empty(self, like: Any, shape: Sequence[int], dtype: str) -> Any:
        return like.new_empty(shape, dtype=getattr(self.module, dtype))

    def stream(self, like: Any) -> int:
        return int(self.module.cuda.current_stream(like.device).cuda_stream) if like.is_cuda else 0


_LIBRARIES = (("torch", "Tensor", Torch), ("numpy", "ndarray", NumPy), ("cupy", "ndarray", CuPy), ("jax", "Array", Jax))


def framework_of(array: object) -> NumPy | Torch | None:
    """Imports nothing: the library of an array that exists is already loaded."""
    for library, base, adapter in _LIBRARIES:
        if (module := sys.modules.get(library)) and isinstance(array, getattr(module, base)):
            return adapter(module)
    return None


def dtype_name(dtype: Any) -> str:
    """Such as "bfloat16", for a type of any library."""
    return str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")


def allocate_bytes(shape: Sequence[int], dtype: Any, device: Any) -> Any:
    """From the library that `dtype` belongs to."""
    if type(dtype).__module__ == "torch":
        torch = sys.modules["torch"]
        return torch.empty(shape, dtype=torch.uint8, device=device)
    kind, _, index = str(device).partition(":")
    if kind == "cpu":
        return import_module("numpy").empty(shape, "uint8")
    if kind != "cuda":
        raise InvalidArgumentError(f"device is {device!r}; expected 'cpu', 'cuda' or 'cuda:N'")
    cupy = import_module("cupy")
    with cupy.cuda.Device(int(index) if index else None):
        return cupy.empty(shape, "uint8")
