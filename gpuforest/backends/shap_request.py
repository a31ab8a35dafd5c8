"""`ShapRequest`: which of three kinds of values the `shap` stage computes.

Each kind is a set of fixed-point totals per row, to which a traversal adds rounded terms.

**Path-dependent values** have one total per used feature; see model/shap_forest.py.

**Interaction values** are half the integral of the mean's mixed second derivative. For a split and
another feature on its path, the integrand is the split's term times the logarithmic derivative of
the path probability with respect to that feature:

    (1 - z) / (t + (1 - t) * z)    if the row follows the path at all splits on the feature,
    -1 / (1 - t)                   otherwise,

where z is the product of the weight fractions at those splits. The totals are the lower triangle
of a matrix, whose last row and column combine the features that were not selected.

**Interventional values** are a sum over the leaves and the background rows. Take a leaf whose path
the row follows in all but c features, and the background row in all but a features. If a feature is
in both sets, no mixture of the two rows reaches the leaf. Otherwise, with w = value / C(a + c, a),
each of the a features gains w / a and each of the c features loses w / c. Both terms are rounded
for each leaf and pair of rows, so the totals do not depend on how the pairs are grouped.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import binom

from gpuforest._runtime.arrays import Array, get_array_module, to_host
from gpuforest.data.dataset import Dataset
from gpuforest.model.shap_forest import ShapForest

NEGLIGIBLE_COUNT = 35  # if a and c both reach it, C(a + c, a) > 2 ** 66 and the terms round to zero
# Approximate costs relative to path-dependent values; the second is per batch of background rows.
_INTERACTION_COST, _BACKGROUND_COST = 4, 3


class BackgroundWeights(NamedTuple):
    """Mirrors `struct BackgroundWeights` in kernels/shap_background.cuh."""

    # float64 (NEGLIGIBLE_COUNT + 1, count_limit): 1 / C(a + c, a) at [min(a, c), max(a, c)].
    inverse_binomial: Array
    reciprocal: Array  # float64 (count_limit,): 1 / (count * trees * background rows), or 0 for 0
    count_limit: int  # exceeds the number of distinct features on any path
    origin: Array  # float64 (value_count,): subtracted from the leaf values to prevent overflow


@dataclass(frozen=True)
class ShapRequest:
    total_count: int  # per row and leaf value column
    total_index: np.ndarray  # int32, shaped as one row's result: the index of its total, or -1
    batches: np.ndarray  # the rows of `ShapArrays.quadrature_batches` to traverse
    cost: int  # the approximate number of split visits per row and column
    # For interaction values, int32 (used features,): each one's row in the matrix of totals.
    matrix_index: np.ndarray | None = None
    selected_count: int = 0  # the last row of that matrix
    background: Dataset | None = None
    background_weights: BackgroundWeights | None = None


def index_used_features(shap_forest: ShapForest, n_features: int) -> np.ndarray:
    """Return each feature's index in `used_features`, or -1."""
    used_index = np.full(n_features, -1, np.int32)
    used_index[shap_forest.used_features] = np.arange(len(shap_forest.used_features))
    return used_index


def make_path_request(shap_forest: ShapForest, n_features: int) -> ShapRequest:
    return ShapRequest(
        total_count=len(shap_forest.used_features),
        total_index=index_used_features(shap_forest, n_features),
        batches=to_host(shap_forest.arrays.quadrature_batches),
        cost=shap_forest.cost,
    )


def make_interaction_request(shap_forest: ShapForest, features: np.ndarray) -> ShapRequest:
    """Request the interactions among `features`, an array of distinct column indices."""
    used = shap_forest.used_features
    is_used, is_selected = np.isin(features, used), np.isin(used, features)
    count = int(is_used.sum())
    total_index = np.full((len(features), len(features)), -1, np.int32)
    rows = np.searchsorted(used[is_selected], features[is_used])
    total_index[np.ix_(is_used, is_used)] = _get_triangle_index(rows[:, None], rows)
    return ShapRequest(
        total_count=(count + 1) * (count + 2) // 2,
        total_index=total_index,
        batches=to_host(shap_forest.arrays.quadrature_batches),
        cost=shap_forest.cost * _INTERACTION_COST,
        matrix_index=np.where(is_selected, np.cumsum(is_selected) - 1, count).astype(np.int32),
        selected_count=count,
    )


def make_background_request(
    shap_forest: ShapForest, background: Dataset, n_trees: int
) -> ShapRequest:
    request = make_path_request(shap_forest, background.n_columns)
    counts = np.arange(min(shap_forest.n_slots, request.total_count) + 1, dtype=np.float64)
    smaller = np.arange(NEGLIGIBLE_COUNT + 1)[:, None]
    # Traversals skip subtrees of zeros, so the origin is nonzero only if no leaf value can be zero.
    first_value = to_host(shap_forest.arrays.values[:1]).sum(axis=0)
    is_offset = np.abs(first_value) >= to_host(shap_forest.arrays.unit) * 2.0**61
    weights = BackgroundWeights(
        inverse_binomial=1 / binom(smaller + counts, smaller),
        reciprocal=np.append(0.0, 1 / (counts[1:] * n_trees * background.n_rows)),
        count_limit=len(counts),
        origin=np.where(is_offset, first_value, 0.0),
    )
    first_batches = np.unique(request.batches[:, 0], return_index=True)[1]
    return replace(
        request,
        batches=request.batches[first_batches],
        cost=shap_forest.cost * _BACKGROUND_COST,
        background=background,
        background_weights=weights,
    )


def subtract_interactions(totals: Array, selected_count: int) -> None:
    """Convert the diagonal of `totals`, (..., total_count, n_rows), to main effects."""
    xp = get_array_module(totals)
    rows = np.arange(selected_count + 1)
    index = _get_triangle_index(rows[:-1, None], rows)
    diagonal = xp.asarray(np.ascontiguousarray(index.diagonal()))
    shap_totals = totals.take(diagonal, axis=-2)
    row_sums = totals.take(xp.asarray(index), axis=-2).sum(axis=-2)
    totals[..., diagonal, :] = shap_totals - (row_sums - shap_totals)


def _get_triangle_index(row: np.ndarray, column: np.ndarray) -> np.ndarray:
    larger = np.maximum(row, column)
    return larger * (larger + 1) // 2 + np.minimum(row, column)
