"""`TuningProblem`: the training data of one fit, and the trees that any setting grows on it."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gpuforest._runtime.arrays import Array, get_array_module
from gpuforest.backends import Backend
from gpuforest.backends.arithmetic import divide, sum_rows
from gpuforest.backends.config import Targets, TrainingConfig
from gpuforest.data.columns import to_same_device
from gpuforest.data.dataset import Dataset
from gpuforest.model.forest import Forest
from gpuforest.training.grow import ProgressCallback, grow_forest
from gpuforest.training.sampling import sample_eligible_rows

_MIN_REPRESENTATIVE_WEIGHT = 2 / 3  # of the total


class Setting(NamedTuple):
    """The fields of `TrainingConfig` that differ between the trees of a tuned forest."""

    random_thresholds: bool
    max_features: int
    min_samples_split: int = 2
    min_samples_leaf: int = 1


@dataclass(frozen=True, eq=False)
class TuningProblem:
    """A dataset with its base configuration. Copies by `replace` share the encoded dataset.

    Arrays with one element per training row are on the device of the targets.
    """

    backend: Backend
    dataset: Dataset
    config: TrainingConfig
    progress: ProgressCallback
    encodings: dict[bool, Any] = field(default_factory=dict)

    @property
    def targets(self) -> Targets:
        assert self.config.targets is not None
        return self.config.targets

    @cached_property
    def row_weights(self) -> Array:
        """The sample weights, float64 (rows,), scaled to a maximum of 1."""
        targets, weights = self.targets.values, self.config.sampling.weights
        if weights is None:
            return get_array_module(targets).ones(len(targets))
        return divide(to_same_device(targets, weights), float(weights.max()))  # sync

    def replace_config(self, **changes: Any) -> "TuningProblem":
        """Return a copy with these `TrainingConfig` fields. Rows of weight 0 must not change."""
        return replace(self, config=replace(self.config, **changes))

    def grow_trees(self, setting: Setting, trees: range) -> Forest:
        config = replace(self.config, **setting._asdict())
        return grow_forest(self.backend, self.dataset, config, trees, self.progress, self.encodings)

    def is_representative(self, row_mask: Array) -> bool:
        """Return whether the rows have enough of the weight to stand for all of the data."""
        weights = self.row_weights
        return bool(sum_rows(weights[row_mask]) >= _MIN_REPRESENTATIVE_WEIGHT * sum_rows(weights))

    def select_rows(self, is_eligible: Array, max_count: int) -> np.ndarray:
        """Return the sorted indices of up to `max_count` random rows where `is_eligible`."""
        return sample_eligible_rows(is_eligible, max_count, self.config.sampling.seed)


def compute_spread(deviations: Array) -> float:
    """Return a positive divisor that keeps the squares of `deviations` within range."""
    return max(float(deviations.max()), -float(deviations.min())) or 1.0  # sync
