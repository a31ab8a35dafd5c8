"""Predicting one dense row of numbers, where the call costs more than the traversal.

Numba's dispatch takes time per array and per field of a named tuple, so the entry point has a few
plain arguments, and allocates its own scratch.
"""

from typing import Any, NamedTuple

import numpy as np

from gpuforest._runtime.jit import Pointer, get_item_size, get_pointer, jit_entry_point
from gpuforest.backends.cpu.packing import PackedForest
from gpuforest.backends.cpu.row_blocks import MIN_BITS, store_number
from gpuforest.backends.cpu.traversal_loops import add_leaf, step_to_child
from gpuforest.backends.cpu.vector_ir import LANES
from gpuforest.data.dataset import Dataset

_INTERLEAVED_TREES = 32


class _Nodes(NamedTuple):
    """The fields of `PackedForest` that storing a number and a step read."""

    nodes: Pointer
    missing_left: int
    distance_shift: int
    wide: bool


def predict_row(packed: PackedForest, dataset: Dataset) -> np.ndarray:
    """Return the mean leaf values, (1, value_count). No split of `packed` may be categorical."""
    means = np.zeros((1, packed.values.shape[1]))
    infinite_column = _predict_row(
        packed.nodes, packed.roots, packed.slot, packed.values, packed.missing_left,
        packed.distance_shift, dataset.values.astype(np.float64, "C"), means,
    )  # fmt: skip
    if infinite_column >= 0:
        dataset.raise_infinity_error(infinite_column)
    return means


@jit_entry_point
def _predict_row(
    nodes: np.ndarray,
    roots: np.ndarray,
    slot: np.ndarray,
    values: np.ndarray,
    missing_left: int,
    distance_shift: int,
    row: np.ndarray,
    means: np.ndarray,
) -> int:
    """Fill `means`. Return the first column with an infinity, or -1."""
    wide = get_item_size(get_pointer(nodes)) == 8
    packed: Any = _Nodes(get_pointer(nodes), missing_left, distance_shift, wide)
    tile = np.empty(2 * missing_left, nodes.dtype)
    for column in range(len(slot)):
        if np.isinf(row[0, column]):
            return column
        store_number(packed, tile, slot[column] * LANES, row[0, column])
    tile[0] = MIN_BITS  # the columns without a slot wrote here
    current, mask, value_count = roots.copy(), 2 * missing_left - 1, means.shape[1]
    for first in range(0, len(roots), _INTERLEAVED_TREES):
        is_active = True
        while is_active:
            is_active = False
            for tree in range(first, min(first + _INTERLEAVED_TREES, len(roots))):
                node = current[np.uintp(tree)]
                child = current[np.uintp(tree)] = step_to_child(packed, node, tile, mask)
                is_active |= child != node
    for node in current:
        leaf_payload: Any = np.int64(np.int32(packed.nodes[2 * node]))
        add_leaf(get_pointer(means), get_pointer(values), leaf_payload, value_count)
    for index in range(value_count):
        means[0, index] /= len(roots)
    return -1
