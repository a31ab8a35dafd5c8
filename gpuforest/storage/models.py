"""Writing and reading a model file: a class name, parameters and a fitted state."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import sklearn.metrics

from gpuforest._runtime.warning import warn_caller
from gpuforest.data import Schema
from gpuforest.model.forest import Forest
from gpuforest.model.leaf_targets import LeafTargets, TiedTargets
from gpuforest.model.sampling import SamplingSpec
from gpuforest.model.state import (
    FittedState,
    IntervalCalibration,
    IsolationScoring,
    OutOfBagResults,
    unwrap_outputs,
    wrap_classes,
)
from gpuforest.storage import archive, forests, tuning
from gpuforest.storage.files import PathOrFile, open_for_reading
from gpuforest.storage.forests import read_checked_array, require
from gpuforest.storage.values import decode, encode

# File key to attribute. The keys are part of the format, whatever the attributes are called.
_SAMPLING_KEYS = {
    "kind": "method",
    "seed": "seed",
    "n_rows": "n_rows",
    "n_draws": "sample_count",
    "weights": "weights",
    "replace": "replace",
    "fingerprint": "fingerprint",
    "groups": "groups",
    "strata": "strata",
    "stratum_counts": "stratum_counts",
    "stratum_replace": "stratum_replace",
}
_LEAF_TARGETS_KEYS = {
    "targets": "targets",
    "entry_start": "sample_start",
    "rank": "rank",
    "mass": "cumulative_weight",
}
_TIED_TARGETS_KEYS = {
    "rows": "rows",
    "targets": "targets",
    "row_group": "row_group",
    "pair_leaf": "pair_leaf",
    "pair_group": "pair_group",
}
_INTERVAL_KEYS = {key: key for key in ("errors", "spreads", "mean_spreads", "target_range")}
_FITTED_KEYS = {
    "classes",
    "oob_score",
    "oob_decision_function",
    "oob_prediction",
    "intervals",
    "offset",
    "max_samples",
    "average_path",
    "features_per_tree",
    "output",
}
_METRICS = {
    name: getattr(sklearn.metrics, name)
    for name in sklearn.metrics.__all__
    if name.endswith(("_score", "_error", "_loss", "_deviance", "_corrcoef"))
}


@dataclass(frozen=True, eq=False, kw_only=True)
class SavedModel:
    """The contents of a model file."""

    class_name: str
    parameters: dict[str, Any]
    state: FittedState
    output_config: dict[str, Any] | None  # the setting of scikit-learn's `set_output`


def write_model(model: SavedModel, path: PathOrFile) -> None:
    state = model.state
    leaf_targets = state.leaf_targets and state.leaf_targets.to_host()
    is_tied = isinstance(leaf_targets, TiedTargets)
    record = {
        "estimator": model.class_name,
        "parameters": _encode_parameters(model.parameters),
        "columns": state.schema.to_record(),
        "forest": forests.to_record(state.forest),
        "bag": _to_record(state.sampling and state.sampling.to_host(), _SAMPLING_KEYS),
        "kept_targets": None if is_tied else _to_record(leaf_targets, _LEAF_TARGETS_KEYS),
        "tied_targets": _to_record(leaf_targets, _TIED_TARGETS_KEYS) if is_tied else None,
        "fitted": _encode_fitted(model),
    }
    if state.search is not None:
        record["tuning"] = tuning.to_record(state.search, state.calibration)
    members: dict[str, np.ndarray] = {}

    def store(array: np.ndarray) -> str:
        name = f"{len(members)}.npy"
        members[name] = array
        return name

    archive.write_archive(path, encode(record, store), members)


def read_model[T](path: PathOrFile, build: Callable[[SavedModel], T]) -> T:
    """Read the file and pass it to `build`. An error in either step becomes a ValueError."""
    with open_for_reading(path) as file:
        try:
            reader = archive.Reader(file)
            record = decode(reader.read_record(), reader.read_array)
            reader.require_all_read()
            return build(_decode_model(record))
        except MemoryError:
            raise
        except Exception as error:  # zipfile, json and NumPy raise many exception types
            reason = error if type(error) is ValueError else f"Invalid model file: {error!r}."
            name = os.fspath(path) if isinstance(path, str | os.PathLike) else repr(path)
            raise ValueError(f"Cannot load {name}. {reason}") from error


def _to_record(source: Any, keys: dict[str, str]) -> dict[str, Any] | None:
    return source and {key: getattr(source, name) for key, name in keys.items()}


def _to_attributes(record: dict[str, Any], keys: dict[str, str]) -> dict[str, Any]:
    return {keys[key]: value for key, value in record.items()}


def _encode_parameters(parameters: dict[str, Any]) -> dict[str, Any]:
    parameters = dict(parameters)
    if isinstance(metric := parameters.get("oob_score"), str):
        parameters["oob_score"] = {"scorer": metric}  # a bare string names a metric function
    elif callable(metric):
        name = next((name for name, function in _METRICS.items() if function is metric), None)
        parameters["oob_score"] = name or True
        if name is None:
            warn_caller(
                "The oob_score function is code, which a model file cannot store. The loaded "
                "model keeps oob_score_, but has oob_score=True. Set it again before a refit."
            )
    if callable(parameters.get("sampling_strategy")):
        parameters["sampling_strategy"] = "all"
        warn_caller(
            "The sampling_strategy callable is code, which a model file cannot store. The loaded "
            "model has the same predictions, but sampling_strategy='all'. Set it before a refit."
        )
    if callable(parameters.get("scoring")):
        parameters["scoring"] = None
        warn_caller(
            "The scoring callable is code, which a model file cannot store. The loaded model has "
            "the same predictions, but scoring=None. Set it again before a refit."
        )
    return parameters


def _decode_parameters(parameters: dict[str, Any]) -> dict[str, Any]:
    metric = parameters.get("oob_score")
    if isinstance(metric, str):
        return parameters | {"oob_score": _METRICS[metric]}
    if isinstance(metric, dict):
        return parameters | {"oob_score": metric["scorer"]}
    return parameters


def _encode_fitted(model: SavedModel) -> dict[str, Any]:
    state = model.state
    fitted: dict[str, Any] = {}
    if state.classes:
        fitted["classes"] = unwrap_outputs(state.classes)
    if state.out_of_bag is not None:
        fitted["oob_score"] = state.out_of_bag.score
        fitted[_get_oob_key(state.forest)] = state.out_of_bag.predictions
        if state.out_of_bag.intervals is not None:
            fitted["intervals"] = _to_record(state.out_of_bag.intervals, _INTERVAL_KEYS)
    if state.isolation is not None:
        fitted["offset"] = state.isolation.offset
        fitted["max_samples"] = state.isolation.sample_count
        fitted["average_path"] = state.isolation.average_path_length
        fitted["features_per_tree"] = state.isolation.features_per_tree
    if model.output_config is not None:
        fitted["output"] = model.output_config
    return fitted


def _get_oob_key(forest: Forest) -> str:
    return "oob_decision_function" if forest.n_classes else "oob_prediction"


def _decode_model(record: dict[str, Any]) -> SavedModel:
    schema, fitted = Schema.from_record(record["columns"]), record["fitted"]
    for key in fitted:
        require(key in _FITTED_KEYS, f"the fitted attribute {key!r}")
    forest = forests.from_record(record["forest"], schema)
    sampling = None if record["bag"] is None else _decode_sampling(record["bag"])
    classes = wrap_classes(fitted["classes"], len(forest.n_classes)) if forest.n_classes else ()
    require([labels.shape for labels in classes] == [(n,) for n in forest.n_classes], "classes")
    out_of_bag = None
    if "oob_score" in fitted:
        predictions = fitted[_get_oob_key(forest)]
        intervals = (
            _decode_intervals(fitted["intervals"], forest) if "intervals" in fitted else None
        )
        out_of_bag = OutOfBagResults(
            score=fitted["oob_score"], predictions=predictions, intervals=intervals
        )
    search = calibration = None
    if "tuning" in record:
        search, calibration = tuning.from_record(record["tuning"], forest)
    state = FittedState(
        schema=schema,
        forest=forest,
        sampling=sampling,
        classes=classes,
        leaf_targets=_decode_leaf_targets(record, forest, sampling),
        isolation=_decode_isolation(fitted, forest) if "offset" in fitted else None,
        out_of_bag=out_of_bag,
        search=search,
        calibration=calibration,
    )
    return SavedModel(
        class_name=record["estimator"],
        parameters=_decode_parameters(record["parameters"]),
        state=state,
        output_config=fitted.get("output"),
    )


def _decode_leaf_targets(
    record: dict[str, Any], forest: Forest, sampling: SamplingSpec | None
) -> LeafTargets | TiedTargets | None:
    if record["kept_targets"] is not None:
        leaf_targets = LeafTargets(**_to_attributes(record["kept_targets"], _LEAF_TARGETS_KEYS))
        leaf_targets.check(forest)
        return leaf_targets
    if record.get("tied_targets") is not None:
        tied_targets = TiedTargets(**_to_attributes(record["tied_targets"], _TIED_TARGETS_KEYS))
        tied_targets.check(forest, sampling)
        return tied_targets
    return None


def _decode_sampling(record: dict[str, Any]) -> SamplingSpec:
    sampling = SamplingSpec(**_to_attributes(record, _SAMPLING_KEYS))
    require(sampling.method in ("all", "bootstrap", "subsample"), "bag.kind")
    require(_is_integer(sampling.seed, 0, 2**63 - 1), "bag.seed")
    require(_is_integer(sampling.n_rows, 1, 2**31 - 1), "bag.n_rows")
    require(
        _is_integer(sampling.sample_count, int(sampling.method != "all"), 2**31 - 1),
        "bag.n_draws",
    )
    if sampling.fingerprint is not None:
        require(list(map(type, sampling.fingerprint)) == [int, int], "bag.fingerprint")
    if sampling.weights is not None:
        weights = read_checked_array(record, "weights", np.float64, (sampling.n_rows,), 0)
        require(weights.any(), "bag.weights")
    require(sampling.method == "bootstrap" or not sampling.samples_units, "bag.kind")
    if sampling.groups is not None:
        read_checked_array(record, "groups", np.int32, (sampling.n_rows,), 0, sampling.n_rows - 1)
    if sampling.strata is not None:
        _check_strata(record, sampling)
    return sampling


def _check_strata(record: dict[str, Any], sampling: SamplingSpec) -> None:
    shape = (len(record["stratum_counts"]),)
    counts = read_checked_array(record, "stratum_counts", np.int32, shape, 0)
    read_checked_array(record, "stratum_replace", np.uint8, shape, 0, 1)
    strata = read_checked_array(record, "strata", np.int32, (sampling.n_rows,), 0, shape[0] - 1)
    has_weight = True if sampling.weights is None else sampling.weights > 0
    require(((counts[strata] > 0) & has_weight).any(), "bag.stratum_counts")
    require(sampling.sample_count <= counts.sum() <= sampling.n_rows, "bag.stratum_counts")


def _decode_intervals(record: dict[str, Any], forest: Forest) -> IntervalCalibration:
    output_count = forest.value_count
    shape = (len(record["errors"]), output_count)
    read_checked_array(record, "errors", np.float64, shape)
    read_checked_array(record, "spreads", np.float64, (*shape, 2), 0)
    read_checked_array(record, "mean_spreads", np.float64, (output_count,), math.ulp(0))
    read_checked_array(record, "target_range", np.float64, (output_count, 2))
    return IntervalCalibration(**_to_attributes(record, _INTERVAL_KEYS))


def _decode_isolation(fitted: dict[str, Any], forest: Forest) -> IsolationScoring:
    require(forest.is_isolation_forest, "isolating")
    require(math.isfinite(fitted["offset"]), "offset")
    require(0 <= fitted["average_path"] < math.inf, "average_path")
    require(_is_integer(fitted["max_samples"], 1, 2**31 - 1), "max_samples")
    if (features_per_tree := fitted.get("features_per_tree")) is not None:
        require(_is_integer(features_per_tree, 1, forest.n_features), "features_per_tree")
    return IsolationScoring(
        sample_count=fitted["max_samples"],
        average_path_length=fitted["average_path"],
        features_per_tree=features_per_tree,
        offset=fitted["offset"],
    )


def _is_integer(value: object, min_value: int, max_value: int) -> bool:
    return type(value) is int and min_value <= value <= max_value
