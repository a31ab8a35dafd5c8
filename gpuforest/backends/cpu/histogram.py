"""Building one feature's histogram and scanning it for the best split.

The counterpart of kernels/histogram.cuh. `Scratch.histogram` has shape (n_bins + 1, n_components);
its last bin is for missing values.
"""

from typing import NamedTuple

import numpy as np

from gpuforest._runtime.jit import Pointer, advance, bit_length, jit_inline
from gpuforest.backends.cpu import criteria
from gpuforest.backends.cpu.scratch import Scratch
from gpuforest.backends.cpu.simd import sum_where_greater
from gpuforest.backends.cpu.statistics import ROW_COUNT_SHIFT, WEIGHT_MASK, NodeStats
from gpuforest.backends.cpu.vector_ir import LANES


class SplitCandidate(NamedTuple):
    score: float  # -inf if no split is valid
    last_left_bin: int
    left_weight: int
    midpoint: float  # between the children's values, on a monotonic feature


@jit_inline
def build_histogram(
    is_classification: bool,
    n_outputs: int,
    node: NodeStats,
    scratch: Scratch,
    bins: Pointer,
    n_binned: int,
    stored_positions: Pointer | None,
) -> None:
    """Add `n_binned` rows to their bins: those at `stored_positions`, or all if that is None."""
    histogram, packed_weights = scratch.histogram, scratch.packed_weights
    if is_classification:
        for output in range(n_outputs):
            components = advance(scratch.components, output * node.n_rows)
            for index in range(n_binned):
                row = index if stored_positions is None else stored_positions[index]
                histogram[bins[index] * node.n_components + components[row]] += packed_weights[row]
        return
    for index in range(n_binned):
        row = index if stored_positions is None else stored_positions[index]
        counters = advance(histogram, bins[index] * (n_outputs + 1))
        counters[0] += packed_weights[row]
        for output in range(n_outputs):
            counters[1 + output] += scratch.weighted_targets[output * node.n_rows + row]


@jit_inline
def pack_class_bit_fields(n_rows: int, n_components: int, weight: int, scratch: Scratch) -> int:
    """Write each row's weight to its class's bit field, in one of two 64-bit words per row.

    Summing those words counts all classes at once, without a histogram. Returns the width of a
    field, or 0 if the fields do not fit.
    """
    width, fields_per_word = bit_length(weight), (n_components + 1) >> 1
    if width * fields_per_word > 64:
        return 0
    for row in range(n_rows):
        component = np.int64(scratch.components[row])
        field = (scratch.packed_weights[row] & WEIGHT_MASK) << (component >> 1) * width
        scratch.class_bit_fields[row] = field & (component & 1) - 1  # even components
        scratch.weighted_targets[row] = field & -(component & 1)  # odd components
    for lane in range(LANES):
        scratch.class_bit_fields[n_rows + lane] = scratch.weighted_targets[n_rows + lane] = 0
    return width


@jit_inline
def build_histogram_from_bit_fields(
    codes: Pointer, max_left_code: int, node: NodeStats, scratch: Scratch
) -> None:
    """Fill bin 0 with the left child of one threshold. Its row counts are those of the node."""
    even, odd = sum_where_greater(
        codes, node.n_rows, max_left_code, scratch.class_bit_fields, scratch.weighted_targets
    )
    width = node.bit_field_width
    for component in range(node.n_components):
        right = (odd if component & 1 else even) >> (component >> 1) * width & (1 << width) - 1
        scratch.histogram[component] = scratch.totals[component] - right


@jit_inline
def add_implicit_zeros(node: NodeStats, scratch: Scratch, n_bins: int, zero_bin: int) -> None:
    """Add the rows that are in no bin yet, a sparse column's implicit zeros, to `zero_bin`."""
    for component in range(node.n_components):
        remainder = scratch.totals[component]
        for bin_index in range(n_bins + 1):
            remainder -= scratch.histogram[bin_index * node.n_components + component]
        scratch.histogram[zero_bin * node.n_components + component] += remainder


