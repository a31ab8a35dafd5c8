import warnings

import numpy as np
import pandas as pd
import pytest
import sklearn.tree
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import NotFittedError

from gpuforest import (
    DecisionTreeClassifier,
    DecisionTreeRegressor,
    ExtraTreesClassifier,
    IsolationForest,
    RandomForestClassifier,
    RandomForestRegressor,
)
from tests.estimators.common import (
    ESTIMATORS,
    assert_same_forest,
    get_predictions,
    make_dataset,
    make_estimator,
)

X, y = make_dataset()


@pytest.mark.parametrize(
    "model, message",
    [
        (RandomForestClassifier(0), "n_estimators"),
        (RandomForestClassifier(n_jobs=0), "n_jobs"),
        (RandomForestClassifier(device="gpu"), "device"),
        (RandomForestClassifier(voting="loud"), "voting"),
        (RandomForestClassifier(criterion="poisson"), "criterion"),
        (RandomForestClassifier(max_features=1.5), "max_features"),
        (RandomForestClassifier(max_samples=1e9), "max_samples"),
        (RandomForestClassifier(monotonic_cst=[1, 0, 0, 0, 0]), "multiclass"),
        (RandomForestClassifier(class_weight={0: -1}), "class_weight"),
        (RandomForestClassifier(class_weight={0: 0, 1: 0, 2: 0}), "class_weight"),
        (RandomForestClassifier(class_weight={7: 2}), "class_weight"),
        (RandomForestClassifier(class_weight=[{0: 1}, {0: 1}]), "class_weight"),
        (ExtraTreesClassifier(oob_score=True), "bootstrap"),
        (ExtraTreesClassifier(max_samples=5), "bootstrap"),
        (DecisionTreeClassifier(class_weight="balanced_subsample"), "class_weight"),
        (RandomForestRegressor(monotonic_cst=[1]), "5 features"),
        (RandomForestRegressor(monotonic_cst=[2, 0, 0, 0, 0]), "-1, 0 and 1"),
        (RandomForestRegressor(monotonic_cst=[1] * 5, categorical_features=[0]), "categorical"),
        (IsolationForest(max_features=6), "max_features"),
        (IsolationForest(contamination=0.6), "contamination"),
    ],
    ids=str,
)
def test_fit_with_invalid_parameter_raises_value_error(model, message):
    with pytest.raises(ValueError, match=message):
        model.fit(np.round(X), y)


@pytest.mark.parametrize("target, message", [(y - 1, "negative"), (0 * y, "not positive")])
def test_poisson_with_invalid_targets_raises_value_error(target, message):
    with pytest.raises(ValueError, match=message):
        DecisionTreeRegressor(criterion="poisson").fit(X, target)


@pytest.mark.parametrize("setting", [None, "sqrt", "log2", 0.35, 0.001, 7])
def test_max_features_resolves_as_in_sklearn(setting):
    wide = np.random.default_rng(0).random((4, 70))
    model, sklearn_model = (
        estimator_class(max_features=setting).fit(wide, [0, 1, 0, 1])
        for estimator_class in (DecisionTreeClassifier, sklearn.tree.DecisionTreeClassifier)
    )
    assert model.max_features_ == sklearn_model.max_features_


@pytest.mark.parametrize(
    "parameters",
    [
        {"max_depth": 2},
        {"min_samples_split": 0.3},
        {"min_samples_leaf": 0.11},
        {"min_weight_fraction_leaf": 0.2},
        {"min_impurity_decrease": 0.02},
        {"max_leaf_nodes": 5},
        {"ccp_alpha": 0.02},
        {"criterion": "poisson", "max_depth": 2},
        {"criterion": "absolute_error", "max_depth": 1},
        {"monotonic_cst": [1, -1, 0, 0, 0], "max_depth": 2},
    ],
    ids=str,
)
def test_tree_with_growth_limit_matches_sklearn(parameters):
    rows, target = X[:31], np.exp(X[:31, 0] + X[:31, 1].astype(float))  # searched exactly
    model, sklearn_model = (
        estimator_class(random_state=0, **parameters).fit(rows, target)
        for estimator_class in (DecisionTreeRegressor, sklearn.tree.DecisionTreeRegressor)
    )
    assert_allclose(model.predict(rows), sklearn_model.predict(rows))
    assert (model.get_depth(), model.get_n_leaves()) == (
        sklearn_model.get_depth(),
        sklearn_model.get_n_leaves(),
    )


