"""Methods for scikit-learn's forest classes that delegate to a gpuforest model.

The classes are patched in place, so `type`, `isinstance` and pickles are unaffected. An estimator
gets scikit-learn's trees when its `estimators_` is first read. The caller may then modify them, so
from then on scikit-learn predicts.
"""

import copy
import logging
from collections.abc import Callable
from functools import wraps
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import sklearn.ensemble

from gpuforest._runtime import sklearn_hooks
from gpuforest.accel.fitting import fit_counterpart, read_input
from gpuforest.accel.patches import Patches

type Method = Callable[..., Any]

logger = logging.getLogger("gpuforest.accel")

# scikit-learn derives its other predictions from these, and from `classes_` or `offset_`.
_PREDICTION_METHODS = {
    sklearn.ensemble.RandomForestClassifier: ("predict_proba", "apply", "decision_path"),
    sklearn.ensemble.ExtraTreesClassifier: ("predict_proba", "apply", "decision_path"),
    sklearn.ensemble.RandomForestRegressor: ("predict", "apply", "decision_path"),
    sklearn.ensemble.ExtraTreesRegressor: ("predict", "apply", "decision_path"),
    sklearn.ensemble.RandomTreesEmbedding: ("transform", "apply", "decision_path"),
    sklearn.ensemble.IsolationForest: ("score_samples",),
}
_TREE_ATTRIBUTES = {"estimators_", "estimator_", "estimators_features_"} | set(
    sklearn_hooks.ISOLATION_ATTRIBUTES
)
_OPTIONAL_ATTRIBUTES = {
    "one_hot_encoder_",
    "oob_score_",
    "oob_prediction_",
    "oob_decision_function_",
}

# Not an attribute of the estimator, so that its pickle needs no gpuforest.
_models: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def patch_forests(patches: Patches) -> None:
    for cls, method_names in _PREDICTION_METHODS.items():
        for name in method_names:
            method = _wrap_prediction(getattr(cls, name))
            if name == "transform":
                method = sklearn_hooks.wrap_output(method)
            patches.set(cls, name, method)
        if cls is sklearn.ensemble.RandomTreesEmbedding:  # its `fit` calls `fit_transform`
            patches.set(cls, "fit_transform", _wrap_fit(cls.fit_transform))
        else:
            patches.set(cls, "fit", _wrap_fit(cls.fit))
        if hasattr(cls, "feature_importances_"):
            getter = _wrap_getter(cls.feature_importances_.fget, lambda m: m.feature_importances_)
            patches.set(cls, "feature_importances_", property(getter))
        patches.set(cls, "estimators_samples_", _wrap_samples(cls.estimators_samples_.fget))
        patches.set(cls, "__len__", _wrap_getter(cls.__len__, len))
        patches.set(cls, "__getstate__", _wrap_getstate(cls.__getstate__))
        patches.set(cls, "__getattr__", _get_missing_attribute)


def release_models() -> None:
    """Make every estimator independent of the patches."""
    for estimator in list(_models):
        _release_model(estimator)


def _release_model(estimator: Any) -> None:
    if _get_active_model(estimator) is not None:
        vars(estimator).update(_convert_attributes(estimator))
    _models.pop(estimator, None)


def _get_active_model(estimator: Any) -> Any:
    """Return the model that predicts for `estimator`, or None if scikit-learn's trees do."""
    return None if "estimators_" in vars(estimator) else _models.get(estimator)


def _convert_attributes(estimator: Any) -> dict[str, Any]:
    """Return the attributes of the converted model, except those that the caller has assigned."""
    model, current = _models[estimator], vars(estimator)
    fitted = model._get_state().get_attributes()
    return {
        name: value
        for name, value in vars(model.to_sklearn()).items()
        if name not in current or (name in fitted and current[name] is fitted[name])
    }


def _get_missing_attribute(estimator: Any, name: str) -> Any:
    if name == "one_hot_encoder_" and hasattr(type(_models.get(estimator)), name):
        vars(estimator)[name] = _models[estimator].one_hot_encoder_
    elif name in _TREE_ATTRIBUTES and estimator in _models:
        logger.info("%s.%s was read: converting the trees", type(estimator).__name__, name)
        vars(estimator).update(_convert_attributes(estimator))
    return object.__getattribute__(estimator, name)  # also repeats a property's NotFittedError


