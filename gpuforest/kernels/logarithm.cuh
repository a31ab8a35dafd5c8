// Logarithms built from correctly rounded operations. The counterpart of _runtime/logarithm.py.
#include "ordered_bits.cuh"

constexpr f64 LN_2 = 0.6931471805599453;

// Returns the smallest e with value < 2 ** e, at least -900 so that derived scales are finite.
__device__ __forceinline__ i32 exponent_above(f64 value) {
    return max((i32)(__double_as_longlong(value) >> 52) - 1022, -900);
}

// Returns log2 of a positive normal double, from the atanh series of a mantissa near 1.
__device__ __forceinline__ f64 portable_log2(f64 value) {
    constexpr i64 SQRT_HALF_BITS = 0x3fe6a09e667f3bcdLL;
    const i64 bits = __double_as_longlong(value);
    const i64 exponent = (bits - SQRT_HALF_BITS) >> 52;
    const f64 mantissa = __longlong_as_double(bits - exponent * (1LL << 52));
    const f64 ratio = (mantissa - 1.0) / (mantissa + 1.0);
    f64 series = 0.0;
#pragma unroll
    for (i32 odd = 21; odd > 0; odd -= 2) series = series * (ratio * ratio) + 1.0 / odd;
    return (f64)exponent + ratio * series * (2.0 / LN_2);
}
