"""A grid of values for two columns, in the order that lets a traversal split it by ranges.

A traversal carries a *box*: a range of positions on each axis. Each tree orders an axis in three
segments: the values or category ranks that it can compare, ascending; the categories that it has
not seen; and NaN. Within a segment, every split sends a prefix left and the rest right.
"""

from typing import NamedTuple

import numpy as np

from gpuforest._runtime.arrays import to_host
from gpuforest.data.dataset import compute_category_starts
from gpuforest.model.forest import UNSEEN_RANK, Forest

SEGMENT_COUNT = 3
MAX_GRID_CELLS = 2**30  # cell indices are int32


class Grid(NamedTuple):
    """Mirrors `Grid` in kernels/dependence.cu. The outer axis precedes the inner one."""

    points: np.ndarray  # (n_outer + n_inner,): in the rows' dtype; numbers ascend
    order: np.ndarray  # int32 (n_orders, n_outer + n_inner): each position's index on its axis
    segment_start: np.ndarray  # int32 (n_orders, 2, SEGMENT_COUNT + 1)
    n_orders: int  # 1 if all trees have the same order, else the tree count
    outer_column: int  # -1 in a grid of one column
    inner_column: int
    n_outer: int
    n_inner: int
    first_output: int  # the first of the leaves' values to sum
    n_outputs: int


def build_grid(forest: Forest, columns: list[int], axes: list[np.ndarray], outputs: range) -> Grid:
    """Order the `axes` of one or two `columns`. A numeric one must be sorted, with NaN last."""
    if len(columns) == 1:
        columns, axes = [-1, *columns], [np.zeros(1, axes[0].dtype), *axes]
    keys = [_compute_keys(forest, *axis) for axis in zip(columns, axes, strict=True)]
    n_orders = max(map(len, keys))
    keys = [np.broadcast_to(key, (n_orders, key.shape[1])) for key in keys]
    segment_start = np.zeros((n_orders, 2, SEGMENT_COUNT + 1), np.int32)
    for axis, key in enumerate(keys):
        segment_start[:, axis, 1] = np.isfinite(key).sum(axis=1)
        segment_start[:, axis, 2] = (~np.isnan(key)).sum(axis=1)
        segment_start[:, axis, 3] = key.shape[1]
    order = np.hstack([key.argsort(axis=1, kind="stable") for key in keys])
    return Grid(
        np.concatenate(axes),
        np.ascontiguousarray(order, np.int32),
        segment_start,
        n_orders,
        columns[0],
        columns[1],
        len(axes[0]),
        len(axes[1]),
        outputs.start,
        len(outputs),
    )


def _compute_keys(forest: Forest, column: int, points: np.ndarray) -> np.ndarray:
    """Return the sort keys, (1 or n_trees, n_points). An unseen category's is infinity."""
    counts = forest.category_counts
    if column < 0 or counts is None or not counts[column]:
        return points[None]
    assert forest.category_rank is not None
    start = int(compute_category_starts(counts)[column])
    ranks = to_host(forest.category_rank[:, start : start + int(counts[column])])
    is_known = points >= 0
    keys = ranks[:, np.where(is_known, points, 0).astype(np.intp)].astype(np.float32)
    keys[(keys == UNSEEN_RANK) | ~is_known] = np.inf
    keys[:, np.isnan(points)] = np.nan
    return keys
