"""Rounding of float64 rows to float32, which halves the nodes and the upload.

This is the host side of kernels/rounding.cu. It changes no result if all thresholds are aligned.
"""

from contextlib import suppress

import numpy as np

from gpuforest._runtime.arrays import Array
from gpuforest.backends.base import Backend
from gpuforest.backends.cuda.launch import get_program
from gpuforest.backends.cuda.launch_config import TILE_THREADS, count_blocks
from gpuforest.data.sources import FLOAT32, FLOAT64
from gpuforest.model.forest import Forest


def select_row_dtype(backend: Backend, forest: Forest, dtype: np.dtype) -> np.dtype:
    """Return the narrowest dtype in which rows of `dtype` reach the same leaves."""
    if dtype == FLOAT64:
        with suppress(MemoryError):  # packing then fails too, and reports the required bytes
            if forest.cached("is aligned", lambda: _are_thresholds_aligned(backend, forest)):
                return FLOAT32
    return dtype


def _are_thresholds_aligned(backend: Backend, forest: Forest) -> bool:
    features = category_counts = None
    if forest.category_counts is not None:
        features, category_counts = map(backend.asarray, (forest.feature, forest.category_counts))
    has_unaligned, n_splits = backend.xp.zeros(1, np.int32), len(forest.threshold)
    get_program("rounding").launch(
        "find_unaligned_threshold", count_blocks(n_splits), TILE_THREADS,
        backend.asarray(forest.threshold), features, category_counts, n_splits, has_unaligned,
    )  # fmt: skip
    return not has_unaligned.get()[0]  # sync


def round_matrix(backend: Backend, values: Array) -> Array:
    """Return a float32 copy of the float64 device matrix `values`, in the same memory order."""
    is_column_major = abs(values.strides[0]) < abs(values.strides[1])
    source = values.T if is_column_major else values
    result = backend.xp.empty(source.shape, FLOAT32)
    get_program("rounding").launch(
        "round_matrix", count_blocks(result.size), TILE_THREADS,
        source.data.ptr, *(stride // source.itemsize for stride in source.strides),
        source.shape[1], result.size, result.view(np.uint32),
    )  # fmt: skip
    return result.T if is_column_major else result
