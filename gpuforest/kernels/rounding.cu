// Rounding of float64 rows to float32, for forests whose thresholds are all aligned.
#include "thresholds.cuh"

constexpr f64 ALL_PRESENT_LEFT = 1.7976931348623157e308;

// One thread per split: sets `has_unaligned` if rounding a value may change the split's result.
// `category_counts` is null if all columns are numeric.
extern "C" __global__ void find_unaligned_threshold(const f64* thresholds, const i32* features,
                                                    const i32* category_counts, i64 n_splits,
                                                    i32* has_unaligned) {
    const i64 split = global_thread_index();
    if (split >= n_splits || (category_counts && category_counts[features[split]])) return;
    const f64 threshold = thresholds[split];
    const bool is_aligned = fabs(threshold) <= MAX_ALIGNED
                                ? get_rounding_boundary(floor_to_ordered_32(threshold)) == threshold
                                : threshold == ALL_PRESENT_LEFT;
    if (!is_aligned) atomicMax(has_unaligned, 1);
}

// One thread per element of the C-contiguous `result`, which has under 2**31 elements. `address`
// points to a float64 matrix, whose strides are in elements.
extern "C" __global__ void round_matrix(u64 address, i64 row_stride, i64 column_stride, i32 n_columns,
                                        i32 n_elements, u32* result) {
    if (global_thread_index() >= n_elements) return;
    const i32 index = (i32)global_thread_index();
    const i64 offset = index / n_columns * row_stride + index % n_columns * column_stride;
    result[index] = round_to_float32_bits(((const i64*)address)[offset]);
}