@jit_inline
def compute_child_stats(
    criterion: int, n_outputs: int, n_components: int, packed_total: int, scratch: Scratch
) -> tuple[int, float, float]:
    """Return the packed weight of the child in `scratch.left`, and both children's proxy scores."""
    left, totals, lookup_table = scratch.left, scratch.totals, scratch.entropy_terms
    packed_left, left_proxy, right_proxy = left[0], -0.0, -0.0
    for output in range(n_outputs):
        if criteria.is_classification(criterion):
            start = 0 if n_outputs == 1 else scratch.component_start[output]
            stop = n_components if n_outputs == 1 else scratch.component_start[output + 1]
            packed_left = left_terms = right_terms = 0
            for component in range(start, stop):
                packed_left += left[component]
                left_weight = left[component] & WEIGHT_MASK
                right_weight = (totals[component] - left[component]) & WEIGHT_MASK
                left_terms += criteria.compute_class_term(criterion, left_weight, lookup_table)
                right_terms += criteria.compute_class_term(criterion, right_weight, lookup_table)
            left_proxy += float(left_terms)
            right_proxy += float(right_terms)
        else:
            left_sum, right_sum = left[1 + output], totals[1 + output] - left[1 + output]
            left_weight = packed_left & WEIGHT_MASK
            right_weight = (packed_total - packed_left) & WEIGHT_MASK
            left_proxy += criteria.compute_regression_term(criterion, left_sum, left_weight)
            right_proxy += criteria.compute_regression_term(criterion, right_sum, right_weight)
    return packed_left, left_proxy, right_proxy


@jit_inline
def satisfies_leaf_limits(packed_left: int, node: NodeStats, min_rows: int) -> bool:
    """Return whether both children have at least `min_rows` rows and `node.min_leaf_weight`."""
    packed_right = node.packed_total - packed_left
    min_row_count = min(packed_left, packed_right) >> ROW_COUNT_SHIFT
    min_weight = min(packed_left & WEIGHT_MASK, packed_right & WEIGHT_MASK)
    return (min_row_count >= min_rows) & (min_weight >= node.min_leaf_weight)


@jit_inline
def satisfies_monotonicity(
    direction: int, left_value: float, right_value: float, lower: float, upper: float
) -> bool:
    """Return whether the children's values are ordered by `direction` and within the bounds."""
    is_ordered = left_value <= right_value if direction > 0 else left_value >= right_value
    min_value, max_value = min(left_value, right_value), max(left_value, right_value)
    return is_ordered and lower <= min_value and max_value <= upper


@jit_inline
def scan_histogram(
    criterion: int,
    n_outputs: int,
    n_components: int,
    direction: int,
    missing_left: bool,
    n_bins: int,
    n_thresholds: int,
    min_rows: int,
    node: NodeStats,
    scratch: Scratch,
) -> SplitCandidate:
    """Return the first best of the splits after bins 0 to `n_thresholds` - 1.

    Callers pass constants where they can, and each inlined copy is specialized for them.
    """
    left, histogram = scratch.left, scratch.histogram
    for component in range(n_components):
        left[component] = histogram[n_bins * n_components + component] if missing_left else 0
    best = SplitCandidate(-np.inf, 0, 0, 0.0)
    for bin_index in range(n_thresholds):
        for component in range(n_components):
            left[component] += histogram[bin_index * n_components + component]
        packed_left, left_proxy, right_proxy = compute_child_stats(
            criterion, n_outputs, n_components, node.packed_total, scratch
        )
        left_weight = packed_left & WEIGHT_MASK
        right_weight = (node.packed_total - packed_left) & WEIGHT_MASK
        score = criteria.compute_split_score(
            criterion, n_outputs, left_proxy, left_weight, right_proxy, right_weight,
            scratch.entropy_terms,
        )  # fmt: skip
        if score > best.score and satisfies_leaf_limits(packed_left, node, min_rows):
            midpoint = 0.0
            if direction != 0:
                # Component 1 is the packed weight of class 1, or the weighted target sum.
                is_classification = criteria.is_classification(criterion)
                mask, origin = (WEIGHT_MASK, 0.0) if is_classification else (-1, scratch.origins[0])
                left_sum, right_sum = left[1] & mask, scratch.totals[1] - left[1] & mask
                left_value = origin + left_sum / left_weight * node.target_unit
                right_value = origin + right_sum / right_weight * node.target_unit
                if not satisfies_monotonicity(
                    direction, left_value, right_value, node.lower, node.upper
                ):
                    continue
                midpoint = (left_value + right_value) * 0.5
            best = SplitCandidate(score, bin_index, left_weight, midpoint)
    return best


@jit_inline
def compute_node_score(criterion: int, n_outputs: int, node: NodeStats, scratch: Scratch) -> float:
    """Return the score of the node without a split."""
    for component in range(node.n_components):
        scratch.left[component] = scratch.totals[component]
    _, proxy_score, _ = compute_child_stats(
        criterion, n_outputs, node.n_components, node.packed_total, scratch
    )
    return criteria.compute_unsplit_score(
        criterion, n_outputs, proxy_score, node.packed_total & WEIGHT_MASK, scratch.entropy_terms
    )
