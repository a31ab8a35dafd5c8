"""Each tree's order of the categories of each column. A split is a threshold on that order.

A rank computed from a row's own target leaks it: a column of rare categories would appear to be a
perfect predictor. The grower therefore reads each row of a rare category at its leave-one-out rank,
computed from the category's *other* rows, as for a test row. Such columns are called cross-fitted.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from gpuforest._runtime.arrays import Array, get_array_module, is_on_device, to_host
from gpuforest._runtime.threads import parallel_map
from gpuforest.backends import Backend
from gpuforest.backends.categories import (
    MODE_POSITION_MASK,
    MODE_STRIDE,
    SUM_COUNT,
    WEIGHT,
    CategoryBatch,
    CategoryStatistics,
    RareRows,
)
from gpuforest.data.dataset import Dataset, compute_category_starts
from gpuforest.model.forest import LARGER_LEFT, MISSING_LEFT, UNSEEN_RANK, Forest
from gpuforest.training.category_data import (
    add_targets,
    build_category_data,
    count_codes,
    read_category_indices,
)
from gpuforest.training.category_keys import ColumnChoices, compute_mean_keys, sample_choices
from gpuforest.training.feature_repeats import MAX_EXTRA_CANDIDATES, count_repeats

if TYPE_CHECKING:
    from gpuforest.training.context import TrainingContext

# A category is rare if it has at most MAX_RARE_ROWS rows and its column is not low-cardinality.
MAX_RARE_ROWS = 32
MAX_LOW_CARDINALITY = 32
# An unseen category is not anomalous in a column where this fraction of the rows introduces one.
COMMON_NEW_CATEGORY_RATE = 0.02
_BYTES_PER_CATEGORY = 64  # per tree: the sums, modes and midpoints


class _CrossFittedColumn(NamedTuple):
    """A column whose training codes enumerate `frequent_categories`, followed by `rare_rows`."""

    column_index: int  # among the categorical columns
    categories: slice
    frequent_categories: Array
    rare_rows: Array  # int32
    rank_start: int

    @property
    def rank_stop(self) -> int:
        return self.rank_start + len(self.frequent_categories) + len(self.rare_rows)


class _CategoryOrder(NamedTuple):
    """The part of a batch's order that the host computes."""

    ranks: np.ndarray  # uint16 (trees, categories)
    priors: np.ndarray  # float64 (trees, columns, 2)
    midpoints: list[np.ndarray]  # `RareRows.midpoints` of each cross-fitted column


