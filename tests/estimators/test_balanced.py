"""`BalancedRandomForestClassifier` samples each class as `sampling_strategy` specifies."""

import io

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import chisquare
from sklearn.metrics import balanced_accuracy_score

import gpuforest
from gpuforest import BalancedRandomForestClassifier
from tests.estimators.common import assert_same_forest, make_estimator
from tests.estimators.test_groups import count_samples, make_grouped_noise

pytestmark = pytest.mark.filterwarnings("ignore:.*drawn by every tree")

RANDOM = np.random.default_rng(0)
INDICES = RANDOM.permutation(np.repeat([0, 1, 2], [40, 10, 100]))
LABELS = np.array(["a", "b", "c"])[INDICES]
X = (RANDOM.normal(size=(150, 4)) + INDICES[:, None]).astype(np.float32)
X[:, 3] = RANDOM.integers(0, 5, 150)
WEIGHTS = RANDOM.choice([0, 0.5, 1, 3.25], 150)
GROUPS = RANDOM.integers(0, 60, 150)


def make_model(**parameters):
    return make_estimator(BalancedRandomForestClassifier, **parameters)


def count_classes(model):
    return count_samples(model, len(X)) @ np.eye(3)[INDICES]


def make_rare_class(row_count, seed):
    random = np.random.default_rng(seed)
    y = random.random(row_count) < 0.05
    return (random.normal(size=(row_count, 4)) + 0.7 * y[:, None]).astype(np.float32), y


@pytest.mark.parametrize("replacement", [False, True])
@pytest.mark.parametrize(
    ("strategy", "expected", "kept_classes"),
    [
        ("all", [10, 10, 10], []),
        ("auto", [10, 10, 10], [1]),
        ("not minority", [10, 10, 10], [1]),
        ("majority", [40, 10, 10], [0, 1]),
        ("not majority", [10, 10, 100], [2]),
        ({"a": 0, "c": 30}, [0, 10, 30], [1]),
        (lambda y: {"c": np.count_nonzero(y == "a")}, [40, 10, 40], [0, 1]),
    ],
)
def test_strategy_determines_class_counts(strategy, expected, kept_classes, replacement):
    model = make_model(sampling_strategy=strategy, replacement=replacement).fit(X, LABELS)
    counts = count_samples(model, len(X))
    assert (count_classes(model) == expected).all()
    assert (counts[:, np.isin(INDICES, kept_classes)] == 1).all()
    assert (counts.max() > 1) == replacement
    for tree in model.estimators_:
        assert_allclose(tree.tree_.value[0, 0] * tree.tree_.weighted_n_node_samples[0], expected)


def test_float_strategy_is_ratio_of_minority_to_majority():
    model = make_model(sampling_strategy=0.25).fit(X, INDICES == 1)
    assert all(
        np.bincount(INDICES[rows] == 1).tolist() == [40, 10] for rows in model.estimators_samples_
    )


@pytest.mark.parametrize("replacement", [False, True])
def test_rows_of_a_class_are_sampled_uniformly(replacement):
    model = make_model(n_estimators=500, max_depth=1, replacement=replacement).fit(X, LABELS)
    totals = count_samples(model, len(X)).sum(axis=0)
    assert min(chisquare(totals[index == INDICES]).pvalue for index in range(3)) > 1e-3


@pytest.mark.parametrize(("max_samples", "expected"), [(None, 30), (12, 12), (0.1, 15), (99, 30)])
def test_bootstrap_resamples_the_balanced_sample(max_samples, expected):
    balanced = make_model(n_estimators=100, replacement=False).fit(X, LABELS)
    is_eligible = count_samples(balanced, len(X)) > 0
    model = balanced.set_params(bootstrap=True, max_samples=max_samples).fit(X, LABELS)
    assert not count_samples(model, len(X))[~is_eligible].any()
    assert (count_classes(model).sum(axis=1) == expected).all()
    assert chisquare(count_classes(model).sum(axis=0)).pvalue > 1e-3


def test_weights_scale_statistics_and_zero_weights_drop_rows():
    model = make_model(class_weight={"a": 2}).fit(X, LABELS, WEIGHTS)
    assert (count_classes(model) == np.count_nonzero(WEIGHTS[INDICES == 1])).all()
    row_weights = count_samples(model, len(X)) * WEIGHTS * np.where(INDICES == 0, 2, 1)
    for tree, expected in zip(model.estimators_, row_weights @ np.eye(3)[INDICES], strict=True):
        assert_allclose(tree.tree_.value[0, 0] * tree.tree_.weighted_n_node_samples[0], expected)


@pytest.mark.parametrize("groups", [None, GROUPS])
def test_balanced_subsample_balances_remaining_imbalance(groups):
    model = make_model(sampling_strategy="majority", class_weight="balanced_subsample")
    for tree in model.fit(X, LABELS, groups=groups).estimators_:
        assert_allclose(tree.tree_.value[0, 0], 1 / 3)


