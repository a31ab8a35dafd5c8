"""Selection of the splits that pruning keeps, on the CPU."""

import heapq

import numpy as np

from gpuforest._runtime.jit import Pointer, get_pointer, jit_entry_point, jit_inline
from gpuforest.backends.base import Backend
from gpuforest.model.forest import Forest
from gpuforest.model.nodes import SplitStatistics, compute_global_children, find_root_splits


def select_best_first(
    backend: Backend, batch: Forest, priority: np.ndarray, max_splits: int
) -> np.ndarray:
    keep_mask, children = np.zeros(len(priority), bool), compute_global_children(batch)
    max_splits = min(max_splits, len(priority))
    _select_best_first(find_root_splits(batch), children, priority, max_splits, keep_mask)
    return keep_mask


def select_by_alpha(
    backend: Backend, batch: Forest, statistics: SplitStatistics, ccp_alpha: float
) -> np.ndarray:
    keep_mask = compute_effective_alphas(batch, statistics)[0] > ccp_alpha
    _reject_descendants(compute_global_children(batch), keep_mask)
    return keep_mask


def compute_effective_alphas(
    forest: Forest, statistics: SplitStatistics
) -> tuple[np.ndarray, np.ndarray]:
    """Return the alpha at which each split's subtree is pruned, and the impurity that this adds.

    The alpha is infinite for a split that is only pruned with an ancestor. Pruning and the pruning
    path both use these values, so an alpha from the path reproduces its tree.
    """
    split_start = forest.split_start
    gains = statistics.gain / statistics.weight[np.repeat(split_start[:-1], np.diff(split_start))]
    alphas, children = np.empty(len(gains)), compute_global_children(forest)
    _merge_branches(children, gains, alphas, np.empty((3, len(gains)), np.int64))
    return alphas, gains


@jit_entry_point
def _reject_descendants(children: np.ndarray, keep_mask: np.ndarray) -> None:
    for split in range(len(children)):
        for direction in range(2):
            if not keep_mask[split] and children[split, direction] >= 0:
                keep_mask[children[split, direction]] = False


@jit_entry_point
def _select_best_first(
    roots: np.ndarray,
    children: np.ndarray,
    priority: np.ndarray,
    max_splits: int,
    keep_mask: np.ndarray,
) -> None:
    for root in roots:
        frontier = [(-priority[root], np.intp(root))]
        for _ in range(max_splits):
            if not frontier:
                break
            split = heapq.heappop(frontier)[1]
            keep_mask[split] = True
            for direction in range(2):
                child = np.intp(children[split, direction])
                if child >= 0:
                    heapq.heappush(frontier, (-priority[child], child))


@jit_entry_point
def _merge_branches(
    children: np.ndarray, gains: np.ndarray, alphas: np.ndarray, scratch: np.ndarray
) -> None:
    """Bottom-up, merge into each split the descendant branches whose alpha is at least its own.

    A branch's alpha is its gain per split. Each split heads a heap of its subtree's branches.
    """
    alpha = get_pointer(alphas)
    first, second = get_pointer(scratch[0]), get_pointer(scratch[1])
    size = get_pointer(scratch[2])
    for split in range(len(children) - 1, -1, -1):
        left, right = max(children[split, 0], -1), max(children[split, 1], -1)
        heap = _meld_heaps(left, right, alpha, first, second)
        alpha[split], size[split] = gains[split], 1
        while heap >= 0 and alpha[heap] >= alpha[split]:
            gains[split] += gains[heap]
            size[split] += size[heap]
            alpha[split] = gains[split] / size[split]
            alpha[heap] = np.inf
            heap = _meld_heaps(first[heap], second[heap], alpha, first, second)
        first[split], second[split] = heap, -1


@jit_inline
def _meld_heaps(heap: int, other: int, key: Pointer, first: Pointer, second: Pointer) -> int:
    """Return the root of the union of two skew max-heaps. -1 is the empty heap."""
    if heap < 0 or other < 0:
        return max(heap, other)
    if key[heap] < key[other]:
        heap, other = other, heap
    root = heap
    while other >= 0:
        child = second[heap]
        second[heap] = first[heap]
        if child < 0 or key[child] < key[other]:
            child, other = other, child
        first[heap] = child
        heap = child
    return root
