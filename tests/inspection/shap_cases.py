"""Random forests, and SHAP values computed from their definition."""

from dataclasses import replace
from itertools import product
from math import comb

import numpy as np

from gpuforest.data.dataset import compute_category_starts
from gpuforest.model.forest import LARGER_LEFT, MISSING_LEFT, UNSEEN_RANK
from tests.backends.random_forests import random_forest

CATEGORY_COUNTS = [0, 5, 0, 3, 0]
CASES = {
    "regression": {"width": 1, "pure": 0},
    "several outputs": {"width": 3, "pure": 0},
    "pure classes": {"width": 5, "pure": 1},
    "mixed classes": {"width": 4, "pure": 0.7},
    "more classes than mask bits": {"width": 70, "pure": 1},
    "two classes": {"width": 2, "pure": 0.7},
    "categories": {"width": 1, "pure": 0, "category_counts": CATEGORY_COUNTS},
    "isolation categories": {
        "width": 1,
        "pure": 0,
        "category_counts": CATEGORY_COUNTS,
        "is_isolation_forest": True,
    },
}


def make_weighted_forest(sizes=(14, 1, 2, 9), n_features=5, **options):
    forest = random_forest(sizes, n_features, **options)
    values = forest.values
    if forest.n_classes:
        values = values / values.sum(axis=1, keepdims=True)
    weights = np.random.default_rng(0).lognormal(size=forest.n_leaves)
    return replace(forest, values=values, leaf_weight=weights)


def compute_conditional_mean(tree, row, known, node, depth=0):
    """Return a subtree's weight, and its mean value conditioned on the `known` features."""
    if node < 0:
        value = tree.leaf_value[~node]
        fractions = np.eye(tree.value_count)[~value] if value < 0 else tree.values[value]
        return tree.leaf_weight[~node], fractions
    (left_weight, left), (right_weight, right) = (
        compute_conditional_mean(tree, row, known, child, depth + 1)
        for child in tree.children[node]
    )
    weight, feature = left_weight + right_weight, tree.feature[node]
    if not known[feature]:
        return weight, (left_weight * left + right_weight * right) / weight
    feature_value = np.float64(row[feature])
    if np.isnan(feature_value):
        return weight, left if tree.flags[node] & MISSING_LEFT else right
    if tree.category_counts is not None and tree.category_counts[feature]:
        ranks = tree.category_rank[0, compute_category_starts(tree.category_counts)[feature] :]
        feature_value = ranks[int(feature_value)] if feature_value >= 0 else UNSEEN_RANK
        if feature_value == UNSEEN_RANK and tree.is_isolation_forest:
            return weight, np.array([depth + 1.0])
        if feature_value == UNSEEN_RANK:
            return weight, left if tree.flags[node] & LARGER_LEFT else right
    return weight, left if feature_value <= tree.threshold[node] else right


def compute_game(forest, row):
    """Return the path-dependent prediction for each tuple of flags for the known features."""
    trees = [forest.slice_trees(tree, tree + 1) for tree in range(forest.n_trees)]
    return {
        known: np.mean(
            [
                compute_conditional_mean(tree, row, known, -(tree.n_leaves == 1))[1]
                for tree in trees
            ],
            axis=0,
        )
        for known in product([0, 1], repeat=forest.n_features)
    }


def compute_shapley(game):
    result = 0.0
    for known, value in game.items():
        n = len(known)
        weights = [(2 * flag - 1) / (n * comb(n - 1, sum(known) - flag)) for flag in known]
        result = result + np.multiply.outer(weights, value)
    return result


def make_chain(n_splits, n_features):
    """Return a tree that is a single path, which a row of zeros follows to the end."""
    forest = make_weighted_forest([n_splits + 1], n_features, width=1, pure=0, lopsided=True)
    return replace(forest, feature=np.arange(n_splits, dtype=np.int32) % n_features)