def test_oob_score_matches_test_score_and_beats_plain_forest():
    (X, y), (X_test, y_test) = make_rare_class(6000, 0), make_rare_class(20_000, 1)
    model = make_model(n_estimators=60, oob_score="balanced_accuracy").fit(X, y)
    test_score = balanced_accuracy_score(y_test, model.predict(X_test))
    assert model.oob_score_ == pytest.approx(test_score, abs=0.03)
    baseline = gpuforest.RandomForestClassifier(20, random_state=0).fit(X, y)
    assert test_score > balanced_accuracy_score(y_test, baseline.predict(X_test)) + 0.1


def test_oob_score_on_grouped_noise_is_chance():
    X, y, groups = make_grouped_noise()
    y &= groups % 2
    model = make_model(n_estimators=30, oob_score="balanced_accuracy")
    assert model.fit(X, y).oob_score_ > 0.9
    assert model.fit(X, y, groups=groups).oob_score_ == pytest.approx(0.5, abs=0.04)


@pytest.mark.parametrize("groups", [GROUPS, 3 * GROUPS + INDICES], ids=["mixed", "pure"])
def test_groups_are_whole_and_classes_balanced_on_average(groups):
    model = make_model(n_estimators=300, max_depth=1).fit(X, LABELS, groups=groups)
    counts, (_, first_rows, inverse) = count_samples(model, len(X)), np.unique(groups, True, True)
    assert_array_equal(counts, counts[:, first_rows[inverse]])
    fractions = np.mean([tree.tree_.value[0, 0] for tree in model.estimators_], axis=0)
    assert_allclose(fractions, 1 / 3, atol=0.03)


@pytest.mark.parametrize(
    ("parameters", "arguments"),
    [
        ({}, ()),
        ({"replacement": False, "bootstrap": True}, (WEIGHTS,)),
        ({"sampling_strategy": {"a": 5, "b": 8, "c": 0}}, (None, GROUPS)),
    ],
)
def test_fit_is_identical_on_both_devices_and_after_loading(cuda, parameters, arguments):
    parameters |= {"oob_score": True, "categorical_features": [3], "n_estimators": 8}
    cpu, gpu = (
        make_model(device=device, **parameters).fit(X, LABELS, *arguments)
        for device in ("cpu", "cuda")
    )
    assert_same_forest(cpu, gpu)
    assert_array_equal(cpu.oob_decision_function_, gpu.oob_decision_function_)
    first = make_model(**parameters | {"n_estimators": 3, "warm_start": True, "device": "cpu"})
    first.fit(X, LABELS, *arguments).save(file := io.BytesIO())
    loaded = gpuforest.load(io.BytesIO(file.getvalue())).set_params(n_estimators=8)
    assert_same_forest(loaded.fit(X, LABELS, *arguments), cpu)
    assert_array_equal(
        *(
            m.oob_permutation_importance(X, LABELS, random_state=0).importances
            for m in (loaded, gpu)
        )
    )


def test_to_sklearn_has_the_same_probabilities():
    model = make_model(oob_score=True).fit(X, LABELS)
    assert_allclose(model.to_sklearn().predict_proba(X), model.predict_proba(X))


def test_save_with_callable_strategy_warns_and_keeps_samples():
    model = make_model(sampling_strategy=lambda y: {"c": 20}).fit(X, LABELS)
    with pytest.warns(UserWarning, match="sampling_strategy callable"):
        model.save(file := io.BytesIO())
    assert (count_classes(gpuforest.load(io.BytesIO(file.getvalue()))) == [40, 10, 20]).all()


@pytest.mark.parametrize(
    ("parameters", "y", "message"),
    [
        ({"sampling_strategy": 0.5}, LABELS, "requires two classes"),
        ({"sampling_strategy": 0.01}, INDICES == 1, "needs 1000 rows"),
        ({"sampling_strategy": {"d": 1}}, LABELS, r"keys \['d'\] that are not in y"),
        ({"sampling_strategy": {"b": 11}}, LABELS, "integer from 0 to 10"),
        ({"sampling_strategy": dict.fromkeys("abc", 0)}, LABELS, "selects no rows"),
        ({"sampling_strategy": len}, LABELS, "must return a dict"),
        ({"replacement": False, "oob_score": True}, LABELS, r"all rows of the classes \['b'\]"),
        ({"max_samples": 5}, LABELS, "requires bootstrap=True"),
        ({}, np.column_stack([INDICES, INDICES]), "requires one output"),
    ],
)
def test_fit_with_invalid_arguments_raises(parameters, y, message):
    with pytest.raises(ValueError, match=message):
        make_model(**parameters).fit(X, y)
