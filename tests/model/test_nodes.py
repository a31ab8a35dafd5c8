import pickle
from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse

from gpuforest.inspection.importances import compute_feature_importances, compute_tree_importances
from gpuforest.model import criteria, nodes
from gpuforest.model.decision_path import list_path_nodes
from gpuforest.model.forest import concatenate_forests
from gpuforest.model.tree_view import TreeView
from tests.model.reference import (
    CRITERIA,
    as_forest,
    assert_same_tree,
    fit_sklearn_tree,
    make_chain_tree,
)


@pytest.mark.parametrize("n_outputs", [1, 2])
@pytest.mark.parametrize("criterion", CRITERIA)
@pytest.mark.parametrize("parameters", [{}, {"max_depth": 4}, {"min_samples_split": 999}])
def test_tree_view_matches_sklearn(criterion, n_outputs, parameters):
    model = fit_sklearn_tree(criterion, n_outputs, **parameters)[0]
    view, expected = TreeView(as_forest(model)), model.tree_
    assert_same_tree(view, expected)
    np.testing.assert_array_equal(view.compute_node_depths(), expected.compute_node_depths())
    for normalize in (True, False):
        np.testing.assert_allclose(
            view.compute_feature_importances(normalize),
            expected.compute_feature_importances(normalize),
        )


def test_tree_view_with_gain_ratio_reports_entropy():
    model = fit_sklearn_tree("entropy", max_depth=4)[0]
    assert_same_tree(TreeView(replace(as_forest(model), criterion="gain_ratio")), model.tree_)


def test_squared_error_with_target_offset_is_unchanged():
    tree = as_forest(fit_sklearn_tree("squared_error", max_depth=5)[0])
    shifted = replace(tree, values=tree.values + 1e9)
    np.testing.assert_allclose(TreeView(shifted).impurity, TreeView(tree).impurity, atol=1e-5)
    np.testing.assert_allclose(
        compute_feature_importances(shifted),
        compute_feature_importances(tree),
        atol=1e-5,
    )


def test_poisson_impurity_with_zero_leaf_is_finite():
    tree = replace(
        make_chain_tree(2, 1),
        criterion="poisson",
        n_classes=(),
        leaf_value=np.array([0, 1], np.int32),
        values=np.array([[0.0], [4.0]]),
    )
    assert TreeView(tree).impurity[0] == pytest.approx(4 * np.log(2) / 2)


def test_importance_without_criterion_is_fraction_of_splits():
    tree = replace(as_forest(fit_sklearn_tree("squared_error", max_depth=4)[0]), criterion=None)
    expected = np.bincount(tree.feature, minlength=4) / len(tree.feature)
    np.testing.assert_allclose(compute_feature_importances(tree), expected)


def test_forest_statistics_match_sklearn_per_tree():
    fits = [
        fit_sklearn_tree("gini", **p) for p in ({}, {"min_samples_split": 999}, {"max_depth": 3})
    ]
    models, X = [fit[0] for fit in fits], fits[0][1]
    forest = concatenate_forests([as_forest(model) for model in models])
    np.testing.assert_allclose(
        compute_tree_importances(forest, np.arange(4)),
        [models[0].feature_importances_, models[2].feature_importances_],
    )
    np.testing.assert_allclose(
        compute_feature_importances(forest, n_threads=2),
        sum(model.feature_importances_ for model in models) / 2,
    )
    leaf_nodes = [np.flatnonzero(model.tree_.children_left < 0) for model in models]
    pairs = list(zip(models, leaf_nodes, strict=True))
    depths = np.concatenate([m.tree_.compute_node_depths()[ids] - 1 for m, ids in pairs])
    np.testing.assert_array_equal(nodes.compute_leaf_depths(forest), depths)

    leaves = np.column_stack([np.searchsorted(ids, m.apply(X)) for m, ids in pairs])
    indices, indptr = list_path_nodes(forest, leaves.astype(np.int32))
    expected = scipy.sparse.hstack([model.decision_path(X) for model in models])
    np.testing.assert_array_equal(indices, expected.tocsr().indices)
    np.testing.assert_array_equal(indptr, expected.tocsr().indptr)


@pytest.mark.parametrize(
    ("gain_formula", "error"), [(criteria.GainFormula.NONE, ValueError), (99, AssertionError)]
)
def test_split_statistics_without_implemented_gain_formula_raises(monkeypatch, gain_formula, error):
    criterion = replace(criteria.get_criterion("gini"), gain_formula=gain_formula)
    monkeypatch.setattr(nodes, "get_criterion", lambda name: criterion)
    with pytest.raises(error, match=r"no gain formula|unreachable"):
        nodes.compute_split_statistics(make_chain_tree(4, 2))


def test_tree_view_of_deep_tree_with_many_classes_is_correct():
    view = TreeView(make_chain_tree(5000, 1000))
    assert view.max_depth == 4999
    assert view.n_node_samples[0] == 5000
    assert view.impurity[0] == pytest.approx(1 - 1 / 1000)


def test_tree_view_before_and_after_pickling_is_read_only():
    view = TreeView(make_chain_tree(4, 2))
    assert view.value.shape == (7, 1, 2)
    for copy in (view, pickle.loads(pickle.dumps(view))):
        for array in (copy.threshold, copy.value):
            with pytest.raises(ValueError, match="read-only"):
                array[0] = 1
        with pytest.raises(AttributeError):
            copy.threshold = None
