from unittest import mock

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn import ensemble

import gpuforest
from gpuforest._runtime.arrays import is_on_device, to_host
from gpuforest.backends.cpu import shap as cpu_shap
from gpuforest.backends.cuda import shap as cuda_shap

RNG = np.random.default_rng(0)
X = RNG.normal(size=(150, 6)).astype(np.float32)
TARGETS = X[:, 0] * X[:, 1] + X[:, 2] + RNG.normal(size=150)
LABELS = np.digitize(TARGETS, [-0.5, 0.5])
X[RNG.random(X.shape) < 0.1] = np.nan
PARAMS = {"n_estimators": 4, "random_state": 0}
MODELS = [
    (gpuforest.RandomForestRegressor(**PARAMS), TARGETS),
    (gpuforest.RandomForestClassifier(**PARAMS), LABELS > 0),
    (gpuforest.ExtraTreesClassifier(min_samples_leaf=3, **PARAMS), LABELS),
    (gpuforest.DecisionTreeRegressor(random_state=0), np.column_stack([TARGETS, LABELS])),
]
FRAME = pd.DataFrame({"a": X[:, 0], "colour": np.array(["red", "green", "blue"])[LABELS]})
FRAME["b"] = X[:, 1]


@pytest.mark.parametrize(("model", "y"), MODELS)
def test_shap_values_match_shap_package(model, y):
    shap = pytest.importorskip("shap")
    model.set_params(device="cpu").fit(X, y, sample_weight=1 + np.arange(150) % 3)
    explainer = shap.TreeExplainer(model.to_sklearn())
    expected, actual = explainer.shap_values(X[:30]), model.shap_values(X[:30])
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-10, strict=True)
    np.testing.assert_allclose(model.expected_value_, np.squeeze(explainer.expected_value))


def test_isolation_shap_values_match_shap_package():
    shap = pytest.importorskip("shap")
    rows = np.nan_to_num(X)
    original = ensemble.IsolationForest(**PARAMS).fit(rows)
    explainer, model = shap.TreeExplainer(original), gpuforest.from_sklearn(original)
    expected = explainer.shap_values(rows[:30])
    np.testing.assert_allclose(model.shap_values(rows[:30]), expected, rtol=0, atol=1e-10)
    np.testing.assert_allclose(model.expected_value_, explainer.expected_value)


@pytest.mark.parametrize("voting", ["soft", "hard"])
def test_multioutput_classifier_shap_values_sum_to_probabilities(device, voting):
    model = gpuforest.RandomForestClassifier(max_depth=4, voting=voting, device="cpu", **PARAMS)
    model.fit(X, np.column_stack([LABELS, LABELS > 0])).set_params(device=device)
    outputs = model.shap_values(X[:9]), model.expected_value_, model.predict_proba(X[:9])
    assert [values.shape for values in outputs[0]] == [(9, 6, 3), (9, 6, 2)]
    for values, expected, fractions in zip(*outputs, strict=True):
        np.testing.assert_allclose(values.sum(axis=1) + expected, fractions, rtol=0, atol=1e-13)


def test_isolation_shap_values_attribute_anomaly_to_new_category(device):
    frame = pd.DataFrame({"a": X[:, 0], "colour": np.array(["red", "green", "blue"])[LABELS]})
    model = gpuforest.IsolationForest(n_estimators=10, random_state=0, device="cpu").fit(frame)
    rows = pd.DataFrame({"a": [0.0, 0.0, np.nan], "colour": ["mauve", "red", None]})
    values = model.set_params(device=device).shap_values(rows)
    np.testing.assert_allclose(values.sum(axis=1) + model.expected_value_, model.path_length(rows))
    assert values[0, 1] == values.min() < -3


@pytest.mark.parametrize("device_name", ["cpu", "cuda"])
def test_shap_values_of_device_input_stay_on_device(cuda, device_name):
    model = gpuforest.RandomForestRegressor(max_depth=4, device="cpu", **PARAMS).fit(X, TARGETS)
    expected = model.shap_values(X[:5])
    values = model.set_params(device=device_name).shap_values(cuda.asarray(X[:5]))
    assert is_on_device(values)
    np.testing.assert_array_equal(to_host(values), expected, strict=True)


