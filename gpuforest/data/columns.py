"""A library-independent representation of one input column."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpuforest._runtime.arrays import Array, get_array_module, is_on_device, to_host
from gpuforest._runtime.transfer import upload
from gpuforest.data.scalars import Scalar, make_type_error, normalize_scalar

MIN_LONG_COLUMN_ROWS = 2**15


@dataclass(frozen=True)
class ColumnStacker:
    """How a GPU backend reads the columns of a frame."""

    stack_columns: Callable[[list[Array]], Array]  # replaces the function of that name
    n_threads: int


@dataclass(frozen=True)
class Column:
    """An array of numbers, dates or durations, or, if `scalars` is set, of indices into it.

    With indices, Python-level work runs once per distinct scalar instead of once per row.
    """

    values: Array
    scalars: list[Scalar] | None = None
    missing: Array | None = None  # a mask for integer values, which have no NaN
    is_categorical: bool = False  # declared by its dtype

    def take(self, rows: Array) -> "Column":
        rows = to_same_device(self.values, rows)
        missing = None if self.missing is None else self.missing[rows]
        return replace(self, values=self.values[rows], missing=missing)

    def factorize(self) -> tuple[Array, list[Scalar]]:
        """Return each row's index into a list of scalars, and that list."""
        if self.scalars is not None:
            return self.values, self.scalars
        xp = get_array_module(self.values)
        distinct, indices = xp.unique(self.values, return_inverse=True)
        scalars = [normalize_scalar(scalar) for scalar in to_host(distinct)]
        if self.missing is None:
            return indices, scalars
        return xp.where(self.missing, len(scalars), indices), [*scalars, None]

    def count_values(self) -> list[tuple[Any, int]]:
        """Return each non-missing scalar that occurs, with its row count."""
        indices, scalars = self.factorize()
        counts = to_host(get_array_module(indices).bincount(indices, minlength=len(scalars)))
        pairs = zip(scalars, counts.tolist(), strict=True)
        return [(scalar, count) for scalar, count in pairs if count and scalar is not None]


def to_same_device(array: Array, other: Array) -> Array:
    """Return `other` on the device of `array`, which is the host or the current GPU."""
    if not is_on_device(array):
        return to_host(other)
    is_colocated = is_on_device(other) and other.device.id == array.device.id
    return other if is_colocated else upload(to_host(other))


def take_to_host(values: Array, rows: np.ndarray) -> np.ndarray:
    """Return `values[rows]` on the host, and download no other row."""
    return to_host(values[to_same_device(values, rows)])


def upload_alongside(array: Array | None, other: Array) -> Array:
    """Return `other`, uploaded if `array` is on the current GPU. Nothing is downloaded."""
    return to_same_device(array, other) if is_on_device(array) else other


def factorize_objects(objects: Sequence[Any]) -> tuple[np.ndarray, list[Any]]:
    """Return each object's index into the list of distinct objects, and that unsorted list."""
    index: defaultdict[Any, int] = defaultdict(itertools.count().__next__)
    try:
        return np.fromiter(map(index.__getitem__, objects), np.intp, len(objects)), list(index)
    except TypeError:
        raise make_type_error(next((o for o in objects if type(o).__hash__ is None), ())) from None


def from_indices(indices: Array, scalars: Sequence[Any], is_categorical: bool = False) -> Column:
    """Return the column `scalars[indices]`, where index -1 is a missing value."""
    indices = indices.astype(np.intp, copy=False)
    indices = get_array_module(indices).where(indices < 0, len(scalars), indices)
    return Column(indices, [*map(normalize_scalar, scalars), None], is_categorical=is_categorical)


def from_array(values: Array, is_categorical: bool = False) -> Column:
    if values.dtype.kind == "c":
        raise ValueError("Complex data not supported.")
    if values.dtype.kind in "fiubMm":
        return Column(values, is_categorical=is_categorical)
    objects = values.tolist()
    if set(map(type, objects)) == {float}:
        return Column(np.array(objects), is_categorical=is_categorical)
    return from_indices(*factorize_objects(objects), is_categorical)


def is_long_column(row_count: int) -> bool:
    """Return whether a column has enough rows to amortize a transfer of its own."""
    return row_count >= MIN_LONG_COLUMN_ROWS


def get_common_dtype(columns: list[Array]) -> np.dtype:
    return np.result_type(*{column.dtype for column in columns})


def has_subnormals(values: Array) -> bool:
    """Return whether `values` contains float32 subnormals, which CuPy's casts flush to zero."""
    if values.dtype != np.float32:
        return False
    magnitudes = values.view(np.int32) & 0x7FFF_FFFF
    return bool(((magnitudes > 0) & (magnitudes < 1 << 23)).any())  # sync


def stack_columns(columns: list[Array]) -> Array:
    """Return a matrix in which each column is contiguous, on a device if any column is."""
    reference = next(
        (column for column in columns if not isinstance(column, np.ndarray)), columns[0]
    )
    dtype = get_common_dtype(columns)
    stacked = get_array_module(reference).empty((len(columns), len(reference)), dtype)
    for index, column in enumerate(columns):
        if column.dtype != dtype and is_on_device(column) and has_subnormals(column):
            column = to_host(column).astype(dtype)
        stacked[index] = to_same_device(reference, column)
    return stacked.T
