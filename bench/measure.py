"""Measure one library on one workload."""

import ctypes
import gc
import os
import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any
from unittest import mock

from sklearn.metrics import accuracy_score, r2_score, roc_auc_score

from bench.data import BenchmarkData
from bench.grid import EMBEDDING, Workload
from bench.libraries import BASIC_CALLS, GPUFOREST_NAME, CallContext, FallbackError, Library
from gpuforest._runtime import cuda_runtime
from gpuforest._runtime.arrays import to_host
from gpuforest.backends.cuda import launch

WARM_UP_ROWS = 300
SCORED_ROWS = 200_000
STARTUP_CALLS = ("first_process", "later_process")
_STARTUP_SCRIPT = """
import time, warnings, numpy, sklearn.ensemble
X = numpy.random.default_rng(0).random({shape}, numpy.float32)
start = time.perf_counter()
from {module} import {estimator}
model = {estimator}(**{params}).fit(X, X[:, 0] > 0.5)
model.predict(X)
print(getattr(model, "device_", "cpu"), time.perf_counter() - start)
"""

Result = dict[str, Any]


@dataclass(frozen=True)
class Settings:
    seed: int
    n_threads: int
    n_trees: int
    min_seconds: float  # a call is repeated until its total time reaches this
    kernels: bool = False


def run_workload(
    workload: Workload, data: BenchmarkData, library: Library, settings: Settings
) -> Iterator[Result]:
    """Yield a result, or an error record, for each call of `workload` that `library` supports."""
    supported = {
        *library.calls,
        *STARTUP_CALLS * library.measures_startup,
        *["accuracy"] * ("fit" in library.calls),
    }
    calls = [call for call in workload.calls if call in supported]
    if not calls:
        return
    estimator = workload.get_estimator_name(data.task)
    params = workload.get_params(settings.n_trees)
    params = params | {"n_jobs": settings.n_threads, "random_state": settings.seed}
    with TemporaryDirectory() as directory:
        context, is_fitted, score = None, False, None
        for call in calls:
            result: Result = {"call": call, "estimator": estimator, "params": params}
            try:
                if context is None:
                    if (model := library.build_model(estimator, params, data)) is None:
                        return
                    context = CallContext(model, data, Path(directory, "model"))
                if call in STARTUP_CALLS:
                    yield result | _time_startup(library, estimator, params, data, call, directory)
                    continue
                if call == "fit":
                    result |= _time_call(library, call, context, settings)
                if not is_fitted:
                    with library.raise_on_fallback():
                        if call != "fit":
                            BASIC_CALLS["fit"](context)
                        score = None if workload.algorithm == EMBEDDING else _compute_score(context)
                    is_fitted = True
                if call == "load":
                    library.calls["save"](context)
                if call not in ("fit", "accuracy"):
                    result |= _time_call(library, call, context, settings)
                if call == "save":
                    result["file_bytes"] = context.file.stat().st_size
            except Exception as error:  # one library's failure must not end the run
                yield result | {"error": f"{type(error).__name__}: {error}"[:300]}
                if not is_fitted:
                    return
            else:
                yield result | {"score": score}


def _compute_score(context: CallContext) -> float:
    data = context.data.head(min(SCORED_ROWS, len(context.data.y_test)))
    if data.task == "anomaly":
        return float(roc_auc_score(data.y_test, -to_host(context.model.score_samples(data.X_test))))
    metric = r2_score if data.task == "regression" else accuracy_score
    return float(metric(data.y_test, to_host(context.model.predict(data.X_test))))


def _time_call(library: Library, name: str, context: CallContext, settings: Settings) -> Result:
    def time_once(call_context: CallContext = context) -> float:
        start = perf_counter()
        library.calls[name](call_context)
        library.synchronize()
        return perf_counter() - start

    warm_up_context = replace(context, data=context.data.head(WARM_UP_ROWS))
    with library.raise_on_fallback():
        time_once(context if library.uses_jit else warm_up_context)
        with _measure_peak_memory() as result:
            times = [time_once()]
    if times[0] < settings.min_seconds:  # discard: the monitoring overhead is significant
        times = [time_once()]
        while sum(times) < settings.min_seconds:
            times.append(time_once())
    if settings.kernels and library.name == GPUFOREST_NAME:
        result["kernels"] = time_kernels(time_once)
    return result | {"seconds": median(times), "runs": len(times)}


@contextmanager
def _measure_peak_memory() -> Iterator[Result]:
    """Record the increase in peak resident memory. Only Linux can reset the peak."""
    result: Result = {}
    gc.collect()
    if sys.platform == "linux":  # reuse of freed memory would not raise the peak
        getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        yield result
        return
    before = _read_peak_bytes()
    yield result
    result["peak_bytes"] = max(0, _read_peak_bytes() - before)


def _read_peak_bytes() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def time_kernels(function: Callable[[], object]) -> dict[str, Result]:
    """Return each kernel's launch count and total seconds during `function`, slowest first."""
    cuda, launch_kernel = cuda_runtime.import_cupy().cuda, launch.Program.launch
    events = defaultdict(list)

    def launch_between_events(program: Any, name: str, *args: Any, **options: Any) -> None:
        start, stop = cuda.Event(), cuda.Event()
        start.record()
        launch_kernel(program, name, *args, **options)
        stop.record()
        events[name].append((start, stop))

    with mock.patch.object(launch.Program, "launch", launch_between_events):
        function()
    cuda.runtime.deviceSynchronize()
    seconds = {
        name: sum(cuda.get_elapsed_time(*pair) for pair in pairs) / 1000
        for name, pairs in events.items()
    }
    return {
        name: {"launches": len(events[name]), "seconds": seconds[name]}
        for name in sorted(seconds, key=seconds.__getitem__, reverse=True)
    }


def _time_startup(
    library: Library,
    estimator: str,
    params: dict[str, Any],
    data: BenchmarkData,
    call: str,
    cache_directory: str,
) -> Result:
    """Time import, fit and predict in a new process, excluding the import of scikit-learn."""
    params = params | ({"device": library.device} if library.modules == (GPUFOREST_NAME,) else {})
    script = _STARTUP_SCRIPT.format(
        shape=data.X.shape, module=library.modules[0], estimator=estimator, params=params
    )
    environment = os.environ | dict.fromkeys(
        ("NUMBA_CACHE_DIR", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH"), cache_directory
    )
    needs_warm_up = call == "later_process" and not os.listdir(cache_directory)
    for _ in range(1 + needs_warm_up):
        process = subprocess.run(
            [sys.executable, "-c", script], env=environment, capture_output=True, text=True
        )
    if process.returncode:
        raise RuntimeError(process.stderr[-250:])
    device, seconds = process.stdout.split()[-2:]
    if not device.startswith(library.device):
        raise FallbackError(f"ran on device {device}, expected {library.device}")
    return {"seconds": float(seconds), "runs": 1}
