import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal
from sklearn.base import clone

import gpuforest
from gpuforest import ExtraTreesRegressor, RandomForestRegressor
from gpuforest.inspection import chunks

QUANTILES = [0, 0.05, 0.3, 0.5, 0.95, 1]
PARAMS = {"n_estimators": 7, "random_state": 0, "device": "cpu"}
_rng = np.random.default_rng(0)
X = np.vstack([_rng.integers(3, size=(60, 2)), _rng.normal(size=(60, 2))])
Y = X[:, 0] + _rng.normal(size=120)


def assert_matches_keep_targets(model, X, y, weights=None):
    reference = clone(model).set_params(keep_targets=True, device="cpu").fit(X, y, weights)
    actual = model.fit(X, y, weights).predict_quantiles(X[40:70], QUANTILES)
    assert_array_equal(actual, reference.predict_quantiles(X[40:70], QUANTILES))


@pytest.mark.parametrize("weights", [None, np.arange(120) % 4 / 3], ids=["unweighted", "weighted"])
@pytest.mark.parametrize("estimator_class", [RandomForestRegressor, ExtraTreesRegressor])
def test_default_quantiles_with_ties_equal_keep_targets(device, estimator_class, weights):
    assert_matches_keep_targets(estimator_class(**PARAMS | {"device": device}), X, Y, weights)


@pytest.mark.parametrize(
    ("options", "features", "y"),
    [
        ({}, X, np.column_stack([Y, Y > 0])),
        ({}, scipy.sparse.csr_array(X), Y),
        ({}, np.where(X == 1, np.nan, X), Y),
        ({}, pd.DataFrame({"x": X[:, 0].round(), "id": [f"u{i % 50}" for i in range(120)]}), Y),
        ({"criterion": "poisson"}, X, np.maximum(Y, 0).round()),
        ({"criterion": "absolute_error"}, X, Y),
    ],
    ids=["outputs", "sparse", "missing", "categories", "poisson", "absolute_error"],
)
def test_default_quantiles_for_any_input_equal_keep_targets(monkeypatch, options, features, y):
    monkeypatch.setattr(chunks, "SCRATCH_BYTES", 3000)
    assert_matches_keep_targets(RandomForestRegressor(**PARAMS, **options), features, y)


def test_default_quantiles_of_two_equal_rows_return_both_targets():
    model = ExtraTreesRegressor(**PARAMS).fit(np.vstack([X[60:], X[60]]), np.append(Y[60:], 99))
    assert model.predict_quantiles(X[60:62], [0.1, 0.9]).tolist() == [[Y[60], 99], [Y[61]] * 2]


def test_tied_targets_size_is_per_row_not_per_row_and_tree():
    model = RandomForestRegressor(50, random_state=0, device="cpu")
    assert model.fit(X[60:], Y[60:])._state.leaf_targets is None
    model.fit(np.arange(5000)[:, None] % 4, np.arange(5000.0))
    assert sum(array.nbytes for array in vars(model._state.leaf_targets).values()) < 17 * 5000


def test_tied_targets_survive_save_pickle_and_warm_start(tmp_path):
    model = RandomForestRegressor(**PARAMS).fit(X, Y)
    model.save(tmp_path / "model")
    warm = RandomForestRegressor(**PARAMS | {"n_estimators": 2}, warm_start=True).fit(X, Y)
    warm.set_params(n_estimators=7).fit(X, Y)
    expected = model.predict_quantiles(X, QUANTILES)
    for copy in (gpuforest.load(tmp_path / "model"), pickle.loads(pickle.dumps(model)), warm):
        assert_array_equal(copy.predict_quantiles(X, QUANTILES), expected)


@pytest.mark.parametrize("name", ["rows", "row_group", "pair_leaf", "pair_group"])
def test_tied_targets_with_an_index_out_of_range_raise_value_error(name):
    model = RandomForestRegressor(**PARAMS).fit(X, Y)
    tied = model._state.leaf_targets
    with pytest.raises(ValueError, match="corrupt"):
        replace(tied, **{name: getattr(tied, name) + 1000}).check(
            model.forest_, model._state.sampling
        )


def test_quantiles_without_the_tied_targets_warn_or_raise():
    def convert(first_row, y):
        model = ExtraTreesRegressor(**PARAMS).fit(np.vstack([X[first_row:], X[-1]]), y)
        return gpuforest.from_sklearn(model.to_sklearn())

    with pytest.warns(UserWarning, match="too narrow"):
        convert(60, np.append(Y[60:], 9)).predict_quantiles(X, 0.5)
    with pytest.raises(ValueError, match="keep_targets=True"):
        convert(0, np.append(Y, 9)).predict_quantiles(X, 0.5)
