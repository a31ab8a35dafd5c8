"""The entry point to CuPy: GPU availability, device limits and free memory."""

from __future__ import annotations

import importlib
import importlib.metadata
import os
from dataclasses import dataclass
from typing import Any

from gpuforest._runtime.cuda_context import use_device

_CUPY_DISTRIBUTIONS = ("cupy", "cupy-cuda12x", "cupy-cuda13x")

# Values of cudaError_t.
_INITIALIZATION_ERROR = 3
_INSUFFICIENT_DRIVER = 35
_NO_DEVICE = 100
# Out of memory, and busy in exclusive mode. CUresult has the same values.
_TRANSIENT_ERRORS = (2, 46)

_MIN_PROBE_BYTES = 1 << 16

_INSTALL_MESSAGE = (
    "Install gpuforest's `cuda12` or `cuda13` extra, whichever matches your driver: "
    'for example `pip install ".[cuda12]"` in a clone (gpuforest is not on PyPI).'
)
_FORKED_MESSAGE = (
    "This process was forked after CUDA had started, and CUDA does not survive a fork. "
    "Start workers with the 'spawn' or 'forkserver' method, or with joblib's default backend."
)
_NO_GPU_MESSAGE = "The NVIDIA driver sees no GPU. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES."


@dataclass(frozen=True)
class DeviceLimits:
    """Device properties that determine launch configurations."""

    name: str
    multiprocessors: int
    shared_bytes_per_block: int  # static and dynamic together, after opting in


_probe_cache: dict[tuple[int, int | None], str | None] = {}  # by process ID and device ordinal
_limits_cache: dict[int, DeviceLimits] = {}
# A forked child inherits this set, and so detects that its parent had initialized CUDA.
_processes_that_started_cuda: set[int] = set()


def import_cupy() -> Any:
    """Return the `cupy` module, whose first import takes about a second."""
    return importlib.import_module("cupy")


def import_cupyx() -> Any:
    """Return the `cupyx` module."""
    return importlib.import_module("cupyx")


def import_cupy_sparse() -> Any:
    """Return the `cupyx.scipy.sparse` module."""
    return importlib.import_module("cupyx.scipy.sparse")


def get_unavailable_reason(ordinal: int) -> str | None:
    """Return why GPU `ordinal` is unusable, with a remedy, or None if it is usable.

    No gpuforest kernel runs here, so a kernel bug is never reported as a missing GPU.
    """
    cache_key = (os.getpid(), ordinal)
    if cache_key not in _probe_cache:
        try:
            _probe_cache[cache_key] = find_process_problem() or _find_device_problem(ordinal)
        except Exception as error:
            if not _is_transient(error):
                raise
            summary = _summarize_error(error)
            return f"GPU {ordinal} is full or in exclusive use ({summary}). See `nvidia-smi`."
    return _probe_cache[cache_key]


def find_process_problem() -> str | None:
    """Return why this process can use no GPU, or None. The result is cached per process."""
    cache_key = (os.getpid(), None)
    if cache_key not in _probe_cache:
        _probe_cache[cache_key] = _find_package_problem() or _find_driver_problem()
    return _probe_cache[cache_key]


def get_current_ordinal() -> int:
    """Return this thread's current device, or 0 if CUDA is unusable. No context is created."""
    return 0 if find_process_problem() else import_cupy().cuda.runtime.getDevice()


def get_device_limits() -> DeviceLimits:
    """Return the limits of the current device."""
    cuda = import_cupy().cuda.runtime
    ordinal = cuda.getDevice()
    if ordinal not in _limits_cache:
        properties = cuda.getDeviceProperties(ordinal)
        _limits_cache[ordinal] = DeviceLimits(
            name=properties["name"].decode(),
            multiprocessors=properties["multiProcessorCount"],
            shared_bytes_per_block=properties["sharedMemPerBlockOptin"],
        )
    return _limits_cache[ordinal]


def get_free_bytes() -> int:
    """Return how many more bytes CuPy could allocate on the current device."""
    driver_free_bytes, total = import_cupy().cuda.runtime.memGetInfo()
    pool = _get_active_pool()
    if pool is None:
        return _probe_allocator(driver_free_bytes, total)
    free: int = driver_free_bytes + pool.free_bytes()
    if limit := pool.get_limit():
        free = min(free, limit - pool.used_bytes())
    return max(free, 0)


def release_scratch() -> None:
    """Return the unused blocks of CuPy's memory pool to the driver, for other libraries."""
    if (pool := _get_active_pool()) is not None:
        pool.free_all_blocks()


def clear_caches() -> None:
    """Clear the cached availability and limits of all devices."""
    _probe_cache.clear()
    _limits_cache.clear()
    _processes_that_started_cuda.clear()


def _get_active_pool() -> Any:
    """Return the CuPy pool that allocates, or None under another allocator, such as RMM's."""
    pool = getattr(import_cupy().cuda.get_allocator(), "__self__", None)
    return pool if hasattr(pool, "free_all_blocks") else None


