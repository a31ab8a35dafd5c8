"""Conversion to and from scikit-learn that either preserves the predictions or raises."""

from copy import deepcopy
from typing import Any

import numpy as np
import sklearn.ensemble
import sklearn.tree
from sklearn.base import BaseEstimator, clone, is_classifier
from sklearn.exceptions import DataConversionWarning

from gpuforest._runtime import sklearn_hooks
from gpuforest._runtime.warning import warn_caller
from gpuforest.export import sklearn_categories, sklearn_isolation
from gpuforest.export.float32_resolution import check_resolution
from gpuforest.export.sklearn_set_splits import MAX_ADDED_NODES, rank_set_splits, read_schema
from gpuforest.export.sklearn_trees import (
    read_tree,
    write_tree,
)
from gpuforest.inspection.oob_score import is_scorer
from gpuforest.model.criteria import get_criterion
from gpuforest.model.forest import Forest, concatenate_forests
from gpuforest.model.state import FittedState, OutOfBagResults, wrap_classes
from gpuforest.model.tree_view import LEAF


def write_state(
    state: FittedState,
    result: BaseEstimator,
    *,
    prediction_forest: Forest,
    tree_parameters: dict[str, Any],
    max_features: int,
) -> None:
    """Make the unfitted scikit-learn estimator `result` a fitted one, with the trees of `state`.

    `prediction_forest` supplies the leaf values, which differ under hard voting. `tree_parameters`
    are the parameters of a single tree, and `max_features` is its resolved `max_features_`.
    """
    forest, names = state.forest.to_host(), state.schema.names
    sklearn_categories.check_columns(state.schema, result)
    check_resolution(forest, names)
    if is_scorer(getattr(result, "oob_score", False)):
        result.oob_score = True  # scikit-learn takes only metric functions
    if hasattr(result, "criterion"):
        result.criterion = _convert_criterion(result.criterion)
    vars(result).update(
        sklearn_hooks.get_numeric_fit_attributes() | deepcopy(state.get_attributes())
    )
    if (code_counts := sklearn_categories.get_code_counts(forest)) is not None:
        encoding = sklearn_categories.build_encoding(state.schema)
        vars(result).update(sklearn_hooks.get_categorical_fit_attributes(code_counts, *encoding))
        result.categorical_features = code_counts >= 0
    if not hasattr(result, "n_estimators"):
        result.max_features_, result.tree_ = max_features, write_tree(forest, forest)
        return
    result.n_estimators = forest.n_trees
    _write_trees(forest, prediction_forest, tree_parameters, max_features, result)
    if state.isolation is not None:
        sklearn_isolation.write_scoring(state.isolation, result)
    if isinstance(result, sklearn.ensemble.RandomTreesEmbedding):
        sklearn_hooks.set_feature_count_out(result, forest.n_leaves)


def read_state(estimator: BaseEstimator) -> FittedState:
    """Return the state of a fitted scikit-learn tree or forest."""
    schema = read_schema(estimator)
    if isinstance(estimator, sklearn.ensemble.IsolationForest):
        forest = sklearn_isolation.read_forest(estimator)
        scoring = sklearn_isolation.read_scoring(estimator)
        return FittedState(schema=schema, forest=forest, isolation=scoring)
    if isinstance(estimator, sklearn.ensemble.RandomTreesEmbedding):
        return FittedState(schema=schema, forest=_read_embedding(estimator))
    forest = _read_supervised(estimator, schema.category_counts)
    classes = (
        wrap_classes(deepcopy(estimator.classes_), estimator.n_outputs_) if forest.n_classes else ()
    )
    out_of_bag = None
    if hasattr(estimator, "oob_score_"):
        predictions = estimator.oob_decision_function_ if classes else estimator.oob_prediction_
        out_of_bag = OutOfBagResults(score=estimator.oob_score_, predictions=predictions.copy())
    return FittedState(schema=schema, forest=forest, classes=classes, out_of_bag=out_of_bag)


def _convert_criterion(name: str) -> str | None:
    sklearn_name = get_criterion(name).sklearn_name
    if sklearn_name not in sklearn_hooks.get_criterion_names():
        raise ValueError(
            f"Cannot convert criterion={name!r}: scikit-learn has no criterion with its impurity. "
            "Use to_onnx, to_treelite or save."
        )
    return sklearn_name


