"""The search: score every setting on a few trees, drop the worse half, and blend the others."""

import math
from dataclasses import dataclass, replace

import numpy as np

from gpuforest._runtime.threads import make_slices
from gpuforest.data.columns import take_to_host
from gpuforest.inspection.chunks import with_device_output
from gpuforest.model.tuning import SearchResults
from gpuforest.tuning.objectives import (
    BlendScorer,
    Objective,
    PredictionScorer,
    ScorerObjective,
    SquaredErrorObjective,
)
from gpuforest.tuning.problem import Setting, TuningProblem
from gpuforest.tuning.pruned_predictions import MIN_SAMPLES_SPLITS, PrunedPredictions

# At an effort of 1:
_TREES_PER_ROUND = (8, 8)  # per setting
_MAX_SAMPLE_COUNT = 100_000  # per tree
_MAX_SCORED_ROWS = 20_000
_MAX_SCORED_VALUES = 2**19  # rows times values per leaf

_MIN_SCORED_ROWS = 500
_MIN_TREES_PER_ROUND = 4
_SCORER_TREE_FACTOR = 6  # an arbitrary score cannot be corrected for the variance of few trees
_FINALIST_COUNT = 3
_EVEN_STEPS = 3  # in the even blend, of each finalist and then of those selected
_FREE_STEPS = 8
_MAX_LOSS_RATIO = 0.9  # of the free blend to the even one
_TREES_PER_BATCH = 32  # bounds the memory of the full trees and of the bootstrap counts


@dataclass(frozen=True, kw_only=True)
class SearchOptions:
    tree_count: int  # of the final forest
    effort: float
    scorer: PredictionScorer | None

    def count_round_trees(self) -> list[int]:
        """Return the trees per setting of each round."""
        factor = self.effort * (1 if self.scorer is None else _SCORER_TREE_FACTOR)
        return [max(_MIN_TREES_PER_ROUND, round(count * factor)) for count in _TREES_PER_ROUND]

    def count_search_trees(self, setting_count: int) -> int:
        first, second = self.count_round_trees()
        return first * setting_count + second * min(setting_count, _FINALIST_COUNT)


