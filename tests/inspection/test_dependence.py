"""Partial dependence equals scikit-learn's, and the predictions for copies of X, bit for bit."""

import itertools
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sklearn.inspection
from numpy.testing import assert_allclose, assert_array_equal
from packaging.version import Version
from sklearn.base import is_classifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import gpuforest
from gpuforest import partial_dependence
from gpuforest.inspection import chunks, dependence

PARAMS = {"n_estimators": 3, "random_state": 0, "n_jobs": 1, "device": "cpu"}
requires_sklearn_grid = pytest.mark.skipif(
    Version(sklearn.__version__) < Version("1.10"),
    reason="scikit-learn 1.9 interpolates its percentiles otherwise, and includes NaN in them",
)


def make_array(dtype=np.float32, n_rows=300):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_rows, 4)).astype(dtype)
    X[:, 2] = rng.integers(0, 4, n_rows)
    y = X[:, 0] * X[:, 1] + X[:, 2] + rng.normal(size=n_rows)
    X[::7, 1] = X[::11, 2] = np.nan
    return X, y


def make_frame(n_rows=300):
    rng = np.random.default_rng(1)
    X = pd.DataFrame(
        {
            "city": rng.choice([f"c{index}" for index in range(40)], n_rows),
            "color": rng.choice(["red", "green", "blue"], n_rows),
            "count": rng.integers(0, 500, n_rows),
            "day": np.datetime64("2020-01-01") + rng.integers(0, 900, n_rows).astype("m8[D]"),
            "size": rng.integers(0, 5, n_rows) / 2,
        }
    )
    y = X["city"].str[1:].astype(int) % 5 + (X["color"] == "red") * X["size"] + X["count"] / 200
    y += X["day"].dt.year - 2020 + rng.normal(size=n_rows)
    for step, name in enumerate(("city", "color", "day", "size"), 9):
        X.loc[::step, name] = None
    return X, y.to_numpy()


def fit_model(name, X, y):
    labels = np.digitize(y, np.quantile(y, [0.3, 0.6]))
    cls, targets, params = {
        "regressor": (gpuforest.RandomForestRegressor, y, {}),
        "outputs": (gpuforest.ExtraTreesRegressor, np.c_[y, -(y**2)], {"max_depth": 5}),
        "binary": (gpuforest.RandomForestClassifier, labels > 0, {}),
        "classes": (gpuforest.ExtraTreesClassifier, labels, {"min_samples_leaf": 3}),
        "hard": (gpuforest.RandomForestClassifier, labels, {"voting": "hard", "max_depth": 4}),
        "tuned": (gpuforest.TunedForestClassifier, labels > 0, {"n_estimators": 12}),
        "isolation": (gpuforest.IsolationForest, None, {"max_samples": 64}),
    }[name]
    return cls(**PARAMS | params).fit(X, targets)


def predict_copies(model, X, features, grid_values):
    """Return `individual` from one prediction per grid cell."""
    cells = list(itertools.product(*grid_values))
    copies = X.iloc[np.repeat(np.arange(len(X)), len(cells))].reset_index(drop=True)
    for feature, values in zip(features, zip(*cells, strict=True), strict=True):
        copies[feature] = pd.Series(values * len(X), dtype=object)
    if is_classifier(model):
        response = model.predict_proba(copies)[:, len(model.classes_) == 2 :]
    else:
        response = getattr(model, "decision_function", model.predict)(copies)
    by_output = response.reshape(len(copies), -1).T
    return by_output.reshape(-1, len(X), *map(len, grid_values))


@pytest.mark.parametrize("name", ["regressor", "outputs", "binary", "classes", "hard", "tuned"])
@pytest.mark.parametrize(("features", "dtype"), [([1], np.float32), ([2, 0], np.float64)])
@requires_sklearn_grid
def test_partial_dependence_of_array_equals_sklearn(device, name, features, dtype):
    X, y = make_array(dtype)
    model, rows = fit_model(name, X, y), X[:45]
    options = {"kind": "both", "grid_resolution": 35, "sample_weight": np.arange(45) % 4}
    expected = sklearn.inspection.partial_dependence(
        model, rows, features, method="brute", **options
    )
    on_cpu = partial_dependence(model, rows, features, **options)
    result = partial_dependence(model.set_params(device=device), rows, features, **options)
    assert result.keys() == expected.keys()
    for values, expected_values in zip(result.grid_values, expected.grid_values, strict=True):
        assert_array_equal(values, expected_values, strict=True)
    assert_array_equal(result.individual, expected.individual, strict=True)
    assert_allclose(result.average, expected.average, rtol=1e-13, atol=1e-14, strict=True)
    assert_array_equal(result.average, on_cpu.average)


