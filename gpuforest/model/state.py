"""`FittedState`: the result of a fit, independent of any estimator class."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpuforest.data.schema import Schema
from gpuforest.model.forest import Forest
from gpuforest.model.leaf_targets import LeafTargets, TiedTargets
from gpuforest.model.sampling import SamplingSpec
from gpuforest.model.tuning import ProbabilityCalibration, SearchResults


@dataclass(frozen=True, kw_only=True)
class IsolationScoring:
    """The constants with which an isolation forest converts path lengths to scores."""

    sample_count: int  # rows sampled per tree: `max_samples_`
    average_path_length: float  # c(sample_count), which normalizes path lengths
    features_per_tree: int | None  # None if every tree can split on every feature
    offset: float  # the threshold on `score_samples`: `offset_`


@dataclass(frozen=True, eq=False, kw_only=True)
class IntervalCalibration:
    """What `predict_interval` needs from the out-of-bag rows. All arrays are float64."""

    errors: np.ndarray  # (rows, outputs): the target minus the prediction
    spreads: np.ndarray  # (rows, outputs, 2): below and above, in units of `mean_spreads`
    mean_spreads: np.ndarray  # (outputs,), positive
    target_range: np.ndarray  # (outputs, 2)


@dataclass(frozen=True, eq=False, kw_only=True)
class OutOfBagResults:
    """The results of a fit with `oob_score`."""

    score: float
    predictions: np.ndarray  # `oob_decision_function_` or `oob_prediction_`
    intervals: IntervalCalibration | None = None  # of a regressor


@dataclass(frozen=True, eq=False, kw_only=True)
class FittedState:
    """Everything that a fitted model knows. It is immutable; `dataclasses.replace` derives another.

    The compiled loops assume that a dataset matches the forest, so a call must not combine the
    schema of one fit with the forest of the next. An estimator therefore has one reference to its
    state, a refit replaces that reference, and each call reads it once. No lock is needed.
    """

    schema: Schema
    forest: Forest
    sampling: SamplingSpec | None = None  # None if the trees' row samples cannot be regenerated
    classes: tuple[np.ndarray, ...] = ()  # the labels of each output; empty unless a classifier
    leaf_targets: LeafTargets | TiedTargets | None = None
    isolation: IsolationScoring | None = None
    out_of_bag: OutOfBagResults | None = None
    search: SearchResults | None = None  # of a tuned forest
    calibration: ProbabilityCalibration | None = None  # of a tuned classifier

    @property
    def output_count(self) -> int:
        return len(self.forest.n_classes) or self.forest.value_count

    def drop_device_arrays(self) -> "FittedState":
        """Return this state on the host, without cached device copies."""
        leaf_targets = self.leaf_targets and self.leaf_targets.to_host()
        forest, sampling = replace(self.forest.to_host()), self.sampling and self.sampling.to_host()
        return replace(self, forest=forest, sampling=sampling, leaf_targets=leaf_targets)

    def get_attributes(self) -> dict[str, Any]:
        """Return the fitted attributes that scikit-learn's estimators also have, by their names."""
        attributes: dict[str, Any] = {
            "n_features_in_": self.schema.n_features,
            "n_outputs_": self.output_count,
        }
        if self.schema.names is not None:
            attributes["feature_names_in_"] = self.schema.names
        if self.classes:
            attributes["classes_"] = unwrap_outputs(self.classes)
            attributes["n_classes_"] = unwrap_outputs(self.forest.n_classes)
        if self.isolation is not None:
            attributes["max_samples_"] = self.isolation.sample_count
            attributes["offset_"] = self.isolation.offset
        if self.out_of_bag is not None:
            name = "oob_decision_function_" if self.classes else "oob_prediction_"
            attributes["oob_score_"] = self.out_of_bag.score
            attributes[name] = self.out_of_bag.predictions
        return attributes


def unwrap_outputs[T](per_output: tuple[T, ...]) -> T | list[T]:
    """Return the item of a single output, or a list for several, as in scikit-learn's API."""
    return per_output[0] if len(per_output) == 1 else list(per_output)


def wrap_classes(classes: Any, output_count: int) -> tuple[np.ndarray, ...]:
    """Convert a `classes_` attribute to one array of labels per output."""
    return tuple(map(np.asarray, [classes] if output_count == 1 else classes))
