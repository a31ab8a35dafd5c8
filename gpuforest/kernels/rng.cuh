// Counter-based random numbers. The counterpart of _runtime/rng.py, which documents them.
#include "types.cuh"

constexpr i64 ROOT = 0, ROW_SAMPLING = 1, TREE_FEATURES = 2;
constexpr i64 LEFT_CHILD = 0, RIGHT_CHILD = 1, NODE_FEATURES = 2, FIRST_THRESHOLD = 3;

__device__ __forceinline__ u64 mix(u64 key, i64 counter) {
    u64 state = key + (u64)(counter + 1) * 0x9E3779B97F4A7C15ULL;
    state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9ULL;
    state = (state ^ (state >> 27)) * 0x94D049BB133111EBULL;
    return state ^ (state >> 31);
}

__device__ __forceinline__ u64 derive_tree_key(u64 seed, i64 tree_index) {
    return mix(mix(seed, 0), tree_index);
}

__device__ __forceinline__ i32 uniform_int(u64 random, i32 limit) {
    return (i32)__umul64hi(random, (u64)limit);
}

__device__ __forceinline__ f64 uniform_float(u64 random) {
    return (f64)(random >> 11) * (1.0 / 9007199254740992.0);
}

__device__ __forceinline__ i32 permute_index(u64 key, i32 position, i32 size) {
    const i32 bits = bit_length(size - 1);
    const u32 mask = (1u << bits) - 1;
    const i32 fold = (bits + 1) >> 1;
    const u64 first = mix(key, 0), second = mix(key, 1);
    u32 index = position;
    do {
        index = ((index + (u32)first) * ((u32)(first >> 32) | 1)) & mask;
        index ^= index >> fold;
        index = ((index + (u32)second) * ((u32)(second >> 32) | 1)) & mask;
        index ^= index >> fold;
        index = ((index + (u32)(first >> 16)) * ((u32)(second >> 16) | 1)) & mask;
        index ^= index >> fold;
    } while (index >= (u32)size);
    index += uniform_int(key, size);
    return index >= (u32)size ? index - size : index;
}
