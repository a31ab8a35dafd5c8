"""`monotonic_cst` as a dict by column name."""

import io

import pandas as pd
import pytest

import gpuforest
from tests.estimators.common import assert_same_forest, make_dataset, make_estimator

ARRAY, y = make_dataset()
X = pd.DataFrame(ARRAY, columns=list("abcde"))


def fit_forest(constraints, X=X):
    return make_estimator(gpuforest.RandomForestRegressor, monotonic_cst=constraints).fit(X, y)


def test_dict_gives_forest_of_equivalent_list():
    model = fit_forest({"d": -1, "a": 1})
    assert_same_forest(model, fit_forest([1, 0, 0, -1, 0]))
    assert model.to_sklearn().monotonic_cst == [1, 0, 0, -1, 0]
    model.save(buffer := io.BytesIO())
    assert gpuforest.load(io.BytesIO(buffer.getvalue())).monotonic_cst == {"d": -1, "a": 1}
    with pytest.raises(ValueError, match="does not support monotonic_cst"):
        model.predict_quantiles(X, 0.5)


def test_dict_of_zeros_allows_quantiles():
    assert fit_forest({"a": 0}).predict_quantiles(X, 0.5).shape == y.shape


@pytest.mark.parametrize(
    ("constraints", "X", "message"),
    [
        ({"z": 1}, X, r"keys \['z'\] that are not columns"),
        ({"a": 1}, ARRAY, "no feature names"),
        ({"a": 2}, X, "only -1, 0 and 1"),
        ({"a": "up"}, X, "only -1, 0 and 1"),
        ({"a": 1}, X.assign(a=["u", "v"] * 60), "categorical"),
    ],
)
def test_invalid_dict_raises(constraints, X, message):
    with pytest.raises(ValueError, match=message):
        fit_forest(constraints, X)
