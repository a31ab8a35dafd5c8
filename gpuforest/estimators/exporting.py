"""`ExportMixin`: the methods that export a model to other runtimes."""

from contextlib import nullcontext
from typing import Any

from gpuforest._runtime.arrays import Array, is_on_device
from gpuforest._runtime.cuda_context import use_device
from gpuforest._runtime.threads import resolve_thread_count
from gpuforest.backends.device_selection import convert_output
from gpuforest.data.infinity import check_no_infinity
from gpuforest.estimators.base import BaseTreeEstimator
from gpuforest.estimators.docstrings import expand_docstrings
from gpuforest.export.category_codes import encode_dataset


@expand_docstrings
class ExportMixin(BaseTreeEstimator):
    """Adds ONNX and Treelite export to the classifiers, regressors and the isolation forest."""

    def to_onnx(self) -> Any:
        """Export the fitted model, with its column encoding, to ONNX. Requires the `onnx` extra.

        A model fitted on a frame has one 1-D input per column, under its name: strings for
        categories, with "" for missing, and float64 for numbers and for seconds since 1970. A model
        fitted on a numeric array has one float64 input `X`.

        Returns
        -------
        model : onnx.ModelProto
            Its outputs are `label` and `probabilities` for a classifier, `prediction` for a
            regressor, and `label` and `decision_function` for an isolation forest.

        Raises
        ------
        ValueError
            If ONNX cannot represent the model, as when it exceeds 2 GB.
        """
        from gpuforest.export.onnx_model import build_onnx_model

        return build_onnx_model(self._apply_voting(self._get_state()), type(self).__name__)

    def to_treelite(self) -> Any:
        """Export the fitted model to Treelite. Requires the `treelite` extra.

        Returns
        -------
        model : treelite.Model
            It takes the result of `encode_features`, and computes `predict_proba` for a classifier,
            `predict` for a regressor, and `anomaly_score` for an isolation forest.

        Raises
        ------
        ValueError
            If the splits' lists of categories would exceed 4 GiB, or for a
            `TunedForestClassifier`, whose calibration Treelite cannot represent.
        """
        from gpuforest.export.treelite_model import build_treelite_model

        return build_treelite_model(self._apply_voting(self._get_state()))

    def encode_features(self, X: Any) -> Array:
        """Convert X to the numeric matrix that the result of `to_treelite` takes.

        Parameters
        ----------
        $X

        Returns
        -------
        features : ndarray of shape (n_samples, n_features), dtype=float64
            Numbers, seconds and category codes, with NaN for missing values.
            $device_output
        """
        dataset = self._get_state().schema.read(X, type(self).__name__)
        values = dataset.values
        with use_device(values.device.id) if is_on_device(values) else nullcontext():
            check_no_infinity(dataset, resolve_thread_count(self.n_jobs))
            return convert_output(encode_dataset(dataset), dataset)
