"""SHAP values on a GPU, in chunks of rows that bound both the memory and each launch's time."""

from collections.abc import Callable

import numpy as np

from gpuforest._runtime import cuda_runtime
from gpuforest._runtime.arrays import Array, ceil_div, to_host
from gpuforest._runtime.threads import make_slices
from gpuforest.backends.base import Backend
from gpuforest.backends.cuda.launch import Program, get_program
from gpuforest.backends.shap_request import ShapRequest, index_used_features, subtract_interactions
from gpuforest.data.dataset import Dataset
from gpuforest.model.shap_forest import POINTS, ShapForest

WARP = 32
THREADS = 128
BLOCKS_PER_MULTIPROCESSOR = 5  # as in the kernel's launch bounds
SLOT = (4 + 2 * POINTS) * WARP
SCRATCH_BYTES = 512 << 20  # for the warps' stacks, and the same again for a chunk
VISITS_PER_CHUNK = 1 << 33
# A wave has one task per resident warp. A partial wave takes about as long as a full one.
MIN_WAVES_PER_CHUNK = 1


def compute_shap_values(
    backend: Backend,
    shap_forest: ShapForest,
    dataset: Dataset,
    request: ShapRequest,
    progress: Callable[[int], object],
) -> Array:
    xp, arrays = backend.xp, shap_forest.arrays
    total_index = backend.asarray(request.total_index.ravel())
    row_shape = (len(total_index), arrays.value_count)
    result = (xp if dataset.from_device else np).empty((dataset.n_rows, *row_shape), np.float64)
    accumulator = _Accumulator(backend, shap_forest, dataset, request)
    for rows in make_slices(dataset.n_rows, accumulator.rows_per_chunk):
        n_rows = rows.stop - rows.start
        totals = accumulator.compute_totals(rows)
        chunk_result = (
            result[rows] if dataset.from_device else xp.empty((n_rows, *row_shape), np.float64)
        )
        accumulator.kernels.launch(
            "scale_totals", ceil_div(chunk_result.size, THREADS), THREADS,
            totals, arrays.unit, total_index, request.total_count,
            n_rows, *row_shape, shap_forest.mirrored, chunk_result,
        )  # fmt: skip
        if dataset.from_device:
            backend.synchronize()  # so that the progress is that of the device
        else:
            result[rows] = to_host(chunk_result)
        del totals, chunk_result  # before the next chunk is allocated
        progress(n_rows)
    return result


def _get_kernels(dataset: Dataset) -> Program:
    return get_program("shap", VALUE="f32" if dataset.values.dtype == np.float32 else "f64")


