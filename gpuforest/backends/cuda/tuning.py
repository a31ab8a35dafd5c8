"""The node passes of a tuned fit: the host side of kernels/tuning.cu."""

import numpy as np

from gpuforest._runtime.arrays import Array
from gpuforest.backends.base import Backend
from gpuforest.backends.cuda.launch import get_program
from gpuforest.backends.cuda.launch_config import TILE_THREADS, count_blocks
from gpuforest.model.forest import Forest


def add_pruned_predictions(
    backend: Backend,
    forest: Forest,
    leaves: Array,
    is_out_of_bag: Array,
    min_samples_splits: np.ndarray,
    sums: Array,
    tree_counts: Array,
) -> None:
    cp, kernels, row_count = backend.xp, get_program("tuning"), len(leaves)
    trees = kernels.make_struct(
        "Trees",
        leaf_start=backend.asarray(forest.leaf_start),
        children=forest.children,
        row_prefix_sum=cp.cumsum(forest.leaf_rows, dtype=np.int64),
        leaf_weight=forest.leaf_weight,
        leaf_value=forest.leaf_value,
        values=forest.values,
        tree_count=forest.n_trees,
        value_count=forest.value_count,
    )
    kernels.launch(
        "add_pruned_predictions", count_blocks(row_count * forest.value_count), TILE_THREADS,
        trees, leaves, is_out_of_bag.view(np.uint8), row_count, backend.asarray(min_samples_splits),
        len(min_samples_splits), tree_counts, sums,
    )  # fmt: skip
    tree_counts += is_out_of_bag.sum(axis=0, dtype=np.int64)
