from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

from gpuforest.backends import select_backend
from gpuforest.backends.constants import LEAF_VALUE
from gpuforest.backends.cpu.packing import get_packed_forest
from gpuforest.data.dataset import Dataset
from gpuforest.model.forest import ALL_PRESENT_LEFT
from gpuforest.model.thresholds import align_to_float32
from tests.backends.random_forests import make_random_dataset, random_forest, reference_predict

ALIGNED = align_to_float32(np.array([-3e38, -0.1, 0.0, 1e-42, 0.1, 3e38, ALL_PRESENT_LEFT]))


def make_stumps(thresholds):
    forest = random_forest([2] * len(thresholds), n_features=1, pure=0, width=1)
    return replace(forest, threshold=np.array(thresholds))


@pytest.mark.parametrize("layout", [np.asarray, scipy.sparse.csr_matrix])
@pytest.mark.parametrize("n_repeats", [1, 10])
def test_float64_rows_with_aligned_thresholds_are_rounded_without_effect(layout, n_repeats):
    forest, backend = make_stumps(ALIGNED), select_backend("cpu")
    values = [*ALIGNED, *np.nextafter(ALIGNED[:-1], np.inf), -1e300, 1e300, -1e-300, np.nan]
    dataset = Dataset(layout(np.array(values * n_repeats)[:, None]))
    expected = reference_predict(forest, dataset)
    assert_array_equal(backend.predict(forest, dataset), expected)
    for row in range(len(values)):
        actual = backend.predict(forest, dataset.take(slice(row, row + 1)))
        assert_array_equal(actual[0], expected[row])
    assert not get_packed_forest(forest, True, LEAF_VALUE, 1).wide


@pytest.mark.parametrize("threshold", [0.1, 0.0, 1e300, -1e300, -ALL_PRESENT_LEFT])
def test_float64_rows_with_one_unaligned_threshold_get_wide_nodes(threshold):
    assert get_packed_forest(make_stumps([*ALIGNED, threshold]), True, LEAF_VALUE, 1).wide


def test_float64_rows_with_categorical_splits_are_rounded_without_effect():
    forest = random_forest([1100, 30], category_counts=[0, 5, 0, 40, 2, 0])
    is_numeric = forest.category_counts[forest.feature] == 0
    forest.threshold[is_numeric] = align_to_float32(forest.threshold[is_numeric])
    dataset = make_random_dataset(forest, 301, np.float64)
    actual = select_backend("cpu").predict(forest, dataset)
    assert_array_equal(actual, reference_predict(forest, dataset))
    assert not get_packed_forest(forest, True, LEAF_VALUE, 1).wide
