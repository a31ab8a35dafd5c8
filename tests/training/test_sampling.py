"""Row samples follow their specified distributions."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import chisquare

from gpuforest.model.sampling import SamplingSpec
from gpuforest.training.sampling import sample_rows, sample_tree_rows


@pytest.mark.parametrize("weights", [None, np.array([1, 0, 5, 0.2, 2, 2, 0, 30])])
def test_bootstrap_counts_are_proportional_to_weights(backend, weights):
    sampling = SamplingSpec("bootstrap", 7, 8, 4000, weights)
    counts = backend.compute_bootstrap_counts(sampling, range(2, 7))
    counts = counts if backend.name == "cpu" else counts.get()
    for tree, tree_counts in zip(range(2, 7), counts, strict=True):
        np.testing.assert_array_equal(
            tree_counts, np.bincount(sample_tree_rows(sampling, tree), minlength=8)
        )
    relative_weights = np.ones(8) if weights is None else weights
    sampled = counts.sum(axis=0)
    assert not sampled[relative_weights == 0].any()
    is_positive = relative_weights > 0
    expected = relative_weights[is_positive] / relative_weights.sum() * 20_000
    assert chisquare(sampled[is_positive], expected).pvalue > 1e-3


@pytest.mark.parametrize("size", [1, 2, 3, 5, 8, 28, 33, 1000])
def test_subsample_of_all_rows_is_permutation(size):
    rows = sample_rows(SamplingSpec("subsample", 1, size, size), range(20))
    assert (np.sort(rows, axis=1) == np.arange(size)).all()


@pytest.mark.parametrize(("size", "sample_count"), [(5, 2), (10, 3), (16, 4), (28, 5), (54, 7)])
def test_subsample_pair_frequencies_are_uniform(size, sample_count):
    rows = sample_rows(SamplingSpec("subsample", 3, size, sample_count), range(200_000))
    sampled = np.zeros((len(rows), size), np.float32)
    np.put_along_axis(sampled, rows, 1, axis=1)
    co_occurrences = sampled.T @ sampled
    assert chisquare(np.bincount(rows[:, 0])).pvalue > 1e-3
    pairs = co_occurrences[np.triu_indices(size, 1)]
    np.testing.assert_allclose(pairs, pairs.mean(), rtol=0.15)


def test_weighted_subsample_is_distinct_and_favors_large_weights():
    weights = np.array([0, 1, 1, 1, 1, 20.0])
    rows = sample_rows(SamplingSpec("subsample", 0, 6, 2, weights), range(500))
    assert (rows[:, 0] != rows[:, 1]).all()
    counts = np.bincount(rows.ravel())
    assert counts[0] == 0
    assert counts[5] > 470


def test_unit_samples_match_file_format():
    """A saved model regenerates its samples from the seed, so these values must never change."""
    grouped = SamplingSpec("bootstrap", 7, 12, 12, groups=np.arange(12, dtype=np.int32) // 2)
    stratified = SamplingSpec(
        "bootstrap",
        7,
        12,
        7,
        strata=np.arange(12, dtype=np.int32) % 2,
        stratum_counts=np.array([3, 4], np.int32),
        stratum_replace=np.array([0, 1], np.uint8),
    )
    resampled = replace(stratified, replace=True)
    assert sample_tree_rows(grouped, 3).tolist() == [0, 0, 0, 1, 1, 1, 6, 6, 7, 7, 10, 11]
    assert sample_tree_rows(stratified, 3).tolist() == [3, 4, 5, 6, 7, 9, 10]
    assert sample_tree_rows(resampled, 3).tolist() == [3, 4, 4, 5, 5, 5, 9]
