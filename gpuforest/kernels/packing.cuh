// Packing of a forest's splits and leaves into traversal nodes. The counterpart of
// backends/cpu/packing.py.
#include "traversal_loops.cuh"

constexpr i32 LEAF_VALUE = 0, NODE_ID = 2;

struct Trees {
    const i32* feature;
    const f64* threshold;
    const u8* flags;
    const i32* children;
    const i32* leaf_value;
    i32 n_trees;
};

// Returns the last split that precedes the leaf `children[edge]` in preorder.
__device__ __forceinline__ i32 find_last_split_before(const i32* children, i64 edge) {
    i32 split = (i32)(edge >> 1);
    for (i32 descendant = edge & 1 ? children[edge - 1] : -1; descendant >= 0;) {
        split = descendant;
        descendant = max(children[2 * (i64)split], children[2 * (i64)split + 1]);
    }
    return split;
}

__device__ __forceinline__ Node pack_split(const Trees& trees, const PackedForest& packed,
                                           i64 split, u32 distance) {
    const i32 column = trees.feature[split];
    const f64 threshold = trees.threshold[split];
    Node node;
    node.word = (u32)column << FLAG_BITS | (trees.flags[split] & (MISSING_LEFT | LARGER_LEFT));
    if (CATEGORIES && packed.category_counts[column]) {
        node.word |= CATEGORICAL;
        const i32 max_value = UNSEEN_RANK - 1;
        node.threshold = threshold < 0 ? -1 : threshold < max_value ? (i32)threshold : max_value;
    } else {
        node.threshold = VALUE_BITS == 64 ? to_ordered(threshold) : floor_to_ordered_32(threshold);
    }
#if WIDE
    node.distance = distance;
#else
    node.word |= distance << packed.distance_shift;
#endif
    return node;
}

// One thread per node.
extern "C" __global__ void pack_nodes(Trees trees, PackedForest packed, i32 payload_kind,
                                      i64 n_nodes, Node* nodes) {
    const i64 index = global_thread_index();
    if (index >= n_nodes) return;
    const i32 tree = find_last_at_most(packed.roots, trees.n_trees, index + 1);
    const i64 first_node = packed.roots[tree] - 1, first_leaf = first_node / 2;
    const i64 stop_node = tree + 1 < trees.n_trees ? packed.roots[tree + 1] - 1 : n_nodes;
    const bool has_splits = stop_node - first_node > 2;
    const i32* children = trees.children + 2 * (first_leaf - tree);
    const i64 node_in_tree = index - first_node;  // 0 is padding, and repeats the root

    const i32 child = node_in_tree > 1 ? children[node_in_tree - 2] : has_splits ? 0 : -1;
    if (child >= 0) {
        const u32 distance = (u32)(2 * (i64)child + 2 - node_in_tree);
        nodes[index] = pack_split(trees, packed, first_leaf - tree + child, distance);
        return;
    }
    i32 leaf_payload = ~child;
    if (payload_kind == LEAF_VALUE) leaf_payload = trees.leaf_value[first_leaf + leaf_payload];
    if (payload_kind == NODE_ID && has_splits)
        leaf_payload += find_last_split_before(children, node_in_tree - 2) + 1;
    nodes[index] = Node{leaf_payload};
}
