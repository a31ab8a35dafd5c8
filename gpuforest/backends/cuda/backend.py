"""One GPU as a `Backend`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from gpuforest._runtime import cuda_runtime, transfer
from gpuforest._runtime.arrays import Array, is_on_device
from gpuforest._runtime.cuda_context import use_device
from gpuforest.backends.base import Backend
from gpuforest.data.columns import ColumnStacker
from gpuforest.data.device_targets import DeviceTargets

if TYPE_CHECKING:
    from gpuforest.backends import stages
    from gpuforest.backends.context import GrowerContext
    from gpuforest.backends.cuda.argument_types import Struct
    from gpuforest.backends.cuda.categories import CategoryIndex
    from gpuforest.backends.cuda.encode import EncodedMatrix
    from gpuforest.backends.cuda.traverse import DeviceRows
    from gpuforest.data.dataset import Dataset
    from gpuforest.model.forest import Forest


class CudaBackend(Backend):
    def __init__(self, ordinal: int, n_threads: int) -> None:
        super().__init__(n_threads, ordinal)
        self.name = f"cuda:{ordinal}"
        self.xp = cuda_runtime.import_cupy()

    def synchronize(self) -> None:
        self.xp.cuda.get_current_stream().synchronize()  # sync

    def is_on_device(self, array: Array) -> bool:
        return is_on_device(array) and array.device.id == self.ordinal

    def asarray(self, array: Array) -> Array:
        if not is_on_device(array):
            return transfer.upload(array)
        if self.is_on_device(array):
            return array
        # Between GPUs, CuPy copies only contiguous arrays, and neither device waits for the other.
        with use_device(array.device.id):
            if not array.flags.f_contiguous:
                array = self.xp.ascontiguousarray(array)
            self.xp.cuda.get_current_stream().synchronize()  # sync
        copy = self.xp.asarray(array)
        self.synchronize()  # before the source may be freed
        return copy

    def copy_to_host(self, array: Array, out: np.ndarray) -> None:
        array.get(out=out)  # sync

    def upload_dataset(self, dataset: Dataset) -> Dataset:
        from gpuforest.backends.cuda.inputs import upload_dataset

        return upload_dataset(self, dataset)

    def make_column_stacker(self, forest: Forest | None = None) -> ColumnStacker:
        from gpuforest.backends.cuda.inputs import stack_columns

        return ColumnStacker(partial(stack_columns, self, forest), self.n_threads)

    def wrap_targets(self, y: object) -> DeviceTargets:
        assert self.ordinal is not None
        return DeviceTargets(y, self.ordinal)

    def needs_download(self, dataset: Dataset) -> bool:
        return not dataset.from_device

    def limit_scratch_bytes(self, requested_bytes: int) -> int:
        return min(requested_bytes, cuda_runtime.get_free_bytes() // 4)

    def release_scratch(self) -> None:
        cuda_runtime.release_scratch()

    @contextmanager
    def compile_ahead(self, dataset: Dataset, context: GrowerContext) -> Iterator[None]:
        from gpuforest.backends.cuda.compilation import start_fit_compilation

        start_fit_compilation(dataset, context)
        yield

    @property
    def encode_stage(self) -> stages.EncodeStage[EncodedMatrix]:
        from gpuforest.backends.cuda import encode

        return encode

    @property
    def grow_stage(self) -> stages.GrowStage[EncodedMatrix]:
        from gpuforest.backends.cuda import grow

        return grow

    @property
    def sampling_stage(self) -> stages.SamplingStage:
        from gpuforest.backends.cuda import sampling

        return sampling

    @property
    def categories_stage(self) -> stages.CategoriesStage[CategoryIndex]:
        from gpuforest.backends.cuda import categories

        return categories

    @property
    def traverse_stage(self) -> stages.TraverseStage:
        from gpuforest.backends.cuda import traverse

        return traverse

    @property
    def decision_path_stage(self) -> stages.DecisionPathStage:
        from gpuforest.backends.cuda import decision_path

        return decision_path

    @property
    def node_passes_stage(self) -> stages.NodePassesStage:
        from gpuforest.backends.cuda import node_passes

        return node_passes

    @property
    def pruning_stage(self) -> stages.PruningStage:
        from gpuforest.backends.cuda import pruning

        return pruning

    @property
    def scores_stage(self) -> stages.ScoresStage:
        from gpuforest.backends.cuda import scores

        return scores

    @property
    def tuning_stage(self) -> stages.TuningStage:
        from gpuforest.backends.cuda import tuning

        return tuning

    @property
    def running_means_stage(self) -> stages.RunningMeansStage:
        from gpuforest.backends.cuda import running_means

        return running_means

    @property
    def losses_stage(self) -> stages.LossesStage:
        from gpuforest.backends.cuda import losses

        return losses

    @property
    def permutation_stage(self) -> stages.PermutationStage[DeviceRows]:
        from gpuforest.backends.cuda import permutation

        return permutation

    @property
    def dependence_stage(self) -> stages.DependenceStage:
        from gpuforest.backends.cuda import dependence

        return dependence

    @property
    def proximity_stage(self) -> stages.ProximityStage[Struct]:
        from gpuforest.backends.cuda import proximity

        return proximity

    @property
    def leaf_samples_stage(self) -> stages.LeafSamplesStage:
        from gpuforest.backends.cuda import leaf_samples

        return leaf_samples

    @property
    def quantiles_stage(self) -> stages.QuantilesStage:
        from gpuforest.backends.cuda import quantiles

        return quantiles

    @property
    def shap_links_stage(self) -> stages.ShapLinksStage:
        from gpuforest.backends.cuda import shap_links

        return shap_links

    @property
    def shap_stage(self) -> stages.ShapStage:
        from gpuforest.backends.cuda import shap

        return shap
