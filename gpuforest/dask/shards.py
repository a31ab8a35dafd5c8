"""Fitting on data that exceeds one worker's memory, by partitioning rows at random into shards."""

import math
from collections.abc import Callable, Sequence
from numbers import Integral
from operator import getitem
from typing import Any

import numpy as np
from dask import delayed
from dask.sizeof import sizeof
from distributed import Client
from sklearn.base import is_classifier

from gpuforest import data
from gpuforest._runtime.arrays import to_host
from gpuforest._runtime.warning import defer_warnings, issue_worker_warnings
from gpuforest.dask.growing import (
    TrainingTask,
    divide_trees,
    get_worker_addresses,
    run_training_tasks,
)
from gpuforest.dask.partitions import (
    Rows,
    align_blocks,
    concatenate_chunks,
    get_row_blocks,
    take_rows,
)
from gpuforest.dask.predicting import delay_model
from gpuforest.estimators.base import BaseTreeEstimator
from gpuforest.estimators.distributed import ShardedFit, TreeGrower
from gpuforest.estimators.isolation import IsolationForest

# A worker stores a shard's chunks, their concatenation, its encoded matrix and its trees.
_MEMORY_PER_SHARD_BYTE = 8


def fit_on_shards(
    client: Client,
    estimator: BaseTreeEstimator,
    X: Any,
    y: Any,
    sample_weight: Any,
    n_shards: int | None,
) -> None:
    """Fit `estimator` on the Dask collection X. `n_shards` is the public `n_shards`."""
    sharded_fit = ShardedFit(estimator)
    if n_shards is not None and not (isinstance(n_shards, Integral) and n_shards >= 1):
        raise ValueError(f"n_shares must be a positive integer or None, got {n_shards!r}.")

    x_blocks = get_row_blocks(X)
    lengths, sizes = zip(*_map_tasks(client, _measure_partition, x_blocks), strict=True)
    y_blocks = align_blocks(y, lengths, "y")
    weight_blocks = align_blocks(sample_weight, lengths, "sample_weight")
    has_labels = [is_classifier(estimator)] * len(lengths)
    summaries = _map_tasks(
        client, _summarize_partition, lengths, y_blocks, weight_blocks, has_labels
    )
    counts, labels = zip(*summaries, strict=True)
    if not any(counts):
        raise ValueError("X has no rows, or every sample_weight is zero.")

    trees = sharded_fit.trees
    n_shards = min(n_shards or _choose_shard_count(client, sum(sizes)), sum(counts))
    if n_shards > len(trees):
        raise ValueError(
            f"{n_shards} shards require at least one tree each, but there are {len(trees)} trees. "
            "Raise n_estimators, or lower n_shares."
        )
    outputs = zip(*filter(None, labels), strict=True)
    classes = tuple(np.unique(np.concatenate(output)) for output in outputs)
    reader = sharded_fit.create_reader(sum(counts), n_shards, classes)

    partitions = list(zip(x_blocks, y_blocks, weight_blocks, strict=True))
    shards = _distribute_rows(client, partitions, counts, sharded_fit.seed, n_shards)
    reader, deferred = client.submit(
        defer_warnings, _call_on_shard, reader.fit, *shards[0], pure=False
    ).result()
    issue_worker_warnings(deferred)
    workers_per_shard = max(1, len(get_worker_addresses(client)) // n_shards)
    tasks = [
        TrainingTask(tree_range, _call_on_shard, (reader.read, *chunks))
        for chunks, shard_trees in zip(shards, divide_trees(trees, n_shards), strict=True)
        for tree_range in divide_trees(shard_trees, workers_per_shard)
    ]
    sharded_fit.complete(
        reader,
        lambda progress: run_training_tasks(client, TreeGrower(estimator), tasks, progress),
        lambda model: _score_training_rows(client, model, x_blocks, weight_blocks),
    )


def _map_tasks(client: Client, task: Any, *arguments: Sequence[Any]) -> list[Any]:
    calls = [delayed(task)(*task_arguments) for task_arguments in zip(*arguments, strict=True)]
    return client.compute(calls, sync=True)


def _measure_partition(X: Any) -> tuple[int, int]:
    return X.shape[0], sizeof(X)


def _summarize_partition(
    n_rows: int, y: Any, weights: Any, has_labels: bool
) -> tuple[int, list[np.ndarray]]:
    """Return a partition's count of rows with nonzero weight, and its labels for each output."""
    for name, block in (("y", y), ("sample_weight", weights)):
        if block is not None and len(block) != n_rows:
            raise ValueError(f"A partition has {n_rows} rows in X, but {len(block)} in {name}.")
    labels = data.read_labels(y, n_rows)[1] if has_labels and n_rows else []
    return len(_find_weighted_rows(n_rows, weights)), labels


def _find_weighted_rows(n_rows: int, weights: Any) -> np.ndarray:
    return np.arange(n_rows) if weights is None else np.flatnonzero(to_host(weights) != 0)


def _choose_shard_count(client: Client, n_bytes: int) -> int:
    client.wait_for_workers(1)
    limits = client.run(lambda dask_worker: dask_worker.memory_manager.memory_limit)
    smallest = min(limit or math.inf for limit in limits.values())
    return max(1, math.ceil(n_bytes * _MEMORY_PER_SHARD_BYTE / smallest))


def _distribute_rows(
    client: Client, partitions: list[Rows], counts: Sequence[int], seed: int, n_shards: int
) -> list[list[Any]]:
    """Return, for each shard, a future of its chunk of every partition."""
    starts = np.cumsum([0, *counts]).tolist()
    split_partitions = client.compute(
        [
            delayed(_split_partition)(*partition, seed, start, n_shards)
            for partition, start, count in zip(partitions, starts, counts, strict=False)
            if count
        ]
    )
    return [
        client.map(getitem, split_partitions, [shard_index] * len(split_partitions))
        for shard_index in range(n_shards)
    ]


def _split_partition(
    X: Any, y: Any, weights: Any, seed: int, start: int, n_shards: int
) -> list[Rows]:
    """Shuffle the rows of nonzero weight and assign them to shards round-robin.

    `start` counts such rows in the preceding partitions, which keeps the shard sizes equal.
    """
    rows = np.random.default_rng([seed, start]).permutation(
        _find_weighted_rows(X.shape[0], weights)
    )
    shard_rows = (
        np.sort(rows[(shard_index - start) % n_shards :: n_shards])
        for shard_index in range(n_shards)
    )
    return [
        (take_rows(X, indices), take_rows(y, indices), take_rows(weights, indices))
        for indices in shard_rows
    ]


def _call_on_shard[T](function: Callable[[Any, Any, Any], T], *chunks: Rows) -> T:
    return function(*concatenate_chunks(chunks))


def _score_training_rows(
    client: Client, model: IsolationForest, x_blocks: list[Any], weight_blocks: list[Any]
) -> np.ndarray:
    models = [delay_model(model)] * len(x_blocks)
    return np.concatenate(_map_tasks(client, _score_partition, models, x_blocks, weight_blocks))


def _score_partition(model: IsolationForest, X: Any, weights: Any) -> np.ndarray:
    rows = _find_weighted_rows(X.shape[0], weights)
    return to_host(model.score_samples(X))[rows] if len(rows) else np.empty(0)
