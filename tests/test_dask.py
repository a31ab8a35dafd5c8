"""Tests on a cluster of two worker processes on the loopback interface."""

import os
import pickle
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import gpuforest
from gpuforest import IsolationForest, RandomForestClassifier, RandomForestRegressor
from tests.estimators.common import (
    SKLEARN_COUNTERPARTS,
    TUNED_FORESTS,
    assert_same_forest,
    make_dataset,
    make_estimator,
)

dask = pytest.importorskip("dask")
distributed = pytest.importorskip("distributed")
da = pytest.importorskip("dask.array")
dd = pytest.importorskip("dask.dataframe")

X, y = make_dataset(900)
X_new, y_new = make_dataset(500, seed=1)


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "memory_limit": "2GB"}
    # Workers start quickly when forked from a server that has imported the modules.
    method = "forkserver" if sys.platform == "linux" else "spawn"
    with dask.config.set({"distributed.worker.multiprocessing-method": method}):
        distributed.utils.get_mp_context().set_forkserver_preload([__name__, "gpuforest.dask"])
        with (
            distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
            distributed.Client(cluster, set_as_default=False) as client,
        ):
            yield client


@pytest.mark.parametrize("estimator_class", SKLEARN_COUNTERPARTS)
def test_dask_fit_in_memory_equals_local_fit(client, estimator_class):
    model = gpuforest.dask.fit(make_estimator(estimator_class), X, y, 1 + y, client=client)
    assert_same_forest(model, make_estimator(estimator_class).fit(X, y, 1 + y))


@pytest.mark.parametrize("estimator_class", TUNED_FORESTS)
def test_dask_fit_with_tuned_forest_raises_value_error(estimator_class):
    with pytest.raises(ValueError, match="cannot be fitted on a cluster"):
        gpuforest.dask.fit(estimator_class(), X, y)


def test_dask_fit_in_memory_supports_oob_score_and_warm_start(client):
    model = RandomForestClassifier(5, warm_start=True, random_state=0).fit(X, y)
    gpuforest.dask.fit(model.set_params(n_estimators=40, oob_score=True), X, y, client=client)
    local = RandomForestClassifier(40, oob_score=True, random_state=0).fit(X, y)
    assert_array_equal(model.oob_decision_function_, local.oob_decision_function_)


@pytest.mark.filterwarnings("ignore::gpuforest.DeviceFallbackWarning")
def test_dask_fit_with_keep_targets_on_gpu_sends_host_targets(client, emulated):
    params = {"n_estimators": 2, "max_depth": 3, "keep_targets": True, "random_state": 0}
    model = gpuforest.dask.fit(RandomForestRegressor(**params, device="cuda"), X, y, client=client)
    local = RandomForestRegressor(**params, device="cpu").fit(X, y)
    assert_array_equal(model.predict_quantiles(X_new, 0.7), local.predict_quantiles(X_new, 0.7))


def test_dask_fit_with_groups_requires_data_in_memory(client):
    groups, model = np.arange(len(y)) // 3, make_estimator(RandomForestClassifier)
    gpuforest.dask.fit(model, X, y, groups=groups, client=client)
    assert_same_forest(model, make_estimator(RandomForestClassifier).fit(X, y, groups=groups))
    with pytest.raises(ValueError, match="groups needs X in memory"):
        gpuforest.dask.fit(model, da.from_array(X), y, groups=groups, client=client)
    with pytest.raises(ValueError, match="IsolationForest does not support groups"):
        gpuforest.dask.fit(IsolationForest(), X, groups=groups, client=client)


def test_dask_fit_propagates_worker_warnings_and_errors(client):
    with pytest.warns(gpuforest.DeviceFallbackWarning, match="On a Dask worker") as caught:
        gpuforest.dask.fit(
            make_estimator(RandomForestClassifier, device="cuda:99"), X, y, client=client
        )
    assert caught.pop(gpuforest.DeviceFallbackWarning).filename == __file__
    model = make_estimator(RandomForestClassifier)
    with pytest.raises(ValueError, match="infinity"):
        gpuforest.dask.fit(model, X + np.inf, y, client=client)
    assert not hasattr(model, "forest_")


def test_worker_warnings_about_input_name_callers_file(client):
    rows = da.from_array(X, chunks=(450, 5))
    named = make_estimator(RandomForestClassifier).fit(pd.DataFrame(X, columns=list("abcde")), y)
    with pytest.warns(UserWarning, match="On a Dask worker") as caught:
        gpuforest.dask.fit(
            make_estimator(RandomForestClassifier, max_samples=0.002), rows, y, client=client
        )
        gpuforest.dask.predict(named, rows, client=client)
    for text in ("a low number", "feature names"):
        assert {warning.filename for warning in caught if text in str(warning.message)} == {
            __file__
        }


