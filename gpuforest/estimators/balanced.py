"""The random forest whose trees sample the classes evenly."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.exceptions import DataConversionWarning
from sklearn.utils import Tags

from gpuforest._runtime.arrays import to_host
from gpuforest._runtime.warning import warn_caller
from gpuforest.backends.arithmetic import sum_by_class
from gpuforest.backends.config import Targets, TrainingConfig
from gpuforest.data.columns import to_same_device
from gpuforest.data.dataset import Dataset
from gpuforest.estimators.base import Classes
from gpuforest.estimators.forest import ForestClassifier
from gpuforest.estimators.parameters import BALANCED_PARAMS, public_estimator
from gpuforest.estimators.sampling_strategy import resolve_class_counts, stratify_sampling
from gpuforest.model.sampling import SamplingSpec


@public_estimator(BALANCED_PARAMS)
class BalancedRandomForestClassifier(ForestClassifier):
    """A random forest for imbalanced classes (Chen, Liaw and Breiman 2004).

    Each tree is grown on equally many samples of each class, so the probabilities are those of a
    population with equal class frequencies. The parameters are imbalanced-learn's.

    $parameters

    Attributes
    ----------
    $forest_classifier_attributes

    Examples
    --------
    >>> from sklearn.datasets import make_classification
    >>> from gpuforest import BalancedRandomForestClassifier
    >>> X, y = make_classification(2000, weights=[0.95], random_state=0)
    >>> forest = BalancedRandomForestClassifier(oob_score="balanced_accuracy", random_state=0)
    >>> forest.fit(X, y).oob_score_ > 0.8
    True
    """

    bootstrap: bool = False
    sampling_strategy: Any = "all"
    replacement: bool = True

    def _has_row_samples(self) -> bool:
        return True

    def _select_sampling(self, all_rows: SamplingSpec) -> SamplingSpec:
        return all_rows  # the strata need the class labels, so `_stratify` follows

    def _build_training_config(
        self, dataset: Dataset, y: Any, all_rows: SamplingSpec, known_classes: Classes
    ) -> tuple[TrainingConfig, Classes]:
        config, classes = super()._build_training_config(dataset, y, all_rows, known_classes)
        assert config.targets is not None
        if len(classes) > 1:
            raise ValueError(f"{type(self).__name__} requires one output, y has {len(classes)}.")
        if len(getattr(y, "shape", ())) == 2:
            message = "A column-vector y was passed when a 1d array was expected."
            warn_caller(message, DataConversionWarning)
        sampling = self._stratify(config.sampling, config.targets, classes[0])
        if sampling.weights is not config.sampling.weights:
            sampling = self._add_fingerprint(dataset, config.targets, sampling)
        return replace(config, sampling=sampling), classes

    def _stratify(
        self, all_rows: SamplingSpec, targets: Targets, classes: np.ndarray
    ) -> SamplingSpec:
        labels, weights, strategy = targets.values[:, 0], all_rows.weights, self.sampling_strategy
        weighted_labels = labels if weights is None else labels[to_same_device(labels, weights > 0)]
        if callable(strategy):
            strategy = strategy(classes[to_host(weighted_labels)])
            if not isinstance(strategy, dict):
                raise ValueError(f"sampling_strategy(y) must return a dict, got {strategy!r}.")
        sizes = sum_by_class(weighted_labels, None, len(classes))
        counts = resolve_class_counts(strategy, sizes, classes)
        sampling = stratify_sampling(all_rows, labels, sizes, counts, bool(self.replacement))
        if targets.balance_each_tree:  # its weights replace those that balance mixed groups
            sampling = replace(sampling, weights=weights)
        if self.bootstrap:
            sample_count = min(self._resolve_sample_count(sampling), sampling.sample_count)
            return replace(sampling, replace=True, sample_count=sample_count)
        if self.oob_score:
            self._require_out_of_bag_rows(sizes, counts, classes)
        return sampling

    def _require_out_of_bag_rows(
        self, class_sizes: np.ndarray, class_counts: dict[int, int], classes: np.ndarray
    ) -> None:
        complete = [
            index
            for index, size in enumerate(class_sizes.tolist())
            if size and class_counts.get(index, size) == size
            if not (self.replacement and index in class_counts)
        ]
        if complete:
            raise ValueError(
                f"oob_score needs out-of-bag rows of each class, but every tree has all rows of "
                f"the classes {classes[complete][:10].tolist()}. Set bootstrap=True, or "
                "sampling_strategy='all' with replacement=True."
            )

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        assert tags.classifier_tags is not None
        tags.target_tags.multi_output = tags.classifier_tags.multi_label = False
        return tags
