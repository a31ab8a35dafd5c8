"""Sums over each tree's rows by category: the host side of kernels/categories.cu."""

from typing import Any, NamedTuple

import numpy as np

from gpuforest._runtime.arrays import Array, ceil_div
from gpuforest.backends.base import Backend
from gpuforest.backends.categories import (
    CategoryBatch,
    CategoryData,
    CategoryStatistics,
    RareRows,
    allocate_statistics,
)
from gpuforest.backends.cuda.argument_types import Struct
from gpuforest.backends.cuda.launch import get_program
from gpuforest.backends.cuda.launch_config import TILE_THREADS, WARP, count_blocks
from gpuforest.model.forest import UNSEEN_RANK

ROWS_PER_WARP = 1024


class CategoryIndex(NamedTuple):
    data: CategoryData
    struct: Struct
    sorted_rows: Array  # int32: the argsort of each row of `data.pairs`, or else of `data.codes`


def index_rows(backend: Backend, data: CategoryData) -> CategoryIndex:
    column_count, row_count = data.codes.shape
    sort_keys = (data.pairs if data.pairs.size else data.codes).reshape(-1, row_count)
    sorted_rows = backend.xp.empty(sort_keys.shape, np.int32)
    for index, keys in enumerate(sort_keys):  # a one-dimensional sort is a radix sort
        sorted_rows[index] = keys.argsort()
    struct = _make_struct(
        data, column_count=column_count, row_count=row_count, pair_count=len(data.pair_label)
    )
    return CategoryIndex(data, struct, sorted_rows)


def sum_categories(
    backend: Backend, index: CategoryIndex, batch: CategoryBatch
) -> CategoryStatistics:
    data, tree_count, kernels = index.data, len(batch.outputs), get_program("categories")
    statistics = allocate_statistics(backend.xp, data, tree_count)
    pair_weights = None
    if data.pairs.size:  # padded, because an empty array would be a null pointer
        pair_weights = backend.xp.zeros(tree_count * len(data.pair_label) + 1, np.int32)
    structs = _make_common_structs(index, batch, statistics)
    warp_count = batch.outputs.size * ceil_div(data.codes.shape[1], ROWS_PER_WARP)
    kernels.launch(
        "sum_categories", count_blocks(warp_count * WARP), TILE_THREADS,
        *structs, index.sorted_rows, ROWS_PER_WARP, pair_weights,
    )  # fmt: skip
    if data.pairs.size:
        block_count = count_blocks(tree_count * data.category_count)
        kernels.launch("find_modes", block_count, TILE_THREADS, *structs, pair_weights)
    return statistics


def rank_rare_rows(
    backend: Backend,
    index: CategoryIndex,
    batch: CategoryBatch,
    statistics: CategoryStatistics,
    rare: RareRows,
) -> tuple[Array, Array]:
    ranks = backend.xp.empty((len(batch.outputs), len(rare.rows)), np.uint16)
    unseen_ranks = backend.xp.full(len(ranks), UNSEEN_RANK, np.int32)
    get_program("categories").launch(
        "rank_rare_rows", count_blocks(ranks.size), TILE_THREADS,
        *_make_common_structs(index, batch, statistics),
        _make_struct(rare, row_count=len(rare.rows), midpoint_count=rare.midpoints.shape[1]),
        ranks, unseen_ranks,
    )  # fmt: skip
    return ranks, unseen_ranks


def _make_common_structs(
    index: CategoryIndex, batch: CategoryBatch, statistics: CategoryStatistics
) -> tuple[Struct, Struct, Struct]:
    weight_stride = batch.weights.shape[1] if len(batch.weights) > 1 else 0
    batch_struct = _make_struct(batch, weight_stride=weight_stride, tree_count=len(batch.outputs))
    return index.struct, batch_struct, _make_struct(statistics)


def _make_struct(record: Any, **sizes: int) -> Struct:
    """Return the kernels' struct of the same name as `record`, with null for empty arrays."""
    fields = {
        name: value if getattr(value, "size", 1) else None
        for name, value in record._asdict().items()
    }
    return get_program("categories").make_struct(type(record).__name__, **fields, **sizes)
