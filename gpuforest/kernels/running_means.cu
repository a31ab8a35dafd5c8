// Each row's mean leaf value, updated per tree. The counterpart of backends/cpu/running_means.py.
#include "types.cuh"

// One thread per element of `rows`, which are distinct.
extern "C" __global__ void add_tree(const i32* leaf_value, const f64* values, i64 value_count,
                                    const i64* leaves, const i64* rows, i64 row_count, f64* sums,
                                    i32* tree_counts, f64* means) {
    const i64 index = global_thread_index();
    if (index >= row_count) return;
    const i64 row = rows[index], value_row = leaf_value[leaves[index]];
    const f64 tree_count = (f64)++tree_counts[row];
    for (i64 column = 0; column < value_count; ++column) {
        const i64 element = row * value_count + column;
        sums[element] +=
            value_row < 0 ? (f64)(column == ~value_row) : values[value_row * value_count + column];
        means[element] = sums[element] / tree_count;
    }
}
