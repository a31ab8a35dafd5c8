"""Float64 arithmetic on device arrays: the host side of kernels/arithmetic.cu."""

import numpy as np

from gpuforest._runtime.arrays import Array, get_array_module, to_host
from gpuforest.backends.cuda.launch import get_program
from gpuforest.backends.cuda.launch_config import TILE_THREADS, count_blocks

_OPERATIONS = ("add", "subtract", "multiply", "divide", "rint")  # mirrored in the kernel


def apply_operation(name: str, left: Array, right: Array, out: Array | None = None) -> Array:
    """Apply the NumPy ufunc `name`. `out` is C-contiguous, and may be `left`."""
    cp = get_array_module(left)
    left, scalar, repeat_count = cp.ascontiguousarray(left), 0.0, 1
    if shape := getattr(right, "shape", ()):
        if shape not in (left.shape, left.shape[1:], (len(left), 1)[: left.ndim]):
            raise ValueError(f"Cannot broadcast shape {shape} to {left.shape}.")
        if shape[1:] == (1,):
            repeat_count = left.shape[1]
        right = cp.ascontiguousarray(cp.asarray(right, np.float64))
    else:
        right, scalar = None, float(right)
    out = cp.empty(left.shape, np.float64) if out is None else out
    get_program("arithmetic").launch(
        "apply_operation", count_blocks(left.size), TILE_THREADS,
        _OPERATIONS.index(name), left.size, left,
        right, 1 if right is None else right.size, repeat_count, scalar, out,
    )  # fmt: skip
    return out


def sum_in_order(values: Array, labels: Array | None = None, class_count: int = 1) -> np.ndarray:
    """Return each class's sum of `values` on the host. Without `labels`, all rows have class 0."""
    cp = get_array_module(values)
    totals = cp.empty(class_count, np.float64)
    labels = None if labels is None else cp.ascontiguousarray(labels, np.int32)
    get_program("arithmetic").launch(
        "sum_in_order", count_blocks(class_count), TILE_THREADS,
        cp.ascontiguousarray(values), labels, len(values), class_count, totals,
    )  # fmt: skip
    return to_host(totals)
