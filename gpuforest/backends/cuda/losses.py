"""Weighted losses of sets of predictions: the host side of kernels/losses.cu."""

import numpy as np

from gpuforest._runtime.arrays import Array
from gpuforest._runtime.transfer import upload
from gpuforest.backends.base import Backend
from gpuforest.backends.constants import PARTIAL_SUMS
from gpuforest.backends.cuda.launch import get_program


def compute_partial_losses(
    backend: Backend, predictions: Array, y_true: Array, weights: Array, n_classes: tuple[int, ...]
) -> Array:
    n_sets, n_rows, value_count = predictions.shape
    n_losses = 1 if n_classes else y_true.shape[1]
    class_start = upload(np.cumsum([0, *n_classes], dtype=np.int32)) if n_classes else None
    sums = backend.xp.empty((n_sets, n_losses, PARTIAL_SUMS), np.float64)
    get_program("losses").launch(
        "add_losses", n_sets * n_losses, PARTIAL_SUMS,
        predictions, y_true, weights, class_start, n_rows, value_count, y_true.shape[1], sums,
    )  # fmt: skip
    return sums
