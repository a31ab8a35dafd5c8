from functools import partial

import numpy as np
import pytest
from sklearn import metrics
from sklearn.base import clone

import gpuforest
from gpuforest import RandomForestClassifier, RandomForestRegressor
from gpuforest.estimators.inspection import compute_oob_error_curve
from gpuforest.inspection.oob_score import compute_calibration_weights

_rng = np.random.default_rng(0)
X = _rng.normal(size=(300, 3))
SIGNAL = X[:, 0] + _rng.normal(size=300)
BINARY = (SIGNAL > 0.5).astype(int)
TERNARY = np.digitize(SIGNAL, [-0.5, 0.5])
LABELS = np.array(["a", "b", "c"])
PARAMS = {"n_estimators": 30, "max_depth": 4, "random_state": 0, "device": "cpu"}


def compute_mean_score(y_true, y_score):
    return y_score.mean()


def score_with_estimator(estimator, X, y):
    return metrics.roc_auc_score(y, estimator.predict_proba(X)[:, 1])


@pytest.mark.parametrize(
    ("oob_score", "metric", "sign"),
    [
        ("roc_auc", metrics.roc_auc_score, 1),
        ("neg_log_loss", metrics.log_loss, -1),
        ("neg_brier_score", metrics.brier_score_loss, -1),
        (metrics.get_scorer("roc_auc"), metrics.roc_auc_score, 1),
        (score_with_estimator, metrics.roc_auc_score, 1),
        (metrics.roc_auc_score, metrics.roc_auc_score, 1),
        (metrics.log_loss, metrics.log_loss, 1),
        (metrics.d2_log_loss_score, metrics.d2_log_loss_score, 1),
        (metrics.brier_score_loss, metrics.brier_score_loss, 1),
        (metrics.average_precision_score, metrics.average_precision_score, 1),
        (compute_mean_score, compute_mean_score, 1),
    ],
)
def test_oob_score_with_a_probability_metric_gets_probabilities(oob_score, metric, sign):
    y = BINARY if oob_score == "neg_brier_score" else LABELS[BINARY]
    model = RandomForestClassifier(oob_score=oob_score, **PARAMS).fit(X, y)
    expected = sign * metric(BINARY, model.oob_decision_function_[:, 1])
    assert model.oob_score_ == pytest.approx(expected)


@pytest.mark.parametrize(
    "oob_score", ["roc_auc_ovr", partial(metrics.roc_auc_score, multi_class="ovr")]
)
def test_oob_score_with_three_classes_gets_all_probabilities(device, oob_score):
    model = RandomForestClassifier(oob_score=oob_score, **PARAMS | {"device": device})
    probabilities = model.fit(X, LABELS[TERNARY]).oob_decision_function_
    assert model.oob_score_ == metrics.roc_auc_score(TERNARY, probabilities, multi_class="ovr")


@pytest.mark.parametrize("oob_score", ["roc_auc", metrics.roc_auc_score])
def test_oob_score_with_two_binary_outputs_gets_positive_probabilities(oob_score):
    y = np.column_stack([BINARY, X[:, 1] > 0])
    model = RandomForestClassifier(oob_score=oob_score, **PARAMS).fit(X, y)
    assert model.oob_score_ == metrics.roc_auc_score(y, model.oob_decision_function_[:, 1])


def test_oob_score_with_a_scorer_gets_the_original_labels():
    scorer = metrics.make_scorer(metrics.recall_score, pos_label="a")
    model = RandomForestClassifier(oob_score=scorer, **PARAMS).fit(X, LABELS[BINARY])
    assert model.oob_score_ == np.mean(model.oob_decision_function_[BINARY == 0].argmax(1) == 0)


def test_oob_score_name_survives_save_and_conversion(tmp_path):
    model = RandomForestRegressor(oob_score="neg_mean_absolute_error", **PARAMS).fit(X, SIGNAL)
    assert model.oob_score_ == pytest.approx(-np.abs(model.oob_prediction_ - SIGNAL).mean())
    model.save(tmp_path / "model")
    assert gpuforest.load(tmp_path / "model").oob_score == "neg_mean_absolute_error"
    assert clone(model.to_sklearn()).fit(X, SIGNAL).oob_score_ > 0


@pytest.mark.parametrize("oob_score", ["roc_auc", "no_such_scorer"])
def test_oob_score_with_an_unusable_name_raises_value_error(oob_score):
    with pytest.raises(ValueError, match="oob_score"):
        RandomForestRegressor(oob_score=oob_score).fit(X, SIGNAL)


@pytest.mark.parametrize("oob_score", [True, "accuracy", lambda y_true, y_pred: y_true.mean()])
def test_oob_score_with_few_rows_of_a_class_keeps_class_proportions(device, oob_score):
    y = (np.arange(300) % 10 == 0).astype(int)
    model = RandomForestClassifier(oob_score=oob_score, **PARAMS | {"device": device})
    with pytest.warns(UserWarning, match="keep the class proportions"):
        model.fit(X, y, sample_weight=1 + 7 * y)
    probabilities = model.oob_decision_function_
    is_scored = ~np.isnan(probabilities[:, 0])
    assert 0 < is_scored[y == 1].sum() < 15
    recalls = [np.mean(probabilities[is_scored & (y == c)].argmax(1) == c) for c in (0, 1)]
    accuracy = np.dot(recalls, [0.9, 0.1])
    assert model.oob_score_ == pytest.approx(0.1 if callable(oob_score) else accuracy)
    assert compute_oob_error_curve(model, X, y)[-1] == pytest.approx(1 - accuracy)


def test_error_curve_with_a_class_never_out_of_bag_is_nan():
    y = np.arange(300) < 3
    model = RandomForestClassifier(class_weight="balanced", **PARAMS).fit(X, y)
    with pytest.warns(UserWarning, match=r"classes \[True\]"):
        assert np.isnan(compute_oob_error_curve(model, X, y)).all()


def test_calibration_weights_with_two_outputs_restore_both_class_totals():
    y = np.column_stack([TERNARY, X[:, 1] > 0])
    is_scored = (np.arange(300) % 5 == 0) | ((TERNARY == 0) & (X[:, 1] > 0))
    weights = compute_calibration_weights(y, is_scored)
    for column in y.T:
        assert np.bincount(column[is_scored], weights) == pytest.approx(np.bincount(column))


def test_oob_score_ignores_rows_of_zero_sample_weight():
    weights = np.arange(300) % 3 > 0
    model = RandomForestRegressor(oob_score=True, max_samples=200, **PARAMS)
    expected = model.fit(X[weights], SIGNAL[weights]).oob_score_
    assert model.fit(X, np.where(weights, SIGNAL, 1e6), weights).oob_score_ == expected


def test_oob_score_counts_a_class_of_zero_class_weight():
    model = RandomForestClassifier(oob_score=True, class_weight={0: 1, 1: 0}, **PARAMS)
    assert model.fit(X, BINARY).oob_score_ == pytest.approx(np.mean(BINARY == 0))


def test_oob_score_without_high_weight_regression_rows_is_nan():
    model = RandomForestRegressor(oob_score=True, **PARAMS)
    with pytest.warns(UserWarning, match="most of the sample_weight"):
        model.fit(X, SIGNAL, np.where(SIGNAL > 2, 100, 1))
    assert np.isnan(model.oob_score_)
