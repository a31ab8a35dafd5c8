"""Breiman's permutation importance, which scores each tree on its own out-of-bag rows."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn.utils import Bunch, check_random_state

from gpuforest._runtime.arrays import Array
from gpuforest._runtime.threads import make_slices
from gpuforest.backends import Backend
from gpuforest.data.dataset import Dataset
from gpuforest.inspection.chunks import get_scratch_bytes
from gpuforest.inspection.permutation import (
    check_repeats,
    score_permutations,
    summarize_importances,
)
from gpuforest.inspection.scoring import BatchScorer, compute_total_losses, read_training_y_true
from gpuforest.model.forest import Forest
from gpuforest.model.sampling import SamplingSpec
from gpuforest.model.state import FittedState

_BYTES_PER_COUNT = 16  # leaves most of the scratch budget to the permutations


def compute_oob_importance(
    backend: Backend,
    state: FittedState,
    dataset: Dataset,
    y: Any,
    n_repeats: int,
    random_state: Any,
) -> Bunch:
    """Return each tree's increase in out-of-bag error per permuted feature, averaged over trees."""
    check_repeats(n_repeats)
    forest, sampling, xp = state.forest, state.sampling, backend.xp
    if sampling is None or sampling.method != "bootstrap":
        raise ValueError(
            "oob_permutation_importance requires a forest that gpuforest fitted on one dataset "
            "with bootstrap=True. Use permutation_importance on held-out rows instead."
        )
    y_true = backend.asarray(read_training_y_true(state, dataset, y))
    backend.predict(forest, dataset)  # raises on infinite values
    prepared_rows = backend.permutation_stage.prepare_rows(backend, dataset)
    rng = check_random_state(random_state)
    orders = backend.asarray(np.array([rng.permutation(sampling.n_rows) for _ in range(n_repeats)]))
    has_weight = True if sampling.weights is None else backend.asarray(sampling.weights > 0)
    error_increases, n_scored_trees = np.zeros((forest.n_features, n_repeats)), 0

    for tree, counts in enumerate(_iterate_counts(backend, sampling, forest.n_trees)):
        trees = range(tree, tree + 1)
        is_oob = (counts == 0) & has_weight
        oob_rows = xp.flatnonzero(is_oob).astype(np.int32)
        if not len(oob_rows):
            continue
        # A uniform permutation of all rows, restricted to a subset, is uniform on that subset.
        oob_index = (xp.cumsum(is_oob) - 1).astype(np.int32)
        permutations = oob_index[orders[is_oob[orders]]].reshape(n_repeats, -1)
        score_batch = _make_negative_error_scorer(backend, forest, y_true[oob_rows])
        features = forest.find_split_features(trees)
        scores = np.array(
            score_permutations(
                backend, forest, trees, prepared_rows, oob_rows, permutations, features, score_batch
            )
        )
        error_increases[features] += scores[0] - scores[1:]
        n_scored_trees += 1
    if not n_scored_trees:
        raise ValueError("No tree has an out-of-bag row. Lower max_samples.")
    return summarize_importances(error_increases / n_scored_trees)


def _iterate_counts(backend: Backend, sampling: SamplingSpec, tree_count: int) -> Iterator[Array]:
    """Yield each tree's bootstrap counts. A batch shares one upload of the sampler's arrays."""
    batch_size = max(1, get_scratch_bytes(backend) // (_BYTES_PER_COUNT * sampling.n_rows))
    for batch in make_slices(tree_count, batch_size):
        counts = backend.compute_bootstrap_counts(sampling, range(batch.start, batch.stop))
        yield from (counts[index] for index in range(len(counts)))


def _make_negative_error_scorer(backend: Backend, forest: Forest, y_true: Array) -> BatchScorer:
    weights = backend.xp.ones(len(y_true), np.float64)

    def score_batch(predictions: Array) -> list[Any]:
        losses = compute_total_losses(backend, predictions, y_true, weights, forest.n_classes)
        return list(-losses.mean(axis=1) / len(y_true))

    return score_batch
