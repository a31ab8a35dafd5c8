import re
import runpy
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pytest
from sklearn.datasets import load_iris

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.fixture
def run_example(tmp_path, monkeypatch, capsys):
    """Run an example in a temporary directory; return the numbers printed after `prefix`."""

    def run_and_parse(name, prefix, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        printed = capsys.readouterr().out
        for image_name in re.findall(r"Wrote (\S+)", printed):
            assert plt.imread(tmp_path / image_name).std() > 0.05
        return [float(number) for number in re.findall(rf"(?:{prefix}) (-?\d\.\d+)", printed)]

    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    yield run_and_parse
    plt.close("all")


def test_csv_accuracy_on_bundled_dataset_improves_with_trees(run_example):
    one_tree, _, hundred_trees = run_example("csv_accuracy", "accuracy")
    assert hundred_trees > max(one_tree, 0.95)


@pytest.mark.parametrize("header", [True, False])
def test_csv_accuracy_on_file_scores_high(run_example, header):
    frame = load_iris(as_frame=True).frame
    frame["target"] = frame["target"].map(dict(enumerate("abc")))
    frame.to_csv("iris.csv", header=header, index=False)
    assert (
        run_example("csv_accuracy", "accuracy", "iris.csv", *["--no-header"] * (not header))[-1]
        > 0.92
    )


def test_blobs_example_matches_reference_scores(run_example):
    tree, forest, extra = run_example("blobs", "accuracy")
    assert 0.979 - 0.005 < tree < forest
    assert [forest, extra] == pytest.approx([0.9996, 0.9999], abs=0.005)


def test_outliers_example_matches_sklearn_auc(run_example):
    auc, sklearn_auc = run_example("outliers", "AUC")
    assert auc > max(0.96, sklearn_auc - 0.02)


def test_embedding_example_separates_circles(run_example):
    linear, embedded, clustered = run_example("embedding", "accuracy|index")
    assert linear < 0.6
    assert min(embedded, clustered) > 0.98


def test_explain_example_interval_has_nominal_coverage(run_example):
    assert run_example("explain", "covers") == pytest.approx([0.8], abs=0.08)
