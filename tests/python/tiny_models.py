"""Each known family at a small size, with random weights."""

import copy

import torch
import transformers as hf

import warploom

SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
DECODER = SIZES | {
    "vocab_size": 300,
    "num_key_value_heads": 1,
    "initializer_range": 0.08,
    "pad_token_id": 0,
    "eos_token_id": None,
}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SCALED = {"rope_theta": 5000.0, "original_max_position_embeddings": 32}
DECODERS = {
    "llama": lambda: hf.LlamaConfig(**DECODER, rope_parameters=LLAMA3 | SCALED, tie_word_embeddings=True),
    "dynamic_rope": lambda: hf.LlamaConfig(
        **DECODER, rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    ),
    "mistral": lambda: hf.MistralConfig(**DECODER, sliding_window=9),
    "qwen2": lambda: hf.Qwen2Config(
        **DECODER, use_sliding_window=True, sliding_window=7, max_window_layers=1, max_position_embeddings=128,
        rope_parameters={"rope_type": "yarn", "factor": 4.0} | SCALED,
    ),
    "qwen3": lambda: hf.Qwen3Config(**DECODER, head_dim=128),
    "mixtral": lambda: hf.MixtralConfig(**DECODER, num_local_experts=4),
    "qwen3_moe": lambda: hf.Qwen3MoeConfig(**DECODER, num_experts=6, num_experts_per_tok=3, moe_intermediate_size=128),
    "gpt2": lambda: hf.GPT2Config(
        vocab_size=300, n_embd=128, n_layer=2, n_head=2, initializer_range=0.08,
        bos_token_id=1, eos_token_id=None, pad_token_id=0,
    ),
}  # fmt: skip
T5 = {"vocab_size": 300, "d_model": 128, "d_ff": 256, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0}
OTHERS = {
    "bert": (
        hf.AutoModelForSequenceClassification,
        lambda: hf.BertConfig(**SIZES, vocab_size=300, initializer_range=0.08),
    ),
    "roberta": (hf.AutoModelForSequenceClassification, lambda: hf.RobertaConfig(**SIZES, vocab_size=300)),
    "xlm-roberta": (hf.AutoModelForSequenceClassification, lambda: hf.XLMRobertaConfig(**SIZES, vocab_size=300)),
    "t5": (hf.AutoModelForSeq2SeqLM, lambda: hf.T5Config(**T5)),
    "gated_t5": (hf.AutoModelForSeq2SeqLM, lambda: hf.T5Config(**T5, feed_forward_proj="gated-gelu")),
    "vit": (hf.AutoModelForImageClassification, lambda: hf.ViTConfig(**SIZES, image_size=56, patch_size=8)),
    "swin": (
        hf.AutoModelForImageClassification,
        lambda: hf.SwinConfig(image_size=56, embed_dim=64, depths=[2, 1], num_heads=[2, 4], drop_path_rate=0.0),
    ),
}
NAMES = [*DECODERS, *OTHERS]


def pair(name, device, dtype=torch.float32, **options):
    """A plain model and its accelerated twin."""
    kind, config = (hf.AutoModelForCausalLM, DECODERS[name]) if name in DECODERS else OTHERS[name]
    plain = kind.from_config(config())
    with torch.no_grad():
        for parameter in plain.parameters():
            if parameter.ndim == 1:
                parameter += 0.1 * torch.randn_like(parameter)
    plain = plain.to(device, dtype).eval()
    return plain, warploom.accelerate(copy.deepcopy(plain), verbose=False, **options)


def batch(name, device, side="left", lengths=(21, 5, 14), dtype=torch.float32):
    if name in ("vit", "swin"):
        return {"pixel_values": torch.randn(2, 3, 56, 56, device=device, dtype=dtype)}
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    mask = (mask.flip(1) if side == "left" else mask).to(device)
    inputs = {"input_ids": torch.randint(3, 300, mask.shape, device=device) * mask, "attention_mask": mask}
    return inputs | ({"decoder_input_ids": inputs["input_ids"][:, -4:]} if name.endswith("t5") else {})


def real_logits(name, model, inputs, **options):
    logits = model(**inputs, **options).logits
    return logits[inputs["attention_mask"].bool()] if name in DECODERS else logits


def error(got, want):
    return float((got.double() - want.double()).norm().detach() / want.double().norm().detach())


def typical_error(got, want):
    """That of the median row. Rounding sends a few tokens to other experts, which says nothing of its size."""
    return float(((got.double() - want.double()).norm(dim=-1) / want.double().norm(dim=-1)).median())
