"""The weights of `class_weight="balanced_subsample"`, which balance each tree's bootstrap."""

import numpy as np

from gpuforest._runtime.arrays import Array, get_array_module, to_host
from gpuforest.backends import Backend
from gpuforest.backends.categories import WEIGHT, CategoryBatch
from gpuforest.training.category_data import build_category_data
from gpuforest.training.tree_weights import TreeWeights

_BYTES_PER_GROUP = 32


class ClassBalancer:
    """Weights the groups of rows that have the same class in every output."""

    def __init__(self, backend: Backend, labels: Array, tree_weights: TreeWeights) -> None:
        self._backend, self._tree_weights = backend, tree_weights
        self.group_labels, self.row_groups = _group_rows(labels)
        # The groups are summed as the categories of one column.
        codes = backend.asarray(self.row_groups[None])
        data = build_category_data(backend, codes, np.array([0, len(self.group_labels)]))
        self._index = backend.categories_stage.index_rows(backend, data)

    def compute_weights(self, trees: range) -> tuple[np.ndarray, np.ndarray]:
        """Return the float64 weights, of shape (len(trees), groups), and each tree's total."""
        batches = self._tree_weights.split_trees(trees, _BYTES_PER_GROUP * len(self.group_labels))
        counts = np.concatenate([*map(self._count_groups, batches)], dtype=np.float64)
        weights = np.ones(counts.shape)
        for tree_counts, tree_weights in zip(counts, weights, strict=True):
            for labels in self.group_labels.T:
                class_counts = np.bincount(labels, tree_counts)
                tree_weights *= tree_counts.sum() / (
                    np.count_nonzero(class_counts) * class_counts.clip(1)[labels]
                )
        return weights, (counts * weights).sum(axis=1)

    def _count_groups(self, trees: range) -> np.ndarray:
        backend, shape = self._backend, (len(trees), 1)
        zeros, rng_keys = backend.xp.zeros(shape, np.int32), backend.xp.zeros(shape, np.int64)
        batch = CategoryBatch(self._tree_weights.compute_weights(trees), zeros, zeros, rng_keys)
        sums = backend.categories_stage.sum_categories(backend, self._index, batch).sums
        return to_host(sums)[:, :, WEIGHT]


def _group_rows(labels: Array) -> tuple[np.ndarray, Array]:
    """Return the sorted distinct rows of `labels` on the host, and each row's int32 index."""
    xp = get_array_module(labels)
    is_present = to_host(xp.bincount(labels[:, 0])) > 0
    group_labels = np.flatnonzero(is_present)[:, None]
    groups = xp.asarray(np.cumsum(is_present, dtype=np.int32) - 1)[labels[:, 0]]
    for column in labels.T[1:]:
        keys, groups = xp.unique(groups.astype(np.int64) << 32 | column, return_inverse=True)
        keys = to_host(keys)
        group_labels = np.column_stack([group_labels[keys >> 32], keys & 0xFFFF_FFFF])
    return group_labels, groups.astype(np.int32, copy=False)
