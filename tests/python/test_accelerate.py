"""`accelerate` against plain transformers."""

import copy
import pickle

import pytest
import torch
import transformers as hf
from conftest import needs_gpu
from tiny_models import DECODERS, NAMES, batch, error, pair, real_logits, typical_error

import warploom

GREEDY = {"max_new_tokens": 12, "do_sample": False}


@pytest.mark.parametrize("name", NAMES)
@torch.no_grad()
def test_logits_and_text(device, name):
    plain, fast = pair(name, device)
    assert set(fast.warploom_report.untouched) <= {"Embedding", "Conv2d"} | {
        name for name in fast.warploom_report.untouched if name.endswith(("Embeddings", "Router", "PositionBias"))
    }
    for side in ("left", "right"):
        inputs = batch(name, device, side)
        assert error(real_logits(name, fast, inputs), real_logits(name, plain, inputs)) < 1e-4
        if plain.can_generate():
            inputs.pop("decoder_input_ids", None)
            assert torch.equal(fast.generate(**inputs, **GREEDY), plain.generate(**inputs, **GREEDY))


@needs_gpu
@pytest.mark.parametrize("name", NAMES)
@torch.no_grad()
def test_bfloat16_is_as_close_as_transformers(name):
    torch.manual_seed(0)
    plain, fast = pair(name, "cuda", torch.bfloat16)
    inputs = batch(name, "cuda", lengths=(150, 70, 3, 99), dtype=torch.bfloat16)
    theirs, ours = (real_logits(name, model, inputs) for model in (plain, fast))
    want = real_logits(
        name, plain.float(), {key: x.float() if x.is_floating_point() else x for key, x in inputs.items()}
    )
    assert typical_error(ours, want) < 2 * typical_error(theirs, want)


@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3", "mixtral", "gpt2", "bert", "gated_t5", "vit", "swin"])
def test_gradients(device, name):
    plain, fast = pair(name, device)
    inputs = batch(name, device)
    for model in (plain, fast):
        model.train()
        for module in model.modules():
            module.__dict__ |= {key: 0.0 for key in ("p", "dropout") if isinstance(module.__dict__.get(key), float)}
        if name == "llama":
            model.gradient_checkpointing_enable()
        real_logits(name, model, inputs).square().mean().backward()
    largest = max(float(x.grad.norm()) for x in plain.parameters())
    for (key, ours), theirs in zip(fast.named_parameters(), plain.parameters(), strict=True):
        # Some, such as that of K's bias, are zero but for rounding.
        assert (ours.grad - theirs.grad).norm() <= 1e-3 * theirs.grad.norm() + 1e-6 * largest, key


@pytest.mark.parametrize("name", ["llama", "qwen2", "mixtral", "bert", "vit"])
def test_a_trained_model_loads_in_plain_transformers(device, name, tmp_path):
    plain, fast = pair(name, device, weights="int8")
    inputs = batch(name, device)
    with torch.no_grad():
        before = real_logits(name, fast, inputs)
    optimizer = torch.optim.AdamW(fast.train().parameters(), lr=3e-3)
    real_logits(name, fast, inputs).square().mean().backward()
    optimizer.step()
    fast.eval().save_pretrained(tmp_path)
    loaded = type(plain).from_pretrained(tmp_path).to(device)
    assert loaded.config.architectures == [type(plain).__name__]
    assert loaded.config._attn_implementation != "warploom"
    assert all(torch.equal(x, fast.state_dict()[key]) for key, x in loaded.state_dict().items())
    with torch.no_grad():
        want = real_logits(name, loaded, inputs)
        assert error(real_logits(name, fast, inputs), want) < 0.15 < error(before, want)


