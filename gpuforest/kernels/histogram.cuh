// Building one feature's histogram and scanning it for the best split. The counterpart of
// backends/cpu/histogram.py.
#include "binning.cuh"
#include "constraints.cuh"

// A histogram's components have 32-bit counters, since only those atomic adds are native in shared
// memory. Classification has one component per class. Regression has one for the weights and two
// limbs per output. If min_rows_leaf > 1, a last component counts rows. Mirrored in
// backends/cuda/launch_config.py.
__device__ __forceinline__ i32 count_components(const FitInputs& fit) {
    return (IS_CLASSIFICATION ? fit.value_count : 1 + 2 * fit.n_outputs) + (fit.min_rows_leaf > 1);
}

// Unsupervised random splits without leaf constraints need no statistics.
__device__ __forceinline__ bool needs_histogram(const FitInputs& fit) {
    return IS_SUPERVISED || fit.min_rows_leaf > 1 || fit.min_weight_fraction > 0.0;
}

struct Histogram {
    u32* counters;
    i32 n_counters;

    __device__ __forceinline__ u32& at(i32 component, i32 counter) const {
        return counters[component * n_counters + counter];
    }
    __device__ __forceinline__ u64 weighted_target_sum(i32 output, i32 counter) const {
        return (u64)at(2 + 2 * output, counter) << 32 | at(1 + 2 * output, counter);
    }
    __device__ __forceinline__ void add_weighted_target(i32 output, i32 counter,
                                                        u64 weighted_target) const {
        const u32 low = (u32)weighted_target;
        const u32 carry = atomicAdd(&at(1 + 2 * output, counter), low) + low < low;
        const u32 high = (u32)(weighted_target >> 32) + carry;
        if (high) atomicAdd(&at(2 + 2 * output, counter), high);
    }
    __device__ __forceinline__ bool is_limb(const FitInputs& fit, i32 component) const {
        return IS_REGRESSION && component > 0 && component <= 2 * fit.n_outputs;
    }
};

// A row with its quantized weight and first target.
struct WeightedSample {
    i32 row;
    u32 weight;
    u32 first_target;
};

__device__ __forceinline__ WeightedSample make_weighted_sample(const FitInputs& fit,
                                                               RowSample row_sample, i32 tree,
                                                               f64 first_origin, Scales scales) {
    return {row_sample.row, quantize_sample_weight(fit, row_sample, tree, scales.weight),
            quantize_target(fit, row_sample.row, 0, first_origin, scales.target)};
}

__device__ __forceinline__ void add_sample(const FitInputs& fit, Histogram histogram, i32 counter,
                                           WeightedSample sample, const TargetRange* ranges,
                                           f64 target_scale) {
    atomicAdd(&histogram.at(IS_CLASSIFICATION ? sample.first_target : 0, counter), sample.weight);
    if (IS_REGRESSION)
        histogram.add_weighted_target(0, counter, (u64)sample.weight * sample.first_target);
#pragma unroll 1
    for (i32 output = 1; output < fit.n_outputs; ++output) {
        const u32 target =
            quantize_target(fit, sample.row, output, ranges[output].origin(), target_scale);
        if (IS_CLASSIFICATION) atomicAdd(&histogram.at(target, counter), sample.weight);
        if (IS_REGRESSION)
            histogram.add_weighted_target(output, counter, (u64)sample.weight * target);
    }
    if (fit.min_rows_leaf > 1) atomicAdd(&histogram.at(count_components(fit) - 1, counter), 1u);
}

// Block-wide: adds a tile's histogram to the node's.
__device__ __forceinline__ void merge_histogram(const FitInputs& fit, Histogram tile,
                                                Histogram node) {
    for (i32 index = threadIdx.x; index < count_components(fit) * tile.n_counters;
         index += blockDim.x) {
        const i32 component = IS_REGRESSION ? index / tile.n_counters : 0;
        if (!tile.is_limb(fit, component)) {
            if (tile.counters[index]) atomicAdd(node.counters + index, tile.counters[index]);
        } else if (component & 1) {
            const i32 counter = index - component * tile.n_counters;
            const u64 weighted_target = tile.weighted_target_sum(component / 2, counter);
            if (weighted_target) node.add_weighted_target(component / 2, counter, weighted_target);
        }
    }
}

