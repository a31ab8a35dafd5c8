"""SHAP values as a `shap.Explanation`. Importing this module requires shap.

shap's plots take positions and colors from `data`, which must be numeric, and labels from
`display_data`. Its scatter plot has one tick per distinct label if the labels are strings.
"""

import datetime
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuforest._runtime.arrays import to_host
from gpuforest.data.columns import Column
from gpuforest.data.dataset import Dataset
from gpuforest.data.encoders import CategoricalEncoder, NumericEncoder
from gpuforest.data.scalars import sort_categories, to_category
from gpuforest.data.schema import Schema
from gpuforest.inspection.shap import split_by_output
from gpuforest.model.state import FittedState

try:
    import shap
except ModuleNotFoundError as error:
    raise ImportError("explain requires the shap package. Run: pip install shap") from error

_MISSING = "missing"


@dataclass(frozen=True)
class LabeledNumber:
    """A value that prints as `label`, but that a plot puts on a numeric axis."""

    number: float
    label: str

    def __float__(self) -> float:
        return self.number

    def __repr__(self) -> str:
        return self.label


def build_explanation(
    state: FittedState, X: Any, dataset: Dataset, values: np.ndarray, base_value: np.ndarray
) -> Any:
    """Combine `values`, (n_rows, n_features, value_count), with the rows that they explain."""
    schema, forest = state.schema, state.forest
    data, display_data = _build_data(schema, X, dataset)
    names = schema.non_string_labels if schema.names is None else schema.names
    default_names = [f"x{feature}" for feature in range(schema.n_features)]
    base_values = np.tile(base_value, (dataset.n_rows, 1))

    def build_output(values: np.ndarray, base_values: np.ndarray, classes: Any) -> Any:
        return shap.Explanation(
            values,
            base_values,
            data,
            display_data,
            feature_names=default_names if names is None else list(map(str, names)),
            output_names=None if classes is None else list(map(str, to_host(classes))),
        )

    outputs = split_by_output(values, forest), split_by_output(base_values, forest)
    if len(state.classes) > 1:
        return list(map(build_output, *outputs, state.classes))
    return build_output(*outputs, state.classes[0] if state.classes else None)


def _build_data(schema: Schema, X: Any, dataset: Dataset) -> tuple[np.ndarray, np.ndarray | None]:
    encoded = dataset.values.toarray() if dataset.is_sparse else to_host(dataset.values)
    data = np.array(encoded, np.float64)
    if schema.column_encoders is None:
        return data, None
    display_data, source = np.empty(data.shape, object), schema.open_source(X)
    for index, encoder in enumerate(schema.column_encoders):
        if isinstance(encoder, CategoricalEncoder):
            with source.use_device():
                column = _label_categories(source.get_column(index), np.isnan(data[:, index]))
        else:
            column = _label_numbers(encoder, data[:, index])
        data[:, index], display_data[:, index] = column
    return data, display_data


def _label_categories(column: Column, is_missing: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's rank among the categories that occur, with missing last, and its label."""
    indices, scalars = column.factorize()
    occurring, inverse = np.unique(to_host(indices)[~is_missing], return_inverse=True)
    categories = [to_category(scalars[index]) for index in occurring]  # type: ignore[arg-type]
    rank_of = {category: rank for rank, category in enumerate(sort_categories(set(categories)))}
    ranks = np.full(len(is_missing), len(rank_of))
    ranks[~is_missing] = np.array([rank_of[category] for category in categories], int)[inverse]
    # matplotlib would parse the text between two dollar signs as a formula.
    labels = [str(category).replace("$", r"\$") for category in rank_of]
    return ranks, np.array([*labels, _MISSING], object)[ranks]


def _label_numbers(encoder: NumericEncoder, encoded: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the numbers, fractional years or seconds of a column, and their labels."""
    if encoder.unit == "number":
        numbers = encoded + float(encoder.origin)
        return numbers, numbers
    distinct, inverse = np.unique(encoded, return_inverse=True)
    labels = np.array([_label_time(encoder, value) for value in distinct.tolist()], object)
    return labels.astype(np.float64)[inverse], labels[inverse]


def _label_time(encoder: NumericEncoder, value: float) -> LabeledNumber:
    if math.isnan(value):
        return LabeledNumber(value, _MISSING)
    seconds = value + encoder.origin
    if encoder.unit == "duration":
        label = str(datetime.timedelta(seconds=abs(seconds))).removesuffix(", 0:00:00")
        return LabeledNumber(seconds, "-" * (seconds < 0) + label)
    year = np.datetime64(math.floor(seconds), "s").astype("M8[Y]")
    start, stop = np.arange(year, year + np.timedelta64(2, "Y")).astype("M8[s]").astype(np.int64)
    years = 1970 + year.astype(np.int64) + (seconds - start) / (stop - start)
    return LabeledNumber(float(years), encoder.format_threshold(value, 3).replace("T", " "))
