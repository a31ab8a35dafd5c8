from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpuforest
from gpuforest._runtime.jit import specialize
from gpuforest.backends.cpu import grow
from gpuforest.backends.cpu.search_variants import SearchParams

FITS = [
    *product(["RandomForestClassifier", "ExtraTreesClassifier"], [2, 5]),
    *product(["RandomForestRegressor", "ExtraTreesRegressor"], [50]),
    *product(["IsolationForest", "RandomTreesEmbedding"], [1]),
]


@pytest.mark.parametrize(("name", "label_count"), FITS)
def test_default_variant_with_missing_values_matches_general_variant(
    monkeypatch, name, label_count
):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(500, 6)).astype(np.float32), rng.integers(0, label_count, 500)
    X[rng.random(X.shape) < 0.1] = np.nan
    model = getattr(gpuforest, name)(n_estimators=3, random_state=0, device="cpu")
    actual = model.fit(X, y, sample_weight=1 + y / 3).apply(X)
    replaced, select_variant = [], grow.select_search_variant

    def select_general_variant(params, is_sparse):
        replaced.append(select_variant(params, is_sparse))
        return specialize(SearchParams(*params), has_options=True, uses_histograms=True)

    monkeypatch.setattr(grow, "select_search_variant", select_general_variant)
    assert_array_equal(actual, model.fit(X, y, sample_weight=1 + y / 3).apply(X))
    assert {params.has_options for params in replaced} == {False}
