// The steps that all SHAP traversals share. The counterpart of backends/cpu/shap_routing.py.
#include "types.cuh"

constexpr i32 POINTS = 8;
constexpr i32 MISSING_LEFT = 1, LARGER_LEFT = 2, UNSEEN_RANK = 65535;
constexpr i32 LEFT = 0, RIGHT = 1;
// A slot is the stack frame for one depth. The slots of a warp's lanes are interleaved, so that
// accesses coalesce. Each traversal defines the fields after the first.
constexpr i32 DIRECTION = 0;
constexpr i64 SLOT = 4 * WARP + 2 * POINTS * WARP;

struct ShapArrays {
    const i32* children;
    const u64* subtree_columns;
    const i32* parent;
    const i32* previous_split;
    const i32* feature;
    const f64* threshold;
    const u8* flags;
    const f64* left_fraction;
    const f64* path_fraction;
    const i32* leaf_value;
    const f64* values;
    i64 value_count;
    const i32* category_start;
    const u16* category_rank;
    i64 categories_per_tree;
    const i32* quadrature_batches;
    const f64* points;
    const f64* point_weights;
    const f64* unit;
};

// The work of one launch. Each warp owns `n_slots` slots, and claims tasks until none is left.
struct ShapTasks {
    i64 n_batches;
    i64 n_columns;
    i64 n_rows;
    i64 total_count;
    const f64* feature_values;  // (n_used_features, n_rows)
    u64* totals;                // (n_columns, total_count, n_rows)
    f64* slots;
    i64 n_slots;
    u64* next_task;
};

// One lane's part of a task. The pointers are at its row, and `totals` is null past the last row.
struct Task {
    const i32* batch;
    i32 column;
    i64 background_tile;
    const f64* feature_values;
    u64* totals;
    f64* stack;
};

// Returns false if no task is left. Consecutive tasks share a tree.
__device__ __forceinline__ bool claim_task(const ShapArrays& trees, const ShapTasks& tasks,
                                           i64 n_background_tiles, Task& task) {
    const i64 n_tiles = (tasks.n_rows + WARP - 1) / WARP;
    i64 index = __shfl_sync(ALL_LANES, lane_index() ? 0ULL : atomicAdd(tasks.next_task, 1ULL), 0);
    const i64 row = index % n_tiles * WARP + lane_index();
    index /= n_tiles;
    task.background_tile = index % n_background_tiles;
    index /= n_background_tiles;
    if (index >= tasks.n_batches * tasks.n_columns) return false;
    task.batch = trees.quadrature_batches + 4 * (index / tasks.n_columns);
    task.column = index % tasks.n_columns;
    task.feature_values = tasks.feature_values + min(row, tasks.n_rows - 1);
    task.totals = row < tasks.n_rows
                      ? tasks.totals + task.column * tasks.total_count * tasks.n_rows + row
                      : nullptr;
    task.stack = tasks.slots + global_thread_index() / WARP * tasks.n_slots * SLOT + lane_index();
    return true;
}

__device__ __forceinline__ void add_term(u64* totals, i64 offset, i64 term) {
    if (totals && term) atomicAdd(totals + offset, (u64)term);
}

__device__ __forceinline__ bool is_nonconstant(const ShapArrays& trees, i64 edge, i32 column) {
    return trees.children[edge] >= 0 && (trees.subtree_columns[edge] >> (column & 63) & 1);
}

__device__ __forceinline__ f64 get_constant_value(const ShapArrays& trees, i32 child, i32 column) {
    if (child >= 0) return 0.0;
    const i32 row = trees.leaf_value[~child];
    return row < 0 ? (f64)(~row == column) : trees.values[row * trees.value_count + column];
}

// Returns 1 for left, -1 for right, or 0 if the row left the path at a previous split on this
// feature.
__device__ __forceinline__ f64 route_row(const ShapArrays& trees, i32 tree, i64 split, f64 value,
                                         const f64* stack) {
    const i32 category_start = trees.category_start[trees.feature[split]];
    bool left = value <= trees.threshold[split];
    if (value != value) {
        left = trees.flags[split] & MISSING_LEFT;
    } else if (category_start >= 0) {
        const u16* ranks = trees.category_rank + tree * trees.categories_per_tree + category_start;
        const i32 rank = value >= 0 ? ranks[(i32)value] : UNSEEN_RANK;
        left =
            rank == UNSEEN_RANK ? trees.flags[split] & LARGER_LEFT : rank <= trees.threshold[split];
    }
    const i32 previous_split = trees.previous_split[split];
    if (previous_split >= 0 &&
        stack[(previous_split >> 1) * SLOT + DIRECTION] != (previous_split & 1 ? -1.0 : 1.0))
        return 0.0;
    return left ? 1.0 : -1.0;
}
