"""Parsing of numbers, with optional digit grouping, decimal comma, currency or unit."""

import re
from functools import lru_cache

DECIMAL_MARKS = (".", ",")
DECIMAL_POINT_CURRENCIES = ("$", "£")
BOOLEAN_WORDS = {"true": 1, "false": 0}

_CURRENCY = r"[A-Z]{0,2}\$|[€£¥₹₩₽₺₪₫฿¢]"
_MEASUREMENT_UNIT = r"°?[^\W\d_]{1,12}(?:/[^\W\d_]{1,4})?|°"
_AFFIXES = re.compile(
    rf"(?P<sign>[-+−]?)\s*(?P<prefix>{_CURRENCY}|%)?\s*(?P<inner_sign>[-+−]?)"
    rf"(?P<digits>[\d.,][\d.,'’\s]*?(?:[eE][-+]?\d+)?)(?P<trailing_sign>-?)"
    rf"\s*(?P<suffix>{_CURRENCY}|%|{_MEASUREMENT_UNIT})?"
)
_GROUP_SEPARATOR = {".": re.compile(r"[,'’\s]"), ",": re.compile(r"[.'’\s]")}
# Groups of three digits, or the Indian 12,34,567.
_DIGITS = {
    mark: re.compile(
        rf"(?:\d*|[1-9]\d{{0,2}}(?:{separator.pattern}\d{{3}})+|[1-9]\d?(?:,\d\d)+,\d{{3}})"
        rf"(?:\{mark}\d*)?(?:[eE][-+]?\d+)?"
    )
    for mark, separator in _GROUP_SEPARATOR.items()
}


@lru_cache(maxsize=256)
def is_currency(symbol: str) -> bool:
    return re.fullmatch(_CURRENCY, symbol) is not None


def is_measurement_unit(symbol: str) -> bool:
    return symbol not in ("", "%") and not is_currency(symbol)


def may_omit_symbol(value: float, symbol: str) -> bool:
    """Return whether `value` has one meaning without `symbol`. A bare 0.5 may be 0.5% or 50%."""
    return not symbol or value == 0 or is_currency(symbol)


def parse_literal(text: str) -> int | float | None:
    """Parse a number or boolean in Python's notation. Return None if `text` is neither."""
    try:
        value = float(text)
    except ValueError:
        return BOOLEAN_WORDS.get(text.strip().lower())
    if value != value or "_" in text:
        return None
    if value.is_integer() and text.strip().lstrip("+-").isdigit():
        return int(text)  # exact beyond 2**53
    return value


def parse_formatted_number(text: str, decimal_mark: str) -> tuple[int | float, str] | None:
    """Return the value of `text` and its currency, percent or unit symbol ("" if none), or None."""
    text = text.strip()
    is_parenthesized = text.startswith("(") and text.endswith(")")  # negative, in accounting
    match = _AFFIXES.fullmatch(text[1:-1] if is_parenthesized else text)
    if match is None or not _DIGITS[decimal_mark].fullmatch(match["digits"]):
        return None
    sign = "-" * is_parenthesized + match["sign"] + match["inner_sign"] + match["trailing_sign"]
    digits = _GROUP_SEPARATOR[decimal_mark].sub("", match["digits"]).replace(decimal_mark, ".")
    value = parse_literal(sign.replace("−", "-") + digits)
    if value is None or (match["prefix"] and match["suffix"]):
        return None
    return value, match["prefix"] or match["suffix"] or ""


def parse_number(text: str, decimal_mark: str | None, symbol: str) -> int | float | None:
    """Return the value of `text` in a column's format, or None.

    With `decimal_mark=None`, text that is not in Python's notation must be unambiguous.
    """
    if not symbol and decimal_mark != "," and (value := parse_literal(text)) is not None:
        return value
    if decimal_mark is None and symbol in DECIMAL_POINT_CURRENCIES:
        decimal_mark = "."
    marks = (decimal_mark,) if decimal_mark else DECIMAL_MARKS
    candidates = {parsed for mark in marks if (parsed := parse_formatted_number(text, mark))}
    if len(candidates) != 1:
        return None
    value, text_symbol = candidates.pop()
    is_valid = text_symbol == symbol or (not text_symbol and may_omit_symbol(value, symbol))
    return value if is_valid else None
