"""Forests and matrices as the structs of kernels/traversal_loops.cuh."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuforest._runtime import cuda_runtime
from gpuforest._runtime.arrays import Array, ceil_div
from gpuforest._runtime.transfer import upload
from gpuforest.backends.base import Backend
from gpuforest.backends.constants import LEAF_VALUE
from gpuforest.backends.cuda.argument_types import Struct
from gpuforest.backends.cuda.launch import Program, get_program
from gpuforest.data.dataset import compute_category_starts
from gpuforest.model.forest import Forest

FLAG_BITS = 3
NARROW_BITS = 32
THREADS = 256
_TREE_ARRAYS = ("feature", "threshold", "flags", "children", "leaf_value")


@dataclass(frozen=True)
class DeviceForest:
    struct: Struct
    nodes: Array
    n_trees: int
    row_dtype: np.dtype
    defines: dict[str, int]  # of every program that reads these nodes


def get_packed_forest(
    backend: Backend, forest: Forest, dtype: np.dtype, payload_kind: int
) -> DeviceForest:
    """Return the packed nodes for rows of `dtype`, built on the device and cached."""
    cache_key = ("packed", dtype.itemsize, payload_kind)
    with suppress(MemoryError):  # discarding the error frees the arrays in its traceback
        return forest.cached_on(
            backend, cache_key, lambda: _pack_forest(backend, forest, dtype, payload_kind)
        )
    needed_bytes = 2 * forest.n_leaves * (16 if _is_wide(forest, dtype) else 8)
    if not backend.is_on_device(forest.feature):
        arrays = (getattr(forest, name) for name in (*_TREE_ARRAYS, "values", "category_rank"))
        needed_bytes += sum(array.nbytes for array in arrays if array is not None)
    raise MemoryError(
        f"Predicting with this forest needs {needed_bytes:,} bytes on {backend.name}, and "
        f"{cuda_runtime.get_free_bytes():,} are free. Use device='cpu', or fewer or smaller trees."
    )


def _compute_distance_shift(forest: Forest) -> int:
    return FLAG_BITS + (forest.n_features - 1).bit_length()


def _is_wide(forest: Forest, dtype: np.dtype) -> bool:
    distance_bits = (2 * int(np.diff(forest.leaf_start).max())).bit_length()
    return dtype.itemsize == 8 or _compute_distance_shift(forest) + distance_bits > NARROW_BITS


def _pack_forest(
    backend: Backend, forest: Forest, dtype: np.dtype, payload_kind: int
) -> DeviceForest:
    """Pack `forest`. If it is elsewhere, only nodes, values and category ranks stay uploaded."""
    distance_shift, wide = _compute_distance_shift(forest), _is_wide(forest, dtype)
    category_counts = forest.category_counts
    defines = {
        "VALUE_BITS": 8 * dtype.itemsize,
        "WIDE": int(wide),
        "CATEGORIES": int(category_counts is not None),
    }
    kernels = get_program("traverse", **defines)
    nodes = backend.xp.empty((2 * forest.n_leaves, 4 if wide else 2), np.uint32)
    packed = kernels.make_struct(
        "PackedForest",
        nodes=nodes,
        roots=upload((2 * forest.leaf_start[:-1] + 1).astype(np.uint32)),
        values=backend.asarray(forest.values) if payload_kind == LEAF_VALUE else None,
        category_counts=None if category_counts is None else upload(category_counts),
        category_start=None
        if category_counts is None
        else upload(compute_category_starts(category_counts)),
        category_rank=None
        if forest.category_rank is None
        else backend.asarray(forest.category_rank),
        categories_per_tree=0 if forest.category_rank is None else forest.category_rank.shape[1],
        value_count=forest.value_count,
        distance_shift=distance_shift,
        column_mask=(1 << distance_shift) - (1 << FLAG_BITS),
        is_isolation_forest=forest.is_isolation_forest and payload_kind == LEAF_VALUE,
    )
    arrays = {name: backend.asarray(getattr(forest, name)) for name in _TREE_ARRAYS}
    trees = kernels.make_struct("Trees", n_trees=forest.n_trees, **arrays)
    n_nodes = len(nodes)
    kernels.launch(
        "pack_nodes",
        ceil_div(n_nodes, THREADS),
        THREADS,
        trees,
        packed,
        payload_kind,
        n_nodes,
        nodes,
    )
    backend.synchronize()  # once, since later calls may use other streams
    return DeviceForest(packed, nodes, forest.n_trees, dtype, defines)


class DeviceRows:
    """A dense device array of any strides, or an uploaded CSR matrix with `sparse_dtype` values."""

    def __init__(self, values: Any, sparse_dtype: np.dtype | None = None) -> None:
        self.n_rows, self.n_columns = values.shape
        self.is_sparse = hasattr(values, "indptr")
        self._indptr = self._indices = None
        self._elements, self._strides = values, (0, 0) if self.is_sparse else values.strides
        if self.is_sparse:
            self._elements = upload(values.data, sparse_dtype)
            self._indptr = upload(values.indptr.astype(np.int64, copy=False))
            self._indices = upload(values.indices.astype(np.int32, copy=False))
        self.dtype = self._elements.dtype

    def make_struct(self, kernels: Program) -> Struct:
        return kernels.make_struct(
            "MatrixView",
            elements=self._elements.data.ptr,
            row_stride=self._strides[0] // self.dtype.itemsize,
            column_stride=self._strides[1] // self.dtype.itemsize,
            indptr=self._indptr,
            indices=self._indices,
            n_rows=self.n_rows,
            n_columns=self.n_columns,
        )
