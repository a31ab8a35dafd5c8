from dataclasses import replace

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.tree import DecisionTreeClassifier

import gpuforest
from gpuforest.model.tree_view import TreeView
from gpuforest.training.monotonic import clip_monotonic_values
from gpuforest.training.prune import prune_forest
from tests.model.reference import as_forest, assert_same_tree, fit_sklearn_tree

DIRECTIONS = np.array([1, 0, 0, -1], np.int8)


@pytest.mark.parametrize("criterion", ["gini", "squared_error", "poisson"])
def test_monotonic_clipping_and_pruning_match_sklearn(criterion):
    model, X, y, weights = fit_sklearn_tree("squared_error")
    y = y[:, 0] > 1 if criterion == "gini" else y[:, 0]
    model = DecisionTreeClassifier(random_state=0) if criterion == "gini" else model
    model.set_params(criterion=criterion, monotonic_cst=DIRECTIONS.tolist(), max_depth=7)
    leaves = np.unique(model.fit(X, y, weights).apply(X), return_inverse=True)[1]
    means = np.bincount(leaves, weights * y) / np.bincount(leaves, weights)
    values = np.column_stack([1 - means, means]) if criterion == "gini" else means[:, None]
    unbounded = replace(
        as_forest(model), values=values, leaf_value=np.arange(len(means), dtype="i4")
    )

    tree = clip_monotonic_values(unbounded, DIRECTIONS)
    assert np.abs(tree.values - values).max() > 0.1
    assert_same_tree(TreeView(tree), model.tree_)
    pruned = clone(model).set_params(ccp_alpha=0.002).fit(X, y, weights)
    assert_same_tree(TreeView(prune_forest(tree, None, 0.002)), pruned.tree_)


@pytest.mark.parametrize("criterion", ["squared_error", "poisson", "absolute_error"])
@pytest.mark.parametrize("limits", [{"max_leaf_nodes": 40}, {"ccp_alpha": 0.001}])
def test_pruned_trees_stay_monotonic(criterion, limits):
    _, X, y, _ = fit_sklearn_tree(criterion)
    model = gpuforest.DecisionTreeRegressor(criterion=criterion, monotonic_cst=DIRECTIONS, **limits)
    baseline = model.fit(X, y).predict(X)
    for step in (0.1, 1):
        assert (model.predict(X + step * DIRECTIONS) >= baseline).all()


def test_monotonic_clipping_preserves_impurity():
    _, X, y, _ = fit_sklearn_tree("squared_error")
    model = gpuforest.DecisionTreeRegressor(monotonic_cst=DIRECTIONS, random_state=0).fit(X, y)
    assert model.tree_.impurity[0] == pytest.approx(y.var())
