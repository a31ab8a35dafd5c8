import _thread
import gc
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.model_selection import GridSearchCV

from gpuforest import RandomForestClassifier, RandomForestRegressor
from gpuforest.backends import select_backend
from tests.estimators.common import make_dataset, make_estimator

X, y = make_dataset()

PREDICT_WITHOUT_CUPY = """
import pickle, sys
sys.modules["cupy"] = None
model, X = pickle.load(sys.stdin.buffer)
print(*model.predict(X), model.device_)
"""


def test_pickle_of_refitted_gpu_model_without_cupy_predicts(cuda):
    model = make_estimator(RandomForestClassifier, device="cuda")
    model.fit(X, y).predict(X)
    expected = model.fit(X, np.where(X[:, 4] > 0, "up", "down")).predict(X)
    command = [sys.executable, "-c", PREDICT_WITHOUT_CUPY]
    child = subprocess.run(command, input=pickle.dumps((model, X)), capture_output=True, check=True)
    assert child.stdout.decode().split() == [*expected, "cpu"]
    assert b"DeviceFallbackWarning" in child.stderr


def fit_and_delete(iteration_count, device):
    for seed in range(iteration_count):
        model = RandomForestClassifier(1, max_depth=2, random_state=seed % 2, device=device)
        model.fit(X[:24], y[:24]).predict(X[:1])


def test_repeated_fits_do_not_leak_host_memory():
    def measure_memory_after(iteration_count):
        fit_and_delete(iteration_count, "cpu")
        gc.collect()
        # The interpreter's own cache of attribute names takes thousands of iterations to fill.
        (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
        return tracemalloc.get_traced_memory()[0]

    fit_and_delete(2, "cpu")
    tracemalloc.start()
    try:
        start, end = measure_memory_after(20), measure_memory_after(200)
    finally:
        tracemalloc.stop()
    assert end - start < 200 * 100


def test_deleted_model_without_garbage_collection_frees_device_memory(emulated):
    fit_and_delete(1, "cuda")
    gc.collect()
    start = emulated.counters.live_bytes
    gc.disable()
    try:
        fit_and_delete(200, "cuda")
        assert emulated.counters.live_bytes == start
    finally:
        gc.enable()


def test_predict_from_many_threads_matches_serial_result(device):
    expected = make_estimator(RandomForestClassifier, device="cpu").fit(X, y).predict_proba(X)
    model = make_estimator(RandomForestClassifier, device=device).fit(X, y)  # nothing is cached yet
    with ThreadPoolExecutor(8) as pool:
        actual = list(pool.map(model.predict_proba, np.array_split(X, 24)))
    assert_array_equal(np.concatenate(actual), expected)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system does not fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_children_predict_and_fit_on_the_cpu(device):
    model = make_estimator(RandomForestClassifier, device=device, n_jobs=2).fit(X, y)
    expected = model.predict_proba(X)
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def run_child():
        sender.send((model.predict_proba(X), model.device_, model.fit(X, y).predict_proba(X)))

    process = context.Process(target=run_child, daemon=True)
    process.start()
    sender.close()
    assert receiver.poll(120)
    predicted, used, refitted = receiver.recv()
    process.join()
    assert used == "cpu"
    assert_array_equal(predicted, expected)
    assert_array_equal(refitted, expected)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system does not fork")
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("keep_targets", [False, True])
def test_forked_child_predicts_quantiles_without_download(emulated, keep_targets):
    model = make_estimator(RandomForestRegressor, device="cuda", keep_targets=keep_targets)
    model.fit(np.tile(X[:20], (2, 1)), np.arange(40.0))
    expected = model.predict_quantiles(X, [0.2, 0.8])
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def run_child():
        emulated.counters.reset()
        sender.send((model.predict_quantiles(X, [0.2, 0.8]), emulated.counters.bytes_downloaded))

    process = context.Process(target=run_child, daemon=True)
    process.start()
    sender.close()
    assert receiver.poll(120)
    actual, downloaded = receiver.recv()
    process.join()
    assert downloaded == 0
    assert_array_equal(actual, expected)


def get_thread_count(model, X, y):
    return select_backend("cpu", model.n_jobs).n_threads


def test_parallel_grid_search_divides_cores_among_workers():
    def run_search(n_jobs):
        scoring = {"accuracy": "accuracy", "threads": get_thread_count}
        model, grid = make_estimator(RandomForestClassifier, device="cpu"), {"max_depth": [2, None]}
        return GridSearchCV(model, grid, scoring=scoring, refit=False, n_jobs=n_jobs).fit(X, y)

    serial, parallel = run_search(None).cv_results_, run_search(2).cv_results_
    assert_array_equal(parallel["mean_test_accuracy"], serial["mean_test_accuracy"])
    assert parallel["mean_test_threads"].max() <= max(1, joblib.cpu_count() // 2)


def test_n_jobs_as_int8_matches_python_int():
    rows, labels = make_dataset(10_000)
    reference, narrow = (
        make_estimator(RandomForestClassifier, device="cpu", n_jobs=n_jobs).fit(rows, labels)
        for n_jobs in (2, np.int8(2))
    )
    assert_array_equal(narrow.predict_proba(rows), reference.predict_proba(rows))


def test_keyboard_interrupt_stops_fit_and_leaves_model_unchanged(monkeypatch):
    model = make_estimator(RandomForestClassifier, device="cpu", n_jobs=2).fit(X, y)
    before, reports = model.forest_, []
    once = threading.Lock()

    def interrupt(n_trees):
        reports.append(n_trees)
        if once.acquire(blocking=False):
            _thread.interrupt_main()

    monkeypatch.setattr("gpuforest.estimators.base.ignore_progress", interrupt)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a runner may ignore it
    try:
        with pytest.raises(KeyboardInterrupt):
            model.set_params(n_estimators=5000).fit(*make_dataset(20_000))
    finally:
        signal.signal(signal.SIGINT, handler)
    assert 0 < sum(reports) < 2500
    assert model.forest_ is before
