"""The protocol of each backend stage.

A stage is a module with the same name in `backends/cpu` and `backends/cuda`. Both return
bit-identical results. Each backend's properties return its modules as these protocols, so mypy
checks every signature. A type parameter is a data structure that only one backend interprets.

A `Forest` argument may be on any device. An `Array` is on the backend's device, except that a
result for host input may be on the host, so that a GPU does not have to store all of it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Protocol

import numpy as np

if TYPE_CHECKING:
    from gpuforest._runtime.arrays import Array
    from gpuforest.backends.base import Backend
    from gpuforest.backends.categories import (
        CategoryBatch,
        CategoryData,
        CategoryStatistics,
        RareRows,
    )
    from gpuforest.backends.config import TrainingConfig
    from gpuforest.backends.context import GrowerContext
    from gpuforest.backends.grid import Grid
    from gpuforest.backends.sampler import Sampler
    from gpuforest.backends.shap_request import ShapRequest
    from gpuforest.data.dataset import Dataset
    from gpuforest.model.forest import Forest
    from gpuforest.model.leaf_targets import LeafSamples, LeafTargets, RowSamples
    from gpuforest.model.nodes import SplitStatistics
    from gpuforest.model.sampling import SamplingSpec
    from gpuforest.model.shap_forest import ShapForest, ShapLinks, ShapNodes


class EncodeStage[Encoded](Protocol):
    def encode(self, backend: Backend, dataset: Dataset, config: TrainingConfig, /) -> Encoded:
        """Replace each value by an order-preserving integer code, in the layout that `grow` reads.

        Best splits need ranks. Random thresholds use the values' ordered bits, which need no sort.
        """


class GrowStage[Encoded](Protocol):
    def grow(
        self,
        backend: Backend,
        encoded: Encoded,
        context: GrowerContext,
        trees: range,
        progress: Callable[[int], object],
        /,
    ) -> Iterator[Forest]:
        """Yield the trees with indices `trees`, in order, in batches that suit the device."""


class SamplingStage(Protocol):
    def prepare_sampler(self, backend: Backend, sampling: SamplingSpec, /) -> Sampler:
        """Return the cached sampler: on the backend's GPU if the weights are, else on the host."""

    def compute_bootstrap_counts(
        self, backend: Backend, sampling: SamplingSpec, trees: range, /
    ) -> Array:
        """Return how often each tree sampled each row: int32, (n_trees, n_rows)."""


class CategoriesStage[Index](Protocol):
    def index_rows(self, backend: Backend, data: CategoryData, /) -> Index:
        """Convert `data` to the layout that the other operations read."""

    def sum_categories(
        self, backend: Backend, index: Index, batch: CategoryBatch, /
    ) -> CategoryStatistics:
        """Sum the weights and targets of each tree's rows by category, and find modal classes."""

    def rank_rare_rows(
        self,
        backend: Backend,
        index: Index,
        batch: CategoryBatch,
        statistics: CategoryStatistics,
        rare: RareRows,
        /,
    ) -> tuple[Array, Array]:
        """Return the rows' leave-one-out ranks, uint16 (n_trees, n_rare_rows), and unseen ranks.

        The latter is int32 (n_trees,): the rank of the rows that have no other row of their
        category. It is `UNSEEN_RANK` if there is none, as is the rank of an out-of-bag row.
        """


class TraverseStage(Protocol):
    def apply(self, backend: Backend, forest: Forest, dataset: Dataset, node_ids: bool, /) -> Array:
        """Return each row's leaf index within each tree: int32, (n_rows, n_trees).

        With `node_ids`, the index counts all nodes in preorder, as in scikit-learn.
        """

    def predict(self, backend: Backend, forest: Forest, dataset: Dataset, /) -> Array:
        """Return the mean leaf values, summed in tree order: float64, (n_rows, value_count)."""

    def predict_out_of_bag(
        self,
        backend: Backend,
        forest: Forest,
        dataset: Dataset,
        sampling: SamplingSpec,
        first_tree: int,
        /,
    ) -> Array:
        """Predict each training row with the trees that did not sample it; NaN if all did.

        Tree t of `forest` was grown with the index `first_tree + t`.
        """


class DecisionPathStage(Protocol):
    def compute_decision_path(
        self, backend: Backend, forest: Forest, dataset: Dataset, /
    ) -> tuple[Array, np.ndarray]:
        """Return the CSR `indices` and `indptr` of the nodes that each row visits.

        Nodes are indexed in preorder, consecutively across the trees.
        """


