"""The forest representation that the `shap` stage of both backends traverses.

Let each feature be known with probability t. A row then goes left at a split with probability

    left_fraction + routing_delta * known(t),    known(t) = t / (t + (1 - t) * path_fraction).

`left_fraction` is the left child's fraction of the training weight. `routing_delta` is
1 - left_fraction if the row itself goes left, -left_fraction if it goes right, and 0 if it left
this path at a previous split on the same feature. `path_fraction` is the product of the weight
fractions at those previous splits. The tree's mean under these probabilities is the multilinear
extension of the path-dependent game, so a feature's Shapley value is the integral over t of the
mean's partial derivative with respect to that feature's probability (Owen 1972). The derivative is
the sum, over the feature's splits, of

    path_probability * (left mean - right mean) * routing_delta * known'(t).

This polynomial's degree is less than the number of distinct features on a path, so Gauss-Legendre
quadrature with a few points is exact. Means and path probabilities are only combined with weights
in [0, 1], which is numerically stable at any depth.

Each split's term is rounded to fixed point, so that the sum is independent of the order.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gpuforest._runtime.arrays import Array

POINTS = 8  # quadrature points per traversal; a GPU thread stores them in registers


class ShapArrays(NamedTuple):
    """Mirrors `struct ShapArrays` in kernels/shap_routing.cuh. Node indices are global."""

    children: Array  # int32 (splits, 2): a split, or ~leaf
    # uint64 (splits, 2): bit c % 64 is set if that subtree has a leaf with a nonzero column c.
    subtree_columns: Array
    parent: Array  # int32 (splits,): 2 * split + is_right_child
    # int32 (splits,): 2 * depth + went_right of the nearest ancestor on this feature, or -1.
    previous_split: Array
    feature: Array  # int32 (splits,): an index into `ShapForest.used_features`
    threshold: Array
    flags: Array
    left_fraction: Array
    path_fraction: Array
    leaf_value: Array
    values: Array
    value_count: int
    category_start: Array  # int32 (used features,)
    category_rank: Array
    categories_per_tree: int
    quadrature_batches: Array  # int32 (batches, 4): root, tree, first point, point count
    points: Array
    point_weights: Array  # divided by the number of trees
    unit: Array  # float64 (value_count,): the fixed-point resolution, a power of two


@dataclass(frozen=True)
class ShapForest:
    arrays: ShapArrays
    used_features: np.ndarray
    n_slots: int  # the maximum number of splits on a path
    # With two classes only the first is computed; the second's SHAP values are the negation.
    mirrored: bool
    n_columns: int  # the number of leaf value columns that are computed
    cost: int  # the approximate number of split visits per row and column


class ShapNodes(NamedTuple):
    """The arrays of a `Forest`, with indices that count across the trees."""

    split_start: np.ndarray
    tree: Array  # int32 (splits,)
    children: Array
    feature: Array
    threshold: Array
    flags: Array
    leaf_weight: Array
    leaf_value: Array
    values: Array


class ShapLinks(NamedTuple):
    """The quantities that follow from a split's ancestors or descendants. See `ShapArrays`."""

    parent: Array
    previous_split: Array
    depth: Array
    subtree_columns: Array
    left_fraction: Array
    path_fraction: Array
    max_distinct_count: Array  # int32 (trees,): the most distinct features on one path


def allocate_links(nodes: ShapNodes, xp: Any) -> ShapLinks:
    """Return uninitialized links, with a `max_distinct_count` of zero."""
    n_splits = len(nodes.feature)
    return ShapLinks(
        parent=xp.empty(n_splits, np.int32),
        previous_split=xp.empty(n_splits, np.int32),
        depth=xp.empty(n_splits, np.int32),
        subtree_columns=xp.empty((n_splits, 2), np.uint64),
        left_fraction=xp.empty(n_splits, np.float64),
        path_fraction=xp.empty(n_splits, np.float64),
        max_distinct_count=xp.zeros(len(nodes.split_start) - 1, np.int32),
    )
