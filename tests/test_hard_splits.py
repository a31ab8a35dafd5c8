"""Adversarial inputs for histogram trees, under default settings on both devices.

The emulator is slow, so it receives smaller inputs and fewer trees. The CPU runs the full sizes,
and the parity tests check that both devices produce the same forest.
"""

import numpy as np
import pytest
import sklearn.ensemble
from scipy.stats import chisquare
from sklearn.base import clone
from sklearn.metrics import f1_score, r2_score

from gpuforest import (
    DecisionTreeClassifier,
    DecisionTreeRegressor,
    ExtraTreesClassifier,
    ExtraTreesRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def select_size(device, request):
    """Return a function that selects the full size, or the reduced one on the emulator."""
    is_emulated = device == "cuda" and not request.config.getoption("--hardware")
    return lambda full, emulated: emulated if is_emulated else full


def make_heavy_tail(rng, n_rows):
    X = rng.lognormal(size=(n_rows, 2))
    return X, X[:, 0], "RandomForestRegressor", r2_score


def make_high_frequency_sine(rng, n_rows):
    X = rng.random((n_rows, 2))
    return X, np.sin(2 * np.pi * n_rows / 200 * X[:, 0]), "RandomForestRegressor", r2_score


def make_rare_class(rng, n_rows):
    """Label the largest 60 values as positive: 0.15% of 40,000 rows."""
    X = rng.normal(size=(n_rows, 2))
    return X, X[:, 0] > np.sort(X[:, 0])[-61], "RandomForestClassifier", f1_score


@pytest.mark.parametrize(
    "make_problem", [make_heavy_tail, make_high_frequency_sine, make_rare_class]
)
def test_forest_on_fine_structure_matches_exact_split_score(device, select_size, rng, make_problem):
    n_rows = select_size(40_000, 4_000)
    X, y, name, score = make_problem(rng, n_rows)
    estimator_class = (
        RandomForestRegressor if name.endswith("Regressor") else RandomForestClassifier
    )
    params = {"n_estimators": select_size(10, 3), "random_state": 0}
    expected, actual = (
        score(
            y[1::4],
            model.fit(np.delete(X, np.s_[1::4], 0), np.delete(y, np.s_[1::4])).predict(X[1::4]),
        )
        for model in (
            getattr(sklearn.ensemble, name)(**params),
            estimator_class(device=device, **params),
        )
    )
    assert actual >= expected - 0.02


def test_forest_learns_signal_in_mostly_zero_column(device, select_size, rng):
    X = rng.random((select_size(50_000, 5_000), 2))
    X[rng.random(len(X)) < 0.998, 0] = 0
    model = RandomForestClassifier(
        select_size(10, 3), max_features=None, device=device, random_state=0
    )
    model.fit(X, X[:, 0] > 0.5)
    assert model.predict([[0, 0.5], [0.2, 0.5], [0.9, 0.5]]).tolist() == [False, False, True]


def test_forest_learns_flag_set_in_thirty_rows(device, select_size, rng):
    X = rng.random((select_size(1_000_000, 10_000), 3), np.float32)
    X[:, 1] = np.arange(len(X)) < 30
    model = RandomForestClassifier(3, device=device, random_state=0).fit(X, X[:, 1])
    assert model.predict([[0.5, 1, 0.5], [0.5, 0, 0.5]]).tolist() == [1, 0]


@pytest.mark.parametrize("estimator_class", [RandomForestClassifier, ExtraTreesClassifier])
def test_forest_separates_small_integers_despite_sentinel(device, rng, estimator_class):
    X = rng.choice([0, 1, 2, 3, 4, 999_999], (600, 1))
    assert (
        estimator_class(3, device=device, random_state=0).fit(X, X[:, 0] % 2).score(X, X[:, 0] % 2)
        == 1
    )


def test_threshold_is_midpoint_of_gap_within_node(device, rng):
    gapped = np.concatenate([rng.random(200), 9 + rng.random(200)])
    X = np.column_stack([np.arange(1200) >= 400, np.concatenate([gapped, rng.random(800) * 10])])
    y = np.where(X[:, 0], 2, X[:, 1] > 5)
    tree = DecisionTreeClassifier(device=device).fit(X, y)
    assert tree.predict([[0, 4.9], [0, 5.1]]).tolist() == [0, 1]


@pytest.mark.parametrize("n_values", [2, 256, 257, 65_535, 65_536, 65_537, 1_000_000])
def test_split_isolates_maximum_for_any_distinct_count(device, select_size, rng, n_values):
    X = rng.permutation(min(n_values, select_size(n_values, 70_000))).astype(np.float32)[:, None]
    y = X[:, 0] == X.max()
    model = RandomForestClassifier(1, bootstrap=False, device=device).fit(X, y)
    assert model.predict(X.max() - np.array([[0], [1]])).tolist() == [True, False]
    assert model.forest_.to_host().leaf_rows[-1] == 1


@pytest.mark.parametrize("estimator_class", [RandomForestClassifier, ExtraTreesClassifier])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_split_separates_adjacent_floats(device, estimator_class, dtype):
    info = np.finfo(dtype)
    anchors = np.array(
        [-info.max, -1, -info.tiny, -info.smallest_subnormal, info.smallest_subnormal, 1], dtype
    )
    last = np.nextafter(info.max, 0, dtype=dtype)
    X = np.concatenate([anchors, np.nextafter(anchors, info.max), [last, info.max]])[:, None]
    y = np.arange(len(X))
    model = estimator_class(3, bootstrap=False, device=device, random_state=0).fit(X, y)
    np.testing.assert_array_equal(model.predict(X), y)
    forest = model.forest_.to_host()
    assert np.isfinite(forest.threshold).all()
    assert (forest.leaf_rows == 1).all()


@pytest.mark.parametrize("splitter", ["best", "random"])
def test_split_treats_signed_zeros_as_equal(device, splitter):
    tree = DecisionTreeClassifier(splitter=splitter, device=device).fit([[0.0], [-0.0]], [0, 1])
    assert tree.get_n_leaves() == 1


@pytest.mark.parametrize("splitter", ["best", "random"])
def test_tree_finds_only_nonconstant_column(device, rng, splitter):
    X = np.ones((1500, 100))
    X[:, 37] = rng.random(1500)
    y = (X[:, 37] * 6).astype(int) % 2
    tree = DecisionTreeClassifier(splitter=splitter, max_features=1, device=device).fit(X, y)
    assert tree.score(X, y) == 1


def test_tree_learns_xor_despite_zero_gain_root(device):
    X = np.tile([[0, 0], [0, 1], [1, 0], [1, 1]], (25, 1))
    y = X[:, 0] ^ X[:, 1]
    assert DecisionTreeClassifier(max_features=1, device=device).fit(X, y).score(X, y) == 1


def test_root_feature_on_noise_is_uniformly_distributed(device, select_size, rng):
    model = RandomForestClassifier(
        select_size(5000, 1000), max_depth=1, max_features=1, device=device
    )
    model.set_params(random_state=0).fit(rng.random((30, 10)), np.arange(30) % 2)
    assert chisquare(np.bincount(model.forest_.to_host().feature, minlength=10)).pvalue > 0.001


def test_extra_tree_without_limits_interpolates_targets(device, select_size, rng):
    X, y = (
        rng.normal(size=(select_size(10_000, 2_000), 3)),
        rng.normal(size=select_size(10_000, 2_000)),
    )
    np.testing.assert_array_equal(ExtraTreesRegressor(1, device=device).fit(X, y).predict(X), y)


@pytest.fixture
def smooth_data(rng, select_size):
    X = rng.random((select_size(4000, 800), 3))
    return X, 1 + np.sin(4 * X[:, 0]) * X[:, 1] + rng.normal(size=len(X)) * 0.02


@pytest.mark.parametrize(("offset", "unit", "x_unit"), [(1e9, 1, 1), (0, 1e-8, 1), (0, 1, 1e-9)])
def test_score_is_invariant_to_offset_and_scale(device, smooth_data, offset, unit, x_unit):
    model = RandomForestRegressor(4, device=device, random_state=0)
    baseline, transformed = (
        model.fit(X[::2], y[::2]).score(X[1::2], y[1::2])
        for X, y in (smooth_data, (smooth_data[0] * x_unit, smooth_data[1] * unit + offset))
    )
    assert baseline > 0.95
    assert transformed == pytest.approx(baseline, abs=0.003)


@pytest.mark.parametrize("outlier", [1e12, -1e12])
def test_target_outlier_affects_only_its_leaf(device, smooth_data, outlier):
    X, y = smooth_data
    y_with_outlier = y[::2].copy()
    y_with_outlier[0] = outlier
    clean = RandomForestRegressor(4, device=device, random_state=0).fit(X[::2], y[::2])
    model = clone(clean).fit(X[::2], y_with_outlier)
    is_in_other_leaves = (model.apply(X[1::2]) != model.apply(X[:1])).all(axis=1)
    scores = [
        fitted.score(X[1::2][is_in_other_leaves], y[1::2][is_in_other_leaves])
        for fitted in (clean, model)
    ]
    assert is_in_other_leaves.mean() > 0.9
    assert scores[1] > scores[0] - 0.01


@pytest.mark.parametrize(
    "labels", [[-3, 7, 1000], ["no", "yes", "maybe"], [True, False], [4, 4, 4], ["alone"]]
)
def test_predict_preserves_label_values_and_dtype(device, labels):
    X, y = np.arange(len(labels))[:, None], np.array(labels)
    predicted = ExtraTreesClassifier(2, device=device).fit(X, y).predict(X)
    np.testing.assert_array_equal(predicted, y, strict=True)


def test_forest_fits_thousand_classes(device, select_size, rng):
    y = np.arange(select_size(20_000, 2_000)) % 1000
    X = np.column_stack([y // 32, y % 32]) + rng.random((len(y), 2)) * 0.5
    model = RandomForestClassifier(1, bootstrap=False, device=device, random_state=0).fit(X, y)
    assert model.score(X, y) == 1


def test_forest_fits_hundred_thousand_columns(device, select_size, rng):
    X = rng.random((200, select_size(100_000, 3_000)), np.float32)
    y = X[:, -1] > 0.5
    assert RandomForestClassifier(2, bootstrap=False, device=device).fit(X, y).score(X, y) == 1
    assert DecisionTreeClassifier(device=device).fit(X, y).feature_importances_[-1] == 1


def test_tree_grows_thousands_of_levels_deep(device, select_size):
    X = np.eye(select_size(2500, 150), dtype=np.float32)
    y = np.arange(len(X))
    tree = DecisionTreeRegressor(max_features=1, device=device).fit(X, y)
    assert tree.get_depth() == len(X) - 1
    np.testing.assert_array_equal(tree.predict(X), y)


@pytest.mark.parametrize(
    "model",
    [
        DecisionTreeClassifier(),
        DecisionTreeClassifier(criterion="entropy"),
        DecisionTreeRegressor(),
        ExtraTreesClassifier(3),
        ExtraTreesRegressor(3),
    ],
    ids=repr,
)
def test_integer_weights_equal_repeated_rows(device, rng, model):
    X, y, weights = rng.random((60, 8)), rng.integers(0, 3, 60), rng.integers(0, 5, 60)
    model = clone(model).set_params(device=device, random_state=0)
    weighted = clone(model).fit(X, y, sample_weight=weights)
    repeated = model.fit(X.repeat(weights, axis=0), y.repeat(weights))
    X_test = rng.random((200, 8))
    np.testing.assert_array_equal(weighted.predict(X_test), repeated.predict(X_test))


@pytest.mark.parametrize(("common_value", "last"), [(1.0, 1 + 1e-12), (0.0, 1e-300), (1.0, 1e300)])
def test_random_threshold_isolates_only_value_outside_float32(common_value, last):
    X = np.full((200_000, 1), common_value)
    X[-1] = last
    y = X[:, 0] == last
    model = ExtraTreesClassifier(2, device="cpu", random_state=0).fit(X, y)
    assert model.predict_proba(X[-2:]).tolist() == [[1, 0], [0, 1]]


def test_absolute_error_on_tied_targets_visits_rows_a_logarithmic_number_of_times():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(4000, 3)), rng.choice([0.0, 1.0, 2.0], 4000, p=[0.9, 0.05, 0.05])
    model = DecisionTreeRegressor(criterion="absolute_error", device="cpu", random_state=0)
    assert model.fit(X, y).score(X, y) == 1
    assert model.tree_.n_node_samples.sum() < 3 * 4000 * np.log2(4000)
