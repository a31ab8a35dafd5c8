"""Traversing small trees by evaluating every split on a block of rows, with SIMD comparisons.

A row's position is the leftmost leaf of its current node, in one byte. A sweep visits the splits in
preorder, and moves the rows that are at a split and exceed its threshold to its right child. That
evaluates more splits than a descent does, but each for many rows per instruction.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gpuforest._runtime.jit import (
    Pointer,
    advance,
    get_item_size,
    get_pointer,
    jit_entry_point,
    jit_inline,
    to_pointers,
)
from gpuforest.backends.cpu.packing import PackedForest, to_unsigned
from gpuforest.backends.cpu.row_blocks import (
    HAS_INFINITY,
    MatrixView,
    allocate_ordered_bits,
    get_row_offset,
    get_slot_mask,
    load_rows,
)
from gpuforest.backends.cpu.traversal_loops import (
    CACHE_LINE_BYTES,
    PAYLOADS_PER_CACHE_LINE,
    add_leaf,
    get_child_distance,
    get_feature_offset,
)
from gpuforest.backends.cpu.vector_ir import (
    INT64,
    LANES,
    broadcast,
    load_vector,
    shuffle_vectors,
    store_vector,
)
from gpuforest.model.forest import Forest
from gpuforest.model.nodes import expand_leaf_values

SWEEP_ROWS = 128  # their positions take four registers
SPLIT_BYTES_PER_STEP = 80  # comparing this many bytes costs as much as one step in a heap
_MAX_LEAVES = 256
_MAX_EXPANDED_VALUES = 2  # per leaf
_VECTOR_BYTES = 32
_BYTE = ir.IntType(8)


class SweepForest(NamedTuple):
    leaf_start: Pointer  # int64 (n_trees + 1,)
    # (n_splits, 2) in preorder: the smallest signed ordered bits that go right, and the offset of
    # the slot in a tile.
    splits: Pointer
    positions: Pointer  # uint8 (n_splits, 2): of the split, and of its right child
    leaf_payloads: Pointer  # int32 (n_leaves,)
    leaf_values: Pointer  # float64 (n_leaves, value_count); empty if there are many values per leaf


def is_sweep_faster(forest: Forest, packed: PackedForest) -> bool:
    """Return whether `forest` can be swept, and at a lower cost than descending its trees."""
    split_bytes = packed.nodes.itemsize * (forest.n_leaves // forest.n_trees)
    heap_steps = packed.heap_depth or 2 * packed.mean_depth  # other layouts cost twice as much
    return (
        split_bytes <= SPLIT_BYTES_PER_STEP * heap_steps
        and not packed.n_categorical  # each tree has its own ranks
        and np.diff(forest.leaf_start).max() <= _MAX_LEAVES
    )


def build_sweep_forest(forest: Forest, packed: PackedForest) -> SweepForest:
    n_splits, is_expanded = len(forest.feature), forest.value_count <= _MAX_EXPANDED_VALUES
    sweep = SweepForest(
        leaf_start=forest.leaf_start.astype(np.int64),
        splits=np.empty((n_splits, 2), f"i{packed.nodes.itemsize}"),
        positions=np.empty((n_splits, 2), np.uint8),
        leaf_payloads=np.empty(forest.n_leaves, np.int32),
        leaf_values=expand_leaf_values(forest.to_host()) if is_expanded else np.empty((0, 0)),
    )
    _list_splits(packed, sweep, forest.n_trees, np.empty((_MAX_LEAVES, 2), np.int64))
    return sweep


def sweep_rows(
    packed: PackedForest,
    sweep: SweepForest,
    rows: MatrixView,
    row_slice: slice,
    sums: np.ndarray,
    leaves: np.ndarray,
) -> bool:
    """Fill `leaves`, or `sums` with the mean leaf values. Return False on an infinity."""
    tiles = allocate_ordered_bits(packed, rows, SWEEP_ROWS)
    buffer = np.empty(tiles.nbytes + CACHE_LINE_BYTES, np.uint8)
    columns = buffer[-buffer.ctypes.data % CACHE_LINE_BYTES :][: tiles.nbytes].view(
        sweep.splits.dtype
    )
    scratch = (tiles, columns, np.empty((PAYLOADS_PER_CACHE_LINE, SWEEP_ROWS), np.uint8))
    bounds = (row_slice.start, row_slice.stop, len(sweep.leaf_start) - 1)
    return _sweep_blocks(packed, sweep, rows, scratch, bounds, sums, leaves)


@jit_entry_point
def _list_splits(
    packed_arrays: PackedForest, sweep: SweepForest, n_trees: int, stack: np.ndarray
) -> None:
    """Fill `sweep` from the packed nodes. `stack` has pairs of a right child and its split."""
    packed, n_splits = to_pointers(packed_arrays), 0
    for tree in range(n_trees):
        node, position, stack_size = packed.roots[tree], 0, 0
        while True:
            while get_child_distance(packed, node):
                left = node + get_child_distance(packed, node)
                offset = get_feature_offset(packed, node, 2 * packed.missing_left - 1)
                if offset:  # slot 0 pads a heap below a leaf
                    threshold = to_unsigned(np.int64(packed.nodes[2 * node]), packed.wide)
                    sweep.splits[n_splits, 0], sweep.splits[n_splits, 1] = threshold + 1, offset
                    sweep.positions[n_splits, 0] = position
                    stack[stack_size, 0], stack[stack_size, 1] = left + 1, n_splits
                    stack_size += 1
                    n_splits += 1
                node = left
            sweep.leaf_payloads[sweep.leaf_start[tree] + position] = packed.nodes[2 * node]
            if not stack_size:
                break
            stack_size -= 1
            position += 1
            node = stack[stack_size, 0]
            sweep.positions[stack[stack_size, 1], 1] = position


@jit_entry_point
def _sweep_blocks(
    packed_arrays: PackedForest,
    sweep_arrays: SweepForest,
    rows: MatrixView,
    scratch: tuple[np.ndarray, np.ndarray, np.ndarray],
    bounds: tuple[int, int, int],
    sums: np.ndarray,
    leaves: np.ndarray,
) -> bool:
    packed, sweep = to_pointers(packed_arrays), to_pointers(sweep_arrays)
    tiles, columns = get_pointer(scratch[0]), get_pointer(scratch[1])
    positions, value_count = get_pointer(scratch[2]), sums.shape[1]
    first_row, stop_row, n_trees = bounds
    for block_start in range(first_row, stop_row, SWEEP_ROWS):
        n_rows = min(SWEEP_ROWS, stop_row - block_start)
        input_flags = load_rows(packed, rows, block_start, n_rows, tiles, 0)
        if input_flags & HAS_INFINITY:
            return False
        mask = get_slot_mask(packed, input_flags)
        _transpose_tiles(packed, tiles, mask, columns)
        block_sums = advance(get_pointer(sums), block_start * value_count)
        block_leaves = advance(get_pointer(leaves), block_start * leaves.shape[1])
        for first_tree in range(0, n_trees, PAYLOADS_PER_CACHE_LINE):
            n_swept = min(PAYLOADS_PER_CACHE_LINE, n_trees - first_tree)
            leaf_start = advance(sweep.leaf_start, first_tree)
            for index in range(n_swept):
                first_leaf, out = leaf_start[index], advance(positions, index * SWEEP_ROWS)
                first = 2 * (first_leaf - first_tree - index)
                _sweep_tree(
                    advance(sweep.splits, first), advance(sweep.positions, first),
                    leaf_start[index + 1] - first_leaf - 1, columns, mask, out,
                )  # fmt: skip
                if value_count:
                    _add_values(packed, sweep, first_leaf, out, n_rows, value_count, block_sums)
            for row in range(0 if value_count else n_rows):
                row_leaves = advance(block_leaves, row * n_trees + first_tree)
                for index in range(n_swept):
                    leaf = leaf_start[index] + positions[index * SWEEP_ROWS + row]
                    row_leaves[index] = sweep.leaf_payloads[leaf]
        for index in range(n_rows * value_count):
            block_sums[index] /= n_trees
    return True


@jit_inline
def _transpose_tiles(packed: PackedForest, tiles: Pointer, mask: int, columns: Pointer) -> None:
    """Make each slot's rows consecutive, and signed because AVX2 has no unsigned comparison."""
    sign_bit = 1 << 8 * get_item_size(tiles) - 1
    for first in range(0, mask, packed.missing_left):
        for offset in range(first + LANES, first + packed.n_slots * LANES, LANES):
            column = advance(columns, offset * (SWEEP_ROWS // LANES))
            for row in range(0, SWEEP_ROWS, LANES):
                source = advance(tiles, get_row_offset(packed, row) + offset)
                _store_xor_lanes(source, sign_bit, advance(column, row))


@jit_inline
def _add_values(
    packed: PackedForest,
    sweep: SweepForest,
    first_leaf: int,
    positions: Pointer,
    n_rows: int,
    value_count: int,
    sums: Pointer,
) -> None:
    values = advance(sweep.leaf_values, first_leaf * value_count)
    if value_count == 1:
        for row in range(n_rows):
            sums[row] += values[positions[row]]
    elif value_count == _MAX_EXPANDED_VALUES:
        for row in range(n_rows):
            pair = advance(values, 2 * np.int64(positions[row]))
            sums[2 * row], sums[2 * row + 1] = sums[2 * row] + pair[0], sums[2 * row + 1] + pair[1]
    else:
        for row in range(n_rows):
            leaf_payload = sweep.leaf_payloads[first_leaf + positions[row]]
            add_leaf(advance(sums, row * value_count), packed.values, leaf_payload, value_count)


@intrinsic
def _store_xor_lanes(context: Any, source: Any, bits: Any, out: Any) -> Any:
    """Write eight elements of `source` to `out`, with `bits` inverted."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        group = load_vector(builder, args[0], args[1].type, INT64(0))
        store_vector(builder, builder.xor(group, broadcast(builder, args[1])), args[2], INT64(0))
        return context.get_dummy_value()

    return types.none(source, out.dtype, out), build


def _compare_to_bytes(builder: Any, column: Any, first_row: int, threshold: Any) -> Any:
    """Return a byte mask of the rows below `threshold`: byte k of element j is row j of vector k.

    Blends keep every byte in its position. Packing the masks in order would also need permutations.
    """
    lanes, masks = threshold.type.count, []
    for row in range(first_row, first_row + _VECTOR_BYTES, lanes):
        group = load_vector(builder, column, threshold.type.element, INT64(row), lanes)
        # In this direction, AVX2 can compare with an operand in memory.
        is_below = builder.sext(builder.icmp_signed("<", group, threshold), group.type)
        masks.append(builder.bitcast(is_below, ir.VectorType(_BYTE, _VECTOR_BYTES)))
    while half := len(masks) // 2:
        indices = [byte + _VECTOR_BYTES * bool(byte & half) for byte in range(_VECTOR_BYTES)]
        pairs = zip(masks[:half], masks[half:], strict=True)
        masks = [shuffle_vectors(builder, *pair, indices) for pair in pairs]
    return masks[0]


@intrinsic
def _sweep_tree(
    context: Any, splits: Any, positions: Any, n_splits: Any, columns: Any, mask: Any, out: Any
) -> Any:
    """Write the leaf of each of `SWEEP_ROWS` rows to the bytes `out`."""
    item_size = splits.dtype.bitwidth // 8
    lanes = _VECTOR_BYTES // item_size

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        zeros = ir.VectorType(_BYTE, _VECTOR_BYTES)(None)
        first_rows = range(0, SWEEP_ROWS, _VECTOR_BYTES)
        slots = [cgutils.alloca_once_value(builder, zeros) for _ in first_rows]
        with cgutils.for_range(builder, args[2]) as loop:
            first = builder.shl(loop.index, INT64(1))
            threshold, word, position, right = (
                builder.load(builder.gep(pointer, [builder.add(first, INT64(field))]))
                for pointer in args[:2]
                for field in range(2)
            )
            offset = builder.and_(context.cast(builder, word, splits.dtype, types.int64), args[4])
            column = builder.gep(args[3], [builder.mul(offset, INT64(SWEEP_ROWS // LANES))])
            threshold = broadcast(builder, threshold, lanes)
            position, right = (
                broadcast(builder, each, _VECTOR_BYTES) for each in (position, right)
            )
            for first_row, slot in zip(first_rows, slots, strict=True):
                current = builder.load(slot)
                is_here = builder.sext(builder.icmp_unsigned("==", current, position), zeros.type)
                is_right = builder.not_(_compare_to_bytes(builder, column, first_row, threshold))
                moves = builder.icmp_signed("<", builder.and_(is_here, is_right), zeros)
                builder.store(builder.select(moves, right, current), slot)
        order = [row % lanes * item_size + row // lanes for row in range(_VECTOR_BYTES)]
        for first_row, slot in zip(first_rows, slots, strict=True):
            ordered = shuffle_vectors(builder, builder.load(slot), zeros, order)
            store_vector(builder, ordered, args[5], INT64(first_row))
        return context.get_dummy_value()

    return types.none(splits, positions, types.int64, columns, types.int64, out), build
