"""A BERT fine-tuned for SST-2, with its attention in int8 as TensorRT's plugin has it."""

import random
from functools import cache

import torch
from real_model import ROOT

import warploom

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
PARTS = ["the plot", "her performance", "the score", "its last act", "the dialogue", "this sequel", "the camerawork"]
VERDICTS = [
    "is a quiet marvel", "drags on", "never quite fails", "is not as dull as it sounds", "could be worse", "is fine",
    "left me cold", "earns every tear", "tries hard", "is set in 1974", "borrows from better films", "is oddly moving",
    "would work on a stage", "has its moments", "makes no sense, and does not need to", "is a mess", "runs two hours",
]  # fmt: skip
JOINTS = [", but ", ", and ", "; still, ", ", although ", ". Then again, ", ". "]


def texts(count, seed):
    """Reviews that pull both ways, and legal prose that pulls neither way, so that many answers are close."""
    draw, words = random.Random(seed), (ROOT / "LICENSE").read_text().split()

    def review():
        clauses = [f"{draw.choice(PARTS)} {draw.choice(VERDICTS)}" for _ in range(draw.choice([1, 2, 2, 3, 4, 7]))]
        return "".join(clause + draw.choice(JOINTS) for clause in clauses[:-1]) + clauses[-1]

    def prose():
        return " ".join(words[draw.randrange(len(words) - 250) :][: int(2 ** draw.uniform(2, 7.8))])

    return [prose() if i % 4 == 3 else review() for i in range(count)]


class Classifier:
    """Its scales are fixed by the largest magnitudes in float32 runs before `freeze`."""

    def __init__(self):
        from transformers import AttentionInterface, AutoModelForSequenceClassification, AutoTokenizer

        AttentionInterface.register("plugin", self.attend)
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL)
        self.model = AutoModelForSequenceClassification.from_pretrained(MODEL, attn_implementation="plugin")
        self.largest, self.scales, self.calls = {}, {}, None

    def freeze(self):
        self.scales = {layer: largest / 127 for layer, largest in self.largest.items()}

    def attend(self, layer, q, k, v, *_, **__):
        qkv = torch.stack([q[0], k[0], v[0]], 2).transpose(0, 1)
        if self.calls is None:
            out = torch.nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2)
            seen = torch.stack([qkv.abs().max(), out.abs().max()])
            self.largest[layer] = self.largest.get(layer, seen).maximum(seen)
            return out, None
        qkv_scale, out_scale = self.scales[layer]
        call = {"cu_seqlens": torch.tensor([0, len(qkv)]).int(), "qkv_scale": qkv_scale, "out_scale": out_scale}
        call["qkv"] = (qkv / qkv_scale).round().clamp(-128, 127).char().contiguous()
        self.calls.append(call)
        return warploom.qkv_attention(**call)[None] * out_scale, None

    def logits(self, text, in_int8):
        self.calls = [] if in_int8 else None
        with torch.no_grad():
            return self.model(**self.tokenizer(text, return_tensors="pt")).logits[0]


@cache
def calibrated():
    classifier = Classifier()
    for text in texts(24, seed=1):
        classifier.logits(text, in_int8=False)
    classifier.freeze()
    return classifier


def captured_calls():
    """Each layer's int8 call on the longest text. They are kept on disk, so that only the first run needs the model."""
    path = ROOT / "build" / "encoder_activations.pt"
    if not path.exists():
        calibrated().logits(max(texts(240, seed=2), key=len), in_int8=True)
        path.parent.mkdir(exist_ok=True)
        torch.save(calibrated().calls, path)
    return torch.load(path)
