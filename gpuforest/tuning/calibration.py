"""Fitting and applying a `ProbabilityCalibration`."""

from itertools import accumulate, pairwise

import numpy as np

from gpuforest._runtime.arrays import Array
from gpuforest._runtime.jit import jit_entry_point
from gpuforest._runtime.logarithm import LN_2, log2
from gpuforest.backends import Backend, select_backend
from gpuforest.backends.host_scores import exp2_negative
from gpuforest.model.tuning import MAX_EXPONENT, MIN_EXPONENT, MIN_OFFSET, ProbabilityCalibration

MAX_CALIBRATION_VALUES = 2**18  # rows times classes
_OFFSETS = tuple(0.25 / 4**power for power in range(8))  # from 0.25 to 1.5e-5
_MAX_NEWTON_STEPS = 12
_EXPONENT_TOLERANCE = 0.02  # relative


def apply_calibration(
    backend: Backend,
    calibration: ProbabilityCalibration,
    n_classes: tuple[int, ...],
    fractions: Array,
) -> None:
    """Replace the mean class fractions, (rows, value_count), by probabilities, in place."""
    for output, (first, stop) in enumerate(pairwise(accumulate(n_classes, initial=0))):
        exponent, offset = float(calibration.exponents[output]), float(calibration.offsets[output])
        backend.scores_stage.calibrate_fractions(backend, fractions, first, stop, exponent, offset)


def calibrate_on_host(
    calibration: ProbabilityCalibration, n_classes: tuple[int, ...], fractions: np.ndarray
) -> np.ndarray:
    """Return the probabilities for host `fractions`, (rows, value_count)."""
    probabilities = fractions.copy()
    apply_calibration(select_backend("cpu", 1), calibration, n_classes, probabilities)
    return probabilities


def make_identity_calibration(output_count: int) -> ProbabilityCalibration:
    """Return the calibration that only keeps probabilities above 0."""
    return ProbabilityCalibration(
        exponents=np.ones(output_count), offsets=np.full(output_count, MIN_OFFSET)
    )


def fit_calibration(
    fractions: np.ndarray, labels: np.ndarray, weights: np.ndarray, n_classes: tuple[int, ...]
) -> ProbabilityCalibration:
    """Minimize the log loss of `fractions`, (rows, value_count), for `labels`, (rows, outputs)."""
    exponents, offsets = np.empty((2, len(n_classes)))
    for output, (first, stop) in enumerate(pairwise(accumulate(n_classes, initial=0))):
        exponents[output], offsets[output] = _fit_output(
            np.ascontiguousarray(fractions[:, first:stop]),
            np.ascontiguousarray(labels[:, output]),
            weights / weights.sum(),
        )
    return ProbabilityCalibration(exponents=exponents, offsets=offsets)


def _fit_output(
    fractions: np.ndarray, labels: np.ndarray, weights: np.ndarray
) -> tuple[float, float]:
    """Return the exponent and the offset. The offset decreases until the loss increases."""
    # As in Platt scaling, smoothed labels keep the exponent finite if no row is misclassified.
    smoothing = 1 / (1 / (weights * weights).sum() + 2)
    logarithms = np.empty_like(fractions)
    best_loss, best, exponent = np.inf, (1.0, MIN_OFFSET), 2.0
    for offset in _OFFSETS:
        _compute_log_ratios(fractions, offset, logarithms)
        for _ in range(_MAX_NEWTON_STEPS):  # the loss is convex in the exponent
            loss, slope, curvature = _compute_loss(logarithms, labels, weights, smoothing, exponent)
            step = -slope / curvature if curvature > 0 else 0.0
            updated = max(exponent + step, exponent / 2, MIN_EXPONENT)
            updated = min(updated, exponent * 2, MAX_EXPONENT)
            step, exponent = updated - exponent, updated
            loss += step * (slope + step * curvature / 2)
            if abs(step) <= _EXPONENT_TOLERANCE * exponent:
                break
        if loss >= best_loss:
            break
        best_loss, best = loss, (exponent, offset)
    return best


@jit_entry_point
def _compute_log_ratios(fractions: np.ndarray, offset: float, logarithms: np.ndarray) -> None:
    """Write log2((row maximum + offset) / (fraction + offset)), which is at least 0."""
    log_offset = log2(offset)
    for row in range(fractions.shape[0]):
        max_logarithm = log_offset
        for column in range(fractions.shape[1]):
            fraction = fractions[row, column]
            logarithms[row, column] = log2(fraction + offset) if fraction > 0 else log_offset
            max_logarithm = max(max_logarithm, logarithms[row, column])
        for column in range(fractions.shape[1]):
            logarithms[row, column] = max_logarithm - logarithms[row, column]


@jit_entry_point
def _compute_loss(
    logarithms: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray,
    smoothing: float,
    exponent: float,
) -> tuple[float, float, float]:
    """Return the log loss in bits, and its first two derivatives with respect to `exponent`."""
    loss = slope = curvature = 0.0
    for row in range(logarithms.shape[0]):
        total = first_moment = second_moment = row_sum = 0.0
        previous, term = 0.0, 1.0
        for column in range(logarithms.shape[1]):
            logarithm = logarithms[row, column]
            if logarithm != previous:  # among many classes, most fractions are 0
                previous, term = logarithm, exp2_negative(exponent * logarithm)
            total += term
            first_moment += term * logarithm
            second_moment += term * logarithm * logarithm
            row_sum += logarithm
        observed = logarithms[row, labels[row]]
        observed += smoothing * (row_sum / logarithms.shape[1] - observed)
        mean = first_moment / total
        loss += weights[row] * (exponent * observed + log2(total))
        slope += weights[row] * (observed - mean)
        curvature += weights[row] * (second_moment / total - mean * mean) * LN_2
    return loss, slope, curvature
