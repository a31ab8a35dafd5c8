"""`Schema`: the column names and encoders inferred during fit, applied to later input."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from gpuforest._runtime.arrays import Array
from gpuforest._runtime.warning import warn_caller
from gpuforest.data import names as naming
from gpuforest.data.columns import Column, ColumnStacker, stack_columns
from gpuforest.data.dataset import UNKNOWN_CATEGORY, Dataset
from gpuforest.data.encoders import (
    DEFAULT_NUMERIC_ENCODER,
    CategoricalEncoder,
    ColumnEncoder,
    format_examples,
    load_encoder,
)
from gpuforest.data.frames import open_source
from gpuforest.data.records import KeyedSource
from gpuforest.data.scalars import Category, normalize_scalar
from gpuforest.data.sources import (
    FEW_ROWS,
    FLOAT32,
    FLOAT64,
    MAX_DIMENSION,
    Source,
    prefetch_columns,
)

# Warn if this many values match none of so few categories: the coding has probably changed.
_MIN_UNMATCHED_ROWS = 20
_MAX_CHECKED_CATEGORIES = 32
_NUMBER_TYPES = frozenset({float, int, bool})  # the default encoder leaves these unchanged


@dataclass(frozen=True, eq=False)
class Schema:
    n_features: int
    names: np.ndarray | None = None  # of Python strings
    # None if every encoder is `DEFAULT_NUMERIC_ENCODER`.
    column_encoders: tuple[ColumnEncoder, ...] | None = None
    # Columns with only missing values during fit. No tree reads them, and their types are unknown.
    all_missing_columns: tuple[int, ...] = ()
    # A frame's non-string labels, which are not feature names but must match at predict.
    non_string_labels: list[int] | list[str] | None = None

    @classmethod
    def numeric(cls, n_features: int, names: Sequence[str] | np.ndarray | None = None) -> Schema:
        return cls(n_features, None if names is None else np.array(names, object))

    @cached_property
    def category_counts(self) -> np.ndarray | None:
        counts = np.array([encoder.category_count for encoder in self._encoders], np.int32)
        return counts if counts.any() else None

    def get_category_names(self, column: int) -> list[list[Category]]:
        """Return the categories of each code of a categorical column."""
        encoder = self.column_encoders[column] if self.column_encoders else None
        return encoder.names if isinstance(encoder, CategoricalEncoder) else []

    @property
    def _encoders(self) -> tuple[ColumnEncoder, ...]:
        return self.column_encoders or (DEFAULT_NUMERIC_ENCODER,) * self.n_features

    def _get_encoders_by_column(self) -> dict[Any, ColumnEncoder]:
        names = None if self._has_duplicate_labels else self._name_list
        return dict(zip(names or range(self.n_features), self._encoders, strict=True))

    def get_column_types(self) -> dict[str | int, str]:
        """Return each column's type, by feature name, or by index without unique names."""
        return {key: encoder.column_type for key, encoder in self._get_encoders_by_column().items()}

    def get_categories(self) -> dict[str | int, list[Category]]:
        """Return each categorical column's sorted categories, keyed as in `get_column_types`."""
        return {
            key: encoder.categories
            for key, encoder in self._get_encoders_by_column().items()
            if isinstance(encoder, CategoricalEncoder)
        }

    @cached_property
    def _name_list(self) -> list[str] | None:
        return None if self.names is None else self.names.tolist()

    def read(
        self, X: Any, estimator_name: str = "the model", stack: ColumnStacker | None = None
    ) -> Dataset:
        """Validate `X` against this schema and return it encoded. `stack` may upload columns."""
        if (
            type(X) is np.ndarray
            and self.column_encoders is None
            and self.names is None
            and X.shape[1:] == (self.n_features,)
            and (X.dtype is FLOAT32 or X.dtype is FLOAT64)
            and X.flags.aligned
            and 0 < len(X) <= MAX_DIMENSION
        ):
            return Dataset(X)
        source = self.open_source(X, estimator_name)
        with source.use_device():
            return Dataset(
                self._encode_source(source, stack),
                self.category_counts,
                self.names,
                source.from_device,
            )

    def open_source(self, X: Any, estimator_name: str = "the model") -> Source:
        """Return `X` as a source of this schema's columns, in their order, or raise."""
        source = open_source(X)
        if isinstance(source, KeyedSource):
            source.select_columns(self._get_keys(source.names, estimator_name))
        elif source.names != (self._name_list or self.non_string_labels):
            naming.check_labels(
                self._name_list, self.non_string_labels, source.names, estimator_name
            )
        if source.shape[1] != self.n_features:
            raise ValueError(
                f"X has {source.shape[1]} features, but {estimator_name} is expecting "
                f"{self.n_features} features as input."
            )
        return source

    def _get_keys(self, input_keys: list[Any], estimator_name: str) -> list[Any]:
        """Return the dict key of each column: its name, its label, or else its index."""
        if self._has_duplicate_labels:
            raise ValueError(
                f"{estimator_name} was fitted with duplicate column names, which the keys of a "
                "dict cannot match. Pass a data frame."
            )
        if self._name_list:
            return self._name_list
        if any(isinstance(key, str) for key in input_keys):
            raise ValueError(
                f"X has string keys, but {estimator_name} was fitted without feature names. Pass "
                "an array, or fit on named columns."
            )
        labels: list[Any] = self.non_string_labels or list(range(self.n_features))
        input_labels = naming.get_non_string_labels(input_keys) or ()
        key_by_label = dict(zip(input_labels, input_keys, strict=True))
        return [key_by_label.get(label, label) for label in labels]

    @cached_property
    def _has_duplicate_labels(self) -> bool:
        labels = self._name_list or self.non_string_labels or ()
        return len(set(labels)) < len(labels)

    @cached_property
    def _is_default_encoder(self) -> list[bool]:
        return [encoder == DEFAULT_NUMERIC_ENCODER for encoder in self._encoders]

    def _encode_row(self, row: Sequence[Any]) -> list[float]:
        columns = zip(row, self._encoders, self._is_default_encoder, strict=True)
        return [
            scalar
            if is_default and type(scalar) in _NUMBER_TYPES
            else encoder.encode_scalar(scalar if type(scalar) is str else normalize_scalar(scalar))
            for scalar, encoder, is_default in columns
        ]

    def _encode_source(self, source: Source, stack: ColumnStacker | None) -> Array:
        reads_columns = self.column_encoders is not None or (stack and source.has_long_columns())
        if not reads_columns and (values := source.to_numeric_unchecked()) is not None:
            return values
        encoders = self._encoders
        if source.shape[0] <= FEW_ROWS and (rows := source.get_rows()) is not None:
            try:
                return np.array(list(map(self._encode_row, rows)), np.float64)
            except (ValueError, OverflowError):
                pass  # raised again below, where the column is known
        columns, get_column = [], prefetch_columns(source, stack)
        for index, encoder in enumerate(encoders):
            with naming.name_column_in_errors(source.names or self._name_list, index):
                try:
                    column = get_column(index)
                    columns.append(encoder.encode(column))
                except ValueError:
                    if index not in self.all_missing_columns:
                        raise
                    columns.append(np.full(source.shape[0], np.nan, np.float32))
                    continue
            if isinstance(encoder, CategoricalEncoder) and _is_unmatched(encoder, columns[-1]):
                _warn_unmatched(source.names or self._name_list, index, encoder, column)
        return stack.stack_columns(columns) if stack else stack_columns(columns)

    def to_record(self) -> dict[str, Any]:
        encoders = self.column_encoders
        return {
            "n_features": self.n_features,
            "names": self._name_list,
            "columns": encoders and [encoder.to_record() for encoder in encoders],
            "blank": list(self.all_missing_columns),
            "numbering": self.non_string_labels,
        }

    @classmethod
    def from_record(cls, record: Any) -> Schema:
        match record:
            case {
                "n_features": int(n_features),
                "names": None | [*_] as names,
                "columns": None | [*_] as columns,
                "blank": [*all_missing],
            } if (
                0 < n_features <= MAX_DIMENSION
                and (
                    names is None
                    or (len(names) == n_features and all(type(s) is str for s in names))
                )
                and (columns is None or len(columns) == n_features)
                and _are_valid_labels(record.get("numbering"), n_features)
            ):
                encoders = None if columns is None else tuple(map(load_encoder, columns))
                labels = record.get("numbering")
                return cls(
                    n_features,
                    cls.numeric(n_features, names).names,
                    encoders,
                    tuple(all_missing),
                    labels,
                )
        raise ValueError(f"Invalid schema record: {record!r:.200}.")


def _are_valid_labels(labels: Any, n_features: int) -> bool:
    if not isinstance(labels, list):
        return labels is None
    return len(labels) == n_features and set(map(type, labels)) in ({int}, {str})


def _is_unmatched(encoder: CategoricalEncoder, codes: Array) -> bool:
    if len(codes) < _MIN_UNMATCHED_ROWS or encoder.rare or not encoder.common:
        return False
    if encoder.category_count > _MAX_CHECKED_CATEGORIES:
        return False
    unknown_count = int((codes == UNKNOWN_CATEGORY).sum())  # sync
    return unknown_count >= _MIN_UNMATCHED_ROWS and unknown_count == int((codes == codes).sum())


def _warn_unmatched(
    names: list[Any] | None, index: int, encoder: CategoricalEncoder, column: Column
) -> None:
    examples = format_examples([scalar for scalar, _ in column.count_values()])
    warn_caller(
        f"Column {naming.format_column(names, index)} of X contains {examples}, and none matches "
        f"its fitted categories {format_examples(encoder.common)}. All are treated as unknown."
    )
