"""The per-split quantities that SHAP traversals read: the host side of kernels/shap_links.cu."""

import numpy as np

from gpuforest.backends.base import Backend
from gpuforest.backends.cuda.launch import get_program
from gpuforest.backends.cuda.launch_config import TILE_THREADS, count_blocks
from gpuforest.backends.cuda.levels import order_levels
from gpuforest.model.shap_forest import ShapLinks, ShapNodes, allocate_links


def compute_links(backend: Backend, nodes: ShapNodes, n_features: int) -> ShapLinks:
    cp, kernels, n_splits = backend.xp, get_program("shap_links"), len(nodes.feature)
    links = allocate_links(nodes, cp)
    inputs = kernels.make_struct(
        "ShapNodes",
        children=nodes.children,
        feature=nodes.feature,
        leaf_weight=nodes.leaf_weight,
        leaf_value=nodes.leaf_value,
        values=nodes.values,
        value_count=nodes.values.shape[1],
    )
    outputs = kernels.make_struct("ShapLinks", **links._asdict())
    # Leaves stay negative, which is all that the level order needs of them.
    first_split = backend.asarray(nodes.split_start.astype(np.int32))[nodes.tree]
    children = cp.maximum(nodes.children, -1) - first_split[:, None]
    levels = order_levels(backend, nodes.split_start + np.arange(len(nodes.split_start)), children)
    levels.launch(kernels, "link_bottom_up", inputs, outputs, cp.empty(n_splits, np.float64))
    kernels.launch(
        "find_previous_edges", count_blocks(n_splits), TILE_THREADS, inputs, outputs, n_splits
    )
    levels.launch(kernels, "link_top_down", outputs, cp.empty(n_splits, np.int32))
    return links
