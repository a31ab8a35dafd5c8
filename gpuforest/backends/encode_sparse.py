"""Encoding the stored elements of a sparse matrix. Both backends do this on the host."""

from itertools import pairwise

import numpy as np

from gpuforest._runtime.ordered_bits import MISSING_32
from gpuforest._runtime.threads import parallel_map
from gpuforest.backends.encoded import (
    EncodedDataset,
    SparseIndex,
    make_encoded_dataset,
    write_ordered_bits,
)
from gpuforest.data.dataset import Dataset

_ELEMENTS_PER_TASK = 2**15  # few enough to sort in the cache


def encode_sparse(dataset: Dataset, use_ranks: bool, n_threads: int) -> EncodedDataset:
    """Return the same codes as for the equivalent dense matrix."""
    matrix = dataset.values.tocsc(copy=True)
    matrix.eliminate_zeros()
    n_columns, elements = dataset.n_columns, matrix.data
    if (infinite := np.isinf(elements)).any():
        column = np.searchsorted(matrix.indptr, infinite.argmax(), side="right") - 1
        dataset.raise_infinity_error(int(column))
    zero_code = np.zeros(n_columns, np.int32)
    index = SparseIndex(
        column_start=matrix.indptr.astype(np.int64),
        rows=matrix.indices.astype(np.int32),
        zero_code=zero_code,
        row_start=dataset.values.indptr.astype(np.int64),
        columns=np.require(dataset.values.indices, np.int32, ["C", "W"]),
    )
    if not use_ranks:
        element_bits = np.empty((1, len(elements)), f"i{elements.itemsize}")
        write_ordered_bits(dataset, elements[:, None], element_bits, slice(0, len(elements)))
        return make_encoded_dataset(
            element_bits[0], np.empty(0), np.zeros(n_columns, np.int64), index
        )

    def rank_slice(bounds: tuple[int, int]) -> tuple[np.ndarray, ...]:
        starts = index.column_start[bounds[0] : bounds[1] + 1]
        return _rank_columns(elements[starts[0] : starts[-1]], np.diff(starts), dataset.n_rows)

    task_of_column = (index.column_start[:-1] + np.arange(n_columns)) // _ELEMENTS_PER_TASK
    first_columns = np.flatnonzero(np.diff(task_of_column, prepend=-1)).tolist()
    results = parallel_map(rank_slice, list(pairwise([*first_columns, n_columns])), n_threads)
    ranks, zero_code[:], values, distinct_counts = map(np.concatenate, zip(*results, strict=True))
    value_start = np.cumsum(distinct_counts, dtype=np.int64) - distinct_counts
    return make_encoded_dataset(ranks, values, value_start, index)


def _rank_columns(
    elements: np.ndarray, stored_counts: np.ndarray, n_rows: int
) -> tuple[np.ndarray, ...]:
    """Return the ranks of `elements` and of zero, the distinct values, and their counts."""
    n_columns = len(stored_counts)
    column_indices = np.repeat(np.arange(n_columns, dtype=np.int32), stored_counts)
    # Zero has a rank only in columns that contain it.
    columns_with_zero = np.flatnonzero(stored_counts < n_rows).astype(np.int32)
    column_indices = np.concatenate([column_indices, columns_with_zero])
    values = np.concatenate([elements, np.zeros(len(columns_with_zero), elements.dtype)])
    order = np.argsort(values)
    order = order[
        np.argsort(column_indices[order].astype(np.min_scalar_type(n_columns)), kind="stable")
    ]
    column_indices, values = column_indices[order], values[order]
    present = ~np.isnan(values)
    is_new = present.copy()
    is_new[1:] &= (values[1:] != values[:-1]) | (column_indices[1:] != column_indices[:-1])
    distinct_counts = np.bincount(column_indices[is_new], minlength=n_columns)
    value_start = np.cumsum(distinct_counts, dtype=np.int64) - distinct_counts
    sorted_ranks = np.cumsum(is_new) - 1 - value_start[column_indices]
    ranks = np.empty(len(values), np.int32)
    ranks[order] = np.where(present, sorted_ranks, MISSING_32)
    zero_code = np.zeros(n_columns, np.int32)
    zero_code[columns_with_zero] = ranks[len(elements) :]
    return ranks[: len(elements)], zero_code, values[is_new], distinct_counts
