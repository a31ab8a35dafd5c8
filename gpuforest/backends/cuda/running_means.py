"""Each row's mean leaf value, updated per tree: the host side of kernels/running_means.cu."""

from gpuforest._runtime.arrays import Array
from gpuforest.backends.base import Backend
from gpuforest.backends.cuda.launch import get_program
from gpuforest.backends.cuda.launch_config import TILE_THREADS, count_blocks
from gpuforest.model.forest import Forest


def add_tree(
    backend: Backend,
    forest: Forest,
    leaves: Array,
    rows: Array,
    sums: Array,
    tree_counts: Array,
    means: Array,
) -> None:
    get_program("running_means").launch(
        "add_tree", count_blocks(len(rows)), TILE_THREADS, forest.leaf_value, forest.values,
        forest.value_count, leaves, rows, len(rows), sums, tree_counts, means,
    )  # fmt: skip
