"""Selection of the splits that pruning keeps, on a GPU: the host side of kernels/pruning.cu."""

import numpy as np

from gpuforest._runtime.arrays import Array
from gpuforest.backends.base import Backend
from gpuforest.backends.cuda.launch import get_program
from gpuforest.backends.cuda.levels import order_levels
from gpuforest.model.forest import Forest
from gpuforest.model.nodes import SplitStatistics


def select_best_first(backend: Backend, batch: Forest, priority: Array, max_splits: int) -> Array:
    cp, n_splits = backend.xp, len(priority)
    keep_mask = cp.empty(n_splits, np.uint8)
    order_levels(backend, batch.leaf_start, batch.children).launch(
        get_program("pruning"), "select_best_first", priority, max_splits,
        cp.empty(n_splits, np.int64), cp.empty(n_splits, np.int32), keep_mask,
    )  # fmt: skip
    return keep_mask.view(np.bool_)


def select_by_alpha(
    backend: Backend, batch: Forest, statistics: SplitStatistics, ccp_alpha: float
) -> Array:
    cp, kernels, n_splits = backend.xp, get_program("pruning"), len(batch.feature)
    branches = kernels.make_struct(
        "Branches",
        **{name: cp.empty(n_splits, np.float64) for name in ("gain", "alpha")},
        **{name: cp.empty(n_splits, np.int32) for name in ("size", "first", "second")},
    )
    keep_mask = cp.empty(n_splits, np.uint8)
    order_levels(backend, batch.leaf_start, batch.children).launch(
        kernels, "select_by_alpha", statistics.gain, statistics.weight, ccp_alpha, branches,
        keep_mask,
    )  # fmt: skip
    return keep_mask.view(np.bool_)
