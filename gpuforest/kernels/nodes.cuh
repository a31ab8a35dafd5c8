// Code shared by all node sizes: work queues, selection of the best feature, partitioning and
// creation of children.
#include "histogram.cuh"

constexpr i32 MAX_WARPS = 8;
// Without a minimum block count in the launch bounds, the compiler picks an occupancy and spills
// registers to reach it.
constexpr i32 SEARCH_BLOCKS = GENERAL_VARIANT || Criterion::USES_GAIN_RATIO ? 2 : 3;

// Without GENERAL_VARIANT, the host has verified these values. As compile-time constants they save
// the search kernels a quarter of their registers.
__device__ __forceinline__ void specialize_params(FitInputs& fit) {
    if (GENERAL_VARIANT) return;
    fit.n_outputs = IS_SUPERVISED;
    fit.monotonic = false;
    fit.min_weight_fraction = fit.min_decrease = 0.0;
}

// A node that may still be split.
struct __align__(16) Node {
    u64 rng_key;
    f64 lower;  // bounds on the node's value, from monotonic splits above it
    f64 upper;
    i32 start;
    i32 end;
    i32 tree;  // within the batch
    i32 depth;
    i32 left_turns;

    __device__ __forceinline__ i32 n_rows() const { return end - start; }
    __device__ __forceinline__ bool may_split(const FitInputs& fit) const {
        return n_rows() >= fit.min_rows_split && depth < fit.max_depth;
    }
    __device__ __forceinline__ Node make_child(bool is_left, i32 boundary, i32 direction,
                                               f64 midpoint) const {
        const bool is_lower = is_left == (direction > 0);
        return {mix(rng_key, is_left ? LEFT_CHILD : RIGHT_CHILD),
                direction != 0 && !is_lower ? midpoint : lower,
                direction != 0 && is_lower ? midpoint : upper,
                is_left ? start : boundary,
                is_left ? boundary : end,
                tree,
                depth + 1,
                left_turns + is_left};
    }
};

// The offsets of a large node in the tile and counter arrays of its level.
struct NodeAllocation {
    i32 first_tile;
    i32 first_counter;
};

constexpr i32 SMALL = 0, LOWER_MEDIUM = 1, UPPER_MEDIUM = 2, LARGE = 3, TILES = 4, COUNTERS = 5;

// The next level's nodes, by size. The host reads `counts` at most once per level.
struct Queues {
    Node* small;
    Node* lower_medium;
    Node* upper_medium;
    Node* large;
    NodeAllocation* allocations;
    i32* counts;
    i32 lower_medium_rows;
    i32 upper_medium_rows;
    i32 tile_rows;
};

// The parity of `buffer_depth` selects the buffer that contains the leaf's samples.
__device__ __forceinline__ void make_leaf(const Batch& batch, const Node& node, i32 buffer_depth) {
    batch.starts_leaf[node.start] = 1 + (buffer_depth & 1);
}

__device__ __forceinline__ void enqueue(const FitInputs& fit, const Batch& batch,
                                        const Queues& queues, const Node& node) {
    const i32 n_rows = node.n_rows();
    if (!node.may_split(fit)) {
        make_leaf(batch, node, node.depth);
    } else if (n_rows <= EXACT_ROWS) {
        queues.small[atomicAdd(queues.counts + SMALL, 1)] = node;
    } else if (n_rows <= queues.lower_medium_rows) {
        queues.lower_medium[atomicAdd(queues.counts + LOWER_MEDIUM, 1)] = node;
    } else if (n_rows <= queues.upper_medium_rows) {
        queues.upper_medium[atomicAdd(queues.counts + UPPER_MEDIUM, 1)] = node;
    } else {
        const i32 index = atomicAdd(queues.counts + LARGE, 1);
        queues.large[index] = node;
        queues.allocations[index] = {
            atomicAdd(queues.counts + TILES, (n_rows - 1) / queues.tile_rows + 1),
            atomicAdd(queues.counts + COUNTERS, compute_max_counters(fit, n_rows))};
    }
}

