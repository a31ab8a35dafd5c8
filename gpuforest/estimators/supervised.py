"""The two tasks, classification and regression, for single trees and forests."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from sklearn.base import ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.exceptions import UndefinedMetricWarning
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import Tags

from gpuforest import data
from gpuforest._runtime.arrays import Array, to_host
from gpuforest._runtime.warning import warn_caller
from gpuforest.backends import Backend
from gpuforest.backends.config import Targets, TrainingConfig
from gpuforest.backends.device_selection import convert_output
from gpuforest.data.columns import upload_alongside
from gpuforest.data.dataset import Dataset
from gpuforest.estimators.base import Classes
from gpuforest.estimators.exporting import ExportMixin
from gpuforest.estimators.growth_limits import count_features, read_monotonic, resolve_growth_limits
from gpuforest.estimators.labels import apply_class_weights, remap_class_indices
from gpuforest.estimators.parameters import with_parameters
from gpuforest.estimators.shap import ShapMixin
from gpuforest.inspection.best_classes import find_best_classes, get_class_ranges
from gpuforest.inspection.scoring import compute_accuracy
from gpuforest.model.criteria import get_criterion
from gpuforest.model.sampling import SamplingSpec
from gpuforest.model.state import FittedState, wrap_classes


@with_parameters
class BaseSupervised(MultiOutputMixin, ShapMixin, ExportMixin):
    """The parameters and the training configuration that both tasks share."""

    criterion: str = ""
    max_depth: int | None = None
    min_samples_split: int | float = 2
    min_samples_leaf: int | float = 1
    min_weight_fraction_leaf: float = 0.0
    max_features: int | float | str | None = None
    max_leaf_nodes: int | None = None
    min_impurity_decrease: float = 0.0
    ccp_alpha: float = 0.0
    monotonic_cst: Any = None

    @property
    def feature_importances_(self) -> np.ndarray:
        """Each feature's fraction of the impurity decrease, averaged over the trees."""
        return self._compute_importances()

    def _build_training_config(
        self, dataset: Dataset, y: Any, all_rows: SamplingSpec, known_classes: Classes
    ) -> tuple[TrainingConfig, Classes]:
        targets, classes, weights = self._read_targets(y, all_rows, known_classes)
        monotonic = read_monotonic(self.monotonic_cst, dataset, targets.values.shape[1])
        if self.monotonic_cst is not None and sum(targets.n_classes) > 2:
            raise ValueError("monotonic_cst is not supported with multiclass classification.")
        config = TrainingConfig(
            sampling=self._build_sampling(dataset, targets, replace(all_rows, weights=weights)),
            targets=targets,
            criterion=get_criterion(self.criterion).name,
            max_features=count_features(self.max_features, dataset.n_columns),
            random_thresholds=self._has_random_thresholds(),
            ccp_alpha=float(self.ccp_alpha),
            monotonic=None if targets.n_classes == (1,) else monotonic,
            **resolve_growth_limits(self, dataset.n_rows),
        )
        return config, classes

    @abstractmethod
    def _read_targets(
        self, y: Any, all_rows: SamplingSpec, known_classes: Classes
    ) -> tuple[Targets, Classes, Array | None]:
        """Return the encoded targets, the classes, and the row weights after `class_weight`."""

    @abstractmethod
    def _has_random_thresholds(self) -> bool: ...

    def _build_sampling(
        self, dataset: Dataset, targets: Targets, all_rows: SamplingSpec
    ) -> SamplingSpec:
        return all_rows