@pytest.mark.parametrize("name", ["regressor", "classes", "isolation"])
@pytest.mark.parametrize(
    "features", [["city"], ["day"], ["count", "color"], ["color", "city"], ["city", "size"]]
)
def test_partial_dependence_of_frame_equals_predictions(device, name, features):
    X, y = make_frame()
    model, rows = fit_model(name, X, y), X[:50].copy()
    rows.loc[[1, 2], "city"] = rows.loc[[2, 3], "color"] = "new"
    result = partial_dependence(
        model.set_params(device=device), rows, features, kind="both", grid_resolution=8
    )
    expected = predict_copies(model.set_params(device="cpu"), rows, features, result.grid_values)
    assert np.ptp(expected.mean(axis=1)) > 0
    assert_array_equal(result.individual, expected, strict=True)
    assert_allclose(result.average, expected.mean(axis=1), atol=1e-13)


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (["b", None, "a", "b"], np.array(["a", "b", np.nan], object)),
        ([3, 1, 2, 1], np.array([1, 2, 3])),
        ([True, False, True, True], np.array([False, True])),
        (["5%", "1%", "5%", "2%"], np.array([1.0, 2.0, 5.0])),
        ([2**60 + 1, 2**60, 2**60, 2**60 + 2], 2**60 + np.arange(3)),
        (["2020-01-02", None, "2020-01-01", None], np.array([18262, 18263, "NaT"], "M8[D]")),
        (np.array([1500, 2, 2, 1], "m8[ms]"), np.array([1, 2, 1500], "m8[ms]")),
        ((2**60 + np.array([2, 0, 0, 1])).astype("M8[ns]"), None),
    ],
)
def test_grid_of_few_values_has_column_values(column, expected):
    X = pd.DataFrame({"a": column})
    model = gpuforest.DecisionTreeRegressor(device="cpu").fit(X, [0, 1, 2, 3])
    result = partial_dependence(model, X, "a")
    [values], expected = result.grid_values, np.unique(column) if expected is None else expected
    assert values.dtype.kind == expected.dtype.kind
    assert pd.Series(values).equals(pd.Series(expected.astype(values.dtype)))
    assert set(result.average[0]) == set(model.predict(X))
    repeated = partial_dependence(model, X, "a", custom_values={"a": values})
    assert_array_equal(repeated.average, result.average)


def test_custom_values_in_any_order_equal_predictions(device):
    X, y = make_frame()
    model = fit_model("regressor", X, y).set_params(device=device)
    custom = {"size": [2, np.nan, -1, 2, 0.7], 3: ["2021-06-01", "2020-02-01"], "count": [1]}
    result = partial_dependence(
        model, X[:9], ["size", "day"], custom_values=custom, kind="individual"
    )
    assert sorted(result) == ["grid_values", "individual"]
    expected = predict_copies(model, X[:9], ["size", "day"], [custom["size"], custom[3]])
    assert_array_equal(result.individual, expected)


@requires_sklearn_grid
def test_grid_arguments_equal_sklearn():
    X, y = make_array(np.float64)
    model = fit_model("binary", X, y)
    options = {"feature_names": list("abcd"), "categorical_features": ["d"]}
    options |= {"percentiles": (0.2, 0.6), "grid_resolution": 4, "response_method": "predict_proba"}
    expected = sklearn.inspection.partial_dependence(model, X[:12], [0, 3], **options)
    result = partial_dependence(model, X[:12], ["a", "d"], **options)
    assert_allclose(result.average, expected.average, strict=True)
    assert result.average.shape == (1, 4, 12)


@pytest.mark.parametrize("signs", [1, -1])
def test_deep_tree_equals_predictions(device, signs):
    values = np.arange(150.0)
    X = pd.DataFrame({"a": signs * values, "constant": 1.0})
    model = gpuforest.DecisionTreeClassifier(device="cpu").fit(X, values % 2)
    assert model.get_depth() > 100
    features = ["a", "constant"]
    result = partial_dependence(
        model.set_params(device=device), X, features, kind="both", grid_resolution=200
    )
    expected = predict_copies(model.set_params(device="cpu"), X, features, result.grid_values)
    assert_array_equal(result.individual, expected)


def test_sparse_rows_equal_dense_rows(device):
    X, y = make_array()
    X[X < 0] = 0
    model = fit_model("regressor", X, y).set_params(device=device)
    sparse, dense = (
        partial_dependence(model, rows, [0, 1], kind="both", grid_resolution=6)
        for rows in (scipy.sparse.csr_array(X[:30]), X[:30])
    )
    assert_array_equal(sparse.individual, dense.individual)


def test_device_rows_equal_host_rows(cuda):
    X, y = make_array()
    model = fit_model("classes", X, y)
    expected = partial_dependence(model, X[:30], [0])
    result = partial_dependence(model.set_params(device="cuda"), cuda.asarray(X[:30]), [0])
    assert_array_equal(result.average, expected.average)


