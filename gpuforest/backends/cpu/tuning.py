"""The node passes of a tuned fit. The counterpart of kernels/tuning.cu."""

import numpy as np

from gpuforest._runtime.arrays import ceil_div
from gpuforest._runtime.jit import jit_entry_point
from gpuforest._runtime.threads import make_slices, parallel_map
from gpuforest.backends.base import Backend
from gpuforest.model.forest import Forest

_MIN_ROWS_PER_TASK = 1024
_PARENT, _ROW_COUNT, _FIRST_LEAF, _STOP_LEAF = range(4)


def add_pruned_predictions(
    backend: Backend,
    forest: Forest,
    leaves: np.ndarray,
    is_out_of_bag: np.ndarray,
    min_samples_splits: np.ndarray,
    sums: np.ndarray,
    tree_counts: np.ndarray,
) -> None:
    splits = np.empty((len(forest.children), 4), np.int32)
    leaf_parent = np.full(forest.n_leaves, -1, np.int32)
    _link_parents(forest.leaf_start, forest.children, forest.leaf_rows, splits, leaf_parent)
    leaf_arrays = leaf_parent, forest.leaf_weight, forest.leaf_value, forest.values

    def add_rows(rows: slice) -> None:
        _add_predictions(
            forest.leaf_start, splits, leaf_arrays, leaves, is_out_of_bag, min_samples_splits,
            rows.start, rows.stop, np.empty(forest.value_count), sums, tree_counts,
        )  # fmt: skip

    rows_per_task = max(_MIN_ROWS_PER_TASK, ceil_div(len(leaves), backend.n_threads))
    parallel_map(add_rows, make_slices(len(leaves), rows_per_task), backend.n_threads)


@jit_entry_point
def _link_parents(
    leaf_start: np.ndarray,
    children: np.ndarray,
    leaf_rows: np.ndarray,
    splits: np.ndarray,
    leaf_parent: np.ndarray,
) -> None:
    """Fill each split's parent, row count and range of leaves, with forest-wide indices."""
    for tree in range(len(leaf_start) - 1):
        first_split = leaf_start[tree] - tree
        for split in range(leaf_start[tree + 1] - tree - 2, first_split - 1, -1):
            splits[split, _PARENT], splits[split, _ROW_COUNT] = -1, 0
            for direction in range(2):
                child = children[split, direction]
                if child < 0:
                    first = leaf_start[tree] + ~child
                    stop, row_count = first + 1, leaf_rows[first]
                    leaf_parent[first] = split
                else:
                    node = first_split + child
                    first, stop = splits[node, _FIRST_LEAF], splits[node, _STOP_LEAF]
                    row_count = splits[node, _ROW_COUNT]
                    splits[node, _PARENT] = split
                splits[split, _ROW_COUNT] += row_count
                splits[split, _STOP_LEAF] = stop
                if direction == 0:
                    splits[split, _FIRST_LEAF] = first


@jit_entry_point
def _add_predictions(
    leaf_start: np.ndarray,
    splits: np.ndarray,
    leaf_arrays: tuple,
    leaves: np.ndarray,
    is_out_of_bag: np.ndarray,
    thresholds: np.ndarray,
    first_row: int,
    stop_row: int,
    totals: np.ndarray,
    sums: np.ndarray,
    tree_counts: np.ndarray,
) -> None:
    leaf_parent, leaf_weight, leaf_value, values = leaf_arrays
    for tree in range(len(leaf_start) - 1):
        for row in range(first_row, stop_row):
            if not is_out_of_bag[tree, row]:
                continue
            half = tree_counts[row] & 1
            tree_counts[row] += 1
            for column in range(len(totals)):
                totals[column] = 0.0
            # `totals` and `weight` cover the leaves from `added_first` to `added_stop` - 1.
            added_first = added_stop = first = leaf_start[tree] + leaves[row, tree]
            parent, stop, weight = leaf_parent[first], first + 1, 0.0
            for level in range(len(thresholds)):
                while parent >= 0 and splits[parent, _ROW_COUNT] < thresholds[level]:
                    first, stop = splits[parent, _FIRST_LEAF], splits[parent, _STOP_LEAF]
                    parent = splits[parent, _PARENT]
                for start, end in ((first, added_first), (added_stop, stop)):
                    for leaf in range(start, end):
                        weight += leaf_weight[leaf]
                        if leaf_value[leaf] < 0:
                            totals[~leaf_value[leaf]] += leaf_weight[leaf]
                            continue
                        for column in range(len(totals)):
                            totals[column] += leaf_weight[leaf] * values[leaf_value[leaf], column]
                added_first, added_stop, scale = first, stop, 1.0 / weight
                for column in range(len(totals)):
                    sums[level, half, row, column] += totals[column] * scale
