"""Thresholds that route a float64 value and its float32 rounding to the same child.

Such a threshold is *aligned*: it is the largest float64 that rounds to some float32. The
counterpart of kernels/thresholds.cuh.
"""

from gpuforest._runtime import ordered_bits
from gpuforest._runtime.jit import jit_inline

_MAX_ALIGNED = 3.4e38  # the next few float32 values are still finite
_FLOAT32_INTEGER_LIMIT = 2.0**24
_MIN_RELATIVE_RANGE = 2.0**-17  # 64 to 128 float32 steps


@jit_inline
def _get_rounding_boundary(ordered: int) -> float:
    """Return the largest float64 that rounds (ties to even) to the float32 with these bits."""
    tie = (ordered_bits.from_ordered_32(ordered) + ordered_bits.from_ordered_32(ordered + 1)) * 0.5
    return ordered_bits.from_ordered_64(ordered_bits.to_ordered_64(tie) - (ordered & 1))


@jit_inline
def align_threshold(threshold: float, low: float, high: float) -> float:
    """Return an aligned value in [low, high) next to `threshold`, or else `threshold`."""
    if abs(threshold) > _MAX_ALIGNED:
        return threshold
    ordered = int(ordered_bits.to_ordered_32(threshold))
    aligned = _get_rounding_boundary(ordered)
    if aligned >= high:
        aligned = _get_rounding_boundary(ordered - 1)
    return aligned if aligned >= low else threshold


@jit_inline
def is_random_threshold_aligned(threshold: float, low: float, high: float) -> bool:
    """Return whether a random threshold in [low, high) goes through `align_threshold`.

    A narrow range of large values, such as Unix times, contains too few aligned values for the
    threshold to stay uniform.
    """
    magnitude = abs(threshold)
    is_narrow = magnitude > _FLOAT32_INTEGER_LIMIT and high - low < magnitude * _MIN_RELATIVE_RANGE
    return magnitude <= _MAX_ALIGNED and not is_narrow
