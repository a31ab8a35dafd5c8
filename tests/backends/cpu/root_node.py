"""The state of the CPU grower at the root of one tree, for calling its stages directly."""

import numpy as np
import scipy.sparse

from gpuforest._runtime.jit import get_pointer, jit_entry_point, to_pointers
from gpuforest.backends import select_backend
from gpuforest.backends.config import Targets, TrainingConfig
from gpuforest.backends.cpu.absolute_error import allocate_median_scratch, encode_targets
from gpuforest.backends.cpu.criteria import get_entropy_lookup_table
from gpuforest.backends.cpu.encode import encode
from gpuforest.backends.cpu.sampling import build_row_samples
from gpuforest.backends.cpu.scratch import NODE, allocate_scratch, allocate_sparse_scratch
from gpuforest.backends.cpu.search_variants import select_search_variant
from gpuforest.backends.cpu.split_search import compute_node_stats
from gpuforest.data.dataset import Dataset
from gpuforest.model.criteria import get_criterion
from gpuforest.model.sampling import SamplingSpec
from gpuforest.training.context import TrainingContext


def make_targets(rng, criterion, n_rows, n_outputs=1, n_classes=3):
    """Return targets of shape (n_rows, n_outputs): every class, or positive floats."""
    if get_criterion(criterion).is_classification:
        labels = [rng.permutation(n_rows) % n_classes for _ in range(n_outputs)]
        return np.column_stack(labels).astype(np.int32)
    return rng.lognormal(size=(n_rows, n_outputs))


@jit_entry_point
def call_compute_node_stats(params, fit, trees, scratch, nodes, row_samples):
    fit, trees, scratch = to_pointers(fit), to_pointers(trees), to_pointers(scratch)
    return compute_node_stats(params, fit, trees, scratch, nodes[0], get_pointer(row_samples))


class RootNode:
    """A node with every row of the single feature `x`, after `compute_node_stats`."""

    def __init__(self, criterion, x, y, weights, is_sparse=False, **options):
        n_rows, record = len(x), get_criterion(criterion)
        n_classes = tuple((y.max(axis=0) + 1).tolist()) if record.is_classification else ()
        sampling = SamplingSpec("all", seed=0, n_rows=n_rows, weights=weights)
        config = TrainingConfig(sampling, Targets(y, n_classes), criterion, 1, **options)
        values = x[:, None].astype(np.float32)
        dataset = Dataset(scipy.sparse.csr_array(values) if is_sparse else values)
        context = TrainingContext(select_backend("cpu", 1), config, dataset, range(1))
        encoded = encode(select_backend("cpu", 1), dataset, config)

        self.params = select_search_variant(context.params, is_sparse)
        self.fit, self.matrix = context.arrays, encoded.codes
        self.trees = context.build_tree_arrays(range(1))
        self.row_samples, _ = build_row_samples(context, range(1))
        self.nodes = np.zeros(1, NODE)
        self.nodes["end"], self.nodes["lower"], self.nodes["upper"] = n_rows, -np.inf, np.inf
        self.scratch = allocate_scratch(
            self.params, n_rows, self.matrix.wide.dtype, get_entropy_lookup_table(record.id)
        )
        self.medians = (
            allocate_median_scratch(encode_targets(y), n_rows) if record.uses_medians else None
        )
        self.sparse = None
        if is_sparse:
            self.sparse = allocate_sparse_scratch(self.params, encoded.sparse_index, self.scratch)
            self.sparse.position_of_row[:] = np.arange(n_rows)
        self.stats = call_compute_node_stats(
            self.params, self.fit, self.trees, self.scratch, self.nodes, self.row_samples
        )
