"""The training targets of each leaf, in the layout that the quantile stages read."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from gpuforest._runtime.arrays import Array, is_on_device, to_host
from gpuforest.model.forest import Device, Forest
from gpuforest.model.sampling import SamplingSpec

WEIGHT_SCALE = 2**31  # weights are fixed-point, so that their sums are equal on every device


class RowSamples(NamedTuple):
    """The rows of a batch of trees. A row with a positive weight is a sample of its leaf."""

    leaves: Array  # int32 (rows, trees): the leaf index within the tree
    counts: Array  # int32 (trees, rows)
    weights: Array  # float64 (rows,)
    max_weight: float  # a row's weight in a tree is count * (weight / max_weight)
    order: Array  # int64 (outputs, rows): sorts the rows by target


class LeafSamples(NamedTuple):
    """The part of `LeafTargets` for a batch of trees."""

    sizes: Array  # int64 (leaves,): the number of samples
    rank: Array
    cumulative_weight: Array


@dataclass(frozen=True, eq=False)
class _ArrayRecord:
    """Immutable arrays that stay on the GPU that built them until the host needs them."""

    @property
    def is_on_host(self) -> bool:
        return not any(map(is_on_device, self.get_arrays()))

    @cached_property
    def _host_copy(self) -> Self:
        return type(self)(*map(to_host, self.get_arrays()))

    def get_arrays(self) -> tuple[Array, ...]:
        return tuple(getattr(self, member.name) for member in fields(self))

    def to_host(self) -> Self:
        """Return the host copy. It is cached, so that a forked child can use its parent's."""
        return self if self.is_on_host else self._host_copy

    def to_backend(self, backend: Device) -> Self:
        arrays = self.get_arrays()
        if not any(is_on_device(array) and backend.is_on_device(array) for array in arrays):
            host_arrays = self.to_host().get_arrays()
            arrays = tuple(np.require(array, requirements=["C", "W"]) for array in host_arrays)
        return type(self)(*map(backend.asarray, arrays))

    def __reduce__(self) -> tuple[type[Self], tuple[np.ndarray, ...]]:
        return type(self), self.to_host().get_arrays()


@dataclass(frozen=True, eq=False)
class LeafTargets(_ArrayRecord):
    """One sample per tree and in-bag row, ordered by leaf and then by target."""

    targets: Array  # float64 (outputs, rows), sorted
    sample_start: Array  # int64 (leaves + 1,)
    rank: Array  # int32 (outputs, samples): an index into `targets`
    cumulative_weight: Array  # uint32 (outputs, samples): the inclusive sum within each leaf

    def check(self, forest: Forest) -> None:
        """Raise ValueError unless these arrays match `forest`. Compiled loops do not check them."""
        arrays = self.get_arrays()
        if not (
            [array.dtype for array in arrays] == [np.float64, np.int64, np.int32, np.uint32]
            and self.targets.shape[:-1] == (forest.value_count,)
            and self.sample_start.shape == (forest.n_leaves + 1,)
            and self.rank.shape == (forest.value_count, self.sample_start[-1])
            and self.cumulative_weight.shape == self.rank.shape
            and self.sample_start[0] == 0 < self.sample_start[-1]
            and (self.sample_start[:-1] <= self.sample_start[1:]).all()
            and 0 <= self.rank.min() <= self.rank.max() < self.targets.shape[1]
        ):
            raise ValueError("The stored leaf targets are corrupt or do not match the forest.")


@dataclass(frozen=True, eq=False)
class TiedTargets(_ArrayRecord):
    """The rows that reach an impure leaf in some tree, and each group's impure leaves."""

    rows: Array  # int32 (tied rows,): indices into the training data
    targets: Array  # float64 (tied rows, outputs); on the host if y was
    row_group: Array  # int32 (tied rows,)
    pair_leaf: Array  # int32 (pairs,), ascending: a leaf of the forest
    pair_group: Array  # int32 (pairs,): a group that reaches that leaf

    def check(self, forest: Forest, sampling: SamplingSpec | None) -> None:
        """Raise ValueError unless these arrays, which may come from a file, match `forest`."""
        indices = (self.rows, self.row_group, self.pair_leaf, self.pair_group)
        if not (
            sampling is not None
            and all(array.dtype == np.int32 and array.ndim == 1 for array in indices)
            and all(array.size and array.min() >= 0 for array in indices)
            and self.targets.dtype == np.float64
            and self.targets.shape == (len(self.rows), forest.value_count)
            and self.row_group.shape == self.rows.shape
            and self.pair_group.shape == self.pair_leaf.shape
            and self.rows.max() < sampling.n_rows
            and max(self.row_group.max(), self.pair_group.max()) < len(self.rows)
            and self.pair_leaf[-1] < forest.n_leaves
            and (self.pair_leaf[:-1] <= self.pair_leaf[1:]).all()
        ):
            raise ValueError("The stored tied targets are corrupt or do not match the forest.")
