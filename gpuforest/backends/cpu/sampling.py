"""Sampling each tree's rows. The counterpart of kernels/sampling.cu.

A *row sample* is an int64 with a row index in its lower 32 bits, and in its upper 32 the number of
times that the row was sampled.
"""

import numpy as np

from gpuforest._runtime.jit import advance, get_pointer, jit_entry_point
from gpuforest._runtime.threads import parallel_map
from gpuforest.backends.base import Backend
from gpuforest.backends.context import GrowerContext
from gpuforest.backends.cpu.vector_ir import LANES
from gpuforest.backends.sampler import Sampler, derive_sampling_key, get_sampler, sample_row
from gpuforest.backends.unit_sampler import count_unit_samples, get_unit_sampler
from gpuforest.model.sampling import SamplingSpec

# The fields of a row sample.
ROW_INDEX_MASK = 2**32 - 1
SAMPLE_COUNT_SHIFT = 32


def prepare_sampler(backend: Backend, sampling: SamplingSpec) -> Sampler:
    return get_sampler(sampling)


def compute_bootstrap_counts(backend: Backend, sampling: SamplingSpec, trees: range) -> np.ndarray:
    """Return how often each tree samples each row: int32 of shape (n_trees, n_rows)."""
    sampling = sampling.to_host()
    sampler = get_sampler(sampling)
    unit_sampler = get_unit_sampler(sampling) if sampling.samples_units else None
    counts = np.zeros((len(trees), sampling.n_rows), np.int32)

    def count_samples(index: int) -> None:
        if unit_sampler is None:
            has_zero_weights = len(sampler.nonzero_weight_rows) > 0
            _count_bootstrap_samples(sampler, trees[index], has_zero_weights, counts[index])
        else:
            count_unit_samples(unit_sampler, trees[index], counts[index])

    parallel_map(count_samples, range(len(trees)), backend.n_threads)
    return counts


def build_row_samples(context: GrowerContext, trees: range) -> tuple[np.ndarray, np.ndarray]:
    """Return the trees' concatenated row samples, and their offsets of shape (n_trees + 1,)."""
    counts = (
        np.ones(context.rows_per_tree, np.int32) if len(context.counts) == 0 else context.counts
    )
    row_samples = np.empty(len(trees) * context.rows_per_tree + LANES, np.int64)  # with padding
    tree_start = np.zeros(len(trees) + 1, np.int64)
    if (sampling := context.config.sampling).samples_units:
        unit_sampler = get_unit_sampler(sampling).select_rows(context.sampler.nonzero_weight_rows)
        for index, tree in enumerate(trees):
            count_unit_samples(unit_sampler, tree, counts)
            bounds = tree_start[index : index + 2]
            _fill_row_samples(context.sampler, False, tree, 0, 0, counts, row_samples, bounds)
        return row_samples[: tree_start[-1]], tree_start
    first_row = context.get_first_row(trees.start)
    row_step = context.get_first_row(trees.start + 1) - first_row
    is_bootstrap = sampling.method == "bootstrap"
    _fill_row_samples(
        context.sampler,
        is_bootstrap,
        trees.start,
        first_row,
        row_step,
        counts,
        row_samples,
        tree_start,
    )
    return row_samples[: tree_start[-1]], tree_start


@jit_entry_point
def _count_bootstrap_samples(
    sampler: Sampler, tree: int, has_zero_weights: bool, counts: np.ndarray
) -> None:
    rng_key = derive_sampling_key(sampler.seed, tree)
    count_of_row = get_pointer(counts)
    for sample_index in range(sampler.sample_count):
        row = sample_row(sampler, rng_key, sample_index)
        count_of_row[sampler.nonzero_weight_rows[row] if has_zero_weights else row] += 1


@jit_entry_point
def _fill_row_samples(
    sampler: Sampler,
    is_bootstrap: bool,
    first_tree: int,
    first_row: int,
    row_step: int,
    counts: np.ndarray,
    row_samples: np.ndarray,
    tree_start: np.ndarray,
) -> None:
    count_of_row = get_pointer(counts)
    for index in range(len(tree_start) - 1):
        if is_bootstrap:
            for row in range(len(counts)):
                count_of_row[row] = 0
            rng_key = derive_sampling_key(sampler.seed, first_tree + index)
            for sample_index in range(sampler.sample_count):
                count_of_row[sample_row(sampler, rng_key, sample_index)] += 1
        tree_samples = advance(get_pointer(row_samples), tree_start[index])
        n_sampled = 0
        for row in range(len(counts)):
            row_index = first_row + index * row_step + row
            tree_samples[n_sampled] = np.int64(count_of_row[row]) << SAMPLE_COUNT_SHIFT | row_index
            n_sampled += count_of_row[row] > 0
        tree_start[index + 1] = tree_start[index] + n_sampled
