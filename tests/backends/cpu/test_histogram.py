"""Building and scanning histograms against NumPy."""

import numpy as np
import pytest

from gpuforest._runtime.jit import get_pointer, jit_entry_point, to_pointers
from gpuforest.backends.cpu import criteria, histogram, pair_histogram, statistics
from gpuforest.backends.cpu.statistics import ROW_COUNT_SHIFT, WEIGHT_MASK
from gpuforest.backends.cpu.vector_ir import LANES
from tests.backends.cpu import reference
from tests.backends.cpu.root_node import RootNode, make_targets

N_BINS = 6  # and bin 6 for missing values


@jit_entry_point
def build_histogram(params, stats, arrays, bins, positions, zero_bin):
    """Add the rows at `positions` to `bins`, and all other rows to `zero_bin`."""
    scratch, is_classification = to_pointers(arrays), criteria.is_classification(params.criterion)
    histogram.build_histogram(
        is_classification, params.n_outputs, stats, scratch, get_pointer(bins), len(bins),
        get_pointer(positions),
    )  # fmt: skip
    if len(bins) < stats.n_rows:
        histogram.add_implicit_zeros(stats, scratch, N_BINS, zero_bin)


@jit_entry_point
def accumulate_class_weights(stats, arrays, bins):
    scratch = to_pointers(arrays)
    statistics.accumulate_class_weights(
        get_pointer(bins), N_BINS + 1, scratch.components, stats.n_components, stats.n_rows,
        scratch, scratch.histogram,
    )  # fmt: skip


@jit_entry_point
def build_histogram_from_bit_fields(stats, arrays, codes, max_left_code):
    scratch = to_pointers(arrays)
    histogram.build_histogram_from_bit_fields(get_pointer(codes), max_left_code, stats, scratch)


@jit_entry_point
def scan_histogram(params, stats, arrays, direction, missing_left):
    return histogram.scan_histogram(
        params.criterion, params.n_outputs, stats.n_components, direction, missing_left, N_BINS,
        N_BINS, params.min_rows_leaf, stats, to_pointers(arrays),
    )  # fmt: skip


@jit_entry_point
def search_pairs(params, stats, arrays, bins, missing_left, score_to_exceed):
    scratch = to_pointers(arrays)
    pair_histogram.build_histogram(get_pointer(bins), N_BINS + 1, stats.n_rows, scratch)
    return pair_histogram.scan_histogram(
        criteria.is_classification(params.criterion), missing_left, N_BINS, score_to_exceed,
        params.min_rows_leaf, stats, scratch,
    )  # fmt: skip


class BinnedNode(RootNode):
    def __init__(self, criterion, n_rows=80, n_outputs=1, n_classes=3, has_missing=True, **options):
        rng = np.random.default_rng(n_rows)
        self.bins = rng.integers(0, N_BINS + has_missing, n_rows, np.int32)
        self.y = make_targets(rng, criterion, n_rows, n_outputs, n_classes)
        self.weights = rng.integers(1, 5, n_rows) * 1.0
        super().__init__(criterion, self.bins, self.y, self.weights, **options)

    def build(self, zero_bin=-1):
        stored = np.flatnonzero(self.bins != zero_bin).astype(np.int32)
        build_histogram(self.params, self.stats, self.scratch, self.bins[stored], stored, zero_bin)

    def get_counters(self):
        n_components = self.stats.n_components
        return self.scratch.histogram[: (N_BINS + 1) * n_components].reshape(-1, n_components)

    def iterate_class_masks(self):
        """Yield each component's rows. Components are numbered by first occurrence."""
        for labels in self.y.T:
            for label in dict.fromkeys(labels):
                yield labels == label

    def assert_packed_weights(self, counters, mask):
        bins, weights = self.bins[mask], self.weights[mask]
        np.testing.assert_equal(counters >> ROW_COUNT_SHIFT, np.bincount(bins, None, N_BINS + 1))
        np.testing.assert_equal(counters & WEIGHT_MASK, np.bincount(bins, weights, N_BINS + 1))

    def assert_class_histogram(self):
        for counters, mask in zip(self.get_counters().T, self.iterate_class_masks(), strict=True):
            self.assert_packed_weights(counters, mask)

    def iterate_splits(self, missing_left=False, min_rows=1):
        for last_left_bin in range(N_BINS):
            is_left = np.where(self.bins == N_BINS, missing_left, self.bins <= last_left_bin)
            if min(is_left.sum(), (~is_left).sum()) >= min_rows:
                yield last_left_bin, is_left

    def find_best_split(self, criterion, splits):
        return max(
            splits,
            key=lambda split: reference.compute_impurity_decrease(
                criterion, self.y, self.weights, split[1]
            ),
        )


