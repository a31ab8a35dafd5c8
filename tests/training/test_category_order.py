"""Ordering categories by their targets detects a categorical effect baseline_score overfitting."""

import numpy as np
import pytest
from sklearn.datasets import make_friedman1

from gpuforest import DecisionTreeClassifier, RandomForestRegressor


def test_stump_separates_any_two_category_sets(device):
    rng = np.random.default_rng(0)
    categories = rng.integers(0, 20, (400, 1))
    y = rng.permutation(20)[categories[:, 0]] < 8
    stump = DecisionTreeClassifier(max_depth=1, categorical_features=[0], device=device)
    assert stump.fit(categories, y).score(categories, y) == 1


@pytest.mark.parametrize(("effect", "min_gain"), [(0, -0.02), (4, 0.2)])
def test_high_cardinality_column_improves_score_only_with_effect(effect, min_gain):
    rng = np.random.default_rng(0)
    X, y = make_friedman1(20_000, 5, noise=3, random_state=0)
    categories = rng.integers(0, 1500, len(y))
    y = y + effect * rng.normal(size=1500)[categories]
    baseline_score, categorical_score = (
        RandomForestRegressor(20, categorical_features=categorical_features, random_state=0)
        .fit(features[:15_000], y[:15_000])
        .score(features[15_000:], y[15_000:])
        for features, categorical_features in [(X, None), (np.column_stack([X, categories]), [5])]
    )
    assert categorical_score - baseline_score > min_gain
