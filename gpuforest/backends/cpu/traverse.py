"""Traversing a forest in blocks of rows. The counterpart of kernels/traverse.cu."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gpuforest._runtime.arrays import ceil_div, is_on_device, to_host
from gpuforest._runtime.jit import advance, get_pointer, jit_entry_point, to_pointers
from gpuforest._runtime.threads import make_slices, parallel_map
from gpuforest.backends.base import Backend
from gpuforest.backends.constants import LEAF_INDEX, LEAF_VALUE, NODE_ID
from gpuforest.backends.cpu.packing import PackedForest, get_packed_forest
from gpuforest.backends.cpu.row_blocks import (
    HAS_INFINITY,
    MatrixView,
    allocate_ordered_bits,
    clear_sparse,
    get_row_bytes,
    get_row_offset,
    get_slot_mask,
    load_rows,
    make_matrix_view,
    rank_categories,
)
from gpuforest.backends.cpu.single_row import predict_row
from gpuforest.backends.cpu.sweep import SWEEP_ROWS, build_sweep_forest, is_sweep_faster, sweep_rows
from gpuforest.backends.cpu.traversal_loops import (
    MIN_BLOCK_ROWS,
    PAYLOADS_PER_CACHE_LINE,
    TraversalScratch,
    add_leaf,
    add_leaves,
    allocate_traversal_scratch,
    compute_path_length,
    find_leaf_payloads,
    find_single_row_payloads,
)
from gpuforest.backends.cpu.vector_ir import LANES
from gpuforest.data.dataset import Dataset
from gpuforest.model.forest import Forest
from gpuforest.model.sampling import SamplingSpec

BLOCK_BYTES = 8 << 20  # of ordered bits
CACHED_BLOCK_BYTES = 1 << 20
ELEMENTS_PER_TRAVERSAL = 32  # reading this many costs about one traversal
MIN_TASK_TRAVERSALS = 1 << 13  # fewer do not amortize waking a thread
MAX_TASK_TRAVERSALS = 1 << 22  # bounds the latency of Ctrl-C
MIN_SWEEP_TRAVERSALS = 1 << 17  # fewer take under a millisecond, and the sweep seconds to compile
COUNTS_BYTES = 64 << 20  # of bootstrap counts at a time

_NO_SUMS, _NO_INTEGERS = np.empty((0, 0)), np.empty((0, 0), np.int32)


def apply(backend: Backend, forest: Forest, dataset: Dataset, node_ids: bool) -> np.ndarray:
    leaves = np.empty((dataset.n_rows, forest.n_trees), np.int32)
    payload_kind = NODE_ID if node_ids else LEAF_INDEX
    _run_traversal(backend, forest, dataset, payload_kind, range(forest.n_trees), leaves=leaves)
    return leaves


def predict(backend: Backend, forest: Forest, dataset: Dataset) -> np.ndarray:
    values = dataset.values
    if type(values) is np.ndarray and len(values) == 1:
        packed = get_packed_forest(forest, values.itemsize == 8, LEAF_VALUE, backend.n_threads)
        if not packed.n_categorical:
            return predict_row(packed, dataset)
    sums = np.zeros((dataset.n_rows, forest.value_count))
    _run_traversal(
        backend, forest, dataset, LEAF_VALUE, range(forest.n_trees), sums, divisor=forest.n_trees
    )
    return sums


def predict_out_of_bag(
    backend: Backend, forest: Forest, dataset: Dataset, sampling: SamplingSpec, first_tree: int
) -> np.ndarray:
    dataset = move_to_host(dataset)
    sums = np.zeros((dataset.n_rows, forest.value_count))
    n_trees = np.zeros(dataset.n_rows, np.int32)
    for batch in make_slices(forest.n_trees, max(1, COUNTS_BYTES // (4 * dataset.n_rows))):
        trees = range(batch.start, batch.stop)
        indices = range(first_tree + batch.start, first_tree + batch.stop)
        out_of_bag = (backend.compute_bootstrap_counts(sampling, indices) == 0).astype(np.int32)
        _run_traversal(
            backend, forest, dataset, LEAF_VALUE, trees, sums, active_tree_mask=out_of_bag
        )
        n_trees += out_of_bag.sum(axis=0, dtype=np.int32)
    sums /= np.maximum(n_trees, 1)[:, None]
    sums[n_trees == 0] = np.nan
    return sums


def move_to_host(dataset: Dataset) -> Dataset:
    return (
        replace(dataset, values=to_host(dataset.values))
        if is_on_device(dataset.values)
        else dataset
    )


def choose_block_rows(forest: Forest, packed: PackedForest) -> int:
    """Return the rows per block: few to stay in the cache, or many to amortize large trees."""
    preferred = MIN_BLOCK_ROWS if packed.heap_depth else 2 * forest.n_leaves // forest.n_trees
    max_bytes = min(max(2 * packed.nodes.nbytes, CACHED_BLOCK_BYTES), BLOCK_BYTES)
    n_rows = min(max(preferred, MIN_BLOCK_ROWS), max_bytes // get_row_bytes(packed))
    return max(LANES, n_rows - n_rows % LANES)


def run_on_rows(
    backend: Backend,
    dataset: Dataset,
    traversals_per_row: int,
    traverse_slice: Callable[[slice], bool],
) -> None:
    """Call `traverse_slice` on equal slices of the rows. It returns False on an infinity."""

    def run_and_check(row_slice: slice) -> None:
        if not traverse_slice(row_slice):
            values = dataset.values[row_slice]
            if dataset.is_sparse:
                dataset.raise_infinity_error(int(values.indices[np.isinf(values.data)].min()))
            dataset.raise_infinity_error(int(np.isinf(values).any(axis=0).argmax()))

    n_traversals = dataset.n_rows * traversals_per_row
    if isinstance(dataset.values, np.ndarray):
        n_traversals += dataset.values.size // ELEMENTS_PER_TRAVERSAL
    else:
        n_traversals *= 16  # trees on sparse data are much deeper
    n_threads = max(1, min(backend.n_threads, n_traversals // MIN_TASK_TRAVERSALS))
    n_tasks = n_threads * (1 + n_traversals // (n_threads * MAX_TASK_TRAVERSALS))
    parallel_map(
        run_and_check,
        make_slices(dataset.n_rows, max(1, ceil_div(dataset.n_rows, n_tasks))),
        n_threads,
    )


def _run_traversal(
    backend: Backend,
    forest: Forest,
    dataset: Dataset,
    payload_kind: int,
    trees: range,
    sums: np.ndarray = _NO_SUMS,
    leaves: np.ndarray = _NO_INTEGERS,
    active_tree_mask: np.ndarray = _NO_INTEGERS,
    divisor: int = 1,
) -> None:
    dataset = move_to_host(dataset)
    rows, _buffers = make_matrix_view(dataset.values)
    packed = get_packed_forest(forest, rows.get_item_size == 8, payload_kind, backend.n_threads)
    if (
        dataset.n_rows >= max(SWEEP_ROWS, MIN_SWEEP_TRAVERSALS // forest.n_trees)
        and not (rows.indptr or active_tree_mask.size)
        and SWEEP_ROWS * get_row_bytes(packed) <= BLOCK_BYTES
        and is_sweep_faster(forest, packed)
    ):
        key = ("sweep", packed.wide, payload_kind)
        sweep = forest.cached(key, lambda: build_sweep_forest(forest, packed))
        run_on_rows(
            backend,
            dataset,
            len(trees),
            lambda row_slice: sweep_rows(packed, sweep, rows, row_slice, sums, leaves),
        )
        return
    max_rows = choose_block_rows(forest, packed)
    min_trees = 1 if payload_kind == LEAF_VALUE else PAYLOADS_PER_CACHE_LINE
    is_isolation_forest = (
        forest.is_isolation_forest and payload_kind == LEAF_VALUE and packed.n_categorical > 0
    )

    def traverse_slice(row_slice: slice) -> bool:
        n_rows = min(max_rows, row_slice.stop - row_slice.start)
        block = allocate_traversal_scratch(
            allocate_ordered_bits(packed, rows, n_rows),
            n_rows,
            len(trees),
            min_trees,
            rows.indptr > 0,
        )
        bounds = (row_slice.start, row_slice.stop, trees.start, trees.stop)
        return _traverse_blocks(
            packed,
            rows,
            block,
            bounds,
            is_isolation_forest,
            active_tree_mask,
            divisor,
            sums,
            leaves,
        )

    run_on_rows(backend, dataset, len(trees), traverse_slice)


@jit_entry_point
def _traverse_blocks(
    packed_arrays: PackedForest,
    rows: MatrixView,
    block_arrays: TraversalScratch,
    bounds: tuple[int, int, int, int],
    is_isolation_forest: bool,
    active_tree_mask: np.ndarray,
    divisor: int,
    sums: np.ndarray,
    leaves: np.ndarray,
) -> bool:
    """Fill `leaves`, or add the leaf values to `sums`. Return False if a row has an infinity.

    `active_tree_mask` has shape (n_trees, n_rows), or is empty to add all trees.
    """
    packed, block = to_pointers(packed_arrays), to_pointers(block_arrays)
    first_row, stop_row, first_tree, stop_tree = bounds
    value_count, n_trees, mask_stride = sums.shape[1], leaves.shape[1], active_tree_mask.shape[1]
    for block_start in range(first_row, stop_row, block.n_rows):
        n_rows = min(block.n_rows, stop_row - block_start)
        input_flags = load_rows(packed, rows, block_start, n_rows, block.ordered_bits, 0)
        if input_flags & HAS_INFINITY:
            return False
        mask = get_slot_mask(packed, input_flags)
        block_sums = advance(get_pointer(sums), block_start * value_count)
        for first in range(first_tree, stop_tree, block.n_trees):
            stop = min(first + block.n_trees, stop_tree)
            if is_isolation_forest:
                for tree in range(first, stop):
                    rank_categories(packed, tree, n_rows, block.ordered_bits, mask)
                    for row in range(n_rows):
                        row_bits = advance(block.ordered_bits, get_row_offset(packed, row))
                        block_sums[row] += compute_path_length(packed, tree, row_bits, mask)
                continue
            block_mask = advance(
                get_pointer(active_tree_mask), (first - first_tree) * mask_stride + block_start
            )
            if n_rows == 1 and packed.n_categorical:
                find_single_row_payloads(packed, block, mask, first, stop)
            else:
                find_leaf_payloads(
                    packed,
                    block,
                    n_rows,
                    mask,
                    first,
                    stop,
                    block_mask,
                    mask_stride,
                    min(mask_stride, 1),
                )
            if n_trees:
                for row in range(n_rows):
                    out = advance(get_pointer(leaves), (block_start + row) * n_trees + first)
                    for tree in range(stop - first):
                        out[tree] = block.leaf_payloads[tree * n_rows + row]
                continue
            for tree in range(stop - first):
                leaf_payloads = advance(block.leaf_payloads, tree * n_rows)
                if not mask_stride:
                    add_leaves(packed, block_sums, leaf_payloads, n_rows, value_count)
                    continue
                for row in range(n_rows):
                    if block_mask[tree * mask_stride + row]:
                        row_sums = advance(block_sums, row * value_count)
                        add_leaf(row_sums, packed.values, leaf_payloads[row], value_count)
        for index in range(n_rows * value_count):
            block_sums[index] /= divisor
        clear_sparse(packed, rows, block_start, n_rows, block.ordered_bits)
    return True
