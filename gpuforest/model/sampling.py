"""How each tree samples its training rows."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from gpuforest._runtime.arrays import Array, is_on_device, to_host
from gpuforest.data.columns import to_same_device, upload_alongside
from gpuforest.data.targets import find_nonzero_rows
from gpuforest.model.forest import Device

_ROW_FIELDS = ("weights", "groups", "strata")


@dataclass(frozen=True, eq=False)
class SamplingSpec:
    """How each tree samples its rows. Samples are regenerated from the seed, never stored.

    - "all": every row once, with the weights applied to the statistics.
    - "bootstrap": `sample_count` rows with replacement, with probability proportional to weight.
    - "subsample": `sample_count` rows, also by weight, distinct unless `replace`. Only those rows
      are read. It supports no target, and a row sampled twice counts as two rows.

    A bootstrap with `groups` or `strata` samples *units* uniformly: whole groups, or else rows.
    The weights then apply to the statistics. Counts are in rows, so with `groups` they are
    expected values. With `strata`, `replace` adds a bootstrap of the stratified sample.

    The per-row arrays may be on the GPU that stored `sample_weight` or `y`, unless the method
    is "subsample".
    """

    method: Literal["all", "bootstrap", "subsample"]
    seed: int  # 0 <= seed < 2**63; also seeds all other randomness of the trees
    n_rows: int
    sample_count: int = 0
    weights: Array | None = None  # float64 (rows,), finite, >= 0, not all zero
    replace: bool = False
    fingerprint: tuple[int, int] | None = None  # of X and y, from `compute_fingerprint`
    groups: Array | None = None  # int32 (rows,), below n_rows
    strata: Array | None = None  # int32 (rows,), constant within a group
    stratum_counts: np.ndarray | None = None  # int32 (strata,): the rows to sample from each
    stratum_replace: np.ndarray | None = None  # uint8 (strata,): whether with replacement

    @property
    def samples_units(self) -> bool:
        return self.groups is not None or self.strata is not None

    @property
    def is_on_host(self) -> bool:
        return not any(map(is_on_device, self._get_row_arrays().values()))

    def _get_row_arrays(self) -> dict[str, Array]:
        return {name: array for name in _ROW_FIELDS if (array := getattr(self, name)) is not None}

    def get_unit_weights(self) -> Array | None:
        """Return the weights that multiply the counts of sampled units, or None if all equal."""
        if not self.samples_units or self.weights is None:
            return None
        return self.weights if has_unequal_weights(self.weights) else None

    def drop_zero_weight_rows(self) -> "SamplingSpec":
        """Return the specification of the same samples, over only the rows of positive weight."""
        if (rows := find_nonzero_rows(self.weights)) is None:
            return self
        arrays = {}
        for name, array in self._get_row_arrays().items():
            array = upload_alongside(rows, array)
            arrays[name] = array[to_same_device(array, rows)]
        return replace(self, n_rows=len(rows), **arrays)

    def equals(self, other: "SamplingSpec") -> bool:
        other = other.to_host() if self.is_on_host else other
        return all(
            _is_equal(getattr(self, field.name), getattr(other, field.name))
            for field in fields(self)
        )

    @cached_property
    def _host_copy(self) -> "SamplingSpec":
        arrays = self._get_row_arrays()
        arrays.update({name: to_host(array) for name, array in arrays.items()})
        return replace(self, **arrays)

    def to_host(self) -> "SamplingSpec":
        """Return the host copy. It is cached, so that a forked child can use its parent's."""
        return self if self.is_on_host else self._host_copy

    def make_accessible(self, backend: Device) -> "SamplingSpec":
        """Return this specification if its device arrays are on `backend`, else the host copy."""
        arrays = filter(is_on_device, self._get_row_arrays().values())
        return self if all(map(backend.is_on_device, arrays)) else self.to_host()

    def __reduce__(self) -> tuple[type["SamplingSpec"], tuple[Any, ...]]:
        host = self.to_host()
        return SamplingSpec, tuple(getattr(host, field.name) for field in fields(host))


def has_unequal_weights(weights: Array | None) -> bool:
    """Return whether the nonzero `weights` differ."""
    return weights is not None and bool(weights[weights > 0].min() < weights.max())  # sync


def _is_equal(value: Any, other: Any) -> bool:
    if not is_on_device(value):
        return np.array_equal(value, to_host(other))
    if other is None or value.shape != other.shape:
        return False
    return bool((value == to_same_device(value, other)).all())  # sync
