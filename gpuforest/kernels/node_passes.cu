// Statistics, importances, path lengths and monotonic bounds of grown trees. The counterpart of
// model/nodes.py and backends/cpu/node_passes.py.
#include "levels.cuh"
#include "logarithm.cuh"

constexpr i32 SQUARED_DISTANCE = 1, LOG_RATIO = 2;

// Fills `levels` by breadth-first search.
extern "C" __global__ void __launch_bounds__(LEVEL_THREADS) order_levels(Levels levels) {
    __shared__ i32 queue_size;
    const Tree tree = get_tree(levels);
    i32* queue = levels.order + tree.first_split;
    if (threadIdx.x == 0) {
        queue_size = tree.n_splits > 0;
        if (tree.n_splits > 0) queue[0] = 0;
    }
    for (i32 depth = 0, first = 0;; depth++) {
        __syncthreads();
        const i32 stop = queue_size;
        __syncthreads();
        if (threadIdx.x == 0) {
            levels.level_start[tree.first_leaf + depth] = first;
            levels.level_count[blockIdx.x] = depth;
        }
        if (first == stop) return;
        for (i64 index = (i64)first + threadIdx.x; index < stop; index += blockDim.x) {
            const i32 left = tree.get_child(queue[index], 0);
            const i32 right = tree.get_child(queue[index], 1);
            i32 position = atomicAdd(&queue_size, (left >= 0) + (right >= 0));
            if (left >= 0) queue[position++] = left;
            if (right >= 0) queue[position] = right;
        }
        first = stop;
    }
}

struct StatisticsInputs {
    const i32* leaf_rows;
    const f64* leaf_weight;
    const f64* leaf_impurity;
    const i32* leaf_value;
    const i32* value_prefix_sum;  // the inclusive scan of `leaf_value >= 0`
    const f64* values;
    const f64* split_impurity;  // null unless the forest stores it
    const i32* split_row;       // each split's row in `SplitStatistics::values`, or -1; may be null
    i32 value_count;
    i32 gain_formula;
    f64 gain_scale;
};

struct SplitStatistics {
    i64* rows;
    f64* weight;
    f64* impurity;
    f64* gain;
    i32* first_leaf;
    f64* values;
};

// The nonzero mean values of the splits. A leaf has one entry if it is pure, else `value_count`. A
// split uses the entries of its leaves, in one of two buffers according to the parity of its depth.
struct StatisticsScratch {
    f64* loss;         // (splits,): weight * impurity
    i32* entry_count;  // (splits,)
    i32* columns;      // (2, capacity)
    f64* means;        // (2, capacity)
    i64 capacity;
};

// A child's statistics, and a cursor over its mean values.
struct ChildStats {
    i64 rows;
    f64 weight;
    f64 loss;
    i32 first_leaf;
    const i32* columns;  // null for a leaf, whose column is `index`
    const f64* means;    // null for a pure leaf
    i32 index;
    i32 stop;

    __device__ __forceinline__ i32 get_column() const {
        return index == stop ? MISSING_32 : columns ? columns[index] : index;
    }
    __device__ __forceinline__ f64 read_mean(i32 column) {
        if (get_column() != column) return 0.0;
        const f64 mean = means ? means[index] : 1.0;
        index++;
        return mean == 0.0 ? 0.0 : mean;  // the CPU omits zeros, and therefore their sign
    }
};

__device__ __forceinline__ i64 get_first_entry(const StatisticsInputs& in, i64 capacity, i32 leaf,
                                               i32 depth) {
    const i64 previous_rows = in.value_prefix_sum[leaf] - (in.leaf_value[leaf] >= 0);
    return (depth & 1) * capacity + leaf + previous_rows * (in.value_count - 1);
}

