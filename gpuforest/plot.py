"""Plots of fitted models. Each function draws on `ax`, or on a new figure, and returns the axes.

They require matplotlib, which the `plot` extra installs.
"""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from sklearn.utils import Bunch
from sklearn.utils.validation import check_is_fitted

from gpuforest._runtime.arrays import to_host
from gpuforest.data.records import is_mapping, is_record_list
from gpuforest.estimators.base import BaseTreeEstimator
from gpuforest.estimators.dependence import compute_dependence
from gpuforest.estimators.inspection import compute_oob_error_curve
from gpuforest.estimators.isolation import IsolationForest
from gpuforest.estimators.plot_labels import (
    compute_explanation,
    format_feature_values,
    format_number,
    get_feature_names,
    select_response,
)
from gpuforest.export import dependence_plot
from gpuforest.export.text import check_integer, format_nodes
from gpuforest.export.tree_diagram import draw_tree
from gpuforest.inspection.dependence_axes import AxisOptions
from gpuforest.inspection.importances import compute_tree_importances

__all__ = [
    "anomaly_scores",
    "contributions",
    "importances",
    "oob_error",
    "partial_dependence",
    "tree",
]

_BLUE, _ORANGE, _DARK = "#3b7dbf", "#e0752d", "#333333"  # distinguishable with color blindness


def importances(
    model: BaseTreeEstimator, result: Bunch | None = None, *, top: int = 15, ax: Axes | None = None
) -> Axes:
    """Plot the mean feature importances as bars, with a line over each interquartile range.

    Parameters
    ----------
    model : fitted estimator
        A gpuforest tree or forest.
    result : Bunch, default=None
        The result of `permutation_importance` or `oob_permutation_importance`, whose
        `importances` has shape (n_features, n_repeats). None plots the trees' impurity importances.
    top : int, default=15
        The number of features to show.
    ax : matplotlib Axes, default=None
        The axes to draw on. None creates a figure.

    Returns
    -------
    ax : matplotlib Axes
        The axes with the plot.
    """
    model = copy.copy(model)  # another thread may refit the original
    check_is_fitted(model)
    if result is None:
        means, label = model._compute_importances(), "Fraction of the impurity decrease"
    else:
        samples, label = to_host(result["importances"]), "Score decrease when permuted"
        means = np.nanmean(samples, axis=1)
    names = get_feature_names(model)
    if len(means) != len(names):
        raise ValueError(f"result has {len(means)} features, and the model has {len(names)}.")
    top_features = _find_largest(means, top)
    top_samples = (
        compute_tree_importances(model.forest_, top_features).T
        if result is None
        else samples[top_features]
    )
    ax = _prepare_bar_axes(ax, names[top_features])
    ax.barh(range(len(top_features)), means[top_features], height=0.7, color=_BLUE, alpha=0.75)
    ax.hlines(
        range(len(top_features)),
        *np.nanpercentile(top_samples, [25, 75], axis=1),
        color=_DARK,
    )
    ax.axvline(0, color=_DARK, linewidth=0.8)
    ax.set_xlabel(f"{label} (mean and quartiles)")
    return ax


def oob_error(
    model: BaseTreeEstimator, X: Any, y: Any, *, ax: Axes | None = None, **line_options: Any
) -> Axes:
    """Plot the out-of-bag error against the number of trees.

    Parameters
    ----------
    model : fitted estimator
        A gpuforest classifier or regressor that was fitted with `bootstrap=True`.
    X : {array-like, dataframe, sparse matrix, device array} of shape (n_samples, n_features)
        The training samples, in their original order.
    y : array-like of shape (n_samples,) or (n_samples, n_outputs)
        The training targets.
    ax : matplotlib Axes, default=None
        The axes to draw on. None creates a figure.
    **line_options : dict
        Keyword arguments of `Axes.plot`, such as `label`.

    Returns
    -------
    ax : matplotlib Axes
        The axes with the plot.
    """
    model = copy.copy(model)  # another thread may refit the original
    check_is_fitted(model)
    errors = compute_oob_error_curve(model, X, y)
    ax = _prepare_axes(ax)
    ax.plot(np.arange(1, len(errors) + 1), errors, **line_options)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    ax.grid(axis="y", alpha=0.3)
    metric_name = "error rate" if model.forest_.n_classes else "mean squared error"
    ax.set(xlabel="Trees", ylabel=f"Out-of-bag {metric_name}")
    return ax


