"""Path-dependent SHAP and interaction values. The counterpart of kernels/shap_paths.cuh.

model/shap_forest.py and backends/shap_request.py have the formulas. Every row visits every split,
so a tile of rows traverses a tree in lockstep, in loops that vectorize.
"""

from typing import Any, NamedTuple

import numpy as np

from gpuforest._runtime.jit import (
    Pointer,
    advance,
    get_pointer,
    is_set,
    jit_entry_point,
    jit_inline,
    jit_inner,
    to_pointers,
)
from gpuforest.backends.cpu.shap_routing import TILE, get_constant_value, is_nonconstant, route_rows
from gpuforest.model.shap_forest import POINTS, ShapArrays


class Selection(NamedTuple):
    """The fields of `ShapRequest` for interaction values."""

    matrix_index: np.ndarray
    selected_count: int


# A slot is the traversal's stack frame for one depth. These are the offsets of its fields.
DIRECTION = 0  # per row: 1 left, -1 right, 0 if it left the path at a previous split on the feature
ROUTING_DELTA = DIRECTION + TILE
TERM = ROUTING_DELTA + TILE
KNOWN_PROBABILITY = TERM + TILE  # per point
SLOPE = KNOWN_PROBABILITY + POINTS
PATH_PROBABILITY = SLOPE + POINTS  # per point and row
MEANS = PATH_PROBABILITY + POINTS * TILE  # per child, point and row
# The other fields are for interaction values, and describe the edge to the current child.
LOG_DERIVATIVE = MEANS + 2 * POINTS * TILE  # per point, for the rows that follow the path
PATH_DIRECTION = LOG_DERIVATIVE + POINTS
MATRIX_INDEX = PATH_DIRECTION + 1
IS_SHADOWED = MATRIX_INDEX + 1  # whether the path has a deeper split on the same feature
SLOT = PATH_DIRECTION + 8  # a multiple of the cache line


@jit_entry_point
def accumulate_path_terms(
    arrays: ShapArrays,
    selection: Selection | None,
    column: int,
    feature_values: np.ndarray,
    totals: np.ndarray,
    slots: np.ndarray,
    cancel: np.ndarray,
) -> None:
    """Add all terms to `totals`, (total_count, n_rows). `feature_values` is (n_used, n_rows)."""
    trees, selected = to_pointers(arrays), to_pointers(selection)
    n_rows = feature_values.shape[1]
    for tile_start in range(0, n_rows, TILE):
        tile = (
            advance(get_pointer(feature_values), tile_start),
            advance(get_pointer(totals), tile_start),
            n_rows,
        )
        for index in range(len(arrays.quadrature_batches)):
            if is_set(get_pointer(cancel)):
                return
            size = min(TILE, n_rows - tile_start)
            quadrature_batch = advance(trees.quadrature_batches, 4 * index)
            _traverse_tree(
                trees, selected, quadrature_batch, column, tile, size, get_pointer(slots)
            )


