"""`partial_dependence`: its arguments, and the response of each kind of estimator."""

import copy
from collections.abc import Mapping
from functools import partial
from typing import Any

import sklearn.inspection
from sklearn.utils import Bunch

from gpuforest.backends import Backend
from gpuforest.data.targets import read_weights
from gpuforest.estimators.base import BaseTreeEstimator
from gpuforest.estimators.isolation import IsolationForest, score_path_lengths
from gpuforest.estimators.supervised import BaseClassifier, BaseRegressor
from gpuforest.estimators.tree import DecisionTreeClassifier, DecisionTreeRegressor
from gpuforest.estimators.tuned import TunedForestClassifier
from gpuforest.inspection.dependence import Response, compute_partial_dependence
from gpuforest.inspection.dependence_axes import Axis, AxisOptions, build_axes
from gpuforest.model.state import FittedState
from gpuforest.tuning.calibration import apply_calibration

_RESPONSE_METHODS = {
    BaseClassifier: "predict_proba",
    BaseRegressor: "predict",
    IsolationForest: "decision_function",
}
_DEFAULT_RESPONSES = {
    BaseClassifier.predict_proba,
    DecisionTreeClassifier.predict_proba,
    TunedForestClassifier.predict_proba,
    BaseRegressor.predict,
    DecisionTreeRegressor.predict,
    IsolationForest.decision_function,
}


def partial_dependence(
    estimator: Any,
    X: Any,
    features: Any,
    *,
    sample_weight: Any = None,
    categorical_features: Any = None,
    feature_names: Any = None,
    response_method: str = "auto",
    percentiles: tuple[float, float] = (0.05, 0.95),
    grid_resolution: int = 100,
    custom_values: Mapping[Any, Any] | None = None,
    method: str = "auto",
    kind: str = "average",
) -> Bunch:
    """Compute the response of a fitted estimator with one or two features set to grid values.

    The arguments and results are those of `sklearn.inspection.partial_dependence` with
    `method="brute"`. Each sample traverses each tree once for the whole grid. The features may
    also be integers, categories, dates or durations, and may have missing values.

    Parameters
    ----------
    estimator : fitted estimator
        A gpuforest classifier with one output, regressor or isolation forest. Any other estimator,
        such as a pipeline, is passed to scikit-learn's function.
    X : {array-like, dataframe, sparse matrix, device array} of shape (n_samples, n_features)
        The samples, which also determine the grid.
    features : int, str, or array-like of one or two of them
        The indices or names of the features.
    sample_weight : array-like of shape (n_samples,), default=None
        The weights of the samples in `average`.
    categorical_features : array-like of int, str or bool, default=None
        The numeric features whose grid is all of their distinct values. Features that the
        estimator reads as categories always have that grid.
    feature_names : array-like of str of shape (n_features,), default=None
        The names that the other arguments use. None selects the column names.
    response_method : {"auto", "predict_proba", "decision_function"}, default="auto"
        "auto" selects `predict` for a regressor, `predict_proba` for a classifier and
        `decision_function` for an isolation forest.
    percentiles : tuple of two floats, default=(0.05, 0.95)
        The quantiles at the ends of an evenly spaced grid.
    grid_resolution : int, default=100
        The number of points of that grid. A feature with fewer distinct values has those instead.
    custom_values : dict, default=None
        Maps a feature's index or name to its grid, in any order, which replaces the default one.
    method : {"auto", "brute"}, default="auto"
        Both average over X. "recursion" would weight by the training samples instead, and raises
        a ValueError for a gpuforest estimator.
    kind : {"average", "individual", "both"}, default="average"
        Whether to return the mean over the samples, each sample's response, or both.

    Returns
    -------
    result : Bunch
        NumPy arrays: `grid_values`, a list with one per feature; `average` of shape
        (n_outputs, grid sizes); and `individual` of shape (n_outputs, n_samples, grid sizes).
        A classifier has one output per class, or only the second class if it has two.

    Examples
    --------
    >>> import gpuforest
    >>> X, y = [["a", 1], ["b", 1], ["a", 2], ["b", 2]], [0, 10, 2, 12]
    >>> tree = gpuforest.DecisionTreeRegressor().fit(X, y)
    >>> result = gpuforest.partial_dependence(tree, X, [0])
    >>> result.grid_values[0].tolist(), result.average.tolist()
    (['a', 'b'], [[1.0, 11.0]])
    """
    options = AxisOptions(
        features, categorical_features, feature_names, percentiles, grid_resolution, custom_values
    )
    name = _get_response_name(estimator)
    if _overrides_response(estimator) or not isinstance(estimator, BaseTreeEstimator):
        return sklearn.inspection.partial_dependence(
            estimator,
            X,
            **vars(options),
            sample_weight=sample_weight,
            response_method=response_method,
            method="brute" if method == "auto" else method,
            kind=kind,
        )
    if method not in ("auto", "brute"):
        raise ValueError(
            f"method must be 'auto' or 'brute', got {method!r}. For 'recursion', pass "
            "estimator.to_sklearn()."
        )
    if name is not None and response_method not in ("auto", name):
        raise ValueError(
            f"response_method must be 'auto' or {name!r} for {type(estimator).__name__}, got "
            f"{response_method!r}."
        )
    return compute_dependence(estimator, X, options, sample_weight, kind)[0]


