// Weighted losses of sets of predictions. The counterpart of backends/cpu/losses.py.
#include "types.cuh"

// One block per (set, loss), one thread per partial sum. `class_start` is null for regression.
extern "C" __global__ void add_losses(const f64* predictions, const f64* y_true, const f64* weights,
                                      const i32* class_start, i64 n_rows, i32 value_count,
                                      i32 n_outputs, f64* sums) {
    const i32 n_losses = class_start ? 1 : n_outputs, loss = blockIdx.x % n_losses;
    f64 sum = 0.0;
    for (i64 row = threadIdx.x; row < n_rows; row += blockDim.x) {
        const f64* predicted = predictions + (blockIdx.x / n_losses * n_rows + row) * value_count;
        const f64* expected = y_true + row * n_outputs;
        if (!class_start) {
            const f64 error = predicted[loss] - expected[loss];
            sum += weights[row] * (error * error);
            continue;
        }
        bool is_misclassified = false;
        for (i32 output = 0; output < n_outputs; ++output) {
            i32 best = class_start[output];
            for (i32 other = best + 1; other < class_start[output + 1]; ++other) {
                if (predicted[other] > predicted[best]) best = other;
            }
            is_misclassified |= best - class_start[output] != expected[output];
        }
        if (is_misclassified) sum += weights[row];
    }
    sums[global_thread_index()] = sum;
}
