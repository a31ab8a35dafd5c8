"""Weighted row sampling, shared by both backends and the training loop."""

from collections.abc import Callable
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from gpuforest._runtime import rng
from gpuforest._runtime.arrays import Array, is_on_device
from gpuforest._runtime.jit import jit_entry_point, jit_inline
from gpuforest.data.targets import find_nonzero_rows
from gpuforest.model.sampling import SamplingSpec

_EMPTY = np.empty(0, np.int32)
MAX_PROBABILITY = 2**31 - 1


class Sampler(NamedTuple):
    """Samples the rows of positive weight in constant time, by Walker's alias method."""

    seed: int
    n_rows: int  # of positive weight
    sample_count: int
    nonzero_weight_rows: Array  # int32 indices into the dataset; empty if that is all rows
    # int32: the probability, in units of 2**-31, that a row is not replaced by its alias. Empty if
    # all weights are equal.
    alias_threshold: Array
    alias: Array  # int32: the replacement of each row


_samplers: WeakKeyDictionary[SamplingSpec, Sampler] = WeakKeyDictionary()


def get_sampler(sampling: SamplingSpec) -> Sampler:
    """Return the sampler on the host."""
    if is_on_device(sampling.weights):
        sampling = sampling.to_host()
    if sampling not in _samplers:
        _samplers[sampling] = build_sampler(sampling, _build_alias_table)
    return _samplers[sampling]


def build_sampler(
    sampling: SamplingSpec, build_alias_table: Callable[[Array], tuple[Array, Array]]
) -> Sampler:
    """Return a sampler whose nonempty arrays are on the device of the weights."""
    weights, nonzero_weight_rows, alias_threshold, alias = sampling.weights, _EMPTY, _EMPTY, _EMPTY
    if weights is not None and (rows := find_nonzero_rows(weights)) is not None:
        nonzero_weight_rows, weights = rows.astype(np.int32), weights[rows]
    samples_by_weight = sampling.method != "all" and not sampling.samples_units
    if weights is not None and samples_by_weight and weights.min() < weights.max():  # sync
        alias_threshold, alias = build_alias_table(weights)
    return Sampler(
        int(sampling.seed),
        len(nonzero_weight_rows) or int(sampling.n_rows),
        int(sampling.sample_count),
        nonzero_weight_rows,
        alias_threshold,
        alias,
    )


def _build_alias_table(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    alias_threshold, alias, pending = np.empty((3, len(weights)), np.int32)
    _fill_alias_table(weights / weights.max(), alias_threshold, alias, pending)
    return alias_threshold, alias


@jit_entry_point
def _fill_alias_table(
    probabilities: np.ndarray, alias_threshold: np.ndarray, alias: np.ndarray, pending: np.ndarray
) -> None:
    """Mirrored in kernels/sampling.cu. Saved models regenerate their samples from this table."""
    n_rows = len(probabilities)
    total = 0.0
    for probability in probabilities:
        total += probability
    # `pending` contains two stacks: underfull rows from its front, overfull rows from its back.
    n_underfull, first_overfull = 0, n_rows
    for row in range(n_rows):
        probabilities[row] *= n_rows / total
        alias_threshold[row], alias[row] = MAX_PROBABILITY, row
        if probabilities[row] < 1.0:
            pending[n_underfull] = row
            n_underfull += 1
        else:
            first_overfull -= 1
            pending[first_overfull] = row
    while n_underfull > 0 and first_overfull < n_rows:
        underfull, overfull = pending[n_underfull - 1], pending[first_overfull]
        alias_threshold[underfull], alias[underfull] = (
            max(1, int(probabilities[underfull] * MAX_PROBABILITY)),
            overfull,
        )
        probabilities[overfull] -= 1.0 - probabilities[underfull]
        if probabilities[overfull] < 1.0:
            pending[n_underfull - 1] = overfull
            first_overfull += 1
        else:
            n_underfull -= 1


@jit_inline
def derive_sampling_key(seed: int, tree: int) -> int:
    return rng.mix(rng.derive_tree_key(seed, tree), rng.ROW_SAMPLING)


@jit_inline
def sample_row(sampler: Sampler, rng_key: int, sample_index: int) -> int:
    """Return an index into the rows of positive weight. Mirrored in kernels/sampling.cu."""
    random_bits = rng.mix(rng_key, sample_index)
    row = rng.uniform_int(random_bits, sampler.n_rows)
    if (
        len(sampler.alias_threshold)
        and rng.mix(random_bits, 0) & MAX_PROBABILITY >= sampler.alias_threshold[row]
    ):
        return int(sampler.alias[row])
    return row
