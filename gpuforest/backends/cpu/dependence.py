"""Predictions for every cell of a grid. The counterpart of kernels/dependence.cu.

A block of rows descends a tree level by level, without branches, so that the steps of different
rows overlap. A split on a grid column divides a row's box (see backends/grid.py). The boxes at the
leaves are disjoint, so each cell adds one leaf per tree, in tree order, as a prediction does.
"""

from typing import Any, NamedTuple

import numpy as np

from gpuforest._runtime.jit import (
    Pointer,
    advance,
    get_pointer,
    jit_entry_point,
    jit_inline,
    jit_inner,
    prefetch,
    select_branchless,
    to_pointers,
)
from gpuforest.backends.base import Backend
from gpuforest.backends.constants import LEAF_VALUE
from gpuforest.backends.cpu.packing import PackedForest, get_packed_forest
from gpuforest.backends.cpu.row_blocks import (
    HAS_INFINITY,
    HAS_MISSING,
    MatrixView,
    allocate_ordered_bits,
    clear_sparse,
    get_row_offset,
    get_slot_mask,
    load_rows,
    make_matrix_view,
    rank_categories,
    rank_lane,
    store_value,
)
from gpuforest.backends.cpu.simd import add_to_range
from gpuforest.backends.cpu.traversal_loops import (
    get_child_distance,
    get_feature_offset,
    is_unseen,
    step_to_child,
)
from gpuforest.backends.cpu.traverse import choose_block_rows, move_to_host, run_on_rows
from gpuforest.backends.cpu.vector_ir import LANES
from gpuforest.backends.grid import SEGMENT_COUNT, Grid
from gpuforest.data.dataset import Dataset
from gpuforest.model.forest import Forest

SUMS_BYTES = 512 << 10  # per block, so that they stay in the L2 cache
CELLS_PER_TRAVERSAL = 16  # adding a leaf to this many costs about one traversal
# A box is its row's offset in `ordered_bits`, the row, and the start and stop on each axis.
BOX_FIELDS, ROW_OFFSET, ROW, RANGES = 6, 0, 1, 2
SLOTS_PER_COLUMN = 3


class _Scratch(NamedTuple):
    """One thread's work arrays. A traversal is int64: its node << 32 | the index of its box."""

    ordered_bits: Pointer
    point_bits: Pointer  # a tile, in which one grid point at a time is converted
    keys: Pointer  # (2, SLOTS_PER_COLUMN, n_points): each position's slots, NaN last and first
    boxes: Pointer  # int32 (capacity, BOX_FIELDS)
    active: Pointer  # traversals
    at_grid_split: Pointer
    at_leaf: Pointer
    sums: Pointer  # float64 (n_rows, n_outputs, n_outer, n_inner), and padding
    n_rows: int  # capacity