def contributions(
    model: BaseTreeEstimator,
    row: Any,
    *,
    output: int = 0,
    target: Any = None,
    top: int = 10,
    ax: Axes | None = None,
) -> Axes:
    """Plot one sample's SHAP values as a waterfall from the expected value to its prediction.

    Parameters
    ----------
    model : fitted estimator
        A gpuforest classifier, regressor or isolation forest.
    row : {array-like, dataframe, sparse matrix, device array} of shape (1, n_features)
        The sample to explain, such as `X[:1]`.
    output : int, default=0
        The index of the output to explain.
    target : class label, default=None
        For a classifier, the class to explain. None selects the predicted class.
    top : int, default=10
        The number of features to show. The others are summed in one bar.
    ax : matplotlib Axes, default=None
        The axes to draw on. None creates a figure.

    Returns
    -------
    ax : matplotlib Axes
        The axes with the plot.
    """
    model = copy.copy(model)  # another thread may refit the original
    is_keyed = is_mapping(row) or is_record_list(row)
    shape = model._get_state().schema.open_source(row).shape if is_keyed else np.shape(row)
    if len(shape) != 2 or shape[0] != 1:
        raise ValueError(
            f"row must be 2-D with one row, such as X[:1] or X.iloc[[0]]; got {shape}."
        )
    values, expected, label = compute_explanation(model, row, output, target)
    top_features = _find_largest(np.abs(values), top)
    steps, names = (
        list(values[top_features]),
        list(format_feature_values(model, row, top_features)),
    )
    if n_others := len(values) - len(top_features):
        steps.append(values.sum() - sum(steps))
        names.append(f"{n_others} other feature{'s' * (n_others > 1)}")
    ends = expected + np.cumsum(steps[::-1])[::-1]
    ax = _prepare_bar_axes(ax, names)
    # In an isolation forest, orange is the color of outliers, which have short paths.
    sign = -1 if model.forest_.is_isolation_forest else 1
    colors = [_ORANGE if sign * step > 0 else _BLUE for step in steps]
    positions = np.arange(len(steps))
    ax.barh(positions, steps, left=ends - steps, height=0.7, color=colors)
    ax.vlines(ends[1:], positions[:-1], positions[1:], color=_DARK, linewidth=0.6, zorder=0)
    for position, step, end in zip(positions, steps, ends, strict=True):
        ax.annotate(
            f"{'+' * (step > 0).item()}{format_number(step, 3)}",
            (max(end, end - step), position),
            xytext=(4, 0),
            textcoords="offset points",
            va="center",
            fontsize="small",
            bbox={"facecolor": "white", "edgecolor": "none", "pad": 0.5},
        )
    for value, name, style in ((expected, "expected", ":"), (ends[0], "this row", "--")):
        text = f"{name}: {format_number(value, 4)}"
        ax.axvline(value, color=_DARK, linestyle=style, linewidth=1, zorder=0, label=text)
    ax.use_sticky_edges = False
    ax.margins(x=0.17)
    ax.locator_params(axis="x", nbins=6)
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False)
    ax.set_xlabel(label)
    return ax


