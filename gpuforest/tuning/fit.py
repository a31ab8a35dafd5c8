"""The final forest: the blend of the searched settings, calibrated on its out-of-bag rows."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpuforest._runtime.arrays import Array, get_array_module
from gpuforest.backends.arithmetic import add, compute_mean, divide, multiply, subtract, sum_rows
from gpuforest.backends.config import Targets
from gpuforest.data.columns import take_to_host, to_same_device
from gpuforest.model.forest import Forest, concatenate_forests
from gpuforest.model.tuning import ProbabilityCalibration, SearchResults
from gpuforest.training.grow import ignore_progress
from gpuforest.tuning.calibration import (
    MAX_CALIBRATION_VALUES,
    apply_calibration,
    fit_calibration,
    make_identity_calibration,
)
from gpuforest.tuning.problem import Setting, TuningProblem, compute_spread

_MIN_CALIBRATION_ROWS = 2_000
_SLOPE_PRIOR_PRECISION = 10.0  # the slope's prior is normal about 1
_MIN_SLOPE, _MAX_SLOPE = 0.25, 2.0
_MIN_TREES_FOR_RESIDUALS = 16  # fewer leave too many rows without an out-of-bag prediction
_RESIDUAL_LEAF_ROWS = 4
_MIN_RESIDUAL_STEP = 0.25  # for less, more trees in the blend are the better use


class TunedFit(NamedTuple):
    forest: Forest
    search: SearchResults
    oob_predictions: Array  # calibrated, (rows, value_count); NaN if in every bootstrap
    calibration: ProbabilityCalibration | None = None


def fit_classifier(problem: TuningProblem, search: SearchResults, tree_count: int) -> TunedFit:
    counts = _apportion_trees(search.weights, tree_count)
    forest = _grow_blend(problem, search, counts, first_tree=0)
    fractions = _predict_out_of_bag(problem, forest)
    is_scored, n_classes = _find_scored_rows(fractions), forest.n_classes
    calibration = make_identity_calibration(len(n_classes))
    if problem.is_representative(is_scored):
        max_rows = max(_MIN_CALIBRATION_ROWS, MAX_CALIBRATION_VALUES // forest.value_count)
        rows = problem.select_rows(is_scored & (problem.row_weights > 0), max_rows)
        labels, weights = (
            take_to_host(problem.targets.values, rows),
            take_to_host(problem.row_weights, rows),
        )
        calibration = fit_calibration(take_to_host(fractions, rows), labels, weights, n_classes)
    fractions = _replace_nan(fractions)
    apply_calibration(problem.backend, calibration, n_classes, fractions)
    fractions = get_array_module(fractions).where(is_scored[:, None], fractions, np.nan)
    return TunedFit(forest, replace(search, weights=counts / tree_count), fractions, calibration)


def fit_regressor(problem: TuningProblem, search: SearchResults, tree_count: int) -> TunedFit:
    """Grow half of the trees as the blend, and the others on its residuals if that helps."""
    blend_count = tree_count if tree_count < _MIN_TREES_FOR_RESIDUALS else (tree_count + 1) // 2
    counts = _apportion_trees(search.weights, blend_count)
    forest = _grow_blend(problem, search, counts, first_tree=0)
    line, predictions = _calibrate_out_of_bag(problem, forest)
    if blend_count < tree_count:
        residual_count = tree_count - blend_count
        if line is not None:
            if fit := _add_residual_trees(problem, forest, line, predictions, tree_count):
                weights = counts / blend_count
                search = replace(search, weights=weights, residual_tree_count=residual_count)
                return TunedFit(fit[0], search, fit[1])
            problem = replace(problem, progress=ignore_progress)  # the discarded trees counted
        added_counts = _apportion_trees(search.weights, residual_count)
        added = _grow_blend(problem, search, added_counts, first_tree=blend_count)
        forest, counts = _join_forests(problem, [forest, added]), counts + added_counts
        line, predictions = _calibrate_out_of_bag(problem, forest)
    if line is not None:
        forest = _map_leaf_values(problem, forest, line)
    return TunedFit(forest, replace(search, weights=counts / tree_count), predictions)


class _Line(NamedTuple):
    """The map `y_mean + slope * (x - x_mean)`. Each field has shape (outputs,)."""

    x_mean: np.ndarray
    y_mean: np.ndarray
    slope: np.ndarray

    def evaluate(self, x: Array) -> Array:
        return add(multiply(subtract(x, self.x_mean), self.slope), self.y_mean)


def _add_residual_trees(
    problem: TuningProblem, blend: Forest, line: _Line, predictions: Array, tree_count: int
) -> tuple[Forest, Array] | None:
    """Return the calibrated forest and its out-of-bag predictions, or None if residuals are noise.

    Averaging smooths, so the errors of a forest are partly a function of X. This is one step of
    iterated bagging (Breiman 2001). `predictions` are the blend's, out of bag and after `line`.
    """
    residuals = _replace_nan(subtract(problem.targets.values, predictions))
    residual_problem = problem.replace_config(targets=Targets(residuals))
    feature_count, middle = problem.dataset.n_columns, (blend.n_trees + tree_count) // 2
    parts = (
        (Setting(False, max(1, feature_count // 3)), range(blend.n_trees, middle)),
        (Setting(True, feature_count), range(middle, tree_count)),
    )
    residual_forests = [
        residual_problem.grow_trees(setting._replace(min_samples_leaf=_RESIDUAL_LEAF_ROWS), trees)
        for setting, trees in parts
    ]
    residual_forest = _join_forests(problem, residual_forests)
    corrections = _replace_nan(_predict_out_of_bag(problem, residual_forest, blend.n_trees))

    # A row's target lowers its neighbors' residuals, so its out-of-bag correction is biased
    # against it. Take the longest step that does not increase the error: twice the best one.
    weights = get_array_module(predictions).where(
        _find_scored_rows(predictions), problem.row_weights, 0.0
    )
    scaled = divide(corrections, spread := compute_spread(residuals))
    weighted = multiply(scaled, weights[:, None])
    covariance = sum_rows(multiply(weighted, divide(residuals, spread)))
    variance = sum_rows(multiply(weighted, scaled))
    steps = np.divide(2 * covariance, variance, out=np.zeros_like(variance), where=variance > 0)
    if steps.max() < _MIN_RESIDUAL_STEP:
        return None
    steps = steps.clip(0, 1)
    # A forest averages all its trees, so each part is scaled by the inverse of its fraction.
    blend_line = line._replace(slope=line.slope * (tree_count / blend.n_trees))
    residual_line = _Line(
        np.zeros_like(steps), line.y_mean, steps * (tree_count / residual_forest.n_trees)
    )
    forests = [
        _map_leaf_values(problem, blend, blend_line),
        _map_leaf_values(problem, residual_forest, residual_line),
    ]
    return _join_forests(problem, forests), add(predictions, multiply(corrections, steps))


def _calibrate_out_of_bag(problem: TuningProblem, forest: Forest) -> tuple[_Line | None, Array]:
    """Return the forest's linear calibration, and its out-of-bag predictions after it."""
    predictions = _predict_out_of_bag(problem, forest)
    line = _fit_line(problem, predictions)
    return line, predictions if line is None else line.evaluate(predictions)


