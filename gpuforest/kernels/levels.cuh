// Passes over the splits of grown trees. Each block processes one tree, level by level, so a pass
// is one launch at any depth. Split indices are relative to the tree.
#include "types.cuh"

constexpr i32 LEVEL_THREADS = 512;

struct Levels {
    const i64* leaf_start;
    const i32* children;
    i32* order;        // (splits,): each tree's splits by depth, in any order within a level
    i32* level_start;  // (leaves,): each tree's offsets into its range of `order`
    i32* level_count;  // (trees,)
};

// The tree of this block.
struct Tree {
    i64 first_leaf;
    i64 first_split;
    i32 n_splits;
    const i32* children;

    __device__ __forceinline__ i32 get_child(i32 split, i32 direction) const {
        return children[2 * (i64)split + direction];
    }
};

__device__ __forceinline__ Tree get_tree(const Levels& levels) {
    const i64 first_leaf = levels.leaf_start[blockIdx.x], first_split = first_leaf - blockIdx.x;
    const i32 n_splits = (i32)(levels.leaf_start[blockIdx.x + 1] - first_leaf - 1);
    return {first_leaf, first_split, n_splits, levels.children + 2 * first_split};
}

// Calls `visit(split, depth)` for each split, with a barrier after each level.
template <bool IS_BOTTOM_UP, class Visit>
__device__ __forceinline__ void visit_levels(const Levels& levels, const Tree& tree, Visit visit) {
    const i32 level_count = levels.level_count[blockIdx.x];
    const i32* level_start = levels.level_start + tree.first_leaf;
    for (i32 step = 0; step < level_count; step++) {
        const i32 depth = IS_BOTTOM_UP ? level_count - 1 - step : step;
        const i64 stop = level_start[depth + 1];
        for (i64 index = (i64)level_start[depth] + threadIdx.x; index < stop; index += blockDim.x)
            visit(levels.order[tree.first_split + index], depth);
        __syncthreads();
    }
}

template <class Visit>
__device__ __forceinline__ void visit_top_down(const Levels& levels, const Tree& tree,
                                               Visit visit) {
    visit_levels<false>(levels, tree, visit);
}

template <class Visit>
__device__ __forceinline__ void visit_bottom_up(const Levels& levels, const Tree& tree,
                                                Visit visit) {
    visit_levels<true>(levels, tree, visit);
}
