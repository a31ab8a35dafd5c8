import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

from gpuforest.data import Schema, read_labels, read_regression_targets, read_training

LARGE_INTEGERS = [None, *range(2**60, 2**60 + 20)]


def make_frame(labels):
    return pd.DataFrame(np.eye(2)).set_axis(pd.Index(labels), axis=1)


@pytest.mark.parametrize(
    ("fit_labels", "predict_labels", "example"),
    [
        ([2019, 2020], [2020, 2021], "2021"),
        ([2019, 2020], [0, 1], "2019"),
        ([0, 1], [1, 2], "2"),
        ([2019, 2020], ["2020", "2021"], "2021"),
        (["a", "b"], [5, 6], "5"),
        ([("a", 1), ("a", 2)], [("a", 1), ("b", 2)], r"\('b', 2\)"),
        ([("a", 1), ("a", 2)], [("a", 2), ("a", 1)], "same order"),
        ([0.5, 1.5], [0.5, 2.5], "2.5"),
    ],
)
def test_different_column_labels_raise(fit_labels, predict_labels, example):
    record = json.loads(json.dumps(read_training(make_frame(fit_labels))[1].to_record()))
    schema = Schema.from_record(record)
    assert_array_equal(schema.read(make_frame(fit_labels)).values, np.eye(2))
    with pytest.raises(ValueError, match=example):
        schema.read(make_frame(predict_labels))


@pytest.mark.parametrize(
    ("fit_labels", "predict_labels"), [([0, 1], ["a", "b"]), (["a", "b"], [0, 1])]
)
def test_default_labels_against_feature_names_only_warn(fit_labels, predict_labels):
    with pytest.warns(UserWarning, match="feature names"):
        read_training(make_frame(fit_labels))[1].read(make_frame(predict_labels))


@pytest.mark.parametrize("make_table", [pa.table, pa.record_batch])
def test_arrow_int64_with_nulls_is_exact(make_table):
    X = make_table({"id": pa.array(LARGE_INTEGERS, pa.int64())})
    dataset, schema = read_training(X)
    assert_array_equal(np.diff(dataset.values[:, 0]), [np.nan] + [1] * 19)
    assert_array_equal(schema.read(X[:3]).values, dataset.values[:3])


@pytest.mark.parametrize("dtype", [pa.large_string(), pa.string_view(), pa.binary()])
def test_arrow_string_types_are_text(dtype):
    X = pa.table({"x": pa.chunked_array([["b", None], ["a"]]).cast(dtype)})
    assert_array_equal(read_training(X)[0].values[:, 0], [1, np.nan, 0])


def test_list_of_large_integers_and_floats_is_exact():
    values = read_training([[2**60, 0.5], [2**60 + 1, 0.5]])[0].values
    assert_array_equal(values, [[0, 0.5], [1, 0.5]])


def test_arrow_table_is_read_without_pandas():
    script = """
import datetime, sys

class PandasBlocker:
    def find_spec(self, name, path=None, target=None):
        if name == "pandas":
            raise ModuleNotFoundError(name)

sys.meta_path.insert(0, PandasBlocker())
import pyarrow
from gpuforest.data import read_training

days = [datetime.date(1970, 1, 2), None]
X = pyarrow.table({"a": ["x", None], "b": [None, 2], "c": days, "d": [True, None]})
dataset, schema = read_training(X)
print(dataset.values.tolist(), schema.read(X).values.tolist(), sep="\\n")
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.splitlines() == ["[[0.0, nan, 86400.0, 1.0], [nan, 2.0, nan, nan]]"] * 2


@pytest.mark.parametrize("dtype", [float, int, bool])
def test_pandas_sparse_frame_stays_sparse(dtype):
    dense = np.eye(20, 3, dtype=dtype)
    X = pd.DataFrame(dense, columns=list("abc")).astype(pd.SparseDtype(dtype, dtype(0)))
    dataset, schema = read_training(X)
    assert list(schema.names) == list("abc")
    for values in dataset.values, schema.read(X).values:
        assert scipy.sparse.issparse(values)
        assert_array_equal(values.toarray(), dense)
    assert_array_equal(schema.read(X[:1]).values, dense[:1])


def test_pandas_sparse_frame_with_nan_fill_keeps_missing_values():
    X = pd.DataFrame({"a": pd.arrays.SparseArray([np.nan, 0, 2])})
    assert_array_equal(read_training(X)[0].values[:, 0], [np.nan, 0, 2])


def test_arrow_targets_are_read_by_column():
    y = pa.table({"a": [1, 2], "b": [0.5, 1.5]})
    assert_array_equal(read_regression_targets(y, 2), [[1, 0.5], [2, 1.5]])
    assert read_labels(pa.chunked_array([["b", "a"]]), 2)[1][0].tolist() == ["a", "b"]


def make_polars_series(labels, get_dtype=lambda pl: pl.String):
    pl = pytest.importorskip("polars")
    return pl.Series(labels, dtype=get_dtype(pl))


@pytest.mark.parametrize(
    "convert",
    [
        list,
        np.array,
        lambda labels: np.array(labels, "S"),
        lambda labels: pd.Series(labels, name="label"),
        lambda labels: pd.Series(labels, dtype=pd.CategoricalDtype(["rare", "z", "unused", "a"])),
        lambda labels: pd.Series(labels, dtype=pd.ArrowDtype(pa.string())),
        make_polars_series,
        lambda labels: make_polars_series(labels, lambda pl: pl.Categorical),
        lambda labels: make_polars_series(labels, lambda pl: pl.Enum(["z", "unused", "a", "rare"])),
        pa.array,
        lambda labels: pa.chunked_array([labels[:2], labels[2:]]),
    ],
)
def test_text_labels_match_numpy_unique(convert):
    labels = ["z", "a", "a"] * 1000
    labels[1] = "rare"  # not among the sampled labels
    y = convert(labels)
    expected_classes, expected_indices = np.unique(np.asarray(y), return_inverse=True)
    indices, [classes] = read_labels(y, len(labels))
    assert_array_equal(classes, expected_classes, strict=True)
    assert_array_equal(indices, expected_indices[:, None].astype(np.int32), strict=True)
    with pytest.raises(ValueError, match="X has 5 and y has 3000"):
        read_labels(y, 5)


@pytest.mark.parametrize("convert", [pd.Series, pd.Categorical, make_polars_series, pa.array])
def test_text_labels_with_null_raise_value_error(convert):
    with pytest.raises(ValueError, match="contains NaN"):
        read_labels(convert(["a", None, "b"]), 3)
