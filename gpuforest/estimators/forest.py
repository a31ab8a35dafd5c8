"""Random forests and extra trees."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.utils import Bunch

from gpuforest._runtime.arrays import Array, is_on_device, to_host
from gpuforest._runtime.warning import warn_caller
from gpuforest.backends import Backend
from gpuforest.backends.arithmetic import sum_rows
from gpuforest.backends.config import Targets, TrainingConfig
from gpuforest.backends.device_selection import convert_output
from gpuforest.backends.fingerprint import compute_fingerprint
from gpuforest.data.columns import upload_alongside
from gpuforest.data.dataset import Dataset
from gpuforest.estimators.base import Classes, TrainingData
from gpuforest.estimators.ensemble import BaseEnsemble
from gpuforest.estimators.growth_limits import has_growth_limits, has_monotonic_constraints
from gpuforest.estimators.intervals import IntervalMixin
from gpuforest.estimators.labels import apply_class_weights, to_hard_voting
from gpuforest.estimators.parameters import (
    FOREST_CLASSIFIER_PARAMS,
    FOREST_REGRESSOR_PARAMS,
    public_estimator,
    with_parameters,
)
from gpuforest.estimators.supervised import (
    BaseClassifier,
    BaseRegressor,
    BaseSupervised,
)
from gpuforest.estimators.tree import (
    BaseDecisionTree,
    DecisionTreeClassifier,
    DecisionTreeRegressor,
)
from gpuforest.inspection.best_classes import get_class_ranges
from gpuforest.inspection.intervals import calibrate_intervals
from gpuforest.inspection.oob_score import (
    check_regression_scorer,
    compute_oob_score,
    is_default_scoring,
)
from gpuforest.inspection.quantiles import collect_leaf_targets, predict_quantiles
from gpuforest.model.sampling import SamplingSpec
from gpuforest.model.state import FittedState, OutOfBagResults


@with_parameters
class BaseForest(BaseEnsemble, BaseSupervised):
    """Base class of the supervised ensembles: bootstrap sampling and out-of-bag results."""

    bootstrap: bool = True
    max_samples: int | float | None = None
    oob_score: bool | str | Callable[..., float] = False

    _splitter: ClassVar[str] = "best"

    # Not requested, so that routing `groups` to a splitter needs no `set_fit_request`.
    __metadata_request__fit: ClassVar[dict[str, bool]] = {"groups": False}

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Grow the trees on the training data.

        With `bootstrap=True`, samples are drawn with probabilities proportional to their weights.
        With `bootstrap=False`, with `groups` or in a balanced forest, the weights apply to the
        statistics of each node.

        Parameters
        ----------
        $X
        $y
        $sample_weight
        $groups

        Returns
        -------
        $self
        """
        return self._fit(X, y, sample_weight, groups=groups)

    def oob_permutation_importance(
        self, X: Any, y: Any, *, n_repeats: int = 5, random_state: Any = None
    ) -> Bunch:
        """Compute Breiman's permutation importance, which needs no held-out data.

        Each tree predicts its out-of-bag samples, before and after one feature is permuted among
        them. The importance is the increase in the error rate or the mean squared error, averaged
        over the trees. Samples of zero weight are excluded, and all others count equally.

        It requires `bootstrap=True` or a balanced forest. X and y must be the training data in
        their original order; other data raises ValueError.

        Parameters
        ----------
        $X
        $y
        n_repeats : int, default=5
            The number of permutations of each feature per tree.
        random_state : int, RandomState instance or None, default=None
            Seeds the permutations.

        Returns
        -------
        result : Bunch
            NumPy arrays: `importances` of shape (n_features, n_repeats), and `importances_mean`
            and `importances_std` of shape (n_features,).
        """
        from gpuforest.inspection.oob_permutation import compute_oob_importance

        with self._prediction_context(X, is_traversal_only=False) as (backend, state, dataset):
            return compute_oob_importance(backend, state, dataset, y, n_repeats, random_state)

    def _has_random_thresholds(self) -> bool:
        return self._splitter == "random"

    def _build_sampling(
        self, dataset: Dataset, targets: Targets, all_rows: SamplingSpec
    ) -> SamplingSpec:
        if not self.bootstrap and self.max_samples is not None:
            raise ValueError(
                f"max_samples={self.max_samples} requires bootstrap=True. Set bootstrap=True or "
                "max_samples=None."
            )
        sampling = self._select_sampling(all_rows)
        if not targets.n_classes:
            check_regression_scorer(self.oob_score)
        return self._add_fingerprint(dataset, targets, sampling)

    @staticmethod
    def _add_fingerprint(
        dataset: Dataset, targets: Targets, sampling: SamplingSpec
    ) -> SamplingSpec:
        fingerprint = compute_fingerprint(dataset, targets.values, sampling.weights)
        return replace(sampling, fingerprint=fingerprint)

    def _select_sampling(self, all_rows: SamplingSpec) -> SamplingSpec:
        if self.bootstrap:
            sample_count = self._resolve_sample_count(all_rows)
            return replace(all_rows, method="bootstrap", sample_count=sample_count)
        if self.oob_score:
            raise ValueError("oob_score requires bootstrap=True; otherwise no row is out of bag.")
        if all_rows.groups is not None:
            raise ValueError("groups requires bootstrap=True; otherwise every tree has every row.")
        return all_rows

    def _resolve_sample_count(self, all_rows: SamplingSpec) -> int:
        if all_rows.samples_units:  # units are sampled uniformly, so their weights do not count
            all_rows = replace(all_rows.drop_zero_weight_rows(), weights=None)
        if self.max_samples is None:
            return all_rows.n_rows
        if isinstance(self.max_samples, Integral):
            return int(self.max_samples)
        total = all_rows.n_rows if all_rows.weights is None else sum_rows(all_rows.weights)
        count = max(1.0, self.max_samples * total)
        summary = (
            f"max_samples={self.max_samples} of a total weight of {total:g} is {count:.0f} samples"
        )
        if count >= 2**31:
            raise ValueError(f"{summary}, over the limit of 2**31 - 1. Pass an integer instead.")
        if count < max(10, all_rows.n_rows ** (1 / 3)):
            warn_caller(f"{summary}, a low number. Pass an integer instead.")
        return int(count)

    def _check_warm_start(
        self, previous: FittedState, config: TrainingConfig, is_same_sampling: bool
    ) -> None:
        super()._check_warm_start(previous, config, is_same_sampling)
        assert config.targets is not None
        if (output_count := config.targets.values.shape[1]) != previous.output_count:
            raise ValueError(
                f"warm_start requires {previous.output_count} outputs in y, got {output_count}."
            )
        if not is_same_sampling and (self.oob_score or getattr(self, "keep_targets", False)):
            raise ValueError(
                "With oob_score or keep_targets, warm_start requires the X, y, sample_weight, "
                "groups, max_samples and random_state of the previous fit."
            )

    def _finalize_fit(
        self, backend: Backend, state: FittedState, training: TrainingData
    ) -> FittedState:
        if not self.oob_score:
            return state
        config, forest = training.config, self._apply_voting(state).forest
        assert config.targets is not None
        means = backend.predict_out_of_bag(forest, training.dataset, config.sampling)
        host_means = to_host(means)
        class_weight = getattr(self, "class_weight", None)
        y_true = config.targets.values
        if is_default_scoring(self.oob_score):
            means = upload_alongside(y_true, means) if is_on_device(y_true) else host_means
        else:  # scikit-learn's metrics and the caller's take host arrays
            means, y_true = host_means, to_host(y_true)
        score = compute_oob_score(state, means, y_true, self.oob_score, class_weight)
        results = OutOfBagResults(
            score=score, predictions=reshape_oob_predictions(state, host_means)
        )
        return replace(state, out_of_bag=results)