def test_sharding_of_rows_sorted_by_class_is_balanced(client):
    order = np.argsort(y)
    rows = da.from_array(X[order], chunks=(150, 2))
    labels = np.array(["a", "b", "c", "once"])[np.r_[y[order][:-1], 3]]
    model = RandomForestClassifier(30, random_state=0)
    gpuforest.dask.fit(model, rows, labels, client=client, n_shares=3)
    assert model.classes_.tolist() == ["a", "b", "c", "once"] and len(model) == 30
    for tree in model:
        assert (
            tree.tree_.weighted_n_node_samples[0] == 300 and tree.tree_.value[0, 0, :3].min() > 0.15
        )
    local = RandomForestClassifier(30, random_state=0).fit(X, y)
    assert model.score(X_new, model.classes_[y_new]) > local.score(X_new, y_new) - 0.03

    lazy = gpuforest.dask.predict(model, rows, "predict_proba", client=client)
    assert lazy.chunks == ((150,) * 6, (4,))
    assert_array_equal(client.compute(lazy, sync=True), model.predict_proba(X[order]))


def test_categories_are_consistent_across_partitions_and_shards(client):
    categories = np.repeat(list("abcdef"), 150)
    frame = pd.DataFrame(
        {"kind": categories, "noise": X[:, 0], "y": np.repeat([5, 0, 3, 1, 4, 2], 150)}
    )
    lazy = dd.from_pandas(frame, npartitions=6).astype({"kind": "category"})
    lazy = lazy[lazy.kind != "c"]  # leaves a partition empty
    model = RandomForestRegressor(6, random_state=0)
    gpuforest.dask.fit(model, lazy[["kind", "noise"]], lazy.y, client=client, n_shares=2)
    predicted = gpuforest.dask.predict(model, lazy[["kind", "noise"]], client=client)
    assert_array_equal(client.compute(predicted, sync=True), frame.y[categories != "c"])
    assert pickle.loads(pickle.dumps(model)).get_params()["n_estimators"] == 6


def test_dask_fit_on_shards_supports_unsupervised_forests(client):
    rows, weights = da.from_array(X, chunks=(200, -1)), np.arange(900) >= 200
    isolation = make_estimator(IsolationForest, contamination=0.1)
    gpuforest.dask.fit(isolation, rows, None, weights, client=client, n_shares=3)
    assert (isolation.max_samples, isolation.max_samples_) == ("auto", 233)
    assert isolation.offset_ == np.percentile(isolation.score_samples(X[200:]), 10)

    embedding = gpuforest.dask.fit(
        make_estimator(gpuforest.RandomTreesEmbedding), rows, client=client
    )
    embedded = gpuforest.dask.predict(embedding, rows, "transform", client=client)
    assert (client.compute(embedded, sync=True) != embedding.transform(X)).nnz == 0
    embedding.set_params(sparse_output=False).set_output(transform="pandas")
    embedded = gpuforest.dask.predict(embedding, rows, "transform", client=client)
    assert_array_equal(client.compute(embedded, sync=True), embedding.transform(X))


def test_default_shard_count_follows_worker_memory(client, monkeypatch):
    monkeypatch.setattr("gpuforest.dask.shards._MEMORY_PER_SHARD_BYTE", 2.5 * 2e9 / X.nbytes)
    model = gpuforest.dask.fit(
        make_estimator(RandomForestRegressor), da.from_array(X, 300), y, client=client
    )
    assert model[0].tree_.weighted_n_node_samples[0] == 300


@pytest.mark.parametrize(
    "parameters, target, n_shares, message",
    [
        ({"oob_score": True}, y, 2, "oob_score"),
        ({}, y, 5, "n_estimators"),
        ({}, y, 0, "n_shares"),
        ({}, y[1:], 2, "899"),
        ({}, None, 2, "requires y"),
    ],
)
def test_dask_fit_with_invalid_arguments_raises_value_error(
    client, parameters, target, n_shares, message
):
    model, rows = make_estimator(RandomForestClassifier, **parameters), da.from_array(X, 300)
    with pytest.raises(ValueError, match=message):
        gpuforest.dask.fit(model, rows, target, client=client, n_shares=n_shares)


def make_class_that_exits_once(marker):
    class ExitingClassifier(RandomForestClassifier):
        @staticmethod
        def _grow_trees(backend, dataset, config, trees, progress):
            if trees.start == 0 and not marker.exists():
                marker.touch()
                os._exit(1)
            return RandomForestClassifier._grow_trees(backend, dataset, config, trees, progress)

    return ExitingClassifier


@pytest.mark.parametrize("n_shares", [None, 2])
def test_dask_fit_after_worker_loss_produces_same_forest(client, tmp_path, n_shares):
    client.wait_for_workers(2)
    rows, marker = da.from_array(X, 300) if n_shares else X, tmp_path / "died"
    expected, actual = (
        gpuforest.dask.fit(
            estimator_class(6, random_state=0), rows, y, client=client, n_shares=n_shares
        )
        for estimator_class in (RandomForestClassifier, make_class_that_exits_once(marker))
    )
    assert marker.exists()
    assert_same_forest(actual, expected)
