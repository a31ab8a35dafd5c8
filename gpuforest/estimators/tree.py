"""Single decision trees. They are also the items of an ensemble's `estimators_`."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from sklearn.utils import Bunch, metadata_routing

from gpuforest._runtime.arrays import Array
from gpuforest.data.records import is_mapping, is_record_list
from gpuforest.estimators.growth_limits import count_features
from gpuforest.estimators.parameters import (
    TREE_CLASSIFIER_PARAMS,
    TREE_REGRESSOR_PARAMS,
    public_estimator,
    with_parameters,
)
from gpuforest.estimators.supervised import BaseClassifier, BaseRegressor, BaseSupervised
from gpuforest.inspection.depth import compute_max_depth
from gpuforest.model.state import FittedState

if TYPE_CHECKING:
    from gpuforest.estimators.tree_view import FittedTreeView

_NOT_METADATA = {"check_input": metadata_routing.UNUSED}


@with_parameters
class BaseDecisionTree(BaseSupervised):
    """Base class of the single trees."""

    splitter: str = "best"

    __metadata_request__fit: ClassVar = _NOT_METADATA
    __metadata_request__predict: ClassVar = _NOT_METADATA

    def fit(self, X: Any, y: Any, sample_weight: Any = None, check_input: bool = True) -> Self:
        """Grow the tree on the training data.

        Parameters
        ----------
        $X
        $y
        $sample_weight
        $check_input

        Returns
        -------
        $self
        """
        self._fit(X, y, sample_weight)
        if not check_input:
            self._set_state(_replace_feature_names(self._get_state(), None))
        return self

    def predict(self, X: Any, check_input: bool = True) -> Array:
        """Predict the class label or the value of each sample's leaf.

        Parameters
        ----------
        $X
        $check_input

        Returns
        -------
        y : ndarray of shape (n_samples,) or (n_samples, n_outputs)
            The predictions. A CuPy array if X is a device array and they are numeric.
        """
        return super(BaseDecisionTree, self._get_predictor(X, check_input)).predict(X)

    def apply(self, X: Any, check_input: bool = True) -> Array:
        """Return the index of the leaf that each sample reaches.

        Parameters
        ----------
        $X
        $check_input

        Returns
        -------
        leaf_indices : ndarray of shape (n_samples,)
            Indices into the arrays of `tree_`.
            $device_output
        """
        return self._get_predictor(X, check_input)._compute_node_ids(X).reshape(-1)

    def decision_path(self, X: Any, check_input: bool = True) -> Any:
        """Return the nodes that each sample traverses.

        Parameters
        ----------
        $X
        $check_input

        Returns
        -------
        indicator : sparse matrix of shape (n_samples, n_nodes)
            A CSR matrix with a 1 at each node on a sample's path.
        """
        return self._get_predictor(X, check_input)._compute_decision_path(X)[0]

    def cost_complexity_pruning_path(self, X: Any, y: Any, sample_weight: Any = None) -> Bunch:
        """Compute the cost-complexity pruning path of an unpruned tree grown on the data.

        Parameters
        ----------
        $X
        $y
        $sample_weight

        Returns
        -------
        path : Bunch
            Arrays of shape (n_steps,): `ccp_alphas`, the values of `ccp_alpha` at which the tree
            shrinks, and `impurities`, the total leaf impurity at each.
        """
        from gpuforest.training.prune import compute_pruning_path

        unpruned = self._copy_unfitted().set_params(ccp_alpha=0.0).fit(X, y, sample_weight)
        return compute_pruning_path(unpruned.forest_.to_host())

    def get_depth(self) -> int:
        """Return the depth of the tree.

        Returns
        -------
        depth : int
            The maximum number of splits between the root and a leaf.
        """
        forest = self.forest_
        return self.tree_.max_depth if forest.has_host_copy else compute_max_depth(forest)

    def get_n_leaves(self) -> int:
        """Return the number of leaves of the tree.

        Returns
        -------
        n_leaves : int
            The number of leaves.
        """
        return self.forest_.n_leaves

    @property
    def tree_(self) -> FittedTreeView:
        """The nodes, as read-only arrays with scikit-learn's names."""
        from gpuforest.estimators.tree_view import FittedTreeView

        state = self._get_state()
        return state.forest.cached("tree view", lambda: FittedTreeView(state.forest, state.schema))

    def _get_predictor(self, X: Any, check_input: bool) -> Self:
        """Return `self`, or without `check_input` a copy that expects the column names of X."""
        if check_input or is_mapping(X) or is_record_list(X):  # keys have no position
            return self
        names = list(getattr(X, "columns", ()))
        has_names = bool(names) and all(isinstance(name, str) for name in names)
        expected_names = np.array(names, object) if has_names else None
        predictor = self._copy_shallow()
        predictor.__dict__["_state"] = _replace_feature_names(self._get_state(), expected_names)
        return predictor

    def _has_random_thresholds(self) -> bool:
        return self.splitter == "random"

    def _get_fitted_attributes(self, state: FittedState) -> dict[str, Any]:
        max_features = count_features(self.max_features, state.schema.n_features)
        return super()._get_fitted_attributes(state) | {"max_features_": max_features}


def _replace_feature_names(state: FittedState, names: np.ndarray | None) -> FittedState:
    return replace(state, schema=replace(state.schema, names=names, non_string_labels=None))


@public_estimator(TREE_CLASSIFIER_PARAMS)
class DecisionTreeClassifier(BaseDecisionTree, BaseClassifier):
    """A decision tree classifier.

    $parameters

    Attributes
    ----------
    $classifier_attributes
    $tree_attributes

    Examples
    --------
    >>> from gpuforest import DecisionTreeClassifier
    >>> X, y = [[0.0], [1.0], [2.0], [3.0]], ["low", "low", "high", "high"]
    >>> tree = DecisionTreeClassifier().fit(X, y)
    >>> tree.predict([[0.5], [2.5]]).tolist()
    ['low', 'high']
    >>> tree.get_depth()
    1
    """

    criterion: str = "gini"

    __metadata_request__predict_proba: ClassVar = _NOT_METADATA

    def predict_proba(self, X: Any, check_input: bool = True) -> Array:
        """Predict class probabilities: the class fractions of each sample's leaf.

        Parameters
        ----------
        $X
        $check_input

        Returns
        -------
        $probabilities
        """
        return BaseClassifier.predict_proba(self._get_predictor(X, check_input), X)


@public_estimator(TREE_REGRESSOR_PARAMS)
class DecisionTreeRegressor(BaseDecisionTree, BaseRegressor):
    """A decision tree regressor.

    $parameters

    Attributes
    ----------
    $tree_attributes

    Examples
    --------
    >>> from gpuforest import DecisionTreeRegressor
    >>> X, y = [[0.0], [1.0], [2.0], [3.0]], [1.0, 2.0, 9.0, 10.0]
    >>> DecisionTreeRegressor(max_depth=1).fit(X, y).predict([[0.5], [2.5]])
    array([1.5, 9.5])
    """

    criterion: str = "squared_error"
