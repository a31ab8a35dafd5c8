// The training rows of each leaf, sorted by target. The counterpart of
// backends/cpu/leaf_samples.py.
#include "binary_search.cuh"

constexpr i64 WEIGHT_SCALE = 1LL << 31;
constexpr i32 SCAN_BATCH_SAMPLES = 16;

struct RowSamples {
    const i32* leaves;  // (row_count, tree_count)
    const i32* counts;  // (tree_count, row_count)
    const f64* weights;
    f64 max_weight;
    const i64* leaf_start;
    i64 row_count;
    i32 tree_count;
    i64 leaf_count;
};

// Returns the factor that multiplies the counts of `row`.
__device__ __forceinline__ f64 get_factor(const RowSamples& rows, i64 row) {
    return rows.weights[row] / rows.max_weight;
}

// Returns the row counts of the tree that contains `leaf`.
__device__ __forceinline__ const i32* get_tree_counts(const RowSamples& rows, i64 leaf) {
    return rows.counts + find_last_at_most(rows.leaf_start, rows.tree_count, leaf) * rows.row_count;
}

// Returns the index of the first of `count` sorted `keys` whose leaf is at least `leaf`.
__device__ __forceinline__ i64 find_first_key(const i64* keys, i64 count, i64 leaf) {
    const i64 limit = (leaf << 32) - 1;
    return keys[0] > limit ? 0 : find_last_at_most(keys, (i32)count, limit) + 1;
}

// One thread per (position in `order`, tree). A key has the leaf in its high 32 bits and the
// position in its low 32 bits. Rows of weight zero sort last. A null `order` is the row order.
extern "C" __global__ void make_keys(RowSamples rows, const i64* order, i64* keys) {
    const i64 index = global_thread_index();
    if (index >= rows.row_count * rows.tree_count) return;
    const i64 position = index / rows.tree_count, tree = index % rows.tree_count;
    const i64 row = order ? order[position] : position;
    const bool is_sample =
        rows.counts[tree * rows.row_count + row] > 0 && get_factor(rows, row) > 0;
    const i64 leaf = rows.leaf_start[tree] + rows.leaves[row * rows.tree_count + tree];
    keys[index] = (is_sample ? leaf : rows.leaf_count) << 32 | position;
}

// One thread per leaf: finds its range in the sorted `keys`.
extern "C" __global__ void find_leaf_ranges(const i64* keys, i64 key_count, i64 leaf_count,
                                            i64* sample_start, i64* sizes) {
    const i64 leaf = global_thread_index();
    if (leaf >= leaf_count) return;
    const i64 stop = find_first_key(keys, key_count, leaf + 1);
    if (leaf == 0) sample_start[0] = 0;
    sample_start[leaf + 1] = stop;
    sizes[leaf] = stop - find_first_key(keys, key_count, leaf);
}

// One thread per sample. `keys` is sorted, and was made from `order`.
extern "C" __global__ void gather_weights(RowSamples rows, const i64* order, const i64* keys,
                                          i64 sample_count, f64* weights) {
    const i64 sample = global_thread_index();
    if (sample >= sample_count) return;
    const i64 position = keys[sample] & 0xFFFFFFFFLL, row = order ? order[position] : position;
    weights[sample] = (f64)get_tree_counts(rows, keys[sample] >> 32)[row] * get_factor(rows, row);
}

// One thread per leaf, so that the additions are in the CPU's order: replaces `weights` with their
// inclusive sums within each leaf. `totals` may be null. A leaf can have most of the rows, so the
// loads of a batch are issued together, which overlaps their latencies.
extern "C" __global__ void scan_leaf_weights(const i64* sample_start, i64 leaf_count, f64* weights,
                                             f64* totals) {
    const i64 leaf = global_thread_index();
    if (leaf >= leaf_count) return;
    const i64 stop = sample_start[leaf + 1];
    i64 sample = sample_start[leaf];
    f64 total = 0.0;
    for (; sample + SCAN_BATCH_SAMPLES <= stop; sample += SCAN_BATCH_SAMPLES) {
        f64 batch[SCAN_BATCH_SAMPLES];
#pragma unroll
        for (i32 index = 0; index < SCAN_BATCH_SAMPLES; ++index) batch[index] = weights[sample + index];
#pragma unroll
        for (i32 index = 0; index < SCAN_BATCH_SAMPLES; ++index)
            weights[sample + index] = total += batch[index];
    }
    for (; sample < stop; ++sample) weights[sample] = total += weights[sample];
    if (totals) totals[leaf] = total;
}

// One thread per sample: converts the sorted `keys` and their scanned weights to the stored form.
extern "C" __global__ void write_samples(const i64* keys, const f64* running_weights,
                                         i64 sample_count, const i64* sample_start,
                                         const f64* totals, i32* rank, u32* cumulative_weight) {
    const i64 sample = global_thread_index();
    if (sample >= sample_count) return;
    const i64 leaf = keys[sample] >> 32;
    // The first and last samples keep a nonzero weight: they are quantiles 0 and 1.
    const i64 scaled_weight = (i64)(running_weights[sample] / totals[leaf] * (f64)WEIGHT_SCALE + 0.5);
    const i64 bounded_weight = min(max(1LL, scaled_weight), WEIGHT_SCALE - 1);
    const bool is_last = sample + 1 == sample_start[leaf + 1];
    rank[sample] = (i32)(keys[sample] & 0xFFFFFFFFLL);
    cumulative_weight[sample] = (u32)(is_last ? WEIGHT_SCALE : bounded_weight);
}

// One block, one thread per partial sum. `sums` is (2, blockDim.x): impure leaves, then all leaves.
extern "C" __global__ void sum_impure_weights(const i32* leaf_rows, const f64* leaf_weight,
                                              const f64* leaf_impurity, const f64* values,
                                              i64 leaf_count, i32 value_count, f64 tolerance,
                                              f64* sums) {
    f64 impure_weight = 0.0, total_weight = 0.0;
    for (i64 leaf = threadIdx.x; leaf < leaf_count; leaf += blockDim.x) {
        const f64* leaf_values = values + leaf * value_count;
        f64 noise = 0.0;
        for (i32 output = 0; tolerance != 0.0 && output < value_count; ++output)
            noise += leaf_values[output] * leaf_values[output];
        if (leaf_rows[leaf] > 1 && leaf_impurity[leaf] > tolerance * noise)
            impure_weight += leaf_weight[leaf];
        total_weight += leaf_weight[leaf];
    }
    sums[threadIdx.x] = impure_weight;
    sums[blockDim.x + threadIdx.x] = total_weight;
}