// Warp-wide: replaces `n_counters` values by their inclusive prefix sums. Each lane sums a run of
// counters, so one warp scan suffices. The runs have an odd length, which avoids bank conflicts.
template <class Read, class Write>
__device__ __forceinline__ void accumulate_counters(i32 n_counters, Read read, Write write) {
    const i32 run_length = (n_counters + WARP - 1) / WARP | 1;
    const i32 first = lane_index() * run_length, stop = min(first + run_length, n_counters);
    decltype(read(0)) run_total = 0;
#pragma unroll 1
    for (i32 counter = first; counter < stop; ++counter) run_total += read(counter);
    if (!__any_sync(ALL_LANES, run_total != 0)) return;  // such as an absent class
    auto sum = warp_inclusive_scan(run_total) - run_total;
#pragma unroll 1
    for (i32 counter = first; counter < stop; ++counter) write(counter, sum += read(counter));
}

// Warp-wide: replaces each component by its inclusive prefix sum.
__device__ __forceinline__ void accumulate_histogram(const FitInputs& fit, Histogram histogram) {
    for (i32 component = 0; component < count_components(fit); ++component) {
        if (!histogram.is_limb(fit, component)) {
            accumulate_counters(
                histogram.n_counters, [&](i32 counter) { return histogram.at(component, counter); },
                [&](i32 counter, u32 sum) { histogram.at(component, counter) = sum; });
            continue;
        }
        accumulate_counters(
            histogram.n_counters,
            [&](i32 counter) { return histogram.weighted_target_sum(component / 2, counter); },
            [&](i32 counter, u64 sum) {
                histogram.at(component, counter) = (u32)sum;
                histogram.at(component + 1, counter) = (u32)(sum >> 32);
            });
        ++component;
    }
    __syncwarp();
}

// Computes both children of the split after `counter` in an accumulated histogram. The counters
// after `last_present` (the missing values) go left; pass the last counter to send them right.
__device__ __forceinline__ void compute_child_stats(const FitInputs& fit, Histogram histogram,
                                                    i32 counter, i32 last_present, ChildStats& left,
                                                    ChildStats& right) {
    const i32 last = histogram.n_counters - 1;
    const auto sum_right = [&](i32 component) {
        return histogram.at(component, last_present) - histogram.at(component, counter);
    };
    left = right = {0, 0, 0.0, 0};
    if (!IS_CLASSIFICATION) {
        right.weight = sum_right(0);
        left.weight = histogram.at(0, last) - right.weight;
    }
    for (i32 output = 0; output < fit.n_outputs; ++output) {
        if (IS_CLASSIFICATION) {
            const i32 first = output ? fit.class_start[output] : 0;
            const i32 stop = fit.n_outputs > 1 ? fit.class_start[output + 1] : fit.value_count;
            i64 left_terms = 0, right_terms = 0;
            left.weight = right.weight = 0;
            for (i32 label = first; label < stop; ++label) {
                const u32 total = histogram.at(label, last);
                if (total == 0) continue;
                const u32 right_weight = sum_right(label), left_weight = total - right_weight;
                left.weight += left_weight;
                right.weight += right_weight;
                left_terms += compute_class_term(fit, left_weight);
                right_terms += compute_class_term(fit, right_weight);
                if (label == 1)
                    left.weighted_target_sum = left_weight,
                    right.weighted_target_sum = right_weight;
            }
            left.proxy_score += (f64)left_terms;
            right.proxy_score += (f64)right_terms;
        } else {
            right.weighted_target_sum = histogram.weighted_target_sum(output, last_present) -
                                        histogram.weighted_target_sum(output, counter);
            left.weighted_target_sum =
                histogram.weighted_target_sum(output, last) - right.weighted_target_sum;
            left.proxy_score += compute_regression_term(left.weighted_target_sum, left.weight);
            right.proxy_score += compute_regression_term(right.weighted_target_sum, right.weight);
        }
    }
    left.rows = left.weight;  // any positive value suffices unless rows are counted
    right.rows = right.weight;
    if (fit.min_rows_leaf > 1) {
        right.rows = sum_right(count_components(fit) - 1);
        left.rows = histogram.at(count_components(fit) - 1, last) - right.rows;
    }
}

