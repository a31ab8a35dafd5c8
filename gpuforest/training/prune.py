"""Pruning: best-first to `max_leaf_nodes`, then minimal cost-complexity with `ccp_alpha`."""

from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.utils import Bunch

from gpuforest._runtime.arrays import Array, to_host
from gpuforest.backends import Backend
from gpuforest.backends.cpu.pruning import compute_effective_alphas
from gpuforest.backends.tree_batches import map_tree_batches, merge_batches
from gpuforest.model.forest import SPLIT_ARRAYS, Forest
from gpuforest.model.nodes import compute_split_statistics


def prune_forest(
    forest: Forest, max_leaf_nodes: int | None, ccp_alpha: float, n_threads: int = 1
) -> Forest:
    """Return the pruned trees, or `forest` itself if neither limit is set.

    Without a criterion, best-first order is by node weight.
    """
    if max_leaf_nodes is None and not ccp_alpha:
        return forest

    def prune_batch(backend: Backend, batch: Forest) -> Forest:
        passes, pruning = backend.node_passes_stage, backend.pruning_stage
        if max_leaf_nodes is not None and np.diff(batch.leaf_start).max() > max_leaf_nodes:
            statistics = passes.compute_split_statistics(backend, batch, None)
            priority = statistics.weight if batch.criterion is None else statistics.gain
            keep_mask = pruning.select_best_first(backend, batch, priority, int(max_leaf_nodes) - 1)
            del statistics, priority
            batch = _prune_splits(backend, batch, keep_mask)
        if ccp_alpha:
            statistics = passes.compute_split_statistics(backend, batch, None)
            keep_mask = pruning.select_by_alpha(backend, batch, statistics, float(ccp_alpha))
            del statistics
            batch = _prune_splits(backend, batch, keep_mask)
        return batch

    return merge_batches(map_tree_batches(prune_batch, forest, n_threads))


def compute_pruning_path(forest: Forest) -> Bunch:
    """Return one tree's effective `ccp_alphas`, and the total leaf `impurities` at each."""
    if forest.n_trees != 1:
        raise ValueError(f"A pruning path requires a forest of one tree, got {forest.n_trees}.")
    tree = forest.to_host()
    alphas, gains = compute_effective_alphas(tree, compute_split_statistics(tree))
    order = np.argsort(alphas, kind="stable")[: np.count_nonzero(alphas < np.inf)]
    unpruned_impurity = np.average(tree.leaf_impurity, weights=tree.leaf_weight)
    return Bunch(
        ccp_alphas=np.concatenate([[0.0], alphas[order]]),
        impurities=np.cumsum(np.concatenate([[unpruned_impurity], gains[order]])),
    )


def _prune_splits(backend: Backend, batch: Forest, keep_mask: Array) -> Forest:
    """Return `batch` with each subtree outside `keep_mask` replaced by a leaf."""
    xp = backend.xp
    kept = xp.flatnonzero(keep_mask)
    if len(kept) == len(keep_mask):
        return batch
    leaf_start, split_start = backend.asarray(batch.leaf_start), backend.asarray(batch.split_start)
    tree = (xp.searchsorted(split_start, kept, side="right") - 1)[:, None]
    # From here, indices count across the trees: a split, or ~leaf.
    children = batch.children[kept]
    children = xp.where(children < 0, children - leaf_start[tree], children + split_start[tree])
    roots = xp.where(split_start[1:] > split_start[:-1], split_start[:-1], ~leaf_start[:-1])
    nodes = xp.concatenate([children.reshape(-1), roots])
    is_split = (nodes >= 0) & keep_mask[xp.maximum(nodes, 0)]
    collapsed = xp.sort(nodes[(nodes >= 0) & ~is_split])
    collapsed_mask = xp.zeros(len(keep_mask), np.bool_)
    collapsed_mask[collapsed] = True
    statistics = backend.node_passes_stage.compute_split_statistics(backend, batch, collapsed_mask)
    # An array allocated inside a large free block of the pool would keep the whole block reserved.
    backend.release_scratch()

    # A new leaf is identified by the first old leaf that it contains, which preserves the order.
    first_leaf = xp.where(nodes < 0, ~nodes, statistics.first_leaf[xp.maximum(nodes, 0)])
    old_leaves = xp.sort(first_leaf[~is_split])
    new_leaves = xp.searchsorted(old_leaves, statistics.first_leaf[collapsed].astype(np.int64))
    new_leaf_start = xp.searchsorted(old_leaves, leaf_start)
    new_children = xp.where(
        is_split[: children.size].reshape(children.shape),
        xp.searchsorted(kept, children) - (new_leaf_start[tree] - tree),
        ~(xp.searchsorted(old_leaves, first_leaf[: children.size]).reshape(children.shape))
        + new_leaf_start[tree],
    )

    def gather_leaves(split_array: Array, leaf_array: Array) -> Array:
        result = leaf_array[old_leaves]
        result[new_leaves] = split_array[collapsed].astype(leaf_array.dtype)
        return result

    splits: dict[str, Any] = {
        name: array[kept] for name in SPLIT_ARRAYS if (array := getattr(batch, name)) is not None
    }
    splits["children"] = new_children.astype(np.int32)
    leaf_value, values = _gather_values(xp, batch, old_leaves, new_leaves, statistics.values)
    return replace(
        batch,
        **splits,
        leaf_start=to_host(new_leaf_start).astype(np.int64),
        leaf_rows=gather_leaves(statistics.rows, batch.leaf_rows),
        leaf_weight=gather_leaves(statistics.weight, batch.leaf_weight),
        leaf_impurity=gather_leaves(statistics.impurity, batch.leaf_impurity),
        leaf_value=leaf_value,
        values=values,
    )


def _gather_values(
    xp: Any, batch: Forest, old_leaves: Array, new_leaves: Array, new_values: Array
) -> tuple[Array, Array]:
    """Return `leaf_value` and `values` of `old_leaves`, with `new_values` at `new_leaves`."""
    new_rows = len(batch.values) + xp.arange(len(new_values))
    if len(batch.n_classes) == 1:
        is_pure = xp.count_nonzero(new_values, axis=1) == 1
        new_rows = xp.where(is_pure, ~new_values.argmax(axis=1), new_rows)
    leaf_value = batch.leaf_value[old_leaves]
    leaf_value[new_leaves] = new_rows.astype(np.int32)
    has_row = leaf_value >= 0
    values = xp.concatenate([batch.values, new_values])[leaf_value[has_row]]
    leaf_value[has_row] = xp.arange(len(values), dtype=np.int32)
    return leaf_value, values
