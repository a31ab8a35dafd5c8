"""Blocks of rows as unsigned ordered bits, so that a traversal step is a single comparison.

A block is a sequence of tiles of `LANES` rows. A tile is a sequence of slots, each with one value
per row and NaN as the maximum. The same slots follow at offset `missing_left` with NaN as the
minimum, but only a block that contains NaN fills and reads those. A categorical column has three
slots: its category codes, and their ranks in the current tree with unseen categories going right
and going left.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.extending import intrinsic

from gpuforest._runtime.arrays import ceil_div
from gpuforest._runtime.jit import (
    Pointer,
    advance,
    float_to_bits,
    get_item_size,
    jit_inline,
    jit_inner,
)
from gpuforest._runtime.ordered_bits import (
    INFINITY_32,
    INFINITY_64,
    MISSING_32,
    MISSING_64,
    to_ordered_64,
)
from gpuforest.backends.cpu.packing import PackedForest, round_to_ordered_32, to_unsigned
from gpuforest.backends.cpu.simd import store_ordered_lanes
from gpuforest.backends.cpu.vector_ir import LANES
from gpuforest.model.forest import UNSEEN_RANK

# Sentinels that no number maps to. The negative ones wrap around to the largest unsigned values.
MIN_BITS, UNSEEN_LEFT, UNSEEN_RIGHT, MAX_BITS = 0, 1, -2, -1
HAS_MISSING, HAS_INFINITY = 1, 2


class MatrixView(NamedTuple):
    """A host matrix as raw addresses, so that one compiled loop serves every dtype and layout."""

    elements: int
    get_item_size: int
    n_columns: int
    row_stride: int  # in elements
    column_stride: int
    indptr: int  # int64; 0 for a dense matrix
    indices: int  # int32


def make_matrix_view(values: Any) -> tuple[MatrixView, object]:
    """Return a view of `values`, and an object that must stay alive while the view is in use."""
    size = values.dtype.itemsize
    if isinstance(values, np.ndarray):
        row_stride, column_stride = values.strides
        rows = MatrixView(
            values.ctypes.data,
            size,
            values.shape[1],
            row_stride // size,
            column_stride // size,
            0,
            0,
        )
        return rows, values
    buffers = (
        np.ascontiguousarray(values.data),
        np.ascontiguousarray(values.indptr, np.int64),
        np.ascontiguousarray(values.indices, np.int32),
    )
    elements, indptr, indices = (buffer.ctypes.data for buffer in buffers)
    return MatrixView(elements, size, values.shape[1], 0, 0, indptr, indices), buffers


def get_row_bytes(packed: PackedForest) -> int:
    return (packed.missing_left // LANES + packed.n_slots) * packed.nodes.itemsize


def allocate_ordered_bits(packed: PackedForest, rows: MatrixView, n_rows: int) -> np.ndarray:
    """Allocate a block. For sparse rows it represents zeros, which `clear_sparse` restores."""
    shape = (ceil_div(n_rows, LANES), packed.missing_left + packed.n_slots * LANES)
    if not rows.indptr:
        return np.empty(shape, packed.nodes.dtype)
    block = np.full(shape, 2**63 if packed.wide else 2**31, packed.nodes.dtype)
    block[:, :LANES] = MIN_BITS
    return block


@intrinsic
def _make_pointer(context: Any, address: Any, dtype: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

    return types.CPointer(dtype.instance_type)(types.int64, dtype), build


@jit_inline
def get_row_offset(packed: PackedForest, row: int) -> int:
    """Return the offset of the row's slot 0 in its block."""
    return (row >> 3) * (packed.missing_left + packed.n_slots * LANES) + (row & (LANES - 1))


@jit_inline
def get_slot_mask(packed: PackedForest, input_flags: int) -> int:
    """Return the mask that extracts a slot's offset from a node, given `load_rows`'s flags."""
    return (2 * packed.missing_left if input_flags & HAS_MISSING else packed.missing_left) - 1


