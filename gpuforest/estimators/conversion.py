"""Converting estimators to text, and to and from scikit-learn."""

from collections.abc import Sequence
from copy import copy, deepcopy
from dataclasses import replace
from typing import Any

import sklearn.ensemble
import sklearn.tree
from sklearn.utils.validation import check_is_fitted

from gpuforest._runtime.sklearn_hooks import get_output_config, set_output_config
from gpuforest.estimators.balanced import BalancedRandomForestClassifier
from gpuforest.estimators.base import BaseTreeEstimator
from gpuforest.estimators.embedding import RandomTreesEmbedding
from gpuforest.estimators.ensemble import BaseEnsemble
from gpuforest.estimators.growth_limits import count_features, resolve_monotonic_signs
from gpuforest.estimators.parameters import PUBLIC_ESTIMATORS
from gpuforest.estimators.tree import DecisionTreeClassifier, DecisionTreeRegressor
from gpuforest.estimators.tuned import TunedForestClassifier, TunedForestRegressor
from gpuforest.export.sklearn_calibration import add_offset_to_leaves, wrap_with_temperature
from gpuforest.export.sklearn_estimators import read_state, write_state
from gpuforest.export.text import format_tree

# An estimator's counterpart is the scikit-learn class of the same name, if there is one.
_TO_SKLEARN: dict[Any, Any] = {
    cls: getattr(module, name)
    for name, cls in PUBLIC_ESTIMATORS.items()
    for module in (sklearn.tree, sklearn.ensemble)
    if hasattr(module, name)
}
_FROM_SKLEARN = {sklearn_class: cls for cls, sklearn_class in _TO_SKLEARN.items()} | {
    sklearn.tree.ExtraTreeClassifier: DecisionTreeClassifier,
    sklearn.tree.ExtraTreeRegressor: DecisionTreeRegressor,
}
_TO_SKLEARN |= {
    BalancedRandomForestClassifier: sklearn.ensemble.RandomForestClassifier,
    TunedForestClassifier: sklearn.ensemble.RandomForestClassifier,
    TunedForestRegressor: sklearn.ensemble.RandomForestRegressor,
}


def to_sklearn(estimator: BaseTreeEstimator) -> Any:
    estimator = copy(estimator)  # `one_hot_encoder_` must come from the same fit as `state`
    state = estimator._get_state()
    if isinstance(constraints := getattr(estimator, "monotonic_cst", None), dict):
        signs = resolve_monotonic_signs(constraints, state.schema.names)
        estimator.set_params(monotonic_cst=signs.tolist())  # scikit-learn's trees take no dict
    result = _create_counterpart(estimator, _TO_SKLEARN, "gpuforest")
    tree: Any = estimator.estimator_ if isinstance(estimator, BaseEnsemble) else estimator
    prediction_forest = estimator._apply_voting(state).forest
    if state.calibration is not None:
        prediction_forest = add_offset_to_leaves(prediction_forest, state.calibration)
    if state.search is not None:  # the out-of-bag results do not describe a plain forest
        state = replace(state, out_of_bag=None)
        result.criterion = tree.criterion
    write_state(
        state,
        result,
        prediction_forest=prediction_forest,
        tree_parameters=tree.get_params(),
        max_features=count_features(tree.max_features, state.schema.n_features),
    )
    if isinstance(estimator, RandomTreesEmbedding):
        result.one_hot_encoder_ = estimator.one_hot_encoder_
    return result if state.calibration is None else wrap_with_temperature(result, state.calibration)


def from_sklearn(model: Any) -> Any:
    """Convert a fitted scikit-learn tree or forest to a gpuforest estimator.

    The row samples of the trees are not converted, so `estimators_samples_` is unavailable.

    Parameters
    ----------
    model : fitted scikit-learn estimator
        A decision tree, extra tree, random forest, extra-trees ensemble, `IsolationForest` or
        `RandomTreesEmbedding`. Subclasses are rejected.

    Returns
    -------
    estimator : fitted estimator
        It has the same predictions as `model`, and uses a GPU if one is available.

    Raises
    ------
    ValueError
        If gpuforest cannot represent `model`.

    Examples
    --------
    >>> import gpuforest
    >>> from sklearn.tree import DecisionTreeRegressor
    >>> model = DecisionTreeRegressor().fit([[0], [1]], [2.0, 5.0])
    >>> gpuforest.from_sklearn(model).predict([[0], [1]])
    array([2., 5.])
    """
    result = _create_counterpart(model, _FROM_SKLEARN, "scikit-learn")
    state = read_state(model)
    if state.schema.category_counts is not None:
        result.categorical_features = state.schema.category_counts > 0
    result._set_state(state)
    return result


def _create_counterpart(model: Any, classes: dict[Any, Any], library: str) -> Any:
    """Return an unfitted estimator of the other library, with the parameters that both have."""
    if type(model) not in classes:  # a subclass may override the prediction methods
        supported = ", ".join(cls.__name__ for cls in classes)
        actual = f"{type(model).__module__}.{type(model).__name__}"
        raise ValueError(f"Only {library}'s own {supported} can be converted, got {actual}.")
    check_is_fitted(model)
    result = classes[type(model)]()
    set_output_config(result, deepcopy(get_output_config(model)))
    parameters = model.get_params(deep=False)
    shared = (parameters.keys() & result.get_params(deep=False).keys()) - {"categorical_features"}
    return result.set_params(**{name: deepcopy(parameters[name]) for name in shared})


def export_text(
    decision_tree: Any,
    *,
    feature_names: Sequence[str] | None = None,
    class_names: Sequence[str] | None = None,
    max_depth: int | None = 10,
    spacing: int = 3,
    decimals: int = 2,
    show_weights: bool = False,
    show_missing: bool = False,
    max_categories: int | None = 20,
) -> str:
    """Format the rules of a fitted tree as indented text.

    Parameters
    ----------
    decision_tree : fitted estimator
        A decision tree, or an item of an ensemble's `estimators_`.
    feature_names : sequence of str of shape (n_features,), default=None
        Replaces the feature names seen in `fit`.
    class_names : sequence of str of shape (n_classes,), default=None
        Replaces the class labels seen in `fit`.
    max_depth : int or None, default=10
        Each subtree below this depth is summarized in one line.
    spacing : int, default=3
        The width of one indentation level.
    decimals : int, default=2
        The number of digits after the decimal point.
    show_weights : bool, default=False
        Whether to print the weight of each class at the leaves.
    show_missing : bool, default=False
        Whether to mark the child of each split that receives missing values.
    max_categories : int or None, default=20
        The maximum number of categories listed in one rule.

    Returns
    -------
    report : str
        One line per branch and per leaf.

    Examples
    --------
    >>> import gpuforest
    >>> tree = gpuforest.DecisionTreeClassifier().fit([[0], [1]], ["a", "b"])
    >>> print(gpuforest.export_text(tree, feature_names=["x"]), end="")
    |--- x <= 0.50
    |   |--- class: a
    |--- x >  0.50
    |   |--- class: b
    """
    check_is_fitted(decision_tree)
    state = decision_tree._get_state() if isinstance(decision_tree, BaseTreeEstimator) else None
    if state is None or state.forest.n_trees != 1:
        raise ValueError("export_text prints one gpuforest tree, such as `forest.estimators_[0]`.")
    return format_tree(
        state,
        feature_names=feature_names,
        class_names=class_names,
        max_depth=max_depth,
        spacing=spacing,
        decimals=decimals,
        show_weights=show_weights,
        show_missing=show_missing,
        max_categories=max_categories,
    )
