"""Leaf indices and predictions: the host side of kernels/traverse.cu.

A large result for host input is downloaded chunk by chunk and returned as a NumPy array.
A caller that needs it on the device sets `Dataset.from_device`.
"""

from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuforest._runtime import cuda_runtime
from gpuforest._runtime.arrays import Array, ceil_div, is_on_device
from gpuforest._runtime.threads import make_slices
from gpuforest._runtime.transfer import upload_row_chunks
from gpuforest.backends.base import Backend
from gpuforest.backends.constants import LEAF_INDEX, LEAF_VALUE, NODE_ID
from gpuforest.backends.cuda.argument_types import Struct
from gpuforest.backends.cuda.launch import Program, get_program
from gpuforest.backends.cuda.packing import THREADS, DeviceForest, DeviceRows, get_packed_forest
from gpuforest.backends.cuda.rounding import round_matrix, select_row_dtype
from gpuforest.data.dataset import Dataset
from gpuforest.model.forest import Forest
from gpuforest.model.sampling import SamplingSpec

WARP = 32
CHUNK_BYTES = 16 << 20  # small, since nothing overlaps the first chunk's upload
DEVICE_CHUNK_BYTES = 256 << 20  # of device rows that are rounded, or whose result is streamed
DOWNLOAD_LAG = 1
SMALL_BYTES = 16 << 10  # querying the free memory takes longer than copying this much
COUNTS_BYTES = 1 << 30  # of bootstrap counts per batch of trees
TILE_THREADS = (128, 256)  # the minimum and maximum per block
SHARED_NODE_THREADS = (128, 512)
MIN_ROWS_PER_MULTIPROCESSOR = 64  # with fewer, a thread per row leaves most of the GPU idle


def apply(backend: Backend, forest: Forest, dataset: Dataset, node_ids: bool) -> Array:
    packed = _pack_for_dataset(backend, forest, dataset, NODE_ID if node_ids else LEAF_INDEX)
    return _traverse_all_trees(
        backend, packed, dataset, "leaves", forest.n_trees, np.dtype(np.int32)
    )


def predict(backend: Backend, forest: Forest, dataset: Dataset) -> Array:
    packed = _pack_for_dataset(backend, forest, dataset, LEAF_VALUE)
    return _traverse_all_trees(
        backend, packed, dataset, "sums", forest.value_count, np.dtype(np.float64)
    )