@pytest.mark.parametrize("name", ["llama", "mistral", "gpt2"])
def test_other_ways_to_generate(device, name):
    plain, fast = pair(name, device)
    inputs, alone = batch(name, device), batch(name, device, lengths=(20,))
    alone["input_ids"] = alone["input_ids"] % 4 + 3
    for given, options in [
        (inputs, {"num_beams": 3, "num_return_sequences": 2}),
        (inputs, {"do_sample": True, "num_return_sequences": 2}),
        (inputs, {"use_cache": False}),
        (inputs, {"cache_implementation": "static", "disable_compile": True}),
        (inputs, {"prefill_chunk_size": 8}),
        (alone, {"prompt_lookup_num_tokens": 3}),
        (alone, {"assistant_model": fast}),
    ]:
        results = []
        for model in (plain, fast):
            torch.manual_seed(1)
            results.append(model.generate(**given, **(GREEDY | options)))
        assert torch.equal(*results), options


def test_a_cache_grows_is_copied_and_goes_on(device):
    plain, fast = pair("llama", device)
    inputs = batch("llama", device, lengths=(60, 33))
    first = fast.generate(**inputs, **GREEDY, return_dict_in_generate=True, output_hidden_states=True)
    assert type(first.past_key_values) is type(warploom.paged_cache(fast))
    assert first.hidden_states[0][1].shape == (2, 60, 128)
    ids = torch.cat([first.sequences, torch.randint(3, 300, (2, 245), device=device)], 1)
    longer = {"input_ids": ids, "attention_mask": (ids != 0).long()}
    longer["attention_mask"][:, 60:] = 1
    want = plain.generate(**longer, **GREEDY)
    for cache in (copy.deepcopy(first.past_key_values), first.past_key_values):
        assert torch.equal(fast.generate(**longer, **GREEDY, past_key_values=cache), want)


@pytest.mark.parametrize(
    ("options", "limit"),
    [
        ({"cache_format": "int8"}, 0.04),
        ({"cache_format": "fp8"}, 0.1),
        ({"cache_format": "int4"}, 0.25),
        ({"weights": "fp8"}, 0.2),
        ({"weights": "int4"}, 0.5),
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["llama", "gpt2", "mixtral"])
@torch.no_grad()
def test_quantised_steps_stay_close(device, name, options, limit):
    plain, fast = pair(name, device, torch.float16, **options)
    ids, cache = torch.randint(3, 300, (2, 30), device=device), warploom.paged_cache(fast)
    steps = [fast(part, past_key_values=cache).logits for part in ids.split([25, 1, 1, 1, 1, 1], 1)]
    assert 2e-3 < typical_error(torch.cat(steps, 1), plain(ids).logits) < limit


@pytest.mark.parametrize("name", ["llama", "qwen3", "mixtral", "bert"])
@torch.no_grad()
def test_batch_invariance(device, name):
    fast = pair(name, device, torch.bfloat16, batch_invariant=True)[1]
    for side in ("left", "right") if name in DECODERS else ("right",):
        inputs = batch(name, device, side, lengths=(200, 45, 7, 130) if device == "cuda" else (20, 7))
        together = fast(**inputs).logits
        for row, (ids, mask) in enumerate(zip(inputs["input_ids"], inputs["attention_mask"].bool(), strict=True)):
            assert torch.equal(
                fast(ids[mask][None]).logits[0], together[row][mask] if name in DECODERS else together[row]
            )


@needs_gpu
@torch.no_grad()
def test_replayed_steps_match_eager_ones_and_see_new_weights():
    torch.manual_seed(0)
    fast = pair("llama", "cuda", torch.bfloat16)[1]
    ids, results = torch.randint(3, 300, (3, 330), device="cuda"), []
    for graphs in (True, False):
        model = warploom.accelerate(copy.deepcopy(fast), cuda_graphs=graphs, verbose=False)
        cache = warploom.paged_cache(model)
        steps = [model(part, past_key_values=cache).logits for part in ids[:, :325].split([10, 300, *[1] * 15], 1)]
        model.cpu().cuda().model.norm.weight.mul_(2)
        steps += [model(part, past_key_values=cache).logits for part in ids[:, 325:].split(1, 1)]
        assert (cache.step is not None and cache.step.graph is not None) == graphs
        results.append(torch.cat(steps, 1))
    assert torch.equal(*results)


@needs_gpu
@torch.no_grad()
def test_an_encoder_waits_for_the_device_once():
    fast, inputs = pair("bert", "cuda", torch.bfloat16)[1], batch("bert", "cuda")
    fast(**inputs)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="synchroniz") as waits:
            fast(**inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(waits) == 1


@torch.no_grad()
def test_hooks_and_adapters_still_run(device):
    class Doubled(torch.nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner, self.weight = inner, inner.weight

        def forward(self, x):
            return 2 * self.inner(x)

    models, inputs = pair("llama", device), batch("llama", device)
    for model in models:
        first, second = model.model.layers
        first.self_attn.k_proj = Doubled(first.self_attn.k_proj)
        first.mlp.up_proj.register_forward_hook(lambda _module, _inputs, out: -out)
        second.self_attn.register_forward_hook(lambda _module, _inputs, out: (out[0] / 2, None))
        second.mlp.register_forward_hook(lambda _module, _inputs, out: out * 3)
    assert torch.equal(*(model.generate(**inputs, **GREEDY) for model in models))


@torch.no_grad()
def test_copies_and_casts_keep_one_matrix_for_qkv(device):
    plain, fast = pair("qwen2", device)
    inputs = batch("qwen2", device)
    for model in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast)), fast.double().float()):
        own = model.model.layers[0].self_attn
        assert own.k_proj.weight.data_ptr() == own.q_proj.weight.data_ptr() + own.q_proj.weight.nbytes
        assert error(real_logits("qwen2", model, inputs), real_logits("qwen2", plain, inputs)) < 1e-4


