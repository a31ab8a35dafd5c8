import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import make_blobs
from sklearn.metrics import balanced_accuracy_score, r2_score
from sklearn.model_selection import cross_val_score
from sklearn.utils.class_weight import compute_sample_weight

from gpuforest import (
    DecisionTreeClassifier,
    ExtraTreesClassifier,
    IsolationForest,
    RandomForestClassifier,
    RandomForestRegressor,
)
from tests.estimators.common import (
    FORESTS,
    assert_same_forest,
    get_predictions,
    make_dataset,
    make_estimator,
)

X, y = make_dataset()
names = np.array(["low", "mid", "top"])


@pytest.mark.parametrize(
    "model, reference",
    [
        (DecisionTreeClassifier(random_state=0), 0.979),
        (RandomForestClassifier(10, random_state=0), 0.9996),
        (ExtraTreesClassifier(10, random_state=0), 0.9999),
    ],
)
def test_classifier_on_100_blobs_reaches_reference_accuracy(model, reference):
    rows, labels = make_blobs(10_000, 10, centers=100, random_state=0)
    assert cross_val_score(model, rows, labels, cv=3).mean() >= reference - 0.005


def test_estimators_averaged_equal_forest():
    model = make_estimator(RandomForestClassifier, max_depth=3).fit(X, names[y])
    trees = model.estimators_
    assert len(model) == len(trees) == len(list(model)) == 4 and len(trees[1:]) == 3
    assert_allclose(np.mean([tree.predict_proba(X) for tree in trees], 0), model.predict_proba(X))
    assert_array_equal(np.stack([tree.apply(X) for tree in trees], 1), model.apply(X))
    assert_allclose(np.mean([t.feature_importances_ for t in trees], 0), model.feature_importances_)
    assert set(model[-1].predict(X)) == set(names) and model[-1].get_depth() == 3
    paths, starts = model.decision_path(X)
    assert (paths[:, starts[2] : starts[3]] != trees[2].decision_path(X)).nnz == 0
    with pytest.raises(IndexError):
        trees[4]


@pytest.mark.parametrize("n_outputs", [1, 2])
def test_predict_proba_with_hard_voting_returns_vote_fractions(device, n_outputs):
    target = y if n_outputs == 1 else np.c_[y, X[:, 2] > 0]
    model = make_estimator(RandomForestClassifier, max_depth=2, voting="hard", device=device).fit(
        X, target
    )
    votes = np.stack([tree.predict(X) for tree in model]).reshape(4, len(X), n_outputs)
    fractions = model.predict_proba(X) if n_outputs > 1 else [model.predict_proba(X)]
    for column, actual in enumerate(fractions):
        expected = (votes[:, :, column, None] == np.arange(actual.shape[1])).mean(axis=0)
        assert_array_equal(actual, expected)
        assert_array_equal(model.predict(X).reshape(len(X), -1)[:, column], expected.argmax(axis=1))
    soft = model.set_params(voting="soft").predict_proba(X)
    assert not np.array_equal(soft[0] if n_outputs > 1 else soft, fractions[0])


@pytest.mark.parametrize("voting", ["soft", "hard"])
def test_predict_with_tie_returns_first_class(device, voting):
    model = make_estimator(ExtraTreesClassifier, voting=voting, device=device)
    assert model.fit(np.zeros((4, 1)), ["b", "a", "a", "b"]).predict([[0.0]]) == ["a"]


def test_predict_with_mixed_label_types_preserves_each_type():
    target = pd.DataFrame({"name": names[y], "number": 10 * y})
    model = make_estimator(ExtraTreesClassifier).fit(X, target)
    assert model.predict(X).tolist() == target.to_numpy().tolist()
    assert model.n_classes_ == [3, 3] and model.score(X, target) == 1.0


@pytest.mark.parametrize("dtype", [object, "Int64", "category", "str"])
def test_score_with_pandas_label_dtype_accepts_it(dtype):
    target = pd.Series(y).astype(dtype)
    assert DecisionTreeClassifier().fit(X, target).score(X, target) == 1.0


def compute_oob_reference(model, method):
    is_out_of_bag = np.array(
        [~np.isin(np.arange(len(X)), rows) for rows in model.estimators_samples_]
    )
    results = np.array([getattr(tree, method)(X).reshape(len(X), -1) for tree in model])
    return (results * is_out_of_bag[:, :, None]).sum(axis=0) / is_out_of_bag.sum(axis=0)[:, None]


