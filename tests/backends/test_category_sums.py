"""The `categories` stage against its definition, and its transfers on the emulated GPU."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpuforest import IsolationForest, RandomForestClassifier, RandomForestRegressor
from gpuforest._runtime.arrays import to_host
from gpuforest.backends.categories import CATEGORY_TARGET_BITS, CategoryBatch
from gpuforest.backends.cuda import categories as cuda_categories
from gpuforest.model.forest import DEVICE_ARRAYS
from gpuforest.training import tree_weights
from gpuforest.training.category_data import add_targets, build_category_data
from tests.training.test_costs import measure_fit

CATEGORY_START = np.array([0, 2, 3, 93])
ROW_COUNT, TREE_COUNT = 300, 3


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("class_counts", [(), (2, 2), (5, 2)])
def test_sum_categories_matches_exact_integer_sums(backend, monkeypatch, rng, class_counts):
    monkeypatch.setattr(cuda_categories, "ROWS_PER_WARP", 128)
    codes = rng.integers(CATEGORY_START[:-1], CATEGORY_START[1:], (ROW_COUNT, 3)).T.copy()
    codes[rng.random(codes.shape) < 0.1] = -1
    y = rng.integers(class_counts or (1000, 1000), size=(ROW_COUNT, 2))
    data = build_category_data(backend, backend.asarray(codes.astype(np.int32)), CATEGORY_START)
    data = add_targets(backend, data, y, class_counts)
    weights = rng.integers(4, size=(TREE_COUNT, ROW_COUNT)) * (2**31 // (3 * ROW_COUNT))
    outputs = np.eye(TREE_COUNT, dtype=np.int32)
    labels = np.full_like(outputs, 1 if class_counts else -1)
    arrays = (weights.astype(np.int32), outputs, labels, rng.integers(2**62, size=outputs.shape))
    stage, batch = backend.categories_stage, CategoryBatch(*map(backend.asarray, arrays))
    statistics = stage.sum_categories(backend, stage.index_rows(backend, data), batch)
    sums, squared_targets, modes = map(to_host, statistics)

    targets = to_host(data.targets) == 1 if class_counts else to_host(data.targets)
    for (tree, column), output in np.ndenumerate(outputs):
        weight = (weights[tree] * (codes[column] >= 0)).astype(object)
        target = targets[output].astype(object)
        upper, lower = squared_targets[tree, column].tolist()
        assert (upper << CATEGORY_TARGET_BITS) + lower == (weight * target**2).sum()
        for category in range(*CATEGORY_START[column : column + 2]):
            selected = weight * (codes[column] == category)
            expected = [selected.sum(), (selected**2).sum(), (selected * target).sum()]
            assert sums[tree, category].tolist() == expected
            if class_counts == (5, 2) and output == 0:
                class_weights = np.bincount(y[:, 0], selected.astype(float))
                assert_array_equal(modes[tree, category] >> 32, np.sort(class_weights)[:-3:-1])


def make_categories(rng, row_count):
    """Return columns of 3 frequent categories, 40 mostly frequent ones, and noise."""
    codes = rng.integers([3, 20], size=(row_count, 2))
    codes[:60, 1] = 20 + np.arange(60) % 20
    return np.column_stack([codes, rng.normal(size=(row_count, 2))]).astype(np.float32)


@pytest.mark.parametrize(
    ("estimator_class", "params"),
    [
        (RandomForestRegressor, {"max_depth": 1}),
        (RandomForestClassifier, {"max_depth": 1}),
        (RandomForestClassifier, {"max_depth": 1, "class_weight": "balanced_subsample"}),
        (IsolationForest, {"max_samples": 8, "contamination": 0.1}),
    ],
)
def test_fit_transfers_per_tree_follow_category_count(emulated, rng, estimator_class, params):
    X, y = make_categories(rng, 4000), rng.integers(4, size=4000)
    few, many = (
        measure_fit(
            emulated,
            estimator_class(n_estimators=tree_count, categorical_features=[0, 1], **params),
            X,
            y,
        )
        for tree_count in (1, 3)
    )
    assert many.bytes_downloaded - few.bytes_downloaded <= 2 * (32 * 43 + 256)
    assert many.bytes_uploaded - few.bytes_uploaded <= 2 * (10 * 43 + 512)
    assert few.bytes_uploaded < X.nbytes + 3 * 8 * len(y)  # X once, and the targets
    if estimator_class is not IsolationForest:  # which downloads a score per row
        assert few.bytes_downloaded < len(y) + 32 * 43 + 256


@pytest.mark.parametrize(
    ("params", "max_weight"),
    [
        ({"class_weight": "balanced_subsample"}, 1),
        ({"class_weight": "balanced_subsample"}, 4),
        ({"bootstrap": False}, 4),
    ],
)
def test_multioutput_forest_is_independent_of_backend_and_batch_size(
    cuda, monkeypatch, rng, params, max_weight
):
    X = make_categories(rng, 200)
    X[::17, 1] = np.nan
    y = np.column_stack([rng.integers(5, size=200), X[:, 0] > 0])
    weights = rng.integers(max_weight + 1, size=200)
    model = RandomForestClassifier(4, max_depth=4, categorical_features=[0, 1], **params)
    expected = model.set_params(device="cpu", random_state=0).fit(X, y, weights).forest_
    monkeypatch.setattr(tree_weights, "BATCH_BYTES", 1)
    actual = model.set_params(device="cuda").fit(X, y, weights).forest_.to_host()
    for name in DEVICE_ARRAYS:
        assert_array_equal(getattr(actual, name), getattr(expected, name))
