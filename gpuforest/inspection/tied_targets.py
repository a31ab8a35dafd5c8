"""The training targets in the impure leaves of unlimited trees.

Even an unlimited tree cannot separate rows with equal features, so quantiles need their targets.
Rows that reach the same impure leaves form a group. Storing leaves per group, not per row, keeps
the record smaller than the forest however many rows are tied.
"""

from dataclasses import replace

import numpy as np

from gpuforest._runtime.arrays import Array, is_on_device, to_host
from gpuforest.backends import Backend
from gpuforest.data.dataset import Dataset
from gpuforest.inspection.chunks import iterate_leaf_chunks, with_device_output
from gpuforest.inspection.leaf_targets import SampleSorter, concatenate_samples, split_trees
from gpuforest.model.forest import Forest
from gpuforest.model.leaf_targets import WEIGHT_SCALE, LeafSamples, LeafTargets, TiedTargets
from gpuforest.model.sampling import SamplingSpec

_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2**64 divided by the golden ratio


def collect_tied_targets(
    backend: Backend, forest: Forest, dataset: Dataset, targets: Array, sampling: SamplingSpec
) -> TiedTargets | None:
    """Return the record for the training rows `dataset`, or None if none reaches an impure leaf.

    The record stays on the GPU if `forest` has no host copy.
    """
    xp = backend.xp
    is_impure = backend.asarray(forest.leaf_impurity > 0)
    # With random values in the impure leaves, a row's prediction is a hash of the ones it reaches.
    impure_leaves = xp.flatnonzero(is_impure)
    values = xp.zeros((forest.n_leaves, 1), np.float64)
    values[impure_leaves, 0] = _hash_indices(impure_leaves)
    hashing_forest = replace(forest.to_backend(backend), values=values, split_value=None)
    hashes = backend.predict(hashing_forest, with_device_output(dataset))[:, 0]
    is_tied = hashes != 0
    if sampling.weights is not None:
        is_tied &= backend.asarray(sampling.weights > 0)
    rows = xp.flatnonzero(is_tied).astype(np.int32)
    if not len(rows):
        return None
    _, first_rows, row_group = xp.unique(hashes[rows], return_index=True, return_inverse=True)

    # The copy has an empty cache, so that the fitted forest keeps no packed nodes.
    pair_leaf, pair_group = _find_impure_leaves(
        backend, replace(forest), dataset.take(rows[first_rows]), is_impure
    )
    targets = backend.asarray(targets)[rows] if is_on_device(targets) else targets[to_host(rows)]
    tied = TiedTargets(rows, targets, row_group.astype(np.int32), pair_leaf, pair_group)
    return tied.to_host() if forest.has_host_copy else tied


def _hash_indices(indices: Array) -> Array:
    """Return a nonzero, pseudorandom float64 integer for each index, equal on every device."""
    state = indices.astype(np.uint64) + np.uint64(1)
    for _ in range(3):
        state *= _HASH_MULTIPLIER
        state ^= state >> np.uint64(32)
    return (state.view(np.int64) >> 10 | 1).astype(np.float64)  # 53 bits and a sign: exact


