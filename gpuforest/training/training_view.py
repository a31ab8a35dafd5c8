"""A fitted forest and its training rows, with the category ranks that were used in training."""

from dataclasses import replace

import numpy as np

from gpuforest._runtime.arrays import get_array_module, is_on_device, to_host
from gpuforest.backends import Backend
from gpuforest.backends.config import TrainingConfig
from gpuforest.data.columns import to_same_device
from gpuforest.data.dataset import Dataset
from gpuforest.model.forest import Forest
from gpuforest.training.category_order import MAX_LOW_CARDINALITY
from gpuforest.training.context import TrainingContext


def build_training_view(
    backend: Backend, forest: Forest, dataset: Dataset, config: TrainingConfig
) -> tuple[Forest, Dataset]:
    """Return a forest and a dataset in which each in-bag row reaches its training leaf.

    `forest` itself may route a row of a rare category elsewhere, by a rank that leaks its target.
    """
    if dataset.category_counts is None or dataset.category_counts.max() <= MAX_LOW_CARDINALITY:
        return forest, dataset
    rows = backend.sampling_stage.prepare_sampler(backend, config.sampling).nonzero_weight_rows
    weighted_dataset = dataset.take(rows) if len(rows) else dataset
    context = TrainingContext(backend, config, weighted_dataset, range(forest.n_trees))
    assert context.ranker is not None
    recoded = context.ranker.recode_dataset(weighted_dataset)
    if recoded is weighted_dataset:
        return forest, dataset
    if len(rows):
        xp = get_array_module(dataset.values)
        values = xp.full(dataset.values.shape, np.nan, dataset.values.dtype)
        values[to_same_device(values, rows)] = recoded.values
        recoded = replace(recoded, values=values)
    ranks = context.ranker.restore_training_ranks(context, forest)
    ranks = ranks if is_on_device(forest.feature) else to_host(ranks)
    return replace(forest, category_counts=recoded.category_counts, category_rank=ranks), recoded
