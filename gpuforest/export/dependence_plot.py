"""The drawing of a partial dependence, for `gpuforest.plot.partial_dependence`."""

import matplotlib.dates
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis as PlotAxis

from gpuforest.data.scalars import normalize_scalar, to_category
from gpuforest.inspection.dependence_axes import Axis

_MAX_LABEL_CHARACTERS = 30


def draw_curves(
    ax: Axes,
    axis: Axis,
    average: np.ndarray | None,
    individual: np.ndarray,
    colors: tuple[str, str],
) -> None:
    """Draw an ordered feature as lines, with the average for a missing value as a dashed level."""
    color, missing_color = colors
    present = _sort_present(axis)
    positions = _get_positions(axis)[present]
    marker = "o" if len(present) <= 20 else ""
    if len(individual):
        lines = ax.plot(positions, individual[:, present].T, color=color, alpha=0.3, linewidth=0.6)
        lines[0].set_label("rows")
    if average is not None:
        ax.plot(positions, average[present], color=color, lw=2.5, marker=marker, label="average")
    for missing in np.flatnonzero(np.isnan(axis.encoded))[:1]:
        if average is not None:
            ax.axhline(average[missing], color=missing_color, ls="--", label="average if missing")
        else:  # at the right edge, since a missing value has no position
            ax.plot(
                np.ones(len(individual)),
                individual[:, missing],
                "_",
                color=missing_color,
                transform=ax.get_yaxis_transform(),
                clip_on=False,
                label="if missing",
            )
    _format_ordered_axis(ax.xaxis, axis)
    ax.grid(axis="y", alpha=0.3)
    _add_legend(ax)


def draw_categories(
    ax: Axes,
    axis: Axis,
    shown: np.ndarray,
    average: np.ndarray | None,
    individual: np.ndarray,
    color: str,
) -> None:
    """Draw the `shown` values of a categorical feature as dots, one value per line."""
    positions = np.arange(len(shown))
    if len(individual):
        ticks = ax.plot(individual[:, shown].T, positions, "|", color=color, alpha=0.3)
        ticks[0].set_label("rows")
    if average is not None:
        ax.plot(average[shown], positions, "o", color=color, mec="white", ms=9, label="average")
    _format_discrete_axis(ax.yaxis, axis, shown)
    ax.set_ylim(len(shown) - 0.5, -0.5)
    ax.grid(axis="y", alpha=0.3)
    _add_legend(ax)


def draw_heatmap(
    ax: Axes, axes: list[Axis], average: np.ndarray, max_categories: int, label: str
) -> None:
    """Draw two features as colored cells, with the first on the x axis."""
    positions, selections = [], []
    for axis, plot_axis, means in zip(
        axes, (ax.xaxis, ax.yaxis), (average.mean(axis=1), average.mean(axis=0)), strict=True
    ):
        is_missing, shown = np.isnan(axis.encoded), _sort_present(axis)
        if axis.is_categorical:
            shown = select_categories(means, max_categories)
        elif is_missing.any() or len(shown) == 1:  # a missing value gets a cell of its own
            shown = np.append(shown, np.flatnonzero(is_missing)[:1])
        else:
            positions.append(_get_positions(axis)[shown])
            selections.append(shown)
            _format_ordered_axis(plot_axis, axis)
            continue
        positions.append(np.arange(len(shown)))
        selections.append(shown)
        _format_discrete_axis(plot_axis, axis, shown, max_categories)
    edges = map(_compute_edges, positions)
    mesh = ax.pcolormesh(*edges, average[np.ix_(*selections)].T, rasterized=True)
    ax.figure.colorbar(mesh, ax=ax).set_label(label, parse_math=False)


def select_categories(means: np.ndarray, max_categories: int) -> np.ndarray:
    """Return the ascending indices of the `means` that are farthest from their median."""
    return np.sort(np.argsort(-np.abs(means - np.median(means)), kind="stable")[:max_categories])


def _compute_edges(centers: np.ndarray) -> np.ndarray:
    if len(centers) == 1:
        return centers + np.array([-0.5, 0.5])
    middles = (centers[1:] + centers[:-1]) / 2
    return np.r_[2 * centers[0] - middles[0], middles, 2 * centers[-1] - middles[-1]]


def _sort_present(axis: Axis) -> np.ndarray:
    """Return the indices of the distinct values that are not missing, in ascending order."""
    distinct, indices = np.unique(axis.encoded, return_index=True)
    return indices[~np.isnan(distinct)]


def _get_positions(axis: Axis) -> np.ndarray:
    """Return the numbers, the seconds of durations, or matplotlib's numbers for dates."""
    assert axis.encoder is not None
    numbers = axis.encoded.astype(np.float64) + float(axis.encoder.origin)
    if axis.encoder.unit == "date":
        return numbers / 86_400 + matplotlib.dates.date2num(np.datetime64(0, "s"))
    return numbers


def _format_ordered_axis(plot_axis: PlotAxis, axis: Axis) -> None:
    assert axis.encoder is not None
    unit = axis.encoder.unit
    if unit == "date":
        locator = matplotlib.dates.AutoDateLocator(minticks=3, maxticks=8)
        plot_axis.set_major_locator(locator)
        plot_axis.set_major_formatter(matplotlib.dates.ConciseDateFormatter(locator))
    suffix = "seconds" if unit == "duration" else axis.encoder.symbol
    plot_axis.set_label_text(f"{axis.name} ({suffix})" if suffix else axis.name, parse_math=False)


def _format_discrete_axis(
    plot_axis: PlotAxis, axis: Axis, shown: np.ndarray, max_labels: int | None = None
) -> None:
    step = -(-len(shown) // (max_labels or len(shown)))
    positions = np.arange(len(shown))[::-step][::-1]  # a missing value is last, and has a label
    labels = [_format_value(axis, index) for index in shown[positions]]
    is_crowded = plot_axis is plot_axis.axes.xaxis and len(labels) * max(map(len, labels)) > 40
    plot_axis.set_ticks(positions, labels, parse_math=False, rotation=90 * is_crowded)
    is_partial = axis.is_categorical and len(shown) < len(axis.values)
    suffix = f" ({len(shown)} of {len(axis.values):,})" * is_partial
    plot_axis.set_label_text(axis.name + suffix, parse_math=False)


def _format_value(axis: Axis, index: int) -> str:
    scalar = normalize_scalar(axis.values[index])
    if scalar is None or np.isnan(axis.encoded[index]):
        return "missing"
    value = to_category(scalar)
    text = f"{value:.6g}" if isinstance(value, float) else str(value)
    return text if len(text) <= _MAX_LABEL_CHARACTERS else f"{text[: _MAX_LABEL_CHARACTERS - 1]}…"


def _add_legend(ax: Axes) -> None:
    if len(ax.get_legend_handles_labels()[0]) > 1:
        ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False)
