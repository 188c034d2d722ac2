"""Transformer kernels for NVIDIA GPUs, on PyTorch, CuPy, JAX and NumPy arrays."""

import os.path
import sys

from warploom import _core
from warploom._attention import attention, merge_attention
from warploom._core import gpu_count, take_index_error
from warploom._errors import Error, InvalidArgumentError, UnavailableError
from warploom._kv_cache import KVCache
from warploom._paged_attention import paged_attention
from warploom._rope import Rope, apply_rope

__all__ = [
    "Error",
    "InvalidArgumentError",
    "KVCache",
    "Rope",
    "UnavailableError",
    "apply_rope",
    "attention",
    "gpu_count",
    "merge_attention",
    "paged_attention",
    "take_index_error",
]
__version__: str = _core.version()


def _offer_nvidia_wheels() -> None:
    # CUDA 13's wheels share one folder; CUDA 12's have one each.
    for root in filter(None, sys.path):
        for folder in ("cu13", "cuda_nvrtc"):
            if os.path.isdir(libraries := os.path.join(root, "nvidia", folder, "lib")):
                _core.add_library_directory(libraries)


_offer_nvidia_wheels()
