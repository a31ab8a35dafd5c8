// Quantization of a node's weights and targets to integers. The counterpart of
// backends/cpu/statistics.py.
#include "criteria.cuh"

__device__ __forceinline__ f64 compute_high_precision_scale(f64 max_weight, i32 n_rows) {
    return power_of_two(HIGH_PRECISION_WEIGHT_BITS - bit_length(n_rows) -
                        exponent_above(max_weight));
}

__device__ __forceinline__ i64 quantize_weight(f64 weight, f64 scale) {
    return max(__double2ll_rn(weight * scale), 1LL);
}

__device__ __forceinline__ f64 compute_weight_scale(f64 max_weight, i32 n_rows,
                                                    i64 high_precision_total) {
    return compute_high_precision_scale(max_weight, n_rows) *
           power_of_two(NODE_WEIGHT_BITS - bit_length(high_precision_total));
}

// Returns a target as an order-preserving integer, for integer atomics.
__device__ __forceinline__ auto get_ordered_target(const FitInputs& fit, i32 row, i32 output) {
    if constexpr (IS_CLASSIFICATION)
        return fit.label(row, output);
    else
        return to_ordered(fit.regression_target(row, output));
}

struct TargetRange {
    i64 min_value;
    i64 max_value;

    // The value that is subtracted from the targets before quantization.
    __device__ __forceinline__ f64 origin() const {
        return shifts_targets() ? from_ordered(min_value) : 0.0;
    }
    __device__ __forceinline__ f64 value_range() const {
        return from_ordered(max_value) - origin();
    }
};

struct Scales {
    f64 weight;
    f64 target;
};

__device__ __forceinline__ f64 compute_target_scale(f64 value_range) {
    return IS_REGRESSION ? power_of_two(TARGET_BITS - exponent_above(value_range)) : 1.0;
}

__device__ __forceinline__ u32 quantize_sample_weight(const FitInputs& fit, RowSample row_sample,
                                                      i32 tree, f64 scale) {
    return fit.real_weights ? (u32)quantize_weight(fit.compute_real_weight(row_sample, tree), scale)
                            : row_sample.count;
}

// Returns a row's class index, or its quantized target. Only the origin itself maps to 0.
__device__ __forceinline__ u32 quantize_target(const FitInputs& fit, i32 row, i32 output,
                                               f64 origin, f64 scale) {
    if (!IS_REGRESSION) return IS_CLASSIFICATION ? fit.label(row, output) : 0;
    const f64 target = fit.regression_target(row, output);
    return (u32)max(__double2ll_rn((target - origin) * scale), (i64)(target > origin));
}

// The totals of a node's real-valued weights, accumulated by all its blocks.
struct WeightTotals {
    i64 max_weight_bits;
    u64 high_precision_total;
};

__device__ __forceinline__ void reset_statistics(const FitInputs& fit, TargetRange* ranges,
                                                 WeightTotals* totals) {
    for (i32 output = threadIdx.x; output < fit.n_outputs; output += blockDim.x) {
        ranges[output] = {MISSING_64, -MISSING_64};
    }
    if (threadIdx.x == 0) *totals = {0, 0};
}

// Block-wide: updates the target ranges and the maximum weight with some of a node's rows.
__device__ __forceinline__ void update_ranges(const FitInputs& fit, i32 tree,
                                              const RowSample* row_samples, i32 n_rows,
                                              TargetRange* ranges, WeightTotals* totals) {
    constexpr i32 LOADS = 5;  // concurrent loads per thread
    if (warp_index() * WARP >= n_rows) return;
    for (i32 output = 0; output < fit.n_outputs; ++output) {
        // Lanes past the last row repeat it, so that no branch comes between the loads.
        const auto load_target = [&](i32 index) {
            return get_ordered_target(fit, row_samples[min(index, n_rows - 1)].row, output);
        };
        auto min_value = load_target(threadIdx.x), max_value = min_value;
        for (i32 first = threadIdx.x + blockDim.x; first < n_rows; first += LOADS * blockDim.x) {
#pragma unroll
            for (i32 load = 0; load < LOADS; ++load) {
                const auto ordered = load_target(first + load * blockDim.x);
                min_value = min(min_value, ordered);
                max_value = max(max_value, ordered);
            }
        }
        min_value = warp_reduce(min_value, Min());
        max_value = warp_reduce(max_value, Max());
        if (lane_index() == 0) {
            atomicMin(&ranges[output].min_value, (i64)min_value);
            atomicMax(&ranges[output].max_value, (i64)max_value);
        }
    }
    if (!fit.real_weights) return;
    i64 max_weight = 0;
    for (i32 index = threadIdx.x; index < n_rows; index += blockDim.x) {
        max_weight = max(max_weight, to_ordered(fit.compute_real_weight(row_samples[index], tree)));
    }
    max_weight = warp_reduce(max_weight, Max());
    if (lane_index() == 0) atomicMax(&totals->max_weight_bits, max_weight);
}

// Block-wide: adds some of a node's real-valued weights to the total. Requires the maximum weight.
__device__ __forceinline__ void accumulate_weights(const FitInputs& fit, i32 tree,
                                                   const RowSample* row_samples, i32 n_rows,
                                                   i32 node_rows, WeightTotals* totals) {
    const f64 scale =
        compute_high_precision_scale(from_ordered(totals->max_weight_bits), node_rows);
    i64 total = 0;
    for (i32 index = threadIdx.x; index < n_rows; index += blockDim.x) {
        total += quantize_weight(fit.compute_real_weight(row_samples[index], tree), scale);
    }
    total = warp_reduce(total, Sum());
    if (lane_index() == 0) atomicAdd(&totals->high_precision_total, (u64)total);
}

// Sets `scales` and returns whether the node is impure, and therefore needs a split search.
__device__ __forceinline__ bool compute_scales(const FitInputs& fit, i32 n_rows,
                                               const TargetRange* ranges,
                                               const WeightTotals& totals, Scales& scales) {
    bool is_impure = !IS_SUPERVISED;
    f64 value_range = 0.0;
    for (i32 output = 0; output < fit.n_outputs; ++output) {
        is_impure |= ranges[output].min_value < ranges[output].max_value;
        if (IS_REGRESSION) value_range = Max()(value_range, ranges[output].value_range());
    }
    scales.target = compute_target_scale(value_range);
    scales.weight = fit.real_weights ? compute_weight_scale(from_ordered(totals.max_weight_bits),
                                                            n_rows, totals.high_precision_total)
                                     : 1.0;
    return is_impure;
}
