"""`TreeView`: one tree, with the interface of scikit-learn's `tree_`."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpuforest.model import nodes
from gpuforest.model.forest import ALL_PRESENT_LEFT, MISSING_LEFT, Forest

LEAF = -1  # in `children_left` and `children_right`
UNDEFINED = -2  # a leaf's feature and threshold


@dataclass(frozen=True, eq=False, repr=False)
class TreeView:
    """Read-only node arrays in preorder, each built on first access.

    An infinite threshold separates missing values from all others. In a categorical column the
    threshold applies to the tree's ranks of the categories; `export_text` prints their names.
    """

    forest: Forest

    def __post_init__(self) -> None:
        if self.forest.n_trees != 1:
            raise ValueError(f"TreeView requires a forest of one tree, got {self.forest.n_trees}.")
        object.__setattr__(self, "forest", self.forest.to_host())

    def __reduce__(self) -> tuple[type, tuple[Forest]]:
        return TreeView, (self.forest,)

    def __repr__(self) -> str:
        return f"TreeView(node_count={self.node_count}, max_depth={self.max_depth})"

    @property
    def n_features(self) -> int:
        return self.forest.n_features

    @property
    def n_outputs(self) -> int:
        return nodes.count_outputs(self.forest)

    @property
    def n_classes(self) -> np.ndarray:
        return np.array(self.forest.n_classes or [1] * self.n_outputs, np.intp)

    @property
    def max_n_classes(self) -> int:
        return max(self.forest.n_classes, default=1)

    @property
    def n_leaves(self) -> int:
        return self.forest.n_leaves

    @property
    def node_count(self) -> int:
        return 2 * self.n_leaves - 1

    @property
    def capacity(self) -> int:
        return self.node_count

    @cached_property
    def max_depth(self) -> int:
        return int(nodes.compute_leaf_depths(self.forest).max())

    @cached_property
    def children_left(self) -> np.ndarray:
        return self._get_children(0)

    @cached_property
    def children_right(self) -> np.ndarray:
        return self._get_children(1)

    @cached_property
    def feature(self) -> np.ndarray:
        return self._merge_by_node(self.forest.feature, UNDEFINED, np.intp)

    @cached_property
    def threshold(self) -> np.ndarray:
        threshold = self.forest.threshold
        return self._merge_by_node(
            np.where(threshold == ALL_PRESENT_LEFT, np.inf, threshold), UNDEFINED
        )

    @cached_property
    def missing_go_to_left(self) -> np.ndarray:
        return self._merge_by_node(self.forest.flags & MISSING_LEFT, 0, np.uint8)

    @cached_property
    def impurity(self) -> np.ndarray:
        return self._merge_by_node(self._statistics.impurity, self.forest.leaf_impurity)

    @cached_property
    def n_node_samples(self) -> np.ndarray:
        return self._merge_by_node(self._statistics.rows, self.forest.leaf_rows, np.intp)

    @cached_property
    def weighted_n_node_samples(self) -> np.ndarray:
        return self._merge_by_node(self._statistics.weight, self.forest.leaf_weight)

    @cached_property
    def value(self) -> np.ndarray:
        """Class fractions padded with zeros, or the prediction; shape (nodes, outputs, classes)."""
        tree = self.forest
        all_splits = np.ones(len(tree.feature), bool)
        is_valid_class = np.arange(self.max_n_classes) < self.n_classes[:, None]
        value = np.zeros((self.node_count, is_valid_class.size))
        columns = np.flatnonzero(is_valid_class)
        split_values = nodes.compute_split_statistics(tree, all_splits).values
        value[np.ix_(self._layout.split_node, columns)] = split_values
        value[np.ix_(self._layout.leaf_node, columns)] = nodes.expand_leaf_values(tree)
        value.flags.writeable = False
        return value.reshape(-1, *is_valid_class.shape)

    def compute_node_depths(self) -> np.ndarray:
        """Return the depth of each node. As in scikit-learn, the root has depth 1."""
        split_depths, leaf_depths = nodes.compute_depths(self.forest)
        return self._merge_by_node(split_depths, leaf_depths, np.int64) + 1

    def compute_feature_importances(self, normalize: bool = True) -> np.ndarray:
        gains = nodes.compute_feature_gains(self.forest)
        return gains / (gains.sum() or 1.0) if normalize else gains

    @cached_property
    def _layout(self) -> nodes.NodeLayout:
        return nodes.compute_node_layout(self.forest)

    @cached_property
    def _statistics(self) -> nodes.SplitStatistics:
        return nodes.compute_split_statistics(self.forest)

    def _get_children(self, direction: int) -> np.ndarray:
        node_index = np.concatenate([self._layout.split_node, self._layout.leaf_node[::-1]])
        return self._merge_by_node(node_index[self.forest.children[:, direction]], LEAF, np.intp)

    def _merge_by_node(
        self, split_values: np.ndarray, leaf_values: np.ndarray | int, dtype: type = np.float64
    ) -> np.ndarray:
        result: np.ndarray = np.empty(self.node_count, dtype)
        result[self._layout.split_node] = split_values
        result[self._layout.leaf_node] = leaf_values
        result.flags.writeable = False
        return result
