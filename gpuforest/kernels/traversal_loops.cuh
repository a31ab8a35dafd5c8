// Packed nodes and their traversal. The counterpart of backends/cpu/traversal_loops.py. Compiled
// for VALUE_BITS (32 or 64), WIDE (16-byte nodes, required for 64 bits) and CATEGORIES.
#include "binary_search.cuh"
#include "ordered_bits.cuh"

#if VALUE_BITS == 64
typedef f64 Value;
typedef i64 OrderedBits;
constexpr OrderedBits MISSING = MISSING_64, INFINITE = INFINITY_64;
#else
typedef f32 Value;
typedef i32 OrderedBits;
constexpr OrderedBits MISSING = MISSING_32, INFINITE = INFINITY_32;
#endif

// The low bits of a node's `word`. The column follows them.
constexpr u32 MISSING_LEFT = 1, LARGER_LEFT = 2, CATEGORICAL = 4;
constexpr i32 FLAG_BITS = 3;
constexpr i32 UNSEEN_RANK = 65535;
constexpr OrderedBits UNKNOWN_CATEGORY = -1;

// A root is node 1 of its tree, and split s has children 2s + 2 and 2s + 3. A split stores the
// distance to its left child. A leaf has distance 0 and stores its payload in `threshold`.
#if WIDE
struct __align__(16) Node {
    i64 threshold;
    u32 word;
    u32 distance;
};
#else
struct __align__(8) Node {
    i32 threshold;
    u32 word;  // the distance is in the bits above the column
};
#endif

struct PackedForest {
    const Node* nodes;
    const u32* roots;
    const f64* values;
    const i32* category_counts;
    const i32* category_start;
    const u16* category_rank;
    i64 categories_per_tree;
    i32 value_count;
    i32 distance_shift;
    u32 column_mask;
    i32 is_isolation_forest;  // an unseen category ends a traversal with payload ~(depth + 1)
};

struct MatrixView {
    u64 elements;  // a raw address, since the array need not be contiguous
    i64 row_stride;
    i64 column_stride;
    const i64* indptr;  // null for a dense matrix
    const i32* indices;
    i64 n_rows;
    i32 n_columns;
};

__device__ __forceinline__ u32 get_child_distance(const PackedForest& packed, Node node) {
#if WIDE
    return node.distance;
#else
    return node.word >> packed.distance_shift;
#endif
}

// Returns zero if and only if `node` is a leaf.
__device__ __forceinline__ u32 get_split_bits(Node node) {
#if WIDE
    return node.distance;
#else
    return node.word;
#endif
}

// Returns the column index, shifted left by `FLAG_BITS`.
__device__ __forceinline__ u32 get_column_field(const PackedForest& packed, Node node) {
    return node.word & packed.column_mask;
}

// Converts ordered bits for traversal: a category becomes its index in a row of `category_rank`.
__device__ __forceinline__ OrderedBits to_traversal_bits(const PackedForest& packed, i32 column,
                                                         OrderedBits bits) {
    if (!CATEGORIES || bits == MISSING || packed.category_counts[column] == 0) return bits;
    const f64 category = from_ordered(bits);
    const bool is_known = category >= 0 && category < packed.category_counts[column];
    return is_known ? packed.category_start[column] + (i32)category : UNKNOWN_CATEGORY;
}

// One row of a matrix, read in place.
struct MatrixRow {
    const Value* elements;
    const i32* indices;
    i64 stride;
    i32 n_stored;
    bool is_sparse;

    __device__ __forceinline__ MatrixRow(const MatrixView& rows, i64 row) {
        is_sparse = rows.indptr != nullptr;
        const i64 first = is_sparse ? rows.indptr[row] : row * rows.row_stride;
        elements = (const Value*)rows.elements + first;
        indices = is_sparse ? rows.indices + first : nullptr;
        stride = is_sparse ? 1 : rows.column_stride;
        n_stored = is_sparse ? (i32)(rows.indptr[row + 1] - first) : rows.n_columns;
    }

    __device__ __forceinline__ OrderedBits read_column(const PackedForest& packed,
                                                       i32 column) const {
        if (!is_sparse)
            return to_traversal_bits(packed, column, to_ordered(elements[column * stride]));
        if (n_stored == 0) return 0;
        const i32 index = find_last_at_most(indices, n_stored, column);
        return indices[index] == column ? to_ordered(elements[index]) : 0;
    }

