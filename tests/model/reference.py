"""Reference trees: scikit-learn's, and their conversion to `Forest`."""

import numpy as np
from sklearn.base import is_classifier
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from gpuforest.export.sklearn_trees import read_tree
from gpuforest.model.forest import Forest

CRITERIA = ["gini", "entropy", "squared_error", "poisson", "absolute_error"]


def fit_sklearn_tree(criterion, n_outputs=1, n_rows=300, **parameters):
    """Return `(model, X, y, weights)` for a scikit-learn tree.

    Random weights prevent tied gains. With `n_columns=1`, feature sampling has no effect.
    """
    rng = np.random.default_rng(0)
    n_columns = parameters.pop("n_columns", 4)
    X = rng.normal(size=(n_rows, n_columns)).astype(np.float32)
    y = np.exp(X[:, :1] / 2 + rng.normal(size=(n_rows, n_outputs)) / 2)
    if criterion in ("gini", "entropy"):
        estimator_class, y = (
            DecisionTreeClassifier,
            np.minimum(y * 2, 4 - np.arange(n_outputs)).astype(int),
        )
    else:
        estimator_class = DecisionTreeRegressor
    weights = rng.uniform(0.5, 2, n_rows)
    model = estimator_class(criterion=criterion, random_state=0, **parameters)
    return model.fit(X, y, sample_weight=weights), X, y, weights


def as_forest(model):
    n_classes = tuple(np.atleast_1d(model.n_classes_).tolist()) if is_classifier(model) else ()
    return read_tree(model.tree_, model.criterion, n_classes)


def make_chain_tree(n_leaves, n_classes):
    """Return a degenerate tree in which each split separates one pure leaf of one row."""
    splits = np.arange(n_leaves - 1, dtype=np.int32)
    children = np.column_stack([~splits, splits + 1])
    children[-1, 1] = ~(n_leaves - 1)
    return Forest(
        n_features=1,
        criterion="gini",
        n_classes=(n_classes,),
        leaf_start=np.array([0, n_leaves]),
        feature=np.zeros_like(splits),
        threshold=splits + 0.5,
        flags=np.zeros(len(splits), np.uint8),
        children=children,
        leaf_rows=np.ones(n_leaves, np.int32),
        leaf_weight=np.ones(n_leaves),
        leaf_impurity=np.zeros(n_leaves),
        leaf_value=~(np.arange(n_leaves, dtype=np.int32) % n_classes),
        values=np.zeros((0, n_classes)),
    )


def assert_same_tree(view, expected):
    for name in ("node_count", "max_depth", "n_leaves", "n_outputs", "max_n_classes", "n_classes"):
        np.testing.assert_array_equal(getattr(view, name), getattr(expected, name), err_msg=name)
    for name in ("children_left", "children_right", "feature", "n_node_samples"):
        np.testing.assert_array_equal(getattr(view, name), getattr(expected, name), err_msg=name)
    for name in ("weighted_n_node_samples", "impurity", "value"):
        np.testing.assert_allclose(
            getattr(view, name), getattr(expected, name), rtol=1e-9, atol=1e-10, err_msg=name
        )
    np.testing.assert_allclose(view.threshold, expected.threshold, rtol=2e-7)
