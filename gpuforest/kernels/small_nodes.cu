// Small nodes: one warp grows the whole subtree and tries every threshold.
//
// Each lane holds one row, and a node is a run of consecutive lanes. All nodes of one depth are
// summarized and partitioned together. They are searched one at a time, with the lanes divided
// among the candidate features, so the work follows the node's size and not the warp's.
#include "nodes.cuh"

constexpr i32 SMALL_WARPS = 4;

struct __align__(16) LaneStats {
    i64 target;  // of one output: weight times target, or the mask of the lanes of the same class
    u32 weight;
};

struct WarpScratch {
    LaneStats stats[WARP];
    RowSample row_samples[WARP];
    Code codes[WARP * WARP];  // (rows of the searched node, candidate features of one round)
};

template <class... T> __device__ __forceinline__ void broadcast(i32 lane, T&... values) {
    ((values = __shfl_sync(ALL_LANES, values, lane)), ...);
}

// Bootstrap counts are nearly all small, so one mask per bit gives the weight of any set of lanes.
struct WeightBitPlanes {
    static constexpr i32 BITS = 3;
    u32 with_bit[BITS];

    // All lanes call this. A weight of more than BITS bits is left out.
    __device__ __forceinline__ void set(u32 weight) {
        const u32 small_weight = weight >> BITS ? 0 : weight;
#pragma unroll
        for (i32 bit = 0; bit < BITS; ++bit) {
            with_bit[bit] = __ballot_sync(ALL_LANES, small_weight >> bit & 1);
        }
    }
    __device__ __forceinline__ u32 get_lanes() const {
        return with_bit[0] | with_bit[1] | with_bit[2];
    }
    __device__ __forceinline__ u32 sum_weights(u32 lanes) const {
        u32 weight = 0;
#pragma unroll
        for (i32 bit = 0; bit < BITS; ++bit) weight += __popc(lanes & with_bit[bit]) << bit;
        return weight;
    }
};

// The node that the whole warp searches.
struct SearchedNode {
    u32 lanes;
    i32 first_lane;
    i32 n_rows;
    u64 rng_key;
    u32 weight;  // regression only, like the next
    i64 target_sum;
    SplitConstraints constraints;  // its direction is set per feature
};

// A split candidate, and its position in the order that breaks ties.
struct RankedSplit {
    FeatureSplit split;
    i64 order;
};

// One lane's row and its current node. All lanes call each method together.
struct Lane {
    const FitInputs& fit;
    const EncodedMatrix& matrix;
    WarpScratch& scratch;
    RowSample row_sample;
    Node node;
    u32 members;  // the node's lanes; 0 once it is a leaf, and in lanes without a row
    Scales scales;
    f64 first_origin;
    u32 weight;
    i64 node_target_sum;
    u32 positive_lanes;  // of class 1
    WeightBitPlanes bit_planes;

    // A segmented scan, whose last value goes to all lanes of the node.
    template <class T, class Operation>
    __device__ __forceinline__ T reduce_node(T value, Operation operation) const {
        const i32 n_previous = __popc(members & lower_lane_mask());
#pragma unroll
        for (i32 distance = 1; distance < WARP; distance *= 2) {
            const T previous = __shfl_up_sync(ALL_LANES, value, distance);
            if (distance <= n_previous) value = operation(value, previous);
        }
        return __shfl_sync(ALL_LANES, value, members ? WARP - 1 - __clz(members) : lane_index());
    }

    __device__ __forceinline__ TargetRange compute_target_range(i32 output) const {
        const i64 ordered = get_ordered_target(fit, row_sample.row, output);
        return {reduce_node(ordered, Min()), reduce_node(ordered, Max())};
    }

    __device__ __forceinline__ void store_stats(i32 output, f64 origin) {
        const u32 target =
            members ? quantize_target(fit, row_sample.row, output, origin, scales.target) : 0;
        if (IS_CLASSIFICATION && fit.monotonic)
            positive_lanes = __ballot_sync(ALL_LANES, target == 1);
        const i64 stored = IS_CLASSIFICATION ? (i64)__match_any_sync(ALL_LANES, target)
                                             : (i64)((u64)weight * target);
        if (IS_REGRESSION) node_target_sum = reduce_node(stored, Sum());
        __syncwarp();
        scratch.stats[lane_index()] = {stored, weight};
        __syncwarp();
    }

