"""Converting mean leaf values to classes and scores. The counterpart of kernels/scores.cu.

This is the CPU backend's stage. The CUDA backend also uses it, for means that are on the host.
libm and CUDA round `exp2` differently, so both backends evaluate the same polynomial.
"""

import math
from collections.abc import Callable

import numpy as np

from gpuforest._runtime.jit import jit_entry_point, jit_inline
from gpuforest._runtime.logarithm import LN_2, log2, power_of_two
from gpuforest._runtime.threads import make_slices, parallel_map
from gpuforest.backends.base import Backend

_ROWS_PER_TASK = 2**17
_MAX_RUNNER_UP_TERM = 1 - 2.0**-50  # rounding must not tie a class with the most probable one
_EXP_SERIES = tuple(1 / math.factorial(power) for power in range(13, -1, -1))


def find_best_class(backend: Backend, fractions: np.ndarray, first: int, stop: int) -> np.ndarray:
    """Return each row's first argmax among columns `first` to `stop` - 1: int32, (n_rows,)."""
    best = np.empty(len(fractions), np.int32)
    _map_row_blocks(
        backend, len(best), lambda rows: _find_best_class(fractions[rows], first, stop, best[rows])
    )
    return best


def take_logarithms(backend: Backend, fractions: np.ndarray) -> None:
    """Replace each fraction by its natural logarithm, in place."""
    _map_row_blocks(backend, len(fractions), lambda rows: _take_logarithms(fractions[rows]))


def calibrate_fractions(
    backend: Backend, fractions: np.ndarray, first: int, stop: int, exponent: float, offset: float
) -> None:
    """Replace each p in columns `first` to `stop` - 1 by (p + offset) ** exponent, normalized."""
    _map_row_blocks(
        backend,
        len(fractions),
        lambda rows: _calibrate_fractions(fractions[rows], first, stop, exponent, offset),
    )


def score_path_lengths(
    backend: Backend, lengths: np.ndarray, average: float, sign: float, offset: float
) -> None:
    """Replace each h by sign * 2 ** (-h / average) - offset. An average of 0 scores 0.5."""
    _map_row_blocks(
        backend,
        len(lengths),
        lambda rows: _score_path_lengths(lengths[rows], average, sign, offset),
    )


def compute_signs(backend: Backend, decisions: np.ndarray) -> np.ndarray:
    """Return -1 for each negative decision, else 1, as int64."""
    return 1 - 2 * (decisions < 0).astype(np.int64)


def _map_row_blocks(backend: Backend, n_rows: int, task: Callable[[slice], None]) -> None:
    if n_rows <= _ROWS_PER_TASK:
        task(slice(None))
    else:
        parallel_map(task, make_slices(n_rows, _ROWS_PER_TASK), backend.n_threads)


@jit_entry_point
def _find_best_class(fractions: np.ndarray, first: int, stop: int, best: np.ndarray) -> None:
    for row in range(len(best)):
        best_column, max_fraction = first, fractions[row, first]
        for column in range(first + 1, stop):
            fraction = fractions[row, column]
            best_column = column if fraction > max_fraction else best_column
            max_fraction = max(max_fraction, fraction)
        best[row] = best_column


@jit_entry_point
def _take_logarithms(fractions: np.ndarray) -> None:
    for row in range(fractions.shape[0]):
        for column in range(fractions.shape[1]):
            fraction = fractions[row, column]
            exponent_shift = 64 if fraction < 2.0**-1000 else 0  # log2 needs a normal double
            logarithm = (log2(fraction * power_of_two(exponent_shift)) - exponent_shift) * LN_2
            fractions[row, column] = logarithm if fraction > 0 else -np.inf


@jit_entry_point
def _calibrate_fractions(
    fractions: np.ndarray, first: int, stop: int, exponent: float, offset: float
) -> None:
    for row in range(len(fractions)):
        max_fraction = fractions[row, first]
        for column in range(first + 1, stop):
            max_fraction = max(max_fraction, fractions[row, column])
        max_logarithm, total = log2(max_fraction + offset), 0.0
        for column in range(first, stop):
            fraction, term = fractions[row, column], 1.0
            if fraction < max_fraction:
                term = exp2_negative(exponent * (max_logarithm - log2(fraction + offset)))
                term = min(term, _MAX_RUNNER_UP_TERM)
            fractions[row, column] = term
            total += term
        for column in range(first, stop):
            fractions[row, column] /= total


@jit_entry_point
def _score_path_lengths(lengths: np.ndarray, average: float, sign: float, offset: float) -> None:
    for row in range(len(lengths)):
        lengths[row] = sign * exp2_negative(lengths[row] / average if average > 0 else 1.0) - offset


@jit_inline
def exp2_negative(exponent: float) -> float:
    """Return 2 ** -exponent, which is exact for an integer `exponent`."""
    exponent = min(max(exponent, 0.0), 1000.0)
    integer_part = int(exponent + 0.5)
    remainder = (integer_part - exponent) * LN_2
    series = 0.0
    for coefficient in _EXP_SERIES:
        series = series * remainder + coefficient
    return series * power_of_two(-integer_part)
