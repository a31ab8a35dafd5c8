// Path-dependent SHAP and interaction values. The counterpart of backends/cpu/shap_paths.py.
// Every row visits every split, so a warp traverses a tree with 32 rows without divergence.
#include "shap_routing.cuh"

constexpr i32 FROM_PARENT = -1;
constexpr i32 PATH_PROBABILITY = WARP, LEFT_MEAN = PATH_PROBABILITY + POINTS * WARP;
// These fields are for interaction values, and describe the edge to the current child.
constexpr i32 LOG_DERIVATIVE = LEFT_MEAN + POINTS * WARP;  // at this lane's point
constexpr i32 IS_ON_PATH = LOG_DERIVATIVE + WARP;
// It is -1 - index while the path has a deeper split on the same feature.
constexpr i32 MATRIX_INDEX = IS_ON_PATH + WARP;

__device__ __forceinline__ i64 get_triangle_index(i64 row, i64 column) {
    const i64 larger = max(row, column);
    return larger * (larger + 1) / 2 + min(row, column);
}

// Hides or restores the nearest ancestor with the same feature.
__device__ __forceinline__ void toggle_shadowed(const ShapArrays& trees, i64 split, f64* stack) {
    const i32 previous_split = trees.previous_split[split];
    if (previous_split < 0) return;
    f64& index = stack[(previous_split >> 1) * SLOT + MATRIX_INDEX];
    index = -1 - index;
}

__device__ __forceinline__ f64 sum_points(const f64 (&terms)[POINTS], f64 lane_factor,
                                          i32 n_points) {
    f64 sum = 0.0;
#pragma unroll
    for (i32 point = 0; point < POINTS; ++point)
        if (point < n_points) sum += terms[point] * __shfl_sync(ALL_LANES, lane_factor, point);
    return sum;
}

// Adds the split's term with each other feature on its path.
__device__ __forceinline__ void add_interactions(const Task& task, const f64* slot, i32 index,
                                                 i32 selected_count, i64 n_rows,
                                                 const f64 (&point_terms)[POINTS], i32 n_points,
                                                 f64 probability, f64 routing_delta) {
    const f64 off_term = sum_points(point_terms, -1 / (1 - probability), n_points);
    for (const f64* ancestor = task.stack; ancestor != slot; ancestor += SLOT) {
        const i32 other_index = (i32)ancestor[MATRIX_INDEX];
        if (other_index < 0 || min(index, other_index) == selected_count) continue;
        const f64 on_term = sum_points(point_terms, ancestor[LOG_DERIVATIVE], n_points);
        const f64 term = ancestor[IS_ON_PATH] != 0 ? on_term : off_term;
        add_term(task.totals, get_triangle_index(index, other_index) * n_rows,
                 __double2ll_rn(0.5 * routing_delta * term));
    }
}

// Returns the split's term, and leaves its mean in `mean` and each point's term in
// `path_probability`. On entry `mean` is that of the child `returned_from`.
__device__ __forceinline__ f64 ascend(const ShapArrays& trees, i64 split, i32 column,
                                      const f64* slot, i32 returned_from, i32 n_points,
                                      f64 routing_delta, f64 lane_known, f64 lane_slope,
                                      f64 (&path_probability)[POINTS], f64 (&mean)[POINTS]) {
    const f64 left_fraction = trees.left_fraction[split];
    const bool left_is_nonconstant = is_nonconstant(trees, 2 * split, column);
    const f64 left_constant = get_constant_value(trees, trees.children[2 * split], column);
    const f64 right_constant = get_constant_value(trees, trees.children[2 * split + 1], column);
    f64 term = 0.0;
#pragma unroll
    for (i32 point = 0; point < POINTS; ++point) {
        if (point >= n_points) break;
        const f64 left = returned_from == LEFT ? mean[point]
                         : left_is_nonconstant ? slot[LEFT_MEAN + point * WARP]
                                               : left_constant;
        const f64 right = returned_from == RIGHT ? mean[point] : right_constant;
        const f64 difference = left - right;
        path_probability[point] =
            path_probability[point] * difference * __shfl_sync(ALL_LANES, lane_slope, point);
        term += path_probability[point];
        mean[point] = right + (left_fraction +
                               routing_delta * __shfl_sync(ALL_LANES, lane_known, point)) *
                                  difference;
    }
    return term;
}

