"""Real processes over loopback: gloo on the CPU, and NCCL with all ranks on one GPU."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

HERE = Path(__file__).parent
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def assert_succeeds(arguments, **environment):
    done = subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | LOOPBACK | environment,
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.mark.parametrize("size", [2, 4])
def test_every_operation_matches_one_device(device, size, tmp_path):
    def run(rank):
        # NCCL lets ranks share a GPU only if it takes them for different hosts.
        assert_succeeds(
            [HERE / "rank_checks.py", device, tmp_path / "store", str(rank), str(size)], NCCL_HOSTID=f"rank{rank}"
        )

    with ThreadPoolExecutor(size) as pool:
        list(pool.map(run, range(size)))


def test_the_example_trains():
    launcher = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    text = assert_succeeds([*launcher, HERE.parents[1] / "examples" / "tensor_parallel.py"], CUDA_VISIBLE_DEVICES="")
    losses = [float(line.split()[-1]) for line in text.splitlines()]
    assert losses[-1] < losses[0] / 2