@jit_inner
def _traverse_tree(
    trees: ShapArrays,
    selection: Selection | None,
    quadrature_batch: Pointer,
    column: int,
    tile: tuple,
    size: int,
    slots: Pointer,
) -> None:
    feature_values, totals, stride = tile
    root, tree = int(np.int64(quadrature_batch[0])), quadrature_batch[1]
    first_point, n_points = quadrature_batch[2], quadrature_batch[3]
    points, scale = advance(trees.points, first_point), 1 / trees.unit[column]
    root_slot = advance(slots, SLOT)  # the slot before it receives the root's mean
    for index in range(n_points * TILE):
        root_slot[PATH_PROBABILITY + index] = 1.0
    split, slot, depth = root, root_slot, 0
    returned_from = -1  # the child just finished: 0, 1, or -1 for none
    while True:
        fraction = trees.left_fraction[split]
        feature = trees.feature[split]
        if returned_from < 0:
            values = advance(feature_values, feature * stride)
            route_rows(trees, tree, split, values, size, advance(slot, DIRECTION))
            _clear_off_path_rows(trees.previous_split[split], size, root_slot, slot)
            _compute_factors(trees, split, first_point, n_points, scale, size, slot)
            if selection is not None:
                slot[MATRIX_INDEX], slot[IS_SHADOWED] = selection.matrix_index[feature], 0.0
                _set_shadowed(trees, split, root_slot, 1.0)
        left_is_nonconstant = is_nonconstant(trees, 2 * split, column)
        right_is_nonconstant = is_nonconstant(trees, 2 * split + 1, column)
        side = 1 if returned_from < 1 and right_is_nonconstant else -1
        side = 0 if returned_from < 0 and left_is_nonconstant else side
        if side >= 0:
            _descend(slot, fraction, side, n_points, size)
            if selection is not None:
                _record_edge(trees, split, side, points, n_points, slot)
            split, slot, returned_from = trees.children[2 * split + side], advance(slot, SLOT), -1
            depth += 1
            continue
        for side in range(2):
            if not (right_is_nonconstant if side else left_is_nonconstant):
                value = get_constant_value(trees, trees.children[2 * split + side], column)
                for row in range(size):
                    slot[MEANS + side * POINTS * TILE + row] = value
        returned_from = trees.parent[split] & 1
        _ascend(
            slot,
            fraction,
            returned_from,
            TILE * left_is_nonconstant,
            TILE * right_is_nonconstant,
            n_points,
            size,
            selection,
        )
        total_index = np.int64(feature)
        if selection is not None:
            _add_interactions(slot, depth, points, n_points, selection.selected_count, tile, size)
            _set_shadowed(trees, split, root_slot, 0.0)
            matrix_row = np.int64(selection.matrix_index[feature])
            total_index = _get_triangle_index(matrix_row, matrix_row)
        total = advance(totals, total_index * stride)
        for row in range(size):
            total[row] += np.int64(np.rint(slot[ROUTING_DELTA + row] * slot[TERM + row]))
        if split == root:
            return
        split, slot, depth = trees.parent[split] >> 1, advance(slot, -SLOT), depth - 1


@jit_inline
def _descend(slot: Pointer, left_fraction: float, side: int, n_points: int, size: int) -> None:
    fraction = 1 - left_fraction if side else left_fraction
    for point in range(n_points):
        known_probability = (
            -slot[KNOWN_PROBABILITY + point] if side else slot[KNOWN_PROBABILITY + point]
        )
        path_probability = advance(slot, PATH_PROBABILITY + point * TILE)
        for row in range(size):
            path_probability[SLOT + row] = path_probability[row] * (
                fraction + slot[ROUTING_DELTA + row] * known_probability
            )


@jit_inline
def _ascend(
    slot: Pointer,
    fraction: float,
    side: int,
    left_step: int,
    right_step: int,
    n_points: int,
    size: int,
    selection: Selection | None,
) -> None:
    """Write the split's mean to its parent's slot. A constant child has one mean for all points.

    With a `selection`, each point's term replaces its path probability.
    """
    for point in range(n_points):
        known_probability, slope = slot[KNOWN_PROBABILITY + point], slot[SLOPE + point]
        path_probability = advance(slot, PATH_PROBABILITY + point * TILE)
        left = advance(slot, MEANS + point * left_step)
        right = advance(slot, MEANS + POINTS * TILE + point * right_step)
        mean = advance(slot, MEANS - SLOT + (side * POINTS + point) * TILE)
        for row in range(size):
            difference = left[row] - right[row]
            point_term = path_probability[row] * difference * slope
            term = slot[TERM + row] + point_term
            mean[row] = (
                right[row] + (fraction + slot[ROUTING_DELTA + row] * known_probability) * difference
            )
            slot[TERM + row] = term
            if selection is not None:
                path_probability[row] = point_term


@jit_inline
def _clear_off_path_rows(previous_split: int, size: int, root_slot: Pointer, slot: Pointer) -> None:
    if previous_split >= 0:
        previous_slot = advance(root_slot, (previous_split >> 1) * SLOT)
        path_direction = -1.0 if previous_split & 1 else 1.0
        for row in range(size):
            direction = slot[DIRECTION + row]
            slot[DIRECTION + row] = (
                direction if previous_slot[DIRECTION + row] == path_direction else 0.0
            )


