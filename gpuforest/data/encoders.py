"""Column encoders: how each column's values become the floats of a `Dataset`."""

from __future__ import annotations

import heapq
import math
import unicodedata
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass
from decimal import MAX_PREC, Context, Decimal
from functools import cached_property
from typing import Any, Literal, get_args

import numpy as np

from gpuforest._runtime.arrays import Array, get_array_module, is_on_device, to_host
from gpuforest.data.columns import Column, to_same_device
from gpuforest.data.dataset import MAX_CATEGORIES, UNKNOWN_CATEGORY
from gpuforest.data.markers import is_missing_marker
from gpuforest.data.scalars import (
    NANOSECONDS,
    Category,
    Duration,
    Scalar,
    Timestamp,
    sort_categories,
    split_seconds,
    to_category,
)
from gpuforest.data.sources import as_floats
from gpuforest.data.text_dates import DATE_ORDERS, MONTH_YEAR_ORDER, parse_time, parse_timestamp
from gpuforest.data.text_numbers import may_omit_symbol, parse_literal, parse_number

MAX_EXACT_INTEGER = 2**53  # float64 represents every integer up to this magnitude
REMEDIES = (
    "Convert the column to a numeric or temporal dtype, or declare it categorical by listing it "
    "in categorical_features at fit."
)

type Unit = Literal["number", "date", "duration"]
_UNIT_OF_TYPE: dict[type, Unit] = {Timestamp: "date", Duration: "duration"}
_UNIT_OF_DTYPE_KIND: dict[str, Unit] = {"M": "date", "m": "duration"}
_COLUMN_TYPE_OF_UNIT = {"number": "numeric", "date": "datetime", "duration": "duration"}
_TEXT_FORMAT_FIELDS = ("decimal_mark", "symbol", "date_order")
_EXAMPLE_COUNT = 5


def get_scalar_unit(scalar: Scalar) -> Unit:
    return _UNIT_OF_TYPE.get(type(scalar), "number")


def get_dtype_unit(dtype: np.dtype) -> Unit:
    return _UNIT_OF_DTYPE_KIND.get(dtype.kind, "number")


def format_examples(scalars: Collection[Any]) -> str:
    """Format a few of `scalars` for a message. The result is independent of their order."""
    examples = heapq.nsmallest(_EXAMPLE_COUNT, (f"{to_category(s)!r:.60}" for s in scalars))
    return f"[{', '.join(examples + ['...'] * (len(scalars) > _EXAMPLE_COUNT))}]"


