// Predictions for every cell of a grid. The counterpart of backends/cpu/dependence.py.
#include "traversal_loops.cuh"

constexpr i32 SEGMENT_COUNT = 3;

// See backends/grid.py.
struct Grid {
    const Value* points;
    const i32* order;
    const i32* segment_start;
    i32 n_orders;
    i32 outer_column;
    i32 inner_column;
    i32 n_outer;
    i32 n_inner;
    i32 first_output;
    i32 n_outputs;
};

// The ranges of positions that reach a node.
struct Box {
    u32 node_index;
    i32 depth;
    i32 outer_start, outer_stop;
    i32 inner_start, inner_stop;

    __device__ __forceinline__ Box broadcast(i32 lane) const {
        return Box{
            __shfl_sync(ALL_LANES, node_index, lane),  __shfl_sync(ALL_LANES, depth, lane),
            __shfl_sync(ALL_LANES, outer_start, lane), __shfl_sync(ALL_LANES, outer_stop, lane),
            __shfl_sync(ALL_LANES, inner_start, lane), __shfl_sync(ALL_LANES, inner_stop, lane)};
    }

    __device__ __forceinline__ void set_range(bool is_inner, i32 start, i32 stop) {
        outer_start = is_inner ? outer_start : start;
        outer_stop = is_inner ? outer_stop : stop;
        inner_start = is_inner ? start : inner_start;
        inner_stop = is_inner ? stop : inner_stop;
    }
};

// Warp-wide: adds a leaf to the cells of `box`, with one lane per cell.
__device__ __forceinline__ void add_to_box(const PackedForest& packed, const Grid& grid,
                                           const i32* order, const Box& box, i32 leaf_payload,
                                           f64* sums) {
    const i32 width = box.inner_stop - box.inner_start;
    const i32 n_cells = (box.outer_stop - box.outer_start) * width;
    for (i32 output = 0; output < grid.n_outputs; ++output) {
        const f64 value = get_leaf_output(packed, leaf_payload, grid.first_output + output);
        if (value == 0.0) continue;
        for (i32 cell = lane_index(); cell < n_cells; cell += WARP) {
            const i64 line = (i64)output * grid.n_outer + order[box.outer_start + cell / width];
            const i32 inner = order[grid.n_outer + box.inner_start + cell % width];
            sums[line * grid.n_inner + inner] += value;
        }
    }
}

// Warp-wide: descends from `box` to all of its leaves. Lane i stores entry i of the stack. The
// smaller part of a divided box descends first, so 2^30 cells need at most 30 entries.
__device__ __forceinline__ void descend_tree(const PackedForest& packed, const Grid& grid,
                                             const MatrixRow& row, i32 tree, const i32* order,
                                             Box box, f64* sums) {
    Box stack_entry = box;
    for (i32 stack_size = 0;;) {
        Node node = packed.nodes[box.node_index];
        if (get_split_bits(node)) {
            const i32 column = get_column_field(packed, node) >> FLAG_BITS;
            const bool is_inner = column == grid.inner_column;
            const bool is_grid_split = is_inner || column == grid.outer_column;
            const i32 start = is_inner ? box.inner_start : box.outer_start;
            const i32 stop = is_inner ? box.inner_stop : box.outer_stop;
            const i32 axis_start = is_inner ? grid.n_outer : 0;
            const u32 left_index = box.node_index + get_child_distance(packed, node);
            const Node split = node;
            i32 boundary = start;
            if (!is_grid_split) {
                const OrderedBits bits = row.read_column(packed, column);
                boundary = goes_right<true>(packed, tree, box.depth, bits, node) ? start : stop;
            }
            // An unseen category is in a box with no others, so all lanes end their path alike.
            for (i32 first = start; is_grid_split && first < stop && boundary == first;
                 first += WARP) {
                const i32 position = min(first + lane_index(), stop - 1);
                const Value point = grid.points[axis_start + order[axis_start + position]];
                const OrderedBits bits = to_traversal_bits(packed, column, to_ordered(point));
                node = split;
                const bool is_left = !goes_right<true>(packed, tree, box.depth, bits, node);
                boundary = min(first + __popc(__ballot_sync(ALL_LANES, is_left)), stop);
            }
            if (get_split_bits(node)) {
                const bool is_divided = boundary > start && boundary < stop;
                const bool takes_right =
                    is_divided ? stop - boundary < boundary - start : boundary == start;
                ++box.depth;
                box.node_index = left_index + takes_right;
                if (!is_divided) continue;
                if (lane_index() == stack_size) {
                    stack_entry = box;
                    stack_entry.node_index = left_index + !takes_right;
                    stack_entry.set_range(is_inner, takes_right ? start : boundary,
                                          takes_right ? boundary : stop);
                }
                ++stack_size;
                box.set_range(is_inner, takes_right ? boundary : start,
                              takes_right ? stop : boundary);
                continue;
            }
        }
        add_to_box(packed, grid, order, box, (i32)node.threshold, sums);
        if (stack_size == 0) return;
        box = stack_entry.broadcast(--stack_size);
    }
}

// One warp per row. `means` is (n_rows, n_outputs, n_outer, n_inner).
extern "C" __global__ void predict_grid(PackedForest packed, MatrixView rows, Grid grid,
                                        i32 n_trees, i32* infinite_column, f64* means) {
    const i64 row_index = global_thread_index() / WARP;
    if (row_index >= rows.n_rows) return;
    const MatrixRow row(rows, row_index);
    find_infinite_column(row, infinite_column);
    const i64 row_size = (i64)grid.n_outputs * grid.n_outer * grid.n_inner;
    f64* sums = means + row_index * row_size;
    for (i64 index = lane_index(); index < row_size; index += WARP) sums[index] = 0.0;
    for (i32 tree = 0; tree < n_trees; ++tree) {
        __syncwarp();  // another lane may have written a cell for the previous tree
        const i64 order_index = min(tree, grid.n_orders - 1);
        const i32* order = grid.order + order_index * (grid.n_outer + grid.n_inner);
        const i32* segments = grid.segment_start + order_index * 2 * (SEGMENT_COUNT + 1);
#pragma unroll 1
        for (i32 pair = 0; pair < SEGMENT_COUNT * SEGMENT_COUNT; ++pair) {
            const i32* outer = segments + pair / SEGMENT_COUNT;
            const i32* inner = segments + SEGMENT_COUNT + 1 + pair % SEGMENT_COUNT;
            if (outer[0] == outer[1] || inner[0] == inner[1]) continue;
            const Box box{packed.roots[tree], 1, outer[0], outer[1], inner[0], inner[1]};
            descend_tree(packed, grid, row, tree, order, box, sums);
        }
    }
    __syncwarp();
    for (i64 index = lane_index(); index < row_size; index += WARP) sums[index] /= n_trees;
}
