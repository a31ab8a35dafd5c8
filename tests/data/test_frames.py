import datetime as dt
import json
import pickle
from decimal import Decimal

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpuforest.data import Schema, read_training
from gpuforest.data.dataset import MAX_CATEGORIES, UNKNOWN_CATEGORY
from gpuforest.data.pooling import FEW_CATEGORIES

pd = pytest.importorskip("pandas")
nan = np.nan
DAY = 86_400
# Each column's values, and their expected encoding.
COLUMNS = {
    "text": (["b", None, "a"], [1, nan, 0]),
    "digits": (["10", "007", None], [1, 0, nan]),
    "flag": ([True, None, False], [1, nan, 0]),
    "count": ([4, None, -2], [4, nan, -2]),
    "real": ([0.1, None, 2.5], [0.1, nan, 2.5]),
    "money": ([Decimal("1.25"), None, Decimal("3.00")], [1.25, nan, 3]),
    "day": ([dt.date(1970, 1, 3), None, dt.date(1969, 12, 31)], [2 * DAY, nan, -DAY]),
    "timestamp": (
        [dt.datetime(1970, 1, 1, 0, 1), None, dt.datetime(1969, 12, 31, 23, 59, 59, 500_000)],
        [60, nan, -0.5],
    ),
    "iso": (["1970-01-02", None, "1970-01-01T01:00:30+01:00"], [DAY, nan, 30]),
    "duration": ([dt.timedelta(seconds=-1.5), None, dt.timedelta(days=1)], [-1.5, nan, DAY]),
    "clock": ([dt.time(0, 2), None, dt.time(1)], [120, nan, 3600]),
}
VALUES_BY_NAME = {name: data * 4 for name, (data, _) in COLUMNS.items()}
EXPECTED = np.array([floats * 4 for _, floats in COLUMNS.values()]).T


def make_polars_frame(data):
    return pytest.importorskip("polars").DataFrame(data)


def make_arrow_table(data):
    return pytest.importorskip("pyarrow").table(data)


FRAME_FACTORIES = {
    "pandas": pd.DataFrame,
    "objects": lambda data: pd.DataFrame(data, dtype=object),
    "nullable": lambda data: pd.DataFrame(data).convert_dtypes(),
    "arrow-backed": lambda data: make_arrow_table(data).to_pandas(types_mapper=pd.ArrowDtype),
    "arrow": make_arrow_table,
    "polars": make_polars_frame,
}


@pytest.fixture(params=FRAME_FACTORIES)
def make_frame(request):
    return FRAME_FACTORIES[request.param]


def test_mixed_frame_encodes_every_dtype(make_frame):
    dataset, schema = read_training(make_frame(VALUES_BY_NAME))
    assert_array_equal(dataset.values, EXPECTED)
    assert list(dataset.names) == list(COLUMNS)
    assert schema.to_record() == read_training(pd.DataFrame(VALUES_BY_NAME))[1].to_record()
    for rows in slice(None), slice(0, 1), slice(1, 2), slice(2, 3):
        X_test = make_frame({name: data[rows] for name, data in VALUES_BY_NAME.items()})
        assert_array_equal(schema.read(X_test).values, EXPECTED[rows])


@pytest.mark.parametrize("name", COLUMNS)
def test_single_column_frame_encodes_its_dtype(make_frame, name):
    X, expected = make_frame({name: VALUES_BY_NAME[name]}), EXPECTED[:, [list(COLUMNS).index(name)]]
    dataset, schema = read_training(X)
    assert_array_equal(dataset.values, expected)
    assert_array_equal(schema.read(X[:3]).values, expected[:3])


def test_schema_round_trips_through_json_and_pickle():
    X = pd.DataFrame(VALUES_BY_NAME | {"big": np.arange(12) + 2**60, "none": nan})
    dataset, schema = read_training(X, ["count", "flag", "day", "duration"])
    record = json.loads(json.dumps(schema.to_record(), allow_nan=False))
    for copy in Schema.from_record(record), pickle.loads(pickle.dumps(schema)):
        assert copy.to_record() == record
        assert_array_equal(copy.read(X).values, dataset.values)
        assert_array_equal(copy.read(X[:3]).values, dataset.values[:3])
    for corruption in (
        {"n_features": 2},
        {"names": 1},
        {"columns": [{"common": [[]], "rare": []}] * 13},
    ):
        with pytest.raises(ValueError, match="Invalid (schema|column encoder) record"):
            Schema.from_record(record | corruption)


