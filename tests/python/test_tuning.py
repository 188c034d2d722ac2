"""`warploom tune`, and tuning from Python."""

import json

import pytest
import torch
import transformers
from conftest import command, needs_gpu

import warploom

LLAMA = {
    "model_type": "llama",
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 96,
    "vocab_size": 101,
    "torch_dtype": "float16",
}


def listed(*arguments):
    result = command("tune", "--list", "--json", *map(str, arguments))
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def sizes(*arguments):
    return {(x["rows"], x["columns"], x["depth"]) + (x["batch"],) * (x["batch"] > 1) for x in listed(*arguments)}


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (
            "encoder -b2 -s16 --heads 4 --head-size 8 -t2",
            {(32, 16, 32), (32, 48, 32), (32, 32, 16), (32, 64, 32), (32, 32, 64), (16, 16, 8, 4), (16, 8, 16, 4)},
        ),
        (
            "decoder -b2 --beam 3 --heads 4 --head-size 8 --ffn 80 --vocabulary 50"
            " --memory-length 5 --memory-hidden 24",
            {(6, 96, 32), (6, 32, 32), (30, 32, 24), (6, 80, 32), (6, 32, 80), (6, 56, 32)},
        ),
        (
            "gpt -b2 -s10 --heads 2 --head-size 8 --ffn 40 --vocabulary 9",
            {(m, n, k) for m in (20, 2) for n, k in ((48, 16), (16, 16), (40, 16), (16, 40))}
            | {(16, 16, 8, 4), (16, 8, 16, 4)},
        ),
        (
            "xlnet -b3 -s5 --heads 2 --head-size 8",
            {
                (15, 16, 16),
                (15, 48, 16),
                (10, 16, 16),
                (5, 5, 8, 6),
                (5, 10, 8, 6),
                (5, 2, 8, 6),
                (5, 2, 2, 15),
                (5, 8, 5, 6),
                (15, 64, 16),
                (15, 16, 64),
            },
        ),
        (
            "moe --rows 3 --heads 2 --hidden 16 --experts 4 --top-k 2 --expert-ffn 24",
            {(3, 48, 16), (3, 16, 16), (3, 4, 16), (6, 48, 16), (6, 16, 24)},
        ),
    ],
)
def test_shapes_from_flags(flags, expected):
    assert sizes("--model", *flags.split()) == expected


def test_swin_has_four_stages():
    flags = ("--heads", 3, "--head-size", 32, "--image-size", 224, "--window", 7)
    assert len(sizes("--model", "swin", *flags)) == 28
    assert [x["dtype"] for x in listed("--model", "swin-int8", *flags)] == ["int8"] * 19


@pytest.mark.parametrize(
    "family", ["Llama", "Qwen3", "Mixtral", "Qwen3Moe", "DeepseekV3", "Bert", "GPT2", "T5", "XLNet", "Swin"]
)
def test_a_config_gives_the_shape_of_every_linear_layer(tmp_path, family):
    config = getattr(transformers, f"{family}Config")()
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config)
    weights = {
        tuple(layer.weight.shape)
        for name, layer in model.named_modules()
        if isinstance(layer, torch.nn.Linear) and "pooler" not in name
    }
    found = {(x["columns"], x["depth"]) for x in listed(tmp_path, "-s", 8)}
    fused_qkv = {(3 * n, k) for n, k in weights}
    assert found and all(shape in found or (3 * shape[0], shape[1]) in found & fused_qkv for shape in weights)


def test_a_config_as_people_save_it(tmp_path):
    path, clean = tmp_path / "my config.json", json.dumps(LLAMA, indent=2)
    path.write_text(clean)
    expected = listed(path, "--rows", "1,7")
    edited = clean.replace("{", '{ // "mine"\n "limit": [0.0, Infinity,], "note": "a, } // b",').replace(
        '"float16"', '"float16", /* x */'
    )
    for content in (
        clean.replace("\n", "\r\n").encode("utf-8-sig"),
        clean.encode("utf-16"),
        edited.encode(),
        json.dumps(
            {"model_type": "llava", "text_config": LLAMA | {"hidden_size": 64.0, "head_dim": None, "vocab_size": "101"}}
        ).encode(),
    ):
        path.write_bytes(content)
        assert listed(path, "--rows", "1,7") == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"intermediate_size": "wide"}, 'intermediate_size is "wide"'),
        ({"num_attention_heads": 0}, "num_attention_heads is 0"),
        ({"num_key_value_heads": 3}, "num_key_value_heads is 3"),
        ({"vocab_size": 1e30}, "vocab_size is 1e+30"),
        ({"model_type": "mamba", "num_key_value_heads": None}, "model_type is 'mamba'"),
    ],
)
def test_a_wrong_config_names_the_field(tmp_path, change, message):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | change))
    result = command("tune", "--list", str(tmp_path))
    assert result.returncode == 2 and message in result.stderr and "config.json" in result.stderr


