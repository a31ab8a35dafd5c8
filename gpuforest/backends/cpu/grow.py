"""Growing trees on the CPU: a batch of trees per task, or several threads on few trees."""

from collections.abc import Callable, Iterator

import numpy as np

from gpuforest._runtime import rng
from gpuforest._runtime.arrays import ceil_div
from gpuforest._runtime.jit import jit_entry_point
from gpuforest._runtime.threads import make_cancel_flag, make_slices, parallel_map
from gpuforest.backends.base import Backend
from gpuforest.backends.context import GrowerContext
from gpuforest.backends.cpu.absolute_error import (
    MedianScratch,
    allocate_median_scratch,
    compute_node_medians,
    encode_targets,
)
from gpuforest.backends.cpu.criteria import check_criterion, get_entropy_lookup_table
from gpuforest.backends.cpu.leaves import (
    Leaves,
    Splits,
    compute_leaf_statistics,
    decode_thresholds,
    number_nodes,
)
from gpuforest.backends.cpu.sampling import ROW_INDEX_MASK, build_row_samples
from gpuforest.backends.cpu.scratch import (
    NODE,
    SPLIT,
    Batch,
    allocate_scratch,
    allocate_sparse_scratch,
)
from gpuforest.backends.cpu.search_variants import select_search_variant
from gpuforest.backends.cpu.split import split_nodes
from gpuforest.backends.encoded import EncodedDataset
from gpuforest.model.criteria import get_criterion_by_id
from gpuforest.model.forest import Forest, allocate_leaf_arrays, allocate_split_arrays

BATCH_ROWS = 2**16  # small trees are batched into one task, which amortizes its Python overhead
SHARED_VALUES = 2**18  # rows times max_features: the minimum for several threads on one tree
_UNTIL_DONE = -1


def grow(
    backend: Backend,
    encoded: EncodedDataset,
    context: GrowerContext,
    trees: range,
    progress: Callable[[int], object],
) -> Iterator[Forest]:
    """Grow `trees`, and return them as consecutive forests."""
    check_criterion(context.params.criterion)
    n_threads, cancel = backend.n_threads, make_cancel_flag()

    def grow_batch(batch_trees: range, n_threads: int = 1) -> Forest | None:
        batch = _GrowingBatch(encoded, context, batch_trees, cancel)
        batch.split(n_threads)
        if cancel[0]:
            return None
        forest = batch.finish()
        progress(len(batch_trees))
        return forest

    root_values = context.rows_per_tree * context.params.max_features
    if len(trees) < n_threads and root_values >= SHARED_VALUES:
        forests = [grow_batch(trees, n_threads)]
    else:
        n_rounds = ceil_div(len(trees) * context.rows_per_tree, BATCH_ROWS * n_threads)
        batches = make_slices(len(trees), ceil_div(len(trees), n_rounds * n_threads))
        forests = parallel_map(grow_batch, [trees[batch] for batch in batches], n_threads, cancel)
    return (forest for forest in forests if forest is not None)


