"""cuDF series as columns on the device. cuDF is not imported here."""

from typing import Any

import numpy as np

from gpuforest._runtime.arrays import Array
from gpuforest.data.columns import Column, from_indices

_STRING_DTYPE_NAMES = ("object", "str", "string")


def read_cudf_series(series: Any) -> Column | None:
    """Return a column of device arrays, or None unless `series` has numbers, text or categories."""
    if series.dtype.kind in "fiub":
        return _read_numbers(series)
    if (factorized := factorize_cudf_series(series)) is None:
        return None
    indices, distinct = factorized
    is_categorical = series.dtype.name == "category"
    return from_indices(indices, distinct.to_arrow().to_pylist(), is_categorical)


def factorize_cudf_series(series: Any) -> tuple[Array, Any] | None:
    """Return device indices (-1 for null) into a cuDF index, for text or categories; else None."""
    if series.dtype.name == "category":  # the codes are unsigned, and null if missing
        return series.cat.codes.astype(np.int32).fillna(-1).to_cupy(), series.cat.categories
    return series.factorize() if series.dtype.name in _STRING_DTYPE_NAMES else None


def _read_numbers(series: Any) -> Column:
    dtype = getattr(series.dtype, "numpy_dtype", series.dtype)  # of pandas' nullable dtypes
    if not series.null_count:
        return Column(series.to_cupy(dtype=dtype))
    if dtype.kind == "f":
        return Column(series.to_cupy(dtype=dtype, na_value=np.nan))
    values = series.fillna(dtype.type(0).item()).to_cupy(dtype=dtype)
    return Column(values, missing=series.isna().to_cupy())