@dataclass(frozen=True)
class NumericEncoder:
    """An ordered column. Dates are encoded as seconds since 1970, and durations as seconds.

    `origin` is subtracted before rounding. It is 0 unless float64 would merge training values.
    The other fields are the text format inferred during fit; None means undetermined.
    """

    unit: Unit = "number"
    origin: int = 0
    decimal_mark: str | None = None
    symbol: str = ""  # a currency, "%" or a unit of measurement
    date_order: str | None = None
    category_count = 0

    @property
    def column_type(self) -> str:
        return _COLUMN_TYPE_OF_UNIT[self.unit]

    def accepts_typed_value(self, scalar: Any) -> bool:
        """Return whether `scalar`, which is neither text nor missing, is valid in this column."""
        return get_scalar_unit(scalar) == self.unit and may_omit_symbol(scalar, self.symbol)

    def parse_scalar(self, scalar: Scalar) -> Any:
        """Return `scalar` as a value of this unit, or None if it is missing."""
        if scalar is None:
            return None
        value: Scalar = None
        if not isinstance(scalar, str):
            if self.accepts_typed_value(scalar):
                return scalar
            if self.unit == "date":  # a CSV reader parses 20240131 as a number
                value = parse_timestamp(str(to_category(scalar)), None)
        elif self.unit == "number":
            value = parse_number(scalar, self.decimal_mark, self.symbol)
        elif self.unit == "date":
            value = parse_timestamp(scalar, self.date_order)
        else:
            value = parse_time(scalar)
        if value is not None or (isinstance(scalar, str) and is_missing_marker(scalar)):
            return value
        text_format = "".join(f", {key}={value!r}" for key, value in self._text_format.items())
        actual_unit = _UNIT_OF_TYPE.get(type(scalar))
        actual = f"a {actual_unit}" if actual_unit else f"{scalar!r:.60}"
        raise ValueError(
            f"It contained {self.unit}s during fit{text_format}, but now contains {actual}, which "
            f"is invalid or ambiguous in that format. {REMEDIES}"
        )

    def encode_scalar(self, scalar: Scalar) -> float:
        value = scalar
        # Inlines the common case of `parse_scalar`, for the latency of single-row predictions.
        if (
            type(scalar) is str
            or self.symbol
            or _UNIT_OF_TYPE.get(type(scalar), "number") != self.unit
        ):
            value = self.parse_scalar(scalar)
        return math.nan if value is None else self._subtract_origin(value)

    def _subtract_origin(self, value: Any) -> float:
        if self.unit == "number":
            return float(value - self.origin)
        return self._to_seconds(*divmod(value, NANOSECONDS))

    def _to_seconds(self, seconds: Any, nanoseconds: Any) -> Any:
        return (seconds - self.origin) + nanoseconds / NANOSECONDS

    def format_threshold(self, value: float, decimals: int) -> str:
        """Format an encoded `value` as a number, date or duration of the original column."""
        exact = Context(prec=MAX_PREC).add(Decimal(self.origin), Decimal(value))
        if self.unit == "number":
            return f"{exact:.{decimals}f}"
        if self.unit == "duration":
            return f"{exact:.{decimals}f} s"
        return str(to_category(Timestamp(round(round(exact, min(decimals, 9)) * NANOSECONDS))))

    def encode(self, column: Column) -> Array:
        values = column.values
        requires_text = not may_omit_symbol(1, self.symbol)
        if column.scalars is not None or requires_text or get_dtype_unit(values.dtype) != self.unit:
            return _encode_distinct(self, column, np.float64)
        if self.unit != "number":
            return np.where(np.isnat(values), np.nan, self._to_seconds(*split_seconds(values)))
        floats = self._shift_array(to_host(values)) if self.origin else as_floats(values)
        if column.missing is None:
            return floats
        missing = column.missing if is_on_device(floats) else to_host(column.missing)
        return get_array_module(floats).where(missing, floats.dtype.type(np.nan), floats)

    def _shift_array(self, values: np.ndarray) -> np.ndarray:
        if values.dtype.kind not in "iu" or values.itemsize < 8:
            return values.astype(np.float64) - float(self.origin)
        # Subtract 32-bit halves, so that nothing overflows and only the final addition rounds.
        high, low = divmod(self.origin, 2**32)
        return ((values >> 32) - float(high)) * 2.0**32 + ((values & 0xFFFFFFFF) - float(low))

    @property
    def _text_format(self) -> dict[str, str]:
        return {key: value for key in _TEXT_FORMAT_FIELDS if (value := getattr(self, key))}

    def to_record(self) -> dict[str, Any]:
        return {"unit": self.unit, "origin": self.origin} | self._text_format


