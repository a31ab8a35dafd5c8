"""`python -m gpuforest`: check the available backends, or fill the compile cache."""

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import numpy as np

import gpuforest
from gpuforest._runtime import cuda_runtime
from gpuforest.backends import select_backend
from gpuforest.model.forest import DEVICE_ARRAYS
from gpuforest.precompile.command import precompile

_CHECKED_ESTIMATORS = (
    gpuforest.RandomForestClassifier,
    gpuforest.RandomForestRegressor,
    gpuforest.ExtraTreesClassifier,
    gpuforest.IsolationForest,
)


def main(arguments: Sequence[str] = ()) -> int:
    """Run the command in `arguments`, and return the exit status."""
    parser = argparse.ArgumentParser(
        prog="python -m gpuforest",
        description="Without a command, report the backends and compare each GPU with the CPU.",
    )
    command = parser.add_subparsers(dest="command").add_parser(
        "precompile", help="compile the code of all common calls into the cache"
    )
    command.add_argument(
        "--portable",
        action="store_true",
        help="compile for other CPU models too: x86-64 with AVX2, or this architecture's baseline",
    )
    command.add_argument("--jobs", type=int, help="the number of processes (default: one per core)")
    options = parser.parse_args(arguments)
    if options.command is None:
        return _report_backends()
    if options.jobs is not None and options.jobs < 1:
        command.error(f"--jobs must be at least 1, got {options.jobs}")
    try:
        precompile(options.portable, options.jobs)
    except OSError as error:
        print(f"Cannot precompile: {error}", file=sys.stderr)
        return 1
    return 0


def _report_backends() -> int:
    """Print the report. Return exit status 1 if a GPU's forest differs from the CPU's, else 0."""
    print(", ".join(f"{name} {version(name)}" for name in ("numpy", "numba", "scikit-learn")))
    print(f"cpu: works, with {select_backend('cpu').n_threads} threads")
    if reason := cuda_runtime.find_process_problem():
        print(f"cuda: not usable. {reason}")
        return 0
    n_gpus = cuda_runtime.import_cupy().cuda.runtime.getDeviceCount()
    results = [_check_gpu(ordinal) for ordinal in range(n_gpus)]
    return 0 if all(results) else 1


def _check_gpu(ordinal: int) -> bool:
    """Print the status of GPU `ordinal`. Return False if its results differ from the CPU's."""
    device = f"cuda:{ordinal}"
    if reason := cuda_runtime.get_unavailable_reason(ordinal):
        print(f"{device}: not usable. {reason}")
        return True
    with select_backend(device):
        name, free = cuda_runtime.get_device_limits().name, cuda_runtime.get_free_bytes()
    print(f"{device}: {name}, {free / 2**30:.1f} GiB free", flush=True)
    all_equal = True
    for estimator_class in _CHECKED_ESTIMATORS:
        expected, actual = (
            _fit_small_forest(estimator_class, target) for target in ("cpu", device)
        )
        is_equal = all(map(np.array_equal, expected, actual))
        status = "the same bits as" if is_equal else "DIFFERS from"
        print(f"  {estimator_class.__name__}: {status} the CPU's", flush=True)
        all_equal &= is_equal
    return all_equal


def _fit_small_forest(estimator_class: Any, device: str) -> list[Any]:
    """Fit a small forest on `device`, and return its predictions and arrays."""
    X = np.random.default_rng(0).normal(size=(500, 6)).astype(np.float32)
    y = (X[:, 0] > X[:, 1]).astype(int) + (X[:, 2] > 0.5)
    X[::7, 1] = np.nan
    model = estimator_class(n_estimators=3, random_state=0, device=device).fit(X, y)
    return [model.predict(X), *(getattr(model.forest_.to_host(), name) for name in DEVICE_ARRAYS)]


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
