"""Node indices, depths and split statistics, derived from a forest's children and leaves."""

from typing import NamedTuple, assert_never

import numpy as np

from gpuforest._runtime.arrays import Array, get_array_module
from gpuforest._runtime.jit import Pointer, get_pointer, jit_entry_point, jit_inline
from gpuforest._runtime.logarithm import LN_2, log2
from gpuforest.model.criteria import GainFormula, get_criterion
from gpuforest.model.forest import Forest

# Compiled code takes integers.
_SQUARED_DISTANCE, _LOG_RATIO = int(GainFormula.SQUARED_DISTANCE), int(GainFormula.LOG_RATIO)


class NodeLayout(NamedTuple):
    """Preorder node indices of splits and leaves together, consecutive across trees."""

    node_start: np.ndarray  # (trees + 1,)
    split_node: np.ndarray  # (splits,)
    leaf_node: np.ndarray  # (leaves,)
    parent: np.ndarray  # (nodes,), -1 at a root


class SplitStatistics(NamedTuple):
    """Arrays of shape (splits,), except for `values`."""

    rows: Array
    weight: Array
    impurity: Array
    gain: Array  # the decrease in weight * impurity from the split to its children
    first_leaf: Array  # int32: the leftmost leaf of the subtree, indexed across the trees
    values: Array  # (selected splits, value_count)


def count_outputs(forest: Forest) -> int:
    return len(forest.n_classes) or forest.value_count


def get_gain_parameters(forest: Forest) -> tuple[int, float]:
    """Return the `GainFormula` of the forest's criterion, and the factor applied to its result."""
    criterion = get_criterion(forest.criterion)
    match criterion.gain_formula:
        case GainFormula.SQUARED_DISTANCE | GainFormula.LOG_RATIO:
            pass  # `_merge_means` and `merge_means` in kernels/node_passes.cu implement these
        case GainFormula.NONE:
            if criterion.is_supervised and forest.split_impurity is None:
                raise ValueError(
                    f"criterion={criterion.name!r} has no gain formula, so the forest must store "
                    "split_impurity."
                )
        case _:
            assert_never(criterion.gain_formula)
    return int(criterion.gain_formula), criterion.gain_scale / count_outputs(forest)


def compute_node_layout(forest: Forest) -> NodeLayout:
    host = forest.to_host()
    node_start = host.leaf_start + host.split_start
    counts = (len(host.feature), len(host.feature), host.n_leaves, node_start[-1])
    sizes, split_node, leaf_node, parent = (np.empty(count, np.int64) for count in counts)
    _assign_node_indices(host.leaf_start, host.children, sizes, split_node, leaf_node, parent)
    return NodeLayout(node_start, split_node, leaf_node, parent)


def compute_depths(forest: Forest) -> tuple[np.ndarray, np.ndarray]:
    """Return the int32 depths of the splits and of the leaves. A root has depth 0."""
    host = forest.to_host()
    split_depths, leaf_depths = (
        np.zeros(len(host.feature), np.int32),
        np.zeros(host.n_leaves, np.int32),
    )
    _write_depths(host.leaf_start, host.children, split_depths, leaf_depths)
    return split_depths, leaf_depths


def compute_leaf_depths(forest: Forest) -> np.ndarray:
    return compute_depths(forest)[1]


def expand_leaf_values(forest: Forest) -> Array:
    """Return the float64 (leaves, value_count) values, with pure leaves one-hot."""
    xp = get_array_module(forest.leaf_value)
    values = xp.zeros((forest.n_leaves, forest.value_count))
    pure_leaves = xp.flatnonzero(forest.leaf_value < 0)
    values[pure_leaves, ~forest.leaf_value[pure_leaves]] = 1.0
    values[xp.flatnonzero(forest.leaf_value >= 0)] = forest.values
    return values


def compute_global_children(forest: Forest) -> np.ndarray:
    """Return a host forest's `children` with indices that count across the trees."""
    if forest.n_trees == 1:
        return forest.children
    children = np.empty_like(forest.children)
    _offset_children(forest.leaf_start, forest.children, children)
    return children


def find_root_splits(forest: Forest) -> np.ndarray:
    """Return the index across the trees of each root that is a split."""
    split_start = forest.split_start
    return split_start[:-1][split_start[1:] > split_start[:-1]]


