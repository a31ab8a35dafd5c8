"""The costs of prediction on the emulated GPU, and its behavior when memory is limited."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

from gpuforest import IsolationForest, RandomForestClassifier, RandomForestRegressor
from gpuforest._runtime import cuda_runtime
from gpuforest.backends import select_backend
from gpuforest.backends.cuda import traverse
from gpuforest.data.dataset import Dataset
from tests.backends.random_forests import make_random_dataset, random_forest, reference_predict

rng = np.random.default_rng(0)
X = rng.normal(size=(6000, 4)).astype(np.float32)
LABELS = rng.integers(9, size=(60, 2))
MEMORY_BYTES = 40_000  # less than X, or 8 bytes for each of its rows


def fit_on_cpu(estimator_class, y=None, **params):
    return estimator_class(n_estimators=3, random_state=0, device="cpu", **params).fit(X[:60], y)


def measure_costs(gpu, call, rows):
    """Return (launches including CuPy's, syncs, bytes uploaded, bytes downloaded) after warm-up."""
    call(rows)
    counters = gpu.counters
    counters.reset()
    call(rows)
    launches = counters.launches.total() + counters.array_operations
    return launches, counters.syncs, counters.bytes_uploaded, counters.bytes_downloaded


def test_predict_one_chunk_has_exact_costs(emulated):
    model = fit_on_cpu(RandomForestClassifier, LABELS[:, 0] % 2).set_params(device="cuda")
    isolation = fit_on_cpu(IsolationForest).set_params(device="cuda")
    assert measure_costs(emulated, model.predict_proba, X[:1]) == (2, 2, 16, 16 + 4)
    assert measure_costs(emulated, model.predict, X[:500]) == (3, 2, 500 * 16, 500 * 4 + 4)
    rows = cuda_runtime.import_cupy().asarray(X[:500])
    assert measure_costs(emulated, model.predict_proba, rows) == (2, 1, 0, 4)
    assert measure_costs(emulated, isolation.score_samples, rows) == (3, 1, 0, 4)


def test_predict_many_chunks_bounds_syncs_and_memory(emulated, monkeypatch):
    monkeypatch.setattr(traverse, "CHUNK_BYTES", X[:1536].nbytes)
    model = fit_on_cpu(RandomForestClassifier, LABELS[:, 0] % 2).set_params(device="cuda")
    launches, syncs, bytes_uploaded, bytes_downloaded = measure_costs(
        emulated, model.predict_proba, X
    )
    assert (launches, bytes_uploaded, bytes_downloaded) == (4 + 1, X.nbytes, len(X) * 16 + 4)
    assert syncs <= 2 * 4 + 1
    assert emulated.counters.peak_bytes - emulated.counters.live_bytes <= 5 * X[:1536].nbytes + 512


CALLS = [
    (RandomForestClassifier, LABELS[:, 0], {}, "predict", ()),
    (RandomForestClassifier, LABELS[:, 0], {}, "predict_log_proba", ()),
    (RandomForestClassifier, LABELS[:, 0], {}, "apply", ()),
    (RandomForestClassifier, LABELS[:, 0], {}, "proximity", (X[:3],)),
    (RandomForestRegressor, X[:60, 0], {}, "predict_quantiles", ([0.2, 0.9],)),
    (RandomForestRegressor, X[:60, 0], {"keep_targets": True}, "predict_quantiles", (0.5,)),
    (IsolationForest, None, {}, "predict", ()),
]


@pytest.mark.parametrize(("estimator_class", "y", "params", "name", "args"), CALLS)
def test_host_input_larger_than_gpu_memory_matches_cpu(
    emulated, estimator_class, y, params, name, args
):
    model = fit_on_cpu(estimator_class, y, **params)
    expected = getattr(model, name)(X, *args)
    emulated.memory_bytes = MEMORY_BYTES
    actual = getattr(model.set_params(device="cuda"), name)(X, *args)
    assert model.device_ == "cuda:0"
    assert_array_equal(actual, expected, strict=True)


def test_nearest_result_larger_than_gpu_memory_matches_cpu(emulated):
    model = fit_on_cpu(RandomForestClassifier, LABELS[:, 0])
    expected = model.nearest(X[:200], X[:40], 30)
    emulated.memory_bytes = MEMORY_BYTES
    assert_array_equal(model.set_params(device="cuda").nearest(X[:200], X[:40], 30), expected)


def test_multioutput_predict_with_limited_memory_matches_cpu(emulated):
    model = fit_on_cpu(RandomForestClassifier, LABELS)
    expected = model.predict(X[:1000])
    emulated.memory_bytes = 100_000
    assert_array_equal(model.set_params(device="cuda").predict(X[:1000]), expected, strict=True)


@pytest.mark.parametrize("layout", [np.asfortranarray, scipy.sparse.csr_matrix])
def test_streamed_predict_matches_reference_and_rejects_infinity(emulated, layout):
    forest = random_forest([30] * 3, n_features=20, width=12)
    values = make_random_dataset(forest, 700).values
    emulated.memory_bytes = MEMORY_BYTES
    with select_backend("cuda") as gpu:
        dataset = Dataset(layout(values))
        assert_array_equal(gpu.predict(forest, dataset), reference_predict(forest, dataset))
        values[-1, 7] = np.inf
        with pytest.raises(ValueError, match="infinity in column 7"):
            gpu.predict(forest, Dataset(layout(values)))


def test_predict_oversized_forest_reports_required_bytes(emulated):
    forest = random_forest([900] * 3)
    dataset = make_random_dataset(forest, 40)
    emulated.memory_bytes = 100_000
    with select_backend("cuda") as gpu:
        with pytest.raises(MemoryError, match=r"needs [\d,]+ bytes on cuda:0") as caught:
            gpu.predict(forest, dataset)
        assert emulated.counters.live_bytes == 0
        needed_bytes = int(str(caught.value).split("needs ")[1].split()[0].replace(",", ""))
        emulated.memory_bytes = needed_bytes + 8 * 512  # each array is rounded up
        assert_array_equal(gpu.predict(forest, dataset).get(), reference_predict(forest, dataset))
        assert emulated.counters.live_bytes < needed_bytes / 2


def test_predict_oversized_device_result_raises_memory_error(emulated):
    model = fit_on_cpu(RandomForestClassifier, LABELS[:, 0])
    expected = model.predict_proba(X[:20])
    rows = cuda_runtime.import_cupy().asarray(X[:1024])
    emulated.memory_bytes = MEMORY_BYTES
    with pytest.raises(MemoryError, match=f"{1024 * 9 * 8:,} bytes"):
        model.set_params(device="cuda").predict_proba(rows)
    assert_array_equal(model.predict_proba(rows[:20]).get(), expected)
