"""Whole Hugging Face models with random weights, by the wall clock. The peer is torch.compile with CUDA graphs."""

import copy
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers as hf

import warploom
from bench.results import OURS, Row

Step = Callable[[], Any]
PEER = "torch.compile"


def build(kind: Any, config: Any) -> Any:
    with torch.device("cuda"):
        return kind.from_config(config, dtype=torch.bfloat16).eval()


def llama(layers: int, hidden: int, ffn: int, heads: int = 32, kv_heads: int = 8) -> Any:
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": ffn, "vocab_size": 128256}
    config = hf.LlamaConfig(
        **sizes, num_attention_heads=heads, num_key_value_heads=kv_heads, max_position_embeddings=16384
    )
    return build(hf.AutoModelForCausalLM, config)


def tokens(*shape: int) -> Any:
    return torch.randint(1000, 20000, shape, device="cuda")


def accelerated(model: Any, **options: Any) -> Any:
    return warploom.accelerate(copy.deepcopy(model), verbose=False, **options)


def compiled(model: Any) -> Any:
    torch.compiler.reset()
    return torch.compile(model, mode="reduce-overhead")


def step_microseconds(step: Step) -> float:
    samples = []
    for _ in range(25):
        torch.compiler.cudagraph_mark_step_begin()
        torch.cuda.synchronize()
        start = time.perf_counter()
        step()
        torch.cuda.synchronize()
        samples.append(time.perf_counter() - start)
    return round(statistics.median(samples[5:]) * 1e6, 1)


def rows(family: str, case: str, peer: Step, **ours: Step) -> Iterator[Row]:
    """The names of `ours` end their cases."""
    theirs = step_microseconds(peer)
    for name, step in ours.items():
        yield Row(family, f"{case}, {name}", {OURS: step_microseconds(step), PEER: theirs})


def decode_step(model: Any, forward: Any, cache: Any, batch: int, prompt: int) -> Step:
    model(tokens(batch, prompt), past_key_values=cache, logits_to_keep=1)
    token = tokens(batch, 1)
    return lambda: forward(token, past_key_values=cache)


def decoding(family: str, name: str, model: Any, batch: int, prompt: int) -> list[Row]:
    with torch.no_grad():
        ours = {}
        for weights in (None, "int4"):
            fast = accelerated(model, weights=weights)
            ours[weights or "bf16"] = decode_step(fast, fast, warploom.paged_cache(fast), batch, prompt)
        cache = hf.StaticCache(config=model.config, max_cache_len=prompt + 128)
        peer = decode_step(model, compiled(model), cache, batch, prompt)
        return list(rows(family, f"decode, {name}, b{batch} after {prompt} tokens", peer, **ours))


def encoding(family: str, name: str, config: Any, batch: int, longest: int) -> list[Row]:
    model, ids = build(hf.AutoModel, config), tokens(batch, longest)
    lengths = torch.linspace(longest / 8, longest, batch, device="cuda")
    mask = (torch.arange(longest, device="cuda") < lengths[:, None]).long()
    fast, peer = accelerated(model), compiled(model)
    with torch.no_grad():
        case = f"{name}, b{batch} of {longest // 8} to {longest} tokens"
        return list(
            rows(family, case, lambda: peer(ids, attention_mask=mask), bf16=lambda: fast(ids, attention_mask=mask))
        )


def training_step(model: Any, forward: Any, ids: Any) -> Step:
    def step() -> None:
        model.zero_grad()
        forward(ids, use_cache=False).last_hidden_state.float().square().mean().backward()

    return step


def training(family: str, name: str, model: Any, batch: int, length: int) -> Iterator[Row]:
    ids, plain, fp8 = tokens(batch, length), accelerated(model.train()), accelerated(model, fp8_training="current")
    ours = {"bf16": training_step(plain, plain, ids), "fp8": training_step(fp8, fp8, ids)}
    return rows(family, f"fwd+bwd, {name}, b{batch} s{length}", training_step(model, compiled(model), ids), **ours)


def models(_seed: int) -> Iterator[Row]:
    yield from decoding("models", "Llama-3.2-1B", llama(16, 2048, 8192), 1, 1024)
    yield from encoding("models", "BERT-base", hf.BertConfig(), 64, 256)
    yield from training("models", "4 layers of Llama-3-8B", llama(4, 4096, 14336).model, 2, 4096)


def fresh_models(seed: int) -> Iterator[Row]:
    draw = random.Random(seed)
    model = llama(6, 3072, 8192, heads=24)
    yield from decoding("fresh_models", "6 layers of Llama-3.2-3B", model, draw.randint(2, 24), draw.randint(200, 3000))
    large = hf.BertConfig(hidden_size=1024, num_attention_heads=16, intermediate_size=4096, num_hidden_layers=6)
    yield from encoding("fresh_models", "6 layers of BERT-large", large, draw.randint(8, 96), draw.randint(64, 512))


def print_first_step(name: str) -> None:
    """From a model that is ready on the GPU to its first decoded token, in microseconds."""
    model = llama(16, 2048, 8192)
    torch.cuda.synchronize()
    start = time.perf_counter()
    with torch.no_grad():
        if name == OURS:
            forward = warploom.accelerate(model, verbose=False)
            cache = warploom.paged_cache(model)
        else:
            forward, cache = compiled(model), hf.StaticCache(config=model.config, max_cache_len=1152)
        decode_step(model, forward, cache, 1, 1024)()
    torch.cuda.synchronize()
    print(round((time.perf_counter() - start) * 1e6))


def first_step(_seed: int) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        caches = {
            name: f"{folder}/{name}" for name in ("WARPLOOM_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
        }

        def in_new_process(name: str) -> float:
            command = [sys.executable, "-c", "import sys, bench.models as m; m.print_first_step(sys.argv[1])", name]
            return float(subprocess.check_output(command, env=os.environ | caches).split()[-1])

        for cache in ("cold", "warm"):
            times = {name: in_new_process(name) for name in (OURS, PEER)}
            yield Row("first_step", f"first token, Llama-3.2-1B, {cache} cache", times)
