// Fixed-width integer types, since NVRTC has no <stdint.h>, and thread index helpers.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef float f32;
typedef double f64;

constexpr i32 WARP = 32;
constexpr u32 ALL_LANES = 0xffffffffu;
// The compiler takes more registers for these cards, so some launch bounds are lower there.
constexpr bool IS_BLACKWELL = __CUDA_ARCH__ >= 1000;

extern __shared__ u64 dynamic_shared[];

__device__ __forceinline__ i32 lane_index() { return threadIdx.x % WARP; }
__device__ __forceinline__ i32 warp_index() { return threadIdx.x / WARP; }
__device__ __forceinline__ i32 warps_per_block() { return blockDim.x / WARP; }
__device__ __forceinline__ i64 global_thread_index() {
    return (i64)blockIdx.x * blockDim.x + threadIdx.x;
}

// Equals Python's int.bit_length for a non-negative value.
__device__ __forceinline__ i32 bit_length(i64 value) { return 64 - __clzll(value); }
