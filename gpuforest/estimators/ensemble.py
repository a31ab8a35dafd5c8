"""`BaseEnsemble`: the methods and the warm start that all estimators of several trees share."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import field, replace
from typing import Any, ClassVar

import numpy as np
from sklearn.base import is_classifier

from gpuforest._runtime.arrays import Array
from gpuforest._runtime.warning import warn_caller
from gpuforest.backends import Backend
from gpuforest.backends.config import TrainingConfig
from gpuforest.backends.device_selection import convert_output
from gpuforest.estimators.base import BaseTreeEstimator, Grower, TrainingData
from gpuforest.estimators.parameters import with_parameters
from gpuforest.estimators.tree import (
    BaseDecisionTree,
    DecisionTreeClassifier,
    DecisionTreeRegressor,
)
from gpuforest.estimators.tree_sequence import TreeSequence, concatenate_trees
from gpuforest.model.appending import append_trees
from gpuforest.model.forest import Forest
from gpuforest.model.sampling import SamplingSpec
from gpuforest.model.state import FittedState


@with_parameters
class BaseEnsemble(BaseTreeEstimator):
    """Base class of the estimators that consist of several trees."""

    n_estimators: int = field(default=100, kw_only=False)
    verbose: int = 0
    warm_start: bool = False

    _splitter: ClassVar[str] = "random"

    def apply(self, X: Any) -> Array:
        """Return the index of the leaf that each sample reaches in each tree.

        Parameters
        ----------
        $X

        Returns
        -------
        leaf_indices : ndarray of shape (n_samples, n_estimators)
            Indices into the arrays of each tree's `tree_`.
            $device_output
        """
        return self._compute_node_ids(X)

    def decision_path(self, X: Any) -> tuple[Any, Array]:
        """Return the nodes that each sample traverses in each tree.

        Parameters
        ----------
        $X

        Returns
        -------
        indicator : sparse matrix of shape (n_samples, n_nodes)
            A CSR matrix with a 1 at each node on a sample's paths.
        n_nodes_ptr : ndarray of shape (n_estimators + 1,)
            Tree `i` has the columns from `n_nodes_ptr[i]` to `n_nodes_ptr[i + 1] - 1`.
        """
        return self._compute_decision_path(X)

    def proximity(self, X: Any, Y: Any = None) -> Array:
        """Compute the fraction of trees in which two samples reach the same leaf.

        Parameters
        ----------
        $X
        Y : same types as X, of shape (n_samples_Y, n_features), default=None
            The samples to compare with. None compares X with itself.

        Returns
        -------
        proximities : ndarray of shape (n_samples, n_samples_Y)
            Values from 0 to 1.
            $device_output
        """
        from gpuforest.inspection.proximity import compute_proximity

        context = self._prediction_context(X, is_traversal_only=False, reads_leaf_values=False)
        with context as (backend, state, dataset):
            other = dataset if Y is None else self._read_dataset(backend, state, Y)
            return convert_output(compute_proximity(backend, state.forest, dataset, other), dataset)

    def nearest(self, X: Any, Y: Any, n_neighbors: int = 5) -> tuple[Array, Array]:
        """Find the samples of Y that have the highest `proximity` to each sample of X.

        Parameters
        ----------
        $X
        Y : same types as X, of shape (n_samples_Y, n_features)
            The candidate neighbors.
        n_neighbors : int, default=5
            The number of neighbors per sample.

        Returns
        -------
        proximities : ndarray of shape (n_samples, n_neighbors)
            In descending order.
            $device_output
        indices : ndarray of shape (n_samples, n_neighbors)
            Row indices into Y. Ties are ordered by index.
        """
        from gpuforest.inspection.proximity import find_nearest

        context = self._prediction_context(X, is_traversal_only=False, reads_leaf_values=False)
        with context as (backend, state, dataset):
            other = dataset if Y is X else self._read_dataset(backend, state, Y)
            proximities, indices = find_nearest(backend, state.forest, dataset, other, n_neighbors)
            return convert_output(proximities, dataset), convert_output(indices, dataset)

    @property
    def estimator(self) -> BaseDecisionTree:
        """An unfitted decision tree of the ensemble's type, with default parameters."""
        tree_class = DecisionTreeClassifier if is_classifier(self) else DecisionTreeRegressor
        return tree_class(splitter=self._splitter)

    @property
    def estimator_(self) -> BaseDecisionTree:
        """An unfitted decision tree with the parameters of the ensemble's trees."""
        return self._make_tree_template(self._get_state())

    @property
    def estimators_(self) -> Sequence[BaseDecisionTree]:
        """The trees as fitted decision trees, each created on access.

        Assign to it to drop trees or to add those of another fit. That discards
        `estimators_samples_`, the out-of-bag results and the targets stored for quantiles.
        """
        state = self._get_state()
        template = self._make_tree_template(state)
        # The ensemble warns once of a CPU fallback, so that each tree does not repeat the warning.
        selector = self._get_device_selector(state)
        if selector.last_used is None:
            selector.select(self.n_jobs)
        if selector.has_fallen_back:
            template.device = "cpu"
        return TreeSequence(state, template)

    @estimators_.setter
    def estimators_(self, trees: Iterable[BaseDecisionTree]) -> None:
        self._set_state(concatenate_trees(list(trees), self._get_state()))

    @property
    def estimators_samples_(self) -> list[np.ndarray]:
        """The row indices that each tree sampled, with repeats. Each access regenerates them."""
        from gpuforest.training.sampling import sample_tree_rows

        state = self._get_state()
        sampling = require_sampling(state)
        return [sample_tree_rows(sampling, tree) for tree in range(state.forest.n_trees)]

    def __len__(self) -> int:
        return len(self.estimators_)

    def __getitem__(self, index: Any) -> Any:
        return self.estimators_[index]

    def __iter__(self) -> Iterator[BaseDecisionTree]:
        return iter(self.estimators_)

    def __bool__(self) -> bool:
        return True  # the default calls `__len__`, which raises on an unfitted estimator

    @abstractmethod
    def _make_tree_template(self, state: FittedState) -> BaseDecisionTree:
        """Return `estimator_`."""

    def _make_tree(self, cls: type[BaseDecisionTree], **overrides: Any) -> BaseDecisionTree:
        shared = cls._parameter_constraints.keys() & self._parameter_constraints.keys()
        return cls(**({name: getattr(self, name) for name in shared} | overrides))

    def _grow_state(
        self, backend: Backend, training: TrainingData, previous: FittedState | None, grow: Grower
    ) -> FittedState:
        config = training.config
        sampling: SamplingSpec | None = config.sampling
        if previous is not None:
            sampling = _match_sampling(config.sampling, previous.sampling)
            self._check_warm_start(previous, config, is_same_sampling=sampling is not None)
        trees = range(previous.forest.n_trees if previous else 0, self.n_estimators)
        if previous is not None and not trees:
            message = "Warm-start fitting without increasing n_estimators does not fit new trees."
            warn_caller(message)
            forest = previous.forest
        else:
            with self._report_progress(len(trees)) as progress:
                forest = grow(backend, training.dataset, config, trees, progress)
            if previous is not None:
                forest = _extend_forest(backend, previous.forest, forest)
        state = self._build_state(forest, training.schema, training.classes, config)
        return replace(state, sampling=sampling)

    def _check_warm_start(
        self, previous: FittedState, config: TrainingConfig, is_same_sampling: bool
    ) -> None:
        """Raise ValueError unless trees grown with `config` can be added to `previous`."""
        if self.n_estimators < previous.forest.n_trees:
            raise ValueError(
                f"n_estimators={self.n_estimators} must be at least {previous.forest.n_trees}, "
                "the number of fitted trees, when warm_start=True."
            )
        if config.criterion != previous.forest.criterion:
            raise ValueError(
                f"warm_start cannot add trees of criterion {config.criterion!r} to trees of "
                f"criterion {previous.forest.criterion!r}."
            )


def require_sampling(state: FittedState) -> SamplingSpec:
    """Return `state.sampling`, or raise AttributeError on behalf of a property that needs it."""
    if state.sampling is None:
        raise AttributeError(
            "The row samples of the trees are unknown, because this model was converted or its "
            "trees were fitted on different data."
        )
    return state.sampling


def _match_sampling(sampling: SamplingSpec, previous: SamplingSpec | None) -> SamplingSpec | None:
    """Return the new trees' `sampling` if it equals `previous`, and otherwise None."""
    if previous is None:
        return None
    if previous.fingerprint is None:  # files of format version 1 have none to compare with
        sampling = replace(sampling, fingerprint=None)
    return sampling if sampling.equals(previous) else None


def _extend_forest(backend: Backend, previous: Forest, forest: Forest) -> Forest:
    if (forest.split_value is None) != (previous.split_value is None):
        raise ValueError("warm_start cannot combine trees with and without monotonic_cst.")
    if backend.is_on_device(forest.feature):
        return append_trees(previous.to_backend(backend), forest, backend.xp)
    return append_trees(previous.to_host(), forest, np)
