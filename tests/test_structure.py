"""Check the declared dependencies and the length of functions."""

import ast
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
MAX_BODY_LINES = 80
DEVELOPMENT_EXTRAS = {"test", "nvrtc13", "bench", "bench-gpu", "bench-imblearn", "docs"}
LOCAL_PACKAGES = {"gpuforest", "tests", "bench"}
IMPORT_FUNCTIONS = ("import_module", "importorskip")
# Top-level modules whose name differs from that of their distribution.
DISTRIBUTIONS = {
    "cuda": "cuda-bindings",
    "cupy": "cupy-cuda12x",
    "cupyx": "cupy-cuda12x",
    "cupy_backends": "cupy-cuda12x",
    "dateutil": "python-dateutil",
    "imblearn": "imbalanced-learn",
    "nvforest": "nvforest-cu12",
    "sklearn": "scikit-learn",
    "sklearnex": "scikit-learn-intelex",
}


def iterate_nodes(directory):
    for path in sorted((ROOT / directory).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            yield path.relative_to(ROOT), node


def find_imported_distributions(directory):
    modules = set()
    for _, node in iterate_nodes(directory):
        if isinstance(node, ast.Import):
            modules.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level == 0:
            modules.add(node.module)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(IMPORT_FUNCTIONS):
            modules.update(name.value for name in node.args[:1] if isinstance(name, ast.Constant))
    packages = {module.partition(".")[0] for module in modules}
    packages -= sys.stdlib_module_names | LOCAL_PACKAGES
    return {canonicalize_name(DISTRIBUTIONS.get(package, package)) for package in packages}


def find_declared_distributions(extras):
    names = set()
    optional = [line for extra in extras for line in PROJECT["optional-dependencies"][extra]]
    for requirement in map(Requirement, PROJECT["dependencies"] + optional):
        if requirement.name == PROJECT["name"]:
            names |= find_declared_distributions(requirement.extras)
        else:
            names.add(canonicalize_name(requirement.name))
    return names


def count_body_lines(function):
    """Return the number of lines from the first statement after the docstring to the end."""
    body = function.body[1:] if ast.get_docstring(function) else function.body
    return function.end_lineno - body[0].lineno + 1 if body else 0


@pytest.mark.parametrize(
    ("directory", "extras"),
    [
        ("gpuforest", PROJECT["optional-dependencies"].keys() - DEVELOPMENT_EXTRAS),
        ("tests", ["test"]),
        ("bench", ["bench-gpu", "bench-imblearn"]),
    ],
    ids=["gpuforest", "tests", "bench"],
)
def test_imported_packages_are_declared(directory, extras):
    imported = find_imported_distributions(directory)
    assert "numpy" in imported
    assert imported - find_declared_distributions(extras) == set()


@pytest.mark.parametrize("directory", ["gpuforest", "tests", "bench", "examples"])
def test_function_bodies_are_within_line_limit(directory):
    too_long = [
        f"{path}:{node.lineno} {node.name}"
        for path, node in iterate_nodes(directory)
        if isinstance(node, ast.FunctionDef) and count_body_lines(node) > MAX_BODY_LINES
    ]
    assert too_long == []
