"""Scalars of any library, normalized to a few Python types."""

import datetime
from collections.abc import Iterable
from decimal import Decimal
from numbers import Complex, Real
from typing import Any

import numpy as np

NANOSECONDS = 10**9
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
_NAIVE_EPOCH = datetime.datetime(1970, 1, 1)
_MICROSECOND = datetime.timedelta(microseconds=1)


class Timestamp(int):
    """Nanoseconds since 1970-01-01 UTC."""


class Duration(int):
    """A duration in nanoseconds."""


type Scalar = None | str | bool | int | float | Timestamp | Duration  # None is missing
type Category = str | bool | int | float


class InputTypeError(TypeError, ValueError):
    """scikit-learn's checks expect a TypeError here, and all other bad input is a ValueError."""


def normalize_scalar(scalar: Any) -> Scalar:
    """Convert a Python, NumPy or pandas scalar to a `Scalar`, with None for a missing value."""
    if scalar is None or type(scalar) in (str, int, bool, Timestamp, Duration):
        return scalar
    if isinstance(scalar, float):
        return float(scalar) if scalar == scalar else None
    if isinstance(scalar, np.datetime64 | np.timedelta64):
        if np.isnat(scalar):
            return None
        seconds, nanoseconds = split_seconds(scalar)
        scalar_type = Timestamp if isinstance(scalar, np.datetime64) else Duration
        return scalar_type(int(seconds) * NANOSECONDS + int(nanoseconds))
    if isinstance(scalar, np.generic) and not isinstance(scalar, np.inexact):
        return normalize_scalar(scalar.item())
    if isinstance(scalar, int):
        return int(scalar)
    if isinstance(scalar, Real | Decimal):
        number = float(scalar)
        is_rounded_integer = number.is_integer() and number != scalar
        return int(scalar) if is_rounded_integer else normalize_scalar(number)  # type: ignore[arg-type]
    if isinstance(scalar, Complex):
        raise ValueError("Complex data not supported.")
    if type(scalar).__hash__ is None:
        raise make_type_error(scalar)
    if (scalar != scalar) is not False:  # pandas' NA and NaT
        return None
    if isinstance(scalar, datetime.date | datetime.time | datetime.timedelta):
        return _normalize_time(scalar)
    if hasattr(scalar, "to_timestamp"):  # pandas' periods
        return normalize_scalar(scalar.to_timestamp())
    return scalar.decode(errors="backslashreplace") if isinstance(scalar, bytes) else str(scalar)


def make_type_error(scalar: Any) -> InputTypeError:
    return InputTypeError(
        "Each element of the argument must be a string, a number, a date or missing, not "
        f"{type(scalar).__name__!r}."
    )


def _normalize_time(scalar: datetime.date | datetime.time | datetime.timedelta) -> Scalar:
    if hasattr(scalar, "to_numpy"):  # pandas' subclasses, which have nanosecond resolution
        return normalize_scalar(scalar.to_numpy())
    if isinstance(scalar, datetime.timedelta):
        return Duration(scalar // _MICROSECOND * 1000)
    if isinstance(scalar, datetime.time):
        if scalar.tzinfo is not None and scalar.utcoffset() is None:
            raise ValueError(
                f"The time {scalar} has the zone {scalar.tzinfo}, whose UTC offset depends on the "
                "date. Use a datetime or a fixed offset."
            )
        return Duration(to_timestamp(datetime.datetime.combine(_EPOCH, scalar)))
    if not isinstance(scalar, datetime.datetime):
        scalar = datetime.datetime(scalar.year, scalar.month, scalar.day)
    return to_timestamp(scalar)


def to_timestamp(value: datetime.datetime) -> Timestamp:
    """Convert `value`, which is in UTC if it has no time zone."""
    return Timestamp((value - (_EPOCH if value.tzinfo else _NAIVE_EPOCH)) // _MICROSECOND * 1000)


def split_seconds(times: Any) -> tuple[Any, Any]:
    """Split datetime64 or timedelta64 values into int64 seconds and remaining nanoseconds."""
    seconds = times.astype(f"{times.dtype.kind}8[s]")
    return seconds.astype(np.int64), (times - seconds).astype("m8[ns]").astype(np.int64)


def to_category(scalar: Category) -> Category:
    """Return a non-missing scalar in a JSON-compatible form, independent of its time unit."""
    if type(scalar) is Timestamp:
        seconds, nanoseconds = divmod(scalar, NANOSECONDS)
        text = str(np.datetime64(seconds, "s")).removesuffix("T00:00:00" * (not nanoseconds))
        return f"{text}.{nanoseconds:09}" if nanoseconds else text
    if type(scalar) is Duration:
        return scalar / NANOSECONDS
    return int(scalar) if type(scalar) is float and scalar.is_integer() else scalar


def sort_categories(categories: Iterable[Category]) -> list[Category]:
    """Return `categories` in ascending order, with numbers before strings."""
    return sorted(categories, key=lambda category: (isinstance(category, str), category))
