"""Counting the trees in which two rows share a leaf. The counterpart of kernels/proximity.cu."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpuforest._runtime.arrays import ceil_div
from gpuforest._runtime.jit import (
    Pointer,
    advance,
    get_pointer,
    jit_entry_point,
    jit_inline,
    to_pointers,
)
from gpuforest._runtime.threads import make_slices, parallel_map
from gpuforest.backends.base import Backend
from gpuforest.model.forest import Forest

TREES_PER_TASK = 16  # a cache line of a row's leaves
PAIRS_PER_TASK = 1 << 28  # if all rows shared every leaf; bounds the latency of Ctrl-C
MIN_TASK_ROWS = 64


class LeafIndex(NamedTuple):
    leaf_start: Pointer  # int64 (n_trees + 1,)
    first_member: Pointer  # int64 (n_leaves + 1,)
    members: Pointer  # int32 (n_trees * n_rows,): row indices, grouped by leaf
    n_trees: int
    n_rows: int


def index_rows(backend: Backend, forest: Forest, leaves: np.ndarray) -> LeafIndex:
    first_member = np.zeros(forest.n_leaves + 1, np.int64)
    first_member[-1] = leaves.size
    members = np.empty(leaves.size, np.int32)
    leaf_start = forest.leaf_start.astype(np.int64)
    index = LeafIndex(leaf_start, first_member, members, forest.n_trees, len(leaves))
    parallel_map(
        lambda trees: _list_members(index, leaves, trees.start, trees.stop),
        make_slices(forest.n_trees, TREES_PER_TASK),
        backend.n_threads,
    )
    return index


def compute_proximity(backend: Backend, index: LeafIndex, leaves: np.ndarray) -> np.ndarray:
    result = np.zeros((len(leaves), index.n_rows))
    _map_row_blocks(
        backend,
        index,
        len(leaves),
        lambda rows: _compute_proximity(index, leaves[rows], result[rows]),
    )
    return result


def find_smallest_ranks(
    backend: Backend, index: LeafIndex, leaves: np.ndarray, ranks: np.ndarray
) -> None:
    """Fill each row of `ranks` with its smallest ranks, in any order."""

    def search_slice(rows: slice) -> None:
        shared_leaf_counts, neighbors = (
            np.zeros(index.n_rows, np.int32),
            np.empty(index.n_rows + 1, np.int32),
        )
        _find_smallest_ranks(index, leaves[rows], shared_leaf_counts, neighbors, ranks[rows])

    _map_row_blocks(backend, index, len(leaves), search_slice)


def _map_row_blocks(backend: Backend, index: LeafIndex, n_rows: int, task: Callable) -> None:
    size = max(MIN_TASK_ROWS, PAIRS_PER_TASK // len(index.members))
    parallel_map(
        task, make_slices(n_rows, min(size, ceil_div(n_rows, backend.n_threads))), backend.n_threads
    )


@jit_entry_point
def _list_members(arrays: LeafIndex, leaf_array: np.ndarray, first: int, stop: int) -> None:
    """Group the rows by leaf with a counting sort, which fills each leaf from its end."""
    index, leaves = to_pointers(arrays), get_pointer(leaf_array)
    for row in range(index.n_rows):
        for tree in range(first, stop):
            index.first_member[index.leaf_start[tree] + leaves[row * index.n_trees + tree]] += 1
    end = first * index.n_rows
    for leaf in range(index.leaf_start[first], index.leaf_start[stop]):
        end += index.first_member[leaf]
        index.first_member[leaf] = end
    for row in range(index.n_rows - 1, -1, -1):
        for tree in range(first, stop):
            leaf = index.leaf_start[tree] + leaves[row * index.n_trees + tree]
            index.first_member[leaf] -= 1
            index.members[index.first_member[leaf]] = row


@jit_entry_point
def _compute_proximity(arrays: LeafIndex, leaves: np.ndarray, result: np.ndarray) -> None:
    index = to_pointers(arrays)
    for row in range(len(leaves)):
        shared_leaf_counts = advance(get_pointer(result), row * index.n_rows)
        for tree in range(index.n_trees):
            leaf = index.leaf_start[tree] + leaves[row, tree]
            for position in range(index.first_member[leaf], index.first_member[leaf + 1]):
                shared_leaf_counts[index.members[position]] += 1.0
        for other in range(index.n_rows):
            shared_leaf_counts[other] /= index.n_trees


@jit_entry_point
def _find_smallest_ranks(
    arrays: LeafIndex,
    leaves: np.ndarray,
    count_buffer: np.ndarray,
    neighbor_buffer: np.ndarray,
    ranks: np.ndarray,
) -> None:
    index, shared_leaf_counts, neighbors = (
        to_pointers(arrays),
        get_pointer(count_buffer),
        get_pointer(neighbor_buffer),
    )
    heap_size = ranks.shape[1]
    for row in range(len(leaves)):
        n_neighbors = 0
        for tree in range(index.n_trees):
            leaf = index.leaf_start[tree] + leaves[row, tree]
            for position in range(index.first_member[leaf], index.first_member[leaf + 1]):
                other = index.members[position]
                neighbors[n_neighbors] = other
                n_neighbors += shared_leaf_counts[other] == 0
                shared_leaf_counts[other] += 1
        # Of the rows that share no leaf with this one, only the first `heap_size` can qualify.
        heap = advance(get_pointer(ranks), row * heap_size)
        for other in range(heap_size - 1, -1, -1):
            _sift_down(
                heap,
                heap_size,
                other,
                (index.n_trees - shared_leaf_counts[other]) * index.n_rows + other,
            )
        for position in range(n_neighbors):
            other = neighbors[position]
            rank = (index.n_trees - shared_leaf_counts[other]) * index.n_rows + other
            shared_leaf_counts[other] = 0
            if rank < heap[0] and other >= heap_size:
                _sift_down(heap, heap_size, 0, rank)


@jit_inline
def _sift_down(heap: Pointer, size: int, parent: int, rank: int) -> None:
    """Insert `rank` at index `parent` of a max-heap, and sift it down."""
    while 2 * parent + 1 < size:
        child = 2 * parent + 1
        if child + 1 < size and heap[child + 1] > heap[child]:
            child += 1
        if heap[child] <= rank:
            break
        heap[parent] = heap[child]
        parent = child
    heap[parent] = rank
