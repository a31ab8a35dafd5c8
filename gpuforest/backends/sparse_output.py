"""Sparse results: SciPy matrices for host input, and cupyx matrices for device input."""

from typing import Any

import numpy as np
import scipy.sparse
from sklearn import get_config

from gpuforest._runtime import cuda_runtime
from gpuforest._runtime.arrays import Array, to_host
from gpuforest._runtime.threads import make_slices, parallel_map
from gpuforest.backends import Backend
from gpuforest.backends.device_selection import convert_output
from gpuforest.data.dataset import Dataset

_ELEMENTS_PER_TASK = 2**18


def build_indicators(columns: Array, row_start: Array, n_columns: int, dataset: Dataset) -> Any:
    """Return a CSR matrix of ones. For device input it is float64, as cupyx requires."""
    shape = (len(row_start) - 1, n_columns)
    columns, row_start = convert_output(columns, dataset), convert_output(row_start, dataset)
    if not dataset.from_device:
        return _get_scipy_csr_type()((np.ones(len(columns), np.intp), columns, row_start), shape)
    ones = cuda_runtime.import_cupy().ones(len(columns))
    return _make_cupyx_matrix(ones, columns, row_start, shape)


def build_leaf_indicators(
    backend: Backend, leaves: Array, leaf_start: np.ndarray, dataset: Dataset, sparse: bool
) -> Any:
    """Return the one-hot encoding of `leaves`, of shape (n_rows, n_leaves). Overwrites `leaves`."""
    n_rows, n_trees = leaves.shape
    shape = (n_rows, int(leaf_start[-1]))
    first_columns = leaf_start[:-1].astype(np.int32)
    if dataset.from_device:
        xp, leaves = cuda_runtime.import_cupy(), convert_output(leaves, dataset)
        leaves += xp.asarray(first_columns)
        if sparse:
            row_start = xp.arange(0, leaves.size + 1, n_trees, dtype=np.int64)
            return _make_cupyx_matrix(xp.ones(leaves.size), leaves.reshape(-1), row_start, shape)
        return _make_dense_indicators(xp, leaves, shape)

    columns = to_host(leaves)
    if not sparse:
        columns += first_columns
        return _make_dense_indicators(np, columns, shape)
    ones = np.empty(columns.shape)

    def fill_rows(rows: slice) -> None:
        columns[rows] += first_columns
        ones[rows] = 1.0

    parallel_map(
        fill_rows, make_slices(n_rows, max(1, _ELEMENTS_PER_TASK // n_trees)), backend.n_threads
    )
    index_dtype = np.int32 if columns.size < 2**31 else np.int64
    row_start = np.arange(0, columns.size + 1, n_trees, dtype=index_dtype)
    matrix = _get_scipy_csr_type()((ones.reshape(-1), columns.reshape(-1), row_start), shape)
    matrix.has_canonical_format = True
    return matrix


def _make_dense_indicators(xp: Any, columns: Array, shape: tuple[int, int]) -> Array:
    dense = xp.zeros(shape)
    dense[xp.arange(shape[0])[:, None], columns] = 1.0
    return dense


def _get_scipy_csr_type() -> Any:
    as_array = get_config().get("sparse_interface") == "sparray"
    return scipy.sparse.csr_array if as_array else scipy.sparse.csr_matrix


def _make_cupyx_matrix(
    data: Array, columns: Array, row_start: Array, shape: tuple[int, int]
) -> Any:
    if data.size >= 2**31:
        raise ValueError(
            f"The sparse result has {data.size} nonzeros; the limit on a GPU is 2**31 - 1. "
            "Pass fewer rows."
        )
    csr_arrays = (
        data,
        columns.astype(np.int32, copy=False),
        row_start.astype(np.int32, copy=False),
    )
    return cuda_runtime.import_cupy_sparse().csr_matrix(csr_arrays, shape=shape)
