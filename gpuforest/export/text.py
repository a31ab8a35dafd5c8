"""Text export of a tree, as indented decision rules."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from gpuforest.data.dataset import compute_category_starts
from gpuforest.data.encoders import DEFAULT_NUMERIC_ENCODER, NumericEncoder
from gpuforest.model.forest import ALL_PRESENT_LEFT, MISSING_LEFT, UNSEEN_RANK, Forest
from gpuforest.model.nodes import compute_leaf_depths
from gpuforest.model.state import FittedState
from gpuforest.model.thresholds import is_aligned

_FLOAT32_FRACTION_LIMIT = 2**23  # larger float32 values are all integers
_HALF_DAY_SECONDS = 43_200

RankRanges = dict[int, tuple[float, float]]  # by column, the ranks (low, high] that reach a node


class NodeText(NamedTuple):
    depth: int
    condition: str  # that leads from the parent to this node; empty at the root
    result: str  # a leaf's output or a truncated branch's depth; empty if the children follow
    leaves: slice  # the indices of the leaves at or below this node


def format_tree(
    state: FittedState,
    *,
    feature_names: Sequence[str] | None,
    class_names: Sequence[str] | None,
    max_depth: int | None,
    spacing: int,
    decimals: int,
    show_weights: bool,
    show_missing: bool,
    max_categories: int | None,
) -> str:
    """Return the rules of the single tree in `state`. `export_text` documents the options."""
    check_integer("spacing", spacing, 1)
    nodes = format_nodes(
        state,
        feature_names=feature_names,
        class_names=class_names,
        max_depth=max_depth,
        decimals=decimals,
        show_weights=show_weights,
        show_missing=show_missing,
        max_categories=max_categories,
    )

    def format_indent(depth: int) -> str:
        return ("|" + " " * spacing) * depth + "|" + "-" * spacing + " "

    lines = []
    for node in nodes:
        if node.depth:
            lines.append(format_indent(node.depth - 1) + node.condition)
        if node.result:
            lines.append(format_indent(node.depth) + node.result)
    return "\n".join(lines) + "\n"


def format_nodes(
    state: FittedState,
    *,
    feature_names: Sequence[str] | None,
    class_names: Sequence[str] | None,
    max_depth: int | None,
    decimals: int,
    show_weights: bool,
    show_missing: bool,
    max_categories: int | None,
) -> list[NodeText]:
    """Return the nodes of the single tree in `state`, in preorder. Deeper splits are truncated."""
    check_integer("decimals", decimals, 0)
    if max_depth is not None:
        check_integer("max_depth", max_depth, 0)
    if max_categories is not None:
        check_integer("max_categories", max_categories, 1)
    tree, schema = state.forest.to_host(), state.schema
    names = schema.names if feature_names is None else feature_names
    if names is not None and len(names) != tree.n_features:
        raise ValueError(f"feature_names must contain {tree.n_features} names, got {len(names)}.")
    labels = _get_class_labels(state, tree, class_names)
    depths = compute_leaf_depths(tree)

    def format_condition(split: int, child_index: int, ranks: RankRanges) -> tuple[str, RankRanges]:
        column, threshold = int(tree.feature[split]), float(tree.threshold[split])
        name = f"feature_{column}" if names is None else names[column]
        if threshold == ALL_PRESENT_LEFT:
            return f"{name} {('is not missing', 'is missing')[child_index]}", ranks
        takes_missing = show_missing and bool(tree.flags[split] & MISSING_LEFT) != child_index
        suffix = " or missing" if takes_missing else ""
        if tree.category_counts is None or not tree.category_counts[column]:
            encoder = (
                schema.column_encoders[column]
                if schema.column_encoders
                else DEFAULT_NUMERIC_ENCODER
            )
            assert isinstance(encoder, NumericEncoder)
            bound = encoder.format_threshold(
                _simplify_threshold(threshold, encoder.unit == "date"), decimals
            )
            return f"{name} {('<=', '> ')[child_index]} {bound}{suffix}", ranks
        low, high = ranks.get(column, (-1, UNSEEN_RANK - 1))
        low, high = (max(low, threshold), high) if child_index else (low, min(high, threshold))
        assert tree.category_rank is not None
        start = compute_category_starts(tree.category_counts)[column]
        rank = tree.category_rank[0, start : start + tree.category_counts[column]]
        category_names = schema.get_category_names(column)
        codes = np.flatnonzero((low < rank) & (rank <= high))
        categories = [str(category) for code in codes for category in category_names[code]]
        if max_categories is not None and len(categories) > max_categories:
            categories[max_categories:] = [f"and {len(categories) - max_categories} more"]
        return f"{name} in {{{', '.join(categories)}}}{suffix}", ranks | {column: (low, high)}

    nodes = []
    stack: list[tuple[int, int, str, RankRanges]] = [(0 if len(tree.feature) else ~0, 0, "", {})]
    while stack:
        node, depth, condition, ranks = stack.pop()
        leaves = slice(_find_outermost_leaf(tree, node, 0), _find_outermost_leaf(tree, node, 1) + 1)
        result = ""
        if node < 0:
            result = _format_leaf(tree, ~node, labels, decimals, show_weights)
        elif max_depth is not None and depth > max_depth:
            result = f"truncated branch of depth {depths[leaves].max() - depth + 1}"
        else:
            stack += [
                (int(tree.children[node, side]), depth + 1, *format_condition(node, side, ranks))
                for side in (1, 0)
            ]
        nodes.append(NodeText(depth, condition, result, leaves))
    return nodes


def _simplify_threshold(threshold: float, is_date: bool) -> float:
    """Return the round value, such as 0.2 or a noon, that `threshold` was aligned from, if any."""
    if not is_aligned(np.array(threshold)):
        return threshold
    if abs(threshold) < _FLOAT32_FRACTION_LIMIT:
        return float(str(np.float32(threshold)))
    half_day = float(round(threshold / _HALF_DAY_SECONDS) * _HALF_DAY_SECONDS)
    return half_day if is_date and np.float32(half_day) == np.float32(threshold) else threshold


def check_integer(name: str, value: object, min_value: int) -> None:
    if not isinstance(value, Integral) or int(value) < min_value:
        raise ValueError(f"{name} must be an integer of at least {min_value}, got {value!r}.")


def _get_class_labels(
    state: FittedState, tree: Forest, class_names: Sequence[str] | None
) -> list[Any]:
    """Return the class labels of each output."""
    if class_names is not None:
        if tree.n_classes != (len(class_names),):
            raise ValueError(
                "class_names must name each class of a single-output classifier; got "
                f"{len(class_names)} names for n_classes={tree.n_classes}."
            )
        return [class_names]
    return list(state.classes)


def _find_outermost_leaf(tree: Forest, node: int, child_index: int) -> int:
    while node >= 0:
        node = tree.children[node, child_index]
    return ~node


def _format_leaf(tree: Forest, leaf: int, labels: list, decimals: int, show_weights: bool) -> str:
    def format_values(values: np.ndarray) -> str:
        return "[" + ", ".join(f"{item:.{decimals}f}" for item in values) + "]"

    row = tree.leaf_value[leaf]
    value = tree.values[row] if row >= 0 else 1.0 * (np.arange(tree.value_count) == ~row)
    if tree.is_isolation_forest:
        return f"path length: {value[0]:.{decimals}f}"
    if tree.criterion is None:
        return f"leaf: {leaf}"
    if not labels:
        return f"value: {format_values(value)}"
    outputs = np.split(value, np.cumsum(tree.n_classes)[:-1])
    predicted_labels = [
        str(names[fractions.argmax()]) for names, fractions in zip(labels, outputs, strict=True)
    ]
    text = f"class: {', '.join(predicted_labels)}"
    if not show_weights:
        return text
    weights = ", ".join(format_values(fractions * tree.leaf_weight[leaf]) for fractions in outputs)
    return f"weights: {weights} {text}"