@pytest.mark.parametrize("name", ["llama", "bert"])
def test_under_compile_and_autocast(device, name):
    plain, fast = pair(name, device)
    inputs = batch(name, device)
    want = real_logits(name, plain, inputs)
    assert error(real_logits(name, torch.compile(fast, backend="aot_eager"), inputs), want) < 1e-4
    with torch.autocast(device, torch.bfloat16):
        got = real_logits(name, fast, inputs)
    got.sum().backward()
    assert got.dtype == torch.bfloat16
    assert error(got, want) < 0.05


def test_fp8_training_follows_the_plain_gradients(device):
    plain, fast = pair("llama", device, torch.bfloat16, fp8_training="current")
    inputs = batch("llama", device, lengths=(32, 32))
    for model in (plain, fast):
        model.train()(**inputs, labels=inputs["input_ids"]).loss.backward()
    assert 0.03 < error(*(torch.cat([x.grad.flatten() for x in model.parameters()]) for model in (fast, plain))) < 0.35


def test_an_unknown_model_is_left_alone(capsys):
    model = hf.AutoModelForCausalLM.from_config(
        hf.OPTConfig(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, ffn_dim=16, vocab_size=20)
    )
    classes = [type(module) for module in model.modules()]
    assert warploom.accelerate(model) is model
    assert [type(module) for module in model.modules()] == classes
    assert "replaced nothing. It left 1 Embedding" in capsys.readouterr().err


def test_mistakes_are_named():
    plain, fast = pair("llama", "cpu")
    for options, text in [({"weights": "int3"}, "weights is 'int3'"), ({"cache_format": "int4"}, "float32")]:
        with pytest.raises(warploom.InvalidArgumentError, match=text):
            warploom.accelerate(plain, **options)
    with pytest.raises(warploom.InvalidArgumentError, match="call accelerate first"):
        warploom.paged_cache(plain)
    ids, cache = torch.ones(2, 3).long(), warploom.paged_cache(fast)
    fast(ids, past_key_values=cache)
    with pytest.raises(warploom.InvalidArgumentError, match="the batch has 1 sequences"):
        fast(ids[:1], past_key_values=cache)
    with pytest.raises(warploom.InvalidArgumentError, match=r"expected \[2, 6\]"):
        fast(ids, attention_mask=ids, past_key_values=cache)
    with pytest.raises(IndexError):
        fast(ids[:, :1] + 1000, past_key_values=cache)
    assert (cache.get_seq_length(), cache.lengths.tolist()) == (3, [3, 3])