def compute_dependence(
    estimator: BaseTreeEstimator,
    X: Any,
    options: AxisOptions,
    sample_weight: Any,
    kind: str,
    output: int | None = None,
    max_rows: int | None = None,
) -> tuple[Bunch, list[Axis]]:
    """Return the result of `partial_dependence`, and its axes.

    `output` selects one class or output, and `max_rows` limits `individual` to evenly spaced rows.
    """
    if _get_response_name(estimator) is None or _overrides_response(estimator):
        raise ValueError(
            "Partial dependence requires a gpuforest classifier, regressor or isolation forest "
            f"with the default predictions, got {type(estimator).__name__}."
        )
    if kind not in ("average", "individual", "both"):
        raise ValueError(f"kind must be 'average', 'individual' or 'both', got {kind!r}.")
    estimator = copy.copy(estimator)  # another thread may refit the original
    with estimator._prediction_context(X, is_traversal_only=False) as (backend, state, dataset):
        response = _make_response(backend, state)
        if output is not None:
            response = response._replace(outputs=range(output, output + 1))
        axes = build_axes(state.schema, X, dataset, options)
        weights = read_weights(sample_weight, dataset.n_rows)
        with estimator._report_progress(dataset.n_rows, "row") as progress:
            result = compute_partial_dependence(
                backend, state.forest, dataset, axes, response, weights, kind, max_rows, progress
            )
    return result, axes


def _get_response_name(estimator: Any) -> str | None:
    return next(
        (name for cls, name in _RESPONSE_METHODS.items() if isinstance(estimator, cls)), None
    )


def _overrides_response(estimator: Any) -> bool:
    name = _get_response_name(estimator)
    return name is not None and getattr(type(estimator), name) not in _DEFAULT_RESPONSES


def _make_response(backend: Backend, state: FittedState) -> Response:
    n_classes = state.forest.n_classes
    if len(n_classes) > 1:
        raise ValueError("Partial dependence is not defined for a classifier with several outputs.")
    outputs = range(1, 2) if n_classes == (2,) else range(state.forest.value_count)
    if state.calibration is not None:
        return Response(outputs, partial(apply_calibration, backend, state.calibration, n_classes))
    if state.isolation is not None:
        offset = state.isolation.offset
        return Response(
            outputs,
            lambda lengths: score_path_lengths(backend, state, lengths.reshape(-1), -1.0, offset),
        )
    return Response(outputs)
