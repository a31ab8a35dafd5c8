"""Conversion of categorical columns and splits to scikit-learn 1.10 and later.

scikit-learn's own encoder treats a new category as missing, and None as a category. A converted
model has an encoder with gpuforest's rules instead, built from NumPy and scikit-learn alone, so
that it unpickles without gpuforest.
"""

import re
from functools import partial
from typing import Any

import numpy as np
from sklearn import config_context
from sklearn.base import BaseEstimator
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer, OrdinalEncoder
from sklearn.utils import check_array

from gpuforest._runtime import sklearn_hooks
from gpuforest.data.dataset import compute_category_starts
from gpuforest.data.encoders import DEFAULT_NUMERIC_ENCODER, CategoricalEncoder
from gpuforest.data.schema import Schema
from gpuforest.export import category_codes
from gpuforest.model.forest import LARGER_LEFT, UNSEEN_RANK, Forest

_MAX_CATEGORIES = sklearn_hooks.BITSET_SIZE - 1  # one more code is for new categories
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d(T[\d:.]+)?")


def check_columns(schema: Schema, result: BaseEstimator) -> None:
    """Raise ValueError unless the scikit-learn estimator `result` can read all columns."""
    for column, encoder in enumerate(schema.column_encoders or ()):
        if not isinstance(encoder, CategoricalEncoder):
            if encoder == DEFAULT_NUMERIC_ENCODER:
                continue
            reason = "contains dates, durations, formatted numbers or integers beyond float64"
        elif "categorical_features" not in result.get_params(deep=False):
            reason = (
                f"is categorical, which this release's {type(result).__name__} does not support"
            )
        elif (count := len(encoder.categories)) > _MAX_CATEGORIES:
            reason = f"has {count} categories, and the limit is {_MAX_CATEGORIES}"
        elif count and all(_ISO_DATE.fullmatch(str(name)) for name in encoder.common):
            reason = "has dates as categories"
        elif {"<NA>", "NaT"} & set(encoder.common):
            reason = "has the category '<NA>' or 'NaT', which a missing value would match"
        else:
            continue
        label = category_codes.get_column_label(schema.names, column)
        raise ValueError(
            f"scikit-learn's trees cannot express column {label!r}: it {reason}. Encode it as "
            "numbers before fitting, or use to_onnx, to_treelite or save."
        )


def get_code_counts(forest: Forest) -> np.ndarray | None:
    """Return scikit-learn's number of codes per column, -1 if numeric; None if all are."""
    counts = forest.category_counts
    return None if counts is None else np.where(counts > 0, counts + 1, -1).astype(np.intp)


def compute_left_codes(tree: Forest) -> np.ndarray:
    """Return the codes that each split of a host tree sends left: bool (splits, BITSET_SIZE)."""
    assert tree.category_counts is not None and tree.category_rank is not None
    goes_left = np.zeros((len(tree.feature), sklearn_hooks.BITSET_SIZE), bool)
    starts = compute_category_starts(tree.category_counts)
    for column in np.flatnonzero(tree.category_counts):
        known = tree.category_rank[0, starts[column] :][: tree.category_counts[column]]
        ranks, splits = np.append(known, UNSEEN_RANK), tree.feature == column
        goes_left[splits, : len(ranks)] = np.where(
            ranks == UNSEEN_RANK,
            tree.flags[splits, None] & LARGER_LEFT != 0,
            ranks <= tree.threshold[splits, None],
        )
    return goes_left


def build_encoding(schema: Schema) -> tuple[ColumnTransformer, list[np.ndarray]]:
    """Return the fitted transformer from X to codes, and each categorical column's categories."""
    assert schema.column_encoders is not None and schema.category_counts is not None
    encoders = {
        category_codes.get_column_label(schema.names, column): encoder
        for column, encoder in enumerate(schema.column_encoders)
        if isinstance(encoder, CategoricalEncoder)
    }
    is_categorical = schema.category_counts > 0
    to_floats = FunctionTransformer(
        check_array, kw_args={"dtype": np.float32, "ensure_all_finite": False}
    )
    transformer = ColumnTransformer(
        [
            ("categorical", _build_pipeline(encoders), is_categorical),
            ("numerical", to_floats, ~is_categorical),
        ],
        sparse_threshold=0,
    )
    with config_context(transform_output="default"):
        transformer.set_output(transform="default").fit(np.zeros((1, schema.n_features), object))
    return transformer, [np.array(encoder.common, object) for encoder in encoders.values()]


def _build_pipeline(encoders: dict[Any, CategoricalEncoder]) -> Pipeline:
    """Convert values to stripped strings, find them among the spellings, and look up the codes."""
    spellings, tables = [], []
    for label, encoder in encoders.items():
        indices = category_codes.index_spellings(encoder, label)
        for text, index in indices.items():
            if indices.get(text.strip(), index) != index:
                raise ValueError(
                    f"Cannot convert column {label!r}: its category {text!r} differs from another "
                    "only in outer whitespace. Fit the model again."
                )
        table = np.array(
            [category_codes.get_unmatched_index(encoder), *indices.values()], np.float32
        )
        tables.append(np.where(table == category_codes.get_missing_index(encoder), np.nan, table))
        spellings.append(list(indices))
    offsets = np.cumsum([1] + [len(table) for table in tables[:-1]])  # an unknown string is -1
    # The text of a missing value is a missing marker, unless it is also a category.
    is_ambiguous = any(
        encoder.encode_scalar(text) >= 0
        for encoder in encoders.values()
        for text in ("nan", "None")
    )
    imputers = [
        SimpleImputer(missing_values=missing, strategy="constant", fill_value="")
        for missing in ((np.nan, None) if is_ambiguous else ())
    ]
    return make_pipeline(
        FunctionTransformer(partial(np.asarray, dtype=object)),
        *imputers,
        FunctionTransformer(partial(np.asarray, dtype=str)),
        FunctionTransformer(np.strings.strip),
        OrdinalEncoder(
            categories=spellings,
            dtype=np.intp,
            handle_unknown="use_encoded_value",
            unknown_value=-1,
        ),
        FunctionTransformer(partial(np.add, offsets)),
        FunctionTransformer(partial(np.take, np.concatenate(tables))),
    )
