"""The row and feature samples of each tree, regenerated on the host from the seed."""

import numpy as np

from gpuforest._runtime import rng
from gpuforest._runtime.arrays import Array, get_array_module, to_host
from gpuforest._runtime.jit import jit_entry_point
from gpuforest.backends.sampler import Sampler, derive_sampling_key, get_sampler, sample_row
from gpuforest.backends.unit_sampler import count_unit_samples, get_unit_sampler
from gpuforest.model.sampling import SamplingSpec


@jit_entry_point
def _write_row_samples(
    sampler: Sampler, first_tree: int, is_distinct: bool, rows: np.ndarray
) -> None:
    for index in range(rows.shape[0]):
        rng_key = derive_sampling_key(sampler.seed, first_tree + index)
        for sample_index in range(rows.shape[1]):
            if is_distinct:
                rows[index, sample_index] = rng.permute_index(rng_key, sample_index, sampler.n_rows)
            else:
                rows[index, sample_index] = sample_row(sampler, rng_key, sample_index)


def _sample_without_replacement(
    weights: np.ndarray, sample_count: int, seed: int, tree: int
) -> np.ndarray:
    """Sample sorted row indices by weight without replacement (Efraimidis and Spirakis 2006)."""
    variates = np.random.RandomState([*divmod(seed, 2**32), tree]).standard_exponential(
        len(weights)
    )
    keys = variates / (weights / weights.max())
    return np.sort(np.argpartition(keys, sample_count - 1)[:sample_count])


def sample_nonzero_weight_rows(sampling: SamplingSpec, trees: range) -> np.ndarray:
    """Return int32 (trees, samples) indices into the rows of positive weight."""
    sampler = get_sampler(sampling)
    is_distinct = sampling.method == "subsample" and not sampling.replace
    sample_count = (
        min(sampling.sample_count, sampler.n_rows) if is_distinct else sampling.sample_count
    )
    rows = np.empty((len(trees), sample_count), np.int32)
    if is_distinct and len(sampler.alias_threshold) and sampling.weights is not None:
        weights = sampling.weights[sampling.weights > 0]
        rows[:] = [
            _sample_without_replacement(weights, sample_count, sampling.seed, tree)
            for tree in trees
        ]
    else:
        _write_row_samples(sampler, trees.start, is_distinct, rows)
    return rows


def sample_rows(sampling: SamplingSpec, trees: range) -> np.ndarray:
    """Return int32 (trees, samples) indices into all training rows."""
    nonzero_weight_rows = get_sampler(sampling).nonzero_weight_rows
    rows = sample_nonzero_weight_rows(sampling, trees)
    return nonzero_weight_rows[rows] if len(nonzero_weight_rows) else rows


def sample_tree_rows(sampling: SamplingSpec, tree: int) -> np.ndarray:
    """Return the int32 indices of one tree's training rows, including repeats."""
    sampling = sampling.to_host()
    if sampling.method == "all":
        return np.arange(sampling.n_rows, dtype=np.int32)
    if sampling.samples_units:
        counts = np.empty(sampling.n_rows, np.int32)
        count_unit_samples(get_unit_sampler(sampling), tree, counts)
        if sampling.weights is not None:
            counts[sampling.weights == 0] = 0
        return np.repeat(np.arange(sampling.n_rows, dtype=np.int32), counts)
    return sample_rows(sampling, range(tree, tree + 1))[0]


def sample_eligible_rows(is_eligible: Array, max_count: int, seed: int) -> np.ndarray:
    """Return the sorted host indices of up to `max_count` random rows where `is_eligible`."""
    xp = get_array_module(is_eligible)
    rows = xp.flatnonzero(is_eligible)  # sync
    if len(rows) > max_count:
        random = np.random.RandomState(divmod(seed, 2**32))
        rows = rows[xp.asarray(np.sort(random.choice(len(rows), max_count, replace=False)))]
    return to_host(rows)


def sample_tree_features(
    seed: int, tree: int, n_features: int, features_per_tree: int
) -> np.ndarray:
    """Return the features that `tree` may split on, in ascending order."""
    features = np.empty(features_per_tree, np.int64)
    _write_feature_sample(seed, tree, n_features, features)
    return np.sort(features)


@jit_entry_point
def _write_feature_sample(seed: int, tree: int, n_features: int, features: np.ndarray) -> None:
    rng_key = rng.mix(rng.derive_tree_key(seed, tree), rng.TREE_FEATURES)
    for index in range(len(features)):
        features[index] = rng.permute_index(rng_key, index, n_features)
