"""Interventional SHAP values. The counterpart of kernels/shap_background.cuh.

backends/shap_request.py has the formulas. A row *violates* a feature if it leaves the path at a
split on it. A pair of a row and a background row is *active* while no feature is violated by both.
A tile of rows traverses a tree with a batch of background rows, each of which has a bit mask of its
active pairs. Few pairs are active at a leaf, and only those cost arithmetic.
"""

from typing import NamedTuple

import numpy as np

from gpuforest._runtime.jit import (
    Pointer,
    advance,
    count_trailing_zeros,
    get_pointer,
    is_set,
    jit_entry_point,
    jit_inline,
    jit_inner,
    select_branchless,
    to_pointers,
)
from gpuforest.backends.cpu.shap_routing import TILE, get_constant_value, is_nonconstant, route_rows
from gpuforest.backends.cpu.simd import compare_lanes_at_most
from gpuforest.backends.cpu.vector_ir import LANES
from gpuforest.backends.shap_request import NEGLIGIBLE_COUNT, BackgroundWeights
from gpuforest.model.forest import MISSING_LEFT
from gpuforest.model.shap_forest import ShapArrays

WORDS = 3  # of a bit mask: one for the rows, and the others for the background rows
BACKGROUND_BATCH = (WORDS - 1) * TILE
_MIN_MERGED_ENTRIES = 12
_HASH_MULTIPLIER = 0x1E3779B97F4A7C15
_HASH_SIZE = 512

# A slot is the traversal's stack frame for one depth. These are the offsets of its fields.
GOES_RIGHT = 0  # a bit mask
WAS_ON_PATH = GOES_RIGHT + WORDS  # a bit mask: no previous split on the feature is violated
IS_ON_PATH = WAS_ON_PATH + WORDS  # the same, including the edge to the current child
NEW_VIOLATORS = IS_ON_PATH + WORDS  # the active rows that first violate the feature at that edge
FEATURE_BIT = NEW_VIOLATORS + 1  # 1 << the depth of the path's first split on the feature
ENTRY_COUNT = FEATURE_BIT + 1
ENTRIES = ENTRY_COUNT + 1  # one for each background row with an active pair
# The fields of an entry. Its signature combines the `FEATURE_BIT` of the violated features.
BACKGROUND_ROW, VIOLATION_COUNT, ACTIVE_ROWS, SIGNATURE = range(4)
ENTRY = 4
SLOT = ENTRIES + ENTRY * BACKGROUND_BATCH


class Scratch(NamedTuple):
    slots: np.ndarray
    directions: np.ndarray
    violated: np.ndarray  # per background row: the offsets in `totals` of its violated features
    row_violations: np.ndarray  # per row: the number of violated features
    losses: np.ndarray  # per row: the running sum of the leaves' negative terms; it may wrap
    multiplicities: np.ndarray  # per entry of a leaf: the background rows that it represents
    hash_table: np.ndarray  # entry indices by signature; they may be stale
    discarded: np.ndarray  # four rows of totals that are never read


def allocate_scratch(n_slots: int, count_limit: int) -> Scratch:
    return Scratch(
        slots=np.empty((n_slots + 1) * SLOT, np.int64),
        directions=np.empty(TILE),
        violated=np.zeros(BACKGROUND_BATCH * count_limit + 4, np.int64),
        row_violations=np.zeros(TILE, np.int64),
        losses=np.zeros(TILE, np.int64),
        multiplicities=np.zeros(BACKGROUND_BATCH, np.int64),
        hash_table=np.zeros(_HASH_SIZE, np.int64),
        discarded=np.zeros(4 * TILE, np.int64),
    )


def pad_rows(feature_values: np.ndarray, multiple: int) -> np.ndarray:
    """Append zeros to the last axis, so that routing can read whole words."""
    return np.pad(feature_values, ((0, 0), (0, -feature_values.shape[1] % multiple)))


@jit_entry_point
def accumulate_background_terms(
    arrays: ShapArrays,
    background_weights: BackgroundWeights,
    column: int,
    feature_values: np.ndarray,
    background_values: np.ndarray,
    background_size: int,
    totals: np.ndarray,
    scratch: Scratch,
    cancel: np.ndarray,
) -> None:
    """Add all terms to `totals`, of shape (n_used_features, n_rows).

    `feature_values` is padded to a multiple of `TILE`, and `background_values` to one batch.
    """
    trees, weights = to_pointers(arrays), to_pointers(background_weights)
    n_rows = totals.shape[1]
    for tile_start in range(0, n_rows, TILE):
        inputs = (
            advance(get_pointer(feature_values), tile_start),
            feature_values.shape[1],
            get_pointer(background_values),
        )
        output = advance(get_pointer(totals), tile_start), n_rows
        _init_root_slot(get_pointer(scratch.slots), min(TILE, n_rows - tile_start), background_size)
        for index in range(len(arrays.quadrature_batches)):
            if is_set(get_pointer(cancel)):
                return
            batch = advance(trees.quadrature_batches, 4 * index)
            _traverse_tree(trees, weights, batch, column, inputs, output, to_pointers(scratch))


