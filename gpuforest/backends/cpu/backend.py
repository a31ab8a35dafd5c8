"""The CPU as a `Backend`."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from gpuforest._runtime import compile_worker
from gpuforest._runtime.arrays import Array, is_on_device, to_host
from gpuforest.backends.base import Backend

if TYPE_CHECKING:
    from gpuforest.backends import stages
    from gpuforest.backends.categories import CategoryData
    from gpuforest.backends.context import GrowerContext
    from gpuforest.backends.cpu.proximity import LeafIndex
    from gpuforest.backends.encoded import EncodedDataset
    from gpuforest.data.dataset import Dataset
    from gpuforest.model.forest import Forest


class CpuBackend(Backend):
    name = "cpu"
    xp = np

    def is_on_device(self, array: Array) -> bool:
        return not is_on_device(array)

    def asarray(self, array: Array) -> Array:
        return to_host(array)

    def synchronize(self) -> None:
        """Do nothing: the CPU queues no work."""

    def copy_to_host(self, array: Array, out: np.ndarray) -> None:
        np.copyto(out, array)

    def upload_dataset(self, dataset: Dataset) -> Dataset:
        return dataset

    def make_column_stacker(self, forest: Forest | None = None) -> None:
        return None

    def wrap_targets(self, y: object) -> object:
        return y

    def take_subsamples(self, dataset: Dataset, rows: np.ndarray) -> Dataset:
        """Defer the copy if possible: a tree reads only a few columns of each row."""
        if isinstance(dataset.values, np.ndarray) and dataset.category_counts is None:
            return replace(dataset, row_indices=rows)
        return dataset.take(rows)

    def needs_download(self, dataset: Dataset) -> bool:
        return False

    def limit_scratch_bytes(self, requested_bytes: int) -> int:
        return requested_bytes

    def release_scratch(self) -> None:
        """Do nothing: NumPy has no memory pool."""

    def compile_ahead(
        self, dataset: Dataset, context: GrowerContext
    ) -> AbstractContextManager[None]:
        return nullcontext() if self.n_threads == 1 else compile_worker.start_on_cache_miss()

    @property
    def encode_stage(self) -> stages.EncodeStage[EncodedDataset]:
        from gpuforest.backends.cpu import encode

        return encode

    @property
    def grow_stage(self) -> stages.GrowStage[EncodedDataset]:
        from gpuforest.backends.cpu import grow

        return grow

    @property
    def sampling_stage(self) -> stages.SamplingStage:
        from gpuforest.backends.cpu import sampling

        return sampling

    @property
    def categories_stage(self) -> stages.CategoriesStage[CategoryData]:
        from gpuforest.backends.cpu import categories

        return categories

    @property
    def traverse_stage(self) -> stages.TraverseStage:
        from gpuforest.backends.cpu import traverse

        return traverse

    @property
    def decision_path_stage(self) -> stages.DecisionPathStage:
        from gpuforest.backends.cpu import decision_path

        return decision_path

    @property
    def node_passes_stage(self) -> stages.NodePassesStage:
        from gpuforest.backends.cpu import node_passes

        return node_passes

    @property
    def pruning_stage(self) -> stages.PruningStage:
        from gpuforest.backends.cpu import pruning

        return pruning

    @property
    def scores_stage(self) -> stages.ScoresStage:
        from gpuforest.backends import host_scores

        return host_scores

    @property
    def tuning_stage(self) -> stages.TuningStage:
        from gpuforest.backends.cpu import tuning

        return tuning

    @property
    def running_means_stage(self) -> stages.RunningMeansStage:
        from gpuforest.backends.cpu import running_means

        return running_means

    @property
    def losses_stage(self) -> stages.LossesStage:
        from gpuforest.backends.cpu import losses

        return losses

    @property
    def permutation_stage(self) -> stages.PermutationStage[Dataset]:
        from gpuforest.backends.cpu import permutation

        return permutation

    @property
    def dependence_stage(self) -> stages.DependenceStage:
        from gpuforest.backends.cpu import dependence

        return dependence

    @property
    def proximity_stage(self) -> stages.ProximityStage[LeafIndex]:
        from gpuforest.backends.cpu import proximity

        return proximity

    @property
    def leaf_samples_stage(self) -> stages.LeafSamplesStage:
        from gpuforest.backends.cpu import leaf_samples

        return leaf_samples

    @property
    def quantiles_stage(self) -> stages.QuantilesStage:
        from gpuforest.backends.cpu import quantiles

        return quantiles

    @property
    def shap_links_stage(self) -> stages.ShapLinksStage:
        from gpuforest.backends.cpu import shap_links

        return shap_links

    @property
    def shap_stage(self) -> stages.ShapStage:
        from gpuforest.backends.cpu import shap

        return shap
