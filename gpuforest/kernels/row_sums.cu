// Weighted sums over rows. The counterpart of `add_weighted_rows` in backends/cpu/dependence.py.
#include "types.cuh"

// One thread per element of `totals`. It adds the rows in order, so chunks do not change the bits.
extern "C" __global__ void add_weighted_rows(const f64* values, const f64* weights, i64 n_rows,
                                             i64 row_size, f64* totals) {
    const i64 index = global_thread_index();
    if (index >= row_size) return;
    f64 total = totals[index];
#pragma unroll 8
    for (i64 row = 0; row < n_rows; ++row) total += weights[row] * values[row * row_size + index];
    totals[index] = total;
}
