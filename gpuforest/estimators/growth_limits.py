"""Parameters that limit a tree's growth, resolved against the shape of the dataset."""

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any, Protocol

import numpy as np

from gpuforest.data.dataset import Dataset

_UNLIMITED = {
    "max_depth": None,
    "min_samples_split": 2,
    "min_samples_leaf": 1,
    "min_weight_fraction_leaf": 0,
    "min_impurity_decrease": 0,
    "max_leaf_nodes": None,
    "ccp_alpha": 0,
}


class GrowthLimits(Protocol):
    """An estimator with the parameters that stop the growth of a tree."""

    max_depth: int | None
    min_samples_split: int | float
    min_samples_leaf: int | float
    min_weight_fraction_leaf: float
    max_leaf_nodes: int | None
    min_impurity_decrease: float


def resolve_growth_limits(limits: GrowthLimits, n_rows: int) -> dict[str, Any]:
    """Return the limits as keyword arguments of `TrainingConfig`."""
    return {
        "max_depth": None if limits.max_depth is None else int(min(limits.max_depth, 2**31 - 1)),
        "min_samples_split": max(2, _count_rows(limits.min_samples_split, n_rows)),
        "min_samples_leaf": _count_rows(limits.min_samples_leaf, n_rows),
        "min_weight_fraction_leaf": float(limits.min_weight_fraction_leaf),
        "max_leaf_nodes": None if limits.max_leaf_nodes is None else int(limits.max_leaf_nodes),
        "min_impurity_decrease": float(limits.min_impurity_decrease),
    }


def has_growth_limits(limits: GrowthLimits) -> bool:
    """Return whether a supervised estimator can stop splitting before its leaves are pure."""
    return any(getattr(limits, name) != value for name, value in _UNLIMITED.items())


def _count_rows(count_or_fraction: int | float, n_rows: int) -> int:
    if isinstance(count_or_fraction, Integral):
        return int(count_or_fraction)
    return math.ceil(count_or_fraction * n_rows)


def count_features(max_features: Any, n_features: int) -> int:
    """Resolve the `max_features` parameter to a count."""
    if max_features is None:
        return n_features
    if max_features == "sqrt":
        return math.isqrt(n_features)
    if max_features == "log2":
        return max(1, n_features.bit_length() - 1)
    if isinstance(max_features, Integral):
        return min(int(max_features), n_features)
    return max(1, int(max_features * n_features))


def resolve_monotonic_signs(
    constraints: Any, names: Sequence[str] | np.ndarray | None
) -> np.ndarray:
    """Return `monotonic_cst` as an array. Columns that a dict omits are unconstrained."""
    if not isinstance(constraints, dict):
        return np.asarray(constraints)
    if names is None:
        raise ValueError("monotonic_cst is a dict, but X has no feature names. Pass a list.")
    if unknown := sorted(constraints.keys() - set(names), key=str):
        raise ValueError(f"monotonic_cst contains keys {unknown[:5]} that are not columns of X.")
    return np.asarray([constraints.get(name, 0) for name in names])


def has_monotonic_constraints(constraints: Any) -> bool:
    return bool(
        np.any(list(constraints.values()) if isinstance(constraints, dict) else constraints)
    )


def read_monotonic(constraints: Any, dataset: Dataset, n_outputs: int) -> np.ndarray | None:
    """Validate `monotonic_cst`. Return int8 (features,), or None if nothing is constrained."""
    if constraints is None:
        return None
    if n_outputs > 1:
        raise ValueError("monotonic_cst is not supported with multiple outputs.")
    signs = resolve_monotonic_signs(constraints, dataset.names)
    if signs.shape != (dataset.n_columns,):
        raise ValueError(
            f"monotonic_cst has shape {signs.shape}, but X has {dataset.n_columns} features."
        )
    if not np.isin(signs, (-1, 0, 1)).all():
        raise ValueError(f"monotonic_cst must contain only -1, 0 and 1, got {constraints!r}.")
    if dataset.category_counts is not None and signs[dataset.category_counts > 0].any():
        raise ValueError("monotonic_cst must be 0 for categorical columns, which have no order.")
    return signs.astype(np.int8) if signs.any() else None
