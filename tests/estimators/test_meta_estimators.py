import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import AdaBoostClassifier, BaggingClassifier
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.feature_selection import RFE, SelectFromModel
from sklearn.impute import IterativeImputer
from sklearn.inspection import partial_dependence
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

from gpuforest import (
    DecisionTreeClassifier,
    ExtraTreesRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
    RandomTreesEmbedding,
)
from tests.estimators.common import make_dataset

X, y = make_dataset(500)
X_new, y_new = make_dataset(500, seed=1)


def test_pipeline_with_pandas_output_passes_feature_names():
    embedding = RandomTreesEmbedding(30, sparse_output=False, random_state=0)
    pipeline = make_pipeline(embedding, LogisticRegression()).set_output(transform="pandas")
    frame = pd.DataFrame(X, columns=list("abcde"))
    assert pipeline.fit(frame, y).score(frame, y) > 0.7
    assert_array_equal(pipeline[-1].feature_names_in_, embedding.get_feature_names_out())


def test_grid_search_selects_better_parameter():
    grid = {"min_samples_leaf": [5, 400]}
    search = GridSearchCV(RandomForestClassifier(10, random_state=0), grid, cv=3).fit(X, y)
    assert search.best_params_ == {"min_samples_leaf": 5}


def test_calibration_reduces_log_loss():
    forest = RandomForestClassifier(5, random_state=0).fit(X, y)
    calibrated = CalibratedClassifierCV(forest, cv=3).fit(X, y)
    losses = [log_loss(y_new, model.predict_proba(X_new)) for model in (calibrated, forest)]
    assert losses[0] < losses[1]


@pytest.mark.parametrize(
    "selector",
    [
        SelectFromModel(RandomForestClassifier(30, random_state=0), threshold=0, max_features=2),
        RFE(RandomForestClassifier(30, random_state=0), n_features_to_select=2),
    ],
)
def test_feature_selection_returns_informative_features(selector):
    assert_array_equal(selector.fit(X, y).get_support(indices=True), [0, 1])


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_iterative_imputer_recovers_missing_values():
    full = np.c_[X[:, 0], X[:, 0] ** 2]
    incomplete = full.copy()
    incomplete[::10, 1] = np.nan
    filled = IterativeImputer(ExtraTreesRegressor(10, random_state=0), max_iter=2).fit_transform(
        incomplete
    )
    assert np.median(np.abs(filled - full)[::10, 1]) < 0.02


def test_partial_dependence_of_linear_target_is_linear():
    model = RandomForestRegressor(10, random_state=0).fit(X, 3 * X[:, 0])
    curve = partial_dependence(model, X, [0], grid_resolution=5)
    assert curve["average"][0] == pytest.approx(3 * curve["grid_values"][0], abs=0.1)


@pytest.mark.parametrize("ensemble, depth", [(BaggingClassifier, None), (AdaBoostClassifier, 1)])
def test_tree_in_sklearn_ensemble_outperforms_single_tree(ensemble, depth):
    tree = DecisionTreeClassifier(max_depth=depth, random_state=0)
    ensemble_model = ensemble(tree, n_estimators=40, random_state=0).fit(X, y)
    assert ensemble_model.score(X_new, y_new) > tree.fit(X, y).score(X_new, y_new) + 0.02
