"""The constraints and the documentation of every estimator parameter, each written once.

An estimator is a dataclass whose fields are its parameters. To add one, declare its fields, list
them with `select_parameters`, and decorate the class with `public_estimator`.
"""

import inspect
import textwrap
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import lru_cache
from numbers import Integral, Real
from typing import Any, NamedTuple, dataclass_transform

from sklearn.metrics import get_scorer_names

from gpuforest._runtime.sklearn_hooks import (
    Interval,
    RealNotInt,
    StrOptions,
    validate_parameter_constraints,
)
from gpuforest.estimators.docstrings import expand_docstring, expand_docstrings
from gpuforest.model.criteria import Task, get_criterion_options


class Parameter(NamedTuple):
    constraints: list[Any]  # in the format of scikit-learn's `_parameter_constraints`
    type_description: str
    description: str


def _make_int32_interval(min_value: int) -> Interval:
    return Interval(Integral, min_value, 2**31 - 1, closed="both")


def _make_criterion_parameter(task: Task, description: str) -> Parameter:
    options = get_criterion_options(task)
    type_description = "{" + ", ".join(map(repr, sorted(options))) + "}"
    return Parameter([StrOptions(options)], type_description, description)


_POSITIVE_INT = Interval(Integral, 1, None, closed="left")
_FRACTION = Interval(RealNotInt, 0, 1, closed="right")
_NON_NEGATIVE = Interval(Real, 0, None, closed="left")
_CLASS_WEIGHT = (
    "Multipliers of the sample weights: a dict from class label to multiplier, a list of such "
    "dicts for several outputs, or 'balanced' to give all classes the same total."
)

