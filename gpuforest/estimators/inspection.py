"""Functions that inspect a fitted estimator by passing its state to `gpuforest.inspection`."""

import copy
from typing import Any

import numpy as np
from sklearn.utils import Bunch

from gpuforest.estimators.base import BaseTreeEstimator
from gpuforest.estimators.supervised import BaseClassifier, BaseRegressor
from gpuforest.estimators.tree import DecisionTreeClassifier, DecisionTreeRegressor
from gpuforest.inspection.generic_permutation import compute_estimator_importance
from gpuforest.inspection.out_of_bag import compute_error_curve
from gpuforest.inspection.permutation import check_repeats, compute_forest_importance
from gpuforest.inspection.scoring import reads_only_predictions

_PREDICTION_METHODS = ("predict", "predict_proba", "predict_log_proba", "score")
_DEFAULT_IMPLEMENTATIONS = {
    getattr(cls, name, None)
    for cls in (BaseClassifier, BaseRegressor, DecisionTreeClassifier, DecisionTreeRegressor)
    for name in _PREDICTION_METHODS
}


def permutation_importance(
    estimator: Any,
    X: Any,
    y: Any,
    *,
    scoring: Any = None,
    n_repeats: int = 5,
    n_jobs: int | None = None,
    random_state: Any = None,
    sample_weight: Any = None,
    max_samples: int | float = 1.0,
) -> Bunch | dict[str, Bunch]:
    """Compute the decrease in a fitted estimator's score when each feature is permuted.

    The arguments, the permutations for a given seed and the results are those of
    `sklearn.inspection.permutation_importance`. X is read once and stays on the estimator's
    device, and a tree is traversed again only for the samples whose path tests the feature.

    Parameters
    ----------
    estimator : fitted estimator
        A gpuforest classifier or regressor. Any other estimator, such as a pipeline, predicts
        each permuted copy of X in full.
    X : {array-like, dataframe, device array} of shape (n_samples, n_features)
        Held-out samples.
    y : array-like of shape (n_samples,) or (n_samples, n_outputs)
        The targets of X.
    scoring : str, callable, list, dict or None, default=None
        None selects accuracy or R², computed on the device. Other scorer names and the results
        of `make_scorer` receive the predictions on the host. Any other callable
        `(estimator, X, y)` may read X, so it receives each permuted copy of X.
    n_repeats : int, default=5
        The number of permutations of each feature.
    n_jobs : int or None, default=None
        The number of CPU threads. None uses the estimator's `n_jobs`.
    random_state : int, RandomState instance or None, default=None
        Seeds the permutations.
    sample_weight : array-like of shape (n_samples,), default=None
        The weights of the samples in the score.
    max_samples : int or float, default=1.0
        The number or fraction of samples that are permuted and scored. The baseline score uses
        all samples.

    Returns
    -------
    result : Bunch, or dict of Bunch for several scorers
        NumPy arrays: `importances` of shape (n_features, n_repeats), and `importances_mean` and
        `importances_std` of shape (n_features,).

    Examples
    --------
    >>> import gpuforest
    >>> from sklearn.datasets import make_regression
    >>> X, y = make_regression(300, n_features=4, n_informative=1, shuffle=False, random_state=0)
    >>> forest = gpuforest.RandomForestRegressor(random_state=0).fit(X[:200], y[:200])
    >>> result = gpuforest.permutation_importance(forest, X[200:], y[200:], random_state=0)
    >>> int(result.importances_mean.argmax())
    0
    """
    check_repeats(n_repeats)
    options = {"scoring": scoring, "n_repeats": n_repeats, "random_state": random_state}
    options |= {"sample_weight": sample_weight, "max_samples": max_samples}
    if isinstance(estimator, BaseTreeEstimator):
        estimator = copy.copy(estimator)  # another thread may refit the original between calls
    if _has_default_predictions(estimator):
        if n_jobs is not None:
            estimator.n_jobs, n_jobs = n_jobs, None
        if scoring is None or reads_only_predictions(scoring):
            context = estimator._prediction_context(X, is_traversal_only=False)
            with context as (backend, state, dataset):
                return compute_forest_importance(backend, state, dataset, y, **options)
    return compute_estimator_importance(estimator, X, y, n_jobs, **options)


def compute_oob_error_curve(estimator: BaseTreeEstimator, X: Any, y: Any) -> np.ndarray:
    """Return the out-of-bag error after each tree, of shape (n_estimators,)."""
    with estimator._prediction_context(X, is_traversal_only=False) as context:
        return compute_error_curve(*context, y, getattr(estimator, "class_weight", None))


def _has_default_predictions(estimator: Any) -> bool:
    """Return whether the estimator's predictions and score follow from its fitted state alone."""
    return isinstance(estimator, BaseClassifier | BaseRegressor) and all(
        getattr(type(estimator), name, None) in _DEFAULT_IMPLEMENTATIONS
        for name in _PREDICTION_METHODS
    )
