from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse

from gpuforest._runtime.arrays import is_on_device, to_host
from gpuforest.backends import select_backend
from gpuforest.backends.cuda import shap as cuda_shap
from gpuforest.data.dataset import Dataset
from gpuforest.inspection.shap import compute_shap_values
from gpuforest.inspection.shap_preparation import compute_mean_value
from tests.backends.random_forests import make_random_dataset, reference_predict
from tests.inspection.shap_cases import (
    CASES,
    compute_game,
    compute_shapley,
    make_chain,
    make_weighted_forest,
)


def compute_on_cpu(forest, dataset, n_jobs=1):
    return compute_shap_values(select_backend("cpu", n_jobs), forest, dataset)


@pytest.mark.parametrize("case", CASES)
def test_contributions_match_shapley_definition(case):
    forest = make_weighted_forest(**CASES[case])
    dataset = make_random_dataset(forest, 6, missing=0.2)
    expected = [compute_shapley(compute_game(forest, row)) for row in dataset.values]
    np.testing.assert_allclose(compute_on_cpu(forest, dataset), expected, rtol=0, atol=1e-13)


@pytest.mark.parametrize("case", CASES)
def test_contributions_sum_to_prediction_and_match_cpu(backend, case):
    forest = make_weighted_forest(**CASES[case])
    dataset = make_random_dataset(forest, 3 if forest.value_count > 10 else 70)
    values = compute_shap_values(backend, forest, dataset)
    np.testing.assert_allclose(
        values.sum(axis=1) + compute_mean_value(forest),
        reference_predict(forest, dataset),
        rtol=0,
        atol=1e-13,
    )
    np.testing.assert_array_equal(values, compute_on_cpu(forest, dataset))


@pytest.mark.parametrize(("depth", "n_features"), [(200, 200), (200, 3), (40, 19)])
def test_contributions_of_deep_tree_sum_to_prediction(backend, depth, n_features):
    forest = make_chain(depth, n_features)
    dataset = Dataset(np.vstack([np.zeros(n_features), make_random_dataset(forest, 4).values]))
    values = compute_shap_values(backend, forest, dataset)
    np.testing.assert_allclose(
        values.sum(axis=1) + compute_mean_value(forest),
        reference_predict(forest, dataset),
        rtol=0,
        atol=1e-13,
    )
    np.testing.assert_array_equal(values, compute_on_cpu(forest, dataset))


@pytest.mark.parametrize("fraction", [0.5, 0.999])
def test_contributions_of_long_conjunction_are_equal(fraction):
    depth = 600
    path_probability = fraction ** np.arange(depth, -1, -1)
    forest = replace(
        make_chain(depth, depth),
        leaf_weight=np.diff(path_probability, prepend=0),
        values=np.eye(depth + 1, 1),
    )
    values = compute_on_cpu(forest, Dataset(np.zeros((1, depth))))
    np.testing.assert_allclose(values, (1 - path_probability[0]) / depth, rtol=1e-10)


@pytest.mark.parametrize(("scale", "offset"), [(1e-200, 0), (1e200, 0), (1, 1e6)])
def test_contributions_scale_with_target(scale, offset):
    forest = make_weighted_forest(**CASES["regression"])
    dataset = make_random_dataset(forest, 10)
    scaled = compute_on_cpu(replace(forest, values=forest.values * scale + offset), dataset)
    np.testing.assert_allclose(scaled / scale, compute_on_cpu(forest, dataset), rtol=0, atol=1e-9)


def test_contributions_are_invariant_to_threads_and_batches():
    forest = make_weighted_forest([60] * 9, 20, width=3)
    dataset = make_random_dataset(forest, 200)
    values = compute_on_cpu(forest, dataset)
    np.testing.assert_array_equal(compute_on_cpu(forest, dataset, n_jobs=5), values)
    np.testing.assert_array_equal(
        compute_on_cpu(forest, dataset.take(slice(7, 8)), n_jobs=3), values[7:8]
    )


def test_contributions_of_forest_without_splits_are_zero(backend):
    forest = make_weighted_forest([1, 1], width=1, pure=0)
    values = compute_shap_values(backend, forest, make_random_dataset(forest, 3))
    np.testing.assert_array_equal(values, np.zeros((3, 5, 1)))
    np.testing.assert_allclose(compute_mean_value(forest), forest.values.mean(axis=0))


@pytest.mark.parametrize("convert", [scipy.sparse.csr_array, np.asfortranarray, np.float64])
def test_contributions_are_invariant_to_input_layout(backend, convert):
    forest = make_weighted_forest(n_features=40, width=3)
    dense = make_random_dataset(forest, 9).values * (np.random.default_rng(0).random((9, 40)) < 0.4)
    values = compute_shap_values(backend, forest, Dataset(convert(dense)))
    np.testing.assert_array_equal(values, compute_on_cpu(forest, Dataset(dense)))


def test_contributions_compare_exact_feature_values(backend):
    forest = replace(make_weighted_forest([2], 1, width=1, pure=0), threshold=np.array([1e-44]))
    for pair in (np.float32([0, 1e-43]), np.array([1e-44, np.nextafter(1e-44, 1)])):
        values = compute_shap_values(backend, forest, Dataset(pair[:, None]))
        np.testing.assert_allclose(values[:, 0] + compute_mean_value(forest), forest.values)


@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csr_array])
def test_contributions_with_infinity_error_names_column(backend, convert):
    values = np.zeros((3, 5))
    values[2, 3] = -np.inf
    with pytest.raises(ValueError, match="infinity in column 'd'"):
        compute_shap_values(
            backend, make_weighted_forest([2]), Dataset(convert(values), names=list("abcde"))
        )


@pytest.mark.parametrize("from_device", [False, True])
def test_contributions_with_small_gpu_scratch_match_cpu(cuda, monkeypatch, from_device):
    monkeypatch.setattr(cuda_shap, "SCRATCH_BYTES", 4000)
    forest = make_weighted_forest(width=3)
    dataset = make_random_dataset(forest, 30)
    input_dataset = (
        Dataset(cuda.asarray(dataset.values.T.copy()).T, from_device=True)
        if from_device
        else dataset
    )
    with select_backend("cuda") as backend:
        values = compute_shap_values(backend, forest, input_dataset)
    assert is_on_device(values) == from_device
    np.testing.assert_array_equal(to_host(values), compute_on_cpu(forest, dataset))
