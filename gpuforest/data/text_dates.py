"""Parsing of dates and times of day, with `datetime` and dateutil.

Text that is not ISO 8601 is split into its date and its time. Each repeats far more often than the
combination, so the slow parsers run once per distinct day and minute.
"""

import datetime
import re
from functools import lru_cache

from dateutil import parser

from gpuforest.data.scalars import NANOSECONDS, Duration, Timestamp, to_timestamp

DATE_ORDERS = ("dmy", "mdy", "ymd")
MONTH_YEAR_ORDER = "my"  # the number beside a month's name, as in Jan-20, is a year

_ISO_DATETIME = re.compile(r"\d{4}-\d\d-\d\d(?:[T ]\d\d:.*)?|\d{8}(?:T\d{4}.*)?")
_NANOSECOND_DIGITS = re.compile(r"[.,]\d{6}(\d{1,3})")
_TIME = re.compile(r"(\d{1,2}:\d\d)(?::([0-5]\d)(?:[.,](\d+))?)?(?!\d)(.*)")
_TIME_SUFFIX = re.compile(r"\s*([AP]\.?M\.?)?\s*(?:UTC|GMT|Z)?\s*([-+]\d\d?(?::?\d\d)?)?", re.I)
_DATE_AND_TIME = re.compile(r"(.*?\d)(?:T|,?\s+(?:at\s+)?)(\d{1,2}:\d\d.*?)(\s+\d{4})?")
_DATE_SEPARATOR = re.compile(r"[-/]|\. ?")
_YEAR_FIRST = re.compile(r"\d{4}([-/.])\d\d?\1\d\d?|(?:19|20)\d\d[-/]\d\d")
_YEAR_LAST = re.compile(r"\d\d?([-/]|\. ?)\d\d?\1\d{4}")
_MONTH_AND_YEAR = re.compile(r"\d\d/(?:19|20)\d\d")
# With fewer digits, dots and dashes are more likely a version or a code.
_SHORT_YEAR = re.compile(r"\d\d?/\d\d?/\d\d|\d\d([-.])\d\d\1\d\d")
_MONTH_NAME = re.compile(r"(?<![a-z])(?:jan|feb|ma[ry]|apr|ju[nl]|aug|sep|oct|nov|dec)", re.I)
_MONTH_AND_NUMBER = re.compile(r"([A-Za-z]{3,9})\.?[-/ ]?(['’]?\d\d?)")
_NUMBER_AND_MONTH = re.compile(r"(['’]?\d\d?)[-/ ]?([A-Za-z]{3,9})\.?")
_YEAR_RANGE = re.compile(r"(?:19|20)(\d\d)[-/](\d\d)")
_HAS_YEAR = re.compile(r"(?<!\d)[12]\d{3}(?!\d)|\d\D+\d\d(?!\d)")
_EPOCH = datetime.datetime(1970, 1, 1)


class _FixedCentury(parser.parserinfo):
    def convertyear(self, year: int, century_specified: bool = False) -> int:
        """Use strptime's century for a two-digit year. dateutil's depends on today's date."""
        return year if year >= 100 or century_specified else year + (1900 if year >= 69 else 2000)


_PARSER_INFO = _FixedCentury()
_PARSER = parser.parser(_PARSER_INFO)


def split_datetime(text: str) -> tuple[str, str]:
    """Return the date and the time in `text`. The time is "" if there is none."""
    text = text.strip()
    match = _DATE_AND_TIME.fullmatch(text) if ":" in text else None
    if match is None:
        return text, ""
    return match[1] + (match[3] or ""), match[2]  # ctime puts the year after the time


def has_short_year(date_text: str) -> bool:
    return _SHORT_YEAR.fullmatch(date_text) is not None


def split_month_and_number(text: str) -> tuple[int, str] | None:
    """Return the month and the digits of "Jan-20", "5 Jan" or "Jan '20", with any apostrophe."""
    text = text.strip()
    if match := _MONTH_AND_NUMBER.fullmatch(text):
        name, number = match.groups()
    elif match := _NUMBER_AND_MONTH.fullmatch(text):
        number, name = match.groups()
    else:
        return None
    month = _PARSER_INFO.month(name)
    return None if month is None else (month, number)


def get_year_range_length(text: str) -> int | None:
    """Return the number of years that `text` spans if it is a range such as "2008-09"."""
    match = _YEAR_RANGE.fullmatch(text.strip())
    return match and (int(match[2]) - int(match[1])) % 100


