"""What the search maximizes: an out-of-bag score of one setting, or of a blend of settings."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from gpuforest.backends.arithmetic import compute_mean
from gpuforest.backends.config import Targets
from gpuforest.tuning.problem import compute_spread
from gpuforest.tuning.pruned_predictions import PrunedPredictions

# The predictions of a setting, and the pruning level to read from them.
Member = tuple[PrunedPredictions, int]
# Maps float64 (blends, members) weights, whose rows sum to 1, to the scores (blends,).
BlendScorer = Callable[[np.ndarray], np.ndarray]
# Maps mean leaf values (rows, value_count), the targets and the row weights to a score.
PredictionScorer = Callable[[np.ndarray, np.ndarray, np.ndarray], float]

_MIN_SLOPE, _MAX_SLOPE = 1.0, 2.0
_NOISE_DEVIATIONS = 2.0


class Objective(Protocol):
    """Scores the rows that were given to the constructor, each with two or more trees."""

    def make_blend_scorer(self, members: Sequence[Member]) -> BlendScorer: ...


class SquaredErrorObjective:
    """The fraction of the variance of the targets, or of the one-hot classes, that is explained.

    The plain error of a few trees includes their variance, and so favors large leaves. The product
    of two independent halves does not. The variance of a forest of `tree_count` trees is then added
    back, and the predictions are scaled about the mean, as calibration will do.
    """

    def __init__(
        self, targets: Targets, rows: np.ndarray, weights: np.ndarray, tree_count: int
    ) -> None:
        expected = targets.values
        if targets.n_classes:
            pairs = zip(targets.values.T, targets.n_classes, strict=True)
            expected = np.hstack([labels[:, None] == np.arange(count) for labels, count in pairs])
        expected = expected.astype(np.float64)
        self._rows, self._tree_count = rows, tree_count
        self._mean = compute_mean(expected, weights)
        self._row_scales = np.sqrt(weights)[:, None] / compute_spread(expected - self._mean)
        self._expected = (expected - self._mean) * self._row_scales
        self._total = (self._expected * self._expected).sum()
        # The uncertainty of a product of halves, relative to the variance of one tree.
        self._noise = _NOISE_DEVIATIONS * np.sqrt((weights * weights).sum()) / weights.sum()

    def make_blend_scorer(self, members: Sequence[Member]) -> BlendScorer:
        counts = members[0][0].get_half_counts()[:, self._rows, None]
        halves = []
        for predictions, level in members:
            pair = predictions.sums[level].take(self._rows, axis=1)
            pair /= counts
            pair -= self._mean
            pair *= self._row_scales
            halves.append(pair)
        fit = np.array([(pair * self._expected).sum() / 2 for pair in halves])
        products = np.array([[(a[0] * b[1]).sum() for b in halves] for a in halves])
        variance_scales = counts[0] * counts[1] / (counts[0] + counts[1])
        variances = np.array([(np.square(a - b) * variance_scales).sum() for a, b in halves])

        def score_blends(weights: np.ndarray) -> np.ndarray:
            covariance = (weights * fit).sum(axis=1)
            limit_variance = (weights[:, :, None] * weights[:, None, :] * products).sum(axis=(1, 2))
            tree_variance = (weights * variances).sum(axis=1)
            variance = limit_variance + tree_variance / self._tree_count
            slope = np.divide(covariance, variance, out=np.ones(len(weights)), where=variance > 0)
            slope = slope.clip(_MIN_SLOPE, _MAX_SLOPE)
            error = self._total - slope * (2 * covariance - slope * variance)
            # An error below the noise of its own estimate is chance, and could even be negative.
            min_error = slope * slope * tree_variance * (self._noise + 1 / self._tree_count)
            return 1 - np.maximum(error, min_error) / (self._total or 1.0)

        return score_blends


class ScorerObjective:
    """A caller's score of the out-of-bag predictions."""

    def __init__(
        self, targets: Targets, rows: np.ndarray, weights: np.ndarray, scorer: PredictionScorer
    ) -> None:
        self._y_true, self._rows, self._weights = targets.values, rows, weights
        self._scorer = scorer

    def make_blend_scorer(self, members: Sequence[Member]) -> BlendScorer:
        counts = members[0][0].tree_counts[self._rows, None]
        sums = [predictions.sums[level].sum(axis=0)[self._rows] for predictions, level in members]
        means = np.stack(sums) / counts

        def score_blend(weights: np.ndarray) -> float:
            blend = (means * weights[:, None, None]).sum(axis=0)
            return self._scorer(blend, self._y_true, self._weights)

        return lambda weights: np.array([score_blend(row) for row in weights], np.float64)
