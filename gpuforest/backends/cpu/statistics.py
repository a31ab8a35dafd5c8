"""Quantizing a node's weights and targets. The counterpart of kernels/statistics.cuh.

A *packed weight* is an int64 with a weight in its lower 32 bits and a row count in its upper 32,
so that one addition accumulates both. backends/params.py states the bit budget.
"""

from typing import NamedTuple

import numpy as np

from gpuforest._runtime.jit import Pointer, advance, bit_length, jit_inline
from gpuforest._runtime.logarithm import exponent_above, power_of_two
from gpuforest.backends.cpu.sampling import ROW_INDEX_MASK, SAMPLE_COUNT_SHIFT
from gpuforest.backends.cpu.scratch import Scratch
from gpuforest.backends.cpu.simd import gather_with_min_max
from gpuforest.backends.params import (
    HIGH_PRECISION_WEIGHT_BITS,
    NODE_WEIGHT_BITS,
    TARGET_BITS,
    FitArrays,
)

# The fields of a packed weight.
WEIGHT_MASK = 2**32 - 1
ROW_COUNT_SHIFT = 32
ONE_ROW = 1 << ROW_COUNT_SHIFT

MIN_ROWS_PER_COUNTER_FOR_COPIES = 8


class NodeStats(NamedTuple):
    """The scalar statistics of the node being split. Its arrays are in `Scratch`."""

    n_rows: int
    n_components: int  # counters per histogram bin; 0 if the node is pure
    is_pair: bool  # whether pair_histogram.py applies
    bit_field_width: int  # of `histogram.pack_class_bit_fields`; 0 if they are not used
    max_bins: int
    packed_total: int
    min_leaf_weight: int
    weight_unit: float  # one unit of quantized weight, divided by root_weight * n_outputs
    target_unit: float  # one unit of quantized target
    lower: float  # monotonic bounds on the node's value
    upper: float


@jit_inline
def compute_real_weight(row_sample: int, weights: Pointer, weight_group: Pointer) -> float:
    return (row_sample >> SAMPLE_COUNT_SHIFT) * weights[weight_group[row_sample & ROW_INDEX_MASK]]


@jit_inline
def compute_high_precision_scale(max_weight: float, n_rows: int) -> float:
    exponent = HIGH_PRECISION_WEIGHT_BITS - bit_length(n_rows) - exponent_above(max_weight)
    return power_of_two(exponent)


@jit_inline
def quantize_weight(weight: float, scale: float) -> int:
    return max(int(np.rint(weight * scale)), 1)


@jit_inline
def compute_packed_weights(
    row_samples: Pointer, n_rows: int, weights: Pointer, weight_group: Pointer, scratch: Scratch
) -> tuple[int, float]:
    """Quantize real weights into `scratch.packed_weights`. Return their sum and their scale."""
    real_weights, max_weight = scratch.regression_targets, 0.0  # that buffer is not in use yet
    for row in range(n_rows):
        real_weights[row] = compute_real_weight(row_samples[row], weights, weight_group)
        max_weight = max(max_weight, real_weights[row])
    scale, total = compute_high_precision_scale(max_weight, n_rows), 0
    for row in range(n_rows):
        total += quantize_weight(real_weights[row], scale)
    scale, packed_total = scale * power_of_two(NODE_WEIGHT_BITS - bit_length(total)), 0
    for row in range(n_rows):
        scratch.packed_weights[row] = quantize_weight(real_weights[row], scale) + ONE_ROW
        packed_total += scratch.packed_weights[row]
    return packed_total, scale