def _fit_line(problem: TuningProblem, predictions: Array) -> _Line | None:
    """Regress the targets on their out-of-bag predictions, or return None if too few have one."""
    is_scored = _find_scored_rows(predictions)
    if not problem.is_representative(is_scored):
        return None
    rows = get_array_module(is_scored).flatnonzero(is_scored & (problem.row_weights > 0))
    weights, x, y = problem.row_weights[rows], predictions[rows], problem.targets.values[rows]
    x_mean, y_mean = compute_mean(x, weights), compute_mean(y, weights)
    x, y = subtract(x, x_mean), subtract(y, y_mean)
    spread = compute_spread(y)
    x, errors = divide(x, spread), divide(subtract(y, x), spread)
    effective_row_count = np.square(sum_rows(weights)) / sum_rows(multiply(weights, weights))
    noise = compute_mean(multiply(errors, errors), weights) / effective_row_count
    variance = compute_mean(multiply(x, x), weights) + _SLOPE_PRIOR_PRECISION * noise
    covariance = compute_mean(multiply(x, errors), weights)
    slope = 1 + np.divide(covariance, variance, out=np.zeros_like(variance), where=variance > 0)
    return _Line(x_mean, y_mean, slope.clip(_MIN_SLOPE, _MAX_SLOPE))


def _map_leaf_values(problem: TuningProblem, forest: Forest, line: _Line) -> Forest:
    """Return `forest` on the backend's device, with `line` applied to its leaves."""
    forest = forest.to_backend(problem.backend)
    impurity = multiply(forest.leaf_impurity, (line.slope * line.slope).mean())
    return replace(forest, values=line.evaluate(forest.values), leaf_impurity=impurity)


def _apportion_trees(weights: np.ndarray, tree_count: int) -> np.ndarray:
    """Return int64 counts that sum to `tree_count`, by the largest remainder method."""
    quotas = weights * tree_count
    counts = quotas.astype(np.int64)
    counts[np.argsort(counts - quotas, kind="stable")[: tree_count - counts.sum()]] += 1
    return counts


def _grow_blend(
    problem: TuningProblem, search: SearchResults, counts: np.ndarray, first_tree: int
) -> Forest:
    """Grow `counts[i]` trees of setting i. A tree's index is its position in the final forest."""
    forests = []
    for index in np.flatnonzero(counts):
        setting = Setting(
            bool(search.random_thresholds[index]),
            int(search.max_features[index]),
            int(search.min_samples_split[index]),
        )
        trees = range(first_tree, first_tree + int(counts[index]))
        forests.append(problem.grow_trees(setting, trees))
        first_tree = trees.stop
    return _join_forests(problem, forests)


def _join_forests(problem: TuningProblem, forests: list[Forest]) -> Forest:
    backend = problem.backend
    return concatenate_forests([forest.to_backend(backend) for forest in forests], backend.xp)


def _predict_out_of_bag(problem: TuningProblem, forest: Forest, first_tree: int = 0) -> Array:
    sampling = problem.config.sampling
    predictions = problem.backend.predict_out_of_bag(forest, problem.dataset, sampling, first_tree)
    return to_same_device(problem.targets.values, predictions)


def _find_scored_rows(predictions: Array) -> Array:
    """Return the mask of the rows that have an out-of-bag prediction."""
    return ~get_array_module(predictions).isnan(predictions[:, 0])


def _replace_nan(values: Array) -> Array:
    """Return a copy of `values` with 0 in place of NaN."""
    xp = get_array_module(values)
    return xp.where(xp.isnan(values), 0.0, values)
