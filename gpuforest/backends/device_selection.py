"""Device selection for a fitted model, and transfer of its inputs and outputs."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from weakref import WeakSet

import numpy as np

from gpuforest._runtime import cuda_runtime
from gpuforest._runtime.arrays import Array, is_on_device, to_host
from gpuforest._runtime.warning import warn_caller
from gpuforest.backends import Backend, DeviceFallbackWarning, select_backend
from gpuforest.data.dataset import Dataset
from gpuforest.data.records import get_mapping_shape, is_mapping
from gpuforest.model.criteria import get_criterion
from gpuforest.model.forest import Forest
from gpuforest.model.leaf_targets import LeafTargets, TiedTargets
from gpuforest.model.sampling import SamplingSpec
from gpuforest.model.state import FittedState

# Up to these sizes, device="auto" selects the CPU. docs/performance.md has the measurements.
SMALL_FIT = 1_000_000  # elements of X times trees
SMALL_TRAVERSAL = 5_000  # rows times trees
_HOST_LIBRARIES = ("numpy", "scipy", "pandas", "polars", "pyarrow")


@dataclass
class DeviceSelector:
    """The outcome of one `device` setting for one forest in this process. It is never saved."""

    device: str
    last_used: str | None = None
    has_fallen_back: bool = False  # warn only once, although every call retries the GPU

    def select(self, n_jobs: int | None, X: Array = None, is_small: bool = False) -> Backend:
        device = "cpu" if is_small and self.device == "auto" else self.device
        backend = select_backend(device, n_jobs, X, warn=not self.has_fallen_back)
        self.has_fallen_back = backend.name == "cpu" and device not in ("auto", "cpu")
        self.last_used = backend.name
        return backend


def is_small_fit(X: Array, n_trees: int) -> bool:
    return math.prod(_get_host_shape(X)) * int(n_trees) <= SMALL_FIT  # a NumPy integer would wrap


def is_small_traversal(X: Array, forest: Forest) -> bool:
    """Return False for a forest on a GPU, since downloading it takes longer than many calls."""
    is_small = _get_host_shape(X)[0] * forest.n_trees <= SMALL_TRAVERSAL
    return is_small and not is_on_device(forest.feature)


def _get_host_shape(X: Array) -> tuple[float, ...]:
    """Return the shape of host data, or (inf,) for other inputs, which may be lazy or on a GPU."""
    if type(X) is np.ndarray:
        return X.shape or (math.inf,)
    if isinstance(X, list | tuple) and X and isinstance(X[0], list | tuple | Mapping):
        return len(X), len(X[0])
    if is_mapping(X):
        return get_mapping_shape(X, _get_host_shape)
    is_on_host = type(X).__module__.partition(".")[0] in _HOST_LIBRARIES
    return (is_on_host and getattr(X, "shape", None)) or (math.inf,)


def select_training_backend(backend: Backend, device: str, criterion: str | None) -> Backend:
    if get_criterion(criterion).has_gpu_kernel or backend.name == "cpu":
        return backend
    if device != "auto":
        message = (
            f"criterion={criterion!r} has no GPU kernel, so the CPU grows the trees and the GPU "
            "predicts. Use device='auto' to accept that, or another criterion."
        )
        warn_caller(message, DeviceFallbackWarning)
    return select_backend("cpu", backend.n_threads)


def move_to_backend(dataset: Dataset, backend: Backend) -> Dataset:
    """Return `dataset`, copied to `backend` if it is on a GPU that `backend` does not use."""
    values = dataset.values
    if type(values) is not np.ndarray and is_on_device(values) and not backend.is_on_device(values):
        return replace(dataset, values=backend.asarray(values))
    return dataset


def convert_output(result: Array, dataset: Dataset) -> Array:
    """Return `result` as a NumPy array for host input, and as a CuPy array for device input."""
    if not dataset.from_device:
        return to_host(result)
    return result if is_on_device(result) else cuda_runtime.import_cupy().asarray(result)


_records_on_gpus: WeakSet[Forest | LeafTargets | TiedTargets | SamplingSpec] = WeakSet()


def register_for_fork(state: FittedState) -> None:
    """Copy `state` to the host before each fork, since a forked child cannot use the GPU."""
    if is_on_device(state.forest.feature):
        _records_on_gpus.add(state.forest)
    if state.leaf_targets is not None and not state.leaf_targets.is_on_host:
        _records_on_gpus.add(state.leaf_targets)
    if state.sampling is not None and not state.sampling.is_on_host:
        _records_on_gpus.add(state.sampling)


def _copy_records_to_host() -> None:
    while _records_on_gpus:
        _records_on_gpus.pop().to_host()  # the record caches this copy


if hasattr(os, "register_at_fork"):  # Windows does not fork
    os.register_at_fork(before=_copy_records_to_host)