__device__ __forceinline__ ChildStats load_child(const StatisticsInputs& in,
                                                 const SplitStatistics& out,
                                                 const StatisticsScratch& scratch, const Tree& tree,
                                                 i32 child, i32 depth) {
    if (child >= 0) {
        const i64 split = tree.first_split + child;
        const i64 entry = get_first_entry(in, scratch.capacity, out.first_leaf[split], depth);
        return {out.rows[split], out.weight[split], scratch.loss[split], out.first_leaf[split],
                scratch.columns + entry, scratch.means + entry, 0, scratch.entry_count[split]};
    }
    const i32 leaf = (i32)(tree.first_leaf + ~child), row = in.leaf_value[leaf];
    const f64 weight = in.leaf_weight[leaf], loss = weight * in.leaf_impurity[leaf];
    if (row < 0) return {in.leaf_rows[leaf], weight, loss, leaf, nullptr, nullptr, ~row, ~row + 1};
    const f64* means = in.values + (i64)row * in.value_count;
    return {in.leaf_rows[leaf], weight, loss, leaf, nullptr, means, 0, in.value_count};
}

// Writes the children's weighted mean to `columns` and `means`, and returns the unscaled gain.
__device__ __forceinline__ f64 merge_means(ChildStats& left, ChildStats& right, i32 gain_formula,
                                           i32* columns, f64* means, i32& count) {
    const f64 left_fraction = left.weight / (left.weight + right.weight);
    const f64 right_fraction = right.weight / (left.weight + right.weight);
    f64 gain = 0.0;
    while (left.index < left.stop || right.index < right.stop) {
        const i32 column = min(left.get_column(), right.get_column());
        const f64 left_mean = left.read_mean(column), right_mean = right.read_mean(column);
        if (left_mean == 0.0 && right_mean == 0.0) continue;
        f64 mean = left_mean * left_fraction + right_mean * right_fraction;
        mean = min(max(mean, min(left_mean, right_mean)), max(left_mean, right_mean));
        if (gain_formula == SQUARED_DISTANCE) {
            const f64 difference = left_mean - right_mean;
            gain += difference * difference * left.weight * right_fraction;
        } else if (gain_formula == LOG_RATIO && mean > 0.0) {
            if (left_mean > 0.0)
                gain += left.weight * left_mean * (portable_log2(left_mean / mean) * LN_2);
            if (right_mean > 0.0)
                gain += right.weight * right_mean * (portable_log2(right_mean / mean) * LN_2);
        }
        columns[count] = column;
        means[count++] = mean;
    }
    return gain;
}

extern "C" __global__ void __launch_bounds__(LEVEL_THREADS)
    accumulate_statistics(Levels levels, StatisticsInputs in, SplitStatistics out,
                          StatisticsScratch scratch) {
    const Tree tree = get_tree(levels);
    visit_bottom_up(levels, tree, [&](i32 index, i32 depth) {
        const i64 split = tree.first_split + index;
        ChildStats left = load_child(in, out, scratch, tree, tree.get_child(index, 0), depth + 1);
        ChildStats right = load_child(in, out, scratch, tree, tree.get_child(index, 1), depth + 1);
        const f64 weight = left.weight + right.weight;
        out.rows[split] = left.rows + right.rows;
        out.weight[split] = weight;
        out.first_leaf[split] = left.first_leaf;
        i32 count = 0;
        if (in.split_impurity) {
            const f64 loss = weight * in.split_impurity[split];
            out.gain[split] = max(loss - left.loss - right.loss, 0.0);
            out.impurity[split] = in.split_impurity[split];
            scratch.loss[split] = loss;
            scratch.entry_count[split] = count;
            return;
        }
        const i64 entry = get_first_entry(in, scratch.capacity, left.first_leaf, depth);
        i32* columns = scratch.columns + entry;
        f64* means = scratch.means + entry;
        const f64 total = merge_means(left, right, in.gain_formula, columns, means, count);
        const f64 gain = max(total, 0.0) * in.gain_scale, loss = left.loss + right.loss + gain;
        out.gain[split] = gain;
        out.impurity[split] = loss / weight;
        scratch.loss[split] = loss;
        scratch.entry_count[split] = count;
        const i64 row = in.split_row ? in.split_row[split] : -1;
        for (i32 position = 0; row >= 0 && position < count; position++)
            out.values[row * in.value_count + columns[position]] = means[position];
    });
}

