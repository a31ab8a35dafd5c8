"""The training rows of each leaf, sorted by target. The counterpart of kernels/leaf_samples.cu."""

import numpy as np

from gpuforest._runtime.jit import jit_entry_point
from gpuforest._runtime.threads import parallel_map
from gpuforest.backends.base import Backend
from gpuforest.backends.constants import PARTIAL_SUMS
from gpuforest.model.forest import Forest
from gpuforest.model.leaf_targets import WEIGHT_SCALE, LeafSamples, RowSamples


def sort_leaf_samples(backend: Backend, leaf_start: np.ndarray, rows: RowSamples) -> LeafSamples:
    factors = rows.weights / rows.max_weight

    def sort_tree(tree: int) -> LeafSamples:
        leaf, weight = np.ascontiguousarray(rows.leaves[:, tree]), rows.counts[tree] * factors
        return _sort_tree_samples(leaf, weight, rows.order, leaf_start[tree + 1] - leaf_start[tree])

    trees = parallel_map(sort_tree, range(len(leaf_start) - 1), backend.n_threads)
    return LeafSamples(*map(np.hstack, zip(*trees, strict=True)))


def sum_impure_weights(backend: Backend, forest: Forest, tolerance: float) -> np.ndarray:
    noise = np.zeros(forest.n_leaves)
    if tolerance:
        for values in forest.values.T:
            noise += values * values
    is_impure = (forest.leaf_rows > 1) & (forest.leaf_impurity > tolerance * noise)
    bins = np.arange(forest.n_leaves) % PARTIAL_SUMS
    weight_sets = (forest.leaf_weight * is_impure, forest.leaf_weight)
    return np.stack([np.bincount(bins, weights, PARTIAL_SUMS) for weights in weight_sets])


def _sort_tree_samples(
    leaf: np.ndarray, weight: np.ndarray, order: np.ndarray, leaf_count: int
) -> LeafSamples:
    sizes = np.bincount(leaf[weight > 0], minlength=leaf_count)
    totals = np.bincount(leaf, weight, minlength=leaf_count)
    rank = np.empty((len(order), sizes.sum()), np.int32)
    cumulative_weight = np.empty(rank.shape, np.uint32)
    for output, sorted_rows in enumerate(order):
        stops = np.cumsum(sizes)
        state = (stops - sizes, stops, np.zeros(leaf_count), totals)
        _scatter_by_leaf(sorted_rows, leaf, weight, state, rank[output], cumulative_weight[output])
    return LeafSamples(sizes, rank, cumulative_weight)


@jit_entry_point
def _scatter_by_leaf(
    sorted_rows: np.ndarray,
    row_leaf: np.ndarray,
    weight: np.ndarray,
    leaf_state: tuple[np.ndarray, ...],
    rank: np.ndarray,
    cumulative_weight: np.ndarray,
) -> None:
    """Append the rows, in order of target, to their leaves' `rank` and `cumulative_weight`."""
    next_position, stop, running_weight, total_weight = leaf_state
    for target_rank in range(len(sorted_rows)):
        row = sorted_rows[target_rank]
        if weight[row] > 0:
            leaf = row_leaf[row]
            position = next_position[leaf]
            next_position[leaf] += 1
            running_weight[leaf] += weight[row]
            rank[position] = target_rank
            # The first and last samples keep a nonzero weight: they are quantiles 0 and 1.
            scaled_weight = int(running_weight[leaf] / total_weight[leaf] * WEIGHT_SCALE + 0.5)
            scaled_weight = min(max(1, scaled_weight), WEIGHT_SCALE - 1)
            cumulative_weight[position] = (
                WEIGHT_SCALE if position + 1 == stop[leaf] else scaled_weight
            )
