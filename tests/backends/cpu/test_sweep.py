import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpuforest.backends import select_backend
from gpuforest.backends.cpu import sweep, traverse
from gpuforest.data.dataset import Dataset
from tests.backends.random_forests import (
    compute_preorder_ids,
    make_random_dataset,
    random_forest,
    reference_predict,
    reference_traverse,
)

FORESTS = {
    "heaps": {"sizes": [20, 1, 33, 2] * 9, "pure": 0, "width": 1},
    "largest trees": {"sizes": [256, 129, 1, 256]},
    "chains": {"sizes": [256, 40], "lopsided": True, "width": 5},
    "many columns": {"sizes": [200, 20], "n_features": 700},
}


@pytest.fixture
def swept_slices(monkeypatch):
    """Sweep every forest that allows it, and return the list of the swept slices of rows."""
    slices = []

    def record_slice(packed, forest, rows, row_slice, *outputs):
        slices.append(row_slice)
        return sweep.sweep_rows(packed, forest, rows, row_slice, *outputs)

    monkeypatch.setattr(sweep, "SPLIT_BYTES_PER_STEP", 10**6)
    monkeypatch.setattr(traverse, "MIN_TASK_TRAVERSALS", 100)
    monkeypatch.setattr(traverse, "MIN_SWEEP_TRAVERSALS", 0)
    monkeypatch.setattr(traverse, "sweep_rows", record_slice)
    return slices


@pytest.mark.parametrize("missing", [0, 0.001, 0.2])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", FORESTS)
def test_sweep_any_small_trees_matches_reference(swept_slices, shape, dtype, missing):
    backend, forest = select_backend("cpu", 2), random_forest(**FORESTS[shape])
    dataset = make_random_dataset(forest, 701, dtype, missing)
    leaves, _ = reference_traverse(forest, dataset)
    ids = [compute_preorder_ids(forest, tree)[leaves[:, tree]] for tree in range(forest.n_trees)]
    assert_array_equal(backend.apply(forest, dataset), leaves)
    assert_array_equal(backend.apply(forest, dataset, node_ids=True), np.transpose(ids))
    assert_array_equal(backend.predict(forest, dataset), reference_predict(forest, dataset))
    assert len(swept_slices) >= 6


def test_sweep_positions_beyond_one_byte_is_not_used(swept_slices):
    forest = random_forest([257, 3])
    dataset = make_random_dataset(forest, 300)
    actual = select_backend("cpu").predict(forest, dataset)
    assert_array_equal(actual, reference_predict(forest, dataset))
    assert not swept_slices


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_sweep_and_single_row_at_extreme_thresholds_compare_exactly(swept_slices, dtype):
    forest, limits = random_forest([2] * 6, n_features=1, pure=0, width=1), np.finfo(dtype)
    forest.threshold[:] = -np.finfo(float).max, -0.0, 0.0, 0.1, limits.max, np.finfo(float).max
    tiny, tenth = limits.smallest_subnormal, dtype(0.1)
    values = [limits.min, -tiny, -0.0, 0.0, tiny, tenth, np.nextafter(tenth, 0), limits.max, np.nan]
    dataset = Dataset(np.array(values * 20, dtype)[:, None])
    backend, expected = select_backend("cpu"), reference_predict(forest, dataset)
    assert_array_equal(backend.predict(forest, dataset), expected)
    assert swept_slices
    for row in range(len(values)):
        actual = backend.predict(forest, dataset.take(slice(row, row + 1)))
        assert_array_equal(actual[0], expected[row])


@pytest.mark.parametrize("n_rows", [1, 300])
def test_sweep_and_single_row_infinity_in_unused_column_raises(swept_slices, n_rows):
    forest = random_forest([2, 2], n_features=9)
    dataset = make_random_dataset(forest, n_rows)
    column = min(set(range(9)) - set(forest.feature))
    dataset.values[-1, column] = -np.inf
    with pytest.raises(ValueError, match=f"infinity in column {column}"):
        select_backend("cpu").predict(forest, dataset)
