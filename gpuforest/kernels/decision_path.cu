// Decision paths, reconstructed from the leaves that the rows reach. One thread per (row, tree).
#include "types.cuh"

struct Paths {
    const i64* leaf_start;
    const i32* children;
    const i32* leaves;  // (rows, trees)
    i32 n_trees;
    i64 n_paths;
};

// Calls `visit(node)` from the root to the leaf. Nodes are indexed in preorder across the trees.
template <class Visit>
__device__ __forceinline__ void visit_path(const Paths& paths, i64 path, Visit visit) {
    const i32 tree = (i32)(path % paths.n_trees), leaf = paths.leaves[path];
    const i64 first_split = paths.leaf_start[tree] - tree;
    i64 node = paths.leaf_start[tree] + first_split;
    i32 split = paths.leaf_start[tree + 1] - paths.leaf_start[tree] > 1 ? 0 : -1;
    for (i32 first_leaf = 0; split >= 0;) {
        visit(node);
        const i32* children = paths.children + 2 * (first_split + split);
        const i32 right = children[1];
        const i32 left_leaf_count = right >= 0 ? right - split : ~right - first_leaf;
        const bool goes_right = leaf >= first_leaf + left_leaf_count;
        node += goes_right ? 2 * (i64)left_leaf_count : 1;
        first_leaf += goes_right ? left_leaf_count : 0;
        split = children[goes_right];
    }
    visit(node);
}

extern "C" __global__ void count_path_nodes(Paths paths, i32* lengths) {
    const i64 path = global_thread_index();
    if (path >= paths.n_paths) return;
    i32 length = 0;
    visit_path(paths, path, [&](i64) { length++; });
    lengths[path] = length;
}

// `path_stop` is the inclusive scan of the lengths. A forest has fewer than 2 ** 32 nodes.
extern "C" __global__ void write_paths(Paths paths, const i64* path_stop, u32* nodes) {
    const i64 path = global_thread_index();
    if (path >= paths.n_paths) return;
    i64 position = path ? path_stop[path - 1] : 0;
    visit_path(paths, path, [&](i64 node) { nodes[position++] = (u32)node; });
}
