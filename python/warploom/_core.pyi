from collections.abc import Sequence

from warploom._frameworks import Framework

def version() -> str: ...
def gpu_count() -> int:
    """How many NVIDIA GPUs this process sees; zero if there is no driver."""

def take_index_error(gpu: int | None) -> bool:
    """Whether a finished operation on that GPU (None: the CPU) met a bad length or offset since the last call."""

def add_library_directory(directory: str, /) -> None: ...
def synchronize_default_stream(gpu: int, /) -> None: ...
def run_command(arguments: Sequence[str], /) -> int: ...
def attention(
    framework: Framework,
    out: object,
    lse: object,
    row_max: object,
    row_sum: object,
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
) -> None: ...
