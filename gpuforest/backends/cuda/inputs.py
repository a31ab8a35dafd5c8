"""Upload of an entire input matrix, if it takes a small fraction of the free memory."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from gpuforest._runtime import cuda_runtime, transfer
from gpuforest._runtime.arrays import Array, is_on_device
from gpuforest.backends.base import Backend
from gpuforest.backends.cuda.rounding import select_row_dtype
from gpuforest.data import columns as host_columns
from gpuforest.data.dataset import Dataset
from gpuforest.model.forest import Forest

MAX_MEMORY_FRACTION = 1 / 8


def upload_matrix(backend: Backend, values: Array) -> Array:
    """Return `values` on the device, transferred in its own memory order."""
    is_column_major = values.strides[0] < values.strides[1]
    return backend.asarray(values.T).T if is_column_major else backend.asarray(values)


def upload_dataset(backend: Backend, dataset: Dataset) -> Dataset:
    if isinstance(dataset.values, np.ndarray) and _fits_on_device(dataset.values.nbytes):
        with suppress(MemoryError):  # another process may have allocated the free memory
            return replace(dataset, values=upload_matrix(backend, dataset.values))
    return dataset


def stack_columns(backend: Backend, forest: Forest | None, columns: list[Array]) -> Array:
    """Upload each column into a device matrix. It is rounded only if `forest` is given."""
    shape = len(columns), len(columns[0])
    if host_columns.is_long_column(shape[1]) and not any(map(is_on_device, columns)):
        dtype = host_columns.get_common_dtype(columns)
        dtype = dtype if forest is None else select_row_dtype(backend, forest, dtype)
        if _fits_on_device(shape[0] * shape[1] * dtype.itemsize):
            with suppress(MemoryError):
                return transfer.upload_stacked(columns, dtype).T
    return host_columns.stack_columns(columns)


def _fits_on_device(byte_count: int) -> bool:
    return byte_count <= MAX_MEMORY_FRACTION * cuda_runtime.get_free_bytes()
