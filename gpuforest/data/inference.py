"""Inference of each training column's encoder, independent of the input container."""

import contextlib
import math
import random
import re
from collections import Counter
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from gpuforest._runtime.arrays import Array, to_host
from gpuforest.data import text_formats
from gpuforest.data.columns import Column
from gpuforest.data.encoders import (
    DEFAULT_NUMERIC_ENCODER,
    MAX_EXACT_INTEGER,
    REMEDIES,
    CategoricalEncoder,
    ColumnEncoder,
    NumericEncoder,
    Unit,
    canonicalize_text,
    format_examples,
    get_dtype_unit,
    get_scalar_unit,
)
from gpuforest.data.markers import is_missing_marker
from gpuforest.data.pooling import pool_categories
from gpuforest.data.scalars import NANOSECONDS, Category, Scalar, split_seconds, to_category
from gpuforest.data.text_formats import ParsedTexts
from gpuforest.data.text_numbers import BOOLEAN_WORDS

_MAX_EXACT_SECONDS = 2**32  # float64 resolves microseconds up to this magnitude
_SAMPLE_SIZE = 128  # the number of distinct values from which the unit is inferred
_MIN_DISTINCT_VALUES = 5  # with fewer parsed values, a column that has other text is categorical
_LEADING_ZERO = re.compile(r"\s*0\d+\s*")
_PARSERS = {
    "number": text_formats.parse_numbers,
    "date": text_formats.parse_dates,
    "duration": text_formats.parse_times,
}


def fit_encoder(
    column: Column, weighted_rows: np.ndarray | None = None, is_categorical: bool = False
) -> tuple[ColumnEncoder, Array, bool]:
    """Return the encoder, the encoded column, and whether distinct values stay distinct.

    Only `weighted_rows` (all rows if None) influence the encoder.
    """
    training = column if weighted_rows is None else column.take(weighted_rows)
    is_categorical |= column.is_categorical
    if column.scalars is None and not is_categorical:
        encoder, is_lossless = _fit_array(training)
        return encoder, encoder.encode(column), is_lossless
    value_counts = training.count_values()
    if not is_categorical and (parsed := _parse_column(value_counts)):
        values = [_get_parsed_value(scalar, parsed) for scalar in column.scalars or ()]
        bare = replace(parsed.encoder, symbol="")  # the parsed values have lost their symbol
        bare, is_lossless = _fit_scalars(bare, replace(training, scalars=values))
        encoder = replace(bare, symbol=parsed.encoder.symbol)
        return encoder, bare.encode(replace(column, scalars=values)), is_lossless
    categorical = _fit_categories(value_counts)
    return categorical, categorical.encode(column), True


def _fit_categories(value_counts: list[tuple[Any, int]]) -> CategoricalEncoder:
    counts: Counter[Category] = Counter()
    for scalar, count in value_counts:
        if type(scalar) is not str:
            counts[to_category(scalar)] += count
        elif name := canonicalize_text(scalar):
            counts[name] = counts.get(name, 0) + count  # avoids the slow Counter.__missing__
    return CategoricalEncoder(*pool_categories(counts))


def _get_parsed_value(scalar: Scalar, parsed: ParsedTexts) -> Scalar:
    """Return the value of `scalar`, or None if it is invalid, as only a zero-weight row can be."""
    if type(scalar) is str and scalar in parsed.values:
        return parsed.values[scalar]
    with contextlib.suppress(ValueError):
        return parsed.encoder.parse_scalar(scalar)
    return None


def _is_marker(scalar: Scalar) -> bool:
    return type(scalar) is str and is_missing_marker(scalar)


def _infer_column_unit(scalars: list[Any]) -> Unit | None:
    """Return the most frequent unit, or None if under a quarter of the values have it."""
    if len(scalars) > _SAMPLE_SIZE:
        scalars = random.Random(0).sample(scalars, _SAMPLE_SIZE)
    units = Counter(
        text_formats.infer_unit(scalar) if type(scalar) is str else get_scalar_unit(scalar)
        for scalar in scalars
        if not _is_marker(scalar)
    )
    candidates: tuple[Unit, ...] = ("number", "date", "duration")
    unit = max(candidates, key=units.__getitem__)
    return unit if 4 * units[unit] >= units.total() else None


