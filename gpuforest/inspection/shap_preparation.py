"""Construction of a `ShapForest` on the device that traverses it."""

from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
from scipy.special import roots_sh_legendre

from gpuforest._runtime.arrays import Array, ceil_div, to_host
from gpuforest.backends import Backend
from gpuforest.backends.tree_batches import map_tree_batches
from gpuforest.data.dataset import compute_category_starts
from gpuforest.model.forest import ALL_PRESENT_LEFT, MISSING_LEFT, Forest
from gpuforest.model.nodes import expand_leaf_values
from gpuforest.model.shap_forest import POINTS, ShapArrays, ShapForest, ShapNodes

_UNIT_BITS = 61  # every term and sum is less than twice the range of the leaf values


def build_shap_forest(backend: Backend, forest: Forest) -> ShapForest:
    """Return `forest` prepared for SHAP traversals, with its arrays on the device of `backend`."""
    xp, stage = backend.xp, backend.shap_links_stage
    forest = forest if backend.is_on_device(forest.feature) else forest.to_host()
    category_counts = (
        np.zeros(forest.n_features, np.int32)
        if forest.category_counts is None
        else forest.category_counts
    )
    nodes = _gather_nodes(backend, forest)
    if forest.is_isolation_forest and category_counts.any():
        depth = stage.compute_links(backend, nodes, forest.n_features).depth
        nodes = _insert_exit_splits(backend, nodes, category_counts > 0, depth)
    links = stage.compute_links(backend, nodes, forest.n_features)
    is_used = xp.zeros(forest.n_features, np.bool_)
    is_used[nodes.feature] = True
    used_features = to_host(xp.flatnonzero(is_used))
    batches, points, weights = _build_quadrature(
        nodes.split_start, to_host(links.max_distinct_count)
    )
    value_range = (
        np.ones(forest.value_count)
        if forest.n_classes
        # By column, because CuPy reduces a long axis of a narrow matrix with few threads.
        else np.array([float(column.max()) - float(column.min()) for column in nodes.values.T])
    )
    unit = np.ldexp(1.0, np.maximum(np.frexp(value_range)[1] - _UNIT_BITS, -960))
    category_rank = (
        np.zeros((1, 1), np.uint16) if forest.category_rank is None else forest.category_rank
    )
    arrays = ShapArrays(
        children=nodes.children,
        subtree_columns=links.subtree_columns,
        parent=links.parent,
        previous_split=links.previous_split,
        feature=(xp.cumsum(is_used, dtype=np.int32) - 1)[nodes.feature],
        threshold=nodes.threshold,
        flags=nodes.flags,
        left_fraction=links.left_fraction,
        path_fraction=links.path_fraction,
        leaf_value=nodes.leaf_value,
        values=nodes.values,
        value_count=forest.value_count,
        category_start=backend.asarray(compute_category_starts(category_counts)[used_features]),
        category_rank=_move_array(backend, category_rank),
        categories_per_tree=category_rank.shape[1],
        quadrature_batches=backend.asarray(batches),
        points=backend.asarray(points),
        point_weights=backend.asarray(weights / forest.n_trees),
        unit=backend.asarray(unit),
    )
    mirrored = forest.n_classes == (2,)
    return ShapForest(
        arrays,
        used_features=used_features,
        n_slots=int(links.depth.max()) + 1 if len(links.depth) else 1,
        mirrored=mirrored,
        n_columns=1 if mirrored else forest.value_count,
        cost=1 + int(np.diff(nodes.split_start)[batches[:, 1]].sum()),
    )


def compute_mean_value(forest: Forest) -> np.ndarray:
    """Return the prediction when no feature is known, as float64 (value_count,)."""

    def compute_root_values(backend: Backend, batch: Forest) -> np.ndarray:
        # Stored split values are medians or clipped, and not the weighted means of the leaves.
        batch = replace(batch, criterion=None, split_value=None, split_impurity=None)
        has_splits = np.diff(batch.split_start) > 0
        is_root = backend.xp.zeros(len(batch.feature), np.bool_)
        is_root[backend.asarray(batch.split_start[:-1][has_splits])] = True
        statistics = backend.node_passes_stage.compute_split_statistics(backend, batch, is_root)
        values = np.empty((batch.n_trees, batch.value_count))
        values[has_splits] = to_host(statistics.values)
        for tree in np.flatnonzero(~has_splits).tolist():
            values[tree] = expand_leaf_values(batch.slice_trees(tree, tree + 1))[0]
        return values

    def compute_mean() -> np.ndarray:
        return np.concatenate(map_tree_batches(compute_root_values, forest)).mean(axis=0)

    return forest.cached("mean value", compute_mean).copy()


