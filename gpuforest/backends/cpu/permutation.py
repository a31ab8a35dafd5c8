"""Predictions with one feature permuted. The counterpart of kernels/permutation.cu.

A first traversal records each row's leaf in each tree, and a mask of which of 32 features are on
its path. For a permuted feature, only the paths that contain it are traversed again. All leaves are
then added in tree order, so the sums are bit-identical to a full prediction.
"""

from typing import NamedTuple

import numpy as np

from gpuforest._runtime.arrays import ceil_div
from gpuforest._runtime.jit import (
    Pointer,
    advance,
    get_pointer,
    is_set,
    jit_entry_point,
    jit_inner,
    to_pointers,
)
from gpuforest._runtime.threads import make_cancel_flag, make_slices, parallel_map
from gpuforest.backends.base import Backend
from gpuforest.backends.constants import LEAF_VALUE
from gpuforest.backends.cpu.packing import LANES, PackedForest, get_packed_forest
from gpuforest.backends.cpu.row_blocks import (
    HAS_MISSING,
    MatrixView,
    allocate_ordered_bits,
    clear_sparse,
    get_row_offset,
    get_slot_mask,
    load_rows,
    make_matrix_view,
    rank_categories,
    store_value,
)
from gpuforest.backends.cpu.traversal_loops import (
    TraversalScratch,
    add_leaves,
    allocate_traversal_scratch,
    find_leaf_payloads,
    get_child_distance,
    get_feature_offset,
    step_to_child,
)
from gpuforest.backends.cpu.traverse import MIN_TASK_TRAVERSALS, choose_block_rows, move_to_host
from gpuforest.data.dataset import Dataset
from gpuforest.model.forest import Forest

FEATURES_PER_MASK = 32  # features per traced traversal
TRACE_BYTES = 16 << 20  # of traces, per thread


class _Permutations(NamedTuple):
    features: Pointer  # int32; -1 permutes nothing
    columns: Pointer  # float64 (n_features, n_rows)
    permutation_indices: Pointer  # int32 (n_repeats, n_rows)
    sums: Pointer  # float64 (n_features, n_repeats, n_rows, value_count)
    n_features: int
    n_repeats: int
    n_rows: int
    value_count: int
    first_tree: int
    stop_tree: int
    input_flags: int  # HAS_MISSING if a permuted value may be NaN


class _Trace(NamedTuple):
    leaf_payloads: Pointer  # int32 (n_trees, n_block_rows)
    feature_masks: Pointer  # int32, the same shape: the permuted features on each path
    bit_of_slot: Pointer  # int32 (n_slots,): the slot's bit in `feature_masks`


def prepare_rows(backend: Backend, dataset: Dataset) -> Dataset:
    """Return the rows in the layout that `predict_shuffled` reads."""
    return move_to_host(dataset)