    // Returns whether the node is impure, and so worth a search.
    __device__ __forceinline__ bool compute_statistics() {
        scales.weight = 1.0;
        if (fit.real_weights) {
            const f64 real = fit.compute_real_weight(row_sample, node.tree);
            const f64 max_weight = from_ordered(reduce_node(to_ordered(real), Max()));
            const i64 quantized =
                quantize_weight(real, compute_high_precision_scale(max_weight, node.n_rows()));
            scales.weight =
                compute_weight_scale(max_weight, node.n_rows(), reduce_node(quantized, Sum()));
        }
        weight = quantize_sample_weight(fit, row_sample, node.tree, scales.weight);
        if (!IS_REGRESSION) bit_planes.set(weight);
        bool is_impure = !IS_SUPERVISED;
        f64 value_range = first_origin = 0.0;
        for (i32 output = 0; output < fit.n_outputs; ++output) {
            if (IS_CLASSIFICATION) {
                const u32 same_class =
                    __match_any_sync(ALL_LANES, fit.label(row_sample.row, output));
                is_impure |= (members & ~same_class) != 0;
            } else {
                const TargetRange range = compute_target_range(output);
                is_impure |= range.min_value < range.max_value;
                value_range = Max()(value_range, range.value_range());
                if (output == 0) first_origin = range.origin();
            }
        }
        scales.target = compute_target_scale(value_range);
        if (!IS_SUPERVISED) {
            __syncwarp();
            scratch.stats[lane_index()] = {0, weight};
            __syncwarp();
        } else if (fit.n_outputs == 1) {
            store_stats(0, first_origin);
        }
        return is_impure;
    }

    __device__ __forceinline__ void add_regression_stats(const SearchedNode& searched,
                                                         i64 target_sum, u32 left_lanes,
                                                         ChildStats& left,
                                                         ChildStats& right) const {
        left.weight = left.weighted_target_sum = 0;
        const LaneStats* stats = scratch.stats + searched.first_lane;
        left_lanes >>= searched.first_lane;
#pragma unroll 4
        for (i32 index = 0; index < searched.n_rows; ++index, left_lanes >>= 1) {
            const LaneStats row = stats[index];
            if (left_lanes & 1) left.weight += row.weight, left.weighted_target_sum += row.target;
        }
        right.weight = searched.weight - left.weight;
        right.weighted_target_sum = target_sum - left.weighted_target_sum;
        left.proxy_score += compute_regression_term(left.weighted_target_sum, left.weight);
        right.proxy_score += compute_regression_term(right.weighted_target_sum, right.weight);
    }

    // Without a target, all rows form one class.
    __device__ __forceinline__ void add_class_stats(u32 lanes, u32 left_lanes, ChildStats& left,
                                                    ChildStats& right) const {
        i64 left_terms = 0, right_terms = 0;
        left.weight = right.weight = 0;
        while (lanes) {
            const u32 group =
                IS_CLASSIFICATION ? (u32)scratch.stats[__ffs(lanes) - 1].target & lanes : lanes;
            lanes &= ~group;
            u32 left_weight = bit_planes.sum_weights(group & left_lanes);
            u32 right_weight = bit_planes.sum_weights(group & ~left_lanes);
            for (u32 rest = group & ~bit_planes.get_lanes(); rest; rest &= rest - 1) {
                const i32 lane = __ffs(rest) - 1;
                const u32 large_weight = scratch.stats[lane].weight;
                left_weight += left_lanes >> lane & 1 ? large_weight : 0;
                right_weight += left_lanes >> lane & 1 ? 0 : large_weight;
            }
            left.weight += left_weight;
            right.weight += right_weight;
            if (!IS_CLASSIFICATION) continue;
            left_terms += compute_class_term(fit, left_weight);
            right_terms += compute_class_term(fit, right_weight);
            if (group & positive_lanes)
                left.weighted_target_sum = left_weight, right.weighted_target_sum = right_weight;
        }
        left.proxy_score += (f64)left_terms;
        right.proxy_score += (f64)right_terms;
    }

    __device__ __forceinline__ void compute_child_stats(const SearchedNode& searched,
                                                        u32 left_lanes, ChildStats& left,
                                                        ChildStats& right) {
        left = {(u32)__popc(left_lanes), 0, 0.0, 0};
        right = {searched.n_rows - left.rows, 0, 0.0, 0};
        for (i32 output = 0; output < max(fit.n_outputs, 1); ++output) {
            i64 target_sum = searched.target_sum;
            if (fit.n_outputs > 1) {
                store_stats(output, IS_REGRESSION ? compute_target_range(output).origin() : 0.0);
                if (IS_REGRESSION)
                    target_sum = __shfl_sync(ALL_LANES, node_target_sum, searched.first_lane);
            }
            if (IS_REGRESSION)
                add_regression_stats(searched, target_sum, left_lanes, left, right);
            else
                add_class_stats(searched.lanes, left_lanes, left, right);
        }
    }

