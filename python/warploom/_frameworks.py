"""What DLPack leaves to each array library: making results, and naming the stream."""

import sys
from typing import Any

from warploom import _core


class Framework:
    """NumPy's way, and the base of the others."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.empty_like = module.empty_like

    def empty(self, like: Any, shape: tuple[int, ...], dtype: str | None = None) -> Any:
        """A new array on the device of `like`, by default of its type."""
        return self.module.empty(shape, dtype or like.dtype)

    def stream(self, like: Any) -> int:
        return 0

    def finish(self, like: Any) -> None:
        """Makes the results safe for the library to use."""

    def statistics_type(self, like: Any) -> str:
        return "float64" if like.dtype.itemsize == 8 else "float32"


class Torch(Framework):
    def empty(self, like: Any, shape: tuple[int, ...], dtype: str | None = None) -> Any:
        return like.new_empty(shape, dtype=getattr(self.module, dtype) if dtype else None)

    def stream(self, like: Any) -> int:
        return int(self.module.cuda.current_stream(like.device).cuda_stream) if like.is_cuda else 0


class CuPy(Framework):
    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.empty_like = lambda like: self.empty(like, like.shape)

    def empty(self, like: Any, shape: tuple[int, ...], dtype: str | None = None) -> Any:
        with like.device:
            return super().empty(like, shape, dtype)

    def stream(self, like: Any) -> int:
        return int(self.module.cuda.get_current_stream(like.device.id).ptr)


class Jax(Framework):
    """JAX shows no stream, so calls use the default stream and wait for it."""

    def __init__(self, module: Any) -> None:
        super().__init__(module.numpy)
        self.empty_like = lambda like: self.empty(like, like.shape)

    def empty(self, like: Any, shape: tuple[int, ...], dtype: str | None = None) -> Any:
        return self.module.zeros(shape, dtype or like.dtype, device=like.device).block_until_ready()

    def finish(self, like: Any) -> None:
        if like.device.platform != "cpu":
            _core.synchronize_default_stream(like.__dlpack_device__()[1])


_LIBRARIES = (("torch", "Tensor", Torch), ("numpy", "ndarray", Framework), ("cupy", "ndarray", CuPy), ("jax", "Array", Jax))
_by_type: dict[type, Framework] = {}


def framework_of(operation: str, name: str, array: object) -> Framework:
    """Imports nothing: the library of an array that exists is already loaded."""
    if framework := _by_type.get(type(array)):
        return framework
    for library, base, adapter in _LIBRARIES:
        if (module := sys.modules.get(library)) and isinstance(array, getattr(module, base)):
            return _by_type.setdefault(type(array), adapter(module))
    raise TypeError(f"{operation}: {name} is of type {type(array).__name__}; expected a PyTorch, CuPy, JAX or NumPy array")


def needs_dispatcher(arrays: tuple[Any, ...]) -> bool:
    """Whether PyTorch has to see this call as an operator. That costs 10 us or more, so plain eager calls avoid it."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(arrays[0], torch.Tensor):
        return False
    native = torch._C
    if (
        torch.compiler.is_compiling()
        or native._len_torch_dispatch_stack()
        or native._are_functorch_transforms_active()
        or native._is_tracing()
    ):
        return True
    plain = (torch.Tensor, torch.nn.Parameter)
    for array in arrays:
        if type(array) in plain:
            if (array.requires_grad and native.is_grad_enabled()) or array.is_neg():
                return True
        elif array is not None and isinstance(array, torch.Tensor):
            return True
    return bool(arrays[0].is_meta)