@jit_inline
def _init_root_slot(slot: Pointer, size: int, background_size: int) -> None:
    for background_row in range(background_size):
        entry = advance(slot, ENTRIES + background_row * ENTRY)
        entry[BACKGROUND_ROW], entry[VIOLATION_COUNT], entry[SIGNATURE] = background_row, 0, 0
        entry[ACTIVE_ROWS] = -1 if size == TILE else (1 << size) - 1
    slot[ENTRY_COUNT] = background_size


@jit_inner
def _traverse_tree(
    trees: ShapArrays,
    weights: BackgroundWeights,
    batch: Pointer,
    column: int,
    inputs: tuple,
    output: tuple,
    scratch: Scratch,
) -> None:
    totals, stride = output
    root, tree, scale = int(np.int64(batch[0])), batch[1], 1 / trees.unit[column]
    split, side, depth, is_returning = root, 0, 0, False
    while True:  # each iteration enters or leaves the edge from `split` to its child `side`
        slot, total_offset = advance(scratch.slots, depth * SLOT), trees.feature[split] * stride
        if not is_returning:
            if side == 0:
                _route_split(trees, tree, split, depth, inputs, scratch)
            child = trees.children[2 * split + side]
            value = get_constant_value(trees, child, column) - weights.origin[column]
            has_terms = value != 0 if child < 0 else is_nonconstant(trees, 2 * split + side, column)
            if has_terms and _descend(slot, side, total_offset, weights.count_limit, scratch):
                _update_violators(slot, advance(totals, total_offset), 1, scratch)
                if child >= 0:
                    split, side, depth = child, 0, depth + 1
                    continue
                _merge_entries(advance(slot, SLOT), depth, scratch)
                _add_leaf_terms(advance(slot, SLOT), value * scale, totals, weights, scratch)
                is_returning = True
        if is_returning:
            _update_violators(slot, advance(totals, total_offset), -1, scratch)
        is_returning = side == 1
        if side == 0:
            side = 1
        elif split == root:
            return
        else:
            split, side, depth = trees.parent[split] >> 1, trees.parent[split] & 1, depth - 1


@jit_inline
def _route_split(
    trees: ShapArrays, tree: int, split: int, depth: int, inputs: tuple, scratch: Scratch
) -> None:
    feature_values, stride, background_values = inputs
    slot, feature = advance(scratch.slots, depth * SLOT), trees.feature[split]
    is_first = trees.previous_split[split] < 0
    previous_slot = advance(scratch.slots, max(0, trees.previous_split[split] >> 1) * SLOT)
    slot[FEATURE_BIT] = select_branchless(is_first, 1 << (depth & 63), previous_slot[FEATURE_BIT])
    for word in range(WORDS):
        values = advance(feature_values, feature * stride)
        if word:
            values = advance(background_values, feature * BACKGROUND_BATCH + (word - 1) * TILE)
        slot[GOES_RIGHT + word] = _find_right_rows(trees, tree, split, values, scratch.directions)
        slot[WAS_ON_PATH + word] = previous_slot[IS_ON_PATH + word] | -np.int64(is_first)


@jit_inline
def _find_right_rows(
    trees: ShapArrays, tree: int, split: int, values: Pointer, directions: Pointer
) -> int:
    """Return a bit mask of the `TILE` rows that go right."""
    if trees.category_start[trees.feature[split]] >= 0:
        route_rows(trees, tree, split, values, TILE, directions)
        return _compare_at_most(directions, 0.0, False)
    return ~_compare_at_most(values, trees.threshold[split], trees.flags[split] & MISSING_LEFT != 0)


@jit_inline
def _compare_at_most(values: Pointer, threshold: float, includes_missing: bool) -> int:
    mask = 0
    for first in range(0, TILE, LANES):
        mask |= compare_lanes_at_most(advance(values, first), threshold, includes_missing) << first
    return mask


