"""Transformer kernels for NVIDIA GPUs, on PyTorch, CuPy, JAX and NumPy arrays."""

import os.path
import sys

from warploom import _core
from warploom._attention import attention
from warploom._core import gpu_count, take_index_error
from warploom._errors import Error, InvalidArgumentError, UnavailableError

__all__ = ["Error", "InvalidArgumentError", "UnavailableError", "attention", "gpu_count", "take_index_error"]
__version__: str = _core.version()


def _offer_nvidia_wheels() -> None:
    # CUDA 13's wheels share one folder; CUDA 12's have one each.
    for root in filter(None, sys.path):
        for folder in ("cu13", "cuda_nvrtc"):
            if os.path.isdir(libraries := os.path.join(root, "nvidia", folder, "lib")):
                _core.add_library_directory(libraries)


_offer_nvidia_wheels()
