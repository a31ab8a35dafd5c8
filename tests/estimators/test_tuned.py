import io
import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from sklearn.base import clone, is_classifier
from sklearn.datasets import load_digits, make_classification, make_friedman1
from sklearn.inspection import permutation_importance
from sklearn.metrics import accuracy_score, log_loss, make_scorer, root_mean_squared_error

import gpuforest
from gpuforest import (
    RandomForestClassifier,
    RandomForestRegressor,
    TunedForestClassifier,
    TunedForestRegressor,
)
from gpuforest._runtime.arrays import to_host
from gpuforest.backends import Backend
from gpuforest.estimators.inspection import compute_oob_error_curve
from tests.estimators.common import (
    TUNED_FORESTS,
    assert_same_forest,
    get_predictions,
    make_dataset,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

X, y = make_friedman1(300, n_features=5, noise=0.1, random_state=0)
X_NEW = make_friedman1(200, n_features=5, random_state=1)[0]
LABELS = np.array(["low", "mid", "top"])[np.digitize(y, [12, 17])]


def get_targets(estimator_class):
    return LABELS if estimator_class is TunedForestClassifier else y


@pytest.fixture(scope="module", params=TUNED_FORESTS)
def model(request):
    return request.param(60, random_state=0, device="cpu").fit(X, get_targets(request.param))


def get_comparable_attributes(model):
    return {name: value for name, value in vars(model).items() if name.endswith("_")}


def test_classifier_on_digits_beats_default_forest():
    X, y = load_digits(return_X_y=True)
    losses = [
        log_loss(y[1::2], cls(random_state=0).fit(X[::2], y[::2]).predict_proba(X[1::2]))
        for cls in (TunedForestClassifier, RandomForestClassifier)
    ]
    assert losses[0] < 0.5 * losses[1]


def test_classifier_with_noisy_labels_selects_large_leaves():
    X, y = make_classification(3000, 4, n_redundant=0, flip_y=0.6, random_state=0)
    results = TunedForestClassifier(random_state=0).fit(X, y).search_results_
    assert results["min_samples_split"][results["weight"] > 0].min() >= 30


def test_regressor_on_smooth_target_adds_residual_trees_and_beats_default_forest():
    X, y = make_friedman1(2000, noise=0.5, random_state=0)
    tuned, default = (
        cls(random_state=0).fit(X[:1000], y[:1000])
        for cls in (TunedForestRegressor, RandomForestRegressor)
    )
    errors = [root_mean_squared_error(y[1000:], fit.predict(X[1000:])) for fit in (tuned, default)]
    assert (tuned.n_residual_trees_, len(tuned)) == (100, 200)
    assert errors[0] < 0.8 * errors[1]
    assert tuned.oob_score_ == pytest.approx(tuned.score(X[1000:], y[1000:]), abs=0.03)


def test_regressor_on_noise_has_no_residual_trees_and_predicts_mean():
    random = np.random.default_rng(0)
    X, y = random.normal(size=(1000, 5)), random.normal(size=1000)
    model = TunedForestRegressor(random_state=0).fit(X, y)
    assert (model.n_residual_trees_, len(model)) == (0, 200)
    assert model.predict(X_NEW).std() < 0.08
    assert model.oob_score_ < 0.01


@pytest.mark.parametrize("seed", range(3))
def test_regressor_on_noiseless_single_feature_matches_default_forest(seed):
    X = np.random.default_rng(seed).uniform(size=(3000, 2))
    errors = [
        root_mean_squared_error(
            X[1500:, 0], cls(random_state=0).fit(X[:1500], X[:1500, 0]).predict(X[1500:])
        )
        for cls in (TunedForestRegressor, RandomForestRegressor)
    ]
    assert errors[0] < 1.05 * errors[1]


def test_search_results_list_each_setting_with_score_and_weight(model):
    results = pd.DataFrame(model.search_results_)
    assert not results.duplicated(["splitter", "max_features", "min_samples_split"]).any()
    assert set(results["splitter"]) == {"best", "random"}
    assert results["score"].between(-1, 1).all()
    assert results["n_search_trees"].nunique() == 2
    selected = results[results["weight"] > 0]
    assert (selected["n_search_trees"] == results["n_search_trees"].max()).all()
    tree_counts = selected["weight"] * (60 - getattr(model, "n_residual_trees_", 0))
    assert_allclose(tree_counts, tree_counts.round())
    assert results["weight"].sum() == pytest.approx(1)


def test_estimators_samples_match_rows_of_each_tree(model):
    for tree, rows in zip(model.estimators_, model.estimators_samples_, strict=True):
        assert tree.tree_.n_node_samples[0] == len(np.unique(rows))
        leaf_weights = np.bincount(tree.apply(X[rows]), minlength=tree.tree_.node_count)
        is_leaf = tree.tree_.children_left < 0
        assert_array_equal(leaf_weights[is_leaf], tree.tree_.weighted_n_node_samples[is_leaf])


@pytest.mark.parametrize("estimator_class", TUNED_FORESTS)
def test_fit_on_gpu_matches_cpu_bits(cuda, estimator_class):
    frame = pd.DataFrame(X[:150, [0, 1, 3]], columns=list("abc"))
    frame["d"] = pd.Categorical((X[:150, 4] * 4).astype(int))
    weights = np.where(np.arange(150) % 9, 1.0 + np.arange(150) % 2, 0.0)
    on_cpu, on_gpu = (
        estimator_class(32, search_effort=0.1, random_state=0, device=device).fit(
            frame, get_targets(estimator_class)[:150], weights
        )
        for device in ("cpu", "cuda")
    )
    assert on_gpu.device_ == "cuda:0"
    assert getattr(on_gpu, "n_residual_trees_", 16) == 16
    assert_same_forest(on_cpu, on_gpu)
    assert_equal(get_comparable_attributes(on_gpu), get_comparable_attributes(on_cpu))
    assert_array_equal(to_host(get_predictions(on_gpu, frame)), get_predictions(on_cpu, frame))


@pytest.mark.parametrize("estimator_class", TUNED_FORESTS)
def test_fit_encodes_once_per_threshold_rule(estimator_class, monkeypatch):
    rules, encode = [], Backend.encode

    def record_rule(backend, dataset, config):
        rules.append(config.random_thresholds)
        return encode(backend, dataset, config)

    monkeypatch.setattr(Backend, "encode", record_rule)
    estimator_class(20, random_state=0).fit(X, get_targets(estimator_class))
    assert rules == [False, True]


def test_fit_on_sparse_input_matches_dense(model):
    sparse = clone(model).fit(scipy.sparse.csr_array(X), get_targets(type(model)))
    assert_array_equal(get_predictions(sparse, X_NEW), get_predictions(model, X_NEW))


def test_fit_ignores_targets_of_zero_weight_rows(model):
    targets, weights = get_targets(type(model)), np.arange(300) % 3 > 0
    first, second = (
        clone(model).fit(X, np.where(weights, targets, other), weights)
        for other in (targets, targets[::-1])
    )
    assert_array_equal(get_predictions(first, X_NEW), get_predictions(second, X_NEW))
    assert first.oob_score_ == second.oob_score_


def test_classifier_with_class_never_out_of_bag_skips_calibration():
    labels = np.arange(300) < 3
    model = TunedForestClassifier(random_state=0).fit(X, labels, np.where(labels, 99, 1))
    assert model.calibration_exponents_ == [1]
    assert np.isnan(model.oob_score_)
    assert not np.isnan(model.search_results_["score"]).any()


@pytest.mark.parametrize("scale", [2.0**-300, 2.0**300])
def test_regressor_with_scaled_targets_scales_predictions(scale):
    baseline, scaled = (TunedForestRegressor(40, random_state=0).fit(X, y * s) for s in (1, scale))
    assert_allclose(scaled.predict(X_NEW) / scale, baseline.predict(X_NEW), rtol=1e-9)
    assert scaled.oob_score_ == pytest.approx(baseline.oob_score_)


@pytest.mark.parametrize("row_count", [1, 2, 50])
@pytest.mark.parametrize("estimator_class", TUNED_FORESTS)
def test_fit_on_constant_target_predicts_it(estimator_class, row_count):
    model = estimator_class(random_state=0).fit(X[:row_count], np.full(row_count, 7))
    assert_array_equal(model.predict(X_NEW), 7)


def test_predict_proba_applies_documented_formula_to_shap_sum():
    model = TunedForestClassifier(40, random_state=0).fit(X, LABELS)
    fractions = model.shap_values(X_NEW).sum(axis=1) + model.expected_value_
    terms = (fractions + model.calibration_offsets_) ** model.calibration_exponents_
    probabilities = model.predict_proba(X_NEW)
    assert_allclose(probabilities, terms / terms.sum(axis=1, keepdims=True), atol=1e-9)
    assert_allclose(model.predict_log_proba(X_NEW), np.log(probabilities), atol=1e-12)
    assert_array_equal(model.classes_[probabilities.argmax(axis=1)], model.predict(X_NEW))


def test_regressor_shap_values_sum_to_prediction():
    model = TunedForestRegressor(40, random_state=0).fit(X, np.column_stack([y, X[:, 0]]))
    assert model.n_residual_trees_ == 20
    assert_allclose(
        model.shap_values(X_NEW).sum(axis=1) + model.expected_value_,
        model.predict(X_NEW),
        atol=1e-9,
    )


def test_permutation_importance_scores_calibrated_predictions(model):
    scoring = "neg_log_loss" if is_classifier(model) else "r2"
    actual, expected = (
        function(model, X, get_targets(type(model)), scoring=scoring, n_repeats=1, random_state=0)
        for function in (gpuforest.permutation_importance, permutation_importance)
    )
    assert_allclose(actual.importances, expected.importances, atol=1e-12)


def test_save_and_pickle_preserve_predictions_and_attributes(model):
    model.save(file := io.BytesIO())
    file.seek(0)
    for loaded in gpuforest.load(file), pickle.loads(pickle.dumps(model)):
        assert_array_equal(get_predictions(loaded, X_NEW), get_predictions(model, X_NEW))
        assert_equal(get_comparable_attributes(loaded), get_comparable_attributes(model))


def test_save_with_callable_scoring_warns_and_stores_none(tmp_path):
    model = TunedForestClassifier(8, scoring=make_scorer(accuracy_score), search_effort=0.1)
    with pytest.warns(UserWarning, match="scoring callable is code"):
        model.fit(X, LABELS).save(tmp_path / "model")
    assert gpuforest.load(tmp_path / "model").scoring is None


def test_scoring_determines_selected_settings():
    def select_min_samples_split(greater_is_better):
        scorer = make_scorer(root_mean_squared_error, greater_is_better=greater_is_better)
        model = TunedForestRegressor(20, scoring=scorer, search_effort=0.5, random_state=0)
        results = model.fit(X, y).search_results_
        assert (results["score"] > 0).all() == greater_is_better
        return results["min_samples_split"][results["weight"] > 0]

    assert select_min_samples_split(False).max() <= 5
    assert select_min_samples_split(True).min() == 200


@pytest.mark.parametrize("scoring", ["roc_auc", "neg_log_loss", "balanced_accuracy"])
def test_classifier_with_scorer_name_reports_that_score(scoring):
    labels = np.where(y > 15, "yes", "no")
    model = TunedForestClassifier(20, scoring=scoring, search_effort=0.5, random_state=0)
    best_score = model.fit(X, labels, 1 + np.arange(300) % 2).search_results_["score"].max()
    assert -0.45 < best_score < -0.1 if scoring == "neg_log_loss" else 0.8 < best_score <= 1


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (TunedForestRegressor(scoring="roc_auc"), "scoring='roc_auc' needs class probabilities"),
        (TunedForestClassifier(scoring=accuracy_score), "make_scorer"),
        (TunedForestClassifier(search_effort=0), "search_effort"),
    ],
)
def test_fit_with_invalid_parameter_raises_value_error(estimator, message):
    with pytest.raises(ValueError, match=message):
        estimator.fit(*make_dataset())


