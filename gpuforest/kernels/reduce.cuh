// Integer reductions across a warp. All lanes must call them, and all receive the result.
#include "types.cuh"

struct Min {
    template <class T> __device__ T operator()(T a, T b) const { return b < a ? b : a; }
};
struct Max {
    template <class T> __device__ T operator()(T a, T b) const { return b > a ? b : a; }
};
struct Sum {
    template <class T> __device__ T operator()(T a, T b) const { return a + b; }
};

template <class T, class Operation>
__device__ __forceinline__ T warp_reduce(T value, Operation operation) {
#pragma unroll
    for (i32 distance = WARP / 2; distance > 0; distance /= 2) {
        value = operation(value, __shfl_xor_sync(ALL_LANES, value, distance));
    }
    return value;
}

#if __CUDA_ARCH__ >= 800  // one instruction instead of ten
__device__ __forceinline__ i32 warp_reduce(i32 value, Min) {
    return __reduce_min_sync(ALL_LANES, value);
}
__device__ __forceinline__ i32 warp_reduce(i32 value, Max) {
    return __reduce_max_sync(ALL_LANES, value);
}
__device__ __forceinline__ i32 warp_reduce(i32 value, Sum) {
    return __reduce_add_sync(ALL_LANES, value);
}
// The high words decide, and then the low words of the lanes that tie in them.
template <class Operation>
__device__ __forceinline__ i64 reduce_by_words(i64 value, Operation operation, i32 neutral) {
    constexpr u32 SIGN = 0x80000000u;
    const i32 high = warp_reduce((i32)(value >> 32), operation);
    const i32 low = high == (i32)(value >> 32) ? (i32)((u32)value ^ SIGN) : neutral;
    return (i64)((u64)(u32)high << 32 | ((u32)warp_reduce(low, operation) ^ SIGN));
}
__device__ __forceinline__ i64 warp_reduce(i64 value, Min) {
    return reduce_by_words(value, Min(), 0x7fffffff);
}
__device__ __forceinline__ i64 warp_reduce(i64 value, Max) {
    return reduce_by_words(value, Max(), -0x7fffffff - 1);
}
#endif

// Returns the sum over this lane and all lower lanes.
template <class T> __device__ __forceinline__ T warp_inclusive_scan(T value) {
#pragma unroll
    for (i32 distance = 1; distance < WARP; distance *= 2) {
        const T lower_sum = __shfl_up_sync(ALL_LANES, value, distance);
        if (lane_index() >= distance) value += lower_sum;
    }
    return value;
}

__device__ __forceinline__ u32 lower_lane_mask() { return (1u << lane_index()) - 1; }
