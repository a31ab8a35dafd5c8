"""With little GPU memory, a fit produces the same forest or raises MemoryError without leaks."""

import gc
import re

import numpy as np
import pytest
import scipy.sparse

from gpuforest import ExtraTreesClassifier, RandomForestClassifier
from gpuforest._runtime import cuda_runtime
from gpuforest.backends import select_backend
from gpuforest.backends.config import TrainingConfig
from gpuforest.data.dataset import Dataset
from gpuforest.model.sampling import SamplingSpec
from tests.emulator import memory
from tests.training.cases import assert_same_forest

RNG = np.random.default_rng(0)
X = RNG.normal(size=(1500, 6)).astype(np.float32)
y = (X[:, 0] + RNG.normal(size=len(X)) > 0).astype(int)


@pytest.fixture
def gpu(emulated):
    """Disable the garbage collector, so that memory in a reference cycle counts as leaked."""
    gc.disable()
    yield emulated
    gc.enable()


def make_model(device, estimator_class=RandomForestClassifier, n_trees=8):
    return estimator_class(n_trees, max_depth=3, random_state=0, device=device)


def assert_fit_matches_cpu(estimator_class=RandomForestClassifier, n_trees=8, rows=X, labels=y):
    actual, expected = (
        make_model(device, estimator_class, n_trees).fit(rows, labels) for device in ("cuda", "cpu")
    )
    assert_same_forest(actual.forest_.to_host(), expected.forest_)


def parse_needed_bytes(error):
    return 2**20 * float(re.search(r"needs [a-z ]+([\d.]+) MiB", str(error))[1])


@pytest.mark.parametrize("estimator_class", [RandomForestClassifier, ExtraTreesClassifier])
def test_fit_sizes_batches_to_free_memory(gpu, estimator_class):
    gpu.memory_bytes = 400_000
    assert_fit_matches_cpu(estimator_class)
    assert 1 < gpu.counters.launches["init_root_nodes"] < 8
    assert gpu.counters.live_bytes == 0


@pytest.mark.parametrize("estimator_class", [RandomForestClassifier, ExtraTreesClassifier])
def test_fit_retries_when_free_memory_is_overreported(gpu, monkeypatch, estimator_class):
    """This happens when another process allocates the memory, or the pool is fragmented."""
    gpu.memory_bytes = 200_000
    monkeypatch.setattr(cuda_runtime, "get_free_bytes", lambda: 8_000_000)
    assert_fit_matches_cpu(estimator_class)
    assert gpu.counters.live_bytes == 0


def test_fit_disables_code_cache_when_memory_is_low(gpu):
    rows = RNG.integers(0, 50, (4000, 32)).astype(np.float32)
    labels = rows[:, 0] > rows[:, 1]
    model = RandomForestClassifier(1, max_depth=2, max_features=None, bootstrap=False)
    expected = model.set_params(device="cpu", random_state=0).fit(rows, labels).forest_
    model.set_params(device="cuda").fit(rows, labels)
    gpu.memory_bytes = gpu.counters.peak_bytes - rows.nbytes // 2  # the cache is as large as X
    assert_same_forest(model.fit(rows, labels).forest_.to_host(), expected)


@pytest.mark.parametrize("error", [memory.OutOfMemoryError, MemoryError])
def test_fit_recovers_from_any_single_allocation_failure(gpu, monkeypatch, error):
    allocate, calls, failing_call = memory.Allocation.__init__, [], None

    def allocate_or_fail(allocation, size):
        calls.append(size)
        if len(calls) == failing_call:
            raise error(size, 0)
        allocate(allocation, size)

    assert cuda_runtime.get_unavailable_reason(0) is None
    monkeypatch.setattr(memory.Allocation, "__init__", allocate_or_fail)
    assert_fit_matches_cpu(n_trees=2, rows=X[:60], labels=y[:60])
    for failing_call in range(1, len(calls) + 1):
        calls.clear()
        assert_fit_matches_cpu(n_trees=2, rows=X[:60], labels=y[:60])
        assert len(calls) > failing_call and gpu.counters.live_bytes == 0


@pytest.mark.parametrize(
    ("dtype", "n_values", "random_thresholds", "encoded_bytes_per_element"),
    [(np.float64, 20, False, 2), (np.float32, None, True, 4), (np.float32, None, False, 8)],
)
def test_encode_peak_memory_is_near_result_size(
    gpu, dtype, n_values, random_thresholds, encoded_bytes_per_element
):
    rng = np.random.default_rng(0)
    # 67,000 distinct values need wide codes.
    shape = (1000, 150) if n_values or random_thresholds else (67_000, 12)
    values = (rng.integers(0, n_values, shape) if n_values else rng.random(shape)).astype(dtype)
    gpu.memory_bytes = int(1.15 * encoded_bytes_per_element * values.size)
    config = TrainingConfig(SamplingSpec("all", 0, len(values)), None, None, 1, random_thresholds)
    with select_backend("cuda") as backend:
        codes = backend.encode(Dataset(values), config)
    assert gpu.counters.live_bytes > 0.99 * encoded_bytes_per_element * values.size
    if not random_thresholds:
        ranks = (
            (codes.narrow if n_values else codes.wide)
            .get()
            .reshape(shape, order="FC"[not n_values])
        )
        for column in (0, -1):
            _, expected = np.unique(values[:, column], return_inverse=True)
            np.testing.assert_array_equal(ranks[:, column], expected)


def test_fit_many_classes_with_low_memory_matches_cpu(gpu):
    gpu.memory_bytes = 1_500_000
    assert_fit_matches_cpu(n_trees=4, rows=X[:900], labels=np.arange(900) % 400)
    assert gpu.counters.launches["split_wide_medium_nodes"]


@pytest.mark.parametrize(
    ("stage", "n_rows", "n_columns", "is_sparse"),
    [("Encoding", 2000, 60, False), ("Encoding", 2000, 60, True), ("Growing", 20_000, 1, False)],
)
def test_fit_insufficient_memory_reports_required_bytes(gpu, stage, n_rows, n_columns, is_sparse):
    rows = np.random.default_rng(0).random((n_rows, n_columns), np.float32)
    labels = rows[:, 0] > 0.5
    rows = scipy.sparse.csr_array(rows) if is_sparse else rows
    gpu.memory_bytes = 500_000
    model = make_model("cuda", n_trees=1)
    with pytest.raises(MemoryError, match=f"{stage}.*cuda:0 has 0.[345] MiB free") as caught:
        model.fit(rows, labels)
    assert gpu.counters.live_bytes == 0  # although the traceback is still referenced
    assert not hasattr(model, "forest_")
    gpu.memory_bytes += int(parse_needed_bytes(caught.value))
    assert_fit_matches_cpu(n_trees=1, rows=rows, labels=labels)
