"""Numbering the nodes of a grown batch, and computing its leaf statistics.

The counterpart of kernels/leaves.cu.
"""

from typing import NamedTuple

import numpy as np

from gpuforest._runtime.jit import (
    Pointer,
    advance,
    bits_to_float,
    float_to_bits,
    get_pointer,
    jit_entry_point,
    jit_inline,
    to_pointers,
)
from gpuforest._runtime.logarithm import exponent_above, power_of_two
from gpuforest._runtime.ordered_bits import MISSING_32
from gpuforest.backends.cpu import criteria
from gpuforest.backends.cpu.sampling import ROW_INDEX_MASK, SAMPLE_COUNT_SHIFT
from gpuforest.backends.cpu.scratch import Batch
from gpuforest.backends.cpu.statistics import (
    compute_high_precision_scale,
    compute_real_weight,
    quantize_weight,
)
from gpuforest.backends.cpu.thresholds import align_threshold
from gpuforest.backends.encoded import EncodedDataset, get_origin
from gpuforest.backends.params import FitArrays, GrowerParams, TreeArrays
from gpuforest.model.forest import ALL_PRESENT_LEFT


class Splits(NamedTuple):
    feature: Pointer
    threshold: Pointer
    flags: Pointer
    children: Pointer


class Leaves(NamedTuple):
    leaf_rows: Pointer
    leaf_weight: Pointer
    leaf_impurity: Pointer
    leaf_value: Pointer


@jit_entry_point
def number_nodes(
    params: GrowerParams,
    fit: FitArrays,
    batch: Batch,
    leaf_position: np.ndarray,
    leaf_start: np.ndarray,
    leaf_at: np.ndarray,
    out: Splits,
    split_at: np.ndarray,
    leaf_value: np.ndarray,
) -> int:
    """Write the splits to `out` in preorder, and assign each leaf its row of `Forest.values`.

    A split is preceded in preorder by one split for each leaf to its left, and by the ancestors at
    which its path turned left. Returns the number of value rows.
    """
    for leaf in range(len(leaf_position)):
        leaf_at[leaf_position[leaf]] = leaf
    for tree in range(len(leaf_start) - 1):
        base = leaf_start[tree]
        for boundary in range(base + 1, leaf_start[tree + 1]):  # the right child's first leaf
            split = batch.splits[leaf_position[boundary]]
            start, stop = leaf_at[split.start], leaf_at[split.end]
            index_in_tree = start - base + split.left_turns
            index = base - tree + index_in_tree
            split_at[index] = leaf_position[boundary]
            out.feature[index], out.flags[index] = split.feature, split.flags
            out.threshold[index] = bits_to_float(split.threshold_bits)
            out.children[index, 0] = index_in_tree + 1 if boundary - start > 1 else ~(start - base)
            out.children[index, 1] = (
                index_in_tree + boundary - start if stop - boundary > 1 else ~(boundary - base)
            )
    n_value_rows = 0
    row_samples, labels = get_pointer(batch.row_samples), get_pointer(fit.labels)
    for leaf in range(len(leaf_value)):
        label, is_pure = 0, params.sparse_leaves
        if is_pure:
            label = labels[row_samples[leaf_position[leaf]] & ROW_INDEX_MASK]
            for position in range(leaf_position[leaf] + 1, leaf_position[leaf + 1]):
                if labels[row_samples[position] & ROW_INDEX_MASK] != label:
                    is_pure = False
                    break
        leaf_value[leaf] = ~label if is_pure else n_value_rows
        n_value_rows += not is_pure
    return n_value_rows


def decode_thresholds(encoded: EncodedDataset, category_start: np.ndarray, splits: Splits) -> None:
    """Replace each best split's two neighbors by a threshold between their values.

    The neighbors are packed in the bits of `splits.threshold`: category ranks, or indices of
    `encoded.values`. This is a separate pass so that the cache misses of the lookups overlap.
    """
    values = encoded.values
    step = values.strides[0] // values.itemsize
    _decode_thresholds(
        category_start,
        encoded.value_start,
        get_origin(values),
        step,
        splits.feature,
        splits.threshold,
    )


@jit_entry_point
def _decode_thresholds(
    category_start: np.ndarray,
    value_start: np.ndarray,
    origin: np.ndarray,
    step: int,
    features: np.ndarray,
    thresholds: np.ndarray,
) -> None:
    for split in range(len(features)):
        feature, neighbors = np.uint32(features[split]), float_to_bits(thresholds[split])
        left, right = neighbors >> 32, neighbors & 0xFFFF_FFFF
        if right == MISSING_32:
            thresholds[split] = ALL_PRESENT_LEFT
            continue
        left_value, right_value = np.float64(left), np.float64(right)
        is_numeric = category_start[feature] < 0
        if is_numeric:
            column = advance(get_pointer(origin), value_start[feature])
            left_value = np.float64(column[left * step]) + 0.0  # turns -0.0 into 0.0
            right_value = np.float64(column[right * step]) + 0.0
        midpoint = left_value * 0.5 + right_value * 0.5
        threshold = midpoint if left_value <= midpoint < right_value else left_value
        thresholds[split] = (
            align_threshold(threshold, left_value, right_value) if is_numeric else threshold
        )