_PARAMETERS = {
    "n_estimators": Parameter([_make_int32_interval(1)], "int", "The number of trees."),
    "splitter": Parameter(
        [StrOptions({"best", "random"})],
        "{'best', 'random'}",
        "'best' searches each candidate feature for its best threshold. 'random' evaluates one "
        "uniformly sampled threshold per candidate feature.",
    ),
    "max_depth": Parameter(
        [_POSITIVE_INT, None], "int or None", "The maximum depth of a tree. None is unlimited."
    ),
    "min_samples_split": Parameter(
        [_make_int32_interval(2), _FRACTION],
        "int or float",
        "The minimum number of samples in a node that is split. A float is a fraction of all "
        "samples.",
    ),
    "min_samples_leaf": Parameter(
        [_make_int32_interval(1), Interval(RealNotInt, 0, 1, closed="neither")],
        "int or float",
        "The minimum number of samples in a leaf. A float is a fraction of all samples.",
    ),
    "min_weight_fraction_leaf": Parameter(
        [Interval(Real, 0, 0.5, closed="both")],
        "float",
        "The minimum fraction of a tree's total weight in a leaf.",
    ),
    "max_features": Parameter(
        [_POSITIVE_INT, _FRACTION, StrOptions({"sqrt", "log2"}), None],
        "{'sqrt', 'log2'}, int, float or None",
        "The number of candidate features sampled at each node: a function of n_features, a "
        "count, a fraction, or None for all. Sampling continues while all candidates are constant.",
    ),
    "max_leaf_nodes": Parameter(
        [_make_int32_interval(2), None],
        "int or None",
        "The maximum number of leaves of a tree. Splits are selected in best-first order of their "
        "impurity decrease. None is unlimited.",
    ),
    "min_impurity_decrease": Parameter(
        [_NON_NEGATIVE],
        "float",
        "The minimum impurity decrease of a split, weighted by the node's fraction of the tree's "
        "total weight.",
    ),
    "class_weight": Parameter(
        [dict, list, StrOptions({"balanced"}), None],
        "dict, list of dict, 'balanced' or None",
        _CLASS_WEIGHT,
    ),
    "ccp_alpha": Parameter(
        [_NON_NEGATIVE], "float", "The penalty per leaf in minimal cost-complexity pruning."
    ),
    "monotonic_cst": Parameter(
        ["array-like", dict, None],
        "array-like of int of shape (n_features,), dict or None",
        "The monotonic constraint on each feature: 1 for increasing, -1 for decreasing, 0 for "
        "none. A dict is keyed by feature name, and may omit features. It requires one output. A "
        "classifier must have two classes, and the constraint applies to the probability of the "
        "second.",
    ),
    "bootstrap": Parameter(["boolean"], "bool", "Whether each tree samples rows with replacement."),
    "max_samples": Parameter(
        [_make_int32_interval(1), Interval(RealNotInt, 0, None, closed="neither"), None],
        "int, float or None",
        "The size of each bootstrap sample: a count, a fraction of the total weight, or None for "
        "n_samples. With `groups`, a count is an expected value and a fraction is of the groups.",
    ),
    "oob_score": Parameter(
        ["boolean", StrOptions(set(get_scorer_names())), callable],
        "bool, str or callable",
        "Whether and how to score the out-of-bag predictions. True selects accuracy or R². It can "
        "also be a scorer, a scorer name such as 'roc_auc', or a `metric(y_true, y_pred)`. Metrics "
        "such as `roc_auc_score` receive probabilities.",
    ),
    "voting": Parameter(
        [StrOptions({"soft", "hard"})],
        "{'soft', 'hard'}",
        "'soft' averages the class fractions of the leaves. 'hard' counts one vote per tree. Ties "
        "go to the first class.",
    ),
    "keep_targets": Parameter(
        ["boolean"],
        "bool",
        "Whether to store all training targets, which `predict_quantiles` requires if a parameter "
        "such as `max_depth` limits growth.",
    ),
    "contamination": Parameter(
        [Interval(Real, 0, 0.5, closed="right"), StrOptions({"auto"})],
        "'auto' or float",
        "The fraction of the training samples that are outliers, which determines `offset_`. With "
        "'auto', the outliers are the samples whose `anomaly_score` exceeds 0.5.",
    ),
    "sparse_output": Parameter(
        ["boolean"], "bool", "Whether `transform` returns a CSR matrix instead of a dense array."
    ),
    "scoring": Parameter(
        [StrOptions(set(get_scorer_names())), callable, None],
        "str, callable or None",
        "The score that selects the settings and their weights: a scorer, or a scorer name such as "
        "'roc_auc'. None selects the Brier skill score or R², which needs a sixth of the trees.",
    ),
    "search_effort": Parameter(
        [Interval(Real, 0, 1000, closed="right")],
        "float",
        "A multiplier of the number of trees that the search grows, and of its limits on rows.",
    ),
    "warm_start": Parameter(
        ["boolean"], "bool", "Whether `fit` retains the fitted trees and adds up to `n_estimators`."
    ),
    "verbose": Parameter(
        ["verbose"], "int", "If nonzero, `fit` and the SHAP methods display a progress bar."
    ),
    "random_state": Parameter(
        ["random_state"],
        "int, RandomState instance or None",
        "The seed. An integer yields the same model on every device and for every `n_jobs`.",
    ),
    "n_jobs": Parameter(
        [_POSITIVE_INT, Interval(Integral, None, -1, closed="right"), None],
        "int or None",
        "The number of CPU threads. None and -1 use every core available to the process, and -2 "
        "all but one.",
    ),
    "device": Parameter(
        [str],
        "{'auto', 'cpu', 'cuda', 'cuda:N'}",
        "Where to fit and predict. Without a usable GPU the estimator falls back to the CPU: "
        "silently with 'auto', and otherwise with a `DeviceFallbackWarning`. 'auto' also runs "
        "small calls on the CPU. `device_` reports the device used.",
    ),
    "categorical_features": Parameter(
        ["array-like", StrOptions({"from_dtype"}), None],
        "array-like of {int, str, bool}, 'from_dtype' or None",
        "The numeric columns to treat as categorical, as indices, names or a mask. String and "
        "category columns of a dataframe are always categorical, so 'from_dtype' equals None.",
    ),
}


