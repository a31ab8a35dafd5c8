import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sklearn.inspection
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import f1_score, make_scorer
from sklearn.pipeline import make_pipeline

from gpuforest import (
    DecisionTreeRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
    permutation_importance,
)
from gpuforest._runtime import cuda_runtime
from gpuforest._runtime.arrays import to_host
from gpuforest.data.dataset import Dataset
from gpuforest.inspection import permutation
from tests.backends.random_forests import make_random_dataset, random_forest, reference_predict


def make_rows_and_signal(n_rows=150, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, 4)).astype(np.float32)
    X[:, 3] = 1  # no split can use it
    return X, X[:, 0] + X[:, 1] / 2 + rng.normal(size=n_rows) / 3


TASKS = {
    "binary": (RandomForestClassifier, lambda signal: np.where(signal > 0, "up", "down")),
    "classes": (RandomForestClassifier, lambda signal: np.digitize(signal, [-1, 0, 1]) * 7),
    "labels": (RandomForestClassifier, lambda signal: np.c_[signal > 0, signal > 1].astype(int)),
    "regression": (RandomForestRegressor, lambda signal: signal),
    "multioutput": (RandomForestRegressor, lambda signal: np.c_[signal, signal**2, signal * 0]),
}


def fit_task(task, **params):
    estimator_class, make_targets = TASKS[task]
    X, signal = make_rows_and_signal()
    model = estimator_class(5, min_samples_leaf=2, random_state=0, device="cpu", **params)
    return model.fit(X, make_targets(signal)), X, make_targets(signal)


def assert_same_fields(result, expected):
    assert result.keys() == expected.keys()
    for name, value in expected.items():
        if isinstance(value, dict):
            assert_same_fields(result[name], value)
        else:
            assert_allclose(result[name], value, rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    "shape, dtype, sparse",
    [
        ({"sizes": [30, 1, 20], "n_features": 40, "width": 5}, np.float32, False),
        ({"sizes": [5, 1100, 40], "n_features": 35}, np.float32, True),
        ({"sizes": [9, 1100, 30], "category_counts": [0, 5, 0, 40, 2, 0]}, np.float32, False),
        ({"sizes": [9, 50, 30], "width": 1, "pure": 0}, np.float64, False),
    ],
)
def test_masked_traversal_equals_full_prediction(backend, shape, dtype, sparse, monkeypatch):
    stage = backend.permutation_stage
    monkeypatch.setattr(stage, "TRACE_BYTES", 8 * 2 * 16)
    forest, rng = random_forest(**shape), np.random.default_rng(0)
    dense = make_random_dataset(forest, 60, dtype, missing=0.01).values
    if sparse:
        dense[dense < 0] = 0
    dataset = Dataset(scipy.sparse.csr_array(dense) if sparse else dense, forest.category_counts)
    selected_rows = rng.permutation(60)[:41].astype(np.int32)
    permutations = np.array([rng.permutation(41) for _ in range(2)], np.int32)
    features = np.arange(-1, forest.n_features, dtype=np.int32)
    device_inputs = (
        stage.prepare_rows(backend, dataset),
        backend.asarray(selected_rows),
        backend.asarray(permutations),
    )
    predicted = to_host(
        stage.predict_shuffled(backend, forest, range(1, 3), *device_inputs, features)
    )
    for feature, repeats in zip(features, predicted, strict=True):
        for order, result in zip(permutations, repeats, strict=True):
            rows = dense[selected_rows]
            if feature >= 0:
                rows[:, feature] = rows[order, feature]
            assert_array_equal(result, reference_predict(forest.slice_trees(1, 3), Dataset(rows)))


def score_using_features(model, X, y):
    X = to_host(X)
    return np.mean(to_host(model.predict(X)) * X[:, 2] * y)


@pytest.mark.parametrize(
    "task, options",
    [
        *((task, {}) for task in TASKS),
        ("classes", {"max_samples": 0.5, "sample_weight": np.arange(150.0), "n_jobs": 2}),
        ("regression", {"max_samples": 70, "sample_weight": np.arange(150.0), "scoring": "r2"}),
        ("binary", {"scoring": ["roc_auc", "neg_log_loss", "accuracy"], "max_samples": 0.7}),
        ("binary", {"scoring": {"f1": make_scorer(f1_score, pos_label="up")}}),
        ("labels", {"scoring": "roc_auc"}),
        ("multioutput", {"scoring": "neg_mean_absolute_error", "sample_weight": np.arange(150.0)}),
        ("regression", {"scoring": score_using_features}),
    ],
)
def test_permutation_importance_matches_sklearn(device, task, options):
    model, X, y = fit_task(task)
    options = {"n_repeats": 2, "random_state": 3, **options}
    expected = sklearn.inspection.permutation_importance(model, X, y, **options | {"n_jobs": 1})
    result = permutation_importance(model.set_params(device=device), X, y, **options)
    assert_same_fields(result, expected)


def test_permutation_importance_with_frame_hard_voting_and_new_label_matches_sklearn(device):
    X, signal = make_rows_and_signal()
    frame = pd.DataFrame({"kind": np.where(X[:, 0] > 0, "a", "b"), "size": X[:, 1]})
    y = pd.Series(np.where(signal > 0, "up", "down"))
    model = RandomForestClassifier(5, max_depth=3, voting="hard", random_state=0, device="cpu")
    model.fit(frame, y)
    y[:9] = "new"
    expected = sklearn.inspection.permutation_importance(model, frame, y, random_state=0)
    result = permutation_importance(model.set_params(device=device), frame, y, random_state=0)
    assert_same_fields(result, expected)


def to_polars(X):
    import polars  # imported here, so that the other tests run without polars

    return polars.DataFrame(X)


