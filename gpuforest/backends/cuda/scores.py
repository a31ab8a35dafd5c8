"""Conversion of mean leaf values to classes and scores: the host side of kernels/scores.cu.

Values that were streamed to the host are converted there, with bit-identical results.
"""

from typing import Any

import numpy as np

from gpuforest._runtime.arrays import Array, ceil_div, is_on_device
from gpuforest.backends import host_scores
from gpuforest.backends.base import Backend
from gpuforest.backends.cuda.launch import get_program

_THREADS = 256


def find_best_class(backend: Backend, fractions: Array, first: int, stop: int) -> Array:
    if not is_on_device(fractions):
        return host_scores.find_best_class(backend, fractions, first, stop)
    best = backend.xp.empty(len(fractions), np.int32)
    _launch_elementwise(
        "find_best_class", len(best), fractions, fractions.shape[1], first, stop, best
    )
    return best


def take_logarithms(backend: Backend, fractions: Array) -> None:
    if is_on_device(fractions):
        _launch_elementwise("take_logarithms", fractions.size, fractions)
    else:
        host_scores.take_logarithms(backend, fractions)


def calibrate_fractions(
    backend: Backend, fractions: Array, first: int, stop: int, exponent: float, offset: float
) -> None:
    if is_on_device(fractions):
        _launch_elementwise(
            "calibrate_fractions", len(fractions),
            fractions, fractions.shape[1], first, stop, exponent, offset,
        )  # fmt: skip
    else:
        host_scores.calibrate_fractions(backend, fractions, first, stop, exponent, offset)


def score_path_lengths(
    backend: Backend, lengths: Array, average: float, sign: float, offset: float
) -> None:
    if is_on_device(lengths):
        _launch_elementwise("score_path_lengths", len(lengths), lengths, average, sign, offset)
    else:
        host_scores.score_path_lengths(backend, lengths, average, sign, offset)


def compute_signs(backend: Backend, decisions: Array) -> Array:
    if not is_on_device(decisions):
        return host_scores.compute_signs(backend, decisions)
    labels = backend.xp.empty(len(decisions), np.int64)
    _launch_elementwise("compute_signs", len(labels), decisions, labels)
    return labels


def _launch_elementwise(kernel: str, count: int, *args: Any) -> None:
    get_program("scores").launch(kernel, ceil_div(count, _THREADS), _THREADS, count, *args)