def select_parameters(names: str, **overrides: Parameter) -> dict[str, Parameter]:
    """Return the space-separated parameters `names` in order, then those of every estimator."""
    known = _PARAMETERS | overrides
    return {name: known[name] for name in [*names.split(), "device", "categorical_features"]}


# Each list is in scikit-learn's order, followed by the parameters that scikit-learn lacks.
_CLASSIFICATION_CRITERION = _make_criterion_parameter(
    Task.CLASSIFICATION,
    "The measure of split quality. 'log_loss' is an alias of 'entropy', and 'gain_ratio' is the "
    "criterion of C4.5.",
)
_REGRESSION_CRITERION = _make_criterion_parameter(
    Task.REGRESSION,
    "The measure of split quality. 'friedman_mse' is an alias of 'squared_error'. With "
    "'absolute_error', trees are always grown on the CPU.",
)
_LIMITS = "max_depth min_samples_split min_samples_leaf min_weight_fraction_leaf"
_EXECUTION = "n_jobs random_state verbose warm_start"
_TREE = f"criterion splitter {_LIMITS} max_features random_state max_leaf_nodes"
_FOREST = (
    f"n_estimators criterion {_LIMITS} max_features max_leaf_nodes min_impurity_decrease "
    f"bootstrap oob_score {_EXECUTION}"
)
TREE_CLASSIFIER_PARAMS = select_parameters(
    f"{_TREE} min_impurity_decrease class_weight ccp_alpha monotonic_cst n_jobs",
    criterion=_CLASSIFICATION_CRITERION,
)
TREE_REGRESSOR_PARAMS = select_parameters(
    f"{_TREE} min_impurity_decrease ccp_alpha monotonic_cst n_jobs", criterion=_REGRESSION_CRITERION
)
FOREST_CLASSIFIER_PARAMS = select_parameters(
    f"{_FOREST} class_weight ccp_alpha max_samples monotonic_cst voting",
    criterion=_CLASSIFICATION_CRITERION,
    class_weight=Parameter(
        [dict, list, StrOptions({"balanced", "balanced_subsample"}), None],
        "{'balanced', 'balanced_subsample'}, dict, list of dict or None",
        f"{_CLASS_WEIGHT} 'balanced_subsample' balances the bootstrap sample of each tree.",
    ),
)
BALANCED_PARAMS = select_parameters(
    f"{_FOREST} class_weight ccp_alpha max_samples monotonic_cst voting".replace(
        "oob_score", "oob_score sampling_strategy replacement"
    ),
    criterion=_CLASSIFICATION_CRITERION,
    class_weight=FOREST_CLASSIFIER_PARAMS["class_weight"],
    bootstrap=Parameter(
        ["boolean"], "bool", "Whether each tree takes a bootstrap of its balanced sample."
    ),
    sampling_strategy=Parameter(
        [
            StrOptions({"all", "auto", "majority", "not majority", "not minority"}),
            Interval(Real, 0, 1, closed="right"),
            dict,
            callable,
        ],
        "str, float, dict or callable",
        "The classes that each tree samples down to the size of the smallest: 'all', 'majority', "
        "'not majority', or 'not minority' and its alias 'auto'. A float is the ratio of minority "
        "to majority samples for two classes. A dict, or a function of y that returns one, maps "
        "class labels to sample counts. Any other class keeps all its samples.",
    ),
    replacement=Parameter(["boolean"], "bool", "Whether the classes are sampled with replacement."),
    max_samples=_PARAMETERS["max_samples"]._replace(
        description="The size of the bootstrap under `bootstrap=True`: a count or a fraction of "
        "n_samples. It is limited to the size of the balanced sample, which None selects."
    ),
)
FOREST_REGRESSOR_PARAMS = select_parameters(
    f"{_FOREST} ccp_alpha max_samples monotonic_cst keep_targets", criterion=_REGRESSION_CRITERION
)
TUNED_PARAMS = select_parameters("n_estimators scoring search_effort n_jobs random_state verbose")
EMBEDDING_PARAMS = select_parameters(
    f"n_estimators {_LIMITS} max_leaf_nodes min_impurity_decrease sparse_output {_EXECUTION}"
)
ISOLATION_PARAMS = select_parameters(
    f"n_estimators max_samples contamination max_features bootstrap {_EXECUTION}",
    max_samples=Parameter(
        [_POSITIVE_INT, _FRACTION, StrOptions({"auto"})],
        "'auto', int or float",
        "The number or fraction of samples per tree. 'auto' is min(256, n_samples).",
    ),
    max_features=Parameter(
        [_POSITIVE_INT, _FRACTION],
        "int or float",
        "The number or fraction of features that each tree can split on.",
    ),
)

