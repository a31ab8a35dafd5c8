// Node numbering and leaf statistics of a grown batch. The counterpart of backends/cpu/leaves.py.
#include "binary_search.cuh"
#include "statistics.cuh"

constexpr i32 LEAF_THREADS = 128;
constexpr i32 MIN_RESIDENT_BLOCKS = IS_BLACKWELL ? 4 : 6;  // more would spill registers

struct Splits {
    i32* feature;
    f64* threshold;
    u8* flags;
    i32* children;
};

struct Leaves {
    i32* leaf_rows;
    f64* leaf_weight;
    f64* leaf_impurity;
    i32* leaf_value;
    i32* first_position;    // n_leaves + 1 elements
    const i32* leaf_start;  // of each tree
    i32* large_leaves;      // a count, then the leaves with more than EXACT_ROWS rows
    i32 n_leaves;
    i32 n_trees;
};

// One thread per position, and one for the end of the last tree, which counts as a leaf's start.
extern "C" __global__ void mark_leaf_starts(Batch batch, i32 n_positions, u8* is_leaf_start) {
    const i64 position = global_thread_index();
    if (position > n_positions) return;
    if (position == n_positions) batch.starts_leaf[position] = 1;
    is_leaf_start[position] = batch.starts_leaf[position] > 0;
}

// One thread per element of `tree_start`. `inclusive_prefix_sum` is the scan of `is_leaf_start`.
extern "C" __global__ void find_first_leaves(const i32* tree_start, i32 n_trees,
                                             const i32* inclusive_prefix_sum, i32* leaf_start) {
    const i64 tree = global_thread_index();
    if (tree <= n_trees) leaf_start[tree] = inclusive_prefix_sum[tree_start[tree]] - 1;
}

// One thread per position. `inclusive_prefix_sum` is the scan of `is_leaf_start`.
extern "C" __global__ void number_nodes(Batch batch, const i32* inclusive_prefix_sum,
                                        i32 n_positions, Splits out, Leaves leaves) {
    if (global_thread_index() > n_positions || !batch.starts_leaf[global_thread_index()]) return;
    const i32 position = (i32)global_thread_index(), boundary = inclusive_prefix_sum[position] - 1;
    leaves.first_position[boundary] = position;
    const i32 tree = find_last_at_most(leaves.leaf_start, leaves.n_trees + 1, boundary);
    const i32 base = leaves.leaf_start[tree];
    if (boundary == base) return;  // a tree starts here, not a right child
    const Split split = batch.splits[position];
    const i32 first = inclusive_prefix_sum[split.start] - 1,
              stop = inclusive_prefix_sum[split.end] - 1;
    const i32 preorder = first - base + split.left_turns, index = base - tree + preorder;
    out.feature[index] = split.feature;
    out.threshold[index] = split.threshold;
    out.flags[index] = split.flags;
    out.children[2 * (i64)index] = boundary - first > 1 ? preorder + 1 : ~(first - base);
    out.children[2 * (i64)index + 1] =
        stop - boundary > 1 ? preorder + boundary - first : ~(boundary - base);
}

// The threads that process one leaf: a single thread, or the whole block for a large leaf.
template <bool IS_BLOCK> struct ThreadGroup {
    __device__ __forceinline__ i32 rank() const { return IS_BLOCK ? threadIdx.x : 0; }
    __device__ __forceinline__ i32 size() const { return IS_BLOCK ? blockDim.x : 1; }
    __device__ __forceinline__ void sync() const {
        if (IS_BLOCK) __syncthreads();
    }
    // Reduces `term(row_sample)` over the leaf's rows. Every thread of the group receives the
    // result.
    template <class Operation, class Term>
    __device__ __forceinline__ i64 reduce_rows(const RowSample* row_samples, i32 n_rows, i64 result,
                                               Operation operation, Term term) const {
        for (i32 index = rank(); index < n_rows; index += size()) {
            result = operation(result, (i64)term(row_samples[index]));
        }
        if (!IS_BLOCK) return result;
        __shared__ i64 warp_results[LEAF_THREADS / WARP];
        result = warp_reduce(result, operation);
        __syncthreads();
        if (lane_index() == 0) warp_results[warp_index()] = result;
        __syncthreads();
        result = warp_results[0];
        for (i32 warp = 1; warp < warps_per_block(); ++warp)
            result = operation(result, warp_results[warp]);
        return result;
    }
};

