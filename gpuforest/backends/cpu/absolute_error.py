"""The absolute-error criterion. Medians are not additive over bins, so it has no GPU kernel."""

from typing import NamedTuple

import numpy as np
from numba import carray

from gpuforest._runtime.jit import (
    Pointer,
    advance,
    bit_length,
    get_pointer,
    jit_entry_point,
    jit_inline,
    jit_inner,
    to_pointers,
)
from gpuforest.backends.cpu.histogram import (
    SplitCandidate,
    satisfies_leaf_limits,
    satisfies_monotonicity,
)
from gpuforest.backends.cpu.sampling import ROW_INDEX_MASK, SAMPLE_COUNT_SHIFT
from gpuforest.backends.cpu.scratch import Scratch
from gpuforest.backends.cpu.statistics import WEIGHT_MASK, NodeStats, compute_real_weight
from gpuforest.backends.params import MAX_BINS, FitArrays, GrowerParams, TreeArrays


class MedianScratch(NamedTuple):
    """Fenwick trees of (weight, weighted target sum) over a node's distinct targets, per output."""

    target_codes: Pointer  # int32 (dataset rows, n_outputs): see `encode_targets`
    rank_of_code: Pointer  # int32 (dataset rows,), all zero between calls of `_rank_codes`
    rank_count: Pointer  # int64 (n_outputs,): the node's distinct targets
    rank: Pointer  # int64 (n_outputs, n_rows): the rank of each row's target among them, from 1
    target_at: Pointer  # int64 (n_outputs, n_rows + 1): the quantized target at each rank
    total: Pointer  # int64 (n_outputs, n_rows + 1, 2): the Fenwick trees of all rows
    left: Pointer  # the same for the left child
    next_row: Pointer  # int64 (n_rows,): links the rows of a bin
    first_row: Pointer  # int64 (n_bins + 1,): the head of each bin's list


def encode_targets(targets: np.ndarray) -> np.ndarray:
    """Return each target's index among the sorted distinct values of its output."""
    codes = [np.unique(column, return_inverse=True)[1] for column in targets.T]
    return np.stack(codes, axis=1, dtype=np.int32)


def allocate_median_scratch(target_codes: np.ndarray, n_rows: int) -> MedianScratch:
    n_outputs = target_codes.shape[1]
    size = n_outputs * (n_rows + 1)
    lengths = (n_outputs, size, size, 2 * size, 2 * size, n_rows, MAX_BINS + 1)
    rank_of_code = np.zeros(len(target_codes), np.int32)
    return MedianScratch(
        target_codes, rank_of_code, *(np.empty(length, np.int64) for length in lengths)
    )


@jit_inner
def _rank_codes(codes: Pointer, n_rows: int, medians: MedianScratch) -> int:
    """Replace `codes` by their ranks from 1, and return the distinct count. Ties are not sorted."""
    rank_of_code, distinct = medians.rank_of_code, medians.next_row  # not in use yet
    rank_count = 0
    for row in range(n_rows):
        distinct[rank_count] = codes[row]
        rank_count += rank_of_code[codes[row]] == 0
        rank_of_code[codes[row]] = 1
    carray(distinct, rank_count).sort()
    for index in range(rank_count):
        rank_of_code[distinct[index]] = index + 1
    for row in range(n_rows):
        codes[row] = rank_of_code[codes[row]]
    for index in range(rank_count):
        rank_of_code[distinct[index]] = 0
    return rank_count


@jit_inline
def _clear_trees(trees: Pointer, n_outputs: int, n_rows: int, medians: MedianScratch) -> None:
    for output in range(n_outputs):
        for index in range(2 * (medians.rank_count[output] + 1)):
            trees[2 * output * (n_rows + 1) + index] = 0


@jit_inline
def _add_row(
    trees: Pointer, row: int, n_outputs: int, n_rows: int, scratch: Scratch, medians: MedianScratch
) -> None:
    for output in range(n_outputs):
        tree = advance(trees, 2 * output * (n_rows + 1))
        rank, rank_count = medians.rank[output * n_rows + row], medians.rank_count[output]
        while rank <= rank_count:
            tree[2 * rank] += scratch.packed_weights[row] & WEIGHT_MASK
            tree[2 * rank + 1] += scratch.weighted_targets[output * n_rows + row]
            rank += rank & -rank


@jit_inner
def _compute_median_and_error(
    medians: MedianScratch, output: int, n_rows: int, is_left: bool, weight: int, target_sum: int
) -> tuple[int, int]:
    """Return one child's median, and the weighted sum of absolute errors around it."""
    offset, rank_count = output * (n_rows + 1), medians.rank_count[output]
    rank = prefix_weight = prefix_sum = 0
    step = 1 << bit_length(rank_count) >> 1
    while step:
        if rank + step <= rank_count:
            index = 2 * (offset + rank + step)
            step_weight, step_sum = medians.left[index], medians.left[index + 1]
            if not is_left:
                step_weight = medians.total[index] - step_weight
                step_sum = medians.total[index + 1] - step_sum
            if 2 * (prefix_weight + step_weight) < weight:
                rank += step
                prefix_weight += step_weight
                prefix_sum += step_sum
        step >>= 1
    median = medians.target_at[offset + rank + 1]
    return median, target_sum - 2 * prefix_sum - median * (weight - 2 * prefix_weight)