    // A round searches 2 ** round_bits features, and the lanes of one feature divide its rows.
    __device__ __forceinline__ i32 get_round_bits() const {
        return Criterion::USES_GAIN_RATIO ? 5 : min(bit_length(fit.max_features - 1), 5);
    }

    // Stores the node's codes of this lane's feature, and returns their range.
    __device__ __forceinline__ CodeRange load_codes(const SearchedNode& searched, Column column,
                                                    bool is_active, u32& missing_lanes) {
        constexpr i32 LOADS = 4;  // in flight together
        const i32 round_bits = get_round_bits(), stride = WARP >> round_bits;
        CodeRange range = CodeRange::empty();
        missing_lanes = 0;
        __syncwarp();
        for (i32 first = lane_index() >> round_bits; is_active && first < searched.n_rows;
             first += LOADS * stride) {
            const i32 n_loads = ((searched.n_rows - first - 1) >> (5 - round_bits)) + 1;
            const i32 first_lane = searched.first_lane + first;
            Code codes[LOADS];
            read_codes(fit, matrix, node.tree, n_loads, codes, [&](i32 load) {
                return ElementIndex{scratch.row_samples[first_lane + load * stride].row, column};
            });
#pragma unroll
            for (i32 load = 0; load < LOADS; ++load) {
                if (load >= n_loads) break;
                const i32 slot = lane_index() & ((1 << round_bits) - 1);
                scratch.codes[(first << round_bits) + load * WARP + slot] = codes[load];
                range.add(codes[load]);
                missing_lanes |= (u32)(codes[load] == MISSING) << (first_lane + load * stride);
            }
        }
        __syncwarp();
        for (i32 distance = 1 << round_bits; distance < WARP; distance *= 2) {
            range.min_value =
                min(range.min_value, __shfl_xor_sync(ALL_LANES, range.min_value, distance));
            range.max_value =
                max(range.max_value, __shfl_xor_sync(ALL_LANES, range.max_value, distance));
            missing_lanes |= __shfl_xor_sync(ALL_LANES, missing_lanes, distance);
        }
        range.has_missing = missing_lanes != 0;
        return range;
    }

    // Raises `best` by this lane's thresholds of one feature, whose codes have been loaded.
    __device__ __forceinline__ void evaluate_thresholds(const SearchedNode& searched, Column column,
                                                        i32 candidate_index, const CodeRange& range,
                                                        u32 missing_lanes, bool is_active,
                                                        RankedSplit& best) {
        const i32 round_bits = get_round_bits(), stride = WARP >> round_bits;
        const Code* codes = scratch.codes + (lane_index() & ((1 << round_bits) - 1));
        RandomThreshold threshold = {0.0, MISSING, 0};
        if (fit.random_thresholds && is_active) {
            threshold =
                sample_threshold(fit, matrix, column, searched.rng_key, candidate_index, range);
        }
        SplitConstraints constraints = searched.constraints;
        constraints.direction = fit.direction(column.feature);
        const i32 n_directions = __any_sync(ALL_LANES, missing_lanes) ? 2 : 1;
#pragma unroll 1
        for (i32 first = 0; first < (fit.random_thresholds ? 1 : searched.n_rows);
             first += stride) {
            if (!fit.random_thresholds) {
                const i32 row_index = first + (lane_index() >> round_bits);
                const bool has_row = is_active && row_index < searched.n_rows;
                threshold.last_left = has_row ? codes[row_index << round_bits] : MISSING;
            }
            u32 left_lanes = 0;
            if (threshold.last_left != MISSING) {
#pragma unroll 4
                for (i32 index = searched.n_rows - 1; index >= 0; --index) {
                    left_lanes += left_lanes + (codes[index << round_bits] <= threshold.last_left);
                }
            }
            left_lanes <<= searched.first_lane;
#pragma unroll 1
            for (i32 missing_left = 0; missing_left < n_directions; ++missing_left) {
                const bool is_tried =
                    missing_lanes ? !fit.random_missing || missing_left == threshold.missing_left
                                  : missing_left == 0;
                const u32 tried =
                    is_tried && left_lanes ? left_lanes | (missing_left ? missing_lanes : 0) : 0;
                ChildStats left, right;
                compute_child_stats(searched, tried, left, right);
                f64 midpoint = 0.0;
                const f64 score = evaluate_split(fit, left, right, constraints, midpoint);
                if (!(score >= best.split.priority)) continue;
                const i64 order = (i64)candidate_index * (4 * WARP) +
                                  (missing_left * 2 * WARP + __popc(left_lanes));
                if (score == best.split.priority && order >= best.order) continue;
                best = {{score, 0.0, midpoint, threshold.threshold, threshold.last_left,
                         column.feature, candidate_index,
                         missing_lanes ? missing_left : NO_MISSING_VALUES, left.weight,
                         left.weight + right.weight},
                        order};
            }
        }
    }

