"""Trees on a very sparse matrix against those on its dense copy."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

from gpuforest import DecisionTreeClassifier, DecisionTreeRegressor
from gpuforest.backends import encode_sparse
from gpuforest.backends.cpu import grow


def make_matrix(rng):
    """Return columns that are full, frequent, rare and empty, with both signs and some NaN."""
    X = rng.normal(size=(600, 200)).astype(np.float32)
    X[rng.random(X.shape) < 0.05] = np.nan
    X[rng.random(X.shape) >= np.r_[1, 0.5, 0.2, [0.02] * 195, 0, 0]] = 0
    return X


@pytest.mark.parametrize("n_jobs", [1, 2])
@pytest.mark.parametrize(
    ("estimator_class", "n_targets", "params"),
    [
        (DecisionTreeClassifier, 2, {}),
        (DecisionTreeClassifier, 5, {"min_samples_leaf": 2}),
        (DecisionTreeClassifier, 5, {"splitter": "random"}),
        (DecisionTreeRegressor, 50, {"max_features": None}),
        (DecisionTreeRegressor, 4, {"criterion": "absolute_error"}),
    ],
)
def test_fit_on_sparse_matrix_matches_dense_copy(
    monkeypatch, estimator_class, n_targets, params, n_jobs
):
    monkeypatch.setattr(encode_sparse, "_ELEMENTS_PER_TASK", 300)
    monkeypatch.setattr(grow, "SHARED_VALUES", 100)
    rng = np.random.default_rng(0)
    X = make_matrix(rng)
    y, weights = rng.integers(0, n_targets, len(X)), rng.uniform(0.5, 2, len(X))
    params = {"max_features": 30, "random_state": 0, "device": "cpu", "n_jobs": n_jobs} | params
    actual, expected = (
        estimator_class(**params).fit(matrix, y, weights).forest_
        for matrix in (scipy.sparse.csr_array(X), X)
    )
    for name, array in expected.get_arrays().items():
        assert_array_equal(getattr(actual, name), array, strict=True)