def _parse_column(value_counts: list[tuple[Any, int]]) -> ParsedTexts | None:
    """Return the values of a numeric or temporal column, or None for a categorical one."""
    scalars = [scalar for scalar, _ in value_counts]
    unit = _infer_column_unit(scalars)
    if unit is None:
        return None
    texts = [scalar for scalar in scalars if type(scalar) is str]
    parsed = _PARSERS[unit](texts)
    if all(map(_is_marker, scalars)):  # several distinct markers may be categories
        return parsed if len({text.strip().lower() for text in texts} - {""}) < 2 else None
    typed = [scalar for scalar in scalars if type(scalar) is not str]
    if unit == "date" and not typed and text_formats.are_date_like_labels(texts, parsed):
        return None
    values = [*parsed.values.values(), *filter(parsed.encoder.accepts_typed_value, typed)]
    invalid = {s for s in typed if not parsed.encoder.accepts_typed_value(s)}
    invalid |= {text for text in texts if text not in parsed.values and not _is_marker(text)}
    has_fractions = any(type(value) is float and not value.is_integer() for value in values)
    if unit == "number":
        if (invalid or not has_fractions) and any(map(_LEADING_ZERO.fullmatch, texts)):
            return None  # codes, such as postal codes
        if any(value not in (0, 1) for value in values):
            invalid.update(filter(_is_boolean_word, texts))
    if invalid:
        bare_numbers = (s for s in typed if get_scalar_unit(s) == unit)
        unparsed = invalid.difference(parsed.conflicts, bare_numbers)
        if _is_mostly_parsed(value_counts, unparsed, unit, has_fractions):
            _raise_mixed_error(parsed, invalid)
        return None
    if parsed.ambiguous:
        unknown = "the order of day, month and year" if unit == "date" else "the decimal mark"
        raise ValueError(
            f"It contains {unit}s such as {format_examples(parsed.ambiguous)}, and no value in the "
            f"column determines {unknown}. {REMEDIES}"
        )
    if unit == "number" and not typed and all(len(text) == 8 for text in parsed.values):
        dates = text_formats.parse_dates(list(parsed.values))  # ISO 8601's 20240131
        if len(dates.values) == len(parsed.values) and 19e6 < min(values) <= max(values) < 21e6:
            return dates
    return parsed


def _is_boolean_word(text: str) -> bool:
    # The comparison rejects text that ends in a digit without allocating a string.
    return text[-1:] > "9" and text.strip().lower() in BOOLEAN_WORDS


def _is_mostly_parsed(
    value_counts: list[tuple[Any, int]], unparsed: set[Any], unit: Unit, has_fractions: bool
) -> bool:
    """Return whether `unparsed`, the values without `unit`, are errors rather than categories."""
    counts = [count for s, count in value_counts if s not in unparsed and not _is_marker(s)]
    value_count, row_count = len(counts), sum(counts)
    if unit != "number" and not unparsed:
        return True
    may_be_codes = unit == "number" and not has_fractions and 2 * value_count <= row_count
    if value_count < (text_formats.MAX_CODE_COUNT + 1 if may_be_codes else _MIN_DISTINCT_VALUES):
        return False
    if len(unparsed) >= value_count:
        return False
    unparsed_row_count = sum(count for scalar, count in value_counts if scalar in unparsed)
    return (
        has_fractions
        or unit != "number"
        or len(unparsed) <= max(2, value_count // 10)
        or 20 * unparsed_row_count <= row_count
    )


def _raise_mixed_error(parsed: ParsedTexts, invalid: set[Any]) -> NoReturn:
    unit = parsed.encoder.unit
    valid = parsed.values.keys() - invalid
    examples = f" such as {format_examples(valid)}" if valid else ""
    raise ValueError(
        f"It contains {unit}s{examples}, but {format_examples(invalid)} cannot be parsed in the "
        f"same format. {REMEDIES}"
    )


def _fit_scalars(encoder: NumericEncoder, column: Column) -> tuple[NumericEncoder, bool]:
    """Return `encoder` with its origin for a column of scalars, and whether it is lossless."""
    values = [value for value, _ in column.count_values() if math.isfinite(value)]
    if not values:
        return DEFAULT_NUMERIC_ENCODER, True
    min_value, max_value = int(min(values)), int(max(values))
    magnitude = max(-min_value, max_value)
    if encoder.unit == "number":
        is_exact, midpoint = magnitude <= MAX_EXACT_INTEGER, (min_value + max_value) // 2
    else:
        is_exact = magnitude < _MAX_EXACT_SECONDS * NANOSECONDS and not any(
            value % 1000 for value in values
        )
        midpoint = (min_value + max_value) // 2 // NANOSECONDS
    if is_exact:
        return encoder, True
    distinct = list(set(values))
    return _fit_origin(encoder, Column(np.arange(len(distinct)), distinct), midpoint)


def _fit_array(column: Column) -> tuple[NumericEncoder, bool]:
    """Return the encoder of a numeric or temporal array, and whether it is lossless."""
    values = column.values if column.missing is None else column.values[~column.missing]
    encoder = NumericEncoder(get_dtype_unit(values.dtype))
    if encoder.unit != "number":
        values = values[~np.isnat(values)]
    if values.dtype.kind == "f" or values.dtype.itemsize < 8 or not len(values):
        return encoder, True
    if encoder.unit == "number":
        min_value, max_value = int(values.min()), int(values.max())  # sync
        is_exact = max(-min_value, max_value) <= MAX_EXACT_INTEGER
    else:
        seconds, nanoseconds = split_seconds(values)
        min_value, max_value = int(seconds.min()), int(seconds.max())
        is_exact = (
            max(-min_value, max_value) < _MAX_EXACT_SECONDS and not (nanoseconds % 1000).any()
        )
    if is_exact:
        return encoder, True
    values = np.sort(to_host(values))
    distinct = values[np.append(True, values[1:] != values[:-1])]
    return _fit_origin(encoder, Column(distinct), (min_value + max_value) // 2)


def _fit_origin(
    encoder: NumericEncoder, distinct: Column, midpoint: int
) -> tuple[NumericEncoder, bool]:
    """Return `encoder`, shifted to `midpoint` if necessary, and whether it is lossless."""
    # An origin that is exact in float64 gives the same result for an integer and for its float.
    for candidate in encoder, replace(encoder, origin=int(float(midpoint))):
        if np.diff(np.sort(candidate.encode(distinct))).all():
            return candidate, True
    return encoder, False
