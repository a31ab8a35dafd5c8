"""The steps that all SHAP traversals share. The counterpart of kernels/shap_routing.cuh."""

import numpy as np

from gpuforest._runtime.jit import Pointer, advance, jit_inline
from gpuforest.model.forest import LARGER_LEFT, MISSING_LEFT, UNSEEN_RANK
from gpuforest.model.shap_forest import ShapArrays

TILE = 64  # the rows that traverse a tree in lockstep


@jit_inline
def is_nonconstant(trees: ShapArrays, edge: int, column: int) -> bool:
    """Return whether a child is a split whose subtree has a nonzero leaf value in `column`."""
    has_column = np.int64(trees.subtree_columns[edge]) >> (column & 63) & 1
    return (trees.children[edge] >= 0) & (has_column != 0)


@jit_inline
def get_constant_value(trees: ShapArrays, child: int, column: int) -> float:
    if child >= 0:
        return 0.0
    row = trees.leaf_value[~child]
    return 1.0 * (~row == column) if row < 0 else trees.values[row * trees.value_count + column]


@jit_inline
def route_rows(
    trees: ShapArrays,
    tree: int,
    split: int,
    feature_values: Pointer,
    size: int,
    directions: Pointer,
) -> None:
    """Write 1 for each row that goes left, and -1 for each that goes right."""
    threshold = trees.threshold[split]
    missing_direction = 1.0 if trees.flags[split] & MISSING_LEFT else -1.0
    category_start = trees.category_start[trees.feature[split]]
    for row in range(size):
        direction = 1.0 if feature_values[row] <= threshold else -1.0
        directions[row] = (
            direction if feature_values[row] == feature_values[row] else missing_direction
        )
    if category_start >= 0:
        ranks = advance(trees.category_rank, tree * trees.categories_per_tree + category_start)
        unseen_direction = 1.0 if trees.flags[split] & LARGER_LEFT else -1.0
        for row in range(size):
            if feature_values[row] == feature_values[row]:
                rank = ranks[int(feature_values[row])] if feature_values[row] >= 0 else UNSEEN_RANK
                direction = 1.0 if rank <= threshold else -1.0
                directions[row] = unseen_direction if rank == UNSEEN_RANK else direction
