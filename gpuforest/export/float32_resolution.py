"""Check that a forest's thresholds survive scikit-learn's rounding of X to float32."""

from dataclasses import replace

import numpy as np
from sklearn.exceptions import DataConversionWarning

from gpuforest._runtime.jit import jit_entry_point
from gpuforest._runtime.warning import warn_caller
from gpuforest.model.forest import ALL_PRESENT_LEFT, Forest
from gpuforest.model.thresholds import floor_to_float32, is_aligned

_MAX_UNREACHABLE_FRACTION = 0.01  # of the training weight


def check_resolution(forest: Forest, names: np.ndarray | None) -> None:
    """Raise or warn if the host `forest` separates values that float32 cannot distinguish."""
    if forest.category_counts is not None:  # ranks are never rounded
        is_rank = forest.category_counts[forest.feature] > 0
        forest = replace(forest, threshold=np.where(is_rank, ALL_PRESENT_LEFT, forest.threshold))
    unreachable_weight, magnitude = np.zeros(forest.n_features), np.abs(forest.threshold)
    _sum_unreachable_weight(
        (forest.leaf_start, forest.feature, forest.children, forest.leaf_weight),
        # NaN equals nothing: a missing-versus-present split makes no branch unreachable.
        np.where(magnitude < ALL_PRESENT_LEFT, floor_to_float32(forest.threshold), np.nan),
        np.empty((2, np.diff(forest.leaf_start).max()), np.int64),
        unreachable_weight,
    )

    def get_labels(columns: np.ndarray) -> list:
        return (columns if names is None else names[columns])[:10].tolist()

    fraction = unreachable_weight.sum() / forest.leaf_weight.sum()
    if fraction > _MAX_UNREACHABLE_FRACTION:
        raise ValueError(
            f"scikit-learn rounds rows to float32, which cannot express this model's float64 "
            f"thresholds in the columns {get_labels(np.flatnonzero(unreachable_weight))}: "
            f"{fraction:.0%} of the training rows are in branches that no float32 value reaches. "
            "Subtract a base value from those columns, or fit on float32."
        )
    is_unaligned = ~is_aligned(forest.threshold)
    if is_unaligned.any():
        warn_caller(
            f"scikit-learn rounds rows to float32, and {np.count_nonzero(is_unaligned)} of "
            f"{len(is_unaligned)} thresholds, in the columns "
            f"{get_labels(np.unique(forest.feature[is_unaligned]))}, separate float64 values that "
            "round to the same float32. A float64 value within one float32 step of such a "
            "threshold can reach another leaf. Fit on float32 for identical predictions.",
            DataConversionWarning,
        )


@jit_entry_point
def _sum_unreachable_weight(
    forest: tuple, rounded: np.ndarray, scratch: np.ndarray, unreachable_weight: np.ndarray
) -> None:
    """Sum, by feature, the weight between two thresholds on a path that are equal as float32."""
    leaf_start, feature, children, leaf_weight = forest
    parent, inherited_cause = scratch[0], scratch[1]
    for tree in range(len(leaf_start) - 1):
        first_split = leaf_start[tree] - tree
        parent[0], inherited_cause[0] = -1, -1
        for split in range(leaf_start[tree + 1] - leaf_start[tree] - 1):
            split_feature, threshold, unreachable_child = (
                feature[first_split + split],
                rounded[first_split + split],
                -1,
            )
            node, ancestor = split, parent[split]
            while ancestor >= 0 and unreachable_child < 0:
                if (
                    feature[first_split + ancestor] == split_feature
                    and rounded[first_split + ancestor] == threshold
                ):
                    unreachable_child = 1 if children[first_split + ancestor, 0] == node else 0
                node, ancestor = ancestor, parent[ancestor]
            for child_index in range(2):
                child = children[first_split + split, child_index]
                cause = (
                    split_feature if child_index == unreachable_child else inherited_cause[split]
                )
                if child >= 0:
                    parent[child], inherited_cause[child] = split, cause
                elif cause >= 0:
                    unreachable_weight[cause] += leaf_weight[leaf_start[tree] + ~child]
