"""The costs of a fit on a GPU, counted by the emulator. With `-s`, the counts are printed."""

from copy import deepcopy

import numpy as np
import pytest
from sklearn.datasets import make_classification

from gpuforest import ExtraTreesClassifier, IsolationForest, RandomForestClassifier
from gpuforest._runtime import cuda_runtime
from gpuforest._runtime.arrays import is_on_device
from gpuforest.backends.cuda.launch_config import LAUNCH_CONFIG
from gpuforest.model.nodes import compute_leaf_depths

LAUNCHES_PER_LEVEL = 10
SYNCS_PER_BATCH = 4  # sample count, root queue, leaf count, and count of leaves with values
SYNCS_PER_FIT = 3  # two to encode, and one so that the forest is complete on return


def make_data(n_rows):
    X, y = make_classification(
        n_rows, 28, n_informative=14, n_redundant=4, n_clusters_per_class=4, flip_y=0.3,
        random_state=0,
    )  # fmt: skip
    return X.astype(np.float32), y


def measure_fit(gpu, model, *data):
    model.set_params(device="cuda", random_state=0)
    # The probe runs once per process and is not a cost of the fit.
    assert cuda_runtime.get_unavailable_reason(0) is None
    gpu.counters.reset()
    model.fit(*data)
    return deepcopy(gpu.counters)


def get_max_depth(model):
    return int(compute_leaf_depths(model.forest_.to_host()).max())


@pytest.mark.parametrize("max_depth", [16, None])
@pytest.mark.parametrize("estimator_class", [RandomForestClassifier, ExtraTreesClassifier])
def test_fit_launches_syncs_and_transfers_are_bounded(emulated, estimator_class, max_depth):
    X, y = make_data(4000)
    model = estimator_class(2, max_depth=max_depth)
    cost = measure_fit(emulated, model, X, y)
    assert is_on_device(model.forest_.feature)
    depth = get_max_depth(model)
    print(f"\n{estimator_class.__name__}, depth {depth}, {model.forest_.n_leaves} leaves:", end=" ")
    print(vars(cost) | {"launches": cost.launches.total()})
    assert cost.launches["build_histograms"] and cost.launches["split_medium_nodes"]
    assert cost.launches.total() <= 12 + LAUNCHES_PER_LEVEL * depth
    assert cost.array_operations <= 30 + 2 * depth
    assert cost.syncs <= SYNCS_PER_FIT + SYNCS_PER_BATCH + depth
    assert X.nbytes < cost.bytes_uploaded <= X.nbytes + 4 * len(y) + 1024  # X is uploaded once
    assert cost.bytes_downloaded <= 1024  # the forest is not downloaded
    assert cost.live_bytes <= model.forest_.nbytes + 10 * 512


def test_fit_more_trees_adds_no_syncs_or_launches(emulated):
    X, y = make_data(300)
    few, many = (
        measure_fit(emulated, RandomForestClassifier(n_trees, max_depth=2), X, y)
        for n_trees in (4, 60)
    )
    assert (many.syncs, many.array_operations) == (few.syncs, few.array_operations)
    assert many.launches.total() <= few.launches.total() + 1  # a level may have small nodes too


def test_fit_syncs_are_proportional_to_batches(emulated, monkeypatch):
    X, y = make_data(300)
    one_batch = measure_fit(emulated, RandomForestClassifier(12, max_depth=2), X, y)
    monkeypatch.setattr(LAUNCH_CONFIG, "batch_elements", 4 * len(X))
    three_batches = measure_fit(emulated, RandomForestClassifier(12, max_depth=2), X, y)
    assert (
        three_batches.launches["init_root_nodes"] == 3 * one_batch.launches["init_root_nodes"] == 3
    )
    assert three_batches.syncs - SYNCS_PER_FIT == 3 * (one_batch.syncs - SYNCS_PER_FIT)


def test_fit_deep_levels_share_one_sync(emulated):
    X, y = np.arange(200.0)[:, None], np.arange(200) % 2  # each split separates one or two rows
    model = RandomForestClassifier(1, bootstrap=False)
    cost = measure_fit(emulated, model, X, y)
    assert (depth := get_max_depth(model)) > 100
    reads = (
        LAUNCH_CONFIG.tail_depth
        + (depth - LAUNCH_CONFIG.tail_depth) // LAUNCH_CONFIG.levels_per_read
    )
    assert cost.syncs <= SYNCS_PER_FIT + SYNCS_PER_BATCH + reads


def test_encode_columns_share_one_sync(emulated, monkeypatch):
    monkeypatch.setattr(LAUNCH_CONFIG, "long_column_rows", 100)
    X, y = make_data(200)
    narrow, wide = (
        measure_fit(emulated, RandomForestClassifier(1, max_depth=1), columns, y)
        for columns in (X[:, :2], X)
    )
    assert (wide.syncs, wide.launches) == (narrow.syncs, narrow.launches)


def test_fit_device_input_is_not_copied(emulated):
    X, y = make_data(300)
    cost = measure_fit(
        emulated, RandomForestClassifier(2, max_depth=3), cuda_runtime.import_cupy().asarray(X), y
    )
    assert cost.bytes_uploaded + cost.bytes_downloaded < X.nbytes / 10


def test_isolation_forest_fit_uploads_only_subsamples(emulated):
    X, _ = make_data(20_000)
    assert (
        measure_fit(emulated, IsolationForest(n_estimators=3, max_samples=64), X).bytes_uploaded
        < X.nbytes / 20
    )
