from functools import partial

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
