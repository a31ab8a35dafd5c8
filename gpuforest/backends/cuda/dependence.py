"""Predictions for every cell of a grid: the host side of kernels/dependence.cu."""

import numpy as np

from gpuforest._runtime.arrays import Array, ceil_div
from gpuforest._runtime.transfer import upload
from gpuforest.backends.base import Backend
from gpuforest.backends.constants import LEAF_VALUE
from gpuforest.backends.cuda.launch import get_program
from gpuforest.backends.cuda.packing import THREADS, get_packed_forest
from gpuforest.backends.cuda.permutation import prepare_rows
from gpuforest.backends.cuda.traverse import WARP
from gpuforest.backends.grid import Grid
from gpuforest.data.dataset import Dataset
from gpuforest.model.forest import Forest


def predict_grid(backend: Backend, forest: Forest, dataset: Dataset, grid: Grid) -> Array:
    rows = prepare_rows(backend, dataset)
    packed = get_packed_forest(backend, forest, rows.dtype, LEAF_VALUE)
    kernels = get_program("dependence", **packed.defines)
    fields = {
        name: upload(value) if isinstance(value, np.ndarray) else value
        for name, value in grid._asdict().items()
    }
    means = backend.xp.empty((rows.n_rows, grid.n_outputs, grid.n_outer * grid.n_inner), np.float64)
    infinite_column = upload(np.array([rows.n_columns], np.int32))
    kernels.launch(
        "predict_grid",
        ceil_div(rows.n_rows * WARP, THREADS),
        THREADS,
        packed.struct,
        rows.make_struct(kernels),
        kernels.make_struct("Grid", **fields),
        forest.n_trees,
        infinite_column,
        means,
    )
    if (column := int(infinite_column.get()[0])) < rows.n_columns:  # sync
        dataset.raise_infinity_error(column)
    return means


def add_weighted_rows(backend: Backend, values: Array, weights: np.ndarray, totals: Array) -> None:
    get_program("row_sums").launch(
        "add_weighted_rows",
        ceil_div(totals.size, THREADS),
        THREADS,
        values,
        upload(weights),
        len(values),
        totals.size,
        totals,
    )
