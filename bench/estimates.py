"""Accuracy of the balanced forest and of `predict_interval`: `python -m bench.estimates FILES`.

It prints the Markdown tables of docs/imbalanced.md and docs/explaining.md. A regression file gets
the interval comparison, and any other the balanced one. Costs are CPU times on one thread.
"""

import argparse
import math
import time
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import train_test_split

import gpuforest
from bench.data import BenchmarkData, CsvSource
from bench.tuning import format_table

COVERAGES = (0.8, 0.9, 0.95)
CALIBRATION_FRACTION = 0.25  # of the training rows, held out by split conformal
SETTINGS: dict[str, Any] = {"n_jobs": 1, "device": "cpu"}


def measure_fit_seconds(model: Any, X: np.ndarray, y: np.ndarray) -> float:
    start = time.process_time()
    model.fit(X, y)
    return time.process_time() - start


def measure_balanced(data: BenchmarkData, seed: int) -> dict[str, float]:
    X, X_test, y, y_test = data.X, data.X_test, data.y, data.y_test
    if data.task == "anomaly":  # such a file is not split
        X, X_test, y, y_test = train_test_split(X, y, stratify=y, random_state=seed)
    peer_class = import_module("imblearn.ensemble").BalancedRandomForestClassifier
    baseline = gpuforest.RandomForestClassifier(random_state=seed, **SETTINGS).fit(X, y)
    model = gpuforest.BalancedRandomForestClassifier(random_state=seed, **SETTINGS)
    peer = peer_class(random_state=seed, n_jobs=1)
    model.set_params(oob_score="balanced_accuracy").fit(X, y)  # also compiles the loops
    oob_score = model.oob_score_
    seconds = measure_fit_seconds(model.set_params(oob_score=False), X, y)
    speedup = measure_fit_seconds(peer, X, y) / seconds
    models = {"random forest": baseline, "imbalanced-learn": peer, "balanced forest": model}
    scores = {
        name: balanced_accuracy_score(y_test, fitted.predict(X_test))
        for name, fitted in models.items()
    }
    return scores | {"its `oob_score_`": oob_score, "speedup": speedup}


def measure_intervals(data: BenchmarkData, seed: int, min_samples_leaf: int) -> dict[str, float]:
    """Return the coverages, and the mean widths relative to those of split conformal intervals."""
    model = gpuforest.RandomForestRegressor(
        min_samples_leaf=min_samples_leaf, random_state=seed, **SETTINGS
    )
    X, X_held_out, y, y_held_out = train_test_split(
        data.X, data.y, test_size=CALIBRATION_FRACTION, random_state=seed
    )
    errors = np.sort(np.abs(model.fit(X, y).predict(X_held_out) - y_held_out))
    model.set_params(oob_score=True).fit(data.X, data.y)
    coverages, widths = {}, {}
    for coverage in COVERAGES:
        lower, upper = model.predict_interval(data.X_test, coverage).T
        is_covered = (lower <= data.y_test) & (data.y_test <= upper)
        split_width = 2 * errors[math.ceil(coverage * (len(errors) + 1)) - 1]
        coverages[f"coverage at {coverage}"] = is_covered.mean()
        widths[f"width at {coverage}"] = (upper - lower).mean() / split_width
    return coverages | widths


def measure_source(source: CsvSource, options: argparse.Namespace) -> pd.Series:
    """Return the means over the splits. Small files get more splits, as they are noisier."""
    records = []
    for seed in range(options.splits * (4 if len(source.load(0).y) < 1000 else 1)):
        data = source.load(seed)
        if data.task == "regression":
            data = data.head(options.max_rows)
            records.append(measure_intervals(data, seed, options.min_samples_leaf))
        else:
            records.append(measure_balanced(data, seed))
    return pd.DataFrame(records).mean().rename(source.name.partition("-")[2])


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+", help="CSV files with a column `target`")
    parser.add_argument("--splits", type=int, default=3, help="4 times as many below 1,000 rows")
    parser.add_argument("--max-rows", type=int, default=3_000, help="to fit and test intervals")
    parser.add_argument("--min-samples-leaf", type=int, default=1, help="for intervals")
    options = parser.parse_args(arguments)
    tables: dict[bool, list[pd.Series]] = {}
    for source in map(CsvSource, options.files):
        tables.setdefault(source.task == "regression", []).append(measure_source(source, options))
    for rows in tables.values():
        print(format_table(pd.DataFrame(rows).rename_axis("dataset").map("{:.3f}".format)), "\n")


if __name__ == "__main__":
    main()
