"""The formulas of the split criteria. The counterpart of kernels/criteria.cuh.

Higher scores are better. A score is computed from each child's weight and proxy score. The proxy
score is the sum over the outputs, in order, of an integer sum of class terms or of one regression
term.

Other compiled code passes the criterion's ID on, and does not branch on it. Each formula lists the
criteria that it applies to, and yields NaN (or 0, if it is an integer) for any other.
`check_criterion` rejects an ID without formulas before any loop runs.
"""

from functools import cache

import numpy as np

from gpuforest._runtime.jit import Pointer, jit_entry_point, jit_inline, jit_inner
from gpuforest._runtime.logarithm import LN_2, exponent_above, log2, power_of_two
from gpuforest.backends.params import ENTROPY_BITS, ENTROPY_TABLE_SIZE
from gpuforest.model.criteria import (
    ABSOLUTE_ERROR,
    CRITERIA,
    ENTROPY,
    GAIN_RATIO,
    GINI,
    NO_TARGET,
    POISSON,
    SQUARED_ERROR,
    get_criterion_by_id,
)

# The criteria with formulas in this file. ABSOLUTE_ERROR scores its splits in absolute_error.py.
_IMPLEMENTED = (NO_TARGET, GINI, ENTROPY, GAIN_RATIO, SQUARED_ERROR, POISSON, ABSOLUTE_ERROR)
# The default for classification, for which the histogram scan is also compiled as a constant.
SPECIALIZED_CRITERION = GINI

# Fields of the criterion records, as bit masks indexed by ID.
_SUPERVISED_MASK = sum(each.is_supervised << each.id for each in CRITERIA)
_CLASSIFICATION_MASK = sum(each.is_classification << each.id for each in CRITERIA)
_NONNEGATIVE_MASK = sum(each.requires_nonnegative_targets << each.id for each in CRITERIA)

_EXACT_SCORE_WEIGHT = 2**16  # below this node weight, a split into pure children scores exactly
_DEVIANCE_BITS = 10  # the logarithm of a ratio of targets is below 2**10


def check_criterion(criterion: int) -> None:
    """Raise NotImplementedError if this file has no formulas for the ID `criterion`."""
    if criterion not in _IMPLEMENTED:
        raise NotImplementedError(
            f"backends/cpu/criteria.py has no formulas for the criterion with id={criterion}."
        )


# Properties


@jit_inline
def is_supervised(criterion: int) -> bool:
    return _SUPERVISED_MASK >> criterion & 1 != 0


@jit_inline
def is_classification(criterion: int) -> bool:
    return _CLASSIFICATION_MASK >> criterion & 1 != 0


@jit_inline
def shifts_targets(criterion: int) -> bool:
    """Return whether targets are quantized relative to their minimum, which keeps the gain."""
    return _NONNEGATIVE_MASK >> criterion & 1 == 0


@jit_inline
def uses_squares(criterion: int) -> bool:
    """Return whether the score is `compute_squares_score` of squared sums."""
    return (criterion == GINI) | (criterion == SQUARED_ERROR)


@jit_inline
def uses_entropy(criterion: int) -> bool:
    return (criterion == ENTROPY) | (criterion == GAIN_RATIO)


@jit_inline
def uses_gain_ratio(criterion: int) -> bool:
    """Return whether features are compared by `compute_gain_ratio` instead of by their score."""
    return criterion == GAIN_RATIO


# Entropy in fixed point


@jit_inner
def _evaluate_entropy_term(weight: int) -> int:
    return int(np.rint(weight * log2(float(max(weight, 1))) * 2.0**ENTROPY_BITS))


@jit_entry_point
def _fill_entropy_terms(terms: np.ndarray) -> None:
    for weight in range(len(terms)):
        terms[weight] = _evaluate_entropy_term(weight)


@cache
def get_entropy_lookup_table(criterion: int) -> np.ndarray:
    """Return the int64 entropy terms of small weights; empty if `criterion` uses none."""
    is_used = get_criterion_by_id(criterion).uses_entropy_terms
    terms = np.empty(ENTROPY_TABLE_SIZE if is_used else 0, np.int64)
    if len(terms):
        _fill_entropy_terms(terms)
    return terms


@jit_inline
def compute_entropy_term(weight: int, lookup_table: Pointer) -> int:
    """Return weight * log2(weight) in units of 2**-ENTROPY_BITS."""
    return lookup_table[weight] if weight < ENTROPY_TABLE_SIZE else _evaluate_entropy_term(weight)


@jit_inline
def quantize_gain(gain: float, weight: int, n_outputs: int) -> int:
    """Return the information gain in 2**-32 bits, so that its mean over features is exact."""
    return int(np.rint(gain / (float(weight) * n_outputs) * 2.0 ** (32 - ENTROPY_BITS)))


@jit_inline
def compute_gain_ratio(gain: float, left_weight: int, weight: int, lookup_table: Pointer) -> float:
    """Return `gain` divided by the split information."""
    child_terms = compute_entropy_term(left_weight, lookup_table)
    child_terms += compute_entropy_term(weight - left_weight, lookup_table)
    return gain / float(compute_entropy_term(weight, lookup_table) - child_terms)