def _probe_allocator(driver_free_bytes: int, total: int) -> int:
    """Return a lower bound on the free bytes of an allocator that does not report them.

    Only sizes above `driver_free_bytes` are requested, so its pool cannot grow to serve them.
    """
    size = total * 3 // 4
    while size > max(driver_free_bytes, _MIN_PROBE_BYTES):
        try:
            import_cupy().cuda.alloc(size)
        except (MemoryError, RuntimeError):  # RMM raises the first, PyTorch and CUDA the second
            size = size * 3 // 4
        else:
            return size
    return driver_free_bytes


def _is_transient(error: Exception) -> bool:
    return getattr(error, "status", None) in _TRANSIENT_ERRORS


def _is_installed(distribution: str) -> bool:
    try:
        importlib.metadata.distribution(distribution)
    except importlib.metadata.PackageNotFoundError:
        return False
    return True


def _summarize_error(error: Exception) -> str:
    lines = (line.strip(" .=-") for line in str(error).splitlines())
    return next(filter(None, lines), type(error).__name__)


def _find_package_problem() -> str | None:
    installed = [name for name in _CUPY_DISTRIBUTIONS if _is_installed(name)]
    if len(installed) > 1:
        return (
            f"{' and '.join(installed)} are installed together and overwrite each other's files. "
            "Uninstall all of them, then install only the one that matches your driver."
        )
    try:
        import_cupy()
    except Exception as error:  # a broken install can raise anything while it loads
        if isinstance(error, ModuleNotFoundError) and error.name == "cupy":
            return f"CuPy is not installed. {_INSTALL_MESSAGE}"
        return f"CuPy cannot be imported ({_summarize_error(error)}). {_INSTALL_MESSAGE}"
    return None


def _find_driver_problem() -> str | None:
    if _processes_that_started_cuda - {os.getpid()}:
        return _FORKED_MESSAGE
    cuda = import_cupy().cuda.runtime
    try:
        count = cuda.getDeviceCount()
    except cuda.CUDARuntimeError as error:
        return _explain_cuda_error(error)
    _processes_that_started_cuda.add(os.getpid())
    return _NO_GPU_MESSAGE if count == 0 else None


def _find_device_problem(ordinal: int) -> str | None:
    """Return why GPU `ordinal` is unusable, or None. Raise transient errors, to avoid caching."""
    cp = import_cupy()
    count = cp.cuda.runtime.getDeviceCount()
    if not 0 <= ordinal < count:
        return (
            f"There is no GPU {ordinal}: this process sees {count}, numbered from 0. "
            "Choose one of those, or check CUDA_VISIBLE_DEVICES."
        )
    try:
        if cp.cuda.runtime.getDeviceProperties(ordinal)["major"] < 7:  # for __match_any_sync
            return "This GPU is too old: the kernels need compute capability 7.0 (Volta) or later."
        with use_device(ordinal):
            cp.cuda.runtime.memGetInfo()  # the first call that needs a context
            return _find_compiler_problem()
    except cp.cuda.runtime.CUDARuntimeError as error:
        if _is_transient(error):
            raise
        return _explain_cuda_error(error)


def _find_compiler_problem() -> str | None:
    cp = import_cupy()
    try:
        cp.cuda.nvrtc.getVersion()
    except Exception as error:  # the type depends on CuPy's version and on its library finder
        summary = _summarize_error(error)
        return f"NVRTC, CUDA's run-time compiler, is missing ({summary}). {_INSTALL_MESSAGE}"
    try:
        cp.arange(1)  # one of CuPy's own kernels: it needs the CUDA headers and a known GPU
    except MemoryError:
        return None  # the condition is transient, and this result is cached
    except Exception as error:
        if _is_transient(error):
            raise
        return f"CuPy cannot compile for this GPU ({_summarize_error(error)}). {_INSTALL_MESSAGE}"
    return None


def _explain_cuda_error(error: Any) -> str:
    cuda = import_cupy().cuda.runtime
    if error.status == _NO_DEVICE:
        return _NO_GPU_MESSAGE
    if error.status == _INITIALIZATION_ERROR:
        return (
            "CUDA failed to initialize, as it does in a process forked after CUDA had started. "
            "Start workers with the 'spawn' or 'forkserver' method."
        )
    if error.status != _INSUFFICIENT_DRIVER:
        return f"CUDA cannot start ({_summarize_error(error)}). Check the GPU with `nvidia-smi`."
    driver, required = cuda.driverGetVersion(), cuda.runtimeGetVersion()
    if driver == 0:
        return "No NVIDIA driver was found. Install one, or start the container with `--gpus all`."
    return (
        f"The NVIDIA driver is too old: it supports CUDA {driver // 1000}.{driver % 1000 // 10} "
        f"and this CuPy needs CUDA {required // 1000}. "
        "Update the driver, or install the CuPy that matches it."
    )
