"""Packed nodes: the representation of a forest that traversal reads. It is cached, never saved.

A node is two unsigned words, of 32 bits each where that suffices and otherwise of 64:

- the ordered bits of its threshold, or a leaf's payload;
- from the most significant bit: the distance to its left child, which the right child follows;
  whether NaN goes left; and the offset of its feature's slot in a tile (see row_blocks.py).

A leaf has distance 0 and reads slot 0, which is always the minimum, so a step from a leaf stays
there. A root is node 1 of its tree, and split s has children 2s + 2 and 2s + 3. Shallow forests are
stored as complete binary heaps instead, where the children of node i are 2i and 2i + 1.
"""

from typing import Any, NamedTuple

import numpy as np

from gpuforest._runtime.jit import (
    Pointer,
    advance,
    get_pointer,
    jit_entry_point,
    jit_inline,
    to_pointers,
)
from gpuforest._runtime.ordered_bits import (
    floor_to_ordered_32,
    from_ordered_64,
    to_ordered_32,
    to_ordered_64,
)
from gpuforest._runtime.threads import make_slices, parallel_map
from gpuforest.backends.constants import LEAF_VALUE, NODE_ID
from gpuforest.backends.cpu.vector_ir import LANES
from gpuforest.data.dataset import compute_category_starts
from gpuforest.model.forest import ALL_PRESENT_LEFT, LARGER_LEFT, MISSING_LEFT, Forest

MAX_HEAP_DEPTH = 10  # a tree of 16 KB, which leaves half of the L1 cache to the rows
NARROW_BITS = 32
LEAVES_PER_TASK = 1 << 17
_MAX_FLOAT32 = float(np.finfo(np.float32).max)


class PackedForest(NamedTuple):
    nodes: Pointer  # uint32 or uint64 (n_nodes, 2)
    roots: Pointer  # int64 (n_trees,)
    slot: Pointer  # int32 per column, 0 if no split reads it
    columns: Pointer  # int32: the columns with a slot, the categorical ones first
    category_counts: Pointer  # int32 per column
    category_start: Pointer  # int32 per column
    category_rank: Pointer
    values: Pointer
    pure_pairs: Pointer  # the values of a pure leaf of either class, if there are two classes
    n_value_rows: int
    n_columns: int  # of `columns`
    n_categorical: int
    categories_per_tree: int
    n_slots: int
    missing_left: int  # a node's flag bit, and the offset of the slots with NaN as the minimum
    distance_shift: int
    heap_depth: int  # 0 unless the trees are heaps
    mean_depth: int  # of the training rows' leaves, rounded up
    wide: bool


class _Trees(NamedTuple):
    leaf_start: Pointer
    feature: Pointer
    threshold: Pointer
    flags: Pointer
    children: Pointer
    leaf_rows: Pointer
    leaf_value: Pointer


def get_packed_forest(
    forest: Forest, is_float64: bool, payload_kind: int, n_threads: int
) -> PackedForest:
    """Return the cached packed nodes for float32 or float64 rows.

    The latter need 64-bit words only if rounding them to float32 could change a comparison.
    """

    def pack() -> PackedForest:
        if is_float64 and _can_round_rows(forest.to_host()):
            return get_packed_forest(forest, False, payload_kind, n_threads)
        return _pack_forest(forest, is_float64, payload_kind, n_threads)

    return forest.cached(("packed", is_float64, payload_kind), pack)


def _can_round_rows(host: Forest) -> bool:
    thresholds = host.threshold
    if host.category_counts is not None:
        thresholds = thresholds[(host.category_counts == 0)[host.feature]]
    return _are_aligned(as_read_only(thresholds))