def test_search_effort_multiplies_search_trees(model):
    doubled = clone(model).set_params(search_effort=2).fit(X, get_targets(type(model)))
    counts = [fit.search_results_["n_search_trees"].max() for fit in (model, doubled)]
    assert counts[1] == 2 * counts[0]


@pytest.mark.parametrize("step", [1, -1], ids=["signal", "noise"])
def test_verbose_fit_displays_complete_progress_bar(model, step, capsys):
    clone(model).set_params(verbose=1).fit(X, get_targets(type(model))[::step])
    assert "100%" in capsys.readouterr().err.split("\r")[-1]


def test_operations_on_subset_of_trees_raise_value_error(model):
    with pytest.raises(ValueError, match="read-only"):
        model.estimators_ = model.estimators_[:5]
    with pytest.raises(ValueError, match="ordered by setting"):
        compute_oob_error_curve(model, X, get_targets(type(model)))


def test_to_sklearn_preserves_predictions(model):
    converted = pickle.loads(pickle.dumps(model.to_sklearn()))
    assert type(converted).__module__.startswith("sklearn.")
    assert_allclose(get_predictions(converted, X_NEW), get_predictions(model, X_NEW), atol=1e-6)


def test_to_sklearn_with_categories_preserves_predictions(model):
    pytest.importorskip("sklearn", minversion="1.10")
    frame = pd.DataFrame({"a": X[:, 0], "b": np.array(list("pqrs"))[(X[:, 3] * 4).astype(int)]})
    fitted = clone(model).fit(frame, get_targets(type(model)))
    assert_allclose(
        get_predictions(fitted.to_sklearn(), frame), get_predictions(fitted, frame), atol=1e-6
    )


def test_to_sklearn_for_tied_classes_predicts_first():
    frame = pd.DataFrame(X, columns=list("abcde"))
    new_frame = pd.DataFrame(X_NEW, columns=frame.columns)
    tie_count = 0
    for seed in range(8):
        model = TunedForestClassifier(6, random_state=seed).fit(frame, y > 15)
        tie_count += np.count_nonzero(model.predict_proba(new_frame) == 0.5)
        assert_array_equal(model.to_sklearn().predict(new_frame), model.predict(new_frame))
    assert tie_count > 0


def test_to_sklearn_for_multi_output_classifier_raises_value_error():
    model = TunedForestClassifier(8).fit(X, np.column_stack([y > 12, y > 17]))
    with pytest.raises(ValueError, match="one output"):
        model.to_sklearn()
