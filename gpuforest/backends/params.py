"""The parameters that define a split on both backends. Mirrored in kernels/params.cuh.

The bit budget:

- A dataset has fewer than 2**30 rows.
- A node's weights are integers whose total is below 2**31. Counts and integer weights are used
  unchanged. Other weights are scaled, per node, to a total of at most 2**30, and never round to 0.
- A node's targets are integers up to 2**31: their distance from the node's minimum target, scaled
  by a power of two. A sum of weight times target is therefore below 2**62.
- A sum over classes of weight squared, or of weight * log2(weight) * 2**26, is below 2**62.
- Leaves quantize their weights to a total of 2**61, and weight times target as one product.

Every sum over rows or classes is therefore an integer sum, which is independent of the order.
"""

from typing import NamedTuple

from gpuforest._runtime.arrays import Array

MAX_TOTAL_COUNT = 2**31 - 1
MAX_TOTAL_WEIGHT = 1e270  # low enough that the scales remain normal doubles
NODE_WEIGHT_BITS = 30
HIGH_PRECISION_WEIGHT_BITS = 61
TARGET_BITS = 31
ENTROPY_BITS = 26
ENTROPY_TABLE_SIZE = 2**16  # the entropy terms of smaller weights are precomputed

# Nodes of up to EXACT_ROWS rows try every threshold. Larger nodes try the edges of equal-width bins
# over their own range of ranks: about one bin per ROWS_PER_COUNTER rows and class, within these
# limits. A bootstrap perturbs thresholds by more than a bin; without one, bins are narrower.
EXACT_ROWS = 32
MIN_BINS = 64
MAX_BINS = 1024
ROWS_PER_COUNTER = 2
BIN_MULTIPLIER_WITHOUT_BOOTSTRAP = 8


class GrowerParams(NamedTuple):
    """The scalars of a fit, in the form that compiled code reads."""

    seed: int
    n_rows: int
    n_features: int
    features_per_tree: int
    max_features: int
    criterion: int
    n_outputs: int
    value_count: int  # the class count over all outputs, or n_outputs; at least 1
    bin_multiplier: int
    random_thresholds: bool
    random_missing: bool
    real_weights: bool  # otherwise a row's weight is its sample count
    monotonic: bool
    sparse_leaves: bool  # pure leaves store only their class
    total_categories: int
    n_weight_groups: int  # per tree; 0 if all trees share their weights
    max_depth: int
    min_rows_split: int
    min_rows_leaf: int
    min_weight_fraction: float
    min_decrease: float


def compute_max_bins(n_rows: int, value_count: int, bin_multiplier: int) -> int:
    """Return a node's maximum bin count. Numba compiles this, and it also sizes GPU histograms."""
    bin_count = n_rows * bin_multiplier // (ROWS_PER_COUNTER * max(value_count, 2))
    return min(max(bin_count, MIN_BINS), MAX_BINS)


class FitArrays(NamedTuple):
    """The arrays common to all trees. An array that a fit does not need is empty."""

    labels: Array  # int32 (n_rows, n_outputs): an index into the classes of all outputs
    regression_targets: Array  # float64 (n_rows, n_outputs)
    class_start: Array  # int32 (n_outputs + 1,)
    weight_group: Array  # int32 (n_rows,): the row's index into `TreeArrays.weights`
    directions: Array  # int8 (n_features,)
    category_start: Array  # int32 (n_features,)
    repeated_features: Array  # int32: the features that sampled indices from `n_features` map to


class TreeArrays(NamedTuple):
    """The per-tree arrays of a batch of trees."""

    first_tree: int
    root_weight: Array  # float64 (n_trees,)
    weights: Array  # float64 (n_trees or 1, n_groups): multiplies a row's sample count
    category_rank: Array  # uint16 (n_trees, `CategoryRanker.rank_count`), on the backend
