// Conversion of mean leaf values to classes and scores. The counterpart of backends/host_scores.py.
// Each kernel runs one thread for each of `count` items.
#include "logarithm.cuh"

extern "C" __global__ void find_best_class(i64 count, const f64* fractions, i32 value_count,
                                           i32 first, i32 stop, i32* best) {
    const i64 row = global_thread_index();
    if (row >= count) return;
    const f64* row_fractions = fractions + row * value_count;
    i32 best_column = first;
    f64 max_fraction = row_fractions[first];
    for (i32 column = first + 1; column < stop; ++column) {
        const f64 row_fraction = row_fractions[column];
        if (row_fraction > max_fraction) {
            best_column = column;
            max_fraction = row_fraction;
        }
    }
    best[row] = best_column;
}

extern "C" __global__ void take_logarithms(i64 count, f64* fractions) {
    const i64 index = global_thread_index();
    if (index >= count) return;
    const f64 fraction = fractions[index];
    const i32 shift =
        fraction < power_of_two(-1000) ? 64 : 0;  // portable_log2 needs a normal value
    const f64 logarithm = (portable_log2(fraction * power_of_two(shift)) - shift) * LN_2;
    fractions[index] = fraction > 0.0 ? logarithm : -__longlong_as_double(INFINITY_64);
}

// Returns 2 ** -exponent, exactly if `exponent` is an integer.
__device__ __forceinline__ f64 exp2_negative(f64 exponent) {
    exponent = exponent < 0.0 ? 0.0 : exponent > 1000.0 ? 1000.0 : exponent;
    const i32 integer_part = (i32)(exponent + 0.5);
    const f64 remainder = (integer_part - exponent) * LN_2;
    constexpr f64 exp_series[] = {1.0 / 6227020800.0,
                                  1.0 / 479001600,
                                  1.0 / 39916800,
                                  1.0 / 3628800,
                                  1.0 / 362880,
                                  1.0 / 40320,
                                  1.0 / 5040,
                                  1.0 / 720,
                                  1.0 / 120,
                                  1.0 / 24,
                                  1.0 / 6,
                                  1.0 / 2,
                                  1.0,
                                  1.0};
    f64 series = 0.0;
#pragma unroll
    for (i32 term = 0; term < 14; ++term) series = series * remainder + exp_series[term];
    return series * power_of_two(-integer_part);
}

extern "C" __global__ void calibrate_fractions(i64 count, f64* fractions, i32 value_count,
                                               i32 first, i32 stop, f64 exponent, f64 offset) {
    const i64 row = global_thread_index();
    if (row >= count) return;
    // Rounding must not tie a class with the most probable one.
    const f64 max_runner_up_term = 1.0 - power_of_two(-50);
    f64* row_fractions = fractions + row * value_count;
    f64 max_fraction = row_fractions[first];
    for (i32 column = first + 1; column < stop; ++column) {
        if (row_fractions[column] > max_fraction) max_fraction = row_fractions[column];
    }
    const f64 max_logarithm = portable_log2(max_fraction + offset);
    f64 total = 0.0;
    for (i32 column = first; column < stop; ++column) {
        const f64 fraction = row_fractions[column];
        f64 term = 1.0;
        if (fraction < max_fraction) {
            term = exp2_negative(exponent * (max_logarithm - portable_log2(fraction + offset)));
            if (term > max_runner_up_term) term = max_runner_up_term;
        }
        row_fractions[column] = term;
        total += term;
    }
    for (i32 column = first; column < stop; ++column) row_fractions[column] /= total;
}

extern "C" __global__ void score_path_lengths(i64 count, f64* lengths, f64 average, f64 sign,
                                              f64 offset) {
    const i64 row = global_thread_index();
    if (row >= count) return;
    lengths[row] = sign * exp2_negative(average > 0.0 ? lengths[row] / average : 1.0) - offset;
}

extern "C" __global__ void compute_signs(i64 count, const f64* decisions, i64* labels) {
    const i64 row = global_thread_index();
    if (row < count) labels[row] = decisions[row] < 0.0 ? -1 : 1;
}
