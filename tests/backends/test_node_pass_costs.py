"""Calls that read every node download their result from a GPU, and never the forest."""

import pickle
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpuforest
from gpuforest import (
    IsolationForest,
    RandomForestClassifier,
    RandomForestRegressor,
    TunedForestClassifier,
    TunedForestRegressor,
)
from gpuforest._runtime import cuda_runtime
from gpuforest.backends.constants import PARTIAL_SUMS
from gpuforest.estimators.inspection import compute_oob_error_curve
from gpuforest.inspection import leaf_targets
from gpuforest.inspection.importances import compute_feature_importances
from tests.backends.random_forests import random_forest
from tests.training.cases import assert_same_forest

X = np.random.default_rng(0).normal(size=(300, 4)).astype(np.float32)
Y = X[:, 0] + np.sin(9 * X[:, 1])
N_TREES = 4
COUNTER_BYTES = 1024  # queue sizes, array lengths and per-tree offsets
TIED_X = np.concatenate([X[:-10], X[:10]])  # 20 rows have a duplicate with another target
WEIGHTS = np.arange(len(X)) % 7 / 3
QUANTILES = [0, 0.3, 0.5, 1]


def fit_forest(device, X=X, y=Y, sample_weight=None, **params):
    model = RandomForestRegressor(N_TREES, random_state=0, device=device, **params)
    return model.fit(X, y, sample_weight)


def measure_download(gpu, call):
    """Return the result of `call` and the bytes that it downloaded."""
    assert cuda_runtime.get_unavailable_reason(0) is None  # probes once per process
    gpu.counters.reset()
    return call(), gpu.counters.bytes_downloaded


def test_feature_importances_download_one_value_per_feature(emulated):
    model = fit_forest("cuda")
    importances, downloaded = measure_download(emulated, lambda: model.feature_importances_)
    assert downloaded <= 2 * importances.nbytes
    assert_array_equal(importances, fit_forest("cpu").feature_importances_)


def test_estimators_item_downloads_one_tree(emulated):
    model = fit_forest("cuda")
    tree, downloaded = measure_download(emulated, lambda: model.estimators_[1])
    assert downloaded <= tree.forest_.nbytes + 16
    assert_same_forest(tree.forest_, fit_forest("cpu").estimators_[1].forest_)


@pytest.mark.parametrize("y", [Y, np.zeros_like(Y)], ids=["deep", "one_leaf"])
def test_get_depth_downloads_two_scalars(emulated, y):
    model = gpuforest.DecisionTreeRegressor(random_state=0, device="cuda").fit(X, y)
    depth, downloaded = measure_download(emulated, model.get_depth)
    assert downloaded <= 16
    assert depth == model.tree_.max_depth


def test_decision_path_downloads_its_nonzeros(emulated):
    model = fit_forest("cuda")
    (paths, _), downloaded = measure_download(emulated, lambda: model.decision_path(X[:5]))
    assert downloaded <= paths.indices.nbytes + 5 * (8 + 4 * N_TREES) + 4
    assert_array_equal(paths.toarray(), fit_forest("cpu").decision_path(X[:5])[0].toarray())


@pytest.mark.parametrize(
    "params",
    [
        {"monotonic_cst": [1, 0, 0, 0]},
        {"max_leaf_nodes": 100},
        {"max_leaf_nodes": 4},  # grows with a gain threshold
        {"ccp_alpha": 1e-3},
    ],
    ids=str,
)
def test_fit_with_postprocessing_downloads_only_counters(emulated, params):
    model, downloaded = measure_download(emulated, lambda: fit_forest("cuda", **params))
    assert downloaded <= COUNTER_BYTES * (2 if params.get("max_leaf_nodes") == 4 else 1)
    assert not model.forest_.has_host_copy
    assert_same_forest(model.forest_.to_host(), fit_forest("cpu", **params).forest_)


def test_isolation_forest_fit_downloads_only_counters(emulated):
    def fit(device):
        return IsolationForest(n_estimators=N_TREES, random_state=0, device=device).fit(X)

    model, downloaded = measure_download(emulated, lambda: fit("cuda"))
    assert downloaded <= COUNTER_BYTES
    assert_same_forest(model.forest_.to_host(), fit("cpu").forest_)


