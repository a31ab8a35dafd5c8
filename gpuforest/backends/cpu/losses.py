"""Weighted losses of sets of predictions. The counterpart of kernels/losses.cu."""

import numpy as np

from gpuforest._runtime.jit import advance, get_pointer, jit_entry_point
from gpuforest._runtime.threads import make_slices, parallel_map
from gpuforest.backends.base import Backend
from gpuforest.backends.constants import PARTIAL_SUMS

ROWS_PER_TASK = 1 << 18


def compute_partial_losses(
    backend: Backend,
    predictions: np.ndarray,
    y_true: np.ndarray,
    weights: np.ndarray,
    n_classes: tuple[int, ...],
) -> np.ndarray:
    """Return weighted partial sums of the losses, of shape (n_sets, n_losses, PARTIAL_SUMS)."""
    class_start = np.cumsum([0, *n_classes])
    sums = np.zeros((len(predictions), 1 if n_classes else y_true.shape[1], PARTIAL_SUMS))
    parallel_map(
        lambda sets: _add_losses(predictions[sets], y_true, weights, class_start, sums[sets]),
        make_slices(len(predictions), max(1, ROWS_PER_TASK // len(y_true))),
        backend.n_threads,
    )
    return sums


@jit_entry_point
def _add_losses(
    predictions: np.ndarray,
    y_true: np.ndarray,
    weights: np.ndarray,
    class_start: np.ndarray,
    sums: np.ndarray,
) -> None:
    n_sets, n_rows, value_count = predictions.shape
    n_outputs, starts = y_true.shape[1], get_pointer(class_start)
    for set_index in range(n_sets):
        partial = advance(get_pointer(sums), set_index * sums.shape[1] * PARTIAL_SUMS)
        for row in range(n_rows):
            predicted = advance(get_pointer(predictions), (set_index * n_rows + row) * value_count)
            expected = advance(get_pointer(y_true), row * n_outputs)
            weight = get_pointer(weights)[row]
            if len(class_start) == 1:
                for output in range(n_outputs):
                    error = predicted[output] - expected[output]
                    partial[output * PARTIAL_SUMS + row % PARTIAL_SUMS] += weight * (error * error)
                continue
            is_misclassified = False
            for output in range(n_outputs):
                best = starts[output]
                for column in range(best + 1, starts[output + 1]):
                    best = column if predicted[column] > predicted[best] else best
                is_misclassified |= best - starts[output] != expected[output]
            partial[row % PARTIAL_SUMS] += weight * is_misclassified
