"""Quantiles of the targets in each row's leaves: the host side of kernels/quantiles.cu."""

import numpy as np

from gpuforest._runtime.arrays import Array, ceil_div
from gpuforest.backends.base import Backend
from gpuforest.backends.cuda.launch import get_program
from gpuforest.model.forest import Forest
from gpuforest.model.leaf_targets import LeafTargets

WARP = 32
WARPS_PER_BLOCK = 8


def select_from_leaf_values(
    backend: Backend, forest: Forest, output: int, leaves: Array, positions: np.ndarray
) -> Array:
    values = forest.cached_on(backend, "values", lambda: backend.asarray(forest.values))
    tree_values = values[:, output][leaves + backend.asarray(forest.leaf_start[:-1])]
    return backend.xp.sort(tree_values, axis=1)[:, backend.asarray(positions)]


def select_from_leaf_targets(
    backend: Backend,
    forest: Forest,
    leaf_targets: LeafTargets,
    output: int,
    leaves: Array,
    quantiles: np.ndarray,
) -> Array:
    result = backend.xp.empty((len(leaves), len(quantiles)), np.float64)
    get_program("quantiles").launch(
        "select_targets", ceil_div(result.size, WARPS_PER_BLOCK), WARPS_PER_BLOCK * WARP, leaves,
        len(leaves), forest.n_trees, backend.asarray(forest.leaf_start), leaf_targets.sample_start,
        leaf_targets.rank[output], leaf_targets.cumulative_weight[output],
        leaf_targets.targets[output], leaf_targets.targets.shape[1], backend.asarray(quantiles),
        len(quantiles), result,
    )  # fmt: skip
    return result
