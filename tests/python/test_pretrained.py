"""`accelerate` on pretrained models. The larger ones run only with WARPLOOM_ALL_MODELS=1."""

import copy
import os

import pytest
import torch
import transformers as hf
from tiny_models import error

import warploom

TEXTS = ["The capital of France is", "Warp and weft", "To sort a list in Python, you can call the function named"]
large = pytest.mark.skipif(not os.environ.get("WARPLOOM_ALL_MODELS"), reason="needs WARPLOOM_ALL_MODELS=1")


def pair(kind, name, device):
    plain = kind.from_pretrained(name, dtype=torch.float32).to(device)
    return plain, warploom.accelerate(copy.deepcopy(plain))


def padded(name, texts, device):
    for side in ("left", "right"):
        tokenizer = hf.AutoTokenizer.from_pretrained(name, padding_side=side)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        yield tokenizer(texts, padding=True, return_tensors="pt").to(device)


@pytest.mark.parametrize(
    "name",
    [
        os.environ.get("WARPLOOM_MINILM", "sentence-transformers/all-MiniLM-L6-v2"),
        pytest.param("google-bert/bert-base-uncased", marks=large),
    ],
)
@torch.no_grad()
def test_encoders(device, name):
    plain, fast = pair(hf.AutoModel, name, device)
    halved = copy.deepcopy(fast).half()
    for inputs in padded(name, TEXTS, device):
        want, real = plain(**inputs), inputs.attention_mask.bool()
        for model, limit in ((fast, 2e-5), (halved, 1e-2)):
            got = model(**inputs)
            assert error(got.last_hidden_state[real], want.last_hidden_state[real]) < limit
            assert error(got.pooler_output, want.pooler_output) < limit


@large
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
@torch.no_grad()
def test_decoders(device, name):
    plain, fast = pair(hf.AutoModelForCausalLM, name, device)
    for inputs in padded(name, TEXTS, device):
        real = inputs.attention_mask.bool()
        assert error(fast(**inputs).logits[real], plain(**inputs).logits[real]) < 2e-5
        assert torch.equal(*(model.generate(**inputs, max_new_tokens=16, do_sample=False) for model in (fast, plain)))


@large
@torch.no_grad()
def test_t5(device):
    name = "google-t5/t5-small"
    plain, fast = pair(hf.AutoModelForSeq2SeqLM, name, device)
    for inputs in padded(name, [f"translate English to German: {text}" for text in TEXTS], device):
        want = plain.generate(**inputs, max_new_tokens=16)
        assert torch.equal(fast.generate(**inputs, max_new_tokens=16), want)
        assert error(*(model(**inputs, decoder_input_ids=want).logits for model in (fast, plain))) < 2e-5


@large
@torch.no_grad()
def test_vit(device):
    plain, fast = pair(hf.AutoModelForImageClassification, "google/vit-base-patch16-224", device)
    image = torch.nn.functional.interpolate(torch.rand(1, 3, 9, 9, device=device) * 2 - 1, 224, mode="bicubic")
    assert error(fast(image).logits, plain(image).logits) < 2e-5
