"""Quantiles of the targets in each row's leaves. The counterpart of kernels/quantiles.cu."""

import numpy as np

from gpuforest._runtime.jit import Pointer, bit_length, get_pointer, jit_entry_point, jit_inline
from gpuforest._runtime.threads import make_slices, parallel_map
from gpuforest.backends.base import Backend
from gpuforest.model.forest import Forest
from gpuforest.model.leaf_targets import WEIGHT_SCALE, LeafTargets

ELEMENTS_PER_SORT = 1 << 16  # fits the cache
ELEMENTS_PER_TASK = 1 << 18
# Up to this many samples per leaf and quantile, a histogram of ranks is faster than bisection.
MAX_HISTOGRAM_SAMPLES = 64


def select_from_leaf_values(
    backend: Backend, forest: Forest, output: int, leaves: np.ndarray, positions: np.ndarray
) -> np.ndarray:
    """Return order statistics of each row's leaf values, of shape (n_rows, n_positions)."""
    values = forest.to_host().values[:, output]

    def select_slice(rows: slice) -> np.ndarray:
        leaf_values = values[leaves[rows] + forest.leaf_start[:-1]]
        leaf_values.sort(axis=1)
        return leaf_values[:, positions]

    row_slices = make_slices(len(leaves), max(1, ELEMENTS_PER_SORT // forest.n_trees))
    return np.concatenate(parallel_map(select_slice, row_slices, backend.n_threads))


def select_from_leaf_targets(
    backend: Backend,
    forest: Forest,
    leaf_targets: LeafTargets,
    output: int,
    leaves: np.ndarray,
    quantiles: np.ndarray,
) -> np.ndarray:
    """Return the smallest target whose cumulative weight reaches each quantile, for each row."""
    targets, order = leaf_targets.targets[output], np.argsort(quantiles)
    sample_arrays = (
        np.array(forest.leaf_start),
        leaf_targets.sample_start,
        leaf_targets.rank[output],
        leaf_targets.cumulative_weight[output],
    )
    result = np.full((len(leaves), len(quantiles)), np.nan)

    def select_slice(rows: slice) -> None:
        histograms = (
            np.zeros(len(targets), np.int64),
            np.zeros(_count_groups(len(targets)), np.int64),
        )
        sample_ranges = np.empty((2, forest.n_trees), np.int64)
        _select_targets(
            leaves[rows],
            sample_arrays,
            targets,
            quantiles,
            order,
            histograms,
            sample_ranges,
            result[rows],
        )

    rows_per_task = min(ELEMENTS_PER_TASK // forest.n_trees, len(leaves) // backend.n_threads)
    parallel_map(select_slice, make_slices(len(leaves), max(16, rows_per_task)), backend.n_threads)
    return result


def _count_groups(n_targets: int) -> int:
    return (n_targets >> (n_targets.bit_length() // 2)) + 1


@jit_entry_point
def _select_targets(
    leaves: np.ndarray,
    sample_arrays: tuple[np.ndarray, ...],
    targets: np.ndarray,
    quantiles: np.ndarray,
    order: np.ndarray,
    histograms: tuple[np.ndarray, np.ndarray],
    sample_ranges: np.ndarray,
    result: np.ndarray,
) -> None:
    leaf_start, sample_start = get_pointer(sample_arrays[0]), get_pointer(sample_arrays[1])
    rank, cumulative_weight = get_pointer(sample_arrays[2]), get_pointer(sample_arrays[3])
    rank_weight, group_weight = get_pointer(histograms[0]), get_pointer(histograms[1])
    start, stop = get_pointer(sample_ranges[0]), get_pointer(sample_ranges[1])
    n_trees, last_rank = leaves.shape[1], len(targets) - 1
    shift = bit_length(len(targets)) // 2
    for row in range(len(leaves)):
        n_samples = total = 0
        for tree in range(n_trees):
            leaf = leaf_start[tree] + leaves[row, tree]
            start[tree], stop[tree] = sample_start[leaf], sample_start[leaf + 1]
            n_samples += stop[tree] - start[tree]
            total += WEIGHT_SCALE * (stop[tree] > start[tree])
        if total == 0:  # only a warm start on other rows leaves a leaf empty
            continue
        use_histogram = n_samples <= MAX_HISTOGRAM_SAMPLES * n_trees * len(quantiles)
        for tree in range(n_trees * use_histogram):
            previous = 0
            for position in range(start[tree], stop[tree]):
                current = int(np.int64(cumulative_weight[position]))
                rank_weight[rank[position]] += current - previous
                group_weight[rank[position] >> shift] += current - previous
                previous = current
        group = weight_before_group = 0
        for index in order:
            required_weight = max(1, int(np.ceil(quantiles[index] * total)))
            if use_histogram:
                while (
                    group < last_rank >> shift
                    and weight_before_group + group_weight[group] < required_weight
                ):
                    weight_before_group += group_weight[group]
                    group += 1
                selected_rank, prefix_weight = group << shift, weight_before_group
                while (
                    selected_rank < last_rank
                    and prefix_weight + rank_weight[selected_rank] < required_weight
                ):
                    prefix_weight += rank_weight[selected_rank]
                    selected_rank += 1
            else:
                selected_rank = _bisect_ranks(
                    start, stop, n_trees, rank, cumulative_weight, last_rank, required_weight
                )
            result[row, index] = targets[selected_rank]
        for tree in range(n_trees * use_histogram):
            for position in range(start[tree], stop[tree]):
                rank_weight[rank[position]] = group_weight[rank[position] >> shift] = 0


@jit_inline
def _bisect_ranks(
    start: Pointer,
    stop: Pointer,
    n_trees: int,
    rank: Pointer,
    cumulative_weight: Pointer,
    high: int,
    required_weight: int,
) -> int:
    low = 0
    while low < high:
        midpoint, prefix_weight = (low + high) >> 1, 0
        for tree in range(n_trees):
            position, size = start[tree], stop[tree] - start[tree]
            if size and rank[position] <= midpoint:
                while size > 1:
                    half = size >> 1
                    position += half * (rank[position + half] <= midpoint)
                    size -= half
                prefix_weight += int(np.int64(cumulative_weight[position]))
        low, high = (low, midpoint) if prefix_weight >= required_weight else (midpoint + 1, high)
    return low
