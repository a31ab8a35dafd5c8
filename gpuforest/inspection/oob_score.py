"""`oob_score_`: a metric or scorer applied to the out-of-bag predictions."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from sklearn import metrics

from gpuforest._runtime.arrays import Array, get_array_module
from gpuforest._runtime.sklearn_hooks import get_response_methods, get_score_function
from gpuforest._runtime.warning import warn_caller
from gpuforest.backends.arithmetic import multiply, sum_by_class, sum_rows
from gpuforest.data.columns import to_same_device
from gpuforest.inspection.scoring import PrecomputedPredictor, score_predictions, split_outputs
from gpuforest.model.state import FittedState
from gpuforest.training.category_data import count_codes

Scoring = bool | str | Callable[..., float]  # the `oob_score` parameter
ClassWeight = dict[Any, float] | list[dict[Any, float]] | str | None

# A metric takes probabilities if its second parameter has one of these names.
_PROBABILITY_PARAMETERS = {"y_score", "y_prob", "y_proba"}
# These also take probabilities, but name that parameter `y_pred` in some scikit-learn releases.
_PROBABILITY_METRICS = (metrics.log_loss, metrics.d2_log_loss_score)
_CALIBRATION_ROUNDS = 50


def is_default_scoring(oob_score: Any) -> bool:
    """Return whether `oob_score` selects the accuracy or R², and not a metric or scorer."""
    return not (callable(oob_score) or isinstance(oob_score, str))


def is_scorer(oob_score: Any) -> bool:
    """Return whether `oob_score` is a scorer's name or a callable `(estimator, X, y)`."""
    if not callable(oob_score):
        return isinstance(oob_score, str)
    required = [
        parameter
        for parameter in _get_parameters(oob_score).values()
        if parameter.default is parameter.empty and parameter.kind < parameter.VAR_POSITIONAL
    ]
    return len(required) == 3


def check_regression_scorer(oob_score: Any, parameter: str = "oob_score") -> None:
    """Raise ValueError if `oob_score` is a scorer that needs more than `predict`."""
    scorer = metrics.get_scorer(oob_score) if isinstance(oob_score, str) else oob_score
    if "predict" not in get_response_methods(scorer):
        raise ValueError(
            f"{parameter}={oob_score!r} needs class probabilities, which a regressor does not "
            "have. Use a regression scorer such as 'neg_mean_squared_error'."
        )


def compute_oob_score(
    state: FittedState,
    means: Array,
    y_true: Array,
    scoring: Scoring,
    class_weight: ClassWeight,
) -> float:
    """Return the out-of-bag estimate of the score that `scoring` selects.

    `means`, of shape (n_rows, value_count), is NaN in the rows that are in every tree's sample.
    `y_true`, of shape (n_rows, n_outputs), contains the targets or class indices. Both are on the
    host, or if `is_default_scoring`, both may be on the current GPU.
    """
    assert state.sampling is not None
    population = select_population(state, y_true, class_weight)
    means, y_true = means[population], y_true[population]
    xp = get_array_module(means)
    is_scored = ~xp.isnan(means[:, 0])
    if is_scored.all():
        return _apply_scoring(state, scoring, means, y_true, None)
    summary = (  # starts as scikit-learn's, which existing warning filters match
        f"Some inputs do not have OOB scores: {int(xp.count_nonzero(~is_scored))} of "
        f"{len(is_scored)} rows were drawn by every tree, so their out-of-bag predictions are NaN"
    )
    if problem := format_unscored_classes(state, y_true, is_scored):
        warn_caller(f"{summary}, and oob_score_ is NaN: {problem}")
        return np.nan
    remedy = "Raise n_estimators or lower max_samples to cover more rows."
    if not state.forest.n_classes:
        if _omits_most_weight(state.sampling.weights, population, is_scored):
            warn_caller(
                f"{summary}, and oob_score_ is NaN: those rows have most of the sample_weight. "
                f"{remedy}"
            )
            return np.nan
        warn_caller(f"{summary} and oob_score_ leaves them out. {remedy}")
        return _apply_scoring(state, scoring, means[is_scored], y_true[is_scored], None)
    warn_caller(
        f"{summary}. oob_score_ weights the other rows to keep the class proportions. {remedy}"
    )
    weights = compute_calibration_weights(y_true, is_scored)
    return _apply_scoring(state, scoring, means[is_scored], y_true[is_scored], weights)


def select_population(state: FittedState, y_true: Array, class_weight: ClassWeight) -> Array:
    """Return the mask of the rows that an estimate covers: those of nonzero `sample_weight`."""
    assert state.sampling is not None
    weights = state.sampling.weights
    xp = get_array_module(y_true)
    population = (
        xp.ones(len(y_true), bool) if weights is None else to_same_device(y_true, weights > 0)
    )
    if isinstance(class_weight, dict | list):  # a class of weight zero still occurs in the data
        mappings = [class_weight] if isinstance(class_weight, dict) else class_weight
        for mapping, labels, column in zip(mappings, state.classes, y_true.T, strict=True):
            # Index -1 is an unknown label.
            is_zero = np.array([*(mapping.get(label) == 0 for label in labels), False])
            population |= to_same_device(y_true, is_zero)[column.astype(np.intp)]
    return population


