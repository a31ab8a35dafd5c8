// Order-preserving conversions between floats and signed integers (ordered bits). The counterpart
// of _runtime/ordered_bits.py. CuPy's compiler options flush float32 subnormals, so float32
// values are handled only as bits.
#include "types.cuh"

constexpr i32 MISSING_32 = 0x7fffffff;
constexpr i64 MISSING_64 = 0x7fffffffffffffffLL;
constexpr i32 INFINITY_32 = 0x7f800000;
constexpr i64 INFINITY_64 = 0x7ff0000000000000LL;

// Returns 2 ** exponent, for the exponents of normal doubles.
__device__ __forceinline__ f64 power_of_two(i32 exponent) {
    return __longlong_as_double((i64)(exponent + 1023) << 52);
}

__device__ __forceinline__ i32 bits_to_ordered(i32 bits) {
    const i32 magnitude = bits & MISSING_32;
    return magnitude > INFINITY_32 ? MISSING_32 : bits < 0 ? -magnitude : magnitude;
}

__device__ __forceinline__ i64 bits_to_ordered(i64 bits) {
    const i64 magnitude = bits & MISSING_64;
    return magnitude > INFINITY_64 ? MISSING_64 : bits < 0 ? -magnitude : magnitude;
}

__device__ __forceinline__ i32 to_ordered(f32 value) {
    return bits_to_ordered(__float_as_int(value));
}
__device__ __forceinline__ i64 to_ordered(f64 value) {
    return bits_to_ordered(__double_as_longlong(value));
}

__device__ __forceinline__ bool is_infinite(i32 ordered) {
    return ordered == INFINITY_32 || ordered == -INFINITY_32;
}

__device__ __forceinline__ bool is_infinite(i64 ordered) {
    return ordered == INFINITY_64 || ordered == -INFINITY_64;
}

// Returns the finite value that has these ordered bits.
__device__ __forceinline__ f64 from_ordered(i32 ordered) {
    const i64 bits = ordered < 0 ? -ordered : ordered;
    const f64 magnitude = bits < (1 << 23) ? (f64)bits * power_of_two(-149)
                                           : __longlong_as_double((bits << 29) + (896LL << 52));
    return ordered < 0 ? -magnitude : magnitude;
}

__device__ __forceinline__ f64 from_ordered(i64 ordered) {
    const f64 magnitude = __longlong_as_double(ordered < 0 ? -ordered : ordered);
    return ordered < 0 ? -magnitude : magnitude;
}

// Returns the ordered bits of the largest float32 that is at most the finite `value`.
__device__ __forceinline__ i32 floor_to_ordered_32(f64 value) {
    const f64 magnitude = fabs(value);
    const i64 truncated = magnitude < power_of_two(-126)
                              ? (i64)(magnitude * power_of_two(149))
                              : (__double_as_longlong(magnitude) - (896LL << 52)) >> 29;
    const i32 toward_zero = (i32)min(truncated, (i64)INFINITY_32 - 1);
    return value < 0 ? -toward_zero - (from_ordered(toward_zero) < magnitude) : toward_zero;
}

// Returns the bits of the nearest float32, with ties to even. A finite value stays finite. A float
// conversion would flush subnormals.
__device__ __forceinline__ u32 round_to_float32_bits(i64 bits) {
    const u32 sign = bits < 0 ? 0x80000000u : 0u;
    const i64 magnitude = bits & MISSING_64;
    if (magnitude >= INFINITY_64) return magnitude > INFINITY_64 ? MISSING_32 : sign | INFINITY_32;
    const i32 exponent = (i32)(magnitude >> 52);
    const bool is_normal = exponent > 896;
    const i64 significand =
        is_normal ? magnitude - (896LL << 52) : (magnitude & ((1LL << 52) - 1)) | 1LL << 52;
    const i32 shift = is_normal ? 29 : min(926 - exponent, 54);
    const i64 rounded = (significand + (1LL << (shift - 1)) - 1 + (significand >> shift & 1)) >> shift;
    return sign | (u32)min(rounded, (i64)INFINITY_32 - 1);
}
