"""An encoded dataset in host memory. Both backends use it for sparse input."""

from typing import NamedTuple

import numpy as np

from gpuforest._runtime import ordered_bits
from gpuforest._runtime.jit import advance, get_pointer, jit_entry_point
from gpuforest.data.dataset import Dataset

NARROW_MISSING = 2**16 - 1
TILE_ROWS = 256  # rows of a row-major matrix that stay in cache while their columns are read


class EncodedMatrix(NamedTuple):
    """Each value's rank among its column's distinct values, or its ordered bits.

    Category codes are unchanged. The codes are in `narrow` if they all fit and otherwise in `wide`.
    NaN is the largest value of that dtype. If `float_address` is set, both arrays are empty, and
    ordered bits of the dtype of `wide` are computed from the caller's matrix as they are read.
    """

    narrow: np.ndarray  # uint16
    wide: np.ndarray  # int32, or int64 for the ordered bits of float64 values
    is_narrow: bool
    wide_missing: int
    float_address: int = 0
    row_step: int = 0  # of the matrix at `float_address`, in elements
    column_step: int = 0


class SparseIndex(NamedTuple):
    """The elements of a sparse matrix that have codes, in CSC layout, and its CSR structure."""

    column_start: np.ndarray  # int64 (n_columns + 1,)
    rows: np.ndarray  # int32, ascending within a column
    zero_code: np.ndarray  # int32 (n_columns,): the code of the implicit zeros
    row_start: np.ndarray  # int64 (n_rows + 1,)
    columns: np.ndarray  # int32; may include stored zeros


class EncodedDataset(NamedTuple):
    codes: EncodedMatrix
    sparse_index: SparseIndex | None
    # The values that thresholds between ranks are computed from. For a sparse matrix, each column's
    # distinct values in order, indexed by code. For a dense one, the matrix itself, indexed by row.
    value_start: np.ndarray  # int64 (n_columns,): each column's offset in the memory of `values`
    values: np.ndarray
    row_indices: np.ndarray | None = None  # see `Dataset.row_indices`


def make_encoded_dataset(
    codes: np.ndarray,
    values: np.ndarray,
    value_start: np.ndarray,
    index: SparseIndex | None = None,
) -> EncodedDataset:
    narrow, wide = np.empty(0, np.uint16), codes
    if codes.dtype == np.uint16:
        narrow, wide = codes, np.empty(0, np.int32)
    matrix = EncodedMatrix(narrow, wide, wide is not codes, np.iinfo(wide.dtype).max)
    return EncodedDataset(matrix, index, value_start, values)


def get_origin(values: np.ndarray) -> np.ndarray:
    """Return a read-only view of the first element, so that one compiled loop serves any layout."""
    origin = values[:1, 0] if values.ndim == 2 else values[:1]
    origin.flags.writeable = False
    return origin


def write_ordered_bits(
    dataset: Dataset, values: np.ndarray, out: np.ndarray, rows: slice, first_column: int = 0
) -> None:
    """Write the ordered bits of `values[rows]` to `out[:, rows]`."""
    origin = get_origin(values).view(out.dtype)
    row_step, column_step = (stride // values.itemsize for stride in values.strides)
    infinite_column = _write_ordered_bits(origin, row_step, column_step, rows.start, rows.stop, out)
    if infinite_column >= 0:
        dataset.raise_infinity_error(first_column + infinite_column)


@jit_entry_point
def _write_ordered_bits(
    origin: np.ndarray,
    row_step: int,
    column_step: int,
    first_row: int,
    stop_row: int,
    out: np.ndarray,
) -> int:
    """Fill `out`, and return the index of a column that contains an infinity, or -1."""
    is_wide = out.itemsize == 8
    missing = ordered_bits.MISSING_64 if is_wide else ordered_bits.MISSING_32
    infinity = ordered_bits.INFINITY_64 if is_wide else ordered_bits.INFINITY_32
    for tile in range(first_row, stop_row, TILE_ROWS):
        for column in range(out.shape[0]):
            source = advance(get_pointer(origin), column * column_step)
            target = advance(get_pointer(out), column * out.shape[1])
            infinite = False
            for row in range(tile, min(tile + TILE_ROWS, stop_row)):
                bits = source[row * row_step]
                magnitude = bits & missing
                infinite |= magnitude == infinity
                signed = -magnitude if bits < 0 else magnitude
                target[row] = missing if magnitude > infinity else signed
            if infinite:
                return column
    return -1