def test_float_frame_is_not_copied():
    values = np.ones((20, 2), np.float32)
    X = pd.DataFrame(values, columns=["a", "b"], copy=False)
    dataset, schema = read_training(X)
    for result in dataset, schema.read(X), schema.read(X[:1]):
        assert np.shares_memory(result.values, values)


@pytest.mark.parametrize("repeats", [1, 9])
@pytest.mark.parametrize("unit", ["s", "ms", "ns"])
def test_read_with_other_time_unit_or_zone_is_equal(unit, repeats):
    times = pd.Series(pd.date_range("2024-03-30", periods=3, tz="UTC").repeat(repeats))
    X = pd.DataFrame(
        {
            "when": times,
            "duration": times - times[0],
            "month": times.dt.tz_localize(None).dt.to_period("M"),
        }
    )
    dataset, schema = read_training(X)
    X_test = X.assign(
        when=times.dt.tz_convert("Asia/Tokyo").dt.as_unit(unit),
        duration=X["duration"].dt.as_unit(unit),
    )
    assert_array_equal(schema.read(X_test).values, dataset.values)
    pl = pytest.importorskip("polars")
    zoned = pl.DataFrame({"when": X["when"].tolist()}).select(
        pl.col("when").dt.convert_time_zone("America/Lima")
    )
    assert_array_equal(read_training(zoned)[0].values[:, 0], dataset.values[:, 0])


@pytest.mark.parametrize("make_frame", [pd.DataFrame, make_polars_frame])
def test_nanoseconds_stay_distinct(make_frame):
    nanoseconds = 1_700_000_000 * 10**9 + np.arange(20)
    times = nanoseconds.astype("M8[ns]")
    for data in nanoseconds, times, times.astype(str), [None, *nanoseconds.tolist()]:
        X = make_frame(
            {"t": pd.array(data) if make_frame is pd.DataFrame and data[0] is None else data}
        )
        dataset, schema = read_training(X)
        assert (np.diff(dataset.values[1:, 0]) > 0).all()
        assert_array_equal(schema.read(X[:4]).values, dataset.values[:4])
    with pytest.warns(UserWarning, match="Column 't'"):
        read_training(make_frame({"t": np.append(times, np.datetime64(0, "ns")), "x": np.ones(21)}))


def test_category_codes_ignore_row_and_category_order():
    data = ["c", "a", "b", "a"] * 3
    dataset, schema = read_training(pd.DataFrame({"x": data}))
    pl = pytest.importorskip("polars")
    for X in (
        pd.DataFrame({"x": pd.Categorical(data, ["z", "c", "b", "a"], ordered=True)}),
        pl.DataFrame({"x": pl.Series(data, dtype=pl.Enum(["b", "z", "c", "a"]))}),
        pl.DataFrame({"x": pl.Series(data, dtype=pl.Categorical)}),
    ):
        assert read_training(X[::-1])[1].to_record() == schema.to_record()
        assert_array_equal(schema.read(X).values, dataset.values)


