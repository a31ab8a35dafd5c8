import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import sklearn.ensemble
import sklearn.tree
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import is_classifier
from sklearn.exceptions import DataConversionWarning

import gpuforest as gf
from gpuforest.model import criteria
from tests.export.cases import SUPERVISED_FITS, make_frame, make_targets

requires_categories = pytest.mark.skipif(
    "categorical_features" not in sklearn.tree.DecisionTreeClassifier().get_params(),
    reason="scikit-learn has categorical splits from 1.10",
)
allows_copies = pytest.mark.filterwarnings("ignore:Converting the categorical splits")


def make_data(dropped=()):
    train, test = make_frame(0), make_frame(1, has_new_categories=True)
    dropped = ["fine", "day", *dropped]
    return train.drop(columns=dropped), make_targets(train), test.drop(columns=dropped)


def assert_same_predictions(actual, expected, *frames):
    method = "predict_proba" if is_classifier(expected) else "predict"
    for X in frames:
        results = [getattr(model, method)(X) for model in (actual, expected)]
        assert_allclose(*(np.hstack(result) for result in results), rtol=1e-13, atol=1e-13)


@requires_categories
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", SUPERVISED_FITS)
def test_round_trip_with_categories_preserves_predictions_and_trees(name):
    train, y, test = make_data()
    model = SUPERVISED_FITS[name](train, y)
    pickled = pickle.dumps(model.to_sklearn())
    assert b"gpuforest" not in pickled
    converted = pickle.loads(pickled)
    assert_same_predictions(converted, model, train, test)
    assert_array_equal(converted.apply(test), model.apply(test))
    restored = gf.from_sklearn(converted)
    assert_same_predictions(restored, model, train, test)
    assert restored.forest_.n_leaves == model.forest_.n_leaves
    assert restored.categories_ == model.categories_


@requires_categories
@pytest.mark.parametrize("output", ["default", "pandas"])
@pytest.mark.parametrize("extra", ["other", "None", "nan", "NONE"])
def test_to_sklearn_missing_values_and_spellings_match_as_in_predict(extra, output):
    keys = [" Private", "b", None, extra]
    X = pd.DataFrame({"key": keys * 40 + ["b"] * 200}, dtype=object)
    model = gf.DecisionTreeRegressor(random_state=0).fit(X, [0.0, 1, 2, 3] * 40 + [1] * 200)
    rows = pd.DataFrame({"key": [*keys, np.nan, "", "?", "PRIVATE\t", "new"]}, dtype=object)
    with sklearn.config_context(transform_output=output):
        assert_array_equal(model.to_sklearn().predict(rows), model.predict(rows))


@requires_categories
def test_to_sklearn_array_with_255_categories_preserves_predictions():
    X = np.arange(1020.0)[:, None] % 255
    model = gf.DecisionTreeRegressor(categorical_features=[0]).fit(X, X[:, 0] % 7)
    rows = np.append(np.arange(260.0), np.nan)[:, None]
    assert_same_predictions(model.to_sklearn(), model, rows, rows.astype(np.float32))


@requires_categories
@pytest.mark.parametrize(
    ("model", "column", "message"),
    [
        (gf.DecisionTreeRegressor(), [f"c{row % 256}" for row in range(512)], "256 categories"),
        (gf.DecisionTreeRegressor(), pd.Categorical(pd.date_range("2024", periods=4)), "dates as"),
        (gf.IsolationForest(n_estimators=2), ["a", "b"], "IsolationForest does not support"),
        (gf.RandomTreesEmbedding(n_estimators=2), ["a", "b"], "Embedding does not support"),
    ],
)
def test_to_sklearn_inexpressible_column_raises_value_error(model, column, message):
    model.fit(pd.DataFrame({"odd": column}), np.arange(len(column)))
    with pytest.raises(ValueError, match=f"'odd'.*{message}"):
        model.to_sklearn()


def test_to_sklearn_criterion_without_equivalent_raises_value_error(monkeypatch):
    model = gf.DecisionTreeClassifier(criterion="gain_ratio").fit([[0], [1]], [0, 1])
    records = tuple(replace(record, sklearn_equivalent=None) for record in criteria.CRITERIA)
    monkeypatch.setattr(criteria, "CRITERIA", records)
    with pytest.raises(ValueError, match="criterion='gain_ratio'"):
        model.to_sklearn()


@requires_categories
@allows_copies
@pytest.mark.parametrize(
    "name",
    [
        "RandomForestClassifier",
        "RandomForestRegressor",
        "ExtraTreesClassifier",
        "ExtraTreesRegressor",
    ],
)
def test_from_sklearn_with_categories_preserves_predictions(name, device, tmp_path):
    train, y, test = make_data(["id"])
    source = getattr(sklearn.ensemble, name)(
        3, max_depth=7, random_state=0, categorical_features=["port", "shop", "grade", "status"]
    )
    source.fit(train, y > 2 if is_classifier(source) else y)
    gf.from_sklearn(source).save(tmp_path / "model")
    model = gf.load(tmp_path / "model").set_params(device=device)
    assert_same_predictions(model, source, train, test)
    total_weight = sum(tree.tree_.weighted_n_node_samples[0] for tree in source.estimators_)
    assert model.forest_.leaf_weight.sum() == pytest.approx(total_weight)


@requires_categories
def test_from_sklearn_incompatible_sets_warn_or_exceed_limit(monkeypatch):
    X = np.array([[branch, key] for branch in range(4) for key in range(5)], float)
    y = 10 * X[:, 0] + (X[:, 0] == X[:, 1])
    source = sklearn.tree.DecisionTreeRegressor(categorical_features=[1], random_state=0).fit(X, y)
    with pytest.warns(DataConversionWarning, match="duplicated subtrees"):
        assert_array_equal(gf.from_sklearn(source).predict(X), y)
    monkeypatch.setattr("gpuforest.export.sklearn_estimators.MAX_ADDED_NODES", 0)
    with pytest.raises(ValueError, match="too large"):
        gf.from_sklearn(source)


@requires_categories
def test_from_sklearn_none_as_category_raises_value_error():
    X = np.array([["a"], [None]], object)
    source = sklearn.tree.DecisionTreeRegressor(categorical_features=[0]).fit(X, [0.0, 1.0])
    with pytest.raises(ValueError, match="such as None"):
        gf.from_sklearn(source)
