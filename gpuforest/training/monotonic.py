"""Clipping of node values to the bounds that monotonic constraints imply."""

from dataclasses import replace

import numpy as np

from gpuforest.backends import Backend
from gpuforest.backends.tree_batches import map_tree_batches, merge_batches
from gpuforest.model.forest import Forest
from gpuforest.model.nodes import expand_leaf_values


def clip_monotonic_values(forest: Forest, directions: np.ndarray, n_threads: int = 1) -> Forest:
    """Return a forest that is monotonic in `directions`, and remains so under any pruning.

    The leaves of `forest` store unconstrained values. After clipping they no longer determine the
    split statistics, so the result stores those explicitly.
    """

    def clip_batch(backend: Backend, batch: Forest) -> Forest:
        xp, stage = backend.xp, backend.node_passes_stage
        all_splits = xp.ones(len(batch.feature), np.bool_)
        statistics = stage.compute_split_statistics(backend, batch, all_splits)
        leaf_values = expand_leaf_values(batch)
        split_directions = backend.asarray(directions.astype(np.int8))[batch.feature]
        stage.clip_values(backend, batch, split_directions, statistics.values, leaf_values)
        return replace(
            batch,
            leaf_value=xp.arange(batch.n_leaves, dtype=np.int32),
            values=leaf_values,
            split_value=statistics.values,
            split_impurity=statistics.impurity,
        )

    return merge_batches(map_tree_batches(clip_batch, forest, n_threads))
