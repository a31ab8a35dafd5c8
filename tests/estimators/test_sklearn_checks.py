import inspect

import pytest
import sklearn.ensemble
import sklearn.tree
from sklearn.utils import estimator_checks
from sklearn.utils._test_common.instance_generator import _get_expected_failed_checks

from tests.estimators.common import (
    ESTIMATORS,
    SKLEARN_COUNTERPARTS,
    TREES,
    make_dataset,
    make_estimator,
)


def get_sklearn_class(estimator_class):
    name = estimator_class.__name__.replace("Tuned", "Random").removeprefix("Balanced")
    return getattr(sklearn.tree if estimator_class in TREES else sklearn.ensemble, name)


def get_expected_failures(model):
    return _get_expected_failed_checks(get_sklearn_class(type(model))())


@estimator_checks.parametrize_with_checks(
    [
        make_estimator(
            estimator_class,
            device="cpu",
            **({} if estimator_class in TREES else {"n_estimators": 5}),
        )
        for estimator_class in ESTIMATORS
    ],
    expected_failed_checks=get_expected_failures,
)
def test_estimator_passes_sklearn_check(estimator, check):
    check(estimator)


@pytest.mark.parametrize("estimator_class", ESTIMATORS)
def test_estimator_passes_column_name_and_parameter_checks(estimator_class):
    estimator_checks.check_dataframe_column_names_consistency(
        estimator_class.__name__, make_estimator(estimator_class)
    )
    estimator_checks.check_param_validation(
        estimator_class.__name__, make_estimator(estimator_class)
    )


@pytest.mark.parametrize("estimator_class", SKLEARN_COUNTERPARTS)
def test_signature_has_sklearn_parameters_in_order_with_defaults(estimator_class):
    actual = inspect.signature(estimator_class).parameters
    expected = inspect.signature(get_sklearn_class(estimator_class)).parameters
    for name, parameter in expected.items():
        assert (actual[name].default, actual[name].kind) == (parameter.default, parameter.kind)
    assert [name for name in actual if name in expected] == list(expected)


@pytest.mark.parametrize("estimator_class", SKLEARN_COUNTERPARTS)
def test_estimator_has_sklearn_methods_and_fitted_attributes(estimator_class):
    X, y = make_dataset(30)
    model, sklearn_model = (
        make_estimator(estimator_class).fit(X, y),
        get_sklearn_class(estimator_class)(random_state=0),
    )
    sklearn_model = sklearn_model.set_params(
        **({} if estimator_class in TREES else {"n_estimators": 2})
    ).fit(X, y)
    public = [
        name
        for name in dir(sklearn_model)
        if not name.startswith("_") and hasattr(sklearn_model, name)
    ]
    expected = [
        name
        for name in public
        if name.endswith("_") or inspect.ismethod(getattr(sklearn_model, name))
    ]
    assert [name for name in expected if not hasattr(model, name)] == []
