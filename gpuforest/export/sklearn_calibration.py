"""A `ProbabilityCalibration` as scikit-learn's temperature scaling, which has no offset."""

from dataclasses import replace
from typing import Any

import numpy as np

from gpuforest._runtime.sklearn_hooks import set_temperature_scaling
from gpuforest.model.forest import Forest
from gpuforest.model.nodes import expand_leaf_values
from gpuforest.model.tuning import ProbabilityCalibration

# Added once per later class. It exceeds the rounding errors, so that ties go to the first class.
_TIE_MARGIN = 2.0**-43


def add_offset_to_leaves(forest: Forest, calibration: ProbabilityCalibration) -> Forest:
    """Return a host forest whose mean class fractions are proportional to `p + offset`."""
    if len(forest.n_classes) > 1 or forest.value_count < 2:
        raise ValueError(
            "scikit-learn calibrates only one output of two or more classes, and this model has "
            f"n_classes={forest.n_classes}. Use to_onnx or save."
        )
    host = forest.to_host()
    offsets = calibration.offsets[0] + _TIE_MARGIN * np.arange(forest.value_count)[::-1]
    values = (expand_leaf_values(host) + offsets) / (1 + offsets.sum())
    return replace(host, leaf_value=np.arange(host.n_leaves, dtype=np.int32), values=values)


def wrap_with_temperature(classifier: Any, calibration: ProbabilityCalibration) -> Any:
    """Return a fitted `CalibratedClassifierCV` of a classifier whose leaves include the offset."""
    from sklearn.calibration import CalibratedClassifierCV
    from sklearn.frozen import FrozenEstimator

    result = CalibratedClassifierCV(FrozenEstimator(classifier), method="temperature")
    for name in ("classes_", "n_features_in_", "feature_names_in_"):
        if hasattr(classifier, name):
            setattr(result, name, getattr(classifier, name))
    set_temperature_scaling(result, classifier, float(calibration.exponents[0]))
    return result
