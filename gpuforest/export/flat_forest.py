"""`FlatForest`: a forest as plain two-way splits with forest-wide indices, for the exporters.

A categorical column of n categories has the codes 0 to n - 1, and code n for a new category.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from gpuforest.data.dataset import compute_category_starts
from gpuforest.model.forest import LARGER_LEFT, MISSING_LEFT, UNSEEN_RANK
from gpuforest.model.state import FittedState

SPLIT_DTYPE = np.dtype(
    [
        ("tree", np.int64),
        ("feature", np.int64),
        ("threshold", np.float64),  # a value, or a rank if `is_categorical`; equality goes left
        ("is_categorical", bool),
        ("missing_left", bool),
        ("unseen_left", bool),  # the direction of the codes whose rank is `UNSEEN_RANK`
        ("children", np.int64, 2),  # a split, or ~leaf
    ]
)
LEAF_DTYPE = np.dtype([("tree", np.int64), ("value_row", np.int64)])  # as `Forest.leaf_value`


@dataclass(frozen=True, eq=False)
class FlatForest:
    """Trees whose mean leaf value is the model's. Splits and leaves are in no particular order."""

    roots: np.ndarray  # int64 (trees,): the index of a split, as every tree has at least one
    splits: np.ndarray  # of `SPLIT_DTYPE`
    leaves: np.ndarray  # of `LEAF_DTYPE`
    values: np.ndarray  # float64 (rows, value_count)
    ranks: dict[int, np.ndarray]  # by categorical column: uint16 (trees, codes)
    # By column: the factor on the mean if it contains a new category. The smallest one applies.
    new_category_scales: dict[int, float]

    def expand_leaf_values(self, leaves: np.ndarray) -> np.ndarray:
        """Return the values of the indices `leaves`, float64 (len(leaves), value_count)."""
        rows = self.leaves["value_row"][leaves]
        values = np.zeros((len(rows), self.values.shape[1]))
        values[rows < 0, ~rows[rows < 0]] = 1.0
        values[rows >= 0] = self.values[rows[rows >= 0]]
        return values


def flatten_forest(state: FittedState) -> FlatForest:
    """Return the trees of `state`, with the rules for unseen categories made explicit."""
    forest = state.forest.to_host()
    trees, leaf_counts = np.arange(forest.n_trees), np.diff(forest.leaf_start)
    splits, leaves = (
        np.zeros(len(forest.feature), SPLIT_DTYPE),
        np.zeros(forest.n_leaves, LEAF_DTYPE),
    )
    splits["tree"], leaves["tree"] = trees.repeat(leaf_counts - 1), trees.repeat(leaf_counts)
    splits["feature"], splits["threshold"] = forest.feature, forest.threshold
    splits["missing_left"] = forest.flags & MISSING_LEFT
    splits["unseen_left"] = forest.flags & LARGER_LEFT
    tree = splits["tree"][:, None]
    splits["children"] = forest.children + np.where(
        forest.children < 0, -forest.leaf_start[tree], forest.split_start[tree]
    )
    leaves["value_row"] = forest.leaf_value
    ranks, scales = {}, {}
    if forest.category_counts is not None:
        assert forest.category_rank is not None
        splits["is_categorical"] = forest.category_counts[forest.feature] > 0
        starts = compute_category_starts(forest.category_counts)
        for column in np.flatnonzero(forest.category_counts).tolist():
            known = forest.category_rank[:, starts[column] :][:, : forest.category_counts[column]]
            new = np.full(forest.n_trees, UNSEEN_RANK, np.uint16)
            if state.isolation is not None and forest.new_category_code is not None:
                assert forest.new_category_scale is not None
                new = known[:, forest.new_category_code[column]]
                if forest.new_category_scale[column] < 1:
                    scales[column] = float(forest.new_category_scale[column])
            ranks[column] = np.column_stack([known, new])
    roots = np.where(leaf_counts > 1, forest.split_start[:-1], ~forest.leaf_start[:-1])
    flat = _split_leaf_roots(FlatForest(roots, splits, leaves, forest.values, ranks, scales))
    return _end_unseen_paths(flat) if forest.is_isolation_forest and ranks else flat


def find_category_ranges(flat: FlatForest) -> tuple[np.ndarray, np.ndarray]:
    """Return an array of codes, and each split's start and stop in it, of shape (splits, 2).

    A range has the codes that go opposite to unseen ones, without those that cannot reach the
    split. It is empty for a numeric split.
    """
    selected = np.flatnonzero(flat.splits["is_categorical"])
    splits = flat.splits[selected]
    low, high = np.full(len(splits), -1.0), np.full(len(splits), UNSEEN_RANK - 1.0)
    for indices, ancestors, is_right in _iterate_ancestors(flat, selected):
        is_same_column = flat.splits["is_categorical"][ancestors]
        is_same_column &= flat.splits["feature"][ancestors] == splits["feature"][indices]
        bound = flat.splits["threshold"][ancestors]
        low[indices] = np.maximum(low[indices], np.where(is_same_column & is_right, bound, -1))
        high[indices] = np.minimum(
            high[indices], np.where(is_same_column & ~is_right, bound, np.inf)
        )
    low = np.where(splits["unseen_left"], np.maximum(low, splits["threshold"]), low)
    high = np.where(splits["unseen_left"], high, np.minimum(high, splits["threshold"]))

    # With each tree's codes sorted by rank, a split's codes are those of the ranks in (low, high].
    bounds = np.floor(np.clip([low, np.maximum(low, high)], -1, UNSEEN_RANK - 1)).astype(np.int64)
    sorted_codes, ranges, code_count = [np.empty(0, np.uint16)], np.zeros_like(bounds), 0
    for column in np.unique(splits["feature"]).tolist():
        ranks, mask = flat.ranks[column], splits["feature"] == column
        order = np.argsort(ranks, axis=1, kind="stable")
        keys = (np.arange(len(ranks))[:, None] << 16) + np.take_along_axis(ranks, order, axis=1)
        bound_keys = (splits["tree"][mask] << 16) + bounds[:, mask]
        ranges[:, mask] = code_count + np.searchsorted(keys.ravel(), bound_keys, side="right")
        sorted_codes.append(order.ravel().astype(np.uint16))
        code_count += order.size
    all_ranges = np.zeros((len(flat.splits), 2), np.int64)
    all_ranges[selected] = ranges.T
    return np.concatenate(sorted_codes), all_ranges


