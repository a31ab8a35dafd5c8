"""Prediction intervals: scaled quantile intervals, conformalized on the out-of-bag rows.

A row's *spreads* are the distances from the center of its leaf values to their 10% and 90%
quantiles, combined with the variance within those leaves. Its interval extends from the prediction
by a factor times each spread. That factor is the order statistic of the out-of-bag ratios of error
to spread that gives the coverage (as in Sesia and Candès 2020), so one fit serves every coverage.

The backend only selects order statistics. The float arithmetic runs on the host, once per row.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from gpuforest._runtime.arrays import Array, to_host
from gpuforest._runtime.threads import make_slices
from gpuforest.backends import Backend
from gpuforest.data.columns import take_to_host, to_same_device
from gpuforest.data.dataset import Dataset
from gpuforest.inspection.chunks import SORTING_BYTES, iterate_leaf_chunks
from gpuforest.model.criteria import get_criterion
from gpuforest.model.forest import Forest
from gpuforest.model.sampling import SamplingSpec
from gpuforest.model.state import FittedState, IntervalCalibration
from gpuforest.training.sampling import sample_eligible_rows

MAX_CALIBRATION_ROWS = 20_000  # the standard error of a 90% coverage is then 0.002
_COUNTS_BYTES = 128 << 20
_QUANTILES = np.array([0.1, 0.3, 0.5, 0.7, 0.9])  # their mean stands for the mean
_NORMAL_DEVIATIONS = 1.28  # from the mean to the outer quantiles
_OPPOSITE_SIDE_WEIGHT = 0.25  # lowers the noise of a spread
# Added to each spread, in units of the mean spread. A positive offset gives more uniform widths,
# and a negative one removes the part of the spread that is signal within large leaves.
_SPREAD_OFFSETS = (-0.7, -0.5, -0.25, 0.0, 0.1, 0.3, 1.0, 3.0, 100.0)
_MIN_RELATIVE_SCALE = 0.1  # of an offset spread, to its mean
_MAX_RELATIVE_WIDTH = 0.97  # to a constant width; the margin covers the noise of the comparison

# Returns `_QUANTILES` of one column of a forest's `values` over each row's leaves.
type QuantileSelector = Callable[[Forest, int], np.ndarray]


def calibrate_intervals(
    backend: Backend, state: FittedState, dataset: Dataset, targets: Array
) -> FittedState:
    """Return `state` with the out-of-bag errors and spreads that `predict_interval` needs."""
    sampling, results = state.sampling, state.out_of_bag
    assert sampling is not None and results is not None
    predictions = results.predictions.reshape(targets.shape)
    is_eligible, weighted_targets = to_same_device(targets, ~np.isnan(predictions[:, 0])), targets
    if sampling.weights is not None:
        has_weight = to_same_device(targets, sampling.weights > 0)
        is_eligible, weighted_targets = is_eligible & has_weight, targets[has_weight]
    rows = sample_eligible_rows(is_eligible, MAX_CALIBRATION_ROWS, sampling.seed)
    if not len(rows):
        return state
    if len(rows) < dataset.n_rows:
        dataset = dataset.take(rows)
    forest = _view_spread_trees(backend, state)
    is_in_bag = _find_in_bag_rows(backend, sampling, forest.n_trees, rows)
    chunks = []
    for chunk, leaves in iterate_leaf_chunks(
        backend, state.forest, dataset, 2 * SORTING_BYTES * forest.n_trees
    ):
        select = partial(_select_out_of_bag, backend, leaves[:, : forest.n_trees], is_in_bag[chunk])
        chunks.append(_compute_spreads(forest, select))
    spreads = np.concatenate(chunks)
    mean_spreads = spreads.mean(axis=(0, 2))
    mean_spreads[mean_spreads == 0] = 1.0
    calibration = IntervalCalibration(
        errors=take_to_host(targets, rows) - predictions[rows],
        spreads=spreads / mean_spreads[:, None],
        mean_spreads=mean_spreads,
        target_range=np.column_stack(
            [to_host(weighted_targets.min(axis=0)), to_host(weighted_targets.max(axis=0))]
        ),
    )
    return replace(state, out_of_bag=replace(results, intervals=calibration))


def predict_intervals(
    backend: Backend, state: FittedState, dataset: Dataset, coverage: Any
) -> np.ndarray:
    """Return the bounds on the host: (n_rows, 2), or (n_rows, n_outputs, 2) for several outputs."""
    calibration = _get_calibration(state)
    rank = _compute_conformal_rank(coverage, len(calibration.errors))
    pairs = zip(calibration.errors.T, calibration.spreads.swapaxes(0, 1), strict=True)
    offsets, factors = np.array([_fit_factor(*pair, rank) for pair in pairs]).T[..., None]
    forest = state.forest.cached_on(backend, "spreads", lambda: _view_spread_trees(backend, state))
    row_bytes = SORTING_BYTES * forest.n_trees
    chunks = [
        _compute_spreads(forest, partial(_select_from_all, backend, leaves[:, : forest.n_trees]))
        for _, leaves in iterate_leaf_chunks(backend, state.forest, dataset, row_bytes)
    ]
    spreads = np.concatenate(chunks) / calibration.mean_spreads[:, None]
    distances = factors * _offset_spreads(spreads, offsets)
    predictions = to_host(backend.predict(state.forest, dataset))[..., None]
    # A new target is outside the training range with a probability of only 2 / (rows + 1).
    min_bounds = np.minimum(calibration.target_range[:, :1], predictions)
    max_bounds = np.maximum(calibration.target_range[:, 1:], predictions)
    bounds = np.clip(predictions + distances * [-1.0, 1.0], min_bounds, max_bounds)
    return bounds[:, 0] if state.output_count == 1 else bounds


def _get_calibration(state: FittedState) -> IntervalCalibration:
    if state.out_of_bag is None:
        raise ValueError(
            "predict_interval requires a fit with oob_score=True and bootstrap=True, because it "
            "calibrates the coverage on the out-of-bag rows."
        )
    if state.out_of_bag.intervals is None:
        raise ValueError(
            "predict_interval has no out-of-bag errors: this model was converted, was saved by an "
            "earlier release, or has no out-of-bag row. Refit with oob_score=True and more trees."
        )
    return state.out_of_bag.intervals


def _compute_conformal_rank(coverage: Any, row_count: int) -> int:
    """Return the index of the sorted score that a new one exceeds at a rate of 1 - `coverage`."""
    if not (isinstance(coverage, Real) and 0 < float(coverage) < 1):
        raise ValueError(f"coverage must be a number between 0 and 1, got {coverage!r}.")
    rank = math.ceil(float(coverage) * (row_count + 1) * (1 - 1e-7))  # tolerates float32 rounding
    if rank > row_count:
        raise ValueError(
            f"coverage={coverage} exceeds {row_count}/{row_count + 1}, the limit for a calibration "
            f"on {row_count} out-of-bag rows."
        )
    return rank - 1


def _fit_factor(errors: np.ndarray, spreads: np.ndarray, rank: int) -> tuple[float, float]:
    """Return the offset and its conformal factor, for one output's `errors` and `spreads`.

    Of the offsets whose intervals are narrower than constant ones, this is the one with the lowest
    interval score (Gneiting and Raftery 2007), which adds the distances of the misses to the width.
    """
    is_above, errors = errors >= 0, np.abs(errors)
    max_width = _MAX_RELATIVE_WIDTH * np.partition(errors, rank)[rank]
    candidates = []
    for offset in _SPREAD_OFFSETS:
        scales = _offset_spreads(spreads, offset)
        error_scales = np.where(is_above, scales[:, 1], scales[:, 0])
        factor = np.partition(errors / error_scales, rank)[rank]
        width = factor * scales.mean()
        misses = np.maximum(errors - factor * error_scales, 0).sum() / (len(errors) - rank)
        candidates.append((max(width - max_width, 0), width + misses, offset, factor))
    return min(candidates)[2:]


def _offset_spreads(spreads: np.ndarray, offsets: np.ndarray | float) -> np.ndarray:
    return np.maximum(spreads + offsets, _MIN_RELATIVE_SCALE * (1 + offsets))


def _view_spread_trees(backend: Backend, state: FittedState) -> Forest:
    """Return the trees that predict the target: all but a tuned forest's residual trees."""
    residual_count = state.search.residual_tree_count if state.search else 0
    # A forest on the host stays there: only its leaf values and impurities are uploaded.
    forest = state.forest if backend.is_on_device(state.forest.feature) else state.forest.to_host()
    return forest.view_trees(0, forest.n_trees - residual_count)


