"""Random forests of any shape, matching datasets, and a NumPy reference traversal."""

import numpy as np
import scipy.sparse

from gpuforest._runtime.arrays import to_host
from gpuforest.data.dataset import UNKNOWN_CATEGORY, Dataset, compute_category_starts
from gpuforest.model.forest import LARGER_LEFT, MISSING_LEFT, UNSEEN_RANK, Forest


def make_random_children(rng, n_leaves, lopsided):
    children = np.empty((n_leaves - 1, 2), np.int32)
    n_splits = leaf = 0
    pending = [(n_leaves, None)]
    while pending:
        size, parent_slot = pending.pop()
        if size == 1:
            child, leaf = ~leaf, leaf + 1
        else:
            child, n_splits = n_splits, n_splits + 1
            left = size - 1 if lopsided else 1 + rng.binomial(size - 2, rng.uniform(0.3, 0.7))
            pending += [(size - left, (child, 1)), (left, (child, 0))]
        if parent_slot is not None:
            children[parent_slot] = child
    return children


def random_forest(
    sizes,
    n_features=6,
    width=2,
    pure=0.5,
    category_counts=None,
    is_isolation_forest=False,
    lopsided=False,
    seed=0,
):
    rng = np.random.default_rng(seed)
    n_leaves, n_splits = sum(sizes), sum(sizes) - len(sizes)
    feature = rng.integers(n_features, size=n_splits, dtype=np.int32)
    threshold = rng.normal(size=n_splits).round(1)  # rounded like the data, so that ties occur
    if lopsided:
        threshold = np.abs(threshold)
    category_rank = None
    if category_counts is not None:
        category_counts = np.array(category_counts, np.int32)
        category_thresholds = rng.integers(np.maximum(category_counts[feature], 1)) + rng.choice(
            [0, 0.5], n_splits
        )
        threshold = np.where(category_counts[feature] > 0, category_thresholds, threshold)
        ranks = [np.concatenate([rng.permutation(n) for n in category_counts]) for _ in sizes]
        category_rank = np.array(ranks, np.uint16)
        category_rank[rng.random(category_rank.shape) < 0.2] = UNSEEN_RANK
    is_pure = rng.random(n_leaves) < pure
    leaf_value = np.where(is_pure, ~rng.integers(width, size=n_leaves), np.cumsum(~is_pure) - 1)
    return Forest(
        n_features=n_features,
        criterion="gini" if pure else "squared_error",
        n_classes=(width,) if pure else (),
        leaf_start=np.cumsum([0, *sizes], dtype=np.int64),
        feature=feature,
        threshold=threshold,
        flags=rng.integers(4, size=n_splits, dtype=np.uint8),
        children=np.concatenate([make_random_children(rng, size, lopsided) for size in sizes]),
        leaf_rows=np.ones(n_leaves, np.int32),
        leaf_weight=np.ones(n_leaves),
        leaf_impurity=np.zeros(n_leaves),
        leaf_value=leaf_value.astype(np.int32),
        values=rng.random((np.count_nonzero(~is_pure), width)),
        category_counts=category_counts,
        category_rank=category_rank,
        is_isolation_forest=is_isolation_forest,
    )


def make_random_dataset(forest, n_rows, dtype=np.float32, missing=0.1, seed=1):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(n_rows, forest.n_features)).round(1).astype(dtype)
    for column, n in enumerate([] if forest.category_counts is None else forest.category_counts):
        if n:
            values[:, column] = rng.choice([UNKNOWN_CATEGORY, *range(n)], n_rows)
    values[rng.random(values.shape) < missing] = np.nan
    return Dataset(values, forest.category_counts)


def reference_traverse(forest, dataset):
    """Return each row's leaf per tree, and 1 + the depth of its first unseen category, or 0."""
    values = to_host(dataset.values)
    values = values.toarray() if scipy.sparse.issparse(values) else values
    leaves = np.zeros((len(values), forest.n_trees), np.int32)
    exit_depth = np.zeros_like(leaves)
    for tree in range(forest.n_trees):
        single_leaf = forest.leaf_start[tree + 1] - forest.leaf_start[tree] == 1
        node, depth = np.full(len(values), -1 if single_leaf else 0), 0
        while len(rows := np.flatnonzero(node >= 0)):
            depth += 1
            split = forest.split_start[tree] + node[rows]
            feature, flags = forest.feature[split], forest.flags[split]
            value = values[rows, feature].astype(np.float64)
            is_unseen = np.zeros(len(rows), bool)
            if forest.category_counts is not None:
                is_categorical = forest.category_counts[feature] > 0
                is_known = is_categorical & (value >= 0)
                rank_index = compute_category_starts(forest.category_counts)[
                    feature[is_known]
                ] + value[is_known].astype(int)
                value[is_known] = forest.category_rank[tree, rank_index]
                is_unseen = is_categorical & np.isin(value, [UNKNOWN_CATEGORY, UNSEEN_RANK])
            left = np.where(np.isnan(value), flags & MISSING_LEFT, value <= forest.threshold[split])
            left = np.where(is_unseen, flags & LARGER_LEFT, left)
            exit_depth[rows[is_unseen & (exit_depth[rows, tree] == 0)], tree] = depth
            node[rows] = forest.children[split, np.where(left, 0, 1)]
        leaves[:, tree] = ~node
    return leaves, exit_depth


def reference_predict(forest, dataset, active_tree_mask=None):
    leaves, exit_depth = reference_traverse(forest, dataset)
    active_tree_mask = (
        np.ones(leaves.T.shape, bool) if active_tree_mask is None else active_tree_mask
    )
    rows_of_values = np.concatenate([forest.values, np.eye(forest.value_count)[::-1]])
    sums = np.zeros((dataset.n_rows, forest.value_count))
    for tree in range(forest.n_trees):
        value = rows_of_values[forest.leaf_value[forest.leaf_start[tree] + leaves[:, tree]]]
        if forest.is_isolation_forest:
            value = np.where(exit_depth[:, [tree]] > 0, exit_depth[:, [tree]], value)
        sums[active_tree_mask[tree]] += value[active_tree_mask[tree]]
    with np.errstate(invalid="ignore"):
        return sums / active_tree_mask.sum(axis=0)[:, None]


def compute_preorder_ids(forest, tree):
    """Return scikit-learn's node ID for each leaf of a tree."""
    children = forest.slice_trees(tree, tree + 1).children
    ids, count, pending = [], 0, [0 if len(children) else -1]
    while pending:
        node = pending.pop()
        if node < 0:
            ids.append(count)
        else:
            pending += children[node, ::-1].tolist()
        count += 1
    return np.array(ids)
