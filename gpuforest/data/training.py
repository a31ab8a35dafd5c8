"""Encoding of the training data, which determines the `Schema`."""

from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse

from gpuforest._runtime.arrays import Array, get_array_module, to_host
from gpuforest._runtime.warning import warn_caller
from gpuforest.data import names as naming
from gpuforest.data.columns import ColumnStacker, stack_columns, to_same_device
from gpuforest.data.dataset import MAX_ROWS, Dataset
from gpuforest.data.encoders import DEFAULT_NUMERIC_ENCODER, MAX_EXACT_INTEGER, ColumnEncoder
from gpuforest.data.frames import open_source
from gpuforest.data.inference import fit_encoder
from gpuforest.data.schema import Schema
from gpuforest.data.sources import Source, prefetch_columns
from gpuforest.data.targets import find_nonzero_rows, read_weights


def read_training(
    X: Any,
    categorical_features: Any = None,
    weights: Any = None,
    stack: ColumnStacker | None = None,
) -> tuple[Dataset, Schema]:
    """Return the encoded X and its schema. Rows of weight zero do not influence the schema.

    `stack` may upload the columns of a frame.
    """
    source = open_source(X)
    n_rows, n_columns = source.shape
    if n_rows > MAX_ROWS:
        raise ValueError(f"X has {n_rows:,} rows; fit supports at most {MAX_ROWS:,}.")
    names = naming.get_feature_names(source.names)
    naming.check_delimiter(names)
    declared = naming.resolve_categorical_columns(categorical_features, names, n_columns)
    if declared and source.is_sparse:
        raise ValueError("categorical_features requires a dense X. Pass X.toarray().")
    weighted_rows = find_nonzero_rows(read_weights(weights, n_rows))
    with source.use_device():
        reads_columns = declared or (stack and source.has_long_columns())
        values = None if reads_columns else source.to_numeric()
        encoders = None
        if values is not None and source.has_wide_integers():
            if scipy.sparse.issparse(values):
                _check_sparse_integers(source, values)
            elif _get_max_magnitude(values) >= MAX_EXACT_INTEGER:
                values = None
        may_change_type = source.names is not None or values is None
        all_missing_columns: tuple[int, ...] = ()
        if values is None:
            columns, encoders = _fit_columns(source, declared, weighted_rows, stack)
            values = stack.stack_columns(columns) if stack else stack_columns(columns)
        # The columns of a numeric array cannot have another type at predict.
        if may_change_type and not source.from_device and not scipy.sparse.issparse(values):
            all_missing_columns = _find_all_missing_columns(values, weighted_rows)
    schema = replace(
        Schema.numeric(n_columns, names),
        column_encoders=encoders,
        all_missing_columns=all_missing_columns,
        non_string_labels=naming.get_non_string_labels(source.names),
    )
    return Dataset(values, schema.category_counts, schema.names, source.from_device), schema


def _get_max_magnitude(values: Array) -> float:
    if isinstance(values, np.ndarray):  # a frame's other columns may contain NaN
        return max(-np.fmin.reduce(values, axis=None), np.fmax.reduce(values, axis=None))
    return max(-float(values.min()), float(values.max()))  # sync


def _find_all_missing_columns(values: Array, weighted_rows: Array | None) -> tuple[int, ...]:
    first_row = to_host(values[0 if weighted_rows is None else int(to_host(weighted_rows[0]))])
    candidates = np.flatnonzero(np.isnan(first_row)).tolist()
    rows: Any = slice(None)
    if candidates and weighted_rows is not None:
        rows = to_same_device(values, weighted_rows)
    xp = get_array_module(values)
    return tuple(index for index in candidates if xp.isnan(values[rows, index]).all())  # sync


def _fit_columns(
    source: Source,
    declared: set[int],
    weighted_rows: Array | None,
    stack: ColumnStacker | None,
) -> tuple[list[Array], tuple[ColumnEncoder, ...] | None]:
    columns, encoders, get_column = [], [], prefetch_columns(source, stack)
    for index in range(source.shape[1]):
        with naming.name_column_in_errors(source.names, index):
            encoder, encoded, is_lossless = fit_encoder(
                get_column(index), weighted_rows, index in declared
            )
        columns.append(encoded)
        encoders.append(encoder)
        if not is_lossless:
            _warn_precision_loss(source.names, index)
    all_default = set(encoders) == {DEFAULT_NUMERIC_ENCODER}
    return columns, None if all_default else tuple(encoders)


def _check_sparse_integers(source: Source, values: Any) -> None:
    # Subtracting an origin would make the matrix dense, so precision loss is only reported.
    for index in np.unique(values.indices[np.abs(values.data) >= MAX_EXACT_INTEGER]).tolist():
        encoder, _, is_lossless = fit_encoder(source.get_column(index))
        if encoder != DEFAULT_NUMERIC_ENCODER or not is_lossless:
            _warn_precision_loss(source.names, index)


def _warn_precision_loss(names: list[Any] | None, index: int) -> None:
    warn_caller(
        f"Column {naming.format_column(names, index)} of X contains distinct values that are equal "
        "in float64, so no split separates them. Subtract a base value, or split the column."
    )
