"""The records of a tuned forest's search results and calibration."""

from typing import Any

import numpy as np

from gpuforest.model.forest import Forest
from gpuforest.model.tuning import (
    MAX_EXPONENT,
    MIN_EXPONENT,
    MIN_OFFSET,
    ProbabilityCalibration,
    SearchResults,
)
from gpuforest.storage.forests import read_checked_array, require


def to_record(search: SearchResults, calibration: ProbabilityCalibration | None) -> dict[str, Any]:
    return {
        "random_thresholds": search.random_thresholds,
        "max_features": search.max_features,
        "min_samples_split": search.min_samples_split,
        "search_trees": search.search_tree_counts,
        "scores": search.scores,
        "weights": search.weights,
        "residual_trees": search.residual_tree_count,
        "exponents": None if calibration is None else calibration.exponents,
        "offsets": None if calibration is None else calibration.offsets,
    }


def from_record(
    record: dict[str, Any], forest: Forest
) -> tuple[SearchResults, ProbabilityCalibration | None]:
    scores, residual_count = record["scores"], record["residual_trees"]
    require(scores.dtype == np.float64 and scores.ndim == 1, "scores")  # NaN is valid
    require(type(residual_count) is int and 0 <= residual_count < forest.n_trees, "residual_trees")
    shape = scores.shape
    search = SearchResults(
        random_thresholds=read_checked_array(record, "random_thresholds", np.bool_, shape),
        max_features=read_checked_array(
            record, "max_features", np.int64, shape, 1, forest.n_features
        ),
        min_samples_split=read_checked_array(record, "min_samples_split", np.int64, shape, 2),
        search_tree_counts=read_checked_array(record, "search_trees", np.int64, shape, 1),
        scores=scores,
        weights=read_checked_array(record, "weights", np.float64, shape, 0, 1),
        residual_tree_count=residual_count,
    )
    if not forest.n_classes:
        return search, None
    shape = (len(forest.n_classes),)
    return search, ProbabilityCalibration(
        exponents=read_checked_array(
            record, "exponents", np.float64, shape, MIN_EXPONENT, MAX_EXPONENT
        ),
        offsets=read_checked_array(record, "offsets", np.float64, shape, MIN_OFFSET, 1),
    )
