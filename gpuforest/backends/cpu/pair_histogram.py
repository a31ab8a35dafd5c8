"""The split search for two classes under Gini, or for one output under squared error.

A bin is then a pair of counters: a packed weight, and either the packed weight of class 1 or a
weighted target sum. The scores equal those of histogram.py.
"""

import numpy as np

from gpuforest._runtime.jit import Pointer, jit_inline
from gpuforest.backends.cpu import criteria
from gpuforest.backends.cpu.histogram import SplitCandidate, satisfies_leaf_limits
from gpuforest.backends.cpu.pair_simd import add_pair, score_bins
from gpuforest.backends.cpu.scratch import Scratch
from gpuforest.backends.cpu.simd import sum_where_greater
from gpuforest.backends.cpu.statistics import (
    MIN_ROWS_PER_COUNTER_FOR_COPIES,
    ROW_COUNT_SHIFT,
    WEIGHT_MASK,
    NodeStats,
)


@jit_inline
def _compute_pair_score(
    is_classification: bool, left_first: int, left_second: int, right_first: int, right_second: int
) -> float:
    """Return the score of the children with these pairs of counters; NaN if one is empty."""
    left_weight, right_weight = left_first & WEIGHT_MASK, right_first & WEIGHT_MASK
    if is_classification:
        left_positive, right_positive = left_second & WEIGHT_MASK, right_second & WEIGHT_MASK
        left_proxy = float(left_weight * left_weight + left_positive * left_positive)
        right_proxy = float(right_weight * right_weight + right_positive * right_positive)
        left_weight, right_weight = left_weight + left_positive, right_weight + right_positive
    else:
        left_proxy = float(left_second) * left_second
        right_proxy = float(right_second) * right_second
    return criteria.compute_squares_score(left_proxy, left_weight, right_proxy, right_weight)


@jit_inline
def evaluate_threshold(
    is_classification: bool,
    codes: Pointer,
    max_left_code: int,
    min_rows: int,
    node: NodeStats,
    scratch: Scratch,
) -> SplitCandidate:
    """Score a single threshold directly from the codes, without a histogram."""
    packed_right, second = sum_where_greater(
        codes, node.n_rows, max_left_code, scratch.packed_weights, scratch.weighted_targets
    )
    first = packed_right - second if is_classification else packed_right
    score = _compute_pair_score(
        is_classification, scratch.totals[0] - first, scratch.totals[1] - second, first, second
    )
    return SplitCandidate(
        score if satisfies_leaf_limits(packed_right, node, min_rows) else -np.inf, 0, 0, 0.0
    )


@jit_inline
def build_histogram(bins: Pointer, n_bins: int, n_rows: int, scratch: Scratch) -> None:
    """Add every row to its bin, through copies as in `statistics.accumulate_class_weights`."""
    histogram, copies = scratch.histogram, scratch.temp_buffer
    packed_weights, weighted_targets = scratch.packed_weights, scratch.weighted_targets
    if n_rows < MIN_ROWS_PER_COUNTER_FOR_COPIES * 2 * n_bins:
        for row in range(n_rows):
            add_pair(histogram, bins[row], packed_weights[row], weighted_targets[row])
        return
    for counter in range(8 * n_bins):
        copies[counter] = 0
    for row in range(n_rows):
        add_pair(copies, 4 * bins[row] + (row & 3), packed_weights[row], weighted_targets[row])
    for copy in range(4 * n_bins):
        add_pair(histogram, copy >> 2, copies[2 * copy], copies[2 * copy + 1])


@jit_inline
def build_sparse_histogram(
    bins: Pointer, stored_positions: Pointer, stored_count: int, node: NodeStats, scratch: Scratch
) -> None:
    """Add the stored elements to their bins, and the other rows to `bins[stored_count]`."""
    zero_first, zero_second = node.packed_total, scratch.totals[1]
    for index in range(stored_count):
        row = stored_positions[index]
        first, second = scratch.packed_weights[row], scratch.weighted_targets[row]
        add_pair(scratch.histogram, bins[index], first, second)
        zero_first -= first
        zero_second -= second
    if stored_count < node.n_rows:
        add_pair(scratch.histogram, bins[stored_count], zero_first, zero_second)


@jit_inline
def scan_histogram(
    is_classification: bool,
    missing_left: bool,
    n_bins: int,
    score_to_exceed: float,
    min_rows: int,
    node: NodeStats,
    scratch: Scratch,
) -> SplitCandidate:
    """Specialize `histogram.scan_histogram`, and clear the histogram.

    The loop tracks only the maximum score, which needs no branch. Its bin is looked up only for
    the few features that exceed `score_to_exceed`.
    """
    histogram = scratch.histogram
    first, second = histogram[2 * n_bins], histogram[2 * n_bins + 1]
    add_pair(histogram, n_bins, -first, -second)
    best_score = score_bins(
        is_classification, histogram, n_bins, (first * missing_left, second * missing_left),
        (node.packed_total, scratch.totals[1]), min_rows << ROW_COUNT_SHIFT | node.min_leaf_weight,
        scratch.scores,
    )  # fmt: skip
    if not best_score > score_to_exceed:
        return SplitCandidate(-np.inf, 0, 0, 0.0)
    bin_index = 0
    while scratch.scores[bin_index] != best_score:
        bin_index += 1
    return SplitCandidate(best_score, bin_index, 0, 0.0)
