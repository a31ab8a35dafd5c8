"""Counting the trees in which rows share a leaf: the host side of kernels/proximity.cu."""

import numpy as np

from gpuforest._runtime import cuda_runtime
from gpuforest._runtime.arrays import Array, ceil_div
from gpuforest._runtime.transfer import upload
from gpuforest.backends.base import Backend
from gpuforest.backends.cuda.argument_types import Struct
from gpuforest.backends.cuda.launch import get_program
from gpuforest.model.forest import Forest

THREADS = 256
BLOCKS_PER_MULTIPROCESSOR = 4
SCRATCH_BYTES = 1 << 30


def index_rows(backend: Backend, forest: Forest, leaves: Array) -> Struct:
    xp, kernels = backend.xp, get_program("proximity")
    first_member = xp.zeros(forest.n_leaves + 1, np.uint64)
    index = kernels.make_struct(
        "LeafIndex",
        leaf_start=upload(forest.leaf_start),
        first_member=first_member,
        members=xp.empty(leaves.size, np.int32),
        n_trees=forest.n_trees,
        n_rows=len(leaves),
    )
    n_blocks = ceil_div(leaves.size, THREADS)
    kernels.launch("count_members", n_blocks, THREADS, index, leaves)
    first_member[:] = xp.cumsum(first_member)
    kernels.launch("list_members", n_blocks, THREADS, index, leaves)
    return index


def compute_proximity(backend: Backend, index: Struct, leaves: Array) -> Array:
    result = backend.xp.zeros((len(leaves), index.fields["n_rows"]), np.uint64)
    get_program("proximity").launch(
        "compute_proximity", len(leaves), THREADS, index, leaves, result
    )
    return result.view(np.float64)


def find_smallest_ranks(backend: Backend, index: Struct, leaves: Array, ranks: Array) -> None:
    n_rows, n_others = len(leaves), index.fields["n_rows"]
    max_blocks_by_memory = min(SCRATCH_BYTES, cuda_runtime.get_free_bytes() // 2) // (12 * n_others)
    resident_blocks = BLOCKS_PER_MULTIPROCESSOR * cuda_runtime.get_device_limits().multiprocessors
    n_blocks = max(1, min(n_rows, resident_blocks, max_blocks_by_memory))
    shared_leaf_counts = backend.xp.zeros((n_blocks, n_others), np.int32)
    candidates = backend.xp.empty((n_blocks, n_others), np.int64)
    arguments = (index, leaves, n_rows, shared_leaf_counts, candidates, ranks.shape[1], ranks)
    get_program("proximity").launch("find_smallest_ranks", n_blocks, THREADS, *arguments)
