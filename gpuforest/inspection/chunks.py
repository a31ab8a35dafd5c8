"""Chunked processing of a dataset, so that neither it nor the result must fit in GPU memory."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from gpuforest._runtime.arrays import Array, to_host
from gpuforest._runtime.threads import make_slices
from gpuforest.backends import Backend
from gpuforest.data.dataset import Dataset
from gpuforest.model.forest import Forest

SCRATCH_BYTES = 512 << 20
SORTING_BYTES = 48  # per 8-byte element: the element, a sorted copy, and CuPy's keys and buffers


def get_scratch_bytes(backend: Backend) -> int:
    """Return the scratch memory budget of one chunk, in bytes."""
    return backend.limit_scratch_bytes(SCRATCH_BYTES)


def with_device_output(dataset: Dataset) -> Dataset:
    """Return `dataset` flagged so that the backend leaves results on its device."""
    return replace(dataset, from_device=True)


def iterate_leaf_chunks(
    backend: Backend, forest: Forest, dataset: Dataset, row_bytes: int
) -> Iterator[tuple[slice, Array]]:
    """Yield (row slice, leaf indices) per chunk, reserving `row_bytes` of scratch per row."""
    chunk_rows = max(1, get_scratch_bytes(backend) // (row_bytes + 4 * forest.n_trees))
    for rows in make_slices(dataset.n_rows, chunk_rows):
        yield rows, backend.apply(forest, with_device_output(dataset.take(rows)))


def allocate_result(
    backend: Backend, dataset: Dataset, shape: tuple[int, ...], dtype: Any
) -> Array:
    """Return an empty (n_rows, *shape) array, on the device only if the caller's input was."""
    return (backend.xp if dataset.from_device else np).empty((dataset.n_rows, *shape), dtype)


def store_chunk(result: Array, index: Any, chunk: Array) -> None:
    result[index] = to_host(chunk) if isinstance(result, np.ndarray) else chunk
