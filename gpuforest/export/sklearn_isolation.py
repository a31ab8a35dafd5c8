"""Score-preserving conversion of isolation forests, although scikit-learn approximates c(n)."""

from dataclasses import replace

import numpy as np
from sklearn.ensemble import IsolationForest

from gpuforest._runtime import sklearn_hooks
from gpuforest.export.sklearn_trees import read_tree
from gpuforest.model.forest import Forest, concatenate_forests
from gpuforest.model.state import IsolationScoring
from gpuforest.model.tree_view import LEAF

# The libraries round a score differently, and one that equals the offset must stay an inlier.
_OFFSET_TOLERANCE = 1e-12


def write_scoring(scoring: IsolationScoring, result: IsolationForest) -> None:
    """Fill scikit-learn's path length arrays with gpuforest's lengths, rescaled to its c(n)."""
    trees = [estimator.tree_ for estimator in result.estimators_]
    sklearn_average = sklearn_hooks.approximate_average_path_length(scoring.sample_count)
    scale = sklearn_average / scoring.average_path_length if scoring.average_path_length else 1.0
    result.max_samples_ = scoring.sample_count
    sklearn_hooks.set_isolation_path_lengths(
        result, [tree.value[:, 0, 0] * scale for tree in trees]
    )
    result.estimators_features_ = [np.arange(result.n_features_in_) for _ in trees]
    result.offset_ = scoring.offset - _OFFSET_TOLERANCE


def read_forest(model: IsolationForest) -> Forest:
    _, features_per_tree = sklearn_hooks.get_isolation_sizes(model)
    trees = []
    for tree_index, estimator in enumerate(model.estimators_):
        tree = read_tree(estimator.tree_, None)
        lengths = sklearn_hooks.get_isolation_path_lengths(model, tree_index)
        values = lengths[estimator.tree_.children_left == LEAF, None]
        feature = tree.feature
        if features_per_tree != model.n_features_in_:
            feature = model.estimators_features_[tree_index][feature].astype(np.int32)
        trees.append(replace(tree, feature=feature, values=values))
    return replace(
        concatenate_forests(trees), n_features=model.n_features_in_, is_isolation_forest=True
    )


def read_scoring(model: IsolationForest) -> IsolationScoring:
    sample_count, features_per_tree = sklearn_hooks.get_isolation_sizes(model)
    return IsolationScoring(
        sample_count=int(model.max_samples_),
        average_path_length=sklearn_hooks.approximate_average_path_length(sample_count),
        features_per_tree=None if features_per_tree == model.n_features_in_ else features_per_tree,
        offset=float(model.offset_) - _OFFSET_TOLERANCE,
    )
