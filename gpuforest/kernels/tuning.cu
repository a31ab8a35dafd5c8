// The node passes of a tuned fit. The counterpart of backends/cpu/tuning.py.
#include "types.cuh"

struct Trees {
    const i64* leaf_start;
    const i32* children;
    const i64* row_prefix_sum;  // the inclusive scan of the leaves' row counts
    const f64* leaf_weight;
    const i32* leaf_value;
    const f64* values;
    i32 tree_count;
    i32 value_count;
};

// The leaves from `first` to `stop` - 1, with forest-wide indices.
struct LeafRange {
    i64 first;
    i64 stop;
};

struct Subtree {
    LeafRange leaves;
    i32 split;  // its root's index within the tree, if it has several leaves
};

// Returns the largest subtree of `subtree` that contains `leaf` and has fewer than
// `min_samples_split` rows, or only `leaf` if there is none.
__device__ __forceinline__ Subtree find_pruned_subtree(const Trees& trees, i32 tree, Subtree subtree,
                                                       i64 leaf, i64 min_samples_split) {
    const i64 first_split = trees.leaf_start[tree] - tree;
    LeafRange range = subtree.leaves;
    i32 split = subtree.split;
    while (range.stop - range.first > 1) {
        const i64 preceding_rows = range.first ? trees.row_prefix_sum[range.first - 1] : 0;
        if (trees.row_prefix_sum[range.stop - 1] - preceding_rows < min_samples_split) break;
        const i32* children = trees.children + 2 * (first_split + split);
        // In preorder, a left subtree of k leaves puts the right child k splits after its parent.
        const i64 boundary = children[1] < 0 ? range.stop - 1 : range.first + (children[1] - split);
        const bool goes_right = leaf >= boundary;
        range = goes_right ? LeafRange{boundary, range.stop} : LeafRange{range.first, boundary};
        split = children[goes_right];
    }
    return {range, split};
}

// Adds the weights of the leaves in `range` to `weight`, and their weighted values to `total`.
__device__ __forceinline__ void add_leaves(const Trees& trees, LeafRange range, i32 column,
                                           f64& weight, f64& total) {
    for (i64 leaf = range.first; leaf < range.stop; ++leaf) {
        const f64 leaf_weight = trees.leaf_weight[leaf];
        const i64 value_row = trees.leaf_value[leaf];
        weight += leaf_weight;
        if (value_row >= 0) {
            total += leaf_weight * trees.values[value_row * trees.value_count + column];
        } else if (~value_row == column) {
            total += leaf_weight;
        }
    }
}

// One thread per (row, column), so that the additions are in the CPU's order. `tree_counts` is
// from before these trees, and `sums` is (level_count, 2, row_count, value_count).
extern "C" __global__ void add_pruned_predictions(Trees trees, const i32* leaves,
                                                  const u8* is_out_of_bag, i64 row_count,
                                                  const i64* min_samples_splits, i32 level_count,
                                                  const i64* tree_counts, f64* sums) {
    const i64 index = global_thread_index(), element_count = row_count * trees.value_count;
    if (index >= element_count) return;
    const i64 row = index / trees.value_count;
    const i32 column = (i32)(index % trees.value_count);
    i64 half = tree_counts[row] & 1;
    for (i32 tree = 0; tree < trees.tree_count; ++tree) {
        if (!is_out_of_bag[tree * row_count + row]) continue;
        const i64 leaf = trees.leaf_start[tree] + leaves[row * trees.tree_count + tree];
        // The last level's subtree contains those of the others, so their searches start from it.
        const Subtree root = {{trees.leaf_start[tree], trees.leaf_start[tree + 1]}, 0};
        const Subtree largest =
            find_pruned_subtree(trees, tree, root, leaf, min_samples_splits[level_count - 1]);
        LeafRange added = {leaf, leaf};  // the leaves in `weight` and `total`
        f64 weight = 0.0, total = 0.0;
        for (i64 level = 0; level < level_count; ++level) {
            const LeafRange subtree =
                find_pruned_subtree(trees, tree, largest, leaf, min_samples_splits[level]).leaves;
            add_leaves(trees, {subtree.first, added.first}, column, weight, total);
            add_leaves(trees, {added.stop, subtree.stop}, column, weight, total);
            added = subtree;
            sums[(2 * level + half) * element_count + index] += total * (1.0 / weight);
        }
        half ^= 1;
    }
}
