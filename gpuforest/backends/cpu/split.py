"""Splitting nodes depth first: sample features, search each, and partition by the best split."""

import numpy as np

from gpuforest._runtime import rng
from gpuforest._runtime.jit import (
    Pointer,
    advance,
    float_to_bits,
    get_pointer,
    get_record,
    is_set,
    jit_entry_point,
    jit_inline,
    jit_inner,
    to_pointers,
)
from gpuforest.backends.cpu import binning, criteria, histogram, simd, sparse_nodes
from gpuforest.backends.cpu.absolute_error import MedianScratch, sort_targets
from gpuforest.backends.cpu.histogram import SplitCandidate
from gpuforest.backends.cpu.scratch import Batch, Scratch, SparseScratch
from gpuforest.backends.cpu.search_variants import SearchParams
from gpuforest.backends.cpu.split_search import (
    FeatureCodes,
    FeatureSplit,
    compute_node_stats,
    find_feature_split,
    read_codes,
)
from gpuforest.backends.cpu.statistics import WEIGHT_MASK, NodeStats
from gpuforest.backends.encoded import EncodedMatrix
from gpuforest.backends.params import FitArrays, TreeArrays
from gpuforest.model.forest import LARGER_LEFT, MISSING_LEFT

_PREFETCH_DISTANCE = 2  # in sampled features
_EPSILON = float(np.finfo(np.float64).eps)
_MIN_FINITE_SCORE = float(np.finfo(np.float64).min)


@jit_entry_point
def split_nodes(
    params: SearchParams,
    matrix: EncodedMatrix,
    fit: FitArrays,
    trees: TreeArrays,
    batch: Batch,
    scratch: Scratch,
    sparse: SparseScratch | None,
    medians: MedianScratch | None,
    stack: np.ndarray,
    n_nodes: int,
    max_steps: int,
    cancel: np.ndarray,
) -> int:
    """Process up to `max_steps` nodes from the top of `stack`, and return its final size.

    The nodes must be stacked from right to left, because `Scratch.constant_until` relies on that
    order. A negative `max_steps` means no limit.
    """
    matrix, fit, trees = to_pointers(matrix), to_pointers(fit), to_pointers(trees)
    batch, scratch = to_pointers(batch), to_pointers(scratch)
    sparse_pointers, median_pointers = to_pointers(sparse), to_pointers(medians)
    cancel_flag = get_pointer(cancel)
    while n_nodes > 0 and max_steps != 0 and not is_set(cancel_flag):
        max_steps -= 1
        node = stack[n_nodes - 1]
        row_samples = advance(batch.row_samples, node.start)
        has_split = False
        if node.end - node.start >= params.min_rows_split and node.depth < params.max_depth:
            stats = compute_node_stats(params, fit, trees, scratch, node, row_samples)
            if stats.n_components:
                has_split, column, best = find_best_split(
                    params, matrix, fit, trees, scratch, sparse_pointers, median_pointers, node,
                    stats, cancel_flag,
                )  # fmt: skip
        if not has_split:
            batch.starts_leaf[node.start] = 1
            n_nodes -= 1
            continue
        boundary = _finalize_split(
            params, matrix, fit, batch, scratch, sparse_pointers, node, column, best
        )
        node.depth += 1
        stack[n_nodes] = node
        left, right = stack[n_nodes], node
        left.rng_key = rng.mix(node.rng_key, rng.LEFT_CHILD)
        right.rng_key = rng.mix(node.rng_key, rng.RIGHT_CHILD)
        left.end = right.start = boundary
        left.left_turns += 1
        direction = fit.directions[column.feature] if params.monotonic else 0
        if direction > 0:
            left.upper = right.lower = best.candidate.midpoint
        elif direction < 0:
            left.lower = right.upper = best.candidate.midpoint
        n_nodes += 1
    return n_nodes


