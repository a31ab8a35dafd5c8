"""Inference of the number or date format that parses most of a column's distinct strings."""

import calendar
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from gpuforest.data import text_dates, text_numbers
from gpuforest.data.encoders import DEFAULT_NUMERIC_ENCODER, NumericEncoder, Unit
from gpuforest.data.markers import is_missing_marker

MAX_CODE_COUNT = 20  # up to this many distinct numbers among other text may be category codes
_YEAR_RANGE_LENGTHS = set(range(1, 11))  # from a season to a decade


@dataclass(frozen=True)
class ParsedTexts:
    """The result of parsing a column's distinct strings in one format."""

    encoder: NumericEncoder
    values: dict[str, Any]  # by text, for the texts that `encoder` parses
    conflicts: Collection[str] = ()  # texts of the same unit in another format
    ambiguous: Collection[str] = ()  # texts to which an equally good format gives another value


def infer_unit(text: str) -> Unit | None:
    """Return the unit that `text` has in any format, or None."""
    if text_numbers.parse_literal(text) is not None:
        return "number"
    if not any(map(str.isdigit, text)):
        return None
    if text_dates.split_month_and_number(text):  # "20-Jan" is not a negative number with a unit
        return "date"
    if any(text_numbers.parse_formatted_number(text, mark) for mark in text_numbers.DECIMAL_MARKS):
        return "number"
    if text_dates.resembles_timestamp(text):
        return "date"
    return "duration" if text_dates.resembles_time(text) else None


def _parse_all(parse: Callable[..., Any], texts: Collection[str], *args: Any) -> dict[str, Any]:
    return {text: value for text in texts if (value := parse(text, *args)) is not None}


def parse_numbers(texts: list[str]) -> ParsedTexts:
    values = _parse_all(text_numbers.parse_literal, texts)
    if len(values) < len(texts):
        texts = [text for text in texts if text in values or not is_missing_marker(text)]
        if any(text not in values and infer_unit(text) == "number" for text in texts):
            return _parse_formatted_numbers(texts)
    return ParsedTexts(DEFAULT_NUMERIC_ENCODER, values)


def _parse_with_each_mark(texts: list[str]) -> list[dict[str, Any]]:
    """Return `{text: (value, symbol)}` for a decimal point and for a decimal comma.

    A suffix is a measurement unit only if most of many values have it; "12A" and "4G" are codes.
    """
    parses = [_parse_all(text_numbers.parse_formatted_number, texts, mark) for mark in ".,"]
    counts = Counter(symbol for _, symbol in (parses[0] | parses[1]).values())
    code_suffixes = {
        symbol
        for symbol, count in counts.items()
        if text_numbers.is_measurement_unit(symbol) and count <= max(MAX_CODE_COUNT, len(texts) / 2)
    }
    return [
        {text: pair for text, pair in parsed.items() if pair[1] not in code_suffixes}
        for parsed in parses
    ]


def _parse_formatted_numbers(texts: list[str]) -> ParsedTexts:
    dot, comma = _parse_with_each_mark(texts)
    parses = comma if len(comma) > len(dot) else dot
    mark: str | None = "," if parses is comma else "."
    counts = Counter(symbol for _, symbol in parses.values() if symbol)
    symbol = max(sorted(counts), key=counts.__getitem__, default="")
    is_currency = text_numbers.is_currency(symbol)
    ambiguous = []
    if dot == comma:
        mark = None
    elif dot.keys() == comma.keys() and symbol not in text_numbers.DECIMAL_POINT_CURRENCIES:
        differing = [text for text in dot if dot[text] != comma[text]]
        # A single dot is a decimal point, as in Python's notation, except in a currency value.
        if is_currency or any("," in text for text in differing):
            ambiguous = differing
    values = {
        text: value
        for text, (value, text_symbol) in parses.items()
        if text_symbol == symbol
        or (not text_symbol and text_numbers.may_omit_symbol(value, symbol))
    }
    conflicts = (dot.keys() | comma.keys()) - values.keys()
    encoder = NumericEncoder(decimal_mark=mark, symbol=symbol)
    return ParsedTexts(encoder, values, conflicts, ambiguous)


