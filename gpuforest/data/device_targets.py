"""Encoding of targets and weights that are on a GPU, without downloading them.

These functions return None for values that are invalid or unusual. `targets.py` then reads them on
the host, which has the error messages.
"""

from typing import Any, NamedTuple

import numpy as np
from narwhals import dependencies

from gpuforest._runtime.arrays import Array, get_array_module, is_on_device, to_host
from gpuforest.data.columns import has_subnormals
from gpuforest.data.cudf_columns import factorize_cudf_series, read_cudf_series
from gpuforest.data.sources import as_array

MAX_TARGET = 1e150  # its square is finite, with a margin
_COUNTABLE_RANGE = 2**16  # labels within this range are counted, not sorted


class DeviceTargets(NamedTuple):
    """Wraps `y` or `sample_weight` to request device arrays from the readers in `targets.py`."""

    y: Any
    ordinal: int  # the current GPU. Targets on another GPU pass through the host.

    @property
    def shape(self) -> tuple[int, ...]:
        return getattr(self.y, "shape", ())


class DeviceOutput(NamedTuple):
    values: Array
    distinct: np.ndarray | None = None  # if set, `values` are indices into it


def split_device_outputs(targets: DeviceTargets, n_rows: int) -> list[DeviceOutput] | None:
    """Return each output of `targets.y`, if all are on the current GPU and have no nulls."""
    y = targets.y
    if dependencies.is_cudf_series(y):
        outputs = [_read_cudf_output(y)]
    elif dependencies.is_cudf_dataframe(y):
        outputs = [_read_cudf_output(y[name]) for name in y.columns]
    elif hasattr(type(y), "__dlpack_device__") or hasattr(type(y), "__cuda_array_interface__"):
        if not is_on_device(values := as_array(y)) or values.ndim not in (1, 2):
            return None
        outputs = [DeviceOutput(column) for column in ([values] if values.ndim == 1 else values.T)]
    else:
        return None
    usable = [
        output
        for output in outputs
        if output is not None
        and len(output.values) == n_rows
        and output.values.dtype.kind in "fiub"
        and output.values.device.id == targets.ordinal
        and not has_subnormals(output.values)
    ]
    return usable if usable and len(usable) == len(outputs) else None


def _read_cudf_output(series: Any) -> DeviceOutput | None:
    if series.null_count:
        return None
    if (factorized := factorize_cudf_series(series)) is not None:
        return DeviceOutput(factorized[0], np.asarray(factorized[1].to_pandas()))
    column = read_cudf_series(series)
    return None if column is None else DeviceOutput(column.values)


def convert_regression_outputs(outputs: list[DeviceOutput]) -> Array | None:
    """Return float64 device targets of shape (n_rows, n_outputs)."""
    if any(output.distinct is not None for output in outputs):
        return None
    xp = get_array_module(outputs[0].values)
    targets = xp.empty((len(outputs[0].values), len(outputs)), np.float64)
    for index, output in enumerate(outputs):
        targets[:, index] = output.values
    return targets if ((targets >= -MAX_TARGET) & (targets <= MAX_TARGET)).all() else None  # sync


def convert_device_weights(weights: DeviceTargets, n_rows: int) -> Array | None:
    """Return a float64 device copy of shape (n_rows,)."""
    outputs = split_device_outputs(weights, n_rows)
    if (
        outputs is None
        or outputs[0].distinct is not None
        or dependencies.is_cudf_dataframe(weights.y)
    ):
        return None
    if not dependencies.is_cudf_series(weights.y) and as_array(weights.y).ndim != 1:
        return None
    values = outputs[0].values.astype(np.float64, order="C")
    return (
        values if ((values >= 0) & (values < np.inf)).all() & (values > 0).any() else None
    )  # sync


def count_device_labels(labels: Array) -> tuple[np.ndarray, Array] | None:
    """Apply `count_labels` if all `labels` are integers."""
    integers = labels.astype(np.int64)
    if labels.dtype.kind == "f" and not (integers.astype(labels.dtype) == labels).all():  # sync
        return None
    return count_labels(labels, float(labels.min()), float(labels.max()))  # sync


def count_labels(
    labels: Array, min_value: float, max_value: float
) -> tuple[np.ndarray, Array] | None:
    """Return the sorted classes, and each integer label's class index on the device of `labels`."""
    if not (max_value - min_value < _COUNTABLE_RANGE and abs(min_value) < 2**52):
        return None
    xp, offsets = get_array_module(labels), labels.astype(np.intp, copy=False)
    offsets = offsets - int(min_value) if min_value else offsets
    is_present = xp.zeros(int(max_value - min_value) + 1, bool)
    is_present[offsets] = True
    is_present = to_host(is_present)
    classes = (np.flatnonzero(is_present) + int(min_value)).astype(labels.dtype)
    return classes, offsets if is_present.all() else xp.asarray(np.cumsum(is_present) - 1)[offsets]