@jit_inline
def _sample_feature(
    params: SearchParams, repeated_features: Pointer, tree: int, rng_key: int, candidate_index: int
) -> int:
    """Return the feature at `candidate_index` of the random permutation that `rng_key` defines."""
    feature = rng.permute_index(rng_key, candidate_index, params.features_per_tree)
    if params.has_options and params.features_per_tree < params.n_features:
        subset_key = rng.mix(rng.derive_tree_key(params.seed, tree), rng.TREE_FEATURES)
        feature = rng.permute_index(subset_key, feature, params.n_features)
    if feature >= params.n_features:
        feature = repeated_features[feature - params.n_features]
    return feature


@jit_inline
def find_best_split(
    params: SearchParams,
    matrix: EncodedMatrix,
    fit: FitArrays,
    trees: TreeArrays,
    scratch: Scratch,
    sparse: SparseScratch | None,
    medians: MedianScratch | None,
    node: Pointer,
    stats: NodeStats,
    cancel: Pointer,
) -> tuple[bool, FeatureCodes, FeatureSplit]:
    """Search the node's sampled features. Return whether to split, on which feature, and how."""
    criterion, n_outputs = params.criterion, params.n_outputs
    weight, uses_gain_ratio = stats.packed_total & WEIGHT_MASK, criteria.uses_gain_ratio(criterion)
    unsplit_score = 0.0
    if medians is not None:
        unsplit_score = sort_targets(n_outputs, stats, scratch, medians)
    elif params.has_options and (uses_gain_ratio or params.min_decrease > 0):
        unsplit_score = histogram.compute_node_score(criterion, n_outputs, stats, scratch)
    if sparse is not None:
        sparse_nodes.index_rows(sparse, node, scratch.rows)
        tag = sparse_nodes.tag_stored_features(params, sparse, node, scratch.rows)
    # No later feature improves on pure children, or on the only partition of two rows.
    score_upper_bound = _MIN_FINITE_SCORE
    if stats.n_rows != 2:
        score_upper_bound = criteria.compute_score_upper_bound(criterion, n_outputs, weight)

    features_key, tree = rng.mix(node.rng_key, rng.NODE_FEATURES), trees.first_tree + node.tree
    best_column = FeatureCodes(0, scratch.second_buffer_offset, 0, 0, 0, 0, False)
    best = FeatureSplit(SplitCandidate(-np.inf, 0, 0, 0.0), 0, False, False, 0, 0.0)
    best_score = -np.inf
    # Gain ratio makes an extra pass 0 over the features, for their mean gain.
    total_gain = n_gains = 0
    for pass_index in range(not uses_gain_ratio, 2):
        any_nonconstant = False
        for index in range(params.features_per_tree):
            has_enough_features = index >= params.max_features and any_nonconstant
            if has_enough_features or best_score >= score_upper_bound:
                break
            if is_set(cancel):
                return False, best_column, best
            feature = _sample_feature(params, fit.repeated_features, tree, features_key, index)
            if sparse is not None:
                if tag == sparse_nodes.NO_TAG:
                    ahead = min(index + _PREFETCH_DISTANCE, params.features_per_tree - 1)
                    ahead = _sample_feature(
                        params, fit.repeated_features, tree, features_key, ahead
                    )
                    sparse_nodes.prefetch_column(matrix, sparse, ahead)
                elif tag != sparse.feature_tags[feature]:
                    continue
            if scratch.constant_until[feature] >= node.end:
                continue
            column = read_codes(
                params, matrix, fit, trees, sparse, node, scratch.rows, feature, scratch.codes,
                scratch.second_buffer_offset - best_column.buffer_offset,
            )  # fmt: skip
            if column.min_code == column.max_code and not column.has_missing:
                scratch.constant_until[feature] = node.end
                continue
            any_nonconstant = True
            split = find_feature_split(
                params, matrix, fit, scratch, sparse, medians, stats, column, node.rng_key, index,
                best_score,
            )  # fmt: skip
            score = split.candidate.score
            if params.has_options and uses_gain_ratio and score > -np.inf:
                gain = criteria.quantize_gain(score - unsplit_score, weight, n_outputs)
                if pass_index == 0:
                    total_gain += gain
                    n_gains += 1
                if pass_index == 0 or gain * n_gains < total_gain:
                    continue
                left_weight = split.candidate.left_weight
                score = criteria.compute_gain_ratio(
                    score - unsplit_score, left_weight, weight, scratch.entropy_terms
                )
            if score > best_score:
                best_column, best, best_score = column, split, score

    has_split = best_score > -np.inf
    if has_split and params.min_decrease > 0 and criteria.is_supervised(criterion):
        decrease = criteria.compute_impurity_decrease(
            criterion, best.candidate.score - unsplit_score, stats.weight_unit, stats.target_unit
        )
        has_split = not decrease * (1 + 16 * _EPSILON) < params.min_decrease
    return has_split, best_column, best


