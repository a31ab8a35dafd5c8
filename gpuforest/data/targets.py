"""Validation of class labels, regression targets, sample weights and groups.

Results are on the host, unless the argument is wrapped in `DeviceTargets`.
"""

from typing import Any

import narwhals as nw
import numpy as np
from narwhals import dependencies

from gpuforest._runtime.arrays import Array, get_array_module, to_host
from gpuforest.data.columns import factorize_objects
from gpuforest.data.device_targets import (
    MAX_TARGET,
    DeviceOutput,
    DeviceTargets,
    convert_device_weights,
    convert_regression_outputs,
    count_device_labels,
    count_labels,
    split_device_outputs,
)
from gpuforest.data.frames import factorize_strings
from gpuforest.data.scalars import normalize_scalar
from gpuforest.data.sources import as_array, is_sparse

_SAMPLED_LABELS = 1024


def read_labels(y: Any, n_rows: int) -> tuple[Array, list[np.ndarray]]:
    """Return int32 class indices of shape (n_rows, n_outputs), and each output's sorted classes."""
    if isinstance(y, DeviceTargets):
        device_outputs = split_device_outputs(y, n_rows)
        return (device_outputs and _read_device_labels(device_outputs)) or read_labels(y.y, n_rows)
    if (factorized := _factorize_text(y)) is not None and len(factorized[0]) == n_rows:
        indices, distinct = factorized
        class_indices, all_classes = _read_host_labels(distinct, len(distinct))
        return class_indices.take(indices, axis=0), all_classes
    return _read_host_labels(y, n_rows)


def _read_host_labels(y: Any, n_rows: int) -> tuple[np.ndarray, list[np.ndarray]]:
    outputs = _split_outputs(y, n_rows)
    class_indices = np.empty((n_rows, len(outputs)), np.int32)
    all_classes = []
    for output, (name, labels) in enumerate(outputs):
        classes, class_indices[:, output] = _encode_labels(labels, name)
        all_classes.append(classes)
    return class_indices, all_classes


def _read_device_labels(outputs: list[DeviceOutput]) -> tuple[Array, list[np.ndarray]] | None:
    xp, all_classes = get_array_module(outputs[0].values), []
    class_indices = xp.empty((len(outputs[0].values), len(outputs)), np.int32)
    for output, (labels, distinct) in enumerate(outputs):
        if (counted := count_device_labels(labels)) is None:
            return None
        classes, indices = counted
        if distinct is not None:
            classes, ranks = _encode_labels(distinct[classes], "y")
            indices = xp.asarray(ranks)[indices]
        class_indices[:, output] = indices
        all_classes.append(classes)
    return class_indices, all_classes


def _factorize_text(y: Any) -> tuple[np.ndarray, Any] | None:
    """Return indices into the distinct values of 1-D text or categories, or None for other `y`.

    The distinct values convert to the same NumPy dtype as `y`. No string is created per row.
    """
    if isinstance(y, list | tuple) and y and type(y[0]) is str:
        indices, distinct = factorize_objects(y)
        return (indices, distinct) if set(map(type, distinct)) == {str} else None
    if dependencies.is_pandas_series(y):
        pandas = dependencies.get_pandas()
        is_encoded = isinstance(y.array, pandas.Categorical | pandas.arrays.ArrowExtensionArray)
        if not is_encoded or y.dtype.kind not in "OU" or y.hasnans:
            return None
        indices, distinct = y.array.factorize()
        return indices, pandas.Series(distinct, name=y.name)
    if (pyarrow := dependencies.get_pyarrow()) and isinstance(y, pyarrow.Array):
        y = pyarrow.chunked_array([y])
    is_polars = dependencies.is_polars_series(y)
    if not is_polars and not dependencies.is_pyarrow_chunked_array(y):
        return None
    series = nw.from_native(y, series_only=True)
    is_text = series.dtype == nw.String or (is_polars and series.dtype in (nw.Categorical, nw.Enum))
    if not is_text or series.null_count() or not len(series):
        return None
    indices, distinct = factorize_strings(series.cast(nw.String) if is_polars else series)
    return indices, type(y)(y.name, distinct, y.dtype) if is_polars else np.array(distinct, object)


