import pickle
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
from sklearn import ensemble

import gpuforest
from gpuforest import ExtraTreesRegressor, RandomForestRegressor
from gpuforest._runtime.arrays import is_on_device, to_host
from gpuforest.inspection import chunks, leaf_targets

QUANTILES = [0.9, 0, 0.1, 0.25, 0.5, 1]
PARAMS = {"n_estimators": 10, "random_state": 0, "device": "cpu"}


def make_heteroscedastic_data(n_rows, seed):
    rng = np.random.default_rng(seed)
    X = rng.uniform(size=(n_rows, 5))
    return X, 4 * X[:, 0] + (0.2 + 2 * X[:, 1]) * rng.normal(size=n_rows)


X, Y = make_heteroscedastic_data(300, 0)
X_TEST = make_heteroscedastic_data(12, 1)[0]


def compute_reference_quantiles(model, y, weights=None, quantiles=QUANTILES):
    """Compute Meinshausen's weighted quantiles in exact rational arithmetic."""
    if model.bootstrap:
        tree_weights = [np.bincount(rows, minlength=len(y)) for rows in model.estimators_samples_]
    else:
        tree_weights = [np.ones(len(y), int) if weights is None else weights] * model.n_estimators
    training_leaves, order, result = model.apply(X), np.argsort(y), []
    for leaves in model.apply(X_TEST):
        votes = np.zeros(len(y), object)
        for leaf_weights in (training_leaves == leaves).T * tree_weights:
            for row in np.flatnonzero(leaf_weights):
                votes[row] += Fraction(
                    int(leaf_weights[row]), int(leaf_weights.sum()) * len(leaves)
                )
        voters = order[votes[order] > 0]
        cumulative_votes = np.cumsum(votes[voters])
        result.append(
            [y[voters[np.argmax(cumulative_votes >= Fraction(str(q)))]] for q in quantiles]
        )
    return np.array(result)


@pytest.mark.parametrize("weights", [None, np.arange(300) % 4], ids=["unweighted", "weighted"])
@pytest.mark.parametrize(
    "model",
    [
        RandomForestRegressor(**PARAMS),
        RandomForestRegressor(min_samples_leaf=4, keep_targets=True, **PARAMS),
        ExtraTreesRegressor(min_samples_leaf=3, keep_targets=True, **PARAMS),
    ],
    ids=["pure", "bootstrap", "all rows"],
)
def test_quantiles_match_reference_definition(device, model, weights):
    model.set_params(device="cpu").fit(X, Y, weights)
    expected = compute_reference_quantiles(model, Y, weights)
    actual = model.set_params(device=device).predict_quantiles(X_TEST, QUANTILES)
    np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("quantile", [0, 0.3, 1])
def test_scalar_quantile_with_large_leaves_matches_reference(device, quantile):
    model = ExtraTreesRegressor(max_depth=1, keep_targets=True, **PARAMS | {"n_estimators": 35})
    expected = compute_reference_quantiles(
        model.fit(X, Y.round(1)), Y.round(1), quantiles=[quantile]
    )[:, 0]
    actual = model.set_params(device=device).predict_quantiles(X_TEST, quantile)
    np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("keep_targets", [False, True])
def test_multioutput_quantiles_in_small_chunks_match_reference(device, monkeypatch, keep_targets):
    monkeypatch.setattr(chunks, "SCRATCH_BYTES", 1000)
    monkeypatch.setattr(leaf_targets, "ELEMENTS_PER_BATCH", 1000)
    y = np.column_stack([Y, X[:, 2] - Y])
    model = RandomForestRegressor(
        min_samples_leaf=1 + 2 * keep_targets, keep_targets=keep_targets, **PARAMS
    )
    model.fit(X, y)
    expected = np.stack([compute_reference_quantiles(model, column) for column in y.T], axis=1)
    actual = model.set_params(device=device).predict_quantiles(X_TEST, np.float32(QUANTILES))
    np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("keep_targets", [False, True])