def compute_split_statistics(host: Forest, value_mask: np.ndarray | None = None) -> SplitStatistics:
    """Return a host forest's split statistics, with values only for splits in `value_mask`."""
    n_splits, children = len(host.feature), compute_global_children(host)
    value_mask = np.zeros(n_splits, bool) if value_mask is None else value_mask
    rows, first_leaf = np.empty(n_splits, np.int64), np.empty(n_splits, np.int32)
    weight, loss, gain = np.empty((3, n_splits))
    values = np.zeros((np.count_nonzero(value_mask), host.value_count))
    capacity = host.n_leaves + host.values.size + host.value_count
    leaf_loss = host.leaf_weight * host.leaf_impurity
    _accumulate_statistics(
        (children, host.leaf_rows, host.leaf_weight, leaf_loss, host.leaf_value, host.values),
        (np.empty(capacity, np.int64), np.empty(capacity), np.empty((n_splits, 2), np.int64)),
        (rows, weight, loss, gain, first_leaf, values),
        value_mask,
        *get_gain_parameters(host),
    )
    if host.split_impurity is None or host.split_value is None:
        return SplitStatistics(rows, weight, loss / weight, gain, first_leaf, values)
    # The leaves do not determine medians, or values clipped by monotonic constraints.
    loss = weight * host.split_impurity
    child_loss = np.concatenate([loss, leaf_loss[::-1]])[children]  # ~leaf is from the end
    gain = np.maximum(loss - child_loss[:, 0] - child_loss[:, 1], 0.0)
    values = host.split_value[value_mask]
    return SplitStatistics(rows, weight, host.split_impurity, gain, first_leaf, values)


def compute_feature_gains(tree: Forest) -> np.ndarray:
    """Return a host tree's impurity decrease per feature; without a criterion, its split count."""
    gain = None
    if tree.criterion is not None:
        gain = compute_split_statistics(tree).gain / tree.leaf_weight.sum()
    return np.bincount(tree.feature, gain, tree.n_features).astype(np.float64)


@jit_entry_point
def _offset_children(leaf_start: np.ndarray, children: np.ndarray, out: np.ndarray) -> None:
    source, destination = get_pointer(children), get_pointer(out)
    for tree in range(len(leaf_start) - 1):
        first_leaf, first_split = leaf_start[tree], leaf_start[tree] - tree
        for edge in range(2 * first_split, 2 * (leaf_start[tree + 1] - tree - 1)):
            destination[edge] = source[edge] + (-first_leaf if source[edge] < 0 else first_split)


@jit_entry_point
def _assign_node_indices(
    leaf_start: np.ndarray,
    children: np.ndarray,
    sizes: np.ndarray,
    split_node: np.ndarray,
    leaf_node: np.ndarray,
    parent: np.ndarray,
) -> None:
    for tree in range(len(leaf_start) - 1):
        first_leaf = leaf_start[tree]
        first_split = first_leaf - tree
        splits = range(first_split, leaf_start[tree + 1] - tree - 1)
        root = first_leaf + first_split
        parent[root], leaf_node[first_leaf] = -1, root
        for split in range(splits.stop - 1, first_split - 1, -1):
            size = 1
            for direction in range(2):
                child = children[split, direction]
                size += 1 if child < 0 else sizes[first_split + child]
            sizes[split], split_node[split] = size, root
        for split in splits:
            node = split_node[split] + 1
            for direction in range(2):
                child = children[split, direction]
                parent[node] = split_node[split]
                if child < 0:
                    leaf_node[first_leaf + ~child] = node
                    node += 1
                else:
                    split_node[first_split + child] = node
                    node += sizes[first_split + child]


@jit_entry_point
def _write_depths(
    leaf_start: np.ndarray, children: np.ndarray, split_depth: np.ndarray, leaf_depth: np.ndarray
) -> None:
    for tree in range(len(leaf_start) - 1):
        first_split = leaf_start[tree] - tree
        for split in range(first_split, leaf_start[tree + 1] - tree - 1):
            for direction in range(2):
                child = children[split, direction]
                if child < 0:
                    leaf_depth[leaf_start[tree] + ~child] = split_depth[split] + 1
                else:
                    split_depth[first_split + child] = split_depth[split] + 1


