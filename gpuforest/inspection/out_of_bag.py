"""The out-of-bag error after each tree, from one pass through a fitted forest."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gpuforest._runtime.arrays import Array, to_host
from gpuforest._runtime.threads import make_slices
from gpuforest._runtime.warning import warn_caller
from gpuforest.backends import Backend
from gpuforest.data.dataset import Dataset
from gpuforest.inspection.chunks import with_device_output
from gpuforest.inspection.oob_score import (
    ClassWeight,
    compute_calibration_weights,
    format_unscored_classes,
    select_population,
)
from gpuforest.inspection.scoring import compute_total_losses, read_training_y_true
from gpuforest.model.forest import Forest
from gpuforest.model.sampling import SamplingSpec
from gpuforest.model.state import FittedState

ELEMENTS_PER_BATCH = 1 << 25  # rows times trees
_BYTES_PER_ELEMENT = 8  # a leaf index and a bootstrap count


def compute_error_curve(
    backend: Backend, state: FittedState, dataset: Dataset, y: Any, class_weight: ClassWeight
) -> np.ndarray:
    """Return the misclassification rate or mean squared error of each prefix of the trees.

    The result has shape (n_trees,). As in `oob_score_`, rows without an out-of-bag prediction are
    omitted, the others are weighted to preserve the class proportions, and the error is NaN while a
    class has no out-of-bag row.
    """
    forest, sampling = state.forest, state.sampling
    if sampling is None or sampling.method != "bootstrap":
        raise ValueError("The out-of-bag error requires a forest fitted with bootstrap=True.")
    if state.search is not None:
        raise ValueError(
            "A tuned forest has no out-of-bag error per tree count: its trees are ordered by "
            "setting, and calibrated together. Read oob_score_ instead."
        )
    y_true = read_training_y_true(state, dataset, y)
    population = select_population(state, y_true, class_weight)
    device_y, curve = backend.asarray(y_true), np.full(forest.n_trees, np.nan)
    is_scored, weights = np.zeros(dataset.n_rows, bool), None
    prefixes = _iterate_running_means(backend, forest, backend.upload_dataset(dataset), sampling)
    for tree, (means, new_rows) in enumerate(prefixes):
        if population[new_rows].any():  # rare after the first few dozen trees
            is_scored[new_rows] = population[new_rows]
            weights = _compute_row_weights(forest, y_true, population, is_scored)
            if weights is not None:
                device_weights, total_weight = backend.asarray(weights), weights.sum()
        if weights is not None:
            losses = compute_total_losses(
                backend, means[None], device_y, device_weights, forest.n_classes
            )
            curve[tree] = losses.mean() / total_weight
    if problem := format_unscored_classes(state, y_true[population], is_scored[population]):
        warn_caller(f"The out-of-bag error is NaN: {problem}")
    return curve


def _iterate_running_means(
    backend: Backend, forest: Forest, dataset: Dataset, sampling: SamplingSpec
) -> Iterator[tuple[Array, np.ndarray]]:
    """Yield the out-of-bag means after each tree, and the rows that first have one.

    The means are one array on the backend's device, updated in place, and zero in the other rows.
    """
    xp, shape = backend.xp, (dataset.n_rows, forest.value_count)
    sums, means, tree_counts = xp.zeros(shape), xp.zeros(shape), xp.zeros(shape[0], np.int32)
    scratch_bytes = backend.limit_scratch_bytes(_BYTES_PER_ELEMENT * ELEMENTS_PER_BATCH)
    batch_size = max(1, scratch_bytes // (_BYTES_PER_ELEMENT * dataset.n_rows))
    for trees in make_slices(forest.n_trees, batch_size):
        batch = forest.prefer_host_copy().view_trees(trees.start, trees.stop).to_backend(backend)
        leaves = backend.apply(batch, with_device_output(dataset))
        counts = backend.compute_bootstrap_counts(sampling, range(trees.start, trees.stop))
        for tree in range(batch.n_trees):
            rows = xp.flatnonzero(counts[tree] == 0)
            new_rows = to_host(rows[tree_counts[rows] == 0])
            if len(rows):
                row_leaves = leaves[:, tree][rows].astype(np.int64) + int(batch.leaf_start[tree])
                backend.running_means_stage.add_tree(
                    backend, batch, row_leaves, rows, sums, tree_counts, means
                )
            yield means, new_rows


def _compute_row_weights(
    forest: Forest, y_true: np.ndarray, population: np.ndarray, is_scored: np.ndarray
) -> np.ndarray | None:
    """Return each row's weight in the error, or None if a class has no scored row."""
    weights = is_scored.astype(np.float64)
    if forest.n_classes:
        scored_weights = compute_calibration_weights(y_true[population], is_scored[population])
        if scored_weights is None:
            return None
        weights[is_scored] = scored_weights
    return weights
