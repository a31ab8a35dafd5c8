"""Forests that select their own hyperparameters. `gpuforest.tuning` has the algorithm."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import field, replace
from typing import Any, ClassVar, Self

from sklearn.base import is_classifier

from gpuforest._runtime.arrays import Array, to_host
from gpuforest.backends import Backend
from gpuforest.backends.config import Targets
from gpuforest.backends.fingerprint import compute_fingerprint
from gpuforest.data.dataset import Dataset
from gpuforest.data.targets import find_nonzero_rows
from gpuforest.estimators.base import Grower, TrainingData
from gpuforest.estimators.ensemble import BaseEnsemble
from gpuforest.estimators.forest import reshape_oob_predictions
from gpuforest.estimators.intervals import IntervalMixin
from gpuforest.estimators.parameters import TUNED_PARAMS, public_estimator, with_parameters
from gpuforest.estimators.supervised import (
    BaseClassifier,
    BaseRegressor,
    BaseSupervised,
    convert_probabilities,
)
from gpuforest.estimators.tree import (
    BaseDecisionTree,
    DecisionTreeClassifier,
    DecisionTreeRegressor,
)
from gpuforest.inspection.intervals import calibrate_intervals
from gpuforest.model.sampling import SamplingSpec, has_unequal_weights
from gpuforest.model.state import FittedState, OutOfBagResults
from gpuforest.tuning.calibration import apply_calibration
from gpuforest.tuning.fit import fit_classifier, fit_regressor
from gpuforest.tuning.problem import TuningProblem
from gpuforest.tuning.scoring import compute_default_score, make_prediction_scorer
from gpuforest.tuning.search import SearchOptions, list_settings, search_settings

# A tree then sees 86% of the rows, not 63%. Pruning supplies the regularization that this removes.
_CLASSIFIER_SAMPLES_PER_ROW = 2


@with_parameters
class BaseTunedForest(BaseEnsemble, BaseSupervised):
    """Base class of the tuned forests. Fields with `init=False` are constants, not parameters."""

    n_estimators: int = field(default=200, kw_only=False)
    scoring: str | Callable[..., float] | None = None
    search_effort: float = 1.0

    max_depth: int | None = field(default=None, init=False)
    min_samples_split: int | float = field(default=2, init=False)
    min_samples_leaf: int | float = field(default=1, init=False)
    min_weight_fraction_leaf: float = field(default=0.0, init=False)
    max_features: int | float | str | None = field(default=None, init=False)
    max_leaf_nodes: int | None = field(default=None, init=False)
    min_impurity_decrease: float = field(default=0.0, init=False)
    ccp_alpha: float = field(default=0.0, init=False)
    monotonic_cst: Any = field(default=None, init=False)
    warm_start: bool = field(default=False, init=False)

    # Not requested, so that routing `groups` to a splitter needs no `set_fit_request`.
    __metadata_request__fit: ClassVar[dict[str, bool]] = {"groups": False}

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Search the settings, grow a blend of the best, and calibrate it.

        The weights apply to the scores, to the calibration, and to the probabilities with which
        the final trees draw their samples, or with `groups` to the statistics of their nodes.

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

    @property
    def estimators_(self) -> Sequence[BaseDecisionTree]:
        """The trees as fitted decision trees, each created on access."""
        return super().estimators_

    @estimators_.setter
    def estimators_(self, trees: Iterable[BaseDecisionTree]) -> None:
        raise ValueError(
            "estimators_ of a tuned forest is read-only, because its calibration depends on all "
            "of its trees. Fit with another n_estimators."
        )

    def _has_random_thresholds(self) -> bool:
        return False  # each setting overrides it

    def _build_sampling(
        self, dataset: Dataset, targets: Targets, all_rows: SamplingSpec
    ) -> SamplingSpec:
        weights = all_rows.weights
        rows = find_nonzero_rows(weights)
        sample_count = all_rows.n_rows if rows is None else len(rows)
        # With unequal weights, more samples would leave the heavier rows never out of bag.
        if targets.n_classes and not has_unequal_weights(weights):
            sample_count *= _CLASSIFIER_SAMPLES_PER_ROW
        fingerprint = compute_fingerprint(dataset, targets.values, weights)
        return replace(
            all_rows, method="bootstrap", sample_count=sample_count, fingerprint=fingerprint
        )

    def _grow_state(
        self, backend: Backend, training: TrainingData, previous: FittedState | None, grow: Grower
    ) -> FittedState:
        tree_count, config = int(self.n_estimators), training.config
        scorer = make_prediction_scorer(self.scoring, training.classes)
        options = SearchOptions(
            tree_count=tree_count, effort=float(self.search_effort), scorer=scorer
        )
        settings = list_settings(training.dataset.n_columns, is_classifier(self))
        total_count = options.count_search_trees(len(settings)) + tree_count
        with self._report_progress(total_count) as progress:
            problem = TuningProblem(backend, training.dataset, config, progress)
            search = search_settings(problem, settings, options)
            fit_forest = fit_classifier if training.classes else fit_regressor
            fit = fit_forest(problem, search, tree_count)
        state = self._build_state(fit.forest, training.schema, training.classes, config)
        out_of_bag = OutOfBagResults(
            score=compute_default_score(problem, fit.oob_predictions),
            predictions=reshape_oob_predictions(state, to_host(fit.oob_predictions)),
        )
        return replace(state, out_of_bag=out_of_bag, search=fit.search, calibration=fit.calibration)

    def _get_fitted_attributes(self, state: FittedState) -> dict[str, Any]:
        assert state.search is not None
        attributes = state.get_attributes() | {"search_results_": state.search.to_columns()}
        if state.calibration is None:
            return attributes | {"n_residual_trees_": state.search.residual_tree_count}
        return attributes | {
            "calibration_exponents_": state.calibration.exponents.copy(),
            "calibration_offsets_": state.calibration.offsets.copy(),
        }

    def _make_tree_template(self, state: FittedState) -> BaseDecisionTree:
        cls = DecisionTreeClassifier if state.classes else DecisionTreeRegressor
        return self._make_tree(cls, criterion=self.criterion)


@public_estimator(TUNED_PARAMS)
class TunedForestClassifier(BaseTunedForest, BaseClassifier):
    """A forest classifier that tunes and calibrates itself on its out-of-bag samples.

    `fit` scores best and random thresholds, `max_features` and `min_samples_split`, grows a blend
    of the best settings, and fits a temperature to its probabilities.

    $parameters

    Attributes
    ----------
    $classifier_attributes
    calibration_exponents_ : ndarray of shape (n_outputs,)
        The probabilities are proportional to `(p + offset) ** exponent`, where p is the mean of
        the leaves' class fractions.
    calibration_offsets_ : ndarray of shape (n_outputs,)
        The offsets in that formula.
    oob_decision_function_ : ndarray of shape (n_samples, n_classes[, n_outputs])
        The calibrated out-of-bag probabilities; NaN for a sample that is in every bootstrap.
    $tuned_attributes

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from gpuforest import TunedForestClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> forest = TunedForestClassifier(random_state=0).fit(X, y)
    >>> forest.predict(X[[0, 50, 100]])
    array([0, 1, 2])
    >>> round(float(forest.search_results_["weight"].sum()), 6)
    1.0
    """

    criterion: str = field(default="entropy", init=False)
    class_weight: Any = field(default=None, init=False)

    def predict_proba(self, X: Any) -> Array:
        """Predict calibrated class probabilities.

        `shap_values` explains the mean class fractions before the calibration.

        Parameters
        ----------
        $X

        Returns
        -------
        $probabilities
        """
        return self._predict_probabilities(X, takes_logarithms=False)

    def predict_log_proba(self, X: Any) -> Array:
        """Predict the natural logarithm of `predict_proba`.

        Parameters
        ----------
        $X

        Returns
        -------
        $probabilities
        """
        return self._predict_probabilities(X, takes_logarithms=True)

    def _predict_probabilities(self, X: Any, takes_logarithms: bool) -> Array:
        with self._prediction_context(X) as (backend, state, dataset):
            assert state.calibration is not None
            probabilities = backend.predict(state.forest, dataset)
            apply_calibration(backend, state.calibration, state.forest.n_classes, probabilities)
            if takes_logarithms:
                backend.scores_stage.take_logarithms(backend, probabilities)
            return convert_probabilities(state, probabilities, dataset)


@public_estimator(TUNED_PARAMS)
class TunedForestRegressor(BaseTunedForest, BaseRegressor, IntervalMixin):
    """A forest regressor that tunes and calibrates itself on its out-of-bag samples.

    `fit` scores best and random thresholds, `max_features` and `min_samples_split`, and grows a
    blend of the best settings. It corrects the blend with a linear fit and, if that helps, with
    trees that predict its residuals. Both are part of the leaf values, so predictions can lie
    outside the range of the training targets.

    $parameters

    Attributes
    ----------
    n_residual_trees_ : int
        The number of trees, at the end of `estimators_`, that were fitted to residuals.
    oob_prediction_ : ndarray of shape (n_samples,) or (n_samples, n_outputs)
        The calibrated out-of-bag predictions; NaN for a sample that is in every bootstrap of the
        blend.
    $tuned_attributes

    Examples
    --------
    >>> from sklearn.datasets import make_friedman1
    >>> from gpuforest import TunedForestRegressor
    >>> X, y = make_friedman1(700, random_state=0)
    >>> forest = TunedForestRegressor(random_state=0).fit(X[:500], y[:500])
    >>> forest.score(X[500:], y[500:]) > 0.85
    True
    """

    criterion: str = field(default="squared_error", init=False)

    def _finalize_fit(
        self, backend: Backend, state: FittedState, training: TrainingData
    ) -> FittedState:
        assert training.config.targets is not None
        targets = training.config.targets.values
        return calibrate_intervals(backend, state, training.dataset, targets)