@jit_entry_point
def _accumulate_statistics(
    tree: tuple,
    scratch: tuple,
    results: tuple,
    value_mask: np.ndarray,
    gain_formula: int,
    gain_scale: float,
) -> None:
    """Accumulate statistics bottom-up, with each pending node's nonzero values on one stack.

    The cost of a node is therefore proportional to the classes present in it, not to all classes.
    """
    children, leaf_rows, leaf_weight, leaf_loss, leaf_value, values = tree
    rows, weight, loss, gain, first_leaf, split_values = results
    columns, means, stack_range = get_pointer(scratch[0]), get_pointer(scratch[1]), scratch[2]
    stack_top, value_row = 0, len(split_values)
    for split in range(len(children) - 1, -1, -1):
        rows[split], loss[split] = 0, 0.0
        child = children[split, 0]
        first_leaf[split] = first_leaf[child] if child >= 0 else ~child
        left, left_stop, left_weight = 0, 0, 0.0
        right, right_stop, right_weight = 0, 0, 0.0
        for direction in range(2):
            left, left_stop, left_weight = right, right_stop, right_weight
            child = children[split, direction]
            if child >= 0:
                right, right_stop, right_weight = (
                    stack_range[child, 0],
                    stack_range[child, 1],
                    weight[child],
                )
                rows[split] += rows[child]
                loss[split] += loss[child]
                continue
            right, row = stack_top, leaf_value[~child]
            if row < 0:
                columns[stack_top], means[stack_top] = ~row, 1.0
                stack_top += 1
            else:
                for column in range(values.shape[1]):
                    columns[stack_top], means[stack_top] = column, values[row, column]
                    stack_top += values[row, column] != 0.0
            right_stop, right_weight = stack_top, leaf_weight[~child]
            rows[split] += leaf_rows[~child]
            loss[split] += leaf_loss[~child]

        stack_base = min(left, right)
        count, total = _merge_means(
            columns,
            means,
            left,
            left_stop,
            left_weight,
            right,
            right_stop,
            right_weight,
            stack_top,
            gain_formula,
        )
        weight[split] = left_weight + right_weight
        gain[split] = max(total, 0.0) * gain_scale
        loss[split] += gain[split]
        value_row -= value_mask[split]
        for index in range(count):
            columns[stack_base + index] = columns[stack_top + index]
            means[stack_base + index] = means[stack_top + index]
            if value_mask[split]:
                split_values[value_row, columns[stack_base + index]] = means[stack_base + index]
        stack_top = stack_base + count
        stack_range[split, 0], stack_range[split, 1] = stack_base, stack_top


@jit_inline
def _merge_means(
    columns: Pointer,
    means: Pointer,
    left: int,
    left_stop: int,
    left_weight: float,
    right: int,
    right_stop: int,
    right_weight: float,
    stack_top: int,
    gain_formula: int,
) -> tuple[int, float]:
    """Write the weighted mean of two sparse vectors at `stack_top`; return (length, gain)."""
    left_fraction = left_weight / (left_weight + right_weight)
    right_fraction = right_weight / (left_weight + right_weight)
    count, gain = 0, 0.0
    while left < left_stop or right < right_stop:
        left_column = columns[left] if left < left_stop else 1 << 62
        right_column = columns[right] if right < right_stop else 1 << 62
        column = min(left_column, right_column)
        left_mean = means[left] if left_column == column else 0.0
        right_mean = means[right] if right_column == column else 0.0
        left += left_column == column
        right += right_column == column
        mean = left_mean * left_fraction + right_mean * right_fraction
        # Monotonic constraints require that the rounded mean stays between the children's.
        mean = min(max(mean, min(left_mean, right_mean)), max(left_mean, right_mean))
        if gain_formula == _SQUARED_DISTANCE:
            gain += (
                (left_mean - right_mean) * (left_mean - right_mean) * left_weight * right_fraction
            )
        elif gain_formula == _LOG_RATIO and mean > 0.0:
            if left_mean > 0.0:
                gain += left_weight * left_mean * (log2(left_mean / mean) * LN_2)
            if right_mean > 0.0:
                gain += right_weight * right_mean * (log2(right_mean / mean) * LN_2)
        columns[stack_top + count], means[stack_top + count] = column, mean
        count += 1
    return count, gain
