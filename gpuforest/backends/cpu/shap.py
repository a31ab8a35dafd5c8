"""The `shap` stage: blocks of rows, leaf value columns and trees, divided among the threads."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np

from gpuforest._runtime.arrays import ceil_div, to_host
from gpuforest._runtime.threads import make_cancel_flag, make_slices, parallel_map
from gpuforest.backends.base import Backend
from gpuforest.backends.cpu import shap_background, shap_paths
from gpuforest.backends.cpu.shap_background import BACKGROUND_BATCH, pad_rows
from gpuforest.backends.cpu.shap_routing import TILE
from gpuforest.backends.shap_request import ShapRequest, subtract_interactions
from gpuforest.data.dataset import Dataset
from gpuforest.model.shap_forest import ShapArrays, ShapForest

VISITS_PER_TASK = 1 << 22
ELEMENTS_PER_TASK = 1 << 18  # preferred; a task has a whole tile if `SCRATCH_BYTES` allows
SCRATCH_BYTES = 512 << 20  # for all threads
_BYTES_PER_ELEMENT = 48  # a total, and its copies on the way to the result


def compute_shap_values(
    backend: Backend,
    shap_forest: ShapForest,
    dataset: Dataset,
    request: ShapRequest,
    progress: Callable[[int], object],
) -> np.ndarray:
    arrays, dataset = shap_forest.arrays, dataset.to_host()
    if (background := request.background) is not None:
        request = replace(
            request, background=replace(background, values=to_host(background.values))
        )
    total_index = request.total_index.ravel()
    result = np.zeros((dataset.n_rows, len(total_index), arrays.value_count))
    positions = np.flatnonzero(total_index >= 0)
    total_index = total_index[positions]
    row_elements = max(dataset.n_columns, request.total_count)
    max_rows = max(1, SCRATCH_BYTES // (_BYTES_PER_ELEMENT * row_elements))
    # With a background, each thread also holds a padded tile and batch.
    n_threads = min(backend.n_threads, ceil_div(max_rows, 1 if background is None else TILE))
    preferred_rows = min(VISITS_PER_TASK // request.cost, ELEMENTS_PER_TASK // row_elements)
    rows_per_task = min(TILE * max(1, preferred_rows // TILE), max_rows // n_threads)
    tasks = list(product(make_slices(dataset.n_rows, rows_per_task), range(shap_forest.n_columns)))
    # With few rows, the trees are also divided among the threads.
    n_chunks = max(1, min(len(request.batches), 4 * n_threads // max(1, len(tasks))))
    chunks = [
        arrays._replace(quadrature_batches=np.ascontiguousarray(request.batches[chunk::n_chunks]))
        for chunk in range(n_chunks)
    ]
    threads_per_task = ceil_div(n_threads, max(1, len(tasks)))
    cancel = make_cancel_flag()

    def explain_block(task: tuple[slice, int]) -> None:
        rows, column = task
        feature_values = _gather_features(dataset, rows, shap_forest)
        sum_terms = partial(_sum_terms, shap_forest, request, column, feature_values, cancel)
        totals = np.asarray(sum(parallel_map(sum_terms, chunks, threads_per_task)))
        if request.matrix_index is not None:
            subtract_interactions(totals, request.selected_count)
        totals = totals[total_index].T
        result[rows, positions, column] = totals * arrays.unit[column]
        if shap_forest.mirrored:
            result[rows, positions, 1] = -totals * arrays.unit[column]
        if column == shap_forest.n_columns - 1 and not cancel[0]:
            progress(rows.stop - rows.start)

    parallel_map(explain_block, tasks, n_threads, cancel)
    return result


def _gather_features(dataset: Dataset, rows: slice, shap_forest: ShapForest) -> np.ndarray:
    """Return the used features of `rows`, as float64 (n_used_features, n_rows)."""
    block = dataset.values[rows]
    if (is_infinite := np.isinf(block.data if dataset.is_sparse else block)).any():
        columns = block.indices[is_infinite] if dataset.is_sparse else np.nonzero(is_infinite)[1]
        dataset.raise_infinity_error(int(columns.min()))
    used = block[:, shap_forest.used_features].T
    return np.ascontiguousarray(used.toarray() if dataset.is_sparse else used, np.float64)


def _sum_terms(
    shap_forest: ShapForest,
    request: ShapRequest,
    column: int,
    feature_values: np.ndarray,
    cancel: np.ndarray,
    arrays: ShapArrays,
) -> np.ndarray:
    totals = np.zeros((request.total_count, feature_values.shape[1]), np.int64)
    background, weights = request.background, request.background_weights
    if background is None or weights is None:
        slots = np.empty((shap_forest.n_slots + 1) * shap_paths.SLOT + 8)
        aligned = slots[-slots.ctypes.data % 64 // 8 :]
        selection = None
        if request.matrix_index is not None:
            selection = shap_paths.Selection(request.matrix_index, request.selected_count)
        shap_paths.accumulate_path_terms(
            arrays, selection, column, feature_values, totals, aligned, cancel
        )
        return totals
    scratch = shap_background.allocate_scratch(shap_forest.n_slots, weights.count_limit)
    feature_values = pad_rows(feature_values, TILE)
    for rows in make_slices(background.n_rows, BACKGROUND_BATCH):
        if cancel[0]:
            break
        batch = pad_rows(_gather_features(background, rows, shap_forest), BACKGROUND_BATCH)
        size = rows.stop - rows.start
        shap_background.accumulate_background_terms(
            arrays, weights, column, feature_values, batch, size, totals, scratch, cancel
        )
    return totals
