"""Powers and logarithms from correctly rounded operations.

libm and CUDA round `log` differently, so no result may depend on either. The counterpart of
kernels/logarithm.cuh.
"""

import numpy as np

from gpuforest._runtime.jit import bits_to_float, float_to_bits, jit_inline, jit_inner

LN_2 = 0.6931471805599453
_SQRT_HALF_BITS = 0x3FE6_A09E_667F_3BCD


@jit_inline
def power_of_two(exponent: int) -> float:
    return bits_to_float(np.int64(exponent + 1023) << 52)


@jit_inline
def exponent_above(value: float) -> int:
    """Return the smallest e with `value` < 2**e, but at least -900, so that scales are finite."""
    return max((float_to_bits(value) >> 52) - 1022, -900)


@jit_inner
def log2(value: float) -> float:
    """Return log2 of a positive normal double, by the series of atanh on a mantissa near 1."""
    exponent = (float_to_bits(value) - _SQRT_HALF_BITS) >> 52
    mantissa = bits_to_float(float_to_bits(value) - (exponent << 52))
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    series = 0.0
    for denominator in range(21, 0, -2):
        series = series * (ratio * ratio) + 1.0 / denominator
    return exponent + ratio * series * (2.0 / LN_2)