@jit_inline
def _compute_factors(
    trees: ShapArrays,
    split: int,
    first_point: int,
    n_points: int,
    scale: float,
    size: int,
    slot: Pointer,
) -> None:
    fraction, path_fraction = trees.left_fraction[split], trees.path_fraction[split]
    for row in range(size):
        direction = slot[DIRECTION + row]
        slot[ROUTING_DELTA + row] = 1 - fraction if direction > 0 else direction * fraction
        slot[TERM + row] = 0.0
    for point in range(n_points):
        probability = trees.points[first_point + point]
        inverse = 1 / (probability + (1 - probability) * path_fraction)
        weight = trees.point_weights[first_point + point] * scale
        slot[KNOWN_PROBABILITY + point] = probability * inverse
        slot[SLOPE + point] = weight * (path_fraction * inverse * inverse)


@jit_inline
def _set_shadowed(trees: ShapArrays, split: int, root_slot: Pointer, is_shadowed: float) -> None:
    """Set the flag of the nearest ancestor with the same feature."""
    if trees.previous_split[split] >= 0:
        root_slot[(trees.previous_split[split] >> 1) * SLOT + IS_SHADOWED] = is_shadowed


@jit_inline
def _record_edge(
    trees: ShapArrays, split: int, side: int, points: Pointer, n_points: int, slot: Pointer
) -> None:
    left_fraction = trees.left_fraction[split]
    fraction = trees.path_fraction[split] * (1 - left_fraction if side else left_fraction)
    slot[PATH_DIRECTION] = -1.0 if side else 1.0
    for point in range(n_points):
        slot[LOG_DERIVATIVE + point] = (1 - fraction) / (
            points[point] + (1 - points[point]) * fraction
        )


@jit_inline
def _get_triangle_index(row: Any, column: Any) -> Any:
    larger = max(row, column)
    return larger * (larger + 1) // 2 + min(row, column)


@jit_inner
def _add_interactions(
    slot: Pointer,
    depth: int,
    points: Pointer,
    n_points: int,
    selected_count: int,
    tile: tuple,
    size: int,
) -> None:
    """Add the split's term with each other feature on its path. It overwrites `MEANS`."""
    _, totals, stride = tile
    off_path, on_path = advance(slot, MEANS), advance(slot, MEANS + TILE)
    point_terms = advance(slot, PATH_PROBABILITY)
    for point in range(n_points):
        slot[LOG_DERIVATIVE + point] = -1 / (1 - points[point])
    _sum_points(point_terms, advance(slot, LOG_DERIVATIVE), n_points, size, off_path)
    index = np.int64(slot[MATRIX_INDEX])
    for distance in range(1, depth + 1):
        ancestor = advance(slot, -distance * SLOT)
        other_index = np.int64(ancestor[MATRIX_INDEX])
        if ancestor[IS_SHADOWED] != 0 or min(index, other_index) == selected_count:
            continue
        _sum_points(point_terms, advance(ancestor, LOG_DERIVATIVE), n_points, size, on_path)
        path_direction = ancestor[PATH_DIRECTION]
        for row in range(size):
            on_term, off_term = on_path[row], off_path[row]
            term = on_term if ancestor[DIRECTION + row] == path_direction else off_term
            on_path[row] = np.rint(0.5 * slot[ROUTING_DELTA + row] * term)
        total = advance(totals, _get_triangle_index(index, other_index) * stride)
        for row in range(size):
            total[row] += np.int64(on_path[row])


@jit_inline
def _sum_points(terms: Pointer, factors: Pointer, n_points: int, size: int, sums: Pointer) -> None:
    for row in range(size):
        sums[row] = 0.0
    for point in range(n_points):
        factor, point_terms = factors[point], advance(terms, point * TILE)
        for row in range(size):
            sums[row] += point_terms[row] * factor
