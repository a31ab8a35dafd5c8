// Leaf indices and predictions. The counterpart of backends/cpu/traverse.py.
#include "packing.cuh"

constexpr i32 COLUMN_BATCH = 8, MAX_UNROLLED_OUTPUTS = 4;

struct TraversalTask {
    i32* leaves;  // (rows, trees); if null, `sums` is the result
    f64* sums;    // (rows, value_count)
    // (trees, n_total_rows). If given, only the trees for which a row is out of bag add to `sums`.
    // If null, `sums` receives the mean over all trees.
    const i32* bootstrap_counts;
    i32* infinite_column;  // receives the first column that contains an infinity
    i64 n_total_rows;
    i64 first_row;  // the offset of this chunk in the arrays above
    i32 first_tree;
    i32 stop_tree;
};

// Returns a mask in which bit k is set if tree `first` + k predicts this row.
template <i32 N>
__device__ __forceinline__ u32 get_active_tree_mask(const TraversalTask& task, i32 first, i64 row) {
    const i32 count = max(min(task.stop_tree - first, N), 0);
    u32 active_tree_mask = (1u << count) - 1;
    if (!task.bootstrap_counts) return active_tree_mask;
    const i32* counts = task.bootstrap_counts + (first - task.first_tree) * task.n_total_rows + row;
#pragma unroll
    for (i32 k = 0; k < N; ++k) {
        if (k < count && counts[k * task.n_total_rows]) active_tree_mask ^= 1u << k;
    }
    return active_tree_mask;
}

__device__ __forceinline__ f64 get_initial_sum(const TraversalTask& task, i64 index) {
    return task.bootstrap_counts ? task.sums[index] : 0.0;
}

__device__ __forceinline__ f64 finalize_sum(const TraversalTask& task, f64 sum) {
    return task.bootstrap_counts ? sum : sum / (task.stop_tree - task.first_tree);
}

// One row of a column-major tile of 32 rows in shared memory. Each lane reads a separate bank.
struct TileRow {
    const OrderedBits* ordered;
    __device__ __forceinline__ OrderedBits read(const PackedForest&, u32 field) const {
        return *(const OrderedBits*)((const u8*)ordered +
                                     field * (u32)(sizeof(OrderedBits) * WARP >> FLAG_BITS));
    }
};

__device__ __forceinline__ u32 get_rotated_index(u32 row, u32 column) {
    return column * WARP + (row + column) % WARP;
}

// Copies a warp's rows to `tile`, rotating each column by its index to avoid bank conflicts. Lanes
// past the last row repeat it. Loads are batched explicitly, since the compiler would not move them
// ahead of the stores.
template <i32 BATCH>
__device__ __forceinline__ void load_tile(const MatrixView& rows, i64 tile_start,
                                          OrderedBits* tile) {
    const i32 lane = lane_index(), last = (i32)min((i64)WARP, rows.n_rows - tile_start) - 1;
    const OrderedBits* elements = (const OrderedBits*)rows.elements + tile_start * rows.row_stride;
    if (rows.column_stride != 1 || rows.n_columns < COLUMN_BATCH || last < WARP - 1) {
        const OrderedBits* lane_elements = elements + min(lane, last) * rows.row_stride;
        for (i32 first = 0; first < rows.n_columns; first += COLUMN_BATCH) {
            const i32 count = min(COLUMN_BATCH, rows.n_columns - first);
            OrderedBits bits[COLUMN_BATCH];
#pragma unroll
            for (i32 k = 0; k < COLUMN_BATCH; ++k) {
                bits[k] = lane_elements[(first + min(k, count - 1)) * rows.column_stride];
            }
#pragma unroll
            for (i32 k = 0; k < COLUMN_BATCH; ++k) {
                if (k < count) tile[get_rotated_index(lane, first + k)] = bits[k];
            }
        }
        return;
    }
    for (i32 column = lane; column < rows.n_columns; column += WARP) {
#pragma unroll 1
        for (i32 first = 0; first < WARP; first += BATCH) {
            OrderedBits bits[BATCH];
#pragma unroll
            for (i32 k = 0; k < BATCH; ++k)
                bits[k] = elements[(first + k) * rows.row_stride + column];
#pragma unroll
            for (i32 k = 0; k < BATCH; ++k) tile[get_rotated_index(first + k, column)] = bits[k];
        }
    }
}

