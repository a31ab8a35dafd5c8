"""Partial dependence: the response of each row at each cell of a grid, and its mean."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from sklearn.utils import Bunch

from gpuforest._runtime.arrays import Array, to_host
from gpuforest._runtime.memory import get_host_memory_bytes
from gpuforest._runtime.threads import make_slices
from gpuforest.backends import Backend
from gpuforest.backends.grid import MAX_GRID_CELLS, Grid, build_grid
from gpuforest.data.dataset import Dataset
from gpuforest.inspection.chunks import get_scratch_bytes
from gpuforest.inspection.dependence_axes import Axis
from gpuforest.inspection.new_categories import replace_new_categories
from gpuforest.model.forest import Forest
from gpuforest.training.grow import ProgressCallback

MAX_CHUNK_ROWS = 1 << 14  # enough to fill a GPU, and few enough for the progress to move
_CHUNK_COPIES = 4  # the means, and the copies that convert and expand them


class Response(NamedTuple):
    """How mean leaf values become the response."""

    outputs: range  # the values to report
    # Converts the means, (n, value_count), in place. None if they are the response.
    convert: Callable[[Array], None] | None = None


def compute_partial_dependence(
    backend: Backend,
    forest: Forest,
    dataset: Dataset,
    axes: list[Axis],
    response: Response,
    weights: np.ndarray | None,
    kind: str,
    max_rows: int | None,
    progress: ProgressCallback,
) -> Bunch:
    """Return scikit-learn's result fields, on the host.

    `individual` has at most `max_rows` rows, evenly spaced in `dataset`.
    """
    n_outputs, grid_shape = len(response.outputs), tuple(len(axis.values) for axis in axes)
    n_kept = 0 if kind == "average" else min(dataset.n_rows, max_rows or dataset.n_rows)
    _check_result_size((n_outputs, max(n_kept, 1), *grid_shape))
    kept_rows = np.arange(n_kept) * dataset.n_rows // max(n_kept, 1)
    summed = response.outputs if response.convert is None else range(forest.value_count)
    grid, cell_index, cell_scales = _prepare_grid(forest, axes, summed)
    n_cells = grid.n_outer * grid.n_inner
    weights = np.ones(dataset.n_rows) if weights is None else weights / weights.max()
    totals = backend.xp.zeros((n_outputs, n_cells), np.float64)
    individual = np.empty((n_outputs, n_kept, len(cell_index)))

    row_bytes = 8 * (_CHUNK_COPIES * len(summed) * len(cell_index) + dataset.n_columns)
    chunk_rows = min(MAX_CHUNK_ROWS, max(1, get_scratch_bytes(backend) // row_bytes))
    for rows in make_slices(dataset.n_rows, chunk_rows):
        values = _predict_chunk(backend, forest, dataset.take(rows), grid, cell_scales)
        if response.convert is not None:
            values = _convert_means(backend, values, response)
        if kind != "individual":
            backend.dependence_stage.add_weighted_rows(backend, values, weights[rows], totals)
        first, stop = kept_rows.searchsorted([rows.start, rows.stop])
        if first < stop:
            values = to_host(values)[kept_rows[first:stop] - rows.start]
            individual[:, first:stop] = values.take(cell_index, axis=2).transpose(1, 0, 2)
        del values  # before the next chunk is allocated
        progress(rows.stop - rows.start)

    result = Bunch(grid_values=[axis.values for axis in axes])
    if kind != "individual":
        average = to_host(totals).take(cell_index, axis=1) / weights.sum()
        result["average"] = average.reshape(n_outputs, *grid_shape)
    if kind != "average":
        result["individual"] = individual.reshape(n_outputs, n_kept, *grid_shape)
    return result


def _check_result_size(shape: tuple[int, ...]) -> None:
    n_cells = math.prod(shape[2:])
    # The scratch memory for one row is as large as a few rows of the result.
    required_bytes = 8 * n_cells * (shape[0] * (shape[1] + _CHUNK_COPIES) + 8)
    if n_cells > MAX_GRID_CELLS or required_bytes > get_host_memory_bytes():
        raise MemoryError(
            f"A partial dependence of shape {shape} needs {required_bytes / 1e9:,.1f} GB, which is "
            "too large. Pass fewer rows, a smaller grid_resolution, fewer custom_values, or "
            "kind='average'."
        )


def _prepare_grid(
    forest: Forest, axes: list[Axis], outputs: range
) -> tuple[Grid, np.ndarray, np.ndarray | None]:
    """Return the grid of distinct values, and the index in it of each cell of `axes`.

    The third result is each cell's scale in an isolation forest with rules for new categories.
    """
    points, scales, cell_index = [], np.ones(1), np.zeros(1, np.intp)
    for axis in axes:
        distinct, inverse = np.unique(axis.encoded, return_inverse=True)
        axis_scales = np.ones(len(distinct))
        if forest.new_category_code is not None and forest.new_category_scale is not None:
            assert forest.category_counts is not None
            is_new = (distinct < 0) & (forest.category_counts[axis.column] > 0)
            distinct[is_new] = forest.new_category_code[axis.column]
            axis_scales[is_new] = forest.new_category_scale[axis.column]
        points.append(distinct)
        scales = np.minimum.outer(scales, axis_scales).ravel()
        cell_index = np.add.outer(cell_index * len(distinct), inverse).ravel()
    grid = build_grid(forest, [axis.column for axis in axes], points, outputs)
    return grid, cell_index, None if forest.new_category_code is None else scales


def _predict_chunk(
    backend: Backend, forest: Forest, dataset: Dataset, grid: Grid, cell_scales: np.ndarray | None
) -> Array:
    """Return the mean leaf values, or the scaled path lengths: (n_rows, n_outputs, n_cells)."""
    grid_columns = [column for column in (grid.outer_column, grid.inner_column) if column >= 0]
    dataset, new = replace_new_categories(forest, dataset, grid_columns)
    means = backend.dependence_stage.predict_grid(backend, forest, dataset, grid)
    if cell_scales is None or (new is None and cell_scales.min() == 1):
        return means
    row_scales = np.ones(dataset.n_rows)
    if new is not None:
        row_scales[new.rows] = new.scales
    return backend.asarray(to_host(means) * np.minimum.outer(row_scales, cell_scales)[:, None])


def _convert_means(backend: Backend, means: Array, response: Response) -> Array:
    assert response.convert is not None
    n_rows, value_count, n_cells = means.shape
    by_cell = backend.xp.ascontiguousarray(means.transpose(0, 2, 1)).reshape(-1, value_count)
    response.convert(by_cell)
    by_output = by_cell.reshape(n_rows, n_cells, value_count).transpose(0, 2, 1)
    return backend.xp.ascontiguousarray(
        by_output[:, response.outputs.start : response.outputs.stop]
    )
