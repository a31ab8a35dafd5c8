"""Compare the tuned forests with default models on CSV files: `python -m bench.tuning DIRECTORY`.

It prints the Markdown tables of docs/tuning.md. Costs are CPU times on one thread.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn import ensemble, metrics
from threadpoolctl import threadpool_limits

import gpuforest
from bench.data import BenchmarkData, CsvSource, find_csv_files, find_text_columns

MODELS = ("default", "tuned", "boosting")
METRICS = ("error", "log loss", "RMSE", "cost")


def build_model(name: str, task: str, seed: int) -> Any:
    suffix = "Regressor" if task == "regression" else "Classifier"
    if name == "boosting":
        return getattr(ensemble, f"HistGradientBoosting{suffix}")(random_state=seed)
    prefix = "TunedForest" if name == "tuned" else "RandomForest"
    return getattr(gpuforest, prefix + suffix)(random_state=seed, n_jobs=1, device="cpu")


def load_split(source: CsvSource, seed: int, max_rows: int) -> BenchmarkData:
    """Return a split of at most `max_rows` rows, three quarters of them for training."""
    data = source.load(seed)
    X, X_test = data.X[: max_rows * 3 // 4], data.X_test[: max_rows // 4]
    if data.has_text:  # boosting requires the category dtype
        dtypes = dict.fromkeys(find_text_columns(X), "category")
        X, X_test = X.astype(dtypes), X_test.astype(dtypes)
    return BenchmarkData(data.task, X, data.y[: len(X)], X_test, data.y_test[: len(X_test)])


def measure_model(model: Any, data: BenchmarkData) -> dict[str, float]:
    start = time.process_time()
    model.fit(data.X, data.y)
    result = {"cost": time.process_time() - start}
    y_test = data.y_test
    if data.task == "regression":
        predictions = model.predict(data.X_test)
        result["RMSE"] = metrics.root_mean_squared_error(y_test, predictions)
        result["test score"] = result["test skill"] = metrics.r2_score(y_test, predictions)
    else:
        class_count = max(data.y.max(), y_test.max()) + 1  # a rare class may be only in y_test
        probabilities = np.zeros((len(y_test), class_count))
        probabilities[:, model.classes_] = model.predict_proba(data.X_test)
        result["error"] = np.mean(probabilities.argmax(axis=1) != y_test)
        result["log loss"] = metrics.log_loss(y_test, probabilities, labels=range(class_count))
        result["test score"] = 1 - result["error"]
        result["test skill"] = metrics.r2_score(
            np.eye(class_count)[y_test], probabilities, multioutput="variance_weighted"
        )
    if hasattr(model, "search_results_"):
        result["oob score"] = model.oob_score_
        result["search score"] = np.nanmax(model.search_results_["score"])
    return result


def measure_source(source: CsvSource, options: argparse.Namespace) -> list[dict[str, Any]]:
    """Return one record per seed and model. Small files get more splits, as they are noisier."""
    first = load_split(source, 0, options.max_rows)
    for name in MODELS[:2]:  # compile and load the loops
        build_model(name, first.task, 0).fit(first.X[:300], first.y[:300])
    records = []
    for seed in range(options.splits * (4 if len(first.y) < 1000 else 1)):
        data = load_split(source, seed, options.max_rows)
        for name in MODELS:
            result = measure_model(build_model(name, data.task, seed), data)
            records.append({"dataset": source.name, "seed": seed, "model": name} | result)
    return records


def format_table(table: pd.DataFrame) -> str:
    rows = [[table.index.name or "", *table.columns], ["---"] * (table.shape[1] + 1)]
    rows += [[str(name), *row] for name, row in table.iterrows()]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def format_report(records: pd.DataFrame) -> str:
    """Return the geometric means, the ratios per dataset, and the optimism of the scores."""
    by_model = {
        name: group.set_index(["dataset", "seed"]) for name, group in records.groupby("model")
    }
    losses = {name: group.reindex(columns=METRICS) for name, group in by_model.items()}
    baseline = losses["default"].groupby("dataset").mean()
    ratios = {name: losses[name].groupby("dataset").mean() / baseline for name in MODELS[1:]}
    summary = pd.DataFrame({name: np.exp(np.log(ratio).mean()) for name, ratio in ratios.items()}).T

    standard_errors = (losses["tuned"] - losses["default"]).groupby("dataset").sem() / baseline
    details = ratios["tuned"].map("{:.2f}".format) + standard_errors.map(" ± {:.2f}".format)
    details["cost"] = ratios["tuned"]["cost"].map("{:.1f}".format)

    tuned = by_model["tuned"]
    gaps = pd.DataFrame(
        {
            "oob_score_ - test": tuned["oob score"] - tuned["test score"],
            "best search score - test": tuned["search score"] - tuned["test skill"],
        }
    )
    tables = [
        summary.map("{:.3f}".format),
        details.where(ratios["tuned"].notna(), ""),
        gaps.groupby("dataset").mean().map("{:+.3f}".format),
    ]
    return "\n\n".join(map(format_table, tables))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", type=Path, nargs="*", help="none: only report --out")
    parser.add_argument("--splits", type=int, default=5, help="4 times as many below 1,000 rows")
    parser.add_argument("--max-rows", type=int, default=7_500)
    parser.add_argument("--out", type=Path, default=Path("bench/out/tuning.jsonl"))
    options = parser.parse_args(arguments)
    if options.directories:
        options.out.parent.mkdir(parents=True, exist_ok=True)
        sources = [item for path in options.directories for item in find_csv_files(path, True)]
        with threadpool_limits(1), options.out.open("w", encoding="utf-8") as file:
            for source in filter(lambda source: source.task != "anomaly", sources):
                for record in measure_source(source, options):
                    print(json.dumps(record), file=file, flush=True)
    print(format_report(pd.read_json(options.out, lines=True)))


if __name__ == "__main__":
    main()