@pytest.fixture(scope="module")
def regressor():
    return gpuforest.RandomForestRegressor(device="cpu", **PARAMS).fit(FRAME, TARGETS)


@pytest.mark.parametrize(("model", "y"), MODELS)
def test_interaction_values_match_shap_package(model, y):
    shap = pytest.importorskip("shap")
    model.set_params(device="cpu").fit(X, y, sample_weight=1 + np.arange(150) % 3)
    expected = shap.TreeExplainer(model.to_sklearn()).shap_interaction_values(X[:10])
    actual = model.shap_interaction_values(X[:10])
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-10, strict=True)


@pytest.mark.parametrize(("model", "y"), MODELS)
def test_interventional_values_match_shap_package(model, y):
    shap = pytest.importorskip("shap")
    model.set_params(device="cpu").fit(X, y)
    explainer = shap.TreeExplainer(model.to_sklearn(), X[100:])
    expected = explainer.shap_values(X[:20], check_additivity=False)
    explanation = model.explain(X[:20], background=X[100:])
    # shap rounds the leaf values to float32.
    np.testing.assert_allclose(explanation.values, expected, rtol=0, atol=1e-6, strict=True)
    np.testing.assert_allclose(explanation.base_values[0], explainer.expected_value)
    np.testing.assert_array_equal(explanation.values, model.shap_values(X[:20], background=X[100:]))


@pytest.mark.parametrize("voting", ["soft", "hard"])
def test_multioutput_classifier_interactions_and_background_are_additive(device, voting):
    model = gpuforest.RandomForestClassifier(max_depth=4, voting=voting, device="cpu", **PARAMS)
    model.fit(X, np.column_stack([LABELS, LABELS > 0])).set_params(device=device)
    interactions = model.shap_interaction_values(X[:9])
    interventional = model.shap_values(X[:9], background=X[9:20])
    assert [values.shape for values in interactions] == [(9, 6, 6, 3), (9, 6, 6, 2)]
    for output, fractions in enumerate(model.predict_proba(X[:20])):
        total = interactions[output].sum(axis=(1, 2)) + model.expected_value_[output]
        np.testing.assert_allclose(total, fractions[:9], rtol=0, atol=1e-13)
        total = interventional[output].sum(axis=1) + fractions[9:].mean(axis=0)
        np.testing.assert_allclose(total, fractions[:9], rtol=0, atol=1e-13)


def test_isolation_interactions_and_background_are_additive_with_new_categories(device):
    model = gpuforest.IsolationForest(n_estimators=10, random_state=0, device="cpu").fit(FRAME)
    rows = FRAME[:4].assign(colour=["mauve", "red", None, "teal"])
    background = FRAME[4:7].assign(colour=["blue", "pink", "red"])
    model.set_params(device=device)
    interactions = model.shap_interaction_values(rows)
    np.testing.assert_allclose(interactions.sum(axis=2), model.shap_values(rows), atol=1e-13)
    for features in ([1], [2, 0], [2, 1]):
        np.testing.assert_array_equal(
            model.shap_interaction_values(rows, features=features),
            interactions[:, features][:, :, features],
        )
    np.testing.assert_allclose(
        model.shap_values(rows, background=background).sum(axis=1),
        model.path_length(rows) - model.path_length(background).mean(),
    )
    np.testing.assert_allclose(model.shap_values(rows[:1], background=rows[:1]), 0, atol=1e-13)


@pytest.mark.parametrize("device_name", ["cpu", "cuda"])
def test_interactions_and_background_of_device_input_stay_on_device(cuda, device_name):
    rows = np.column_stack([X[:, :2], LABELS])
    model = gpuforest.IsolationForest(categorical_features=[2], device="cpu", **PARAMS).fit(rows)
    rows[[0, 7], 2] = 9  # a new category
    expected = [
        model.shap_interaction_values(rows[:5]),
        *[model.shap_values(rows[:5], background=rows[5:9])] * 2,
    ]
    model.set_params(device=device_name)
    on_device = cuda.asarray(rows)
    actual = [
        model.shap_interaction_values(on_device[:5]),
        model.shap_values(on_device[:5], background=rows[5:9]),
        model.shap_values(rows[:5], background=on_device[5:9]),
    ]
    assert list(map(is_on_device, actual)) == [True, True, False]
    for values, expected_values in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(to_host(values), expected_values, strict=True)


