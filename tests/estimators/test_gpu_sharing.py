"""Several GPUs, other allocators and streams, in the emulator."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpuforest import DeviceFallbackWarning, RandomForestClassifier
from gpuforest.__main__ import main
from gpuforest._runtime import cuda_runtime
from gpuforest.backends import select_backend
from tests import emulator
from tests.estimators.common import assert_same_forest, make_dataset, make_estimator

X, y = make_dataset(60)
OUT_OF_MEMORY, DEVICE_UNAVAILABLE = 2, 46


@pytest.fixture
def machine():
    emulator.skip_if_unavailable(emulator.get_unavailable_reason())
    with emulator.emulated_gpu(devices=2, memory_bytes=1 << 28) as machine:
        yield machine


def run_in_new_thread(function):
    """A new thread's current device is 0."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def upload_to_second_gpu(array):
    def upload():
        cuda_runtime.import_cupy().cuda.runtime.setDevice(1)
        return cuda_runtime.import_cupy().asarray(array)

    return run_in_new_thread(upload)


@pytest.mark.parametrize("device", ["cuda:1", "cuda", "auto", "cpu"])
def test_fit_with_rows_on_second_gpu_creates_no_other_context(machine, device, tmp_path):
    rows, model = upload_to_second_gpu(X), make_estimator(RandomForestClassifier, device=device)
    run_in_new_thread(lambda: model.fit(rows, y))
    assert run_in_new_thread(lambda: model.predict_proba(rows)).device.id == 1
    assert model.device_ == ("cpu" if device == "cpu" else "cuda:1")
    run_in_new_thread(lambda: model.save(tmp_path / "model"))
    assert machine.contexts == {1}


def test_select_backend_with_array_interface_only_selects_its_gpu(machine):
    rows = upload_to_second_gpu(X)

    class ForeignArray:
        __cuda_array_interface__ = rows.__cuda_array_interface__

    assert select_backend("cuda", data=ForeignArray()).name == "cuda:1"
    assert machine.contexts == {1}


@pytest.mark.parametrize("status", [OUT_OF_MEMORY, DEVICE_UNAVAILABLE])
def test_fit_with_first_gpu_unavailable_uses_current_gpu(machine, status):
    machine.context_errors[0] = status
    cuda_runtime.import_cupy().cuda.runtime.setDevice(1)
    assert make_estimator(RandomForestClassifier, device="cuda").fit(X, y).device_ == "cuda:1"


def test_fit_on_second_gpu_restores_device_that_has_context(machine):
    cuda = cuda_runtime.import_cupy().cuda.runtime
    cuda.setDevice(0)
    make_estimator(RandomForestClassifier, device="cuda:1").fit(X, y)
    assert cuda.getDevice() == 0


@pytest.mark.parametrize("status", [OUT_OF_MEMORY, DEVICE_UNAVAILABLE])
def test_model_after_gpu_becomes_available_uses_it(machine, status):
    machine.context_errors[0] = status
    with pytest.warns(DeviceFallbackWarning, match="full or in exclusive use"):
        model = make_estimator(RandomForestClassifier, device="cuda").fit(X, y)
    with warnings.catch_warnings(action="error"):
        expected = model.predict(X)
    assert model.device_ == "cpu"
    machine.context_errors.clear()
    assert_array_equal(model.predict(X), expected)
    assert model.device_ == "cuda:0"


def test_main_with_first_gpu_unavailable_reports_second(machine, capsys, monkeypatch):
    machine.context_errors[0] = DEVICE_UNAVAILABLE
    monkeypatch.setattr("gpuforest.__main__._CHECKED_ESTIMATORS", [RandomForestClassifier])
    assert main() == 0
    report = capsys.readouterr().out
    assert "cuda:0: not usable" in report and "cuda:1: Emulated T4" in report


def test_free_bytes_with_external_pool_counts_it(machine):
    machine.external_pool_bytes = machine.memory_bytes - 4096
    allocation = cuda_runtime.import_cupy().empty(machine.memory_bytes - (8 << 20), np.uint8)
    available = machine.external_pool_bytes - allocation.nbytes
    assert 0.75 * available <= cuda_runtime.get_free_bytes() <= available
    assert machine.used_bytes[0] == allocation.nbytes
    model = make_estimator(RandomForestClassifier, device="cuda").fit(X, y)
    assert_same_forest(model, make_estimator(RandomForestClassifier, device="cpu").fit(X, y))


def test_free_bytes_with_second_cupy_pool_counts_it(machine, monkeypatch):
    cuda = cuda_runtime.import_cupy().cuda
    pool = cuda.MemoryPool()
    pool.free_bytes = lambda: 512
    monkeypatch.setattr(cuda, "get_allocator", lambda: pool.malloc)
    assert cuda_runtime.get_free_bytes() == machine.memory_bytes + 512


def test_fit_on_non_blocking_stream_completes_before_returning(cuda):
    model = make_estimator(RandomForestClassifier, device="cuda", warm_start=True)
    with cuda.cuda.Stream(non_blocking=True) as stream:
        for tree_count in (2, 4):
            model.set_params(n_estimators=tree_count).fit(X, y)
            assert stream.done
    assert_same_forest(model, make_estimator(RandomForestClassifier, device="cpu").fit(X, y))


def test_forest_copy_on_non_blocking_stream_completes_before_it_is_cached(cuda):
    forest = make_estimator(RandomForestClassifier, device="cpu").fit(X, y).forest_
    with select_backend("cuda") as backend, cuda.cuda.Stream(non_blocking=True) as stream:
        forest.to_backend(backend)
        assert stream.done
