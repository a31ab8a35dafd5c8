"""Every node of a grown tree against naive NumPy: its rows, values, limits and split."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from scipy.special import xlogy

from gpuforest.backends import params
from gpuforest.data.dataset import compute_category_starts
from gpuforest.model.criteria import CRITERION_NAMES
from gpuforest.model.forest import LARGER_LEFT, MISSING_LEFT
from gpuforest.model.thresholds import align_to_float32
from gpuforest.training.sampling import sample_tree_rows
from tests.training.cases import grow, random_case

SUPERVISED_CRITERIA = [name for name in CRITERION_NAMES if name is not None]


def compute_row_weights(config):
    """Return the weight of each row in tree 0."""
    sampling = config.sampling
    if sampling.method == "all":
        return np.ones(sampling.n_rows) if sampling.weights is None else sampling.weights
    counts = np.bincount(sample_tree_rows(sampling, 0), minlength=sampling.n_rows) * 1.0
    weights = counts.copy()
    for labels in config.targets.values.T if config.targets.balance_each_tree else []:
        per_class = np.bincount(labels, counts)
        weights *= counts.sum() / np.count_nonzero(per_class) / np.maximum(per_class[labels], 1)
    return weights


class Oracle:
    def __init__(self, dataset, config):
        self.config, self.tree = config, grow(dataset, config, range(1))
        self.weights = compute_row_weights(config)
        self.columns = dataset.values.T.astype(np.float64)
        has_weight = (
            np.ones(dataset.n_rows, bool)
            if config.sampling.weights is None
            else config.sampling.weights > 0
        )
        self.ranks = np.array([np.searchsorted(np.unique(x[has_weight]), x) for x in self.columns])
        for feature in (
            np.flatnonzero(dataset.category_counts) if dataset.category_counts is not None else []
        ):
            present = ~np.isnan(self.columns[feature])
            category_indices = (
                compute_category_starts(dataset.category_counts)[feature]
                + self.columns[feature, present]
            )
            self.ranks[feature, present] = self.tree.category_rank[0, category_indices.astype(int)]
            self.columns[feature, present] = self.ranks[feature, present]
        y, n_classes = config.targets.values, config.targets.n_classes
        self.y = (
            np.hstack([np.eye(k)[c] for k, c in zip(n_classes, y.T, strict=True)])
            if n_classes
            else y
        )
        self.tolerance = 1e-6 * self.compute_impurity(np.flatnonzero(self.weights)) + 1e-300

    def compute_value(self, rows):
        y, weights = self.y[rows], self.weights[rows]
        if self.config.criterion != "absolute_error":
            return y[0] + np.average(y - y[0], axis=0, weights=weights)
        medians = [
            np.quantile(sign * y, 0.5, axis=0, weights=weights, method="inverted_cdf") * sign
            for sign in (1, -1)
        ]
        return np.mean(medians, axis=0)

    def compute_impurity(self, rows):
        y, value = self.y[rows], self.compute_value(rows)
        if self.config.criterion in ("entropy", "gain_ratio"):
            losses = -xlogy(y, value) / np.log(2)
        elif self.config.criterion == "poisson":
            losses = xlogy(y, y) - xlogy(y, value)
        else:
            losses = np.abs(y - value) ** (1 if self.config.criterion == "absolute_error" else 2)
        total = np.average(losses.sum(axis=1), weights=self.weights[rows])
        return total / self.config.targets.values.shape[1]

    def compute_gain(self, rows, left):
        """Return the weighted impurity decrease, or None if the split violates a limit."""
        children, total = (rows[left], rows[~left]), self.weights.sum()
        for child in children:
            if len(child) < self.config.min_samples_leaf:
                return None
            if self.weights[child].sum() < self.config.min_weight_fraction_leaf * total:
                return None
            if self.config.criterion == "poisson" and not self.y[child].any(axis=0).all():
                return None
        loss = [
            self.weights[subset].sum() * self.compute_impurity(subset) / total
            for subset in (rows, *children)
        ]
        return loss[0] - loss[1] - loss[2]

    def iterate_candidates(self, rows, feature):
        """Yield left-child masks for every threshold of a small node, or else every bin edge."""
        missing, bins = np.isnan(self.columns[feature, rows]), self.ranks[feature, rows]
        if missing.all():
            return
        bins = bins - bins[~missing].min()
        bin_multiplier = (
            1
            if self.config.sampling.method == "bootstrap"
            else params.BIN_MULTIPLIER_WITHOUT_BOOTSTRAP
        )
        max_bins = params.compute_max_bins(len(rows), self.y.shape[1], bin_multiplier)
        while len(rows) > params.EXACT_ROWS and bins[~missing].max() >= max_bins:
            bins = bins >> 1
        for last_left_bin, missing_left in product(
            np.unique(bins[~missing]), {False, missing.any()}
        ):
            yield np.where(missing, missing_left, bins <= last_left_bin)

    def iterate_best_splits(self, rows):
        for feature in range(len(self.columns)):
            candidates = [
                (self.compute_gain(rows, left), left)
                for left in self.iterate_candidates(rows, feature)
            ]
            candidates = [candidate for candidate in candidates if candidate[0] is not None]
            if candidates:
                yield max(candidates, key=lambda candidate: candidate[0])

    def compute_gain_ratio(self, rows, gain, left):
        fraction = self.weights[rows[left]].sum() / self.weights[rows].sum()
        return gain / -(xlogy(fraction, fraction) + xlogy(1 - fraction, 1 - fraction))

    def iterate_nodes(self):
        """Yield (split or ~leaf, rows, depth, left-child mask) in preorder."""
        tree = self.tree
        stack = [(0 if len(tree.feature) else ~0, np.flatnonzero(self.weights), 0)]
        while stack:
            node, rows, depth = stack.pop()
            left = None
            if node >= 0:
                x = self.columns[tree.feature[node], rows]
                left = (
                    np.where(
                        np.isnan(x), tree.flags[node] & MISSING_LEFT, x <= tree.threshold[node]
                    )
                    > 0
                )
                stack.append((tree.children[node, 1], rows[~left], depth + 1))
                stack.append((tree.children[node, 0], rows[left], depth + 1))
            yield node, rows, depth, left

    def may_split(self, rows, depth):
        is_deep = self.config.max_depth is not None and depth >= self.config.max_depth
        is_pure = (self.y[rows] == self.y[rows[0]]).all()
        return not (is_deep or is_pure or len(rows) < self.config.min_samples_split)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("criterion", SUPERVISED_CRITERIA)
def test_grown_nodes_match_their_rows_and_satisfy_limits(criterion, seed):
    dataset, config = random_case(seed, criterion, 200, random_thresholds=seed % 3 == 0)
    oracle = Oracle(dataset, replace(config, monotonic=None))
    tree, splits, leaves = oracle.tree, [], []
    for node, rows, depth, left in oracle.iterate_nodes():
        if node < 0:
            leaves.append(~node)
            stored = tree.leaf_value[~node]
            value = tree.values[stored] if stored >= 0 else np.eye(tree.value_count)[~stored]
            np.testing.assert_allclose(value, oracle.compute_value(rows), rtol=1e-12, atol=1e-18)
            assert tree.leaf_rows[~node] == len(rows)
            assert tree.leaf_weight[~node] == pytest.approx(oracle.weights[rows].sum(), rel=1e-12)
            assert abs(tree.leaf_impurity[~node] - oracle.compute_impurity(rows)) < oracle.tolerance
            continue
        splits.append(node)
        assert oracle.may_split(rows, depth)
        assert oracle.compute_gain(rows, left) > config.min_impurity_decrease - oracle.tolerance
        assert bool(tree.flags[node] & LARGER_LEFT) == (left.mean() > 0.5)
        x = oracle.columns[tree.feature[node], rows]
        if not np.isnan(x).any():
            assert bool(tree.flags[node] & MISSING_LEFT) == (left.mean() > 0.5)
        if not config.random_thresholds and not np.isnan(x[~left]).all():
            midpoint = (np.nanmax(x[left]) + np.nanmin(x[~left])) / 2
            is_category = (
                dataset.category_counts is not None
                and dataset.category_counts[tree.feature[node]] > 0
            )
            expected = midpoint if is_category else align_to_float32(np.float32([midpoint]))[0]
            assert tree.threshold[node] == expected
    assert splits == list(range(len(tree.feature)))
    assert leaves == list(range(tree.n_leaves))


@pytest.mark.parametrize("seed", range(40, 46))
@pytest.mark.parametrize("criterion", SUPERVISED_CRITERIA)
def test_grown_splits_are_the_best_candidates(criterion, seed):
    dataset, config = random_case(
        seed, criterion, 50 if criterion == "absolute_error" else 90, False
    )
    category_counts = (
        None
        if dataset.category_counts is None or not dataset.category_counts[:4].any()
        else dataset.category_counts[:4]
    )
    dataset = replace(dataset, values=dataset.values[:, :4], category_counts=category_counts)
    config = replace(config, monotonic=None, features_per_tree=None, max_features=dataset.n_columns)
    oracle = Oracle(dataset, config)
    for node, rows, depth, left in oracle.iterate_nodes():
        candidates = list(oracle.iterate_best_splits(rows)) if oracle.may_split(rows, depth) else []
        gains = np.array([gain for gain, _ in candidates])
        if node < 0 and criterion == "gain_ratio":
            assert not candidates or gains.mean() < config.min_impurity_decrease + oracle.tolerance
        elif node < 0:
            assert not candidates or gains.max() < config.min_impurity_decrease + oracle.tolerance
            assert not candidates or config.min_impurity_decrease > 0
        elif criterion == "gain_ratio":
            gain, margin = oracle.compute_gain(rows, left), oracle.tolerance
            assert gain > gains.mean() - margin
            other_ratios = [
                oracle.compute_gain_ratio(rows, *candidate)
                for candidate in candidates
                if candidate[0] > gains.mean() + margin
            ]
            assert oracle.compute_gain_ratio(rows, gain + margin, left) >= max(
                other_ratios, default=0
            )
        else:
            assert oracle.compute_gain(rows, left) > gains.max() - oracle.tolerance
