"""Naive NumPy definitions of the criteria. `y` is (n_rows, n_outputs)."""

import numpy as np
from scipy.special import xlogy
from scipy.stats import entropy


def compute_proportions(labels, weights):
    return np.bincount(labels, weights) / weights.sum()


def compute_gini(labels, weights):
    return 1 - (compute_proportions(labels, weights) ** 2).sum()


def compute_entropy(labels, weights):
    return entropy(compute_proportions(labels, weights), base=2)


def compute_squared_error(targets, weights):
    return np.average((targets - np.average(targets, weights=weights)) ** 2, weights=weights)


def compute_half_deviance(targets, weights):
    mean = np.average(targets, weights=weights)
    return np.average(xlogy(targets, targets / mean), weights=weights)


def compute_absolute_error(targets, weights):
    return (np.abs(targets[:, None] - targets) @ weights).min() / weights.sum()


IMPURITY_FUNCTIONS = {
    "gini": compute_gini,
    "entropy": compute_entropy,
    "gain_ratio": compute_entropy,
    "squared_error": compute_squared_error,
    "poisson": compute_half_deviance,
    "absolute_error": compute_absolute_error,
}


def compute_impurity(criterion, y, weights):
    return np.mean([IMPURITY_FUNCTIONS[criterion](column, weights) for column in y.T])


def compute_impurity_decrease(criterion, y, weights, is_left):
    decrease = compute_impurity(criterion, y, weights)
    for child in (is_left, ~is_left):
        fraction = weights[child].sum() / weights.sum()
        decrease -= fraction * compute_impurity(criterion, y[child], weights[child])
    return decrease
