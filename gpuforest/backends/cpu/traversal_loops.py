"""Traversing packed trees with a block of rows, interleaved and without branches.

One step is a chain of two dependent loads. Steps of different rows are independent, so the
processor overlaps them and their cache misses. A tile's rows take their first steps in registers.
Those that go deeper join a list of active traversals, which they leave when they reach a leaf.
"""

from typing import Any, NamedTuple

import numpy as np

from gpuforest._runtime.jit import (
    Pointer,
    advance,
    get_item_size,
    jit_inline,
    jit_inner,
    prefetch,
    select_branchless,
)
from gpuforest.backends.cpu.packing import PackedForest
from gpuforest.backends.cpu.row_blocks import (
    UNSEEN_LEFT,
    UNSEEN_RIGHT,
    get_row_offset,
    rank_categories,
    rank_lane,
)
from gpuforest.backends.cpu.simd import compare_lanes_greater
from gpuforest.backends.cpu.vector_ir import LANES

MIN_BLOCK_ROWS = 256  # a block of this size stays in the cache
WINDOW = 64  # interleaved traversals; their rows stay in the L1 cache
STEPS_PER_COMPACTION = 4  # between two removals of finished traversals
MIN_TRAVERSALS = 2048  # small blocks take several trees at once to have this many
PAYLOADS_PER_CACHE_LINE = 16  # `apply` gathers this many trees, to write whole cache lines
_PREFETCHED_SLOTS = 128  # a traversal reads too small a fraction of a wider row
CACHE_LINE_BYTES = 64


class TraversalScratch(NamedTuple):
    """One thread's work arrays."""

    ordered_bits: Pointer
    # uint32 (n_active, 3): the node, the offset in `ordered_bits`, the index in `leaf_payloads`.
    traversals: Pointer
    leaf_payloads: Pointer  # int32 (n_trees, n_rows)
    n_rows: int  # capacity
    n_trees: int  # capacity of `leaf_payloads`
    is_sparse: bool


