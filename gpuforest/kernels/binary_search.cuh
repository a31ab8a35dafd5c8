// Binary search in a sorted array.
#include "types.cuh"

// Returns the index of the last of `count` ascending `items` that is at most `value`, or 0 if there
// is none. The iteration count depends only on `count`, so lanes that search one array stay
// converged.
template <class Item, class Value>
__device__ __forceinline__ i32 find_last_at_most(const Item* items, i32 count, Value value) {
    i32 index = 0;
    for (i32 remaining = count; remaining > 1; remaining -= remaining >> 1) {
        const i32 half = remaining >> 1;
        if (items[index + half] <= value) index += half;
    }
    return index;
}
