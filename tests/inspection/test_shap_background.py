from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import scipy.sparse

from gpuforest._runtime.arrays import is_on_device, to_host
from gpuforest.backends import select_backend
from gpuforest.backends.cuda import shap as cuda_shap
from gpuforest.data.dataset import Dataset
from gpuforest.inspection.shap import compute_shap_values
from tests.backends.random_forests import make_random_dataset, reference_predict
from tests.inspection.shap_cases import CASES, compute_shapley, make_chain, make_weighted_forest


def make_rows_and_background(forest, row_count, background_count):
    dataset = make_random_dataset(forest, row_count + background_count, missing=0.2)
    return dataset.take(slice(row_count)), dataset.take(slice(row_count, None))


def compute_reference_values(forest, row, background):
    game = {}
    for known in product([0, 1], repeat=forest.n_features):
        mixtures = replace(background, values=np.where(known, row, background.values))
        game[known] = reference_predict(forest, mixtures).mean(axis=0)
    return compute_shapley(game)


def compute_on_cpu(forest, dataset, background, n_jobs=1):
    return compute_shap_values(select_backend("cpu", n_jobs), forest, dataset, background)


def assert_additive_and_equal_to_cpu(backend, forest, dataset, background):
    values = compute_shap_values(backend, forest, dataset, background)
    expected = reference_predict(forest, dataset) - reference_predict(forest, background).mean(0)
    np.testing.assert_allclose(values.sum(axis=1), expected, rtol=0, atol=1e-13)
    np.testing.assert_array_equal(values, compute_on_cpu(forest, dataset, background))


@pytest.mark.parametrize("case", CASES)
def test_interventional_values_match_shapley_definition(case):
    forest = make_weighted_forest(**CASES[case])
    dataset, background = make_rows_and_background(forest, 4, 5)
    expected = [compute_reference_values(forest, row, background) for row in dataset.values]
    values = compute_on_cpu(forest, dataset, background)
    np.testing.assert_allclose(values, expected, rtol=0, atol=1e-13)


@pytest.mark.parametrize("case", CASES)
def test_interventional_values_are_additive_and_match_cpu(backend, case):
    forest = make_weighted_forest(**CASES[case])
    counts = (3, 5) if forest.value_count > 10 else (70, 35)
    assert_additive_and_equal_to_cpu(backend, forest, *make_rows_and_background(forest, *counts))


@pytest.mark.parametrize(("depth", "n_features"), [(200, 200), (200, 3), (40, 19)])
def test_interventional_values_of_deep_tree_are_additive(backend, depth, n_features):
    forest = make_chain(depth, n_features)
    # A row of zeros follows the whole path. These rows violate up to all features.
    is_kept = np.random.default_rng(0).random((8, n_features)) < np.linspace(0, 1, 8)[:, None]
    rows = np.where(is_kept, make_random_dataset(forest, 8).values, 0)
    dataset = Dataset(np.vstack([rows, np.where(is_kept, 0, 1e9)]))
    assert_additive_and_equal_to_cpu(backend, forest, dataset, dataset)


def test_interventional_values_of_long_conjunction_are_equal(backend):
    depth = 300
    forest = replace(make_chain(depth, depth), values=np.eye(depth + 1, 1))
    inside, outside = Dataset(np.zeros((1, depth))), Dataset(np.full((1, depth), 1e9))
    np.testing.assert_allclose(compute_shap_values(backend, forest, inside, outside), 1 / depth)
    np.testing.assert_allclose(compute_shap_values(backend, forest, outside, inside), -1 / depth)


@pytest.mark.parametrize(("scale", "offset"), [(1e-200, 0), (1e200, 0), (1, 1e6), (-1, -1e6)])
def test_interventional_values_scale_with_target(backend, scale, offset):
    forest = make_weighted_forest(**CASES["regression"])
    datasets = make_rows_and_background(forest, 10, 1)
    scaled_forest = replace(forest, values=forest.values * scale + offset)
    scaled = compute_shap_values(backend, scaled_forest, *datasets)
    np.testing.assert_allclose(scaled / scale, compute_on_cpu(forest, *datasets), rtol=0, atol=1e-9)


def test_interventional_values_are_invariant_to_threads_order_and_sparsity():
    forest = make_weighted_forest([60] * 5, 20, width=3)
    dataset, background = make_rows_and_background(forest, 70, 300)
    assert_additive_and_equal_to_cpu(select_backend("cpu", 5), forest, dataset, background)
    reordered = Dataset(scipy.sparse.csr_array(background.values[::-1]))
    np.testing.assert_array_equal(
        compute_on_cpu(forest, dataset.take(slice(7, 8)), reordered, n_jobs=3),
        compute_on_cpu(forest, dataset, background)[7:8],
    )


def test_interventional_values_of_forest_without_splits_are_zero(backend):
    forest = make_weighted_forest([1, 1], width=1, pure=0)
    values = compute_shap_values(backend, forest, *make_rows_and_background(forest, 3, 2))
    np.testing.assert_array_equal(values, np.zeros((3, 5, 1)))


@pytest.mark.parametrize(("limit", "value"), [("SCRATCH_BYTES", 4000), ("VISITS_PER_CHUNK", 1)])
def test_interventional_values_in_small_gpu_chunks_match_cpu(cuda, monkeypatch, limit, value):
    monkeypatch.setattr(cuda_shap, limit, value)
    monkeypatch.setattr(cuda_shap, "MIN_WAVES_PER_CHUNK", 0)
    forest = make_weighted_forest(width=1, pure=0)
    dataset, background = make_rows_and_background(forest, 40, 40)
    background = Dataset(background.values.astype(np.float64))
    on_device = Dataset(cuda.asarray(dataset.values), from_device=True)
    with select_backend("cuda") as backend:
        values = compute_shap_values(backend, forest, on_device, background)
    assert is_on_device(values)
    np.testing.assert_array_equal(to_host(values), compute_on_cpu(forest, dataset, background))
