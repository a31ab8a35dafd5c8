"""JSON encoding of Python values. Types that JSON lacks become objects tagged with a "$" key."""

import datetime
import math
from collections.abc import Callable
from decimal import Decimal
from typing import Any
from uuid import UUID

import numpy as np

from gpuforest.storage.arrays import Fetch, Store, pack, unpack

TAG = "$"
_MT19937_STATE_WORDS = 624
# Types that are saved as text, by tag: (type, formatter, parser).
_TEXT_CODECS: dict[str, tuple[type, Callable[[Any], str], Callable[[str], Any]]] = {
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "datetime": (datetime.datetime, datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    "date": (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "time": (datetime.time, datetime.time.isoformat, datetime.time.fromisoformat),
    "timedelta": (
        datetime.timedelta,
        lambda duration: str(duration // datetime.timedelta.resolution),
        lambda text: datetime.timedelta(microseconds=int(text)),
    ),
    "decimal": (Decimal, str, Decimal),
    "uuid": (UUID, str, UUID),
}


def encode(value: Any, store: Store) -> Any:
    """Return `value` as JSON-compatible data. Arrays are passed to `store`."""
    match value:
        case np.datetime64() | np.timedelta64():
            return {TAG: "scalar", "value": encode(np.array([value]), store)}
        case np.floating():
            return encode(float(value), store)
        case np.generic():
            return encode(value.item(), store)
        case float() if not math.isfinite(value):
            return {TAG: "float", "value": str(value)}
        case None | int() | float() | str():
            return value
        case list() | range() | set():
            return [encode(item, store) for item in value]
        case tuple():
            return {TAG: "tuple", "value": encode(list(value), store)}
        case dict() if TAG not in value and all(type(key) is str for key in value):
            return {key: encode(item, store) for key, item in value.items()}
        case dict():
            return {TAG: "dict", "value": encode([list(pair) for pair in value.items()], store)}
        case np.ndarray() if value.dtype.kind not in "OT":
            return {TAG: "array", "value": pack(value, store)}
        case np.ndarray() if value.ndim == 1:
            return {TAG: "objects", "value": encode(list(value), store)}
        case np.random.RandomState() if value.get_state(False)["bit_generator"] == "MT19937":
            return {TAG: "random_state", "value": encode(list(value.get_state())[1:], store)}
    for tag, (cls, to_text, from_text) in _TEXT_CODECS.items():
        if isinstance(value, cls) and from_text(to_text(value)) == value:  # pandas has nanoseconds
            return {TAG: tag, "value": to_text(value)}
    if hasattr(value, "__array__") and np.ndim(value) == 1:  # a Series or an Index
        return encode(np.asarray(value), store)
    raise ValueError(
        f"Cannot save {value!r} of type {type(value).__name__}: a model file contains only data, "
        "not code. Use a built-in type for this label or parameter, or pickle the model."
    )


def decode(record: Any, fetch: Fetch) -> Any:
    """Invert `encode`, reading arrays with `fetch`."""
    if isinstance(record, list):
        return [decode(item, fetch) for item in record]
    if not isinstance(record, dict):
        return record
    if TAG not in record:
        return {key: decode(item, fetch) for key, item in record.items()}
    match record[TAG], decode(record["value"], fetch):
        case "array", dict(packed):
            return unpack(packed, fetch)
        case "scalar", np.ndarray() as array:
            return array[0]
        case "float", str(text):
            return float(text)
        case "tuple", list(items):
            return tuple(items)
        case "dict", list(pairs):
            return dict(pairs)
        case "objects", list(items):
            return np.fromiter(items, object)
        # NumPy would read out of bounds at any other position.
        case "random_state", [words, int(position), has_normal, normal] if (
            0 <= position <= _MT19937_STATE_WORDS
        ):
            generator = np.random.RandomState(0)
            generator.set_state(("MT19937", words, position, has_normal, normal))
            return generator
        case str(tag), str(text) if tag in _TEXT_CODECS:
            return _TEXT_CODECS[tag][2](text)
    raise ValueError(f"Invalid model file: malformed value with the tag {record[TAG]!r}.")