def as_read_only(array: np.ndarray) -> np.ndarray:
    """Return a contiguous read-only view, because Numba recompiles for each layout and flag."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view


def _pack_forest(forest: Forest, wide: bool, payload_kind: int, n_threads: int) -> PackedForest:
    forest = forest.to_host()
    trees = _Trees(*(as_read_only(getattr(forest, name)) for name in _Trees._fields))
    max_leaves = int(np.diff(forest.leaf_start).max())
    category_counts = (
        np.zeros(forest.n_features, np.int32)
        if forest.category_counts is None
        else forest.category_counts
    )

    used = np.zeros(forest.n_features, bool)
    used[forest.feature] = True
    categorical = np.flatnonzero(used & (category_counts > 0))
    columns = np.concatenate([categorical, np.flatnonzero(used & (category_counts == 0))])
    slot_counts = np.where(category_counts[columns] > 0, 3, 1)
    slot = np.zeros(forest.n_features, np.int32)
    slot[columns] = 1 + np.cumsum(slot_counts) - slot_counts
    n_slots = 1 + int(slot_counts.sum())
    missing_left = LANES << (n_slots - 1).bit_length()

    is_small = max_leaves <= 1 << MAX_HEAP_DEPTH and forest.n_trees << MAX_HEAP_DEPTH < 2**31
    n_measured = forest.n_trees if is_small else 1
    depth, mean_depth = _measure_depth(trees, n_measured, np.empty(max_leaves, np.int64))
    if is_small and 0 < depth <= MAX_HEAP_DEPTH:
        tree_nodes, n_nodes = 2 << depth, forest.n_trees << (depth + 1)
        roots = np.arange(1, n_nodes, tree_nodes, dtype=np.int64)
    else:
        depth, tree_nodes, n_nodes = 0, 2 * max_leaves, 2 * forest.n_leaves
        roots = 2 * forest.leaf_start[:-1].astype(np.int64) + 1  # odd, so that siblings align
    wide = wide or missing_left.bit_length() + (tree_nodes - 1).bit_length() > NARROW_BITS

    category_rank = (
        np.zeros((0, 0), np.uint16) if forest.category_rank is None else forest.category_rank
    )
    packed = PackedForest(
        nodes=np.empty((n_nodes, 2), np.uint64 if wide else np.uint32),
        roots=roots,
        slot=slot,
        columns=columns.astype(np.int32),
        category_counts=category_counts.astype(np.int32),
        category_start=compute_category_starts(category_counts),
        category_rank=as_read_only(category_rank),
        values=as_read_only(forest.values),
        pure_pairs=as_read_only(np.eye(2)),
        n_value_rows=len(forest.values),
        n_columns=len(columns),
        n_categorical=len(categorical),
        categories_per_tree=category_rank.shape[1],
        n_slots=n_slots,
        missing_left=missing_left,
        distance_shift=missing_left.bit_length(),
        heap_depth=depth,
        mean_depth=mean_depth,
        wide=wide,
    )

    def pack_slice(tree_slice: slice) -> None:
        _pack_trees(
            trees,
            packed,
            payload_kind,
            tree_slice.start,
            tree_slice.stop,
            np.empty(max_leaves, np.int64),
        )

    parallel_map(
        pack_slice, make_slices(forest.n_trees, max(1, LEAVES_PER_TASK // max_leaves)), n_threads
    )
    return packed


@jit_inline
def to_unsigned(bits: Any, wide: bool) -> int:
    """Map signed ordered bits to unsigned ones, whose comparison feeds an add with carry."""
    return bits ^ (-(2**63) if wide else 2**31)


@jit_inline
def round_to_ordered_32(value: float) -> np.int32:
    """Return the ordered bits of the nearest finite float32, or those of NaN."""
    value = _MAX_FLOAT32 if value > _MAX_FLOAT32 else value
    return to_ordered_32(-_MAX_FLOAT32 if value < -_MAX_FLOAT32 else value)


@jit_entry_point
def _are_aligned(thresholds: np.ndarray) -> bool:
    """Return whether the float64 on either side of each threshold stays there when rounded."""
    are_aligned: Any = True
    for threshold in thresholds:
        bits, above = floor_to_ordered_32(threshold), from_ordered_64(to_ordered_64(threshold) + 1)
        are_aligned &= round_to_ordered_32(threshold) <= bits
        are_aligned &= (round_to_ordered_32(above) > bits) | (threshold == ALL_PRESENT_LEFT)
    return are_aligned


@jit_entry_point
def _measure_depth(arrays: _Trees, n_trees: int, scratch: np.ndarray) -> tuple[int, int]:
    """Return the first `n_trees` trees' maximum depth, and their training rows' mean depth."""
    trees, depth = to_pointers(arrays), get_pointer(scratch)
    max_depth, n_rows, n_steps = 0, 0, 0.0
    for tree in range(n_trees):
        first = trees.leaf_start[tree] - tree
        depth[0] = 1
        for edge in range(2 * (trees.leaf_start[tree + 1] - tree - 1 - first)):
            max_depth = max(max_depth, depth[edge >> 1])
            child = trees.children[2 * first + edge]
            if child >= 0:
                depth[child] = depth[edge >> 1] + 1
            else:
                rows = trees.leaf_rows[trees.leaf_start[tree] + ~child]
                n_rows, n_steps = n_rows + rows, n_steps + rows * depth[edge >> 1]
    return max_depth, min(max_depth, int(n_steps / max(n_rows, 1)) + 1)


@jit_entry_point
def _pack_trees(
    tree_arrays: _Trees,
    arrays: PackedForest,
    payload_kind: int,
    first: int,
    stop: int,
    scratch: np.ndarray,
) -> None:
    trees, packed = to_pointers(tree_arrays), to_pointers(arrays)
    node_of_split = get_pointer(scratch)
    for tree in range(first, stop):
        first_leaf = trees.leaf_start[tree]
        first_split = first_leaf - tree
        n_splits = trees.leaf_start[tree + 1] - first_leaf - 1
        children = advance(trees.children, 2 * first_split)
        nodes = advance(packed.nodes, 2 * (packed.roots[tree] - 1))  # the root is node 1
        for edge in range(-1, 2 * n_splits):
            if edge < 0:
                node, child = 1, 0 if n_splits else -1
            else:
                node = 2 * node_of_split[edge >> 1] + (edge & 1) if packed.heap_depth else edge + 2
                child = children[edge]
            if child >= 0:
                node_of_split[child] = node
                distance = node if packed.heap_depth else 2 * child + 2 - node
                _write_split(trees, first_split + child, packed, advance(nodes, 2 * node), distance)
                continue
            while packed.heap_depth and node < 1 << packed.heap_depth:
                nodes[2 * node], nodes[2 * node + 1] = 0, node << packed.distance_shift
                node *= 2
            leaf_payload = ~child
            if payload_kind == LEAF_VALUE:
                leaf_payload = trees.leaf_value[first_leaf + leaf_payload]
            elif payload_kind == NODE_ID and n_splits:
                leaf_payload += _find_last_split_before(children, edge) + 1
            nodes[2 * node], nodes[2 * node + 1] = leaf_payload, 0


@jit_inline
def _write_split(
    trees: _Trees, split: int, packed: PackedForest, node: Pointer, distance: int
) -> None:
    feature, threshold, flags = trees.feature[split], trees.threshold[split], trees.flags[split]
    slot = np.int64(packed.slot[feature])
    if packed.category_counts[feature]:
        slot += 2 if flags & LARGER_LEFT else 1
        node[0] = np.int64(min(max(threshold + 2.0, 1.0), 2.0**17))  # ranks are stored plus 2
    else:
        bits = to_ordered_64(threshold) if packed.wide else floor_to_ordered_32(threshold)
        node[0] = to_unsigned(bits, packed.wide)
    missing_bit = packed.missing_left if flags & MISSING_LEFT else 0
    node[1] = distance << packed.distance_shift | missing_bit | slot * LANES


@jit_inline
def _find_last_split_before(children: Pointer, edge: int) -> int:
    """Return the last split that precedes the leaf `children[edge]` in preorder."""
    split = edge >> 1
    descendant = children[edge - 1] if edge & 1 else -1
    while descendant >= 0:
        split = descendant
        descendant = max(children[2 * split], children[2 * split + 1])
    return split
