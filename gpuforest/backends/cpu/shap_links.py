"""The per-split quantities that SHAP traversals read, computed on the CPU."""

import numpy as np

from gpuforest._runtime.jit import jit_entry_point
from gpuforest.backends.base import Backend
from gpuforest.model.shap_forest import ShapLinks, ShapNodes, allocate_links


def compute_links(backend: Backend, nodes: ShapNodes, n_features: int) -> ShapLinks:
    n_splits, links = len(nodes.feature), allocate_links(nodes, np)
    links.parent[:] = -1
    _link_bottom_up(nodes, links, np.empty(n_splits))
    last_split = np.full(n_features, -1, np.int32)
    _link_top_down(nodes, links, last_split, *np.empty((2, n_splits), np.int32))
    return links


@jit_entry_point
def _link_bottom_up(nodes: ShapNodes, links: ShapLinks, weight: np.ndarray) -> None:
    for split in range(len(weight) - 1, -1, -1):
        total = child_weight = 0.0
        for direction in range(1, -1, -1):  # `child_weight` ends as the left child's
            child = nodes.children[split, direction]
            columns = np.uint64(0)
            if child >= 0:
                links.parent[child] = 2 * split + direction
                columns = links.subtree_columns[child, 0] | links.subtree_columns[child, 1]
            elif nodes.leaf_value[~child] < 0:
                columns = np.uint64(1) << np.uint64(~nodes.leaf_value[~child] & 63)
            else:
                for column in range(nodes.values.shape[1]):
                    if nodes.values[nodes.leaf_value[~child], column] != 0:
                        columns |= np.uint64(1) << np.uint64(column & 63)
            links.subtree_columns[split, direction] = columns
            child_weight = weight[child] if child >= 0 else nodes.leaf_weight[~child]
            total += child_weight
        weight[split] = total
        links.left_fraction[split] = child_weight / total if total > 0 else 0.5


@jit_entry_point
def _link_top_down(
    nodes: ShapNodes,
    links: ShapLinks,
    last_split: np.ndarray,
    shadowed: np.ndarray,
    distinct_count: np.ndarray,
) -> None:
    """Fill the fields of `links` that depend on the path from the root.

    `last_split` is each feature's deepest split on the current path. `shadowed` is the value that
    each split replaced there, which is restored when the traversal leaves that split.
    """
    for split in range(len(shadowed)):
        parent = links.parent[split] >> 1
        finished = split - 1
        while finished != parent:
            last_split[nodes.feature[finished]] = shadowed[finished]
            finished = links.parent[finished] >> 1
        previous = shadowed[split] = last_split[nodes.feature[split]]
        last_split[nodes.feature[split]] = split
        distinct_count[split] = previous < 0
        links.depth[split], links.previous_split[split], links.path_fraction[split] = 0, -1, 1.0
        if parent >= 0:
            links.depth[split] = links.depth[parent] + 1
            distinct_count[split] += distinct_count[parent]
        tree = nodes.tree[split]
        links.max_distinct_count[tree] = max(links.max_distinct_count[tree], distinct_count[split])
        if previous >= 0:
            went_right = 0 <= nodes.children[previous, 1] <= split
            left_fraction = links.left_fraction[previous]
            fraction = 1 - left_fraction if went_right else left_fraction
            links.previous_split[split] = 2 * links.depth[previous] + went_right
            links.path_fraction[split] = links.path_fraction[previous] * fraction