def predict_out_of_bag(
    backend: Backend, forest: Forest, dataset: Dataset, sampling: SamplingSpec, first_tree: int
) -> Array:
    packed = _pack_for_dataset(backend, forest, dataset, LEAF_VALUE)
    sums = backend.xp.zeros((dataset.n_rows, forest.value_count), np.float64)
    n_trees = backend.xp.zeros(dataset.n_rows, np.int32)
    budget = min(COUNTS_BYTES, cuda_runtime.get_free_bytes() // 4)
    for batch in make_slices(forest.n_trees, max(1, budget // (4 * dataset.n_rows))):
        trees = range(batch.start, batch.stop)
        indices = range(first_tree + batch.start, first_tree + batch.stop)
        counts = backend.compute_bootstrap_counts(sampling, indices)
        _Traversal(backend, packed, dataset, trees).fill(sums=sums, bootstrap_counts=counts)
        n_trees += (counts == 0).sum(axis=0, dtype=np.int32)
    get_program("traverse", **packed.defines).launch(
        "average_out_of_bag", ceil_div(sums.size, THREADS), THREADS, sums, n_trees, *sums.shape
    )
    return sums


def _pack_for_dataset(
    backend: Backend, forest: Forest, dataset: Dataset, payload_kind: int
) -> DeviceForest:
    dtype = select_row_dtype(backend, forest, dataset.values.dtype)
    return get_packed_forest(backend, forest, dtype, payload_kind)


def _traverse_all_trees(
    backend: Backend,
    packed: DeviceForest,
    dataset: Dataset,
    name: str,
    value_count: int,
    dtype: np.dtype,
) -> Array:
    """Traverse all trees and return the `TraversalTask` field `name`."""
    traversal = _Traversal(backend, packed, dataset, range(packed.n_trees))
    if _should_stream_result(dataset, dataset.n_rows * value_count * dtype.itemsize):
        result = np.empty((dataset.n_rows, value_count), dtype)
        traversal.stream(name, result)
    else:
        result = backend.xp.empty((dataset.n_rows, value_count), dtype)
        traversal.fill(**{name: result})
    return result


def _should_stream_result(dataset: Dataset, result_bytes: int) -> bool:
    if dataset.from_device or result_bytes <= SMALL_BYTES:
        return False
    input_bytes = (dataset.values.data if dataset.is_sparse else dataset.values).nbytes
    # A result larger than its input is better reduced to labels before the download.
    can_overlap = input_bytes > CHUNK_BYTES and result_bytes <= input_bytes
    can_overlap &= not is_on_device(dataset.values)
    return can_overlap or result_bytes > cuda_runtime.get_free_bytes() // 4


@dataclass
class _Traversal:
    """One pass of a dataset through a range of trees."""

    backend: Backend
    packed: DeviceForest
    dataset: Dataset
    trees: range

    def __post_init__(self) -> None:
        self._kernels = get_program("traverse", **self.packed.defines)
        self._infinite_column = self.backend.xp.full(1, self.dataset.n_columns, np.int32)

    def fill(self, **arrays: Array) -> None:
        """Write the results to device arrays that cover all rows."""
        with closing(self._iterate_chunks(0)) as chunks:
            for first_row, rows in chunks:
                self._enqueue(rows, first_row, **arrays)
        self._check_no_infinity()

    def stream(self, name: str, result: np.ndarray) -> None:
        """Write to a host array. Each chunk is downloaded while the next one is traversed."""
        xp = self.backend.xp
        compute_stream, copy_stream = (
            xp.cuda.get_current_stream(),
            xp.cuda.Stream(non_blocking=True),
        )

        def download(chunk_result: Array, first_row: int, event: object) -> None:
            copy_stream.wait_event(event)
            chunk_result.get(
                stream=copy_stream, out=result[first_row : first_row + len(chunk_result)]
            )  # sync

        pending = []
        with closing(self._iterate_chunks(result[0].nbytes)) as chunks:
            for first_row, rows in chunks:
                chunk_result = xp.empty((rows.n_rows, result.shape[1]), result.dtype)
                self._enqueue(rows, 0, **{name: chunk_result})
                pending.append((chunk_result, first_row, compute_stream.record()))
                if len(pending) > DOWNLOAD_LAG:
                    download(*pending.pop(0))
        for item in pending:
            download(*item)
        self._check_no_infinity()

    def _iterate_chunks(self, result_row_bytes: int) -> Generator[tuple[int, DeviceRows]]:
        """Yield (first row, rows) in the dtype of the packed forest."""
        values, dtype = self.dataset.values, self.packed.row_dtype
        if is_on_device(values):
            return _iterate_device_chunks(self.backend, values, dtype, result_row_bytes)
        return _upload_chunks(values, dtype, result_row_bytes)

    def _enqueue(self, rows: DeviceRows, first_row: int, **arrays: Array) -> None:
        task = self._kernels.make_struct(
            "TraversalTask",
            **dict.fromkeys(("leaves", "sums", "bootstrap_counts")) | arrays,
            infinite_column=self._infinite_column,
            n_total_rows=self.dataset.n_rows,
            first_row=first_row,
            first_tree=self.trees.start,
            stop_tree=self.trees.stop,
        )
        n_shared_outputs = arrays["sums"].shape[1] if "sums" in arrays else 0
        _launch_traversal(self._kernels, self.packed, rows, task, n_shared_outputs)

    def _check_no_infinity(self) -> None:
        column = int(self._infinite_column.get()[0])  # sync
        if column < self.dataset.n_columns:
            self.dataset.raise_infinity_error(column)


def _iterate_device_chunks(
    backend: Backend, values: Array, dtype: np.dtype, result_row_bytes: int
) -> Generator[tuple[int, DeviceRows]]:
    values = backend.asarray(values)
    is_rounded, n_rows = values.dtype != dtype, len(values)
    row_bytes = result_row_bytes + is_rounded * values.shape[1] * dtype.itemsize
    if not row_bytes:
        yield 0, DeviceRows(values)
        return
    chunk_bytes = _choose_chunk_bytes(n_rows * row_bytes, DEVICE_CHUNK_BYTES)
    for rows in make_slices(n_rows, max(1, chunk_bytes // row_bytes)):
        chunk = round_matrix(backend, values[rows]) if is_rounded else values[rows]
        yield rows.start, DeviceRows(chunk)


def _upload_chunks(
    values: Any, dtype: np.dtype, result_row_bytes: int
) -> Generator[tuple[int, DeviceRows]]:
    n_rows = values.shape[0]
    if isinstance(values, np.ndarray):
        row_bytes = max(values.shape[1] * dtype.itemsize, result_row_bytes)
        n_chunk_rows = max(1, _choose_chunk_bytes(n_rows * row_bytes, CHUNK_BYTES) // row_bytes)
        # Give each multiprocessor the same number of blocks, to avoid a partial last wave.
        wave = cuda_runtime.get_device_limits().multiprocessors * TILE_THREADS[1]
        if wave < n_chunk_rows < n_rows:
            n_chunk_rows -= n_chunk_rows % wave
        with closing(upload_row_chunks(values, n_chunk_rows, dtype)) as chunks:
            yield from ((first_row, DeviceRows(chunk)) for first_row, chunk in chunks)
        return
    ends = values.indptr.astype(np.int64) * (dtype.itemsize + 4)
    ends += (8 + result_row_bytes) * np.arange(n_rows + 1)
    size, first_row = _choose_chunk_bytes(int(ends[-1]), CHUNK_BYTES), 0
    while first_row < n_rows:
        stop = max(first_row + 1, int(ends.searchsorted(ends[first_row] + size, "right")) - 1)
        yield first_row, DeviceRows(values[first_row:stop], dtype)
        first_row = stop


def _choose_chunk_bytes(total: int, max_bytes: int) -> int:
    return total if total <= SMALL_BYTES else min(max_bytes, cuda_runtime.get_free_bytes() // 8)


def _launch_traversal(
    kernels: Program, packed: DeviceForest, rows: DeviceRows, task: Struct, n_shared_outputs: int
) -> None:
    """Choose the kernel by what fits in shared memory. All have bit-identical results."""
    limits = cuda_runtime.get_device_limits()
    arguments = (packed.struct, rows.make_struct(kernels), task)
    row_bytes = rows.n_columns * rows.dtype.itemsize + 8 * n_shared_outputs

    def count_max_threads(reserved_bytes: int, bounds: tuple[int, int]) -> int:
        max_threads = (limits.shared_bytes_per_block - reserved_bytes) // row_bytes // WARP * WARP
        return min(max_threads, bounds[1]) if max_threads >= bounds[0] else 0

    many_rows = rows.n_rows >= MIN_ROWS_PER_MULTIPROCESSOR * limits.multiprocessors
    node_bytes = packed.nodes.nbytes + 16  # with a counter and padding
    if rows.is_sparse or not many_rows or not count_max_threads(0, TILE_THREADS):
        kernels.launch(
            "traverse_row_per_warp", ceil_div(rows.n_rows * WARP, THREADS), THREADS, *arguments
        )
    elif threads := count_max_threads(node_bytes, SHARED_NODE_THREADS):
        shared_bytes = node_bytes + threads * row_bytes
        resident_blocks = (
            min(limits.shared_bytes_per_block // shared_bytes, 4) * limits.multiprocessors
        )
        n_blocks = min(ceil_div(rows.n_rows, threads), resident_blocks)
        kernels.launch(
            "traverse_row_per_thread_shared",
            n_blocks,
            threads,
            *arguments,
            len(packed.nodes),
            shared_bytes=shared_bytes,
        )
    else:
        threads = count_max_threads(0, TILE_THREADS)
        n_blocks = ceil_div(rows.n_rows, threads)
        kernels.launch(
            "traverse_row_per_thread",
            n_blocks,
            threads,
            *arguments,
            shared_bytes=threads * row_bytes,
        )