def predict_grid(backend: Backend, forest: Forest, dataset: Dataset, grid: Grid) -> np.ndarray:
    """Predict each row with the values of each cell; see `DependenceStage`."""
    dataset = move_to_host(dataset)
    rows, _buffers = make_matrix_view(dataset.values)
    packed = get_packed_forest(forest, rows.get_item_size == 8, LEAF_VALUE, backend.n_threads)
    grid = grid._replace(points=grid.points.astype(np.float64))
    n_cells = grid.n_outer * grid.n_inner
    means = np.empty((dataset.n_rows, grid.n_outputs, n_cells))
    max_rows = min(choose_block_rows(forest, packed), max(1, SUMS_BYTES // means[0].nbytes))
    max_boxes = min(n_cells, SEGMENT_COUNT**2 * int(np.diff(forest.leaf_start).max()))
    unseen_ends_path = forest.is_isolation_forest and packed.n_categorical > 0

    def predict_slice(row_slice: slice) -> bool:
        n_rows = min(max_rows, row_slice.stop - row_slice.start)
        capacity = n_rows * max_boxes + 1  # branchless appends write one past the end
        active, at_grid_split, at_leaf = np.empty((3, capacity), np.int64)
        scratch = _Scratch(
            ordered_bits=allocate_ordered_bits(packed, rows, n_rows),
            point_bits=allocate_ordered_bits(packed, rows, 1),
            keys=np.empty(2 * SLOTS_PER_COLUMN * len(grid.points), packed.nodes.dtype),
            boxes=np.empty(capacity * BOX_FIELDS, np.int32),
            active=active,
            at_grid_split=at_grid_split,
            at_leaf=at_leaf,
            sums=np.zeros(n_rows * means[0].size + LANES),
            n_rows=n_rows,
        )
        bounds = (row_slice.start, row_slice.stop, forest.n_trees, forest.value_count)
        return _predict_blocks(packed, rows, grid, scratch, bounds, unseen_ends_path, means)

    traversals_per_row = forest.n_trees * (1 + means[0].size // CELLS_PER_TRAVERSAL)
    run_on_rows(backend, dataset, traversals_per_row, predict_slice)
    return means


def add_weighted_rows(
    backend: Backend, values: np.ndarray, weights: np.ndarray, totals: np.ndarray
) -> None:
    _add_weighted_rows(values.reshape(len(values), -1), weights, totals.reshape(-1))


@jit_entry_point
def _add_weighted_rows(values: np.ndarray, weights: np.ndarray, totals: np.ndarray) -> None:
    for row in range(values.shape[0]):
        for index in range(values.shape[1]):
            totals[index] += weights[row] * values[row, index]


@jit_entry_point
def _predict_blocks(
    packed_arrays: PackedForest,
    rows: MatrixView,
    grid_arrays: Grid,
    scratch_arrays: _Scratch,
    bounds: tuple[int, int, int, int],
    unseen_ends_path: bool,
    means: np.ndarray,
) -> bool:
    """Fill the rows of `means` within `bounds`. Return False if a row has an infinity."""
    packed, grid = to_pointers(packed_arrays), to_pointers(grid_arrays)
    scratch = to_pointers(scratch_arrays)
    first_row, stop_row, n_trees, value_count = bounds
    row_size = grid.n_outputs * grid.n_outer * grid.n_inner
    for block_start in range(first_row, stop_row, scratch.n_rows):
        n_rows = min(scratch.n_rows, stop_row - block_start)
        input_flags = load_rows(packed, rows, block_start, n_rows, scratch.ordered_bits, 0)
        if input_flags & HAS_INFINITY:
            return False
        mask = get_slot_mask(packed, input_flags)
        for tree in range(n_trees):
            rank_categories(packed, tree, n_rows, scratch.ordered_bits, mask)
            order_index = min(tree, grid.n_orders - 1)
            order = advance(grid.order, order_index * (grid.n_outer + grid.n_inner))
            if order_index == tree:
                _convert_points(packed, grid, scratch, tree, order)
            n_boxes = _start_traversals(packed, grid, scratch, tree, order_index, n_rows)
            n_leaves = _descend_tree(packed, grid, scratch, order, n_boxes, mask, unseen_ends_path)
            _add_leaves(packed, grid, scratch, order, n_leaves, value_count)
        block_means = advance(get_pointer(means), block_start * row_size)
        for index in range(n_rows * row_size):
            block_means[index] = scratch.sums[index] / n_trees
            scratch.sums[index] = 0.0
        clear_sparse(packed, rows, block_start, n_rows, scratch.ordered_bits)
    return True


@jit_inline
def _get_slot_range(packed: PackedForest, column: int) -> tuple[Any, Any]:
    """Return the first and the stop offset of a column's slots, equal if no split reads it."""
    if column < 0 or packed.slot[column] == 0:
        return 0, 0
    first = np.int64(packed.slot[column]) * LANES
    return first, first + LANES * (SLOTS_PER_COLUMN if packed.category_counts[column] else 1)


@jit_inner
def _convert_points(
    packed: PackedForest, grid: Grid, scratch: _Scratch, tree: int, order: Pointer
) -> None:
    """Fill `scratch.keys` with the bits that a row with each grid point would have in `tree`."""
    n_points, tile = grid.n_outer + grid.n_inner, scratch.point_bits
    for position in range(n_points):
        is_inner = position >= grid.n_outer
        column = grid.inner_column if is_inner else grid.outer_column
        first, stop = _get_slot_range(packed, column)
        if first == stop:
            continue
        store_value(packed, tile, column, grid.points[is_inner * grid.n_outer + order[position]])
        if packed.category_counts[column]:
            start = tree * packed.categories_per_tree + packed.category_start[column]
            mask = get_slot_mask(packed, HAS_MISSING)
            rank_lane(packed, advance(packed.category_rank, start), advance(tile, first), 0, mask)
        for slot in range((stop - first) // LANES):
            keys, offset = advance(scratch.keys, slot * n_points + position), first + slot * LANES
            keys[0] = tile[offset]
            keys[SLOTS_PER_COLUMN * n_points] = tile[offset + packed.missing_left]


@jit_inner
def _start_traversals(
    packed: PackedForest, grid: Grid, scratch: _Scratch, tree: int, order_index: int, n_rows: int
) -> int:
    """Put a box at the root for each row and each pair of segments. Return their count."""
    outer = advance(grid.segment_start, order_index * 2 * (SEGMENT_COUNT + 1))
    inner, n_boxes = advance(outer, SEGMENT_COUNT + 1), 0
    for pair in range(SEGMENT_COUNT * SEGMENT_COUNT):
        first, second = advance(outer, pair // SEGMENT_COUNT), advance(inner, pair % SEGMENT_COUNT)
        for row in range(n_rows if first[0] < first[1] and second[0] < second[1] else 0):
            box = advance(scratch.boxes, n_boxes * BOX_FIELDS)
            box[ROW_OFFSET], box[ROW] = get_row_offset(packed, row), row
            box[RANGES], box[RANGES + 1] = first[0], first[1]
            box[RANGES + 2], box[RANGES + 3] = second[0], second[1]
            scratch.active[n_boxes] = packed.roots[tree] << 32 | n_boxes
            n_boxes += 1
    return n_boxes


@jit_inline
def _unpack_traversal(scratch: _Scratch, traversal: int) -> tuple[int, Pointer]:
    """Return the node and the box."""
    box = advance(scratch.boxes, (traversal & 0xFFFF_FFFF) * BOX_FIELDS)
    return traversal >> 32 & 0xFFFF_FFFF, box


@jit_inner
def _descend_tree(
    packed: PackedForest,
    grid: Grid,
    scratch: _Scratch,
    order: Pointer,
    n_boxes: int,
    mask: int,
    unseen_ends_path: bool,
) -> int:
    """Advance the `n_boxes` active traversals to their leaves. Return the size of `at_leaf`."""
    outer_first, outer_stop = _get_slot_range(packed, grid.outer_column)
    inner_first, inner_stop = _get_slot_range(packed, grid.inner_column)
    n_active, n_leaves, depth = n_boxes, 0, 0
    while n_active:
        depth += 1
        if unseen_ends_path:
            n_active = _end_unseen_paths(packed, grid, scratch, order, n_active, mask, depth)
        n_remaining = 0
        n_splits: Any = 0
        for index in range(n_active):
            traversal = scratch.active[index]
            node, box = _unpack_traversal(scratch, traversal)
            offset = get_feature_offset(packed, node, packed.missing_left - 1)
            is_leaf = get_child_distance(packed, node) == 0
            is_grid_split = (
                np.uint64(offset - outer_first) < np.uint64(outer_stop - outer_first)
            ) | (np.uint64(offset - inner_first) < np.uint64(inner_stop - inner_first))
            child = step_to_child(
                packed, node, advance(scratch.ordered_bits, box[ROW_OFFSET]), mask
            )
            prefetch(packed.nodes, 2 * child)
            scratch.active[n_remaining] = traversal + (child - node << 32)
            scratch.at_grid_split[n_splits] = scratch.at_leaf[n_leaves] = traversal
            n_remaining += not (is_leaf | is_grid_split)
            n_splits += is_grid_split
            n_leaves += is_leaf
        n_active, n_boxes = _split_boxes(packed, grid, scratch, n_splits, n_remaining, n_boxes)
    return n_leaves


@jit_inline
def _find_keys(
    packed: PackedForest, grid: Grid, scratch: _Scratch, node: int
) -> tuple[int, Pointer]:
    """Return the axis that a split reads, or -1, and the keys that it compares on that axis."""
    offset = get_feature_offset(packed, node, packed.missing_left - 1)
    outer_first, outer_stop = _get_slot_range(packed, grid.outer_column)
    inner_first, inner_stop = _get_slot_range(packed, grid.inner_column)
    is_outer = (offset >= outer_first) & (offset < outer_stop)
    is_inner = (offset >= inner_first) & (offset < inner_stop)
    slot = (offset - (inner_first if is_inner else outer_first)) >> 3
    slot += SLOTS_PER_COLUMN * (get_feature_offset(packed, node, packed.missing_left) != 0)
    keys = advance(scratch.keys, slot * (grid.n_outer + grid.n_inner) + is_inner * grid.n_outer)
    return is_outer + 2 * is_inner - 1, keys


@jit_inner
def _split_boxes(
    packed: PackedForest, grid: Grid, scratch: _Scratch, n_splits: int, n_active: int, n_boxes: int
) -> tuple[int, int]:
    """Send each box of `at_grid_split` to one child, or divide it. Return the new counts."""
    for index in range(n_splits):
        traversal = scratch.at_grid_split[index]
        node, box = _unpack_traversal(scratch, traversal)
        axis, keys = _find_keys(packed, grid, scratch, node)
        field, threshold = RANGES + 2 * axis, packed.nodes[2 * node]
        start, stop = np.int64(box[field]), np.int64(box[field + 1])
        # The search takes a fixed number of steps, so that its exit is predictable.
        boundary, count = start, max(grid.n_outer, grid.n_inner)
        while count > 1:
            half = count >> 1
            probe = min(boundary + half, stop - 1)
            boundary = select_branchless(keys[probe] <= threshold, probe, boundary)
            count -= half
        boundary += keys[boundary] <= threshold
        is_divided = (boundary > start) & (boundary < stop)
        right_box = advance(scratch.boxes, n_boxes * BOX_FIELDS)
        for box_field in range(BOX_FIELDS):
            right_box[box_field] = box[box_field]
        right_box[field], box[field + 1] = boundary, select_branchless(is_divided, boundary, stop)
        distance = get_child_distance(packed, node)
        scratch.active[n_active] = traversal + (distance + (boundary == start) << 32)
        scratch.active[n_active + 1] = node + distance + 1 << 32 | n_boxes
        n_active += 1 + is_divided
        n_boxes += is_divided
    return n_active, n_boxes


@jit_inner
def _end_unseen_paths(
    packed: PackedForest,
    grid: Grid,
    scratch: _Scratch,
    order: Pointer,
    n_active: int,
    mask: int,
    depth: int,
) -> int:
    """Add `depth` for each isolation path that meets an unseen category. Return the new count."""
    n_remaining = 0
    for index in range(n_active):
        node, box = _unpack_traversal(scratch, scratch.active[index])
        axis, keys = _find_keys(packed, grid, scratch, node)
        if axis < 0:
            bits = scratch.ordered_bits[box[ROW_OFFSET] + get_feature_offset(packed, node, mask)]
        else:
            bits = keys[box[RANGES + 2 * axis]]
        if is_unseen(packed, np.int64(bits)):
            _add_to_box(packed, grid, scratch, order, box, 0, np.float64(depth))
        else:
            scratch.active[n_remaining] = scratch.active[index]
            n_remaining += 1
    return n_remaining


@jit_inner
def _add_leaves(
    packed: PackedForest,
    grid: Grid,
    scratch: _Scratch,
    order: Pointer,
    n_leaves: int,
    value_count: int,
) -> None:
    n_nonzero: Any = 0
    for index in range(n_leaves):  # drops the pure leaves of classes that are not summed
        node, _ = _unpack_traversal(scratch, scratch.at_leaf[index])
        leaf_payload: Any = np.int64(np.int32(packed.nodes[2 * node]))
        prefetch(packed.values, max(leaf_payload, 0) * value_count)
        scratch.at_leaf[n_nonzero] = leaf_payload << 32 | scratch.at_leaf[index] & 0xFFFF_FFFF
        is_summed = np.uint64(~leaf_payload - grid.first_output) < np.uint64(grid.n_outputs)
        n_nonzero += (leaf_payload >= 0) | is_summed
    for index in range(n_nonzero):
        _, box = _unpack_traversal(scratch, scratch.at_leaf[index])
        leaf_payload = scratch.at_leaf[index] >> 32
        if leaf_payload < 0:
            _add_to_box(packed, grid, scratch, order, box, ~leaf_payload - grid.first_output, 1.0)
            continue
        values = advance(packed.values, leaf_payload * value_count + grid.first_output)
        for output in range(grid.n_outputs):
            _add_to_box(packed, grid, scratch, order, box, output, values[output])


@jit_inline
def _add_to_box(
    packed: PackedForest,
    grid: Grid,
    scratch: _Scratch,
    order: Pointer,
    box: Pointer,
    output: int,
    value: float,
) -> None:
    first_line = (box[ROW] * grid.n_outputs + output) * grid.n_outer
    start, stop = np.int64(box[RANGES + 2]), np.int64(box[RANGES + 3])
    for outer in range(box[RANGES], box[RANGES + 1]):
        line_start = (first_line + order[outer]) * grid.n_inner
        if packed.category_counts[grid.inner_column]:
            for inner in range(start, stop):
                scratch.sums[line_start + order[grid.n_outer + inner]] += value
        else:  # numbers have the same order in every tree
            first = line_start + start & -LANES
            sums = advance(scratch.sums, first)
            add_to_range(sums, line_start + start - first, line_start + stop - first, value)
