// Medium nodes: one block computes a node's statistics, finds its split and partitions it, with one
// warp per candidate feature.
#include "nodes.cuh"

// A block's scratch memory for nodes of up to `capacity` rows. Mirrored in
// backends/cuda/launch_config.py.
struct MediumNodeMemory {
    Code* codes;                       // per warp, in shared memory
    WeightedSample* weighted_samples;  // per block, in shared memory
    TargetRange* ranges;               // per block; in global memory if too large for shared memory
    u32* counters;                     // per warp, after `ranges`
    i32 capacity;

    __device__ __forceinline__ MediumNodeMemory(const FitInputs& fit, i32 capacity,
                                                bool fits_in_shared, u64* overflow)
        : capacity(capacity) {
        codes = get_warp_codes(warp_index());
        weighted_samples = (WeightedSample*)get_warp_codes(warps_per_block());
        ranges =
            fits_in_shared ? (TargetRange*)(weighted_samples + capacity) : (TargetRange*)overflow;
        counters = (u32*)(ranges + fit.n_outputs) +
                   (i64)warp_index() * compute_max_counters(fit, capacity) * count_components(fit);
    }
    __device__ __forceinline__ Code* get_warp_codes(i32 warp) const {
        return (Code*)dynamic_shared + warp * capacity;
    }
};

// Warp-wide: gathers a candidate feature's codes for all rows of the node, and returns its bins.
__device__ __forceinline__ BinMapper gather_codes(const FitInputs& fit, const EncodedMatrix& matrix,
                                                  const Node& node, const MediumNodeMemory& memory,
                                                  i32 candidate_index) {
    BinMapper bin_mapper;
    bin_mapper.column = sample_column(fit, node.rng_key, node.tree, candidate_index);
    bin_mapper.candidate_index = candidate_index;
    CodeRange range = CodeRange::empty();
    constexpr i32 LOADS = 4;
    for (i32 first = lane_index(); first < node.n_rows(); first += LOADS * WARP) {
        const i32 n_steps = (node.n_rows() - first - 1) / WARP + 1;
        Code codes[LOADS];
        read_codes(fit, matrix, node.tree, n_steps, codes, [&](i32 step) {
            return ElementIndex{memory.weighted_samples[first + step * WARP].row,
                                bin_mapper.column};
        });
#pragma unroll
        for (i32 step = 0; step < LOADS; ++step) {
            if (step >= n_steps) break;
            memory.codes[first + step * WARP] = codes[step];
            range.add(codes[step]);
        }
    }
    bin_mapper.range = range.reduce_across_warp();
    bin_mapper.init(fit, matrix, node.rng_key, node.n_rows());
    return bin_mapper;
}

// Returns the first candidate index from max_features on whose feature is not constant, or
// features_per_tree if there is none.
__device__ __forceinline__ i32 find_nonconstant_feature(const FitInputs& fit,
                                                        const EncodedMatrix& matrix,
                                                        const Node& node,
                                                        const MediumNodeMemory& memory) {
    __shared__ i32 first_nonconstant;
    if (threadIdx.x == 0) first_nonconstant = fit.features_per_tree;
    __syncthreads();
    for (i32 first = fit.max_features; first < fit.features_per_tree; first += warps_per_block()) {
        const i32 candidate_index = first + warp_index();
        const bool is_nonconstant =
            candidate_index < fit.features_per_tree &&
            matrix.is_nonconstant[sample_column(fit, node.rng_key, node.tree, candidate_index)
                                      .feature] &&
            gather_codes(fit, matrix, node, memory, candidate_index).n_bins > 0;
        if (is_nonconstant && lane_index() == 0) atomicMin(&first_nonconstant, candidate_index);
        if (__syncthreads_or(is_nonconstant)) break;
    }
    return first_nonconstant;
}

