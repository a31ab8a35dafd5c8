"""Each reason why a GPU is unusable gets a specific message and remedy."""

import os
import subprocess
import sys

import numpy as np
import pytest

from gpuforest._runtime import cuda_runtime
from tests.emulator import emulated_gpu


@pytest.fixture
def cp(emulated):
    return cuda_runtime.import_cupy()


def make_failing_function(error):
    def raise_error(*args):
        raise error

    return raise_error


def test_backend_import_does_not_import_cupy():
    code = (
        "import sys; from gpuforest._runtime import cuda_runtime, transfer;"
        "from gpuforest.backends.cuda import launch;"
        "print('cupy' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_probe_of_usable_gpu_is_cached_and_compiles_no_kernel(emulated, cp, monkeypatch):
    assert cuda_runtime.get_unavailable_reason(0) is None
    assert emulated.compiled == []
    monkeypatch.setattr(cp.cuda.runtime, "getDeviceCount", make_failing_function(AssertionError()))
    assert cuda_runtime.get_unavailable_reason(0) is None


def test_probe_without_cupy_suggests_install(cp, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "cupy", None)
        reason = cuda_runtime.get_unavailable_reason(0)
    assert reason.startswith("CuPy is not installed") and 'pip install ".[cuda12]"' in reason


def test_probe_with_broken_cupy_reports_import_error(cp, monkeypatch):
    monkeypatch.setattr(
        cuda_runtime,
        "import_cupy",
        make_failing_function(ImportError("\n=====\nlibcudart is gone.\nMore")),
    )
    assert "cannot be imported (libcudart is gone)" in cuda_runtime.get_unavailable_reason(0)


def test_probe_with_two_cupy_wheels_reports_conflict(cp, monkeypatch):
    monkeypatch.setattr(cuda_runtime, "_is_installed", lambda name: name.startswith("cupy-cuda"))
    assert (
        "cupy-cuda12x and cupy-cuda13x are installed together"
        in cuda_runtime.get_unavailable_reason(0)
    )


@pytest.mark.parametrize(
    ("call", "status", "driver", "message"),
    [
        ("getDeviceCount", 35, 0, "No NVIDIA driver"),
        ("getDeviceCount", 35, 11040, "supports CUDA 11.4 and this CuPy needs CUDA 12"),
        ("getDeviceCount", 100, 12090, "sees no GPU"),
        ("memGetInfo", 3, 12090, "forked"),
        ("memGetInfo", 46, 12090, "full or in exclusive use (CUDA error 46)"),
        ("memGetInfo", 999, 12090, "CUDA cannot start (CUDA error 999)"),
    ],
)
def test_probe_with_driver_error_explains_status(cp, monkeypatch, call, status, driver, message):
    cuda = cp.cuda.runtime
    monkeypatch.setattr(cuda, call, make_failing_function(cuda.CUDARuntimeError(status)))
    monkeypatch.setattr(cuda, "driverGetVersion", lambda: driver)
    assert message in cuda_runtime.get_unavailable_reason(0)


def test_probe_of_gpu_before_volta_reports_compute_capability(cp, monkeypatch):
    monkeypatch.setattr(cp.cuda.runtime, "getDeviceProperties", lambda ordinal: {"major": 6})
    assert "compute capability 7.0" in cuda_runtime.get_unavailable_reason(0)


def test_probe_of_ordinal_out_of_range_reports_device_count():
    with emulated_gpu(devices=2):
        assert cuda_runtime.get_unavailable_reason(1) is None
        assert "no GPU 2: this process sees 2" in cuda_runtime.get_unavailable_reason(2)
        assert "no GPU -1" in cuda_runtime.get_unavailable_reason(-1)
    with emulated_gpu(devices=0):
        assert "sees no GPU" in cuda_runtime.get_unavailable_reason(0)


def test_probe_without_nvrtc_reports_library(cp, monkeypatch):
    monkeypatch.setattr(
        cp.cuda.nvrtc, "getVersion", make_failing_function(OSError("no libnvrtc.so"))
    )
    reason = cuda_runtime.get_unavailable_reason(0)
    assert "NVRTC" in reason and "no libnvrtc.so" in reason


def test_probe_without_headers_reports_compile_error(cp, monkeypatch):
    monkeypatch.setattr(
        cp, "arange", make_failing_function(RuntimeError("Failed to find CUDA headers."))
    )
    assert (
        "cannot compile for this GPU (Failed to find CUDA headers)"
        in cuda_runtime.get_unavailable_reason(0)
    )


def test_probe_of_full_gpu_reports_usable():
    with emulated_gpu(memory_bytes=0):
        assert cuda_runtime.get_unavailable_reason(0) is None


def test_probe_in_forked_child_reports_fork(cp, monkeypatch):
    assert cuda_runtime.get_unavailable_reason(0) is None
    child_pid = os.getpid() + 1
    with monkeypatch.context() as patch:
        patch.setattr(os, "getpid", lambda: child_pid)
        assert "forked after CUDA had started" in cuda_runtime.get_unavailable_reason(0)


def test_device_limits_are_read_and_cached(cp):
    assert cuda_runtime.get_device_limits() == cuda_runtime.DeviceLimits("Emulated T4", 2, 64 << 10)
    assert cuda_runtime.get_device_limits() is cuda_runtime.get_device_limits()


def test_free_bytes_includes_pool_and_respects_its_limit(monkeypatch):
    with emulated_gpu(memory_bytes=10_000):
        cp = cuda_runtime.import_cupy()
        allocated = cp.empty(1024, np.uint8)
        assert cuda_runtime.get_free_bytes() == 10_000 - allocated.nbytes
        unused = [512]
        monkeypatch.setattr(cp.cuda.MemoryPool, "free_bytes", lambda pool: sum(unused))
        monkeypatch.setattr(cp.cuda.MemoryPool, "free_all_blocks", lambda pool: unused.clear())
        assert cuda_runtime.get_free_bytes() == 10_000 - allocated.nbytes + 512
        cuda_runtime.release_scratch()
        assert unused == []
        cp.get_default_memory_pool().set_limit(4096)
        assert cuda_runtime.get_free_bytes() == 4096 - allocated.nbytes