def format_unscored_classes(state: FittedState, y_true: Array, is_scored: Array) -> str | None:
    """Return a message if some class has no out-of-bag row."""
    if not state.forest.n_classes:
        return None
    xp = get_array_module(y_true)
    for output, (labels, column) in enumerate(zip(state.classes, y_true.T, strict=True)):
        indices = column.astype(np.intp)
        is_unscored = count_codes(xp.where(is_scored, indices, -1), len(labels)) == 0
        if len(unscored := labels[is_unscored & (count_codes(indices, len(labels)) > 0)]):
            suffix = f" of output {output}" if state.output_count > 1 else ""
            return (
                f"the classes {unscored[:10].tolist()}{suffix} have no "
                "out-of-bag row. Heavily weighted rows are drawn by every tree: use "
                "class_weight='balanced_subsample' instead of 'balanced' or large weights, lower "
                "max_samples, or raise n_estimators."
            )
    return None


def compute_calibration_weights(y_true: Array, is_scored: Array) -> Array | None:
    """Return weights that scale the scored rows to the class totals of all rows, per output.

    This is iterative proportional fitting. The result is None if a class has no scored row.
    """
    columns = [
        (sum_by_class(column, None, 1), column[is_scored]) for column in y_true.T.astype(np.intp)
    ]
    weights = get_array_module(y_true).ones(len(columns[0][1]))
    for _ in range(1 if len(columns) == 1 or is_scored.all() else _CALIBRATION_ROUNDS):
        for expected_totals, column in columns:
            totals = sum_by_class(column, weights, len(expected_totals))
            if expected_totals[totals == 0].any():
                return None
            factors = expected_totals / np.where(totals, totals, 1.0)
            weights = multiply(weights, to_same_device(column, factors)[column])
    return weights


def _omits_most_weight(weights: Array | None, population: Array, is_scored: Array) -> bool:
    """Return whether no row is scored, or unequal weights leave under half the weight scored."""
    if weights is not None:
        weights = to_same_device(population, weights)[population]
    if weights is None or weights.min() == weights.max():
        return not is_scored.any()
    return bool(sum_rows(weights[is_scored]) < sum_rows(weights) / 2)


def _apply_scoring(
    state: FittedState, scoring: Any, means: Array, y_true: Array, weights: Array | None
) -> float:
    class_counts = state.forest.n_classes
    if is_default_scoring(scoring):
        return score_predictions(means, y_true, weights, class_counts)
    if isinstance(scoring, str):
        scoring = metrics.get_scorer(scoring)
    options = {}
    if weights is not None:
        if "sample_weight" in _get_parameters(get_score_function(scoring)):
            options["sample_weight"] = weights
        else:
            rows = _resample_rows(y_true, weights)
            means, y_true = means[rows], y_true[rows]

    if is_scorer(scoring):
        if class_counts:
            pairs = zip(state.classes, y_true.T, strict=True)
            y_true = np.column_stack([labels[column] for labels, column in pairs])
        # No X is passed: a scorer that computed anything from it would not be out of bag.
        return scoring(
            PrecomputedPredictor(state.classes, means), None, _squeeze_output(y_true), **options
        )
    y_pred: Any = _squeeze_output(means)
    if class_counts:
        outputs = split_outputs(means, class_counts)
        if not _takes_probabilities(scoring):
            y_pred = _squeeze_output(np.column_stack([output.argmax(axis=1) for output in outputs]))
        elif set(class_counts) == {2}:
            y_pred = _squeeze_output(means[:, 1::2])
        elif len(outputs) > 1:
            y_pred = outputs
    return scoring(_squeeze_output(y_true), y_pred, **options)


def _resample_rows(y_true: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return row indices that repeat each row about `weights` times, with exact class totals."""
    order = np.lexsort(y_true.T)
    repeats = np.diff(np.rint(np.cumsum(weights[order])), prepend=0).astype(np.intp)
    return np.sort(np.repeat(order, repeats))


def _takes_probabilities(metric: Callable[..., float]) -> bool:
    while isinstance(metric, partial):
        metric = metric.func
    second_parameter = list(_get_parameters(metric))[1:2]
    return metric in _PROBABILITY_METRICS or bool(_PROBABILITY_PARAMETERS & {*second_parameter})


def _get_parameters(function: Callable[..., float]) -> dict[str, inspect.Parameter]:
    try:
        return dict(inspect.signature(function).parameters)
    except ValueError:  # some compiled functions have no signature
        return {}


def _squeeze_output(values: np.ndarray) -> np.ndarray:
    return values[:, 0] if values.shape[1] == 1 else values
