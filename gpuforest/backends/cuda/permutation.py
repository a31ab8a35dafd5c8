"""Predictions with one feature shuffled: the host side of kernels/permutation.cu."""

import numpy as np

from gpuforest._runtime import cuda_runtime
from gpuforest._runtime.arrays import Array, ceil_div
from gpuforest._runtime.threads import make_slices
from gpuforest._runtime.transfer import upload
from gpuforest.backends.base import Backend
from gpuforest.backends.constants import LEAF_VALUE
from gpuforest.backends.cuda.launch import get_program
from gpuforest.backends.cuda.packing import THREADS, DeviceRows, get_packed_forest
from gpuforest.data.dataset import Dataset
from gpuforest.model.forest import Forest

FEATURES_PER_MASK = 32  # the bits of one feature mask
TRACE_BYTES = 256 << 20  # for the leaf payloads and feature masks of `trace_paths`


def prepare_rows(backend: Backend, dataset: Dataset) -> DeviceRows:
    return DeviceRows(dataset.values if dataset.is_sparse else backend.asarray(dataset.values))


def predict_shuffled(
    backend: Backend,
    forest: Forest,
    trees: range,
    rows: DeviceRows,
    selected_rows: Array,
    permutation_indices: Array,
    features: np.ndarray,
) -> Array:
    packed = get_packed_forest(backend, forest, rows.dtype, LEAF_VALUE)
    kernels = get_program("permutation", **packed.defines)
    sums = backend.xp.zeros(
        (len(features), *permutation_indices.shape, forest.value_count), np.float64
    )
    host_indices = np.full(rows.n_columns + 1, -1, np.int32)  # the last is for feature -1
    host_indices[features] = np.arange(len(features))
    index_of_column, device_features = upload(host_indices), upload(features)
    budget = min(TRACE_BYTES, cuda_runtime.get_free_bytes() // 2)
    max_rows = max(1, min(len(selected_rows), budget // (8 * len(trees))))
    leaf_payloads = backend.xp.empty(len(trees) * max_rows, np.int32)
    feature_masks = backend.xp.empty(len(trees) * max_rows, np.uint32)

    for chunk in make_slices(len(selected_rows), max_rows):
        n_chunk_rows = chunk.stop - chunk.start
        permutations = kernels.make_struct(
            "Permutations",
            selected_rows=selected_rows,
            permutation_indices=permutation_indices,
            leaf_payloads=leaf_payloads,
            feature_masks=feature_masks,
            n_rows=len(selected_rows),
            first_row=chunk.start,
            n_chunk_rows=n_chunk_rows,
            n_repeats=len(permutation_indices),
            first_tree=trees.start,
            n_trees=len(trees),
        )
        shared_arguments = (THREADS, packed.struct, rows.make_struct(kernels), permutations)
        for group in make_slices(len(features), FEATURES_PER_MASK):
            n_blocks = ceil_div(len(trees) * n_chunk_rows, THREADS)
            kernels.launch("trace_paths", n_blocks, *shared_arguments, index_of_column, group.start)
            size = group.stop - group.start
            n_blocks = ceil_div(size * n_chunk_rows * len(permutation_indices), THREADS)
            kernels.launch(
                "traverse_masked",
                n_blocks,
                *shared_arguments,
                device_features[group],
                size,
                sums[group],
            )
    return sums
