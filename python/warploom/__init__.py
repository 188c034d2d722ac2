"""Transformer kernels for NVIDIA GPUs, on PyTorch, CuPy, JAX and NumPy arrays."""

import os.path
import sys

from warploom import _core, expr
from warploom._activation import activate, activate_backward, gelu, relu, silu
from warploom._attention import attention, merge_attention
from warploom._core import gpu_count, take_index_error
from warploom._errors import Error, InvalidArgumentError, UnavailableError
from warploom._graph import Graph, GraphPlan
from warploom._kv_cache import KVCache
from warploom._norm import layer_norm, norm_backward, rms_norm
from warploom._paged_attention import paged_attention
from warploom._quantize import (
    Quantization,
    QuantizedTensor,
    dequantize,
    hadamard_rotate,
    quantize,
    quantize_many,
    transpose,
    update_scaling,
)
from warploom._rope import Rope, apply_rope
from warploom._softmax import softmax, softmax_backward
from warploom.expr import Expr

__all__ = [
    "Error",
    "Expr",
    "Graph",
    "GraphPlan",
    "InvalidArgumentError",
    "KVCache",
    "Quantization",
    "QuantizedTensor",
    "Rope",
    "UnavailableError",
    "activate",
    "activate_backward",
    "apply_rope",
    "attention",
    "dequantize",
    "expr",
    "gelu",
    "gpu_count",
    "hadamard_rotate",
    "layer_norm",
    "merge_attention",
    "norm_backward",
    "paged_attention",
    "quantize",
    "quantize_many",
    "relu",
    "rms_norm",
    "silu",
    "softmax",
    "softmax_backward",
    "take_index_error",
    "transpose",
    "update_scaling",
]
__version__: str = _core.version()


def _offer_nvidia_wheels() -> None:
    # CUDA 13's wheels share one folder; CUDA 12's have one each.
    for root in filter(None, sys.path):
        for folder in ("cu13", "cuda_nvrtc"):
            if os.path.isdir(libraries := os.path.join(root, "nvidia", folder, "lib")):
                _core.add_library_directory(libraries)


_offer_nvidia_wheels()
