// The subset of CUDA C++ that the kernels use, for g++. Like NVRTC, it has no standard headers,
// and only the overloads that CUDA has.
#pragma once
#include "interface.h"

#define __CUDA_ARCH__ 800  // so that the kernels' branches for newer GPUs run too
#define __global__
#define __device__
#define __host__
#define __constant__
#define __forceinline__ inline __attribute__((always_inline))
#define __noinline__ __attribute__((noinline))
#define __align__(bytes) __attribute__((aligned(bytes)))
// g++ would keep restricted data in registers across a barrier.
#define __restrict__

#define threadIdx (emu::Index{emu_thread(), 0, 0})
#define blockIdx (emu::Index{emu_block(), 0, 0})
#define blockDim (emu::Index{emu_threads(), 1, 1})
#define gridDim (emu::Index{emu_blocks(), 1, 1})
constexpr int warpSize = 32;

using size_t = unsigned long;

struct __align__(8) uint2 { unsigned x, y; };
struct __align__(16) uint4 { unsigned x, y, z, w; };
__forceinline__ uint2 make_uint2(unsigned x, unsigned y) { return {x, y}; }
__forceinline__ uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) {
    return {x, y, z, w};
}

extern "C" __attribute__((visibility("hidden"))) const char __ehdr_start[], _end[];

namespace emu {

template <class T> __forceinline__ Bits to_bits(T value) {
    if constexpr (sizeof(T) == 8) return __builtin_bit_cast(Bits, value);
    else if constexpr (sizeof(T) == 4) return __builtin_bit_cast(unsigned, value);
    else return value;
}

template <class T> __forceinline__ T from_bits(Bits bits) {
    if constexpr (sizeof(T) == 8) return __builtin_bit_cast(T, bits);
    else if constexpr (sizeof(T) == 4) return __builtin_bit_cast(T, unsigned(bits));
    else return T(bits);
}

template <class T> T argument(unsigned position) {
    alignas(T) char bytes[sizeof(T)];
    emu_read_argument(position, bytes, sizeof(T));
    return *reinterpret_cast<T*>(bytes);
}

template <unsigned... position> struct Positions {};

template <class... Parameter, unsigned... position>
void call(void (*kernel)(Parameter...), Positions<position...>) {
    kernel(argument<Parameter>(position)...);
}

template <class... Parameter> void call(void (*kernel)(Parameter...)) {
    emu_expect_arguments(sizeof...(Parameter));
    call(kernel, Positions<__integer_pack(unsigned(sizeof...(Parameter)))...>{});
}

template <auto kernel> void get_info(Kernel* out, unsigned max_threads = 1024, unsigned = 0)
    __attribute__((no_sanitize("thread")));
template <auto kernel> void get_info(Kernel* out, unsigned max_threads, unsigned) {
    *out = {[] { call(kernel); }, __ehdr_start, _end, max_threads};
}

}  // namespace emu

// Barriers and collectives are identified by line: the compiler may duplicate or merge calls.
#define EMU_LINE int line = __builtin_LINE()

__forceinline__ void __syncthreads(EMU_LINE) { emu_barrier(false, line); }
__forceinline__ int __syncthreads_count(int vote, EMU_LINE) {
    return emu_barrier(vote, line);
}
__forceinline__ int __syncthreads_or(int vote, EMU_LINE) {
    return emu_barrier(vote, line) != 0;
}
__forceinline__ int __syncthreads_and(int vote, EMU_LINE) {
    return emu_barrier(!vote, line) == 0;
}
__forceinline__ void __threadfence() {}
__forceinline__ void __threadfence_block() {}

__forceinline__ void __syncwarp(unsigned mask = ~0u) {
    emu_collective(emu::SYNC_WARP, mask, 0, 0, 32, 0);
}
__forceinline__ unsigned __ballot_sync(unsigned mask, int vote, EMU_LINE) {
    return emu_collective(emu::BALLOT, mask, vote != 0, 0, 32, line);
}
__forceinline__ int __any_sync(unsigned mask, int vote, EMU_LINE) {
    return emu_collective(emu::ANY, mask, vote != 0, 0, 32, line);
}
__forceinline__ int __all_sync(unsigned mask, int vote, EMU_LINE) {
    return emu_collective(emu::ALL, mask, vote != 0, 0, 32, line);
}

