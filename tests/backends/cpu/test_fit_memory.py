"""The peak memory of a fit on the CPU, as allocated by NumPy."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpuforest import DecisionTreeClassifier, IsolationForest, RandomForestClassifier


def measure_peak_bytes(model, X, y):
    model.fit(X[:300], y[:300])  # compiles
    tracemalloc.start()
    try:
        model.fit(X, y)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("estimator_class", "max_fraction"), [(RandomForestClassifier, 1.0), (IsolationForest, 0.2)]
)
def test_fit_on_wide_table_allocates_less_than_its_size(estimator_class, max_fraction):
    X = np.random.default_rng(0).random((1_000, 4_000), np.float32)
    model = estimator_class(n_estimators=10, device="cpu", n_jobs=1)
    assert measure_peak_bytes(model, X, X[:, 0] > 0.5) < max_fraction * X.nbytes


def test_fit_with_codes_narrowed_in_place_reproduces_targets():
    X = np.random.default_rng(0).integers(0, 50, (70_000, 3)).astype(np.float32)
    X[::7, 2] = np.nan
    y = (X[:, 0] > 20) + 2 * (X[:, 1] > 5) + 4 * np.isnan(X[:, 2])
    model = DecisionTreeClassifier(device="cpu").fit(X, y)
    assert model.get_n_leaves() == 8
    assert_array_equal(model.predict(X), y)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("estimator_class", [RandomForestClassifier, IsolationForest])
def test_fit_on_reversed_strided_view_matches_contiguous_copy(estimator_class, dtype):
    matrix = np.random.default_rng(0).normal(size=(600, 8)).round(1).astype(dtype)
    matrix[::11, 3] = np.nan
    view = matrix[::-2, ::-2]
    view.flags.writeable = False
    actual, expected = (
        estimator_class(n_estimators=3, random_state=0, device="cpu")
        .fit(X, view[:, 0] > view[:, 1])
        .forest_
        for X in (view, view.copy())
    )
    assert actual.threshold.tobytes() == expected.threshold.tobytes()
