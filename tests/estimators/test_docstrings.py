"""The public API has complete numpydoc docstrings, and their examples run."""

import doctest
import inspect
import re

import pytest

import gpuforest
from gpuforest.estimators.parameters import PUBLIC_ESTIMATORS
from tests.estimators.common import ESTIMATORS, make_dataset

FUNCTIONS = [
    function
    for name in gpuforest.__all__
    if inspect.isfunction(function := getattr(gpuforest, name))
]
METHODS = {
    method.__qualname__: method
    for estimator_class in ESTIMATORS
    for name, method in inspect.getmembers(estimator_class, inspect.isfunction)
    if not name.startswith("_") and method.__module__.startswith("gpuforest.")
}


def get_section_entries(documented, section):
    """Return the names in the `name : type` lines of a numpydoc section."""
    pattern = rf"^{section}\n-+\n(.*?)(?:\n\n|\Z)"
    match = re.search(pattern, inspect.getdoc(documented), re.MULTILINE | re.DOTALL)
    return re.findall(r"^\**(\w+) : \S", match[1], re.MULTILINE) if match else []


def test_estimator_list_of_tests_covers_registered_estimators():
    assert set(ESTIMATORS) == set(PUBLIC_ESTIMATORS.values())
    assert PUBLIC_ESTIMATORS.keys() <= set(gpuforest.__all__)


@pytest.mark.parametrize(
    "documented", [*ESTIMATORS, *FUNCTIONS, *METHODS.values()], ids=lambda item: item.__qualname__
)
def test_parameters_section_matches_signature(documented):
    expected = [name for name in inspect.signature(documented).parameters if name != "self"]
    assert get_section_entries(documented, "Parameters") == expected
    assert "$" not in documented.__doc__


@pytest.mark.parametrize(
    "function", [*FUNCTIONS, *METHODS.values()], ids=lambda item: item.__qualname__
)
def test_function_with_result_has_returns_section(function):
    has_result = inspect.signature(function).return_annotation not in (None, "None")
    assert bool(get_section_entries(function, "Returns")) == has_result


@pytest.mark.parametrize("estimator_class", ESTIMATORS)
def test_attributes_section_matches_fitted_attributes(estimator_class):
    pandas = pytest.importorskip("pandas")
    X, y = make_dataset()
    model = estimator_class(random_state=0, device="cpu")
    if hasattr(model, "oob_score"):
        model.set_params(bootstrap=True, oob_score=True)
    model.fit(pandas.DataFrame(X, columns=list("abcde")), y)
    fitted = {name for name in dir(model) if name.endswith("_") and not name.startswith("_")}
    internal = {"forest_"}
    assert set(get_section_entries(estimator_class, "Attributes")) == fitted - internal


@pytest.mark.parametrize("documented", [*ESTIMATORS, *FUNCTIONS], ids=lambda item: item.__name__)
def test_examples_section_passes_doctest(documented, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    test = doctest.DocTestParser().get_doctest(documented.__doc__, {}, documented.__name__, None, 0)
    results = doctest.DocTestRunner(verbose=False).run(test)
    assert results.attempted > 0 and results.failed == 0
