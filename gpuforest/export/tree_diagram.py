"""The layout and drawing of one tree, for `gpuforest.plot.tree`."""

import textwrap
from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import to_rgba

from gpuforest.export.text import NodeText
from gpuforest.model.forest import Forest
from gpuforest.model.tree_view import TreeView

_FONT_SIZE = 9
_POINTS_PER_INCH = 72
_MAX_FIGURE_INCHES = 60
_LINE_CHARACTERS = 30
# In multiples of the font size.
_LINE_HEIGHT, _CHARACTER_WIDTH, _COLUMN_GAP, _ROW_GAP = 1.25, 0.64, 3.0, 1.4


def draw_tree(
    tree: Forest, nodes: list[NodeText], labels: Sequence[Any], decimals: int, ax: Axes | None
) -> Axes:
    """Draw the preorder `nodes` of a host tree. `labels` has the class labels of each output."""
    values = _get_node_values(tree, nodes)
    boxes = [
        _format_box(tree, node, value, labels, decimals)
        for node, value in zip(nodes, values, strict=True)
    ]
    positions, edges, size = _compute_layout(nodes, boxes)
    if ax is None:
        inches = np.minimum(size * _FONT_SIZE / _POINTS_PER_INCH, _MAX_FIGURE_INCHES)
        ax = plt.figure(figsize=tuple(inches)).add_axes((0, 0, 1, 1))
    available_points = np.array(ax.bbox.size) / ax.figure.dpi * _POINTS_PER_INCH
    font_size = min(_FONT_SIZE, *(available_points / size))
    ax.add_collection(LineCollection(edges, colors="0.45", linewidths=0.8))
    for (x, y), lines, color in zip(positions, boxes, _select_colors(tree, values), strict=True):
        ax.text(
            x,
            y,
            "\n".join(lines),
            fontsize=font_size,
            color="black",
            va="center",
            parse_math=False,
            usetex=False,
            bbox={
                "boxstyle": "round,pad=0.35",
                "facecolor": color,
                "edgecolor": "0.45",
                "linewidth": 0.6,
            },
        )
    ax.set(xlim=(0, size[0]), ylim=(size[1], 0))
    ax.set_axis_off()
    return ax


def _get_node_values(tree: Forest, nodes: list[NodeText]) -> np.ndarray:
    """Return the rows of `tree_.value` of `nodes`: (nodes, outputs, classes)."""
    # In preorder, a node of k leaves is followed by its 2k - 2 descendants, drawn or not.
    sizes = [2 * (node.leaves.stop - node.leaves.start) - 1 if node.result else 1 for node in nodes]
    return TreeView(tree).value[np.cumsum(sizes) - sizes]


def _format_box(
    tree: Forest, node: NodeText, value: np.ndarray, labels: Sequence[Any], decimals: int
) -> list[str]:
    row_count, leaf_count = tree.leaf_rows[node.leaves].sum(), node.leaves.stop - node.leaves.start
    parts = [
        node.condition.replace(">  ", "> ", 1),
        f"{row_count:,} row{'s' * int(row_count != 1)}",
    ]
    if node.result and leaf_count > 1:
        parts[-1] += f" in {leaf_count:,} leaves"
    if tree.criterion is None:
        parts.append(node.result if leaf_count == 1 else "")
    elif labels:
        parts += [
            f"{names[fractions.argmax()]} ({fractions.max():.0%})"
            for names, fractions in zip(labels, value, strict=True)
        ]
    else:
        parts.append("value: " + ", ".join(f"{item:.{decimals}f}" for item in value[:, 0]))
    return [
        line
        for part in parts
        for line in textwrap.wrap(part, _LINE_CHARACTERS, break_on_hyphens=False)
    ]


def _compute_layout(
    nodes: list[NodeText], boxes: list[list[str]]
) -> tuple[np.ndarray, list[np.ndarray], np.ndarray]:
    """Return the boxes' left centers, the edges' vertices and the total size, in font sizes."""
    depths = np.array([node.depth for node in nodes])
    widths = np.zeros(depths.max() + 1)
    np.maximum.at(widths, depths, [max(map(len, lines)) * _CHARACTER_WIDTH for lines in boxes])
    starts = np.cumsum([_COLUMN_GAP / 3, *(widths + _COLUMN_GAP)])
    # All rows have the height of the tallest box, so that no two boxes of a column overlap.
    row_height = max(map(len, boxes)) * _LINE_HEIGHT + _ROW_GAP
    row_ends = np.cumsum([bool(node.result) for node in nodes]) * row_height
    positions = np.column_stack([starts[depths], row_ends - row_height / 2])
    edges = []
    subtrees: list[int] = []
    for index in reversed(range(len(nodes))):
        if not nodes[index].result:
            children = positions[[subtrees.pop(), subtrees.pop()]]
            x, y = positions[index, 0], children[:, 1].mean()
            positions[index, 1], bend = y, children[0, 0] - _COLUMN_GAP / 2
            edges += [np.array([(x, y), (bend, y), (bend, child[1]), child]) for child in children]
        subtrees.append(index)
    return positions, edges, np.array([starts[-1] - _COLUMN_GAP / 2, row_ends[-1]])


def _select_colors(tree: Forest, values: np.ndarray) -> np.ndarray:
    """Return RGB tints for the first output: by majority class and fraction, or by value."""
    first_output = values[:, 0]
    colors = np.tile(to_rgba("tab:blue"), (len(values), 1))
    strengths = np.zeros(len(values))
    if tree.n_classes:
        colors, strengths = (
            plt.get_cmap("tab10")(first_output.argmax(axis=1) % 10),
            first_output.max(axis=1) ** 2,
        )
    elif tree.criterion is not None:
        strengths = (first_output[:, 0] - first_output.min()) / (np.ptp(first_output) or 1)
    return 1 - 0.55 * strengths[:, None] * (1 - colors[:, :3])
