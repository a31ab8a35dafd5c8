from itertools import combinations

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import gpuforest as gf
from gpuforest import plot
from tests.export.cases import make_case


@pytest.fixture
def ax():
    return Figure().subplots()


def get_texts(ax):
    return [text.get_text() for text in ax.texts]


def test_tree_names_with_dollar_signs_stay_text(ax):
    X = pd.DataFrame({r"$\x$": ["$a_$", "b", "b"]})
    model = gf.DecisionTreeClassifier().fit(X, ["$^$", "no", "no"])
    assert plot.tree(model, ax=ax) is ax
    assert set(get_texts(ax)) == {
        "3 rows\nno (67%)",
        "$\\x$ in {$a_$}\n1 row\n$^$ (100%)",
        "$\\x$ in {b}\n2 rows\nno (100%)",
    }
    ax.figure.draw_without_rendering()  # mathtext would raise


def test_tree_max_depth_summarizes_subtrees(ax):
    model = gf.DecisionTreeRegressor().fit([[0], [1], [2], [3]], [0.0, 1, 10, 11])
    assert get_texts(plot.tree(model, max_depth=1, feature_names=["x"], decimals=1, ax=ax)) == [
        "4 rows\nvalue: 5.5",
        "x <= 1.5\n2 rows in 2 leaves\nvalue: 0.5",
        "x > 1.5\n2 rows in 2 leaves\nvalue: 10.5",
    ]


def test_tree_index_selects_tree_of_forest(ax):
    model, _ = make_case("regressor")
    expected = get_texts(plot.tree(model.estimators_[2], ax=Figure().subplots()))
    assert get_texts(plot.tree(model, 2, ax=ax)) == expected
    assert get_texts(plot.tree(model, ax=Figure().subplots())) != expected


@pytest.mark.parametrize(
    "name", ["classifier", "multi_label", "one_class", "multi_output", "isolation"]
)
@pytest.mark.parametrize("has_axes", [False, True])
def test_tree_boxes_fit_figure_without_overlap(name, has_axes, ax):
    plt.switch_backend("agg")
    ax = plot.tree(make_case(name)[0], show_missing=True, ax=ax if has_axes else None)
    plt.close(ax.figure)
    ax.figure.draw_without_rendering()
    boxes = [text.get_bbox_patch().get_window_extent() for text in ax.texts]
    assert not any(first.overlaps(second) for first, second in combinations(boxes, 2))
    corners = np.concatenate([box.get_points() for box in boxes])
    assert (corners >= 0).all() and (corners <= ax.figure.bbox.size).all()


@pytest.mark.parametrize("options", [{"index": 1}, {"max_depth": 0}, {"class_names": ["a"]}])
def test_tree_invalid_option_raises_value_error(options, ax):
    with pytest.raises(ValueError, match=next(iter(options))):
        plot.tree(gf.DecisionTreeClassifier().fit([[0], [1]], [0, 1]), ax=ax, **options)
