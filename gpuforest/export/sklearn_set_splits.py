"""Conversion of scikit-learn's categorical splits, which are sets, to thresholds on ranks.

A gpuforest tree has one order per column. A set that is not a range of that order becomes several
splits, one branch per run of ranks, each with a copy of the subtree that its categories can reach.
"""

from dataclasses import replace
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import BaseEstimator

from gpuforest._runtime import sklearn_hooks
from gpuforest.data.dataset import MAX_CATEGORIES
from gpuforest.data.encoders import DEFAULT_NUMERIC_ENCODER, CategoricalEncoder, ColumnEncoder
from gpuforest.data.scalars import normalize_scalar, to_category
from gpuforest.data.schema import Schema
from gpuforest.export.category_codes import get_column_label
from gpuforest.model.forest import UNSEEN_RANK
from gpuforest.model.tree_view import LEAF

MAX_ADDED_NODES = 2**22  # in a forest
_MAX_SPLIT_CODE_PAIRS = 2**28  # per tree and column


class _Reachable(NamedTuple):
    """The values of one column that reach a node: the ranks in range(start, stop), and others."""

    start: int
    stop: int
    has_missing: bool = True
    has_unseen: bool = True


type _Branch = tuple[int, _Reachable]  # a child in the source tree, and the values that go there


class _Directions(NamedTuple):
    by_rank: np.ndarray  # bool: whether each rank goes left
    unseen_left: bool


def read_schema(estimator: BaseEstimator) -> Schema:
    """Return the columns of a fitted scikit-learn estimator, with its category codes."""
    schema = Schema.numeric(estimator.n_features_in_, getattr(estimator, "feature_names_in_", None))
    if not (categories := sklearn_hooks.get_categories(estimator)):
        return schema
    encoders: list[ColumnEncoder] = [DEFAULT_NUMERIC_ENCODER] * schema.n_features
    for column, values in categories.items():
        scalars = [normalize_scalar(value) for value in values]
        names = tuple(to_category(scalar) for scalar in scalars if scalar is not None)
        if len(set(names)) < len(values) or len(values) >= MAX_CATEGORIES:
            raise ValueError(
                f"Cannot convert column {get_column_label(schema.names, column)!r}: expected fewer "
                f"than {MAX_CATEGORIES} categories and none that is missing, such as None. Mark "
                "missing values with NaN before fitting."
            )
        encoders[column] = CategoricalEncoder(names)
    return replace(schema, column_encoders=tuple(encoders))


