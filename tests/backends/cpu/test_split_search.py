"""Each path of one feature's split search against an exhaustive search in NumPy."""

import numpy as np
import pytest

from gpuforest._runtime.jit import jit_entry_point, to_pointers
from gpuforest.backends.cpu import criteria, histogram
from gpuforest.backends.cpu.absolute_error import sort_targets
from gpuforest.backends.cpu.split_search import find_feature_split, read_codes
from tests.backends.cpu import reference
from tests.backends.cpu.root_node import RootNode, make_targets

# (criterion, n_outputs, n_classes)
TASKS = [
    ("gini", 1, 2),
    ("gini", 1, 5),
    ("gini", 2, 3),
    ("entropy", 1, 2),
    ("squared_error", 1, 0),
    ("squared_error", 2, 0),
    ("poisson", 1, 0),
    ("absolute_error", 2, 0),
]


@jit_entry_point
def call_search(params, matrix, fit, trees, scratch, sparse, medians, nodes, stats):
    """Return the feature's codes, its best split, and that split's impurity decrease."""
    matrix, fit, scratch = to_pointers(matrix), to_pointers(fit), to_pointers(scratch)
    sparse_pointers, median_pointers = to_pointers(sparse), to_pointers(medians)
    if medians is not None:
        unsplit_score = sort_targets(params.n_outputs, stats, scratch, median_pointers)
    else:
        unsplit_score = histogram.compute_node_score(
            params.criterion, params.n_outputs, stats, scratch
        )
    column = read_codes(
        params, matrix, fit, to_pointers(trees), sparse_pointers, nodes[0], scratch.rows, 0,
        scratch.codes, 0,
    )  # fmt: skip
    split = find_feature_split(
        params, matrix, fit, scratch, sparse_pointers, median_pointers, stats, column, 0, 0, -np.inf
    )
    gain = split.candidate.score - unsplit_score
    decrease = criteria.compute_impurity_decrease(
        params.criterion, gain, stats.weight_unit, stats.target_unit
    )
    return column, split, decrease


def search_feature(node):
    result = call_search(
        node.params, node.matrix, node.fit, node.trees, node.scratch, node.sparse, node.medians,
        node.nodes, node.stats,
    )  # fmt: skip
    assert not node.scratch.histogram.any()
    return result


def make_data(task, n_rows, n_distinct, missing_fraction):
    criterion, n_outputs, n_classes = task
    rng = np.random.default_rng([n_rows, n_distinct])
    x = rng.integers(0, n_distinct, n_rows) - n_distinct // 2 * 1.0
    x[rng.random(n_rows) < missing_fraction] = np.nan
    y = make_targets(rng, criterion, n_rows, n_outputs, n_classes)
    return x, y, rng.uniform(0.5, 2, n_rows)


def compute_best_decrease(criterion, x, y, weights, thresholds, min_rows=1):
    partitions = [
        np.where(np.isnan(x), missing_left, x <= threshold)
        for threshold in thresholds
        for missing_left in (False, True)
    ]
    return max(
        reference.compute_impurity_decrease(criterion, y, weights, is_left)
        for is_left in partitions
        if min(is_left.sum(), (~is_left).sum()) >= min_rows
    )


@pytest.mark.parametrize("missing_fraction", [0, 0.2])
@pytest.mark.parametrize(
    "n_rows, n_distinct, min_rows",
    [(24, 1000, 1), (90, 2, 1), (90, 20, 1), (90, 20, 35)],
    ids=["small_node", "binary_feature", "histogram", "min_samples_leaf"],
)
@pytest.mark.parametrize("task", TASKS, ids=str)
def test_find_feature_split_matches_exhaustive_search(
    task, n_rows, n_distinct, min_rows, missing_fraction
):
    x, y, weights = make_data(task, n_rows, n_distinct, missing_fraction)
    column, _, actual = search_feature(RootNode(task[0], x, y, weights, min_samples_leaf=min_rows))
    assert column.has_missing == np.isnan(x).any()
    expected = compute_best_decrease(task[0], x, y, weights, np.unique(x[x == x]), min_rows)
    assert actual == pytest.approx(expected, abs=1e-7)


@pytest.mark.parametrize("missing_fraction", [0, 0.2])
@pytest.mark.parametrize("task", TASKS[:-1], ids=str)
def test_find_feature_split_on_sparse_column_matches_exhaustive_search(task, missing_fraction):
    x, y, weights = make_data(task, 90, 7, missing_fraction)
    column, _, actual = search_feature(RootNode(task[0], x, y, weights, is_sparse=True))
    assert column.stored_count == np.count_nonzero(x) < len(x)
    expected = compute_best_decrease(task[0], x, y, weights, np.unique(x[x == x]))
    assert actual == pytest.approx(expected, abs=1e-7)


@pytest.mark.parametrize("missing_fraction", [0, 0.2])
@pytest.mark.parametrize("task", TASKS, ids=str)
def test_find_feature_split_scores_its_random_threshold(task, missing_fraction):
    x, y, weights = make_data(task, 90, 20, missing_fraction)
    weights = np.ceil(weights)  # small integers fit the class bit fields
    _, split, actual = search_feature(RootNode(task[0], x, y, weights, random_thresholds=True))
    assert np.nanmin(x) <= split.threshold < np.nanmax(x)
    expected = compute_best_decrease(task[0], x, y, weights, [split.threshold])
    assert actual == pytest.approx(expected, abs=1e-7)


@pytest.mark.parametrize("criterion", ["gini", "squared_error"])
def test_compute_node_stats_for_pure_node_has_no_components(criterion):
    y = np.ones((10, 1), np.int32 if criterion == "gini" else np.float64)
    assert RootNode(criterion, np.arange(10), y, None).stats.n_components == 0