def test_quantiles_after_gpu_fit_match_cpu_and_stay_on_device(cuda, keep_targets):
    model = RandomForestRegressor(
        3, min_samples_leaf=1 + keep_targets, keep_targets=keep_targets, random_state=0
    )
    expected = (
        model.set_params(device="cpu").fit(X[:60], Y[:60]).predict_quantiles(X_TEST, QUANTILES)
    )
    model.set_params(device="cuda").fit(cuda.asarray(X[:60]), Y[:60])
    actual = model.predict_quantiles(cuda.asarray(X_TEST), QUANTILES)
    assert is_on_device(actual)
    np.testing.assert_array_equal(to_host(actual), expected)


def test_extreme_quantiles_include_rows_of_tiny_weight(device):
    model = ExtraTreesRegressor(keep_targets=True, **PARAMS)
    model.fit(np.zeros((4, 1)), [1, 2, 3, 4], sample_weight=[1e-30, 1, 1e-30, 0])
    actual = model.set_params(device=device).predict_quantiles([[0]], [0, 0.01, 0.99, 1])
    assert actual.tolist() == [[1, 2, 2, 3]]


@pytest.mark.parametrize("options", [{}, {"min_samples_leaf": 10, "keep_targets": True}])
def test_quantile_interval_has_nominal_coverage_and_tracks_noise(options):
    model = RandomForestRegressor(random_state=0, device="cpu", **options)
    X_test, y_true = make_heteroscedastic_data(4000, 3)
    low, high = (
        model.fit(*make_heteroscedastic_data(2000, 2)).predict_quantiles(X_test, [0.1, 0.9]).T
    )
    assert 0.75 <= np.mean((low <= y_true) & (y_true <= high)) <= 0.85
    assert np.corrcoef(high - low, X_test[:, 1])[0, 1] > 0.75


def test_quantiles_of_pure_leaves_match_quantile_forest():
    package = pytest.importorskip("quantile_forest")
    reference = package.RandomForestQuantileRegressor(21, random_state=0).fit(X, Y)
    model = gpuforest.from_sklearn(ensemble.RandomForestRegressor(21, random_state=0).fit(X, Y))
    quantiles = [0.1, 0.5, 0.9]  # with 21 votes, quantile_forest does not interpolate at these
    np.testing.assert_allclose(
        model.predict_quantiles(X_TEST, quantiles), reference.predict(X_TEST, quantiles)
    )


def test_quantiles_under_growth_limit_require_keep_targets():
    model = RandomForestRegressor(max_depth=12, **PARAMS).fit(X, Y)
    with pytest.raises(ValueError, match="keep_targets=True"):
        model.predict_quantiles(X_TEST, 0.5)


@pytest.mark.parametrize("keep_targets", [False, True])
def test_quantiles_under_monotonic_cst_raise_value_error(keep_targets):
    model = RandomForestRegressor(
        monotonic_cst=[1, 0, 0, 0, 0], keep_targets=keep_targets, **PARAMS
    )
    with pytest.raises(ValueError, match="does not support monotonic_cst"):
        model.fit(X, Y).predict_quantiles(X_TEST, 0.5)


@pytest.mark.parametrize("quantiles", [-0.1, [0.5, 90], np.nan, [], [[0.5]], "median", None])
def test_invalid_quantiles_raise_value_error(quantiles):
    with pytest.raises(ValueError, match="numbers from 0 to 1"):
        RandomForestRegressor(**PARAMS).fit(X, Y).predict_quantiles(X_TEST, quantiles)


def test_leaf_targets_survive_serialization_and_are_validated(tmp_path):
    model = RandomForestRegressor(max_depth=3, keep_targets=True, **PARAMS).fit(X, Y)
    expected = model.predict_quantiles(X_TEST, QUANTILES)
    model.save(tmp_path / "model")
    for copy in (gpuforest.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(copy.predict_quantiles(X_TEST, QUANTILES), expected)
    corrupt = replace(model._state.leaf_targets, rank=model._state.leaf_targets.rank + 1)
    model._set_state(replace(model._state, leaf_targets=corrupt))
    with pytest.raises(ValueError, match="corrupt"):
        model.predict_quantiles(X_TEST, QUANTILES)
