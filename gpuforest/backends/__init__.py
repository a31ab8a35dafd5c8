"""Backend selection from an estimator's `device` and `n_jobs`."""

import re
import sys

import numpy as np

from gpuforest._runtime import cuda_runtime
from gpuforest._runtime.arrays import DLPACK_CUDA, Array, is_on_device
from gpuforest._runtime.threads import resolve_thread_count
from gpuforest._runtime.warning import warn_caller
from gpuforest.backends.base import Backend
from gpuforest.backends.cpu.backend import CpuBackend
from gpuforest.backends.cuda.backend import CudaBackend
from gpuforest.data.sources import as_array

__all__ = ["Backend", "DeviceFallbackWarning", "select_backend", "select_data_backend"]

_DEVICE_PATTERN = re.compile(r"auto|cpu|cuda(?::(\d+))?")


class DeviceFallbackWarning(UserWarning):
    """A GPU was requested, but the computation runs on the CPU."""


def select_backend(
    device: str, n_jobs: int | None = None, data: Array = None, warn: bool = True
) -> Backend:
    """Return the backend for one call. Without an ordinal, prefer the GPU that stores `data`."""
    match = _DEVICE_PATTERN.fullmatch(device) if isinstance(device, str) else None
    if match is None:
        raise ValueError(f"device must be 'auto', 'cpu', 'cuda' or 'cuda:N', got {device!r}.")
    n_threads, data_ordinal = resolve_thread_count(n_jobs), _find_ordinal(data)
    if device == "cpu":
        return CpuBackend(n_threads, data_ordinal)
    ordinal = int(match[1]) if match[1] else data_ordinal
    if ordinal is None:
        ordinal = cuda_runtime.get_current_ordinal()
    reason = cuda_runtime.get_unavailable_reason(ordinal)
    if reason is None:
        return CudaBackend(ordinal, n_threads)
    if warn and device != "auto":
        message = f"device={device!r} is not usable, so the CPU runs instead. {reason}"
        warn_caller(message, DeviceFallbackWarning)
    return CpuBackend(n_threads, data_ordinal)


def select_data_backend(data: Array) -> Backend | None:
    """Return the backend of the GPU that stores the dense array `data`; None for other inputs."""
    is_array = is_on_device(data) or hasattr(data, "__dlpack__")
    if is_array and is_on_device(array := as_array(data)):
        return CudaBackend(array.device.id, n_threads=1)
    return None


def _find_ordinal(data: Array) -> int | None:
    """Return the ordinal of the GPU that stores `data`, or None if it is on the host."""
    if isinstance(data, np.ndarray):
        return None
    # Check the type, because a failed attribute lookup is slow on a pandas DataFrame.
    if hasattr(type(data), "__dlpack_device__"):
        device_type, ordinal = data.__dlpack_device__()
        return int(ordinal) if device_type in DLPACK_CUDA else None
    if hasattr(type(data), "__cuda_array_interface__"):
        address = getattr(data, "__cuda_array_interface__", {"data": (0,)})["data"][0]
        return (
            cuda_runtime.import_cupy().cuda.runtime.pointerGetAttributes(address).device
            if address
            else None
        )
    sparse = sys.modules.get("cupyx.scipy.sparse")
    return data.data.device.id if sparse is not None and sparse.issparse(data) else None
