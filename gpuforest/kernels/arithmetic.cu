// Float64 arithmetic on per-row arrays. The counterpart of backends/arithmetic.py.
#include "types.cuh"

// The indices of `_OPERATIONS` in backends/cuda/arithmetic.py. Any other operation is `rint`.
constexpr i32 ADD = 0, SUBTRACT = 1, MULTIPLY = 2, DIVIDE = 3;
constexpr i32 SUM_TILE_ROWS = 2048;

// One thread per element. `right` is broadcast: each of its elements repeats `repeat_count` times,
// and the whole array repeats as needed. If it is null, the operand is `scalar`.
extern "C" __global__ void apply_operation(i32 operation, i64 count, const f64* left,
                                           const f64* right, i64 right_count, i64 repeat_count,
                                           f64 scalar, f64* results) {
    const i64 index = global_thread_index();
    if (index >= count) return;
    const f64 a = left[index], b = right ? right[index / repeat_count % right_count] : scalar;
    results[index] = operation == ADD        ? a + b
                     : operation == SUBTRACT ? a - b
                     : operation == MULTIPLY ? a * b
                     : operation == DIVIDE   ? a / b
                                             : rint(a);
}

// One thread per class: adds the values of its class in row order. A block reads the rows through
// shared memory, so that only the additions are serial. Null `labels` are all 0.
extern "C" __global__ void sum_in_order(const f64* values, const i32* labels, i64 row_count,
                                        i32 class_count, f64* totals) {
    __shared__ f64 tile_values[SUM_TILE_ROWS];
    __shared__ i32 tile_labels[SUM_TILE_ROWS];
    const i32 label = (i32)global_thread_index();
    f64 total = 0.0;
    for (i64 start = 0; start < row_count; start += SUM_TILE_ROWS) {
        const i32 size = row_count - start < SUM_TILE_ROWS ? row_count - start : SUM_TILE_ROWS;
        for (i32 row = threadIdx.x; row < size; row += blockDim.x) {
            tile_values[row] = values[start + row];
            tile_labels[row] = labels ? labels[start + row] : 0;
        }
        __syncthreads();
        if (label < class_count) {
#pragma unroll 8
            for (i32 row = 0; row < size; ++row) {
                total += tile_labels[row] == label ? tile_values[row] : 0.0;
            }
        }
        __syncthreads();
    }
    if (label < class_count) totals[label] = total;
}