def rank_set_splits(
    tree: Any, category_counts: np.ndarray, max_added_nodes: int
) -> SimpleNamespace:
    """Return the arrays of an equivalent `Tree` of thresholds, with `unseen_left` and `ranks`.

    The copies of a leaf share its weight equally.
    """
    ranks, directions = _order_categories(tree, category_counts)
    nodes = _expand_nodes(tree, directions, tree.node_count + max_added_nodes)
    origin, left, right, threshold, missing_left, unseen_left = map(
        np.array, zip(*nodes, strict=True)
    )
    copy_counts = np.bincount(origin)[origin]
    return SimpleNamespace(
        **{name: getattr(tree, name) for name in ("n_features", "n_classes", "max_n_classes")},
        **{name: getattr(tree, name)[origin] for name in ("feature", "value", "impurity")},
        children_left=left,
        children_right=right,
        threshold=threshold,
        missing_go_to_left=missing_left,
        n_node_samples=np.maximum(tree.n_node_samples[origin] // copy_counts, 1),
        weighted_n_node_samples=tree.weighted_n_node_samples[origin] / copy_counts,
        unseen_left=unseen_left,
        ranks=ranks,
    )


def _order_categories(
    tree: Any, category_counts: np.ndarray
) -> tuple[np.ndarray, dict[int, _Directions]]:
    """Return a row of `Forest.category_rank`, and the directions at each categorical node.

    Categories are sorted by their directions at the heaviest splits first, so those need no copies.
    """
    all_ranks = []
    directions: dict[int, _Directions] = {}
    for column in np.flatnonzero(category_counts).tolist():
        nodes, count = np.flatnonzero(tree.feature == column), int(category_counts[column])
        if len(nodes) * count > _MAX_SPLIT_CODE_PAIRS:
            raise _make_size_error()
        nodes = nodes[np.argsort(-tree.weighted_n_node_samples[nodes], kind="stable")]
        goes_left = sklearn_hooks.get_left_codes(tree, nodes, column, count)
        unseen_left = goes_left[:, count]
        seen = np.flatnonzero((goes_left != unseen_left[:, None]).any(axis=0))
        order = seen[np.lexsort(~goes_left[::-1, seen])] if len(seen) else seen
        ranks = np.full(count, UNSEEN_RANK, np.uint16)
        ranks[order] = np.arange(len(order))
        all_ranks.append(ranks)
        directions |= zip(
            nodes.tolist(), map(_Directions, goes_left[:, order], unseen_left.tolist()), strict=True
        )
    return np.concatenate(all_ranks), directions


def _expand_nodes(tree: Any, directions: dict[int, _Directions], max_nodes: int) -> list[list]:
    """Return per new node: its source node, children, threshold, missing_left and unseen_left."""
    children = np.column_stack([tree.children_left, tree.children_right]).tolist()
    features, thresholds = tree.feature.tolist(), tree.threshold.tolist()
    missing_left, row_counts = (tree.missing_go_to_left != 0).tolist(), tree.n_node_samples.tolist()
    nodes: list[list] = []
    # The parent's record and slot, the source node, its pending branches, the reachable values by
    # column, and whether this is one of several copies.
    stack: list[tuple[list, int, int, list[_Branch], dict, bool]] = [([0], 0, 0, [], {}, False)]
    while stack:
        parent, slot, node, branches, reachable, is_copy = stack.pop()
        if not branches and node in directions:
            values = reachable.get(features[node]) or _Reachable(0, len(directions[node].by_rank))
            branches = _list_branches(
                children[node], directions[node], missing_left[node], values, is_copy
            )
            is_copy = is_copy or len(branches) > 2
        if len(branches) == 1:
            child, values = branches[0]
            stack.append((parent, slot, child, [], reachable | {features[node]: values}, is_copy))
            continue
        parent[slot], (left, right) = len(nodes), children[node]
        if branches:
            halves = branches[: len(branches) // 2], branches[len(branches) // 2 :]
            record = [node, LEAF, LEAF, max(halves[0][-1][1].stop, 1) - 0.5]
            record.append(any(values.has_missing for _, values in halves[0]))
            record.append(any(values.has_unseen for _, values in halves[0]))
            stack += [(record, 1 + side, node, halves[side], reachable, is_copy) for side in (0, 1)]
        else:
            record = [node, LEAF, LEAF, thresholds[node], missing_left[node]]
            record.append(row_counts[left] > row_counts[right])
            if left != LEAF:
                stack += [
                    (record, 1, left, [], reachable, is_copy),
                    (record, 2, right, [], reachable, is_copy),
                ]
        nodes.append(record)
        if len(nodes) > max_nodes:
            raise _make_size_error()
    return nodes


def _list_branches(
    children: list[int],
    directions: _Directions,
    missing_left: bool,
    values: _Reachable,
    is_copy: bool,
) -> list[_Branch]:
    """Divide `values` into runs of ranks that go to one child, in order of rank."""
    goes_left = directions.by_rank[values.start : values.stop]
    starts = (np.flatnonzero(goes_left[1:] != goes_left[:-1]) + 1).tolist()
    starts = [0, *starts] if len(goes_left) else []
    sides = goes_left[starts].tolist()
    # A child without ranks gets an empty run. Only a copy omits a child that nothing reaches.
    required = [missing_left] * values.has_missing + [directions.unseen_left] * values.has_unseen
    for side in required + ([] if is_copy and (sides or required) else [True, False]):
        if side not in sides:
            sides.append(side)
            starts.append(len(goes_left))
    missing_run = sides.index(missing_left) if values.has_missing else -1
    unseen_run = sides.index(directions.unseen_left) if values.has_unseen else -1
    bounds = [values.start + start for start in starts] + [values.stop]
    return [
        (
            children[not side],
            _Reachable(bounds[run], bounds[run + 1], run == missing_run, run == unseen_run),
        )
        for run, side in enumerate(sides)
    ]


def _make_size_error() -> ValueError:
    return ValueError(
        "Cannot convert these categorical splits: a gpuforest tree has one order of categories per "
        "column, and the equivalent trees would be too large. Reduce max_depth, or fit with "
        "gpuforest."
    )