@dataclass(frozen=True)
class CategoricalEncoder:
    """A categorical column: one code per `common` category, in order, then one for all `rare`.

    Without common categories, as in an ID column, no names are stored and every value has code 0.
    """

    common: tuple[Category, ...]
    rare: tuple[Category, ...] = ()
    column_type = "categorical"

    @property
    def category_count(self) -> int:
        return max(1, len(self.common) + bool(self.rare))

    @property
    def names(self) -> list[list[Category]]:
        names = [[name] for name in self.common] + ([list(self.rare)] if self.rare else [])
        return names or [["(any)"]]

    @property
    def categories(self) -> list[Category]:
        return sort_categories(self.common + self.rare)

    @cached_property
    def _code_by_category(self) -> dict[Any, int]:
        common = {name: code for code, name in enumerate(self.common)}
        return common | dict.fromkeys(self.rare, len(common))

    @cached_property
    def _code_by_normalized(self) -> dict[Hashable, float]:
        return self._index_codes(_normalize_category)

    @cached_property
    def _code_by_number(self) -> dict[Hashable, float]:
        return self._index_codes(lambda name: parse_literal(str(name)))

    def _index_codes(self, get_key: Callable[[Category], Hashable]) -> dict[Hashable, float]:
        """Return the code of each key, or `UNKNOWN_CATEGORY` if several codes have that key."""
        codes: dict[Hashable, float] = {}
        for name, code in self._code_by_category.items():
            key = get_key(name)
            codes[key] = code if codes.get(key, code) == code else UNKNOWN_CATEGORY
        return codes

    def encode_scalar(self, scalar: Scalar) -> float:
        if scalar is None:
            return math.nan
        if isinstance(scalar, float) and math.isinf(scalar):
            raise ValueError("It contains infinity. Use a finite number, or NaN for missing.")
        if not self.common:
            return math.nan if isinstance(scalar, str) and not scalar.strip() else 0
        name = scalar if type(scalar) is str else to_category(scalar)
        code = self._code_by_category.get(name)
        return self._match_inexactly(name) if code is None else code

    def _match_inexactly(self, name: Category) -> float:
        # A CSV reader parses the same field as text or as a number, depending on the other rows.
        if not isinstance(name, str):
            return self._code_by_number.get(name, UNKNOWN_CATEGORY)
        code = self._code_by_category.get(canonicalize_text(name))
        return self.match_normalized(name) if code is None else code

    def match_normalized(self, name: str) -> float:
        """Return the code of text that equals no category exactly, or NaN for a missing marker."""
        code = self._code_by_normalized.get(_normalize_category(name))
        if code is not None:
            return code
        if is_missing_marker(name):
            return math.nan
        return self._code_by_category.get(parse_literal(name), UNKNOWN_CATEGORY)

    def encode(self, column: Column) -> Array:
        return _encode_distinct(self, column, np.float32)

    def to_record(self) -> dict[str, Any]:
        return {"common": list(self.common), "rare": list(self.rare)}

    def __reduce__(self) -> tuple[type[CategoricalEncoder], tuple[Any, ...]]:
        return CategoricalEncoder, (self.common, self.rare)


type ColumnEncoder = NumericEncoder | CategoricalEncoder
DEFAULT_NUMERIC_ENCODER = NumericEncoder()


def canonicalize_text(text: str) -> str:
    """Normalize invisible differences: outer whitespace, Unicode form and no-break spaces."""
    text = text.strip()
    return text if text.isascii() else unicodedata.normalize("NFC", text).replace("\xa0", " ")


def _normalize_category(name: Category) -> Hashable:
    """Return a key that ignores case, outer whitespace, Unicode form and number notation."""
    if not isinstance(name, str):
        return name
    text = unicodedata.normalize("NFKC", name).casefold().strip()
    is_zero_padded = text[:1] == "0" and text[1:2].isdigit()  # "07" and "7" are different codes
    number = None if is_zero_padded else parse_literal(text)
    return text if number is None else number


def _encode_distinct(encoder: ColumnEncoder, column: Column, dtype: type) -> Array:
    indices, distinct = column.factorize()
    encoded: np.ndarray = np.fromiter(map(encoder.encode_scalar, distinct), dtype, len(distinct))
    return to_same_device(indices, encoded)[indices]


def load_encoder(record: Any) -> ColumnEncoder:
    """Invert `to_record`, validating `record`. The keys of the text format are optional."""
    match record:
        case {"unit": unit, "origin": int(origin)} if unit in get_args(Unit.__value__):
            text_format = {key: record[key] for key in _TEXT_FORMAT_FIELDS if key in record}
            encoder = NumericEncoder(unit, origin, **text_format)
            if (
                encoder.decimal_mark in (None, ".", ",")
                and isinstance(encoder.symbol, str)
                and encoder.date_order in (None, *DATE_ORDERS, MONTH_YEAR_ORDER)
            ):
                return encoder
        case {"common": [*common], "rare": [*rare]} if len(common) < MAX_CATEGORIES and all(
            isinstance(name, Category.__value__) for name in common + rare
        ):
            return CategoricalEncoder(tuple(common), tuple(rare))
    raise ValueError(f"Invalid column encoder record: {record!r:.200}.")
