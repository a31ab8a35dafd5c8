"""Fitted models and test rows that cover what an exporter must express."""

from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pandas as pd

import gpuforest as gf
from tests.emulator import skip_if_unavailable


def require_modules(*names):
    """Skip the test if a module is not installed, except in CI, where that is a failure."""
    for name in names:
        skip_if_unavailable(None if find_spec(name) else f"{name} is not installed")


def make_frame(seed, row_count=400, has_new_categories=False):
    rng = np.random.default_rng(seed)
    extra = int(has_new_categories)
    frame = pd.DataFrame(
        {
            "size": rng.normal(size=row_count).round(1),
            "fine": 1 + rng.integers(0, 50, row_count) * 1e-12,
            "port": rng.choice(["Cork", "New York", "Åre", "NA", "Oslo"][: 4 + extra], row_count),
            "shop": [f"s{index}" for index in rng.zipf(1.3, row_count) % (90 + 30 * extra)],
            "grade": pd.Categorical(rng.integers(0, 6 + extra, row_count)),
            "status": rng.choice(["ok", "failed"][: 1 + extra], row_count),
            "id": [f"u{seed}-{row}" for row in range(row_count)],
            "day": pd.Timestamp("2024-01-01")
            + pd.to_timedelta(rng.integers(0, 10**6, row_count), "s"),
        }
    )
    return frame.mask(rng.random(frame.shape) < 0.08)


def make_targets(frame):
    noise = np.random.default_rng(0).normal(size=len(frame))
    return (
        noise
        + frame["size"].fillna(2)
        + (frame["port"] == "Cork")
        + frame["shop"].str.len().fillna(0)
        + frame["id"].isna()
    ).to_numpy(float)


def make_labels(y, class_count):
    return np.digitize(y, np.quantile(y, np.linspace(0, 1, class_count + 1)[1:-1]))


def fit_version_1_isolation_forest(X, y):
    model = gf.IsolationForest(n_estimators=9, random_state=0).fit(X)
    state = model._get_state()
    forest = replace(state.forest, new_category_code=None, new_category_scale=None)
    model._set_state(replace(state, forest=forest))
    return model


def configure(cls, **parameters):
    return cls(n_estimators=9, random_state=0, n_jobs=1, **parameters)


NAMES = np.array(["ant", "bee", "cat"])
SUPERVISED_FITS = {
    "classifier": lambda X, y: configure(gf.RandomForestClassifier).fit(
        X, NAMES[make_labels(y, 3)]
    ),
    "mixed_leaves": lambda X, y: configure(gf.ExtraTreesClassifier, min_samples_leaf=3).fit(
        X, y > 2
    ),
    "many_classes": lambda X, y: configure(gf.RandomForestClassifier, max_depth=5).fit(
        X, make_labels(y, 60)
    ),
    "hard_voting": lambda X, y: configure(
        gf.RandomForestClassifier, voting="hard", max_depth=4
    ).fit(X, make_labels(y, 4) * 2.0),
    "multi_label": lambda X, y: configure(gf.RandomForestClassifier, max_depth=6).fit(
        X, np.column_stack([make_labels(y, 2), make_labels(-y, 3)])
    ),
    "balanced": lambda X, y: configure(gf.BalancedRandomForestClassifier).fit(X, y > 2),
    "one_class": lambda X, y: configure(gf.RandomForestClassifier).fit(X, np.ones(len(y), int)),
    "regressor": lambda X, y: configure(gf.RandomForestRegressor).fit(X, y + 1e6),
    "multi_output": lambda X, y: configure(gf.ExtraTreesRegressor).fit(
        X, np.column_stack([y, y**2])
    ),
    "tree": lambda X, y: gf.DecisionTreeRegressor(random_state=0).fit(X, y),
}
FITS = SUPERVISED_FITS | {
    "isolation": lambda X, y: configure(gf.IsolationForest, contamination=0.25, max_samples=64).fit(
        X
    ),
    "isolation_of_one_row": lambda X, y: configure(gf.IsolationForest, max_samples=1).fit(X),
    "isolation_version_1": fit_version_1_isolation_forest,
    "isolation_tree": lambda X, y: configure(gf.IsolationForest).fit(X).estimators_[0],
}


def make_case(name, input_type="frame"):
    """Return a fitted model, and its training rows followed by rows with new categories."""
    train = make_frame(0)
    rows = pd.concat([train, make_frame(1, has_new_categories=True)], ignore_index=True)
    rows["grade"] = rows["grade"].astype("Int64").astype("category")
    y = make_targets(train)
    if input_type == "array":
        rows = rows[["size", "fine"]].to_numpy()
    return FITS[name](rows[: len(train)] if input_type == "array" else train, y), rows