#define EMU_SHUFFLE(T, name, kind)                                                               \
    __forceinline__ T name(unsigned mask, T value, unsigned operand, int width = 32, EMU_LINE) { \
        return emu::from_bits<T>(                                                                \
            emu_collective(emu::kind, mask, emu::to_bits(value), operand, width, line));         \
    }
#define EMU_EXCHANGES(T)                                                                         \
    EMU_SHUFFLE(T, __shfl_sync, SHUFFLE)                                                         \
    EMU_SHUFFLE(T, __shfl_up_sync, SHUFFLE_UP)                                                   \
    EMU_SHUFFLE(T, __shfl_down_sync, SHUFFLE_DOWN)                                               \
    EMU_SHUFFLE(T, __shfl_xor_sync, SHUFFLE_XOR)                                                 \
    __forceinline__ unsigned __match_any_sync(unsigned mask, T value, EMU_LINE) {                \
        return emu_collective(emu::MATCH_ANY, mask, emu::to_bits(value), 0, 32, line);           \
    }
EMU_EXCHANGES(int)
EMU_EXCHANGES(unsigned)
EMU_EXCHANGES(long long)
EMU_EXCHANGES(unsigned long long)
EMU_EXCHANGES(float)
EMU_EXCHANGES(double)

// Full warps only: if a lane is missing, the shuffle reports a wrong mask.
#define EMU_REDUCE(name, combined)                                                               \
    __forceinline__ int name(unsigned mask, int value, EMU_LINE) {                               \
        for (unsigned distance = 16; distance; distance /= 2) {                                  \
            const int other = __shfl_xor_sync(mask, value, distance, 32, line);                  \
            value = combined;                                                                    \
        }                                                                                        \
        return value;                                                                            \
    }
EMU_REDUCE(__reduce_min_sync, other < value ? other : value)
EMU_REDUCE(__reduce_max_sync, other > value ? other : value)
EMU_REDUCE(__reduce_add_sync, value + other)

#define EMU_ATOMIC(T, name, needs_old_value, update)                                             \
    __forceinline__ T name(T* address, T value) {                                                \
        [[maybe_unused]] const T old =                                                           \
            emu::from_bits<T>(emu_begin_atomic(address, sizeof(T), needs_old_value));            \
        emu_end_atomic(address, sizeof(T), update);                                              \
        return old;                                                                              \
    }
#define EMU_COMPARE_AND_SWAP(T)                                                                  \
    __forceinline__ T atomicCAS(T* address, T expected, T value) {                               \
        const T old = emu_begin_atomic(address, sizeof(T), true);                                \
        emu_end_atomic(address, sizeof(T), old == expected ? value : old);                       \
        return old;                                                                              \
    }
#define EMU_ORDERING_AND_BIT_ATOMICS(T)                                                          \
    EMU_ATOMIC(T, atomicMin, true, value < old ? value : old)                                    \
    EMU_ATOMIC(T, atomicMax, true, value > old ? value : old)                                    \
    EMU_ATOMIC(T, atomicAnd, true, old & value)                                                  \
    EMU_ATOMIC(T, atomicOr, true, old | value)                                                   \
    EMU_ATOMIC(T, atomicXor, true, old ^ value)
#define EMU_INTEGER_ATOMICS(T)                                                                   \
    EMU_ATOMIC(T, atomicAdd, true, emu::Bits(old) + emu::Bits(value))                            \
    EMU_ATOMIC(T, atomicExch, false, value)                                                      \
    EMU_ORDERING_AND_BIT_ATOMICS(T)                                                              \
    EMU_COMPARE_AND_SWAP(T)
EMU_INTEGER_ATOMICS(int)
EMU_INTEGER_ATOMICS(unsigned)
EMU_INTEGER_ATOMICS(unsigned long long)
EMU_ORDERING_AND_BIT_ATOMICS(long long)
EMU_COMPARE_AND_SWAP(unsigned short)
EMU_ATOMIC(int, atomicSub, true, emu::Bits(old) - emu::Bits(value))
EMU_ATOMIC(unsigned, atomicSub, true, old - value)
EMU_ATOMIC(float, atomicExch, false, emu::to_bits(value))
EMU_ATOMIC(float, atomicAdd, true, emu::to_bits(old + value))
EMU_ATOMIC(double, atomicAdd, true, emu::to_bits(old + value))