@jit_inline
def accumulate_class_weights(
    bins: Pointer | None,
    n_bins: int,
    components: Pointer,
    n_components: int,
    n_rows: int,
    scratch: Scratch,
    out: Pointer,
) -> None:
    """Add each row's packed weight to `out[bin, component]`. If `bins` is None, the bin is 0.

    Additions to one counter form a dependency chain, so many rows in few counters rotate through
    four copies of the counters.
    """
    n_counters, copies = n_bins * n_components, scratch.temp_buffer
    if n_rows < MIN_ROWS_PER_COUNTER_FOR_COPIES * n_counters:
        for row in range(n_rows):
            counter = components[row] + (0 if bins is None else bins[row] * n_components)
            out[counter] += scratch.packed_weights[row]
        return
    for counter in range(4 * n_counters):
        copies[counter] = 0
    for row in range(n_rows):
        counter = components[row] + (0 if bins is None else bins[row] * n_components)
        copies[4 * counter + (row & 3)] += scratch.packed_weights[row]
    for counter in range(n_counters):
        out[counter] += copies[4 * counter] + copies[4 * counter + 1]
        out[counter] += copies[4 * counter + 2] + copies[4 * counter + 3]


@jit_inline
def read_classes(n_rows: int, n_outputs: int, fit: FitArrays, scratch: Scratch) -> int:
    """Assign a histogram component to each class in the node, and return the component count."""
    component_of_class, totals = scratch.component_of_class, scratch.totals
    class_of_component = scratch.left  # not in use yet
    n_components = 0
    for output in range(n_outputs):
        components = advance(scratch.components, output * n_rows)
        for row in range(n_rows):
            components[row] = fit.labels[scratch.rows[row] * n_outputs + output]
        for row in range(n_rows):
            label = components[row]
            if component_of_class[label] < 0:
                component_of_class[label] = n_components
                class_of_component[n_components] = label
                totals[n_components] = 0
                n_components += 1
            components[row] = component_of_class[label]
        accumulate_class_weights(None, 1, components, n_components, n_rows, scratch, totals)
        scratch.component_start[output + 1] = n_components
    for component in range(n_components):
        component_of_class[class_of_component[component]] = -1
    return n_components


@jit_inline
def read_two_classes(n_rows: int, packed_total: int, fit: FitArrays, scratch: Scratch) -> int:
    """Specialize `read_classes` for one binary output, where the component is the class."""
    min_label, max_label = gather_with_min_max(fit.labels, scratch.rows, n_rows, scratch.components)
    if min_label == max_label:
        return 1
    packed_positive = 0
    for row in range(n_rows):
        class_mask = -np.int64(scratch.components[row])
        packed = scratch.weighted_targets[row] = scratch.packed_weights[row] & class_mask
        packed_positive += packed
    scratch.totals[0], scratch.totals[1] = packed_total - packed_positive, packed_positive
    return 2


@jit_inline
def read_regression_targets(
    n_rows: int,
    n_outputs: int,
    shifts_targets: bool,
    fit: FitArrays,
    scratch: Scratch,
) -> float:
    """Fill `scratch.weighted_targets` and their totals.

    Returns the value of one unit of quantized target, or 0 if all outputs are constant.
    """
    value_range, is_nonconstant = 0.0, False
    for output in range(n_outputs):
        targets = advance(scratch.regression_targets, output * n_rows)
        min_target, max_target = np.inf, -np.inf
        for row in range(n_rows):
            target = targets[row] = fit.regression_targets[scratch.rows[row] * n_outputs + output]
            min_target = target if target < min_target else min_target
            max_target = target if target > max_target else max_target
        scratch.origins[output] = min_target if shifts_targets else 0.0
        value_range = max(value_range, max_target - scratch.origins[output])
        is_nonconstant |= min_target < max_target
    if not is_nonconstant:
        return 0.0
    scale = power_of_two(TARGET_BITS - exponent_above(value_range))
    for output in range(n_outputs):
        targets = advance(scratch.regression_targets, output * n_rows)
        weighted_targets = advance(scratch.weighted_targets, output * n_rows)
        origin, total = scratch.origins[output], 0
        for row in range(n_rows):
            # Only the origin itself becomes 0, so that a positive target stays positive.
            target = targets[row]
            quantized = max(int(np.rint((target - origin) * scale)), int(target > origin))
            weighted_targets[row] = (scratch.packed_weights[row] & WEIGHT_MASK) * quantized
            total += weighted_targets[row]
        scratch.totals[1 + output] = total
    return 1.0 / scale
