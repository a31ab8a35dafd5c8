"""A mock of the documented cuDF methods that gpuforest calls, on Arrow arrays.

Device results are real or emulated CuPy arrays. `downloaded_rows` records each copy to the host.
"""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa

from gpuforest._runtime import cuda_runtime

downloaded_rows = []


class Series:
    def __init__(self, values):
        self._array = values if isinstance(values, pa.Array) else pa.array(values)
        self.null_count = self._array.null_count

    def __len__(self):
        return len(self._array)

    def __array__(self, *arguments, **keywords):
        raise TypeError("Implicit conversion to a host NumPy array is not allowed")

    @property
    def dtype(self):
        if pa.types.is_dictionary(self._array.type):
            return pd.CategoricalDtype()
        is_text = pa.types.is_string(self._array.type) or pa.types.is_large_string(self._array.type)
        return np.dtype(object if is_text else self._array.type.to_pandas_dtype())

    @property
    def cat(self):
        codes = Series(self._array.indices.cast(pa.uint8()))
        return SimpleNamespace(codes=codes, categories=Series(self._array.dictionary))

    def astype(self, dtype):
        return Series(self._array.cast(pa.from_numpy_dtype(dtype)))

    def fillna(self, value):
        return Series(self._array.fill_null(value))

    def isna(self):
        return Series(self._array.is_null())

    def factorize(self):
        encoded = self._array.dictionary_encode()
        codes = Series(encoded.indices).astype(np.min_scalar_type(-len(encoded.dictionary)))
        return codes.fillna(-1).to_cupy(), Series(encoded.dictionary)

    def to_cupy(self, dtype=None, copy=False, na_value=None):
        array = self._array if na_value is None else self._array.fill_null(na_value)
        if array.null_count or self.dtype.kind not in "fiub":
            raise ValueError(f"Cannot convert {array.type} with {array.null_count} nulls to CuPy.")
        return cuda_runtime.import_cupy().asarray(array.to_numpy(zero_copy_only=False), dtype)

    def to_arrow(self):
        downloaded_rows.append(len(self))
        return self._array

    def to_pandas(self):
        return self.to_arrow().to_pandas()


class DataFrame:
    def __init__(self, table):
        self._table, self.columns, self.shape = table, pd.Index(table.column_names), table.shape

    def __getitem__(self, name):
        return Series(self._table[name].combine_chunks())

    @property
    def iloc(self):
        return _ColumnIndexer(self)


class _ColumnIndexer:
    def __init__(self, frame):
        self._frame = frame

    def __getitem__(self, key):
        rows, column = key
        assert rows == slice(None)
        return self._frame[self._frame.columns[column]]