def reshape_oob_predictions(state: FittedState, means: np.ndarray) -> np.ndarray:
    """Convert (rows, values per leaf) to `oob_prediction_` or `oob_decision_function_`."""
    if not state.classes:
        return means[:, 0] if state.output_count == 1 else means
    if state.output_count == 1:
        return means
    probabilities = np.zeros((len(means), max(state.forest.n_classes), state.output_count))
    for output, (start, stop) in enumerate(get_class_ranges(state.forest)):
        probabilities[:, : stop - start, output] = means[:, start:stop]
    return probabilities


@with_parameters
class ForestClassifier(BaseForest, BaseClassifier):
    """Base class of the forest classifiers."""

    criterion: str = "gini"
    max_features: int | float | str | None = "sqrt"
    voting: str = "soft"

    def _apply_voting(self, state: FittedState) -> FittedState:
        voting = self.voting
        if voting == "soft":
            return state
        if voting != "hard":
            raise ValueError(f"voting must be 'soft' or 'hard', got {voting!r}.")
        forest = state.forest.cached("votes", lambda: to_hard_voting(state.forest))
        return FittedState(
            schema=state.schema, forest=forest, sampling=state.sampling, classes=state.classes
        )

    def _has_row_samples(self) -> bool:
        return self.bootstrap

    def _apply_class_weights(
        self, targets: Targets, classes: Classes, weights: Array | None
    ) -> tuple[Targets, Array | None]:
        if self.class_weight == "balanced_subsample" and self._has_row_samples():
            return replace(targets, balance_each_tree=True), weights
        weights = apply_class_weights(self.class_weight, targets.values, classes, weights, weights)
        return targets, weights

    def _make_tree_template(self, state: FittedState) -> BaseDecisionTree:
        return self._make_tree(DecisionTreeClassifier, splitter=self._splitter, class_weight=None)


