"""Computing a node's statistics, and finding its best split on one feature.

`find_feature_split` reads the feature's codes and then takes one of these paths:

- one threshold, which needs no score or is scored from a pair of sums: no histogram;
- a pair of counters per bin: `_search_pairs`;
- absolute error: `scan_medians`, from the bin of each row;
- otherwise: `histogram.scan_histogram`, once for each direction of missing values.
"""

from typing import NamedTuple

import numpy as np

from gpuforest._runtime import rng
from gpuforest._runtime.jit import Pointer, advance, get_item_size, jit_inline
from gpuforest.backends.cpu import (
    binning,
    criteria,
    histogram,
    pair_histogram,
    simd,
    sparse_nodes,
    statistics,
)
from gpuforest.backends.cpu.absolute_error import MedianScratch, scan_medians
from gpuforest.backends.cpu.histogram import SplitCandidate
from gpuforest.backends.cpu.scratch import Scratch, SparseScratch
from gpuforest.backends.cpu.search_variants import SearchParams
from gpuforest.backends.cpu.statistics import WEIGHT_MASK, NodeStats
from gpuforest.backends.cpu.vector_ir import LANES
from gpuforest.backends.encoded import EncodedMatrix
from gpuforest.backends.params import FitArrays, TreeArrays


class FeatureCodes(NamedTuple):
    """The codes of one feature in one node, which `read_codes` has copied to `Scratch.codes`."""

    feature: int
    buffer_offset: int  # into `Scratch.codes` and `Scratch.bins`
    stored_count: int  # rows with a code of their own; the others are implicit zeros
    n_codes: int  # `stored_count`, plus one for the implicit zeros if there are any
    min_code: int
    max_code: int  # excluding missing values
    has_missing: bool  # False if all values are missing


class FeatureSplit(NamedTuple):
    """The best split of one feature."""

    candidate: SplitCandidate
    n_bins: int
    missing_left: bool
    has_bins: bool  # otherwise `Scratch.bins` is not filled, and follows from `max_left_code`
    max_left_code: int  # only if a single threshold was tried
    threshold: float  # only if it is random; not aligned yet


@jit_inline
def compute_node_stats(
    params: SearchParams,
    fit: FitArrays,
    trees: TreeArrays,
    scratch: Scratch,
    node: Pointer,
    row_samples: Pointer,
) -> NodeStats:
    """Quantize the node's weights and targets into `scratch`, and return its statistics."""
    n_rows, n_outputs, criterion = node.end - node.start, params.n_outputs, params.criterion
    packed_total = simd.unpack_row_samples(
        row_samples, n_rows, scratch.rows, scratch.packed_weights
    )
    weight_scale = 1.0
    if params.real_weights:
        weights = advance(trees.weights, node.tree * params.n_weight_groups)
        packed_total, weight_scale = statistics.compute_packed_weights(
            row_samples, n_rows, weights, fit.weight_group, scratch
        )

    target_unit, is_classification = 1.0, criteria.is_classification(criterion)
    if is_classification:
        if n_outputs == 1 and params.value_count == 2:
            n_components = statistics.read_two_classes(n_rows, packed_total, fit, scratch)
        else:
            n_components = statistics.read_classes(n_rows, n_outputs, fit, scratch)
        n_components = 0 if n_components == n_outputs else n_components
    else:
        scratch.totals[0] = packed_total
        if n_outputs:
            target_unit = statistics.read_regression_targets(
                n_rows, n_outputs, criteria.shifts_targets(criterion), fit, scratch
            )
        n_components = 0 if target_unit == 0 else 1 + n_outputs

    is_pair = n_outputs == 1 and n_components == 2 and not params.monotonic
    is_pair &= criteria.uses_squares(criterion)
    bit_field_width = 0
    if is_pair:
        for row in range(n_rows if params.value_count > 2 else 0):  # as `read_two_classes` does
            class_mask = -np.int64(scratch.components[row])
            scratch.weighted_targets[row] = scratch.packed_weights[row] & class_mask
        for lane in range(LANES):
            scratch.packed_weights[n_rows + lane] = scratch.weighted_targets[n_rows + lane] = 0
    elif (
        is_classification
        and n_outputs == 1
        and n_components
        and params.random_thresholds
        and params.min_rows_leaf == 1
    ):
        bit_field_width = histogram.pack_class_bit_fields(
            n_rows, n_components, packed_total & WEIGHT_MASK, scratch
        )

    root_weight = trees.root_weight[node.tree]
    min_leaf_weight = min(params.min_weight_fraction * root_weight * weight_scale, 2.0**31)
    return NodeStats(
        n_rows=n_rows,
        n_components=n_components,
        is_pair=is_pair,
        bit_field_width=bit_field_width,
        max_bins=binning.compute_max_bins(n_rows, params.value_count, params.bin_multiplier),
        packed_total=packed_total,
        min_leaf_weight=int(np.ceil(min_leaf_weight)),
        weight_unit=1.0 / (weight_scale * root_weight * n_outputs),
        target_unit=target_unit,
        lower=node.lower,
        upper=node.upper,
    )


