"""Saved graphs and plans, bundles that are built with no GPU, and forks."""

import json
import os
import pickle
import subprocess
import sys

import pytest
import torch
from conftest import command

import warploom


def layer():
    graph = warploom.Graph()
    x, weight = graph.input("x", "float32", [None, 32]), graph.input("weight", "float32", [16, 32])
    hidden = warploom.linear(warploom.rms_norm(x, None), weight, activation="silu", gated=True)
    graph.output("y", warploom.softmax(hidden) * graph.scalar("gain"))
    graph.output("codes", warploom.quantize(x, "e4m3").data)
    return graph


@pytest.mark.parametrize(
    "copy",
    [
        lambda plan: warploom.GraphPlan.load(plan.save(largest=3)),
        lambda plan: warploom.Graph.load(bytearray(plan.save(targets=[]))).compile(lazy=True),
        lambda plan: pickle.loads(pickle.dumps(plan)),
    ],
)
def test_a_loaded_plan_has_the_same_results_and_gradients(device, copy):
    plan = layer().compile(lazy=True)
    x, weight = (torch.randn(rows, 32, device=device, requires_grad=True) for rows in (3, 16))

    def results(own):
        y, codes = own(x, weight, 3.0)
        return y, codes.float(), *torch.autograd.grad(y.square().sum(), (x, weight))

    assert all(map(torch.equal, results(plan), results(copy(plan))))


def test_equal_graphs_have_equal_keys():
    other = layer()
    assert layer().key() == other.key() == warploom.Graph.load(other.save()).key()
    other.scalar("more")
    assert layer().key() != other.key()
    with pytest.raises(warploom.InvalidArgumentError, match="cut short"):
        warploom.Graph.load(other.save()[:-1])


def test_a_saved_graph_becomes_a_bundle_with_no_gpu(tmp_path):
    graph, saved, bundle = warploom.Graph(), tmp_path / "my graph", tmp_path / "bundle"
    graph.output("y", warploom.gelu(graph.input("x", "float16", [None, 64])))
    saved.write_bytes(graph.save())

    def compiled(*arguments):
        return command("compile", saved, "-o", bundle, "--json", *arguments, CUDA_VISIBLE_DEVICES="")

    report = json.loads(compiled("--gpu", "sm_80,90x114").stdout)
    assert report["architectures"] == "sm_80, sm_90"
    assert warploom.load_bundle(bundle) == report["kernels"]
    assert "say which to compile for" in compiled().stderr
    assert "expected an architecture" in compiled("--gpu", "H100").stderr
    assert "would overwrite" in command("compile", saved, "-o", saved).stderr
    saved.write_bytes(saved.read_bytes()[:-3])
    assert "my graph: what is to be loaded is damaged" in compiled("--gpu", "90").stderr


def test_a_child_of_a_fork_computes(gpu):
    script = """
import os, signal, numpy, warploom
x = numpy.ones((1, 64, 2, 8), "float32")
want = warploom.attention(x, x, x)
if os.fork() == 0:
    signal.alarm(30)
    os._exit(0 if (warploom.attention(x, x, x) == want).all() and warploom.gpu_count() > 0 else 1)
assert os.wait()[1] == 0
"""
    environment = os.environ | {name: str(value) for name, value in gpu.items()} | {"OMP_NUM_THREADS": "2"}
    assert subprocess.run([sys.executable, "-c", script], env=environment, check=False).returncode == 0