def _move_array(backend: Backend, array: Array) -> Array:
    """Return a C-contiguous array on `backend`. Numba would recompile for a read-only one."""
    if isinstance(array, np.ndarray):
        array = np.require(array, requirements=["C", "W"])
    return backend.asarray(array)


def _gather_nodes(backend: Backend, forest: Forest) -> ShapNodes:
    xp = backend.xp
    arrays = {name: _move_array(backend, getattr(forest, name)) for name in ShapNodes._fields[2:]}
    split_start = backend.asarray(forest.split_start.astype(np.int32))
    splits = xp.arange(len(forest.feature), dtype=np.int32)
    tree = xp.searchsorted(split_start[1:], splits, side="right").astype(np.int32)
    first_split, children = split_start[tree][:, None], arrays.pop("children")
    children = children + xp.where(children < 0, -first_split - tree[:, None], first_split)
    return ShapNodes(forest.split_start, tree, children, **arrays)


def _insert_exit_splits(
    backend: Backend, nodes: ShapNodes, is_categorical: np.ndarray, depth: Array
) -> ShapNodes:
    """Insert before each categorical split one that routes unseen categories to an empty leaf."""
    xp = backend.xp
    categorical_splits = xp.flatnonzero(backend.asarray(is_categorical)[nodes.feature])
    exit_index, splits = xp.arange(len(categorical_splits)), xp.arange(len(depth))
    exits = categorical_splits + exit_index
    moved_splits = splits + xp.searchsorted(categorical_splits, splits, side="right")

    def shift_targets(targets: Array) -> Array:
        """Return where each reference to a split now points: to its exit split, if it has one."""
        return targets + xp.searchsorted(categorical_splits, targets)

    def insert(array: Array, exit_values: Any) -> Array:
        result = xp.empty((len(array) + len(exits), *array.shape[1:]), array.dtype)
        result[moved_splits], result[exits] = array, exit_values
        return result

    if not len(exits):
        return nodes
    exit_children = xp.stack([exits + 1, ~(len(nodes.leaf_value) + exit_index)], axis=1)
    exit_rows = (len(nodes.values) + exit_index).astype(np.int32)
    exit_lengths = (depth[categorical_splits] + 1).astype(np.float64)
    return ShapNodes(
        split_start=to_host(shift_targets(backend.asarray(nodes.split_start))),
        tree=insert(nodes.tree, nodes.tree[categorical_splits]),
        children=insert(
            shift_targets(nodes.children).astype(np.int32), exit_children.astype(np.int32)
        ),
        feature=insert(nodes.feature, nodes.feature[categorical_splits]),
        threshold=insert(nodes.threshold, ALL_PRESENT_LEFT),
        flags=insert(nodes.flags, MISSING_LEFT),
        leaf_weight=xp.concatenate([nodes.leaf_weight, xp.zeros(len(exits))]),
        leaf_value=xp.concatenate([nodes.leaf_value, exit_rows]),
        values=xp.concatenate([nodes.values, exit_lengths[:, None]]),
    )


def _build_quadrature(
    split_start: np.ndarray, max_distinct_count: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each tree's batches of at most `POINTS` points, and the points and their weights."""
    trees = np.flatnonzero(max_distinct_count)
    distinct = max_distinct_count[trees]
    # With d distinct features, d / 2 points are exact. The polynomial's Bernstein coefficients are
    # bounded, so the error of n points is about exp(-2 n² / d) and long paths need far fewer.
    n_points = np.ceil(np.minimum(distinct / 2, 4.5 * np.sqrt(distinct))).astype(int)
    quadrature_batches, points, weights = [], np.empty(0), np.empty(0)
    for count in np.unique(n_points):
        edges = len(points) + np.linspace(0, count, ceil_div(count, POINTS) + 1, dtype=int)
        quadrature_batches += [
            (split_start[tree], tree, first, stop - first)
            for tree in trees[n_points == count]
            for first, stop in pairwise(edges)
        ]
        new_points, new_weights = roots_sh_legendre(count)
        points, weights = np.append(points, new_points), np.append(weights, new_weights)
    return np.array(quadrature_batches, np.int32).reshape(-1, 4), points, weights
