"""Quantile regression forests (Meinshausen 2006).

Each tree divides one vote among the training targets in a row's leaf. Quantile q is the smallest
target with a fraction of at least q of all votes at or below it.
"""

from functools import partial
from typing import Any

import numpy as np

from gpuforest._runtime.arrays import Array, to_host
from gpuforest._runtime.warning import warn_caller
from gpuforest.backends import Backend
from gpuforest.backends.config import TrainingConfig
from gpuforest.backends.cpu.backend import CpuBackend
from gpuforest.data.dataset import Dataset
from gpuforest.inspection.chunks import (
    SORTING_BYTES,
    allocate_result,
    iterate_leaf_chunks,
    store_chunk,
)
from gpuforest.inspection.leaf_targets import build_leaf_targets, build_with_cpu_fallback
from gpuforest.inspection.tied_targets import (
    collect_tied_targets,
    expand_tied_targets,
)
from gpuforest.model.forest import Forest
from gpuforest.model.leaf_targets import WEIGHT_SCALE, LeafTargets, TiedTargets
from gpuforest.model.state import FittedState
from gpuforest.training.training_view import build_training_view

# If the tied targets were not stored, leaf means may replace them in this fraction of the weight.
MAX_IMPURE_WEIGHT_FRACTION = 0.05


def collect_leaf_targets(
    backend: Backend,
    state: FittedState,
    dataset: Dataset,
    config: TrainingConfig,
    *,
    keep_targets: bool,
    has_growth_limits: bool,
) -> LeafTargets | TiedTargets | None:
    """Return the training targets that the newly fitted `state` needs for quantiles."""
    assert config.targets is not None
    forest = state.forest
    if keep_targets:
        return build_leaf_targets(backend, forest, dataset, config)
    if state.sampling is None or config.monotonic is not None or has_growth_limits:
        return None
    if not forest.has_impure_leaves:
        return None
    forest, dataset = build_training_view(backend, forest, dataset, config)
    return collect_tied_targets(backend, forest, dataset, config.targets.values, config.sampling)


def predict_quantiles(
    backend: Backend,
    state: FittedState,
    dataset: Dataset,
    quantiles: Any,
    *,
    has_growth_limits: bool,
) -> Array:
    """Return (n_rows, n_quantiles), or (n_rows, n_outputs, n_quantiles) for several outputs.

    If `quantiles` is a scalar, the last axis is omitted.
    """
    probabilities = _read_quantiles(quantiles)
    forest, leaf_targets = state.forest, state.leaf_targets
    if isinstance(leaf_targets, TiedTargets):
        assert state.sampling is not None
        expand = partial(
            expand_tied_targets, forest=forest, tied=leaf_targets, sampling=state.sampling
        )
        leaf_targets = forest.cached_on(
            backend, leaf_targets, partial(build_with_cpu_fallback, backend, expand)
        )
    elif leaf_targets is None and forest.has_impure_leaves:
        _require_pure_leaves(backend, state, has_growth_limits)
    result = compute_quantiles(backend, forest, leaf_targets, dataset, probabilities.ravel())
    outputs = () if forest.value_count == 1 else (forest.value_count,)
    return result.reshape(dataset.n_rows, *outputs, *probabilities.shape)


def compute_quantiles(
    backend: Backend,
    forest: Forest,
    leaf_targets: LeafTargets | None,
    dataset: Dataset,
    probabilities: np.ndarray,
) -> Array:
    """Return float64 (n_rows, n_outputs, n_quantiles). Without `leaf_targets`, use leaf values."""
    stage = backend.quantiles_stage
    # Subtract the weights' rounding error, or 0.1 of ten equal votes would exceed one vote.
    fractions = np.where(probabilities < 1, probabilities - 1 / WEIGHT_SCALE, 1.0)
    order_indices = np.maximum(np.ceil(fractions * forest.n_trees).astype(np.int64) - 1, 0)
    if leaf_targets is not None:
        leaf_targets = forest.cached_on(
            backend, leaf_targets, partial(_move_leaf_targets, backend, forest, leaf_targets)
        )
    result = allocate_result(backend, dataset, (forest.value_count, len(probabilities)), np.float64)
    row_bytes = 8 * len(probabilities) + (
        SORTING_BYTES * forest.n_trees if leaf_targets is None else 0
    )
    for rows, leaves in iterate_leaf_chunks(backend, forest, dataset, row_bytes):
        for output in range(forest.value_count):
            if leaf_targets is None:
                chunk = stage.select_from_leaf_values(
                    backend, forest, output, leaves, order_indices
                )
            else:
                chunk = stage.select_from_leaf_targets(
                    backend, forest, leaf_targets, output, leaves, fractions
                )
            store_chunk(result, (rows, output), chunk)
    return result


def _move_leaf_targets(backend: Backend, forest: Forest, leaf_targets: LeafTargets) -> LeafTargets:
    if leaf_targets.is_on_host:  # only this process builds device arrays, so they need no check
        leaf_targets.check(forest)
    return leaf_targets.to_backend(backend)


def _read_quantiles(quantiles: Any) -> np.ndarray:
    probabilities = np.asarray(to_host(quantiles))
    if not (
        probabilities.dtype.kind in "iuf"
        and probabilities.ndim <= 1
        and probabilities.size
        and ((probabilities >= 0) & (probabilities <= 1)).all()
    ):
        raise ValueError(f"quantiles must be one or more numbers from 0 to 1, got {quantiles!r}.")
    # Convert via the shortest decimal: float32(0.1) exceeds 0.1 by enough to skip a vote.
    return probabilities.astype(str).astype(np.float64)


def _require_pure_leaves(backend: Backend, state: FittedState, has_growth_limits: bool) -> None:
    forest = state.forest
    impure_fraction = forest.cached(
        "impure_fraction",
        lambda: _compute_impure_fraction(backend, forest, state.sampling is None),
    )
    reason = (
        f"{100 * impure_fraction:.3g}% of the training weight is in leaves with several targets"
    )
    if impure_fraction > (0 if has_growth_limits else MAX_IMPURE_WEIGHT_FRACTION):
        raise ValueError(
            f"predict_quantiles requires a fit with keep_targets=True, because {reason}."
        )
    if impure_fraction > 0:
        warn_caller(
            f"In this model {reason}, which were not stored. Quantiles are too narrow for rows "
            "that reach those leaves. Refit on X in memory to store the targets."
        )


def _compute_impure_fraction(backend: Backend, forest: Forest, maybe_converted: bool) -> float:
    if not backend.is_on_device(forest.feature):
        backend = CpuBackend(backend.n_threads)
    # scikit-learn computes variances from raw squares, which leaves rounding noise in pure leaves.
    tolerance = 1e-13 / forest.value_count if maybe_converted else 0.0
    stage, forest = backend.leaf_samples_stage, forest.to_backend(backend)
    impure, total = to_host(stage.sum_impure_weights(backend, forest, tolerance)).sum(axis=1)
    return float(impure / total)
