"""Passes over grown trees on the CPU. The loops take children that are indexed across the trees."""

import numpy as np

from gpuforest._runtime.jit import jit_entry_point
from gpuforest.backends.base import Backend
from gpuforest.model import nodes
from gpuforest.model.forest import Forest


def compute_split_statistics(
    backend: Backend, batch: Forest, value_mask: np.ndarray | None
) -> nodes.SplitStatistics:
    return nodes.compute_split_statistics(batch, value_mask)


def sum_gain_fractions(
    backend: Backend, batch: Forest, gain: np.ndarray, scale: float
) -> np.ndarray:
    totals, children = np.zeros(batch.n_features, np.int64), nodes.compute_global_children(batch)
    _sum_gain_fractions(
        batch.split_start, children, batch.feature, gain, scale, np.empty_like(gain), totals
    )
    return totals


def clip_values(
    backend: Backend,
    batch: Forest,
    directions: np.ndarray,
    split_values: np.ndarray,
    leaf_values: np.ndarray,
) -> None:
    bounds = np.empty((len(directions), 2))
    bounds[nodes.find_root_splits(batch)] = -np.inf, np.inf
    children = nodes.compute_global_children(batch)
    _clip_values(children, directions, bounds, split_values, leaf_values)


def compute_path_lengths(
    backend: Backend, forest: Forest, average_lengths: np.ndarray
) -> np.ndarray:
    return nodes.compute_leaf_depths(forest) + average_lengths[forest.leaf_rows]


@jit_entry_point
def _sum_gain_fractions(
    split_start: np.ndarray,
    children: np.ndarray,
    feature: np.ndarray,
    gain: np.ndarray,
    scale: float,
    subtree_gain: np.ndarray,
    totals: np.ndarray,
) -> None:
    for split in range(len(gain) - 1, -1, -1):
        total = gain[split]
        for direction in range(2):
            if children[split, direction] >= 0:
                total += subtree_gain[children[split, direction]]
        subtree_gain[split] = total
    for tree in range(len(split_start) - 1):
        for split in range(split_start[tree], split_start[tree + 1]):
            fraction = gain[split] / subtree_gain[split_start[tree]]
            if fraction > 0.0:
                totals[feature[split]] += np.int64(fraction * scale + 0.5)


@jit_entry_point
def _clip_values(
    children: np.ndarray,
    directions: np.ndarray,
    bounds: np.ndarray,
    split_values: np.ndarray,
    leaf_values: np.ndarray,
) -> None:
    for split in range(len(children)):
        lower, upper = bounds[split, 0], bounds[split, 1]
        left, right = children[split, 0], children[split, 1]
        left_value = split_values[left, -1] if left >= 0 else leaf_values[~left, -1]
        right_value = split_values[right, -1] if right >= 0 else leaf_values[~right, -1]
        midpoint = min(max((left_value + right_value) / 2, lower), upper)
        for child, sign, value in (
            (left, -directions[split], left_value),
            (right, +directions[split], right_value),
        ):
            child_lower = midpoint if sign > 0 else lower
            child_upper = midpoint if sign < 0 else upper
            clipped = min(max(value, child_lower), child_upper)
            if clipped != value:
                values = split_values[child] if child >= 0 else leaf_values[~child]
                values[0] = 1.0 - clipped  # the first class, or overwritten below
                values[-1] = clipped
            if child >= 0:
                bounds[child, 0], bounds[child, 1] = child_lower, child_upper