@pytest.mark.parametrize(
    ("estimator_class", "y", "params"),
    [
        (RandomForestRegressor, Y, {}),
        (RandomForestClassifier, Y > 0, {"voting": "hard", "min_samples_leaf": 2}),
        (RandomForestClassifier, X[:, :2] > Y[:, None], {"voting": "hard", "min_samples_leaf": 2}),
        (IsolationForest, None, {"categorical_features": [3]}),
    ],
)
def test_first_shap_values_download_their_result(emulated, estimator_class, y, params):
    rows = np.column_stack([X[:, :3], np.arange(len(X)) % 5])
    model, reference = (
        estimator_class(n_estimators=N_TREES, random_state=0, device=device, **params).fit(rows, y)
        for device in ("cuda", "cpu")
    )
    (values, expected_value), downloaded = measure_download(
        emulated, lambda: (model.shap_values(rows[:3]), model.expected_value_)
    )
    assert downloaded <= np.asarray(values).nbytes + COUNTER_BYTES
    assert_array_equal(values, reference.shap_values(rows[:3]))
    assert_array_equal(expected_value, reference.expected_value_)


def assert_same_leaf_targets(actual, expected):
    for arrays in zip(actual.to_host().get_arrays(), expected.get_arrays(), strict=True):
        assert_array_equal(*arrays, strict=True)


@pytest.mark.parametrize("sample_weight", [None, WEIGHTS], ids=["unweighted", "weighted"])
def test_fit_with_tied_rows_downloads_only_their_indices(emulated, sample_weight):
    params = {"X": np.tile(X[:150], (2, 1)), "sample_weight": sample_weight}
    model, downloaded = measure_download(emulated, lambda: fit_forest("cuda", **params))
    tied = model._state.leaf_targets
    assert downloaded <= tied.rows.nbytes + COUNTER_BYTES
    assert_same_leaf_targets(tied, fit_forest("cpu", **params)._state.leaf_targets)


@pytest.mark.parametrize(
    "params",
    [
        {},
        {"sample_weight": WEIGHTS},
        {"sample_weight": WEIGHTS, "bootstrap": False, "y": X[:, :2].round(1)},
    ],
)
def test_fit_with_keep_targets_downloads_only_counters(emulated, monkeypatch, params):
    monkeypatch.setattr(leaf_targets, "ELEMENTS_PER_BATCH", 3 * len(X))
    params = {"keep_targets": True, "max_depth": 4, **params}
    model, downloaded = measure_download(emulated, lambda: fit_forest("cuda", **params))
    assert downloaded <= COUNTER_BYTES
    assert_same_leaf_targets(
        model._state.leaf_targets, fit_forest("cpu", **params)._state.leaf_targets
    )


@pytest.mark.parametrize("row_count", [15, 16, 17, 32, 300])
def test_leaf_targets_of_one_large_leaf_match_cpu(emulated, row_count):
    weights = np.random.default_rng(0).lognormal(0, 3, row_count)
    params = {"keep_targets": True, "bootstrap": False, "sample_weight": weights}
    actual, expected = (
        fit_forest(device, np.zeros((row_count, 1)), Y[:row_count], **params)._state.leaf_targets
        for device in ("cuda", "cpu")
    )
    assert_same_leaf_targets(actual, expected)


@pytest.mark.parametrize(
    "params",
    [
        {},
        {"X": TIED_X},
        {"X": TIED_X, "sample_weight": WEIGHTS, "bootstrap": False},
        {"keep_targets": True, "max_depth": 4},
    ],
)
def test_first_quantiles_download_their_result(emulated, params):
    model = fit_forest("cuda", **params)
    quantiles, downloaded = measure_download(
        emulated, lambda: model.predict_quantiles(X[:20], QUANTILES)
    )
    assert downloaded <= quantiles.nbytes + 32
    assert_array_equal(quantiles, fit_forest("cpu", **params).predict_quantiles(X[:20], QUANTILES))


@pytest.mark.parametrize("params", [{"X": TIED_X}, {"keep_targets": True, "max_depth": 4}])
def test_quantiles_without_gpu_memory_for_sorting_match_cpu(emulated, monkeypatch, params):
    def raise_memory_error(*_):
        raise MemoryError

    monkeypatch.setattr(
        "gpuforest.backends.cuda.leaf_samples.sort_leaf_samples", raise_memory_error
    )
    assert_array_equal(
        fit_forest("cuda", **params).predict_quantiles(X[:20], QUANTILES),
        fit_forest("cpu", **params).predict_quantiles(X[:20], QUANTILES),
    )


@pytest.mark.parametrize("keep_targets", [False, True])
def test_leaf_targets_of_device_y_need_no_transfer(emulated, keep_targets):
    cp, params = cuda_runtime.import_cupy(), {"keep_targets": keep_targets}
    rows = np.tile(X[:150], (2, 1))
    device_rows, device_y = cp.asarray(rows), cp.asarray(Y)
    model, downloaded = measure_download(
        emulated, lambda: fit_forest("cuda", device_rows, device_y, **params)
    )
    assert max(downloaded, emulated.counters.bytes_uploaded) <= COUNTER_BYTES
    expected = fit_forest("cpu", rows, **params)._state.leaf_targets
    assert_same_leaf_targets(model._state.leaf_targets, expected)


