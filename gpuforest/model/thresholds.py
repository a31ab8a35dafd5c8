"""Alignment of float64 thresholds to float32 rounding. See also backends/cpu/thresholds.py."""

import numpy as np

from gpuforest.model.forest import ALL_PRESENT_LEFT


def floor_to_float32(threshold: np.ndarray) -> np.ndarray:
    """Return the largest float32 that is at most `threshold`."""
    with np.errstate(over="ignore"):
        nearest = threshold.astype(np.float32)
        return np.where(nearest > threshold, np.nextafter(nearest, np.float32(-np.inf)), nearest)


def align_to_float32(threshold: np.ndarray) -> np.ndarray:
    """Return the largest float64 that is at most `threshold` once it is rounded to float32."""
    lower = floor_to_float32(threshold)
    with np.errstate(over="ignore"):
        midpoint = (lower.astype(np.float64) + np.nextafter(lower, np.float32(np.inf))) / 2
        aligned = np.where(
            midpoint.astype(np.float32) > lower, np.nextafter(midpoint, -np.inf), midpoint
        )
    return np.nan_to_num(aligned, nan=-ALL_PRESENT_LEFT, posinf=ALL_PRESENT_LEFT)


def is_aligned(threshold: np.ndarray) -> np.ndarray:
    """Return whether `x <= threshold` equals `float32(x) <= threshold` for every float64 x."""
    return align_to_float32(threshold) == threshold