def read_regression_targets(y: Any, n_rows: int) -> Array:
    """Return float64 targets of shape (n_rows, n_outputs)."""
    if isinstance(y, DeviceTargets):
        device_outputs = split_device_outputs(y, n_rows)
        targets = device_outputs and convert_regression_outputs(device_outputs)
        return read_regression_targets(y.y, n_rows) if targets is None else targets
    outputs = _split_outputs(y, n_rows)
    targets = np.empty((n_rows, len(outputs)))
    for output, (name, values) in enumerate(outputs):
        targets[:, output] = floats = _convert_to_floats(values, name)
        if max(map(abs, _get_finite_range(floats, name))) > MAX_TARGET:
            raise ValueError(f"Input {name} contains values beyond {MAX_TARGET:g}. Rescale it.")
    return targets


def read_weights(weights: Any, n_rows: int) -> Array | None:
    """Return a float64 copy of shape (n_rows,). A model stores it to reproduce its samples."""
    if weights is None:
        return None
    if isinstance(weights, DeviceTargets):
        device_values = convert_device_weights(weights, n_rows)
        return read_weights(weights.y, n_rows) if device_values is None else device_values
    if dependencies.is_cudf_series(weights):
        weights = weights.to_pandas()  # a series with nulls has no device array
    values = np.array(_convert_to_floats(to_host(as_array(weights)), "sample_weight"))
    if values.ndim == 0:
        values = np.full(n_rows, values)
    if values.shape != (n_rows,):
        raise ValueError(f"sample_weight.shape == {values.shape}, expected {(n_rows,)}.")
    min_value, max_value = _get_finite_range(values, "sample_weight")
    if min_value < 0:
        raise ValueError("Negative values in data passed to sample_weight.")
    if max_value == 0:
        raise ValueError("Every sample_weight is zero. At least one weight must be positive.")
    return values


def find_nonzero_rows(weights: Array | None) -> Array | None:
    """Return the indices of the nonzero `weights` on their device, or None if that is all rows."""
    if weights is None or weights.all():  # sync
        return None
    return get_array_module(weights).flatnonzero(weights)


def read_groups(groups: Any, n_rows: int) -> np.ndarray | None:
    """Return int32 group indices of shape (n_rows,), in order of each group's first row."""
    if groups is None:
        return None
    if dependencies.is_cudf_series(groups):
        groups = groups.to_pandas()
    # NumPy would convert a list of mixed labels, such as strings and NaN, to strings.
    is_sequence = isinstance(groups, list | tuple)
    labels = np.array(groups, object) if is_sequence else to_host(as_array(groups))
    if labels.shape not in ((n_rows,), (n_rows, 1)):
        raise ValueError(f"groups.shape == {labels.shape}, expected {(n_rows,)}.")
    labels = labels.ravel()
    if labels.dtype.kind in "OT":
        indices, distinct = factorize_objects(labels.tolist())
        has_missing = any(normalize_scalar(label) is None for label in distinct)
    else:
        distinct_labels, first_rows, inverse = np.unique(labels, True, True)
        indices = np.argsort(np.argsort(first_rows))[inverse]
        has_missing = labels.dtype.kind in "fcMm" and bool(np.isnan(distinct_labels).any())
    if has_missing:
        raise ValueError("groups contains missing values. Give each such row its own label.")
    return indices.astype(np.int32)