def _parse_month_and_year(month: int, number: str) -> int | None:
    digits = number.lstrip("'’")
    if len(digits) != 2:
        return None
    return to_timestamp(datetime.datetime(_PARSER_INFO.convertyear(int(digits)), month, 1))


def _get_date_format(date_text: str, order: str) -> str | None:
    """Return the strptime format of an all-digit date, with slashes as its separators."""
    if match := _YEAR_FIRST.fullmatch(date_text):
        return "%Y/%m/%d" if match[1] else "%Y/%m"
    if _YEAR_LAST.fullmatch(date_text):
        return {"dmy": "%d/%m/%Y", "mdy": "%m/%d/%Y"}.get(order)
    if has_short_year(date_text):
        return "/".join(f"%{field}" for field in order)
    return "%m/%Y" if _MONTH_AND_YEAR.fullmatch(date_text) else None


@lru_cache(maxsize=2**16)
def parse_date(date_text: str, order: str | None) -> int | None:
    """Return nanoseconds since 1970, or None. With `order=None` the date must be unambiguous."""
    if order == MONTH_YEAR_ORDER:
        fields = split_month_and_number(date_text)
        return _parse_month_and_year(*fields) if fields else parse_date(date_text, None)
    if order is None:
        candidates = {parse_date(date_text, candidate) for candidate in DATE_ORDERS} - {None}
        return candidates.pop() if len(candidates) == 1 else None
    try:
        if date_format := _get_date_format(date_text, order):
            slashed = _DATE_SEPARATOR.sub("/", date_text)
            return to_timestamp(datetime.datetime.strptime(slashed, date_format))
        if ":" not in date_text and _MONTH_NAME.search(date_text) and _HAS_YEAR.search(date_text):
            return to_timestamp(_PARSER.parse(date_text, _EPOCH, ignoretz=True))
    except (ValueError, OverflowError):
        pass
    return None


@lru_cache(maxsize=2**14)
def _parse_minute(hour_and_minute: str, suffix: str) -> int | None:
    # Other zone names are not unique, and dateutil would resolve them by the host's zone.
    match = _TIME_SUFFIX.fullmatch(suffix)
    if match is None:
        return None
    try:
        text = f"{hour_and_minute} {match[1] or ''} {match[2] or ''}"
        return to_timestamp(_PARSER.parse(text, _EPOCH))
    except (ValueError, OverflowError):
        return None


def parse_time(text: str) -> Duration | None:
    """Return the time of day in `text` as the duration since midnight UTC, or None."""
    match = _TIME.fullmatch(text.strip())
    if match is None or (minute := _parse_minute(match[1], match[4])) is None:
        return None
    fraction = int(match[3][:9].ljust(9, "0")) if match[3] else 0
    return Duration(minute + int(match[2] or 0) * NANOSECONDS + fraction)


def parse_iso_timestamp(text: str) -> Timestamp | None:
    if not _ISO_DATETIME.fullmatch(text):
        return None
    try:
        timestamp = to_timestamp(datetime.datetime.fromisoformat(text))
    except ValueError:
        return None
    digits = _NANOSECOND_DIGITS.search(text)  # datetime stops at microseconds
    return Timestamp(timestamp + int(digits[1].ljust(3, "0"))) if digits else timestamp


def combine_datetime(date_text: str, time_text: str, order: str | None) -> Timestamp | None:
    date = parse_date(date_text, order)
    time = parse_time(time_text) if time_text else 0
    return None if date is None or time is None else Timestamp(date + time)


def parse_timestamp(text: str, order: str | None) -> Timestamp | None:
    """Parse a date in the field `order`, with an optional time. Return None if it is invalid."""
    timestamp = parse_iso_timestamp(text.strip())
    return combine_datetime(*split_datetime(text), order) if timestamp is None else timestamp


def resembles_timestamp(text: str) -> bool:
    """Return whether `text` starts with a date that is valid in any field order."""
    if split_month_and_number(text):
        return True
    date_text = split_datetime(text)[0]
    if any(parse_date(date_text, order) is not None for order in DATE_ORDERS):
        return True
    return parse_iso_timestamp(text.strip()) is not None


def resembles_time(text: str) -> bool:
    """Return whether `text` has the syntax of a time of day, even if it is out of range."""
    match = _TIME.fullmatch(text.strip())
    return match is not None and _TIME_SUFFIX.fullmatch(match[4]) is not None
