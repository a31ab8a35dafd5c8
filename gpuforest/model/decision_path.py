"""Decision paths, reconstructed from the leaves that the rows reach."""

import numpy as np

from gpuforest._runtime.jit import jit_entry_point
from gpuforest.model import nodes
from gpuforest.model.forest import Forest


def choose_index_dtype(forest: Forest, row_start: np.ndarray) -> type[np.signedinteger]:
    """Return the index dtype of a CSR matrix with a column per node of `forest`."""
    n_nodes = 2 * forest.n_leaves - forest.n_trees
    return np.int32 if max(row_start[-1], len(row_start), n_nodes) < 2**31 else np.int64


def list_path_nodes(forest: Forest, leaves: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the CSR `indices` and `indptr` of the nodes on each row's paths, on the host.

    `leaves` is the output of `Backend.apply` without `node_ids`. Nodes are indexed in preorder.
    """
    layout = forest.cached("layout", lambda: nodes.compute_node_layout(forest))
    depths = forest.cached("leaf depths", lambda: nodes.compute_leaf_depths(forest))
    leaves = np.ascontiguousarray(leaves + forest.leaf_start[:-1])
    row_start = np.zeros(len(leaves) + 1, np.int64)
    np.cumsum(depths[leaves].sum(axis=1, dtype=np.int64) + forest.n_trees, out=row_start[1:])
    index_dtype = choose_index_dtype(forest, row_start)
    indices = np.empty(row_start[-1], index_dtype)
    _write_paths(leaves, layout.leaf_node, layout.parent, depths, row_start[:-1].copy(), indices)
    return indices, row_start.astype(index_dtype)


@jit_entry_point
def _write_paths(
    leaves: np.ndarray,
    leaf_node: np.ndarray,
    parent: np.ndarray,
    depths: np.ndarray,
    row_end: np.ndarray,
    indices: np.ndarray,
) -> None:
    for tree in range(leaves.shape[1]):  # the outer loop, so that one tree's parents stay in cache
        for row in range(len(leaves)):
            leaf = leaves[row, tree]
            node = leaf_node[leaf]
            for depth in range(depths[leaf], -1, -1):
                indices[row_end[row] + depth] = node
                node = parent[node]
            row_end[row] += depths[leaf] + 1