@pytest.mark.parametrize(
    ("features", "indices"), [(["b", "a"], [2, 0]), ([-1], [2]), ([True, True, False], [0, 1])]
)
def test_interaction_features_select_by_name_index_or_mask(regressor, features, indices):
    np.testing.assert_array_equal(
        regressor.shap_interaction_values(FRAME[:3], features=features),
        regressor.shap_interaction_values(FRAME[:3])[:, indices][:, :, indices],
    )


@pytest.mark.parametrize("features", [[], ["a", 0], ["c"], [3], "a", 1, [True], [0.5]])
def test_interaction_with_invalid_features_raises_value_error(regressor, features):
    with pytest.raises(ValueError, match="^features "):
        regressor.shap_interaction_values(FRAME[:3], features=features)


def test_interaction_result_larger_than_memory_raises_memory_error():
    rows = scipy.sparse.eye_array(20, 1_000_000, format="csr")
    model = gpuforest.DecisionTreeRegressor(max_depth=2, device="cpu").fit(rows, np.arange(20))
    with pytest.raises(MemoryError, match=r"\(20, 1000000, 1000000\).*features="):
        model.shap_interaction_values(rows)
    assert model.shap_interaction_values(rows, features=[0, 19]).shape == (20, 2, 2)


@pytest.mark.parametrize(
    ("background", "message"),
    [(FRAME[:0], "0 sample"), (FRAME[["a", "b"]], "colour"), (FRAME.assign(a=np.inf), "infinity")],
)
def test_invalid_background_raises_value_error_that_names_it(regressor, background, message):
    with pytest.raises(ValueError, match=f"(?s)^background .*{message}"):
        regressor.shap_values(FRAME[:3], background=background)


CALLS = {
    "path": lambda model, rows: model.shap_values(rows),
    "background": lambda model, rows: model.shap_values(rows, background=rows[:3]),
    "interactions": lambda model, rows: model.shap_interaction_values(rows),
}


@pytest.mark.parametrize("call", CALLS)
def test_shap_methods_report_progress_only_if_verbose(device, call, capsys):
    model = gpuforest.RandomForestClassifier(max_depth=2, device="cpu", **PARAMS).fit(X, LABELS)
    CALLS[call](model.set_params(device=device), X[:7])
    assert capsys.readouterr().err == ""
    CALLS[call](model.set_params(verbose=1), X[:7])
    assert "7/7" in capsys.readouterr().err


def test_shap_values_of_costly_trees_launch_one_task_per_resident_warp(emulated, monkeypatch):
    monkeypatch.setattr(cuda_shap, "VISITS_PER_CHUNK", 1)
    model = gpuforest.RandomForestRegressor(4, max_depth=2, random_state=0, device="cpu")
    rows = np.resize(X, (20 * 32, X.shape[1]))
    expected = model.fit(X, TARGETS).shap_values(rows)
    np.testing.assert_array_equal(model.set_params(device="cuda").shap_values(rows), expected)
    # 4 trees times 20 tiles of rows, on 2 multiprocessors of 20 warps.
    assert emulated.counters.launches["accumulate_path_terms"] == 2


@pytest.mark.parametrize("call", CALLS)
def test_shap_methods_stop_at_keyboard_interrupt(device, call, monkeypatch):
    monkeypatch.setattr(cpu_shap, "VISITS_PER_TASK", 1)
    monkeypatch.setattr(cuda_shap, "VISITS_PER_CHUNK", 1)
    monkeypatch.setattr(cuda_shap, "MIN_WAVES_PER_CHUNK", 0)
    model = gpuforest.RandomForestRegressor(max_depth=2, n_jobs=1, device="cpu", **PARAMS)
    model.fit(X, TARGETS).set_params(device=device, verbose=1)
    update = mock.Mock(side_effect=KeyboardInterrupt)
    monkeypatch.setattr("tqdm.auto.tqdm.update", update)
    with pytest.raises(KeyboardInterrupt):
        CALLS[call](model, X)
    assert update.call_count == 1
    assert update.call_args.args[0] < len(X)
