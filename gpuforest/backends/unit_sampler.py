"""Sampling of whole groups and within strata, shared by both backends and the training loop.

A *unit* is a group, or a row if there are no groups. Units are indexed in order of their stratum.
"""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from gpuforest._runtime import rng
from gpuforest._runtime.arrays import Array, get_array_module, to_host
from gpuforest._runtime.jit import jit_entry_point, jit_inline
from gpuforest.backends.sampler import derive_sampling_key
from gpuforest.data.columns import to_same_device, upload_alongside
from gpuforest.model.sampling import SamplingSpec


class UnitSampler(NamedTuple):
    """Mirrored in kernels/sampling.cu. It has only the strata with at least one sample."""

    seed: int
    unit_count: int  # the index `unit_count` is a unit of weight zero, which is never sampled
    sample_count: int  # in units
    is_resampled: bool  # whether the samples are a bootstrap of the stratified ones
    stratum_count: int
    unit_start: np.ndarray  # int32 (strata + 1,)
    sample_start: np.ndarray  # int32 (strata + 1,)
    has_replacement: np.ndarray  # uint8 (strata,)
    # int32 (rows,). A row of weight zero has its group's unit, so it is out of bag only with it.
    row_unit: Array

    def select_rows(self, rows: Array) -> "UnitSampler":
        """Return a sampler that counts only `rows`, or all rows if that is empty."""
        if not len(rows):
            return self
        return self._replace(row_unit=self.row_unit[to_same_device(self.row_unit, rows)])


_samplers: WeakKeyDictionary[SamplingSpec, UnitSampler] = WeakKeyDictionary()


def get_unit_sampler(sampling: SamplingSpec) -> UnitSampler:
    """Return the cached sampler. `row_unit` is on a GPU if the weights or the strata are."""
    if sampling not in _samplers:
        _samplers[sampling] = _build_unit_sampler(sampling)
    return _samplers[sampling]


def _build_unit_sampler(sampling: SamplingSpec) -> UnitSampler:
    strata, row_counts, has_replacement = _get_strata(sampling)
    xp = get_array_module(strata)
    groups = (
        xp.arange(sampling.n_rows)
        if sampling.groups is None
        else to_same_device(strata, sampling.groups)
    )
    is_eligible = to_same_device(strata, row_counts > 0)[strata]
    if sampling.weights is not None:
        is_eligible &= to_same_device(strata, sampling.weights > 0)
    group_stratum = xp.full(int(groups.max()) + 1, len(row_counts), np.int32)  # sync
    group_stratum[groups[is_eligible]] = strata[is_eligible]
    stratum_units = to_host(xp.bincount(group_stratum, minlength=len(row_counts) + 1))[:-1]
    stratum_rows = to_host(xp.bincount(strata[is_eligible], minlength=len(row_counts)))
    unit_count = int(stratum_units.sum())
    group_unit = xp.empty(len(group_stratum), np.int32)
    group_unit[xp.argsort(group_stratum, kind="stable")] = xp.arange(
        len(group_unit), dtype=np.int32
    )

    is_sampled = stratum_units > 0
    stratum_units, has_replacement = stratum_units[is_sampled], has_replacement[is_sampled]
    sample_counts = _scale_count(row_counts[is_sampled], stratum_units, stratum_rows[is_sampled])
    sample_counts = np.where(has_replacement, sample_counts, sample_counts.clip(1, stratum_units))
    sample_count = sample_counts.sum()
    if is_resampled := sampling.strata is not None and sampling.replace:
        sample_count = _scale_count(sample_count, sampling.sample_count, row_counts.sum())
    return UnitSampler(
        seed=int(sampling.seed),
        unit_count=unit_count,
        sample_count=int(sample_count),
        is_resampled=bool(is_resampled),
        stratum_count=len(stratum_units),
        unit_start=np.cumsum([0, *stratum_units], dtype=np.int32),
        sample_start=np.cumsum([0, *sample_counts], dtype=np.int32),
        has_replacement=has_replacement,
        row_unit=xp.minimum(group_unit, unit_count)[groups],
    )


def _get_strata(sampling: SamplingSpec) -> tuple[Array, np.ndarray, np.ndarray]:
    """Return each row's stratum, and each stratum's int64 row count and replacement flag."""
    if sampling.strata is None:
        counts = np.array([sampling.sample_count], np.int64)
        strata = get_array_module(sampling.weights).zeros(sampling.n_rows, np.int32)
        return strata, counts, np.ones(1, np.uint8)
    assert sampling.stratum_counts is not None and sampling.stratum_replace is not None
    strata = upload_alongside(sampling.weights, sampling.strata)
    return strata, sampling.stratum_counts.astype(np.int64), sampling.stratum_replace


def _scale_count(count: np.ndarray, numerator: np.ndarray | int, divisor: np.ndarray) -> np.ndarray:
    """Return `count * numerator / divisor`, rounded half up, and at least 1."""
    return np.maximum((count * numerator + divisor // 2) // divisor, 1)


def count_unit_samples(sampler: UnitSampler, tree: int, counts: np.ndarray) -> None:
    """Write to the int32 `counts` how often `tree` samples the unit of each row."""
    _count_unit_samples(sampler, tree, np.zeros(sampler.unit_count + 1, np.int32), counts)


@jit_entry_point
def _count_unit_samples(
    sampler: UnitSampler, tree: int, unit_counts: np.ndarray, counts: np.ndarray
) -> None:
    rng_key = derive_sampling_key(sampler.seed, tree)
    for sample_index in range(sampler.sample_count):
        unit_counts[_sample_unit(sampler, rng_key, sample_index)] += 1
    row_unit = sampler.row_unit
    for row in range(len(counts)):
        counts[row] = unit_counts[row_unit[row]]


@jit_inline
def _sample_unit(sampler: UnitSampler, rng_key: int, sample_index: int) -> int:
    index = sample_index
    if sampler.is_resampled:
        stratified_count = np.int64(sampler.sample_start[sampler.stratum_count])
        index = rng.uniform_int(rng.mix(rng.mix(rng_key, 0), sample_index), int(stratified_count))
    stratum, remaining = 0, sampler.stratum_count
    while remaining > 1:
        half = remaining >> 1
        stratum += half * (sampler.sample_start[stratum + half] <= index)
        remaining -= half
    first_unit = int(np.int64(sampler.unit_start[stratum]))
    size = sampler.unit_start[stratum + 1] - first_unit
    stratum_key, position = rng.mix(rng_key, stratum + 1), index - sampler.sample_start[stratum]
    if sampler.has_replacement[stratum]:
        return first_unit + rng.uniform_int(rng.mix(stratum_key, position), size)
    return first_unit + rng.permute_index(stratum_key, position, size)