@jit_inline
def _descend(
    slot: Pointer, side: int, total_offset: int, count_limit: int, scratch: Scratch
) -> bool:
    """Fill the child's entries, and return whether it has any."""
    for word in range(WORDS):
        slot[IS_ON_PATH + word] = slot[WAS_ON_PATH + word] & (slot[GOES_RIGHT + word] ^ (side - 1))
    on_path_rows, feature_bit = slot[IS_ON_PATH], slot[FEATURE_BIT]
    entry, child_entry = advance(slot, ENTRIES), advance(slot, SLOT + ENTRIES)
    entry_count = active_rows = 0
    for _ in range(slot[ENTRY_COUNT]):  # without branches, which would be unpredictable
        background_row, count = entry[BACKGROUND_ROW], entry[VIOLATION_COUNT]
        word, bit = 1 + (background_row >> 6), background_row & 63
        is_on_path = slot[IS_ON_PATH + word] >> bit & 1
        is_violation = (slot[WAS_ON_PATH + word] >> bit & 1) - is_on_path
        active = entry[ACTIVE_ROWS] & (on_path_rows | -is_on_path)
        signature = entry[SIGNATURE] | feature_bit & -is_violation
        scratch.violated[background_row * count_limit + count] = total_offset
        target = advance(child_entry, entry_count * ENTRY)
        target[BACKGROUND_ROW], target[VIOLATION_COUNT] = background_row, count + is_violation
        target[ACTIVE_ROWS], target[SIGNATURE] = active, signature
        entry_count += active != 0
        active_rows |= active
        entry = advance(entry, ENTRY)
    slot[SLOT + ENTRY_COUNT] = entry_count
    slot[NEW_VIOLATORS] = active_rows & slot[WAS_ON_PATH] & ~on_path_rows
    return entry_count > 0


@jit_inline
def _update_violators(slot: Pointer, total: Pointer, sign: int, scratch: Scratch) -> None:
    """Enter or leave an edge. The increase of the running sums below it is its feature's loss."""
    rows = slot[NEW_VIOLATORS]
    while rows:
        row = count_trailing_zeros(rows)
        rows &= rows - 1
        scratch.row_violations[row] += sign
        total[row] += sign * scratch.losses[row]


@jit_inline
def _merge_entries(slot: Pointer, depth: int, scratch: Scratch) -> None:
    """Merge a leaf's entries that violate the same features. A hash collision prevents a merge."""
    entries, multiplicities = advance(slot, ENTRIES), scratch.multiplicities
    if slot[ENTRY_COUNT] < _MIN_MERGED_ENTRIES or depth >= 64:  # deeper signatures are ambiguous
        for index in range(_MIN_MERGED_ENTRIES if depth < 64 else BACKGROUND_BATCH):
            multiplicities[index] = 1
        return
    merged_count = 0
    for index in range(slot[ENTRY_COUNT]):
        signature = entries[index * ENTRY + SIGNATURE]
        for field in range(ENTRY):
            entries[merged_count * ENTRY + field] = entries[index * ENTRY + field]
        multiplicities[merged_count] = 0
        hash_index = signature * _HASH_MULTIPLIER >> 55 & (_HASH_SIZE - 1)
        match = min(scratch.hash_table[hash_index], merged_count)
        is_equal = entries[match * ENTRY + SIGNATURE] == signature
        match = select_branchless(is_equal, match, merged_count)
        scratch.hash_table[hash_index] = match
        multiplicities[match] += 1
        merged_count += match == merged_count
    slot[ENTRY_COUNT] = merged_count


@jit_inline
def _add_leaf_terms(
    slot: Pointer, value: float, totals: Pointer, weights: BackgroundWeights, scratch: Scratch
) -> None:
    for entry_index in range(slot[ENTRY_COUNT]):
        entry = advance(slot, ENTRIES + entry_index * ENTRY)
        count, active = entry[VIOLATION_COUNT], entry[ACTIVE_ROWS]
        violated = advance(scratch.violated, entry[BACKGROUND_ROW] * weights.count_limit)
        gain_factor, multiplicity = weights.reciprocal[count], scratch.multiplicities[entry_index]
        # Most active pairs have few violations, and a loop of that length would be mispredicted.
        first = _get_total(totals, violated, 0, count, scratch)
        second = _get_total(totals, violated, 1, count, scratch)
        third = _get_total(totals, violated, 2, count, scratch)
        fourth = _get_total(totals, violated, 3, count, scratch)
        while active:
            row = count_trailing_zeros(active)
            active &= active - 1
            row_count = scratch.row_violations[row]
            smaller = min(min(count, row_count), NEGLIGIBLE_COUNT)
            index = smaller * weights.count_limit + max(count, row_count)
            weight = value * weights.inverse_binomial[index]
            loss = np.int64(np.rint(weight * weights.reciprocal[row_count]))
            scratch.losses[row] += multiplicity * loss
            gain = multiplicity * np.int64(np.rint(weight * gain_factor))
            first[row] += gain
            second[row] += gain
            third[row] += gain
            fourth[row] += gain
            position = 4
            while position < count:
                totals[violated[position] + row] += gain
                position += 1


@jit_inline
def _get_total(
    totals: Pointer, violated: Pointer, position: int, count: int, scratch: Scratch
) -> Pointer:
    total = advance(totals, violated[position])
    return select_branchless(position < count, total, advance(scratch.discarded, position * TILE))