@jit_inline
def read_codes(
    params: SearchParams,
    matrix: EncodedMatrix,
    fit: FitArrays,
    trees: TreeArrays,
    sparse: SparseScratch | None,
    node: Pointer,
    rows: Pointer,
    feature: int,
    code_buffer: Pointer,
    buffer_offset: int,
) -> FeatureCodes:
    """Copy the node's codes of `feature` to `code_buffer`, with categories as their ranks."""
    codes = advance(code_buffer, buffer_offset)
    n_rows = stored_count = n_codes = node.end - node.start
    missing_code = binning.get_missing_code(matrix)
    if sparse is not None:
        stored_positions = advance(sparse.stored_positions, buffer_offset)
        stored_count = sparse_nodes.gather_codes(
            matrix, sparse, feature, node, rows, codes, stored_positions
        )
        codes[stored_count] = sparse.zero_code[feature]  # represents all implicit zeros
        n_codes = min(stored_count + 1, n_rows)
        min_code, max_code = simd.compute_min_max(codes, n_codes)
    else:
        if matrix.is_narrow:
            narrow = advance(matrix.narrow, feature * params.n_rows)
            min_code, max_code = simd.gather_with_min_max(narrow, rows, n_rows, codes)
        elif matrix.float_address:
            address = matrix.float_address + feature * matrix.column_step * get_item_size(codes)
            min_code, max_code = simd.gather_floats_with_min_max(
                address, matrix.row_step, rows, n_rows, codes
            )
        else:
            wide = advance(matrix.wide, feature * params.n_rows)
            min_code, max_code = simd.gather_with_min_max(wide, rows, n_rows, codes)
        if fit.category_start[feature] >= 0:
            rank_offset = node.tree * params.total_categories + fit.category_start[feature]
            ranks = advance(trees.category_rank, rank_offset)
            binning.rank_categories(codes, n_codes, ranks, missing_code)
            min_code, max_code = simd.compute_min_max(codes, n_codes)
    has_missing = min_code != max_code and max_code == missing_code
    if has_missing:
        max_code = binning.recode_missing(matrix, codes, n_codes, min_code)
    return FeatureCodes(
        feature, buffer_offset, stored_count, n_codes, min_code, max_code, has_missing
    )