class NodePassesStage(Protocol):
    """A `batch` comes from `map_tree_batches`. All trees are on the backend's device."""

    def compute_split_statistics(
        self, backend: Backend, batch: Forest, value_mask: Array | None, /
    ) -> SplitStatistics:
        """Return the statistics of the splits, with values only for those in `value_mask`."""

    def sum_gain_fractions(
        self, backend: Backend, batch: Forest, gain: Array, scale: float, /
    ) -> Array:
        """Sum each split's fraction of its tree's `gain` by feature: int64, (n_features,).

        Each fraction is multiplied by `scale` and rounded, so the order does not matter.
        """

    def clip_values(
        self,
        backend: Backend,
        batch: Forest,
        directions: Array,
        split_values: Array,
        leaf_values: Array,
        /,
    ) -> None:
        """Clip the target, or the fraction of the second class, in place and from the root down.

        Where a split's int8 direction is nonzero, the midpoint of its children bounds both.
        """

    def compute_path_lengths(
        self, backend: Backend, forest: Forest, average_lengths: np.ndarray, /
    ) -> Array:
        """Return each leaf's depth plus `average_lengths[leaf_rows]`: float64, (n_leaves,)."""


class PruningStage(Protocol):
    """Each method returns the mask of the splits to keep, which includes their ancestors."""

    def select_best_first(
        self, backend: Backend, batch: Forest, priority: Array, max_splits: int, /
    ) -> Array:
        """Expand each tree by highest `priority`, then lowest index, up to `max_splits` splits."""

    def select_by_alpha(
        self, backend: Backend, batch: Forest, statistics: SplitStatistics, ccp_alpha: float, /
    ) -> Array:
        """Keep the subtrees whose effective alpha exceeds `ccp_alpha`."""


class ScoresStage(Protocol):
    def find_best_class(
        self, backend: Backend, fractions: Array, first: int, stop: int, /
    ) -> Array:
        """Return each row's first argmax among columns `first` to `stop` - 1: int32, (n_rows,)."""

    def take_logarithms(self, backend: Backend, fractions: Array, /) -> None:
        """Replace each element by its natural logarithm, in place."""

    def calibrate_fractions(
        self,
        backend: Backend,
        fractions: Array,
        first: int,
        stop: int,
        exponent: float,
        offset: float,
        /,
    ) -> None:
        """Replace each p in columns `first` to `stop` - 1 by `(p + offset) ** exponent`.

        They are normalized to a sum of 1, and each row keeps its argmax. `offset` is positive.
        """

    def score_path_lengths(
        self, backend: Backend, lengths: Array, average: float, sign: float, offset: float, /
    ) -> None:
        """Replace each h by `sign * 2 ** (-h / average) - offset`; the power is 0.5 for 0 / 0."""

    def compute_signs(self, backend: Backend, decisions: Array, /) -> Array:
        """Return -1 for each negative decision, else 1: int64, (n_rows,)."""


class TuningStage(Protocol):
    def add_pruned_predictions(
        self,
        backend: Backend,
        forest: Forest,
        leaves: Array,
        is_out_of_bag: Array,
        min_samples_splits: np.ndarray,
        sums: Array,
        tree_counts: Array,
        /,
    ) -> None:
        """Add each out-of-bag prediction to `sums`, once per ascending `min_samples_splits`.

        `leaves` is int32 (n_rows, n_trees), and `is_out_of_bag` is bool (n_trees, n_rows). `sums`
        is float64 (n_levels, 2, n_rows, value_count). The parity of a row's int64 `tree_counts`,
        which each addition increments, selects the half. `forest` is on the backend's device.
        """


class RunningMeansStage(Protocol):
    def add_tree(
        self,
        backend: Backend,
        forest: Forest,
        leaves: Array,
        rows: Array,
        sums: Array,
        tree_counts: Array,
        means: Array,
        /,
    ) -> None:
        """Add the values of `leaves` to the `rows` of `sums`, and update their counts and means.

        `leaves` and the distinct `rows` are int64. `forest` is on the backend's device. `sums` and
        `means` are float64 (n_rows, value_count), and `tree_counts` is int32 (n_rows,).
        """


