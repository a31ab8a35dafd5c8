// The per-split quantities that SHAP traversals read. The counterpart of
// backends/cpu/shap_links.py. Indices in `ShapNodes` and `ShapLinks` count across the trees.
#include "levels.cuh"

struct ShapNodes {
    const i32* children;
    const i32* feature;
    const f64* leaf_weight;
    const i32* leaf_value;
    const f64* values;
    i32 value_count;
};

// Mirrors `ShapLinks` in model/shap_forest.py.
struct ShapLinks {
    i32* parent;
    i32* previous_split;
    i32* depth;
    u64* subtree_columns;
    f64* left_fraction;
    f64* path_fraction;
    i32* max_distinct_count;
};

__device__ __forceinline__ u64 get_leaf_columns(const ShapNodes& nodes, i32 leaf) {
    const i32 row = nodes.leaf_value[leaf];
    if (row < 0) return 1ULL << (~row & 63);
    u64 columns = 0;
    for (i32 column = 0; column < nodes.value_count; column++)
        columns |= (u64)(nodes.values[(i64)row * nodes.value_count + column] != 0) << (column & 63);
    return columns;
}

extern "C" __global__ void __launch_bounds__(LEVEL_THREADS)
    link_bottom_up(Levels levels, ShapNodes nodes, ShapLinks links, f64* weight) {
    const Tree tree = get_tree(levels);
    visit_bottom_up(levels, tree, [&](i32 index, i32 depth) {
        const i64 split = tree.first_split + index;
        f64 total = 0.0, child_weight = 0.0;
        for (i32 direction = 1; direction >= 0; direction--) {  // ends with the left child's weight
            const i64 edge = 2 * split + direction, child = nodes.children[edge];
            if (child >= 0) links.parent[child] = (i32)edge;
            links.subtree_columns[edge] =
                child >= 0 ? links.subtree_columns[2 * child] | links.subtree_columns[2 * child + 1]
                           : get_leaf_columns(nodes, (i32)~child);
            child_weight = child >= 0 ? weight[child] : nodes.leaf_weight[~child];
            total += child_weight;
        }
        if (depth == 0) links.parent[split] = -1;
        weight[split] = total;
        links.depth[split] = depth;
        links.left_fraction[split] = total > 0 ? child_weight / total : 0.5;
    });
}

// One thread per split finds the edge below its nearest ancestor on the same feature, or -1.
extern "C" __global__ void find_previous_edges(ShapNodes nodes, ShapLinks links, i64 n_splits) {
    const i64 split = global_thread_index();
    if (split >= n_splits) return;
    const i32 feature = nodes.feature[split];
    i32 edge = links.parent[split];
    while (edge >= 0 && nodes.feature[edge >> 1] != feature) edge = links.parent[edge >> 1];
    links.previous_split[split] = edge;
}

// Replaces each edge in `previous_split` by its depth and direction.
extern "C" __global__ void __launch_bounds__(LEVEL_THREADS)
    link_top_down(Levels levels, ShapLinks links, i32* distinct_count) {
    const Tree tree = get_tree(levels);
    i32 max_count = 0;
    visit_top_down(levels, tree, [&](i32 index, i32 depth) {
        const i64 split = tree.first_split + index;
        const i32 edge = links.previous_split[split];
        const i32 count = (edge < 0) + (depth ? distinct_count[links.parent[split] >> 1] : 0);
        distinct_count[split] = count;
        max_count = max(max_count, count);
        if (edge < 0) {
            links.path_fraction[split] = 1.0;
            return;
        }
        const f64 left_fraction = links.left_fraction[edge >> 1];
        const f64 fraction = edge & 1 ? 1 - left_fraction : left_fraction;
        links.previous_split[split] = 2 * links.depth[edge >> 1] + (edge & 1);
        links.path_fraction[split] = links.path_fraction[edge >> 1] * fraction;
    });
    if (max_count) atomicMax(links.max_distinct_count + blockIdx.x, max_count);
}
