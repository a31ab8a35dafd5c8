"""Permutation importance: the decrease in a forest's score when one feature is permuted."""

from numbers import Integral, Real
from typing import Any

import numpy as np
from sklearn.metrics import check_scoring
from sklearn.utils import Bunch, check_random_state
from sklearn.utils.random import sample_without_replacement

from gpuforest import data
from gpuforest._runtime.arrays import Array
from gpuforest._runtime.threads import make_slices
from gpuforest.backends import Backend
from gpuforest.data.dataset import Dataset
from gpuforest.inspection.chunks import get_scratch_bytes, with_device_output
from gpuforest.inspection.scoring import (
    BatchScorer,
    make_default_scorer,
    read_y_true,
    take_rows,
    wrap_scorer,
)
from gpuforest.model.forest import Forest
from gpuforest.model.state import FittedState

PREDICTION_BYTES = 128 << 20  # per batch, unless a single permutation needs more
_NO_FEATURE = -1  # the feature index that requests unpermuted predictions


def compute_forest_importance(
    backend: Backend,
    state: FittedState,
    dataset: Dataset,
    y: Any,
    scoring: Any,
    n_repeats: int,
    random_state: Any,
    sample_weight: Any,
    max_samples: int | float,
) -> Bunch | dict[str, Bunch]:
    """Return the result of `permutation_importance` for a `scoring` that does not read X."""
    forest = state.forest
    y_true = read_y_true(state, y, dataset.n_rows)
    weights = data.read_weights(sample_weight, dataset.n_rows)
    selected_rows, permutation_indices = sample_permutations(
        dataset.n_rows, n_repeats, random_state, max_samples
    )

    def make_batch_scorer(rows: np.ndarray) -> BatchScorer:
        row_weights = take_rows(weights, rows)
        if scoring is None or scoring == ("accuracy" if forest.n_classes else "r2"):
            return make_default_scorer(backend, forest.n_classes, y_true[rows], row_weights)
        return wrap_scorer(state, check_scoring(scoring=scoring), take_rows(y, rows), row_weights)

    score_all_rows = make_batch_scorer(np.arange(dataset.n_rows))
    (baseline,) = score_all_rows(backend.predict(forest, with_device_output(dataset))[None])
    used_features = forest.find_split_features(range(forest.n_trees))
    unpermuted_scores, *permuted_scores = score_permutations(
        backend,
        forest,
        range(forest.n_trees),
        backend.permutation_stage.prepare_rows(backend, dataset),
        backend.asarray(selected_rows),
        backend.asarray(permutation_indices),
        used_features,
        make_batch_scorer(selected_rows),
    )
    by_feature = dict(zip(used_features.tolist(), permuted_scores, strict=True))
    scores = [by_feature.get(feature, unpermuted_scores) for feature in range(forest.n_features)]
    return compute_score_decreases(baseline, scores)


def score_permutations(
    backend: Backend,
    forest: Forest,
    trees: range,
    prepared_rows: Any,
    selected_rows: Array,
    permutation_indices: Array,
    features: np.ndarray,
    score_batch: BatchScorer,
) -> list[list[Any]]:
    """Return (1 + len(features), n_repeats) scores: unpermuted, then with each feature permuted.

    `prepared_rows` is the result of the permutation stage's `prepare_rows`.
    """
    predict = backend.permutation_stage.predict_shuffled
    features = np.append(_NO_FEATURE, features).astype(np.int32)
    budget_bytes = min(PREDICTION_BYTES, get_scratch_bytes(backend))
    batch_size = max(1, budget_bytes // (8 * len(selected_rows) * forest.value_count))
    scores: list[list[Any]] = [[] for _ in features]
    for repeats in make_slices(len(permutation_indices), batch_size):
        n_repeats = repeats.stop - repeats.start
        for feature_batch in make_slices(len(features), batch_size // n_repeats):
            predictions = predict(
                backend,
                forest,
                trees,
                prepared_rows,
                selected_rows,
                permutation_indices[repeats],
                features[feature_batch],
            )
            batch_scores = score_batch(predictions.reshape(-1, *predictions.shape[2:]))
            for index, score in enumerate(batch_scores):
                scores[feature_batch.start + index // n_repeats].append(score)
    return scores


def sample_permutations(
    n_rows: int, n_repeats: int, random_state: Any, max_samples: Any
) -> tuple[np.ndarray, np.ndarray]:
    """Return the int32 rows to score, (n_selected,), and permutations, (n_repeats, n_selected)."""
    n_selected = max_samples
    if not isinstance(max_samples, Integral):
        is_fraction = isinstance(max_samples, Real) and 0 < float(max_samples) <= 1
        n_selected = int(max_samples * n_rows) if is_fraction else 0
    if not 1 <= n_selected <= n_rows:
        raise ValueError(
            f"max_samples must be a count or a fraction that selects 1 to {n_rows} rows, "
            f"got {max_samples!r}."
        )
    # The generator is consumed in scikit-learn's order, so that a seed reproduces its results.
    rng = np.random.RandomState(check_random_state(random_state).randint(2**31, dtype=np.int64))
    selected_rows = np.arange(n_rows)
    if n_selected < n_rows:
        selected_rows = sample_without_replacement(n_rows, n_selected, random_state=rng)
    order, permutation_indices = np.arange(n_selected), np.empty((n_repeats, n_selected), np.int32)
    for repeat in range(n_repeats):
        rng.shuffle(order)
        permutation_indices[repeat] = permutation_indices[repeat - 1][order] if repeat else order
    return selected_rows.astype(np.int32), permutation_indices


def check_repeats(n_repeats: Any) -> None:
    if not isinstance(n_repeats, Integral) or int(n_repeats) < 1:
        raise ValueError(f"n_repeats must be a positive integer, got {n_repeats!r}.")


def compute_score_decreases(baseline: Any, scores: list[list[Any]]) -> Bunch | dict[str, Bunch]:
    """Summarize `baseline` minus the (n_features, n_repeats) `scores`, by metric for a dict."""
    if not isinstance(baseline, dict):
        decreases = float(baseline) - np.array([list(map(float, row)) for row in scores])
        return summarize_importances(decreases)
    return {
        name: compute_score_decreases(value, [[score[name] for score in row] for row in scores])
        for name, value in baseline.items()
    }


def summarize_importances(importances: np.ndarray) -> Bunch:
    """Return scikit-learn's result fields for `importances` of shape (n_features, n_repeats)."""
    return Bunch(
        importances_mean=importances.mean(axis=1),
        importances_std=importances.std(axis=1),
        importances=importances,
    )