@with_parameters
class ForestRegressor(BaseForest, BaseRegressor, IntervalMixin):
    """Base class of the forest regressors."""

    criterion: str = "squared_error"
    max_features: int | float | str | None = 1.0
    keep_targets: bool = False

    def predict_quantiles(self, X: Any, quantiles: Any) -> Array:
        """Predict quantiles of the training targets in each sample's leaves.

        With a growth limit such as `max_depth`, this requires `keep_targets=True`.

        Parameters
        ----------
        $X
        quantiles : float or array-like of shape (n_quantiles,)
            Values from 0 to 1.

        Returns
        -------
        y : ndarray of shape (n_samples, n_quantiles) or (n_samples, n_outputs, n_quantiles)
            The last axis is dropped if `quantiles` is a scalar.
            $device_output
        """
        with self._prediction_context(X, is_traversal_only=False) as (backend, state, dataset):
            if has_monotonic_constraints(self.monotonic_cst):
                raise ValueError(
                    "predict_quantiles does not support monotonic_cst: quantiles of the training "
                    "targets in a leaf need not be monotonic. Fit with monotonic_cst=None."
                )
            result = predict_quantiles(
                backend, state, dataset, quantiles, has_growth_limits=has_growth_limits(self)
            )
            return convert_output(result, dataset)

    def _upload_training_data(self, backend: Backend, training: TrainingData) -> TrainingData:
        if self.keep_targets:
            targets = training.config.targets
            assert targets is not None
            targets = replace(targets, values=backend.asarray(targets.values))
            training = replace(training, config=replace(training.config, targets=targets))
        return super()._upload_training_data(backend, training)

    def _finalize_fit(
        self, backend: Backend, state: FittedState, training: TrainingData
    ) -> FittedState:
        state = super()._finalize_fit(backend, state, training)
        if state.out_of_bag is not None:
            assert training.config.targets is not None
            targets = training.config.targets.values
            state = calibrate_intervals(backend, state, training.dataset, targets)
        leaf_targets = collect_leaf_targets(
            backend,
            state,
            training.dataset,
            training.config,
            keep_targets=self.keep_targets,
            has_growth_limits=has_growth_limits(self),
        )
        return replace(state, leaf_targets=leaf_targets)

    def _make_tree_template(self, state: FittedState) -> BaseDecisionTree:
        return self._make_tree(DecisionTreeRegressor, splitter=self._splitter)


@public_estimator(FOREST_CLASSIFIER_PARAMS)
class RandomForestClassifier(ForestClassifier):
    """A random forest classifier (Breiman 2001).

    Each tree is grown on a bootstrap sample, and each node takes the best split among a random
    subset of the features.

    $parameters

    Attributes
    ----------
    $forest_classifier_attributes

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from gpuforest import RandomForestClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> forest = RandomForestClassifier(oob_score=True, random_state=0).fit(X, y)
    >>> forest.predict(X[[0, 50, 100]])
    array([0, 1, 2])
    >>> forest.oob_score_ > 0.9
    True
    """


@public_estimator(FOREST_REGRESSOR_PARAMS)
class RandomForestRegressor(ForestRegressor):
    """A random forest regressor (Breiman 2001).

    Each tree is grown on a bootstrap sample, and each node takes the best split among
    `max_features` features.

    $parameters

    Attributes
    ----------
    $forest_regressor_attributes

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from gpuforest import RandomForestRegressor
    >>> X, y = load_diabetes(return_X_y=True)
    >>> forest = RandomForestRegressor(random_state=0).fit(X[:400], y[:400])
    >>> forest.score(X[400:], y[400:]) > 0.5
    True
    >>> forest.predict_quantiles(X[400:], [0.05, 0.95]).shape
    (42, 2)
    """


@public_estimator(FOREST_CLASSIFIER_PARAMS)
class ExtraTreesClassifier(ForestClassifier):
    """An ensemble of extremely randomized trees for classification (Geurts et al. 2006).

    Each node samples one uniform threshold per candidate feature and takes the best of them.

    $parameters

    Attributes
    ----------
    $forest_classifier_attributes

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from gpuforest import ExtraTreesClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> ExtraTreesClassifier(random_state=0).fit(X, y).predict_proba(X[:1])
    array([[1., 0., 0.]])
    """

    bootstrap: bool = False
    _splitter = "random"


@public_estimator(FOREST_REGRESSOR_PARAMS)
class ExtraTreesRegressor(ForestRegressor):
    """An ensemble of extremely randomized trees for regression (Geurts et al. 2006).

    Each node samples one uniform threshold per candidate feature and takes the best of them.

    $parameters

    Attributes
    ----------
    $forest_regressor_attributes

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from gpuforest import ExtraTreesRegressor
    >>> X, y = load_diabetes(return_X_y=True)
    >>> forest = ExtraTreesRegressor(random_state=0).fit(X[:400], y[:400])
    >>> forest.score(X[400:], y[400:]) > 0.5
    True
    """

    bootstrap: bool = False
    _splitter = "random"
