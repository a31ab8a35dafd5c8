import numpy as np
import pandas as pd
import pytest
import sklearn.tree

import gpuforest
from tests.model.reference import fit_sklearn_tree


@pytest.mark.parametrize("criterion", ["gini", "squared_error"])
@pytest.mark.parametrize(
    "options",
    [{}, {"max_depth": 2}, {"feature_names": list("abcd"), "spacing": 1, "show_weights": True}],
)
def test_export_text_of_numeric_tree_matches_sklearn(criterion, options):
    model = fit_sklearn_tree(criterion, max_depth=6)[0]
    text = gpuforest.export_text(gpuforest.from_sklearn(model), **options)
    assert text == sklearn.tree.export_text(model, **options)


def test_export_text_lists_categories_that_reach_each_node():
    X = pd.DataFrame({"colour": ["red", "green", "blue", "grey"] * 10})
    tree = gpuforest.DecisionTreeRegressor().fit(X, [0, 1, 9, 9] * 10)
    assert gpuforest.export_text(tree, decimals=0).splitlines() == [
        "|--- colour in {green, red}",
        "|   |--- colour in {red}",
        "|   |   |--- value: [0]",
        "|   |--- colour in {green}",
        "|   |   |--- value: [1]",
        "|--- colour in {blue, grey}",
        "|   |--- value: [9]",
    ]
    assert "{blue, and 1 more}" in gpuforest.export_text(tree, max_categories=1)


def test_export_text_shows_missing_value_routing():
    tree = gpuforest.DecisionTreeClassifier().fit([[0.0], [np.nan]], ["here", "gone"])
    assert gpuforest.export_text(tree).splitlines() == [
        "|--- feature_0 is not missing",
        "|   |--- class: here",
        "|--- feature_0 is missing",
        "|   |--- class: gone",
    ]
    tree.fit([[0.0], [1.0], [np.nan]], [0, 1, 0])
    lines = gpuforest.export_text(tree, show_missing=True, class_names=["no", "yes"]).splitlines()
    assert lines[:3] == [
        "|--- feature_0 <= 0.50 or missing",
        "|   |--- class: no",
        "|--- feature_0 >  0.50",
    ]


def test_export_text_formats_leaves_of_every_estimator():
    X = np.array([[0.0], [1.0]])
    assert "path length: 1.00" in gpuforest.export_text(
        gpuforest.IsolationForest(n_estimators=1).fit(X)[0]
    )
    assert "leaf: 1" in gpuforest.export_text(gpuforest.RandomTreesEmbedding(1).fit(X)[0])
    two_outputs = gpuforest.DecisionTreeClassifier().fit(X, [["a", "x"], ["b", "x"]])
    assert "class: b, x" in gpuforest.export_text(two_outputs)
    assert gpuforest.export_text(two_outputs.fit(X, [3, 3])) == "|--- class: 3\n"


@pytest.mark.parametrize(
    "options", [{"max_depth": -1}, {"spacing": 0}, {"feature_names": ["a"]}, {"class_names": ["a"]}]
)
def test_export_text_invalid_option_error_names_option(options):
    tree = gpuforest.from_sklearn(fit_sklearn_tree("gini", max_depth=1)[0])
    with pytest.raises(ValueError, match=next(iter(options))):
        gpuforest.export_text(tree, **options)


def test_export_text_of_forest_raises_value_error():
    with pytest.raises(ValueError, match=r"estimators_\[0\]"):
        gpuforest.export_text(gpuforest.RandomTreesEmbedding(2).fit([[0.0], [1.0]]))


@pytest.mark.parametrize(
    "values, bound",
    [
        (np.array([2**60, 2**60 + 1]), f"{2**60}.500000000"),
        (np.array(["2020-01-01", "2020-01-03"], "M8[D]"), "2020-01-02"),
        (np.array([2 * 10**18, 2 * 10**18 + 2], "M8[ns]"), "2033-05-18T03:33:20.000000001"),
        (np.array(["2020-01-01", "2020-01-02"], "M8[D]"), "2020-01-01T12:00:00"),
        (np.array([0.1, 0.3]), "0.200000000"),
        (np.array([-1, 1]), "0.000000000"),
        (np.array([250_000, 250_001]), "250000.500000000"),
        (np.array([1, 2], "m8[h]"), "5400.000000000 s"),
    ],
)
def test_export_text_formats_threshold_in_column_type(values, bound):
    tree = gpuforest.DecisionTreeClassifier().fit(pd.DataFrame({"x": values}), [0, 1])
    assert gpuforest.export_text(tree, decimals=9).splitlines()[0] == f"|--- x <= {bound}"
