"""`gpuforest.accel`: scikit-learn's forest classes, patched to run on gpuforest."""

import copy
import logging
import os
import pickle
import subprocess
import sys
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
import sklearn.ensemble
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.ensemble import (
    IsolationForest,
    RandomForestClassifier,
    RandomForestRegressor,
    RandomTreesEmbedding,
)
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_validate
from sklearn.tree import ExtraTreeRegressor

import gpuforest
from gpuforest import accel
from tests.estimators.common import FORESTS, get_predictions, make_dataset, make_estimator

X, y = make_dataset()
CLASS_NAMES = [cls.__name__ for cls in FORESTS]


@pytest.fixture(autouse=True)
def installed(caplog):
    accel.install()
    caplog.set_level(logging.INFO, "gpuforest.accel")
    yield
    accel.uninstall()


def fit_pair(name, **parameters):
    """Return the fitted scikit-learn estimator and the gpuforest one that it should equal."""
    classes = getattr(sklearn.ensemble, name), getattr(gpuforest, name)
    return [make_estimator(cls, **parameters).fit(X, y) for cls in classes]


@pytest.mark.parametrize("name", CLASS_NAMES)
def test_patched_class_gives_gpuforest_results_without_converting(name, caplog):
    actual, expected = fit_pair(name)
    assert_array_equal(get_predictions(actual, X), get_predictions(expected, X))
    assert_array_equal(actual.estimators_samples_, expected.estimators_samples_)
    if name != "IsolationForest":
        assert_array_equal(actual.feature_importances_, expected.feature_importances_)
    assert len(actual) == 4 and not hasattr(actual, "coef_")
    assert caplog.messages and all("ran on gpuforest (cpu)" in line for line in caplog.messages)


@pytest.mark.parametrize("name", CLASS_NAMES)
def test_fitted_forest_after_pickle_or_uninstall_keeps_predictions(name):
    model, expected = fit_pair(name)
    payload = pickle.dumps(model)
    assert b"gpuforest" not in payload
    accel.uninstall()
    for estimator in model, pickle.loads(payload):
        assert_allclose(get_predictions(estimator, X), get_predictions(expected, X), atol=1e-12)


def test_embedding_importances_after_conversion_are_unchanged():
    model, expected = fit_pair("RandomTreesEmbedding")
    accel.uninstall()
    assert_allclose(model.feature_importances_, expected.feature_importances_)


def test_uninstall_restores_class_attributes():
    def get_attributes():
        return [dict(vars(getattr(sklearn.ensemble, name))) for name in CLASS_NAMES]

    accel.uninstall()
    expected = get_attributes()
    accel.install()
    accel.install()
    assert accel.is_installed() and get_attributes() != expected
    accel.uninstall()
    assert not accel.is_installed() and get_attributes() == expected


def test_modified_trees_and_attributes_affect_predictions():
    regressor = fit_pair("RandomForestRegressor")[0]
    for tree in regressor.estimators_:
        tree.tree_.value[:] = 7
    assert_array_equal(regressor.predict(X), 7)
    assert regressor.fit(X, y).predict(X).max() <= 2
    classifier, isolation = fit_pair("RandomForestClassifier")[0], fit_pair("IsolationForest")[0]
    classifier.classes_, isolation.offset_ = np.array(["a", "b", "c"]), 0.0
    for convert in lambda model: model, copy.deepcopy:
        assert set(convert(classifier).predict(X)) == {"a", "b", "c"}
        assert_array_equal(convert(isolation).predict(X), -1)


class CustomForest(RandomForestRegressor):
    pass


def make_custom_tree_forest():
    forest = RandomForestRegressor()
    forest.estimator = ExtraTreeRegressor()
    return forest


@pytest.mark.parametrize(
    ("make_model", "weights", "reason"),
    [
        (CustomForest, None, "subclass"),
        (make_custom_tree_forest, None, "ExtraTreeRegressor"),
        (lambda: RandomForestRegressor(oob_score=lambda a, b: 1.0), None, "callable oob_score"),
        (lambda: RandomForestRegressor(bootstrap=False), np.r_[-0.1, np.ones(119)], "Negative"),
    ],
)
def test_unsupported_argument_falls_back_to_sklearn(make_model, weights, reason, caplog):
    def predict():
        model = make_model().set_params(n_estimators=25, random_state=0)
        return model.fit(X, y, sample_weight=weights).predict(X)

    actual = predict()
    assert "fit falls back to scikit-learn" in caplog.messages[0] and reason in caplog.messages[0]
    accel.uninstall()
    assert_array_equal(actual, predict())


def test_categorical_features_fall_back_to_sklearn(caplog):
    if "categorical_features" not in RandomForestRegressor().get_params():
        pytest.skip("requires scikit-learn 1.10")
    frame = pd.DataFrame({"a": X[:, 0], "b": pd.Categorical(y)})
    model = RandomForestRegressor(2, categorical_features="from_dtype")
    assert model.fit(frame, y).is_categorical_.tolist() == [False, True]
    assert model.fit(frame[["a"]], y).is_categorical_ is None
    assert ["falls back" in line for line in caplog.messages] == [True, False]


