"""Adapters that build each compared library's models and run its calls."""

import logging
import pickle
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from importlib import import_module
from importlib.util import find_spec
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import pandas as pd
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.inspection import partial_dependence, permutation_importance
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.utils.validation import has_fit_parameter

import gpuforest.accel
from bench.data import BenchmarkData, find_text_columns

GPUFOREST_NAME = "gpuforest"
QUANTILES = [0.1, 0.5, 0.9]
PARAM_GRID = {"max_depth": [2, 4, 8, 12, 16], "max_features": [2, 4, 6, 8]}
SHAP_ROWS, PROXIMITY_ROWS, PERMUTED_ROWS = 50, 2_000, 10_000
DEPENDENCE_ROWS = 2_000
BACKGROUND_ROWS, INTERVENTIONAL_ROWS = 100, 256


class FallbackError(Exception):
    """A call ran on a different device or implementation than the one requested."""


@dataclass
class CallContext:
    """One library's model and the dataset that it is measured on."""

    model: Any
    data: BenchmarkData
    file: Path
    cache: dict[str, Any] = field(default_factory=dict)  # filled by the untimed warm-up call

    def __post_init__(self) -> None:
        self.row = self.data.X_test[:1]
        self.subset = self.data.head(PERMUTED_ROWS)


def _fit(ctx: CallContext) -> None:
    options = {} if ctx.data.weights is None else {"sample_weight": ctx.data.weights}
    if ctx.data.groups is not None and has_fit_parameter(ctx.model, "groups"):  # peers lack it
        options["groups"] = ctx.data.groups
    ctx.model.fit(ctx.data.X, *[ctx.data.y] * (ctx.data.task != "anomaly"), **options)


def _make_method_call(name: str) -> Callable[[CallContext], Any]:
    return lambda ctx: getattr(ctx.model, name)(ctx.data.X_test)


def _make_permutation_call(function: Callable[..., Any]) -> Callable[[CallContext], Any]:
    return lambda ctx: function(
        ctx.model, ctx.subset.X_test, ctx.subset.y_test, n_repeats=2, random_state=0
    )


def _make_dependence_calls(function: Callable[..., Any]) -> dict[str, Callable[[CallContext], Any]]:
    def make_call(features: list[int], grid_resolution: int) -> Callable[[CallContext], Any]:
        options = {"grid_resolution": grid_resolution, "method": "brute"}
        return lambda ctx: function(
            ctx.model, ctx.data.X_test[:DEPENDENCE_ROWS], features, **options
        )

    return {"dependence": make_call([0], 100), "dependence_pair": make_call([0, 1], 20)}


def _run_grid_search(ctx: CallContext) -> None:
    GridSearchCV(ctx.model, PARAM_GRID, cv=KFold(5), error_score="raise").fit(
        ctx.data.X, ctx.data.y
    )


def _run_sklearn_script(ctx: CallContext) -> Any:
    """Fit and predict with scikit-learn's class, as an unchanged script does."""
    estimator_class = getattr(import_module("sklearn.ensemble"), type(ctx.model).__name__)
    names = ("n_estimators", "n_jobs", "random_state")
    model = estimator_class(**{name: getattr(ctx.model, name) for name in names})
    return model.fit(ctx.data.X, ctx.data.y).predict(ctx.data.X_test)


def _run_accelerated_script(ctx: CallContext) -> Any:
    gpuforest.accel.install()
    try:
        return _run_sklearn_script(ctx)
    finally:
        gpuforest.accel.uninstall()


def _recompute_importances(ctx: CallContext) -> Any:
    ctx.model.forest_._cache.clear()  # otherwise repeated calls only read the cache
    return ctx.model.feature_importances_


def _get_record(ctx: CallContext) -> dict[str, Any]:
    if "record" not in ctx.cache:
        (ctx.cache["record"],) = ctx.row.to_dict("records")
    return ctx.cache["record"]


def _from_sklearn(ctx: CallContext) -> Any:
    if "converted" not in ctx.cache:
        ctx.cache["converted"] = ctx.model.to_sklearn()
    return gpuforest.from_sklearn(ctx.cache["converted"])


def _get_tree_explainer(ctx: CallContext, has_background: bool = False) -> Any:
    key = "interventional explainer" if has_background else "explainer"
    if key not in ctx.cache:
        background = ctx.data.X[:BACKGROUND_ROWS] if has_background else None
        ctx.cache[key] = import_module("shap").TreeExplainer(ctx.model, background)
    return ctx.cache[key]


