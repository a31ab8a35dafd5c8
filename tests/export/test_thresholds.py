import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpuforest import (
    DecisionTreeRegressor,
    ExtraTreesRegressor,
    RandomForestRegressor,
)
from gpuforest.model.thresholds import is_aligned

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.DataConversionWarning")


def test_to_sklearn_on_decimal_midpoint_predicts_the_same(device):
    model = DecisionTreeRegressor(device=device).fit([[0.1], [0.3]], [0, 1])
    assert model.predict([[0.2]]) == model.to_sklearn().predict([[0.2]]) == 0


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("estimator_class", [RandomForestRegressor, ExtraTreesRegressor])
def test_to_sklearn_around_every_threshold_reaches_the_same_leaves(device, estimator_class, dtype):
    rng = np.random.default_rng(0)
    centers = np.float32([0, 1e-44, -1e-38, 1, -1, 0.3, -77.7, 2**20])
    adjacent = [np.nextafter(centers, np.float32(limit)) for limit in (-np.inf, np.inf)]
    X = np.concatenate([centers, *adjacent, rng.normal(size=30).round(2)]).astype(dtype)[:, None]
    y = rng.normal(size=len(X))
    model = estimator_class(3, random_state=0, device=device).fit(X, y)
    thresholds = model.forest_.to_host().threshold
    expected = estimator_class(3, random_state=0, device="cpu").fit(X, y).forest_.threshold
    assert_array_equal(thresholds, expected)
    probes = [thresholds, np.nextafter(thresholds, np.inf), np.nextafter(thresholds, -np.inf)]
    probes = np.concatenate([*probes, X[:, 0]])[:, None]
    assert_array_equal(model.apply(probes), model.to_sklearn().apply(probes))


@pytest.mark.parametrize("splitter", ["best", "random"])
def test_threshold_between_values_that_float32_merges_still_separates_them(device, splitter):
    X = 1 + np.arange(40.0)[:, None] * 2e-8
    y = np.arange(40.0)
    model = DecisionTreeRegressor(splitter=splitter, random_state=0, device=device).fit(X, y)
    assert_array_equal(model.predict(X), y)
    aligned_count = np.count_nonzero(is_aligned(model.forest_.to_host().threshold))
    assert aligned_count == len(np.unique(X.astype(np.float32))) - 1


def test_random_thresholds_on_unix_times_are_uniform(device):
    X = 1.7e9 + np.array([[0.0], [200.0]])
    model = ExtraTreesRegressor(200, random_state=0, device=device).fit(X, [0, 1])
    counts, _ = np.histogram(model.forest_.to_host().threshold - 1.7e9, 5, (0, 200))
    assert counts.min() > 20