@jit_inline
def find_feature_split(
    params: SearchParams,
    matrix: EncodedMatrix,
    fit: FitArrays,
    scratch: Scratch,
    sparse: SparseScratch | None,
    medians: MedianScratch | None,
    node: NodeStats,
    column: FeatureCodes,
    rng_key: int,
    candidate_index: int,
    score_to_exceed: float,
) -> FeatureSplit:
    """Return the best split of a nonconstant feature, the node's candidate `candidate_index`.

    A split that does not exceed `score_to_exceed` may be reported with a score of -inf.
    """
    codes = advance(scratch.codes, column.buffer_offset)
    bins = advance(scratch.bins, column.buffer_offset)
    min_code, max_code, has_missing = column.min_code, column.max_code, column.has_missing
    is_classification, min_rows = criteria.is_classification(params.criterion), params.min_rows_leaf
    is_pair = node.is_pair and not (has_missing and params.random_thresholds)
    has_bins = node.bit_field_width == 0 or has_missing or sparse is not None

    # Missing values are tried on the right (0), on the left (1), or both.
    threshold, max_left_code, first_side, last_side = 0.0, min_code, 0, int(has_missing)
    if params.random_thresholds:
        random_bits = rng.mix(rng_key, rng.FIRST_THRESHOLD + candidate_index)
        threshold, max_left_code = binning.sample_threshold(
            matrix, random_bits, min_code, max_code, fit.category_start[column.feature] >= 0
        )
        if params.random_missing and has_missing:
            first_side = last_side = random_bits & 1 if min_code < max_code else 0

    if params.random_thresholds or max_code - min_code == 1:
        has_leaf_limits = min_rows != 1 or node.min_leaf_weight != 0
        needs_score = criteria.is_supervised(params.criterion) or has_leaf_limits
        if not needs_score or (is_pair and not has_missing and sparse is None):
            candidate = SplitCandidate(0.0, 0, 0, 0.0)
            if needs_score:
                candidate = pair_histogram.evaluate_threshold(
                    is_classification, codes, max_left_code, min_rows, node, scratch
                )
            return FeatureSplit(candidate, 2, first_side == 1, False, max_left_code, threshold)
        if has_bins:
            simd.assign_bins_by_threshold(
                codes, column.n_codes, max_left_code, matrix.wide_missing, bins
            )
        n_bins = 2
    else:
        n_bins = binning.assign_bins_by_rank(
            codes, column.n_codes, min_code, max_code, has_missing, node.n_rows, node.max_bins, bins
        )
        if sparse is not None:
            n_bins = sparse_nodes.compact_bins(
                bins, column.n_codes, n_bins, node.n_components, sparse.temp_bins
            )

    if not params.uses_histograms or is_pair:
        best, missing_left = _search_pairs(
            is_classification, n_bins, score_to_exceed, min_rows, column, node, scratch, sparse
        )
        return FeatureSplit(best, n_bins, missing_left, True, max_left_code, threshold)

    if medians is not None:
        bins = _get_row_bins(scratch, sparse, node.n_rows, column)
    elif has_bins:
        _build_histogram(is_classification, params.n_outputs, scratch, sparse, node, column, n_bins)
    else:
        histogram.build_histogram_from_bit_fields(codes, max_left_code, node, scratch)
        min_rows = 0  # rows are not counted, and a random threshold leaves no child empty

    direction = int(fit.directions[column.feature]) if params.monotonic else 0
    n_thresholds = 1 if params.random_thresholds else n_bins - 1 + has_missing
    best, missing_left = _scan_missing_sides(
        params.criterion, params.n_outputs, direction, first_side, last_side, n_bins, n_thresholds,
        min_rows, bins, node, scratch, medians,
    )  # fmt: skip
    return FeatureSplit(best, n_bins, missing_left, has_bins, max_left_code, threshold)


@jit_inline
def _search_pairs(
    is_classification: bool,
    n_bins: int,
    score_to_exceed: float,
    min_rows: int,
    column: FeatureCodes,
    node: NodeStats,
    scratch: Scratch,
    sparse: SparseScratch | None,
) -> tuple[SplitCandidate, bool]:
    """Return the best split of pair_histogram.py, and whether it sends missing values left."""
    bins = advance(scratch.bins, column.buffer_offset)
    best, best_missing_left = SplitCandidate(-np.inf, 0, 0, 0.0), False
    for side in range(1 + column.has_missing):
        if sparse is not None:
            stored_positions = advance(sparse.stored_positions, column.buffer_offset)
            pair_histogram.build_sparse_histogram(
                bins, stored_positions, column.stored_count, node, scratch
            )
        else:
            pair_histogram.build_histogram(bins, n_bins + column.has_missing, node.n_rows, scratch)
        candidate = pair_histogram.scan_histogram(
            is_classification, side == 1, n_bins, score_to_exceed, min_rows, node, scratch
        )
        if candidate.score > best.score:
            best, best_missing_left = candidate, side == 1
    return best, best_missing_left


