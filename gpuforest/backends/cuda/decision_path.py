"""Decision paths on a GPU: the host side of kernels/decision_path.cu."""

import numpy as np

from gpuforest._runtime.arrays import Array, to_host
from gpuforest._runtime.threads import make_slices
from gpuforest.backends.base import Backend
from gpuforest.backends.cuda.argument_types import Struct
from gpuforest.backends.cuda.launch import get_program
from gpuforest.backends.cuda.launch_config import TILE_THREADS, count_blocks
from gpuforest.data.dataset import Dataset
from gpuforest.model.decision_path import choose_index_dtype
from gpuforest.model.forest import Forest

SCRATCH_BYTES = 512 << 20
_BYTES_PER_PATH = 16  # its leaf, length and offset


def compute_decision_path(
    backend: Backend, forest: Forest, dataset: Dataset
) -> tuple[Array, Array]:
    """Count each row's nodes, and then write them in chunks of rows whose paths fit in memory."""
    cp, kernels, n_trees = backend.xp, get_program("decision_path"), forest.n_trees
    leaves = backend.apply(forest, dataset)
    children = forest.cached_on(backend, "children", lambda: backend.asarray(forest.children))
    leaf_start = backend.asarray(forest.leaf_start)
    budget = backend.limit_scratch_bytes(SCRATCH_BYTES)

    def count_nodes(rows: slice) -> tuple[Struct, Array]:
        chunk = cp.ascontiguousarray(backend.asarray(leaves[rows]))
        paths = kernels.make_struct(
            "Paths",
            leaf_start=leaf_start,
            children=children,
            leaves=chunk,
            n_trees=n_trees,
            n_paths=chunk.size,
        )
        lengths = cp.empty(chunk.shape, np.int32)
        kernels.launch("count_path_nodes", count_blocks(chunk.size), TILE_THREADS, paths, lengths)
        return paths, lengths

    row_start = np.zeros(dataset.n_rows + 1, np.int64)
    for rows in make_slices(dataset.n_rows, max(1, budget // (_BYTES_PER_PATH * n_trees))):
        row_start[1:][rows] = to_host(count_nodes(rows)[1].sum(axis=1, dtype=np.int64))  # sync
    max_row_bytes = 4 * int(row_start.max()) + _BYTES_PER_PATH * n_trees
    np.cumsum(row_start, out=row_start)
    dtype = choose_index_dtype(forest, row_start)
    indices = (cp if dataset.from_device else np).empty(int(row_start[-1]), dtype)
    for rows in make_slices(dataset.n_rows, max(1, budget // max_row_bytes)):
        paths, lengths = count_nodes(rows)
        output = indices[int(row_start[rows.start]) : int(row_start[rows.stop])]
        nodes = cp.empty(len(output), np.uint32)
        kernels.launch(
            "write_paths", count_blocks(lengths.size), TILE_THREADS,
            paths, cp.cumsum(lengths.reshape(-1), dtype=np.int64), nodes,
        )  # fmt: skip
        nodes = nodes.view(dtype) if dtype == np.int32 else nodes.astype(dtype)
        if dataset.from_device:
            output[...] = nodes
        else:
            backend.copy_to_host(nodes, output)
    return indices, row_start.astype(dtype)
