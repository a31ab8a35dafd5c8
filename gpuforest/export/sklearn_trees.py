"""Conversion of one tree to and from scikit-learn's `Tree`."""

from dataclasses import replace
from typing import Any

import numpy as np

from gpuforest._runtime import sklearn_hooks
from gpuforest.export.sklearn_categories import compute_left_codes, get_code_counts
from gpuforest.model.criteria import get_criterion
from gpuforest.model.forest import LARGER_LEFT, MISSING_LEFT, Forest
from gpuforest.model.preorder import renumber_in_preorder
from gpuforest.model.thresholds import align_to_float32
from gpuforest.model.tree_view import LEAF, TreeView


def write_tree(forest: Forest, value_forest: Forest) -> Any:
    """Return a `Tree` with the splits of `forest` and the values of `value_forest`.

    The two differ under hard voting.
    """
    counts = get_code_counts(forest)
    left_codes = None if counts is None else compute_left_codes(forest)
    tree = sklearn_hooks.build_tree(
        TreeView(forest), TreeView(value_forest).value, counts, left_codes
    )
    if forest.criterion is None:
        # Give each split a gain of 1. With zero impurities, the feature importances would be 0 / 0.
        leaf_counts = TreeView(replace(forest, leaf_rows=np.ones_like(forest.leaf_rows)))
        tree.impurity[:] = (leaf_counts.n_node_samples - 1) / tree.weighted_n_node_samples
    return tree


def read_tree(
    tree: Any,
    criterion: str | None,
    n_classes: tuple[int, ...] = (),
    bounded: bool = False,
    category_counts: np.ndarray | None = None,
) -> Forest:
    """Convert a `Tree` of numeric splits, preserving the routing of float32 and float64 rows.

    `bounded` says that monotonic constraints have clipped its values. With `category_counts`,
    `tree` is a result of `rank_set_splits`.
    """
    is_split = tree.children_left != LEAF
    split_node, leaf_node = np.flatnonzero(is_split), np.flatnonzero(~is_split)
    node_id = np.where(is_split, np.cumsum(is_split) - 1, -np.cumsum(~is_split)).astype(np.int32)
    child_nodes = np.column_stack([tree.children_left, tree.children_right])
    order, children, origin = renumber_in_preorder(
        node_id[child_nodes[split_node]], is_split[split_node]
    )
    splits, leaves = split_node[order], leaf_node[~origin]

    is_class_slot = np.arange(tree.max_n_classes) < tree.n_classes[:, None]
    values = tree.value[leaves][:, is_class_slot] if criterion else np.zeros((len(leaves), 1))
    leaf_value = np.zeros(len(leaves), np.int32)
    if len(n_classes) == 1:
        is_pure = (np.count_nonzero(values, axis=1) == 1) & (values.max(axis=1) == 1.0)
        leaf_value[is_pure], values = ~values.argmax(axis=1)[is_pure], values[~is_pure]
    leaf_value[leaf_value >= 0] = np.arange(len(values))

    child_rows = tree.n_node_samples[child_nodes[splits]]
    flags = (tree.missing_go_to_left[splits] != 0) * MISSING_LEFT
    is_left_larger = child_rows[:, 0] > child_rows[:, 1]
    flags |= (is_left_larger if category_counts is None else tree.unseen_left[splits]) * LARGER_LEFT
    stores_split_values = bounded or get_criterion(criterion).uses_medians
    return Forest(
        n_features=int(tree.n_features),
        criterion=criterion,
        n_classes=n_classes,
        leaf_start=np.array([0, len(leaves)], np.int64),
        feature=tree.feature[splits].astype(np.int32),
        threshold=align_to_float32(tree.threshold[splits]),
        flags=flags.astype(np.uint8),
        children=children,
        leaf_rows=tree.n_node_samples[leaves].astype(np.int32),
        leaf_weight=tree.weighted_n_node_samples[leaves],
        leaf_impurity=tree.impurity[leaves] if criterion else np.zeros(len(leaves)),
        leaf_value=leaf_value,
        values=np.ascontiguousarray(values),
        category_counts=category_counts,
        category_rank=None if category_counts is None else tree.ranks[None],
        split_value=np.ascontiguousarray(tree.value[splits][:, is_class_slot])
        if stores_split_values
        else None,
        split_impurity=tree.impurity[splits] if stores_split_values else None,
    )