    __device__ __forceinline__ OrderedBits read(const PackedForest& packed, u32 field) const {
        return read_column(packed, field >> FLAG_BITS);
    }
};

// Warp-wide: lowers `infinite_column` to the row's first column with an infinity.
__device__ __forceinline__ void find_infinite_column(const MatrixRow& row, i32* infinite_column) {
    for (i32 index = lane_index(); index < row.n_stored; index += WARP) {
        if (is_infinite(to_ordered(row.elements[index * row.stride]))) {
            atomicMin(infinite_column, row.is_sparse ? row.indices[index] : index);
        }
    }
}

// Returns whether a value with traversal `bits` goes right at `node`. If it ends the path in an
// isolation tree, `node` becomes a leaf with path length `depth`.
template <bool MAY_BE_MISSING>
__device__ __forceinline__ bool goes_right(const PackedForest& packed, i32 tree, i32 depth,
                                           OrderedBits bits, Node& node) {
    const u32 word = node.word;
    if (CATEGORIES && word & CATEGORICAL && bits != MISSING) {
        const u16* ranks = packed.category_rank + tree * packed.categories_per_tree;
        bits = bits == UNKNOWN_CATEGORY ? UNSEEN_RANK : ranks[bits];
        if (bits == UNSEEN_RANK && packed.is_isolation_forest) node = Node{~depth};
        if (bits == UNSEEN_RANK && word & LARGER_LEFT) bits = -1;
    }
    if (MAY_BE_MISSING && bits == MISSING && word & MISSING_LEFT) bits = -MISSING;
    return bits > (OrderedBits)node.threshold;
}

// Traverses tree `first_tree` + k with one row for each set bit k of `active_tree_mask`, and writes
// the leaf payloads; -1 for inactive trees. The N traversals are independent, so their loads
// overlap. `row.read` takes the result of `get_column_field`.
template <bool MAY_BE_MISSING = true, i32 N, typename Row>
__device__ __forceinline__ void traverse_trees(const PackedForest& packed, const Node* nodes,
                                               Row& row, i32 first_tree, u32 active_tree_mask,
                                               i32 (&leaf_payloads)[N]) {
    u32 index[N];
    Node node[N];
    u32 any_split = 0;
#pragma unroll
    for (i32 k = 0; k < N; ++k) {
        index[k] = 0;
        node[k] = Node{-1};
        if (active_tree_mask >> k & 1) {
            index[k] = packed.roots[first_tree + k];
            node[k] = nodes[index[k]];
        }
        any_split |= get_split_bits(node[k]);
    }
    for (i32 depth = 1; any_split; ++depth) {
        u32 distance[N];
#pragma unroll
        for (i32 k = 0; k < N; ++k) {
            const OrderedBits bits = row.read(packed, get_column_field(packed, node[k]));
            const bool is_right =
                goes_right<MAY_BE_MISSING>(packed, first_tree + k, depth, bits, node[k]);
            distance[k] = get_child_distance(packed, node[k]);
            index[k] += distance[k] + is_right;
        }
        any_split = 0;
#pragma unroll
        for (i32 k = 0; k < N; ++k) {
            if (distance[k]) node[k] = nodes[index[k]];
        }
#pragma unroll
        for (i32 k = 0; k < N; ++k) any_split |= get_split_bits(node[k]);
    }
#pragma unroll
    for (i32 k = 0; k < N; ++k) leaf_payloads[k] = (i32)node[k].threshold;
}

// Returns one output of the leaf with this payload.
__device__ __forceinline__ f64 get_leaf_output(const PackedForest& packed, i32 leaf_payload,
                                               i32 output_index) {
    f64 value = CATEGORIES && packed.is_isolation_forest ? ~leaf_payload
                : ~leaf_payload == output_index          ? 1.0
                                                         : 0.0;
    if (leaf_payload >= 0)
        value = (packed.values + output_index)[(u64)(u32)leaf_payload * (u32)packed.value_count];
    return value;
}

// Adds a leaf's outputs to a row's `sums`, whose elements are `stride` apart.
__device__ __forceinline__ void add_leaf(const PackedForest& packed, i32 leaf_payload, f64* sums,
                                         i32 stride) {
    if (leaf_payload < 0) {
        sums[~leaf_payload * stride] += 1.0;
        return;
    }
#pragma unroll 2
    for (i32 output_index = 0; output_index < packed.value_count; ++output_index) {
        sums[output_index * stride] +=
            packed.values[(i64)leaf_payload * packed.value_count + output_index];
    }
}
