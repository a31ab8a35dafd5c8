"""Isolation forest scores for categories that are absent from the training data.

No split isolates such a category, and a constant column has no splits at all. So the row traverses
the trees as the column's least frequent category, and its path length is then scaled down by how
rare new categories were in the training rows.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpuforest._runtime.arrays import Array, get_array_module, to_host
from gpuforest.backends import Backend
from gpuforest.data.dataset import Dataset
from gpuforest.model.forest import Forest
from gpuforest.training.category_data import count_codes, read_codes
from gpuforest.training.category_order import COMMON_NEW_CATEGORY_RATE

_PRIOR_COUNT = 0.1  # keeps the scale positive, so that rows with a new category can still be ranked


class NewCategories(NamedTuple):
    """The rows that contain a new category, each with its column of the smallest scale."""

    rows: np.ndarray
    features: np.ndarray
    scales: np.ndarray


def fit_new_categories(forest: Forest, dataset: Dataset, weights: np.ndarray | None) -> Forest:
    """Return `forest` with `new_category_code` and `new_category_scale` for the training rows."""
    if dataset.category_counts is None:
        return forest
    codes, scales = np.zeros(dataset.n_columns, np.int32), np.ones(dataset.n_columns)
    xp = get_array_module(dataset.values)
    rows = slice(None) if weights is None else xp.asarray(np.flatnonzero(weights))
    for feature in np.flatnonzero(dataset.category_counts).tolist():
        column = read_codes(dataset.values[rows, feature])
        row_counts = count_codes(column, int(dataset.category_counts[feature]))
        codes[feature] = row_counts.argmin()
        # Good-Turing: the next row is new about as often as a row is the only one of its category.
        rate = (np.count_nonzero(row_counts == 1) + _PRIOR_COUNT) / len(column)
        scales[feature] = min(rate / COMMON_NEW_CATEGORY_RATE, 1.0)
    return replace(forest, new_category_code=codes, new_category_scale=scales)


def compute_path_lengths(backend: Backend, forest: Forest, dataset: Dataset) -> Array:
    """Return the mean path length of each row, of shape (n_rows,)."""
    dataset, new = replace_new_categories(forest, dataset)
    lengths = backend.predict(forest, dataset).reshape(-1)
    if new is not None:
        xp = get_array_module(lengths)
        rows = xp.asarray(new.rows)
        lengths[rows] = xp.asarray(to_host(lengths[rows]) * new.scales)
    return lengths


def replace_new_categories(
    forest: Forest, dataset: Dataset, skipped_columns: Sequence[int] = ()
) -> tuple[Dataset, NewCategories | None]:
    """Replace new categories with `new_category_code`; also return the affected rows."""
    if dataset.category_counts is None or forest.new_category_code is None:
        return dataset, None
    assert forest.new_category_scale is not None
    xp = get_array_module(dataset.values)
    is_checked = dataset.category_counts > 0
    is_checked[list(skipped_columns)] = False
    is_new = (dataset.values < 0) & xp.asarray(is_checked)
    rows = xp.flatnonzero(is_new.any(axis=1))  # sync
    if not len(rows):
        return dataset, None
    codes = xp.asarray(forest.new_category_code.astype(dataset.values.dtype))
    scales = np.where(to_host(is_new[rows]), forest.new_category_scale, np.inf)
    return (
        replace(dataset, values=xp.where(is_new, codes, dataset.values)),
        NewCategories(to_host(rows), scales.argmin(axis=1), scales.min(axis=1)),
    )