@jit_inline
def store_number(packed: Any, row_bits: Pointer, offset: int, value: float) -> None:
    """Write a number to the slot at `offset`, and to its copy for NaN going left."""
    ordered = to_ordered_64(value) if packed.wide else round_to_ordered_32(value)
    bits = to_unsigned(ordered, packed.wide)
    row_bits[offset] = bits
    row_bits[offset + packed.missing_left] = bits if value == value else MIN_BITS


@jit_inline
def store_value(packed: PackedForest, row_bits: Pointer, column: int, value: float) -> None:
    """Write one value of a column that has a slot."""
    offset = packed.slot[column] * LANES
    if packed.category_counts[column]:
        is_known = (value >= 0) & (value < packed.category_counts[column])
        sentinel = UNSEEN_LEFT if value == value else MIN_BITS
        row_bits[offset] = np.int64(value) + 2 if is_known else sentinel
    else:
        store_number(packed, row_bits, offset, value)


@jit_inline
def _read_element(rows: MatrixView, offset: int) -> float:
    if rows.get_item_size == 4:
        return np.float64(_make_pointer(rows.elements, np.float32)[offset])
    return _make_pointer(rows.elements, np.float64)[offset]


@jit_inline
def _scan_elements(
    elements: Pointer, count: int, stride: int, magnitude: int, infinity: int
) -> int:
    # The inverted exponent is zero, and its predecessor negative, only for an infinity or NaN.
    sign_bit, borrows = magnitude << 1 & ~magnitude, 0
    for index in range(count):
        borrows |= (~float_to_bits(elements[index * stride]) & infinity) - 1
    if not borrows & sign_bit:
        return 0
    has_missing = has_infinity = False
    for index in range(count):
        bits = float_to_bits(elements[index * stride]) & magnitude
        has_missing |= bits > infinity
        has_infinity |= bits == infinity
    return has_missing * HAS_MISSING + has_infinity * HAS_INFINITY


@jit_inner
def _scan_line(rows: MatrixView, offset: int, count: int, stride: int) -> int:
    if rows.get_item_size == 4:
        narrow = advance(_make_pointer(rows.elements, np.float32), offset)
        return _scan_elements(narrow, count, stride, MISSING_32, INFINITY_32)
    wide = advance(_make_pointer(rows.elements, np.float64), offset)
    return _scan_elements(wide, count, stride, MISSING_64, INFINITY_64)


@jit_inner
def load_rows(
    packed: PackedForest,
    rows: MatrixView,
    first_row: int,
    n_rows: int,
    block: Pointer,
    input_flags: int,
) -> int:
    """Convert `n_rows` rows into `block`. Return `input_flags` plus their HAS_* flags."""
    if rows.indptr:
        indptr = advance(_make_pointer(rows.indptr, np.int64), first_row)
        _scatter_sparse(packed, rows, first_row, n_rows, block, False)
        return input_flags | _scan_line(rows, indptr[0], indptr[n_rows] - indptr[0], 1)

    start, row_stride, column_stride = (
        first_row * rows.row_stride,
        rows.row_stride,
        rows.column_stride,
    )
    is_row_major = abs(row_stride) >= abs(column_stride)
    for column in range(0 if is_row_major else rows.n_columns):
        input_flags |= _scan_line(rows, start + column * column_stride, n_rows, row_stride)
    for tile_start in range(0, n_rows, LANES):
        tile = advance(block, get_row_offset(packed, tile_start))
        last = min(LANES, n_rows - tile_start) - 1  # padding lanes repeat the last row
        if is_row_major:  # tile by tile, so that wide rows are still in the cache below
            n_lines, count = last + 1, rows.n_columns
            if row_stride == column_stride * count:
                n_lines, count = 1, n_lines * count
            for line in range(n_lines):
                input_flags |= _scan_line(
                    rows, start + (tile_start + line) * row_stride, count, column_stride
                )
        for lane in range(LANES):
            tile[lane] = MIN_BITS
        for index in range(packed.n_columns):
            column = packed.columns[index]
            offset = start + tile_start * row_stride + column * column_stride
            if index >= packed.n_categorical and rows.get_item_size == get_item_size(block):
                slot = advance(tile, packed.slot[column] * LANES)
                store_ordered_lanes(
                    rows.elements + offset * rows.get_item_size, row_stride, last, slot
                )
                continue
            if index >= packed.n_categorical and get_item_size(block) == 4:
                slot = advance(tile, packed.slot[column] * LANES)
                for lane in range(LANES):
                    value = _read_element(rows, offset + min(lane, last) * row_stride)
                    slot[lane] = to_unsigned(round_to_ordered_32(value), False)
                continue
            for lane in range(LANES):
                store_value(
                    packed,
                    advance(tile, lane),
                    column,
                    _read_element(rows, offset + min(lane, last) * row_stride),
                )
    missing = MAX_BITS if packed.wide else MAX_BITS + 2**32
    for tile_start in range(0, n_rows if input_flags & HAS_MISSING else 0, LANES):
        tile = advance(block, get_row_offset(packed, tile_start))
        for offset in range((1 + 3 * packed.n_categorical) * LANES, packed.n_slots * LANES):
            bits = np.int64(tile[offset])
            tile[offset + packed.missing_left] = MIN_BITS if bits == missing else bits
    return input_flags