__device__ __forceinline__ void split_medium_node(const FitInputs& fit, const EncodedMatrix& matrix,
                                                  const Batch& batch, const Queues& queues,
                                                  const Node& node,
                                                  const MediumNodeMemory& memory) {
    __shared__ WeightTotals totals;
    __shared__ FeatureSplit best_of_warp[MAX_WARPS];
    __shared__ PartitionCursor cursor;
    const RowSample* row_samples = batch.row_samples(node.depth) + node.start;
    const i32 n_rows = node.n_rows();

    reset_statistics(fit, memory.ranges, &totals);
    if (threadIdx.x == 0) cursor = PartitionCursor::empty();
    __syncthreads();
    update_ranges(fit, node.tree, row_samples, n_rows, memory.ranges, &totals);
    __syncthreads();
    if (fit.real_weights) {
        accumulate_weights(fit, node.tree, row_samples, n_rows, n_rows, &totals);
        __syncthreads();
    }
    Scales scales;
    if (!compute_scales(fit, n_rows, memory.ranges, totals, scales)) {
        if (threadIdx.x == 0) make_leaf(batch, node, node.depth);
        return;
    }
    const f64 first_origin = get_first_origin(memory.ranges);
    for (i32 index = threadIdx.x; index < n_rows; index += blockDim.x) {
        memory.weighted_samples[index] =
            make_weighted_sample(fit, row_samples[index], node.tree, first_origin, scales);
    }
    __syncthreads();

    // If all candidates are constant, a second iteration searches the fallback feature.
#pragma unroll 1
    for (i32 fallback = -1; fallback < fit.features_per_tree;
         fallback = find_nonconstant_feature(fit, matrix, node, memory)) {
        bool is_nonconstant = false;
        find_best_split(fit, best_of_warp, [&](i32 candidate_index, bool) {
            if (fallback >= 0 && candidate_index > 0) return FeatureSplit::none();
            const BinMapper bin_mapper =
                gather_codes(fit, matrix, node, memory, max(fallback, candidate_index));
            if (bin_mapper.n_bins == 0) return FeatureSplit::none();
            is_nonconstant = true;
            const Histogram histogram = {memory.counters, bin_mapper.n_counters()};
            if (needs_histogram(fit)) {
                const i32 n_words = count_components(fit) * histogram.n_counters;
                __syncwarp();
                for (i32 word = lane_index(); word < n_words; word += WARP)
                    histogram.counters[word] = 0;
                __syncwarp();
                for (i32 index = lane_index(); index < n_rows; index += WARP) {
                    add_sample(fit, histogram, bin_mapper.counter_index(fit, memory.codes[index]),
                               memory.weighted_samples[index], memory.ranges, scales.target);
                }
                __syncwarp();
                accumulate_histogram(fit, histogram);
            }
            return scan_histogram(
                fit, bin_mapper, histogram,
                make_constraints(fit, node, bin_mapper.column.feature, first_origin, scales));
        });
        if (__syncthreads_or(is_nonconstant)) break;
    }
    const FeatureSplit& best = best_of_warp[0];
    if (!best.exists() || !satisfies_min_decrease(fit, node.tree, best.gain, scales)) {
        if (threadIdx.x == 0) make_leaf(batch, node, node.depth);
        return;
    }
    // A warp with a single candidate still has its codes in shared memory.
    const bool has_codes = fit.max_features <= warps_per_block();
    partition_samples(fit, matrix, batch, node, row_samples, n_rows, best,
                      has_codes ? memory.get_warp_codes(best.slot(fit)) : nullptr, &cursor);
    __syncthreads();
    if (threadIdx.x == 0) finalize_split(fit, matrix, batch, queues, node, best, cursor);
}

#if WIDE_MEDIUM == 0
// One block per node. The grid may be larger than `*n_nodes`, which the host may not have read.
extern "C" __global__ void __launch_bounds__(MAX_WARPS* WARP, SEARCH_BLOCKS)
    split_medium_nodes(FitInputs fit, EncodedMatrix matrix, Batch batch, Queues queues,
                       const Node* nodes, const i32* n_nodes, i32 capacity) {
    specialize_params(fit);
    __shared__ Node node;
    if ((i32)blockIdx.x >= *n_nodes) return;
    if (threadIdx.x == 0) node = nodes[blockIdx.x];
    __syncthreads();
    split_medium_node(fit, matrix, batch, queues, node,
                      MediumNodeMemory(fit, capacity, true, nullptr));
}
#else
// For many classes or outputs: a small grid, with `overflow_words` of global memory per block.
extern "C" __global__ void __launch_bounds__(MAX_WARPS* WARP, 1)
    split_wide_medium_nodes(FitInputs fit, EncodedMatrix matrix, Batch batch, Queues queues,
                            const Node* nodes, const i32* n_nodes, i32 capacity, u64* overflow,
                            i64 overflow_words) {
    specialize_params(fit);
    __shared__ Node node;
    const MediumNodeMemory memory(fit, capacity, false, overflow + blockIdx.x * overflow_words);
    for (i32 index = blockIdx.x; index < *n_nodes; index += gridDim.x) {
        __syncthreads();
        if (threadIdx.x == 0) node = nodes[index];
        __syncthreads();
        split_medium_node(fit, matrix, batch, queues, node, memory);
    }
}
#endif
