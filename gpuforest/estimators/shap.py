"""`ShapMixin`: SHAP values for the estimators whose leaves store an output."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from gpuforest._runtime.arrays import Array, to_host
from gpuforest.backends import Backend
from gpuforest.backends.device_selection import convert_output
from gpuforest.data.dataset import Dataset
from gpuforest.estimators.base import BaseTreeEstimator
from gpuforest.estimators.docstrings import expand_docstrings
from gpuforest.model.state import FittedState


@expand_docstrings
class ShapMixin(BaseTreeEstimator):
    """Adds `shap_values`, `shap_interaction_values`, `explain` and `expected_value_`."""

    def shap_values(self, X: Any, *, background: Any = None) -> Array:
        """Compute each feature's contribution to each prediction by TreeSHAP.

        A sample's SHAP values plus a base value equal its class probability, its predicted value
        or its path length. The base value is `expected_value_`, or the mean of that output over
        `background`. For a `TunedForestClassifier`, it is the probability before calibration.

        Parameters
        ----------
        $X
        $background

        Returns
        -------
        values : ndarray of shape (n_samples, n_features) or (n_samples, n_features, n_values)
            The last axis has the classes of a classifier or the outputs of a multi-output
            regressor. A multi-output classifier returns a list with one array per output.
            $device_output
        """
        from gpuforest.inspection.shap import split_by_output

        with self._prediction_context(X, is_traversal_only=False) as (backend, state, dataset):
            values, _ = self._compute_shap_values(backend, state, dataset, background)
            return split_by_output(convert_output(values, dataset), state.forest)

    def shap_interaction_values(self, X: Any, *, features: Any = None) -> Array:
        """Divide the path-dependent SHAP values into main effects and pairwise interactions.

        Each sample has a symmetric matrix, with the main effects on its diagonal and half of each
        interaction on either side. Its rows sum to the sample's `shap_values`.

        Parameters
        ----------
        $X
        features : array-like of str, int or bool, default=None
            The names, indices or mask of the features to keep. The result has their rows and
            columns of the full matrix, in the given order. None keeps all features.

        Returns
        -------
        values : ndarray of shape (n_samples, n_selected, n_selected[, n_values])
            The classes or outputs are arranged as in `shap_values`.
            $device_output

        Raises
        ------
        MemoryError
            If the result exceeds the host's memory, or for device input the GPU's free memory.
        """
        from gpuforest.data.names import resolve_features
        from gpuforest.inspection.shap import compute_interaction_values, split_by_output

        with self._prediction_context(X, is_traversal_only=False) as (backend, state, dataset):
            indices = resolve_features(features, state.schema.names, dataset.n_columns)
            with self._report_progress(dataset.n_rows, "row") as progress:
                values = compute_interaction_values(
                    backend, state.forest, dataset, indices, progress
                )
            return split_by_output(convert_output(values, dataset), state.forest)

    def explain(self, X: Any, *, background: Any = None) -> Any:
        """Compute SHAP values in the form that the plots of the `shap` package take.

        Parameters
        ----------
        $X
        $background

        Returns
        -------
        explanation : shap.Explanation
            The result of `shap_values` on the host, with base values, feature and class names,
            numeric `data` and readable `display_data`. A multi-output classifier returns a list
            with one explanation per output.

        Raises
        ------
        ImportError
            If shap is not installed.
        """
        from gpuforest.inspection.explanation import build_explanation
        from gpuforest.inspection.shap_preparation import compute_mean_value

        with self._prediction_context(X, is_traversal_only=False) as (backend, state, dataset):
            values, base_value = self._compute_shap_values(backend, state, dataset, background)
            if base_value is None:
                base_value = compute_mean_value(state.forest)
            return build_explanation(state, X, dataset, to_host(values), base_value)

    @property
    def expected_value_(self) -> Any:
        """The base value of path-dependent `shap_values`: the output when no feature is known."""
        from gpuforest.inspection.shap import compute_expected_value

        return compute_expected_value(self._apply_voting(self._get_state()))

    def _compute_shap_values(
        self, backend: Backend, state: FittedState, dataset: Dataset, background: Any
    ) -> tuple[Array, np.ndarray | None]:
        """Return the SHAP values, and the mean prediction on `background` if there is one."""
        from gpuforest.inspection.shap import compute_mean_prediction, compute_shap_values

        base_value = None
        if background is not None:
            with _name_background_in_errors():
                background = self._read_dataset(backend, state, background)
                # The traversal also detects infinities.
                base_value = compute_mean_prediction(backend, state.forest, background)
        with self._report_progress(dataset.n_rows, "row") as progress:
            values = compute_shap_values(backend, state.forest, dataset, background, progress)
        return values, base_value


@contextmanager
def _name_background_in_errors() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"background must be a valid X for this model. {error}") from error
