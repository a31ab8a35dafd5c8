"""The training loop for both devices: select rows, encode them, grow trees and prune them."""

from collections.abc import Callable, Iterator
from copy import copy
from typing import Any

import numpy as np

from gpuforest.backends import Backend
from gpuforest.backends.config import TrainingConfig
from gpuforest.backends.tree_batches import coalesce_batches, merge_batches
from gpuforest.data.dataset import Dataset
from gpuforest.model.forest import Forest
from gpuforest.model.nodes import compute_split_statistics
from gpuforest.training.context import TrainingContext
from gpuforest.training.monotonic import clip_monotonic_values
from gpuforest.training.prune import prune_forest
from gpuforest.training.sampling import sample_rows

# Subsamples are copied from the dataset in batches of this many values.
_SUBSAMPLE_BATCH_VALUES = 2**24
_MIN_ROWS_PER_LEAF_FOR_GAIN_THRESHOLD = 30
_GAIN_MARGIN = 0.6  # the gain threshold, as a fraction of the smallest gain in tree 0

ProgressCallback = Callable[[int], object]


def ignore_progress(n_trees: int) -> None:
    """Do nothing. The default `ProgressCallback`."""


def grow_forest(
    backend: Backend,
    dataset: Dataset,
    config: TrainingConfig,
    trees: range,
    progress: ProgressCallback = ignore_progress,
    encodings: dict[bool, Any] | None = None,
) -> Forest:
    """Grow the trees with indices `trees` of the forest that `config` specifies.

    `encodings` caches the encoded dataset by `config.random_thresholds`. Calls that share it must
    have the same dataset and rows of weight zero, and must not subsample.
    """
    forests: list[Forest] = []
    for rows, tree_batch in _iterate_datasets(backend, dataset, config, trees):
        context = TrainingContext(backend, config, rows, tree_batch)
        with backend.compile_ahead(rows, context):
            codes = None if encodings is None else encodings.get(config.random_thresholds)
            if codes is None:
                codes = backend.encode(
                    context.ranker.recode_dataset(rows) if context.ranker else rows, config
                )
            if encodings is not None:
                encodings[config.random_thresholds] = codes
            grow = (
                _grow_with_gain_threshold
                if _should_use_gain_threshold(config, rows)
                else _grow_trees
            )
            forests += grow(backend, codes, context, tree_batch, progress)
        del codes
    return merge_batches(forests)


def _iterate_datasets(
    backend: Backend, dataset: Dataset, config: TrainingConfig, trees: range
) -> Iterator[tuple[Dataset, range]]:
    """Yield datasets of the rows that can be sampled, each with the trees to grow on it."""
    if config.sampling.method != "subsample":
        rows = backend.sampling_stage.prepare_sampler(backend, config.sampling).nonzero_weight_rows
        yield dataset.take(rows) if len(rows) else dataset, trees
        return
    values_per_row = (
        dataset.values.nnz // dataset.n_rows + 1 if dataset.is_sparse else dataset.n_columns
    )
    step = max(1, _SUBSAMPLE_BATCH_VALUES // (config.sampling.sample_count * values_per_row))
    for first in range(0, len(trees), step):
        tree_batch = trees[first : first + step]
        rows = sample_rows(config.sampling, tree_batch).ravel()
        yield backend.take_subsamples(dataset, rows), tree_batch


def _grow_trees(
    backend: Backend, codes: Any, context: TrainingContext, trees: range, progress: ProgressCallback
) -> list[Forest]:
    forests, config = backend.grow(codes, context, trees, progress), context.config
    if config.monotonic is not None or config.max_leaf_nodes or config.ccp_alpha:
        forests = coalesce_batches(forests, backend.n_threads)
    return [_postprocess_forest(forest, config, backend.n_threads) for forest in forests]


def _should_use_gain_threshold(config: TrainingConfig, dataset: Dataset) -> bool:
    """Return whether pruning to `max_leaf_nodes` would discard most splits of a full tree."""
    if config.max_leaf_nodes is None or config.criterion is None or config.ccp_alpha > 0:
        return False
    return dataset.n_rows > _MIN_ROWS_PER_LEAF_FOR_GAIN_THRESHOLD * config.max_leaf_nodes


def _grow_with_gain_threshold(
    backend: Backend, codes: Any, context: TrainingContext, trees: range, progress: ProgressCallback
) -> list[Forest]:
    """Grow trees with a minimum gain, to skip most splits that `max_leaf_nodes` would prune.

    Best-first growth makes every reachable split above a gain threshold before any other. A tree
    that reaches the limit with only such splits is therefore exact, and the few that do not are
    regrown in full. Tree 0 determines the threshold, so that it is independent of `trees`.
    """
    [probe_tree] = _grow_trees(backend, codes, context, range(1), ignore_progress)
    grown, remaining_trees = ([probe_tree], trees[1:]) if trees.start == 0 else ([], trees)
    progress(len(grown))
    if not remaining_trees:
        return grown
    if probe_tree.n_leaves != context.config.max_leaf_nodes:
        return grown + _grow_trees(backend, codes, context, remaining_trees, progress)
    statistics = compute_split_statistics(probe_tree.slice_trees(0, 1))
    min_gain = _GAIN_MARGIN * statistics.gain.min() / statistics.weight[0]
    early_stopping_context = copy(context)
    early_stopping_context.params = context.params._replace(
        min_decrease=max(float(min_gain), context.params.min_decrease)
    )
    forest = merge_batches(
        _grow_trees(backend, codes, early_stopping_context, remaining_trees, progress)
    )
    first = 0
    for index in np.flatnonzero(np.diff(forest.leaf_start) < probe_tree.n_leaves).tolist():
        if first < index:
            grown.append(forest.view_trees(first, index))
        first = index + 1
        grown += _grow_trees(backend, codes, context, remaining_trees[index:first], ignore_progress)
    if first < forest.n_trees:
        grown.append(forest.view_trees(first, forest.n_trees))
    return grown


def _postprocess_forest(forest: Forest, config: TrainingConfig, n_threads: int) -> Forest:
    """Apply monotonic constraints and pruning, which need no rows."""
    if config.monotonic is not None:
        forest = clip_monotonic_values(forest, config.monotonic, n_threads)
    return prune_forest(forest, config.max_leaf_nodes, config.ccp_alpha, n_threads)
