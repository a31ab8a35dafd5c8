"""Datasets, factories and assertions for the estimator tests."""

import numpy as np
from numpy.testing import assert_array_equal

import gpuforest
from gpuforest.model.forest import DEVICE_ARRAYS

TREES = [gpuforest.DecisionTreeClassifier, gpuforest.DecisionTreeRegressor]
SUPERVISED_FORESTS = [
    gpuforest.RandomForestClassifier,
    gpuforest.RandomForestRegressor,
    gpuforest.ExtraTreesClassifier,
    gpuforest.ExtraTreesRegressor,
]
FORESTS = [*SUPERVISED_FORESTS, gpuforest.IsolationForest, gpuforest.RandomTreesEmbedding]
TUNED_FORESTS = [gpuforest.TunedForestClassifier, gpuforest.TunedForestRegressor]
SKLEARN_COUNTERPARTS = TREES + FORESTS
ESTIMATORS = [*SKLEARN_COUNTERPARTS, *TUNED_FORESTS, gpuforest.BalancedRandomForestClassifier]
# The methods whose only required argument is X. Each estimator has some of them.
PREDICTION_METHODS = [
    "predict",
    "predict_proba",
    "predict_log_proba",
    "apply",
    "decision_path",
    "transform",
    "proximity",
    "anomaly_score",
    "path_length",
    "score_samples",
    "decision_function",
    "shap_values",
]


def make_estimator(estimator_class, **parameters):
    trees = {} if estimator_class in TREES else {"n_estimators": 4}
    if estimator_class in TUNED_FORESTS:
        trees["search_effort"] = 0.1
    return estimator_class(**(trees | {"random_state": 0} | parameters))


def make_dataset(n_rows=120, seed=0):
    """Return X with five features, and y with three classes, usable as a regression target."""
    random = np.random.default_rng(seed)
    X = random.normal(size=(n_rows, 5)).astype(np.float32)
    signal = X[:, 0] + 0.5 * X[:, 1] + 0.4 * random.normal(size=n_rows)
    return X, np.digitize(signal, [-0.5, 0.5])


def get_predictions(model, X):
    """Return the most informative prediction that the model offers."""
    for method in ("predict_proba", "score_samples", "predict", "apply"):
        if hasattr(model, method):
            return getattr(model, method)(X)
    raise AssertionError(model)


def assert_same_forest(model, other):
    first, second = model.forest_.to_host(), other.forest_.to_host()
    for name in ("leaf_start", *DEVICE_ARRAYS):
        assert_array_equal(getattr(first, name), getattr(second, name), err_msg=name)