class _Accumulator:
    """The chunk sizes and device memory of one call."""

    def __init__(
        self,
        backend: Backend,
        shap_forest: ShapForest,
        dataset: Dataset,
        request: ShapRequest,
    ) -> None:
        self.backend, self.shap_forest = backend, shap_forest
        self.dataset, self.request = dataset, request
        self.kernels = _get_kernels(dataset)
        trees = shap_forest.arrays._replace(quadrature_batches=backend.asarray(request.batches))
        self.trees = self.kernels.make_struct("ShapArrays", **trees._asdict())
        self.used_index = backend.asarray(index_used_features(shap_forest, dataset.n_columns))
        if request.matrix_index is not None:
            self.matrix_index = backend.asarray(request.matrix_index)
        if request.background_weights is not None:
            fields = {
                name: backend.asarray(field) if np.ndim(field) else field
                for name, field in request.background_weights._asdict().items()
            }
            self.weights = self.kernels.make_struct("BackgroundWeights", **fields)

        budget = min(SCRATCH_BYTES, cuda_runtime.get_free_bytes() // 4)
        max_blocks = cuda_runtime.get_device_limits().multiprocessors * BLOCKS_PER_MULTIPROCESSOR
        tasks_per_tile = len(request.batches) * shap_forest.n_columns
        max_tiles = max(
            1,
            VISITS_PER_CHUNK // (request.cost * shap_forest.n_columns * WARP),
            MIN_WAVES_PER_CHUNK * max_blocks * THREADS // WARP // max(tasks_per_tile, 1),
        )
        input_bytes = 16 * dataset.n_columns
        self.background_rows = 0
        if request.background is not None:
            limits = request.background.n_rows, WARP * max_tiles, budget // (2 * input_bytes)
            self.background_rows = max(1, min(limits))
        background_tiles = max(1, ceil_div(self.background_rows, WARP))
        # `subtract_interactions` makes a copy of twice the size of the totals.
        total_bytes = (8 if request.matrix_index is None else 24) * request.total_count
        value_count = shap_forest.arrays.value_count
        row_bytes = input_bytes + value_count * (total_bytes + 8 * request.total_index.size)
        max_rows_by_memory = (budget - self.background_rows * input_bytes) // row_bytes
        max_rows_by_time = WARP * (max_tiles // background_tiles)
        self.rows_per_chunk = max(1, min(max_rows_by_time, max_rows_by_memory, dataset.n_rows))

        n_tiles = ceil_div(self.rows_per_chunk, WARP) * background_tiles
        slots_per_block = THREADS // WARP * shap_forest.n_slots * SLOT
        self.n_blocks = min(
            ceil_div(tasks_per_tile * n_tiles * WARP, THREADS),
            max_blocks,
            max(1, budget // (8 * slots_per_block)),
        )
        self.slots = backend.xp.empty(self.n_blocks * slots_per_block, np.float64)

    def compute_totals(self, rows: slice) -> Array:
        """Return uint64 (n_columns, total_count, n_rows), in two's complement."""
        xp, request = self.backend.xp, self.request
        n_columns, n_rows = self.shap_forest.n_columns, rows.stop - rows.start
        feature_values = self._gather_features(self.dataset, rows)
        totals = xp.zeros((n_columns, request.total_count, n_rows), np.uint64)

        def launch_kernel(name: str, *args: object) -> None:
            tasks = self.kernels.make_struct(
                "ShapTasks",
                n_batches=len(request.batches),
                n_columns=n_columns,
                n_rows=n_rows,
                total_count=request.total_count,
                feature_values=feature_values,
                totals=totals,
                slots=self.slots,
                n_slots=self.shap_forest.n_slots,
                next_task=xp.zeros(1, np.uint64),
            )
            self.kernels.launch(name, self.n_blocks, THREADS, self.trees, tasks, *args)

        if request.background is not None:
            for batch in make_slices(request.background.n_rows, self.background_rows):
                values = self._gather_features(request.background, batch)
                launch_kernel("accumulate_background_terms", self.weights, values, values.shape[1])
                del values  # before the next batch is allocated
        elif request.matrix_index is not None:
            launch_kernel("accumulate_interaction_terms", self.matrix_index, request.selected_count)
            subtract_interactions(totals, request.selected_count)
        else:
            launch_kernel("accumulate_path_terms")
        return totals

    def _gather_features(self, dataset: Dataset, rows: slice) -> Array:
        """Return the used features of `rows`, as float64 (n_used_features, n_rows)."""
        xp, n_rows, n_features = self.backend.xp, rows.stop - rows.start, dataset.n_columns
        chunk = dataset.values[rows].toarray() if dataset.is_sparse else dataset.values[rows]
        chunk = xp.ascontiguousarray(self.backend.asarray(chunk))
        feature_values = xp.empty((len(self.shap_forest.used_features), n_rows), np.float64)
        infinite_feature = xp.full(1, n_features, np.int32)
        _get_kernels(dataset).launch(
            "gather_features", ceil_div(chunk.size, THREADS), THREADS,
            chunk, n_rows, n_features, self.used_index, feature_values, infinite_feature,
        )  # fmt: skip
        if (feature := int(to_host(infinite_feature)[0])) < n_features:  # sync; allows Ctrl-C
            dataset.raise_infinity_error(feature)
        return feature_values
