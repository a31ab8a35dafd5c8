"""`python -m gpuforest precompile`: run the workloads in parallel processes."""

import multiprocessing
import os
import stat
import tempfile
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import suppress
from pathlib import Path

import numba

from gpuforest._runtime import compile_cache, cuda_runtime, numba_hooks
from gpuforest._runtime.cpu_targets import list_portable_targets
from gpuforest._runtime.threads import resolve_thread_count
from gpuforest.precompile.workloads import WORKLOADS, run_workload

_MAX_GPU_PROCESSES = 4  # each has a CUDA context, and compiles on several threads


def precompile(is_portable: bool, n_jobs: int | None) -> None:
    """Fill the caches for the CPU and for the current GPU. Raise OSError if none is writable."""
    directory = _choose_cache_directory()
    environment = {}
    if directory == compile_cache.PACKAGE_CACHE_DIRECTORY:
        environment["NUMBA_CACHE_DIR"] = str(directory.parent)
    target = numba_hooks.get_cpu_target()
    if is_portable:
        target = list_portable_targets(target)[0]
        environment |= {"NUMBA_CPU_NAME": target.name, "NUMBA_CPU_FEATURES": target.features}
    process_count = resolve_thread_count(n_jobs)
    print(f"cpu: compiling for {target.name} into {directory}", flush=True)
    _run_workloads("cpu", process_count, environment)
    if reason := cuda_runtime.get_unavailable_reason(cuda_runtime.get_current_ordinal()):
        print(f"cuda: skipped. {reason}")
        return
    directory = Path(os.environ.get("CUPY_CACHE_DIR", "~/.cupy/kernel_cache")).expanduser()
    print(f"cuda: compiling for {cuda_runtime.get_device_limits().name} into {directory}")
    _run_workloads("cuda", min(process_count, _MAX_GPU_PROCESSES), environment)
    if "CUPY_CACHE_DIR" in os.environ:
        _make_cubins_readable(directory)


def _choose_cache_directory() -> Path:
    """Prefer the installed package's directory to the user's, because every user reads it."""
    if not numba.config.CACHE_DIR:
        with suppress(OSError):
            return _check_writable(compile_cache.PACKAGE_CACHE_DIRECTORY)
    return _check_writable(compile_cache.get_cache_directory())


def _check_writable(directory: Path) -> Path:
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=directory):
        return directory


def _run_workloads(device: str, process_count: int, environment: dict[str, str]) -> None:
    # Numba reads the variables when a process imports it, which is before any initializer runs.
    original_environment = dict(os.environ)
    os.environ.update(environment)
    pool = ProcessPoolExecutor(
        min(process_count, len(WORKLOADS)), multiprocessing.get_context("spawn")
    )
    try:
        names = {pool.submit(run_workload, name, device): name for name in WORKLOADS}
        for count, future in enumerate(as_completed(names), start=1):
            future.result()
            print(f"  {count}/{len(names)} {names[future]}", flush=True)
    finally:
        pool.shutdown(cancel_futures=True)
        os.environ.clear()
        os.environ.update(original_environment)


def _make_cubins_readable(directory: Path) -> None:
    """Make CuPy's files as readable as their directory. CuPy creates them with mode 0o600."""
    read_bits = directory.stat().st_mode & (stat.S_IRGRP | stat.S_IROTH)
    for path in directory.glob("*.cubin"):
        with suppress(PermissionError):  # another user's file
            path.chmod(path.stat().st_mode | read_bits)