class _GrowingBatch:
    def __init__(
        self, encoded: EncodedDataset, context: GrowerContext, trees: range, cancel: np.ndarray
    ) -> None:
        self.encoded, self.context, self.cancel = encoded, context, cancel
        self.trees = context.build_tree_arrays(trees)
        row_samples, self.tree_start = build_row_samples(context, trees)
        if encoded.row_indices is not None:
            rows = row_samples & ROW_INDEX_MASK
            row_samples += encoded.row_indices[rows] - rows
        self.target_codes = None
        if get_criterion_by_id(context.params.criterion).uses_medians:
            self.target_codes = encode_targets(context.arrays.regression_targets)
        self.batch = Batch(
            row_samples=row_samples,
            starts_leaf=np.zeros(len(row_samples) + 1, np.uint8),
            splits=np.empty(len(row_samples), SPLIT),
        )

    def split(self, n_threads: int) -> None:
        """Split nodes until every node is a leaf."""
        if self.context.params.max_depth == 0:  # spares the compilation of `split_nodes`
            self.batch.starts_leaf[self.tree_start] = 1
            return
        roots = np.empty(len(self.tree_start) - 1, NODE)
        _init_root_nodes(self.context.params.seed, self.trees.first_tree, self.tree_start, roots)
        if n_threads == 1:
            self._split_nodes(roots, _UNTIL_DONE)
            return
        # The first levels take a task per node, until there are enough subtrees to balance.
        nodes = roots
        for max_steps in [1] * (n_threads.bit_length() + 2) + [_UNTIL_DONE]:
            largest_first = np.argsort(nodes["start"] - nodes["end"])
            tasks = [(nodes[index : index + 1], max_steps) for index in largest_first]
            remaining = parallel_map(
                lambda task: self._split_nodes(*task), tasks, n_threads, self.cancel
            )
            nodes = np.concatenate([nodes[:0], *remaining], dtype=NODE)

    def _split_nodes(self, nodes: np.ndarray, max_steps: int) -> np.ndarray:
        params, codes, index = self.context.params, self.encoded.codes, self.encoded.sparse_index
        n_rows = int((nodes["end"] - nodes["start"]).max())
        scratch = allocate_scratch(
            params, n_rows, codes.wide.dtype, get_entropy_lookup_table(params.criterion)
        )
        sparse = medians = None
        if index is not None:
            sparse = allocate_sparse_scratch(params, index, scratch)
        if self.target_codes is not None:
            medians = allocate_median_scratch(self.target_codes, n_rows)
        stack = np.empty(len(nodes) + min(n_rows, params.max_depth + 1), NODE)
        stack[: len(nodes)] = nodes
        n_remaining = split_nodes(
            select_search_variant(params, index is not None), codes, self.context.arrays,
            self.trees, self.batch, scratch, sparse, medians, stack, len(nodes), max_steps,
            self.cancel,
        )  # fmt: skip
        return stack[:n_remaining].copy()

    def finish(self) -> Forest:
        context, batch = self.context, self.batch
        params = context.params
        batch.starts_leaf[-1] = 1
        leaf_position = np.flatnonzero(batch.starts_leaf.view(np.bool_))
        leaf_start = np.searchsorted(leaf_position, self.tree_start)
        n_leaves = len(leaf_position) - 1
        n_splits = n_leaves - (len(leaf_start) - 1)
        splits = Splits(**allocate_split_arrays(n_splits))
        leaves = Leaves(**allocate_leaf_arrays(n_leaves))
        leaf_at, split_at = np.empty(len(batch.starts_leaf), np.int32), np.empty(n_splits, np.int32)
        n_value_rows = number_nodes(
            params, context.arrays, batch, leaf_position, leaf_start, leaf_at, splits, split_at,
            leaves.leaf_value,
        )  # fmt: skip
        if not params.random_thresholds:
            decode_thresholds(self.encoded, context.arrays.category_start, splits)
        values = np.empty((n_value_rows, params.value_count))
        compute_leaf_statistics(
            params, context.arrays, self.trees, batch, leaf_position, leaf_start, leaves, values,
            np.empty(context.rows_per_tree, np.int64), np.empty(params.value_count, np.int64),
        )  # fmt: skip
        arrays = splits._asdict() | leaves._asdict() | {"values": values}
        if self.target_codes is not None:
            medians = allocate_median_scratch(self.target_codes, context.rows_per_tree)
            arrays |= self._compute_medians(medians, leaf_position, batch.splits[split_at])
        return context.build_forest(leaf_start, self.trees.category_rank, **arrays)

    def _compute_medians(
        self, medians: MedianScratch, leaf_position: np.ndarray, splits: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Return the median and the mean absolute error of every node, as `Forest` arrays."""
        params, n_splits = self.context.params, len(splits)
        row_samples = self.batch.row_samples
        if self.encoded.sparse_index is not None:
            # The errors are float sums, so they need the row order of a stable partition.
            leaves = np.cumsum(self.batch.starts_leaf[:-1])
            row_samples = row_samples[np.lexsort((row_samples & ROW_INDEX_MASK, leaves))]
        starts = np.concatenate([splits["start"], leaf_position[:-1]])
        ends = np.concatenate([splits["end"], leaf_position[1:]])
        values, errors = np.empty((len(starts), params.value_count)), np.empty(len(starts))
        compute_node_medians(
            params,
            self.context.arrays,
            self.trees,
            medians,
            row_samples,
            starts,
            ends,
            values,
            errors,
        )
        return {
            "split_value": values[:n_splits],
            "split_impurity": errors[:n_splits],
            "values": values[n_splits:],
            "leaf_impurity": errors[n_splits:],
        }


@jit_entry_point
def _init_root_nodes(seed: int, first_tree: int, tree_start: np.ndarray, roots: np.ndarray) -> None:
    """Write the root nodes from right to left, the order that `split_nodes` requires."""
    for tree in range(len(roots)):
        root = roots[len(roots) - 1 - tree]
        root.rng_key = rng.mix(rng.derive_tree_key(seed, first_tree + tree), rng.ROOT)
        root.start, root.end, root.tree = tree_start[tree], tree_start[tree + 1], tree
        root.depth = root.left_turns = 0
        root.lower, root.upper = -np.inf, np.inf