def allocate_traversal_scratch(
    ordered_bits: np.ndarray, n_rows: int, n_trees: int, min_trees: int = 1, is_sparse: bool = False
) -> TraversalScratch:
    trees_per_pass = min(n_trees, max(MIN_TRAVERSALS // n_rows, min_trees))
    traversals = np.empty((WINDOW + LANES, 3), np.uint32)
    return TraversalScratch(
        ordered_bits,
        traversals,
        np.empty(trees_per_pass * n_rows + LANES, np.int32),
        n_rows,
        trees_per_pass,
        is_sparse,
    )


@jit_inline
def get_child_distance(packed: PackedForest, node: Any) -> int:
    """Return the distance from a node to its left child; 0 at a leaf."""
    return int(np.int64(packed.nodes[2 * node + 1] >> np.uint64(packed.distance_shift)))


@jit_inline
def get_feature_offset(packed: PackedForest, node: Any, mask: int) -> int:
    return int(np.int64(packed.nodes[2 * node + 1]) & mask)


@jit_inline
def step_to_child(packed: PackedForest, node: Any, row_bits: Pointer, mask: int) -> int:
    right = row_bits[get_feature_offset(packed, node, mask)] > packed.nodes[2 * node]
    return node + get_child_distance(packed, node) + right


@jit_inner
def find_leaf_payloads(
    packed: PackedForest,
    block: TraversalScratch,
    n_rows: int,
    mask: int,
    first_tree: int,
    stop_tree: int,
    filter_masks: Pointer,
    masks_per_tree: int,
    filter_bit: int,
) -> None:
    """Fill `block.leaf_payloads[tree - first_tree, row]` for the trees up to `stop_tree` - 1.

    If `filter_bit` is nonzero, fill only where `filter_masks[tree - first_tree, row]` has that bit.
    """
    by_tiles = filter_bit == 0 and 2 * n_rows > LANES
    n_active = 0
    for tree in range(first_tree, stop_tree):
        if packed.n_categorical:
            rank_categories(packed, tree, n_rows, block.ordered_bits, mask)
        root, first_payload = packed.roots[tree], (tree - first_tree) * n_rows
        payloads = advance(block.leaf_payloads, first_payload)
        if by_tiles and packed.heap_depth:
            _traverse_heap(packed, root, block.ordered_bits, n_rows, mask, payloads)
            continue
        if block.is_sparse and filter_bit == 0:
            _traverse_sparse_tiles(packed, block, root, n_rows, mask, payloads)
            continue
        tree_masks = advance(filter_masks, (tree - first_tree) * masks_per_tree)
        for tile_start in range(0, n_rows, LANES):
            offset = get_row_offset(packed, tile_start)
            if n_rows > MIN_BLOCK_ROWS:
                _prefetch_tile(
                    packed,
                    advance(block.ordered_bits, get_row_offset(packed, tile_start + 2 * LANES)),
                )
            n_steps = packed.mean_depth if by_tiles else 0
            nodes = _traverse_tile(packed, root, advance(block.ordered_bits, offset), n_steps, mask)
            for lane in range(min(LANES, n_rows - tile_start)):
                node, payload_index = nodes[lane], first_payload + tile_start + lane
                traversal = advance(block.traversals, 3 * n_active)
                traversal[0], traversal[1], traversal[2] = node, offset + lane, payload_index
                if filter_bit:
                    n_active += (tree_masks[tile_start + lane] & filter_bit) != 0
                else:
                    block.leaf_payloads[payload_index] = packed.nodes[2 * node]
                    n_active += get_child_distance(packed, node) != 0
            must_drain = tile_start + LANES >= n_rows and (
                packed.n_categorical > 0 or tree == stop_tree - 1
            )
            while n_active >= (1 if must_drain else WINDOW):
                n_active = _advance_traversals(packed, block, n_active, mask)


@jit_inner
def find_single_row_payloads(
    packed: PackedForest, block: TraversalScratch, mask: int, first_tree: int, stop_tree: int
) -> None:
    """Like `find_leaf_payloads` for a block of one dense row, with one tree per lane.

    Each tree has its own ranks of the categories, so trees cannot overlap within one lane.
    """
    tile, nodes = block.ordered_bits, block.traversals
    for offset in range(0, get_row_offset(packed, LANES), LANES):
        for lane in range(1, LANES):
            tile[offset + lane] = tile[offset]
    for first in range(first_tree, stop_tree, LANES):
        for lane in range(LANES):
            tree = min(first + lane, stop_tree - 1)
            nodes[lane] = packed.roots[tree]
            for index in range(packed.n_categorical):
                column = packed.columns[index]
                start = tree * packed.categories_per_tree + packed.category_start[column]
                slot = advance(tile, packed.slot[column] * LANES)
                rank_lane(packed, advance(packed.category_rank, start), slot, lane, mask)
        is_active = True
        while is_active:
            is_active = False
            for lane in range(LANES):
                node = np.int64(nodes[lane])
                nodes[lane] = step_to_child(packed, node, advance(tile, lane), mask)
                is_active |= get_child_distance(packed, node) != 0
        for lane in range(LANES):  # padding lanes write past the last tree
            block.leaf_payloads[first - first_tree + lane] = packed.nodes[2 * np.int64(nodes[lane])]


@jit_inline
def _prefetch_tile(packed: PackedForest, tile: Pointer) -> None:
    """Prefetch a tile. A large block is reloaded for every tree, in an unpredictable order."""
    if packed.n_slots <= _PREFETCHED_SLOTS:
        for offset in range(0, packed.n_slots * LANES, CACHE_LINE_BYTES // get_item_size(tile)):
            prefetch(tile, offset)


@jit_inline
def _traverse_tile(
    packed: PackedForest, root: int, tile: Pointer, n_steps: int, mask: int
) -> tuple:
    """Return the nodes that a tile's rows reach in `n_steps` steps."""
    a = b = c = d = e = f = g = h = root
    for _ in range(n_steps):
        a = step_to_child(packed, a, tile, mask)
        b = step_to_child(packed, b, advance(tile, 1), mask)
        c = step_to_child(packed, c, advance(tile, 2), mask)
        d = step_to_child(packed, d, advance(tile, 3), mask)
        e = step_to_child(packed, e, advance(tile, 4), mask)
        f = step_to_child(packed, f, advance(tile, 5), mask)
        g = step_to_child(packed, g, advance(tile, 6), mask)
        h = step_to_child(packed, h, advance(tile, 7), mask)
    return a, b, c, d, e, f, g, h


@jit_inner
def _advance_traversals(
    packed: PackedForest, block: TraversalScratch, n_active: int, mask: int
) -> int:
    """Advance the active traversals by a few steps, and return how many remain active."""
    traversals = block.traversals
    for _ in range(STEPS_PER_COMPACTION - 1):
        for index in range(n_active):
            row_bits = advance(block.ordered_bits, traversals[3 * index + 1])
            node = traversals[3 * index] = step_to_child(
                packed, np.int64(traversals[3 * index]), row_bits, mask
            )
            prefetch(packed.nodes, 2 * node)
    n_remaining = 0
    for index in range(n_active):
        offset, payload_index = traversals[3 * index + 1], traversals[3 * index + 2]
        start = np.int64(traversals[3 * index])
        next_node = step_to_child(packed, start, advance(block.ordered_bits, offset), mask)
        prefetch(packed.nodes, 2 * next_node)
        block.leaf_payloads[payload_index] = packed.nodes[2 * start]
        out = advance(traversals, 3 * n_remaining)
        out[0], out[1], out[2] = next_node, offset, payload_index
        n_remaining += next_node != start
    return n_remaining


@jit_inline
def _traverse_sparse_tiles(
    packed: PackedForest,
    block: TraversalScratch,
    root: int,
    n_rows: int,
    mask: int,
    leaf_payloads: Pointer,
) -> None:
    """Advance a tile's rows together until they diverge: sparse rows share long paths of zeros."""
    stack = block.traversals  # pairs of a node to visit and the mask of the lanes that reach it
    for tile_start in range(0, n_rows, LANES):
        tile = advance(block.ordered_bits, get_row_offset(packed, tile_start))
        stack[0], stack[1], stack_size = root, (1 << min(LANES, n_rows - tile_start)) - 1, 1
        while stack_size:
            stack_size -= 1
            node, lanes = np.int64(stack[2 * stack_size]), np.int64(stack[2 * stack_size + 1])
            while get_child_distance(packed, node):
                ordered_bits = advance(tile, get_feature_offset(packed, node, mask))
                right = lanes & compare_lanes_greater(ordered_bits, packed.nodes[2 * node])
                node += get_child_distance(packed, node)
                if right == lanes:
                    node += 1
                elif right:
                    stack[2 * stack_size], stack[2 * stack_size + 1] = node + 1, right
                    stack_size += 1
                    lanes -= right
            for lane in range(LANES):
                if lanes >> lane & 1:
                    leaf_payloads[tile_start + lane] = packed.nodes[2 * node]


@jit_inline
def _step_in_heap(heap: Pointer, node: int, tile: Pointer, lane: int, mask: int) -> int:
    bits = advance(tile, lane)[np.int64(heap[2 * node + 1]) & mask]
    return node + node + (bits > heap[2 * node])


@jit_inner
def _traverse_heap(
    packed: PackedForest,
    root: int,
    ordered_bits: Pointer,
    n_rows: int,
    mask: int,
    leaf_payloads: Pointer,
) -> None:
    """Traverse a heap with a register per row of a tile. Padding lanes write past `n_rows`."""
    heap = advance(packed.nodes, 2 * (root - 1))
    for tile_start in range(0, n_rows, LANES):
        tile = advance(ordered_bits, get_row_offset(packed, tile_start))
        a = b = c = d = e = f = g = h = 1
        for _ in range(packed.heap_depth):
            a, b = _step_in_heap(heap, a, tile, 0, mask), _step_in_heap(heap, b, tile, 1, mask)
            c, d = _step_in_heap(heap, c, tile, 2, mask), _step_in_heap(heap, d, tile, 3, mask)
            e, f = _step_in_heap(heap, e, tile, 4, mask), _step_in_heap(heap, f, tile, 5, mask)
            g, h = _step_in_heap(heap, g, tile, 6, mask), _step_in_heap(heap, h, tile, 7, mask)
        out = advance(leaf_payloads, tile_start)
        out[0], out[1], out[2], out[3] = heap[2 * a], heap[2 * b], heap[2 * c], heap[2 * d]
        out[4], out[5], out[6], out[7] = heap[2 * e], heap[2 * f], heap[2 * g], heap[2 * h]


@jit_inline
def is_unseen(packed: PackedForest, bits: Any) -> bool:
    """Return whether a slot's `bits` represent a category that the current tree has not seen."""
    return (bits == UNSEEN_LEFT) | (bits == (UNSEEN_RIGHT if packed.wide else UNSEEN_RIGHT + 2**32))


@jit_inline
def compute_path_length(packed: PackedForest, tree: int, row_bits: Pointer, mask: int) -> float:
    """Return a row's path length in an isolation tree, where an unseen category ends the path."""
    node, depth = packed.roots[tree], 0
    while get_child_distance(packed, node):
        depth += 1
        bits = np.int64(row_bits[get_feature_offset(packed, node, mask)])
        if is_unseen(packed, bits):
            return np.float64(depth)
        node = step_to_child(packed, node, row_bits, mask)
    return packed.values[np.int64(packed.nodes[2 * node])]


@jit_inline
def add_leaf(sums: Pointer, values: Pointer, leaf_payload: int, value_count: int) -> None:
    if leaf_payload < 0:
        sums[~leaf_payload] += 1.0
    else:
        for output_index in range(value_count):
            sums[output_index] += values[leaf_payload * value_count + output_index]


@jit_inner
def add_leaves(
    packed: PackedForest, sums: Pointer, leaf_payloads: Pointer, n_rows: int, value_count: int
) -> None:
    """Add one tree's leaf values to a block's sums. Loops with a constant count unroll."""
    values = packed.values
    if value_count == 1:
        for row in range(n_rows):
            add_leaf(advance(sums, row), values, leaf_payloads[row], 1)
    elif value_count == 2 and packed.n_value_rows:
        # Pure and mixed leaves alternate randomly, so a branch would often be mispredicted.
        for row in range(n_rows):
            leaf_payload = np.int64(leaf_payloads[row])
            pair = advance(
                select_branchless(leaf_payload < 0, packed.pure_pairs, values),
                2 * max(leaf_payload, ~leaf_payload),
            )
            first_tree, second = sums[2 * row] + pair[0], sums[2 * row + 1] + pair[1]
            sums[2 * row], sums[2 * row + 1] = first_tree, second
    else:
        for row in range(n_rows):
            add_leaf(advance(sums, row * value_count), values, leaf_payloads[row], value_count)
