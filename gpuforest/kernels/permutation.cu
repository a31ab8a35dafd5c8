// Predictions with one feature shuffled. The counterpart of backends/cpu/permutation.py.
#include "traversal_loops.cuh"

struct Permutations {
    const i32* selected_rows;        // (rows,): indices into the dataset
    const i32* permutation_indices;  // (repeats, rows): indices into `selected_rows`
    i32* leaf_payloads;              // (trees, n_chunk_rows)
    u32* feature_masks;              // (trees, n_chunk_rows)
    i64 n_rows;
    i64 first_row;  // the first of this launch's `n_chunk_rows` rows
    i64 n_chunk_rows;
    i32 n_repeats;
    i32 first_tree;
    i32 n_trees;
};

struct TracingRow {
    MatrixRow elements;
    const i32* index_of_column;  // the index among the shuffled features, or -1
    i32 first_index;
    u32 feature_masks;

    __device__ __forceinline__ OrderedBits read(const PackedForest& packed, u32 field) {
        const u32 bit = index_of_column[field >> FLAG_BITS] - first_index;
        if (bit < 32) feature_masks |= 1u << bit;
        return elements.read(packed, field);
    }
};

struct ShuffledRow {
    MatrixRow elements;
    i32 shuffled_column;
    OrderedBits permuted_value;

    __device__ __forceinline__ OrderedBits read(const PackedForest& packed, u32 field) const {
        return (i32)(field >> FLAG_BITS) == shuffled_column ? permuted_value
                                                            : elements.read(packed, field);
    }
};

// One thread per (tree, row): records the leaf, and a mask of the shuffled features on the path.
extern "C" __global__ void trace_paths(PackedForest packed, MatrixView rows,
                                       Permutations permutations, const i32* index_of_column,
                                       i32 first_index) {
    const i64 trace_index = global_thread_index();
    if (trace_index >= permutations.n_trees * permutations.n_chunk_rows) return;
    const i32 row =
        permutations
            .selected_rows[permutations.first_row + trace_index % permutations.n_chunk_rows];
    TracingRow tracing_row{MatrixRow(rows, row), index_of_column, first_index, 0};
    const i32 tree = permutations.first_tree + (i32)(trace_index / permutations.n_chunk_rows);
    i32 leaf_payloads[1];
    traverse_trees(packed, packed.nodes, tracing_row, tree, 1, leaf_payloads);
    permutations.leaf_payloads[trace_index] = leaf_payloads[0];
    permutations.feature_masks[trace_index] = tracing_row.feature_masks;
}

// One thread per (feature, row, repeat). A row's repeats are adjacent threads, since they traverse
// the same trees, read the same values and share the upper part of their paths.
extern "C" __global__ void traverse_masked(PackedForest packed, MatrixView rows,
                                           Permutations permutations, const i32* features,
                                           i32 n_features, f64* all_sums) {
    const i64 repeat = global_thread_index() % permutations.n_repeats;
    const i64 row_in_chunk =
        global_thread_index() / permutations.n_repeats % permutations.n_chunk_rows;
    const i64 bit = global_thread_index() / permutations.n_repeats / permutations.n_chunk_rows;
    if (bit >= n_features) return;
    const i64 row_index = permutations.first_row + row_in_chunk;
    const i32 feature = features[bit];
    const i32 source_row =
        permutations.selected_rows[permutations.permutation_indices[repeat * permutations.n_rows +
                                                                    row_index]];
    const OrderedBits permuted_value =
        feature < 0 ? 0 : MatrixRow(rows, source_row).read_column(packed, feature);
    ShuffledRow row{MatrixRow(rows, permutations.selected_rows[row_index]), feature,
                    permuted_value};

    const i64 shuffle = bit * permutations.n_repeats + repeat;
    f64* sums = all_sums + (shuffle * permutations.n_rows + row_index) * packed.value_count;
    const bool sums_in_registers = packed.value_count <= 2;
    f64 first_sum = 0.0, second_sum = 0.0;
    for (i32 tree = 0; tree < permutations.n_trees; ++tree) {
        const i64 trace_index = tree * permutations.n_chunk_rows + row_in_chunk;
        i32 leaf_payloads[1] = {permutations.leaf_payloads[trace_index]};
        if (permutations.feature_masks[trace_index] >> bit & 1) {
            traverse_trees(packed, packed.nodes, row, permutations.first_tree + tree, 1,
                           leaf_payloads);
        }
        if (!sums_in_registers) add_leaf(packed, leaf_payloads[0], sums, 1);
        if (sums_in_registers) first_sum += get_leaf_output(packed, leaf_payloads[0], 0);
        if (packed.value_count == 2) second_sum += get_leaf_output(packed, leaf_payloads[0], 1);
    }
    for (i32 output_index = 0; output_index < packed.value_count; ++output_index) {
        const f64 sum = !sums_in_registers ? sums[output_index]
                        : output_index     ? second_sum
                                           : first_sum;
        sums[output_index] = sum / permutations.n_trees;
    }
}