def test_chunks_and_threads_keep_bits_and_report_progress(device, monkeypatch, capsys):
    X, y = make_array()
    model = fit_model("regressor", X, y)
    expected = partial_dependence(model, X, [0], kind="both")
    monkeypatch.setattr(dependence, "MAX_CHUNK_ROWS", 70)
    monkeypatch.setattr("gpuforest.backends.cpu.traverse.MIN_TASK_TRAVERSALS", 1)
    model.set_params(device=device, n_jobs=3, verbose=1)
    result = partial_dependence(model, X, [0], kind="both")
    assert_array_equal(result.average, expected.average)
    assert_array_equal(result.individual, expected.individual)
    assert "300/300" in capsys.readouterr().err


def test_average_stays_within_scratch_budget(monkeypatch):
    X, y = make_array(n_rows=1000)
    model = fit_model("regressor", X, y)
    partial_dependence(model, X[:5], [0])
    monkeypatch.setattr(chunks, "SCRATCH_BYTES", 8 << 20)
    tracemalloc.start()
    try:
        partial_dependence(model, X, [0, 3])  # the individual responses have 80 MB
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 8 << 20


def test_keyboard_interrupt_skips_remaining_rows(monkeypatch):
    X, y = make_array()
    model, calls = fit_model("regressor", X, y), []

    def interrupt(*arguments):
        calls.append(arguments[4][:2])
        raise KeyboardInterrupt

    monkeypatch.setattr("gpuforest.backends.cpu.traverse.MAX_TASK_TRAVERSALS", 1 << 16)
    monkeypatch.setattr("gpuforest.backends.cpu.dependence._predict_blocks", interrupt)
    with pytest.raises(KeyboardInterrupt):
        partial_dependence(model, X, [0, 3])
    [(first_row, stop_row)] = calls
    assert stop_row - first_row < 50


def test_other_estimators_use_their_own_predictions():
    class Doubled(gpuforest.RandomForestRegressor):
        def predict(self, X):
            return 2 * super().predict(X)

    X, y = make_array()
    expected = partial_dependence(fit_model("regressor", X, y), X, [0], grid_resolution=3).average
    pipeline = make_pipeline(
        StandardScaler(with_mean=False, with_std=False), gpuforest.RandomForestRegressor(**PARAMS)
    )
    for model, factor in ((Doubled(**PARAMS), 2), (pipeline, 1)):
        result = partial_dependence(model.fit(X, y), X, [0], grid_resolution=3)
        assert_allclose(result.average, factor * expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"features": [0, 1, 2]}, "one or two"),
        ({"features": None}, "one or two"),
        ({"features": [0, 0]}, "only once"),
        ({"features": "age"}, "not a column"),
        ({"kind": "mean"}, "kind must"),
        ({"method": "recursion"}, "method must"),
        ({"response_method": "predict_proba"}, "response_method must"),
        ({"percentiles": (0.9, 0.1)}, "percentiles must"),
        ({"features": [2], "grid_resolution": 2, "percentiles": (0, 0.01)}, "span no grid"),
        ({"grid_resolution": 1}, "grid_resolution must"),
        ({"feature_names": ["a"]}, "feature_names must"),
        ({"custom_values": {0: []}}, "not empty"),
        ({"custom_values": {0: [1e300]}}, "infinite as float32"),
        ({"custom_values": {9: [1]}}, "custom_values contains 9"),
        ({"sample_weight": [1, 2]}, "sample_weight"),
    ],
)
def test_invalid_argument_raises(options, message):
    X, y = make_array()
    with pytest.raises(ValueError, match=message):
        partial_dependence(fit_model("regressor", X, y), X, **{"features": [0]} | options)


def test_infinity_raises(device):
    X, y = make_array()
    model = fit_model("regressor", X, y).set_params(device=device)
    X[3, 3] = np.inf
    with pytest.raises(ValueError, match="infinity in column 3"):
        partial_dependence(model, X[:9], [0])


def test_estimator_without_response_raises():
    X, y = make_array()
    with pytest.raises(ValueError, match="several outputs"):
        partial_dependence(gpuforest.ExtraTreesClassifier(**PARAMS).fit(X, np.c_[y, -y] > 0), X, 0)
    with pytest.raises(ValueError, match="RandomTreesEmbedding"):
        partial_dependence(gpuforest.RandomTreesEmbedding(**PARAMS).fit(X), X, 0)


def test_oversized_result_raises(monkeypatch):
    X, y = make_array()
    monkeypatch.setattr(dependence, "get_host_memory_bytes", lambda: 10**7)
    with pytest.raises(MemoryError, match="kind='average'"):
        partial_dependence(fit_model("regressor", X, y), X, [0, 3], kind="both")
