"""Oversampling of categorical columns as split candidates.

A split tends to separate one class, so a column that predicts many classes needs many splits. It is
sampled like up to one feature per class, as it would be after one-hot or target encoding.
"""

import numpy as np

from gpuforest._runtime.arrays import to_host
from gpuforest.backends.categories import CategoryData
from gpuforest.training.category_data import count_codes

MAX_EXTRA_CANDIDATES = 2  # per node and column, on average


def count_repeats(data: CategoryData) -> np.ndarray:
    """Return each column's repeat count: the largest over the outputs."""
    category_start, pair_start = to_host(data.category_start), to_host(data.pair_start)
    pair_label = to_host(data.pair_label)
    repeat_counts = np.zeros(data.pairs.shape[:2], np.int64)
    for output, column in np.ndindex(repeat_counts.shape):
        first, stop = category_start[column : column + 2] + np.int64(output * data.category_count)
        labels = pair_label[pair_start[first] : pair_start[stop]]
        categories = np.repeat(np.arange(stop - first), np.diff(pair_start[first : stop + 1]))
        row_counts = count_codes(data.pairs[output, column], len(labels))
        repeat_counts[output, column] = _count_column_repeats(
            categories, labels, row_counts, data.codes.shape[1]
        )
    return repeat_counts.max(axis=0)


def _count_column_repeats(
    categories: np.ndarray, labels: np.ndarray, row_counts: np.ndarray, total_row_count: int
) -> int:
    """Return the number of distinct modal classes minus two, scaled by the column's skill score.

    The score is leave-one-out accuracy, rescaled to 0 for the majority class and 1 if perfect. The
    arrays have one element per pair, and ties go to the larger label.
    """
    if not row_counts.any():
        return 0
    class_count = int(labels.max()) + 1
    modes = np.where(row_counts > 0, row_counts * class_count + labels, 0)
    first, second = np.zeros((2, categories[-1] + 1), np.int64)
    np.maximum.at(first, categories, modes)
    np.maximum.at(second, categories, np.where(modes < first[categories], modes, 0))
    # A row is predicted correctly if its class remains the mode without it.
    is_stable = (first >= 2 * class_count) & (first - class_count > second)
    correct_count = int((first[is_stable] // class_count).sum())
    has_other_rows = np.bincount(categories, row_counts)[categories] > 1
    baseline = int(np.bincount(labels, row_counts * has_other_rows).max())
    skill = max(correct_count - baseline, 0) / max(total_row_count - baseline, 1)
    return int(skill * max(len(np.unique(first[first > 0] % class_count)) - 2, 0))