class CategoryRanker:
    """Computes the ranks that the grower reads, and those that the `Forest` stores.

    A tree's training ranks are uint16: first its row of `Forest.category_rank`; then, for each
    cross-fitted column, the rank of unseen categories followed by a rank per training code. The
    backend does all work per row, and the host sorts the categories.
    """

    def __init__(self, backend: Backend, context: TrainingContext, dataset: Dataset) -> None:
        assert dataset.category_counts is not None
        self._backend = backend
        self._features = np.flatnonzero(dataset.category_counts)
        category_counts = dataset.category_counts[self._features]
        self._column_of_category = np.repeat(np.arange(len(self._features)), category_counts)
        self._starts = np.cumsum([0, *category_counts], dtype=np.int64)
        codes = read_category_indices(backend, dataset, self._features, self._starts)
        self._data = build_category_data(backend, codes, self._starts)
        self.rank_start = compute_category_starts(dataset.category_counts)
        self.rank_count = self._data.category_count
        self._is_rare = np.zeros(self.rank_count, bool)
        self._is_cross_fitted = np.zeros(len(codes), bool)
        self._cross_fitted: list[_CrossFittedColumn] = []
        if context.targets.size:
            for index in np.flatnonzero(category_counts > MAX_LOW_CARDINALITY).tolist():
                self._register_rare_categories(index)
            # Bootstrap counts would only add variance to estimates from a few rows.
            ignores_weights = self._is_cross_fitted & (
                context.config.sampling.method == "bootstrap"
            )
            self._data = add_targets(
                backend, self._data, context.targets, context.n_classes
            )._replace(
                ignores_weights=backend.asarray(ignores_weights.astype(np.uint8)),
                has_frequency_weights=len(context.counts) > 0,
            )
        self._cumulative_class_rows = [
            count_codes(self._data.targets[output], class_count).cumsum()
            for output, class_count in enumerate(context.n_classes)
        ]
        self._ordinary = np.flatnonzero(~self._is_cross_fitted[self._column_of_category])
        if not context.has_per_tree_rows:
            self._index = backend.categories_stage.index_rows(backend, self._data)

    def _register_rare_categories(self, index: int) -> None:
        """Make column `index` cross-fitted and reserve its ranks, if it has a rare category."""
        backend, (start, stop) = self._backend, self._starts[index : index + 2].tolist()
        codes = backend.xp.maximum(self._data.codes[index] - start, -1)
        is_rare = count_codes(codes, stop - start) <= MAX_RARE_ROWS
        rare_rows = backend.xp.flatnonzero(backend.asarray(np.append(is_rare, False))[codes])
        if not len(rare_rows):
            return
        self._is_rare[start:stop], self._is_cross_fitted[index] = is_rare, True
        column = _CrossFittedColumn(
            column_index=index,
            categories=slice(start, stop),
            frequent_categories=backend.asarray(start + np.flatnonzero(~is_rare)),
            rare_rows=rare_rows.astype(np.int32),
            rank_start=self.rank_count + 1,
        )
        self._cross_fitted.append(column)
        self.rank_start[self._features[index]] = column.rank_start
        self.rank_count = column.rank_stop

    def repeat_features(self, features_per_candidate: float) -> np.ndarray:
        """Return the int32 features that nodes sample more often, once per extra repeat."""
        if not self._data.pairs.size or features_per_candidate <= 1:
            return np.empty(0, np.int32)
        max_repeats = int(MAX_EXTRA_CANDIDATES * features_per_candidate)
        repeat_counts = np.minimum(count_repeats(self._data), max_repeats)
        return np.repeat(self._features, repeat_counts).astype(np.int32)

    def recode_dataset(self, dataset: Dataset) -> Dataset:
        """Return `dataset` with training codes in its cross-fitted columns."""
        if not self._cross_fitted:
            return dataset
        assert dataset.category_counts is not None
        values, code_counts = dataset.values.copy(order="K"), dataset.category_counts.copy()
        # Exact in float32: there are at most MAX_RARE_ROWS * MAX_CATEGORIES < 2**24 codes.
        code_of_category = np.full(self._data.category_count + 1, np.nan, np.float32)
        for column in self._cross_fitted:
            code_of_category[column.categories] = np.cumsum(~self._is_rare[column.categories]) - 1
        code_of_category = self._backend.asarray(code_of_category)
        for column in self._cross_fitted:
            feature = int(self._features[column.column_index])
            code_counts[feature] = code_count = column.rank_stop - column.rank_start
            codes = code_of_category[self._data.codes[column.column_index]]
            rare_codes = self._backend.xp.arange(len(column.frequent_categories), code_count)
            codes[column.rare_rows] = rare_codes.astype(np.float32)
            values[:, feature] = codes if is_on_device(values) else to_host(codes)
        return replace(dataset, values=values, category_counts=code_counts)

    def compute_ranks(self, context: TrainingContext, trees: range) -> Array:
        """Return the training ranks on the backend's device, of shape (len(trees), rank_count)."""
        data, ranks = self._data, self._backend.xp.empty((len(trees), self.rank_count), np.uint16)
        tree_bytes = _BYTES_PER_CATEGORY * data.category_count + 4 * len(data.pair_label)
        for batch in context.tree_weights.split_trees(trees, tree_bytes + 2 * self.rank_count):
            batch_ranks = ranks[batch.start - trees.start : batch.stop - trees.start]
            self._rank_batch(context, batch, batch_ranks)
        return ranks

    def drop_training_ranks(self, forest: Forest) -> Forest:
        """Return `forest` with its training ranks reduced to those that prediction uses.

        In cross-fitted columns, unseen categories follow the training rows that had no other row
        of their category.
        """
        if not self._cross_fitted:
            return forest
        ranks, xp = forest.category_rank, get_array_module(forest.feature)
        assert ranks is not None
        unseen_index = np.full(forest.n_features, -1)
        for column in self._cross_fitted:
            unseen_index[self._features[column.column_index]] = column.rank_start - 1
        index = xp.asarray(unseen_index)[forest.feature]
        splits = xp.arange(len(index))
        tree = xp.searchsorted(xp.asarray(forest.split_start), splits, side="right") - 1
        unseen_rank = ranks[tree, xp.maximum(index, 0)]
        direction = (unseen_rank <= forest.threshold).astype(np.uint8) * LARGER_LEFT
        is_learned = (index >= 0) & (unseen_rank != UNSEEN_RANK)
        flags = xp.where(is_learned, forest.flags & MISSING_LEFT | direction, forest.flags)
        return replace(
            forest, flags=flags, category_rank=ranks[:, : self._data.category_count].copy()
        )

    def restore_training_ranks(self, context: TrainingContext, forest: Forest) -> Array:
        """Return a `category_rank` under which the recoded rows reach their training leaves.

        It is on the backend's device. A tree that was grown on different rows retains its
        prediction ranks.
        """
        xp, stored = self._backend.xp, self._backend.asarray(forest.category_rank)
        ranks = self.compute_ranks(context, range(forest.n_trees))
        is_reproduced = (ranks[:, : stored.shape[1]] == stored).all(axis=1, keepdims=True)
        columns = [stored[:, start:stop] for start, stop in pairwise(self._starts.tolist())]
        for column in self._cross_fitted:
            rare_categories = self._data.codes[column.column_index][column.rare_rows]
            categories = xp.concatenate([column.frequent_categories, rare_categories])
            columns[column.column_index] = xp.where(
                is_reproduced, ranks[:, column.rank_start : column.rank_stop], stored[:, categories]
            )
        return xp.ascontiguousarray(xp.concatenate(columns, axis=1))

    def _rank_batch(self, context: TrainingContext, trees: range, ranks: Array) -> None:
        backend, stage, row_count = (
            self._backend,
            self._backend.categories_stage,
            context.rows_per_tree,
        )
        choices = sample_choices(
            context.params.seed, trees, len(self._features), len(self._data.targets), row_count
        )
        if context.has_per_tree_rows:
            statistics = self._count_subsamples(context, trees)
        else:
            batch = CategoryBatch(
                weights=context.tree_weights.compute_weights(trees),
                outputs=backend.asarray(choices.outputs),
                labels=backend.asarray(self._select_labels(choices)),
                rng_keys=backend.asarray(choices.permutation_keys),
            )
            statistics = stage.sum_categories(backend, self._index, batch)
        order = self._sort_categories(statistics, choices, row_count)
        ranks[:, : self._data.category_count] = backend.asarray(order.ranks)
        for column, midpoints in zip(self._cross_fitted, order.midpoints, strict=True):
            priors = order.priors[:, column.column_index].copy()
            rare = RareRows(
                column.column_index, column.rare_rows, *map(backend.asarray, (priors, midpoints))
            )
            rare_ranks, unseen_ranks = stage.rank_rare_rows(
                backend, self._index, batch, statistics, rare
            )
            rare_start = column.rank_start + len(column.frequent_categories)
            ranks[:, column.rank_start - 1] = unseen_ranks
            ranks[:, column.rank_start : rare_start] = ranks[:, column.frequent_categories]
            ranks[:, rare_start : column.rank_stop] = rare_ranks

    def _select_labels(self, choices: ColumnChoices) -> np.ndarray:
        """Return the class of a random row, so that frequent classes are more likely."""
        labels = np.full(choices.outputs.shape, -1, np.int32)
        for output, cumulative_rows in enumerate(self._cumulative_class_rows):
            is_selected = choices.outputs == output
            labels[is_selected] = cumulative_rows.searchsorted(choices.rows[is_selected], "right")
        return labels

    def _count_subsamples(self, context: TrainingContext, trees: range) -> CategoryStatistics:
        """Return the host statistics of trees that each have their own rows, and no targets."""
        xp, category_count = self._backend.xp, self._data.category_count
        rows = slice(context.get_first_row(trees.start), context.get_first_row(trees.stop))
        offsets = xp.arange(len(trees), dtype=np.int64)[:, None] * category_count
        codes = self._data.codes[:, rows].reshape(-1, len(trees), context.rows_per_tree)
        indices = xp.where(codes < 0, -1, codes + offsets).reshape(-1)
        sums = np.zeros((len(trees), category_count, SUM_COUNT), np.int64)
        sums[:, :, WEIGHT] = count_codes(indices, len(trees) * category_count).reshape(
            len(trees), -1
        )
        squared_targets = np.zeros((len(trees), len(codes), 2), np.int64)
        return CategoryStatistics(sums, squared_targets, np.empty((len(trees), 0, 2), np.int64))

    def _sort_categories(
        self, statistics: CategoryStatistics, choices: ColumnChoices, row_count: int
    ) -> _CategoryOrder:
        sums, squared_targets = to_host(statistics.sums), to_host(statistics.squared_targets)
        modes = to_host(statistics.modes[:, :, 0]) if statistics.modes.size else None
        order = _CategoryOrder(
            ranks=np.empty(sums.shape[:2], np.uint16),
            priors=np.empty(squared_targets.shape),
            midpoints=[
                np.full(sums[:, c.categories].shape[:2], np.inf) for c in self._cross_fitted
            ],
        )
        columns = self._column_of_category[self._ordinary]
        ordinary_ranks = self._ordinary - self._starts[columns]

        def sort_tree(tree: int) -> None:
            keys, ranks = np.empty(sums.shape[1]), order.ranks[tree]
            compute_mean_keys(
                self._starts, self._is_rare, choices.noise_keys[tree], sums[tree],
                squared_targets[tree], keys, order.priors[tree],
            )  # fmt: skip
            if modes is not None:  # one class's fraction does not separate the other classes
                keys += MODE_STRIDE * (modes[tree] & MODE_POSITION_MASK)
            weights = sums[tree, :, WEIGHT]
            is_absent = weights == 0
            if not self._data.targets.size:
                is_absent &= self._is_absence_anomalous(weights, choices.uniform[tree], row_count)
            sorter = np.lexsort((keys[self._ordinary], is_absent[self._ordinary], columns))
            ranks[self._ordinary[sorter]] = ordinary_ranks
            for column, midpoints in zip(self._cross_fitted, order.midpoints, strict=True):
                span = column.categories
                _rank_cross_fitted(keys[span], ~is_absent[span], ranks[span], midpoints[tree])
            ranks[is_absent] = UNSEEN_RANK

        parallel_map(sort_tree, range(len(sums)), self._backend.n_threads)
        return order

    def _is_absence_anomalous(
        self, row_counts: np.ndarray, uniform: np.ndarray, row_count: int
    ) -> np.ndarray:
        """Return, per category, whether it is treated as unseen if the tree's rows lack it.

        If a subsample misses the categories of many normal rows, they get random ranks instead.
        """
        singleton_counts = np.add.reduceat(row_counts == 1, self._starts[:-1], dtype=int)
        is_anomalous = singleton_counts / row_count <= uniform * COMMON_NEW_CATEGORY_RATE
        return is_anomalous[self._column_of_category]


def _rank_cross_fitted(
    keys: np.ndarray, is_present: np.ndarray, ranks: np.ndarray, midpoints: np.ndarray
) -> None:
    """Set `ranks` so that equal keys have equal ranks, and `midpoints` between the distinct keys.

    A row gets the rank of the nearest key. An unseen category has key 0, the column's mean.
    """
    distinct, present_ranks = np.unique(np.append(keys[is_present], 0), return_inverse=True)
    if len(distinct) > len(keys):  # no rank is left for unseen categories
        distinct, present_ranks = np.unique(keys, return_inverse=True)
    ranks[is_present] = present_ranks[: np.count_nonzero(is_present)]
    midpoints[: len(distinct) - 1] = (distinct[:-1] + distinct[1:]) / 2