def _write_trees(
    forest: Forest,
    prediction_forest: Forest,
    tree_parameters: dict[str, Any],
    max_features: int,
    result: BaseEstimator,
) -> None:
    parameters = dict(tree_parameters)
    is_isolation_forest = isinstance(result, sklearn.ensemble.IsolationForest)
    result.estimator_ = (
        sklearn.tree.ExtraTreeRegressor() if is_isolation_forest else result.estimator
    )
    template = clone(result.estimator_)
    common_names = template.get_params().keys() - {"categorical_features", "random_state"}
    parameters["criterion"] = _convert_criterion(parameters["criterion"])
    template.set_params(**{name: parameters[name] for name in common_names & parameters.keys()})

    fitted: dict[str, Any] = sklearn_hooks.get_numeric_fit_attributes() | {
        "n_features_in_": forest.n_features,
        "n_outputs_": result.n_outputs_,
        "max_features_": max_features,
    }
    if (code_counts := sklearn_categories.get_code_counts(forest)) is not None:
        fitted |= sklearn_hooks.get_categorical_fit_attributes(code_counts)
        template.set_params(categorical_features=code_counts >= 0)
    if forest.n_classes:  # the trees of a forest are fitted on class indices
        class_indices = [np.arange(count, dtype=np.float64) for count in forest.n_classes]
        counts = np.array(forest.n_classes, np.intp)
        fitted["classes_"] = class_indices if len(counts) > 1 else class_indices[0]
        fitted["n_classes_"] = counts if len(counts) > 1 else counts[0]
    result.estimators_ = [clone(template) for _ in range(forest.n_trees)]
    for tree_index, tree_estimator in enumerate(result.estimators_):
        tree = write_tree(
            forest.slice_trees(tree_index, tree_index + 1),
            prediction_forest.slice_trees(tree_index, tree_index + 1),
        )
        vars(tree_estimator).update(fitted, tree_=tree)


def _read_supervised(estimator: BaseEstimator, category_counts: np.ndarray | None) -> Forest:
    tree_estimators = getattr(estimator, "estimators_", [estimator])
    criterion = get_criterion(tree_estimators[0].criterion).name
    n_classes = (
        tuple(np.atleast_1d(estimator.n_classes_).tolist()) if is_classifier(estimator) else ()
    )
    expected = n_classes or (1,) * estimator.n_outputs_
    if any(tuple(tree_estimator.tree_.n_classes) != expected for tree_estimator in tree_estimators):
        raise ValueError(f"Cannot convert estimators_: not every tree has n_classes={expected}.")
    is_bounded = estimator.monotonic_cst is not None and bool(np.any(estimator.monotonic_cst))
    trees = [tree_estimator.tree_ for tree_estimator in tree_estimators]
    leaf_count = sum(tree.n_leaves for tree in trees)
    if category_counts is not None:
        max_added_nodes = MAX_ADDED_NODES // len(trees)
        trees = [rank_set_splits(tree, category_counts, max_added_nodes) for tree in trees]
    forest = concatenate_forests(
        [read_tree(tree, criterion, n_classes, is_bounded, category_counts) for tree in trees]
    )
    if forest.n_leaves != leaf_count:
        warn_caller(
            f"Converting the categorical splits duplicated subtrees: {leaf_count:,} leaves became "
            f"{forest.n_leaves:,}. The predictions are the same, but leaf indices, importances and "
            "SHAP values describe the new trees.",
            DataConversionWarning,
        )
    if not (forest.leaf_weight > 0).all():
        raise ValueError(
            f"Cannot convert a leaf of weight {forest.leaf_weight.min()}; expected weights above 0."
        )
    return forest


def _read_embedding(estimator: BaseEstimator) -> Forest:
    for tree_estimator, columns in zip(
        estimator.estimators_, estimator.one_hot_encoder_.categories_, strict=True
    ):
        left = tree_estimator.tree_.children_left
        splits, leaves = np.flatnonzero(left != LEAF), np.flatnonzero(left == LEAF)
        if (left[splits] != splits + 1).any() or not np.array_equal(columns, leaves):
            raise ValueError(
                "Cannot preserve this embedding's order of columns: gpuforest orders leaves from "
                "left to right, and scikit-learn with max_leaf_nodes does not."
            )
    return concatenate_forests(
        [read_tree(tree_estimator.tree_, None) for tree_estimator in estimator.estimators_]
    )
