"""Detects when a scikit-learn release removes a private interface that sklearn_hooks.py uses."""

import ast
from importlib import import_module
from operator import attrgetter
from pathlib import Path

import numpy as np
import pytest
import sklearn
from sklearn.ensemble import IsolationForest, RandomTreesEmbedding
from sklearn.metrics import get_scorer
from sklearn.tree import DecisionTreeRegressor

PACKAGE_DIRECTORY = Path(__file__).parents[2] / "gpuforest"
HOOKS_PATH = PACKAGE_DIRECTORY / "_runtime" / "sklearn_hooks.py"
X = np.arange(8.0).reshape(4, 2)
FACTORIES = {
    "scorer": lambda: get_scorer("roc_auc"),
    "tree": lambda: DecisionTreeRegressor().fit(X, X[:, 0]),
    "isolation": lambda: IsolationForest(n_estimators=1).fit(X),
    "embedding": lambda: RandomTreesEmbedding(1).set_output(transform="default").fit(X),
}


def find_private_imports(path):
    """Return the (module, name) pairs of the private scikit-learn imports in a source file."""
    return [
        (node.module, alias.name)
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("sklearn")
        for alias in node.names
        if "._" in f"{node.module}.{alias.name}"
    ]


def report_missing(name):
    pytest.fail(f"scikit-learn {sklearn.__version__} has no {name}. Update sklearn_hooks.py.")


@pytest.mark.parametrize(("module", "name"), sorted(set(find_private_imports(HOOKS_PATH))))
def test_private_import_in_installed_sklearn_exists(module, name):
    try:
        getattr(import_module(module), name)
    except (ImportError, AttributeError):
        report_missing(f"{module}.{name}")


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        ("scorer", "_response_method"),
        ("scorer", "_score_func"),
        ("tree", "tree_.compute_node_depths"),
        ("tree", "_parameter_constraints"),
        ("isolation", "_validate_params"),
        ("isolation", "_max_samples"),
        ("isolation", "_max_features"),
        ("isolation", "_decision_path_lengths"),
        ("isolation", "_average_path_length_per_tree"),
        ("embedding", "_n_features_out"),
        ("embedding", "_sklearn_output_config"),
    ],
)
def test_private_attribute_in_installed_sklearn_exists(owner, name):
    instance = FACTORIES[owner]()
    try:
        attrgetter(name)(instance)
    except AttributeError:
        report_missing(f"{type(instance).__name__}.{name}")


def test_build_tree_from_sklearn_tree_reproduces_its_nodes():
    from gpuforest._runtime.sklearn_hooks import build_tree

    expected = FACTORIES["tree"]().tree_
    actual = build_tree(expected, expected.value)
    expected_nodes, actual_nodes = (tree.__getstate__()["nodes"] for tree in (expected, actual))
    for name in expected_nodes.dtype.names:
        message = f"Node field {name} of scikit-learn {sklearn.__version__} differs."
        np.testing.assert_array_equal(actual_nodes[name], expected_nodes[name], err_msg=message)


def test_package_outside_hooks_module_has_no_private_sklearn_import():
    paths = {path for path in PACKAGE_DIRECTORY.rglob("*.py") if find_private_imports(path)}
    assert paths == {HOOKS_PATH}
