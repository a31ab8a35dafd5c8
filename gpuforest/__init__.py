"""Tree ensembles for GPU and CPU with scikit-learn's API and bit-identical results on both."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gpuforest.backends import DeviceFallbackWarning
from gpuforest.estimators.balanced import BalancedRandomForestClassifier
from gpuforest.estimators.embedding import RandomTreesEmbedding
from gpuforest.estimators.forest import (
    ExtraTreesClassifier,
    ExtraTreesRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
)
from gpuforest.estimators.isolation import IsolationForest
from gpuforest.estimators.tree import DecisionTreeClassifier, DecisionTreeRegressor
from gpuforest.estimators.tuned import TunedForestClassifier, TunedForestRegressor

if TYPE_CHECKING:
    from gpuforest.estimators.conversion import export_text, from_sklearn
    from gpuforest.estimators.dependence import partial_dependence
    from gpuforest.estimators.inspection import permutation_importance
    from gpuforest.estimators.persistence import load

__version__ = "0.1.0"
__all__ = [
    "BalancedRandomForestClassifier",
    "DecisionTreeClassifier",
    "DecisionTreeRegressor",
    "DeviceFallbackWarning",
    "ExtraTreesClassifier",
    "ExtraTreesRegressor",
    "IsolationForest",
    "RandomForestClassifier",
    "RandomForestRegressor",
    "RandomTreesEmbedding",
    "TunedForestClassifier",
    "TunedForestRegressor",
    "export_text",
    "from_sklearn",
    "load",
    "partial_dependence",
    "permutation_importance",
]

# Imported at first use, so that a program that only fits and predicts starts sooner.
_FUNCTION_MODULES = {
    "export_text": "estimators.conversion",
    "from_sklearn": "estimators.conversion",
    "load": "estimators.persistence",
    "partial_dependence": "estimators.dependence",
    "permutation_importance": "estimators.inspection",
}


def __getattr__(name: str) -> Any:
    if name in ("dask", "plot"):
        return import_module(f"{__name__}.{name}")
    if name in _FUNCTION_MODULES:
        return getattr(import_module(f"{__name__}.{_FUNCTION_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
