"""Copy host arrays to the device.

`cupy.asarray` first copies the entire array to new pinned memory, on one thread. Here large arrays
are double-buffered in chunks: threads fill one pinned buffer while the other is being transferred.

A `dtype` argument converts the floats while they are copied to the pinned buffer.
"""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuforest._runtime import cuda_runtime
from gpuforest._runtime.arrays import ceil_div
from gpuforest._runtime.threads import make_slices, parallel_map

DIRECT_BYTES = 4 << 20  # up to this size, waking threads costs more than it saves
STAGING_BYTES = 16 << 20  # the size of each pinned buffer
MIN_BYTES_PER_THREAD = 1 << 20
MAX_COPY_THREADS = 8  # enough to saturate the bus


class _StagingBuffers:
    """Two pinned buffers, used alternately by one transfer at a time."""

    def __init__(self) -> None:
        # Each buffer is paired with the event after which it may be overwritten.
        self._buffers: deque[tuple[NDArray[np.uint8], Any]] = deque(
            (cuda_runtime.import_cupyx().empty_pinned(STAGING_BYTES, np.uint8), None)
            for _ in range(2)
        )
        self._capacity = STAGING_BYTES

    def copy(self, host: NDArray[Any], device: Any, stream: Any) -> None:
        """Queue the copy on `stream`. On return, `host` has been read in full."""
        if host.size == 0:
            return
        rows_per_chunk = self._capacity // (device.nbytes // len(host))
        if rows_per_chunk == 0:
            for row in range(len(host)):
                self.copy(host[row], device[row], stream)
            return
        for rows in make_slices(len(host), rows_per_chunk):
            self._copy_chunk(host[rows], device[rows], stream)

    def _copy_chunk(self, host: NDArray[Any], device: Any, stream: Any) -> None:
        buffer, copy_event = self._buffers[0]
        if copy_event is not None:
            copy_event.synchronize()  # host sync, on this buffer's previous copy
        pinned = buffer[: device.nbytes].view(device.dtype).reshape(host.shape)
        _copy_in_parallel(pinned, host)
        device.set(pinned, stream=stream)
        self._buffers[0] = (buffer, stream.record())
        self._buffers.rotate()


# By process ID and device ordinal. Pinned memory does not survive a fork.
_idle_staging: dict[tuple[int, int], list[_StagingBuffers]] = {}


def upload(host_array: NDArray[Any], dtype: np.dtype | None = None) -> Any:
    """Return a C-contiguous device copy, ready for work queued on the current stream."""
    cp = cuda_runtime.import_cupy()
    if host_array.nbytes <= DIRECT_BYTES or host_array.ndim == 0:
        if dtype is not None and dtype != host_array.dtype:
            source, host_array = host_array, np.empty(host_array.shape, dtype)
            _copy_saturating(host_array, source)
        return cp.asarray(host_array, order="C")
    device_array = _allocate_like(host_array, dtype)
    with _acquire_staging() as staging:
        staging.copy(host_array, device_array, cp.cuda.get_current_stream())
    return device_array


def upload_stacked(host_arrays: Sequence[NDArray[Any]], dtype: np.dtype) -> Any:
    """Return `upload(np.stack(host_arrays), dtype)`, without stacking them on the host."""
    cp = cuda_runtime.import_cupy()
    stacked = cp.empty((len(host_arrays), *host_arrays[0].shape), dtype)
    with _acquire_staging() as staging:
        for index, host_array in enumerate(host_arrays):
            staging.copy(host_array, stacked[index], cp.cuda.get_current_stream())
    return stacked


def upload_row_chunks(
    host_2d: NDArray[Any], rows_per_chunk: int, dtype: np.dtype | None = None
) -> Generator[tuple[int, Any], None, None]:
    """Yield `(first_row, device_chunk)`, overlapping each upload with work on the previous chunk.

    Each chunk is a new C-contiguous array, ready for work queued on the current stream. A `for`
    loop over the generator references at most three chunks at a time.
    """
    if rows_per_chunk < 1:
        raise ValueError(f"rows_per_chunk must be positive, got {rows_per_chunk}.")
    if len(host_2d) <= rows_per_chunk:
        if len(host_2d):
            yield 0, upload(host_2d, dtype)
        return

    cuda = cuda_runtime.import_cupy().cuda
    compute_stream, copy_stream = cuda.get_current_stream(), cuda.Stream(non_blocking=True)

    def allocate_chunk(first_row: int) -> Any:
        chunk = _allocate_like(host_2d[first_row : first_row + rows_per_chunk], dtype)
        # The pool may return memory that queued kernels still use.
        copy_stream.wait_event(compute_stream.record())
        return chunk

    with _acquire_staging() as staging:
        next_chunk = allocate_chunk(0)
        for first_row in range(0, len(host_2d), rows_per_chunk):
            chunk = next_chunk
            try:
                staging.copy(host_2d[first_row : first_row + rows_per_chunk], chunk, copy_stream)
            finally:  # after an error too, as the pool will reuse the chunk
                compute_stream.wait_event(copy_stream.record())
            # Allocate before yielding, so that the next copy does not wait for work on this chunk.
            next_chunk = allocate_chunk(first_row + rows_per_chunk)
            yield first_row, chunk


def clear_caches() -> None:
    """Release the pinned buffers. No upload may be in progress."""
    _idle_staging.clear()


def _allocate_like(host: NDArray[Any], dtype: np.dtype | None) -> Any:
    dtype = host.dtype.newbyteorder("=") if dtype is None else dtype
    return cuda_runtime.import_cupy().empty(host.shape, dtype)


@contextmanager
def _acquire_staging() -> Iterator[_StagingBuffers]:
    idle = _idle_staging.setdefault(
        (os.getpid(), cuda_runtime.import_cupy().cuda.runtime.getDevice()), []
    )
    try:
        staging = idle.pop()  # atomic, so no two threads get the same buffers
    except IndexError:
        staging = _StagingBuffers()
    try:
        yield staging
    finally:
        idle.append(staging)


def _copy_in_parallel(pinned: NDArray[Any], host: NDArray[Any]) -> None:
    """Copy `host` to `pinned` on several threads. `np.copyto` releases the GIL."""
    n_threads = min(
        MAX_COPY_THREADS, os.cpu_count() or 1, host.nbytes // MIN_BYTES_PER_THREAD, len(host)
    )
    slices = make_slices(len(host), ceil_div(len(host), max(n_threads, 1)))
    parallel_map(lambda rows: _copy_saturating(pinned[rows], host[rows]), slices, n_threads)


def _copy_saturating(target: NDArray[Any], source: NDArray[Any]) -> None:
    """Copy `source` to `target`. Finite floats beyond its range become its extreme values."""
    with np.errstate(all="ignore", over="raise"):
        try:
            np.copyto(target, source)
        except FloatingPointError:
            limit = np.finfo(target.dtype).max
            np.copyto(target, np.where(np.isinf(source), source, source.clip(-limit, limit)))