Calls = dict[str, Callable[[CallContext], Any]]
BASIC_CALLS: Calls = {
    "fit": _fit,
    "one_row": lambda ctx: (
        ctx.model.score_samples if ctx.data.task == "anomaly" else ctx.model.predict
    )(ctx.row),
    "score": lambda ctx: ctx.model.score(ctx.data.X_test, ctx.data.y_test),
    "grid_search": _run_grid_search,
    **{name: _make_method_call(name) for name in ("predict", "predict_proba", "score_samples")},
}
SKLEARN_CALLS: Calls = BASIC_CALLS | {
    **{
        name: _make_method_call(name)
        for name in ("predict_log_proba", "decision_function", "transform")
    },
    **{name: _make_method_call(name) for name in ("apply", "decision_path")},
    "one_record": lambda ctx: ctx.model.predict(pd.DataFrame([_get_record(ctx)])),
    "accel": _run_sklearn_script,
    "fit_transform": lambda ctx: clone(ctx.model).fit_transform(ctx.data.X),
    "importances": lambda ctx: ctx.model.feature_importances_,
    "pruning_path": lambda ctx: ctx.model.cost_complexity_pruning_path(ctx.data.X, ctx.data.y),
    "permutation_importance": _make_permutation_call(permutation_importance),
    **_make_dependence_calls(partial_dependence),
    "save": lambda ctx: ctx.file.write_bytes(pickle.dumps(ctx.model, pickle.HIGHEST_PROTOCOL)),
    "load": lambda ctx: pickle.loads(ctx.file.read_bytes()),
    "to_onnx": lambda ctx: import_module("skl2onnx").to_onnx(ctx.model, ctx.row),
    "to_treelite": lambda ctx: import_module("treelite.sklearn").import_model(ctx.model),
}
GPUFOREST_CALLS: Calls = SKLEARN_CALLS | {
    **{name: _make_method_call(name) for name in ("anomaly_score", "path_length")},
    "one_record": lambda ctx: ctx.model.predict(_get_record(ctx)),
    "accel": _run_accelerated_script,
    "importances": _recompute_importances,
    "shap_values": lambda ctx: ctx.model.shap_values(ctx.data.X_test[:SHAP_ROWS]),
    "shap_interactions": lambda ctx: ctx.model.shap_interaction_values(ctx.data.X_test[:SHAP_ROWS]),
    "shap_background": lambda ctx: ctx.model.shap_values(
        ctx.data.X_test[:INTERVENTIONAL_ROWS], background=ctx.data.X[:BACKGROUND_ROWS]
    ),
    "explain": lambda ctx: ctx.model.explain(ctx.data.X_test[:SHAP_ROWS]),
    "predict_quantiles": lambda ctx: ctx.model.predict_quantiles(ctx.data.X_test, QUANTILES),
    "predict_interval": _make_method_call("predict_interval"),
    "proximity": lambda ctx: ctx.model.proximity(ctx.data.X_test[:PROXIMITY_ROWS]),
    "nearest": lambda ctx: ctx.model.nearest(ctx.data.X_test, ctx.data.X),
    "permutation_importance": _make_permutation_call(gpuforest.permutation_importance),
    **_make_dependence_calls(gpuforest.partial_dependence),
    "oob_permutation_importance": lambda ctx: ctx.model.oob_permutation_importance(
        ctx.data.X, ctx.data.y
    ),
    "save": lambda ctx: ctx.model.save(ctx.file),
    "load": lambda ctx: gpuforest.load(ctx.file),
    "to_sklearn": lambda ctx: ctx.model.to_sklearn(),
    "from_sklearn": _from_sklearn,
    "to_onnx": lambda ctx: ctx.model.to_onnx(),
    "to_treelite": lambda ctx: ctx.model.to_treelite(),
    "encode_features": _make_method_call("encode_features"),
}
SHAP_CALLS: Calls = {
    "shap_values": lambda ctx: _get_tree_explainer(ctx).shap_values(
        ctx.data.X_test[:SHAP_ROWS], check_additivity=False
    ),
    "shap_interactions": lambda ctx: _get_tree_explainer(ctx).shap_interaction_values(
        ctx.data.X_test[:SHAP_ROWS]
    ),
    "shap_background": lambda ctx: _get_tree_explainer(ctx, has_background=True).shap_values(
        ctx.data.X_test[:INTERVENTIONAL_ROWS], check_additivity=False
    ),
    "explain": lambda ctx: _get_tree_explainer(ctx)(
        ctx.data.X_test[:SHAP_ROWS], check_additivity=False
    ),
}
XGBOOST_CALLS: Calls = {
    "shap_values": lambda ctx: ctx.model.predict(ctx.data.X_test[:SHAP_ROWS], pred_contribs=True),
    "shap_interactions": lambda ctx: ctx.model.predict(
        ctx.data.X_test[:SHAP_ROWS], pred_interactions=True
    ),
}
QUANTILE_FOREST_CALLS: Calls = {
    "predict_quantiles": lambda ctx: ctx.model.predict(ctx.data.X_test, quantiles=QUANTILES),
    "predict_interval": lambda ctx: ctx.model.predict(ctx.data.X_test, quantiles=[0.05, 0.95]),
}


