"""The `scoring` parameter and `oob_score_` of a tuned forest."""

from typing import Any

import numpy as np
from sklearn.metrics import get_scorer

from gpuforest._runtime.arrays import Array, get_array_module
from gpuforest.backends.arithmetic import divide
from gpuforest.inspection.oob_score import check_regression_scorer, is_scorer
from gpuforest.inspection.scoring import PrecomputedPredictor, score_predictions
from gpuforest.tuning.calibration import calibrate_on_host, fit_calibration
from gpuforest.tuning.objectives import PredictionScorer
from gpuforest.tuning.problem import TuningProblem, compute_spread


def make_prediction_scorer(
    scoring: Any, classes: tuple[np.ndarray, ...]
) -> PredictionScorer | None:
    """Adapt a scikit-learn scorer, or its name. It receives calibrated probabilities."""
    if scoring is None:
        return None
    if not is_scorer(scoring):
        raise ValueError(
            f"scoring must be a scorer's name or a callable (estimator, X, y), got {scoring!r}. "
            "Wrap a metric with sklearn.metrics.make_scorer."
        )
    if not classes:
        check_regression_scorer(scoring, "scoring")
    scorer, n_classes = get_scorer(scoring), tuple(map(len, classes))

    def apply_scorer(means: np.ndarray, y_true: np.ndarray, weights: np.ndarray) -> float:
        if classes:
            calibration = fit_calibration(means, y_true, weights, n_classes)
            means = calibrate_on_host(calibration, n_classes, means)
            pairs = zip(classes, y_true.T, strict=True)
            y_true = np.column_stack([labels[column] for labels, column in pairs])
        y_true = y_true[:, 0] if y_true.shape[1] == 1 else y_true
        options = {"sample_weight": weights} if np.ptp(weights) else {}
        # No X is passed: a scorer that computed anything from it would not be out of bag.
        return scorer(PrecomputedPredictor(classes, means), None, y_true, **options)

    return apply_scorer


def compute_default_score(problem: TuningProblem, predictions: Array) -> float:
    """Return the weighted accuracy or R² of the out-of-bag `predictions`, (rows, value_count).

    It is NaN unless the rows that have a prediction represent the data.
    """
    xp = get_array_module(predictions)
    is_scored = ~xp.isnan(predictions[:, 0]) & (problem.row_weights > 0)
    if int(xp.count_nonzero(is_scored)) < 2 or not problem.is_representative(is_scored):
        return np.nan
    weights, y_true = problem.row_weights[is_scored], problem.targets.values[is_scored]
    predictions = predictions[is_scored]
    if not problem.targets.n_classes:
        spread = compute_spread(y_true)
        predictions, y_true = divide(predictions, spread), divide(y_true, spread)
    return score_predictions(predictions, y_true, weights, problem.targets.n_classes)
