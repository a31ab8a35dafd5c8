"""The sort keys that order the categories of each column in one tree.

These loops read the backend's sums per category, and no rows. They run on the host for both
backends, so their float arithmetic needs no CUDA counterpart.
"""

from typing import NamedTuple

import numpy as np

from gpuforest._runtime import rng
from gpuforest._runtime.jit import Pointer, advance, get_pointer, jit_entry_point, jit_inline
from gpuforest.backends.categories import (
    CATEGORY_TARGET_BITS,
    SQUARED_WEIGHT,
    SUM_COUNT,
    WEIGHT,
    WEIGHTED_TARGET,
    compute_shrinkage,
)

# Counters under a column's key.
_OUTPUT, _CLASS, _NOISE = range(3)


class ColumnChoices(NamedTuple):
    """The random choices of a batch of trees. Each array has shape (trees, columns)."""

    outputs: np.ndarray  # int32
    rows: np.ndarray  # int64: an index into the output's sorted labels, which selects a class
    noise_keys: np.ndarray  # int64
    permutation_keys: np.ndarray  # int64
    uniform: np.ndarray  # float64, in [0, 1)


def sample_choices(
    seed: int, trees: range, column_count: int, output_count: int, row_count: int
) -> ColumnChoices:
    dtypes = (np.int32, np.int64, np.int64, np.int64, np.float64)
    choices = ColumnChoices(*(np.empty((len(trees), column_count), dtype) for dtype in dtypes))
    _fill_choices(seed, trees.start, output_count, row_count, choices)
    return choices


@jit_entry_point
def _fill_choices(
    seed: int, first_tree: int, output_count: int, row_count: int, choices: ColumnChoices
) -> None:
    for tree in range(len(choices.outputs)):
        tree_key = rng.mix(rng.derive_tree_key(seed, first_tree + tree), rng.CATEGORY_ORDER)
        for column in range(choices.outputs.shape[1]):
            rng_key = rng.mix(tree_key, column)
            choices.outputs[tree, column] = rng.uniform_int(rng.mix(rng_key, _OUTPUT), output_count)
            choices.rows[tree, column] = rng.uniform_int(rng.mix(rng_key, _CLASS), row_count)
            choices.noise_keys[tree, column] = rng.mix(rng_key, _NOISE)
            choices.permutation_keys[tree, column] = rng.mix(tree_key, ~column)
            choices.uniform[tree, column] = rng.uniform_float(rng.mix(tree_key, ~column))


@jit_entry_point
def compute_mean_keys(
    category_start: np.ndarray,
    is_rare: np.ndarray,
    noise_keys: np.ndarray,
    sums: np.ndarray,
    squared_targets: np.ndarray,
    keys: np.ndarray,
    priors: np.ndarray,
) -> None:
    """Set `keys` to one tree's estimate of each category's mean target, minus the column's mean.

    `priors` (columns, 2) is set to each column's mean and signal fraction.
    """
    for column in range(len(noise_keys)):
        start, stop = category_start[column], category_start[column + 1]
        column_sums = advance(get_pointer(sums), SUM_COUNT * start)
        squared = (
            squared_targets[column, 0] * 2.0**CATEGORY_TARGET_BITS + squared_targets[column, 1]
        )
        mean, variance, signal = _fit_prior(column_sums, stop - start, squared)
        priors[column, 0], priors[column, 1] = mean, signal
        for code in range(stop - start):
            category = advance(column_sums, SUM_COUNT * code)
            key = _sample_normal(rng.mix(noise_keys[column], code))
            weight = np.float64(category[WEIGHT])
            if variance > 0 and weight > 0:
                shrinkage = compute_shrinkage(weight, np.float64(category[SQUARED_WEIGHT]), signal)
                # A frequent category's key includes its rows' own targets. Sampling from the
                # posterior prevents the splits from fitting that noise.
                key *= 0.0 if is_rare[start + code] else np.sqrt(shrinkage * signal * variance)
                key += (1 - shrinkage) * (category[WEIGHTED_TARGET] / weight - mean)
            elif is_rare[start + code]:
                key = 0.0
            keys[start + code] = key


@jit_inline
def _fit_prior(
    sums: Pointer, category_count: int, squared_target: float
) -> tuple[float, float, float]:
    """Return the target's mean, its variance, and the between-category fraction of the variance."""
    total = mean = between = noise_fraction = 0.0
    for code in range(category_count):
        category = advance(sums, SUM_COUNT * code)
        if category[WEIGHT] > 0:
            weight, target = np.float64(category[WEIGHT]), np.float64(category[WEIGHTED_TARGET])
            total += weight
            mean += target
            between += target * (target / weight)
            noise_fraction += category[SQUARED_WEIGHT] / weight
    mean /= total
    variance = squared_target / total - mean * mean
    explained = (between / total - mean * mean) / variance if variance > 0 else 0.0
    noise_fraction /= total  # the explained fraction that is expected if the target is pure noise
    signal = explained - noise_fraction
    if noise_fraction < 1:
        signal /= 1 - noise_fraction
    return mean, variance, min(max(signal, 1e-12), 1 - 1e-12)


@jit_inline
def _sample_normal(random: int) -> float:
    """Return the standardized sum of four uniform variates, which is approximately normal."""
    total = 0.0
    for shift in range(0, 64, 16):
        total += ((random >> shift & 0xFFFF) / 0xFFFF - 0.5) * np.sqrt(3.0)
    return total