@jit_inner
def _scatter_sparse(
    packed: PackedForest,
    rows: MatrixView,
    first_row: int,
    n_rows: int,
    block: Pointer,
    write_zeros: bool,
) -> None:
    indptr = advance(_make_pointer(rows.indptr, np.int64), first_row)
    indices = _make_pointer(rows.indices, np.int32)
    for row in range(n_rows):
        row_bits = advance(block, get_row_offset(packed, row))
        for offset in range(indptr[row], indptr[row + 1]):
            if packed.slot[indices[offset]]:
                store_value(
                    packed,
                    row_bits,
                    indices[offset],
                    0.0 if write_zeros else _read_element(rows, offset),
                )


@jit_inline
def clear_sparse(
    packed: PackedForest, rows: MatrixView, first_row: int, n_rows: int, block: Pointer
) -> None:
    if rows.indptr:
        _scatter_sparse(packed, rows, first_row, n_rows, block, True)


@jit_inner
def rank_categories(
    packed: PackedForest, tree: int, n_rows: int, block: Pointer, mask: int
) -> None:
    """Write the ranks that the block's categories have in `tree`."""
    for index in range(packed.n_categorical):
        column = packed.columns[index]
        ranks = advance(
            packed.category_rank, tree * packed.categories_per_tree + packed.category_start[column]
        )
        for tile_start in range(0, n_rows, LANES):
            slot = advance(block, get_row_offset(packed, tile_start) + packed.slot[column] * LANES)
            for lane in range(LANES):
                rank_lane(packed, ranks, slot, lane, mask)


@jit_inline
def rank_lane(packed: PackedForest, ranks: Pointer, slot: Pointer, lane: int, mask: int) -> None:
    """Write the rank of one lane's category, given the `ranks` of its column in one tree."""
    category = np.int64(slot[lane]) - 2
    rank = np.int64(ranks[max(category, 0)])
    is_seen = (category >= 0) & (rank != UNSEEN_RANK)
    right = rank + 2 if is_seen else UNSEEN_RIGHT
    left = rank + 2 if is_seen else UNSEEN_LEFT
    slot[LANES + lane], slot[2 * LANES + lane] = right, left
    if mask & packed.missing_left:
        missing = category == MIN_BITS - 2
        other = advance(slot, packed.missing_left + lane)
        slot[LANES + lane] = MAX_BITS if missing else right
        slot[2 * LANES + lane] = MAX_BITS if missing else left
        other[LANES] = MIN_BITS if missing else right
        other[2 * LANES] = MIN_BITS if missing else left
