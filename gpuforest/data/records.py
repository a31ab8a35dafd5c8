"""Input whose columns are matched by key: records (dicts of scalars) and dicts of columns."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NoReturn

import numpy as np

from gpuforest.data.columns import Column, from_array
from gpuforest.data.sources import Source, check_shape, is_sparse

_MAX_LISTED_KEYS = 5
_SCALAR_TYPES = frozenset({str, bytes, int, float, bool, type(None)})


class KeyedSource(Source):
    """A source whose columns have no order until `select_columns` gives them one."""

    names: list[Any]

    def select_columns(self, keys: list[Any]) -> None:
        """Order the columns by the distinct `keys`, or raise if the input has other keys."""
        raise NotImplementedError

    def to_numeric(self) -> None:
        return None


class RecordSource(KeyedSource):
    """One mapping per row. The first one's keys are the default order of the columns."""

    def __init__(self, records: Sequence[Mapping[Any, Any]]) -> None:
        self._records, self.names = records, list(records[0])
        self.shape = len(records), len(self.names)
        self._rows: list[list[Any]] | None = None
        check_shape(self)

    def select_columns(self, keys: list[Any]) -> None:
        self.names, self.shape, self._rows = keys, (len(self._records), len(keys)), None
        self.get_rows()  # reports wrong keys before an error can name a column

    def get_rows(self) -> list[list[Any]]:
        if self._rows is None:
            keys, key_set = self.names, set(self.names)
            for index, record in enumerate(self._records):
                if type(record) is not dict and not isinstance(record, Mapping):
                    raise ValueError(
                        f"X[{index}] is a {type(record).__name__}; expected a dict, as X[0] is."
                    )
                if record.keys() != key_set:
                    _raise_key_error(f"Record {index} of X", record.keys(), keys)
            self._rows = [[record[key] for key in keys] for record in self._records]
        return self._rows

    def get_column(self, index: int) -> Column:
        values = (row[index] for row in self.get_rows())
        return from_array(np.fromiter(values, object, self.shape[0]))

    def to_numeric(self) -> None:
        self.get_rows()  # reports wrong keys before an error can name a column


class ColumnSource(KeyedSource):
    """A mapping from each key to a column, which `open_column` wraps in a one-column source."""

    def __init__(self, columns: Mapping[Any, Any], open_column: Callable[[Any], Source]) -> None:
        self._sources = {}
        for key, column in columns.items():
            if isinstance(column, Mapping) or not _is_column(column) or _get_ndim(column) != 1:
                raise ValueError(
                    f"X[{key!r}] is {column!r:.60}; expected a 1-D column. The values of a dict "
                    "must be all columns, or all scalars for one row."
                )
            self._sources[key] = open_column(column)
        lengths = {source.shape[0]: key for key, source in self._sources.items()}
        if len(lengths) > 1:
            examples = ", ".join(f"{key!r} has {length}" for length, key in lengths.items())
            raise ValueError(f"The columns of X must have equal lengths, but {examples:.200}.")
        self.names, self.shape = list(columns), (next(iter(lengths)), len(columns))
        self.from_device = any(source.from_device for source in self._sources.values())

    def select_columns(self, keys: list[Any]) -> None:
        if self._sources.keys() != set(keys):
            _raise_key_error("X", self._sources.keys(), keys)
        self.names = keys

    def get_column(self, index: int) -> Column:
        return self._sources[self.names[index]].get_column(0)

    def get_rows(self) -> Iterable[Sequence[Any]] | None:
        columns = [self._sources[key].get_rows() for key in self.names]
        if any(rows is None for rows in columns):
            return None
        return zip(*([row[0] for row in rows] for rows in columns if rows is not None), strict=True)

    def use_device(self) -> AbstractContextManager[Any]:
        return max(self._sources.values(), key=lambda source: source.from_device).use_device()


def is_mapping(X: Any) -> bool:
    return type(X) is dict or (isinstance(X, Mapping) and not is_sparse(X))  # DOK is a dict


def is_record_list(X: Any) -> bool:
    return isinstance(X, list | tuple) and len(X) > 0 and is_mapping(X[0])


def open_mapping(X: Mapping[Any, Any], open_column: Callable[[Any], Source]) -> KeyedSource:
    """Wrap a dict of columns, or a dict of scalars as one row."""
    if set(map(type, X.values())) <= _SCALAR_TYPES or not any(map(_is_column, X.values())):
        return RecordSource([X])
    return ColumnSource(X, open_column)


def get_mapping_shape(
    X: Mapping[Any, Any], get_column_shape: Callable[[Any], tuple[float, ...]]
) -> tuple[float, float]:
    """Return the shape of a dict of columns or of scalars, judging by its first value."""
    first = next(iter(X.values()), None)
    if not _is_column(first):
        return 1, len(X)
    return len(first) if isinstance(first, list | tuple) else get_column_shape(first)[0], len(X)


def _is_column(value: Any) -> bool:
    if type(value) in _SCALAR_TYPES or not hasattr(type(value), "__len__"):
        return False
    return not isinstance(value, str | bytes) and _get_ndim(value) > 0


def _get_ndim(value: Any) -> int:
    return len(getattr(value, "shape", (None,)))


def _raise_key_error(subject: str, actual: Collection[Any], expected: list[Any]) -> NoReturn:
    def format_keys(keys: list[Any]) -> str:
        shown = [f"{key!r:.60}" for key in keys[:_MAX_LISTED_KEYS]]
        return f"[{', '.join(shown + ['...'] * (len(keys) > _MAX_LISTED_KEYS))}]"

    expected_set, problems = set(expected), []
    if absent := [key for key in expected if key not in actual]:
        problems.append(f"lacks the keys {format_keys(absent)} (use None for a missing value)")
    if extra := [key for key in actual if key not in expected_set]:
        problems.append(f"has the unexpected keys {format_keys(extra)}")
    raise ValueError(f"{subject} {' and '.join(problems)}.")
