import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpuforest import RandomTreesEmbedding
from gpuforest._runtime.arrays import is_on_device, to_host
from gpuforest.backends import select_backend
from gpuforest.inspection import chunks
from gpuforest.inspection.proximity import compute_proximity, find_nearest
from tests import emulator
from tests.backends.random_forests import make_random_dataset, random_forest, reference_traverse

SIZES = {"few shared": [400, 300, 500], "many shared": [6, 1, 12, 3, 40] * 8, "all shared": [1, 1]}


def compute_reference_proximity(forest, dataset, others):
    leaves, other_leaves = (
        reference_traverse(forest, dataset)[0],
        reference_traverse(forest, others)[0],
    )
    return (leaves[:, None] == other_leaves).sum(axis=2) / forest.n_trees


@pytest.mark.parametrize("shape", SIZES)
def test_proximity_equals_fraction_of_shared_leaves(backend, shape):
    forest = random_forest(SIZES[shape])
    dataset, others = make_random_dataset(forest, 30), make_random_dataset(forest, 280, seed=2)
    for other in (others, dataset):
        proximities = to_host(compute_proximity(backend, forest, dataset, other))
        assert_array_equal(
            proximities, compute_reference_proximity(forest, dataset, other), strict=True
        )


@pytest.mark.parametrize("n_neighbors", [1, 6, 280])
@pytest.mark.parametrize("shape", SIZES)
def test_nearest_breaks_ties_by_index(backend, shape, n_neighbors, monkeypatch):
    forest = random_forest(SIZES[shape])
    monkeypatch.setattr(chunks, "SCRATCH_BYTES", 80 * forest.n_trees + 1000 * n_neighbors)
    dataset, others = make_random_dataset(forest, 30), make_random_dataset(forest, 280, seed=2)
    expected = compute_reference_proximity(forest, dataset, others)
    order = np.argsort(-expected, axis=1, kind="stable")[:, :n_neighbors]
    proximities, indices = find_nearest(backend, forest, dataset, others, n_neighbors)
    assert_array_equal(to_host(indices), order)
    assert_array_equal(
        to_host(proximities), np.take_along_axis(expected, order, axis=1), strict=True
    )


@pytest.mark.parametrize("n_neighbors", [0, 11, 2.0, None])
def test_nearest_with_invalid_n_neighbors_raises_value_error(n_neighbors):
    forest = random_forest([4])
    dataset = make_random_dataset(forest, 10)
    with pytest.raises(ValueError, match="n_neighbors must be an integer from 1 to the 10 rows"):
        find_nearest(select_backend("cpu"), forest, dataset, dataset, n_neighbors)


def test_nearest_runs_without_memory_for_all_pairs():
    emulator.skip_if_unavailable(emulator.get_unavailable_reason())
    forest = random_forest([200] * 3)
    dataset, others = make_random_dataset(forest, 150), make_random_dataset(forest, 5000, seed=2)
    with emulator.emulated_gpu(memory_bytes=400_000), select_backend("cuda") as gpu:
        indices = find_nearest(gpu, forest, dataset, others, 2)[1]
    assert_array_equal(indices, find_nearest(select_backend("cpu"), forest, dataset, others, 2)[1])


def test_proximity_of_device_input_returns_device_arrays(cuda):
    X = np.random.default_rng(0).normal(size=(40, 3)).astype(np.float32)
    model = RandomTreesEmbedding(8, random_state=0, device="cpu").fit(X)
    expected = model.proximity(X), *model.nearest(X, X, 3)
    rows = cuda.asarray(X)
    model.set_params(device="cuda")
    results = model.proximity(rows), *model.nearest(rows, rows, 3)
    for result, expected_result in zip(results, expected, strict=True):
        assert is_on_device(result)
        assert_array_equal(result.get(), expected_result)
