import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn.ensemble
import sklearn.tree
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone, is_classifier
from sklearn.exceptions import DataConversionWarning, NotFittedError

import gpuforest
from gpuforest.model.thresholds import align_to_float32

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.DataConversionWarning")

TREES = ["DecisionTreeClassifier", "DecisionTreeRegressor"]
FORESTS = [
    "RandomForestClassifier",
    "RandomForestRegressor",
    "ExtraTreesClassifier",
    "ExtraTreesRegressor",
]
ESTIMATOR_NAMES = [*TREES, *FORESTS, "IsolationForest", "RandomTreesEmbedding"]


def make_rows(seed, n_rows=200, missing=True):
    """Return rows rounded to one decimal, so that many values lie on thresholds."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, 4)).round(1)
    return np.where(rng.random(X.shape) < 0.1 * missing, np.nan, X)


def fit_model(library, name, X, n_outputs=1, **parameters):
    if library is not gpuforest:
        library = sklearn.tree if hasattr(sklearn.tree, name) else sklearn.ensemble
    model = getattr(library, name)(random_state=0, **parameters)
    if hasattr(model, "n_estimators") and "n_estimators" not in parameters:
        model.n_estimators = 6
    values = np.asarray(X, float)
    y = np.abs(
        np.nan_to_num(values[:, :n_outputs])
        + np.isnan(values[:, 2:3])
        + np.arange(len(X))[:, None] % 2
    )
    if is_classifier(model):
        y = np.array(["ant", "bee", "cat"])[np.minimum(y, 2 - np.arange(n_outputs)).astype(int)]
    return model.fit(X, y[:, 0] if n_outputs == 1 else y)


def assert_same_outputs(first, second, X):
    if hasattr(first, "transform"):
        assert_array_equal(first.transform(X).toarray(), second.transform(X).toarray())
        assert_array_equal(first.get_feature_names_out(), second.get_feature_names_out())
        return
    assert_array_equal(first.predict(X), second.predict(X))
    if hasattr(first, "score_samples"):
        assert_allclose(first.score_samples(X), second.score_samples(X), rtol=1e-13)
        assert_allclose(first.decision_function(X), second.decision_function(X), atol=1e-11)
        return
    assert_allclose(first.feature_importances_, second.feature_importances_, atol=1e-9)
    if is_classifier(first):
        probabilities = [model.predict_proba(X) for model in (first, second)]
        assert_array_equal(*(np.hstack(s) if isinstance(s, list) else s for s in probabilities))


@pytest.mark.parametrize("name", ESTIMATOR_NAMES)
@pytest.mark.parametrize("missing_in_fit", [False, True])
def test_default_model_round_trip_preserves_outputs(name, missing_in_fit):
    model = fit_model(gpuforest, name, make_rows(0, missing=missing_in_fit))
    converted = pickle.loads(pickle.dumps(model.to_sklearn()))
    assert type(converted).__name__ == name
    assert type(converted).__module__.startswith("sklearn.")
    X = np.vstack([make_rows(1), make_rows(1) + 0.05, make_rows(1).astype(np.float32)])
    assert_same_outputs(model, converted, X)
    assert_same_outputs(model, gpuforest.from_sklearn(converted), X)
    if name != "IsolationForest":
        assert_array_equal(model.apply(X), converted.apply(X))


@pytest.mark.parametrize("name", [*ESTIMATOR_NAMES, "ExtraTreeClassifier", "ExtraTreeRegressor"])
def test_from_sklearn_preserves_outputs_on_float32_and_float64(name):
    model = fit_model(sklearn, name, make_rows(0))
    converted = gpuforest.from_sklearn(model)
    assert type(converted).__module__.startswith("gpuforest.")
    for X in (make_rows(1), make_rows(1).astype(np.float32), make_rows(1) + 0.05):
        assert_same_outputs(model, converted, X)


def test_from_sklearn_model_predicts_on_either_device(device):
    model = fit_model(sklearn, "RandomForestClassifier", make_rows(0))
    converted = gpuforest.from_sklearn(model).set_params(device=device)
    assert_same_outputs(model, converted, make_rows(1, 40))
    assert converted.device_.startswith(device)


@pytest.mark.parametrize("library", [gpuforest, sklearn])
@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("RandomForestClassifier", {"n_outputs": 2, "max_depth": 4}),
        ("RandomForestClassifier", {"criterion": "log_loss", "class_weight": "balanced"}),
        ("RandomForestRegressor", {"n_outputs": 2, "max_leaf_nodes": 9}),
        ("RandomForestRegressor", {"criterion": "absolute_error", "max_depth": 3}),
        ("RandomForestRegressor", {"monotonic_cst": [1, 0, 0, -1]}),
        ("ExtraTreesRegressor", {"criterion": "poisson", "min_samples_leaf": 5}),
        ("DecisionTreeClassifier", {"n_outputs": 2, "ccp_alpha": 0.01}),
        ("DecisionTreeRegressor", {"min_samples_split": 999}),
        ("IsolationForest", {"max_features": 0.5, "contamination": 0.1}),
        ("IsolationForest", {"max_samples": 3, "bootstrap": True}),
        ("IsolationForest", {"max_samples": 1}),
    ],
)
def test_conversion_with_custom_parameters_preserves_outputs(library, name, parameters):
    model = fit_model(library, name, make_rows(0, missing=False), **parameters)
    converted = model.to_sklearn() if library is gpuforest else gpuforest.from_sklearn(model)
    assert_same_outputs(model, converted, make_rows(1, missing=False).astype(np.float32))
    for key in parameters.keys() - {"n_outputs", "criterion"}:
        assert getattr(converted, key) == parameters[key]


@pytest.mark.parametrize("n_outputs", [1, 2])
@pytest.mark.parametrize("parameters", [{"voting": "hard"}, {"criterion": "gain_ratio"}])
def test_to_sklearn_with_gpuforest_only_options_preserves_outputs(parameters, n_outputs):
    model = fit_model(
        gpuforest, "RandomForestClassifier", make_rows(0), n_outputs, max_depth=3, **parameters
    )
    assert_same_outputs(model, model.to_sklearn(), make_rows(1).astype(np.float32))


def test_conversion_preserves_names_and_oob_score_and_refits():
    X = pd.DataFrame(make_rows(0).astype(np.float32), columns=list("abcd"))
    model = fit_model(gpuforest, "RandomForestClassifier", X, oob_score=True, n_estimators=30)
    exported = model.to_sklearn()
    for converted in (exported, gpuforest.from_sklearn(exported)):
        assert_same_outputs(model, converted, X)
        assert converted.feature_names_in_.tolist() == list("abcd")
        assert converted.oob_score_ == model.oob_score_
        assert not hasattr(converted, "estimators_samples_")
        assert clone(converted).fit(X, model.predict(X)).score(X, model.predict(X)) > 0.9
    assert exported.estimators_[0].predict_proba(X.to_numpy()).shape == (200, 3)


@pytest.mark.parametrize("library", [gpuforest, sklearn])
def test_conversion_keeps_scores_at_offset_as_inliers(library):
    X = np.repeat([[0.0], [1.0]], [900, 100], axis=0)
    forest = getattr(library, "ensemble", library).IsolationForest
    for contamination in (0.05, 0.2):
        model = forest(n_estimators=30, contamination=contamination, random_state=0).fit(X)
        converted = model.to_sklearn() if library is gpuforest else gpuforest.from_sklearn(model)
        assert_same_outputs(model, converted, X)


def test_to_sklearn_keeps_identical_rows_as_inliers():
    X = np.ones((77, 2))
    converted = gpuforest.IsolationForest(random_state=0).fit(X).to_sklearn()
    assert_allclose(converted.score_samples(X), -0.5, rtol=1e-13)
    assert (converted.predict(X) == 1).all()


def test_conversion_with_feature_subsets_finds_last_column_outlier():
    X = np.random.default_rng(0).normal(size=(200, 4)).astype(np.float32)
    X[7] = [0, 0, 0, 50]
    model = gpuforest.IsolationForest(max_features=0.5, random_state=0).fit(X)
    sklearn_model = sklearn.ensemble.IsolationForest(max_features=0.5, random_state=0).fit(X)
    for converted in (model.to_sklearn(), gpuforest.from_sklearn(sklearn_model)):
        assert converted.score_samples(X).argmin() == 7


def test_align_to_float32_returns_largest_float64_that_rounds_left():
    rng = np.random.default_rng(0)
    thresholds = rng.normal(size=999) * 10.0 ** rng.integers(-46, 37, 999)
    thresholds = np.concatenate([thresholds, thresholds.astype(np.float32), [0.0, 1.0, -2.0]])
    aligned = align_to_float32(thresholds)
    assert (aligned.astype(np.float32) <= thresholds).all()
    assert (np.nextafter(aligned, np.inf).astype(np.float32) > thresholds).all()
    assert np.isfinite(align_to_float32(np.array([np.inf, -np.inf, np.nan, 3.5e38]))).all()


def test_to_sklearn_with_sub_float32_thresholds_raises_or_warns():
    X = pd.DataFrame({"seconds": 1.7e9 + np.arange(1000.0)})
    tree = gpuforest.DecisionTreeClassifier()
    with pytest.raises(ValueError, match=r"float32.*'seconds'"):
        tree.fit(X, np.arange(1000) // 10 % 2).to_sklearn()
    with pytest.warns(DataConversionWarning, match="'seconds'"):
        tree.fit(X, np.arange(1000) > 500).to_sklearn()
    X = np.concatenate([[1 + 1e-12, 1 + 2e-12, 1 + 3e-12], np.arange(2.0, 500)])[:, None]
    with pytest.warns(DataConversionWarning, match=r"\[0\]"):
        tree.fit(X, np.arange(len(X)) == 1).to_sklearn()


def test_to_sklearn_with_dates_raises_value_error():
    X = pd.DataFrame({"size": np.arange(10.0), "odd": pd.date_range("2020-01-01", periods=10)})
    with pytest.raises(ValueError, match="'odd': it contains dates"):
        gpuforest.DecisionTreeClassifier().fit(X, [0, 1] * 5).to_sklearn()


def test_from_sklearn_embedding_with_reordered_leaves_raises_value_error():
    with pytest.raises(ValueError, match="order of columns"):
        gpuforest.from_sklearn(
            fit_model(sklearn, "RandomTreesEmbedding", make_rows(0), max_leaf_nodes=9)
        )


def test_from_sklearn_unsupported_or_unfitted_estimator_raises():
    with pytest.raises(ValueError, match="GradientBoostingRegressor"):
        gpuforest.from_sklearn(sklearn.ensemble.GradientBoostingRegressor())
    with pytest.raises(NotFittedError):
        gpuforest.from_sklearn(sklearn.ensemble.RandomForestRegressor())


@pytest.mark.parametrize("name", [*TREES, *FORESTS])
def test_shap_on_converted_model_sums_to_prediction(name):
    shap = pytest.importorskip("shap")
    model, X = fit_model(gpuforest, name, make_rows(0)), make_rows(1, 20).astype(np.float32)
    explainer = shap.TreeExplainer(model.to_sklearn())
    total = explainer.shap_values(X).sum(axis=1) + explainer.expected_value
    predict = model.predict_proba if is_classifier(model) else model.predict
    assert_allclose(total, predict(X), atol=1e-9)


@pytest.mark.parametrize("name", FORESTS)
def test_treelite_on_converted_model_matches_prediction(name):
    treelite = pytest.importorskip("treelite")
    model, X = fit_model(gpuforest, name, make_rows(0)), make_rows(1).astype(np.float32)
    predicted = treelite.gtil.predict(treelite.sklearn.import_model(model.to_sklearn()), X)
    predict = model.predict_proba if is_classifier(model) else model.predict
    assert_allclose(predicted.squeeze(), predict(X), atol=1e-6)


def test_shap_and_treelite_on_isolation_forest_match_approximately():
    shap, treelite = pytest.importorskip("shap"), pytest.importorskip("treelite")
    model = fit_model(gpuforest, "IsolationForest", make_rows(0), n_estimators=30)
    converted, X = model.to_sklearn(), make_rows(1, 20).astype(np.float32)
    explainer = shap.TreeExplainer(converted)
    total = explainer.shap_values(X).sum(axis=1) + explainer.expected_value
    max_average_path_error = 0.46  # at n = 3
    assert_allclose(total, model.path_length(X), atol=max_average_path_error)
    scores = treelite.gtil.predict(treelite.sklearn.import_model(converted), X).squeeze()
    assert_allclose(scores, model.anomaly_score(X), atol=0.01)


def test_plot_tree_draws_every_node():
    figure = pytest.importorskip("matplotlib.figure").Figure()
    pytest.importorskip("matplotlib.backends.backend_agg").FigureCanvasAgg(figure)
    tree = fit_model(gpuforest, "RandomForestClassifier", make_rows(0), max_depth=2).to_sklearn()[0]
    annotations = sklearn.tree.plot_tree(tree, filled=True, ax=figure.add_subplot())
    assert sum("samples" in box.get_text() for box in annotations) == tree.tree_.node_count