@pytest.mark.parametrize("is_warm_started", [False, True])
def test_quantiles_without_stored_targets_download_only_partial_sums(emulated, is_warm_started):
    def get_error(device):
        model = fit_forest(device, sample_weight=WEIGHTS, max_depth=7, bootstrap=False)
        if is_warm_started:  # on other data, so that the sampling is unknown
            model.set_params(warm_start=True, n_estimators=N_TREES + 1).fit(X, -Y)
        emulated.counters.reset()
        with pytest.raises(ValueError, match="keep_targets=True") as error:
            model.predict_quantiles(X[:20], QUANTILES)
        return str(error.value), emulated.counters.bytes_downloaded

    message, downloaded = get_error("cuda")
    assert downloaded <= 2 * 8 * PARTIAL_SUMS + 16
    assert message == get_error("cpu")[0]


@pytest.mark.parametrize("params", [{"X": TIED_X}, {"keep_targets": True, "max_depth": 4}])
def test_leaf_targets_on_gpu_survive_save_pickle_and_device_change(emulated, tmp_path, params):
    model = fit_forest("cuda", **params)
    expected = model.predict_quantiles(X[:20], QUANTILES)
    model.save(tmp_path / "model")
    for copy in (gpuforest.load(tmp_path / "model"), pickle.loads(pickle.dumps(model)), model):
        copy.set_params(device="cpu")
        assert copy._state.leaf_targets.is_on_host
        assert_array_equal(copy.predict_quantiles(X[:20], QUANTILES), expected)


def test_find_split_features_downloads_one_index_per_feature(emulated):
    forest = fit_forest("cuda", np.column_stack([np.zeros_like(X[:, 0]), X])).forest_
    features, downloaded = measure_download(
        emulated, lambda: forest.find_split_features(range(1, 3))
    )
    assert downloaded == features.nbytes
    assert_array_equal(features, np.unique(forest.slice_trees(1, 3).feature))


@pytest.mark.parametrize(
    ("estimator_class", "y"), [(RandomForestRegressor, Y), (RandomForestClassifier, Y > 0)]
)
def test_oob_error_curve_downloads_each_row_once(emulated, estimator_class, y):
    model, reference = (
        estimator_class(N_TREES, random_state=0, device=device).fit(X, y, WEIGHTS)
        for device in ("cuda", "cpu")
    )
    curve, downloaded = measure_download(emulated, lambda: compute_oob_error_curve(model, X, y))
    assert downloaded <= 8 * len(X) + 8 * PARTIAL_SUMS * N_TREES + 16
    assert_array_equal(curve, compute_oob_error_curve(reference, X, y))


@pytest.mark.parametrize(
    ("compute_importance", "score_count"),
    [
        (gpuforest.permutation_importance, X.shape[1] + 2),
        (RandomForestRegressor.oob_permutation_importance, N_TREES * (X.shape[1] + 1)),
    ],
)
def test_permutation_importance_downloads_only_partial_sums(
    emulated, compute_importance, score_count
):
    model = fit_forest("cuda")
    _, downloaded = measure_download(emulated, lambda: compute_importance(model, X, Y, n_repeats=1))
    assert downloaded <= 8 * PARTIAL_SUMS * score_count + COUNTER_BYTES


@pytest.mark.parametrize(
    ("estimator_class", "y"), [(TunedForestRegressor, Y), (TunedForestClassifier, Y > 0)]
)
def test_tuned_fit_download_is_independent_of_tree_count(emulated, estimator_class, y):
    def measure_fit(tree_count, search_effort):
        model = estimator_class(
            tree_count, search_effort=search_effort, random_state=0, device="cuda"
        )
        downloaded = measure_download(emulated, lambda: model.fit(X[:, :2], y))[1]
        assert not model.forest_.has_host_copy
        return downloaded

    # Twice the trees, in the search and in the forest, add only the counters of deeper trees.
    assert measure_fit(32, 1.0) <= measure_fit(16, 0.5) + 2 * COUNTER_BYTES


def test_feature_importances_memory_is_independent_of_tree_count():
    forest = random_forest([5] * 50, n_features=100_000)
    compute_feature_importances(forest.slice_trees(0, 1))  # compiles
    tracemalloc.start()
    try:
        importances = compute_feature_importances(forest)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 4 * importances.nbytes