def inline_new_category_scales(flat: FlatForest) -> FlatForest:
    """Express `new_category_scales` as splits that select a scaled copy of each tree."""
    result = replace(flat, new_category_scales={})
    # Each new root precedes the earlier ones, so the smallest scale is added last.
    for column, scale in sorted(flat.new_category_scales.items(), key=lambda item: -item[1]):
        splits, leaves = flat.splits.copy(), flat.leaves.copy()
        splits["children"] += np.where(
            splits["children"] < 0, -len(result.leaves), len(result.splits)
        )
        leaves["value_row"] += len(result.values)
        roots = np.zeros(len(flat.roots), SPLIT_DTYPE)
        roots["tree"], roots["feature"], roots["missing_left"] = np.arange(len(roots)), column, True
        roots["threshold"] = flat.ranks[column].shape[1] - 1.5  # only the last code goes right
        roots["children"] = np.column_stack([result.roots, flat.roots + len(result.splits)])
        result = replace(
            result,
            roots=len(result.splits) + len(splits) + np.arange(len(roots)),
            splits=np.concatenate([result.splits, splits, roots]),
            leaves=np.concatenate([result.leaves, leaves]),
            values=np.concatenate([result.values, flat.values * scale]),
        )
    return result


def _split_leaf_roots(flat: FlatForest) -> FlatForest:
    """Replace each tree of one leaf by a split with two copies of that leaf."""
    trees = np.flatnonzero(flat.roots < 0)
    if not len(trees):
        return flat
    indices, roots, splits = (
        np.arange(len(trees)),
        flat.roots.copy(),
        np.zeros(len(trees), SPLIT_DTYPE),
    )
    splits["tree"] = trees
    splits["children"] = np.column_stack([roots[trees], ~(len(flat.leaves) + indices)])
    leaves = np.concatenate([flat.leaves, flat.leaves[~roots[trees]]])
    roots[trees] = len(flat.splits) + indices
    return replace(flat, roots=roots, splits=np.concatenate([flat.splits, splits]), leaves=leaves)


def _end_unseen_paths(flat: FlatForest) -> FlatForest:
    """Precede each path's first split on a column by one that sends unseen codes to a new leaf."""
    has_unseen = np.zeros(len(flat.splits), bool)
    for column, ranks in flat.ranks.items():
        mask = flat.splits["is_categorical"] & (flat.splits["feature"] == column)
        has_unseen[mask] = (ranks == UNSEEN_RANK).any(axis=1)[flat.splits["tree"][mask]]
    selected = np.flatnonzero(has_unseen)
    is_first, path_lengths = np.ones(len(selected), bool), np.ones(len(selected))
    for indices, ancestors, _ in _iterate_ancestors(flat, selected):
        path_lengths[indices] += 1
        features = flat.splits["feature"]
        is_first[indices] &= features[ancestors] != features[selected[indices]]
    selected, path_lengths = selected[is_first], path_lengths[is_first]

    # The new split takes the index of the original, which moves to the end.
    indices, splits = np.arange(len(selected)), np.concatenate([flat.splits, flat.splits[selected]])
    splits["threshold"][selected] = UNSEEN_RANK - 1
    splits["missing_left"][selected], splits["unseen_left"][selected] = True, False
    splits["children"][selected] = np.column_stack(
        [len(flat.splits) + indices, ~(len(flat.leaves) + indices)]
    )
    leaves = np.zeros(len(selected), LEAF_DTYPE)
    leaves["tree"], leaves["value_row"] = splits["tree"][selected], len(flat.values) + indices
    return replace(
        flat,
        splits=splits,
        leaves=np.concatenate([flat.leaves, leaves]),
        values=np.concatenate([flat.values, path_lengths[:, None]]),
    )


def _iterate_ancestors(
    flat: FlatForest, selected: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield per level: indices into `selected`, their ancestors, and whether they go right."""
    children = flat.splits["children"].ravel()
    parent_edge = np.full(len(flat.splits), -1)
    parent_edge[children[children >= 0]] = np.flatnonzero(children >= 0)
    indices, edges = np.arange(len(selected)), parent_edge[selected]
    while (has_parent := edges >= 0).any():
        indices, edges = indices[has_parent], edges[has_parent]
        yield indices, edges >> 1, (edges & 1).astype(bool)
        edges = parent_edge[edges >> 1]
