"""Selection of the categories that get a separate code."""

from collections import Counter

from gpuforest.data.dataset import MAX_CATEGORIES
from gpuforest.data.scalars import Category, sort_categories

FEW_CATEGORIES = 32  # a column with more categories, each with one row, contains identifiers


def pool_categories(counts: Counter[Category]) -> tuple[tuple[Category, ...], tuple[Category, ...]]:
    """Return the common categories, with one code each, and the rare ones, with a shared code.

    The least frequent are rare only if there are too few codes. Both are empty for identifiers.
    """
    min_row_count = (
        sorted(counts.values())[-MAX_CATEGORIES] + 1 if len(counts) >= MAX_CATEGORIES else 1
    )
    if len(counts) > FEW_CATEGORIES and max(counts.values()) < max(min_row_count, 2):
        return (), ()
    names = sort_categories(counts)
    return (
        tuple(name for name in names if counts[name] >= min_row_count),
        tuple(name for name in names if counts[name] < min_row_count),
    )
