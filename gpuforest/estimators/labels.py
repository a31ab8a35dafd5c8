"""Class indices, class weights and hard voting."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpuforest._runtime.arrays import Array, get_array_module
from gpuforest.backends.arithmetic import multiply, sum_by_class
from gpuforest.backends.cuda.backend import CudaBackend
from gpuforest.data.columns import to_same_device
from gpuforest.model.forest import Forest


def remap_class_indices(
    indices: Array, classes: Sequence[np.ndarray], known: Sequence[np.ndarray]
) -> Array:
    """Convert indices into `classes`, int32 (rows, outputs), to indices into `known`."""
    columns = []
    for column, labels, known_labels in zip(indices.T, classes, known, strict=True):
        index_by_label = {label: index for index, label in enumerate(known_labels.tolist())}
        if new_labels := [label for label in labels.tolist() if label not in index_by_label]:
            raise ValueError(
                f"warm_start cannot add classes, but y has new labels {new_labels[:10]}."
            )
        known_indices = np.array([index_by_label[label] for label in labels.tolist()], np.int32)
        columns.append(to_same_device(column, known_indices)[column])
    return get_array_module(indices).stack(columns, axis=1)


def apply_class_weights(
    class_weight: Any,
    indices: Array,
    classes: Sequence[np.ndarray],
    weights: Array | None,
    weights_to_balance: Array | None,
) -> Array | None:
    """Return `weights` times each row's class weight in every output, float64 (rows,)."""
    if class_weight is None:
        return weights
    if isinstance(class_weight, str):
        factors = [
            _compute_balancing_factors(column, len(labels), weights_to_balance)
            for column, labels in zip(indices.T, classes, strict=True)
        ]
    else:
        factors = _read_class_weights(class_weight, classes)
    product = None if weights is None else to_same_device(indices, weights)
    for column, factor in zip(indices.T, factors, strict=True):
        row_factors = to_same_device(column, factor)[column]
        product = row_factors if product is None else multiply(product, row_factors)
    if product is None or not 0 < float(product.max()) < np.inf:  # sync
        raise ValueError("class_weight must result in finite sample weights, not all zero.")
    return product


def _compute_balancing_factors(column: Array, n_classes: int, weights: Array | None) -> np.ndarray:
    weights = None if weights is None else to_same_device(column, weights)
    totals = sum_by_class(column, weights, n_classes)
    is_present = totals > 0
    return np.divide(
        totals.sum() / is_present.sum(), totals, out=np.zeros(n_classes), where=is_present
    )


def _read_class_weights(class_weight: Any, classes: Sequence[np.ndarray]) -> list[np.ndarray]:
    mappings = [class_weight] if isinstance(class_weight, dict) else class_weight
    if len(mappings) != len(classes) or not all(isinstance(item, dict) for item in mappings):
        raise ValueError(f"class_weight must have one dict for each of the {len(classes)} outputs.")
    factors = [_read_output_weights(*output) for output in zip(mappings, classes, strict=True)]
    if not all(np.isfinite(factor).all() and factor.min() >= 0 for factor in factors):
        raise ValueError(f"class_weight must be finite and non-negative, got {class_weight!r}.")
    return factors


def _read_output_weights(mapping: dict[Any, float], labels: np.ndarray) -> np.ndarray:
    """Return the weight of each class.

    A cross-validation fold may lack a class, so an unknown key is an error only if some class has
    no entry.
    """
    missing = [label for label in labels if label not in mapping]
    if missing and len(labels) - len(missing) < len(mapping):
        known_labels = set(labels)
        unknown = [key for key in mapping if key not in known_labels]
        raise ValueError(
            f"class_weight contains keys {unknown[:10]} that are not in y, and has no entry for "
            f"classes {np.array(missing[:10], labels.dtype).tolist()}."
        )
    return np.array([mapping.get(label, 1.0) for label in labels], np.float64)


def to_hard_voting(forest: Forest) -> Forest:
    """Return a forest whose leaves store one vote per output instead of class fractions."""
    if forest.has_host_copy:
        return _assign_votes(forest.to_host(), np)
    with CudaBackend(forest.feature.device.id, n_threads=1) as gpu:
        voting_forest = _assign_votes(forest, gpu.xp)
        gpu.synchronize()  # later calls may use another stream
    return voting_forest


def _assign_votes(forest: Forest, xp: Any) -> Forest:
    if len(forest.n_classes) == 1:
        leaf_value = forest.leaf_value.copy()
        leaf_value[leaf_value >= 0] = ~forest.values.argmax(axis=1).astype(np.int32)
        return replace(forest, leaf_value=leaf_value, values=forest.values[:0])
    votes = xp.zeros_like(forest.values)
    start = 0
    for n_classes in forest.n_classes:
        majority_classes = forest.values[:, start : start + n_classes].argmax(axis=1)
        votes[xp.arange(len(votes)), start + majority_classes] = 1.0
        start += n_classes
    return replace(forest, values=votes)