def _find_in_bag_rows(
    backend: Backend, sampling: SamplingSpec, tree_count: int, rows: np.ndarray
) -> Array:
    """Return a mask of shape (len(rows), tree_count), on the backend's device."""
    batch_size = max(1, backend.limit_scratch_bytes(_COUNTS_BYTES) // (4 * sampling.n_rows))
    device_rows = backend.asarray(rows)
    masks = [
        backend.compute_bootstrap_counts(sampling, range(tree_count)[batch])[:, device_rows] > 0
        for batch in make_slices(tree_count, batch_size)
    ]
    return backend.xp.concatenate(masks).T


def _compute_spreads(forest: Forest, select: QuantileSelector) -> np.ndarray:
    """Return the lower and upper spreads, of shape (n_rows, n_outputs, 2)."""
    quantiles = np.stack([select(forest, output) for output in range(forest.value_count)], axis=1)
    centers = quantiles.mean(axis=2, keepdims=True)
    sides = np.abs(quantiles[..., [0, -1]] - centers) / _NORMAL_DEVIATIONS
    sides += _OPPOSITE_SIDE_WEIGHT * (sides[..., ::-1] - sides)
    if forest.value_count > 1:  # the impurity mixes the outputs, whose units may differ
        return sides
    impurities = forest.cached(
        "impurities", lambda: replace(forest, values=forest.leaf_impurity[:, None])
    )
    variances = select(impurities, 0).mean(axis=1).clip(0)[:, None, None]
    criterion = get_criterion(forest.criterion)
    if criterion.uses_medians:  # a mean absolute deviation
        variances = variances * variances * (np.pi / 2)
    elif criterion.requires_nonnegative_targets:  # half a Poisson deviance
        variances = 2 * variances * centers
    return np.sqrt(sides * sides + variances)


def _locate_quantiles(value_counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the order statistics around `_QUANTILES`, and interpolation weights.

    Position q * (n + 1) is unbiased for every n, so out-of-bag spreads match those of all trees.
    """
    last = value_counts[:, None] - 1
    positions = np.clip(_QUANTILES * (last + 2) - 1, 0, last)
    lower = positions.astype(np.int64)
    return np.hstack([lower, np.minimum(lower + 1, last)]), positions - lower


def _interpolate_quantiles(order_statistics: Array, weights: np.ndarray) -> np.ndarray:
    lower, upper = np.hsplit(to_host(order_statistics), 2)
    return lower + weights * (upper - lower)


def _select_from_all(backend: Backend, leaves: Array, forest: Forest, column: int) -> np.ndarray:
    indices, weights = _locate_quantiles(np.array([forest.n_trees]))
    stage = backend.quantiles_stage
    selected = stage.select_from_leaf_values(backend, forest, column, leaves, indices[0])
    return _interpolate_quantiles(selected, weights)


def _select_out_of_bag(
    backend: Backend, leaves: Array, is_in_bag: Array, forest: Forest, column: int
) -> np.ndarray:
    indices, weights = _locate_quantiles(forest.n_trees - to_host(is_in_bag.sum(axis=1)))
    leaf_values = forest.cached_on(backend, "values", lambda: backend.asarray(forest.values))
    values = leaf_values[:, column][leaves + backend.asarray(forest.leaf_start[:-1])]
    values = backend.xp.sort(backend.xp.where(is_in_bag, np.inf, values), axis=1)
    indices += np.arange(len(indices))[:, None] * forest.n_trees
    return _interpolate_quantiles(values.reshape(-1)[backend.asarray(indices)], weights)
