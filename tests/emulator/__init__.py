"""A CUDA emulator: kernels are compiled with g++, and host code runs against a mock CuPy.

    with emulated_gpu(seed=1) as gpu:
        ...  # anything that uses the CUDA backend
        assert gpu.counters.syncs < 20

It is stricter than hardware, and does not model performance.
"""

import os
import sys
from contextlib import contextmanager
from unittest import mock

import pytest

from gpuforest._runtime import cuda_context, cuda_runtime, transfer
from gpuforest.backends.cuda import launch
from tests.emulator import gpu, mock_cupy, streams
from tests.emulator.build import get_unavailable_reason
from tests.emulator.kernels import KernelError

__all__ = ["KernelError", "emulated_gpu", "get_unavailable_reason", "skip_if_unavailable"]


def skip_if_unavailable(reason):
    """Skip the test with `reason` unless it is None. Fail in CI, where skips go unnoticed."""
    if reason is None:
        return
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


@contextmanager
def emulated_gpu(seed=0, memory_bytes=None, devices=1):
    """Mock CuPy with `memory_bytes` per device. `seed` sets the order of blocks and threads."""
    modules = mock_cupy.make_modules()
    original_modules = {name: sys.modules[name] for name in modules if name in sys.modules}
    machine = gpu.Gpu(seed, memory_bytes, devices)
    _clear_backend_caches()
    sys.modules.update(modules)
    gpu.active_gpus.append(machine)
    try:
        with mock.patch.object(cuda_context, "load_driver", streams.Driver):
            yield machine
    finally:
        gpu.active_gpus.remove(machine)
        for name in modules:
            sys.modules.pop(name, None)
        sys.modules.update(original_modules)
        _clear_backend_caches()


def _clear_backend_caches():
    for module in (cuda_runtime, launch, transfer):
        module.clear_caches()