def _split_outputs(y: Any, n_rows: int) -> list[tuple[str, np.ndarray]]:
    """Return each output's name for error messages, and its values."""
    if y is None:
        raise ValueError("This estimator requires y to be passed, but the target y is None.")
    if is_sparse(y):
        raise ValueError("A sparse y is not supported. Pass y.toarray().")
    if dependencies.is_cudf_series(y) or dependencies.is_cudf_dataframe(y):
        y = y.to_pandas()  # strings and categories have no device array
    # Each column of a frame has its own dtype.
    if dependencies.is_pandas_dataframe(y):  # labels may repeat
        columns = [(label, np.asarray(series)) for label, series in y.items()]
    elif dependencies.is_polars_dataframe(y) or dependencies.is_pyarrow_table(y):
        frame = nw.from_native(y, eager_only=True)
        columns = [(series.name, series.to_numpy()) for series in frame.iter_columns()]
    else:
        values = to_host(as_array(y))
        if isinstance(y, list | tuple) and values.dtype.kind == "U" and "nan" in values:
            values = np.array(y, object)  # NumPy converts a NaN among strings to "nan"
        if values.ndim not in (1, 2):
            raise ValueError(
                f"y should be a 1d array or a 2d one, but its shape is {values.shape}."
            )
        name = getattr(y, "name", None) or None
        columns = [(name, values)] if values.ndim == 1 else list(enumerate(values.T))
    if not columns:
        raise ValueError("y has no columns.")
    if len(columns[0][1]) != n_rows:
        raise ValueError(
            "Found input variables with inconsistent numbers of samples: "
            f"X has {n_rows} and y has {len(columns[0][1])}."
        )
    return [("y" if name is None else f"y (column {name!r})", values) for name, values in columns]


def _convert_to_floats(values: np.ndarray, name: str) -> np.ndarray:
    if values.dtype.kind == "c":
        raise ValueError(f"Complex data not supported in {name}.")
    if values.dtype.kind in "Mm":
        raise ValueError(f"Input {name} must contain numbers, got dtype {values.dtype}.")
    try:
        return values.astype(np.float64, copy=False)
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"Input {name} must contain numbers, none missing: {error}") from None


def _get_finite_range(values: np.ndarray, name: str) -> tuple[float, float]:
    min_value, max_value = float(values.min()), float(values.max())
    if np.isnan(min_value):
        raise ValueError(f"Input {name} contains NaN.")
    if np.isinf(min_value) or np.isinf(max_value):
        raise ValueError(f"Input {name} contains infinity.")
    return min_value, max_value


def _encode_labels(labels: np.ndarray, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted classes, and the class index of each label."""
    kind = labels.dtype.kind
    if kind in "OT":
        return _encode_object_labels(labels, name)
    if kind == "c":
        raise ValueError(f"Complex data not supported in {name}.")
    if kind in "Mm" and np.isnat(labels).any():
        raise ValueError(f"Input {name} contains NaN.")
    if kind in "fiub":
        min_value, max_value = _get_finite_range(labels, name)
        if kind == "f" and (labels != np.floor(labels)).any():
            raise ValueError(
                f"Unknown label type: continuous. A classifier requires discrete classes, but "
                f"{name} contains non-integer values. Use a regressor."
            )
        if (counted := count_labels(labels, min_value, max_value)) is not None:
            return counted
    if kind in "US":
        return _encode_string_labels(labels)
    return np.unique(labels, return_inverse=True)


def _encode_string_labels(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Search for each label among the classes of a sample, which is faster than a sort."""
    classes = np.unique(labels[:: 1 + len(labels) // _SAMPLED_LABELS])
    indices = classes[:-1].searchsorted(labels)
    if len(missed := labels[classes[indices] != labels]):
        classes = np.union1d(classes, missed)
        indices = classes.searchsorted(labels)
    return classes, indices


def _encode_object_labels(labels: np.ndarray, name: str) -> tuple[np.ndarray, np.ndarray]:
    indices, distinct = factorize_objects(labels.tolist())
    scalars = [normalize_scalar(label) for label in distinct]
    if None in scalars:
        raise ValueError(f"Input {name} contains NaN.")
    if all(type(scalar) in (bool, int, float) for scalar in scalars):
        # scikit-learn's metrics reject numbers of dtype object.
        numeric_labels = np.array(scalars)
        if numeric_labels.dtype != object:
            classes, ranks = _encode_labels(numeric_labels, name)
            return classes, ranks[indices]
    try:
        classes, ranks = np.unique(np.fromiter(distinct, object), return_inverse=True)
    except TypeError as error:
        raise ValueError(f"Unknown label type: {name} mixes types: {error}") from None
    return classes, ranks[indices]
