from dataclasses import replace

import numpy as np
import pytest
from sklearn.base import clone

from gpuforest.model.forest import concatenate_forests
from gpuforest.model.nodes import compute_leaf_depths
from gpuforest.model.tree_view import TreeView
from gpuforest.training.prune import compute_pruning_path, prune_forest
from tests.model.reference import (
    CRITERIA,
    as_forest,
    assert_same_tree,
    fit_sklearn_tree,
    make_chain_tree,
)


@pytest.mark.parametrize("n_outputs", [1, 2])
@pytest.mark.parametrize("criterion", CRITERIA)
@pytest.mark.parametrize(
    ("max_leaf_nodes", "ccp_alpha"),
    [(2, 0), (17, 0), (None, 0.004), (12, 0.01), (None, 9), (999, 0)],
)
def test_prune_forest_matches_sklearn(criterion, n_outputs, max_leaf_nodes, ccp_alpha):
    model, X, y, weights = fit_sklearn_tree(criterion, n_outputs, n_columns=1, max_depth=8)
    expected = clone(model).set_params(max_leaf_nodes=max_leaf_nodes, ccp_alpha=ccp_alpha)
    expected = as_forest(expected.fit(X, y, sample_weight=weights))
    pruned = prune_forest(as_forest(model), max_leaf_nodes, ccp_alpha)
    assert_same_tree(TreeView(pruned), TreeView(expected))
    np.testing.assert_array_equal(pruned.leaf_value, expected.leaf_value)


@pytest.mark.parametrize("criterion", CRITERIA)
def test_pruning_path_matches_sklearn_and_pruned_trees(criterion):
    model, X, y, weights = fit_sklearn_tree(criterion, max_depth=6)
    tree = as_forest(model)
    path, expected = compute_pruning_path(tree), model.cost_complexity_pruning_path(X, y, weights)
    np.testing.assert_allclose(path.ccp_alphas, expected.ccp_alphas, atol=1e-12)
    np.testing.assert_allclose(path.impurities, expected.impurities, atol=1e-12)
    pruned = [prune_forest(tree, None, alpha) for alpha in path.ccp_alphas]
    impurities = [np.average(p.leaf_impurity, weights=p.leaf_weight) for p in pruned]
    np.testing.assert_allclose(impurities, path.impurities, atol=1e-12)
    assert pruned[-1].n_leaves == 1
    assert len(compute_pruning_path(pruned[-1]).ccp_alphas) == 1


def test_prune_forest_prunes_each_tree_independently():
    trees = [
        as_forest(fit_sklearn_tree("gini", **p)[0])
        for p in ({}, {"ccp_alpha": 9}, {"max_depth": 3})
    ]
    pruned = prune_forest(concatenate_forests(trees), 6, 0.001, n_threads=2)
    for index, tree in enumerate(trees):
        assert_same_tree(
            TreeView(pruned.slice_trees(index, index + 1)), TreeView(prune_forest(tree, 6, 0.001))
        )


def test_prune_forest_without_criterion_prioritizes_by_weight():
    tree = replace(as_forest(fit_sklearn_tree("squared_error")[0]), criterion=None)
    view = TreeView(prune_forest(tree, 9, 0.0))
    is_leaf, weight = view.children_left < 0, view.weighted_n_node_samples
    assert is_leaf.sum() == 9
    assert weight[is_leaf].max() <= weight[~is_leaf].min()


def test_prune_forest_on_deep_tree_retains_top_splits():
    tree = make_chain_tree(5000, 1000)
    pruned = prune_forest(tree, 3000, 0.0)
    assert compute_leaf_depths(pruned).max() == 2999
    assert pruned.leaf_rows[-1] == 2001
    assert compute_pruning_path(tree).impurities[-1] == pytest.approx(1 - 1 / 1000)
