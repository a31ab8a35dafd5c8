"""`fit(X, y, groups=...)` samples whole groups."""

import io

import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import chisquare
from sklearn.model_selection import GroupKFold, cross_validate
from sklearn.pipeline import make_pipeline

import gpuforest
from gpuforest import ExtraTreesClassifier, RandomForestClassifier, RandomForestRegressor
from tests.estimators.common import TUNED_FORESTS, assert_same_forest, make_dataset, make_estimator

pytestmark = pytest.mark.filterwarnings("ignore:.*drawn by every tree")


def make_grouped_noise(group_count=2000, rows_per_group=4):
    """Return near-duplicate rows per group, and a label per group that is independent of them."""
    random = np.random.default_rng(0)
    groups = random.permutation(np.repeat(np.arange(group_count), rows_per_group))
    X = random.normal(size=(group_count, 5))[groups] + 1e-3 * random.normal(size=(len(groups), 5))
    return X.astype(np.float32), random.integers(0, 2, group_count)[groups], groups


def make_grouped_dataset():
    """Return X, y, groups of unequal sizes, and weights that are zero in all of group 3."""
    X, y = make_dataset()
    random = np.random.default_rng(1)
    groups = random.integers(0, 30, len(y))
    weights = random.choice([0, 0.5, 1, 3.25], len(y)) * (groups != 3)
    return X, y, groups, weights


def count_samples(model, row_count):
    return np.array([np.bincount(rows, minlength=row_count) for rows in model.estimators_samples_])


@pytest.mark.parametrize("has_group_column", [False, True])
@pytest.mark.parametrize("estimator_class", [RandomForestClassifier, ExtraTreesClassifier])
def test_oob_score_on_grouped_noise_is_chance(estimator_class, has_group_column):
    X, y, groups = make_grouped_noise()
    model = make_estimator(estimator_class, n_estimators=30, bootstrap=True, oob_score=True)
    if has_group_column:
        X[:, 0], model.categorical_features = groups, [0]
    assert model.fit(X, y).oob_score_ > 0.95
    assert model.fit(X, y, groups=groups).oob_score_ == pytest.approx(0.5, abs=0.04)


@pytest.mark.parametrize(
    ("estimator_class", "max_score"),
    [(gpuforest.TunedForestClassifier, 0.54), (gpuforest.TunedForestRegressor, 0.02)],
)
def test_tuned_search_on_grouped_noise_finds_no_signal(estimator_class, max_score):
    X, y, groups = make_grouped_noise()
    model = make_estimator(estimator_class, n_estimators=30)
    assert model.fit(X, y).search_results_["score"].max() > 0.7
    model.fit(X, y, groups=groups)
    assert model.search_results_["score"].max() < 0.05
    assert model.oob_score_ < max_score


@pytest.mark.parametrize("estimator_class", TUNED_FORESTS)
def test_tuned_grouped_fit_is_identical_on_both_devices(cuda, estimator_class):
    X, y, groups, weights = make_grouped_dataset()
    cpu, gpu = (
        make_estimator(estimator_class, device=device).fit(X, y, weights, groups)
        for device in ("cpu", "cuda")
    )
    assert_same_forest(cpu, gpu)


@pytest.mark.parametrize(("max_samples", "expected_count"), [(None, 30), (0.5, 15), (40, 10)])
def test_samples_are_uniform_whole_groups(max_samples, expected_count):
    X, y, groups, _ = make_grouped_dataset()
    groups[:30] = np.arange(30)
    model = make_estimator(RandomForestClassifier, n_estimators=200, max_samples=max_samples)
    counts = count_samples(model.fit(X, y, groups=groups), len(y))
    assert_array_equal(counts, counts[:, groups])
    assert (counts[:, :30].sum(axis=1) == expected_count).all()
    assert chisquare(counts[:, :30].sum(axis=0)).pvalue > 1e-3


def test_weights_multiply_group_counts_in_tree_statistics():
    X, y, groups, weights = make_grouped_dataset()
    model = make_estimator(RandomForestRegressor, min_weight_fraction_leaf=0.2, keep_targets=True)
    counts = count_samples(model.fit(X, X[:, 0], weights, groups), len(y))
    assert not counts[:, weights == 0].any()
    for tree, row_weights in zip(model.estimators_, counts * weights, strict=True):
        leaves = tree.apply(X)
        expected = np.bincount(leaves, row_weights)[leaves]
        assert_allclose(tree.tree_.weighted_n_node_samples[leaves], expected)
        assert 0.2 <= expected.min() / row_weights.sum() < 0.4


@pytest.mark.parametrize("keep_targets", [False, True])
def test_quantiles_weight_targets_by_count_times_weight(keep_targets):
    X, y, groups, weights = make_grouped_dataset()
    model = make_estimator(RandomForestRegressor, n_estimators=1, keep_targets=keep_targets)
    [counts] = count_samples(model.fit(0 * X, X[:, 0], weights, groups), len(y))
    quantiles = [0.111, 0.333, 0.777]
    expected = np.quantile(X[:, 0], quantiles, weights=counts * weights, method="inverted_cdf")
    assert_array_equal(model.predict_quantiles(X[:1], quantiles)[0], expected)