@pytest.mark.parametrize("weights", [None, 1 + y / 2])
def test_oob_decision_function_matches_reference(weights):
    model = RandomForestClassifier(50, max_depth=3, oob_score=True, random_state=0)
    expected = compute_oob_reference(model.fit(X, names[y], weights), "predict_proba")
    assert_allclose(model.oob_decision_function_, expected)
    assert model.oob_score_ == np.mean(expected.argmax(axis=1) == y)
    model.set_params(oob_score=balanced_accuracy_score).fit(X, names[y], weights)
    assert model.oob_score_ == balanced_accuracy_score(y, expected.argmax(axis=1))


@pytest.mark.parametrize("target", [X[:, 0], X[:, :2]])
def test_oob_prediction_matches_reference(target):
    model = RandomForestRegressor(30, oob_score=True, max_samples=0.5, random_state=0).fit(
        X, target
    )
    expected = compute_oob_reference(model, "predict").reshape(target.shape)
    assert {len(rows) for rows in model.estimators_samples_} == {60}
    assert_allclose(model.oob_prediction_, expected)
    assert model.oob_score_ == pytest.approx(r2_score(target, expected))


def test_oob_decision_function_with_multiple_outputs_has_output_axis():
    model = RandomForestClassifier(40, oob_score=True, random_state=0).fit(X, np.c_[y, y > 0])
    assert model.oob_decision_function_.shape == (len(X), 3, 2)
    assert_allclose(model.oob_decision_function_.sum(axis=1), 1)
    assert 0.5 < model.oob_score_ < 0.9


def test_oob_score_with_a_class_never_out_of_bag_is_nan(device):
    rows, _ = make_dataset(2000)
    labels = np.where(rows[:, 0] >= np.sort(rows[:, 0])[-20], "rare", "common")
    model = RandomForestClassifier(
        20, class_weight="balanced", oob_score=True, random_state=0, device=device
    )
    with pytest.warns(UserWarning, match=r"20 of 2000 rows.*\['rare'\].*balanced_subsample"):
        model.fit(rows, labels)
    assert_array_equal(np.isnan(model.oob_decision_function_).all(axis=1), labels == "rare")
    assert np.isnan(model.oob_score_)


@pytest.mark.parametrize("estimator_class", [DecisionTreeClassifier, RandomForestClassifier])
def test_class_weight_with_sample_weight_multiplies_it(estimator_class):
    weights = 1.0 + np.arange(len(X)) % 3
    by_class = make_estimator(estimator_class, class_weight={"low": 4, "top": 0.5}).fit(
        X, names[y], weights
    )
    assert_same_forest(
        by_class, make_estimator(estimator_class).fit(X, y, weights * np.array([4, 1, 0.5])[y])
    )
    balanced = make_estimator(estimator_class, class_weight="balanced").fit(X, y)
    assert_same_forest(
        balanced, make_estimator(estimator_class).fit(X, y, compute_sample_weight("balanced", y))
    )


@pytest.mark.parametrize("estimator_class", [RandomForestClassifier, ExtraTreesClassifier])
def test_balanced_subsample_balances_every_root(estimator_class):
    model = make_estimator(estimator_class, class_weight="balanced_subsample").fit(X, y > 0)
    for tree in model:
        assert_allclose(tree.tree_.value[0, 0], 0.5, rtol=1e-6)


def test_balanced_class_weight_with_zero_weight_class_ignores_it():
    model = make_estimator(ExtraTreesClassifier, class_weight="balanced").fit(
        X, y, (y > 0) * (1.0 + y)
    )
    assert_allclose(model[0].tree_.value[0, 0], [0, 0.5, 0.5], rtol=1e-6)


@pytest.mark.parametrize("estimator_class", FORESTS)
@pytest.mark.parametrize("seed", [lambda: 3, lambda: np.random.RandomState(3)])
def test_warm_start_equals_one_larger_fit(estimator_class, seed):
    frame = pd.DataFrame({"x": X[:, 0], "z": X[:, 1], "kind": names[np.arange(len(X)) % 3]})
    warm_started = estimator_class(n_estimators=2, warm_start=True, random_state=seed()).fit(
        frame, y
    )
    get_predictions(warm_started, frame)
    warm_started.set_params(n_estimators=5).fit(frame, y)
    expected = estimator_class(n_estimators=5, random_state=seed()).fit(frame, y)
    assert_same_forest(warm_started, expected)
    assert_array_equal(get_predictions(warm_started, frame), get_predictions(expected, frame))
    assert_array_equal(warm_started.estimators_samples_, expected.estimators_samples_)


