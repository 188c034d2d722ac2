import pytest
import torch

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    torch.manual_seed(0)
    return request.param


def pytest_report_header():
    return f"GPU: {torch.cuda.get_device_name() if torch.cuda.is_available() else 'none; its tests are skipped'}"