template <class T> __forceinline__ T __ldg(const T* address) { return *address; }

__forceinline__ int __popc(unsigned x) { return __builtin_popcount(x); }
__forceinline__ int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
__forceinline__ int __clz(int x) { return x ? __builtin_clz(x) : 32; }
__forceinline__ int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
__forceinline__ int __ffs(int x) { return __builtin_ffs(x); }
__forceinline__ int __ffsll(long long x) { return __builtin_ffsll(x); }
__forceinline__ unsigned __brev(unsigned x) {
    x = (x & 0x55555555u) << 1 | (x >> 1 & 0x55555555u);
    x = (x & 0x33333333u) << 2 | (x >> 2 & 0x33333333u);
    return __builtin_bswap32((x & 0x0f0f0f0fu) << 4 | (x >> 4 & 0x0f0f0f0fu));
}
__forceinline__ unsigned __umulhi(unsigned a, unsigned b) { return emu::Bits(a) * b >> 32; }
__forceinline__ unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
    return static_cast<unsigned __int128>(a) * b >> 64;
}

// If one operand is NaN, CUDA's min and max return the other.
#define EMU_MIN_MAX(Result, A, B)                                                                \
    __forceinline__ Result min(A a, B b) { return a < b || b != b ? a : b; }                     \
    __forceinline__ Result max(A a, B b) { return a > b || b != b ? a : b; }
#define EMU_MIN_MAX_PAIR(Promoted, Other)                                                        \
    EMU_MIN_MAX(Promoted, Promoted, Promoted)                                                    \
    EMU_MIN_MAX(Other, Other, Other)                                                             \
    EMU_MIN_MAX(Promoted, Promoted, Other)                                                       \
    EMU_MIN_MAX(Promoted, Other, Promoted)
EMU_MIN_MAX_PAIR(unsigned, int)
EMU_MIN_MAX_PAIR(unsigned long, long)
EMU_MIN_MAX_PAIR(unsigned long long, long long)
EMU_MIN_MAX_PAIR(double, float)

// Only functions that are exact or correctly rounded: the others differ from the CPU's.
#define EMU_EXACT_FUNCTION(name)                                                                 \
    __forceinline__ double name(double x) { return __builtin_##name(x); }                        \
    __forceinline__ float name(float x) { return __builtin_##name##f(x); }                       \
    __forceinline__ float name##f(float x) { return __builtin_##name##f(x); }
EMU_EXACT_FUNCTION(fabs)
EMU_EXACT_FUNCTION(floor)
EMU_EXACT_FUNCTION(ceil)
EMU_EXACT_FUNCTION(trunc)
EMU_EXACT_FUNCTION(rint)
EMU_EXACT_FUNCTION(sqrt)
__forceinline__ double fmin(double a, double b) { return min(a, b); }
__forceinline__ double fmax(double a, double b) { return max(a, b); }
__forceinline__ bool isnan(double x) { return x != x; }
__forceinline__ bool isinf(double x) { return __builtin_isinf(x); }
__forceinline__ bool isfinite(double x) { return __builtin_isfinite(x); }
__forceinline__ int abs(int x) { return x < 0 ? -x : x; }
__forceinline__ long long abs(long long x) { return x < 0 ? -x : x; }

#define EMU_BIT_CAST(To, name, From) \
    __forceinline__ To name(From x) { return __builtin_bit_cast(To, x); }
EMU_BIT_CAST(long long, __double_as_longlong, double)
EMU_BIT_CAST(double, __longlong_as_double, long long)
EMU_BIT_CAST(unsigned, __float_as_uint, float)
EMU_BIT_CAST(float, __uint_as_float, unsigned)
EMU_BIT_CAST(int, __float_as_int, float)
EMU_BIT_CAST(float, __int_as_float, int)

// Saturates, and converts NaN to the minimum value.
__forceinline__ long long __double2ll_rn(double x) {
    if (x >= 0x1p63) return __LONG_LONG_MAX__;
    return x > -0x1p63 ? static_cast<long long>(rint(x)) : -__LONG_LONG_MAX__ - 1;
}