template <bool IS_BLOCK> struct Leaf {
    const FitInputs& fit;
    ThreadGroup<IS_BLOCK> group;
    i32 index;
    i32 start;
    i32 n_rows;
    const RowSample* row_samples;
    i32 tree = 0;
    f64 scale = 0.0;
    i64 total = 0;

    __device__ __forceinline__ Leaf(const FitInputs& fit, const Batch& batch, const Leaves& leaves,
                                    i32 index)
        : fit(fit), index(index), start(leaves.first_position[index]),
          n_rows(leaves.first_position[index + 1] - start),
          row_samples(batch.row_samples(batch.starts_leaf[start] - 1) + start) {}

    template <class Operation, class Term>
    __device__ __forceinline__ i64 reduce_rows(i64 identity, Operation operation, Term term) const {
        return group.reduce_rows(row_samples, n_rows, identity, operation, term);
    }

    // Sets `leaf_value` to ~class for a pure leaf, which stores no proportions, and otherwise to 0.
    __device__ __forceinline__ void mark_if_pure(const Leaves& leaves) const {
        i32 value = 0;
        if (IS_CLASSIFICATION && fit.sparse_leaves) {
            const i32 label = fit.labels[row_samples[0].row];
            const auto differs = [&](RowSample row_sample) {
                return fit.labels[row_sample.row] != label;
            };
            value = reduce_rows(0, Max(), differs) ? 0 : ~label;
        }
        if (group.rank() == 0) leaves.leaf_value[index] = value;
    }

    __device__ __forceinline__ i64 get_weight(RowSample row_sample) const {
        return fit.real_weights ? quantize_weight(fit.compute_real_weight(row_sample, tree), scale)
                                : row_sample.count * (i64)scale;
    }

    __device__ __forceinline__ void quantize_leaf_weights(const Leaves& leaves) {
        if (!fit.real_weights) {
            total = reduce_rows(0, Sum(), [](RowSample row_sample) { return row_sample.count; });
            scale = compute_high_precision_scale((f64)total, 1);
            total *= (i64)scale;
            return;
        }
        tree = find_last_at_most(leaves.leaf_start, leaves.n_trees + 1, index);
        const auto get_ordered = [&](RowSample row_sample) {
            return to_ordered(fit.compute_real_weight(row_sample, tree));
        };
        scale =
            compute_high_precision_scale(from_ordered(reduce_rows(0, Max(), get_ordered)), n_rows);
        total = reduce_rows(0, Sum(), [&](RowSample row_sample) { return get_weight(row_sample); });
    }

    // Sums the class weights in `proportions`, then normalizes them in place. Returns the impurity
    // to the thread of rank 0.
    template <class C>
    __device__ __forceinline__ f64 compute_class_proportions(u64* proportions) const {
        for (i32 label = group.rank(); label < fit.value_count; label += group.size())
            proportions[label] = 0;
        group.sync();
        for (i32 row = group.rank(); row < n_rows; row += group.size()) {
            for (i32 output = 0; output < fit.n_outputs; ++output) {
                u64* const sum = proportions + fit.label(row_samples[row].row, output);
                if (IS_BLOCK) atomicAdd(sum, (u64)get_weight(row_samples[row]));
                if (!IS_BLOCK) *sum += get_weight(row_samples[row]);
            }
        }
        group.sync();
        f64 impurity = 0.0;
        for (i32 label = 0; group.rank() == 0 && label < fit.value_count; ++label) {
            if (proportions[label] == 0) continue;
            const f64 proportion = (f64)(i64)proportions[label] / (f64)total;
            proportions[label] = __double_as_longlong(proportion);
            impurity += C::compute_class_impurity(proportion);
        }
        return impurity;
    }

    // Returns the weighted mean of `term(target)`, which must be in [-1, 1].
    template <class Term>
    __device__ __forceinline__ f64 compute_weighted_mean(i32 output, Term term) const {
        const auto weighted_term = [&](RowSample row_sample) {
            return __double2ll_rn((f64)get_weight(row_sample) *
                                  term(fit.regression_target(row_sample.row, output)));
        };
        return (f64)reduce_rows(0, Sum(), weighted_term) / (f64)total;
    }

    template <class C> __device__ __forceinline__ f64 compute_means(u64* out) const {
        f64 impurity = 0.0;
        for (i32 output = 0; output < fit.n_outputs; ++output) {
            const auto get_ordered = [&](RowSample row_sample) {
                return to_ordered(fit.regression_target(row_sample.row, output));
            };
            const f64 min_value = from_ordered(reduce_rows(MISSING_64, Min(), get_ordered));
            const f64 max_value = from_ordered(reduce_rows(-MISSING_64, Max(), get_ordered));
            f64 mean = min_value;
            if (min_value < max_value) {
                const i32 exponent = exponent_above(max_value - min_value);
                const auto offset = [&](f64 target) {
                    return (target - min_value) * power_of_two(-exponent);
                };
                mean = min_value + compute_weighted_mean(output, offset) * power_of_two(exponent);
                const i32 loss_exponent = C::compute_loss_exponent(min_value, max_value);
                const f64 unit = power_of_two(loss_exponent),
                          inverse_unit = power_of_two(-loss_exponent);
                const f64 loss = compute_weighted_mean(output, [&](f64 target) {
                    return C::compute_scaled_loss(target, mean, inverse_unit);
                });
                impurity += C::to_impurity(Max()(loss, 0.0), unit);
            }
            if (group.rank() == 0) out[output] = __double_as_longlong(mean);
        }
        return impurity;
    }

    // `values` receives the bits of doubles. `inclusive_prefix_sum` is the scan of `leaf_value >=
    // 0`.
    __device__ __forceinline__ void
    compute_statistics(const Leaves& leaves, const i32* inclusive_prefix_sum, u64* values) {
        const bool is_pure = leaves.leaf_value[index] < 0;
        quantize_leaf_weights(leaves);
        u64* const value = values + (i64)max(inclusive_prefix_sum[index] - 1, 0) * fit.value_count;
        f64 impurity = 0.0;
        if constexpr (IS_CLASSIFICATION) {
            if (!is_pure)
                impurity = compute_class_proportions<Criterion>(value) / (f64)fit.n_outputs;
        } else if constexpr (IS_REGRESSION) {
            impurity = compute_means<Criterion>(value) / (f64)fit.n_outputs;
        }
        if (group.rank() != 0) return;
        leaves.leaf_rows[index] = n_rows;
        leaves.leaf_weight[index] = (f64)total / scale;
        leaves.leaf_impurity[index] = impurity;
        if (!is_pure) leaves.leaf_value[index] = inclusive_prefix_sum[index] - 1;
        if (!IS_SUPERVISED) value[0] = 0;
    }
};

