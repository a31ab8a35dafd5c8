"""The results that a tuned forest adds to its `FittedState`."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False, kw_only=True)
class SearchResults:
    """The settings that the search scored. Each array has shape (settings,)."""

    random_thresholds: np.ndarray  # bool
    max_features: np.ndarray  # int64
    min_samples_split: np.ndarray  # int64
    search_tree_counts: np.ndarray  # int64: the trees that each score is computed from
    scores: np.ndarray  # float64, greater is better; NaN if no row could be scored
    weights: np.ndarray  # float64: the fraction of the blend's trees
    residual_tree_count: int = 0  # the forest's last trees, which predict the blend's residuals

    def to_columns(self) -> dict[str, np.ndarray]:
        """Return `search_results_`."""
        return {
            "splitter": np.where(self.random_thresholds, "random", "best"),
            "max_features": self.max_features.copy(),
            "min_samples_split": self.min_samples_split.copy(),
            "n_search_trees": self.search_tree_counts.copy(),
            "score": self.scores.copy(),
            "weight": self.weights.copy(),
        }


@dataclass(frozen=True, eq=False, kw_only=True)
class ProbabilityCalibration:
    """Maps mean class fractions p to `(p + offset) ** exponent`, normalized within each output.

    The map is increasing, so it changes no predicted class. Both arrays are float64 (outputs,).
    """

    exponents: np.ndarray  # in [MIN_EXPONENT, MAX_EXPONENT]
    offsets: np.ndarray  # in [MIN_OFFSET, 1]


MIN_EXPONENT, MAX_EXPONENT = 0.125, 16.0
MIN_OFFSET = 2.0**-30
