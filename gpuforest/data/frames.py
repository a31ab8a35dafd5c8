"""Data frames, read through narwhals. No frame library is imported here.

pandas and polars have subclasses for the dtypes that narwhals does not support, and for small
batches, where wrapping the frame would take longer than the prediction.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import narwhals as nw
import numpy as np
from narwhals import dependencies

from gpuforest.data.columns import Column, from_array, from_indices, is_long_column
from gpuforest.data.cudf_columns import read_cudf_series
from gpuforest.data.records import RecordSource, is_mapping, is_record_list, open_mapping
from gpuforest.data.sources import (
    FEW_ROWS,
    ArraySource,
    Source,
    SparseSource,
    as_array,
    as_floats,
    check_shape,
    get_float_dtype,
    is_sparse,
    is_wide_integer,
)


def open_source(X: Any) -> Source:
    """Wrap `X` in the `Source` for its type."""
    if isinstance(X, np.ndarray):
        return ArraySource(X)
    if isinstance(X, list | tuple):
        return RecordSource(X) if is_record_list(X) else ArraySource(_convert_rows(X))
    if is_mapping(X):
        return open_mapping(X, _open_column)
    if isinstance(X, getattr(dependencies.get_pandas(), "DataFrame", ())):
        return PandasSource(X)
    if isinstance(X, getattr(dependencies.get_polars(), "DataFrame", ())):
        return PolarsSource(X)
    if is_sparse(X):
        return SparseSource(X)
    pyarrow = dependencies.get_pyarrow()
    if pyarrow and isinstance(X, pyarrow.Table | pyarrow.RecordBatch):
        return FrameSource(pyarrow.table(X), X.column_names)
    if dependencies.is_cudf_dataframe(X):
        return CudfSource(X)
    if hasattr(X, "to_pandas") and hasattr(X, "columns"):
        return PandasSource(X.to_pandas())
    if hasattr(X, "__dask_graph__"):  # as an array, a Dask frame would lose its names and dtypes
        return open_source(X.compute())
    return ArraySource(X)


def _open_column(column: Any) -> Source:
    """Wrap a 1-D sequence, array or series as a source of one column, preserving its dtype."""
    if hasattr(column, "to_frame"):
        return open_source(column.to_frame())
    pyarrow = dependencies.get_pyarrow()
    if pyarrow and isinstance(column, pyarrow.Array | pyarrow.ChunkedArray):
        return open_source(pyarrow.table([column], ["column"]))
    pandas = dependencies.get_pandas()
    if pandas and isinstance(column, pandas.api.extensions.ExtensionArray):
        return open_source(pandas.DataFrame({"column": column}))
    if hasattr(column, "shape"):
        return ArraySource(as_array(column)[:, None])
    if not isinstance(column, Sequence):
        raise ValueError(f"A column of X is a {type(column).__name__}; expected a sequence.")
    return ArraySource(np.fromiter(column, object, len(column))[:, None])


def _convert_rows(rows: Sequence[Any]) -> Any:
    """Convert nested lists, to dtype object if a common dtype would stringify or round numbers."""
    array = as_array(rows)
    may_be_rounded = array.dtype == np.float64 and (np.abs(array) >= 2.0**53).any()
    return np.array(rows, object) if array.dtype.kind in "US" or may_be_rounded else array


# Sets of classes, since a set lookup is much faster than narwhals' dtype comparison.
_INTEGER_TYPES = {nw.Int8, nw.Int16, nw.Int32, nw.Int64, nw.UInt8, nw.UInt16, nw.UInt32, nw.UInt64}
_TEMPORAL_TYPES = {nw.Datetime, nw.Date, nw.Duration}


def _is_numpy_compatible(dtype: Any) -> bool:
    return dtype.is_float() or type(dtype) in _INTEGER_TYPES or type(dtype) is nw.Boolean


def read_series(series: nw.Series[Any]) -> Column:
    dtype = series.dtype
    if type(dtype) is nw.Boolean:
        series, dtype = series.cast(nw.UInt8), nw.UInt8()
    if type(dtype) in _INTEGER_TYPES and series.null_count():
        return Column(series.fill_null(0).to_numpy(), missing=series.is_null().to_numpy())
    if _is_numpy_compatible(dtype) or type(dtype) in _TEMPORAL_TYPES:
        return Column(series.to_numpy())
    if type(dtype) is nw.String:
        return from_indices(*factorize_strings(series))
    is_categorical = type(dtype) in (nw.Categorical, nw.Enum)
    if is_categorical and _contains_strings(series):  # an Arrow dictionary may hold any type
        return from_indices(*factorize_strings(series.cast(nw.String)), is_categorical=True)
    return from_array(np.fromiter(series.to_list(), object, len(series)), is_categorical)


def factorize_strings(series: nw.Series[Any]) -> tuple[np.ndarray, list[str]]:
    """Return indices (-1 for null) and distinct strings. narwhals has no such operation."""
    native = series.to_native()
    if series.implementation.is_pyarrow():
        encoded = native.dictionary_encode().combine_chunks()
        return encoded.indices.fill_null(-1).to_numpy(), encoded.dictionary.to_pylist()
    polars, distinct = dependencies.get_polars(), native.unique().drop_nulls()
    indices = native.cast(polars.Enum(distinct)).to_physical().cast(polars.Int64)
    return indices.fill_null(-1).to_numpy(), distinct.to_list()


def _contains_strings(series: nw.Series[Any]) -> bool:
    return all(isinstance(value, str) for value in series.drop_nulls().head(1).to_list())


class FrameSource(Source):
    """An Arrow table, and the base class for other data frames."""

    def __init__(self, native: Any, names: list[Any]) -> None:
        self.native, self.names, self.shape = native, names, native.shape
        check_shape(native)

    @cached_property
    def _frame(self) -> nw.DataFrame[Any]:
        return nw.from_native(self.native, eager_only=True)

    @cached_property
    def _dtypes(self) -> set[Any]:
        return set(self._frame.schema.dtypes())

    @cached_property
    def _series(self) -> list[Any]:
        return list(self._frame.iter_columns())

    def to_numeric(self) -> Any:
        if not all(map(_is_numpy_compatible, self._dtypes)):
            return None
        frame = self._frame
        if nw.Boolean() in self._dtypes:  # with nulls, booleans would convert to objects
            frame = frame.with_columns(nw.selectors.boolean().cast(nw.UInt8))
        return as_floats(frame.to_numpy())

    def has_long_columns(self) -> bool:
        return is_long_column(self.shape[0])

    def has_wide_integers(self) -> bool:
        return not self._dtypes.isdisjoint((nw.Int64(), nw.UInt64()))

    def get_rows(self) -> Iterable[Sequence[Any]] | None:
        # Python's datetime stops at microseconds.
        return None if any(dtype.is_temporal() for dtype in self._dtypes) else self._frame.rows()

    def get_column(self, index: int) -> Column:
        return read_series(self._series[index])


class PolarsSource(FrameSource):
    def __init__(self, native: Any) -> None:
        super().__init__(native, native.columns)

    def to_numeric_unchecked(self) -> Any:
        polars, dtypes = dependencies.get_polars(), set(self.native.dtypes)
        if all(dtype.is_float() or dtype in (polars.Int64, polars.Int32) for dtype in dtypes):
            return as_floats(self.native.to_numpy())
        return self.to_numeric()

    def get_rows(self) -> Iterable[Sequence[Any]] | None:
        is_temporal = any(dtype.is_temporal() for dtype in set(self.native.dtypes))
        return None if is_temporal else self.native.rows()

    def get_column(self, index: int) -> Column:
        polars, series = dependencies.get_polars(), self.native.to_series(index)
        dtype = series.dtype
        if dtype.is_float():
            return Column(series.to_numpy())
        if dtype == polars.Time:  # as Python objects, times would lose their nanoseconds
            series = series.cast(polars.Duration("ns"))
        return read_series(nw.from_native(series, series_only=True))


class PandasSource(FrameSource):
    def __init__(self, native: Any) -> None:
        super().__init__(native, np.asarray(native.columns).tolist())

    @cached_property
    def _dtypes(self) -> set[Any]:
        return set(self.native.dtypes.tolist())

    @cached_property
    def _series(self) -> list[Any]:
        return [series for _, series in self.native.items()]  # labels may repeat

    def to_numeric(self) -> Any:
        if all(isinstance(dtype, np.dtype) and dtype.kind in "fiub" for dtype in self._dtypes):
            float_dtype = np.result_type(*map(get_float_dtype, self._dtypes))
            return as_floats(self.native.to_numpy(dtype=float_dtype))
        if all(map(_is_zero_filled_sparse, self._dtypes)):
            return SparseSource(self.native.sparse.to_coo()).to_numeric()
        return None

    def to_numeric_unchecked(self) -> Any:
        if self.shape[0] > FEW_ROWS:
            return self.to_numeric()
        values = self.native.to_numpy()  # much faster than reading the dtypes
        return as_floats(values) if values.dtype.kind in "fiub" else None

    def has_long_columns(self) -> bool:
        return super().has_long_columns() and not all(map(_is_zero_filled_sparse, self._dtypes))

    def has_wide_integers(self) -> bool:
        return any(is_wide_integer(getattr(dtype, "subtype", dtype)) for dtype in self._dtypes)

    def get_rows(self) -> Iterable[Sequence[Any]]:
        return self.native.to_numpy(dtype=object)

    def get_column(self, index: int) -> Column:
        pandas, series = dependencies.get_pandas(), self._series[index]
        dtype = series.dtype
        if isinstance(dtype, np.dtype | pandas.SparseDtype):
            return from_array(series.to_numpy())
        if isinstance(dtype, pandas.DatetimeTZDtype) or dtype.kind in "fiub":
            return read_series(nw.from_native(series, series_only=True))
        indices, distinct = series.array.factorize()
        is_dictionary = hasattr(getattr(dtype, "pyarrow_dtype", None), "index_type")
        is_categorical = is_dictionary or isinstance(dtype, pandas.CategoricalDtype)
        return from_indices(indices, distinct.astype(object).tolist(), is_categorical)


class CudfSource(Source):
    """A cuDF frame. Its numbers, text and categories are encoded on the device."""

    def __init__(self, native: Any) -> None:
        self.native, self.names, self.shape = native, list(native.columns), native.shape
        check_shape(native)

    def to_numeric(self) -> None:
        return None  # a conversion of the whole frame would round 64-bit integers

    def get_column(self, index: int) -> Column:
        series = self.native.iloc[:, index]
        return read_cudf_series(series) or _open_column(series.to_arrow()).get_column(0)


def _is_zero_filled_sparse(dtype: Any) -> bool:
    """Return whether `dtype` is numeric and sparse with fill value 0, like a SciPy matrix."""
    if not isinstance(dtype, dependencies.get_pandas().SparseDtype):
        return False
    return dtype.subtype.kind in "fiub" and (dtype.fill_value == 0) in (True,)
