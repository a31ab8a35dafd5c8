"""Node numbering and leaf statistics of a grown batch: the host side of kernels/leaves.cu."""

import numpy as np

from gpuforest._runtime import cuda_runtime
from gpuforest._runtime.arrays import Array
from gpuforest.backends.base import Backend
from gpuforest.backends.cuda.argument_types import Struct
from gpuforest.backends.cuda.launch import get_program
from gpuforest.backends.cuda.launch_config import (
    LEAF_THREADS,
    TILE_THREADS,
    count_blocks,
    count_resident_blocks,
)
from gpuforest.backends.params import ENTROPY_TABLE_SIZE, EXACT_ROWS, GrowerParams
from gpuforest.model.criteria import get_criterion_by_id
from gpuforest.model.forest import allocate_leaf_arrays, allocate_split_arrays


def build_entropy_terms(backend: Backend, params: GrowerParams, max_weight: float) -> Array | None:
    """Return the lookup table of kernels/criteria.cuh, or None if no score would read it."""
    # Real weights are scaled to a node total near 2**30, far beyond the table.
    if params.real_weights or not get_criterion_by_id(params.criterion).uses_entropy_terms:
        return None
    terms = backend.xp.empty(min(int(max_weight) + 1, ENTROPY_TABLE_SIZE), np.int64)
    get_program("leaves", CRITERION=params.criterion).launch(
        "fill_entropy_terms", count_blocks(len(terms)), TILE_THREADS, terms, len(terms)
    )
    return terms


def compute_leaf_statistics(
    backend: Backend, params: GrowerParams, fit: Struct, batch: Struct, tree_start: Array
) -> tuple[np.ndarray, dict[str, Array]]:
    """Return the forest's `leaf_start`, and its split, leaf and value arrays by name."""
    cp, kernels = backend.xp, get_program("leaves", CRITERION=params.criterion)
    n_positions, n_trees = len(batch.fields["starts_leaf"]) - 1, len(tree_start) - 1
    is_leaf_start = cp.empty(n_positions + 1, np.uint8)
    kernels.launch(
        "mark_leaf_starts", count_blocks(n_positions + 1), TILE_THREADS, batch, n_positions,
        is_leaf_start,
    )  # fmt: skip
    inclusive_prefix_sum = cp.cumsum(is_leaf_start.view(np.bool_), dtype=np.int32)
    del is_leaf_start
    device_leaf_start = cp.empty(n_trees + 1, np.int32)
    kernels.launch(
        "find_first_leaves", count_blocks(n_trees + 1), TILE_THREADS, tree_start, n_trees,
        inclusive_prefix_sum, device_leaf_start,
    )  # fmt: skip
    leaf_start = device_leaf_start.get().astype(np.int64)  # sync
    n_leaves = int(leaf_start[-1])
    # An array allocated inside a large free block of the pool would keep the whole block reserved.
    cuda_runtime.release_scratch()
    splits = allocate_split_arrays(n_leaves - n_trees, cp)
    arrays = allocate_leaf_arrays(n_leaves, cp)
    max_large_leaves = min(n_leaves, n_positions // (EXACT_ROWS + 1))
    leaves = kernels.make_struct(
        "Leaves",
        **arrays,
        first_position=cp.empty(n_leaves + 1, np.int32),
        leaf_start=device_leaf_start,
        large_leaves=cp.zeros(1 + max_large_leaves, np.int32),
        n_leaves=n_leaves,
        n_trees=n_trees,
    )
    kernels.launch(
        "number_nodes", count_blocks(n_positions + 1), TILE_THREADS, batch, inclusive_prefix_sum,
        n_positions, kernels.make_struct("Splits", **splits), leaves,
    )  # fmt: skip
    per_thread = count_blocks(n_leaves, LEAF_THREADS), LEAF_THREADS, fit, batch, leaves
    per_block = min(max_large_leaves, 2 * count_resident_blocks()), LEAF_THREADS, fit, batch, leaves
    kernels.launch("mark_pure_small_leaves", *per_thread)
    kernels.launch("mark_pure_large_leaves", *per_block)
    # `>` reuses the CuPy kernel that sampling has compiled.
    value_prefix_sum = cp.cumsum(arrays["leaf_value"] > -1, dtype=np.int32)
    values = cp.empty((int(value_prefix_sum[-1]), params.value_count), np.float64)  # sync
    kernels.launch(
        "compute_leaf_statistics_per_thread", *per_thread, value_prefix_sum, values.view(np.uint64)
    )
    kernels.launch(
        "compute_leaf_statistics_per_block", *per_block, value_prefix_sum, values.view(np.uint64)
    )
    return leaf_start, splits | arrays | {"values": values}