constexpr i32 NO_MISSING_VALUES = 2;  // a value of `missing_left`: the node has no NaN

// The best split of one candidate feature.
struct FeatureSplit {
    f64 priority;  // the score, or later the gain ratio; NO_SCORE if there is no split
    f64 gain;      // only if needs_gain
    f64 midpoint;
    f64 threshold;  // only for random thresholds
    CODE last_left;
    i32 feature;
    i32 candidate_index;
    i32 missing_left;
    u32 left_weight;
    u32 weight;

    __device__ __forceinline__ static FeatureSplit none() {
        return {NO_SCORE, 0.0, 0.0, 0.0, 0, 0, 0, 0, 0, 0};
    }
    __device__ __forceinline__ bool exists() const { return priority > NO_SCORE; }
    // A fallback feature, used because all candidates were constant, takes the slot of candidate 0.
    __device__ __forceinline__ i32 slot(const FitInputs& fit) const {
        return candidate_index < fit.max_features ? candidate_index : 0;
    }
    __device__ __forceinline__ bool sends_left(Code code) const {
        return code == MISSING ? missing_left == 1 : code <= last_left;
    }
};

// Warp-wide: returns the first best split of an accumulated histogram to every lane.
__device__ __forceinline__ FeatureSplit scan_histogram(const FitInputs& fit,
                                                       const BinMapper& bin_mapper,
                                                       Histogram histogram,
                                                       const SplitConstraints& constraints) {
    const bool has_missing = bin_mapper.range.has_missing,
               is_missing_random = fit.random_missing && has_missing;
    const i32 first_direction = is_missing_random ? bin_mapper.random_threshold.missing_left : 0;
    const i32 last_direction = is_missing_random ? first_direction : has_missing;
    const i32 n_thresholds = fit.random_thresholds ? 1 : bin_mapper.n_bins - 1 + has_missing;
    const i32 last = histogram.n_counters - 1;
    FeatureSplit best = FeatureSplit::none();
    i32 best_index = first_direction * n_thresholds;  // the lowest index wins a tie
    ChildStats left, right;
    if (!needs_histogram(fit)) {
        best.priority = 0.0;
    } else {
        for (i32 split_index = best_index + lane_index();
             split_index < (last_direction + 1) * n_thresholds; split_index += WARP) {
            const bool missing_left = split_index >= n_thresholds;
            const i32 bin = missing_left ? split_index - n_thresholds : split_index;
            const i32 last_present =
                missing_left ? (bin_mapper.n_bins << bin_mapper.spread_bits) - 1 : last;
            compute_child_stats(fit, histogram, ((bin + 1) << bin_mapper.spread_bits) - 1,
                                last_present, left, right);
            f64 midpoint = 0.0;
            const f64 score = evaluate_split(fit, left, right, constraints, midpoint);
            if (score > best.priority) {
                best.priority = score;
                best.midpoint = midpoint;
                best.left_weight = left.weight;
                best_index = split_index;
            }
        }
        const i64 lane_priority = to_ordered(best.priority),
                  best_priority = warp_reduce(lane_priority, Max());
        best_index = warp_reduce(lane_priority == best_priority ? best_index : MISSING_32, Min());
        const i32 best_lane = (best_index - first_direction * n_thresholds) % WARP;
        best.priority = from_ordered(best_priority);
        if (fit.monotonic) best.midpoint = __shfl_sync(ALL_LANES, best.midpoint, best_lane);
        if (needs_gain(fit)) {
            best.left_weight = __shfl_sync(ALL_LANES, best.left_weight, best_lane);
            compute_child_stats(fit, histogram, last, last, left, right);
            best.weight = left.weight;
            best.gain = best.priority - Criterion::compute_unsplit_score(fit, left);
        }
    }
    best.threshold = bin_mapper.random_threshold.threshold;
    best.last_left = bin_mapper.get_last_code(
        fit, best_index >= n_thresholds ? best_index - n_thresholds : best_index);
    best.feature = bin_mapper.column.feature;
    best.candidate_index = bin_mapper.candidate_index;
    best.missing_left = has_missing ? best_index >= n_thresholds : NO_MISSING_VALUES;
    return best;
}
