// Interventional SHAP values. The counterpart of backends/cpu/shap_background.py, which defines the
// terms "violate" and "active". A warp traverses a tree with 32 rows and 32 background rows. Each
// lane routes one of each, and has a bit mask of its row's active pairs.
//
// A leaf adds its terms to running sums, one per pair for the gains and one per row for the losses.
// A sum's increase below the edge at which a feature is violated belongs to that feature.
#include "shap_routing.cuh"

constexpr i32 NEGLIGIBLE_COUNT = 35, BACKGROUND_WARPS = 4;
constexpr i32 BACKGROUND_DIRECTION = WARP;
// These fields are i64.
constexpr i32 ACTIVE_PAIRS = 2 * WARP, ROW_VIOLATIONS = 3 * WARP, BACKGROUND_VIOLATIONS = 4 * WARP;
constexpr i32 SUM_ON_ENTRY = 5 * WARP;

struct BackgroundWeights {
    const f64* inverse_binomial;
    const f64* reciprocal;
    i64 count_limit;
    const f64* origin;
};

// One lane's running sums. They may wrap.
struct RunningSums {
    u64* gains;        // in shared memory, WARP elements apart
    i32* warp_counts;  // in shared memory: the violations of each background row at a leaf
    u64 losses;

    __device__ __forceinline__ u64 sum_for_edge(bool is_violation, u32 violating_pairs) const {
        u64 sum = is_violation ? 0 - losses : 0;
        for (; violating_pairs; violating_pairs &= violating_pairs - 1)
            sum += gains[(__ffs(violating_pairs) - 1) * WARP];
        return sum;
    }

    __device__ __forceinline__ void add_leaf(const BackgroundWeights& weights, f64 value, u32 active,
                                             i32 row_count, i32 lane_count) {
        __syncwarp();
        warp_counts[lane_index()] = lane_count;
        __syncwarp();
        const f64 loss_factor = weights.reciprocal[row_count];
        for (; active; active &= active - 1) {
            const i32 pair = __ffs(active) - 1, count = warp_counts[pair];
            const i32 smaller = min(min(count, row_count), NEGLIGIBLE_COUNT);
            const f64 weight =
                value *
                weights.inverse_binomial[smaller * weights.count_limit + max(count, row_count)];
            losses += (u64)__double2ll_rn(weight * loss_factor);
            gains[pair * WARP] += (u64)__double2ll_rn(weight * weights.reciprocal[count]);
        }
    }
};

__device__ __forceinline__ void traverse_tree_with_background(
    const ShapArrays& trees, const BackgroundWeights& weights, const Task& task, i64 n_rows,
    const f64* background_values, i64 n_background_rows, RunningSums& sums) {
    const i32 root = task.batch[0], tree = task.batch[1], column = task.column;
    const i64 background_row = task.background_tile * WARP + lane_index();
    background_values += min(background_row, n_background_rows - 1);
    const f64 scale = 1 / trees.unit[column];
    const u32 all_pairs = __ballot_sync(ALL_LANES, background_row < n_background_rows);
    f64* slot = task.stack;
    i64* fields = (i64*)slot;
    fields[ACTIVE_PAIRS] = task.totals ? all_pairs : 0;
    fields[ROW_VIOLATIONS] = fields[BACKGROUND_VIOLATIONS] = 0;
    i64 split = root;
    i32 side = LEFT;
    bool is_returning = false;
    while (true) {  // each iteration enters or leaves the edge from `split` to its child `side`
        const i64 feature = trees.feature[split];
        fields = (i64*)slot;
        if (side == LEFT && !is_returning) {
            slot[DIRECTION] =
                route_row(trees, tree, split, task.feature_values[feature * n_rows], task.stack);
            slot[BACKGROUND_DIRECTION] =
                route_row(trees, tree, split, background_values[feature * n_background_rows],
                          task.stack + BACKGROUND_DIRECTION);
        }
        const f64 path_direction = side == LEFT ? 1.0 : -1.0;
        const bool is_violation = slot[DIRECTION] == -path_direction;
        const bool is_background_violation = slot[BACKGROUND_DIRECTION] == -path_direction;
        const u32 on_path = __ballot_sync(ALL_LANES, slot[BACKGROUND_DIRECTION] == path_direction);
        const u32 active =
            (u32)fields[ACTIVE_PAIRS] & (slot[DIRECTION] == path_direction ? ALL_LANES : on_path);
        const u32 violating_pairs = active & __ballot_sync(ALL_LANES, is_background_violation);
        if (!is_returning) {
            const i32 child = trees.children[2 * split + side];
            const f64 value = get_constant_value(trees, child, column) - weights.origin[column];
            const bool has_terms =
                child < 0 ? value != 0 : is_nonconstant(trees, 2 * split + side, column);
            if (has_terms && __any_sync(ALL_LANES, active != 0)) {
                fields[SUM_ON_ENTRY] = sums.sum_for_edge(is_violation, violating_pairs);
                const i32 row_count = fields[ROW_VIOLATIONS] + is_violation;
                const i32 lane_count = fields[BACKGROUND_VIOLATIONS] + is_background_violation;
                if (child >= 0) {
                    fields[SLOT + ACTIVE_PAIRS] = active;
                    fields[SLOT + ROW_VIOLATIONS] = row_count;
                    fields[SLOT + BACKGROUND_VIOLATIONS] = lane_count;
                    split = child, side = LEFT, slot += SLOT;
                    continue;
                }
                sums.add_leaf(weights, value * scale, active, row_count, lane_count);
                is_returning = true;
            }
        }
        if (is_returning)
            add_term(task.totals, feature * n_rows,
                     sums.sum_for_edge(is_violation, violating_pairs) - (u64)fields[SUM_ON_ENTRY]);
        is_returning = side == RIGHT;
        if (side == LEFT) {
            side = RIGHT;
            continue;
        }
        if (split == root) return;
        side = trees.parent[split] & 1;
        split = trees.parent[split] >> 1;
        slot -= SLOT;
    }
}

// `background_values` is (n_used_features, n_background_rows).
extern "C" __global__ void __launch_bounds__(128, 5)
    accumulate_background_terms(ShapArrays trees, ShapTasks tasks, BackgroundWeights weights,
                                const f64* background_values, i64 n_background_rows) {
    __shared__ u64 gains[BACKGROUND_WARPS * WARP * WARP];
    __shared__ i32 counts[BACKGROUND_WARPS * WARP];
    RunningSums sums = {gains + warp_index() * WARP * WARP + lane_index(),
                        counts + warp_index() * WARP, 0};
    for (i32 pair = 0; pair < WARP; ++pair) sums.gains[pair * WARP] = 0;
    for (Task task; claim_task(trees, tasks, (n_background_rows + WARP - 1) / WARP, task);)
        traverse_tree_with_background(trees, weights, task, tasks.n_rows, background_values,
                                      n_background_rows, sums);
}
