import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

import gpuforest
from gpuforest import RandomForestClassifier, RandomForestRegressor
from gpuforest._runtime import cuda_runtime
from gpuforest.backends.fingerprint import compute_fingerprint
from gpuforest.data.dataset import Dataset
from gpuforest.estimators.inspection import compute_oob_error_curve
from tests.storage.samples import SAVED_DIRECTORY, sample_rows

X = np.random.default_rng(0).normal(size=(100, 3)).round(1)
X[:3, 2] = [np.nan, -0.0, 1e-42]
Y = X[:, 0] + X[:, 1]
SWAPPED = np.r_[:40, 41, 40, 42:100]


def compute_importances(model, X, y):
    return model.oob_permutation_importance(X, y, random_state=0).importances


@pytest.mark.parametrize("call", [compute_importances, compute_oob_error_curve])
@pytest.mark.parametrize(
    ("features", "y", "names"),
    [(X[SWAPPED], Y[SWAPPED], "X and y"), (X + 1, Y, "X"), (X, Y[::-1], "y")],
)
def test_oob_calls_on_other_data_raise_value_error(device, tmp_path, call, features, y, names):
    model = RandomForestRegressor(2, max_depth=2, device=device).fit(X, Y)
    model.save(tmp_path / "model")
    for copy in (model, gpuforest.load(tmp_path / "model")):
        with pytest.raises(ValueError, match=f"row order of {names} differ"):
            call(copy, features, y)


def test_oob_calls_on_training_rows_in_any_container_are_equal(cuda):
    y = np.where(Y > 0, "high", "low")
    model = RandomForestClassifier(3, max_depth=3, random_state=0, device="cuda")
    expected = compute_oob_error_curve(model.fit(cuda.asarray(X), y), X, y)
    containers = [X.astype(np.float32), np.asfortranarray(X), pd.DataFrame(X), X.tolist()]
    containers += [scipy.sparse.csc_array(X), cuda.asarray(X.astype(np.float32))]
    for features in containers:
        assert_array_equal(compute_oob_error_curve(model, features, pd.Series(y)), expected)


@pytest.mark.parametrize("weights", [None, np.arange(50_000) % 3])
def test_fingerprint_of_large_device_array_downloads_only_checksum(emulated, weights):
    values = np.random.default_rng(0).normal(size=(50_000, 4))
    expected = compute_fingerprint(Dataset(values), values[:, :1], weights)
    dataset = Dataset(cuda_runtime.import_cupy().asarray(values), from_device=True)
    emulated.counters.reset()
    assert compute_fingerprint(dataset, values[:, :1], weights) == expected
    assert emulated.counters.bytes_downloaded == 8
    shifted = np.roll(values, 1, axis=0)
    assert not {*compute_fingerprint(Dataset(shifted), shifted[:, :1], weights)} & {*expected}


def test_fingerprint_of_uploaded_host_input_downloads_only_checksum(emulated):
    values = np.random.default_rng(0).normal(size=(4, 2**15)).T
    expected = compute_fingerprint(Dataset(values), values[:, :1], None)
    dataset = Dataset(cuda_runtime.import_cupy().asarray(values))
    emulated.counters.reset()
    assert compute_fingerprint(dataset, values[:, :1], None) == expected
    assert emulated.counters.bytes_downloaded == 8
    assert emulated.counters.array_operations == 0


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_fingerprint_of_special_values_on_device_matches_host(cuda, dtype):
    limit, overflow = np.finfo(dtype).max, 2.0**128 - 2.0**103
    rows = [[np.nan, -np.nan, -0.0], [1e-42, -1.5, np.inf], [-limit, overflow, overflow - 2.0**75]]
    with np.errstate(over="ignore"):
        values = np.array(rows, dtype)
    labels = np.array([[0], [2**24 + 1], [3]], np.int32)
    actual = compute_fingerprint(Dataset(cuda.asarray(values)[::-1]), cuda.asarray(labels), None)
    assert actual == compute_fingerprint(Dataset(values[::-1]), labels, None)


def test_fingerprint_ignores_rows_of_zero_weight():
    weights = np.arange(100) % 4 > 0
    model = RandomForestRegressor(3, random_state=0).fit(X, Y, weights)
    overwritten = np.where(weights[:, None], X, 7.0)
    assert_array_equal(
        compute_oob_error_curve(model, overwritten, Y), compute_oob_error_curve(model, X, Y)
    )


def test_warm_start_with_oob_score_on_reordered_rows_raises_value_error():
    model = RandomForestRegressor(3, warm_start=True, random_state=0).fit(X, Y)
    with pytest.raises(ValueError, match="previous fit"):
        model.set_params(n_estimators=5, oob_score=True).fit(X[SWAPPED], Y[SWAPPED])


def test_version_1_model_without_a_fingerprint_allows_oob_calls_and_warm_start():
    model = gpuforest.load(SAVED_DIRECTORY / "version_1" / "RandomForestRegressor.gpuforest")
    frame = sample_rows(range(40))
    y = frame["size"] + (frame["colour"] == "red")
    assert compute_importances(model, frame, y).mean(axis=1).argmax() == 0
    model.set_params(warm_start=True, n_estimators=5).fit(frame, y, 1 + np.arange(40) % 3 / 2)
    assert len(model.estimators_samples_) == 5