@with_parameters
class BaseClassifier(ClassifierMixin, BaseSupervised):
    """Base class of the classifiers."""

    criterion: str = "gini"
    class_weight: Any = None

    if TYPE_CHECKING:  # lists for several outputs
        classes_: ClassVar[Any]
        n_classes_: ClassVar[Any]

    def predict(self, X: Any) -> Array:
        """Predict the most probable class of each sample. Ties go to the first class.

        Parameters
        ----------
        $X

        Returns
        -------
        y : ndarray of shape (n_samples,) or (n_samples, n_outputs)
            The class labels. A CuPy array if X is a device array and the labels are numeric.
        """
        with self._prediction_context(X) as (backend, state, dataset):
            indices = find_best_classes(backend, state.forest, dataset)
            if len(state.classes) == 1:
                return _take_labels(backend, state.classes[0], indices, dataset)
            # Without `object`, the string labels of one output would convert those of another.
            dtype_kinds = {classes.dtype.kind for classes in state.classes}
            labels = np.concatenate(state.classes, dtype=None if len(dtype_kinds) == 1 else object)
            return _take_labels(backend, labels, indices, dataset)

    def predict_proba(self, X: Any) -> Array:
        """Predict class probabilities: the class fractions of the leaves, averaged over the trees.

        Parameters
        ----------
        $X

        Returns
        -------
        $probabilities
        """
        with self._prediction_context(X) as (backend, state, dataset):
            return convert_probabilities(state, backend.predict(state.forest, dataset), dataset)

    def predict_log_proba(self, X: Any) -> Array:
        """Predict the natural logarithm of `predict_proba`.

        Parameters
        ----------
        $X

        Returns
        -------
        $probabilities
        """
        with self._prediction_context(X) as (backend, state, dataset):
            probabilities = backend.predict(state.forest, dataset)
            backend.scores_stage.take_logarithms(backend, probabilities)
            return convert_probabilities(state, probabilities, dataset)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy of `predict`.

        Parameters
        ----------
        $X
        $y
        $sample_weight

        Returns
        -------
        score : float
            The weighted fraction of samples that are predicted correctly in every output.
        """
        y_pred = to_host(self.predict(X))
        output_count = 1 if y_pred.ndim == 1 else y_pred.shape[1]
        weights = data.read_weights(sample_weight, len(y_pred))
        indices, classes = data.read_labels(y, len(y_pred))
        if len(classes) != output_count:
            raise ValueError(f"y has {len(classes)} outputs, but the model has {output_count}.")
        y_true = [labels[column] for labels, column in zip(classes, indices.T, strict=True)]
        if output_count == 1:
            return accuracy_score(y_true[0], y_pred, sample_weight=weights)
        return compute_accuracy(np.stack(y_true, axis=1, dtype=object), y_pred, weights)

    def __setattr__(self, name: str, value: Any) -> None:
        # As in scikit-learn, assigning to `classes_` relabels the predictions.
        if name == "classes_" and self.__sklearn_is_fitted__():
            state = self._get_state()
            classes = wrap_classes(value, state.output_count)
            self.__dict__.update(classes_=value, _state=replace(state, classes=classes))
        else:
            super().__setattr__(name, value)

    def _read_targets(
        self, y: Any, all_rows: SamplingSpec, known_classes: Classes
    ) -> tuple[Targets, Classes, Array | None]:
        indices, labels = data.read_labels(y, all_rows.n_rows)
        classes = tuple(labels)
        if len(classes) == len(known_classes):
            indices, classes = remap_class_indices(indices, classes, known_classes), known_classes
        targets = Targets(upload_alongside(all_rows.weights, indices), tuple(map(len, classes)))
        targets, weights = self._apply_class_weights(targets, classes, all_rows.weights)
        return targets, classes, weights

    def _apply_class_weights(
        self, targets: Targets, classes: Classes, weights: Array | None
    ) -> tuple[Targets, Array | None]:
        # As in scikit-learn, a single tree balances row counts and a forest balances weights.
        weights = apply_class_weights(self.class_weight, targets.values, classes, weights, None)
        return targets, weights

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


def _take_labels(backend: Backend, labels: np.ndarray, indices: Array, dataset: Dataset) -> Array:
    if dataset.from_device and labels.dtype.kind in "biuf":
        return convert_output(backend.asarray(labels)[indices], dataset)
    return labels.take(to_host(indices))


def convert_probabilities(state: FittedState, probabilities: Array, dataset: Dataset) -> Array:
    probabilities = convert_output(probabilities, dataset)
    if len(state.classes) == 1:
        return probabilities
    return [probabilities[:, start:stop] for start, stop in get_class_ranges(state.forest)]


@with_parameters
class BaseRegressor(RegressorMixin, BaseSupervised):
    """Base class of the regressors."""

    criterion: str = "squared_error"

    def predict(self, X: Any) -> Array:
        """Predict the value of each sample's leaf, averaged over the trees.

        Parameters
        ----------
        $X

        Returns
        -------
        y : ndarray of shape (n_samples,) or (n_samples, n_outputs), dtype=float64
            The predicted values.
            $device_output
        """
        with self._prediction_context(X) as (backend, state, dataset):
            means = convert_output(backend.predict(state.forest, dataset), dataset)
            return means.reshape(-1) if means.shape[1] == 1 else means

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the coefficient of determination R² of `predict`.

        Parameters
        ----------
        $X
        $y
        $sample_weight

        Returns
        -------
        score : float
            R², averaged over the outputs. 1 is a perfect fit, and 0 equals predicting the mean.
        """
        y_pred = to_host(self.predict(X))
        weights = data.read_weights(sample_weight, len(y_pred))
        y_true = data.read_regression_targets(y, len(y_pred))
        if len(y_true) < 2:  # r2_score would attribute this warning to its own line
            warn_caller("R² is undefined for one row, so the score is NaN.", UndefinedMetricWarning)
            return np.nan
        return r2_score(y_true, y_pred, sample_weight=weights)

    def _read_targets(
        self, y: Any, all_rows: SamplingSpec, known_classes: Classes
    ) -> tuple[Targets, Classes, Array | None]:
        values = data.read_regression_targets(y, all_rows.n_rows)
        if get_criterion(self.criterion).requires_nonnegative_targets:
            if values.min() < 0:
                raise ValueError(
                    f"Some value(s) of y are negative, which criterion={self.criterion!r} does not "
                    "allow."
                )
            if values.max() == 0:
                raise ValueError(
                    f"Sum of y is not positive, which criterion={self.criterion!r} requires."
                )
        return Targets(upload_alongside(all_rows.weights, values)), (), all_rows.weights