def test_pruning_path_alphas_each_reduce_leaf_count():
    tree = DecisionTreeRegressor(ccp_alpha=9.0, max_depth=3, random_state=0)
    alphas = tree.cost_complexity_pruning_path(X, X[:, 0]).ccp_alphas
    assert not hasattr(tree, "tree_")
    leaves = [tree.set_params(ccp_alpha=1.001 * a).fit(X, X[:, 0]).get_n_leaves() for a in alphas]
    assert leaves[0] == 8 and leaves[-1] == 1 and (np.diff(leaves) < 0).all()


def test_monotonic_classifier_constrains_the_second_class():
    model = make_estimator(RandomForestClassifier, monotonic_cst=[1, 0, 0, 0, 0]).fit(X, y > 0)
    sweep = np.zeros((50, 5))
    sweep[:, 0] = np.linspace(-3, 3, 50)
    steps = np.diff(model.predict_proba(sweep)[:, 1])
    assert steps.min() >= 0 and steps.sum() > 0.5


def test_criterion_log_loss_equals_entropy_and_gain_ratio_differs():
    entropy, log_loss, ratio = (
        make_estimator(RandomForestClassifier, criterion=name, max_features=None).fit(X, y)
        for name in ("entropy", "log_loss", "gain_ratio")
    )
    assert_same_forest(entropy, log_loss)
    assert not np.array_equal(entropy.apply(X), ratio.apply(X))


@pytest.mark.parametrize("estimator_class", ESTIMATORS)
def test_random_state_for_any_n_jobs_determines_model(estimator_class):
    parameters = {"splitter": "random"} if hasattr(estimator_class, "splitter") else {}
    models = [
        make_estimator(estimator_class, random_state=seed, n_jobs=n_jobs, **parameters).fit(X, y)
        for seed, n_jobs in [(1, 1), (1, 3), (2, 1)]
    ]
    assert_same_forest(models[0], models[1])
    assert not np.array_equal(models[0].apply(X), models[2].apply(X))


def test_verbose_fit_displays_progress_bar(capsys):
    make_estimator(RandomForestClassifier).fit(X, y)
    assert capsys.readouterr().err == ""
    make_estimator(RandomForestClassifier, verbose=1).fit(X, y)
    assert "4/4" in capsys.readouterr().err


def test_check_input_false_matches_columns_by_position():
    frame = pd.DataFrame(X, columns=list("abcde"))
    tree = make_estimator(DecisionTreeClassifier).fit(frame, y)
    with warnings.catch_warnings(action="error"):
        assert_array_equal(tree.predict(X, check_input=False), y)
        assert_array_equal(
            tree.apply(frame[list("edcba")], check_input=False), tree.apply(X[:, ::-1], False)
        )
    assert list(tree.feature_names_in_) == list("abcde")
    assert not hasattr(tree.fit(frame, y, check_input=False), "feature_names_in_")


@pytest.mark.parametrize("estimator_class", ESTIMATORS)
def test_unfitted_estimator_raises_not_fitted_error(estimator_class):
    model = estimator_class()
    for call in (lambda: get_predictions(model, X), lambda: model.device_, model.to_sklearn):
        with pytest.raises(NotFittedError):
            call()


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
@pytest.mark.parametrize("step", ["_grow_trees", "_finalize_fit"])
def test_failed_fit_leaves_estimator_unchanged(monkeypatch, error, step):
    def fail(*arguments):
        raise error

    fitted, unfitted = (
        make_estimator(RandomForestClassifier).fit(X, y),
        make_estimator(RandomForestClassifier),
    )
    monkeypatch.setattr(RandomForestClassifier, step, fail)
    for model in (fitted, unfitted):
        before = dict(vars(model))
        with pytest.raises(error):
            model.fit(X[:, :2], y > 0)
        assert vars(model).keys() == before.keys()
        assert all(vars(model)[name] is value for name, value in before.items())


def test_refit_removes_stale_attributes():
    model = RandomForestClassifier(40, oob_score=True).fit(
        pd.DataFrame(X, columns=list("abcde")), y
    )
    model.set_params(oob_score=False).fit(X, y)
    for name in ("oob_score_", "oob_decision_function_", "feature_names_in_"):
        assert not hasattr(model, name)


@pytest.mark.parametrize(
    "categorical_features, expected", [(None, [1, 0]), ("from_dtype", [1, 0]), (["code"], [1, 1])]
)
def test_is_categorical_marks_categorical_columns(categorical_features, expected):
    frame = pd.DataFrame({"kind": pd.Categorical(y), "code": y})
    model = DecisionTreeClassifier(categorical_features=categorical_features).fit(frame, y)
    assert_array_equal(model.is_categorical_, expected)
    assert DecisionTreeClassifier().fit(X, y).is_categorical_ is None
