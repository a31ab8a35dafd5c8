"""Categorical columns compared with their best manual encoding, on synthetic data."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import ensemble
from sklearn.compose import make_column_transformer
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import TargetEncoder

import gpuforest as gf
from gpuforest._runtime.arrays import to_host
from gpuforest.data.dataset import MAX_CATEGORIES
from gpuforest.model.forest import DEVICE_ARRAYS
from gpuforest.storage.forests import from_record, to_record


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def score_holdout(model, X, y):
    split = len(y) * 2 // 3
    return model.fit(X[:split], y[:split]).score(X[split:], y[split:])


def make_rare_categories(rng, row_count, category_count):
    """Return X, with the categories in column 0, and a target that depends on both columns."""
    codes, x = rng.integers(category_count, size=row_count), rng.normal(size=row_count)
    y = rng.normal(size=category_count)[codes] + 0.5 * x + 0.5 * rng.normal(size=row_count)
    return np.column_stack([codes, x]), y


@pytest.mark.parametrize("category_count", [2500, 6000])
@pytest.mark.parametrize("name", ["RandomForestRegressor", "RandomForestClassifier"])
def test_rare_categories_match_target_encoder(rng, name, category_count):
    X, y = make_rare_categories(rng, 12_000, category_count)
    y = y > 0 if name == "RandomForestClassifier" else y
    model = getattr(gf, name)(categorical_features=[0], oob_score=True, random_state=0)
    encoder = TargetEncoder(cv=KFold(5, shuffle=True, random_state=0))
    reference = make_pipeline(
        make_column_transformer((encoder, [0]), remainder="passthrough"),
        getattr(ensemble, name)(50, random_state=0),
    )
    score = score_holdout(model, X, y)
    assert score > score_holdout(reference, X, y) - 0.02
    assert model.oob_score_ == pytest.approx(score, abs=0.04)


@pytest.mark.parametrize(
    ("class_count", "category_count", "noise_count"),
    [(10, 20, 5), (30, 60, 20), (30, 200, 5), (100, 200, 5)],
)
def test_many_classes_match_one_hot(rng, class_count, category_count, noise_count):
    codes, noise = rng.integers(category_count, size=4500), rng.normal(size=(4500, noise_count))
    labels = rng.integers(class_count, size=category_count)[codes]
    y = np.where(rng.random(4500) < 0.8, labels, rng.integers(class_count, size=4500))
    model = gf.RandomForestClassifier(categorical_features=[0], random_state=0)
    one_hot = np.column_stack([np.eye(category_count)[codes], noise])
    expected = score_holdout(gf.RandomForestClassifier(random_state=0), one_hot, y)
    assert score_holdout(model, np.column_stack([codes, noise]), y) > expected - 0.02


@pytest.mark.parametrize("category_count", [300, 3000, 100_000])
@pytest.mark.parametrize("class_count", [None, 2, 5])
def test_noise_categories_keep_score_and_oob_score(rng, class_count, category_count):
    X = rng.normal(size=(6000, 3))
    y, estimator_class = X.sum(axis=1) + 0.5 * rng.normal(size=6000), gf.RandomForestRegressor
    if class_count:
        y, estimator_class = pd.qcut(y, class_count, labels=False), gf.RandomForestClassifier
    expected = estimator_class(oob_score=True, random_state=0)
    model = estimator_class(oob_score=True, categorical_features=[3], random_state=0)
    with_noise = np.column_stack([X, rng.integers(category_count, size=6000)])
    assert score_holdout(model, with_noise, y) > score_holdout(expected, X, y) - 0.02
    assert model.oob_score_ == pytest.approx(expected.oob_score_, abs=0.02)


def test_many_classes_all_missing_category_column_fits(rng):
    X = np.column_stack([np.full(90, np.nan), rng.normal(size=(90, 3))])
    model = gf.RandomForestClassifier(20, categorical_features=[0], random_state=0)
    assert model.fit(X, np.arange(90) % 3).feature_importances_[0] == 0


def test_new_category_is_predicted_from_other_columns(rng):
    X, y = make_rare_categories(rng, 6000, 4000)
    model = gf.RandomForestRegressor(min_samples_leaf=20, categorical_features=[0], random_state=0)
    x = np.linspace(-1.5, 1.5, 50)
    predicted = model.fit(X, y).predict(np.column_stack([np.full(50, -1), x]))
    assert np.abs(predicted - 0.5 * x).mean() < 0.15


@pytest.mark.parametrize("estimator_class", [gf.RandomForestRegressor, gf.ExtraTreesRegressor])
def test_keep_targets_rare_categories_fills_training_leaves(rng, device, estimator_class):
    X, y = make_rare_categories(rng, 200, 100)
    model = estimator_class(3, categorical_features=[0], keep_targets=True, device=device)
    model.set_params(random_state=0).fit(X, y, sample_weight=np.arange(200) % 10 > 0)
    assert_array_equal(
        np.diff(model._state.leaf_targets.to_host().sample_start), model.forest_.to_host().leaf_rows
    )


def test_keep_targets_more_rare_rows_than_codes_fills_training_leaves(rng):
    X, y = make_rare_categories(rng, MAX_CATEGORIES + 5000, 30_000)
    model = gf.RandomForestRegressor(2, categorical_features=[0], keep_targets=True, random_state=0)
    model.fit(X, y)
    assert_array_equal(
        np.diff(model._state.leaf_targets.to_host().sample_start), model.forest_.leaf_rows
    )


def test_quantiles_rare_categories_cover_test_rows(rng):
    X, y = make_rare_categories(rng, 6000, 2000)
    model = gf.RandomForestRegressor(min_samples_leaf=10, keep_targets=True, random_state=0)
    model.set_params(categorical_features=[0]).fit(X[:4000], y[:4000])
    low, high = model.predict_quantiles(X[4000:], [0.05, 0.95]).T
    assert ((low <= y[4000:]) & (y[4000:] <= high)).mean() == pytest.approx(0.9, abs=0.04)


def test_default_quantiles_only_rare_categories_cover_test_rows(rng):
    X, y = make_rare_categories(rng, 6000, 6000)
    model = gf.RandomForestRegressor(categorical_features=[0], random_state=0)
    X = X[:, :1]
    is_new = ~np.isin(X[4000:, 0], X[:4000, 0])
    low, high = model.fit(X[:4000], y[:4000]).predict_quantiles(X[4000:], [0.05, 0.95]).T
    is_covered = (low <= y[4000:]) & (y[4000:] <= high)
    assert is_covered[is_new].mean() == pytest.approx(0.9, abs=0.04)


@pytest.mark.parametrize(
    ("estimator_class", "class_count", "is_weighted"),
    [
        (gf.RandomForestRegressor, None, False),
        (gf.ExtraTreesRegressor, None, True),
        (gf.RandomForestClassifier, 2, True),
        (gf.RandomForestClassifier, 8, False),
        (gf.ExtraTreesClassifier, 8, False),
    ],
)
def test_rare_categories_produce_same_forest_on_both_backends(
    rng, cuda, estimator_class, class_count, is_weighted
):
    codes = np.where(rng.random(400) < 0.2, 0, rng.integers(120, size=400))
    y = rng.integers(class_count, size=120)[codes] if class_count else rng.normal(size=120)[codes]
    X = np.column_stack([codes, rng.normal(size=(400, 2)), rng.integers(5, size=400)])
    X[rng.random(400) < 0.05, 0] = np.nan
    weights = rng.random(300) if is_weighted else None
    expected, model = (
        estimator_class(3, categorical_features=[0, 3], random_state=0, device=device).fit(
            rows[:300], y[:300], weights
        )
        for device, rows in [("cpu", X), ("cuda", cuda.asarray(X))]
    )
    for name in DEVICE_ARRAYS:
        assert_array_equal(getattr(model.forest_.to_host(), name), getattr(expected.forest_, name))
    assert_array_equal(model.apply(X), expected.apply(X))


def test_rare_categories_survive_save_and_warm_start(rng, tmp_path):
    X, y = make_rare_categories(rng, 600, 300)
    expected = gf.RandomForestRegressor(6, categorical_features=[0], random_state=0)
    model = gf.RandomForestRegressor(2, categorical_features=[0], random_state=0, warm_start=True)
    model.fit(X[:400], y[:400]).set_params(n_estimators=6).fit(X[:400], y[:400])
    model.save(tmp_path / "model")
    actual = gf.load(tmp_path / "model").predict(X)
    assert_array_equal(actual, expected.fit(X[:400], y[:400]).predict(X))


@pytest.mark.parametrize(
    ("category_count", "exponent"),
    [(200, 0), (500, 0), (5000, 0), (100_000, 0), (500, 1), (5000, 1.5), (100_000, 1), (None, 0)],
)
def test_isolation_noise_categories_keep_outlier_rate_and_auc(rng, category_count, exponent):
    X, is_outlier = rng.normal(size=(8000, 4)), rng.random(8000) < 0.03
    X[is_outlier] *= 2.5
    codes = rng.permutation(8000)
    if category_count:
        frequencies = rng.permutation(np.arange(1.0, category_count + 1) ** -exponent)
        codes = rng.choice(category_count, 8000, p=frequencies / frequencies.sum())
    with_noise = np.column_stack([X, codes])
    model = gf.IsolationForest(n_estimators=200, categorical_features=[4], random_state=0)
    is_flagged = model.fit(with_noise[:3000]).predict(with_noise) < 0
    was_flagged = gf.IsolationForest(random_state=0).fit(X[:3000]).predict(X) < 0
    for rows in np.split(np.arange(8000), [3000]):
        inliers = rows[~is_outlier[rows]]
        assert is_flagged[inliers].mean() < was_flagged[inliers].mean() + 0.1
    reference = ensemble.IsolationForest(random_state=0).fit(with_noise[:3000])
    actual, expected = (
        roc_auc_score(is_outlier[3000:], -fitted.score_samples(with_noise[3000:]))
        for fitted in (model, reference)
    )
    assert actual > expected - 0.01


@pytest.mark.parametrize(("category_count", "numeric_count"), [(1, 1), (3, 40), (100, 4)])
def test_isolation_new_category_in_stable_column_is_outlier(
    rng, device, category_count, numeric_count
):
    X = pd.DataFrame(rng.normal(size=(1000, numeric_count))).add_prefix("x")
    X["status"] = [f"s{index % category_count}" for index in range(1000)]
    model = gf.IsolationForest(n_estimators=10, random_state=0, device=device).fit(X)
    X.loc[:99, "status"] = "failed"
    labels = model.predict(X[:200])
    assert (labels[:100] == -1).all()
    assert (labels[100:] == 1).mean() > 0.6


def test_isolation_category_of_few_training_rows_is_outlier(rng):
    X = np.column_stack([np.arange(20_000) % 3, rng.normal(size=20_000)])
    X[:2] = 3, 0
    model = gf.IsolationForest(categorical_features=[0], random_state=0).fit(X)
    assert model.predict(X[:1]) == [-1]


def test_isolation_new_categories_match_across_backends_shap_and_save(rng, cuda, tmp_path):
    X = np.column_stack([np.zeros(300), rng.integers(400, size=300), rng.normal(size=300)])
    X[280:290, 0] = 1
    expected, model = (
        gf.IsolationForest(n_estimators=5, categorical_features=[0, 1], device=device)
        .set_params(random_state=0)
        .fit(X[:270])
        for device in ("cpu", "cuda")
    )
    lengths, values = expected.path_length(X[270:]), expected.shap_values(X[270:])
    assert_allclose(values.sum(axis=1) + expected.expected_value_, lengths)
    assert_array_equal(values[:, 0] < 0, X[270:, 0] == 1)
    for rows in X[270:], cuda.asarray(X[270:]):
        assert_array_equal(to_host(model.path_length(rows)), lengths)
        assert_array_equal(to_host(model.shap_values(rows)), values)
    expected.save(tmp_path / "model")
    assert_array_equal(gf.load(tmp_path / "model").path_length(X[270:]), lengths)


@pytest.mark.parametrize(("name", "value"), [("new_category_code", 3), ("new_category_scale", 2)])
def test_isolation_record_out_of_range_raises_value_error(name, value):
    model = gf.IsolationForest(n_estimators=2, categorical_features=[0])
    record = to_record(model.fit(np.arange(30).reshape(-1, 1) % 3).forest_)
    record[name] = np.full_like(record[name], value)
    with pytest.raises(ValueError, match=name):
        from_record(record, model._state.schema)
