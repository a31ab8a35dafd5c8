"""Conversion of user input to a `Dataset`, targets and sample weights."""

from gpuforest.data.schema import Schema
from gpuforest.data.targets import read_groups, read_labels, read_regression_targets, read_weights
from gpuforest.data.training import read_training

__all__ = [
    "Schema",
    "read_groups",
    "read_labels",
    "read_regression_targets",
    "read_training",
    "read_weights",
]
