"""`Forest`: the flat arrays that every estimator fits and every stage reads."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, fields, replace
from typing import Any, Protocol

import numpy as np

from gpuforest._runtime.arrays import Array, get_array_module, is_on_device, to_host
from gpuforest._runtime.cuda_context import use_device


class Device(Protocol):
    """The subset of `backends.Backend` that a forest needs to copy and cache its arrays."""

    name: str

    def synchronize(self) -> None: ...

    def is_on_device(self, array: Array) -> bool: ...

    def asarray(self, array: Array) -> Array: ...


# Bits of `Forest.flags`.
MISSING_LEFT = 1
# Categories unseen by the tree go left. They follow the larger child, unless the tree learned their
# direction (`CategoryRanker.drop_training_ranks`).
LARGER_LEFT = 2

UNSEEN_RANK = 65_535  # in `Forest.category_rank`: the tree sampled no row of this category
ALL_PRESENT_LEFT = float(np.finfo(np.float64).max)  # the threshold that separates values from NaN

HAS_IMPURE_LEAVES = "has impure leaves"  # a key of `Forest.cached`

SPLIT_ARRAYS = ("feature", "threshold", "flags", "children", "split_value", "split_impurity")
LEAF_ARRAYS = ("leaf_rows", "leaf_weight", "leaf_impurity", "leaf_value")
# These are all on the host or all on one device. The other fields are always on the host.
DEVICE_ARRAYS = (*SPLIT_ARRAYS, *LEAF_ARRAYS, "values", "category_rank")


@dataclass(frozen=True, eq=False)
class Forest:
    """Binary trees, stored consecutively in immutable arrays.

    Within a tree, splits are indexed in preorder and leaves from left to right, both from 0. A tree
    with k leaves has k - 1 splits, so the splits of tree t start at `leaf_start[t] - t`. A row goes
    left if its exact value is at most the threshold. In a categorical column, that value is the
    tree's rank of the row's category.
    """

    n_features: int
    criterion: str | None  # None if grown without a target
    n_classes: tuple[int, ...]  # per output; empty unless the leaves store class fractions
    leaf_start: np.ndarray  # int64 (trees + 1,)

    feature: Array  # int32 (splits,)
    threshold: Array  # float64 (splits,), finite
    flags: Array  # uint8 (splits,)
    children: Array  # int32 (splits, 2): a split of the same tree, or ~leaf

    leaf_rows: Array  # int32 (leaves,): the number of distinct training rows
    leaf_weight: Array  # float64 (leaves,)
    leaf_impurity: Array  # float64 (leaves,): the mean over outputs, on scikit-learn's scale
    # int32 (leaves,): ~class for a pure leaf of a single-output classifier, else a row index into
    # `values`. Those rows are in leaf order, one per such leaf.
    leaf_value: Array
    # float64 (rows, value_count): the concatenated class fractions, or one value per output.
    values: Array

    category_counts: np.ndarray | None = None  # as in `Dataset`
    # uint16 (trees, categories of all columns). See `compute_category_starts`.
    category_rank: Array | None = None
    # Stored only if the leaves do not determine them: absolute error or monotonic constraints.
    split_value: Array | None = None  # float64 (splits, value_count)
    split_impurity: Array | None = None  # float64 (splits,)
    # Leaves store path lengths. A category unseen by the tree ends the path at the first split on
    # its column, with a length of that split's depth + 1.
    is_isolation_forest: bool = False
    # For categories that an isolation forest did not see during fit: the substitute code, and the
    # factor applied to the row's path length. If None, they are treated as unseen by every tree.
    new_category_code: np.ndarray | None = None  # int32 (features,)
    new_category_scale: np.ndarray | None = None  # float64 (features,), in [0, 1]

    _cache: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    @property
    def n_trees(self) -> int:
        return len(self.leaf_start) - 1

    @property
    def n_leaves(self) -> int:
        return int(self.leaf_start[-1])

    @property
    def value_count(self) -> int:
        return self.values.shape[1]

    @property
    def split_start(self) -> np.ndarray:
        return self.leaf_start - np.arange(len(self.leaf_start))

    @property
    def has_impure_leaves(self) -> bool:
        def check_leaves() -> bool:
            impurity = self.prefer_host_copy().leaf_impurity
            with _use_device_of(impurity):
                return bool((impurity > 0).any())  # sync

        return self.cached(HAS_IMPURE_LEAVES, check_leaves)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.get_arrays().values())

    @property
    def has_host_copy(self) -> bool:
        """Whether `to_host` needs no download."""
        return not is_on_device(self.feature) or "host" in self._cache

    def cached[T](self, key: Hashable, build: Callable[[], T]) -> T:
        """Return `build()`, cached per process and not saved. Racing threads get one object."""
        key = (os.getpid(), key)
        if key not in self._cache:
            self._cache.setdefault(key, build())
        return self._cache[key]

    def cached_on[T](self, backend: Device, key: Hashable, build: Callable[[], T]) -> T:
        """Like `cached`, for data on `backend`. Synchronizes, so that any stream can use it."""

        def build_and_wait() -> T:
            value = build()
            backend.synchronize()
            return value

        return self.cached((key, backend.name), build_and_wait)

    def to_host(self) -> Forest:
        if not is_on_device(self.feature):
            return self
        # Not keyed by process: a forked child can use its parent's copy, but not the device.
        if "host" not in self._cache:
            self._cache.setdefault("host", self._map_arrays(to_host))
        return self._cache["host"]

    def prefer_host_copy(self) -> Forest:
        """Return the host copy if it needs no download, else this forest."""
        return self.to_host() if self.has_host_copy else self

    def to_backend(self, backend: Device) -> Forest:
        """Return this forest with its arrays on the device of `backend`."""
        if backend.is_on_device(self.feature):
            return self
        host = self.to_host()
        if backend.is_on_device(host.feature):
            return host
        return self.cached_on(backend, "copy", lambda: host._map_arrays(backend.asarray))

    def slice_trees(self, first: int, stop: int) -> Forest:
        """Return a host forest of the trees in range(first, stop), and download no others."""
        return self.prefer_host_copy().view_trees(first, stop).to_host()

    def find_split_features(self, trees: range) -> np.ndarray:
        """Return the sorted features that `trees` split on, and download nothing else."""
        first, stop = (int(self.leaf_start[tree]) - tree for tree in (trees.start, trees.stop))
        features = self.prefer_host_copy().feature[first:stop]
        xp = get_array_module(features)
        with _use_device_of(features):
            is_used = xp.zeros(self.n_features, bool)
            is_used[features] = True
            return to_host(xp.flatnonzero(is_used))

    def view_trees(self, first: int, stop: int) -> Forest:
        """Return the trees in range(first, stop) on the same device. Most arrays are views."""
        leaves = slice(int(self.leaf_start[first]), int(self.leaf_start[stop]))
        splits = slice(leaves.start - first, leaves.stop - stop)
        arrays = {name: array[splits] for name, array in self.get_arrays(SPLIT_ARRAYS).items()}
        arrays |= {name: array[leaves] for name, array in self.get_arrays(LEAF_ARRAYS).items()}
        if stop - first < self.n_trees:
            leaf_value, xp = arrays["leaf_value"], get_array_module(self.feature)
            with _use_device_of(leaf_value):
                stop_row = max(int(leaf_value.max()) + 1, 0)
                first_row = stop_row - int(xp.count_nonzero(leaf_value >= 0))
                arrays["leaf_value"] = shift_value_rows(leaf_value, -first_row, xp)
            arrays["values"] = self.values[first_row:stop_row]
        if self.category_rank is not None:
            arrays["category_rank"] = self.category_rank[first:stop]
        return replace(self, leaf_start=self.leaf_start[first : stop + 1] - leaves.start, **arrays)

    def get_arrays(self, names: Sequence[str] = DEVICE_ARRAYS) -> dict[str, Any]:
        return {name: array for name in names if (array := getattr(self, name)) is not None}

    def _map_arrays(self, transfer: Callable[[Array], Array]) -> Forest:
        return replace(self, **{name: transfer(array) for name, array in self.get_arrays().items()})

    def __reduce__(self) -> tuple[type[Forest], tuple[Any, ...]]:
        host = self.to_host()
        return Forest, tuple(getattr(host, member.name) for member in fields(host) if member.init)


def _use_device_of(array: Array) -> AbstractContextManager[None]:
    return use_device(array.device.id) if is_on_device(array) else nullcontext()


def allocate_split_arrays(n_splits: int, xp: Any = np) -> dict[str, Array]:
    """Return the uninitialized split arrays of a `Forest`, by field name."""
    return {
        "feature": xp.empty(n_splits, np.int32),
        "threshold": xp.empty(n_splits, np.float64),
        "flags": xp.empty(n_splits, np.uint8),
        "children": xp.empty((n_splits, 2), np.int32),
    }


def allocate_leaf_arrays(n_leaves: int, xp: Any = np) -> dict[str, Array]:
    """Return the uninitialized leaf arrays of a `Forest`, by field name."""
    return {
        "leaf_rows": xp.empty(n_leaves, np.int32),
        "leaf_weight": xp.empty(n_leaves, np.float64),
        "leaf_impurity": xp.empty(n_leaves, np.float64),
        "leaf_value": xp.empty(n_leaves, np.int32),
    }


def concatenate_forests(forests: Sequence[Forest], xp: Any = np) -> Forest:
    """Return the trees of `forests` in order. All must be arrays of the module `xp`."""
    if len(forests) == 1:
        return forests[0]
    leaf_start = concatenate_leaf_starts(forests)
    arrays = {
        name: xp.concatenate([getattr(forest, name) for forest in forests])
        for name in forests[0].get_arrays()
        if name != "leaf_value"
    }
    first_rows = np.cumsum([0] + [len(forest.values) for forest in forests[:-1]])
    arrays["leaf_value"] = xp.concatenate(
        [
            shift_value_rows(forest.leaf_value, int(first_row), xp)
            for forest, first_row in zip(forests, first_rows, strict=True)
        ]
    )
    return replace(forests[0], leaf_start=leaf_start, **arrays)


def concatenate_leaf_starts(forests: Sequence[Forest]) -> np.ndarray:
    """Return `leaf_start` for the trees of `forests`, or raise ValueError if they are too many."""
    if (n_leaves := sum(forest.n_leaves for forest in forests)) >= 2**31:
        raise ValueError(
            f"The forest has {n_leaves:,} leaves; the limit is 2**31 - 1. Reduce n_estimators or "
            "the size of the trees."
        )
    sizes = np.concatenate([[0], *(np.diff(forest.leaf_start) for forest in forests)])
    return np.cumsum(sizes, dtype=np.int64)


def shift_value_rows(leaf_value: Array, shift: int, xp: Any) -> Array:
    return xp.where(leaf_value < 0, leaf_value, leaf_value + shift) if shift else leaf_value
