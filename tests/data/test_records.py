"""Lists of dicts, dicts of columns and single dicts as X."""

import datetime as dt
from collections import defaultdict

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal, assert_equal

import gpuforest
from gpuforest.backends.device_selection import is_small_traversal
from gpuforest.data import read_training
from tests.estimators.common import (
    ESTIMATORS,
    PREDICTION_METHODS,
    assert_same_forest,
    make_estimator,
)

ROW_COUNT = 24
COLUMNS = {
    "amount": [None if index % 5 == 0 else index * 1.5 for index in range(ROW_COUNT)],
    "id": [2**60 + index for index in range(ROW_COUNT)],
    "color": ["red", "green", None] * (ROW_COUNT // 3),
    "day": [dt.datetime(2024, 1, 1 + index) for index in range(ROW_COUNT)],
    "rate": [f"{index % 7}%" for index in range(ROW_COUNT)],
    "is_new": [True, False] * (ROW_COUNT // 2),
}
FRAME, y = pd.DataFrame(COLUMNS), np.arange(ROW_COUNT) % 3


def make_records(row_count=ROW_COUNT):
    """Return records whose keys alternate between two orders."""
    orders = list(COLUMNS)[::-1], sorted(COLUMNS)
    return [{name: COLUMNS[name][row] for name in orders[row % 2]} for row in range(row_count)]


def to_dense(result):
    if isinstance(result, tuple):
        return tuple(map(to_dense, result))
    return result.toarray() if scipy.sparse.issparse(result) else result


@pytest.fixture(scope="module")
def model():
    return make_estimator(gpuforest.RandomForestRegressor).fit(FRAME, y)


@pytest.mark.parametrize("row_count", [1, 3, ROW_COUNT])
@pytest.mark.parametrize(
    "make_column", [list, tuple, np.array, pd.Series, pd.array, pl.Series, pa.array]
)
def test_dict_of_columns_in_any_order_is_encoded_as_frame(make_column, row_count):
    dataset, schema = read_training(FRAME)
    X = {name: make_column(COLUMNS[name][:row_count]) for name in reversed(COLUMNS)}
    assert_array_equal(schema.read(X).values, dataset.values[:row_count])


@pytest.mark.parametrize("estimator_class", ESTIMATORS)
def test_every_method_with_records_matches_frame(estimator_class):
    model, records = make_estimator(estimator_class).fit(FRAME, y), make_records()
    arguments = dict.fromkeys(PREDICTION_METHODS, ()) | {
        "predict_quantiles": ([0.5],),
        "nearest": (records,),
    }
    for name in arguments.keys() & dir(model):
        method = getattr(model, name)
        for X, row_count in (records, ROW_COUNT), (records[:2], 2), (records[0], 1):
            expected = method(FRAME[:row_count], *arguments[name])
            assert_equal(to_dense(method(X, *arguments[name])), to_dense(expected), name)


def test_fit_on_records_or_columns_matches_frame(model):
    for X in COLUMNS, FRAME.to_dict("records"):
        actual = make_estimator(gpuforest.RandomForestRegressor).fit(X, y)
        assert_same_forest(actual, model)
        assert actual.column_types_ == model.column_types_


def test_record_of_numpy_and_pandas_scalars_is_one_row(model):
    record = FRAME.iloc[1].to_dict() | {"amount": np.float32(1.5), "color": np.str_("green")}
    assert_array_equal(model.predict(record), model.predict(FRAME[1:2]))


def test_dict_with_device_columns_gives_device_result(cuda):
    X = pd.DataFrame({"a": np.arange(12.0), "b": ["u", "v"] * 6})
    model = gpuforest.DecisionTreeRegressor(device="cuda").fit(X, np.arange(12))
    result = model.predict({"b": list(X["b"]), "a": cuda.asarray(X["a"].to_numpy())})
    assert_array_equal(result.get(), np.arange(12))


@pytest.mark.parametrize("labels", [None, [7, 3], [("a", 1), ("a", 2)]])
def test_model_without_names_matches_keys_to_labels(labels):
    X = np.array([[0.0, 5.0], [1.0, 6.0]])
    schema = read_training(X if labels is None else pd.DataFrame(X, columns=labels))[1]
    first, second = labels or (0, 1)
    assert_array_equal(schema.read({second: 6.0, first: 1.0}).values, X[1:])
    with pytest.raises(ValueError, match="string keys.*without feature names"):
        schema.read({"a": 1.0, "b": 6.0})


RECORD = make_records(1)[0]
INCOMPLETE = {name: value for name, value in RECORD.items() if name != "day"}


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (INCOMPLETE, r"Record 0 of X lacks the keys \['day'\]"),
        (defaultdict(int, INCOMPLETE), r"lacks the keys \['day'\]"),
        ([RECORD] * 20 + [INCOMPLETE | {"dya": 1}], r"^Record 20.*\['day'\].*unexpected.*'dya'"),
        (COLUMNS | {"label": y}, r"X has the unexpected keys \['label'\]"),
        ([RECORD, [1, 2]], r"X\[1\] is a list"),
        (COLUMNS | {"id": 3}, r"X\['id'\] is 3; expected a 1-D column"),
        (COLUMNS | {"id": np.zeros((ROW_COUNT, 2))}, "expected a 1-D column"),
        (FRAME.to_dict(), "expected a 1-D column"),
        (COLUMNS | {"id": set(range(ROW_COUNT))}, "is a set; expected a sequence"),
        (COLUMNS | {"id": [1]}, "equal lengths.*'id' has 1"),
        ([RECORD | {"amount": [1]}], "column 'amount'.*not 'list'"),
        (RECORD | {"amount": "abc"}, "column 'amount'.*'abc'"),
        (RECORD | {"amount": np.inf}, "infinity in column 'amount'"),
        ({}, "0 feature"),
        (dict.fromkeys(COLUMNS, ()), "0 sample"),
    ],
)
def test_invalid_keyed_input_raises_value_error(model, X, message):
    with pytest.raises(ValueError, match=message):
        model.predict(X)


def test_record_for_duplicate_column_names_raises():
    schema = read_training(pd.DataFrame([[1, 2]], columns=["a", "a"]))[1]
    with pytest.raises(ValueError, match="duplicate column names"):
        schema.read({"a": 1})


def test_few_records_count_as_small_traversal(model):
    for X in RECORD, [RECORD], COLUMNS, dict(FRAME):
        assert is_small_traversal(X, model.forest_)
    for X in [RECORD] * 10_000, {"a": np.zeros(10_000)}:
        assert not is_small_traversal(X, model.forest_)


def test_contribution_plot_of_record_labels_values_by_name(model):
    axes = pytest.importorskip("matplotlib.figure").Figure().subplots()
    gpuforest.plot.contributions(model, RECORD, ax=axes)
    labels = {label.get_text() for label in axes.get_yticklabels()}
    assert {"color = red", "amount is missing", "day = 2024-01-01"} <= labels


@pytest.mark.parametrize("max_depth", [2, None])
def test_single_records_with_unknown_categories_match_batch(max_depth):
    model = gpuforest.RandomForestRegressor(19, max_depth=max_depth, random_state=0).fit(FRAME, y)
    records = [*make_records(), RECORD | {"color": "blue"}]
    for method in model.predict, model.apply:
        assert_array_equal([method(record)[0] for record in records], method(records))
