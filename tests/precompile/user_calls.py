"""A program that runs the workloads and then other calls, and prints what only those compiled.

It needs its own process, in which no other test has loaded a compiled function.
"""

import importlib
import json
import pickle
import pkgutil
import sys
import warnings

import numpy as np
import pandas as pd
import scipy.sparse
from numba.extending import is_jitted

import gpuforest
from gpuforest.precompile.workloads import WORKLOADS, run_workload

ROW_COUNT = 120
ESTIMATOR_CLASSES = [
    getattr(gpuforest, name)
    for name in gpuforest.__all__
    if hasattr(getattr(gpuforest, name), "fit")
]


def list_entry_points():
    for package in ("model", "backends", "training", "inspection", "storage", "export"):
        path = importlib.import_module(f"gpuforest.{package}").__path__
        for module in pkgutil.walk_packages(path, f"gpuforest.{package}."):
            importlib.import_module(module.name)
    return {
        value
        for name, module in list(sys.modules.items())
        if name.startswith("gpuforest.")
        for value in vars(module).values()
        if is_jitted(value) and not value.targetoptions.get("no_cpython_wrapper")
    }


def list_signatures():
    return {f"{f.__name__}{args}" for f in list_entry_points() for args in f.signatures}


def make_inputs(rng):
    X = rng.normal(size=(ROW_COUNT, 3))
    read_only = X.astype(np.float32)
    read_only.flags.writeable = False
    frame = pd.DataFrame(X, columns=["a", "b", "c"]).assign(
        city=rng.choice(["x", "y", None], ROW_COUNT),
        code=[f"id{code}" for code in rng.integers(0, 50, ROW_COUNT)],
        day=pd.date_range("2020-01-01", periods=ROW_COUNT),
    )
    sparse = [scipy.sparse.csr_matrix(X * (X > 0)), scipy.sparse.csr_array(read_only)]
    return [X, read_only, np.asfortranarray(X)[:, ::2], (9 * X).astype(int), frame, *sparse]


def call_methods(model, X, y):
    for name in ("predict", "predict_proba", "score_samples", "transform", "apply", "shap_values"):
        if hasattr(model, name) and not (name == "shap_values" and scipy.sparse.issparse(X)):
            getattr(model, name)(X[:1])
            getattr(model, name)(X)
    getattr(model, "feature_importances_", None)
    model.decision_path(X)
    tree = model.estimators_[0] if hasattr(model, "estimators_") else model
    _ = tree.tree_.value, tree.get_depth()
    if hasattr(model, "proximity"):
        model.proximity(X)
    if hasattr(model, "score") and not scipy.sparse.issparse(X):
        gpuforest.permutation_importance(model, X, y, n_repeats=2)
        gpuforest.partial_dependence(model, X, [1], kind="both", grid_resolution=5)


def make_user_calls():
    rng = np.random.default_rng(1)
    targets, weights = rng.normal(size=ROW_COUNT), rng.random(ROW_COUNT)
    labels = np.where(targets > 0, "yes", "no")
    for X in make_inputs(rng):
        for estimator_class in ESTIMATOR_CLASSES:
            y = labels if "Classifier" in estimator_class.__name__ else targets
            model = estimator_class(device="cpu", random_state=0)
            if "n_estimators" in model.get_params():
                model.set_params(n_estimators=4)
            model.fit(X, y, sample_weight=weights).fit(X, y)
            call_methods(model, X, y)
            call_methods(pickle.loads(pickle.dumps(model)), X, y)
        params = {"n_estimators": 4, "device": "cpu", "oob_score": True}
        for limits in ({"max_leaf_nodes": 3}, {"ccp_alpha": 0.01}):
            gpuforest.RandomForestClassifier(**params, **limits).fit(X, labels)
        gpuforest.RandomForestClassifier(**params).fit(X, rng.integers(0, 12, ROW_COUNT))
        gpuforest.RandomForestRegressor(**params).fit(X, np.c_[targets, weights]).predict(X)
        regressor = gpuforest.RandomForestRegressor(**params, keep_targets=True).fit(X, targets)
        regressor.predict_quantiles(X, [0.5])


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for workload_name in WORKLOADS:
        run_workload(workload_name, "cpu")
    precompiled = list_signatures()
    unreached = sorted(f.__name__ for f in list_entry_points() if not f.signatures)
    make_user_calls()
    print(json.dumps({"unreached": unreached, "compiled": sorted(list_signatures() - precompiled)}))
