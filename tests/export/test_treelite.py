import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import is_classifier

import gpuforest as gf
from tests.export.cases import FITS, make_case, require_modules


@pytest.fixture
def treelite():
    require_modules("treelite")
    return pytest.importorskip("treelite")


@pytest.mark.parametrize("input_type", ["frame", "array"])
@pytest.mark.parametrize("name", FITS)
def test_to_treelite_outputs_equal_predictions(treelite, name, input_type):
    model, X = make_case(name, input_type)
    exported = treelite.Model.deserialize_bytes(model.to_treelite().serialize_bytes())
    actual = treelite.gtil.predict(exported, model.encode_features(X), nthread=1)
    if is_classifier(model):
        probabilities = model.predict_proba(X)
        for output, expected in enumerate(
            probabilities if model.n_outputs_ > 1 else [probabilities]
        ):
            assert_allclose(actual[:, output, : expected.shape[1]], expected, atol=1e-14)
    elif isinstance(model, gf.IsolationForest):
        assert_allclose(actual.ravel(), model.anomaly_score(X), atol=1e-7)
        assert exported.attributes["sklearn_iforest_offset"] == pytest.approx(model.offset_, 1e-15)
    else:
        assert_allclose(actual.squeeze(), model.predict(X), rtol=1e-13, atol=1e-13)


def test_to_treelite_isolation_margin_equals_path_length(treelite):
    model, X = make_case("isolation")
    margins = treelite.gtil.predict(
        model.to_treelite(), model.encode_features(X), nthread=1, pred_margin=True
    )
    assert_allclose(margins.ravel(), model.path_length(X), rtol=1e-14)


def test_to_treelite_categories_use_categorical_splits(treelite):
    X = pd.DataFrame({"key": list("abcb") * 20})
    text = gf.DecisionTreeClassifier().fit(X, X["key"] == "b").to_treelite().dump_as_json()
    assert "categorical_test_node" in text and "numerical_test_node" not in text


def test_to_treelite_over_category_limit_raises_value_error(treelite, monkeypatch):
    monkeypatch.setattr("gpuforest.export.treelite_model.MAX_LIST_ENTRIES", 100)
    with pytest.raises(ValueError, match="lists the categories"):
        make_case("regressor")[0].to_treelite()


@pytest.mark.parametrize("voting", ["soft", "hard"])
def test_to_treelite_forest_on_device_equals_cpu_export(treelite, voting, cuda):
    X = pd.DataFrame({"key": list("abcb") * 10, "size": np.arange(40.0)})
    models = [
        gf.RandomForestClassifier(2, max_depth=2, voting=voting, random_state=0, device=device)
        for device in ("cpu", "cuda")
    ]
    expected, actual = (model.fit(X, X.index % 3).to_treelite().dump_as_json() for model in models)
    assert actual == expected


def test_encode_features_returns_codes_and_seconds():
    X = pd.DataFrame({"key": ["b", "a"], "day": ["1970-01-02", "1970-01-13"], "n": [-1, 2]})
    model = gf.DecisionTreeRegressor().fit(X, [0.0, 1.0])
    rows = pd.DataFrame({"key": ["B ", "new", None], "day": ["1970-01-02", "?", None], "n": -1})
    expected = np.array([[1, 86400, -1], [2, np.nan, -1], [np.nan, np.nan, -1]])
    assert_array_equal(model.encode_features(rows), expected, strict=True)


@pytest.mark.parametrize("convert", [np.asfortranarray, np.array, scipy.sparse.csr_array])
def test_encode_features_returns_dense_copy(convert):
    X = np.eye(3)
    model = gf.DecisionTreeRegressor().fit(X, [0.0, 1.0, 2.0])
    rows = convert(X)
    encoded = model.encode_features(rows)
    assert_array_equal(encoded, X, strict=True)
    assert encoded.flags.c_contiguous and encoded is not rows


def test_encode_features_device_array_stays_on_device(cuda):
    model = gf.DecisionTreeRegressor(categorical_features=[0], device="cpu").fit(
        [[3.0], [5.0]], [0.0, 1.0]
    )
    encoded = model.set_params(device="cuda").encode_features(
        cuda.asarray(np.array([[5.0], [4.0]]))
    )
    assert isinstance(encoded, cuda.ndarray)
    assert encoded.get().tolist() == [[1], [2]]


def test_encode_features_infinity_raises_value_error():
    with pytest.raises(ValueError, match="infinity"):
        gf.DecisionTreeRegressor().fit([[0.0], [1.0]], [0.0, 1.0]).encode_features([[np.inf]])


def test_to_treelite_for_tuned_regressor_includes_calibration(treelite):
    X = np.random.default_rng(0).normal(size=(400, 4))
    model = gf.TunedForestRegressor(40, random_state=0).fit(X[:200], X[:200].sum(axis=1))
    actual = treelite.gtil.predict(model.to_treelite(), X, nthread=1)
    assert_allclose(actual.ravel(), model.predict(X), atol=1e-12)


def test_to_treelite_for_tuned_classifier_raises_value_error(treelite):
    with pytest.raises(ValueError, match="calibration"):
        gf.TunedForestClassifier(4).fit([[0], [1], [2]], [0, 1, 1]).to_treelite()