def test_warm_start_without_new_trees_computes_oob_results():
    model = RandomForestClassifier(40, warm_start=True).fit(X, y)
    with pytest.warns(UserWarning, match="does not fit new trees"):
        model.set_params(oob_score=True).fit(X, y)
    assert_allclose(model.oob_decision_function_, compute_oob_reference(model, "predict_proba"))


def test_warm_start_on_other_rows_preserves_classes_and_categories():
    first = pd.DataFrame({"kind": np.repeat(["a", "b", "c"], 30)})
    model = make_estimator(ExtraTreesClassifier, warm_start=True).fit(first, first.kind.str.upper())
    second = pd.DataFrame({"kind": np.repeat(["b", "c", "new"], 20)})
    model.set_params(n_estimators=6).fit(second, np.repeat(["B", "C", "C"], 20))
    assert_array_equal(model.predict(first), first.kind.str.upper())
    assert model[5].predict(first[30:]).tolist() == ["B"] * 30 + ["C"] * 30
    assert not hasattr(model, "estimators_samples_")


@pytest.mark.parametrize(
    "estimator_class, changes, rows, target, message",
    [
        (RandomForestClassifier, {"n_estimators": 3}, X, y, "at least 4"),
        (RandomForestClassifier, {"criterion": "entropy"}, X, y, "criterion"),
        (RandomForestClassifier, {}, X, y + 1, r"new labels \[3\]"),
        (RandomForestClassifier, {}, X[:, :2], y, "5 features"),
        (RandomForestClassifier, {"oob_score": True}, X[:50], y[:50], "previous fit"),
        (RandomForestRegressor, {"monotonic_cst": [1] * 5}, X, y, "monotonic_cst"),
        (RandomForestRegressor, {}, X, np.c_[y, y], "1 outputs"),
        (IsolationForest, {}, X[:50], None, "max_samples"),
    ],
)
def test_warm_start_with_incompatible_fit_raises_value_error(
    estimator_class, changes, rows, target, message
):
    model = make_estimator(estimator_class, warm_start=True).fit(X, y)
    with pytest.raises(ValueError, match=message):
        model.set_params(**({"n_estimators": 6} | changes)).fit(rows, target)
    assert len(model) == 4


def test_class_weight_with_digit_string_labels_matches_strings():
    digits = make_estimator(RandomForestClassifier, class_weight={"0": 3, "2": 0.5}).fit(
        X, y.astype(str)
    )
    assert_same_forest(
        digits, make_estimator(RandomForestClassifier).fit(X, y, np.array([3, 1, 0.5])[y])
    )


def test_estimators_assignment_drops_and_appends_trees(device):
    frame = pd.DataFrame({"x": X[:, 0], "kind": names[y % 2]})
    model, other = (
        RandomForestClassifier(n, max_depth=3, random_state=n, device=device).fit(frame, names[y])
        for n in (3, 2)
    )
    trees = model.estimators_ + other.estimators_
    assert model.estimators_.index(trees[1]) == 1 and trees[4] not in model.estimators_
    model.estimators_ += other.estimators_
    each = [tree.predict_proba(frame) for tree in trees]
    assert_allclose(model.predict_proba(frame), np.mean(each, axis=0))
    model.estimators_ = trees[3:]
    assert_same_forest(model, other)
    assert not hasattr(model, "estimators_samples_")


@pytest.mark.parametrize(
    "make_tree, message",
    [
        (lambda: DecisionTreeClassifier().fit(X, y + 1), "classes"),
        (lambda: DecisionTreeClassifier().fit(X[:, 1:], y), "columns"),
        (lambda: DecisionTreeClassifier(criterion="entropy").fit(X, y), "criterion"),
        (DecisionTreeClassifier, "not fitted"),
        (object, "gpuforest trees"),
    ],
)
def test_estimators_assignment_with_incompatible_tree_raises_value_error(make_tree, message):
    model = make_estimator(RandomForestClassifier).fit(X, y)
    with pytest.raises(ValueError, match=message):
        model.estimators_ += [make_tree()]
    assert len(model) == 4


def test_classifier_with_many_small_categories_fits_them():
    frame, target = pd.DataFrame({"town": [f"t{n}" for n in range(50)] * 3}), np.arange(150) % 2
    assert RandomForestClassifier(30, random_state=0).fit(frame, target).score(frame, target) == 1
