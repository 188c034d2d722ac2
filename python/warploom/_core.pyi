from collections.abc import Callable, Sequence
from typing import Any

DTYPE_NAMES: tuple[str, ...]

def version() -> str: ...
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
paged_attention: _Operation
merge_attention: _Operation
apply_rope: _Operation
cache_append: _Operation
cache_write: _Operation
cache_gather: _Operation
cache_copy: _Operation
