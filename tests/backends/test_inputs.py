"""The transfers of X to a GPU, counted by the emulator, and the rounding of float64 rows."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

from gpuforest import (
    DecisionTreeRegressor,
    IsolationForest,
    RandomForestClassifier,
    RandomForestRegressor,
)
from gpuforest._runtime.arrays import to_host
from gpuforest.backends import select_backend
from gpuforest.backends.cuda import inputs, rounding, traverse
from gpuforest.data import columns
from tests.backends.test_prediction_costs import measure_costs
from tests.training.test_costs import measure_fit

FLOAT32_MAX, FLOAT32_STEP = float(np.finfo(np.float32).max), 2.0**-149


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def long_columns(monkeypatch):
    monkeypatch.setattr(columns, "MIN_LONG_COLUMN_ROWS", 100)


def make_frame(rng, row_count):
    return pd.DataFrame(
        {
            "price": rng.normal(size=row_count).round(2),
            "ratio": rng.normal(size=row_count).astype(np.float32),
            "count": rng.integers(50, size=row_count),
            "flag": rng.random(row_count) < 0.5,
            "empty": np.nan,
            "color": rng.choice(["red", "green", "blue"], row_count),
        }
    )


@pytest.mark.parametrize(
    ("model", "result_bytes_per_row"),
    [
        (RandomForestClassifier(12, max_depth=2, oob_score=True, max_samples=100), 2 * 8),
        (RandomForestRegressor(2, max_depth=2, keep_targets=True), 2 * 8),
        (RandomForestRegressor(2), 8 + 1),  # equal rows have tied targets
        (IsolationForest(n_estimators=2, max_samples=16, contamination=0.1), 8),
    ],
)
def test_fit_with_results_on_training_rows_uploads_x_once(
    emulated, rng, model, result_bytes_per_row
):
    X = np.tile(rng.normal(size=(4, 40)).astype(np.float32), (150, 1))
    y = rng.integers(2, size=len(X))
    cost = measure_fit(emulated, model, X, y)
    assert X.nbytes < cost.bytes_uploaded < 1.1 * X.nbytes
    assert cost.bytes_downloaded < result_bytes_per_row * len(X) + 2048
    assert cost.live_bytes < X.nbytes / 4  # the model does not keep X


@pytest.mark.parametrize("layout", ["C", "F", "strided"])
def test_round_matrix_matches_saturating_numpy_cast(cuda, rng, layout):
    neighbors = rng.integers(0x7F7F_FFFF, size=500).astype(np.uint32)
    neighbors[:8] = [0, 1, 2, 3, 2**23 - 2, 2**23 - 1, 2**23, 2**24 - 1]
    ties = sum((neighbors + step).view(np.float32).astype(float) for step in (0, 1)) / 2
    extremes = [0, 5e-324, 1e-300, FLOAT32_MAX, 3.5e38, 1e308, np.inf, np.nan]
    values = np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), extremes])
    values = np.column_stack([values, -values])
    expected = np.where(np.isinf(values), values, values.clip(-FLOAT32_MAX, FLOAT32_MAX))
    source = cuda.asarray(values, order="F" if layout == "F" else "C")
    rows = slice(None, None, -3 if layout == "strided" else 1)
    with select_backend("cuda") as gpu:
        actual = rounding.round_matrix(gpu, source[rows]).get()
    assert_array_equal(actual, expected[rows].astype(np.float32), strict=True)


@pytest.mark.parametrize("container", ["array", "device", "sparse", "frame"])
@pytest.mark.parametrize(
    ("training_values", "row_dtype"),
    [
        ([-3e38, -0.3, -0.1, 0, 0.1, 0.3, 3e38, np.nan], np.float32),
        (FLOAT32_STEP * np.arange(-3, 4), np.float32),
        ([1, np.nan], np.float32),
        ([0, 1, 1 + 1e-12], np.float64),
        ([0, 1e39, 1e40], np.float64),
    ],
)
def test_float64_rows_are_rounded_only_if_leaves_are_unchanged(
    cuda, long_columns, monkeypatch, training_values, row_dtype, container
):
    monkeypatch.setattr(traverse, "SMALL_BYTES", 0)
    monkeypatch.setattr(traverse, "DEVICE_CHUNK_BYTES", 200)
    values = np.array(training_values, float)
    model = DecisionTreeRegressor(device="cpu").fit(values[:, None], np.arange(len(values)))
    thresholds = model.forest_.threshold[model.forest_.threshold < 1e300]
    near = [np.nextafter(thresholds, direction) for direction in (-np.inf, np.inf)]
    X = np.resize(np.concatenate([values, thresholds, *near, [-1e300, 1e300]]), (100, 1))
    convert = {
        "array": np.asarray,
        "device": cuda.asarray,
        "sparse": scipy.sparse.csr_array,
        "frame": pd.DataFrame,
    }[container]
    expected = model.apply(X)
    assert_array_equal(to_host(model.set_params(device="cuda").apply(convert(X))), expected)
    with select_backend("cuda") as gpu:
        assert rounding.select_row_dtype(gpu, model.forest_, X.dtype) == row_dtype
    X[70] = -np.inf
    with pytest.raises(ValueError, match="infinity in column 0"):
        model.predict(convert(X))


def test_predict_float64_rows_halves_upload_and_shares_float32_nodes(emulated, rng):
    X = rng.normal(size=(500, 4))
    model = RandomForestRegressor(3, random_state=0, device="cpu").fit(X, X[:, 0])
    model.set_params(device="cuda").predict(X.astype(np.float32))
    live_bytes = emulated.counters.live_bytes
    assert measure_costs(emulated, model.predict, X) == (2, 2, X.nbytes // 2, 500 * 8 + 4)
    assert emulated.counters.live_bytes == live_bytes


@pytest.mark.parametrize("column_count", [5, 6], ids=["numeric", "text"])
def test_long_frame_is_uploaded_without_host_matrix(
    emulated, long_columns, monkeypatch, rng, column_count
):
    X = make_frame(rng, 1000).iloc[:, :column_count]
    y = X["price"] + X["ratio"] > 0
    expected = RandomForestClassifier(2, max_depth=3, random_state=0, device="cpu").fit(X, y)
    probabilities = expected.predict_proba(X)
    monkeypatch.delattr(columns, "stack_columns")
    monkeypatch.setattr(pd.DataFrame, "to_numpy", None)
    model = RandomForestClassifier(2, max_depth=3)
    assert measure_fit(emulated, model, X, y).bytes_uploaded < 8 * X.size + 8 * len(y) + 2048
    assert model._state.schema.to_record() == expected._state.schema.to_record()
    assert_array_equal(model.predict_proba(X), probabilities, strict=True)
    assert measure_costs(emulated, model.predict, X)[2:] == (4 * X.size, 4 * len(X) + 4)


@pytest.mark.parametrize("memory_fraction", [0, 1], ids=["host", "device"])
def test_long_frame_result_larger_than_gpu_memory_matches_cpu(
    emulated, long_columns, monkeypatch, rng, memory_fraction
):
    monkeypatch.setattr(inputs, "MAX_MEMORY_FRACTION", memory_fraction)
    X = make_frame(rng, 600)
    model = RandomForestClassifier(2, max_depth=2, random_state=0, device="cpu").fit(X, X["count"])
    expected = model.predict_proba(X)
    emulated.memory_bytes = expected.nbytes // 2
    assert_array_equal(model.set_params(device="cuda").predict_proba(X), expected, strict=True)


def test_long_frame_error_names_first_invalid_column(cuda, long_columns, rng):
    X = make_frame(rng, 100).assign(first=1j, second=2j)
    with pytest.raises(ValueError, match=r"column 'first' of X\. Complex"):
        RandomForestClassifier(1, device="cuda", n_jobs=4).fit(X, X["flag"])


@pytest.mark.parametrize("library", ["polars", "pyarrow"])
def test_long_frame_of_other_library_matches_pandas(cuda, long_columns, rng, library):
    module, X = pytest.importorskip(library), make_frame(rng, 100)
    frame = module.from_pandas(X) if library == "polars" else module.table(X)
    actual, expected = (
        RandomForestRegressor(2, random_state=0, device=device, n_jobs=4)
        .fit(rows, X["ratio"])
        .predict(rows)
        for device, rows in [("cuda", frame), ("cpu", X)]
    )
    assert_array_equal(actual, expected)
