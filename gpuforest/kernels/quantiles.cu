// Quantiles of the stored targets in each row's leaves. The counterpart of
// backends/cpu/quantiles.py.
#include "binary_search.cuh"
#include "ordered_bits.cuh"
#include "reduce.cuh"

constexpr i64 WEIGHT_SCALE = 1LL << 31;

// Returns the total weight of one leaf's samples, `start` to `stop` - 1, with rank at most `limit`.
__device__ __forceinline__ i64 get_weight_up_to(const i32* rank, const u32* cumulative_weight,
                                                i64 start, i64 stop, i32 limit) {
    if (start == stop || rank[start] > limit) return 0;
    return cumulative_weight[start + find_last_at_most(rank + start, (i32)(stop - start), limit)];
}

// One warp per (row, quantile): bisects on the target rank, with the trees strided over the lanes.
extern "C" __global__ void select_targets(const i32* leaves, i64 n_rows, i32 n_trees,
                                          const i64* leaf_start, const i64* sample_start,
                                          const i32* rank, const u32* cumulative_weight,
                                          const f64* targets, i32 n_targets, const f64* quantiles,
                                          i32 n_quantiles, f64* result) {
    const i64 task = global_thread_index() / WARP;
    if (task >= n_rows * n_quantiles) return;
    const i32* row_leaves = leaves + task / n_quantiles * n_trees;
    i64 total = 0;
    for (i32 tree = lane_index(); tree < n_trees; tree += WARP) {
        const i64* bounds = sample_start + leaf_start[tree] + row_leaves[tree];
        total += WEIGHT_SCALE * (bounds[1] > bounds[0]);
    }
    total = warp_reduce(total, Sum());
    const i64 required_weight = max(1LL, (i64)ceil(quantiles[task % n_quantiles] * (f64)total));
    i32 low = 0, high = n_targets - 1;
    while (low < high) {
        const i32 probe = low + (high - low) / 2;
        i64 weight_up_to_probe = 0;
        for (i32 tree = lane_index(); tree < n_trees; tree += WARP) {
            const i64* bounds = sample_start + leaf_start[tree] + row_leaves[tree];
            weight_up_to_probe +=
                get_weight_up_to(rank, cumulative_weight, bounds[0], bounds[1], probe);
        }
        if (warp_reduce(weight_up_to_probe, Sum()) >= required_weight)
            high = probe;
        else
            low = probe + 1;
    }
    if (lane_index() == 0) result[task] = total ? targets[low] : __longlong_as_double(MISSING_64);
}
