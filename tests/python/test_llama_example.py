"""examples/llama, against transformers."""

import os
import subprocess
from pathlib import Path

import pytest
import torch
import transformers as hf
from tiny_models import DECODER, DECODERS

import warploom

PROGRAM = Path(warploom._core.__file__).parents[2] / "examples" / "llama"
CONFIGS = DECODERS | {"qwen2": lambda: hf.Qwen2Config(**DECODER)}


def run(*arguments, **environment):
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    return subprocess.run(
        [PROGRAM, *map(str, arguments)], env=environment, capture_output=True, text=True, timeout=200, check=False
    )


def saved(name, folder):
    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_config(CONFIGS[name]()).eval()
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * (parameter.ndim == 1)
    model.save_pretrained(folder, max_shard_size="400KB")
    return model


@pytest.mark.parametrize("name", ["llama", "mistral", "qwen2"])
def test_it_generates_what_transformers_does(name, tmp_path):
    model, prompt = saved(name, tmp_path), torch.randint(3, 300, (1, 60))
    want = model.generate(prompt, max_new_tokens=10, do_sample=False)[0, 60:]
    result = run(tmp_path, 10, *prompt[0].tolist())
    assert (result.stderr, result.stdout.split()) == ("", [str(token) for token in want.tolist()])


def test_on_a_gpu(gpu, tmp_path):
    model, prompt = saved("llama", tmp_path), [5, 17, 200]
    want = model.generate(torch.tensor([prompt]), max_new_tokens=2, do_sample=False)[0, 3:]
    result = run(tmp_path, 2, *prompt, WARPLOOM_LOG=1, **gpu)
    assert "attention_portable" in result.stderr
    assert result.stdout.split() == [str(token) for token in want.tolist()]


def test_mistakes_are_named(tmp_path):
    assert "has no config.json" in run(tmp_path, 1, 1).stderr
    saved("llama", tmp_path)
    assert "x is not a count or a token id" in run(tmp_path, 1, "x").stderr
    assert "300" in run(tmp_path, 1, 300).stderr
    shard = min(tmp_path.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-10])
    assert "ends within model." in run(tmp_path, 1, 1).stderr
    shard.write_text("version https://git-lfs.github.com/spec/v1")
    assert "is not a safetensors file" in run(tmp_path, 1, 1).stderr
