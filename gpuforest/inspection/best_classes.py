"""The most probable classes, without the probabilities of all rows in memory at once."""

from itertools import accumulate, pairwise

import numpy as np

from gpuforest._runtime.arrays import Array, get_array_module
from gpuforest._runtime.threads import make_slices
from gpuforest.backends import Backend
from gpuforest.data.dataset import Dataset
from gpuforest.inspection.chunks import allocate_result, store_chunk, with_device_output
from gpuforest.model.forest import Forest

CHUNK_BYTES = 64 << 20  # of probabilities
_MAX_UNCHUNKED_VALUES = 16  # per row: so few take memory of the order of X


def get_class_ranges(forest: Forest) -> list[tuple[int, int]]:
    """Return the start and stop column of each output's classes in the leaf values."""
    return list(pairwise(accumulate(forest.n_classes, initial=0)))


def find_best_classes(backend: Backend, forest: Forest, dataset: Dataset) -> Array:
    """Return int32 indices into the classes of all outputs: (n_rows,) or (n_rows, n_outputs)."""
    row_bytes = 8 * forest.value_count
    if forest.value_count <= _MAX_UNCHUNKED_VALUES or dataset.n_rows * row_bytes <= CHUNK_BYTES:
        return _find_in_chunk(backend, forest, dataset)
    n_outputs = len(forest.n_classes)
    indices = allocate_result(backend, dataset, (n_outputs,) if n_outputs > 1 else (), np.int32)
    chunk_rows = max(1, backend.limit_scratch_bytes(CHUNK_BYTES) // row_bytes)
    for rows in make_slices(dataset.n_rows, chunk_rows):
        chunk = with_device_output(dataset.take(rows))
        store_chunk(indices, rows, _find_in_chunk(backend, forest, chunk))
    return indices


def _find_in_chunk(backend: Backend, forest: Forest, dataset: Dataset) -> Array:
    probabilities = backend.predict(forest, dataset)
    find_best_class = backend.scores_stage.find_best_class
    if len(forest.n_classes) == 1:
        return find_best_class(backend, probabilities, 0, forest.value_count)
    indices = [
        find_best_class(backend, probabilities, start, stop)
        for start, stop in get_class_ranges(forest)
    ]
    return get_array_module(probabilities).stack(indices, axis=1)
