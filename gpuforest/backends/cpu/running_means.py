"""Each row's mean leaf value, updated per tree. The counterpart of kernels/running_means.cu."""

import numpy as np

from gpuforest._runtime.arrays import Array
from gpuforest._runtime.jit import jit_entry_point
from gpuforest.backends.base import Backend
from gpuforest.model.forest import Forest


def add_tree(
    backend: Backend,
    forest: Forest,
    leaves: Array,
    rows: Array,
    sums: Array,
    tree_counts: Array,
    means: Array,
) -> None:
    _add_leaf_values(forest.leaf_value[leaves], forest.values, rows, sums, tree_counts, means)


@jit_entry_point
def _add_leaf_values(
    leaf_value: np.ndarray,
    values: np.ndarray,
    rows: np.ndarray,
    sums: np.ndarray,
    tree_counts: np.ndarray,
    means: np.ndarray,
) -> None:
    for index in range(len(rows)):
        row, value_row = rows[index], leaf_value[index]
        tree_counts[row] += 1
        if value_row < 0:
            sums[row, ~value_row] += 1.0
        for column in range(sums.shape[1]):
            if value_row >= 0:
                sums[row, column] += values[value_row, column]
            means[row, column] = sums[row, column] / tree_counts[row]
