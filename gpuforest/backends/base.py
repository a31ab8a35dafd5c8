"""The backend interface: one device's memory operations and stages."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from gpuforest._runtime.cuda_context import use_device

if TYPE_CHECKING:
    from gpuforest._runtime.arrays import Array
    from gpuforest.backends import stages
    from gpuforest.backends.config import TrainingConfig
    from gpuforest.backends.context import GrowerContext
    from gpuforest.data.columns import ColumnStacker
    from gpuforest.data.dataset import Dataset
    from gpuforest.model.forest import Forest
    from gpuforest.model.sampling import SamplingSpec


class Backend(ABC):
    """One device. Use it inside `with backend:`, which makes that device current.

    `stages.py` specifies each `*_stage` property. Stages are imported on first use, so that a
    process loads only the code that it runs.
    """

    name: str  # "cpu" or "cuda:N"
    xp: Any  # numpy or cupy, for data movement and integer arithmetic only

    def __init__(self, n_threads: int, ordinal: int | None = None) -> None:
        self.n_threads = n_threads  # for work on the host
        self.ordinal = ordinal  # the GPU that computes, or for the CPU the one that stores X
        self._scopes: list[AbstractContextManager[None]] = []

    def __enter__(self) -> Self:
        if self.ordinal is not None:
            scope = use_device(self.ordinal)
            scope.__enter__()
            self._scopes.append(scope)
        return self

    def __exit__(self, *exception: object) -> None:
        if self.ordinal is not None:
            self._scopes.pop().__exit__(None, None, None)

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for the work that this thread has queued on the current stream."""

    @abstractmethod
    def is_on_device(self, array: Array) -> bool:
        """Return whether `array` is on this backend's device."""

    @abstractmethod
    def asarray(self, array: Array) -> Array:
        """Return `array` on this backend's device, copied only if it is elsewhere."""

    @abstractmethod
    def copy_to_host(self, array: Array, out: np.ndarray) -> None:
        """Copy `array` from this backend's device to `out`, which is C-contiguous."""

    @abstractmethod
    def upload_dataset(self, dataset: Dataset) -> Dataset:
        """Return `dataset` with dense host values on this GPU if they fit, for repeated reads."""

    @abstractmethod
    def make_column_stacker(self, forest: Forest | None = None) -> ColumnStacker | None:
        """Return a stacker that uploads a frame's columns to this GPU if they fit, or None.

        With `forest`, the values may be rounded, and are valid only for traversing that forest.
        """

    def take_subsamples(self, dataset: Dataset, rows: np.ndarray) -> Dataset:
        """Return the `rows` of `dataset`, for `encode` and `grow` with random thresholds."""
        return dataset.take(rows)

    @abstractmethod
    def wrap_targets(self, y: Any) -> Any:
        """Return `y` in a form that is encoded on this backend's GPU if it is stored there."""

    @abstractmethod
    def needs_download(self, dataset: Dataset) -> bool:
        """Return whether results for `dataset` must be copied from the device to the host."""

    @abstractmethod
    def limit_scratch_bytes(self, requested_bytes: int) -> int:
        """Return how much of `requested_bytes` one chunk of a longer call may allocate."""

    @abstractmethod
    def release_scratch(self) -> None:
        """Free the memory that is cached for reuse."""

    @abstractmethod
    def compile_ahead(
        self, dataset: Dataset, context: GrowerContext
    ) -> AbstractContextManager[None]:
        """Return a scope that compiles, in the background, the code of this fit and a predict."""

    @property
    @abstractmethod
    def encode_stage(self) -> stages.EncodeStage[Any]: ...

    @property
    @abstractmethod
    def grow_stage(self) -> stages.GrowStage[Any]: ...

    @property
    @abstractmethod
    def sampling_stage(self) -> stages.SamplingStage: ...

    @property
    @abstractmethod
    def categories_stage(self) -> stages.CategoriesStage[Any]: ...

    @property
    @abstractmethod
    def traverse_stage(self) -> stages.TraverseStage: ...

    @property
    @abstractmethod
    def decision_path_stage(self) -> stages.DecisionPathStage: ...

    @property
    @abstractmethod
    def node_passes_stage(self) -> stages.NodePassesStage: ...

    @property
    @abstractmethod
    def pruning_stage(self) -> stages.PruningStage: ...

    @property
    @abstractmethod
    def scores_stage(self) -> stages.ScoresStage: ...

    @property
    @abstractmethod
    def tuning_stage(self) -> stages.TuningStage: ...

    @property
    @abstractmethod
    def running_means_stage(self) -> stages.RunningMeansStage: ...

    @property
    @abstractmethod
    def losses_stage(self) -> stages.LossesStage: ...

    @property
    @abstractmethod
    def permutation_stage(self) -> stages.PermutationStage[Any]: ...

    @property
    @abstractmethod
    def dependence_stage(self) -> stages.DependenceStage: ...

    @property
    @abstractmethod
    def proximity_stage(self) -> stages.ProximityStage[Any]: ...

    @property
    @abstractmethod
    def leaf_samples_stage(self) -> stages.LeafSamplesStage: ...

    @property
    @abstractmethod
    def quantiles_stage(self) -> stages.QuantilesStage: ...

    @property
    @abstractmethod
    def shap_links_stage(self) -> stages.ShapLinksStage: ...

    @property
    @abstractmethod
    def shap_stage(self) -> stages.ShapStage: ...

    # Shorthands for the operations with many callers.

    def encode(self, dataset: Dataset, config: TrainingConfig) -> Any:
        return self.encode_stage.encode(self, dataset, config)

    def grow(
        self, encoded: Any, context: GrowerContext, trees: range, progress: Callable[[int], object]
    ) -> Iterator[Forest]:
        return self.grow_stage.grow(self, encoded, context, trees, progress)

    def compute_bootstrap_counts(self, sampling: SamplingSpec, trees: range) -> Array:
        return self.sampling_stage.compute_bootstrap_counts(self, sampling, trees)

    def apply(self, forest: Forest, dataset: Dataset, node_ids: bool = False) -> Array:
        return self.traverse_stage.apply(self, forest, dataset, node_ids)

    def predict(self, forest: Forest, dataset: Dataset) -> Array:
        return self.traverse_stage.predict(self, forest, dataset)

    def predict_out_of_bag(
        self, forest: Forest, dataset: Dataset, sampling: SamplingSpec, first_tree: int = 0
    ) -> Array:
        return self.traverse_stage.predict_out_of_bag(self, forest, dataset, sampling, first_tree)
