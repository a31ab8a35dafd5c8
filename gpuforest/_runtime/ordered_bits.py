"""Order-preserving integers of floats. The counterpart of kernels/ordered_bits.cuh.

A float's *ordered bits* are its magnitude bits, negated if it is negative, so -0.0 and 0.0 both map
to 0. NaN maps to the largest signed integer of the float's width.
"""

import numpy as np

from gpuforest._runtime.jit import bits_to_float, float_to_bits, jit_inline

MISSING_32 = 2**31 - 1
MISSING_64 = 2**63 - 1
INFINITY_32 = 0x7F80_0000
INFINITY_64 = 0x7FF0_0000_0000_0000


@jit_inline
def to_ordered_32(value: float) -> np.int32:
    bits = float_to_bits(np.float32(value))
    magnitude = bits & MISSING_32
    signed = -magnitude if bits < 0 else magnitude
    return np.int32(MISSING_32 if magnitude > INFINITY_32 else signed)


@jit_inline
def to_ordered_64(value: float) -> int:
    bits = float_to_bits(np.float64(value))
    magnitude = bits & MISSING_64
    signed = -magnitude if bits < 0 else magnitude
    return MISSING_64 if magnitude > INFINITY_64 else signed


@jit_inline
def from_ordered_32(ordered: int) -> float:
    return np.float64(bits_to_float(np.int32(abs(ordered) | ordered >> 31 << 31)))


@jit_inline
def from_ordered_64(ordered: int) -> float:
    return bits_to_float(np.int64(abs(ordered) | ordered >> 63 << 63))


@jit_inline
def floor_to_ordered_32(value: float) -> np.int32:
    """Return the ordered bits of the largest float32 that is at most the finite `value`."""
    return np.int32(to_ordered_32(value) - (np.float64(np.float32(value)) > value))
