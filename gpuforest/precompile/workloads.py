"""Small calls that together reach each compiled variant that common calls use."""

import io
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse

import gpuforest
from gpuforest.estimators.inspection import compute_oob_error_curve

_ROW_COUNT = 2000  # a bootstrap of these has nodes of every size class on a GPU
_TREE_COUNT = 2

type Workload = Callable[[str], None]  # of a device


def _make_data(dtype: str, layout: str) -> tuple[Any, np.ndarray, np.ndarray]:
    """Return X, class labels and positive targets. Column 0 has category codes."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(_ROW_COUNT, 5)).astype(dtype)
    X[:, 0] = rng.integers(0, 40, _ROW_COUNT)
    X[:300, 0] = np.arange(300)  # categories with one row
    labels = X[:, 0].astype(int) % 4 + (X[:, 1] > 0)
    targets = np.exp(X[:, 2] / 2, dtype=np.float64)
    X[::9, 3] = np.nan
    if dtype == "float64":  # splits between values that are equal in float32 need wide nodes
        X[:, 4] = 1 + 1e-12 * X[:, 4]
    return scipy.sparse.csr_array(X) if layout == "sparse" else X, labels, targets


def _fit(estimator_class: Any, X: Any, y: Any, device: str, **params: Any) -> Any:
    return estimator_class(
        n_estimators=_TREE_COUNT, n_jobs=1, random_state=0, device=device, **params
    ).fit(X, y)


def _run_model(model: Any, X: Any) -> None:
    """Make the calls that every estimator has, on `model` and on a loaded copy."""
    file = io.BytesIO()
    model.save(file)
    file.seek(0)
    for estimator in (model, gpuforest.load(file)):
        for name in ("predict", "predict_log_proba", "transform", "apply", "decision_path"):
            if hasattr(estimator, name):
                getattr(estimator, name)(X)
        if hasattr(estimator, "predict"):
            estimator.predict(X[:1])
        getattr(estimator, "feature_importances_", None)
        gpuforest.export_text(estimator.estimators_[0])


def _fit_best_thresholds(layout: str, device: str) -> None:
    for dtype in ("float32", "float64"):
        X, labels, targets = _make_data(dtype, layout)
        for criterion in ("gini", "entropy"):
            model = _fit(gpuforest.RandomForestClassifier, X, labels, device, criterion=criterion)
            _run_model(model, X)
        _fit(gpuforest.RandomForestClassifier, X, labels > 1, device)
        _run_model(_fit(gpuforest.RandomForestRegressor, X, targets, device), X)


def _fit_random_thresholds(dtype: str, layout: str, device: str) -> None:
    X, labels, targets = _make_data(dtype, layout)
    _run_model(_fit(gpuforest.ExtraTreesClassifier, X, labels, device), X)
    _run_model(_fit(gpuforest.ExtraTreesRegressor, X, targets, device), X)
    _run_model(_fit(gpuforest.IsolationForest, X, None, device, max_features=0.8), X)
    _run_model(_fit(gpuforest.RandomTreesEmbedding, X, None, device), X)
    # Enough shallow trees for the CPU to sweep them.
    gpuforest.IsolationForest(n_jobs=1, random_state=0, device=device).fit(X).predict(X)


def _fit_other_criteria(device: str) -> None:
    X, labels, targets = _make_data("float32", "dense")
    _fit(gpuforest.RandomForestClassifier, X, labels, device, criterion="gain_ratio")
    _fit(gpuforest.RandomForestRegressor, X, targets, device, criterion="poisson")
    model = _fit(gpuforest.RandomForestRegressor, X, targets, "cpu", criterion="absolute_error")
    _run_model(model.set_params(device=device), X)


def _fit_options(device: str) -> None:
    X, labels, targets = _make_data("float32", "dense")
    options: list[dict[str, Any]] = [
        {"max_leaf_nodes": 8},
        {"ccp_alpha": 1e-3},
        {"monotonic_cst": [0, 1, 1, 0, 0]},
    ]
    for params in options:
        _run_model(_fit(gpuforest.RandomForestClassifier, X, labels > 1, device, **params), X)
        _run_model(_fit(gpuforest.RandomForestRegressor, X, targets, device, **params), X)
    for class_weight in ("balanced", "balanced_subsample"):
        model = _fit(gpuforest.RandomForestClassifier, X, labels, device, class_weight=class_weight)
        _ = model.estimators_samples_
    tuned = _fit(gpuforest.TunedForestClassifier, X, labels, device, search_effort=0.1)
    _run_model(tuned.set_params(n_estimators=40).fit(X, labels), X)  # enough trees to calibrate
    _run_model(_fit(gpuforest.TunedForestRegressor, X, targets, device, search_effort=0.1), X)
    balanced = _fit(gpuforest.BalancedRandomForestClassifier, X, labels, device, oob_score=True)
    _ = balanced.fit(X, labels, targets, groups=np.arange(len(X)) // 2).estimators_samples_
    _fit(gpuforest.RandomForestRegressor, X, targets, device, oob_score=True).predict_interval(X)
    for bootstrap in (False, True):
        model = _fit(
            gpuforest.IsolationForest, X, None, device, bootstrap=bootstrap, max_features=3
        )
        _ = model.fit(X, sample_weight=targets).estimators_samples_, model.estimators_features_
    gpuforest.from_sklearn(_fit(gpuforest.RandomForestRegressor, X, targets, device).to_sklearn())


def _inspect_models(dtype: str, device: str) -> None:
    """Use categorical columns too. A data frame becomes the same kind of dataset."""
    X, labels, targets = _make_data(dtype, "dense")
    rows = X[:20]
    for categorical_features in (None, [0]):
        fit = partial(_fit, X=X, device=device, categorical_features=categorical_features)
        fit(gpuforest.RandomForestClassifier, y=labels > 1, class_weight="balanced")
        classifier = fit(gpuforest.RandomForestClassifier, y=labels, oob_score=True)
        regressor = fit(gpuforest.RandomForestRegressor, y=targets, keep_targets=True)
        regressor.predict_quantiles(rows, [0.1, 0.9])
        for model, y in ((classifier, labels), (regressor, targets)):
            _run_model(model, rows)
            model.shap_values(rows)
            model.shap_values(rows, background=rows)
            model.shap_interaction_values(rows)
            gpuforest.partial_dependence(model, rows, [0, 1], grid_resolution=3)
            model.proximity(rows)
            model.nearest(rows, rows)
            model.oob_permutation_importance(X, y, n_repeats=1)
            compute_oob_error_curve(model, X, y)
            gpuforest.permutation_importance(model, rows, y[: len(rows)], n_repeats=1)
        isolation = fit(gpuforest.IsolationForest, y=None, contamination=0.1)
        _run_model(isolation, rows)
        isolation.shap_values(rows)


# The first ones compile different variants of the split search, so they run well side by side.
WORKLOADS: dict[str, Workload] = {
    "random forests": partial(_fit_best_thresholds, "dense"),
    "float64 random thresholds": partial(_fit_random_thresholds, "float64", "dense"),
    "sparse random forests": partial(_fit_best_thresholds, "sparse"),
    "sparse float64 random thresholds": partial(_fit_random_thresholds, "float64", "sparse"),
    "other criteria": _fit_other_criteria,
    "float32 inspection and categories": partial(_inspect_models, "float32"),
    "pruning, constraints and weights": _fit_options,
    "float32 random thresholds": partial(_fit_random_thresholds, "float32", "dense"),
    "sparse float32 random thresholds": partial(_fit_random_thresholds, "float32", "sparse"),
    "float64 inspection and categories": partial(_inspect_models, "float64"),
}


def run_workload(name: str, device: str) -> None:
    """Run `WORKLOADS[name]` on `device`."""
    with warnings.catch_warnings(action="ignore"):  # such as that two trees are too few
        WORKLOADS[name](device)
