"""Every warning names the caller's line, so that the default filter shows it per call site."""

import ast
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline

import gpuforest
from gpuforest import IsolationForest, RandomForestClassifier, RandomTreesEmbedding
from tests.estimators.common import make_dataset, make_estimator

X, y = make_dataset(60)
FRAME = pd.DataFrame(X, columns=list("abcde"))
ABSENT_GPU = "cuda:99"


def make_forest(**parameters):
    return make_estimator(RandomForestClassifier, **{"device": "cpu"} | parameters)


def make_embedding():
    model = make_estimator(RandomTreesEmbedding, device=ABSENT_GPU, sparse_output=False)
    return model.set_output(transform="pandas")


def load_without_gpu(path):
    make_forest().fit(X, y).set_params(device=ABSENT_GPU).save(path)
    return gpuforest.load(path)


def fit_custom_metric():
    return make_forest(n_estimators=40, oob_score=lambda y_true, predicted: 0.0).fit(X, y)


def assert_warns_on_its_line(call, *args):
    with warnings.catch_warnings(record=True, action="always") as caught:
        call(*args)
    locations = {(warning.filename, warning.lineno) for warning in caught}
    assert locations == {(call.__code__.co_filename, call.__code__.co_firstlineno)}


CALLS = {
    "fallback": lambda path: make_forest(device=ABSENT_GPU).fit(X, y),
    "low_max_samples": lambda path: make_forest(max_samples=0.05).fit(X, y),
    "out_of_bag": lambda path: make_forest(n_estimators=1, oob_score=True).fit(X, y),
    "warm_start": lambda path: make_forest(warm_start=True).fit(X, y).fit(X, y),
    "fit_predict": lambda path: make_estimator(IsolationForest, max_samples=99).fit_predict(X),
    "wide_integers": lambda path: make_forest().fit([[0], [2**62], [2**62 + 1]], [0, 1, 2]),
    "predict": lambda path: make_forest().fit(FRAME, y).predict(X),
    "score": lambda path: make_forest().fit(FRAME, y).score(X, y),
    "shap_values": lambda path: make_forest().fit(FRAME, y).shap_values(X),
    "importance": lambda path: gpuforest.permutation_importance(make_forest().fit(FRAME, y), X, y),
    "set_output": lambda path: make_embedding().fit_transform(X),
    "pipeline": lambda path: make_pipeline(make_embedding(), make_forest()).fit(X, y),
    "columns": lambda path: make_column_transformer((make_embedding(), [0, 1])).fit(X),
    "cross_validation": lambda path: cross_val_score(make_forest(device=ABSENT_GPU), X, y, cv=2),
    "save": lambda path: fit_custom_metric().save(path),
    "load": lambda path: load_without_gpu(path).predict(X),
    "property": lambda path: load_without_gpu(path).device_,
    "one_row_r2": lambda path: gpuforest.DecisionTreeRegressor().fit(X, y).score(X[:1], y[:1]),
}


@pytest.mark.parametrize("name", CALLS)
def test_warning_at_any_depth_names_callers_line(name, tmp_path):
    assert_warns_on_its_line(CALLS[name], tmp_path / "model")


def test_warning_under_default_filter_shows_once_per_call_site():
    model = make_forest().fit(FRAME, y)
    with warnings.catch_warnings(record=True, action="default") as caught:
        for _ in range(3):
            model.predict(np.asarray(X))
            model.predict(np.asarray(X))
    assert len(caught) == 2


def test_package_outside_warning_module_never_calls_warn():
    callers = {
        path.name
        for path in Path(gpuforest.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("warnings.warn", "warn")
    }
    assert callers == {"warning.py"}
