"""A small model of each estimator; together they use every feature of the file format.

`python -m tests.storage.samples` saves them for the current format version. The files of an
existing version are never rewritten: later releases must load them unchanged.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.base import is_classifier

import gpuforest
from gpuforest.storage.archive import VERSION

SAVED_DIRECTORY = Path(__file__).parent / "saved"
# (n_outputs, parameters) by estimator name.
_CONFIGS = {
    "DecisionTreeClassifier": (2, {"max_depth": 4, "criterion": "entropy"}),
    "DecisionTreeRegressor": (1, {"max_depth": 3, "criterion": "absolute_error"}),
    "RandomForestClassifier": (1, {"voting": "hard", "class_weight": {"low": 2}, "max_depth": 4}),
    "RandomForestRegressor": (1, {"min_samples_leaf": 4, "keep_targets": True}),
    "ExtraTreesClassifier": (1, {"bootstrap": True, "max_samples": 10, "oob_score": True}),
    "ExtraTreesRegressor": (2, {"n_estimators": 6}),
    "IsolationForest": (1, {"max_samples": 16, "max_features": 3, "contamination": 0.1}),
    "RandomTreesEmbedding": (1, {"max_depth": 2}),
}
NAMES = list(_CONFIGS)
_TUNED_CONFIGS = {  # from version 2
    "TunedForestClassifier": (2, {"n_estimators": 8}),
    "TunedForestRegressor": (1, {"n_estimators": 16, "scoring": "neg_mean_absolute_error"}),
}
TUNED_NAMES = list(_TUNED_CONFIGS)
TEXT_SAMPLE = "RandomForestRegressor-text"  # from version 2: text formats and tied targets


def sample_rows(steps=range(100, 108)):
    steps = np.array(steps)
    colors = np.array(["red", "green", "blue", None, "teal"], object)
    return pd.DataFrame(
        {
            "size": steps * 7 % 23 / 10,
            "gaps": np.where(steps % 5 == 1, np.nan, steps % 11),
            "colour": colors[np.where(steps == 103, 4, steps % 4)],
            "day": np.datetime64("2020-01-01", "s") + (steps % 13).astype("timedelta64[D]"),
        }
    )


def make_text_rows(steps=range(100, 108)):
    return pd.DataFrame(
        {
            "price": [f"1.{step % 5}00,5 €" if step % 10 else "?" for step in steps],
            "day": [f"{10 + step % 10}/0{1 + step % 2}/2024" for step in steps],
        }
    )


def fit_text_sample():
    model = gpuforest.RandomForestRegressor(3, oob_score="r2", random_state=0, device="cpu")
    return model.fit(make_text_rows(range(40)), np.arange(40) % 10 + np.arange(40) / 50)


def compute_text_outputs(model):
    X = make_text_rows()
    return {
        "predict": model.predict(X).tolist(),
        "predict_quantiles": model.predict_quantiles(X, [0.1, 0.9]).tolist(),
        "column_types_": model.column_types_,
        "oob_score": model.oob_score,
    }


def fit_sample(name):
    n_outputs, parameters = (_CONFIGS | _TUNED_CONFIGS)[name]
    model = getattr(gpuforest, name)(random_state=0, device="cpu")
    if hasattr(model, "n_estimators"):
        model.n_estimators = 3
    X = sample_rows(range(40))
    y = np.column_stack([X["size"] + (X["colour"] == "red"), X["day"].dt.day / 7])[:, :n_outputs]
    if is_classifier(model):
        y = np.array(["low", "mid", "top"])[np.minimum(y, 2).astype(int)]
    return model.set_params(**parameters).fit(X, y.squeeze(), 1 + np.arange(40) % 3 / 2)


def compute_outputs(model, X=None):
    X = sample_rows() if X is None else X
    results = {"apply": model.apply(X).tolist()}
    for method in ("predict", "predict_proba", "decision_function"):
        if hasattr(model, method):
            result = getattr(model, method)(X)
            results[method] = (np.hstack(result) if isinstance(result, list) else result).tolist()
    if hasattr(model, "transform"):
        results["transform"] = model.transform(X).indices.tolist()
    if getattr(model, "keep_targets", False):
        results["predict_quantiles"] = model.predict_quantiles(X, [0.1, 0.9]).tolist()
    if hasattr(model, "estimators_samples_"):
        results["estimators_samples_"] = model.estimators_samples_[1].tolist()
    return results


if __name__ == "__main__":
    directory = SAVED_DIRECTORY / f"version_{VERSION}"
    directory.mkdir(parents=True)
    for name in NAMES + TUNED_NAMES:
        model = fit_sample(name)
        model.save(directory / f"{name}.gpuforest")
        (directory / f"{name}.json").write_text(json.dumps(compute_outputs(model)) + "\n")
    model = fit_text_sample()
    model.save(directory / f"{TEXT_SAMPLE}.gpuforest")
    (directory / f"{TEXT_SAMPLE}.json").write_text(json.dumps(compute_text_outputs(model)) + "\n")
