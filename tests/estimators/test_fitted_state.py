"""A call that overlaps a refit, `set_params` or an assignment uses a single fitted state."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal, assert_equal

import gpuforest
from gpuforest import RandomForestClassifier, RandomTreesEmbedding
from gpuforest.data import Schema
from gpuforest.model.state import FittedState
from tests.estimators.common import ESTIMATORS, PREDICTION_METHODS, make_dataset, make_estimator

X, y = make_dataset(60)
WIDE_X = np.random.default_rng(1).normal(size=(40, 9)).astype(np.float32)
WIDE_Y = np.arange(40) % 4 + 10

ARGUMENTS = dict.fromkeys(
    PREDICTION_METHODS,
    (X,),
) | {"nearest": (X, X), "predict_quantiles": (X, [0.5]), "score": (X, y)}


@pytest.fixture
def interleave(monkeypatch):
    """Runs an action as another thread might: after the next call has read its X."""
    actions, read = [], Schema.read

    def read_then_act(*args, **kwargs):
        dataset = read(*args, **kwargs)
        while actions:
            actions.pop()()
        return dataset

    monkeypatch.setattr(Schema, "read", read_then_act)
    return actions.append


def plot_oob_error(model):
    axes = pytest.importorskip("matplotlib.figure").Figure().subplots()
    return gpuforest.plot.oob_error(model, X, y, ax=axes).lines[0].get_ydata()


def to_dense(result):
    if isinstance(result, tuple):
        return tuple(map(to_dense, result))
    return result.toarray() if hasattr(result, "toarray") else result


@pytest.mark.parametrize("estimator_class", ESTIMATORS)
def test_method_during_refit_uses_old_model(estimator_class, interleave):
    for name in filter(lambda name: hasattr(estimator_class, name), ARGUMENTS):
        model = make_estimator(estimator_class, device="cpu").fit(X, y)
        expected = to_dense(getattr(model, name)(*ARGUMENTS[name]))
        interleave(lambda model=model: model.fit(WIDE_X, WIDE_Y))
        assert_equal(to_dense(getattr(model, name)(*ARGUMENTS[name])), expected, err_msg=name)
        assert model.n_features_in_ == 9


@pytest.mark.parametrize(
    "compute",
    [
        lambda model: model.oob_permutation_importance(X, y, random_state=0).importances,
        lambda model: gpuforest.permutation_importance(model, X, y, random_state=0).importances,
        lambda model: plot_oob_error(model),
    ],
    ids=["oob_permutation_importance", "permutation_importance", "plot.oob_error"],
)
def test_function_during_refit_uses_old_model(compute, interleave):
    model = make_estimator(RandomForestClassifier, device="cpu").fit(X, y)
    expected = compute(model)
    interleave(lambda: model.fit(WIDE_X, WIDE_Y))
    assert_array_equal(compute(model), expected)
    assert model.n_features_in_ == 9


def test_frame_output_during_refit_has_old_column_names(interleave):
    model = make_estimator(RandomTreesEmbedding, sparse_output=False).set_output(transform="pandas")
    expected = model.fit_transform(X)
    interleave(lambda: model.fit(WIDE_X))
    assert model.transform(X).equals(expected)


@pytest.mark.parametrize(
    "modify",
    [
        lambda model: model.set_params(voting="hard"),
        lambda model: setattr(model, "estimators_", model.estimators_[:1]),
    ],
    ids=["set_params", "estimators_"],
)
def test_predict_during_modification_uses_old_model(modify, interleave):
    model = make_estimator(RandomForestClassifier, device="cpu", max_depth=2).fit(X, y)
    expected = model.predict_proba(X)
    interleave(lambda: modify(model))
    assert_array_equal(model.predict_proba(X), expected)
    assert not np.array_equal(model.predict_proba(X), expected)


def test_set_params_during_refit_does_not_restore_old_forest(monkeypatch):
    model = make_estimator(RandomForestClassifier, device="cpu").fit(X, y)

    def refit_then_drop_device_arrays(state):
        monkeypatch.undo()
        model.fit(WIDE_X, WIDE_Y)
        return state.drop_device_arrays()

    monkeypatch.setattr(FittedState, "drop_device_arrays", refit_then_drop_device_arrays)
    model.set_params(device="auto")
    assert model.forest_.n_features == model.n_features_in_ == 9


def test_predict_in_threads_during_refits_returns_either_models_result(device):
    model = make_estimator(RandomForestClassifier, device=device, n_estimators=2, max_depth=3)
    labels = [y, np.where(X[:, 3] > 0, "up", "down")]
    expected = [model.fit(X, target).predict(X).tolist() for target in labels]
    is_finished = threading.Event()

    def predict_repeatedly():
        while True:
            assert model.predict(X).tolist() in expected
            if is_finished.is_set():
                return

    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(predict_repeatedly) for _ in range(2)]
        try:
            for index in range(20 if device == "cpu" else 2):
                model.fit(X, labels[index % 2])
        finally:
            is_finished.set()
        for future in futures:
            future.result()


def test_forest_cache_filled_by_two_threads_returns_one_object():
    forest = make_estimator(RandomForestClassifier, device="cpu").fit(X, y).forest_
    barrier = threading.Barrier(2, timeout=60)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda key: forest.cached(key, lambda: [barrier.wait()]), "aa")
    assert first is second is forest.cached("a", list)


def test_classes_assignment_relabels_predictions_and_saved_model(tmp_path):
    model = make_estimator(RandomForestClassifier, device="cpu").fit(X, y)
    labels = np.array(["low", "mid", "top"])
    expected = labels[model.predict(X)]
    model.classes_ = labels
    model.save(tmp_path / "model")
    for actual in (model, model.to_sklearn(), gpuforest.load(tmp_path / "model")):
        assert_array_equal(actual.predict(X), expected)


def test_offset_assignment_moves_threshold_of_predict(tmp_path):
    model = make_estimator(gpuforest.IsolationForest, device="cpu").fit(X)
    scores = model.score_samples(X)
    model.offset_ = np.median(scores)
    model.save(tmp_path / "model")
    for actual in (model, gpuforest.load(tmp_path / "model")):
        assert_array_equal(actual.predict(X), np.where(scores < np.median(scores), -1, 1))


@pytest.mark.parametrize("estimator_class", ESTIMATORS)
def test_prediction_method_reads_state_once(estimator_class, monkeypatch):
    model = make_estimator(estimator_class, device="cpu").fit(X, y)
    get_state, reads = estimator_class._get_state, []

    def record_read(self):
        reads.append(self)
        return get_state(self)

    monkeypatch.setattr(estimator_class, "_get_state", record_read)
    for name in filter(lambda name: hasattr(estimator_class, name), ARGUMENTS):
        reads.clear()
        getattr(model, name)(*ARGUMENTS[name])
        assert len(reads) == 1, name


@pytest.mark.parametrize(
    ("estimator_class", "method"),
    [(RandomTreesEmbedding, "fit_transform"), (gpuforest.IsolationForest, "fit_predict")],
)
def test_fit_and_use_method_with_concurrent_refit_uses_own_fit(
    estimator_class, method, monkeypatch
):
    X = np.random.default_rng(0).normal(size=(50, 3))
    expected, model = (estimator_class(n_estimators=3, random_state=0) for _ in range(2))
    if method == "fit_transform":
        for estimator in expected, model:
            estimator.set_params(sparse_output=False).set_output(transform="pandas")
    expected_output, fit = getattr(expected, method)(X), estimator_class.fit

    def fit_then_refit(self, *args, **kwargs):
        fit(self, *args, **kwargs)
        fit(model, X[:4, :2])
        return self

    monkeypatch.setattr(estimator_class, "fit", fit_then_refit)
    assert_array_equal(getattr(model, method)(X), expected_output)
    assert_array_equal(model.apply(X), expected.apply(X))
