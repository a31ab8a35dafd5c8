// Sums over each tree's rows by category. The counterpart of backends/cpu/categories.py.
// backends/categories.py documents the records and the constants.
#include "binary_search.cuh"
#include "reduce.cuh"
#include "rng.cuh"

constexpr i32 CATEGORY_TARGET_BITS = 30;
constexpr i32 WEIGHT = 0, SQUARED_WEIGHT = 1, WEIGHTED_TARGET = 2, SUM_COUNT = 3;
constexpr i32 MODE_WEIGHT_SHIFT = 32;
constexpr i64 MODE_POSITION_MASK = 0xffffffffLL;
constexpr f64 MODE_STRIDE = 16.0;
constexpr i32 UNSEEN_RANK = 65535;

// An empty array is null.
struct CategoryData {
    const i32* codes;
    const i32* category_start;
    const u8* ignores_weights;
    const i32* targets;
    const i32* class_counts;
    const i32* pairs;
    const i64* pair_start;
    const i32* pair_label;
    i64 category_count;
    i64 pair_count;
    i64 column_count;
    i64 row_count;
    i32 has_frequency_weights;
};

struct CategoryBatch {
    const i32* weights;
    const i32* outputs;
    const i32* labels;
    const i64* rng_keys;
    i64 weight_stride;  // 0 if all trees share their weights
    i64 tree_count;
};

struct CategoryStatistics {
    i64* sums;
    i64* squared_targets;
    i64* modes;
};

// One column, as one tree reads it.
struct TreeColumn {
    const i32 *weights, *codes, *targets;
    i64 output;
    u64 rng_key;
    i32 label;
    i32 class_count;  // 0 unless the categories are ordered by their modal class
    bool ignores_weights, has_frequency_weights;

    __device__ __forceinline__ TreeColumn(const CategoryData& data, const CategoryBatch& batch,
                                          i64 tree, i64 column) {
        const i64 index = tree * data.column_count + column;
        output = batch.outputs[index];
        label = batch.labels[index];
        rng_key = (u64)batch.rng_keys[index];
        weights = batch.weights + tree * batch.weight_stride;
        codes = data.codes + column * data.row_count;
        targets = data.targets ? data.targets + output * data.row_count : nullptr;
        class_count = data.pairs && data.class_counts[output] > 2 ? data.class_counts[output] : 0;
        ignores_weights = data.ignores_weights[column];
        has_frequency_weights = data.has_frequency_weights;
    }

    __device__ __forceinline__ i64 get_weight(i32 row) const {
        return ignores_weights ? min(weights[row], 1) : weights[row];
    }

    __device__ __forceinline__ i64 square_weight(i64 weight) const {
        return has_frequency_weights ? weight : weight * weight;
    }

    __device__ __forceinline__ i64 get_target(i32 row) const {
        return !targets ? 0 : label < 0 ? targets[row] : (i32)(targets[row] == label);
    }

    __device__ __forceinline__ i64 get_class_position(i32 class_index) const {
        return 1 + permute_index(rng_key, class_index, class_count);
    }
};

__device__ __forceinline__ void add_unless_zero(i64* sum, i64 value) {
    if (value) atomicAdd((u64*)sum, (u64)value);
}

// The sums of consecutive rows with one pair, or with one category if there are no pairs.
struct RunSums {
    i32 pair = -1, category = -1;
    i64 weight = 0, squared_weight = 0, weighted_target = 0;

    __device__ __forceinline__ void flush(i64* tree_sums, i32* column_pair_weights) {
        if (weight) {
            i64* sums = tree_sums + (i64)category * SUM_COUNT;
            add_unless_zero(sums + WEIGHT, weight);
            add_unless_zero(sums + SQUARED_WEIGHT, squared_weight);
            add_unless_zero(sums + WEIGHTED_TARGET, weighted_target);
            if (column_pair_weights) atomicAdd(column_pair_weights + pair, (i32)weight);
        }
        weight = squared_weight = weighted_target = 0;
    }
};

