"""Fitting a scikit-learn forest's gpuforest counterpart, on input that scikit-learn validated."""

import copy
from typing import Any

import narwhals as nw
import numpy as np
import scipy.sparse
from sklearn.utils import get_tags
from sklearn.utils.validation import validate_data

from gpuforest._runtime.sklearn_hooks import validate_parameters
from gpuforest.estimators.parameters import PUBLIC_ESTIMATORS


def fit_counterpart(estimator: Any, X: Any, y: Any, sample_weight: Any, previous: Any) -> Any:
    """Return the fitted gpuforest model. `previous` is the one that a warm start extends, or None.

    Raise ValueError or TypeError, with the reason, if scikit-learn must run instead.
    """
    validate_parameters(estimator)
    model_class = PUBLIC_ESTIMATORS[type(estimator).__name__]
    model = model_class() if previous is None else copy.copy(previous)
    model.set_params(**_translate_parameters(estimator, model, X))
    if scipy.sparse.issparse(y):
        raise ValueError("y is sparse.")
    if get_tags(estimator).target_tags.required:
        X, y = validate_data(estimator, X, y, multi_output=True, **_get_input_options(X))
    else:
        X = validate_data(estimator, X, **_get_input_options(X))
    return model.fit(X, y, sample_weight)


def read_input(estimator: Any, X: Any) -> Any:
    """Validate X for a prediction, with scikit-learn's errors and warnings."""
    return validate_data(estimator, X, reset=False, **_get_input_options(X))


def _get_input_options(X: Any) -> dict[str, Any]:
    # With float32, conversion to scikit-learn's trees is exact. gpuforest finds dense infinities.
    is_sparse = scipy.sparse.issparse(X)
    return {"dtype": np.float32, "accept_sparse": ["csr", "csc"], "ensure_all_finite": is_sparse}


def _translate_parameters(estimator: Any, model: Any, X: Any) -> dict[str, Any]:
    parameters, default_estimator = estimator.get_params(deep=False), type(estimator)()
    if _has_categorical_features(X, parameters.pop("categorical_features", None)):
        raise ValueError("gpuforest's categorical splits differ from scikit-learn's.")
    if callable(parameters.get("oob_score")):
        raise ValueError("gpuforest passes other arguments to a callable oob_score.")
    if type(estimator.estimator) is not type(default_estimator.estimator):
        raise ValueError(f"The tree class is {type(estimator.estimator).__name__}.")
    supported = model.get_params(deep=False).keys()
    for name in sorted(parameters.keys() - supported):  # from a later scikit-learn
        if repr(parameters[name]) != repr(getattr(default_estimator, name)):
            raise ValueError(f"gpuforest has no parameter {name}.")
    return {name: parameters[name] for name in parameters.keys() & supported}


def _has_categorical_features(X: Any, categorical_features: Any) -> bool:
    if not isinstance(categorical_features, str):
        return categorical_features is not None
    frame = nw.from_native(X, pass_through=True, eager_only=True)  # for "from_dtype"
    dtypes = frame.schema.dtypes() if isinstance(frame, nw.DataFrame) else ()
    return any(dtype in (nw.Categorical, nw.Enum) for dtype in dtypes)
