"""Resolution of imbalanced-learn's `sampling_strategy` to a stratified `SamplingSpec`."""

from dataclasses import replace
from numbers import Integral, Real
from typing import Any

import numpy as np

from gpuforest._runtime.arrays import Array, get_array_module, to_host
from gpuforest.model.sampling import SamplingSpec


def resolve_class_counts(
    strategy: Any, class_sizes: np.ndarray, classes: np.ndarray
) -> dict[int, int]:
    """Return the rows to sample by class index. A class without an entry keeps all its rows."""
    if isinstance(strategy, dict):
        return _read_class_counts(strategy, class_sizes, classes)
    present = np.flatnonzero(class_sizes).tolist()
    minority = min(present, key=class_sizes.__getitem__)
    majority = max(present, key=class_sizes.__getitem__)
    count = int(class_sizes[minority])
    if isinstance(strategy, Real):
        if len(present) != 2:
            raise ValueError(
                f"sampling_strategy={strategy} requires two classes, but y has {len(present)}. "
                "Pass a dict or a string."
            )
        majority = next(index for index in present if index != minority)
        if (count := int(count / float(strategy))) > class_sizes[majority]:
            raise ValueError(
                f"sampling_strategy={strategy} needs {count} rows of the majority class, which has "
                f"{class_sizes[majority]}. Raise the ratio."
            )
        return {majority: count}
    if strategy == "majority":
        return {majority: count}
    excluded = {"all": None, "auto": minority, "not minority": minority, "not majority": majority}
    return {index: count for index in present if index != excluded[strategy]}


def _read_class_counts(
    strategy: dict[Any, Any], class_sizes: np.ndarray, classes: np.ndarray
) -> dict[int, int]:
    index_by_label = {label: index for index, label in enumerate(classes.tolist())}
    if unknown := [label for label in strategy if label not in index_by_label]:
        raise ValueError(f"sampling_strategy contains keys {unknown[:10]} that are not in y.")
    for label, count in strategy.items():
        size = class_sizes[index_by_label[label]]
        if not (isinstance(count, Integral) and 0 <= int(count) <= size):
            raise ValueError(
                f"sampling_strategy[{label!r}] is {count!r}; expected an integer from 0 to {size}, "
                "the number of rows in that class."
            )
    return {index_by_label[label]: int(count) for label, count in strategy.items()}


def stratify_sampling(
    all_rows: SamplingSpec,
    labels: Array,
    class_sizes: np.ndarray,
    class_counts: dict[int, int],
    has_replacement: bool,
) -> SamplingSpec:
    """Return the sampling of `class_counts` rows per class. `labels` are int32 class indices."""
    counts, stratum_replace = class_sizes.copy(), np.zeros(len(class_sizes), np.uint8)
    for index, count in class_counts.items():
        counts[index], stratum_replace[index] = count, has_replacement
    if not counts.any():
        raise ValueError("sampling_strategy selects no rows.")
    strata, weights = get_array_module(labels).ascontiguousarray(labels), all_rows.weights
    if all_rows.groups is not None:
        strata, counts, weights = _stratify_groups(
            all_rows.to_host(), to_host(labels), class_sizes, counts
        )
    return replace(
        all_rows,
        method="bootstrap",
        sample_count=int(counts.sum()),
        weights=weights,
        strata=strata,
        stratum_counts=counts.astype(np.int32),
        stratum_replace=stratum_replace,
    )


def _stratify_groups(
    all_rows: SamplingSpec, labels: np.ndarray, class_sizes: np.ndarray, counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Return each row's stratum, the strata's row counts, and the row weights.

    A group is sampled at the highest rate of its classes. That oversamples its other classes, so
    weights restore the expected class totals.
    """
    groups, weights = all_rows.groups, all_rows.weights
    assert groups is not None
    rows = slice(None) if weights is None else weights > 0
    rates = counts / class_sizes.clip(1)
    order = np.lexsort((-class_sizes, rates)).astype(np.int32)
    group_rank = np.zeros(int(groups.max()) + 1, np.intp)
    np.maximum.at(group_rank, groups[rows], np.argsort(order)[labels[rows]])
    strata = order[group_rank][groups]
    if np.array_equal(strata[rows], labels[rows]):
        return strata, counts, weights
    expected_counts = np.bincount(labels[rows], rates[strata[rows]], len(counts))
    factors = np.divide(counts, expected_counts, out=np.zeros(len(counts)), where=counts > 0)
    weights = factors[labels] * (1.0 if weights is None else weights)
    stratum_sizes = np.bincount(strata[weights > 0], minlength=len(counts))
    return strata, np.ceil(rates * stratum_sizes).astype(np.int64), weights