// Converts a loaded tile to the layout and ordered bits of `TileRow`. Returns whether it contains
// NaN.
__device__ __forceinline__ bool convert_tile(const PackedForest& packed, i32 n_columns,
                                             const TraversalTask& task, OrderedBits* tile) {
    constexpr i32 STEP = 4;
    const i32 lane = lane_index();
    OrderedBits max_value = 0, min_value = 0;
    for (i32 first = 0; first < n_columns; first += STEP) {
        OrderedBits ordered[STEP];
#pragma unroll
        for (i32 k = 0; k < STEP; ++k) {
            ordered[k] =
                bits_to_ordered(tile[get_rotated_index(lane, min(first + k, n_columns - 1))]);
            max_value = max(max_value, ordered[k]);
            min_value = min(min_value, ordered[k]);
        }
        __syncwarp();
#pragma unroll
        for (i32 k = 0; k < STEP; ++k) {
            if (first + k < n_columns) tile[(first + k) * WARP + lane] = ordered[k];
        }
    }
    const bool is_finite = min_value > -INFINITE && max_value < INFINITE;
    for (i32 column = 0; (CATEGORIES || !is_finite) && column < n_columns; ++column) {
        OrderedBits& element = tile[column * WARP + lane];
        if (is_infinite(element)) atomicMin(task.infinite_column, column);
        if (CATEGORIES) element = to_traversal_bits(packed, column, element);
    }
    return __any_sync(ALL_LANES, max_value == MISSING);
}

// Warp-wide: traverses the trees with the 32 rows from `tile_start`, one row per lane.
template <i32 TREE_BATCH, i32 LOAD_BATCH>
__device__ __forceinline__ void traverse_tile(const PackedForest& packed, const MatrixView& rows,
                                              const TraversalTask& task, const Node* nodes,
                                              u64* scratch, i64 tile_start) {
    const i32 value_count = packed.value_count, n_shared_outputs = task.leaves ? 0 : value_count;
    f64* sums = (f64*)scratch + warp_index() * WARP * n_shared_outputs + lane_index();
    OrderedBits* tiles = (OrderedBits*)(scratch + blockDim.x * n_shared_outputs);
    OrderedBits* tile = tiles + warp_index() * WARP * rows.n_columns;
    TileRow ordered{tile + lane_index()};

    __syncwarp();
    load_tile<LOAD_BATCH>(rows, tile_start, tile);
    __syncwarp();
    const bool has_missing = convert_tile(packed, rows.n_columns, task, tile);
    if (tile_start + lane_index() >= rows.n_rows) return;

    const i64 row = task.first_row + tile_start + lane_index();
    for (i32 output_index = 0; output_index < n_shared_outputs; ++output_index) {
        sums[output_index * WARP] = get_initial_sum(task, row * value_count + output_index);
    }
    for (i32 tree = task.first_tree; tree < task.stop_tree; tree += TREE_BATCH) {
        const u32 active_tree_mask = get_active_tree_mask<TREE_BATCH>(task, tree, row);
        i32 leaf_payloads[TREE_BATCH];
        if (has_missing)
            traverse_trees<true>(packed, nodes, ordered, tree, active_tree_mask, leaf_payloads);
        else
            traverse_trees<false>(packed, nodes, ordered, tree, active_tree_mask, leaf_payloads);
        if (task.leaves || value_count > MAX_UNROLLED_OUTPUTS) {
#pragma unroll
            for (i32 k = 0; k < TREE_BATCH; ++k) {
                if (!(active_tree_mask >> k & 1)) continue;
                if (task.leaves)
                    task.leaves[row * task.stop_tree + tree + k] = leaf_payloads[k];
                else
                    add_leaf(packed, leaf_payloads[k], sums, WARP);
            }
            continue;
        }
        for (i32 output_index = 0; output_index < value_count; ++output_index) {
            f64 values[TREE_BATCH];  // all loads start before the first addition waits
#pragma unroll
            for (i32 k = 0; k < TREE_BATCH; ++k) {
                values[k] = get_leaf_output(packed, leaf_payloads[k], output_index);
            }
            f64 sum = sums[output_index * WARP];
#pragma unroll
            for (i32 k = 0; k < TREE_BATCH; ++k) {
                if (active_tree_mask >> k & 1) sum += values[k];
            }
            sums[output_index * WARP] = sum;
        }
    }
    for (i32 output_index = 0; output_index < n_shared_outputs; ++output_index) {
        task.sums[row * value_count + output_index] = finalize_sum(task, sums[output_index * WARP]);
    }
}

// One thread per row. Warps do not synchronize, so one loads its tile while the others traverse.
extern "C" __global__ void __launch_bounds__(256, 4)
    traverse_row_per_thread(PackedForest packed, MatrixView rows, TraversalTask task) {
    const i64 tile_start = global_thread_index() - lane_index();
    if (tile_start >= rows.n_rows) return;
    // As many trees as fit in 64 registers.
    traverse_tile<CATEGORIES ? 3 : 4, 8>(packed, rows, task, packed.nodes, dynamic_shared,
                                         tile_start);
}