def test_fastertransformers_files(tmp_path):
    path, algorithm = tmp_path / "any.in", "21 0 15 1 0 0 0 12 0.031"
    rows = [
        f"1 8 2 32 1 ### 1 96 8 64 {algorithm}",
        f"1 8 2 32 3 ### 3 8 96 64 {algorithm}",
        "1 8 2 32 1 ### 1 128 8 64 2 0.01",
        "1 8 2 32 3 ### 1 8 160 64 -1 0.01",
    ]
    path.write_bytes("\r\n".join(["batch_size, seq_len ### batchCount", *rows, rows[0], ""]).encode())
    assert [(x["rows"], x["columns"], x["batch"], x["dtype"], x["sparse"]) for x in listed("--read", path)] == [
        (8, 96, 1, "float16", False),
        (8, 96, 3, "int8", False),
        (8, 128, 1, "float16", True),
        (8, 160, 1, "int8", True),
    ]
    path.write_text(f"{rows[0]}\n{rows[0].replace(' 96 ', ' -96 ')}")
    assert "line 2: n is '-96'" in command("tune", "--list", "--read", str(path)).stderr


def test_tuning_resumes(gpu, tmp_path):
    def tuned(rows):
        flags = f"tune --json --model llama --heads 1 --hidden 64 --ffn 64 --engine skinny:columns=32 --rows {rows}"
        result = command(*flags.split(), "--store", str(tmp_path / "store.json"), **gpu)
        assert result.returncode == 0 and "[1/" in result.stderr, result.stderr
        return json.loads(result.stdout)["products"]

    first = tuned("1")
    assert all(0 < x["after_us"] <= x["before_us"] and not x["from_store"] for x in first)
    second = tuned("1,2")
    assert [x["from_store"] for x in second] == [True] * len(first) + [False] * len(first)
    assert [x["plan"] for x in second[: len(first)]] == [x["plan"] for x in first]


@needs_gpu
@pytest.mark.parametrize(
    "flags",
    [
        "moe --rows 4 --experts 4 --top-k 2 --expert-ffn 128 --dtype int4",
        "encoder-int8 -s16 --sparse",
        "llama --rows 8 --dtype fp8",
    ],
)
def test_every_kind_of_product_tunes(gpu, flags):
    result = command("tune", "--heads=2", "--hidden=128", "--model", *flags.split(), **gpu)
    assert result.returncode == 0 and "geometric mean" in result.stdout, result.stderr


@needs_gpu
def test_a_written_gemm_config_reads_back(gpu, tmp_path):
    flags, path = (
        ["--model", "encoder", "-s32", "--heads=2", "--hidden=128", "--dtype=float16"],
        tmp_path / "gemm_config.in",
    )
    assert command("tune", *flags, "--engine=cublaslt", "--write-gemm-config", str(path), **gpu).returncode == 0
    assert sizes("--read", path) == {shape for shape in sizes(*flags) if len(shape) == 3}
    assert {len(line.split()) for line in path.read_text().splitlines()[1:]} == {19}


@needs_gpu
def test_tuning_a_training_step():
    x, weight = (torch.randn(rows, 256, device="cuda", dtype=torch.bfloat16, requires_grad=True) for rows in (320, 512))

    def step():
        return torch.autograd.grad(warploom.linear(x, weight, activation="relu").sum(), (x, weight))

    before = step()
    surveys = warploom.tune(step)
    assert len(surveys) == 3 and not any(candidate.rejection for survey in surveys for candidate in survey.candidates)
    torch.testing.assert_close(step(), before, rtol=2**-6, atol=0.1)
    with (
        warploom.plan_scope("matmul", "hopper:rows=100"),
        pytest.raises(warploom.InvalidArgumentError, match="rows is 100"),
    ):
        step()
