"""Conversion of a tree to the preorder indexing that `Forest` requires."""

import numpy as np

from gpuforest._runtime.jit import jit_entry_point


def renumber_in_preorder(
    children: np.ndarray, keep_mask: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Reindex a tree rooted at split 0, turning splits outside `keep_mask` into leaves.

    Returns the old index of each new split, the new children, and the origin of each new leaf: a
    split index or ~leaf.
    """
    old_split, origin, stack = np.empty((3, len(children) + 1), np.int64)
    new_children = np.empty((len(children), 2), np.int32)
    n_splits = _traverse_preorder(children, keep_mask, old_split, new_children, origin, stack)
    return old_split[:n_splits], new_children[:n_splits].copy(), origin[: n_splits + 1]


@jit_entry_point
def _traverse_preorder(
    children: np.ndarray,
    keep_mask: np.ndarray,
    old_split: np.ndarray,
    new_children: np.ndarray,
    origin: np.ndarray,
    stack: np.ndarray,
) -> int:
    n_splits, n_leaves, stack_size = 0, 0, 0
    node, parent, direction = 0 if len(children) else ~0, -1, 0
    while True:
        is_split = node >= 0 and keep_mask[node]
        if parent >= 0:
            new_children[parent, direction] = n_splits if is_split else ~n_leaves
        if is_split:
            old_split[n_splits], stack[stack_size] = node, n_splits
            parent, direction = n_splits, 0
            n_splits += 1
            stack_size += 1
        else:
            origin[n_leaves] = node
            n_leaves += 1
            if stack_size == 0:
                return n_splits
            stack_size -= 1
            parent, direction = stack[stack_size], 1
        node = children[old_split[parent], direction]
