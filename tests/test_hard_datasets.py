"""End-to-end tests on inputs that are known to break forest libraries."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpuforest import (
    DecisionTreeClassifier,
    ExtraTreesClassifier,
    ExtraTreesRegressor,
    IsolationForest,
    RandomForestClassifier,
    RandomForestRegressor,
    RandomTreesEmbedding,
)

pd = pytest.importorskip("pandas")
ESTIMATOR_CLASSES = [
    RandomForestClassifier,
    ExtraTreesRegressor,
    IsolationForest,
    RandomTreesEmbedding,
]


@pytest.fixture
def make_model(device):
    def make_model(estimator_class, n_estimators=3, **params):
        size = {} if estimator_class is DecisionTreeClassifier else {"n_estimators": n_estimators}
        return estimator_class(device=device, random_state=0, **size, **params)

    return make_model


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def compute_output(model, X):
    for method in "predict_proba", "score_samples", "predict":
        if hasattr(model, method):
            return getattr(model, method)(X)
    return model.transform(X).toarray()


def make_mixed_frame(rng, n_rows=120):
    X = pd.DataFrame(
        {
            "size": rng.normal(size=n_rows),
            "count": rng.integers(50, size=n_rows),
            "colour": rng.choice(["red", "green", "blue", "grey"], n_rows),
        }
    )
    return X, (X["colour"].isin(["red", "blue"]) ^ (X["size"] > 1)).to_numpy(int)


@pytest.mark.parametrize(
    ("first", "dtype"),
    [
        *((1_700_000_000, dtype) for dtype in ("f8", "i8", "M8[s]")),
        *((1_700_000_000 * 10**9, dtype) for dtype in ("i8", "M8[ns]")),
    ],
)
def test_fit_separates_consecutive_timestamps(make_model, first, dtype):
    steps = np.arange(1000)
    X, y = (first + steps).astype(dtype)[:, None], steps // 10 % 2
    assert_array_equal(make_model(DecisionTreeClassifier).fit(X, y).predict(X), y)
    frame = pd.DataFrame({"time": X[:, 0]})
    assert_array_equal(make_model(ExtraTreesClassifier, 1).fit(frame, y).predict(frame), y)


def test_fit_on_colliding_large_integers_warns(make_model):
    X = pd.DataFrame({"key": [-(2**62), 2**62, 2**62 + 1]})
    with pytest.warns(UserWarning, match="'key'"):
        make_model(DecisionTreeClassifier).fit(X, [0, 1, 0])


@pytest.mark.parametrize(
    "estimator_class", [DecisionTreeClassifier, RandomForestClassifier, ExtraTreesClassifier]
)
def test_split_separates_zero_from_missing(make_model, estimator_class):
    y = np.arange(40) % 2
    X = np.where(y, np.nan, 0)[:, None]
    model = make_model(estimator_class).fit(X, y)
    assert_array_equal(model.predict(X), y)
    for tree in getattr(model, "estimators_", [model]):
        leaves = tree.apply(X)
        assert_array_equal(tree.tree_.value[leaves, 0].argmax(axis=1), y)
        assert_array_equal(tree.decision_path(X).indices.reshape(-1, 2), np.c_[0 * y, leaves])


@pytest.mark.parametrize("larger", [0, 1])
def test_unseen_value_goes_to_larger_child(make_model, larger):
    y = np.repeat([larger, 1 - larger], [30, 10])
    numeric_tree = make_model(DecisionTreeClassifier).fit(y[:, None], y)
    assert_array_equal(numeric_tree.predict([[np.nan]]), [larger])
    categorical_tree = make_model(DecisionTreeClassifier).fit(
        pd.DataFrame({"x": np.where(y, "b", "a")}), y
    )
    assert_array_equal(
        categorical_tree.predict(pd.DataFrame({"x": ["new", None]})), [larger, larger]
    )


def test_isolation_new_category_has_minimal_path_length(make_model):
    model = make_model(IsolationForest, 5).fit(pd.DataFrame({"x": list("abcd") * 20}))
    seen, new = model.path_length(pd.DataFrame({"x": ["a", "new"]}))
    assert 0 < new <= 1
    assert seen > 4


def test_id_column_does_not_reduce_score(make_model, rng):
    X, y = make_mixed_frame(rng, 800)
    y ^= rng.random(800) < 0.15
    with_ids = X.assign(id=[f"row {row}" for row in rng.permutation(800)])
    baseline = make_model(RandomForestClassifier, 20, max_features=2).fit(X[:400], y[:400])
    model = make_model(RandomForestClassifier, 20, max_features=2, oob_score=True)
    score = model.fit(with_ids[:400], y[:400]).score(with_ids[400:], y[400:])
    assert model.feature_importances_[-1] == 0
    assert score > baseline.score(X[400:], y[400:]) - 0.03
    assert model.oob_score_ == pytest.approx(score, abs=0.06)


def test_categorical_split_partitions_category_set(make_model, rng):
    category_labels = rng.random(60) < 0.5
    codes = np.arange(1200) % 60
    X = pd.DataFrame({"shop": pd.Categorical(codes)})
    stump = make_model(DecisionTreeClassifier, max_depth=1).fit(X, category_labels[codes])
    assert_array_equal(stump.predict(X), category_labels[codes])


@pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)
def test_output_is_invariant_to_category_order_and_codes(make_model, rng, estimator_class):
    X, y = make_mixed_frame(rng)
    model = make_model(estimator_class).fit(X, y)
    expected = compute_output(model, X)
    order = ["unused", "red", "grey", "green", "blue"]
    recoded = X.assign(colour=pd.Categorical(X["colour"], order))
    assert_array_equal(compute_output(model, recoded), expected)
    assert_array_equal(compute_output(make_model(estimator_class).fit(recoded, y), X), expected)
    assert_array_equal(compute_output(model, X[5:6]), expected[5:6])


@pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)
def test_invalid_frame_error_names_column(make_model, rng, estimator_class):
    X, y = make_mixed_frame(rng)
    model = make_model(estimator_class).fit(X, y)
    infinite = X.assign(size=X["size"].mask(X.index == 7, -np.inf))
    for name, invalid_frame in [
        ("count", X[["count", "size", "colour"]]),
        ("count", X.drop(columns="count")),
        ("extra", X.assign(extra=1)),
        ("size", infinite),
    ]:
        with pytest.raises(ValueError, match=name):
            compute_output(model, invalid_frame)
    with pytest.raises(ValueError, match="infinity in column 'size'"):
        make_model(estimator_class).fit(infinite, y)


@pytest.mark.parametrize("estimator_class", [RandomForestClassifier, RandomForestRegressor])
def test_missing_target_error_names_target(make_model, estimator_class):
    with pytest.raises(ValueError, match="'price'.*NaN"):
        make_model(estimator_class).fit([[0], [1]], pd.Series([1, np.nan], name="price"))


@pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)
def test_output_is_invariant_to_memory_layout(make_model, rng, tmp_path, estimator_class):
    X = rng.normal(size=(60, 4)).astype(np.float16).astype(np.float32)
    y = (X[:, 0] > X[:, 3]).astype(int)
    expected = compute_output(make_model(estimator_class).fit(X, y), X)
    np.save(tmp_path / "X.npy", X)
    for variant in (
        np.asfortranarray(X),
        X.repeat(2, axis=0).repeat(3, axis=1)[::2, ::3],
        X[::-1, ::-1].copy()[::-1, ::-1],
        np.load(tmp_path / "X.npy", mmap_mode="r"),
        X.astype(">f4"),
        X.astype(np.float16),
    ):
        assert_array_equal(
            compute_output(make_model(estimator_class).fit(variant, y), variant), expected
        )
        assert_array_equal(variant, X)


@pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)
def test_zero_weight_rows_do_not_affect_model(make_model, rng, estimator_class):
    X, y = make_mixed_frame(rng)
    weights = rng.integers(3, size=len(X))
    overwritten = X.copy()
    n_rows = (weights == 0).sum()
    overwritten.loc[weights == 0, "size"] = rng.choice([np.nan, 1e30, 0.123], n_rows)
    overwritten.loc[weights == 0, "count"] = 2**62 + np.arange(n_rows)
    overwritten.loc[weights == 0, "colour"] = [f"new {row}" for row in range(n_rows)]
    first, second = (
        make_model(estimator_class).fit(frame, y, sample_weight=weights)
        for frame in (X, overwritten)
    )
    for frame in X, overwritten:
        assert_array_equal(compute_output(first, frame), compute_output(second, frame))


@pytest.mark.parametrize("estimator_class", [*ESTIMATOR_CLASSES, RandomForestRegressor])
def test_fit_with_few_weighted_rows_has_finite_output(make_model, rng, estimator_class):
    X, y = make_mixed_frame(rng, 1000)
    weights = np.arange(1000) % 200 == 0
    assert np.isfinite(
        compute_output(make_model(estimator_class).fit(X, y, sample_weight=weights), X)
    ).all()
