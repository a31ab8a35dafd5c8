"""Proximity of two rows: the fraction of trees in which they reach the same leaf.

The other dataset's rows are indexed by leaf, so a row is compared only with those in its leaves.
"""

from numbers import Integral

import numpy as np

from gpuforest._runtime.arrays import Array
from gpuforest.backends import Backend
from gpuforest.data.dataset import Dataset
from gpuforest.inspection.chunks import (
    SORTING_BYTES,
    allocate_result,
    iterate_leaf_chunks,
    store_chunk,
    with_device_output,
)
from gpuforest.model.forest import Forest


def compute_proximity(
    backend: Backend, forest: Forest, dataset: Dataset, other_dataset: Dataset
) -> Array:
    """Return the float64 proximity matrix, of shape (n_rows, n_other_rows)."""
    stage = backend.proximity_stage
    other_leaves = backend.apply(forest, with_device_output(other_dataset))
    index = stage.index_rows(backend, forest, other_leaves)
    if not backend.needs_download(dataset):
        leaves = other_leaves if dataset is other_dataset else backend.apply(forest, dataset)
        return stage.compute_proximity(backend, index, leaves)
    result = np.empty((dataset.n_rows, other_dataset.n_rows))
    for rows, leaves in iterate_leaf_chunks(backend, forest, dataset, result[0].nbytes):
        backend.copy_to_host(stage.compute_proximity(backend, index, leaves), result[rows])
    return result


def find_nearest(
    backend: Backend, forest: Forest, dataset: Dataset, other_dataset: Dataset, n_neighbors: int
) -> tuple[Array, Array]:
    """Return the proximities and indices of the nearest other rows, each (n_rows, n_neighbors).

    Ties go to the lower index.
    """
    n_others = other_dataset.n_rows
    if not isinstance(n_neighbors, Integral) or not 1 <= n_neighbors <= n_others:
        raise ValueError(
            f"n_neighbors must be an integer from 1 to the {n_others} rows of Y, "
            f"got {n_neighbors!r}."
        )
    stage, xp = backend.proximity_stage, backend.xp
    index = stage.index_rows(
        backend, forest, backend.apply(forest, with_device_output(other_dataset))
    )
    proximity_by_mismatch_count = backend.asarray(
        np.arange(forest.n_trees, -1, -1) / forest.n_trees
    )
    shape = (int(n_neighbors),)
    proximities = allocate_result(backend, dataset, shape, np.float64)
    indices = allocate_result(backend, dataset, shape, np.int64)
    for rows, leaves in iterate_leaf_chunks(backend, forest, dataset, SORTING_BYTES * shape[0]):
        # rank = index + n_others * (number of trees in which the two rows reach different leaves)
        ranks = xp.empty((len(leaves), *shape), np.int64)
        stage.find_smallest_ranks(backend, index, leaves, ranks)
        ranks = xp.sort(ranks, axis=1)
        store_chunk(proximities, rows, proximity_by_mismatch_count[ranks // n_others])
        store_chunk(indices, rows, ranks % n_others)
    return proximities, indices
