"""Saving and loading estimators."""

import os
from typing import Any, BinaryIO

from sklearn.base import is_classifier

from gpuforest._runtime.sklearn_hooks import get_output_config, set_output_config
from gpuforest.estimators.base import BaseTreeEstimator
from gpuforest.estimators.isolation import IsolationForest
from gpuforest.estimators.parameters import PUBLIC_ESTIMATORS, check_parameters
from gpuforest.estimators.tuned import BaseTunedForest
from gpuforest.storage.forests import require
from gpuforest.storage.models import SavedModel, read_model, write_model


def save(estimator: BaseTreeEstimator, path: str | os.PathLike[str] | BinaryIO) -> None:
    state, class_name = estimator._get_state(), type(estimator).__name__
    if PUBLIC_ESTIMATORS.get(class_name) is not type(estimator):
        raise ValueError(
            f"Cannot save the subclass {class_name}: a model file contains no code. "
            "Pickle it instead."
        )
    check_parameters(estimator)  # `load` rejects invalid parameters
    model = SavedModel(
        class_name=class_name,
        parameters=estimator.get_params(deep=False),
        state=state,
        output_config=get_output_config(estimator),
    )
    write_model(model, path)


def load(path: str | os.PathLike[str] | BinaryIO) -> Any:
    """Load an estimator that `save` wrote. No code from the file is executed.

    Parameters
    ----------
    path : str, path-like or binary file object
        The model file. A file object is read from its position to its end, and stays open.

    Returns
    -------
    estimator : fitted estimator
        It selects its device at its first use.

    Raises
    ------
    ValueError
        If the file is corrupt or has a newer format version.

    Examples
    --------
    >>> import gpuforest
    >>> gpuforest.DecisionTreeClassifier().fit([[0], [1]], ["a", "b"]).save("tree.gpuforest")
    >>> gpuforest.load("tree.gpuforest").predict([[1]]).tolist()
    ['b']
    """
    return read_model(path, _build_estimator)


def _build_estimator(model: SavedModel) -> BaseTreeEstimator:
    require(model.class_name in PUBLIC_ESTIMATORS, "the estimator's name")
    estimator, state = PUBLIC_ESTIMATORS[model.class_name](**model.parameters), model.state
    check_parameters(estimator)
    require(is_classifier(estimator) == bool(state.classes), "n_classes")
    require(hasattr(estimator, "n_estimators") or state.forest.n_trees == 1, "the number of trees")
    require(isinstance(estimator, IsolationForest) == (state.isolation is not None), "offset")
    require(isinstance(estimator, BaseTunedForest) == (state.search is not None), "tuning")
    estimator._set_state(state)
    set_output_config(estimator, model.output_config)
    return estimator
