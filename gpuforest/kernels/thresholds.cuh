// Thresholds that route a float64 value and its float32 rounding to the same child.
// The counterpart of backends/cpu/thresholds.py, which documents the functions.
#include "ordered_bits.cuh"

constexpr f64 MAX_ALIGNED = 3.4e38;
constexpr f64 FLOAT32_INTEGER_LIMIT = 16777216.0;
constexpr f64 MIN_RELATIVE_RANGE = 1.0 / 131072.0;

__device__ __forceinline__ f64 get_rounding_boundary(i32 ordered) {
    const f64 tie = (from_ordered(ordered) + from_ordered(ordered + 1)) * 0.5;
    return from_ordered(to_ordered(tie) - (i64)(ordered & 1));
}

__device__ __forceinline__ f64 align_threshold(f64 threshold, f64 low, f64 high) {
    if (fabs(threshold) > MAX_ALIGNED) return threshold;
    // Rounds to the nearest float32 without a conversion, which would flush subnormals.
    i32 ordered = floor_to_ordered_32(threshold);
    ordered += get_rounding_boundary(ordered) < threshold;
    f64 aligned = get_rounding_boundary(ordered);
    if (aligned >= high) aligned = get_rounding_boundary(ordered - 1);
    return aligned >= low ? aligned : threshold;
}

__device__ __forceinline__ f64 align_random_threshold(f64 threshold, f64 low, f64 high) {
    const f64 magnitude = fabs(threshold);
    if (magnitude > FLOAT32_INTEGER_LIMIT && high - low < magnitude * MIN_RELATIVE_RANGE) {
        return threshold;
    }
    return align_threshold(threshold, low, high);
}
