import json

import numpy as np
import pytest

pd = pytest.importorskip("pandas")
pytest.importorskip("matplotlib")

from bench import estimates, grid, libraries, measure, tuning  # noqa: E402
from bench.__main__ import main  # noqa: E402
from gpuforest._runtime import cuda_runtime  # noqa: E402

SMALL_RUN_ARGUMENTS = ["--scale", "0.001", "--trees", "2", "--seconds", "0", "--peers", "sklearn"]


def run_bench(tmp_path, *arguments):
    out = tmp_path / "results.jsonl"
    assert main([*arguments, *SMALL_RUN_ARGUMENTS, "--out", str(out)]) == 0
    setup, *results = map(json.loads, out.read_text().splitlines())
    assert "numpy" in setup["versions"]
    return results


def test_bench_small_run_writes_results_table_and_chart(tmp_path):
    results = run_bench(tmp_path, "--quick", "^forest-200k/(fit|predict)$")
    timed = [(result["side"], result["call"]) for result in results if result["seconds"] > 0]
    assert timed == [
        (library, call) for library in ("gpuforest", "sklearn") for call in ("fit", "predict")
    ]
    assert "forest-200k/predict" in (tmp_path / "results.md").read_text("utf-8")
    assert (tmp_path / "results.png").stat().st_size > 0


def test_bench_accuracy_on_csv_directory_reports_scores(tmp_path):
    labels = np.tile(["a", "b"], 50)
    pd.DataFrame({"kind": labels, "target": labels}).to_csv(tmp_path / "easy.csv", index=False)
    results = run_bench(
        tmp_path, "--data", str(tmp_path), "--accuracy", "2", "--strings", "raw", "forest"
    )
    assert [result["score"] for result in results] == [1, 1, 1, 1]


def test_estimates_benchmark_prints_interval_table(tmp_path, capsys):
    x = np.random.default_rng(0).random(200)
    pd.DataFrame({"x": x, "target": x * x}).to_csv(path := tmp_path / "square.csv", index=False)
    estimates.main([str(path), "--splits", "1"])
    header, _, row = capsys.readouterr().out.strip().splitlines()
    cells = dict(zip(header.split(" | "), row.split(" | "), strict=True))
    assert float(cells["coverage at 0.9"]) == pytest.approx(0.9, abs=0.1)


def test_workload_calls_match_implemented_calls():
    listed = {call for workload in grid.FULL + grid.H100 for call in workload.calls}
    assert listed == {*libraries.GPUFOREST_CALLS, *measure.STARTUP_CALLS}


def test_run_workload_on_fallback_reports_error_without_time(monkeypatch):
    monkeypatch.setattr(cuda_runtime, "get_unavailable_reason", lambda ordinal: "There is none.")
    workload = grid.QUICK[0]
    settings = measure.Settings(seed=0, n_threads=1, n_trees=2, min_seconds=0)
    (result,) = measure.run_workload(
        workload, workload.data.load(0, 0.001), libraries.make_gpuforest_library("cuda"), settings
    )
    assert "seconds" not in result
    assert result["error"].startswith("FallbackError")


def test_bench_tuning_on_csv_directory_reports_ratios(tmp_path, capsys):
    X = np.random.default_rng(0).normal(size=(160, 2))
    frame = pd.DataFrame(X).assign(kind=np.where(X[:, 0] > 1, "a", "b"), target=X.sum(axis=1))
    frame.to_csv(tmp_path / "sum.csv", index=False)
    frame.assign(target=X.sum(axis=1) > 0).to_csv(tmp_path / "sign.csv", index=False)
    tuning.main([str(tmp_path), "--splits", "1", "--out", str(tmp_path / "results.jsonl")])
    records = pd.read_json(tmp_path / "results.jsonl", lines=True)
    errors = records.groupby("model")["RMSE"].mean()
    assert len(records) == 2 * 4 * 3
    assert f"| {errors['tuned'] / errors['default']:.3f} |" in capsys.readouterr().out
