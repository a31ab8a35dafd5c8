"""Appending trees against concatenating them."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpuforest import RandomForestClassifier, RandomForestRegressor
from gpuforest.model.appending import append_trees
from gpuforest.model.forest import concatenate_forests

X = np.random.default_rng(0).normal(size=(40, 3)).astype(np.float32)


def assert_forests_equal(actual, expected):
    assert_array_equal(actual.leaf_start, expected.leaf_start)
    for name, array in expected.get_arrays().items():
        assert_array_equal(getattr(actual, name), array, strict=True)


def test_append_trees_twice_to_one_forest_changes_no_forest():
    source = RandomForestClassifier(12, max_depth=2, random_state=0, device="cpu").fit(
        X, X[:, 0] > 0
    )
    first, *trees = (
        source.forest_.slice_trees(*pair) for pair in [(0, 9), (9, 10), (10, 11), (11, 12)]
    )
    base = append_trees(first, trees[0], np)
    branches = [append_trees(base, tree, np) for tree in trees[1:]]
    assert_forests_equal(base, concatenate_forests([first, trees[0]]))
    for branch, tree in zip(branches, trees[1:], strict=True):
        assert_forests_equal(branch, concatenate_forests([first, trees[0], tree]))


@pytest.mark.parametrize("impure_index", [0, 1, None])
def test_append_trees_reports_impure_leaves_of_either_forest(impure_index):
    forests = [
        RandomForestRegressor(1, max_depth=1 if index == impure_index else None, device="cpu")
        .fit(X, X[:, 0])
        .forest_
        for index in range(2)
    ]
    assert append_trees(*forests, np).has_impure_leaves == (impure_index is not None)


def test_warm_start_by_single_trees_copies_each_leaf_a_constant_number_of_times():
    model = RandomForestRegressor(1, warm_start=True, random_state=0, device="cpu").fit(X, X[:, 0])
    copied_leaves = 0
    for n_trees in range(2, 81):
        previous = model.forest_
        model.set_params(n_estimators=n_trees).fit(X, X[:, 0])
        if not np.shares_memory(previous.values, model.forest_.values):
            copied_leaves += previous.n_leaves
    assert copied_leaves < 3 * model.forest_.n_leaves
    expected = RandomForestRegressor(80, random_state=0, device="cpu").fit(X, X[:, 0])
    assert_forests_equal(model.forest_, expected.forest_)
