"""The depth of grown trees, computed on the device that stores them."""

import numpy as np

from gpuforest.backends import Backend
from gpuforest.backends.tree_batches import map_tree_batches
from gpuforest.model.forest import Forest


def compute_max_depth(forest: Forest) -> int:
    """Return the maximum number of splits between a root and a leaf."""

    def compute_batch_depth(backend: Backend, batch: Forest) -> int:
        # A path length is the leaf's depth plus the entry of this table for its row count.
        zero_lengths = np.zeros(int(batch.leaf_rows.max()) + 1)
        return int(
            backend.node_passes_stage.compute_path_lengths(backend, batch, zero_lengths).max()
        )

    return max(map_tree_batches(compute_batch_depth, forest))