def parse_dates(texts: list[str]) -> ParsedTexts:
    values = _parse_all(text_dates.parse_iso_timestamp, texts)
    others = [text for text in texts if text not in values]
    split_texts = list(map(text_dates.split_datetime, others))
    order, ambiguous_dates = _infer_date_order({date_text for date_text, _ in split_texts})
    month_fields = _parse_all(text_dates.split_month_and_number, others)
    if month_fields and order is None:
        order = text_dates.MONTH_YEAR_ORDER
        if not _are_months_and_years(month_fields.values()):
            ambiguous_dates = {text.strip() for text in month_fields}
    conflicts, ambiguous = [], []
    for text, (date_text, time_text) in zip(others, split_texts, strict=True):
        value = text_dates.combine_datetime(date_text, time_text, order)
        if value is None:
            value = text_dates.parse_timestamp(text, order)  # ISO 8601 with outer whitespace
        if value is not None:
            values[text] = value
        elif text_dates.resembles_timestamp(text):
            conflicts.append(text)
        if date_text in ambiguous_dates:
            ambiguous.append(text)
    return ParsedTexts(NumericEncoder("date", date_order=order), values, conflicts, ambiguous)


def _are_months_and_years(fields: Collection[tuple[int, str]]) -> bool:
    """Return whether the numbers in (month, number) pairs are years rather than days."""
    if any(not number.isdigit() for _, number in fields):  # an apostrophe
        return True
    pairs = {(month, int(number)) for month, number in fields}
    if any(not 1 <= number <= calendar.monthrange(2000, month)[1] for month, number in pairs):
        return True
    # In a monthly or quarterly series, the year changes less often than the month.
    months, numbers = map(set, zip(*pairs, strict=True))
    indices = sorted(12 * number + month for month, number in pairs)
    return len(numbers) < len(months) and all(b - a <= 3 for a, b in pairwise(indices))


def are_date_like_labels(texts: list[str], parsed: ParsedTexts) -> bool:
    """Return whether `texts` are ranges of years, as "2008-09" is, or days without a year."""
    lengths = set(map(text_dates.get_year_range_length, parsed.values))
    if len(lengths) == 1 and lengths <= _YEAR_RANGE_LENGTHS:
        return True
    month_fields = _parse_all(text_dates.split_month_and_number, texts)
    has_day = any(len(number) == 1 for _, number in month_fields.values())
    return has_day and parsed.values.keys() <= month_fields.keys()


def _infer_date_order(date_texts: set[str]) -> tuple[str | None, set[str]]:
    """Return the order that parses the most dates, and the dates that a tied order changes.

    The order is None if no date depends on it.
    """
    parses = {
        order: _parse_all(text_dates.parse_date, date_texts, order)
        for order in text_dates.DATE_ORDERS
    }
    order = max(parses, key=lambda order: len(parses[order]))
    best = parses.pop(order)
    tied = {name: dates for name, dates in parses.items() if len(dates) == len(best)}
    if "ymd" in tied and tied["ymd"] != best and _get_range(tied["ymd"]) >= _get_range(best):
        # Most dates with two-digit years are valid year-first too. Days mistaken for years spread
        # the dates over decades, which rules that rare order out.
        del tied["ymd"]
    ambiguous = {text for dates in tied.values() for text in best if dates.get(text) != best[text]}
    depends_on_order = any(dates != best for dates in parses.values())
    is_undecided = not ambiguous and {"dmy", "mdy"} <= {order, *tied}
    return order if depends_on_order and not is_undecided else None, ambiguous


def _get_range(dates: dict[str, int]) -> int:
    return max(dates.values()) - min(dates.values())


def parse_times(texts: list[str]) -> ParsedTexts:
    values = _parse_all(text_dates.parse_time, texts)
    conflicts = [text for text in texts if text not in values and text_dates.resembles_time(text)]
    return ParsedTexts(NumericEncoder("duration"), values, conflicts)
