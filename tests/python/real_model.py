"""Attention inputs captured from a pretrained model on real text."""

from pathlib import Path

import torch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROOT = Path(__file__).parents[2]
LAYERS = (0, 11, 29)


def capture():
    from transformers import AttentionInterface, AutoModel, AutoTokenizer
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    captured = {}

    def record(module, q, k, v, *args, **kwargs):
        if module.layer_idx in LAYERS:
            captured[module.layer_idx] = [x.transpose(1, 2).half().contiguous() for x in (q, k, v)]
        return sdpa_attention_forward(module, q, k, v, *args, **kwargs)

    AttentionInterface.register("record", record)
    model = AutoModel.from_pretrained(MODEL, attn_implementation="record", dtype=torch.float32)
    text = " ".join((ROOT / "LICENSE").read_text().split())
    with torch.no_grad():
        model(AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids[:, :1000])
    return captured


def activations(layer):
    """Q, K and V as [1, 1000, head, 64]. They are kept on disk, so that only the first run needs the model."""
    path = ROOT / "build" / "activations.pt"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        torch.save(capture(), path)
    return torch.load(path)[layer]