template <bool HAS_INTERACTIONS>
__device__ __forceinline__ void traverse_tree(const ShapArrays& trees, const Task& task, i64 n_rows,
                                              const i32* matrix_index, i32 selected_count) {
    const i32 root = task.batch[0], tree = task.batch[1], n_points = task.batch[3];
    const i32 column = task.column;
    // Factors that depend only on the split and the quadrature point are computed by one lane per
    // point.
    const i32 lane_point = task.batch[2] + min(lane_index(), n_points - 1);
    const f64 probability = trees.points[lane_point];
    const f64 weight = trees.point_weights[lane_point] * (1 / trees.unit[column]);

    f64 path_probability[POINTS], mean[POINTS];
#pragma unroll
    for (i32 point = 0; point < POINTS; ++point) path_probability[point] = 1.0, mean[point] = 0.0;
    i64 split = root;
    f64* slot = task.stack;
    i32 returned_from = FROM_PARENT;
    while (true) {
        const i64 feature = trees.feature[split];
        const f64 left_fraction = trees.left_fraction[split],
                  path_fraction = trees.path_fraction[split];
        const f64 direction =
            returned_from == FROM_PARENT
                ? route_row(trees, tree, split, task.feature_values[feature * n_rows], task.stack)
                : slot[DIRECTION];
        const f64 routing_delta = direction > 0 ? 1 - left_fraction : direction * left_fraction;
        const f64 inverse = 1 / (probability + (1 - probability) * path_fraction);
        const f64 lane_known = probability * inverse;
        const bool left_is_next =
            returned_from == FROM_PARENT && is_nonconstant(trees, 2 * split, column);
        if (HAS_INTERACTIONS && returned_from == FROM_PARENT)
            toggle_shadowed(trees, split, task.stack);
        if (returned_from != FROM_PARENT) {
#pragma unroll
            for (i32 point = 0; point < POINTS; ++point)
                if (point < n_points)
                    path_probability[point] = slot[PATH_PROBABILITY + point * WARP];
        }

        if (left_is_next ||
            (returned_from != RIGHT && is_nonconstant(trees, 2 * split + 1, column))) {
            if (returned_from == FROM_PARENT) slot[DIRECTION] = direction;
            const f64 child_fraction = left_is_next ? left_fraction : 1 - left_fraction;
            const f64 child_delta = left_is_next ? routing_delta : -routing_delta;
#pragma unroll
            for (i32 point = 0; point < POINTS; ++point) {
                if (point >= n_points) break;
                if (returned_from == FROM_PARENT)
                    slot[PATH_PROBABILITY + point * WARP] = path_probability[point];
                else
                    slot[LEFT_MEAN + point * WARP] = mean[point];
                path_probability[point] *=
                    child_fraction + child_delta * __shfl_sync(ALL_LANES, lane_known, point);
            }
            if (HAS_INTERACTIONS) {
                const f64 fraction = path_fraction * child_fraction;
                slot[LOG_DERIVATIVE] = (1 - fraction) / (probability + (1 - probability) * fraction);
                slot[IS_ON_PATH] = direction == (left_is_next ? 1.0 : -1.0);
                slot[MATRIX_INDEX] = matrix_index[feature];
            }
            split = trees.children[2 * split + !left_is_next];
            slot += SLOT;
            returned_from = FROM_PARENT;
            continue;
        }

        const f64 lane_slope = weight * (path_fraction * inverse * inverse);
        const f64 term = ascend(trees, split, column, slot, returned_from, n_points, routing_delta,
                                lane_known, lane_slope, path_probability, mean);
        const i32 index = HAS_INTERACTIONS ? matrix_index[feature] : 0;
        add_term(task.totals, (HAS_INTERACTIONS ? get_triangle_index(index, index) : feature) * n_rows,
                 __double2ll_rn(routing_delta * term));
        if (HAS_INTERACTIONS) {
            add_interactions(task, slot, index, selected_count, n_rows, path_probability, n_points,
                             probability, routing_delta);
            toggle_shadowed(trees, split, task.stack);
        }
        if (split == root) return;
        returned_from = trees.parent[split] & 1;
        split = trees.parent[split] >> 1;
        slot -= SLOT;
    }
}

extern "C" __global__ void __launch_bounds__(128, IS_BLACKWELL ? 4 : 5)
    accumulate_path_terms(ShapArrays trees, ShapTasks tasks) {
    for (Task task; claim_task(trees, tasks, 1, task);)
        traverse_tree<false>(trees, task, tasks.n_rows, nullptr, 0);
}

extern "C" __global__ void __launch_bounds__(128, 4)
    accumulate_interaction_terms(ShapArrays trees, ShapTasks tasks, const i32* matrix_index,
                                 i32 selected_count) {
    for (Task task; claim_task(trees, tasks, 1, task);)
        traverse_tree<true>(trees, task, tasks.n_rows, matrix_index, selected_count);
}
