"""Out-of-bag predictions for several values of `min_samples_split`, from one set of full trees.

A tree grown with a larger `min_samples_split` is a pruning of the full tree, so a row's prediction
is the mean of the leaves under one of its leaf's ancestors.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from gpuforest._runtime.arrays import Array, to_host
from gpuforest.backends import Backend
from gpuforest.model.forest import Forest

MIN_SAMPLES_SPLITS = (2, 5, 12, 30, 80, 200)  # ascending; an index into it is a pruning level


@dataclass(frozen=True, eq=False)
class PrunedPredictions:
    """Sums of out-of-bag leaf values. Each row assigns its trees to two halves in turn.

    The halves are independent estimates of a forest of infinitely many trees.
    """

    sums: Array  # float64 (levels, 2, rows, value_count)
    tree_counts: Array  # int64 (rows,): of both halves

    @classmethod
    def allocate(cls, backend: Backend, row_count: int, value_count: int) -> Self:
        """Return the sums of no trees, on the device of `backend`."""
        shape = (len(MIN_SAMPLES_SPLITS), 2, row_count, value_count)
        return cls(backend.xp.zeros(shape), backend.xp.zeros(row_count, np.int64))

    def add_trees(
        self, backend: Backend, forest: Forest, leaves: Array, is_out_of_bag: Array
    ) -> None:
        """Add `forest`. `leaves` is (rows, trees) and `is_out_of_bag` is (trees, rows)."""
        xp = backend.xp
        backend.tuning_stage.add_pruned_predictions(
            backend,
            forest.to_backend(backend),
            xp.ascontiguousarray(leaves),
            xp.ascontiguousarray(is_out_of_bag),
            np.array(MIN_SAMPLES_SPLITS, np.int64),
            self.sums,
            self.tree_counts,
        )

    def to_host(self) -> Self:
        return type(self)(to_host(self.sums), to_host(self.tree_counts))

    def get_half_counts(self) -> np.ndarray:
        """Return the number of trees in each half, of shape (2, rows), from host arrays."""
        return np.stack([(self.tree_counts + 1) // 2, self.tree_counts // 2])