// One thread per leaf. Appends large leaves to `large_leaves` for the next kernel.
extern "C" __global__ void __launch_bounds__(LEAF_THREADS)
    mark_pure_small_leaves(FitInputs fit, Batch batch, Leaves leaves) {
    if (global_thread_index() >= leaves.n_leaves) return;
    const Leaf<false> leaf(fit, batch, leaves, (i32)global_thread_index());
    if (leaf.n_rows <= EXACT_ROWS) {
        leaf.mark_if_pure(leaves);
    } else {
        leaves.large_leaves[1 + atomicAdd(leaves.large_leaves, 1)] = leaf.index;
    }
}

extern "C" __global__ void __launch_bounds__(LEAF_THREADS)
    mark_pure_large_leaves(FitInputs fit, Batch batch, Leaves leaves) {
    for (i32 item = blockIdx.x; item < leaves.large_leaves[0]; item += gridDim.x) {
        Leaf<true>(fit, batch, leaves, leaves.large_leaves[1 + item]).mark_if_pure(leaves);
    }
}

extern "C" __global__ void __launch_bounds__(LEAF_THREADS, MIN_RESIDENT_BLOCKS)
    compute_leaf_statistics_per_thread(FitInputs fit, Batch batch, Leaves leaves,
                                       const i32* inclusive_prefix_sum, u64* values) {
    if (global_thread_index() >= leaves.n_leaves) return;
    Leaf<false> leaf(fit, batch, leaves, (i32)global_thread_index());
    if (leaf.n_rows <= EXACT_ROWS) leaf.compute_statistics(leaves, inclusive_prefix_sum, values);
}

extern "C" __global__ void __launch_bounds__(LEAF_THREADS, MIN_RESIDENT_BLOCKS)
    compute_leaf_statistics_per_block(FitInputs fit, Batch batch, Leaves leaves,
                                      const i32* inclusive_prefix_sum, u64* values) {
    for (i32 item = blockIdx.x; item < leaves.large_leaves[0]; item += gridDim.x) {
        Leaf<true> leaf(fit, batch, leaves, leaves.large_leaves[1 + item]);
        leaf.compute_statistics(leaves, inclusive_prefix_sum, values);
    }
}

// One thread per weight: fills the lookup table of `compute_entropy_term`.
extern "C" __global__ void fill_entropy_terms(i64* terms, i32 n_terms) {
    const i64 weight = global_thread_index();
    if (weight < n_terms) terms[weight] = evaluate_entropy_series((u32)weight);
}