def list_settings(feature_count: int, is_classification: bool) -> list[Setting]:
    """Return the settings that need their own trees. The first is the default forest's."""
    if is_classification:
        root = math.isqrt(feature_count)
        middle = min(math.isqrt(root * feature_count) + 1, 4 * root)
        best, random = [root, root // 2, middle], [root, middle, 8 * root]
    else:
        best = [feature_count * sixths // 6 for sixths in (6, 4, 2, 1)]
        random = best[:3]
    settings = [
        Setting(random_thresholds, min(max(count, 1), feature_count))
        for random_thresholds, counts in ((False, best), (True, random))
        for count in counts
    ]
    return list(dict.fromkeys(settings))


def search_settings(
    problem: TuningProblem, settings: list[Setting], options: SearchOptions
) -> SearchResults:
    """Return the score and the blend weight of each of `settings` at each pruning level."""
    search = _Search(problem, settings, options)
    first_count, second_count = options.count_round_trees()
    search.run_round(first_count)
    ranking = np.argsort(-_replace_nan(search.scores).max(axis=1), kind="stable")
    search.retain_settings(sorted(ranking[:_FINALIST_COUNT].tolist()))
    objective = search.run_round(second_count)

    finalists = list(search.predictions)
    levels = _replace_nan(search.scores[finalists]).argmax(axis=1)
    weights = np.zeros(search.scores.shape)
    if objective is None:
        weights[0, 0] = 1.0
    else:
        members = list(zip(search.predictions.values(), levels.tolist(), strict=True))
        weights[finalists, levels] = _select_blend(
            objective.make_blend_scorer(members), len(levels)
        )
    level_count = len(MIN_SAMPLES_SPLITS)
    return SearchResults(
        random_thresholds=np.repeat([item.random_thresholds for item in settings], level_count),
        max_features=np.repeat(
            np.array([item.max_features for item in settings], np.int64), level_count
        ),
        min_samples_split=np.tile(np.array(MIN_SAMPLES_SPLITS, np.int64), len(settings)),
        search_tree_counts=np.repeat(search.tree_counts, level_count),
        scores=search.scores.ravel(),
        weights=weights.ravel(),
    )


class _Search:
    """All settings grow the same tree indices, so they are compared on the same bootstraps."""

    def __init__(
        self, problem: TuningProblem, settings: list[Setting], options: SearchOptions
    ) -> None:
        self._settings, self._options = settings, options
        targets, row_weights = problem.targets, problem.row_weights
        value_count = sum(targets.n_classes) or targets.values.shape[1]
        max_rows = min(_MAX_SCORED_ROWS, _MAX_SCORED_VALUES // value_count) * options.effort
        self._rows = problem.select_rows(row_weights > 0, max(_MIN_SCORED_ROWS, int(max_rows)))
        self._targets = replace(targets, values=take_to_host(targets.values, self._rows))
        self._weights = take_to_host(row_weights, self._rows)
        self._dataset = problem.dataset
        if len(self._rows) < problem.dataset.n_rows:
            self._dataset = problem.dataset.take(self._rows)

        # A row sampled by a large weight is never out of bag, so weights apply only to the scores.
        sampling = problem.config.sampling
        max_sample_count = max(_MIN_SCORED_ROWS, int(_MAX_SAMPLE_COUNT * options.effort))
        self._problem = problem.replace_config(
            sampling=replace(
                sampling,
                sample_count=min(sampling.sample_count, max_sample_count),
                weights=None if sampling.weights is None else (sampling.weights > 0).astype(float),
            )
        )
        self._next_tree = options.tree_count  # the final forest has other bootstraps
        self._device_predictions = {
            index: PrunedPredictions.allocate(problem.backend, len(self._rows), value_count)
            for index in range(len(settings))
        }
        self.predictions: dict[int, PrunedPredictions] = {}  # on the host, after the last round
        self.scores = np.full((len(settings), len(MIN_SAMPLES_SPLITS)), np.nan)
        self.tree_counts = np.zeros(len(settings), np.int64)

    def retain_settings(self, indices: list[int]) -> None:
        self._device_predictions = {index: self._device_predictions[index] for index in indices}
        self.predictions = {index: self.predictions[index] for index in indices}

    def run_round(self, tree_count: int) -> Objective | None:
        """Add trees to the remaining settings and score them. None: no row can be scored."""
        trees = range(self._next_tree, self._next_tree + tree_count)
        self._next_tree = trees.stop
        for batch in make_slices(tree_count, _TREES_PER_BATCH):
            self._add_trees(trees[batch])
        self.predictions = {
            index: sums.to_host() for index, sums in self._device_predictions.items()
        }
        self.tree_counts[list(self.predictions)] += tree_count
        objective = self._make_objective()
        if objective is not None:
            for index, predictions in self.predictions.items():
                for level in range(len(MIN_SAMPLES_SPLITS)):
                    score_blends = objective.make_blend_scorer([(predictions, level)])
                    self.scores[index, level] = score_blends(np.ones((1, 1)))[0]
        return objective

    def _add_trees(self, trees: range) -> None:
        backend = self._problem.backend
        counts = backend.compute_bootstrap_counts(self._problem.config.sampling, trees)
        is_out_of_bag = counts[:, backend.asarray(self._rows)] == 0
        del counts
        for index, predictions in self._device_predictions.items():
            forest = self._problem.grow_trees(self._settings[index], trees)
            leaves = backend.apply(forest, with_device_output(self._dataset))
            predictions.add_trees(backend, forest, leaves, is_out_of_bag)

    def _make_objective(self) -> Objective | None:
        rows = np.flatnonzero(next(iter(self.predictions.values())).tree_counts >= 2)
        if not len(rows):
            return None
        targets = replace(self._targets, values=self._targets.values[rows])
        weights, options = self._weights[rows], self._options
        if options.scorer is None:
            return SquaredErrorObjective(targets, rows, weights, options.tree_count)
        return ScorerObjective(targets, rows, weights, options.scorer)


def _select_blend(score_blends: BlendScorer, member_count: int) -> np.ndarray:
    """Return the members' weights. They are nearly equal unless others are clearly better.

    Small differences between the scores are mostly noise, and diverse trees average better.
    """
    even = _add_selections(score_blends, np.full(member_count, _EVEN_STEPS), _EVEN_STEPS)
    free = _add_selections(score_blends, np.zeros(member_count, int), _FREE_STEPS)
    scores = score_blends(np.stack([even, free]))
    # A score is a negated loss, or else has an optimum of 1.
    even_loss, free_loss = (scores.max() > 0) - scores
    return free if free_loss < min(even_loss, _MAX_LOSS_RATIO * even_loss) else even


def _add_selections(score_blends: BlendScorer, counts: np.ndarray, step_count: int) -> np.ndarray:
    """Return weights by forward selection with replacement (Caruana et al. 2004) from `counts`."""
    for _ in range(step_count):
        scores = score_blends((counts + np.eye(len(counts))) / (counts.sum() + 1))
        counts[_replace_nan(scores).argmax()] += 1
    return counts / counts.sum()


def _replace_nan(scores: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(scores), -np.inf, scores)