def _has_converted_trees(estimator: Any) -> bool:
    """Return whether some trees lack the seeds from which scikit-learn derives their samples."""
    return any(tree.random_state is None for tree in vars(estimator).get("estimators_", ()))


def _wrap_fit(original: Method) -> Method:
    @wraps(original)
    def fit(self: Any, X: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            _fit_model(self, X, *args, **kwargs)
        except (ValueError, TypeError) as error:  # scikit-learn raises its own for invalid input
            _log_fallback(self, original, str(error))
        else:
            _log_call(self, original)
            return self.transform(X) if original.__name__ == "fit_transform" else self
        if self.warm_start:
            _release_model(self)
            if self.oob_score and _has_converted_trees(self):
                del self.estimators_  # their out-of-bag rows are unknown to scikit-learn
        try:
            return original(self, X, *args, **kwargs)
        finally:
            if "estimators_" in vars(self):  # otherwise the fit failed, and the last one remains
                _models.pop(self, None)

    return fit


def _fit_model(estimator: Any, X: Any, y: Any = None, sample_weight: Any = None) -> None:
    if type(estimator) not in _PREDICTION_METHODS:
        raise ValueError("A subclass may depend on scikit-learn's implementation.")
    if estimator.warm_start and "estimators_" in vars(estimator):
        raise ValueError("warm_start extends scikit-learn's trees.")
    previous = _models.get(estimator) if estimator.warm_start else None
    model = fit_counterpart(estimator, X, y, sample_weight, previous)
    for name in _TREE_ATTRIBUTES | _OPTIONAL_ATTRIBUTES:
        vars(estimator).pop(name, None)
    state = model._get_state()
    vars(estimator).update(sklearn_hooks.get_numeric_fit_attributes() | state.get_attributes())
    if type(estimator) is sklearn.ensemble.RandomTreesEmbedding:
        sklearn_hooks.set_feature_count_out(estimator, state.forest.n_leaves)
    _models[estimator] = model


def _wrap_prediction(original: Method) -> Method:
    name = original.__name__

    @wraps(original)
    def predict(self: Any, X: Any) -> Any:
        if (model := _get_active_model(self)) is None:
            _log_fallback(self, original, "The estimator has scikit-learn's trees.")
            return original(self, X)
        values = read_input(self, X)
        model.n_jobs = self.n_jobs
        if name == "transform":
            model.sparse_output = self.sparse_output
        try:
            with sklearn.config_context(transform_output="default"):
                result = getattr(model, name)(values)
        except ValueError as error:  # an infinity, which scikit-learn's isolation forest accepts
            _log_fallback(self, original, str(error))
            return original(copy.copy(self), X)
        _log_call(self, original)
        return result.astype(np.intp) if name == "apply" else result

    return predict


def _wrap_getter(original: Method, get_from_model: Method) -> Method:
    @wraps(original)
    def get_value(self: Any) -> Any:
        model = _get_active_model(self)
        return original(self) if model is None else get_from_model(model)

    return get_value


def _wrap_samples(original: Method) -> property:
    @wraps(original)
    def get_samples(self: Any) -> Any:
        model = _models.get(self)
        if model is not None and len(model) == len(self):
            return model.estimators_samples_
        if _has_converted_trees(self):
            raise AttributeError("The row samples of trees that gpuforest grew were discarded.")
        return original(self)

    return property(get_samples)


def _wrap_getstate(original: Method) -> Method:
    @wraps(original)
    def get_state(self: Any) -> dict[str, Any]:
        is_active = _get_active_model(self) is not None
        return original(self) | (_convert_attributes(self) if is_active else {})

    return get_state


def _log_call(estimator: Any, method: Method) -> None:
    if logger.isEnabledFor(logging.INFO):
        class_name, device = type(estimator).__name__, _models[estimator].device_
        logger.info("%s.%s ran on gpuforest (%s)", class_name, method.__name__, device)


def _log_fallback(estimator: Any, method: Method, reason: str) -> None:
    class_name = type(estimator).__name__
    logger.info("%s.%s falls back to scikit-learn. %s", class_name, method.__name__, reason)
