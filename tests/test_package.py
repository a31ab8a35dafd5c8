"""Tests of packaging and of 64-bit indexing."""

import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

import gpuforest

PACKAGE = Path(gpuforest.__file__).parent
PYPROJECT = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())


def test_package_data_includes_every_non_python_file():
    patterns = PYPROJECT["tool"]["setuptools"]["package-data"]["gpuforest"]
    data = {path for path in PACKAGE.rglob("*.*") if "__pycache__" not in path.parts}
    data -= set(PACKAGE.rglob("*.py"))
    assert PACKAGE / "kernels" / "small_nodes.cu" in data
    assert data == {path for pattern in patterns for path in PACKAGE.glob(pattern)}


def test_version_matches_pyproject():
    assert gpuforest.__version__ == PYPROJECT["project"]["version"]


@pytest.mark.skipif(sys.platform != "linux", reason="the file must be sparse on disk")
def test_tree_with_offsets_beyond_int32_predicts_correctly(tmp_path):
    rows = np.memmap(tmp_path / "matrix", np.float32, "w+", shape=(2**22 + 1, 2**10))[:: 2**20]
    rows[:, -1] = range(5)
    tree = gpuforest.DecisionTreeClassifier(device="cpu").fit(rows, range(5))
    assert tree.predict(rows).tolist() == [0, 1, 2, 3, 4]
    (tmp_path / "matrix").unlink()