@jit_entry_point
def compute_leaf_statistics(
    params: GrowerParams,
    fit: FitArrays,
    trees: TreeArrays,
    batch: Batch,
    leaf_position: np.ndarray,
    leaf_start: np.ndarray,
    out: Leaves,
    values: np.ndarray,
    weight_buffer: np.ndarray,
    class_weights: np.ndarray,
) -> None:
    """Write each leaf's row count, weight and impurity to `out`, and its values to `values`."""
    fit, trees, batch = to_pointers(fit), to_pointers(trees), to_pointers(batch)
    quantized_weights = get_pointer(weight_buffer)
    for tree in range(len(leaf_start) - 1):
        weights = advance(trees.weights, tree * params.n_weight_groups)
        for leaf in range(leaf_start[tree], leaf_start[tree + 1]):
            start = leaf_position[leaf]
            row_samples, n_rows = advance(batch.row_samples, start), leaf_position[leaf + 1] - start
            total, scale = _quantize_leaf_weights(
                params, row_samples, n_rows, weights, fit.weight_group, quantized_weights
            )
            out.leaf_rows[leaf], out.leaf_weight[leaf] = n_rows, total / scale
            out.leaf_impurity[leaf] = 0.0
            if out.leaf_value[leaf] < 0:
                continue
            value = advance(get_pointer(values), out.leaf_value[leaf] * params.value_count)
            if not criteria.is_supervised(params.criterion):
                value[0] = 0.0
                continue
            if criteria.is_classification(params.criterion):
                sums = get_pointer(class_weights)
                impurity = _compute_class_proportions(
                    params, fit, row_samples, n_rows, quantized_weights, total, sums, value
                )
            else:
                impurity = _compute_means(
                    params, fit, row_samples, n_rows, quantized_weights, total, value
                )
            out.leaf_impurity[leaf] = impurity / params.n_outputs


@jit_inline
def _quantize_leaf_weights(
    params: GrowerParams,
    row_samples: Pointer,
    n_rows: int,
    weights: Pointer,
    weight_group: Pointer,
    quantized_weights: Pointer,
) -> tuple[int, float]:
    """Fill `quantized_weights`, and return their total and their scale."""
    total = 0
    if not params.real_weights:
        for row in range(n_rows):
            total += row_samples[row] >> SAMPLE_COUNT_SHIFT
        scale = compute_high_precision_scale(float(total), 1)
        for row in range(n_rows):
            quantized_weights[row] = (row_samples[row] >> SAMPLE_COUNT_SHIFT) * int(scale)
        return total * int(scale), scale
    max_weight = 0.0
    for row in range(n_rows):
        max_weight = max(max_weight, compute_real_weight(row_samples[row], weights, weight_group))
    scale = compute_high_precision_scale(max_weight, n_rows)
    for row in range(n_rows):
        quantized_weights[row] = quantize_weight(
            compute_real_weight(row_samples[row], weights, weight_group), scale
        )
        total += quantized_weights[row]
    return total, scale


@jit_inline
def _compute_class_proportions(
    params: GrowerParams,
    fit: FitArrays,
    row_samples: Pointer,
    n_rows: int,
    quantized_weights: Pointer,
    total: int,
    sums: Pointer,
    proportions: Pointer,
) -> float:
    """Fill `proportions`, and return the sum of the outputs' impurities."""
    for label in range(params.value_count):
        sums[label] = 0
    for row in range(n_rows):
        for output in range(params.n_outputs):
            label = fit.labels[(row_samples[row] & ROW_INDEX_MASK) * params.n_outputs + output]
            sums[label] += quantized_weights[row]
    impurity = 0.0
    for label in range(params.value_count):
        proportion = proportions[label] = float(sums[label]) / float(total)
        if proportion > 0:
            impurity += criteria.compute_class_impurity(params.criterion, proportion)
    return impurity


@jit_inline
def _compute_means(
    params: GrowerParams,
    fit: FitArrays,
    row_samples: Pointer,
    n_rows: int,
    quantized_weights: Pointer,
    total: int,
    means: Pointer,
) -> float:
    """Fill `means`, and return the sum of the outputs' impurities."""
    impurity, step = 0.0, params.n_outputs
    for output in range(step):
        targets = advance(fit.regression_targets, output)
        min_target, max_target = np.inf, -np.inf
        for row in range(n_rows):
            target = targets[(row_samples[row] & ROW_INDEX_MASK) * step]
            min_target, max_target = min(min_target, target), max(max_target, target)
        means[output] = min_target + 0.0  # turns -0.0 into 0.0, whichever row came first
        if min_target == max_target:
            continue
        exponent = exponent_above(max_target - min_target)
        weighted_sum = 0
        for row in range(n_rows):
            offset = targets[(row_samples[row] & ROW_INDEX_MASK) * step] - min_target
            weighted_sum += int(
                np.rint(float(quantized_weights[row]) * (offset * power_of_two(-exponent)))
            )
        mean = means[output] = min_target + float(weighted_sum) / float(total) * power_of_two(
            exponent
        )
        exponent, factor = criteria.compute_loss_scale(params.criterion, min_target, max_target)
        weighted_sum, scale = 0, power_of_two(-exponent)
        for row in range(n_rows):
            target = targets[(row_samples[row] & ROW_INDEX_MASK) * step]
            loss = criteria.compute_scaled_loss(params.criterion, target, mean, scale)
            weighted_sum += int(np.rint(float(quantized_weights[row]) * loss))
        impurity += max(float(weighted_sum) / float(total), 0.0) * power_of_two(exponent) * factor
    return impurity
