"""Float64 arithmetic on per-row arrays, with the same bits on the host and on a GPU.

Each function computes where its first argument is, which must be the host or the current GPU. The
counterpart of kernels/arithmetic.cu.
"""

from collections.abc import Callable

import numpy as np

from gpuforest._runtime.arrays import Array, get_array_module, is_on_device, to_host


def _make_operation(ufunc: np.ufunc) -> Callable[..., Array]:
    def apply_operation(left: Array, right: Array, out: Array | None = None) -> Array:
        """`left` is 1-D or 2-D. `right` is a scalar, or an array that broadcasts to `left`."""
        if not is_on_device(left):
            return ufunc(left, right, out=out)
        from gpuforest.backends.cuda import arithmetic

        return arithmetic.apply_operation(ufunc.__name__, left, right, out)

    return apply_operation


add, subtract, multiply, divide = map(
    _make_operation, (np.add, np.subtract, np.multiply, np.divide)
)


def round_to_even(values: Array) -> Array:
    """Return the nearest integers, as floats."""
    if not is_on_device(values):
        return np.rint(values)
    from gpuforest.backends.cuda import arithmetic

    return arithmetic.apply_operation("rint", values, 0.0)


def sum_rows(values: Array) -> Array:
    """Return the sum over axis 0 on the host. It is pairwise, in one order on every device."""
    count, sums = len(values), values.copy()
    if not count:
        return np.zeros(values.shape[1:])[()]
    while count > 1:
        pair_count = count // 2
        count -= pair_count
        first_terms = sums[:pair_count]
        add(first_terms, sums[count : count + pair_count], first_terms)
    return to_host(sums[:1]).copy()[0]


def sum_by_class(labels: Array, weights: Array | None, class_count: int) -> np.ndarray:
    """Return `np.bincount(labels, weights, class_count)` on the host. It adds rows in order."""
    if weights is None:
        return to_host(get_array_module(labels).bincount(labels, minlength=class_count))
    if not is_on_device(labels):
        return np.bincount(labels, weights, class_count)
    from gpuforest.backends.cuda import arithmetic

    return arithmetic.sum_in_order(weights, labels, class_count)


def compute_mean(values: Array, weights: Array | None = None) -> np.ndarray:
    """Return the mean of (rows, columns) `values` on the host. It is exact for a constant."""
    origin = to_host(values[0])
    offsets = subtract(values, origin)
    if weights is None:
        return origin + sum_rows(offsets) / len(values)
    return origin + sum_rows(multiply(offsets, divide(weights, sum_rows(weights))[:, None]))


def compute_median(values: Array) -> float:
    """Return the median of 1-D `values`."""
    if is_on_device(values):
        count = len(values)
        values = to_host(get_array_module(values).sort(values)[(count - 1) // 2 : count // 2 + 1])
    return float(np.median(values))