def _find_impure_leaves(
    backend: Backend, forest: Forest, dataset: Dataset, is_impure: Array
) -> tuple[Array, Array]:
    """Return the int32 (leaf, row) pairs in which a row reaches an impure leaf, sorted."""
    leaf_start, chunks = backend.asarray(forest.leaf_start[:-1]), []
    for rows, tree_leaves in iterate_leaf_chunks(backend, forest, dataset, 48 * forest.n_trees):
        leaves = (tree_leaves + leaf_start).reshape(-1)
        indices = backend.xp.flatnonzero(is_impure[leaves])
        chunks.append(leaves[indices] << 32 | indices // forest.n_trees + rows.start)
    pairs = backend.xp.sort(backend.xp.concatenate(chunks))
    return (pairs >> 32).astype(np.int32), (pairs & 0xFFFF_FFFF).astype(np.int32)


def expand_tied_targets(
    backend: Backend, forest: Forest, tied: TiedTargets, sampling: SamplingSpec
) -> LeafTargets:
    """Return samples for all leaves: the tree's in-bag tied rows, or else the leaf value."""
    if tied.is_on_host:
        tied.check(forest, sampling)
    tied = tied.to_backend(backend)
    xp, values = backend.xp, backend.asarray(forest.prefer_host_copy().values)
    sorter = SampleSorter(backend, sampling, tied.rows, tied.targets)
    targets = _find_distinct_targets(backend, sorter.sorted_targets, values.T)
    tied_ranks = _find_ranks(backend, targets, sorter.sorted_targets)
    batches = []
    for trees in split_trees(backend, forest, sampling):
        leaf_start = forest.leaf_start[trees.start : trees.stop + 1]
        leaves = _get_group_leaves(backend, tied, leaf_start)[tied.row_group]
        samples = sorter.sort_samples(
            trees, leaf_start - leaf_start[0], xp.maximum(leaves, 0), mask=leaves >= 0
        )
        for output in range(forest.value_count):
            samples.rank[output] = tied_ranks[output][samples.rank[output]]
        batch_values = values[int(leaf_start[0]) : int(leaf_start[-1])]
        batches.append(_fill_empty_leaves(backend, samples, targets, batch_values))
    return concatenate_samples(backend, targets, batches)


def _find_distinct_targets(backend: Backend, tied_targets: Array, leaf_values: Array) -> Array:
    """Return each output's sorted distinct values, padded with its maximum to a common length."""
    xp = backend.xp
    distinct = [
        xp.unique(xp.concatenate([tied_targets[output], leaf_values[output]]))
        for output in range(len(tied_targets))
    ]
    indices = xp.arange(max(map(len, distinct)))
    return xp.stack([values[xp.minimum(indices, len(values) - 1)] for values in distinct])


def _find_ranks(backend: Backend, targets: Array, values: Array) -> Array:
    """Return the int32 index of each of `values` in its output's row of `targets`."""
    xp = backend.xp
    ranks = [xp.searchsorted(targets[output], values[output]) for output in range(len(targets))]
    return xp.stack(ranks).astype(np.int32)


def _get_group_leaves(backend: Backend, tied: TiedTargets, leaf_start: np.ndarray) -> Array:
    """Return each group's impure leaf within each tree, or -1: int32, (n_groups, n_trees)."""
    xp, starts = backend.xp, backend.asarray(leaf_start.astype(np.int32))
    group_count = int(xp.maximum(tied.row_group.max(), tied.pair_group.max())) + 1
    pair_start = xp.searchsorted(tied.pair_leaf, starts)
    pairs = slice(int(pair_start[0]), int(pair_start[-1]))
    pair_leaf = tied.pair_leaf[pairs]
    pair_tree = xp.searchsorted(starts, pair_leaf, side="right") - 1
    leaves = xp.full((group_count, len(leaf_start) - 1), -1, np.int32)
    leaves[tied.pair_group[pairs], pair_tree] = pair_leaf - starts[pair_tree]
    return leaves


def _fill_empty_leaves(
    backend: Backend, samples: LeafSamples, targets: Array, leaf_values: Array
) -> LeafSamples:
    """Insert one sample, of the leaf's value, into each leaf that has none."""
    xp = backend.xp
    empty_leaves, sizes = xp.flatnonzero(samples.sizes == 0), xp.maximum(samples.sizes, 1)
    inserted = xp.cumsum(sizes)[empty_leaves] - 1
    is_existing = xp.ones(samples.rank.shape[1] + len(inserted), bool)
    is_existing[inserted] = False
    existing = xp.flatnonzero(is_existing)
    rank = xp.empty((len(targets), len(is_existing)), np.int32)
    rank[:, existing] = samples.rank
    rank[:, inserted] = _find_ranks(backend, targets, leaf_values[empty_leaves].T)
    cumulative_weight = xp.full(rank.shape, WEIGHT_SCALE, np.uint32)
    cumulative_weight[:, existing] = samples.cumulative_weight
    return LeafSamples(sizes, rank, cumulative_weight)
