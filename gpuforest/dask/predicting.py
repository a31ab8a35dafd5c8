"""Lazy prediction on each partition of a Dask collection."""

from typing import Any

import dask.array
import numpy as np
from dask import delayed, is_dask_collection
from distributed import Client
from sklearn.utils.validation import check_is_fitted

from gpuforest._runtime.warning import defer_warnings, issue_worker_warnings
from gpuforest.dask.partitions import get_row_blocks, take_rows
from gpuforest.estimators.base import BaseTreeEstimator
from gpuforest.estimators.distributed import copy_for_workers

_METHODS = (
    "predict",
    "predict_proba",
    "predict_log_proba",
    "decision_function",
    "score_samples",
    "anomaly_score",
    "path_length",
    "transform",
    "apply",
    "shap_values",
)


def predict(
    model: BaseTreeEstimator, X: Any, method: str = "predict", *, client: Client | None = None
) -> Any:
    """Call a prediction method lazily on each partition of a Dask collection.

    One row is predicted immediately, to determine the dtype and shape of the result.

    Parameters
    ----------
    model : fitted estimator
        A gpuforest estimator.
    X : {Dask array, Dask dataframe} of shape (n_samples, n_features)
        The samples.
    method : str, default="predict"
        One of "predict", "predict_proba", "predict_log_proba", "decision_function",
        "score_samples", "anomaly_score", "path_length", "transform", "apply" and "shap_values".
    client : distributed.Client, default=None
        The client that predicts the first row. None uses the current scheduler.

    Returns
    -------
    result : Dask array of shape (n_samples, ...)
        The result of `model.<method>(X)`, with one block per partition of X.
    """
    available = [name for name in _METHODS if hasattr(model, name)]
    if method not in available:
        raise ValueError(f"method must be one of {available}, got {method!r}.")
    if not is_dask_collection(X):
        raise ValueError(
            f"X must be a Dask array or dataframe, got {type(X).__name__}. "
            f"Call model.{method}(X) on other data."
        )
    check_is_fitted(model)
    delayed_model, blocks = delay_model(model), get_row_blocks(X)
    for block in blocks:
        probe = delayed(defer_warnings)(_probe_result_type, delayed_model, method, block)
        meta, deferred = probe.compute(scheduler=client)
        issue_worker_warnings(deferred)
        if meta is not None:
            break
    else:
        raise ValueError("X has no rows.")
    lengths = X.chunks[0] if isinstance(X, dask.array.Array) else [np.nan] * len(blocks)
    results = [
        dask.array.from_delayed(
            delayed(_predict_block)(delayed_model, method, block, meta),
            (length, *meta.shape[1:]),
            meta=meta,
        )
        for block, length in zip(blocks, lengths, strict=True)
    ]
    return dask.array.concatenate(results)


def delay_model(model: BaseTreeEstimator) -> Any:
    """Return `model` as a single graph node, so that each worker receives it once."""
    return delayed(copy_for_workers(model), traverse=False)


def _probe_result_type(model: BaseTreeEstimator, method: str, block: Any) -> Any:
    """Return a result with zero rows, or None if `block` is empty."""
    if not block.shape[0]:
        return None
    result = getattr(model, method)(take_rows(block, slice(1)))
    if isinstance(result, list):
        raise ValueError(f"{method=} returns a list for several outputs, not an array.")
    return take_rows(result, slice(0))


def _predict_block(model: BaseTreeEstimator, method: str, block: Any, meta: Any) -> Any:
    return getattr(model, method)(block) if block.shape[0] else meta
