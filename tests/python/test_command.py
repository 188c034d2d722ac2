"""The `warploom` command, and what only a fresh process shows: loading, the disk cache and the switches."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import command

import warploom

SMALL = ("bench", "attention", "--json", "--heads=1", "-s64", "-d16", "--engine=portable")


def origin(result):
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert report["correct"] and report["plan"].startswith("portable")
    return report["kernels_from"]


def test_info_says_what_is_missing():
    result = command("info", "--json", CUDA_VISIBLE_DEVICES="", WARPLOOM_NVRTC="/no/such/file")
    report = json.loads(result.stdout)
    assert (result.returncode, report["warploom"], report["gpus"]) == (0, warploom.__version__, [])
    assert "nvidia.com/drivers" in report["driver_problem"]
    assert "pip install nvidia-cuda-nvrtc" in report["nvrtc_problem"]


def test_without_a_gpu_the_cpu_works_and_a_gpu_call_explains():
    bare = {"CUDA_VISIBLE_DEVICES": "", "WARPLOOM_NVRTC": "/no/such/file"}
    table = command(
        "bench", "attention", "--causal", "--alibi", "--softcap=5", "--window-left=9", "--kv-length=100", **bare
    )
    assert table.returncode == 0 and table.stdout.split()[:2] == ["device", "CPU"]
    refused = command("bench", "attention", "--gpu=0", **bare)
    assert refused.returncode == 2 and "CPU tensors work without one" in refused.stderr


def test_without_nvrtc_a_gpu_call_explains(gpu):
    result = command(*SMALL, WARPLOOM_NVRTC="/no/such/file", **gpu)
    assert result.returncode == 2 and "pip install nvidia-cuda-nvrtc" in result.stderr


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--kv-heads=3", "divides q's 8"),
        ("-d600", "1 to 576 channels"),
        ("-b0", "--batch"),
        ("--dtype=int8", "--dtype"),
        ("--softcap=-1", "softcap is -1"),
    ],
)
def test_bad_arguments_are_named(argument, message):
    result = command("bench", "attention", argument)
    assert result.returncode == 2 and message in result.stderr


def test_kernels_are_kept_and_a_damaged_one_is_replaced(gpu):
    assert [origin(command(*SMALL, **gpu)) for _ in range(2)] == ["compiled", "disk"]
    (entry,) = gpu["WARPLOOM_CACHE_DIR"].glob("*/*")
    entry.write_bytes(entry.read_bytes()[:-9])
    assert [origin(command(*SMALL, **gpu)) for _ in range(2)] == ["compiled", "disk"]


def test_an_unwritable_cache_costs_a_compile(gpu):
    gpu["WARPLOOM_CACHE_DIR"].write_text("a file, not a folder")
    assert origin(command(*SMALL, **gpu)) == "compiled"


def test_eight_processes_share_a_cold_cache(gpu):
    with ThreadPoolExecutor(8) as pool:
        assert "compiled" in set(pool.map(lambda _: origin(command(*SMALL, **gpu)), range(8)))
    assert len(list(gpu["WARPLOOM_CACHE_DIR"].glob("*/*"))) == 1
    assert origin(command(*SMALL, **gpu)) == "disk"


def test_log_and_dump_switches(gpu):
    assert command(*SMALL, **gpu).stderr == ""
    log = command(*SMALL, WARPLOOM_LOG=1, **gpu).stderr
    assert "portable:block_keys=" in log and "read from disk" in log
    files = {path.suffix: path for path in gpu["WARPLOOM_DUMP_DIR"].iterdir()}
    assert "kKeyChannels = 16" in files[".cu"].read_text()
    assert "mma.sync" in files[".ptx"].read_text()


def test_a_recorded_run_needs_no_nvrtc_with_its_bundle(gpu, tmp_path):
    record, bundle = tmp_path / "my record", tmp_path / "my bundle"
    origin(command(*SMALL, WARPLOOM_RECORD=record, **gpu))
    # As an editor on Windows would save it.
    record.write_bytes(b"\xef\xbb\xbf" + record.read_bytes().replace(b"\n", b"\r\n\r\n"))
    made = command(
        "compile",
        record,
        record,
        "-o",
        bundle,
        "--json",
        CUDA_VISIBLE_DEVICES="",
        WARPLOOM_CACHE_DIR=tmp_path / "other",
    )
    assert json.loads(made.stdout)["kernels"] == 1

    server = gpu | {"WARPLOOM_BUNDLE": bundle, "WARPLOOM_NVRTC": "/no/such/file", "WARPLOOM_STRICT": 1}
    assert origin(command(*SMALL, **server)) == "bundle"
    assert "compiling is forbidden" in command(*SMALL, "--alibi", **server).stderr
    assert warploom.load_bundle(bundle) == 1
    with pytest.raises(warploom.InvalidArgumentError, match="is not a saved bundle"):
        warploom.load_bundle(record)


def test_the_cache_is_listed_pruned_and_capped(gpu):
    def listed(*arguments):
        return json.loads(command("cache", "--json", *arguments, **gpu).stdout)

    origin(command(*SMALL, **gpu))
    assert listed("--prune=1")["attention_portable"] == 1
    assert listed("--prune=0") == {"kernels": 0, "bytes": 0}
    origin(command(*SMALL, WARPLOOM_CACHE_MIB=0, **gpu))
    assert listed()["kernels"] == 0
    assert "WARPLOOM_CACHE_MIB is '2GB'" in command("cache", WARPLOOM_CACHE_MIB="2GB", **gpu).stderr