# By class name. These are the classes that `save`, `load` and the conversions accept.
PUBLIC_ESTIMATORS: dict[str, Any] = {}


@dataclass_transform(kw_only_default=True, eq_default=False, field_specifiers=(field,))
def with_parameters[Class: type](cls: Class) -> Class:
    """Make the annotated names of `cls` inheritable keyword parameters, and expand docstrings."""
    dataclass(kw_only=True, repr=False, eq=False)(cls)
    return expand_docstrings(cls)


@dataclass_transform(kw_only_default=True, eq_default=False, field_specifiers=(field,))
def public_estimator[Class: type](parameters: dict[str, Parameter]) -> Callable[[Class], Class]:
    """Apply `with_parameters` to a public class, and register it in `PUBLIC_ESTIMATORS`.

    `parameters` supplies the constraints, the order of the signature, and the Parameters section,
    which replaces the line `$parameters` in the class docstring.
    """

    def decorate(cls: Any) -> Any:
        docstring, cls.__doc__ = inspect.cleandoc(cls.__doc__ or ""), cls.__name__
        cls = with_parameters(cls)
        defaults = {
            parameter.name: parameter.default for parameter in fields(cls) if parameter.init
        }
        cls._parameter_constraints = {name: parameters[name].constraints for name in defaults}
        signature = inspect.signature(cls.__init__)
        ordered = [signature.parameters[name] for name in ("self", *parameters)]
        cls.__init__.__signature__ = signature.replace(parameters=ordered)
        section = _format_parameters(parameters, defaults)
        cls.__doc__ = expand_docstring(docstring.replace("$parameters", section))
        PUBLIC_ESTIMATORS[cls.__name__] = cls
        return cls

    return decorate


def _format_parameters(parameters: dict[str, Parameter], defaults: dict[str, Any]) -> str:
    lines = ["Parameters", "----------"]
    for name, parameter in parameters.items():
        lines.append(f"{name} : {parameter.type_description}, default={defaults[name]!r}")
        lines += [f"    {line}" for line in textwrap.wrap(parameter.description, 84)]
    return "\n".join(lines)


def check_parameters(estimator: Any) -> None:
    """Raise scikit-learn's InvalidParameterError if a parameter violates its constraints."""
    for name in estimator._parameter_constraints:
        value = getattr(estimator, name)
        is_scalar = value is None or type(value) in (bool, int, float, str)
        check: Callable[..., None] = _check_parameter_cached if is_scalar else _check_parameter
        check(type(estimator), name, value)


def _check_parameter(cls: Any, name: str, value: Any) -> None:
    validate_parameter_constraints(cls._parameter_constraints, {name: value}, cls.__name__)


# Without the cache, validating every parameter would take longer than a small fit.
_check_parameter_cached = lru_cache(maxsize=4096, typed=True)(_check_parameter)
