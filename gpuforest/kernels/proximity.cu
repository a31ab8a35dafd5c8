// Counting the trees in which two rows share a leaf. The counterpart of backends/cpu/proximity.py.
#include "types.cuh"

struct LeafIndex {
    const i64* leaf_start;
    u64* first_member;
    i32* members;  // row indices grouped by leaf, unordered within a leaf
    i32 n_trees;
    i32 n_rows;
};

extern "C" __global__ void count_members(LeafIndex index, const i32* leaves) {
    const i64 position = global_thread_index();
    if (position >= (i64)index.n_rows * index.n_trees) return;
    atomicAdd(index.first_member + index.leaf_start[position % index.n_trees] + leaves[position],
              1ULL);
}

// Moves `first_member` from each leaf's end to its start.
extern "C" __global__ void list_members(LeafIndex index, const i32* leaves) {
    const i64 position = global_thread_index();
    if (position >= (i64)index.n_rows * index.n_trees) return;
    u64* end = index.first_member + index.leaf_start[position % index.n_trees] + leaves[position];
    index.members[atomicAdd(end, ~0ULL) - 1] = (i32)(position / index.n_trees);
}

// Block-wide: calls `visit(other)` for each tree and indexed row that shares a leaf with this row.
// Eight lanes process one leaf, since most leaves are small.
template <typename Visit>
__device__ __forceinline__ void for_each_cooccurrence(const LeafIndex& index, const i32* row_leaves,
                                                      Visit visit) {
    constexpr i32 LANES = 8;
    for (i32 tree = threadIdx.x / LANES; tree < index.n_trees; tree += blockDim.x / LANES) {
        const u64* bounds = index.first_member + index.leaf_start[tree] + row_leaves[tree];
        const u64 end = bounds[1];
        for (u64 position = bounds[0] + threadIdx.x % LANES; position < end; position += LANES) {
            visit(index.members[position]);
        }
    }
}

// One block per row. `result` is zero-initialized, accumulates the counts, and finally receives the
// bits of doubles.
extern "C" __global__ void compute_proximity(LeafIndex index, const i32* leaves, u64* result) {
    u64* shared_leaf_counts = result + (i64)blockIdx.x * index.n_rows;
    for_each_cooccurrence(index, leaves + (i64)blockIdx.x * index.n_trees,
                          [&](i32 other) { atomicAdd(shared_leaf_counts + other, 1ULL); });
    __syncthreads();
    for (i64 other = threadIdx.x; other < index.n_rows; other += blockDim.x) {
        if (shared_leaf_counts[other]) {
            shared_leaf_counts[other] =
                __double_as_longlong((f64)shared_leaf_counts[other] / index.n_trees);
        }
    }
}

// Block-wide: counts the candidates that are at most `limit`. `total` is in shared memory and
// starts at 0.
__device__ __forceinline__ i32 count_up_to(const i64* candidates, i32 n_candidates, i64 limit,
                                           i32* total) {
    i32 count = 0;
    for (i64 position = threadIdx.x; position < n_candidates; position += blockDim.x) {
        count += candidates[position] <= limit;
    }
    if (count) atomicAdd(total, count);
    __syncthreads();
    return *total;
}

// A grid-stride loop with one block per row. Each block owns one row of `all_shared_leaf_counts`,
// which it resets to zero, and one of `all_candidates`.
extern "C" __global__ void find_smallest_ranks(LeafIndex index, const i32* leaves, i64 n_rows,
                                               i32* all_shared_leaf_counts, i64* all_candidates,
                                               i32 n_neighbors, i64* ranks) {
    constexpr i32 MAX_ITERATIONS = 64;
    __shared__ i32 n_candidates, n_written, totals[MAX_ITERATIONS];
    i32* shared_leaf_counts = all_shared_leaf_counts + (i64)blockIdx.x * index.n_rows;
    i64* candidates = all_candidates + (i64)blockIdx.x * index.n_rows;

    for (i64 row = blockIdx.x; row < n_rows; row += gridDim.x) {
        // A row that shares no leaf can be a neighbor only if its index is below `n_neighbors`.
        for (i64 position = threadIdx.x; position < n_neighbors; position += blockDim.x)
            candidates[position] = position;
        for (i32 iteration = threadIdx.x; iteration < MAX_ITERATIONS; iteration += blockDim.x)
            totals[iteration] = 0;
        if (threadIdx.x == 0) n_candidates = n_neighbors, n_written = 0;
        __syncthreads();
        for_each_cooccurrence(index, leaves + row * index.n_trees, [&](i32 other) {
            if (atomicAdd(shared_leaf_counts + other, 1) == 0 && other >= n_neighbors) {
                candidates[atomicAdd(&n_candidates, 1)] = other;
            }
        });
        __syncthreads();
        // From here on, each thread accesses only the candidates at its stride.
        const i32 count = n_candidates;
        for (i64 position = threadIdx.x; position < count; position += blockDim.x) {
            const i32 mismatch_count =
                index.n_trees - atomicExch(shared_leaf_counts + candidates[position], 0);
            candidates[position] += (i64)mismatch_count * index.n_rows;
        }
        // Ranks are distinct, so bisection finds a limit that exactly `n_neighbors` ranks satisfy.
        i64 low = 0, high = (index.n_trees + 1LL) * index.n_rows, limit;
        for (i32 iteration = 0;; ++iteration) {
            limit = low + (high - low) / 2;
            const i32 count_within = count_up_to(candidates, count, limit, totals + iteration);
            if (count_within == n_neighbors) break;
            if (count_within < n_neighbors)
                low = limit + 1;
            else
                high = limit;
        }
        for (i64 position = threadIdx.x; position < count; position += blockDim.x) {
            const i64 rank = candidates[position];
            if (rank <= limit) ranks[row * n_neighbors + atomicAdd(&n_written, 1)] = rank;
        }
        __syncthreads();
    }
}