def partial_dependence(
    model: BaseTreeEstimator,
    X: Any,
    features: Any,
    *,
    kind: str = "average",
    target: Any = None,
    output: int = 0,
    max_rows: int = 50,
    max_categories: int = 20,
    sample_weight: Any = None,
    categorical_features: Any = None,
    feature_names: Sequence[str] | None = None,
    percentiles: tuple[float, float] = (0.05, 0.95),
    grid_resolution: int = 100,
    custom_values: Mapping[Any, Any] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot `gpuforest.partial_dependence` as a line, as dots for categories, or as a heatmap.

    Parameters
    ----------
    model : fitted estimator
        A gpuforest classifier with one output, regressor or isolation forest.
    X : {array-like, dataframe, sparse matrix, device array} of shape (n_samples, n_features)
        The samples, which also determine the grid.
    features : int, str, or array-like of one or two of them
        The indices or names of the features. The first of two is on the x axis.
    kind : {"average", "individual", "both"}, default="average"
        Whether to draw the mean over the samples, single samples, or both. Two features require
        "average".
    target : class label, default=None
        For a classifier, the class to plot. None selects the second of two classes.
    output : int, default=0
        The index of a regressor's output.
    max_rows : int, default=50
        The maximum number of samples to draw, evenly spaced in X. The average uses all.
    max_categories : int, default=20
        The maximum number of a feature's categories to draw: those farthest from the median.
    sample_weight : array-like of shape (n_samples,), default=None
        The weights of the samples in the average.
    categorical_features : array-like of int, str or bool, default=None
        The numeric features to draw as categories.
    feature_names : sequence of str of shape (n_features,), default=None
        Replaces the column names.
    percentiles : tuple of two floats, default=(0.05, 0.95)
        The quantiles at the ends of an evenly spaced grid.
    grid_resolution : int, default=100
        The number of points of that grid.
    custom_values : dict, default=None
        Maps a feature's index or name to its grid.
    ax : matplotlib Axes, default=None
        The axes to draw on. None creates a figure.

    Returns
    -------
    ax : matplotlib Axes
        The axes with the plot.
    """
    model = copy.copy(model)  # another thread may refit the original
    check_is_fitted(model)
    check_integer("max_rows", max_rows, 1)
    check_integer("max_categories", max_categories, 1)
    options = AxisOptions(
        features, categorical_features, feature_names, percentiles, grid_resolution, custom_values
    )
    index, label = select_response(model, output, target)
    is_mask = np.asarray(features).dtype == bool
    if kind != "average" and (np.sum(features) if is_mask else np.size(features)) > 1:
        raise ValueError(f"kind must be 'average' for two features, got {kind!r}.")
    # The average also selects the categories to draw.
    computed_kind = "both" if kind == "individual" else kind
    result, axes = compute_dependence(
        model, X, options, sample_weight, computed_kind, index, max_rows
    )
    average = result.average[0]
    if len(axes) == 2:
        ax = _prepare_axes(ax, height=5.0)
        dependence_plot.draw_heatmap(ax, axes, average, max_categories, label)
        return ax
    individual = np.empty((0, len(average))) if kind == "average" else result.individual[0]
    drawn_average = None if kind == "individual" else average
    if axes[0].is_categorical:
        shown = dependence_plot.select_categories(average, max_categories)
        ax = _prepare_axes(ax, height=1.6 + 0.3 * len(shown))
        dependence_plot.draw_categories(ax, axes[0], shown, drawn_average, individual, _BLUE)
        ax.set_xlabel(label, parse_math=False)
    else:
        ax = _prepare_axes(ax)
        dependence_plot.draw_curves(ax, axes[0], drawn_average, individual, (_BLUE, _ORANGE))
        ax.set_ylabel(label, parse_math=False)
    return ax


def anomaly_scores(
    model: IsolationForest, X: Any, *, bins: int = 50, ax: Axes | None = None
) -> Axes:
    """Plot a histogram of anomaly scores, divided at the threshold of `predict`.

    Parameters
    ----------
    model : IsolationForest
        A fitted isolation forest.
    X : {array-like, dataframe, sparse matrix, device array} of shape (n_samples, n_features)
        The samples to score.
    bins : int, default=50
        The number of bins over the range of the scores and the threshold.
    ax : matplotlib Axes, default=None
        The axes to draw on. None creates a figure.

    Returns
    -------
    ax : matplotlib Axes
        The axes with the plot.
    """
    model = copy.copy(model)  # another thread may refit the original
    scores, threshold = to_host(model.anomaly_score(X)), -model.offset_
    # One edge is the threshold, so that no bar mixes inliers and outliers.
    step = (np.ptp(np.append(scores, threshold)) or 0.1) / bins
    bin_range = (np.array([scores.min(), scores.max()]) - threshold) / step
    edges = threshold + step * np.arange(np.floor(bin_range[0]) - 1, np.ceil(bin_range[1]) + 2)
    ax = _prepare_axes(ax)
    for name, group_scores, color in (
        ("inliers", np.nextafter(scores[scores <= threshold], 0), _BLUE),
        ("outliers", scores[scores > threshold], _ORANGE),
    ):
        ax.hist(group_scores, edges.tolist(), color=color, label=f"{name}: {len(group_scores):,}")
    ax.axvline(threshold, color=_DARK, linestyle="--", label=f"threshold: {threshold:.3f}")
    ax.set(xlabel="Anomaly score", ylabel="Rows", yscale="log")
    ax.set_ylim(bottom=0.6)
    ax.yaxis.set_major_formatter("{x:,.0f}")
    ax.tick_params(axis="y", which="minor", labelleft=False)
    ax.legend(frameon=False)
    return ax


def tree(
    model: BaseTreeEstimator,
    index: int = 0,
    *,
    max_depth: int | None = 3,
    feature_names: Sequence[str] | None = None,
    class_names: Sequence[str] | None = None,
    decimals: int = 2,
    show_missing: bool = False,
    max_categories: int | None = 6,
    ax: Axes | None = None,
) -> Axes:
    """Draw one tree from left to right, with each node's condition, row count and prediction.

    Parameters
    ----------
    model : fitted estimator
        A gpuforest tree or forest.
    index : int, default=0
        The index of the tree in a forest.
    max_depth : int or None, default=3
        The number of levels of splits to draw. None draws all.
    feature_names : sequence of str of shape (n_features,), default=None
        Replaces the feature names seen in `fit`.
    class_names : sequence of str of shape (n_classes,), default=None
        Replaces the class labels seen in `fit`.
    decimals : int, default=2
        The number of digits after the decimal point.
    show_missing : bool, default=False
        Whether to mark the child of each split that receives missing values.
    max_categories : int or None, default=6
        The maximum number of categories listed in one condition.
    ax : matplotlib Axes, default=None
        The axes to draw on, to which the font is scaled. None creates a figure that fits the tree.

    Returns
    -------
    ax : matplotlib Axes
        The axes with the plot.
    """
    check_is_fitted(model)
    state = model._get_state()
    if index not in range(state.forest.n_trees):
        raise ValueError(f"index must be from 0 to {state.forest.n_trees - 1}, got {index!r}.")
    if max_depth is not None:
        check_integer("max_depth", max_depth, 1)
    state = replace(state, forest=state.forest.slice_trees(int(index), int(index) + 1))
    nodes = format_nodes(
        state,
        feature_names=feature_names,
        class_names=class_names,
        max_depth=None if max_depth is None else max_depth - 1,
        decimals=decimals,
        show_weights=False,
        show_missing=show_missing,
        max_categories=max_categories,
    )
    labels = state.classes if class_names is None else [class_names]
    return draw_tree(state.forest, nodes, labels, decimals, ax)


def _find_largest(values: np.ndarray, top: int) -> np.ndarray:
    if top < 1:
        raise ValueError(f"top must be at least 1, got {top!r}.")
    return np.argsort(-values, kind="stable")[:top]


def _prepare_axes(ax: Axes | None, height: float = 4.0) -> Axes:
    if ax is None:
        ax = plt.subplots(figsize=(6.8, height), layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def _prepare_bar_axes(ax: Axes | None, names: Any) -> Axes:
    """Return axes with a y tick for each name, from top to bottom."""
    ax = _prepare_axes(ax, height=1.3 + 0.3 * len(names))
    ax.set_yticks(range(len(names)), names, parse_math=False)
    ax.set_ylim(len(names) - 0.4, -0.6)
    ax.tick_params(axis="y", length=0)
    return ax
