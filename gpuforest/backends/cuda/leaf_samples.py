"""The training rows of each leaf, sorted by target: the host side of kernels/leaf_samples.cu."""

import numpy as np

from gpuforest._runtime.arrays import Array
from gpuforest.backends.base import Backend
from gpuforest.backends.constants import PARTIAL_SUMS
from gpuforest.backends.cuda.launch import get_program
from gpuforest.backends.cuda.launch_config import TILE_THREADS, count_blocks
from gpuforest.model.forest import Forest
from gpuforest.model.leaf_targets import LeafSamples, RowSamples


def sort_leaf_samples(backend: Backend, leaf_start: np.ndarray, rows: RowSamples) -> LeafSamples:
    cp, kernels, leaf_count = backend.xp, get_program("leaf_samples"), int(leaf_start[-1])
    row_count, tree_count = rows.leaves.shape
    samples = kernels.make_struct(
        "RowSamples",
        leaves=rows.leaves,
        counts=rows.counts,
        weights=rows.weights,
        max_weight=rows.max_weight,
        leaf_start=backend.asarray(leaf_start),
        row_count=row_count,
        tree_count=tree_count,
        leaf_count=leaf_count,
    )
    keys = cp.empty(rows.leaves.size, np.int64)

    def sort_keys(order: Array | None) -> None:
        kernels.launch("make_keys", count_blocks(keys.size), TILE_THREADS, samples, order, keys)
        keys.sort()

    sort_keys(None)
    sample_start, sizes = cp.empty(leaf_count + 1, np.int64), cp.empty(leaf_count, np.int64)
    leaf_grid = count_blocks(leaf_count), TILE_THREADS
    kernels.launch("find_leaf_ranges", *leaf_grid, keys, keys.size, leaf_count, sample_start, sizes)
    sample_count = int(sample_start[-1])  # sync
    sample_grid = count_blocks(sample_count), TILE_THREADS

    def scan_weights(order: Array | None, totals: Array | None) -> Array:
        weights = cp.empty(sample_count, np.float64)
        kernels.launch("gather_weights", *sample_grid, samples, order, keys, sample_count, weights)
        kernels.launch("scan_leaf_weights", *leaf_grid, sample_start, leaf_count, weights, totals)
        return weights

    totals = cp.empty(leaf_count, np.float64)
    scan_weights(None, totals)
    rank = cp.empty((len(rows.order), sample_count), np.int32)
    cumulative_weight = cp.empty(rank.shape, np.uint32)
    for output, order in enumerate(rows.order):
        sort_keys(order)
        kernels.launch(
            "write_samples", *sample_grid, keys, scan_weights(order, None), sample_count,
            sample_start, totals, rank[output], cumulative_weight[output],
        )  # fmt: skip
    return LeafSamples(sizes, rank, cumulative_weight)


def sum_impure_weights(backend: Backend, forest: Forest, tolerance: float) -> Array:
    sums = backend.xp.empty((2, PARTIAL_SUMS), np.float64)
    get_program("leaf_samples").launch(
        "sum_impure_weights", 1, PARTIAL_SUMS, forest.leaf_rows, forest.leaf_weight,
        forest.leaf_impurity, forest.values, forest.n_leaves, forest.value_count, tolerance, sums,
    )  # fmt: skip
    return sums
