import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

import warploom

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    torch.manual_seed(0)
    return request.param


def pytest_report_header():
    return f"GPU: {torch.cuda.get_device_name() if torch.cuda.is_available() else 'none; its tests are skipped'}"


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=["f32", "bf16"])
def randn(request, device):
    return partial(torch.randn, dtype=request.param, device=device)


@pytest.fixture(autouse=True)
def _own_tuning_store(tmp_path):
    warploom.use_tuning_store(tmp_path / "tuning.json")


SIMULATOR = Path(warploom._core.__file__).parents[2] / "tests" / "simulator"


def command(*arguments, **environment):
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    return subprocess.run(
        [sys.executable, "-m", "warploom", *arguments],
        env=environment,
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )


@pytest.fixture
def gpu(tmp_path):
    """The environment of a process with a GPU, real or simulated, and an empty cache."""
    simulated = {} if warploom.gpu_count() else {"LD_LIBRARY_PATH": SIMULATOR, "WARPLOOM_CUBLASLT": "off"}
    return {"WARPLOOM_CACHE_DIR": tmp_path / "my cache", "WARPLOOM_DUMP_DIR": tmp_path / "dump"} | simulated
