"""The level order of grown trees: the host side of kernels/levels.cuh."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuforest._runtime.arrays import Array, ceil_div
from gpuforest.backends.base import Backend
from gpuforest.backends.cuda.argument_types import Struct
from gpuforest.backends.cuda.launch import Program, get_program
from gpuforest.backends.cuda.launch_config import WARP

LEVEL_THREADS = 512
_LEAVES_PER_THREAD = 8  # in a tree that is too small for `LEVEL_THREADS`


@dataclass(frozen=True)
class Levels:
    struct: Struct
    n_trees: int
    threads: int

    def launch(self, kernels: Program, name: str, *args: Any) -> None:
        """Queue a kernel that takes `Levels` and then `args`, with one block per tree."""
        kernels.launch(name, self.n_trees, self.threads, self.struct, *args)


def order_levels(backend: Backend, leaf_start: np.ndarray, children: Array) -> Levels:
    """Sort the splits of each tree by depth. The arguments are as in `Forest`."""
    cp, kernels, n_trees = backend.xp, get_program("node_passes"), len(leaf_start) - 1
    struct = kernels.make_struct(
        "Levels",
        leaf_start=backend.asarray(leaf_start),
        children=children,
        order=cp.empty(len(children), np.int32),
        level_start=cp.empty(int(leaf_start[-1]), np.int32),
        level_count=cp.empty(n_trees, np.int32),
    )
    warps = ceil_div(int(np.diff(leaf_start).max()), _LEAVES_PER_THREAD * WARP)
    levels = Levels(struct, n_trees, min(warps * WARP, LEVEL_THREADS))
    levels.launch(kernels, "order_levels")
    return levels