    // Returns this lane's best candidate. Gain ratio takes a first pass for the features' mean
    // gain.
    __device__ __forceinline__ RankedSplit search_features(const SearchedNode& searched,
                                                           f64 unsplit) {
        const i32 round_size = 1 << get_round_bits();
        RankedSplit best = {FeatureSplit::none(), 0};
        i32 n_gains = 0;
        i64 total_gain = 0;
#pragma unroll 1
        for (i32 pass = !Criterion::USES_GAIN_RATIO; pass < 2; ++pass) {
            // Past max_features, only the first nonconstant feature is searched.
            u32 nonconstant_lanes = 0;
            for (i32 first = 0;
                 first < (nonconstant_lanes ? fit.max_features : fit.features_per_tree);) {
                const bool is_extra = first >= fit.max_features;
                const i32 limit = is_extra ? fit.features_per_tree : fit.max_features;
                const i32 count = min(round_size, limit - first),
                          slot = lane_index() & (round_size - 1);
                const i32 candidate_index = first + min(slot, count - 1);
                first += count;
                const Column column =
                    sample_column(fit, searched.rng_key, node.tree, candidate_index);
                u32 missing_lanes;
                const CodeRange range = load_codes(searched, column, slot < count, missing_lanes);
                const u32 active_lanes = __ballot_sync(ALL_LANES, range.is_nonconstant());
                if (!active_lanes) continue;
                nonconstant_lanes |= active_lanes;
                const bool is_active =
                    is_extra ? slot == __ffs(active_lanes) - 1 : range.is_nonconstant();
                RankedSplit feature_best = {FeatureSplit::none(), 0};
                evaluate_thresholds(searched, column, candidate_index, range, missing_lanes,
                                    is_active, Criterion::USES_GAIN_RATIO ? feature_best : best);
                FeatureSplit& candidate = feature_best.split;
                if (!Criterion::USES_GAIN_RATIO || !candidate.exists()) continue;
                candidate.gain = candidate.priority - unsplit;
                const i64 gain = quantize_gain(candidate.gain, candidate.weight, fit.n_outputs);
                if (pass == 0) total_gain += gain, ++n_gains;
                if (pass == 0 || gain * n_gains < total_gain) continue;
                candidate.priority = compute_gain_ratio(fit, candidate.gain, candidate.left_weight,
                                                        candidate.weight);
                if (candidate.priority > best.split.priority) best = feature_best;
            }
            if (pass == 0)
                total_gain = warp_reduce(total_gain, Sum()), n_gains = warp_reduce(n_gains, Sum());
        }
        return best;
    }

    // Returns the best split of this lane's node.
    __device__ __forceinline__ FeatureSplit find_best_split() {
        const u32 node_weight_sum = IS_REGRESSION ? reduce_node(weight, Sum()) : 0;
        FeatureSplit result = FeatureSplit::none();
        for (u32 pending = __ballot_sync(ALL_LANES, members); pending;) {
            SearchedNode searched = {members,
                                     __ffs(pending) - 1,
                                     0,
                                     node.rng_key,
                                     node_weight_sum,
                                     node_target_sum,
                                     make_constraints(fit, node, 0, first_origin, scales)};
            const i32 source = searched.first_lane;
            SplitConstraints& constraints = searched.constraints;
            broadcast(source, searched.lanes, searched.rng_key);
            if (IS_REGRESSION) broadcast(source, searched.weight, searched.target_sum);
            if (fit.min_weight_fraction > 0.0) broadcast(source, constraints.min_weight);
            if (fit.monotonic) {
                broadcast(source, constraints.origin, constraints.target_scale, constraints.lower,
                          constraints.upper);
            }
            searched.n_rows = __popc(searched.lanes);
            pending &= ~searched.lanes;
            f64 unsplit = 0.0;
            if (needs_gain(fit)) {
                ChildStats all, none;
                compute_child_stats(searched, searched.lanes, all, none);
                unsplit = Criterion::compute_unsplit_score(fit, all);
            }
            RankedSplit ranked = search_features(searched, unsplit);
            FeatureSplit& best = ranked.split;
            if (!Criterion::USES_GAIN_RATIO) best.gain = best.priority - unsplit;
            const i64 score = to_ordered(best.priority), max_score = warp_reduce(score, Max());
            const i64 order = score == max_score ? ranked.order : MISSING_64;
            const i32 winner =
                __ffs(__ballot_sync(ALL_LANES, order == warp_reduce(order, Min()))) - 1;
            best.priority = from_ordered(max_score);
            broadcast(winner, best.last_left, best.feature, best.missing_left);
            if (fit.random_thresholds) broadcast(winner, best.threshold);
            if (fit.monotonic) broadcast(winner, best.midpoint);
            if (fit.min_decrease > 0.0) broadcast(winner, best.gain);
            if (members == searched.lanes) result = best;
        }
        return result;
    }

