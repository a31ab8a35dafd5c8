// The `shap` stage. model/shap_forest.py and backends/shap_request.py derive the formulas.
#include "ordered_bits.cuh"
#include "shap_background.cuh"
#include "shap_paths.cuh"

// Copies the used features to `feature_values`, of shape (n_used, n_rows). `used_index` is -1 for
// the other features.
extern "C" __global__ void gather_features(const VALUE* matrix, i64 n_rows, i64 n_features,
                                           const i32* used_index, f64* feature_values,
                                           i32* infinite_feature) {
    const i64 index = global_thread_index();
    if (index >= n_rows * n_features) return;
    const i32 feature = index % n_features;
    const auto ordered = to_ordered(matrix[index]);
    if (is_infinite(ordered)) atomicMin(infinite_feature, feature);
    if (used_index[feature] < 0) return;
    const bool missing = ordered == (sizeof(VALUE) == 4 ? MISSING_32 : MISSING_64);
    feature_values[used_index[feature] * n_rows + index / n_features] =
        missing                ? __longlong_as_double(MISSING_64)
        : is_infinite(ordered) ? 0.0
                               : from_ordered(ordered);
}

// Converts the fixed-point totals to `result`, of shape (n_rows, n_positions, value_count).
extern "C" __global__ void scale_totals(const u64* totals, const f64* unit, const i32* total_index,
                                        i64 total_count, i64 n_rows, i64 n_positions,
                                        i64 value_count, i32 mirrored, f64* result) {
    const i64 index = global_thread_index();
    if (index >= n_rows * n_positions * value_count) return;
    const i64 column = index % value_count, row = index / value_count / n_positions;
    const i64 source = total_index[index / value_count % n_positions];
    const i64 computed_column = mirrored ? 0 : column;
    const i64 total =
        source < 0 ? 0 : (i64)totals[(computed_column * total_count + source) * n_rows + row];
    result[index] = (f64)(computed_column == column ? total : -total) * unit[computed_column];
}