__device__ __forceinline__ SplitConstraints make_constraints(const FitInputs& fit, const Node& node,
                                                             i32 feature, f64 first_origin,
                                                             Scales scales) {
    return {(u32)fit.min_rows_leaf,
            compute_min_leaf_weight(fit, node.tree, scales.weight),
            fit.direction(feature),
            first_origin,
            scales.target,
            node.lower,
            node.upper};
}

__device__ __forceinline__ f64 get_first_origin(const TargetRange* ranges) {
    return IS_REGRESSION ? ranges[0].origin() : 0.0;
}

// Block-wide, one warp per candidate: writes the best split among a node's first max_features
// candidates to `best_of_warp[0]`. `search(candidate_index, is_first_pass)` returns a candidate's
// split to all lanes. Gain ratio makes two passes; the first computes the mean gain.
template <class Search>
__device__ __forceinline__ void find_best_split(const FitInputs& fit, FeatureSplit* best_of_warp,
                                                Search search) {
    __shared__ u64 total_gain;
    __shared__ i32 n_gains;
    FeatureSplit& best = best_of_warp[warp_index()];
    if (lane_index() == 0) best = FeatureSplit::none();
    if (Criterion::USES_GAIN_RATIO && threadIdx.x == 0) total_gain = n_gains = 0;
    constexpr i32 PASSES = Criterion::USES_GAIN_RATIO ? 2 : 1;
#pragma unroll 1
    for (i32 pass = 0; pass < PASSES; ++pass) {
        if (Criterion::USES_GAIN_RATIO) __syncthreads();
        for (i32 candidate_index = warp_index(); candidate_index < fit.max_features;
             candidate_index += warps_per_block()) {
            FeatureSplit candidate = search(candidate_index, pass == 0);
            if (lane_index() != 0 || !candidate.exists()) continue;
            if (Criterion::USES_GAIN_RATIO) {
                const i64 gain = quantize_gain(candidate.gain, candidate.weight, fit.n_outputs);
                if (pass == 0) {
                    atomicAdd(&total_gain, (u64)gain);
                    atomicAdd(&n_gains, 1);
                }
                if (pass == 0 || gain * n_gains < (i64)total_gain) continue;
                candidate.priority = compute_gain_ratio(fit, candidate.gain, candidate.left_weight,
                                                        candidate.weight);
            }
            if (candidate.priority > best.priority) best = candidate;
        }
    }
    __syncthreads();
    for (i32 warp = 1; threadIdx.x == 0 && warp < warps_per_block(); ++warp) {
        const FeatureSplit& other = best_of_warp[warp];
        if (other.priority > best.priority ||
            (other.priority == best.priority && other.candidate_index < best.candidate_index)) {
            best = other;
        }
    }
    __syncthreads();
}

// The progress of a node's partition. Left rows fill its range from the front and right rows from
// the back. Their order is nondeterministic, and no result depends on it.
struct PartitionCursor {
    CODE max_left_code;
    CODE min_right_code;
    i32 n_left;
    i32 n_right;

    __device__ __forceinline__ static PartitionCursor empty() { return {-MISSING, MISSING, 0, 0}; }
};

