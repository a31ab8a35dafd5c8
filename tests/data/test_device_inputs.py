"""cuDF frames and device targets give the model of their host copies, and are not downloaded."""

import sys

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

import gpuforest as gf
from gpuforest._runtime.arrays import to_host
from gpuforest.data import read_labels, read_regression_targets, read_training
from gpuforest.data.device_targets import DeviceTargets
from gpuforest.model.forest import DEVICE_ARRAYS
from tests.data import mock_cudf
from tests.training.test_costs import measure_fit


@pytest.fixture
def cudf(cuda, monkeypatch):
    monkeypatch.setitem(sys.modules, "cudf", mock_cudf)
    monkeypatch.setattr(mock_cudf, "downloaded_rows", [])
    return mock_cudf


def make_table(row_count):
    rng = np.random.default_rng(0)
    colors, mask = rng.choice(["red", "green", "blue"], row_count), rng.random(row_count) < 0.1
    return pa.table(
        {
            "price": pa.array(rng.normal(size=row_count), mask=mask),
            "ratio": rng.normal(size=row_count).astype(np.float32),
            "count": pa.array(rng.integers(9, size=row_count), mask=mask),
            "flag": pa.array(rng.random(row_count) < 0.5, mask=mask),
            "empty": pa.nulls(row_count, pa.float64()),
            "color": pa.array(colors, mask=mask),
            "shade": pa.array(colors[::-1], mask=mask).dictionary_encode(),
            "amount": rng.choice(["$1.50", "$20.25"], row_count),
        }
    )


def assert_same_forest(actual, expected):
    for name in DEVICE_ARRAYS:
        assert_array_equal(getattr(actual.forest_.to_host(), name), getattr(expected.forest_, name))


@pytest.mark.parametrize("categorical_features", [None, ["count", "flag"]])
@pytest.mark.parametrize("weights", [None, np.arange(60) % 3])
def test_cudf_frame_is_encoded_as_arrow_table(cudf, categorical_features, weights):
    table = make_table(60)
    for name, values in {
        "id": pa.array(2**60 + np.arange(60), mask=np.arange(60) == 7),
        "subnormal": pa.array(np.arange(60, dtype=np.int32).view(np.float32)),
        "time": pa.array(np.arange(60).astype("M8[s]")),
    }.items():
        table = table.append_column(name, values)
    expected, expected_schema = read_training(table, categorical_features, weights)
    dataset, schema = read_training(cudf.DataFrame(table), categorical_features, weights)
    assert schema.to_record() == expected_schema.to_record()
    for actual in dataset, schema.read(cudf.DataFrame(table)):
        assert_array_equal(actual.values.get(), expected.values, strict=True)


@pytest.mark.parametrize("fit_device", ["cpu", "cuda"])
def test_cudf_frame_and_labels_match_host_model(cudf, fit_device):
    table = make_table(100)
    X, y = cudf.DataFrame(table), table["color"].combine_chunks().fill_null("none")
    model, expected = (
        gf.RandomForestClassifier(2, max_depth=3, random_state=0, device=device).fit(*data)
        for device, data in [(fit_device, (X, cudf.Series(y))), ("cpu", (table, y))]
    )
    assert_same_forest(model, expected)
    assert_array_equal(model.predict(X), expected.predict(table), strict=True)
    assert_array_equal(model.shap_values(X), expected.shap_values(table), strict=True)


def test_cudf_fit_and_predict_download_no_rows(emulated, cudf):
    table = make_table(4000)
    X, y = cudf.DataFrame(table), cudf.Series(table["color"].combine_chunks().fill_null("none"))
    model = gf.RandomForestClassifier(1, max_depth=1)
    assert measure_fit(emulated, model, X, y).bytes_downloaded < 2000
    emulated.counters.reset()
    model.predict(X)
    assert emulated.counters.bytes_downloaded < 4 * 4000 + 200  # the class indices
    assert max(cudf.downloaded_rows) == 4  # the distinct labels


@pytest.mark.parametrize(
    "estimator_class",
    [gf.RandomForestClassifier, gf.RandomForestRegressor, gf.DecisionTreeRegressor],
)
def test_fit_device_targets_are_not_transferred(emulated, cuda, estimator_class):
    X = np.random.default_rng(0).normal(size=(4000, 2)).astype(np.float32)
    model = estimator_class(max_depth=1)
    model.set_params(**{"n_estimators": 1} if hasattr(model, "n_estimators") else {})
    cost = measure_fit(emulated, model, cuda.asarray(X), cuda.asarray((X[:, 0] > 0) * 7.0))
    assert cost.bytes_uploaded + cost.bytes_downloaded < 500


@pytest.mark.parametrize(
    ("estimator_class", "params"),
    [
        (gf.RandomForestClassifier, {"oob_score": True, "max_samples": 20, "n_estimators": 8}),
        (gf.RandomForestClassifier, {"class_weight": "balanced", "n_estimators": 2}),
        (gf.RandomForestRegressor, {"keep_targets": True, "n_estimators": 2}),
        (gf.ExtraTreesRegressor, {"criterion": "poisson", "n_estimators": 2}),
    ],
)
def test_fit_device_targets_and_weights_match_host(cuda, estimator_class, params):
    rng = np.random.default_rng(0)
    X = rng.integers(4, size=(80, 2)).astype(np.float32)  # equal rows have tied targets
    y, weights = 2 * rng.integers(3, size=(80, 2)), rng.integers(3, size=80)
    model, expected = (
        estimator_class(categorical_features=[0], random_state=0, device=device, **params).fit(
            X, convert(y), convert(weights)
        )
        for device, convert in [("cuda", cuda.asarray), ("cpu", np.asarray)]
    )
    assert_same_forest(model, expected)
    assert model._state.sampling.fingerprint == expected._state.sampling.fingerprint
    if hasattr(model, "predict_quantiles"):
        assert_array_equal(model.predict_quantiles(X, 0.3), expected.predict_quantiles(X, 0.3))
    else:
        assert model.score(X, y) == expected.score(X, y)


@pytest.mark.parametrize("read", [read_labels, read_regression_targets])
@pytest.mark.parametrize(
    "y",
    [
        np.array([True, False, True]),
        np.array([-128, 127, 0], np.int8),
        np.array([2**64 - 1, 2**64 - 2, 2**64 - 1], np.uint64),
        np.array([0, 2**40, 1]),
        np.array([[3.0, 1], [-1, 1], [3, 0]], np.float32),
        np.array([0, 1e-40, 1], np.float32),
        np.array([0, 0.5, 1]),
        np.array([0, np.nan, 1]),
        np.array([0, np.inf, 1]),
        np.array([0, 1e200, 1]),
        np.array([0, 1j, 1]),
        np.array([0, 1]),
        np.zeros((3, 0)),
        np.zeros((3, 1, 1)),
    ],
)
def test_device_targets_match_host_result_or_error(cuda, read, y):
    def read_or_get_error(y):
        try:
            result = read(y, 3)
        except ValueError as error:
            return [np.array(str(error))]
        return [to_host(result[0]), *result[1]] if read is read_labels else [to_host(result)]

    actual, expected = read_or_get_error(DeviceTargets(cuda.asarray(y), 0)), read_or_get_error(y)
    for actual_array, expected_array in zip(actual, expected, strict=True):
        assert_array_equal(actual_array, expected_array, strict=True)
