"""The axes of a partial dependence grid, as the user's values and as the forest reads them."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from gpuforest._runtime.arrays import to_host
from gpuforest.data import names as naming
from gpuforest.data.columns import Column
from gpuforest.data.dataset import Dataset
from gpuforest.data.encoders import (
    DEFAULT_NUMERIC_ENCODER,
    CategoricalEncoder,
    ColumnEncoder,
    NumericEncoder,
)
from gpuforest.data.scalars import normalize_scalar, sort_categories, to_category
from gpuforest.data.schema import Schema
from gpuforest.data.sources import Source


class Axis(NamedTuple):
    column: int
    name: str
    values: np.ndarray  # as returned in `grid_values`
    encoded: np.ndarray  # the same values as in a `Dataset`, in its dtype
    is_categorical: bool
    encoder: NumericEncoder | None  # None if the model reads the column as categories


@dataclass(frozen=True)
class AxisOptions:
    """The arguments of `partial_dependence` that determine the grid."""

    features: Any
    categorical_features: Any
    feature_names: Any
    percentiles: Any
    grid_resolution: int
    custom_values: Mapping[Any, Any] | None


def build_axes(schema: Schema, X: Any, dataset: Dataset, options: AxisOptions) -> list[Axis]:
    """Return one axis per feature. `dataset` is the encoded `X`."""
    _check_spacing(options)
    source, n_columns = schema.open_source(X), schema.n_features
    names = _resolve_names(schema, source, options.feature_names)
    is_single = isinstance(options.features, str | int | np.integer)
    features = [options.features] if is_single else options.features
    columns = naming.resolve_features(features, names, n_columns).tolist()
    if len(columns) > 2:
        raise ValueError(f"features must select one or two columns, got {options.features!r}.")
    name_list = None if names is None else names.tolist()
    categorical = naming.resolve_categorical_columns(
        options.categorical_features, name_list, n_columns
    )
    custom_values = {
        column: values
        for key, values in (options.custom_values or {}).items()
        for column in naming.select_columns("custom_values", [key], name_list, n_columns)
    }
    axes = []
    for column in columns:
        encoders = schema.column_encoders
        encoder = encoders[column] if encoders else DEFAULT_NUMERIC_ENCODER
        is_categorical = column in categorical or isinstance(encoder, CategoricalEncoder)
        with naming.name_column_in_errors(name_list, column), source.use_device():
            if column in custom_values:
                values = _convert_custom_values(custom_values[column])
                encoded = _encode_values(encoder, values)
            elif isinstance(encoder, CategoricalEncoder):
                values = _list_categories(encoder, source.get_column(column))
                encoded = _encode_values(encoder, values)
            else:
                numbers = _read_numbers(dataset, column)
                raw_dtype = _get_raw_dtype(source.get_column(column))
                values, encoded = _space_numbers(
                    encoder, numbers, raw_dtype, is_categorical, options
                )
            with np.errstate(over="ignore"):
                encoded = encoded.astype(dataset.values.dtype)
            if np.isinf(encoded).any():
                raise ValueError(f"Its grid has a value that is infinite as {encoded.dtype}.")
        name = f"x{column}" if name_list is None else name_list[column]
        is_categorical |= values.dtype == bool
        numeric_encoder = encoder if isinstance(encoder, NumericEncoder) else None
        axes.append(Axis(column, name, values, encoded, is_categorical, numeric_encoder))
    return axes


def _check_spacing(options: AxisOptions) -> None:
    percentiles, resolution = options.percentiles, options.grid_resolution
    if np.shape(percentiles) != (2,) or not 0 <= percentiles[0] < percentiles[1] <= 1:
        raise ValueError(
            f"percentiles must be two increasing numbers from 0 to 1, got {percentiles!r}."
        )
    if not isinstance(resolution, int | np.integer) or resolution < 2:
        raise ValueError(f"grid_resolution must be an integer of at least 2, got {resolution!r}.")


def _resolve_names(schema: Schema, source: Source, feature_names: Any) -> np.ndarray | None:
    if feature_names is None:
        if schema.names is not None:
            return schema.names
        names = naming.get_feature_names(source.names)
        return None if names is None else np.array(names, object)
    if np.shape(feature_names) != (schema.n_features,):
        raise ValueError(
            f"feature_names must have shape ({schema.n_features},), got {np.shape(feature_names)}."
        )
    return np.array(list(map(str, feature_names)), object)


def _convert_custom_values(values: Any) -> np.ndarray:
    values = to_host(values)
    has_text = isinstance(values, Iterable) and any(isinstance(value, str) for value in values)
    array = np.array(values, object if has_text else None)
    if array.ndim != 1 or not len(array):
        raise ValueError(f"Its custom_values must be 1-D and not empty, got shape {array.shape}.")
    return array


def _encode_values(encoder: ColumnEncoder, values: np.ndarray) -> np.ndarray:
    # The grid of a column of text such as "5%" consists of numbers, so those are valid too.
    for_numbers = replace(encoder, symbol="") if isinstance(encoder, NumericEncoder) else encoder
    return np.array(
        [
            (encoder if isinstance(scalar, str) else for_numbers).encode_scalar(scalar)
            for scalar in map(normalize_scalar, values)
        ],
        np.float64,
    )


def _list_categories(encoder: CategoricalEncoder, column: Column) -> np.ndarray:
    """Return the categories that occur, sorted, and then NaN if a value is missing."""
    counts = [
        (to_category(scalar), count)
        for scalar, count in column.count_values()
        if not math.isnan(encoder.encode_scalar(scalar))
    ]
    categories = sort_categories({category for category, _ in counts})
    if sum(count for _, count in counts) < len(column.values):
        return np.array([*categories, math.nan], object)
    is_numeric = not any(isinstance(category, str) for category in categories)
    return np.array(categories, None if is_numeric else object)


def _read_numbers(dataset: Dataset, column: int) -> np.ndarray:
    if dataset.is_sparse:
        numbers = dataset.values[:, [column]].toarray()[:, 0]
    else:
        numbers = to_host(dataset.values[:, column])
    if np.isinf(numbers).any():
        raise ValueError("It contains infinity. Use a finite number, or NaN for missing.")
    return numbers


def _get_raw_dtype(column: Column) -> np.dtype:
    return np.dtype(object) if column.scalars is not None else column.values.dtype


def _space_numbers(
    encoder: NumericEncoder,
    numbers: np.ndarray,
    raw_dtype: np.dtype,
    is_categorical: bool,
    options: AxisOptions,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the values and the encoded values of an ordered column, by scikit-learn's rule."""
    is_unshifted_number = encoder.unit == "number" and not encoder.origin
    numbers = numbers.astype(
        raw_dtype if is_unshifted_number and raw_dtype.kind == "f" else np.float64
    )
    points = np.unique(numbers)
    is_integral = bool((np.isnan(points) | (points == np.round(points))).all())
    if not is_categorical and len(points) >= options.grid_resolution:
        low, high = np.nanquantile(numbers, options.percentiles)
        if low == high:
            raise ValueError(
                f"Its percentiles {options.percentiles} are equal, so they span no grid. Choose "
                "percentiles that are further apart, or pass custom_values."
            )
        points = np.linspace(low, high, options.grid_resolution)
        if is_integral and not is_unshifted_number:
            points = np.round(points)
    elif is_unshifted_number and raw_dtype.kind in "iub" and not np.isnan(points[-1]):
        return points.astype(raw_dtype), points
    if is_unshifted_number:
        return points, points
    values = _decode_points(encoder, points, is_integral)
    return values, _encode_values(encoder, values)


def _decode_points(encoder: NumericEncoder, points: np.ndarray, is_integral: bool) -> np.ndarray:
    """Return encoded `points` as dates, durations, or integers that float64 cannot represent."""
    is_missing = np.isnan(points)
    if encoder.unit == "number":
        numbers = [x if math.isnan(x) else encoder.origin + round(x) for x in points.tolist()]
        return np.array(numbers, object if is_missing.any() else None)
    points = np.where(is_missing, 0, points)
    seconds = np.floor(points)
    kind = "M" if encoder.unit == "date" else "m"
    times = (seconds.astype(np.int64) + encoder.origin).astype(f"{kind}8[s]")
    if not is_integral:
        unit, scale = ("ns", 1e9) if encoder.origin or kind == "m" else ("us", 1e6)
        times = times + np.round((points - seconds) * scale).astype(np.int64).astype(f"m8[{unit}]")
    times[is_missing] = "NaT"
    return times
