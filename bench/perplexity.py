"""What each cache format does to a pretrained model's perplexity. Runs on the CPU reference, or on a GPU."""

import argparse
import gzip
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

import warploom

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGE_SIZE = 64


def through_cache(format: Any, q: Any, k: Any, v: Any) -> Any:
    length, pages = k.size(1), -(-k.size(1) // PAGE_SIZE)
    cache = warploom.KVCache(pages, PAGE_SIZE, k.size(2), k.size(3), dtype=k.dtype, format=format, device=k.device)
    table, lengths = (torch.tensor(x, dtype=torch.int32, device=k.device) for x in ([range(pages)], [length]))
    return warploom.paged_attention(q, cache, table, lengths, k=k, v=v)


def plain_four_bits(q: Any, k: Any, v: Any) -> Any:
    """Sixteen levels from each token's minimum to its maximum."""

    def rounded(x: Any) -> Any:
        low, high = x.float().aminmax(dim=-1, keepdim=True)
        step = ((high - low) / 15).to(x.dtype).float()
        return (((x - low) / step).nan_to_num(0).round().clamp(0, 15) * step + low).to(x.dtype)

    return warploom.attention(q, rounded(k), rounded(v), causal=True)


def perplexity(model: Any, windows: Any, attend: Callable[..., Any]) -> float:
    def forward(_module: Any, *heads_first: Any, **_options: Any) -> tuple[Any, None]:
        return attend(*(x.transpose(1, 2).bfloat16() for x in heads_first[:3])).float(), None

    AttentionInterface.register("measured", forward)
    model.set_attn_implementation("measured")
    with torch.no_grad():
        return math.exp(
            sum(float(model(x[None], labels=x[None], use_cache=False).loss) for x in windows) / len(windows)
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.perplexity", description=__doc__)
    parser.add_argument("text", type=Path, help="UTF-8, gzipped if it ends in .gz or .dz")
    parser.add_argument("--windows", type=int, default=16, help="of 1024 tokens, spread evenly over the text")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    data = arguments.text.read_bytes()
    text = (gzip.decompress(data) if arguments.text.suffix in (".gz", ".dz") else data).decode("utf-8-sig")
    tokens = AutoTokenizer.from_pretrained(MODEL)(" ".join(text.split()), return_tensors="pt", verbose=False).input_ids[
        0
    ]
    if not 0 < arguments.windows <= len(tokens) // 1024:
        parser.error(f"--windows is {arguments.windows}; the text has room for {len(tokens) // 1024}")
    windows = tokens.unfold(0, 1024, len(tokens) // arguments.windows).to(arguments.device)[: arguments.windows]
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(arguments.device)

    base = perplexity(model, windows, partial(through_cache, None))
    print(f"| cache | perplexity | change |\n| --- | --- | --- |\n| bfloat16 | {base:.2f} | |", flush=True)
    formats: dict[str, Callable[..., Any]] = {name: partial(through_cache, name) for name in ("int8", "fp8", "int4")}
    for name, attend in (formats | {"4 bits, plain min/max": plain_four_bits}).items():
        value = perplexity(model, windows, attend)
        print(f"| {name} | {value:.2f} | {value / base - 1:+.2%} |", flush=True)


if __name__ == "__main__":
    main()