@jit_inner
def sort_targets(
    n_outputs: int, node: NodeStats, scratch: Scratch, medians: MedianScratch
) -> float:
    """Initialize `medians` for a node, and return the score of the node without a split."""
    n_rows = node.n_rows
    for output in range(n_outputs):
        ranks = advance(medians.rank, output * n_rows)
        for row in range(n_rows):
            ranks[row] = medians.target_codes[scratch.rows[row] * n_outputs + output]
        medians.rank_count[output] = _rank_codes(ranks, n_rows, medians)
        for row in range(n_rows):
            weight = scratch.packed_weights[row] & WEIGHT_MASK
            target = scratch.weighted_targets[output * n_rows + row] // weight
            medians.target_at[output * (n_rows + 1) + ranks[row]] = target
    _clear_trees(medians.total, n_outputs, n_rows, medians)
    _clear_trees(medians.left, n_outputs, n_rows, medians)
    for row in range(n_rows):
        _add_row(medians.total, row, n_outputs, n_rows, scratch, medians)
    score = 0.0
    for output in range(n_outputs):
        weight, target_sum = node.packed_total & WEIGHT_MASK, scratch.totals[1 + output]
        score -= _compute_median_and_error(medians, output, n_rows, False, weight, target_sum)[1]
    return score


@jit_inner
def scan_medians(
    n_outputs: int,
    direction: int,
    missing_left: bool,
    n_bins: int,
    n_thresholds: int,
    min_rows: int,
    bins: Pointer,
    node: NodeStats,
    scratch: Scratch,
    medians: MedianScratch,
) -> SplitCandidate:
    """Return the best split, as `histogram.scan_histogram` does, from the bin of each row."""
    n_rows, left = node.n_rows, scratch.left
    for bin_index in range(n_bins + 1):
        medians.first_row[bin_index] = -1
    for row in range(n_rows):
        bin_index = 0 if missing_left and bins[row] == n_bins else bins[row]
        medians.next_row[row], medians.first_row[bin_index] = medians.first_row[bin_index], row
    _clear_trees(medians.left, n_outputs, n_rows, medians)
    for component in range(node.n_components):
        left[component] = 0
    best, best_min_weight = SplitCandidate(-np.inf, 0, 0, 0.0), 0
    for bin_index in range(n_thresholds):
        row = medians.first_row[bin_index]
        while row >= 0:
            _add_row(medians.left, row, n_outputs, n_rows, scratch, medians)
            left[0] += scratch.packed_weights[row]
            for output in range(n_outputs):
                left[1 + output] += scratch.weighted_targets[output * n_rows + row]
            row = medians.next_row[row]
        if medians.first_row[bin_index] < 0 or not satisfies_leaf_limits(left[0], node, min_rows):
            continue
        weight, right_weight = left[0] & WEIGHT_MASK, (node.packed_total - left[0]) & WEIGHT_MASK
        score = left_value = right_value = 0.0
        for output in range(n_outputs):
            target_sum, right_target_sum = (
                left[1 + output],
                scratch.totals[1 + output] - left[1 + output],
            )
            left_median, left_error = _compute_median_and_error(
                medians, output, n_rows, True, weight, target_sum
            )
            right_median, right_error = _compute_median_and_error(
                medians, output, n_rows, False, right_weight, right_target_sum
            )
            score -= left_error + right_error
            left_value = scratch.origins[0] + left_median * node.target_unit
            right_value = scratch.origins[0] + right_median * node.target_unit
        # On tied targets most thresholds gain nothing. Taking the lowest would split off one row
        # at a time, at a quadratic cost, so the most balanced one wins.
        min_weight = min(weight, right_weight)
        is_better = score > best.score or (score == best.score and min_weight > best_min_weight)
        if is_better and (
            direction == 0
            or satisfies_monotonicity(direction, left_value, right_value, node.lower, node.upper)
        ):
            best = SplitCandidate(score, bin_index, weight, (left_value + right_value) * 0.5)
            best_min_weight = min_weight
    return best


@jit_entry_point
def compute_node_medians(
    params: GrowerParams,
    fit: FitArrays,
    trees: TreeArrays,
    median_arrays: MedianScratch,
    row_samples: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    values: np.ndarray,
    impurities: np.ndarray,
) -> None:
    """Write the weighted median and mean absolute error of each range of `row_samples`."""
    medians, max_rows = to_pointers(median_arrays), len(median_arrays.next_row)
    targets, weights = np.empty(max_rows), np.empty(max_rows)
    target_at, weight_at = np.empty(max_rows + 1), np.empty(max_rows + 1)
    for node in range(len(starts)):
        node_samples, total = row_samples[starts[node] : ends[node]], 0.0
        for row in range(len(node_samples)):
            weights[row] = node_samples[row] >> SAMPLE_COUNT_SHIFT
            if params.real_weights:
                weights[row] = compute_real_weight(
                    node_samples[row], get_pointer(trees.weights), get_pointer(fit.weight_group)
                )
            total += weights[row]
        error = 0.0
        for output in range(params.n_outputs):
            for row in range(len(node_samples)):
                row_index = node_samples[row] & ROW_INDEX_MASK
                targets[row] = fit.regression_targets[row_index, output]
                medians.rank[row] = medians.target_codes[row_index * params.n_outputs + output]
            for rank in range(_rank_codes(medians.rank, len(node_samples), medians) + 1):
                weight_at[rank] = 0.0
            for row in range(len(node_samples)):
                target_at[medians.rank[row]] = targets[row]
                weight_at[medians.rank[row]] += weights[row]
            rank, cumulative_weight = 1, weight_at[1]
            while 2 * cumulative_weight < total * (1 - 1e-12):
                rank += 1
                cumulative_weight += weight_at[rank]
            median = target_at[rank]
            if 2 * cumulative_weight < total * (1 + 1e-12):  # half of the weight lies on each side
                median = (median + target_at[rank + 1]) * 0.5
            values[node, output] = median
            for row in range(len(node_samples)):
                error += weights[row] / total * abs(targets[row] - median)
        impurities[node] = error / params.n_outputs
