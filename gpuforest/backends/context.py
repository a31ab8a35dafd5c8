"""What the `grow` stage reads of a fit. `training.context.TrainingContext` implements it."""

from typing import Protocol

import numpy as np

from gpuforest._runtime.arrays import Array
from gpuforest.backends.config import TrainingConfig
from gpuforest.backends.params import FitArrays, GrowerParams, TreeArrays
from gpuforest.backends.sampler import Sampler
from gpuforest.model.forest import Forest


class GrowerContext(Protocol):
    """The arrays and scalars of one fit. Targets, weights and ranks may be on the GPU."""

    config: TrainingConfig
    params: GrowerParams
    arrays: FitArrays
    sampler: Sampler
    rows_per_tree: int
    counts: Array  # int32 sample weights without a bootstrap; empty if there are none

    def get_first_row(self, tree: int, /) -> int:
        """Return the offset in the dataset of the rows that `tree` samples from."""

    def build_tree_arrays(self, trees: range, /) -> TreeArrays:
        """Return the weights and category ranks of one batch of trees."""

    def build_forest(self, leaf_start: np.ndarray, category_rank: Array, **arrays: Array) -> Forest:
        """Assemble a `Forest` from the node arrays of one batch of trees."""
