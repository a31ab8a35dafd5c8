"""Encoding a dataset as column-major, order-preserving integer codes."""

import numpy as np

from gpuforest._runtime import ordered_bits
from gpuforest._runtime.arrays import to_host
from gpuforest._runtime.jit import advance, get_pointer, jit_entry_point
from gpuforest._runtime.threads import make_slices, parallel_map
from gpuforest.backends.base import Backend
from gpuforest.backends.config import TrainingConfig
from gpuforest.backends.encoded import (
    NARROW_MISSING,
    TILE_ROWS,
    EncodedDataset,
    make_encoded_dataset,
    write_ordered_bits,
)
from gpuforest.data.dataset import Dataset

_ELEMENTS_PER_TASK = 2**17
_ELEMENTS_PER_CHECK = 2**15


def encode(backend: Backend, dataset: Dataset, config: TrainingConfig) -> EncodedDataset:
    use_ranks = not config.random_thresholds
    if dataset.is_sparse:
        from gpuforest.backends.encode_sparse import encode_sparse

        return encode_sparse(dataset, use_ranks, backend.n_threads)
    if dataset.row_indices is not None:
        return _reference_floats(dataset.values, dataset.row_indices)
    values = to_host(dataset.values)
    n_rows, n_columns = values.shape
    if not use_ranks:
        values = _as_float32_if_exact(values)
        codes = np.empty((n_columns, n_rows), f"i{values.itemsize}")
        tasks = make_slices(n_rows, max(TILE_ROWS, _ELEMENTS_PER_TASK // n_columns))
        parallel_map(
            lambda rows: write_ordered_bits(dataset, values, codes, rows), tasks, backend.n_threads
        )
        _write_category_codes(dataset, values, codes)
        return make_encoded_dataset(codes.ravel(), np.empty(0), np.empty(0, np.int64))

    codes = np.empty((n_columns, n_rows), np.uint16 if n_rows <= NARROW_MISSING else np.int32)

    def rank_slice(columns: slice) -> int:
        column_bits = np.empty(codes[columns].shape, f"i{values.itemsize}")
        write_ordered_bits(
            dataset, values[:, columns], column_bits, slice(0, n_rows), columns.start
        )
        ranks, max_distinct_count = _rank_columns(column_bits)
        codes[columns] = ranks  # the wide code for NaN ends in the narrow one
        return max_distinct_count

    # Adjacent columns of a row-major matrix share cache lines, so a task takes several.
    columns_per_task = max(
        _ELEMENTS_PER_TASK // n_rows, min(4, n_columns // (2 * backend.n_threads)), 1
    )
    counts = parallel_map(rank_slice, make_slices(n_columns, columns_per_task), backend.n_threads)
    _write_category_codes(dataset, values, codes)
    if codes.dtype == np.int32 and max(counts) <= NARROW_MISSING:
        codes = _narrow_in_place(codes)
    value_start = np.arange(n_columns, dtype=np.int64) * (values.strides[1] // values.itemsize)
    return make_encoded_dataset(codes.ravel(), values, value_start)


def _reference_floats(values: np.ndarray, row_indices: np.ndarray) -> EncodedDataset:
    """Return a dataset that the grower encodes as it reads. `values` must have no infinity."""
    encoded = make_encoded_dataset(
        np.empty(0, f"i{values.itemsize}"), values, np.empty(0, np.int64)
    )
    row_step, column_step = (stride // values.itemsize for stride in values.strides)
    codes = encoded.codes._replace(
        float_address=values.ctypes.data, row_step=row_step, column_step=column_step
    )
    return encoded._replace(codes=codes, row_indices=row_indices)


def _narrow_in_place(codes: np.ndarray) -> np.ndarray:
    """Return int32 `codes` as uint16, in the first half of their memory."""
    narrow = codes.reshape(-1).view(np.uint16)[: codes.size].reshape(codes.shape)
    for column in range(len(codes)):
        narrow[column] = codes[column].astype(np.uint16)
    return narrow


def _as_float32_if_exact(values: np.ndarray) -> np.ndarray:
    """Return `values` as float32 if that is lossless, which halves the size of the codes."""
    if values.itemsize == 4:
        return values
    narrow = np.empty_like(values, np.float32)
    for rows in make_slices(len(values), max(1, _ELEMENTS_PER_CHECK // values.shape[1])):
        with np.errstate(all="ignore"):
            narrow[rows] = values[rows]
            if (np.abs(values[rows] - narrow[rows]) > 0).any():  # NaN passes
                return values
    return narrow


def _write_category_codes(dataset: Dataset, values: np.ndarray, codes: np.ndarray) -> None:
    if dataset.category_counts is None:
        return
    for column in np.flatnonzero(dataset.category_counts):
        present = values[:, column] >= 0
        codes[column] = np.iinfo(codes.dtype).max
        codes[column, present] = values[present, column]


def _rank_columns(column_bits: np.ndarray) -> tuple[np.ndarray, int]:
    """Return the int32 ranks of `column_bits`, and the largest distinct count of a column.

    NumPy's sort is several times faster than its argsort, so each value is packed with its row
    index. That drops the low bits of a float64; a column where they matter is sorted again.
    """
    row_bits = (column_bits.shape[1] - 1).bit_length()
    packed = np.empty(column_bits.shape, np.int64)
    _pack_with_row_indices(column_bits, row_bits, packed)
    packed.sort(axis=1)
    order = np.bitwise_and(packed, (1 << row_bits) - 1, out=packed)
    ranks, distinct_counts = np.empty(order.shape, np.int32), np.empty(len(order), np.int64)
    column = 0
    while (column := _assign_ranks(column_bits, order, column, ranks, distinct_counts)) >= 0:
        rows = order[column]
        rows[:] = rows[np.argsort(column_bits[column, rows], kind="stable")]
    return ranks, int(distinct_counts.max())


@jit_entry_point
def _pack_with_row_indices(column_bits: np.ndarray, row_bits: int, packed: np.ndarray) -> None:
    dropped_bits = row_bits if column_bits.itemsize == 8 else 0
    for column in range(column_bits.shape[0]):
        for row in range(column_bits.shape[1]):
            packed[column, row] = (
                np.int64(column_bits[column, row]) >> dropped_bits << row_bits
            ) | row


@jit_entry_point
def _assign_ranks(
    column_bits: np.ndarray,
    order: np.ndarray,
    first_column: int,
    ranks: np.ndarray,
    distinct_counts: np.ndarray,
) -> int:
    """Rank the columns from `first_column`. Return the first whose `order` is unsorted, or -1."""
    missing = ordered_bits.MISSING_64 if column_bits.itemsize == 8 else ordered_bits.MISSING_32
    n_rows = column_bits.shape[1]
    for column in range(first_column, column_bits.shape[0]):
        bits_of_row = advance(get_pointer(column_bits), column * n_rows)
        rank_of_row = advance(get_pointer(ranks), column * n_rows)
        rank, previous = -1, -missing
        for row in order[column]:
            bits = bits_of_row[row]
            if bits < previous:
                return column
            if bits == missing:
                rank_of_row[row] = ordered_bits.MISSING_32
            else:
                rank += bits > previous
                rank_of_row[row] = rank
            previous = bits
        distinct_counts[column] = rank + 1
    return -1
