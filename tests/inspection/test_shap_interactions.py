import tracemalloc
from dataclasses import replace
from itertools import combinations
from math import comb

import numpy as np
import pytest
import scipy.sparse

from gpuforest._runtime.arrays import is_on_device, to_host
from gpuforest.backends import select_backend
from gpuforest.backends.cpu import shap as cpu_shap
from gpuforest.backends.cuda import shap as cuda_shap
from gpuforest.data.dataset import Dataset
from gpuforest.inspection.shap import compute_interaction_values, compute_shap_values
from tests.backends.random_forests import make_random_dataset
from tests.inspection.shap_cases import (
    CASES,
    compute_game,
    compute_shapley,
    make_chain,
    make_weighted_forest,
)


def compute_reference_interactions(forest, row):
    n, game = forest.n_features, compute_game(forest, row)
    result = np.zeros((n, n, forest.value_count))
    for known, value in game.items():
        for i, j in combinations(range(n), 2):
            weight = 0.5 / ((n - 1) * comb(n - 2, sum(known) - known[i] - known[j]))
            result[[i, j], [j, i]] += (-1) ** (known[i] + known[j]) * weight * value
    result[range(n), range(n)] = compute_shapley(game) - result.sum(axis=1)
    return result


def compute_on_cpu(forest, dataset, n_jobs=1):
    features = np.arange(forest.n_features)
    return compute_interaction_values(select_backend("cpu", n_jobs), forest, dataset, features)


@pytest.mark.parametrize("case", CASES)
def test_interactions_match_shapley_definition(case):
    forest = make_weighted_forest(**CASES[case])
    dataset = make_random_dataset(forest, 6, missing=0.2)
    expected = [compute_reference_interactions(forest, row) for row in dataset.values]
    np.testing.assert_allclose(compute_on_cpu(forest, dataset), expected, rtol=0, atol=1e-13)


@pytest.mark.parametrize("case", CASES)
def test_interactions_are_symmetric_sum_to_shap_values_and_match_cpu(backend, case):
    forest = make_weighted_forest(**CASES[case])
    dataset = make_random_dataset(forest, 3 if forest.value_count > 10 else 70)
    values = compute_interaction_values(backend, forest, dataset, np.arange(5))
    shap_values = compute_shap_values(select_backend("cpu", 1), forest, dataset)
    np.testing.assert_array_equal(values, values.swapaxes(1, 2))
    np.testing.assert_allclose(values.sum(axis=2), shap_values, rtol=0, atol=1e-15)
    np.testing.assert_array_equal(values, compute_on_cpu(forest, dataset))


@pytest.mark.parametrize("features", [[3], [9, 0, 4], [11], [2, 11, 1]])
def test_interactions_of_selected_features_equal_submatrix(backend, features):
    forest = replace(make_weighted_forest([40, 9], 10, width=2), n_features=12)
    dataset = make_random_dataset(forest, 9)
    values = compute_interaction_values(backend, forest, dataset, np.array(features))
    np.testing.assert_array_equal(
        values, compute_on_cpu(forest, dataset)[:, features][:, :, features]
    )


@pytest.mark.parametrize(("depth", "n_features"), [(200, 3), (40, 19)])
def test_interactions_of_deep_tree_match_cpu(backend, depth, n_features):
    forest = make_chain(depth, n_features)
    dataset = Dataset(np.vstack([np.zeros(n_features), make_random_dataset(forest, 4).values]))
    values = compute_interaction_values(backend, forest, dataset, np.arange(n_features))
    np.testing.assert_array_equal(values, compute_on_cpu(forest, dataset))


def test_interactions_of_deep_tree_match_shapley_definition():
    forest = make_chain(200, 3)
    dataset = Dataset(np.vstack([np.zeros(3), make_random_dataset(forest, 4).values]))
    expected = [compute_reference_interactions(forest, row) for row in dataset.values]
    np.testing.assert_allclose(compute_on_cpu(forest, dataset), expected, rtol=0, atol=1e-13)


@pytest.mark.parametrize("fraction", [0.5, 0.999])
def test_interactions_of_long_conjunction_match_closed_form(fraction):
    depth = 200
    forest = replace(
        make_chain(depth, depth),
        leaf_weight=np.diff(fraction ** np.arange(depth, -1, -1), prepend=0),
        values=np.eye(depth + 1, 1),
    )
    values = compute_on_cpu(forest, Dataset(np.zeros((1, depth))))[0, :, :, 0]
    expected = (1 - fraction) * (1 - fraction ** (depth - 1)) / (2 * (depth - 1))
    np.testing.assert_allclose(values[~np.eye(depth, dtype=bool)], expected, rtol=1e-9)


def test_interactions_of_forest_without_splits_are_zero(backend):
    forest = make_weighted_forest([1, 1], width=1, pure=0)
    dataset = make_random_dataset(forest, 3)
    values = compute_interaction_values(backend, forest, dataset, np.arange(5))
    np.testing.assert_array_equal(values, np.zeros((3, 5, 5, 1)))


def test_interactions_are_invariant_to_threads_scratch_and_sparsity(monkeypatch):
    forest = make_weighted_forest([30] * 5, 8, width=3)
    dataset = make_random_dataset(forest, 70)
    values = compute_on_cpu(forest, dataset)
    np.testing.assert_array_equal(compute_on_cpu(forest, dataset, n_jobs=5), values)
    monkeypatch.setattr(cpu_shap, "SCRATCH_BYTES", 20_000)
    sparse = Dataset(scipy.sparse.csr_array(dataset.values))
    np.testing.assert_array_equal(compute_on_cpu(forest, sparse, n_jobs=2), values)


def test_interactions_on_cpu_stay_within_scratch_budget(monkeypatch):
    monkeypatch.setattr(cpu_shap, "SCRATCH_BYTES", 1 << 20)
    forest = make_weighted_forest([200] * 4, 60, width=1, pure=0)
    dataset = make_random_dataset(forest, 300)
    compute_on_cpu(forest, dataset.take(slice(1)))  # loads the compiled code
    tracemalloc.start()
    try:
        values = compute_on_cpu(forest, dataset, n_jobs=2)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes - values.nbytes < cpu_shap.SCRATCH_BYTES


def test_interactions_of_device_input_with_small_scratch_match_cpu(cuda, monkeypatch):
    monkeypatch.setattr(cuda_shap, "SCRATCH_BYTES", 15_000)
    forest = make_weighted_forest(width=3)
    dataset, counts = make_random_dataset(forest, 20), []
    on_device = Dataset(cuda.asarray(dataset.values), from_device=True)
    with select_backend("cuda") as backend:
        values = compute_interaction_values(backend, forest, on_device, np.arange(5), counts.append)
    assert is_on_device(values)
    assert len(counts) > 1 and sum(counts) == 20
    np.testing.assert_array_equal(to_host(values), compute_on_cpu(forest, dataset))
