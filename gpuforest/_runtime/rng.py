"""Counter-based random numbers. The CUDA counterpart is kernels/rng.cuh.

Every random value is a hash of a key and a counter, so no result depends on execution order. Keys
are int64 here and u64 in the kernels, with the same bits.
"""

import numpy as np

from gpuforest._runtime.jit import bit_length, jit_inline

# Counters under a tree's key.
ROOT, ROW_SAMPLING, TREE_FEATURES, CATEGORY_ORDER = 0, 1, 2, 3
# Counters under a node's key. Candidate feature i takes its threshold from FIRST_THRESHOLD + i.
LEFT_CHILD, RIGHT_CHILD, NODE_FEATURES, FIRST_THRESHOLD = 0, 1, 2, 3


@jit_inline
def mix(key: int, counter: int) -> int:
    """Return the output at index `counter` of Vigna's SplitMix64, seeded with `key`."""
    state = np.uint64(key) + np.uint64(counter + 1) * np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return int(np.int64(state ^ (state >> np.uint64(31))))


@jit_inline
def derive_tree_key(seed: int, tree_index: int) -> int:
    return mix(mix(seed, 0), tree_index)


@jit_inline
def uniform_int(random: int, limit: int) -> int:
    """Return an integer in [0, limit), for limit < 2**31. All 64 bits are used, to avoid bias."""
    carry = ((random & 0xFFFF_FFFF) * limit) >> 32
    return (((random >> 32) & 0xFFFF_FFFF) * limit + carry) >> 32


@jit_inline
def uniform_float(random: int) -> float:
    """Return a float in [0, 1), from the upper 53 bits."""
    return ((random >> 11) & (2**53 - 1)) * 2.0**-53


@jit_inline
def permute_index(key: int, index: int, size: int) -> int:
    """Return element `index` of a stateless random permutation of range(size), size < 2**31.

    Three rounds permute the integers below the next power of two, repeated until the result is in
    range (cycle walking). A final rotation makes every element equally likely at every index.
    """
    bits = bit_length(size - 1)
    mask = (1 << bits) - 1
    fold = (bits + 1) >> 1
    first, second = mix(key, 0), mix(key, 1)
    while True:
        index = ((index + first) * ((first >> 32) | 1)) & mask
        index ^= index >> fold
        index = ((index + second) * ((second >> 32) | 1)) & mask
        index ^= index >> fold
        index = ((index + (first >> 16)) * ((second >> 16) | 1)) & mask
        index ^= index >> fold
        if index < size:
            break
    index += uniform_int(key, size)
    return index - size if index >= size else index
