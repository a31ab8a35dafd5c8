"""Passes over a grown forest give the same arrays on a GPU as on the CPU."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpuforest._runtime.arrays import is_on_device, to_host
from gpuforest.backends import select_backend, tree_batches
from gpuforest.backends.cuda import decision_path
from gpuforest.backends.cuda.levels import LEVEL_THREADS
from gpuforest.data.dataset import Dataset
from gpuforest.inspection.importances import compute_feature_importances
from gpuforest.inspection.shap_preparation import build_shap_forest, compute_mean_value
from gpuforest.model.forest import concatenate_forests
from gpuforest.model.nodes import compute_depths, compute_split_statistics, expand_leaf_values
from gpuforest.training.monotonic import clip_monotonic_values
from gpuforest.training.prune import compute_pruning_path, prune_forest
from tests.backends.random_forests import make_random_dataset, random_forest
from tests.model.reference import make_chain_tree
from tests.training.cases import assert_same_forest

SIZES = [1, 40, 2, 1, 300, 9, 1]
DIRECTIONS = np.array([1, 0, -1, 0, 1, -1], np.int8)


def make_forest(criterion, value_count, pure=0.0, is_weighted=True, sizes=SIZES, **options):
    forest = random_forest(sizes, width=value_count, pure=pure, **options)
    rng = np.random.default_rng(0)
    return replace(
        forest,
        criterion=criterion,
        leaf_weight=rng.lognormal(0, is_weighted, forest.n_leaves),
        leaf_impurity=rng.random(forest.n_leaves),
        values=forest.values * (rng.random(forest.values.shape) < 0.7),
    )


FORESTS = {
    "gini": lambda: make_forest("gini", 2, pure=0.5),
    "tied_gains": lambda: make_forest("gini", 2, pure=1.0, is_weighted=False),
    "many_classes": lambda: make_forest("entropy", 70, pure=0.9),
    "outputs": lambda: make_forest("squared_error", 3),
    "poisson": lambda: make_forest("poisson", 1, category_counts=[0, 3, 0, 0, 5, 0]),
    "no_criterion": lambda: make_forest(None, 1, is_weighted=False),
    "stored_splits": lambda: clip_monotonic_values(make_forest("squared_error", 1), DIRECTIONS),
    "left_chain": lambda: make_forest("gini", 3, pure=0.5, sizes=[200, 3], lopsided=True),
    "right_chain": lambda: make_chain_tree(200, 50),
    "no_splits": lambda: make_forest("gini", 2, pure=0.5, sizes=[1, 1, 1]),
}


@pytest.fixture
def gpu(cuda):
    with select_backend("cuda") as backend:
        yield backend


@pytest.fixture(params=FORESTS)
def forest(request):
    return FORESTS[request.param]()


def assert_same_forest_on_device(actual, expected):
    assert is_on_device(actual.feature)
    assert_same_forest(actual.to_host(), expected)


def test_split_statistics_match_cpu(gpu, forest):
    value_mask = np.arange(len(forest.feature)) % 3 == 0
    actual = gpu.node_passes_stage.compute_split_statistics(
        gpu, forest.to_backend(gpu), gpu.asarray(value_mask)
    )
    trees = []
    for tree, tree_mask in enumerate(np.split(value_mask, forest.split_start[1:-1])):
        statistics = compute_split_statistics(forest.slice_trees(tree, tree + 1), tree_mask)
        statistics.first_leaf[:] += forest.leaf_start[tree]
        trees.append(statistics)
    for name, array, expected in zip(actual._fields, actual, zip(*trees, strict=True), strict=True):
        assert_array_equal(to_host(array), np.concatenate(expected), err_msg=name, strict=True)


@pytest.mark.parametrize("scratch_bytes", [tree_batches.SCRATCH_BYTES, 30_000])
def test_importances_match_cpu_in_any_batches(gpu, forest, monkeypatch, scratch_bytes):
    monkeypatch.setattr(tree_batches, "SCRATCH_BYTES", scratch_bytes)
    on_device = forest.to_backend(gpu)
    assert_array_equal(compute_feature_importances(on_device), compute_feature_importances(forest))
    assert not on_device.has_host_copy


@pytest.mark.parametrize("max_leaf_nodes", [2, 9, 37, 150])
def test_best_first_pruning_matches_cpu(gpu, forest, max_leaf_nodes):
    expected = prune_forest(forest, max_leaf_nodes, 0.0)
    assert_array_equal(
        np.diff(expected.leaf_start), np.minimum(np.diff(forest.leaf_start), max_leaf_nodes)
    )
    assert_same_forest_on_device(prune_forest(forest.to_backend(gpu), max_leaf_nodes, 0), expected)


@pytest.mark.parametrize("quantile", [0.5, 1.0])
def test_pruning_at_alpha_of_path_matches_cpu(gpu, forest, quantile):
    largest = int(np.diff(forest.leaf_start).argmax())
    alphas = compute_pruning_path(forest.slice_trees(largest, largest + 1)).ccp_alphas
    alpha = max(np.quantile(alphas, quantile, method="lower"), 1e-300)
    for ccp_alpha in (alpha, np.nextafter(alpha, 0)):
        actual = prune_forest(forest.to_backend(gpu), None, ccp_alpha)
        assert_same_forest_on_device(actual, prune_forest(forest, None, ccp_alpha))


@pytest.mark.parametrize("name", ["gini", "poisson", "no_splits"])
def test_clipping_and_pruning_in_batches_match_cpu(gpu, monkeypatch, name):
    monkeypatch.setattr(tree_batches, "SCRATCH_BYTES", 30_000)
    forest = FORESTS[name]()
    actual = clip_monotonic_values(forest.to_backend(gpu), DIRECTIONS)
    expected = clip_monotonic_values(forest, DIRECTIONS)
    assert_same_forest_on_device(prune_forest(actual, 30, 1e-3), prune_forest(expected, 30, 1e-3))
    assert_same_forest_on_device(actual, expected)


def test_passes_without_free_gpu_memory_run_on_cpu(emulated):
    forest = FORESTS["gini"]()
    with select_backend("cuda") as gpu:
        on_device = forest.to_backend(gpu)
        emulated.memory_bytes = emulated.counters.live_bytes + 4096
        assert_same_forest(prune_forest(on_device, 9, 0.0), prune_forest(forest, 9, 0.0))


def test_path_lengths_match_cpu(gpu, forest):
    cpu, average_lengths = select_backend("cpu"), np.array([0.0, 0.1])
    assert_array_equal(
        to_host(
            gpu.node_passes_stage.compute_path_lengths(gpu, forest.to_backend(gpu), average_lengths)
        ),
        cpu.node_passes_stage.compute_path_lengths(cpu, forest, average_lengths),
    )


def test_shap_forest_matches_cpu(gpu, forest):
    if forest.category_counts is not None:  # inserts the splits for unseen categories
        forest = replace(forest, is_isolation_forest=True)
    actual, expected = (
        vars(shap_forest) | shap_forest.arrays._asdict()
        for shap_forest in (
            build_shap_forest(gpu, forest.to_backend(gpu)),
            build_shap_forest(select_backend("cpu"), forest),
        )
    )
    for name in expected.keys() - {"arrays"}:
        assert_array_equal(to_host(actual[name]), expected[name], err_msg=name, strict=True)


def test_mean_value_matches_cpu_and_weighted_leaves(gpu, forest):
    trees = [forest.slice_trees(tree, tree + 1) for tree in range(forest.n_trees)]
    means = [np.average(expand_leaf_values(t), axis=0, weights=t.leaf_weight) for t in trees]
    np.testing.assert_allclose(compute_mean_value(forest), np.mean(means, axis=0), rtol=1e-13)
    assert_array_equal(compute_mean_value(forest.to_backend(gpu)), compute_mean_value(forest))


def test_slices_of_device_forest_concatenate_to_forest(gpu, forest):
    on_device = forest.to_backend(gpu)
    trees = [on_device.slice_trees(tree, tree + 1) for tree in range(forest.n_trees)]
    assert_same_forest(concatenate_forests(trees), forest)
    assert not on_device.has_host_copy


@pytest.mark.parametrize("from_device", [False, True])
@pytest.mark.parametrize("name", ["gini", "left_chain", "right_chain", "no_splits"])
def test_decision_path_in_chunks_matches_cpu(gpu, monkeypatch, name, from_device):
    monkeypatch.setattr(decision_path, "SCRATCH_BYTES", 3000)
    forest, cpu = FORESTS[name](), select_backend("cpu")
    dataset = make_random_dataset(forest, 60)
    expected = cpu.decision_path_stage.compute_decision_path(cpu, forest, dataset)
    if from_device:
        dataset = Dataset(gpu.asarray(dataset.values), from_device=True)
    actual = gpu.decision_path_stage.compute_decision_path(gpu, forest, dataset)
    assert is_on_device(actual[0]) == from_device
    for array, expected_array in zip(actual, expected, strict=True):
        assert_array_equal(to_host(array), expected_array, strict=True)


def test_levels_wider_than_a_block_match_cpu(gpu):
    forest = make_forest("gini", 2, pure=0.5, sizes=[6000, 2])
    assert np.bincount(compute_depths(forest)[0]).max() > LEVEL_THREADS
    actual, expected = (
        prune_forest(clip_monotonic_values(source, DIRECTIONS), 4000, 1e-5)
        for source in (forest.to_backend(gpu), forest)
    )
    assert_array_equal(compute_feature_importances(actual), compute_feature_importances(expected))
    assert_same_forest_on_device(actual, expected)
