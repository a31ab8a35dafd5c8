"""Reading and partitioning the nodes of a sparse matrix, by their stored elements."""

import numpy as np

from gpuforest._runtime.jit import Pointer, advance, jit_inline, prefetch
from gpuforest.backends.cpu.sampling import ROW_INDEX_MASK
from gpuforest.backends.cpu.scratch import Scratch, SparseScratch
from gpuforest.backends.cpu.simd import count_smaller
from gpuforest.backends.cpu.vector_ir import LANES
from gpuforest.backends.encoded import EncodedMatrix
from gpuforest.backends.params import GrowerParams

NO_TAG = -1
_PREFETCH_LINES, _ELEMENTS_PER_LINE = 4, 16  # the hardware prefetches the rest of a longer column
_SEARCH_COST = 12  # of a binary search in a sparse column, in elements of a linear scan


@jit_inline
def index_rows(sparse: SparseScratch, node: Pointer, rows: Pointer) -> None:
    """Fill `position_of_row` at a thread's first node of a tree. `partition_samples` updates it."""
    if sparse.position_of_row[rows[0]] != node.start:
        for row in range(node.end - node.start):
            sparse.position_of_row[rows[row]] = node.start + row


@jit_inline
def tag_stored_features(
    params: GrowerParams, sparse: SparseScratch, node: Pointer, rows: Pointer
) -> int:
    """Write a tag to `feature_tags` for each feature that is stored in the node, and return it.

    A feature with another tag is constant. Tags are not unique, so the converse does not hold.
    Returns NO_TAG if the node's rows have more elements than its sampled columns, on average.
    """
    n_rows = node.end - node.start
    if n_rows * params.n_features > params.max_features * params.n_rows:
        return NO_TAG
    tag = node.rng_key & 0xFF
    for row in range(n_rows):
        for element in range(sparse.row_start[rows[row]], sparse.row_start[rows[row] + 1]):
            sparse.feature_tags[sparse.columns[element]] = tag
    return tag


@jit_inline
def prefetch_column(matrix: EncodedMatrix, sparse: SparseScratch, feature: int) -> None:
    start = sparse.column_start[feature]
    for line in range(_PREFETCH_LINES):
        prefetch(sparse.rows, start + line * _ELEMENTS_PER_LINE)
        prefetch(matrix.wide, start + line * _ELEMENTS_PER_LINE)


@jit_inline
def gather_codes(
    matrix: EncodedMatrix,
    sparse: SparseScratch,
    feature: int,
    node: Pointer,
    rows: Pointer,
    out: Pointer,
    stored_positions: Pointer,
) -> int:
    """Copy the stored codes of the node's rows and their positions, and return their count."""
    start, stop = sparse.column_start[feature], sparse.column_start[feature + 1]
    first_position, n_rows, stored_count = node.start, node.end - node.start, 0
    if n_rows * _SEARCH_COST < stop - start:
        for row in range(n_rows):
            row_index, element, length = rows[row], start, stop - start
            while length > 1:
                half = length >> 1
                element += half if sparse.rows[element + half] <= row_index else 0
                length -= half
            out[stored_count], stored_positions[stored_count] = matrix.wide[element], row
            stored_count += sparse.rows[element] == row_index
    else:
        for element in range(start, stop):
            row = sparse.position_of_row[sparse.rows[element]] - first_position
            out[stored_count], stored_positions[stored_count] = matrix.wide[element], row
            stored_count += int(np.uint64(row) < np.uint64(n_rows))
    return stored_count


@jit_inline
def compact_bins(
    bins: Pointer, n_codes: int, n_bins: int, n_components: int, temp_bins: Pointer
) -> int:
    """Renumber the bins by rank, if that costs less than scanning the empty ones. Return n_bins."""
    if n_codes * n_codes >= LANES * (n_bins - n_codes) * n_components:
        return n_bins
    for index in range(n_codes):
        temp_bins[index] = bins[index]
    count_smaller(temp_bins, n_codes, bins)
    for index in range(n_codes):
        bins[index] = n_codes if temp_bins[index] == n_bins else bins[index]
    return n_codes


@jit_inline
def partition_samples(
    row_samples: Pointer,
    node: Pointer,
    buffer_offset: int,
    stored_count: int,
    last_left_bin: int,
    sparse: SparseScratch,
    scratch: Scratch,
) -> int:
    """Swap the rows that do not follow the implicit zeros to their end of the node.

    Returns the position in `row_samples`, which is the batch's, where the right child starts.
    """
    bins = advance(scratch.bins, buffer_offset)
    stored_positions = advance(sparse.stored_positions, buffer_offset)
    zeros_go_left = stored_count == node.end - node.start or bins[stored_count] <= last_left_bin
    target, step = (node.end - 1, -1) if zeros_go_left else (node.start + 0, 1)
    for index in range(stored_count):
        if (bins[index] <= last_left_bin) != zeros_go_left:
            row_index = scratch.rows[stored_positions[index]]
            source = sparse.position_of_row[row_index]
            row_samples[source], row_samples[target] = row_samples[target], row_samples[source]
            sparse.position_of_row[row_samples[source] & ROW_INDEX_MASK] = source
            sparse.position_of_row[row_index] = target
            target += step
    return target + zeros_go_left


@jit_inline
def expand_bins(
    bins: Pointer, stored_positions: Pointer, stored_count: int, n_rows: int, temp_buffer: Pointer
) -> None:
    """Expand the bins of the stored elements, followed by that of zero, to one bin per row."""
    for index in range(stored_count):
        temp_buffer[index] = bins[index]
    zero_bin = bins[stored_count]
    for row in range(n_rows):
        bins[row] = zero_bin
    for index in range(stored_count):
        bins[stored_positions[index]] = temp_buffer[index]
