"""Selecting the response that a plot shows, and the text that labels it and its features."""

from typing import Any

import numpy as np
import scipy.sparse

from gpuforest._runtime.arrays import to_host
from gpuforest.data.records import is_mapping, is_record_list
from gpuforest.data.scalars import to_category
from gpuforest.estimators.base import BaseTreeEstimator

_MISSING_TEXTS = ("nan", "NaT", "<NA>")  # as NumPy and pandas print missing values


def compute_explanation(
    model: BaseTreeEstimator, row: Any, output: int, target: Any
) -> tuple[np.ndarray, float, str]:
    """Return the row's SHAP values, of shape (n_features,), their expected value and a label."""
    values, expected = model.shap_values(row), model.expected_value_
    if output not in range(model.n_outputs_):
        raise ValueError(f"output must be from 0 to {model.n_outputs_ - 1}, got {output!r}.")
    is_multioutput = model.n_outputs_ > 1
    if not model.forest_.n_classes:
        if target is not None:
            raise ValueError(
                f"target={target!r} selects a class, but the model is not a classifier."
            )
        label = (
            "Path length (shorter is more anomalous)"
            if model.forest_.is_isolation_forest
            else "Prediction"
        )
        by_output = to_host(values).reshape(model.n_features_in_, -1)
        return by_output[:, output], np.ravel(expected)[output], label
    classes = model.classes_
    if is_multioutput:
        values, expected, classes = values[output], expected[output], classes[output]
    values, classes = to_host(values)[0], to_host(classes).tolist()
    if target is not None and target not in classes:
        raise ValueError(f"target must be one of the classes {classes}, got {target!r}.")
    # Rounded, so that a tie goes to the first class, as in `predict`.
    predicted = np.round(expected + values.sum(axis=0), 10).argmax()
    column = predicted if target is None else classes.index(target)
    quantity = (
        "Probability" if model._get_state().calibration is None else "Uncalibrated probability"
    )
    return values[:, column], expected[column], f"{quantity} of class {classes[column]}"


def select_response(model: BaseTreeEstimator, output: int, target: Any) -> tuple[int, str]:
    """Return the index of a class or a regressor's output, and its label."""
    state = model._get_state()
    n_outputs = len(state.classes) or state.forest.value_count
    if output not in range(n_outputs):
        raise ValueError(f"output must be from 0 to {n_outputs - 1}, got {output!r}.")
    if not state.classes:
        if target is not None:
            raise ValueError(
                f"target={target!r} selects a class, but the model is not a classifier."
            )
        if state.isolation is not None:
            return 0, "Decision function (lower is more anomalous)"
        return int(output), "Prediction" + f" of output {output}" * (n_outputs > 1)
    classes = to_host(state.classes[0]).tolist()
    if target is None and len(classes) <= 2:
        target = classes[-1]
    if target not in classes:
        raise ValueError(f"target must be one of the classes {classes}, got {target!r}.")
    return classes.index(target), f"Probability of class {target}"


def get_feature_names(model: BaseTreeEstimator) -> np.ndarray:
    default_names = [f"x{feature}" for feature in range(model.n_features_in_)]
    return np.asarray(getattr(model, "feature_names_in_", default_names))


def format_feature_values(model: BaseTreeEstimator, row: Any, features: np.ndarray) -> list[str]:
    if is_mapping(row) or is_record_list(row):
        source = model._get_state().schema.open_source(row)
        counts = (source.get_column(index).count_values() for index in range(source.shape[1]))
        row = [[to_category(pairs[0][0]) if pairs else None for pairs in counts]]
    row = row.toarray() if scipy.sparse.issparse(row) else to_host(row)
    values = row.row(0) if hasattr(row, "row") else np.asarray(row, dtype=object)[0]  # polars
    names = []
    for feature, name in zip(features, get_feature_names(model)[features], strict=True):
        value = np.nan if values[feature] is None else values[feature]
        text = (
            format_number(float(value), 4) if isinstance(value, float | np.floating) else str(value)
        )
        names.append(f"{name} is missing" if text in _MISSING_TEXTS else f"{name} = {text}")
    return names


def format_number(value: float, digits: int) -> str:
    return f"{value:,.0f}" if 10 ** (digits - 1) <= abs(value) < 1e12 else f"{value:.{digits}g}"
