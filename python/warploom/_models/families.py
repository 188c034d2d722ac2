"""Which modules of which models are replaced."""

from collections import Counter
from dataclasses import replace
from typing import Any

import torch
from transformers import GenerationMixin, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from warploom._accelerate import Options, Report
from warploom._errors import InvalidArgumentError
from warploom._kv_cache import KVCache
from warploom._models import layers
from warploom._models.attention import NAME
from warploom._models.cache import PAGE_SIZE
from warploom._models.decoder import Decoder, Generator, Rotary
from warploom._models.packing import Encoder
from warploom._models.products import Linear, TransposedLinear
from warploom._models.swap import Replacement, original_class, swap

Table = dict[str, type[Replacement]]

_LLAMA: Table = {
    "Model": Decoder,
    "DecoderLayer": layers.DecoderLayer,
    "Attention": layers.Attention,
    "RotaryEmbedding": Rotary,
    "RMSNorm": layers.RmsNorm,
    "MLP": layers.Mlp,
    "Experts": layers.Experts,
}
_BERT: Table = {
    "Encoder": Encoder,
    "Layer": layers.BertLayer,
    "SelfAttention": layers.AnyAttention,
    "CrossAttention": layers.AnyAttention,
}

# By model type: how its classes' names start, and what replaces each by the rest of its name.
FAMILIES: dict[str, tuple[str, Table]] = {
    "llama": ("Llama", _LLAMA),
    "mistral": ("Mistral", _LLAMA),
    "mixtral": ("Mixtral", _LLAMA),
    "qwen2": ("Qwen2", _LLAMA),
    "qwen3": ("Qwen3", _LLAMA),
    "qwen3_moe": ("Qwen3Moe", _LLAMA),
    "gpt2": ("GPT2", {"Model": Decoder, "Attention": layers.AnyAttention, "MLP": layers.Mlp}),
    "bert": ("Bert", _BERT),
    "roberta": ("Roberta", _BERT),
    "xlm-roberta": ("XLMRoberta", _BERT),
    "t5": (
        "T5",
        {
            "Attention": layers.AnyAttention,
            "LayerNorm": layers.RmsNorm,
            "DenseActDense": layers.Mlp,
            "DenseGatedActDense": layers.Mlp,
        },
    ),
    "vit": ("ViT", {"Attention": layers.Attention, "MLP": layers.Mlp}),
    "swin": ("Swin", {"Attention": layers.AnyAttention, "MLP": layers.Mlp}),
}
_ANYWHERE: dict[type[Any], type[Replacement]] = {
    torch.nn.Linear: Linear,
    Conv1D: TransposedLinear,
    torch.nn.LayerNorm: layers.LayerNorm,
}


def _replacement_for(module: Any, family: str) -> type[Replacement] | None:
    kind, (prefix, table) = original_class(module), FAMILIES[family]
    # Offloaded and sharded weights are in place only within hooks, which a fused call would skip.
    if any(type(x) is not torch.nn.Parameter or x.is_meta for x in module.parameters(recurse=False)):
        return None
    found = _ANYWHERE.get(kind)
    if kind.__module__.startswith("transformers.models."):
        found = table.get(kind.__name__.removeprefix(prefix))
        if isinstance(module, GenerationMixin) and Decoder in table.values():
            found = Generator
    return found if found is not None and found.accepts(module) else None


def _plan(module: Any, family: str | None, options: Options, found: dict[Any, Any]) -> None:
    """Children come before their parents."""
    head = None
    if isinstance(module, PreTrainedModel):
        # Code from a model's repository may differ from the family that its config names.
        is_known = module.config.model_type in FAMILIES and type(module).__module__.startswith("transformers.models.")
        family = module.config.model_type if is_known else None
        head = module.get_output_embeddings() if is_known else None
    # The logits are what low precision hurts most.
    of_head = replace(options, fp8_training=None, weights="int8" if options.weights == "int4" else options.weights)
    for child in module.children():
        _plan(child, family, of_head if child is head else options, found)
    found[module] = family, None if family is None else _replacement_for(module, family), options


def _check(model: Any, found: dict[Any, Any], options: Options) -> None:
    decoders = [module for module, (_, replacement, _) in found.items() if replacement is Decoder]
    if options.cache_format is None:
        return
    if not decoders:
        raise InvalidArgumentError(f"accelerate: cache_format is given; expected a decoder, not {type(model).__name__}")
    for decoder in decoders:
        config = decoder.config
        channels = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        KVCache(0, PAGE_SIZE, 1, channels, dtype=decoder.dtype, format=options.cache_format, device="cpu")


def convert(model: Any, options: Options) -> Report:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"accelerate: model is of type {type(model).__name__}; expected a torch.nn.Module")
    found: dict[Any, Any] = {}
    _plan(model, None, options, found)
    _check(model, found, options)
    replaced: Counter[str] = Counter()
    untouched: Counter[str] = Counter()
    for module, (family, replacement, own_options) in found.items():
        if replacement is not None:
            swap(module, replacement, own_options)
            replaced[type(module).__name__] += 1
        elif list(module.parameters(recurse=False)):
            untouched[type(module).__name__] += 1
        if family is not None and isinstance(module, PreTrainedModel):
            module.config._attn_implementation = NAME
    return Report(dict(replaced), dict(untouched))
