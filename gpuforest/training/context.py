"""Resolution of a `TrainingConfig` into the arrays and scalars that both growers read."""

from functools import cached_property

import numpy as np

from gpuforest._runtime.arrays import Array, get_array_module, is_on_device
from gpuforest.backends import Backend
from gpuforest.backends.arithmetic import round_to_even, sum_rows
from gpuforest.backends.config import TrainingConfig
from gpuforest.backends.params import (
    BIN_MULTIPLIER_WITHOUT_BOOTSTRAP,
    MAX_TOTAL_COUNT,
    MAX_TOTAL_WEIGHT,
    FitArrays,
    GrowerParams,
    TreeArrays,
)
from gpuforest.data.columns import to_same_device
from gpuforest.data.dataset import Dataset
from gpuforest.model.criteria import get_criterion
from gpuforest.model.forest import Forest
from gpuforest.training.category_order import CategoryRanker
from gpuforest.training.class_balance import ClassBalancer
from gpuforest.training.tree_weights import TreeWeights


class TrainingContext:
    """The state of one fit. Implements `backends.context.GrowerContext`.

    `dataset` contains only rows of positive weight, or each tree's subsample, concatenated.
    """

    def __init__(
        self, backend: Backend, config: TrainingConfig, dataset: Dataset, trees: range
    ) -> None:
        self.config = config
        self.sampler = backend.sampling_stage.prepare_sampler(backend, config.sampling)
        self._first_tree = trees.start
        self.has_per_tree_rows = config.sampling.method == "subsample"
        self.rows_per_tree = dataset.n_rows // (len(trees) if self.has_per_tree_rows else 1)
        self.category_counts = dataset.category_counts
        self.n_classes = config.targets.n_classes if config.targets else ()
        self.targets: Array = (
            self._drop_zero_weight_rows(config.targets.values)
            if config.targets
            else np.empty((0, 0))
        )
        self.counts: Array = np.empty(0, np.int32)  # integer sample weights, without a bootstrap
        self._weights: Array = np.empty((1, 0))
        self._total_weight = float(self.rows_per_tree)  # of a tree without a bootstrap
        self._backend = backend
        self._balancer: ClassBalancer | None = None
        weight_group = self._init_weights()
        self.ranker = (
            None if dataset.category_counts is None else CategoryRanker(backend, self, dataset)
        )
        self.arrays = self._build_arrays(dataset.n_columns, weight_group)
        self.params = self._build_params(dataset)

    @cached_property
    def tree_weights(self) -> TreeWeights:
        return TreeWeights(self._backend, self.config.sampling, self.counts)

    def _drop_zero_weight_rows(self, array: Array) -> Array:
        rows = self.sampler.nonzero_weight_rows
        return array[to_same_device(array, rows)] if len(rows) else array

    def _build_arrays(self, n_columns: int, weight_group: Array) -> FitArrays:
        config = self.config
        class_start = np.cumsum([0, *self.n_classes], dtype=np.int32)
        labels, regression_targets = np.empty((0, 0), np.int32), np.empty((0, 0))
        if self.n_classes:
            labels = self.targets + to_same_device(self.targets, class_start[:-1])
        elif is_on_device(self.targets):
            regression_targets = self.targets
        else:
            regression_targets = np.require(self.targets, requirements=["C", "W"])
        category_start, repeated_features = np.full(n_columns, -1, np.int32), np.empty(0, np.int32)
        if self.ranker:
            category_start = self.ranker.rank_start
            repeated_features = self.ranker.repeat_features(n_columns / config.max_features)
        return FitArrays(
            labels=labels,
            regression_targets=regression_targets,
            class_start=class_start,
            weight_group=weight_group,
            directions=np.array([] if config.monotonic is None else config.monotonic, np.int8),
            category_start=category_start,
            repeated_features=repeated_features,
        )

    def _init_weights(self) -> Array:
        """Set the counts or weights that scale the statistics. Return each row's weight group."""
        sampling = self.config.sampling
        if sampling.sample_count > MAX_TOTAL_COUNT:
            raise ValueError(
                f"max_samples resolves to {sampling.sample_count} rows; the limit is 2**31 - 1."
            )
        has_unit_weights = sampling.get_unit_weights() is not None
        if self.config.targets and self.config.targets.balance_each_tree:
            if has_unit_weights:
                raise ValueError(
                    "class_weight='balanced_subsample' does not support unequal sample_weight "
                    "together with groups or sampling_strategy. Use class_weight='balanced'."
                )
            self._balancer = ClassBalancer(self._backend, self.targets, self.tree_weights)
            return self._balancer.row_groups
        if (sampling.method == "all" or has_unit_weights) and sampling.weights is not None:
            weights = self._drop_zero_weight_rows(sampling.weights)
            self._total_weight = total = float(sum_rows(weights))
            if not 1 / MAX_TOTAL_WEIGHT < total < MAX_TOTAL_WEIGHT:
                raise ValueError(f"sample_weight sums to {total:g}. Rescale it closer to 1.")
            is_real = has_unit_weights or total > MAX_TOTAL_COUNT
            if is_real or (weights != round_to_even(weights)).any():  # sync
                self._weights = weights.copy()[None]
                return get_array_module(weights).arange(len(weights), dtype=np.int32)
            self.counts = weights.astype(np.int32)
        return np.empty(0, np.int32)

    def _build_params(self, dataset: Dataset) -> GrowerParams:
        config = self.config
        n_outputs = self.targets.shape[1]
        max_depth = min(config.max_leaf_nodes or dataset.n_rows, dataset.n_rows) - 1
        if config.max_depth is not None:
            max_depth = min(max_depth, config.max_depth)
        feature_count = int(config.features_per_tree or dataset.n_columns)
        repeat_count = len(self.arrays.repeated_features)
        # Repeats do not lower the other features' probability of being a candidate.
        max_features = int(min(config.max_features, feature_count))
        max_features += round(repeat_count * max_features / feature_count)
        is_bootstrap = config.sampling.method == "bootstrap"
        return GrowerParams(
            seed=int(config.sampling.seed),
            n_rows=dataset.n_rows,
            n_features=dataset.n_columns,
            features_per_tree=feature_count + repeat_count,
            max_features=max_features,
            criterion=get_criterion(config.criterion).id,
            n_outputs=n_outputs,
            value_count=int(sum(self.n_classes)) or max(n_outputs, 1),
            bin_multiplier=1 if is_bootstrap else BIN_MULTIPLIER_WITHOUT_BOOTSTRAP,
            random_thresholds=bool(config.random_thresholds),
            random_missing=bool(config.random_missing),
            real_weights=len(self.arrays.weight_group) > 0,
            monotonic=config.monotonic is not None,
            sparse_leaves=len(self.n_classes) == 1,
            total_categories=self.ranker.rank_count if self.ranker else 0,
            n_weight_groups=len(self._balancer.group_labels) if self._balancer else 0,
            max_depth=int(max_depth),
            min_rows_split=int(
                min(max(config.min_samples_split, 2 * config.min_samples_leaf), dataset.n_rows + 1)
            ),
            min_rows_leaf=int(min(config.min_samples_leaf, dataset.n_rows)),
            min_weight_fraction=float(config.min_weight_fraction_leaf),
            min_decrease=float(config.min_impurity_decrease),
        )

    def get_first_row(self, tree: int) -> int:
        """Return the offset in the dataset of the rows that `tree` samples from."""
        return (tree - self._first_tree) * self.rows_per_tree if self.has_per_tree_rows else 0

    def build_tree_arrays(self, trees: range) -> TreeArrays:
        weights = self._weights
        if self._balancer:
            if self.config.sampling.groups is not None:
                self.tree_weights.compute_totals(trees)  # checks the limit on the row count
            weights, root_weight = self._balancer.compute_weights(trees)
        elif self.config.sampling.method == "bootstrap":
            root_weight = self.tree_weights.compute_totals(trees)
        else:
            root_weight = np.full(len(trees), self._total_weight)
        ranks = (
            self.ranker.compute_ranks(self, trees) if self.ranker else np.empty((0, 0), np.uint16)
        )
        return TreeArrays(trees.start, root_weight, weights, ranks)

    def build_forest(self, leaf_start: np.ndarray, category_rank: Array, **arrays: Array) -> Forest:
        forest = Forest(
            n_features=self.params.n_features,
            criterion=self.config.criterion,
            n_classes=self.n_classes,
            leaf_start=leaf_start,
            category_counts=self.category_counts,
            category_rank=None if self.category_counts is None else category_rank,
            **arrays,
        )
        return self.ranker.drop_training_ranks(forest) if self.ranker else forest
