from collections.abc import Sequence
from typing import Any

def version() -> str: ...
def gpu_count() -> int:
    """How many NVIDIA GPUs this process sees; zero if there is no driver."""

def take_index_error(gpu: int | None) -> bool:
    """Whether a finished operation on that GPU (None: the CPU) met a bad length or offset since the last call."""

def add_library_directory(directory: str, /) -> None: ...
def synchronize_default_stream(gpu: int, /) -> None: ...
def run_command(arguments: Sequence[str], /) -> int: ...
def attention(
    q: object,
    k: object,
    v: object,
    bias: object,
    mask: object,
    alibi_slopes: object,
    sinks: object,
    q_lengths: object,
    kv_lengths: object,
    cu_seqlens_q: object,
    cu_seqlens_k: object,
    causal: bool,
    scale: float | None,
    window_left: int | None,
    window_right: int | None,
    alignment: str,
    softcap: float | None,
    engine: str,
    return_lse: bool,
    return_max_sum: bool,
    dispatched: bool = False,
) -> list[Any] | None:
    """None if the call has to go through PyTorch's dispatcher."""
