"""The entry point `fit`, and distributed training on data that is in the caller's memory."""

from dataclasses import replace
from typing import Any

import dask
from distributed import Client, default_client

from gpuforest._runtime.arrays import to_host
from gpuforest.backends import Backend
from gpuforest.backends.config import TrainingConfig
from gpuforest.dask.growing import (
    TrainingTask,
    divide_trees,
    get_worker_addresses,
    run_training_tasks,
)
from gpuforest.dask.shards import fit_on_shards
from gpuforest.data.dataset import Dataset
from gpuforest.estimators.base import BaseTreeEstimator
from gpuforest.estimators.distributed import TreeGrower, fit_with_grower
from gpuforest.estimators.tuned import BaseTunedForest
from gpuforest.model.forest import Forest
from gpuforest.training.grow import ProgressCallback


def fit[Model: BaseTreeEstimator](
    estimator: Model,
    X: Any,
    y: Any = None,
    sample_weight: Any = None,
    *,
    groups: Any = None,
    client: Client | None = None,
    n_shares: int | None = None,
) -> Model:
    """Fit an estimator on the workers of a Dask cluster.

    With X in memory, the forest equals that of `estimator.fit` bit for bit. A Dask collection is
    partitioned at random into shards, and each tree is grown on one shard, so the forest differs.

    Parameters
    ----------
    estimator : estimator
        A gpuforest estimator, which is fitted in place.
    X : {array-like, dataframe, Dask array, Dask dataframe} of shape (n_samples, n_features)
        The training samples.
    y : {array-like, Dask collection} of shape (n_samples,) or (n_samples, n_outputs), default=None
        The targets. None for an unsupervised estimator.
    sample_weight : {array-like, Dask collection} of shape (n_samples,), default=None
        The sample weights. None weights all samples equally.
    groups : array-like of shape (n_samples,), default=None
        The group labels of the estimator's `fit`. They require X in memory.
    client : distributed.Client, default=None
        The cluster's client. None uses the current client.
    n_shares : int, default=None
        The number of shards, if X is a Dask collection. None selects the smallest number at which
        a shard fits in a worker's memory.

    Returns
    -------
    estimator : estimator
        The fitted `estimator`.
    """
    if not isinstance(estimator, BaseTreeEstimator):
        raise ValueError(
            f"estimator must be a gpuforest estimator, got {type(estimator).__name__}."
        )
    if isinstance(estimator, BaseTunedForest):
        raise ValueError(
            f"{type(estimator).__name__} cannot be fitted on a cluster, because its search needs "
            "the out-of-bag predictions of all rows. Call its fit method."
        )
    cluster = client or default_client()
    # Data in the task graph, unlike scattered data, survives the loss of a worker.
    with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1PB"}):
        if dask.is_dask_collection(X):
            if groups is not None:
                raise ValueError("groups needs X in memory, not as a Dask array or frame.")
            fit_on_shards(cluster, estimator, X, y, sample_weight, n_shares)
            return estimator
        if n_shares is not None:
            raise ValueError(f"n_shares={n_shares!r} requires X to be a Dask array or dataframe.")

        def grow(
            _: Backend,
            dataset: Dataset,
            config: TrainingConfig,
            trees: range,
            progress: ProgressCallback,
        ) -> Forest:
            dataset = replace(dataset, values=to_host(dataset.values), from_device=False)
            if config.targets is not None:  # a worker may have no GPU
                targets = replace(config.targets, values=to_host(config.targets.values))
                config = replace(config, targets=targets)
            training_future = cluster.submit(_return_unchanged, (dataset, config), pure=False)
            ranges = divide_trees(trees, len(get_worker_addresses(cluster)))
            tasks = [
                TrainingTask(tree_range, _return_unchanged, (training_future,))
                for tree_range in ranges
            ]
            return run_training_tasks(cluster, TreeGrower(estimator), tasks, progress)

        y, sample_weight, groups = dask.compute(
            y, sample_weight, groups, scheduler=cluster, traverse=False
        )
        return fit_with_grower(estimator, X, y, sample_weight, groups, grow)


def _return_unchanged(training: tuple[Dataset, TrainingConfig]) -> tuple[Dataset, TrainingConfig]:
    return training
