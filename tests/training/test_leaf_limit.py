"""Early stopping under max_leaf_nodes produces the same trees as pruning fully grown ones."""

from dataclasses import replace

import numpy as np
import pytest

from gpuforest.backends import tree_batches
from gpuforest.backends.cpu import grow as cpu_grow
from gpuforest.inspection.importances import compute_feature_importances
from gpuforest.model.forest import concatenate_forests
from gpuforest.training import grow as grow_module
from gpuforest.training.prune import prune_forest
from tests.training.cases import assert_same_forest, grow, random_case


# A margin of 1.5 stops some trees too early, so that they are regrown.
@pytest.mark.parametrize("margin", [grow_module._GAIN_MARGIN, 1.5])
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("criterion", ["gini", "entropy", "squared_error", "poisson"])
def test_max_leaf_nodes_matches_pruned_full_trees(monkeypatch, criterion, seed, margin):
    monkeypatch.setattr(grow_module, "_GAIN_MARGIN", margin)
    dataset, config = random_case(seed, criterion, 700, random_thresholds=seed == 3)
    limited = grow(dataset, replace(config, max_leaf_nodes=12), range(8))
    expected = prune_forest(grow(dataset, config, range(8)), 12, 0.0)
    for name in ("leaf_start", "feature", "threshold", "children", "leaf_rows"):
        np.testing.assert_array_equal(getattr(limited, name), getattr(expected, name))
    np.testing.assert_allclose(limited.values, expected.values, rtol=1e-10)


def test_max_leaf_nodes_is_independent_of_device_and_tree_range(device):
    dataset, config = random_case(0, "squared_error", 400, random_thresholds=False)
    config = replace(config, max_leaf_nodes=6)
    batches = [grow(dataset, config, trees, device) for trees in (range(2), range(2, 5))]
    assert_same_forest(concatenate_forests(batches), grow(dataset, config, range(5)))


@pytest.mark.parametrize("batch_values", [1, 500])
@pytest.mark.parametrize("criterion", ["gini", "squared_error", "absolute_error"])
def test_cpu_passes_are_independent_of_batch_size(monkeypatch, criterion, batch_values):
    dataset, config = random_case(0, criterion, 300, random_thresholds=False)
    config = replace(config, max_leaf_nodes=40, ccp_alpha=1e-3)
    expected = grow(dataset, config, range(9))
    expected_importances = compute_feature_importances(expected)
    monkeypatch.setattr(tree_batches, "HOST_BATCH_VALUES", batch_values)
    monkeypatch.setattr(cpu_grow, "BATCH_ROWS", 600)
    assert_same_forest(grow(dataset, config, range(9)), expected)
    np.testing.assert_array_equal(compute_feature_importances(expected), expected_importances)
