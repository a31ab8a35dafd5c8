"""Strings that denote a missing value."""

import re

MISSING_MARKERS = frozenset(
    {"", "?", "??", "-", "--", "---", "–", "—", ".", "..", "...", "\\n", "<na>", "(null)"}
    | {"na", "n/a", "n.a.", "nan", "-nan", "nat", "null", "none", "nil", "missing", "#n/a", "#na"}
)
_MARKER_PATTERN = re.compile(
    r"#[^\W\d][\w/]*[!?]|#+|err:\d{3}"  # spreadsheet errors, such as #DIV/0! and #NAME?
    r"|00+([-/.])00\1(?:00)+(?:[ t]00:00(?::00(?:\.0+)?)?)?"  # MySQL's zero date
    r"|[$€£]\s*-|-\s*[$€£]"  # an empty value in accounting format
)


def is_missing_marker(text: str) -> bool:
    text = text.strip().lower()
    return text in MISSING_MARKERS or _MARKER_PATTERN.fullmatch(text) is not None