def predict_shuffled(
    backend: Backend,
    forest: Forest,
    trees: range,
    dataset: Dataset,
    selected_rows: np.ndarray,
    permutation_indices: np.ndarray,
    features: np.ndarray,
) -> np.ndarray:
    """Predict `selected_rows` with each of `features` permuted; see `PermutationStage`."""
    values = dataset.values[selected_rows]
    rows, _buffers = make_matrix_view(values)
    packed = get_packed_forest(forest, rows.get_item_size == 8, LEAF_VALUE, backend.n_threads)
    columns = values[:, features].toarray() if dataset.is_sparse else values[:, features]
    sums = np.zeros((len(features), *permutation_indices.shape, forest.value_count))
    permutations = _Permutations(
        features=features,
        columns=np.ascontiguousarray(columns.T, np.float64),
        permutation_indices=permutation_indices,
        sums=sums,
        n_features=len(features),
        n_repeats=len(permutation_indices),
        n_rows=len(selected_rows),
        value_count=forest.value_count,
        first_tree=trees.start,
        stop_tree=trees.stop,
        input_flags=HAS_MISSING if np.isnan(columns).any() else 0,
    )
    max_rows = min(choose_block_rows(forest, packed), max(LANES, TRACE_BYTES // (8 * len(trees))))
    cancel = make_cancel_flag()

    def predict_slice(row_slice: slice) -> None:
        n_rows = min(max_rows, row_slice.stop - row_slice.start)
        block = allocate_traversal_scratch(
            allocate_ordered_bits(packed, rows, n_rows), n_rows, len(trees)
        )
        leaf_payloads, feature_masks = np.empty((2, len(trees) * n_rows), np.int32)
        trace = _Trace(leaf_payloads, feature_masks, np.empty(packed.n_slots, np.int32))
        _predict_shuffled(
            packed, rows, block, permutations, trace, row_slice.start, row_slice.stop, cancel
        )

    n_traversals = len(trees) * len(features) * permutation_indices.size
    n_threads = max(1, min(backend.n_threads, n_traversals // MIN_TASK_TRAVERSALS))
    parallel_map(
        predict_slice,
        make_slices(len(selected_rows), ceil_div(len(selected_rows), n_threads)),
        n_threads,
        cancel,
    )
    return sums


@jit_entry_point
def _predict_shuffled(
    packed_arrays: PackedForest,
    rows: MatrixView,
    block_arrays: TraversalScratch,
    permutation_arrays: _Permutations,
    trace_arrays: _Trace,
    first_row: int,
    stop_row: int,
    cancel: np.ndarray,
) -> None:
    packed, block = to_pointers(packed_arrays), to_pointers(block_arrays)
    permutations, trace = to_pointers(permutation_arrays), to_pointers(trace_arrays)
    for block_start in range(first_row, stop_row, block.n_rows):
        n_rows = min(block.n_rows, stop_row - block_start)
        mask = get_slot_mask(
            packed,
            load_rows(
                packed, rows, block_start, n_rows, block.ordered_bits, permutations.input_flags
            ),
        )
        for index in range(permutations.n_features):
            if index % FEATURES_PER_MASK == 0:
                _trace_paths(packed, block, n_rows, mask, permutations, index, trace)
            feature, feature_bit = permutations.features[index], 1 << index % FEATURES_PER_MASK
            column = advance(permutations.columns, index * permutations.n_rows)
            for repeat in range(permutations.n_repeats + 1):  # the last one restores the column
                is_restoring = repeat == permutations.n_repeats
                permutation_indices = advance(
                    permutations.permutation_indices, repeat * permutations.n_rows + block_start
                )
                for row in range(n_rows if feature >= 0 and packed.slot[feature] else 0):
                    value = column[block_start + row if is_restoring else permutation_indices[row]]
                    row_bits = advance(block.ordered_bits, get_row_offset(packed, row))
                    store_value(packed, row_bits, feature, value)
                if is_set(get_pointer(cancel)):
                    return
                if not is_restoring:
                    first_sum = (
                        index * permutations.n_repeats + repeat
                    ) * permutations.n_rows + block_start
                    sums = advance(permutations.sums, first_sum * permutations.value_count)
                    _traverse_masked(
                        packed, block, n_rows, mask, permutations, trace, feature_bit, sums
                    )
        clear_sparse(packed, rows, block_start, n_rows, block.ordered_bits)


@jit_inner
def _trace_paths(
    packed: PackedForest,
    block: TraversalScratch,
    n_rows: int,
    mask: int,
    permutations: _Permutations,
    first_index: int,
    trace: _Trace,
) -> None:
    for slot in range(packed.n_slots):
        trace.bit_of_slot[slot] = 0
    for index in range(first_index, min(first_index + FEATURES_PER_MASK, permutations.n_features)):
        feature = permutations.features[index]
        if feature >= 0 and packed.slot[feature]:
            for slot_offset in range(3 if packed.category_counts[feature] else 1):
                trace.bit_of_slot[packed.slot[feature] + slot_offset] = (
                    1 << index % FEATURES_PER_MASK
                )
    for tree in range(permutations.first_tree, permutations.stop_tree):
        rank_categories(packed, tree, n_rows, block.ordered_bits, mask)
        for row in range(n_rows):
            row_bits = advance(block.ordered_bits, get_row_offset(packed, row))
            node, feature_masks = packed.roots[tree], 0
            while get_child_distance(packed, node):
                slot = get_feature_offset(packed, node, packed.missing_left - 1) // LANES
                feature_masks |= trace.bit_of_slot[slot]
                node = step_to_child(packed, node, row_bits, mask)
            offset = (tree - permutations.first_tree) * n_rows + row
            trace.leaf_payloads[offset], trace.feature_masks[offset] = (
                packed.nodes[2 * node],
                feature_masks,
            )


@jit_inner
def _traverse_masked(
    packed: PackedForest,
    block: TraversalScratch,
    n_rows: int,
    mask: int,
    permutations: _Permutations,
    trace: _Trace,
    feature_bit: int,
    sums: Pointer,
) -> None:
    for first in range(permutations.first_tree, permutations.stop_tree, block.n_trees):
        stop = min(first + block.n_trees, permutations.stop_tree)
        trace_offset = (first - permutations.first_tree) * n_rows
        for offset in range((stop - first) * n_rows):
            block.leaf_payloads[offset] = trace.leaf_payloads[trace_offset + offset]
        feature_masks = advance(trace.feature_masks, trace_offset)
        find_leaf_payloads(
            packed, block, n_rows, mask, first, stop, feature_masks, n_rows, feature_bit
        )
        for tree in range(stop - first):
            leaf_payloads = advance(block.leaf_payloads, tree * n_rows)
            add_leaves(packed, sums, leaf_payloads, n_rows, permutations.value_count)
    for index in range(n_rows * permutations.value_count):
        sums[index] /= permutations.stop_tree - permutations.first_tree
