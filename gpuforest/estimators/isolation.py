"""The isolation forest of Liu, Ting and Zhou."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from numbers import Integral
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from sklearn.base import OutlierMixin

from gpuforest._runtime.arrays import Array, to_host
from gpuforest._runtime.threads import resolve_thread_count
from gpuforest._runtime.warning import warn_caller
from gpuforest.backends import Backend, select_backend
from gpuforest.backends.config import TrainingConfig
from gpuforest.backends.device_selection import convert_output
from gpuforest.data import Schema
from gpuforest.data.dataset import Dataset
from gpuforest.data.infinity import check_no_infinity
from gpuforest.estimators.base import BaseTreeEstimator, Classes, TrainingData
from gpuforest.estimators.ensemble import BaseEnsemble, require_sampling
from gpuforest.estimators.exporting import ExportMixin
from gpuforest.estimators.growth_limits import count_features
from gpuforest.estimators.parameters import ISOLATION_PARAMS, public_estimator
from gpuforest.estimators.shap import ShapMixin
from gpuforest.estimators.tree import BaseDecisionTree, DecisionTreeRegressor
from gpuforest.inspection.new_categories import compute_path_lengths, fit_new_categories
from gpuforest.model.forest import Forest
from gpuforest.model.sampling import SamplingSpec
from gpuforest.model.state import FittedState, IsolationScoring
from gpuforest.training.grow import ProgressCallback

_DEFAULT_OFFSET = -0.5  # for contamination="auto"


@public_estimator(ISOLATION_PARAMS)
class IsolationForest(OutlierMixin, BaseEnsemble, ShapMixin, ExportMixin):
    """An isolation forest (Liu, Ting and Zhou 2008).

    Outliers are the samples that few random splits separate from the others.

    $parameters

    Attributes
    ----------
    offset_ : float
        The threshold on `score_samples` below which a sample is an outlier.
    max_samples_ : int
        The number of samples per tree.
    estimators_features_ : list of ndarray
        The indices of the features that each tree could split on.
    $expected_value
    $ensemble_attributes

    Examples
    --------
    >>> import numpy as np
    >>> from gpuforest import IsolationForest
    >>> X = np.random.default_rng(0).normal(size=(200, 2))
    >>> IsolationForest(random_state=0).fit(X).predict([[0.0, 0.0], [8.0, 8.0]])
    array([ 1, -1])
    """

    n_estimators: int = 100  # keyword-only, as in scikit-learn
    max_samples: int | float | str = "auto"
    contamination: float | str = "auto"
    max_features: int | float = 1.0
    bootstrap: bool = False

    if TYPE_CHECKING:
        offset_: ClassVar[float]
        max_samples_: ClassVar[int]

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Grow each tree on a subsample of X, drawn with probabilities proportional to the weights.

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

    def fit_predict(self, X: Any, y: Any = None, **kwargs: Any) -> Array:
        """Fit on X and then predict whether each of its samples is an inlier or an outlier.

        Parameters
        ----------
        $X
        $ignored_y
        **kwargs : dict
            The other arguments of `fit`.

        Returns
        -------
        is_inlier : ndarray of shape (n_samples,)
            The result of `predict`.
        """
        with self._fit_on_copy() as copy:
            return copy.fit(X, **kwargs).predict(X)

    def path_length(self, X: Any) -> Array:
        """Compute h(x): the depth of a sample's leaf, plus c(n) for the n samples in that leaf.

        Parameters
        ----------
        $X

        Returns
        -------
        lengths : ndarray of shape (n_samples,)
            The mean over the trees. Shorter is more anomalous.
            $device_output
        """
        with self._prediction_context(X) as (backend, state, dataset):
            return convert_output(compute_path_lengths(backend, state.forest, dataset), dataset)

    def anomaly_score(self, X: Any) -> Array:
        """Compute the anomaly score s(x, n) of the original paper.

        Parameters
        ----------
        $X

        Returns
        -------
        scores : ndarray of shape (n_samples,)
            Values from 0 to 1. Higher is more anomalous.
            $device_output
        """
        with self._prediction_context(X) as (backend, state, dataset):
            return convert_output(_compute_scores(backend, state, dataset, sign=1.0), dataset)

    def score_samples(self, X: Any) -> Array:
        """Compute the negative of `anomaly_score`.

        Parameters
        ----------
        $X

        Returns
        -------
        scores : ndarray of shape (n_samples,)
            Values from -1 to 0. Lower is more anomalous.
            $device_output
        """
        with self._prediction_context(X) as (backend, state, dataset):
            return convert_output(_compute_scores(backend, state, dataset), dataset)

    def decision_function(self, X: Any) -> Array:
        """Compute `score_samples` minus `offset_`.

        Parameters
        ----------
        $X

        Returns
        -------
        scores : ndarray of shape (n_samples,)
            Negative for outliers.
            $device_output
        """
        with self._prediction_context(X) as (backend, state, dataset):
            scores = _compute_scores(backend, state, dataset, offset=_get_scoring(state).offset)
            return convert_output(scores, dataset)

    def predict(self, X: Any) -> Array:
        """Predict whether each sample is an inlier or an outlier.

        Parameters
        ----------
        $X

        Returns
        -------
        is_inlier : ndarray of shape (n_samples,)
            1 for inliers and -1 for outliers. A score equal to `offset_` is an inlier.
            $device_output
        """
        with self._prediction_context(X) as (backend, state, dataset):
            scores = _compute_scores(backend, state, dataset, offset=_get_scoring(state).offset)
            return convert_output(backend.scores_stage.compute_signs(backend, scores), dataset)

    @property
    def estimators_features_(self) -> list[np.ndarray]:
        """The indices of the features that each tree could split on."""
        from gpuforest.training.sampling import sample_tree_features

        state = self._get_state()
        trees, n_features = range(state.forest.n_trees), state.schema.n_features
        features_per_tree = _get_scoring(state).features_per_tree
        if features_per_tree is None:
            return [np.arange(n_features) for _ in trees]
        seed = require_sampling(state).seed
        return [sample_tree_features(seed, tree, n_features, features_per_tree) for tree in trees]

    def __setattr__(self, name: str, value: Any) -> None:
        # As in scikit-learn, assigning to `offset_` moves the threshold of `predict`.
        if name == "offset_" and self.__sklearn_is_fitted__():
            self.__dict__.update(offset_=value, _state=_replace_offset(self._get_state(), value))
        else:
            super().__setattr__(name, value)

    def _build_training_config(
        self, dataset: Dataset, y: Any, all_rows: SamplingSpec, known_classes: Classes
    ) -> tuple[TrainingConfig, Classes]:
        if isinstance(self.max_features, Integral) and self.max_features > dataset.n_columns:
            raise ValueError(
                f"max_features={self.max_features} must be at most the {dataset.n_columns} columns."
            )
        # The grower validates only the subsamples.
        check_no_infinity(dataset, resolve_thread_count(self.n_jobs))
        n_features = count_features(self.max_features, dataset.n_columns)
        weights = all_rows.weights
        row_count = all_rows.n_rows if weights is None else int(np.count_nonzero(weights))
        sample_count = self._resolve_sample_count(row_count)
        sampling = replace(
            all_rows, method="subsample", sample_count=sample_count, replace=bool(self.bootstrap)
        )
        config = TrainingConfig(
            sampling=sampling,
            targets=None,
            criterion=None,
            max_features=1,
            random_thresholds=True,
            random_missing=True,
            features_per_tree=n_features if n_features < dataset.n_columns else None,
            max_depth=_compute_max_depth(sample_count),
        )
        return config, ()

    def _reads_all_rows(self) -> bool:
        return not isinstance(self.contamination, str)

    def _resolve_sample_count(self, row_count: int) -> int:
        """Resolve `max_samples` for `row_count` rows of nonzero weight."""
        if isinstance(self.max_samples, str):
            return min(256, row_count)
        if not isinstance(self.max_samples, Integral):
            return max(1, int(self.max_samples * row_count))
        if self.max_samples > row_count:
            warn_caller(  # contains scikit-learn's phrase, which existing warning filters match
                f"max_samples={self.max_samples} exceeds the {row_count} rows of X, so max_samples "
                "will be set to n_samples for estimation."
            )
        return min(int(self.max_samples), row_count)

    def _check_warm_start(
        self, previous: FittedState, config: TrainingConfig, is_same_sampling: bool
    ) -> None:
        super()._check_warm_start(previous, config, is_same_sampling)
        scoring, sample_count = _get_scoring(previous), config.sampling.sample_count
        if sample_count != scoring.sample_count:
            raise ValueError(
                f"warm_start cannot add trees of {sample_count} rows to trees of "
                f"{scoring.sample_count}, because path lengths depend on the row count. "
                f"Set max_samples={scoring.sample_count}."
            )
        if config.features_per_tree != scoring.features_per_tree:
            raise ValueError(
                f"warm_start requires the previous fit's max_features, got {self.max_features}."
            )

    @staticmethod
    def _grow_trees(
        backend: Backend,
        dataset: Dataset,
        config: TrainingConfig,
        trees: range,
        progress: ProgressCallback,
    ) -> Forest:
        forest = BaseTreeEstimator._grow_trees(backend, dataset, config, trees, progress)
        if not backend.is_on_device(forest.feature):  # it is too large for the GPU
            backend = select_backend("cpu", backend.n_threads)
        average_lengths = compute_average_path_lengths(config.sampling.sample_count)
        lengths = backend.node_passes_stage.compute_path_lengths(backend, forest, average_lengths)
        forest = replace(forest, values=lengths.reshape(-1, 1), is_isolation_forest=True)
        return fit_new_categories(forest, dataset, config.sampling.weights)

    def _build_state(
        self, forest: Forest, schema: Schema, classes: Classes, config: TrainingConfig
    ) -> FittedState:
        sample_count = config.sampling.sample_count
        scoring = IsolationScoring(
            sample_count=sample_count,
            average_path_length=float(compute_average_path_lengths(sample_count)[-1]),
            features_per_tree=config.features_per_tree,
            offset=_DEFAULT_OFFSET,
        )
        return replace(super()._build_state(forest, schema, classes, config), isolation=scoring)

    def _accepts_device_targets(self) -> bool:
        return False  # the host draws the subsamples from the weights

    def _finalize_fit(
        self, backend: Backend, state: FittedState, training: TrainingData
    ) -> FittedState:
        weights = training.config.sampling.weights
        rows = slice(None) if weights is None else weights > 0
        return self._fit_offset(
            state, lambda: to_host(_compute_scores(backend, state, training.dataset))[rows]
        )

    def _fit_offset(
        self, state: FittedState, score_training_rows: Callable[[], np.ndarray]
    ) -> FittedState:
        """Set the offset to the `contamination` quantile of the training scores."""
        if isinstance(self.contamination, str):
            return state
        offset = np.percentile(score_training_rows(), 100.0 * self.contamination)
        return _replace_offset(state, offset)

    def _make_tree_template(self, state: FittedState) -> BaseDecisionTree:
        max_depth = _compute_max_depth(_get_scoring(state).sample_count)
        return self._make_tree(
            DecisionTreeRegressor, splitter="random", max_features=1, max_depth=max_depth
        )


def _get_scoring(state: FittedState) -> IsolationScoring:
    assert state.isolation is not None
    return state.isolation


def _replace_offset(state: FittedState, offset: float) -> FittedState:
    return replace(state, isolation=replace(_get_scoring(state), offset=float(offset)))


def _compute_scores(
    backend: Backend, state: FittedState, dataset: Dataset, sign: float = -1.0, offset: float = 0.0
) -> Array:
    """Return `sign * anomaly_score - offset`, float64 of shape (rows,)."""
    scores = compute_path_lengths(backend, state.forest, dataset)
    score_path_lengths(backend, state, scores, sign, offset)
    return scores


def score_path_lengths(
    backend: Backend, state: FittedState, lengths: Array, sign: float, offset: float
) -> None:
    """Replace each path length by `sign * anomaly_score - offset`, in place."""
    average_path_length = float(_get_scoring(state).average_path_length)
    backend.scores_stage.score_path_lengths(
        backend, lengths, average_path_length, sign, float(offset)
    )


def _compute_max_depth(sample_count: int) -> int:
    """Return ceil(log2(sample_count)), the depth limit of the original paper, and at least 1."""
    return max(1, (sample_count - 1).bit_length())


def compute_average_path_lengths(n_rows: int) -> np.ndarray:
    """Return c(n) for n from 0 to `n_rows`, computed from exact harmonic numbers.

    The values are rounded to multiples of 2**-30, so that sums over trees are exact and rows that
    no split can separate score exactly 0.5.
    """
    n_minus_1 = np.arange(1, max(n_rows, 1), dtype=np.float64)
    lengths = 2 * np.cumsum(1 / n_minus_1) - 2 * n_minus_1 / (n_minus_1 + 1)
    return np.concatenate([[0.0, 0.0], np.round(lengths * 2.0**30) / 2.0**30])[: n_rows + 1]
