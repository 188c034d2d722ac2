"""Transformer kernels for NVIDIA GPUs, on PyTorch, CuPy, JAX and NumPy arrays."""

import os.path
import sys

from warploom import _core, expr
from warploom._accelerate import accelerate, paged_cache
from warploom._activation import activate, activate_backward, gelu, relu, silu
from warploom._attention import attention, attention_backward, fp8_attention, merge_attention
from warploom._batch_norm import batch_norm, batch_norm_finalize
from warploom._conv import avg_pool, causal_conv1d, causal_conv1d_update, conv, max_pool, resample
from warploom._core import forbid_compiling, gpu_count, load_bundle, take_index_error, tuning_store
from warploom._drop_in import (
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
    scaled_dot_product_attention,
)
from warploom._encoder import qkv_attention
from warploom._errors import Error, InvalidArgumentError, UnavailableError
from warploom._graph import Graph, GraphPlan
from warploom._kv_cache import KVCache
from warploom._matmul import grouped_linear, grouped_weight_gradient, linear, matmul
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
from warploom._rules import MaskMod, ScoreMod, block_mask
from warploom._softmax import softmax, softmax_backward
from warploom._tuning import list_plans, plan_scope, tune, use_tuning_store
from warploom._weights import ScaledTensor, SparseWeight, import_weight, prune, quantize_weight, sparsify
from warploom.expr import Expr

__all__ = [
    "Error",
    "Expr",
    "Graph",
    "GraphPlan",
    "InvalidArgumentError",
    "KVCache",
    "MaskMod",
    "Quantization",
    "QuantizedTensor",
    "Rope",
    "ScaledTensor",
    "ScoreMod",
    "SparseWeight",
    "UnavailableError",
    "accelerate",
    "activate",
    "activate_backward",
    "apply_rope",
    "attention",
    "attention_backward",
    "avg_pool",
    "batch_norm",
    "batch_norm_finalize",
    "block_mask",
    "causal_conv1d",
    "causal_conv1d_update",
    "conv",
    "dequantize",
    "expr",
    "flash_attn_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "forbid_compiling",
    "fp8_attention",
    "gelu",
    "gpu_count",
    "grouped_linear",
    "grouped_weight_gradient",
    "hadamard_rotate",
    "import_weight",
    "layer_norm",
    "linear",
    "list_plans",
    "load_bundle",
    "matmul",
    "max_pool",
    "merge_attention",
    "norm_backward",
    "paged_attention",
    "paged_cache",
    "plan_scope",
    "prune",
    "qkv_attention",
    "quantize",
    "quantize_many",
    "quantize_weight",
    "relu",
    "resample",
    "rms_norm",
    "scaled_dot_product_attention",
    "silu",
    "softmax",
    "softmax_backward",
    "sparsify",
    "take_index_error",
    "transpose",
    "tune",
    "tuning_store",
    "update_scaling",
    "use_tuning_store",
]
__version__: str = _core.version()


def _offer_nvidia_wheels() -> None:
    # CUDA 13's wheels share one folder; CUDA 12's have one each.
    for root in filter(None, sys.path):
        for folder in ("cu13", "cuda_nvrtc", "cublas", "cusparselt", "nccl"):
            if os.path.isdir(libraries := os.path.join(root, "nvidia", folder, "lib")):
                _core.add_library_directory(libraries)


_offer_nvidia_wheels()