@dataclass(frozen=True)
class Library:
    name: str  # the package to import, with an optional suffix after a hyphen
    modules: tuple[str, ...]  # modules that define its estimators
    calls: Calls
    device: str = "cpu"
    uses_jit: bool = False  # only a full-size call compiles everything
    measures_startup: bool = False  # time the first calls in a new process
    accepts_sparse: bool = False
    is_gpu_peer: bool = False  # compared only in runs on a GPU
    name_map: tuple[tuple[str, str | None], ...] = ()  # estimators and parameters; None omits one

    @property
    def is_installed(self) -> bool:
        return find_spec(self.name.partition("-")[0]) is not None

    def build_model(self, estimator: str, params: dict[str, Any], data: BenchmarkData) -> Any:
        """Return an unfitted model, or None if the library lacks `estimator` or rejects `data`."""
        if hasattr(data.X, "__cuda_array_interface__") and self.device == "cpu":
            return None
        if hasattr(data.X, "tocsr") and not self.accepts_sparse:
            return None
        name_map = dict(self.name_map)
        name = name_map.get(estimator, estimator) or ""
        if self.name != GPUFOREST_NAME:
            name = name.replace("TunedForest", "RandomForest")
        candidates = (getattr(import_module(module), name, None) for module in self.modules)
        if (estimator_class := next(filter(None, candidates), None)) is None:
            return None
        params = {new: value for key, value in params.items() if (new := name_map.get(key, key))}
        if self.modules == (GPUFOREST_NAME,):
            return estimator_class(**params, device=self.device)
        if estimator.startswith("DecisionTree"):
            params.pop("n_jobs", None)
        if not data.has_text:
            return estimator_class(**params)
        one_hot = (
            OneHotEncoder(handle_unknown="ignore", sparse_output=False),
            find_text_columns(data.X),
        )
        return make_pipeline(
            make_column_transformer(one_hot, remainder="passthrough"), estimator_class(**params)
        )

    def synchronize(self) -> None:
        if self.device != "cpu":
            import_module("cupy").cuda.runtime.deviceSynchronize()

    @contextmanager
    def raise_on_fallback(self) -> Iterator[None]:
        """Raise FallbackError on a fallback, which gpuforest warns of and sklearnex only logs."""
        logger, log = logging.getLogger("sklearnex"), BufferingHandler(2**31)
        level, handlers = logger.level, logger.handlers
        logger.handlers = [log]
        logger.setLevel(logging.INFO)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # e.g. warnings about the small warm-up dataset
                warnings.simplefilter("error", gpuforest.DeviceFallbackWarning)
                yield
        except gpuforest.DeviceFallbackWarning as warning:
            raise FallbackError(str(warning)) from None
        finally:
            logger.handlers = handlers
            logger.setLevel(level)
        for record in log.buffer:
            if "fallback" in record.getMessage():
                raise FallbackError("sklearnex fell back to scikit-learn")


def make_gpuforest_library(device: str) -> Library:
    return Library(
        GPUFOREST_NAME,
        (GPUFOREST_NAME,),
        GPUFOREST_CALLS,
        device,
        uses_jit=True,
        measures_startup=True,
        accepts_sparse=True,
    )


def _make_nvforest_call(name: str) -> Callable[[CallContext], Any]:
    """nvForest only predicts, so it runs the forest that gpuforest has fitted."""

    def predict(ctx: CallContext) -> Any:
        if "nvforest" not in ctx.cache:
            load = import_module("nvforest").load_from_sklearn
            ctx.cache["nvforest"] = load(ctx.model.to_sklearn(), device="gpu")
        return getattr(ctx.cache["nvforest"], name)(ctx.data.X_test)

    return predict


_SKLEARN_MODULES = ("sklearn.ensemble", "sklearn.tree")
PEERS = [
    Library("sklearn", _SKLEARN_MODULES, SKLEARN_CALLS, measures_startup=True, accepts_sparse=True),
    Library("sklearnex", ("sklearnex.ensemble",), BASIC_CALLS, measures_startup=True),
    Library(
        "cuml", ("cuml.ensemble",), BASIC_CALLS, "cuda", uses_jit=True, name_map=(("n_jobs", None),)
    ),
    Library(
        "mojolearn",
        ("mojolearn",),
        BASIC_CALLS,
        "cuda",
        uses_jit=True,
        is_gpu_peer=True,
        name_map=(("n_jobs", None),),
    ),
    Library(
        "nvforest",
        (GPUFOREST_NAME,),
        {name: _make_nvforest_call(name) for name in ("predict", "predict_proba")},
        "cuda",
        uses_jit=True,
        is_gpu_peer=True,
    ),
    replace(make_gpuforest_library("cpu"), name=f"{GPUFOREST_NAME}-cpu", is_gpu_peer=True),
    Library(
        "coniferest",
        ("coniferest.isoforest",),
        {name: BASIC_CALLS[name] for name in ("fit", "one_row", "score_samples")},
        name_map=(("n_estimators", "n_trees"), ("random_state", "random_seed")),
    ),
    Library("shap", _SKLEARN_MODULES, SHAP_CALLS),
    Library("xgboost", ("bench.xgboost_forest",), XGBOOST_CALLS),
    Library("imblearn", ("imblearn.ensemble",), BASIC_CALLS),
    Library(
        "quantile_forest",
        ("quantile_forest",),
        QUANTILE_FOREST_CALLS,
        name_map=(("RandomForestRegressor", "RandomForestQuantileRegressor"),),
    ),
]
