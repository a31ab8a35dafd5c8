"""The training targets in each leaf, for quantiles of trees with impure leaves."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np

from gpuforest._runtime.arrays import Array
from gpuforest._runtime.threads import make_slices
from gpuforest.backends import Backend
from gpuforest.backends.config import TrainingConfig
from gpuforest.backends.cpu.backend import CpuBackend
from gpuforest.data.dataset import Dataset
from gpuforest.inspection.chunks import SORTING_BYTES, with_device_output
from gpuforest.model.forest import Forest
from gpuforest.model.leaf_targets import LeafSamples, LeafTargets, RowSamples
from gpuforest.model.sampling import SamplingSpec
from gpuforest.training.training_view import build_training_view

ELEMENTS_PER_BATCH = 1 << 25  # rows times trees


def build_leaf_targets(
    backend: Backend, forest: Forest, dataset: Dataset, config: TrainingConfig
) -> LeafTargets:
    """Return the sorted targets of each leaf, weighted by bootstrap count or else sample weight.

    The result stays on the GPU if it fits there and `forest` has no host copy.
    """
    assert config.targets is not None
    training_forest, dataset = build_training_view(backend, forest, dataset, config)
    sampling, targets = config.sampling, config.targets.values

    def build(backend: Backend) -> LeafTargets:
        if sampling.weights is None:
            rows = backend.xp.arange(sampling.n_rows)
        else:
            rows = backend.xp.flatnonzero(backend.asarray(sampling.weights > 0))
        weighted_rows = dataset.take(rows) if len(rows) < sampling.n_rows else dataset
        sorter = SampleSorter(backend, sampling, rows, backend.asarray(targets)[rows])
        source, batches = training_forest.prefer_host_copy(), []
        for trees in split_trees(backend, forest, sampling):
            batch = source.view_trees(trees.start, trees.stop)
            leaves = backend.apply(batch, with_device_output(weighted_rows))
            batches.append(sorter.sort_samples(trees, batch.leaf_start, leaves))
        return concatenate_samples(backend, sorter.sorted_targets, batches)

    leaf_targets = build_with_cpu_fallback(backend, build)
    return leaf_targets.to_host() if forest.has_host_copy else leaf_targets


def build_with_cpu_fallback(
    backend: Backend, build: Callable[[Backend], LeafTargets]
) -> LeafTargets:
    """Return `build(backend)`, or the CPU's result if a GPU runs out of memory."""
    if backend.xp is np:
        return build(backend)
    try:
        with suppress(MemoryError):
            return build(backend)
    finally:
        backend.release_scratch()
    return build(CpuBackend(backend.n_threads))


def split_trees(backend: Backend, forest: Forest, sampling: SamplingSpec) -> list[range]:
    """Return the batches of trees whose samples fit in the scratch memory of `backend`."""
    element_count = backend.limit_scratch_bytes(SORTING_BYTES * ELEMENTS_PER_BATCH) // SORTING_BYTES
    batches = make_slices(forest.n_trees, max(1, element_count // sampling.n_rows))
    return [range(batch.start, batch.stop) for batch in batches]


class SampleSorter:
    """Sorts the training `rows` by target within each leaf.

    The ascending `rows` and their (len(rows), n_outputs) `targets` are on the backend's device.
    """

    def __init__(
        self, backend: Backend, sampling: SamplingSpec, rows: Array, targets: Array
    ) -> None:
        xp = backend.xp
        self._backend, self._sampling, self._rows = backend, sampling, rows
        is_bootstrap = sampling.method == "bootstrap"
        weights = sampling.get_unit_weights() if is_bootstrap else sampling.weights
        self._weights = xp.ones(len(rows)) if weights is None else backend.asarray(weights)[rows]
        self._max_weight = 1.0 if weights is None else float(weights.max())
        columns = [targets[:, output] for output in range(targets.shape[1])]
        orders = [xp.argsort(column, kind="stable") for column in columns]
        self._order = xp.stack(orders)
        self.sorted_targets = xp.stack(
            [column[order] for column, order in zip(columns, orders, strict=True)]
        )

    def sort_samples(
        self, trees: range, leaf_start: np.ndarray, leaves: Array, mask: Array | None = None
    ) -> LeafSamples:
        """Return the in-bag samples of `trees`, with ranks that index `sorted_targets`.

        `leaves` and `mask` are (n_rows, n_trees). A tree omits the rows that are false in `mask`.
        """
        backend, xp = self._backend, self._backend.xp
        if self._sampling.method == "bootstrap":
            counts = backend.compute_bootstrap_counts(self._sampling, trees)
            if len(self._rows) != self._sampling.n_rows:
                counts = counts.take(self._rows, axis=1)
        else:
            counts = xp.ones((len(trees), len(self._rows)), np.int32)
        if mask is not None:
            counts *= mask.T
        rows = RowSamples(leaves, counts, self._weights, self._max_weight, self._order)
        return backend.leaf_samples_stage.sort_leaf_samples(backend, leaf_start, rows)


def concatenate_samples(
    backend: Backend, targets: Array, batches: list[LeafSamples]
) -> LeafTargets:
    """Concatenate `batches`, whose ranks index the sorted `targets`."""
    xp = backend.xp
    sizes, ranks, cumulative_weights = zip(*batches, strict=True)

    def join_arrays(arrays: tuple[Array, ...]) -> Array:
        return arrays[0] if len(arrays) == 1 else xp.concatenate(arrays, axis=1)

    return LeafTargets(
        targets=targets,
        sample_start=xp.cumsum(xp.concatenate([xp.zeros(1, np.int64), *sizes])),
        rank=join_arrays(ranks),
        cumulative_weight=join_arrays(cumulative_weights),
    )
