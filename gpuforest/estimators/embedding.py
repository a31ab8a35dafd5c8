"""`RandomTreesEmbedding`: a sparse encoding of samples by totally random trees."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from sklearn.base import TransformerMixin

from gpuforest._runtime.sklearn_hooks import check_feature_names_in
from gpuforest.backends.config import Targets, TrainingConfig
from gpuforest.backends.sparse_output import build_leaf_indicators
from gpuforest.data.columns import upload_alongside
from gpuforest.data.dataset import Dataset
from gpuforest.estimators.base import Classes
from gpuforest.estimators.ensemble import BaseEnsemble
from gpuforest.estimators.growth_limits import resolve_growth_limits
from gpuforest.estimators.parameters import EMBEDDING_PARAMS, public_estimator
from gpuforest.estimators.tree import BaseDecisionTree, DecisionTreeRegressor
from gpuforest.model.sampling import SamplingSpec
from gpuforest.model.state import FittedState

if TYPE_CHECKING:
    from sklearn.preprocessing import OneHotEncoder


def _run_transform_on_copy[Class: type](cls: Class) -> Class:
    """Make `transform` and `fit_transform` run on a copy, which a concurrent refit cannot change.

    The `set_output` wrapper that scikit-learn adds at class creation calls `get_feature_names_out`
    after `transform`, and so reads the fitted state a second time.
    """
    transform: Callable[..., Any] = vars(cls)["transform"]
    fit_transform: Callable[..., Any] = vars(cls)["fit_transform"]

    @wraps(transform)
    def transform_on_copy(self: Any, X: Any) -> Any:
        return transform(self._copy_shallow(), X)

    @wraps(fit_transform)
    def fit_transform_on_copy(self: Any, X: Any, *args: Any, **kwargs: Any) -> Any:
        with self._fit_on_copy() as copy:
            return fit_transform(copy, X, *args, **kwargs)

    cls.transform = transform_on_copy  # type: ignore[attr-defined]
    cls.fit_transform = fit_transform_on_copy  # type: ignore[attr-defined]
    return cls


@public_estimator(EMBEDDING_PARAMS)
@_run_transform_on_copy
class RandomTreesEmbedding(TransformerMixin, BaseEnsemble):
    """An unsupervised one-hot encoding of the leaves that a sample reaches in random trees.

    $parameters

    Attributes
    ----------
    one_hot_encoder_ : sklearn.preprocessing.OneHotEncoder
        Converts the result of `apply` to that of `transform`.
    $feature_importances
    $ensemble_attributes

    Examples
    --------
    >>> from gpuforest import RandomTreesEmbedding
    >>> X = [[0.0, 0.0], [1.0, 0.0], [0.0, 1.0], [1.0, 1.0]]
    >>> embedding = RandomTreesEmbedding(n_estimators=3, max_depth=1, random_state=0)
    >>> embedding.fit_transform(X).shape
    (4, 6)
    """

    max_depth: int | None = 5
    min_samples_split: int | float = 2
    min_samples_leaf: int | float = 1
    min_weight_fraction_leaf: float = 0.0
    max_leaf_nodes: int | None = None
    min_impurity_decrease: float = 0.0
    sparse_output: bool = True

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Grow the trees with random features and thresholds.

        Parameters
        ----------
        $X
        $ignored_y
        $sample_weight

        Returns
        -------
        $self
        """
        return self._fit(X, None, sample_weight)

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """Fit on X and then transform it.

        Parameters
        ----------
        $X
        $ignored_y
        $sample_weight

        Returns
        -------
        X_transformed : {sparse matrix, ndarray} of shape (n_samples, n_leaves)
            The result of `transform`.
        """
        return self.fit(X, y, sample_weight).transform(X)

    def transform(self, X: Any) -> Any:
        """One-hot encode the leaf that each sample reaches in each tree.

        Parameters
        ----------
        $X

        Returns
        -------
        X_transformed : {sparse matrix, ndarray} of shape (n_samples, n_leaves)
            One column per leaf of each tree, in CSR format if `sparse_output=True`. It is on the
            GPU if X is a device array.
        """
        with self._prediction_context(X) as (backend, state, dataset):
            leaves, leaf_start = backend.apply(state.forest, dataset), state.forest.leaf_start
            return build_leaf_indicators(backend, leaves, leaf_start, dataset, self.sparse_output)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the column names of the result of `transform`.

        Parameters
        ----------
        input_features : array-like of str of shape (n_features,), default=None
            Only validated against the feature names seen in `fit`.

        Returns
        -------
        feature_names_out : ndarray of shape (n_leaves,), dtype=object
            Names of the form `randomtreesembedding_<tree>_<node>`.
        """
        leaf_nodes = self._get_leaf_nodes()
        check_feature_names_in(self, input_features, generate_names=False)
        names = [
            f"randomtreesembedding_{tree}_{node}"
            for tree, nodes in enumerate(leaf_nodes)
            for node in nodes
        ]
        return np.array(names, dtype=object)

    @property
    def feature_importances_(self) -> np.ndarray:
        """Each feature's fraction of the impurity decrease, averaged over the trees."""
        return self._compute_importances()

    @property
    def one_hot_encoder_(self) -> OneHotEncoder:
        """An encoder that converts the result of `apply` to that of `transform`."""
        from sklearn.preprocessing import OneHotEncoder

        leaf_nodes = self._get_leaf_nodes()
        encoder = OneHotEncoder(categories=leaf_nodes, sparse_output=self.sparse_output)
        return encoder.fit([[nodes[0] for nodes in leaf_nodes]])

    def _get_leaf_nodes(self) -> list[np.ndarray]:
        return [np.flatnonzero(tree.tree_.children_left < 0) for tree in self.estimators_]

    def _build_training_config(
        self, dataset: Dataset, y: Any, all_rows: SamplingSpec, known_classes: Classes
    ) -> tuple[TrainingConfig, Classes]:
        # These two limits compare the gains of splits, so they need a target: uniform noise.
        targets = None
        if self.max_leaf_nodes is not None or self.min_impurity_decrease > 0:
            noise = np.random.default_rng(all_rows.seed).random((dataset.n_rows, 1))
            targets = Targets(upload_alongside(all_rows.weights, noise))
        config = TrainingConfig(
            sampling=all_rows,
            targets=targets,
            criterion=None if targets is None else "squared_error",
            max_features=1,
            random_thresholds=True,
            random_missing=True,
            **resolve_growth_limits(self, dataset.n_rows),
        )
        return config, ()

    def _make_tree_template(self, state: FittedState) -> BaseDecisionTree:
        return self._make_tree(DecisionTreeRegressor, splitter="random", max_features=1)