def test_oob_prediction_uses_only_trees_without_the_group():
    X, y, groups, weights = make_grouped_dataset()
    model = make_estimator(RandomForestRegressor, n_estimators=30, oob_score=True)
    model.fit(X, y, weights, groups)
    is_oob = [~np.isin(groups, groups[rows]) for rows in model.estimators_samples_]
    predictions = [tree.predict(X) for tree in model.estimators_]
    assert_allclose(model.oob_prediction_, np.average(predictions, axis=0, weights=is_oob))


def test_balanced_subsample_balances_sampled_groups():
    X, y, groups, weights = make_grouped_dataset()
    model = make_estimator(RandomForestClassifier, class_weight="balanced_subsample")
    for tree in model.fit(X, y, groups=groups).estimators_:
        assert_allclose(tree.tree_.value[0, 0], 1 / 3)
    with pytest.raises(ValueError, match="does not support unequal sample_weight"):
        model.fit(X, y, weights, groups)


@pytest.mark.parametrize("is_weighted", [False, True])
def test_grouped_fit_is_identical_on_both_devices(cuda, is_weighted):
    X, y, groups, weights = make_grouped_dataset()
    X[:, 4] = np.arange(len(y)) % 6
    cpu, gpu = (
        make_estimator(
            RandomForestClassifier,
            oob_score=True,
            categorical_features=[4],
            min_weight_fraction_leaf=0.02,
            device=device,
        ).fit(X, y, weights if is_weighted else None, groups)
        for device in ("cpu", "cuda")
    )
    assert_same_forest(cpu, gpu)
    assert_array_equal(cpu.oob_decision_function_, gpu.oob_decision_function_)


def test_loaded_model_regenerates_groups_and_warm_starts():
    X, y, groups, weights = make_grouped_dataset()
    model = make_estimator(RandomForestClassifier, oob_score=True, warm_start=True)
    model.fit(X, y, weights, groups).save(file := io.BytesIO())
    loaded = gpuforest.load(io.BytesIO(file.getvalue()))
    assert_array_equal(count_samples(loaded, len(y)), count_samples(model, len(y)))
    assert_array_equal(
        *(m.oob_permutation_importance(X, y, random_state=0).importances for m in (model, loaded))
    )
    with pytest.raises(ValueError, match=r"warm_start requires .* groups"):
        loaded.set_params(n_estimators=7).fit(X, y, weights)
    expected = make_estimator(RandomForestClassifier, n_estimators=7).fit(X, y, weights, groups)
    assert_same_forest(loaded.fit(X, y, weights, groups), expected)


def test_group_label_types_give_the_same_forest():
    X, y, groups, _ = make_grouped_dataset()
    names = [f"patient {group}" for group in groups]
    expected = make_estimator(RandomForestClassifier).fit(X, y, groups=groups)
    for labels in (names, np.array(names), pd.Series(names, dtype="category"), -groups / 7):
        model = make_estimator(RandomForestClassifier).fit(X, y, groups=labels)
        assert_same_forest(model, expected)


@pytest.mark.parametrize(
    ("groups", "parameters", "message"),
    [
        ([0, 1], {}, r"groups.shape == \(2,\), expected \(3,\)"),
        (np.array([0, 1, np.nan]), {}, "missing values"),
        (["a", None, "b"], {}, "missing values"),
        (["a", np.nan, "b"], {}, "missing values"),
        ([0, 1, 2], {"bootstrap": False}, "groups requires bootstrap=True"),
    ],
)
def test_fit_with_invalid_groups_raises(groups, parameters, message):
    with pytest.raises(ValueError, match=message):
        RandomForestClassifier(**parameters).fit([[0], [1], [2]], [0, 1, 0], groups=groups)


@pytest.mark.parametrize("is_requested", [False, True])
@pytest.mark.parametrize("estimator_class", [RandomForestClassifier, TUNED_FORESTS[0]])
def test_metadata_routing_passes_groups_only_on_request(estimator_class, is_requested):
    X, y, groups = make_grouped_noise()
    with sklearn.config_context(enable_metadata_routing=True):
        model = make_estimator(estimator_class, n_estimators=20)
        if estimator_class is RandomForestClassifier:
            model.set_params(oob_score=True)
        if is_requested:
            model.set_fit_request(groups=True)
        pipeline, params = make_pipeline("passthrough", model), {"groups": groups}
        result = cross_validate(
            pipeline, X, y, cv=GroupKFold(2), params=params, return_estimator=True
        )
    assert [fitted[-1].oob_score_ < 0.7 for fitted in result["estimator"]] == [is_requested] * 2