    // Records the node's split, and moves its rows so that each child is a run of lanes.
    __device__ __forceinline__ void apply_split(const Batch& batch, const FeatureSplit& best) {
        const Column column = get_column(fit, best.feature);
        const Code code = members ? read_code(fit, matrix, column, node.tree, row_sample.row) : 0;
        const bool is_left = best.sends_left(code);
        const u32 left_lanes = __ballot_sync(ALL_LANES, is_left) & members;
        const Code min_right_code =
            fit.random_thresholds ? 0 : reduce_node(is_left ? MISSING : code, Min());
        const PartitionCursor cursor = {best.last_left, min_right_code, __popc(left_lanes),
                                        __popc(members & ~left_lanes)};
        const i32 first_lane = __ffs(members) - 1, boundary = first_lane + cursor.n_left;
        const i32 destination = is_left
                                    ? first_lane + __popc(left_lanes & lower_lane_mask())
                                    : boundary + __popc(members & ~left_lanes & lower_lane_mask());
        __syncwarp();
        if (members) scratch.row_samples[destination] = row_sample;
        __syncwarp();
        if (!members) return;
        row_sample = scratch.row_samples[lane_index()];
        if (lane_index() == first_lane) record_split(fit, matrix, batch, node, best, cursor);
        const bool is_left_lane = lane_index() < boundary;
        node = node.make_child(is_left_lane, node.start + cursor.n_left,
                               fit.direction(best.feature), best.midpoint);
        members &= is_left_lane ? (1u << boundary) - 1 : ALL_LANES << boundary;
    }
};

// A warp per node.
extern "C" __global__ void __launch_bounds__(SMALL_WARPS* WARP, GENERAL_VARIANT ? 3 : 4)
    grow_small_subtrees(FitInputs fit, EncodedMatrix matrix, Batch batch, const Node* nodes,
                        const i32* n_nodes) {
    specialize_params(fit);
    __shared__ WarpScratch scratch[SMALL_WARPS];
    const i64 index = global_thread_index() / WARP;
    if (index >= *n_nodes) return;
    const Node root = nodes[index];
    const bool has_row = lane_index() < root.n_rows();
    RowSample* const row_sample =
        batch.row_samples(root.depth) + root.start + (has_row ? lane_index() : 0);
    Lane lane = {fit,         matrix, scratch[warp_index()],
                 *row_sample, root,   has_row ? ALL_LANES >> (WARP - root.n_rows()) : 0,
                 {1.0, 1.0},  0.0,    0,
                 0,           0,      {}};
    lane.scratch.row_samples[lane_index()] = lane.row_sample;
    const auto finish_if = [&](bool is_leaf) {
        if (!is_leaf || !lane.members) return;
        if (!(lane.members & lower_lane_mask())) make_leaf(batch, lane.node, root.depth);
        lane.members = 0;
    };
    while (__any_sync(ALL_LANES, lane.members)) {
        finish_if(!lane.compute_statistics());
        const FeatureSplit best = lane.find_best_split();
        finish_if(!best.exists() ||
                  !satisfies_min_decrease(fit, root.tree, best.gain, lane.scales));
        lane.apply_split(batch, best);
        finish_if(!lane.node.may_split(fit));
    }
    if (has_row) *row_sample = lane.row_sample;
}

// One thread per tree: enqueues the root node.
extern "C" __global__ void init_root_nodes(FitInputs fit, Batch batch, Queues queues,
                                           const i32* tree_start, i32 n_trees) {
    if (global_thread_index() >= n_trees) return;
    const i32 tree = (i32)global_thread_index();
    const f64 infinity = from_ordered(INFINITY_64);
    enqueue(fit, batch, queues,
            {mix(derive_tree_key(fit.seed, fit.first_tree + tree), ROOT), -infinity, infinity,
             tree_start[tree], tree_start[tree + 1], tree, 0, 0});
}
