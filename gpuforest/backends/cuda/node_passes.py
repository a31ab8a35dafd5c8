"""Passes over grown trees on a GPU: the host side of kernels/node_passes.cu."""

import numpy as np

from gpuforest._runtime.arrays import Array
from gpuforest.backends.base import Backend
from gpuforest.backends.cuda.launch import get_program
from gpuforest.backends.cuda.levels import order_levels
from gpuforest.model.forest import Forest
from gpuforest.model.nodes import SplitStatistics, get_gain_parameters

_MAX_COPIES = 256  # of the per-feature totals
_MAX_COPIED_TOTALS = 2**16


def compute_split_statistics(
    backend: Backend, batch: Forest, value_mask: Array | None
) -> SplitStatistics:
    cp, kernels, n_splits = backend.xp, get_program("node_passes"), len(batch.feature)
    gain_formula, gain_scale = get_gain_parameters(batch)
    split_row = None
    if value_mask is None:
        values = cp.empty((0, batch.value_count), np.float64)
    elif batch.split_value is not None:
        values = batch.split_value[cp.flatnonzero(value_mask)]  # sync
    else:
        split_row = cp.where(value_mask, cp.cumsum(value_mask, dtype=np.int32) - 1, -1)
        split_row = split_row.astype(np.int32, copy=False)
        values = cp.zeros((int(cp.count_nonzero(value_mask)), batch.value_count))  # sync
    inputs = kernels.make_struct(
        "StatisticsInputs",
        leaf_rows=batch.leaf_rows,
        leaf_weight=batch.leaf_weight,
        leaf_impurity=batch.leaf_impurity,
        leaf_value=batch.leaf_value,
        value_prefix_sum=cp.cumsum(batch.leaf_value >= 0, dtype=np.int32),
        values=batch.values,
        split_impurity=batch.split_impurity,
        split_row=split_row,
        value_count=batch.value_count,
        gain_formula=gain_formula,
        gain_scale=gain_scale,
    )
    statistics = SplitStatistics(
        rows=cp.empty(n_splits, np.int64),
        weight=cp.empty(n_splits, np.float64),
        impurity=cp.empty(n_splits, np.float64),
        gain=cp.empty(n_splits, np.float64),
        first_leaf=cp.empty(n_splits, np.int32),
        values=values,
    )
    capacity = batch.n_leaves + len(batch.values) * (batch.value_count - 1)
    scratch = kernels.make_struct(
        "StatisticsScratch",
        loss=cp.empty(n_splits, np.float64),
        entry_count=cp.empty(n_splits, np.int32),
        columns=cp.empty((2, capacity), np.int32),
        means=cp.empty((2, capacity), np.float64),
        capacity=capacity,
    )
    outputs = kernels.make_struct("SplitStatistics", **statistics._asdict())
    levels = order_levels(backend, batch.leaf_start, batch.children)
    levels.launch(kernels, "accumulate_statistics", inputs, outputs, scratch)
    return statistics


def sum_gain_fractions(backend: Backend, batch: Forest, gain: Array, scale: float) -> Array:
    cp, n_features = backend.xp, batch.n_features
    n_copies = max(1, min(_MAX_COPIES, _MAX_COPIED_TOTALS // n_features))
    totals = cp.zeros((n_copies, n_features), np.int64)
    order_levels(backend, batch.leaf_start, batch.children).launch(
        get_program("node_passes"), "sum_gain_fractions", batch.feature, gain, scale,
        cp.empty_like(gain), n_copies, n_features, totals.view(np.uint64),
    )  # fmt: skip
    return totals.sum(axis=0)


def clip_values(
    backend: Backend, batch: Forest, directions: Array, split_values: Array, leaf_values: Array
) -> None:
    order_levels(backend, batch.leaf_start, batch.children).launch(
        get_program("node_passes"), "clip_values", directions, batch.value_count,
        backend.xp.empty((len(directions), 2), np.float64), split_values, leaf_values,
    )  # fmt: skip


def compute_path_lengths(backend: Backend, forest: Forest, average_lengths: np.ndarray) -> Array:
    lengths = backend.xp.empty(forest.n_leaves, np.float64)
    order_levels(backend, forest.leaf_start, forest.children).launch(
        get_program("node_passes"), "compute_path_lengths", forest.leaf_rows,
        backend.asarray(average_lengths), lengths,
    )  # fmt: skip
    return lengths
