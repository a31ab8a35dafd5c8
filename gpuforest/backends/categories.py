"""The records of the `categories` stage. Mirrored in kernels/categories.cu.

A tree's weights are integers whose total is below 2**31, and targets are integers of at most
2**CATEGORY_TARGET_BITS in magnitude, so every sum over rows is exact in int64. A squared target is
summed as two parts of CATEGORY_TARGET_BITS bits.
"""

from typing import Any, NamedTuple

import numpy as np

from gpuforest._runtime.arrays import Array
from gpuforest._runtime.jit import jit_inline

CATEGORY_TARGET_BITS = 30
# Indices into the sums of one category.
WEIGHT, SQUARED_WEIGHT, WEIGHTED_TARGET = range(3)
SUM_COUNT = 3
# A mode has a class's weight in its upper bits, and in its lower bits the class's position, from 1,
# in a random order. The larger mode is the more frequent class, and 0 means no class.
MODE_WEIGHT_SHIFT = 32
MODE_POSITION_MASK = 2**32 - 1
MODE_STRIDE = 16.0  # exceeds the range of the mean keys, so the modal class sorts first


class CategoryData(NamedTuple):
    """The categorical columns and the targets, which all trees share.

    The categories of all columns are indexed consecutively. A *pair* is a category and a class of
    one output. The pair arrays are empty unless an output has more than two classes.
    """

    category_count: int
    codes: Array  # int32 (columns, rows): category indices, or -1 for missing
    category_start: Array  # int32 (columns + 1,)
    ignores_weights: Array  # uint8 (columns,): each in-bag row has weight 1
    has_frequency_weights: bool  # a weight counts as that many independent rows
    targets: Array  # int32 (outputs, rows): class indices, or quantized regression targets
    class_counts: Array  # int32 (outputs,); empty unless the targets are classes
    pairs: Array  # int32 (outputs, columns, rows): the offset from the column's first pair, or -1
    pair_start: Array  # int64 (outputs * categories + 1,): each category's first pair
    pair_label: Array  # int32 (pairs,)


class CategoryBatch(NamedTuple):
    """The rows of a batch of trees, and the target by which each tree orders each column."""

    weights: Array  # int32 (trees or 1, rows); 0 is out of bag
    outputs: Array  # int32 (trees, columns)
    labels: Array  # int32 (trees, columns): the class whose indicator is the target, or -1
    rng_keys: Array  # int64 (trees, columns): the keys of the class permutations


class CategoryStatistics(NamedTuple):
    sums: Array  # int64 (trees, categories, SUM_COUNT)
    squared_targets: Array  # int64 (trees, columns, 2): the weighted sum's upper and lower part
    modes: Array  # int64 (trees, categories or 0, 2): the largest and the second largest


class RareRows(NamedTuple):
    """The rows of one column's rare categories, and how each tree of a batch ranks their keys."""

    column: int
    rows: Array  # int32 (rare rows,)
    priors: Array  # float64 (trees, 2): the target's mean, and the signal fraction of its variance
    midpoints: Array  # float64 (trees, categories): between the sorted keys, padded with infinity


def allocate_statistics(xp: Any, data: CategoryData, tree_count: int) -> CategoryStatistics:
    return CategoryStatistics(
        sums=xp.zeros((tree_count, data.category_count, SUM_COUNT), np.int64),
        squared_targets=xp.zeros((tree_count, len(data.codes), 2), np.int64),
        modes=xp.zeros((tree_count, data.category_count if data.pairs.size else 0, 2), np.int64),
    )


@jit_inline
def compute_shrinkage(weight: float, squared_weight: float, signal: float) -> float:
    """Return the weight of the column's mean in the posterior mean of a category."""
    noise = (1 - signal) * (squared_weight / weight) / weight
    return noise / (signal + noise)