// For forests that fit in shared memory together with the tiles. Blocks are persistent.
extern "C" __global__ void __launch_bounds__(512, 1)
    traverse_row_per_thread_shared(PackedForest packed, MatrixView rows, TraversalTask task,
                                   i32 n_nodes) {
    // Tiles are scheduled dynamically, since warps on a busier scheduler run slower.
    u32* const n_claimed = (u32*)dynamic_shared;
    // Only 8-byte alignment is guaranteed.
    Node* nodes = (Node*)(dynamic_shared + 1 + (WIDE ? (u64)(dynamic_shared + 1) / 8 % 2 : 0));
    u64* const scratch = (u64*)(nodes + n_nodes);
    if (threadIdx.x == 0) *n_claimed = 0;
    for (i32 index = threadIdx.x; index < n_nodes; index += blockDim.x)
        nodes[index] = packed.nodes[index];
    __syncthreads();
    while (true) {
        const u32 tile_index =
            __shfl_sync(ALL_LANES, lane_index() ? 0 : atomicAdd(n_claimed, 1u), 0);
        const i64 tile_start = ((i64)tile_index * gridDim.x + blockIdx.x) * WARP;
        if (tile_start >= rows.n_rows) return;
        // Occupancy is low, so each warp must hide latency with larger batches.
        traverse_tile<WIDE ? 4 : 8, WIDE ? 16 : 32>(packed, rows, task, nodes, scratch, tile_start);
    }
}

// One warp per row and one lane per tree, for few, wide or sparse rows, or many classes. Lane c
// sums outputs c, c + 32 and so on, the first of them in a register.
extern "C" __global__ void traverse_row_per_warp(PackedForest packed, MatrixView rows,
                                                 TraversalTask task) {
    const i32 lane = lane_index(), value_count = packed.value_count;
    if (global_thread_index() / WARP >= rows.n_rows) return;
    const i64 row = task.first_row + global_thread_index() / WARP;
    MatrixRow elements(rows, global_thread_index() / WARP);
    find_infinite_column(elements, task.infinite_column);

    f64* sums = task.leaves ? nullptr : task.sums + row * value_count;
    f64 first_sum =
        sums && lane < value_count ? get_initial_sum(task, row * value_count + lane) : 0.0;
    for (i32 output_index = lane + WARP; sums && output_index < value_count; output_index += WARP) {
        sums[output_index] = get_initial_sum(task, row * value_count + output_index);
    }
    for (i32 first = task.first_tree; first < task.stop_tree; first += WARP) {
        const bool active_tree_mask = get_active_tree_mask<1>(task, first + lane, row);
        i32 leaf_payloads[1];
        traverse_trees(packed, packed.nodes, elements, first + lane, active_tree_mask,
                       leaf_payloads);
        if (task.leaves) {
            if (active_tree_mask)
                task.leaves[row * task.stop_tree + first + lane] = leaf_payloads[0];
            continue;
        }
        // All lanes fetch their leaves at once, so that the loop finds them in the cache.
        const f64 lane_first_output =
            active_tree_mask ? get_leaf_output(packed, leaf_payloads[0], 0) : 0.0;
        for (u32 pending = __ballot_sync(ALL_LANES, active_tree_mask); pending;
             pending &= pending - 1) {
            const i32 leaf_payload = __shfl_sync(ALL_LANES, leaf_payloads[0], __ffs(pending) - 1);
            const f64 first_output = __shfl_sync(ALL_LANES, lane_first_output, __ffs(pending) - 1);
            if (lane < value_count)
                first_sum += lane ? get_leaf_output(packed, leaf_payload, lane) : first_output;
            if (leaf_payload >= 0) {
                for (i32 output_index = lane + WARP; output_index < value_count;
                     output_index += WARP) {
                    sums[output_index] += get_leaf_output(packed, leaf_payload, output_index);
                }
            } else if (~leaf_payload >= WARP && ~leaf_payload < value_count &&
                       ~leaf_payload % WARP == lane) {
                sums[~leaf_payload] += 1.0;
            }
        }
    }
    for (i32 output_index = lane; sums && output_index < value_count; output_index += WARP) {
        sums[output_index] =
            finalize_sum(task, output_index == lane ? first_sum : sums[output_index]);
    }
}

extern "C" __global__ void average_out_of_bag(f64* sums, const i32* n_trees, i64 n_rows,
                                              i32 value_count) {
    const i64 index = global_thread_index();
    if (index >= n_rows * value_count) return;
    const i32 count = n_trees[index / value_count];
    sums[index] = count ? sums[index] / count : __longlong_as_double(0x7ff8000000000000LL);
}