// Adds each split's fraction of its tree's gain to `totals`, of shape (n_copies, n_features). The
// copies spread the atomic operations over more addresses.
extern "C" __global__ void __launch_bounds__(LEVEL_THREADS)
    sum_gain_fractions(Levels levels, const i32* feature, const f64* gain, f64 scale,
                       f64* subtree_gain, i32 n_copies, i32 n_features, u64* totals) {
    const Tree tree = get_tree(levels);
    if (tree.n_splits == 0) return;
    gain += tree.first_split;
    subtree_gain += tree.first_split;
    visit_bottom_up(levels, tree, [&](i32 split, i32) {
        f64 total = gain[split];
        for (i32 direction = 0; direction < 2; direction++) {
            const i32 child = tree.get_child(split, direction);
            if (child >= 0) total += subtree_gain[child];
        }
        subtree_gain[split] = total;
    });
    totals += global_thread_index() % n_copies * n_features;
    for (i64 split = threadIdx.x; split < tree.n_splits; split += blockDim.x) {
        const f64 fraction = gain[split] / subtree_gain[0];
        if (fraction > 0.0)
            atomicAdd(totals + feature[tree.first_split + split], (u64)(fraction * scale + 0.5));
    }
}

extern "C" __global__ void __launch_bounds__(LEVEL_THREADS)
    compute_path_lengths(Levels levels, const i32* leaf_rows, const f64* average_lengths,
                         f64* lengths) {
    const Tree tree = get_tree(levels);
    const auto write_length = [&](i64 leaf, i32 depth) {
        lengths[leaf] = depth + average_lengths[leaf_rows[leaf]];
    };
    if (tree.n_splits == 0 && threadIdx.x == 0) write_length(tree.first_leaf, 0);
    visit_top_down(levels, tree, [&](i32 split, i32 depth) {
        for (i32 direction = 0; direction < 2; direction++) {
            const i32 child = tree.get_child(split, direction);
            if (child < 0) write_length(tree.first_leaf + ~child, depth + 1);
        }
    });
}

// Clips the last column of `split_values` and `leaf_values`. `bounds` has shape (splits, 2).
extern "C" __global__ void __launch_bounds__(LEVEL_THREADS)
    clip_values(Levels levels, const i8* directions, i32 value_count, f64* bounds,
                f64* split_values, f64* leaf_values) {
    const Tree tree = get_tree(levels);
    const f64 infinity = __longlong_as_double(INFINITY_64);
    const i32 last = value_count - 1;
    const auto get_values = [&](i32 child) {
        return child >= 0 ? split_values + (tree.first_split + child) * value_count
                          : leaf_values + (tree.first_leaf + ~child) * value_count;
    };
    visit_top_down(levels, tree, [&](i32 index, i32 depth) {
        const i64 split = tree.first_split + index;
        const f64 lower = depth ? bounds[2 * split] : -infinity;
        const f64 upper = depth ? bounds[2 * split + 1] : infinity;
        const f64 sum = get_values(tree.get_child(index, 0))[last] +
                        get_values(tree.get_child(index, 1))[last];
        const f64 midpoint = min(max(sum / 2, lower), upper);
        for (i32 direction = 0; direction < 2; direction++) {
            const i32 child = tree.get_child(index, direction);
            const i32 sign = direction ? directions[split] : -directions[split];
            const f64 child_lower = sign > 0 ? midpoint : lower;
            const f64 child_upper = sign < 0 ? midpoint : upper;
            f64* values = get_values(child);
            const f64 clipped = min(max(values[last], child_lower), child_upper);
            if (clipped != values[last]) {
                values[0] = 1.0 - clipped;  // the first class, or overwritten below
                values[last] = clipped;
            }
            if (child >= 0) {
                bounds[2 * (tree.first_split + child)] = child_lower;
                bounds[2 * (tree.first_split + child) + 1] = child_upper;
            }
        }
    });
}