@jit_inline
def _finalize_split(
    params: SearchParams,
    matrix: EncodedMatrix,
    fit: FitArrays,
    batch: Batch,
    scratch: Scratch,
    sparse: SparseScratch | None,
    node: Pointer,
    column: FeatureCodes,
    best: FeatureSplit,
) -> int:
    """Partition the node's rows and record its split. Return where the right child starts."""
    n_rows, last_left_bin = node.end - node.start, best.candidate.last_left_bin
    codes = advance(scratch.codes, column.buffer_offset)
    bins = advance(scratch.bins, column.buffer_offset)
    if not best.has_bins:
        simd.assign_bins_by_threshold(
            codes, column.n_codes, best.max_left_code, matrix.wide_missing, bins
        )
    is_numeric = fit.category_start[column.feature] < 0
    if params.random_thresholds:
        threshold = best.threshold
        if is_numeric:
            threshold = binning.align_random_threshold(
                matrix, threshold, column.min_code, column.max_code
            )
        threshold_bits = float_to_bits(threshold)
    else:
        right, left = simd.find_boundary_codes(codes, bins, column.n_codes, last_left_bin)
        if sparse is None and is_numeric and right != matrix.wide_missing:
            left = scratch.rows[binning.find_code(codes, left)]
            right = scratch.rows[binning.find_code(codes, right)]
        threshold_bits = left << 32 | right
    for index in range(column.n_codes if best.missing_left else 0):
        bins[index] = 0 if bins[index] == best.n_bins else bins[index]
    if sparse is not None:
        n_left = -node.start + sparse_nodes.partition_samples(
            batch.row_samples, node, column.buffer_offset, column.stored_count, last_left_bin,
            sparse, scratch,
        )  # fmt: skip
    else:
        row_samples = advance(batch.row_samples, node.start)
        n_left = _partition_samples(row_samples, n_rows, bins, last_left_bin, scratch.temp_buffer)

    larger_left = 2 * n_left > n_rows
    missing_left = best.missing_left if column.has_missing else larger_left
    split = get_record(batch.splits, node.start + n_left)
    split.threshold_bits, split.feature = threshold_bits, column.feature
    split.start, split.end, split.left_turns = node.start, node.end, node.left_turns
    split.flags = MISSING_LEFT * missing_left + LARGER_LEFT * larger_left
    return node.start + n_left


@jit_inner
def _partition_samples(
    row_samples: Pointer, n_rows: int, bins: Pointer, last_left_bin: int, temp_buffer: Pointer
) -> int:
    """Partition stably and without branches, and return the left child's row count."""
    n_left = n_right = 0
    for row in range(n_rows):
        is_left = bins[row] <= last_left_bin
        row_samples[n_left] = temp_buffer[n_right] = row_samples[row]
        n_left += is_left
        n_right += not is_left
    for index in range(n_rows - n_left):
        row_samples[n_left + index] = temp_buffer[index]
    return n_left
