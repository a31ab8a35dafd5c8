"""The category codes of exported models, and the strings that map to them."""

import math
import unicodedata

import numpy as np

from gpuforest._runtime.arrays import Array, get_array_module
from gpuforest.data.dataset import UNKNOWN_CATEGORY, Dataset
from gpuforest.data.encoders import CategoricalEncoder
from gpuforest.data.markers import MISSING_MARKERS
from gpuforest.data.scalars import Category
from gpuforest.data.text_numbers import parse_literal

_MIXED_CASE_MARKERS = ("NaN", "NaT", "\\N")


def encode_dataset(dataset: Dataset) -> Array:
    """Return a dense float64 copy of `dataset`, with new categories coded as in `FlatForest`."""
    values = dataset.values.toarray() if dataset.is_sparse else dataset.values
    xp = get_array_module(values)
    values = values.astype(np.float64, order="C")
    if dataset.category_counts is None:
        return values
    counts = xp.asarray(dataset.category_counts.astype(np.float64))
    return xp.where((values == UNKNOWN_CATEGORY) & (counts > 0), counts, values)


def get_missing_index(encoder: CategoricalEncoder) -> int:
    """Return the index that stands for NaN in an integer table. It follows all codes."""
    return encoder.category_count + 1


def get_unmatched_index(encoder: CategoricalEncoder) -> int:
    """Return the code of a value that is no category. In a column of IDs, that is the only code."""
    return encoder.category_count if encoder.common else 0


def to_index(encoder: CategoricalEncoder, code: float) -> int:
    """Convert a result of `encoder.encode_scalar` to an exported code or the missing index."""
    if math.isnan(code):
        return get_missing_index(encoder)
    return encoder.category_count if code == UNKNOWN_CATEGORY else int(code)


def index_spellings(encoder: CategoricalEncoder, label: object) -> dict[str, int]:
    """Return the indices of the usual spellings of the categories and of the missing markers.

    The encoder itself assigns them, so each agrees with `predict`. `label` names the column.
    """
    texts = {*MISSING_MARKERS, *_MIXED_CASE_MARKERS}
    for category in encoder.common + encoder.rare:
        texts.update(_format_category(category))
    texts.update([case(text) for text in texts for case in (str.lower, str.upper, str.title)])
    indices = {text: to_index(encoder, encoder.encode_scalar(text)) for text in sorted(texts)}
    for category in encoder.common + encoder.rare:
        if indices[str(category)] != encoder.encode_scalar(category):
            raise ValueError(
                f"Cannot export column {label!r}: as a string, its category {category!r} matches "
                "another category. Convert the column to one type before fitting."
            )
    return indices


def _format_category(category: Category) -> list[str]:
    text = str(category)
    spellings = [text, text.strip(), text.replace(" ", "\xa0"), unicodedata.normalize("NFD", text)]
    number = parse_literal(text)
    if number is not None and abs(number) < 2**63:
        spellings.append(str(float(number)))
        if number == int(number):
            spellings.append(str(int(number)))
        if number in (0, 1):
            spellings.append(str(bool(number)))
    return spellings


def get_column_label(names: np.ndarray | None, column: int) -> str | int:
    return column if names is None else names[column]