// One warp per tree, column and `rows_per_warp` of `sorted_rows`, which is ordered by pair or else
// by category. A frequent category is therefore summed in registers, without contended atomics.
// `pair_weights` has shape (trees, pairs).
extern "C" __global__ void sum_categories(CategoryData data, CategoryBatch batch,
                                          CategoryStatistics statistics, const i32* sorted_rows,
                                          i64 rows_per_warp, i32* pair_weights) {
    const i64 warp = global_thread_index() / WARP;
    const i64 warps_per_column = (data.row_count + rows_per_warp - 1) / rows_per_warp;
    const i64 task = warp / warps_per_column, first = warp % warps_per_column * rows_per_warp;
    const i64 tree = task / data.column_count, column_index = task % data.column_count;
    if (tree >= batch.tree_count) return;
    const TreeColumn column(data, batch, tree, column_index);
    i64 offset = column_index * data.row_count;
    if (data.pairs) {
        offset += column.output * data.column_count * data.row_count;
        pair_weights +=
            tree * data.pair_count +
            data.pair_start[column.output * data.category_count + data.category_start[column_index]];
    }
    const i32* pairs = (data.pairs ? data.pairs : data.codes) + offset;
    i64* sums = statistics.sums + tree * data.category_count * SUM_COUNT;

    RunSums run;
    i64 upper = 0, lower = 0;
    const i64 stop = min(first + rows_per_warp, data.row_count);
    for (i64 position = first + lane_index(); position < stop; position += WARP) {
        const i32 row = sorted_rows[offset + position];
        const i64 weight = column.get_weight(row);
        const i32 pair = weight ? pairs[row] : -1;
        if (pair < 0) continue;
        if (pair != run.pair) {
            run.flush(sums, pair_weights);
            run.pair = pair;
            run.category = column.codes[row];
        }
        const i64 target = column.get_target(row);
        run.weight += weight;
        run.squared_weight += column.square_weight(weight);
        run.weighted_target += weight * target;
        upper += weight * (target * target >> CATEGORY_TARGET_BITS);
        lower += weight * (target * target & ((1 << CATEGORY_TARGET_BITS) - 1));
    }
    // The lanes that ended in the warp's last pair add their sums together.
    const i32 last_pair = warp_reduce(run.pair, Max());
    if (run.pair != last_pair) run.flush(sums, pair_weights);
    run.pair = last_pair;
    run.category = warp_reduce(run.category, Max());
    run.weight = warp_reduce(run.weight, Sum());
    run.squared_weight = warp_reduce(run.squared_weight, Sum());
    run.weighted_target = warp_reduce(run.weighted_target, Sum());
    upper = warp_reduce(upper, Sum());
    lower = warp_reduce(lower, Sum());
    if (lane_index()) return;
    run.flush(sums, pair_weights);
    add_unless_zero(statistics.squared_targets + 2 * task, upper);
    add_unless_zero(statistics.squared_targets + 2 * task + 1, lower);
}

// One thread per tree and category.
extern "C" __global__ void find_modes(CategoryData data, CategoryBatch batch,
                                      CategoryStatistics statistics, const i32* pair_weights) {
    const i64 index = global_thread_index();
    const i64 tree = index / data.category_count, category = index % data.category_count;
    if (tree >= batch.tree_count) return;
    const TreeColumn column(
        data, batch, tree, find_last_at_most(data.category_start, (i32)data.column_count, category));
    if (!column.class_count) return;
    const i64* pair_start = data.pair_start + column.output * data.category_count + category;
    i64 first = 0, second = 0;
    for (i64 pair = pair_start[0]; pair < pair_start[1]; ++pair) {
        i64 mode = (i64)pair_weights[tree * data.pair_count + pair] << MODE_WEIGHT_SHIFT;
        if (mode == 0 || (mode | MODE_POSITION_MASK) <= second) continue;
        mode |= column.get_class_position(data.pair_label[pair]);
        second = max(second, min(first, mode));
        first = max(first, mode);
    }
    statistics.modes[2 * index] = first;
    statistics.modes[2 * index + 1] = second;
}

struct RareRows {
    const i32* rows;
    const f64* priors;
    const f64* midpoints;
    i64 row_count;
    i32 midpoint_count;
    i32 column;
};

__device__ __forceinline__ f64 compute_shrinkage(f64 weight, f64 squared_weight, f64 signal) {
    const f64 noise = (1.0 - signal) * (squared_weight / weight) / weight;
    return noise / (signal + noise);
}

// Returns how many of the ascending `midpoints` are below `key`. The last one is infinite.
__device__ __forceinline__ i32 count_smaller(const f64* midpoints, i32 count, f64 key) {
    i32 index = 0;
    for (; count > 1; count -= count >> 1) {
        if (midpoints[index + (count >> 1) - 1] < key) index += count >> 1;
    }
    return index;
}

// One thread per tree and rare row. `unseen_ranks` must be filled with UNSEEN_RANK.
extern "C" __global__ void rank_rare_rows(CategoryData data, CategoryBatch batch,
                                          CategoryStatistics statistics, RareRows rare, u16* ranks,
                                          i32* unseen_ranks) {
    const i64 index = global_thread_index(), tree = index / rare.row_count;
    if (tree >= batch.tree_count) return;
    const TreeColumn column(data, batch, tree, rare.column);
    const i32 row = rare.rows[index % rare.row_count];
    const i64 weight = column.get_weight(row);
    if (weight == 0) {
        ranks[index] = UNSEEN_RANK;
        return;
    }
    const i64 category = tree * data.category_count + column.codes[row];
    const i64* sums = statistics.sums + category * SUM_COUNT;
    const f64 other_weight = (f64)(sums[WEIGHT] - weight);
    f64 key = 0.0;
    if (other_weight > 0) {
        const f64 mean = rare.priors[2 * tree], signal = rare.priors[2 * tree + 1];
        const i64 squared = sums[SQUARED_WEIGHT] - column.square_weight(weight);
        const i64 other_target = sums[WEIGHTED_TARGET] - weight * column.get_target(row);
        const f64 shrinkage = compute_shrinkage(other_weight, (f64)squared, signal);
        key = (1.0 - shrinkage) * ((f64)other_target / other_weight - mean);
        if (column.class_count) {
            i64 first = statistics.modes[2 * category];
            if (column.get_class_position(column.targets[row]) == (first & MODE_POSITION_MASK))
                first -= weight << MODE_WEIGHT_SHIFT;
            const i64 mode = max(first, statistics.modes[2 * category + 1]);
            key += MODE_STRIDE * (f64)(mode & MODE_POSITION_MASK);
        }
    }
    const i32 rank =
        count_smaller(rare.midpoints + tree * rare.midpoint_count, rare.midpoint_count, key);
    ranks[index] = (u16)rank;
    if (other_weight == 0) atomicMin(unseen_ranks + tree, rank);
}
