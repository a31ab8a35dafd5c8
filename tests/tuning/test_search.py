from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import make_friedman1

from gpuforest import RandomForestRegressor, TunedForestClassifier, TunedForestRegressor
from gpuforest.backends import select_backend
from gpuforest.training.grow import ignore_progress
from gpuforest.tuning import search
from gpuforest.tuning.problem import Setting, TuningProblem
from gpuforest.tuning.pruned_predictions import MIN_SAMPLES_SPLITS, PrunedPredictions
from tests.estimators.common import make_dataset


def make_problem(estimator_class, X, y):
    training = estimator_class(random_state=0)._read_training_data(X, y, None)
    backend = select_backend("cpu", 2)
    return TuningProblem(backend, training.dataset, training.config, ignore_progress)


@pytest.mark.parametrize("random_thresholds", [False, True])
@pytest.mark.parametrize("output_count", [1, 2])
@pytest.mark.parametrize("estimator_class", [TunedForestClassifier, TunedForestRegressor])
def test_pruned_predictions_at_each_level_match_trees_grown_with_limit(
    estimator_class, output_count, random_thresholds
):
    X, y = make_dataset(2100)
    X[::7, 0] = np.nan
    problem = make_problem(estimator_class, X, np.column_stack([y, y[::-1]])[:, :output_count])
    backend, sampling, trees = problem.backend, problem.config.sampling, range(3, 9)
    forest = problem.grow_trees(Setting(random_thresholds, 2), trees)
    is_out_of_bag = backend.compute_bootstrap_counts(sampling, trees) == 0
    predictions = PrunedPredictions.allocate(backend, len(X), forest.value_count)
    predictions.add_trees(backend, forest, backend.apply(forest, problem.dataset), is_out_of_bag)
    assert_array_equal(predictions.tree_counts, is_out_of_bag.sum(axis=0))
    for level, min_samples_split in enumerate(MIN_SAMPLES_SPLITS):
        limited = problem.grow_trees(Setting(random_thresholds, 2, min_samples_split), trees)
        expected = backend.predict_out_of_bag(limited, problem.dataset, sampling, trees.start)
        with np.errstate(invalid="ignore"):
            actual = predictions.sums[level].sum(axis=0) / predictions.tree_counts[:, None]
        assert_allclose(actual, expected, atol=1e-9)


@pytest.mark.parametrize("output_count", [1, 2])
@pytest.mark.parametrize("estimator_class", [TunedForestClassifier, TunedForestRegressor])
def test_pruned_predictions_on_gpu_match_cpu_bits(cuda, estimator_class, output_count):
    X, y = make_dataset(700)
    problem = make_problem(estimator_class, X, np.column_stack([y, y[::-1]])[:, :output_count])
    cpu, sampling = problem.backend, problem.config.sampling
    # The trees have pure leaves, mixed leaves, and no split.
    batches = [(Setting(False, 2), range(3)), (Setting(True, 2, 9), range(3, 7))]
    batches.append((Setting(False, 2, 10**6), range(7, 9)))

    def sum_predictions(backend):
        predictions = None
        for setting, trees in batches:
            forest = problem.grow_trees(setting, trees)
            leaves = backend.asarray(cpu.apply(forest, problem.dataset))
            is_out_of_bag = backend.compute_bootstrap_counts(sampling, trees) == 0
            predictions = predictions or PrunedPredictions.allocate(
                backend, len(X), forest.value_count
            )
            predictions.add_trees(backend, forest, leaves, is_out_of_bag)
        return predictions.to_host()

    with select_backend("cuda") as gpu:
        actual = sum_predictions(gpu)
    expected = sum_predictions(cpu)
    assert_array_equal(actual.sums, expected.sums, strict=True)
    assert_array_equal(actual.tree_counts, expected.tree_counts, strict=True)


def test_default_score_of_few_trees_estimates_score_of_large_forest():
    X, y = make_friedman1(2000, noise=3.0, random_state=0)
    options = search.SearchOptions(tree_count=200, effort=0.75, scorer=None)
    problem = make_problem(TunedForestRegressor, X, y)
    results = search.search_settings(problem, [Setting(False, 10)], options)
    forest = RandomForestRegressor(200, oob_score=True, random_state=0).fit(X, y)
    with pytest.warns(UserWarning, match="drawn by every tree"):
        few_trees = RandomForestRegressor(12, oob_score=True, random_state=0).fit(X, y)
    assert results.search_tree_counts[0] == 12
    assert results.scores[0] == pytest.approx(forest.oob_score_, abs=0.025)
    assert few_trees.oob_score_ < forest.oob_score_ - 0.05


@pytest.mark.parametrize("is_classification", [False, True])
@pytest.mark.parametrize("feature_count", [1, 2, 3, 28, 10_000])
def test_list_settings_starts_with_default_and_is_valid(feature_count, is_classification):
    settings = search.list_settings(feature_count, is_classification)
    default = int(feature_count**0.5) if is_classification else feature_count
    assert settings[0] == Setting(False, default)
    assert len(set(settings)) == len(settings)
    assert {setting.random_thresholds for setting in settings} == {False, True}
    assert all(1 <= setting.max_features <= feature_count for setting in settings)


def test_search_above_row_limits_samples_fewer_rows(monkeypatch):
    monkeypatch.setattr(search, "_MAX_SAMPLE_COUNT", 600)
    monkeypatch.setattr(search, "_MAX_SCORED_ROWS", 700)
    X, y = make_dataset(3000)
    sample_counts, grow_trees = [], TuningProblem.grow_trees

    def record_sample_count(problem, setting, trees):
        sample_counts.append(problem.config.sampling.sample_count)
        return grow_trees(problem, setting, trees)

    monkeypatch.setattr(TuningProblem, "grow_trees", record_sample_count)
    model = TunedForestClassifier(20, random_state=0).fit(X, y)
    assert (sample_counts[0], sample_counts[-1]) == (600, 6000)
    assert model.search_results_["score"].max() > 0.35


def test_grow_trees_with_shared_encodings_matches_fresh_encoding():
    problem = make_problem(TunedForestClassifier, *make_dataset())
    for setting in Setting(False, 1), Setting(True, 1), Setting(False, 5), Setting(True, 5):
        actual = problem.grow_trees(setting, range(3))
        expected = replace(problem, encodings={}).grow_trees(setting, range(3))
        assert_array_equal(actual.threshold, expected.threshold)


@pytest.mark.parametrize(
    ("member_scores", "expected"),
    [
        ([0.50, 0.51, 0.49], [0.25, 0.5, 0.25]),
        ([0.95, 0.99, 0.90], [0, 1, 0]),
        ([-1.00, -0.99, -1.01], [0.25, 0.5, 0.25]),
        ([-2.0, -1.0, -3.0], [0, 1, 0]),
    ],
)
def test_select_blend_concentrates_only_on_clearly_better_member(member_scores, expected):
    assert_allclose(search._select_blend(lambda weights: weights @ member_scores, 3), expected)
