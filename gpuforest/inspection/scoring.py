"""Scoring of precomputed predictions, for permutation importance and out-of-bag results."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.metrics import get_scorer, r2_score
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if

from gpuforest import data
from gpuforest._runtime.arrays import Array, get_array_module, to_host
from gpuforest.backends import Backend
from gpuforest.backends.arithmetic import compute_mean, multiply, subtract, sum_rows
from gpuforest.backends.fingerprint import compute_fingerprint
from gpuforest.data.dataset import Dataset
from gpuforest.data.sources import as_array
from gpuforest.model.state import FittedState, unwrap_outputs

# Maps device predictions (n_sets, n_rows, value_count) to a score, or a dict of scores, per set.
BatchScorer = Callable[[Array], list[Any]]


def read_y_true(state: FittedState, y: Any, n_rows: int) -> np.ndarray:
    """Return float64 (n_rows, n_outputs): targets, or class indices with -1 for unknown labels."""
    if not state.forest.n_classes:
        y_true = data.read_regression_targets(y, n_rows)
    else:
        class_indices, classes = data.read_labels(y, n_rows)
        y_true = np.empty(class_indices.shape)
        for output, (labels, fitted_labels) in enumerate(zip(classes, state.classes, strict=False)):
            index_by_label = {label: index for index, label in enumerate(fitted_labels.tolist())}
            fitted_indices = np.array([index_by_label.get(label, -1) for label in labels.tolist()])
            if fitted_indices.max() < 0:
                raise ValueError(
                    f"y has none of the model's classes, such as {fitted_labels[0]!r}."
                )
            y_true[:, output] = fitted_indices[class_indices[:, output]]
    if y_true.shape[1] != state.output_count:
        raise ValueError(
            f"y has {y_true.shape[1]} outputs, but the model has {state.output_count}."
        )
    return y_true


def read_training_y_true(state: FittedState, dataset: Dataset, y: Any) -> np.ndarray:
    """Call `read_y_true`, and raise ValueError unless `dataset` and `y` are the training data."""
    sampling = state.sampling
    assert sampling is not None
    if dataset.n_rows != sampling.n_rows:
        raise ValueError(
            f"X must be the {sampling.n_rows} training rows, but has {dataset.n_rows}."
        )
    y_true = read_y_true(state, y, dataset.n_rows)
    if sampling.fingerprint is not None:
        actual = compute_fingerprint(dataset, y_true, sampling.weights)
        if names := [
            name for name, a, b in zip("Xy", actual, sampling.fingerprint, strict=True) if a != b
        ]:
            raise ValueError(
                f"The values or the row order of {' and '.join(names)} differ from those passed to "
                "fit. Out-of-bag results need the training data in its original order."
            )
    return y_true


def compute_total_losses(
    backend: Backend, predictions: Array, y_true: Array, weights: Array, n_classes: tuple[int, ...]
) -> np.ndarray:
    """Return the weighted losses on the host, of shape (n_sets, n_losses).

    A classifier has one loss, the misclassified weight. A regressor has a squared error per output.
    """
    partial_losses = backend.losses_stage.compute_partial_losses(
        backend, predictions, y_true, weights, n_classes
    )
    return to_host(partial_losses).sum(axis=2)


def make_default_scorer(
    backend: Backend, n_classes: tuple[int, ...], y_true: np.ndarray, weights: np.ndarray | None
) -> BatchScorer:
    """Return an accuracy or R² scorer that leaves the predictions on the device."""
    weights = np.ones(len(y_true)) if weights is None else weights
    if not weights.any():
        raise ValueError("sample_weight is zero in all rows that max_samples selected.")
    device_arrays = backend.asarray(y_true), backend.asarray(weights)
    if n_classes:
        baseline_losses = weights.sum(keepdims=True)
    else:
        deviations = y_true - np.average(y_true, axis=0, weights=weights)
        baseline_losses = (weights[:, None] * deviations**2).sum(axis=0)

    def score_batch(predictions: Array) -> list[Any]:
        losses = compute_total_losses(backend, predictions, *device_arrays, n_classes)
        return list(_compare_losses(losses, baseline_losses))

    return score_batch


def reads_only_predictions(scoring: Any) -> bool:
    """Return whether `scoring` has only names and `make_scorer` results, which never read X."""
    if isinstance(scoring, dict):
        return all(map(reads_only_predictions, scoring.values()))
    return isinstance(scoring, str | list | tuple | set | type(get_scorer("r2")))


def wrap_scorer(
    state: FittedState, scorer: Callable, y: Any, weights: np.ndarray | None
) -> BatchScorer:
    """Adapt a scikit-learn scorer to batches of predictions, which it receives on the host."""
    options = {} if weights is None else {"sample_weight": weights}
    return lambda predictions: [
        scorer(PrecomputedPredictor(state.classes, prediction), None, y, **options)
        for prediction in to_host(predictions)
    ]


def take_rows(y: Any, rows: np.ndarray) -> Any:
    return None if y is None else to_host(as_array(y))[rows]


def compute_accuracy(
    y_true: np.ndarray, y_pred: np.ndarray, sample_weight: np.ndarray | None = None
) -> float:
    """Return the subset accuracy. Unlike `accuracy_score`, accept multiclass-multioutput."""
    is_correct = (y_true == y_pred).reshape(len(y_true), -1).all(axis=1)
    return float(np.average(is_correct, weights=sample_weight))


def score_predictions(
    means: Array, y_true: Array, weights: Array | None, class_counts: tuple[int, ...]
) -> float:
    """Return the subset accuracy or R² of mean leaf values. All arrays are on one device."""
    xp = get_array_module(means)
    if not class_counts:
        return _compute_r2(means, y_true, weights)
    is_correct, start = xp.ones(len(means), bool), 0
    for labels, class_count in zip(y_true.T, class_counts, strict=True):
        is_correct &= means[:, start : start + class_count].argmax(axis=1) == labels
        start += class_count
    if weights is None:
        return int(xp.count_nonzero(is_correct)) / len(means)  # sync
    return float(sum_rows(xp.where(is_correct, weights, 0.0)) / sum_rows(weights))


def _compute_r2(y_pred: Array, y_true: Array, weights: Array | None) -> float:
    if len(y_true) < 2:  # warns that the score is undefined
        return r2_score(to_host(y_true), to_host(y_pred))

    def sum_squares(differences: Array) -> np.ndarray:
        squares = multiply(differences, differences)
        return sum_rows(squares if weights is None else multiply(squares, weights[:, None]))

    baseline_losses = sum_squares(subtract(y_true, compute_mean(y_true, weights)))
    return float(_compare_losses(sum_squares(subtract(y_true, y_pred)), baseline_losses))


def _compare_losses(losses: np.ndarray, baseline_losses: np.ndarray) -> Any:
    """Return 1 minus the ratio of the losses, averaged over the last axis."""
    # As in r2_score, a constant target scores 1 if predicted exactly, and otherwise 0.
    loss_ratios = np.divide(
        losses, baseline_losses, out=(losses > 0).astype(float), where=baseline_losses > 0
    )
    return (1 - loss_ratios).mean(axis=-1)


def split_outputs(probabilities: np.ndarray, class_counts: tuple[int, ...]) -> list[np.ndarray]:
    return np.split(probabilities, list(accumulate(class_counts))[:-1], axis=1)


class PrecomputedPredictor(BaseEstimator):
    """The estimator that a scorer receives. It ignores X and predicts from `output`."""

    def __init__(self, classes: tuple[np.ndarray, ...], output: np.ndarray) -> None:
        self.classes = classes
        self.output = output

    @property
    def classes_(self) -> Any:
        if not self.classes:
            raise AttributeError("A regressor has no classes_.")
        return unwrap_outputs(self.classes)

    def predict(self, X: None) -> np.ndarray:
        output = self.output
        if class_counts := tuple(map(len, self.classes)):
            pairs = zip(self.classes, split_outputs(output, class_counts), strict=True)
            output = np.stack(
                [labels[probabilities.argmax(axis=1)] for labels, probabilities in pairs], axis=1
            )
        return output[:, 0] if output.shape[1] == 1 else output

    @available_if(lambda self: self.classes)
    def predict_proba(self, X: None) -> Any:
        return self._split_outputs(self.output)

    @available_if(lambda self: self.classes)
    def predict_log_proba(self, X: None) -> Any:
        with np.errstate(divide="ignore"):
            return self._split_outputs(np.log(self.output))

    def _split_outputs(self, output: np.ndarray) -> Any:
        outputs = split_outputs(output, tuple(map(len, self.classes)))
        return outputs[0] if len(outputs) == 1 else outputs

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.estimator_type = "classifier" if self.classes else "regressor"
        return tags