# Split scores


@jit_inline
def compute_class_term(criterion: int, weight: int, lookup_table: Pointer) -> int:
    """Return the contribution of a class with this weight to a child's proxy score."""
    if criterion == GINI:
        return weight * weight
    if uses_entropy(criterion):
        return compute_entropy_term(weight, lookup_table)
    return 0


@jit_inline
def compute_regression_term(criterion: int, weighted_target_sum: int, weight: int) -> float:
    """Return the contribution of one output to a child's proxy score."""
    total = float(weighted_target_sum)
    if criterion == SQUARED_ERROR:
        return total * total
    if criterion == POISSON:
        return total * log2(total / weight) if weighted_target_sum > 0 and weight > 0 else -np.inf
    return np.nan


@jit_inline
def compute_squares_score(
    left_proxy: float, left_weight: int, right_proxy: float, right_weight: int
) -> float:
    """Return left_proxy / left_weight + right_proxy / right_weight, with one division."""
    left, right = float(left_weight), float(right_weight)
    return (left_proxy * right + right_proxy * left) / (left * right)


@jit_inline
def compute_split_score(
    criterion: int,
    n_outputs: int,
    left_proxy: float,
    left_weight: int,
    right_proxy: float,
    right_weight: int,
    lookup_table: Pointer,
) -> float:
    """Return a score that is symmetric in the children, so that mirrored splits tie exactly."""
    if uses_squares(criterion):
        return compute_squares_score(left_proxy, left_weight, right_proxy, right_weight)
    if uses_entropy(criterion):
        child_terms = compute_entropy_term(left_weight, lookup_table)
        child_terms += compute_entropy_term(right_weight, lookup_table)
        return (left_proxy + right_proxy) - n_outputs * float(child_terms)
    if criterion == POISSON:
        return left_proxy + right_proxy
    return 0.0 if criterion == NO_TARGET else np.nan


@jit_inline
def compute_unsplit_score(
    criterion: int, n_outputs: int, proxy_score: float, weight: int, lookup_table: Pointer
) -> float:
    """Return the score of the node itself. A split's gain is its score minus this one."""
    if uses_squares(criterion):
        return proxy_score / weight
    if uses_entropy(criterion):
        return proxy_score - n_outputs * float(compute_entropy_term(weight, lookup_table))
    if criterion == POISSON:
        return proxy_score
    return 0.0 if criterion == NO_TARGET else np.nan


@jit_inline
def compute_score_upper_bound(criterion: int, n_outputs: int, weight: int) -> float:
    """Return the score of a split into pure children where it is known exactly, else inf."""
    if criterion == GINI and weight < _EXACT_SCORE_WEIGHT:
        return float(n_outputs * weight)
    if criterion == ENTROPY and weight < _EXACT_SCORE_WEIGHT:
        return 0.0
    return np.inf


@jit_inline
def compute_impurity_decrease(
    criterion: int, gain: float, weight_unit: float, target_unit: float
) -> float:
    """Convert a gain in score to the scale of `min_impurity_decrease`. See `NodeStats`."""
    if criterion == GINI:
        return gain * weight_unit
    if uses_entropy(criterion):
        return gain * weight_unit * 2.0**-ENTROPY_BITS
    if criterion == SQUARED_ERROR:
        return gain * weight_unit * target_unit * target_unit
    if criterion == POISSON:
        return gain * weight_unit * target_unit * LN_2
    if criterion == ABSOLUTE_ERROR:
        return gain * weight_unit * target_unit
    return np.nan


# Leaf impurities


@jit_inline
def compute_class_impurity(criterion: int, proportion: float) -> float:
    """Return the contribution of a class with a positive `proportion` to a leaf's impurity."""
    if criterion == GINI:
        return proportion * (1.0 - proportion)
    if uses_entropy(criterion):
        return proportion * -log2(proportion)
    return np.nan


@jit_inline
def compute_loss_scale(criterion: int, min_target: float, max_target: float) -> tuple[int, float]:
    """Return (exponent, factor) for a leaf's losses.

    With scale = 2**-exponent, `compute_scaled_loss` lies in [-1, 1], and the impurity is its mean
    times 2**exponent times the factor.
    """
    if criterion == SQUARED_ERROR:
        exponent = exponent_above(max_target - min_target)
        return exponent, power_of_two(exponent)
    if criterion == POISSON:
        return exponent_above(max_target) + _DEVIANCE_BITS, LN_2
    return 0, np.nan  # `compute_node_medians` overwrites the impurities under ABSOLUTE_ERROR


@jit_inline
def compute_scaled_loss(criterion: int, target: float, mean: float, scale: float) -> float:
    """Return the loss of predicting `mean` for `target`. See `compute_loss_scale`."""
    if criterion == SQUARED_ERROR:
        return ((target - mean) * scale) * ((target - mean) * scale)
    if criterion == POISSON:
        ratio = target / mean
        return target * scale * log2(ratio) if 2.0**-900 < ratio < 2.0**900 else 0.0
    return 0.0  # the caller rounds this to an integer; `compute_loss_scale` yields the NaN