@pytest.mark.parametrize("zero_bin", [-1, 2], ids=["dense", "implicit_zeros"])
@pytest.mark.parametrize("n_outputs", [1, 2])
def test_build_histogram_for_classes_matches_bincount(n_outputs, zero_bin):
    node = BinnedNode("gini", n_outputs=n_outputs)
    node.build(zero_bin)
    node.assert_class_histogram()


@pytest.mark.parametrize("zero_bin", [-1, 2], ids=["dense", "implicit_zeros"])
@pytest.mark.parametrize("n_outputs", [1, 2])
def test_build_histogram_for_regression_matches_bincount(n_outputs, zero_bin):
    node = BinnedNode("squared_error", n_outputs=n_outputs)
    node.build(zero_bin)
    packed_weights, *sums = node.get_counters().T
    node.assert_packed_weights(packed_weights, slice(None))
    for actual, targets in zip(sums, node.y.T, strict=True):
        expected = np.bincount(node.bins, node.weights * (targets - targets.min()))
        np.testing.assert_allclose(actual * node.stats.target_unit, expected, rtol=1e-7)


@pytest.mark.parametrize("n_rows", [80, 400], ids=["one_copy", "four_copies"])
def test_accumulate_class_weights_matches_bincount(n_rows):
    node = BinnedNode("gini", n_rows)
    accumulate_class_weights(node.stats, node.scratch, node.bins)
    node.assert_class_histogram()


@pytest.mark.parametrize("n_classes", [3, 8])
def test_build_histogram_from_bit_fields_sums_left_child(n_classes):
    node = BinnedNode("gini", 83, n_classes=n_classes, random_thresholds=True)
    assert node.stats.bit_field_width > 0
    build_histogram_from_bit_fields(node.stats, node.scratch, np.pad(node.bins, (0, LANES)), 2)
    expected = [node.weights[mask & (node.bins <= 2)].sum() for mask in node.iterate_class_masks()]
    np.testing.assert_equal(node.get_counters()[0] & WEIGHT_MASK, expected)


@pytest.mark.parametrize("min_rows", [1, 30])
@pytest.mark.parametrize("missing_left", [False, True])
@pytest.mark.parametrize("n_outputs", [1, 2])
@pytest.mark.parametrize("criterion", ["gini", "entropy", "squared_error", "poisson"])
def test_scan_histogram_finds_best_valid_bin(criterion, n_outputs, missing_left, min_rows):
    node = BinnedNode(criterion, n_outputs=n_outputs, min_samples_leaf=min_rows)
    node.build()
    actual = scan_histogram(node.params, node.stats, node.scratch, 0, missing_left)
    expected, is_left = node.find_best_split(criterion, node.iterate_splits(missing_left, min_rows))
    assert (actual.last_left_bin, actual.left_weight) == (expected, node.weights[is_left].sum())


@pytest.mark.parametrize("direction", [-1, 1])
@pytest.mark.parametrize("criterion", ["gini", "squared_error"])
def test_scan_histogram_on_monotonic_feature_orders_children(criterion, direction):
    node = BinnedNode(criterion, n_classes=2)
    node.build()

    def compute_means(is_left):
        return [np.average(node.y[m, 0], weights=node.weights[m]) for m in (is_left, ~is_left)]

    splits = [s for s in node.iterate_splits() if direction * np.diff(compute_means(s[1])) >= 0]
    actual = scan_histogram(node.params, node.stats, node.scratch, direction, False)
    if not splits:
        assert actual.score == -np.inf
        return
    expected, is_left = node.find_best_split(criterion, splits)
    assert actual.last_left_bin == expected
    assert actual.midpoint == pytest.approx(np.mean(compute_means(is_left)))


@pytest.mark.parametrize("missing_left", [False, True])
@pytest.mark.parametrize("n_rows, min_rows", [(80, 1), (80, 30), (500, 1)])
@pytest.mark.parametrize("criterion", ["gini", "squared_error"])
def test_pair_scan_matches_general_scan_and_clears_histogram(
    criterion, n_rows, min_rows, missing_left
):
    node = BinnedNode(criterion, n_rows, n_classes=2, min_samples_leaf=min_rows)
    arguments = (node.params, node.stats, node.scratch, node.bins, missing_left)
    actual = search_pairs(*arguments, -np.inf)
    assert search_pairs(*arguments, actual.score).score == -np.inf
    assert not node.scratch.histogram.any()
    node.build()
    expected = scan_histogram(node.params, node.stats, node.scratch, 0, missing_left)
    assert (actual.score, actual.last_left_bin) == (expected.score, expected.last_left_bin)
