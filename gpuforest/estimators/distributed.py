"""The steps of `fit` that `gpuforest.dask` distributes over the workers of a cluster."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import has_fit_parameter

from gpuforest._runtime.sklearn_hooks import set_output_config
from gpuforest.backends import select_backend
from gpuforest.backends.config import TrainingConfig
from gpuforest.backends.device_selection import move_to_backend, select_training_backend
from gpuforest.data import Schema
from gpuforest.data.dataset import Dataset
from gpuforest.estimators.base import BaseTreeEstimator, Grower
from gpuforest.estimators.isolation import IsolationForest
from gpuforest.estimators.parameters import check_parameters
from gpuforest.model.forest import Forest
from gpuforest.training.grow import ProgressCallback, ignore_progress


def fit_with_grower[Model: BaseTreeEstimator](
    estimator: Model, X: Any, y: Any, sample_weight: Any, groups: Any, grow: Grower
) -> Model:
    """Fit `estimator` on data in memory, with `grow` in place of the local training loop."""
    if groups is not None and not has_fit_parameter(estimator, "groups"):
        raise ValueError(f"{type(estimator).__name__} does not support groups.")
    return estimator._fit(X, y, sample_weight, grow, groups)


def copy_for_workers[Model: BaseTreeEstimator](estimator: Model) -> Model:
    """Return a shallow copy of a fitted estimator that predicts one partition per thread."""
    result = copy.copy(estimator)
    result.n_jobs = estimator.n_jobs or 1
    set_output_config(result, {"transform": "default"})  # blocks must be arrays
    return result


class TreeGrower:
    """Grows a range of an estimator's trees on a worker. It pickles without any fitted state."""

    def __init__(self, estimator: BaseTreeEstimator) -> None:
        self._estimator_class = type(estimator)
        self._device = estimator.device
        self._n_jobs = estimator.n_jobs

    def grow_trees(
        self, dataset: Dataset, config: TrainingConfig, trees: range, default_thread_count: int
    ) -> Forest:
        """Return the trees with the indices `trees`, on the host."""
        selected = select_backend(self._device, self._n_jobs or default_thread_count)
        with select_training_backend(selected, self._device, config.criterion) as backend:
            try:
                dataset = move_to_backend(dataset, backend)
                grow = self._estimator_class._grow_trees
                return grow(backend, dataset, config, trees, ignore_progress).to_host()
            finally:
                backend.release_scratch()


@dataclass(frozen=True, eq=False)
class ShardReader:
    """Encodes every shard with the schema of the first shard and the classes of all shards."""

    template: BaseTreeEstimator
    classes: tuple[np.ndarray, ...]
    schema: Schema | None = None  # set by `fit`
    config: TrainingConfig | None = None  # set by `fit`, without its per-row arrays

    def fit(self, X: Any, y: Any, sample_weight: Any) -> Self:
        """Return a reader with the schema that is learned from this shard."""
        training = self.template._read_training_data(X, y, sample_weight)
        sampling = replace(training.config.sampling, weights=None, strata=None)
        config = replace(training.config, targets=None, sampling=sampling)
        return replace(self, schema=training.schema, config=config)

    def read(self, X: Any, y: Any, sample_weight: Any) -> tuple[Dataset, TrainingConfig]:
        """Return the arguments of `TreeGrower.grow_trees` for one shard."""
        training = self.template._read_training_data(
            X, y, sample_weight, schema=self.schema, classes=self.classes
        )
        return training.dataset, training.config


class ShardedFit:
    """A fit in which each tree is grown on one shard of the rows.

    The caller shards the rows with `seed`, fits the result of `create_reader` on the first shard,
    and then calls `complete`. The estimator is unchanged until that last step succeeds.
    """

    def __init__(self, estimator: BaseTreeEstimator) -> None:
        check_parameters(estimator)
        for name in ("oob_score", "keep_targets", "warm_start"):
            if getattr(estimator, name, False):
                raise ValueError(f"{name} needs X in memory, not as a Dask array or frame.")
        self._estimator = estimator
        self.seed = estimator._resolve_seed()
        self.trees = range(getattr(estimator, "n_estimators", 1))

    def create_reader(
        self, row_count: int, shard_count: int, classes: tuple[np.ndarray, ...]
    ) -> ShardReader:
        """Return an unfitted reader. `row_count` counts the rows of nonzero weight."""
        template = self._estimator._copy_unfitted()
        template.random_state = self.seed
        if isinstance(template, IsolationForest):  # path lengths need equal sample counts
            sample_count = template._resolve_sample_count(row_count)
            template.max_samples = min(sample_count, row_count // shard_count)
        return ShardReader(template, classes)

    def complete(
        self,
        reader: ShardReader,
        grow: Callable[[ProgressCallback], Forest],
        score_training_rows: Callable[[IsolationForest], np.ndarray],
    ) -> None:
        """Grow the trees with `grow`, and set the fitted state of the estimator.

        `score_training_rows` returns `score_samples` of all rows of nonzero weight. It is called
        only for an isolation forest with a numeric `contamination`.
        """
        assert reader.schema is not None and reader.config is not None
        estimator = self._estimator._copy_unfitted()
        with estimator._report_progress(len(self.trees)) as progress:
            forest = grow(progress)
        state = estimator._build_state(forest, reader.schema, reader.classes, reader.config)
        state = replace(state, sampling=None)  # it would describe only the first shard
        if isinstance(estimator, IsolationForest):
            estimator._set_state(state)
            state = estimator._fit_offset(state, lambda: score_training_rows(estimator))
        self._estimator._set_state(state)