// Block-wide: moves some of a node's samples to its children. Reads `matrix` if `codes` is null.
__device__ __forceinline__ void partition_samples(const FitInputs& fit, const EncodedMatrix& matrix,
                                                  const Batch& batch, const Node& node,
                                                  const RowSample* row_samples, i32 n_rows,
                                                  const FeatureSplit& best_split, const Code* codes,
                                                  PartitionCursor* cursor) {
    constexpr i32 STEPS = 8;  // a warp reserves positions for this many rows per lane at once
    const Column column = get_column(fit, best_split.feature);
    RowSample* children = batch.row_samples(node.depth + 1);
    for (i32 first = warp_index() * WARP * STEPS; first < n_rows; first += blockDim.x * STEPS) {
        const i32 n_warp_rows = min(n_rows - first, WARP * STEPS);
        Code max_left_code = -MISSING, min_right_code = MISSING;
        u32 left_steps = 0;
        // Separate loops, so that the loads overlap.
        RowSample lane_samples[STEPS];
        Code lane_codes[STEPS];
#pragma unroll
        for (i32 step = 0; step < STEPS; ++step) {
            const i32 index = first + min(step * WARP + lane_index(), n_warp_rows - 1);
            lane_samples[step] = row_samples[index];
            if (codes) lane_codes[step] = codes[index];
        }
        if (!codes) {
            read_codes(fit, matrix, node.tree, (n_warp_rows - 1) / WARP + 1, lane_codes,
                       [&](i32 step) { return ElementIndex{lane_samples[step].row, column}; });
        }
#pragma unroll
        for (i32 step = 0; step < STEPS; ++step) {
            if (step * WARP + lane_index() >= n_warp_rows) break;
            const Code code = lane_codes[step];
            const bool is_left = best_split.sends_left(code);
            left_steps |= (u32)is_left << step;
            if (!is_left) min_right_code = min(min_right_code, code);
            if (is_left && code != MISSING) max_left_code = max(max_left_code, code);
        }
        const i32 n_left = warp_reduce(__popc(left_steps), Sum());
        max_left_code = warp_reduce(max_left_code, Max());
        min_right_code = warp_reduce(min_right_code, Min());
        i32 left = 0, right = 0;
        if (lane_index() == 0) {
            left = node.start + atomicAdd(&cursor->n_left, n_left);
            right = node.end - (n_warp_rows - n_left) -
                    atomicAdd(&cursor->n_right, n_warp_rows - n_left);
            atomicMax(&cursor->max_left_code, max_left_code);
            atomicMin(&cursor->min_right_code, min_right_code);
        }
        left = __shfl_sync(ALL_LANES, left, 0);
        right = __shfl_sync(ALL_LANES, right, 0);
#pragma unroll
        for (i32 step = 0; step < STEPS; ++step) {
            if (step * WARP >= n_warp_rows) break;
            const i32 index = step * WARP + lane_index();
            const bool is_left = left_steps >> step & 1;
            const u32 left_lanes = __ballot_sync(ALL_LANES, is_left);
            const i32 position = is_left ? left + __popc(left_lanes & lower_lane_mask())
                                         : right + __popc(~left_lanes & lower_lane_mask());
            if (index < n_warp_rows) children[position] = lane_samples[step];
            left += __popc(left_lanes);
            right += __popc(~left_lanes);
        }
    }
}

__device__ __forceinline__ void record_split(const FitInputs& fit, const EncodedMatrix& matrix,
                                             const Batch& batch, const Node& node,
                                             const FeatureSplit& best_split,
                                             const PartitionCursor& cursor) {
    const f64 threshold = fit.random_thresholds
                              ? best_split.threshold
                              : compute_threshold(fit, matrix, get_column(fit, best_split.feature),
                                                  cursor.max_left_code, cursor.min_right_code);
    const bool larger_left = cursor.n_left > cursor.n_right;
    const bool missing_left =
        best_split.missing_left == NO_MISSING_VALUES ? larger_left : best_split.missing_left;
    batch.splits[node.start + cursor.n_left] = {
        threshold, best_split.feature, node.start,
        node.end,  node.left_turns,    MISSING_LEFT * missing_left + LARGER_LEFT * larger_left};
}

// Single thread: records a partitioned node's split and enqueues its children.
__device__ __forceinline__ void finalize_split(const FitInputs& fit, const EncodedMatrix& matrix,
                                               const Batch& batch, const Queues& queues,
                                               const Node& node, const FeatureSplit& best_split,
                                               const PartitionCursor& cursor) {
    record_split(fit, matrix, batch, node, best_split, cursor);
    for (i32 child_index = 0; child_index < 2; ++child_index) {
        enqueue(fit, batch, queues,
                node.make_child(child_index == 0, node.start + cursor.n_left,
                                fit.direction(best_split.feature), best_split.midpoint));
    }
}
