"""Fixtures that run one test body on the CPU and on a GPU, real or emulated."""

import pytest

from gpuforest._runtime import cuda_runtime
from gpuforest.backends import select_backend
from tests import emulator


def pytest_addoption(parser):
    parser.addoption("--hardware", action="store_true", help="use the real GPU, not the emulator")


@pytest.fixture
def emulated():
    """Yield the emulated GPU and its counters, even under --hardware."""
    emulator.skip_if_unavailable(emulator.get_unavailable_reason())
    with emulator.emulated_gpu() as gpu:
        yield gpu


@pytest.fixture
def cuda(request):
    """Enable device="cuda" and return the matching `cupy` module, real or emulated."""
    if request.config.getoption("--hardware"):
        assert cuda_runtime.get_unavailable_reason(0) is None
    else:
        request.getfixturevalue("emulated")
    return cuda_runtime.import_cupy()


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda":
        request.getfixturevalue("cuda")
    return request.param


@pytest.fixture
def backend(device):
    with select_backend(device) as selected_backend:
        yield selected_backend