@jit_inline
def _get_row_bins(
    scratch: Scratch, sparse: SparseScratch | None, n_rows: int, column: FeatureCodes
) -> Pointer:
    """Return the bin of every row. A sparse column's bins are expanded in a copy."""
    bins = advance(scratch.bins, column.buffer_offset)
    if sparse is None:
        return bins
    row_bins = scratch.components  # unused in regression
    for index in range(column.n_codes):
        row_bins[index] = bins[index]
    stored_positions = advance(sparse.stored_positions, column.buffer_offset)
    sparse_nodes.expand_bins(
        row_bins, stored_positions, column.stored_count, n_rows, scratch.temp_buffer
    )
    return row_bins


@jit_inline
def _build_histogram(
    is_classification: bool,
    n_outputs: int,
    scratch: Scratch,
    sparse: SparseScratch | None,
    node: NodeStats,
    column: FeatureCodes,
    n_bins: int,
) -> None:
    """Fill `scratch.histogram` from `scratch.bins`, with the loop that suits the node."""
    bins, n_rows = advance(scratch.bins, column.buffer_offset), node.n_rows
    if sparse is not None:
        stored_positions = advance(sparse.stored_positions, column.buffer_offset)
        histogram.build_histogram(
            is_classification, n_outputs, node, scratch, bins, column.stored_count, stored_positions
        )
        if column.stored_count < n_rows:
            histogram.add_implicit_zeros(node, scratch, n_bins, bins[column.stored_count])
    elif is_classification and n_outputs == 1:
        statistics.accumulate_class_weights(
            bins, n_bins + column.has_missing, scratch.components, node.n_components, n_rows,
            scratch, scratch.histogram,
        )  # fmt: skip
    else:
        histogram.build_histogram(is_classification, n_outputs, node, scratch, bins, n_rows, None)


@jit_inline
def _scan_missing_sides(
    criterion: int,
    n_outputs: int,
    direction: int,
    first_side: int,
    last_side: int,
    n_bins: int,
    n_thresholds: int,
    min_rows: int,
    row_bins: Pointer,
    node: NodeStats,
    scratch: Scratch,
    medians: MedianScratch | None,
) -> tuple[SplitCandidate, bool]:
    """Scan with missing values on each side, and clear the histogram.

    Returns the best split, and whether it sends missing values left.
    """
    best, best_missing_left = SplitCandidate(-np.inf, 0, 0, 0.0), False
    for side in range(first_side, last_side + 1):
        missing_left = side == 1
        if medians is not None:
            candidate = scan_medians(
                n_outputs, direction, missing_left, n_bins, n_thresholds, min_rows, row_bins, node,
                scratch, medians,
            )  # fmt: skip
        elif criterion == criteria.SPECIALIZED_CRITERION and n_outputs == 1 and direction == 0:
            candidate = histogram.scan_histogram(
                criteria.SPECIALIZED_CRITERION, 1, node.n_components, 0, missing_left, n_bins,
                n_thresholds, min_rows, node, scratch,
            )  # fmt: skip
        else:
            candidate = histogram.scan_histogram(
                criterion, n_outputs, node.n_components, direction, missing_left, n_bins,
                n_thresholds, min_rows, node, scratch,
            )  # fmt: skip
        if candidate.score > best.score:
            best, best_missing_left = candidate, missing_left
    for counter in range((n_bins + 1) * node.n_components):
        scratch.histogram[counter] = 0
    return best, best_missing_left