class LossesStage(Protocol):
    def compute_partial_losses(
        self,
        backend: Backend,
        predictions: Array,
        y_true: Array,
        weights: Array,
        n_classes: tuple[int, ...],
        /,
    ) -> Array:
        """Return weighted partial sums of the losses: float64, (n_sets, n_losses, PARTIAL_SUMS).

        `predictions` is (n_sets, n_rows, value_count) and `y_true` is float64 (n_rows, n_outputs).
        A classifier has one loss, the weight of the rows with any misclassified output. A regressor
        has a squared error per output.
        """


class PermutationStage[Rows](Protocol):
    def prepare_rows(self, backend: Backend, dataset: Dataset, /) -> Rows:
        """Convert `dataset` to the layout that `predict_shuffled` reads."""

    def predict_shuffled(
        self,
        backend: Backend,
        forest: Forest,
        trees: range,
        rows: Rows,
        selected_rows: Array,
        permutation_indices: Array,
        features: np.ndarray,
        /,
    ) -> Array:
        """Predict `selected_rows` with each of `features` permuted in turn.

        In repeat r, selected row i takes the feature from selected row `permutation_indices[r, i]`.
        The result is float64, (n_features, n_repeats, n_selected_rows, value_count).
        """


class DependenceStage(Protocol):
    def predict_grid(
        self, backend: Backend, forest: Forest, dataset: Dataset, grid: Grid, /
    ) -> Array:
        """Return what `predict` gives for each row with the values of each cell of `grid`.

        The result is float64 (n_rows, n_outputs, n_outer * n_inner), on the backend's device.
        """

    def add_weighted_rows(
        self, backend: Backend, values: Array, weights: np.ndarray, totals: Array, /
    ) -> None:
        """Add `weights[row] * values[row]` to `totals` in row order. All are contiguous float64."""


class ProximityStage[Index](Protocol):
    def index_rows(self, backend: Backend, forest: Forest, leaves: Array, /) -> Index:
        """Build the inverted index from leaves to rows. `leaves` is the result of `apply`."""

    def compute_proximity(self, backend: Backend, index: Index, leaves: Array, /) -> Array:
        """Return the fraction of trees with a common leaf: float64, (n_rows, n_indexed_rows)."""

    def find_smallest_ranks(
        self, backend: Backend, index: Index, leaves: Array, ranks: Array, /
    ) -> None:
        """Fill `ranks`, int64 (n_rows, n_neighbors), with each row's smallest ranks, unsorted.

        An indexed row's rank is its index plus `n_indexed_rows` per tree with a different leaf.
        """


class LeafSamplesStage(Protocol):
    def sort_leaf_samples(
        self, backend: Backend, leaf_start: np.ndarray, rows: RowSamples, /
    ) -> LeafSamples:
        """Sort the samples by leaf and target. Each rank is an index into `rows.order`.

        `leaf_start` starts at 0. A leaf's total weight is summed in row order.
        """

    def sum_impure_weights(self, backend: Backend, forest: Forest, tolerance: float, /) -> Array:
        """Return partial sums of the weights of the impure leaves and of all: (2, PARTIAL_SUMS).

        An impure leaf has several rows, and an impurity above `tolerance` times the sum of its
        squared values. `forest` is a regressor's, on the backend's device.
        """


class QuantilesStage(Protocol):
    def select_from_leaf_values(
        self, backend: Backend, forest: Forest, output: int, leaves: Array, positions: np.ndarray, /
    ) -> Array:
        """Return order statistics of each row's leaf values: float64, (n_rows, n_positions)."""

    def select_from_leaf_targets(
        self,
        backend: Backend,
        forest: Forest,
        leaf_targets: LeafTargets,
        output: int,
        leaves: Array,
        quantiles: np.ndarray,
        /,
    ) -> Array:
        """Return weighted quantiles of the leaves' targets: float64, (n_rows, n_quantiles)."""


class ShapLinksStage(Protocol):
    def compute_links(self, backend: Backend, nodes: ShapNodes, n_features: int, /) -> ShapLinks:
        """Return the links of the splits of `nodes`, which is on the backend's device."""


class ShapStage(Protocol):
    def compute_shap_values(
        self,
        backend: Backend,
        shap_forest: ShapForest,
        dataset: Dataset,
        request: ShapRequest,
        progress: Callable[[int], object],
        /,
    ) -> Array:
        """Return float64 (n_rows, request.total_index.size, value_count).

        `shap_forest` is on the backend's device. `progress` receives counts of finished rows.
        """
