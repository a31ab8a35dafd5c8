"""Permutation importance of any estimator or scorer, from full predictions on permuted copies."""

from typing import Any

import sklearn.inspection
from sklearn.base import BaseEstimator
from sklearn.metrics import check_scoring
from sklearn.utils import Bunch

from gpuforest import data
from gpuforest._runtime.arrays import Array
from gpuforest.backends import Backend, select_data_backend
from gpuforest.data.sources import as_array
from gpuforest.inspection.permutation import compute_score_decreases, sample_permutations
from gpuforest.inspection.scoring import take_rows


def compute_estimator_importance(
    estimator: BaseEstimator, X: Any, y: Any, n_jobs: int | None, **options: Any
) -> Bunch | dict[str, Bunch]:
    """Return the result of `permutation_importance`, using only the estimator's public methods."""
    if (backend := select_data_backend(X)) is not None:
        return _compute_on_device(backend, estimator, as_array(X), y, **options)
    return sklearn.inspection.permutation_importance(estimator, X, y, n_jobs=n_jobs, **options)


def _compute_on_device(
    backend: Backend,
    estimator: BaseEstimator,
    X: Array,
    y: Any,
    scoring: Any,
    n_repeats: int,
    random_state: Any,
    sample_weight: Any,
    max_samples: int | float,
) -> Bunch | dict[str, Bunch]:
    """Compute what scikit-learn's function would, for the device arrays that it rejects."""
    scorer = check_scoring(estimator, scoring)
    weights = data.read_weights(sample_weight, len(X))
    selected_rows, permutation_indices = sample_permutations(
        len(X), n_repeats, random_state, max_samples
    )

    def compute_score(X: Array, y: Any, weights: Any) -> Any:
        options = {} if weights is None else {"sample_weight": weights}
        return scorer(estimator, X, y, **options)

    with backend:
        rows, orders = backend.asarray(selected_rows), backend.asarray(permutation_indices)
        y_selected = as_array(y)[rows] if select_data_backend(y) else take_rows(y, selected_rows)
        selected_weights = take_rows(weights, selected_rows)
        X_permuted, scores = X[rows], []
        for feature in range(X.shape[1]):
            column, feature_scores = X_permuted[:, feature].copy(), []
            for order in orders:
                X_permuted[:, feature] = column[order]
                feature_scores.append(compute_score(X_permuted, y_selected, selected_weights))
            X_permuted[:, feature] = column
            scores.append(feature_scores)
    return compute_score_decreases(compute_score(X, y, weights), scores)
