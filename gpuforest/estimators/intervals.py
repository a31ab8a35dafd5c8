"""`IntervalMixin`: the prediction intervals of the regression forests."""

from typing import Any

from gpuforest._runtime.arrays import Array
from gpuforest.estimators.base import BaseTreeEstimator
from gpuforest.estimators.parameters import with_parameters
from gpuforest.inspection.intervals import predict_intervals


@with_parameters
class IntervalMixin(BaseTreeEstimator):
    """Adds `predict_interval` to a regressor whose fit calls `calibrate_intervals`."""

    def predict_interval(self, X: Any, coverage: float = 0.9) -> Array:
        """Predict intervals that contain the targets of a given fraction of new samples.

        The width follows the quantiles in each sample's leaves, and is calibrated on the
        out-of-bag errors. A forest that has the parameter `oob_score` requires it to be set.

        Parameters
        ----------
        $X
        coverage : float, default=0.9
            The fraction, between 0 and 1. It holds on average over samples that are distributed
            like the training data, and not for each sample.

        Returns
        -------
        bounds : ndarray of shape (n_samples, 2) or (n_samples, n_outputs, 2)
            The lower and the upper bound.
            $device_output
        """
        with self._prediction_context(X, is_traversal_only=False) as (backend, state, dataset):
            bounds = predict_intervals(backend, state, dataset, coverage)
            return backend.asarray(bounds) if dataset.from_device else bounds
