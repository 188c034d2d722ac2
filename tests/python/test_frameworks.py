"""Each array library, and PyTorch's ways of looking inside a call."""

import numpy as np
import pytest
import torch
from conftest import needs_gpu
from oracle import assert_rows_close, plain_attention
from torch.utils._python_dispatch import TorchDispatchMode

import warploom


def inputs(device, length=40, dtype=torch.float16):
    return [torch.randn(2, length, 2, 64, device=device, dtype=dtype) for _ in range(3)]


def test_numpy_read_only_and_reversed():
    q, k, v = inputs("cpu", dtype=torch.float64)
    keys = k.numpy()[:, ::-1]
    keys.flags.writeable = False
    out, lse = warploom.attention(q.numpy(), keys, v.numpy()[:, ::-1], return_lse=True)
    assert isinstance(out, np.ndarray) and lse.shape == (2, 2, 40)
    assert_rows_close(torch.from_numpy(out), plain_attention(q, k, v)[0])


@needs_gpu
@pytest.mark.parametrize("library", ["cupy", "jax.numpy"])
def test_other_gpu_libraries(library, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    module = pytest.importorskip(library)
    tensors = inputs("cpu")
    q, k, v = (module.asarray(x.numpy()) for x in tensors)
    out = warploom.attention(q, k, v, kv_lengths=module.asarray([30, 30], "int32"))
    assert type(out) is type(q)
    assert_rows_close(
        torch.from_dlpack(out).cpu(), plain_attention(tensors[0], tensors[1][:, :30], tensors[2][:, :30])[0]
    )


@pytest.mark.parametrize("dynamic", [False, True])
def test_torch_compile_has_no_graph_break(device, dynamic):
    def block(q, k, v):
        out, lse = warploom.attention(q + 1, k, v, causal=True, window=(20, 0), return_lse=True)
        return out * 2, lse

    torch.compiler.reset()
    compiled = torch.compile(
        block, fullgraph=True, dynamic=dynamic, backend="inductor" if device == "cuda" else "aot_eager"
    )
    for length in (40, 57):
        arguments = inputs(device, length)
        torch.testing.assert_close(compiled(*arguments), block(*arguments), atol=0, rtol=0)


def test_dispatch_modes_see_one_operator(device):
    seen = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(str(function))
            return function(*args, **(kwargs or {}))

    arguments = inputs(device)
    with Recorder():
        out = warploom.attention(*arguments)
    assert seen == ["warploom.attention.default"]
    assert torch.equal(out, warploom.attention(*arguments))


def test_meta_tensors_give_shapes():
    q, k, v = inputs("meta")
    out, lse = warploom.attention(q, k, v[..., :8], return_lse=True)
    assert (out.shape, lse.shape, lse.dtype) == ((2, 40, 2, 8), (2, 2, 40), torch.float32)


def test_lazily_negated_view():
    q, k, v = inputs("cpu", dtype=torch.float32)
    assert_rows_close(warploom.attention(q, k, torch.complex(v, v).conj().imag), plain_attention(q, k, -v)[0])


def test_a_second_gradient_is_refused_not_dropped():
    q, k, v = inputs("cpu")
    (grad,) = torch.autograd.grad(warploom.attention(q.requires_grad_(), k, v).square().sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        grad.sum().backward()


@needs_gpu
def test_runs_on_the_current_stream():
    q, k, v = inputs("cuda")
    want = warploom.attention(q * 2, k, v)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        out = warploom.attention(q.mul_(2), k, v)
    torch.cuda.synchronize()
    assert torch.equal(out, want)


@needs_gpu
def test_first_call_inside_a_capture_and_replay_with_new_lengths():
    q, k, v = (x[..., :24] for x in inputs("cuda", 300))
    lengths = torch.tensor([300, 300], dtype=torch.int32, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = warploom.attention(q, k, v, kv_lengths=lengths)
    for length in (300, 17):
        lengths.fill_(length)
        graph.replay()
        assert_rows_close(out, plain_attention(q, k[:, :length], v[:, :length])[0])


@needs_gpu
def test_more_than_two_billion_elements():
    x = torch.randn(1, 2**19 + 77, 32, 128, device="cuda", dtype=torch.bfloat16)
    out = warploom.attention(x, x, x, window=(63, 0))
    tail = x[:, -300:]
    assert_rows_close(out[:, -200:], plain_attention(tail, tail, tail, window=(63, 0))[0][:, -200:])


@needs_gpu
@pytest.mark.parametrize("library", ["cupy", "jax.numpy"])
def test_other_libraries_run_row_operations(library):
    x = np.random.default_rng(0).standard_normal((9, 300), np.float32)
    y = warploom.softmax(warploom.layer_norm(pytest.importorskip(library).asarray(x)))
    np.testing.assert_allclose(y.tolist(), warploom.softmax(warploom.layer_norm(x)), rtol=1e-5)


@needs_gpu
def test_a_first_training_step_inside_a_capture():
    x, weight = (torch.randn(shape, device="cuda").half() for shape in [(64, 520), (520,)])
    graph = torch.cuda.CUDAGraph()

    def step():
        leaves = [t.detach().requires_grad_() for t in (x, weight)]
        return torch.autograd.grad(warploom.rms_norm(*leaves, zero_centered=True), leaves, x)

    with torch.cuda.graph(graph):
        captured = step()
    x.normal_()
    graph.replay()
    assert all(map(torch.equal, captured, step()))
