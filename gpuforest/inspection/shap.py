"""SHAP and interaction values. `backends/shap_request.py` explains the methods."""

import math
from typing import Any

import numpy as np

from gpuforest._runtime import cuda_runtime
from gpuforest._runtime.arrays import Array, get_array_module, to_host
from gpuforest._runtime.memory import get_host_memory_bytes
from gpuforest.backends import Backend
from gpuforest.backends.shap_request import (
    ShapRequest,
    make_background_request,
    make_interaction_request,
    make_path_request,
)
from gpuforest.data.dataset import Dataset
from gpuforest.inspection.new_categories import compute_path_lengths, replace_new_categories
from gpuforest.inspection.shap_preparation import build_shap_forest, compute_mean_value
from gpuforest.model.forest import Forest
from gpuforest.model.shap_forest import ShapForest
from gpuforest.model.state import FittedState
from gpuforest.training.grow import ProgressCallback, ignore_progress


def compute_shap_values(
    backend: Backend,
    forest: Forest,
    dataset: Dataset,
    background: Dataset | None = None,
    progress: ProgressCallback = ignore_progress,
) -> Array:
    """Return float64 (n_rows, n_features, value_count), on the host if the input was.

    The values are interventional if there is a `background`, and otherwise path-dependent.
    """
    shap_forest = _get_shap_forest(backend, forest)
    dataset, (rows, features, changes) = _separate_new_categories(backend, forest, dataset)
    if background is None:
        request = make_path_request(shap_forest, dataset.n_columns)
    else:
        background, background_changes = _separate_new_categories(backend, forest, background)
        request = make_background_request(shap_forest, background, forest.n_trees)
    values = _run_request(backend, forest, dataset, request, progress)
    _add_changes(values, (rows, features), changes)
    if background is not None:
        _, features, changes = background_changes
        for feature in np.unique(features).tolist():
            mean_change = changes[features == feature].sum() / background.n_rows
            _add_changes(values, (np.arange(dataset.n_rows), feature), -mean_change)
    return values


def compute_interaction_values(
    backend: Backend,
    forest: Forest,
    dataset: Dataset,
    features: np.ndarray,
    progress: ProgressCallback = ignore_progress,
) -> Array:
    """Return float64 (n_rows, len(features), len(features), value_count)."""
    _check_result_size(dataset, len(features), forest.value_count)
    request = make_interaction_request(_get_shap_forest(backend, forest), features)
    dataset, (rows, new_features, changes) = _separate_new_categories(backend, forest, dataset)
    values = _run_request(backend, forest, dataset, request, progress)
    selected, positions = np.nonzero(new_features[:, None] == features)
    _add_changes(values, (rows[selected], positions, positions), changes[selected])
    return values


def compute_mean_prediction(backend: Backend, forest: Forest, dataset: Dataset) -> np.ndarray:
    """Return the base value of interventional SHAP values, as float64 (value_count,)."""
    if forest.is_isolation_forest:
        return to_host(compute_path_lengths(backend, forest, dataset)).mean(keepdims=True)
    return np.ascontiguousarray(to_host(backend.predict(forest, dataset)).T).mean(axis=1)


def compute_expected_value(state: FittedState) -> float | np.ndarray | list[np.ndarray]:
    forest = state.forest
    expected = split_by_output(compute_mean_value(forest), forest)
    return float(expected) if forest.value_count == 1 and not forest.n_classes else expected


def _get_shap_forest(backend: Backend, forest: Forest) -> ShapForest:
    return forest.cached_on(backend, "shap_forest", lambda: build_shap_forest(backend, forest))


def _run_request(
    backend: Backend,
    forest: Forest,
    dataset: Dataset,
    request: ShapRequest,
    progress: ProgressCallback,
) -> Array:
    shap_forest = _get_shap_forest(backend, forest)
    values = backend.shap_stage.compute_shap_values(
        backend, shap_forest, dataset, request, progress
    )
    return values.reshape(dataset.n_rows, *request.total_index.shape, forest.value_count)


def _separate_new_categories(
    backend: Backend, forest: Forest, dataset: Dataset
) -> tuple[Dataset, tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Return `dataset` as the trees see it, and the row, feature and amount of each scaling.

    An isolation forest scales the path length of a row with a new category. The change is
    attributed to that category's column.
    """
    dataset, new = replace_new_categories(forest, dataset)
    if new is None:
        return dataset, (np.empty(0, int), np.empty(0, int), np.empty(0))
    lengths = to_host(backend.predict(forest, dataset.take(new.rows))).reshape(-1)
    return dataset, (new.rows, new.features, lengths * (new.scales - 1))


def _add_changes(values: Array, index: tuple[Any, ...], changes: np.ndarray) -> None:
    """Add to `values[*index, 0]`, on the host so that all devices round alike."""
    if changes.size:
        xp = get_array_module(values)
        index = (*(xp.asarray(part) if np.ndim(part) else part for part in index), 0)
        values[index] = xp.asarray(to_host(values[index]) + changes)


def _check_result_size(dataset: Dataset, feature_count: int, value_count: int) -> None:
    shape = (dataset.n_rows, feature_count, feature_count, value_count)
    # The index arrays and the scratch memory for one row are as large as a few rows of the result.
    required_bytes = 8 * (dataset.n_rows + 8) * math.prod(shape[1:])
    location, available_bytes = "the host", get_host_memory_bytes()
    if dataset.from_device:
        location, available_bytes = "the GPU", cuda_runtime.get_free_bytes()
    if required_bytes > available_bytes:
        raise MemoryError(
            f"Interaction values of shape {shape[: 3 + (value_count > 1)]} need "
            f"{required_bytes / 1e9:,.1f} GB, but {location} has {available_bytes / 1e9:,.1f} GB. "
            "Pass fewer rows, or select columns with features=."
        )


def split_by_output(values: Array, forest: Forest) -> Any:
    """Split the last axis by output, as `predict` or `predict_proba` does."""
    if not forest.n_classes:
        return values[..., 0] if forest.value_count == 1 else values
    if len(forest.n_classes) == 1:
        return values
    stops = np.cumsum(forest.n_classes).tolist()
    return [values[..., stop - n : stop] for n, stop in zip(forest.n_classes, stops, strict=True)]
