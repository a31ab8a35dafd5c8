"""The validated and resolved configuration that an estimator passes to the training loop."""

from dataclasses import dataclass

import numpy as np

from gpuforest._runtime.arrays import Array
from gpuforest.model.sampling import SamplingSpec


@dataclass(frozen=True, eq=False)
class Targets:
    """Targets, C-contiguous (n_rows, n_outputs): int32 class indices, or float64 values."""

    values: Array  # on the host, or on the backend's GPU if the caller's y or weights were
    n_classes: tuple[int, ...] = ()  # per output; empty for regression
    balance_each_tree: bool = False  # class_weight="balanced_subsample" under a bootstrap


@dataclass(frozen=True, eq=False)
class TrainingConfig:
    sampling: SamplingSpec
    targets: Targets | None
    # A name in model/criteria.py. None splits on the first nonconstant sampled feature, and
    # requires `random_thresholds=True` and `targets=None`.
    criterion: str | None
    max_features: int
    random_thresholds: bool = False
    random_missing: bool = False  # NaN goes to a random child instead of the better one
    features_per_tree: int | None = None  # each tree uses a random subset of this size
    max_depth: int | None = None
    min_samples_split: int = 2
    min_samples_leaf: int = 1
    min_weight_fraction_leaf: float = 0.0
    min_impurity_decrease: float = 0.0
    max_leaf_nodes: int | None = None
    ccp_alpha: float = 0.0
    # int8 per feature: the required direction of the target, or of the positive class probability.
    monotonic: np.ndarray | None = None