@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csr_matrix, to_polars])
def test_permutation_importance_of_tree_accepts_every_input_type(convert):
    X, y = make_rows_and_signal()
    tree = DecisionTreeRegressor(max_depth=4, random_state=0, device="cpu")
    expected = sklearn.inspection.permutation_importance(tree.fit(X, y), X, y, random_state=0)
    result = permutation_importance(tree.fit(convert(X), y), convert(X), y, random_state=0)
    assert_same_fields(result, expected)


def test_permutation_importance_of_subclass_or_pipeline_matches_sklearn():
    class Doubled(RandomForestRegressor):
        def predict(self, X):
            return 2 * super().predict(X)

    X, y = make_rows_and_signal()
    for model in (Doubled(3, device="cpu"), make_pipeline(RandomForestRegressor(3, device="cpu"))):
        expected = sklearn.inspection.permutation_importance(model.fit(X, y), X, y, random_state=0)
        assert_same_fields(permutation_importance(model, X, y, random_state=0), expected)


@pytest.mark.parametrize("task", ["classes", "multioutput"])
def test_permutation_importance_is_identical_across_devices_and_batches(cuda, task, monkeypatch):
    model, X, y = fit_task(task)
    calls = [
        lambda X: permutation_importance(model, X, y, n_repeats=3, random_state=0),
        lambda X: model.oob_permutation_importance(X, y, n_repeats=3, random_state=0),
    ]
    expected = [call(X).importances for call in calls]
    model.set_params(device="cuda")
    monkeypatch.setattr(permutation, "PREDICTION_BYTES", 2 * 8 * len(X) * model.forest_.value_count)
    for call, cpu_importances in zip(calls, expected, strict=True):
        assert_array_equal(call(cuda.asarray(X)).importances, cpu_importances)


def test_permutation_importance_with_custom_scorer_accepts_device_input(cuda):
    model, X, y = fit_task("regression")
    options = {
        "scoring": score_using_features,
        "n_repeats": 2,
        "random_state": 0,
        "max_samples": 90,
    }
    expected = sklearn.inspection.permutation_importance(model, X, y, **options)
    assert_same_fields(permutation_importance(model, cuda.asarray(X), y, **options), expected)


def test_permutation_importance_downloads_no_rows_or_predictions(emulated):
    model, _, _ = fit_task("regression")
    X, y = make_rows_and_signal(2000)
    rows = cuda_runtime.import_cupy().asarray(X)
    model.set_params(device="cuda").predict(rows)
    emulated.counters.reset()
    permutation_importance(model, rows, y, n_repeats=1)
    assert emulated.counters.bytes_downloaded < y.nbytes


@pytest.mark.parametrize("task", ["classes", "regression"])
def test_oob_importance_equals_mean_error_increase_per_tree(task):
    estimator_class, make_targets = TASKS[task]
    X, signal = make_rows_and_signal()
    y, weights = make_targets(signal), np.arange(150) % 10 > 0
    model = estimator_class(4, random_state=0, device="cpu").fit(X, y, sample_weight=weights)
    random = np.random.RandomState(1)
    orders = [random.permutation(150) for _ in range(2)]

    def compute_error(tree, rows, y_true):
        predicted = tree.predict(rows)
        return np.mean(predicted != y_true if task == "classes" else (predicted - y_true) ** 2)

    expected = np.zeros((4, 2))
    for tree, sampled_rows in zip(model.estimators_, model.estimators_samples_, strict=True):
        oob_rows = np.setdiff1d(np.flatnonzero(weights), sampled_rows)
        for feature, repeat in np.ndindex(4, 2):
            rows = X[oob_rows]
            before = compute_error(tree, rows, y[oob_rows])
            rows[:, feature] = X[orders[repeat][np.isin(orders[repeat], oob_rows)], feature]
            expected[feature, repeat] += (compute_error(tree, rows, y[oob_rows]) - before) / 4
    result = model.oob_permutation_importance(X, y, n_repeats=2, random_state=1)
    assert_allclose(result.importances, expected, atol=1e-12)


def test_permutation_importance_ranks_weak_binary_signal_above_noise():
    rng = np.random.default_rng(0)
    X = np.c_[rng.integers(2, size=4000), rng.normal(size=(4000, 4))].astype(np.float32)
    y = rng.random(4000) < np.where(X[:, 0], 0.7, 0.3)
    model = RandomForestClassifier(50, random_state=0, device="cpu").fit(X[:2000], y[:2000])
    assert model.feature_importances_.argmin() == 0
    for result in (
        permutation_importance(model, X[2000:], y[2000:], random_state=0),
        model.oob_permutation_importance(X[:2000], y[:2000], random_state=0),
    ):
        assert result.importances_mean[0] > 3 * np.abs(result.importances_mean[1:]).max()


@pytest.mark.parametrize(
    "options, message",
    [
        ({"n_repeats": 0}, "n_repeats"),
        ({"max_samples": 151}, "max_samples"),
        ({"max_samples": 1.5}, "max_samples"),
        ({"scoring": "luck"}, "scoring"),
        ({"y": np.zeros((150, 2))}, "2 outputs"),
        ({"X": np.full((150, 4), np.inf, np.float32)}, "infinity"),
    ],
)
def test_permutation_importance_invalid_argument_error_names_it(options, message):
    model, X, y = fit_task("regression")
    with pytest.raises(ValueError, match=message):
        permutation_importance(model, **{"X": X, "y": y} | options)


def test_oob_importance_without_bootstrap_or_training_rows_raises():
    model, X, y = fit_task("regression")
    with pytest.raises(ValueError, match="the 150 training rows"):
        model.oob_permutation_importance(X[:50], y[:50])
    with pytest.raises(ValueError, match="bootstrap=True"):
        fit_task("regression", bootstrap=False)[0].oob_permutation_importance(X, y)
