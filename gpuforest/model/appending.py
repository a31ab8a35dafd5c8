"""Appending trees to a forest, at an amortized cost that is independent of its size."""

from dataclasses import replace
from typing import Any

from gpuforest._runtime.arrays import Array
from gpuforest.model.forest import (
    HAS_IMPURE_LEAVES,
    Forest,
    concatenate_leaf_starts,
    shift_value_rows,
)

_GROWTH_FACTOR = 1.5
_BUFFERS = "append buffers"


def append_trees(previous: Forest, added: Forest, xp: Any) -> Forest:
    """Return `concatenate_forests([previous, added], xp)`, as views of buffers with spare capacity.

    Only the first call for `previous` takes its buffers, and it writes only beyond its arrays, so
    no forest changes.
    """
    leaf_start = concatenate_leaf_starts([previous, added])
    buffers: dict[str, Array] = previous.cached(_BUFFERS, dict)
    new_arrays = added.get_arrays()
    new_arrays["leaf_value"] = shift_value_rows(added.leaf_value, len(previous.values), xp)
    arrays, new_buffers = {}, {}
    for name, array in previous.get_arrays().items():
        length = len(array) + len(new_arrays[name])
        buffer = new_buffers[name] = _reserve(array, buffers.pop(name, None), length, xp)
        buffer[len(array) : length] = new_arrays[name]
        arrays[name] = buffer[:length]
    forest = replace(previous, leaf_start=leaf_start, **arrays)
    forest.cached(_BUFFERS, lambda: new_buffers)
    forest.cached(HAS_IMPURE_LEAVES, lambda: previous.has_impure_leaves or added.has_impure_leaves)
    return forest


def _reserve(array: Array, buffer: Array | None, length: int, xp: Any) -> Array:
    """Return a buffer of at least `length` rows that starts with `array`, as `buffer` does."""
    if buffer is None or len(buffer) < length:
        capacity = max(length, int(len(array) * _GROWTH_FACTOR))
        buffer = xp.empty((capacity, *array.shape[1:]), array.dtype)
        buffer[: len(array)] = array
    return buffer
