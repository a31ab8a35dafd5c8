"""The compiled formulas of each criterion against their definitions."""

import numpy as np
import pytest
from scipy.stats import entropy

import gpuforest
from gpuforest._runtime.jit import get_pointer, jit_entry_point
from gpuforest.backends.cpu import criteria, grow
from gpuforest.model import criteria as records
from gpuforest.model.criteria import CRITERIA, GAIN_RATIO, get_criterion
from tests.backends.cpu import reference

MEAN_CRITERIA = [each.name for each in CRITERIA if each.is_supervised and not each.uses_medians]
UNKNOWN_ID = max(each.id for each in CRITERIA) + 1


@jit_entry_point
def compute_scores(criterion, sums, weights, entropy_terms):
    """Return the split's score, its gain and its impurity decrease, for one output.

    `sums` has the class weights or the weighted target sum of the left child, the right child and
    the node, and `weights` has their weights.
    """
    table, proxy = get_pointer(entropy_terms), np.zeros(3)
    for node in range(3):
        for value in sums[node]:
            if criteria.is_classification(criterion):
                proxy[node] += criteria.compute_class_term(criterion, value, table)
            else:
                proxy[node] += criteria.compute_regression_term(criterion, value, weights[node])
    score = criteria.compute_split_score(
        criterion, 1, proxy[0], weights[0], proxy[1], weights[1], table
    )
    gain = score - criteria.compute_unsplit_score(criterion, 1, proxy[2], weights[2], table)
    return score, gain, criteria.compute_impurity_decrease(criterion, gain, 1 / weights[2], 1.0)


@jit_entry_point
def compute_gain_ratio(gain, left_weight, weight, entropy_terms):
    return criteria.compute_gain_ratio(gain, left_weight, weight, get_pointer(entropy_terms))


@jit_entry_point
def compute_leaf_impurity(criterion, values):
    """`values` are class proportions, or equally weighted targets."""
    impurity = 0.0
    if criteria.is_classification(criterion):
        for proportion in values:
            impurity += criteria.compute_class_impurity(criterion, proportion)
        return impurity
    exponent, factor = criteria.compute_loss_scale(criterion, min(values), max(values))
    for target in values:
        impurity += criteria.compute_scaled_loss(criterion, target, values.mean(), 0.5**exponent)
    return impurity / len(values) * 2.0**exponent * factor


def make_split(weight_scale=1):
    rng = np.random.default_rng(0)
    return rng.integers(1, 6, 60), rng.integers(1, 9, 60) * weight_scale, rng.random(60) < 0.4


def score_split(name, y, weights, is_left):
    criterion, masks = get_criterion(name), (is_left, ~is_left, slice(None))
    if criterion.is_classification:
        sums = [np.bincount(y[mask], weights[mask], 6) for mask in masks]
    else:
        sums = [[y[mask] @ weights[mask]] for mask in masks]
    totals = np.array([weights[mask].sum() for mask in masks])
    table = criteria.get_entropy_lookup_table(criterion.id)
    return compute_scores(criterion.id, np.array(sums, np.int64), totals, table)


@pytest.mark.parametrize("weight_scale", [1, 10**5], ids=["in_table", "beyond_table"])
@pytest.mark.parametrize("name", MEAN_CRITERIA)
def test_impurity_decrease_matches_definition(name, weight_scale):
    y, weights, is_left = make_split(weight_scale)
    expected = reference.compute_impurity_decrease(name, y[:, None], weights, is_left)
    assert score_split(name, y, weights, is_left)[2] == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("name", MEAN_CRITERIA)
def test_split_score_with_children_swapped_is_identical(name):
    y, weights, is_left = make_split()
    assert score_split(name, y, weights, is_left) == score_split(name, y, weights, ~is_left)


def test_poisson_score_with_all_zero_child_is_negative_infinity():
    y, weights, is_left = make_split()
    assert score_split("poisson", y * is_left, weights, is_left)[0] == -np.inf


def test_gain_ratio_equals_gain_over_split_information():
    y, weights, is_left = make_split()
    _, gain, decrease = score_split("gain_ratio", y, weights, is_left)
    left_weight, weight = weights[is_left].sum(), weights.sum()
    table = criteria.get_entropy_lookup_table(GAIN_RATIO)
    expected = decrease / entropy([left_weight, weight - left_weight], base=2)
    assert compute_gain_ratio(gain, left_weight, weight, table) == pytest.approx(expected)


@pytest.mark.parametrize("name", MEAN_CRITERIA)
def test_leaf_impurity_matches_definition(name):
    criterion, y = get_criterion(name), np.random.default_rng(0).integers(0, 5, 60)
    values = np.bincount(y) / len(y) if criterion.is_classification else y * 1.0
    expected = reference.compute_impurity(name, y[:, None], np.ones(len(y)))
    assert compute_leaf_impurity(criterion.id, values) == pytest.approx(expected, rel=1e-12)


def test_formulas_with_unknown_id_yield_nan():
    sums, weights = np.array([[3], [4], [7]]), np.array([1, 2, 3])
    assert np.isnan(compute_scores(UNKNOWN_ID, sums, weights, np.empty(0, np.int64))).all()
    assert np.isnan(compute_leaf_impurity(UNKNOWN_ID, np.array([1.0, 2.0])))


def test_check_criterion_accepts_every_record():
    assert len({each.id for each in CRITERIA}) == len(CRITERIA)
    for criterion in CRITERIA:
        criteria.check_criterion(criterion.id)


def test_fit_with_record_but_no_formulas_raises_before_splitting(monkeypatch):
    record = records.Criterion(
        name="poisson",
        id=UNKNOWN_ID,
        task=records.Task.REGRESSION,
        gain_formula=records.GainFormula.NONE,
    )
    monkeypatch.setattr(records, "CRITERIA", (record,))
    monkeypatch.setattr(grow, "split_nodes", lambda *args: pytest.fail("split_nodes was called"))
    model = gpuforest.DecisionTreeRegressor(criterion="poisson", device="cpu")
    with pytest.raises(NotImplementedError, match=f"id={UNKNOWN_ID}"):
        model.fit([[0.0], [1.0]], [1.0, 2.0])


def test_get_criterion_with_unknown_name_raises_value_error():
    with pytest.raises(ValueError, match="criterion='huber'"):
        get_criterion("huber")