@pytest.mark.parametrize("repeats", [1, 9])
@pytest.mark.parametrize(
    ("fit_values", "predict_values", "expected"),
    [
        (["1", "2", "x"], [2, 3], [1, UNKNOWN_CATEGORY]),
        (["1", "2", "x"], [2.0, nan], [1, nan]),
        (["07", "x"], ["7", "07"], [UNKNOWN_CATEGORY, 0]),
        (["False", "True", "x"], [True, False], [1, 0]),
        (pd.Categorical([5, 7]), ["7", "x"], [1, UNKNOWN_CATEGORY]),
        ([1, 2], ["3.5", None], [3.5, nan]),
        ([1, 2], pd.Categorical([9, 8]), [9, 8]),
        (["a", "b"], [nan, nan], [nan, nan]),
        (pd.to_datetime(["2020-01-01"]), [nan, nan], [nan, nan]),
        (pd.to_datetime(["2020-01-01"]), ["1970-01-02", None], [DAY, nan]),
        ([nan, nan], ["a", "b"], [nan, nan]),
    ],
)
def test_read_with_other_column_dtype_converts_values(
    fit_values, predict_values, expected, repeats
):
    schema = read_training(pd.DataFrame({"x": fit_values}))[1]
    X_test = pd.concat([pd.DataFrame({"x": predict_values})] * repeats)
    assert_array_equal(schema.read(X_test).values[:, 0], expected * repeats)


@pytest.mark.parametrize("predict_values", [["a"], pd.to_datetime(["2020-01-01"]), [[1]]])
def test_non_numeric_value_error_names_column(predict_values):
    with pytest.raises(ValueError, match="column 'x'"):
        Schema.numeric(1, ["x"]).read(pd.DataFrame({"x": predict_values}))


def test_feature_names_in_only_fit_or_predict_warn():
    X = pd.DataFrame({"a": [1.0], "b": [2.0]})
    with pytest.warns(UserWarning, match="X has feature names, but Model"):
        Schema.numeric(2).read(X, "Model")
    with pytest.warns(UserWarning, match="X does not have valid feature names, but Model"):
        read_training(X)[1].read(X.to_numpy(), "Model")
    assert read_training(X.set_axis([0, 1], axis=1))[1].names is None
    with pytest.raises(ValueError, match="string names"):
        read_training(X.set_axis([0, "b"], axis=1))


def fit_categorical_schema(data, weights=None):
    return read_training(pd.DataFrame({"x": pd.Categorical(data)}), weights=weights)[1]


def test_single_row_categories_have_separate_codes():
    assert fit_categorical_schema(range(FEW_CATEGORIES)).category_counts == [FEW_CATEGORIES]
    schema = fit_categorical_schema([-1] * 50 + list(range(100)))
    assert schema.get_category_names(0) == [[category] for category in range(-1, 100)]
    assert_array_equal(
        schema.read(pd.DataFrame({"x": [-1, 7, 100]})).values.T, [[0, 8, UNKNOWN_CATEGORY]]
    )


def test_id_column_has_one_code_and_stores_no_names():
    schema = fit_categorical_schema(range(1000))
    assert schema.category_counts == [1]
    assert len(pickle.dumps(schema)) < 1000
    assert schema.read(pd.DataFrame({"x": [5000]})).values == [[0]]


def test_categories_over_limit_pool_least_frequent():
    data = np.append(np.arange(MAX_CATEGORIES + 1).repeat(20), np.arange(3, MAX_CATEGORIES + 1))
    schema = fit_categorical_schema(data)
    assert schema.category_counts == [MAX_CATEGORIES - 1]
    assert schema.get_category_names(0)[-1] == [0, 1, 2]


def test_zero_weight_rows_do_not_affect_schema():
    X = pd.DataFrame({"x": ["a", "b", "c"], "n": [1, 2, 2**62 + 1], "m": [nan, nan, 1]})
    assert read_training(X, weights=[1, 2, 0])[1].to_record() == read_training(X[:2])[1].to_record()


def test_reordered_integer_labels_raise():
    X = pd.DataFrame(np.eye(3))
    schema = Schema.from_record(read_training(X)[1].to_record())
    with pytest.raises(ValueError, match="same order.*\n.*\n- 2\n- 1"):
        schema.read(X[[0, 2, 1]])
    assert_array_equal(schema.read(X.to_numpy()).values, X)


def test_dask_frame_keeps_names_and_dtypes():
    X = pd.DataFrame({"x": [1.5, 2.5], "kind": ["1", "2"]})
    lazy = pytest.importorskip("dask.dataframe").from_pandas(X, npartitions=2)
    assert read_training(lazy)[1].to_record() == read_training(X)[1].to_record()