def test_invalid_use_raises_sklearn_errors():
    with pytest.raises(NotFittedError):
        RandomForestClassifier().feature_importances_  # noqa: B018
    model, expected = fit_pair("RandomForestClassifier")
    with pytest.raises(ValueError, match="'criterion' parameter"):
        model.set_params(criterion="gain_ratio").fit(X, y)
    assert_array_equal(model.predict(X), expected.predict(X))
    with pytest.raises(ValueError, match="Input X contains infinity"):
        model.set_params(criterion="gini").predict(X + np.inf)


def test_isolation_forest_scores_infinity_as_sklearn_does():
    model = fit_pair("IsolationForest")[0]
    assert_allclose(model.score_samples(X[:1] + np.inf), model.score_samples(X[:1] + 1e30))


@pytest.mark.parametrize("reads_trees", [False, True])
def test_warm_start_with_oob_score_is_not_optimistic(reads_trees):
    noise = np.random.default_rng(0).normal(size=len(X))
    model = RandomForestRegressor(20, oob_score=True, warm_start=True, random_state=0).fit(X, noise)
    if reads_trees:
        assert len(model.estimators_) == 20
    model.set_params(n_estimators=25).fit(X, noise)
    assert len(model.estimators_) == 25 and model.oob_score_ < 0.1


def test_warm_start_after_reading_trees_keeps_them():
    model = RandomForestRegressor(2, warm_start=True).fit(X, y)
    trees = list(model.estimators_)
    assert model.set_params(n_estimators=3).fit(X, y).estimators_[:2] == trees
    assert not hasattr(model, "estimators_samples_")


def test_embedding_follows_set_output(caplog):
    model = RandomTreesEmbedding(3, sparse_output=False).set_output(transform="pandas")
    frame = pd.DataFrame(X, index=range(5, 125))
    result = model.fit_transform(frame)
    assert list(result.columns) == list(model.get_feature_names_out())
    assert result.index.equals(frame.index)
    assert_array_equal(result, model.one_hot_encoder_.transform(model.apply(frame)))
    assert all("ran on gpuforest" in line for line in caplog.messages)


def test_joblib_workers_are_patched_only_while_installed():
    def fit_in_worker():
        return RandomForestRegressor(4, random_state=0).fit(X, y).predict(X)

    expected = fit_pair("RandomForestRegressor")[1].predict(X)
    parallel = joblib.Parallel(2)
    assert_array_equal(parallel([joblib.delayed(fit_in_worker)()])[0], expected)
    rows = np.arange(len(X))
    model = RandomForestRegressor(4, random_state=0)
    results = cross_validate(model, X, y, cv=[(rows, rows)], n_jobs=2, return_estimator=True)
    assert_allclose(results["estimator"][0].predict(X), expected)
    accel.uninstall()
    assert_array_equal(parallel([joblib.delayed(fit_in_worker)()])[0], fit_in_worker())


def run_python(*arguments):
    root = Path(gpuforest.__file__).parents[1]
    environment = os.environ | {"PYTHONPATH": str(root)}
    return subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, env=environment
    )


def test_command_runs_script_with_arguments_and_exit_status(tmp_path):
    (tmp_path / "sibling.py").write_text("from sklearn.ensemble import IsolationForest")
    (tmp_path / "script.py").write_text(
        "import sys, sibling\n"
        "sibling.IsolationForest(n_estimators=1).fit([[0], [1]])\n"
        "print(__name__, sys.argv[1:])\n"
        "sys.exit(3)"
    )
    script = tmp_path / "script.py"
    result = run_python("-m", "gpuforest.accel", "--verbose", script, "-v", "--", "a b")
    assert (result.returncode, result.stdout) == (3, "__main__ ['-v', '--', 'a b']\n")
    assert "[gpuforest.accel] IsolationForest.fit ran on gpuforest" in result.stderr


def test_ipython_extension_installs_and_uninstalls(tmp_path):
    pytest.importorskip("IPython")
    report = "import gpuforest; print(gpuforest.accel.is_installed())"
    cell = f"%load_ext gpuforest.accel\n{report}\n%unload_ext gpuforest.accel\n{report}"
    result = run_python("-m", "IPython", f"--ipython-dir={tmp_path}", "-c", cell)
    assert result.stdout.endswith("True\nFalse\n")


@pytest.mark.parametrize("name", ["RandomForestRegressor", "ExtraTreesClassifier"])
def test_shap_tree_explainer_matches_gpuforest_values(name):
    shap = pytest.importorskip("shap")
    model, expected = fit_pair(name)
    assert_allclose(shap.TreeExplainer(model).shap_values(X), expected.shap_values(X), atol=1e-9)


def test_pyod_iforest_finds_outlier_on_gpuforest(caplog):
    detector = pytest.importorskip("pyod.models.iforest").IForest(n_estimators=20, random_state=0)
    detector.fit(np.r_[X, np.full((1, 5), 9.0)])
    assert detector.decision_scores_.argmax() == len(X)
    assert all("ran on gpuforest" in line for line in caplog.messages)
    assert isinstance(detector.detector_, IsolationForest)
    assert detector.feature_importances_.sum() == pytest.approx(1)


def test_boruta_selects_informative_feature_on_gpuforest(caplog):
    forest = RandomForestClassifier(max_depth=4)
    selector = pytest.importorskip("boruta").BorutaPy(forest, 30, max_iter=12, random_state=0)
    support = selector.fit(X, y).support_
    assert support[0] and not support[2:].any()
    assert caplog.messages and all("ran on gpuforest" in line for line in caplog.messages)
