"""Impurity-based feature importances."""

import numpy as np

from gpuforest._runtime.arrays import to_host
from gpuforest.backends import Backend
from gpuforest.backends.tree_batches import map_tree_batches
from gpuforest.model.forest import Forest

_TOTAL_BITS = 62  # of the fixed-point sum over all trees


def compute_feature_importances(forest: Forest, n_threads: int = 1) -> np.ndarray:
    """Return each feature's mean fraction of a tree's gain: float64, (n_features,).

    The result sums to 1, or is zero if no tree has any gain. Without a criterion, every split has
    the same gain.
    """
    scale = 2.0 ** (_TOTAL_BITS - forest.n_trees.bit_length())

    def sum_batch(backend: Backend, batch: Forest) -> tuple[np.ndarray, np.ndarray]:
        stage = backend.node_passes_stage
        if batch.criterion is None:
            gain = backend.xp.ones(len(batch.feature))
        else:
            gain = stage.compute_split_statistics(backend, batch, None).gain
        sums = stage.sum_gain_fractions(backend, batch, gain, scale)
        features = backend.xp.flatnonzero(sums)  # a tree may use few of a million columns
        return to_host(features), to_host(sums[features])

    totals = np.zeros(forest.n_features, np.int64)
    for features, sums in map_tree_batches(sum_batch, forest, n_threads):
        totals[features] += sums
    return totals / (totals.sum() or 1)


def compute_tree_importances(forest: Forest, features: np.ndarray) -> np.ndarray:
    """Return the importances of `features` in each tree that has gain: (trees, features)."""
    forest = forest.prefer_host_copy()
    trees = (forest.view_trees(tree, tree + 1) for tree in range(forest.n_trees))
    rows = [row[features] for row in map(compute_feature_importances, trees) if row.any()]
    return np.array(rows or [np.zeros(len(features))])
