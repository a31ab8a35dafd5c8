"""Lossless, compact array encoding that is much faster than a general-purpose compressor."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gpuforest._runtime.arrays import ceil_div

Store = Callable[[np.ndarray], str]  # adds an archive member and returns its name
Fetch = Callable[[str], np.ndarray]

MAX_REPEATS = 64  # references per deduplicated row; bounds the decoded size of a file
_MIN_PACKED_BYTES = 512  # the overhead of a second member is half of this
_SAMPLE_SIZE = 1024


def pack(array: np.ndarray, store: Store) -> dict[str, Any]:
    """Store `array` downcast, and sparse or deduplicated if that is smaller; return its record."""
    array = np.require(array, array.dtype.newbyteorder("="), "C")
    if array.dtype.kind not in "iuf" or array.itemsize > 8:
        return {"data": store(array)}
    record: dict[str, Any] = {"dtype": array.dtype.name}
    data = _downcast(array)
    if data.nbytes > _MIN_PACKED_BYTES and data.itemsize > 1:
        nonzero = _view_bits(data) != 0
        if np.count_nonzero(nonzero) < data.size / 2:
            record |= {"shape": list(data.shape), "nonzero": store(np.packbits(nonzero))}
            data = _downcast(data[nonzero])
        elif data.dtype.kind == "f" and data.ndim == 2 and data.shape[1] > 1:
            # Fully grown trees repeat the same few rows: the training targets.
            distinct, rows = _deduplicate_rows(data)
            if len(distinct) < len(data) / 2:
                record["rows"], data = store(_downcast(rows)), distinct
    return record | {"data": store(data)}


def unpack(record: dict[str, Any], fetch: Fetch) -> np.ndarray:
    """Decode a record from `pack` into a new, writable array in native byte order."""
    data = fetch(record["data"])
    if "dtype" not in record:
        return data.astype(data.dtype.newbyteorder("="))
    dtype = np.dtype(record["dtype"])
    is_numeric = dtype.kind in "iuf" and dtype.itemsize <= 8 and dtype.isnative
    if not (is_numeric and np.can_cast(data.dtype, dtype)):
        raise ValueError(
            f"Invalid model file: {record['data']} of dtype {data.dtype} cannot be cast to {dtype}."
        )
    data = data.astype(dtype)
    if "rows" in record:
        rows = fetch(record["rows"])
        if rows.size > MAX_REPEATS * len(data):
            raise ValueError(
                f"Invalid model file: {record['rows']} has {rows.size} indices; "
                f"expected at most {MAX_REPEATS * len(data)}."
            )
        return data[rows]
    if "nonzero" in record:
        mask, size = fetch(record["nonzero"]), math.prod(map(int, record["shape"]))
        expected_shape = (ceil_div(size, 8),)
        if mask.shape != expected_shape:
            raise ValueError(
                f"Invalid model file: {record['nonzero']} has shape {mask.shape}; "
                f"expected {expected_shape}."
            )
        dense = np.zeros(size, dtype)
        dense[np.unpackbits(mask, count=size).view(bool)] = data
        return dense.reshape(record["shape"])
    return data


def _view_bits(array: np.ndarray) -> np.ndarray:
    return array.view(f"u{array.itemsize}")


def _downcast(array: np.ndarray) -> np.ndarray:
    """Return `array` in the smallest dtype from which it can be restored bit for bit."""
    for dtype in map(np.dtype, (np.uint8, np.uint16, np.uint32, np.float32)):
        if dtype.itemsize < array.itemsize and np.can_cast(dtype, array.dtype):
            sample_fits = _cast_exactly(array.reshape(-1)[:_SAMPLE_SIZE], dtype) is not None
            if sample_fits and (narrowed := _cast_exactly(array, dtype)) is not None:
                return narrowed
    return array


def _cast_exactly(array: np.ndarray, dtype: np.dtype) -> np.ndarray | None:
    with np.errstate(all="ignore"):
        narrowed = array.astype(dtype)
    return (
        narrowed
        if np.array_equal(_view_bits(narrowed.astype(array.dtype)), _view_bits(array))
        else None
    )


def _deduplicate_rows(array: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct rows and each row's index into them.

    Sorting by a linear projection makes equal rows adjacent.
    """
    with np.errstate(all="ignore"):
        order = np.argsort((array * np.sqrt(np.arange(2, array.shape[1] + 2))).sum(axis=1))
    bits = _view_bits(array)[order]
    is_new = np.concatenate([[True], (bits[1:] != bits[:-1]).any(axis=1)])
    is_new[::MAX_REPEATS] = True
    indices = np.empty(len(array), np.int64)
    indices[order] = np.cumsum(is_new) - 1
    return array[order[is_new]], indices
