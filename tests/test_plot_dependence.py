import matplotlib.dates
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal

import gpuforest
from gpuforest import partial_dependence, plot

FORMULA = r"$\invalid{$"  # drawing it as mathtext raises
RNG = np.random.default_rng(0)
X = pd.DataFrame(
    {
        FORMULA: RNG.choice([FORMULA, "b", "c", None], 120),
        "size": RNG.choice([1, 2, 4, np.nan], 120),
        "day": np.datetime64("2020-01-01") + np.arange(120).astype("m8[D]"),
    }
)
TARGETS = (X[FORMULA] == "c") * 9 + X["size"].fillna(7) + np.arange(120) / 50
PARAMS = {"n_estimators": 3, "random_state": 0, "device": "cpu"}


@pytest.fixture
def ax():
    figure = Figure()
    yield figure.subplots()
    figure.draw_without_rendering()


@pytest.fixture(scope="module")
def model():
    return gpuforest.RandomForestRegressor(**PARAMS).fit(X, TARGETS)


def test_numbers_show_rows_average_and_missing_level(ax, model):
    assert plot.partial_dependence(model, X, "size", kind="both", max_rows=4, ax=ax) is ax
    expected = partial_dependence(model, X, "size", kind="both")
    *rows, average, missing = ax.lines
    assert_array_equal([line.get_ydata() for line in rows], expected.individual[0, ::30, :3])
    assert_array_equal(average.get_xydata().T, [[1, 2, 4], expected.average[0, :3]])
    assert missing.get_ydata()[0] == expected.average[0, 3]


def test_individual_kind_omits_average(ax, model):
    plot.partial_dependence(model, X, "size", kind="individual", max_rows=1, ax=ax)
    expected = partial_dependence(model, X, "size", kind="individual").individual[0, 0]
    assert_array_equal(np.concatenate([line.get_ydata() for line in ax.lines]), expected)


def test_dates_are_on_date_axis(ax, model):
    plot.partial_dependence(model, X, "day", ax=ax)
    [days] = partial_dependence(model, X, "day").grid_values
    assert_allclose(ax.lines[0].get_xdata(), matplotlib.dates.date2num(days))


def test_categories_are_labeled_with_plain_text(ax, model):
    plot.partial_dependence(model, X, FORMULA, ax=ax)
    assert [label.get_text() for label in ax.get_yticklabels()] == [FORMULA, "b", "c", "missing"]
    assert_array_equal(ax.lines[0].get_xdata(), partial_dependence(model, X, 0).average[0])


def test_max_categories_keeps_largest_effects(ax, model):
    plot.partial_dependence(model, X, 0, max_categories=1, ax=ax)
    assert [label.get_text() for label in ax.get_yticklabels()] == ["c"]
    assert ax.get_ylabel() == f"{FORMULA} (1 of 4)"


@pytest.mark.parametrize("features", [[0, 1], [2, 0]])
def test_two_features_show_heatmap(ax, model, features):
    plot.partial_dependence(model, X, features, ax=ax)
    expected = partial_dependence(model, X, features).average[0]
    assert_array_equal(ax.collections[0].get_array(), expected.T)


@pytest.mark.parametrize("features", [[2], [2, 1]])
def test_target_selects_first_of_two_classes(ax, features):
    classifier = gpuforest.RandomForestClassifier(**PARAMS)
    classifier.fit(X, np.where(TARGETS > 6, "yes", FORMULA))
    names = ["a", "b", FORMULA]
    plot.partial_dependence(classifier, X, features, target=FORMULA, feature_names=names, ax=ax)
    drawn = ax.lines[0].get_ydata() if ax.lines else ax.collections[0].get_array().T
    assert_allclose(drawn, 1 - partial_dependence(classifier, X, features).average[0])


def test_output_selects_regression_output(ax):
    regressor = gpuforest.RandomForestRegressor(**PARAMS).fit(X, np.c_[TARGETS, -TARGETS])
    plot.partial_dependence(regressor, X, "day", output=1, ax=ax)
    assert_array_equal(ax.lines[0].get_ydata(), partial_dependence(regressor, X, "day").average[1])


def test_invalid_argument_raises(ax, model):
    classifier = gpuforest.RandomForestClassifier(**PARAMS).fit(X, np.arange(120) % 3)
    with pytest.raises(ValueError, match="target must be one of"):
        plot.partial_dependence(classifier, X, 0, ax=ax)
    with pytest.raises(ValueError, match="not a classifier"):
        plot.partial_dependence(model, X, 0, target=1, ax=ax)
    with pytest.raises(ValueError, match="for two features"):
        plot.partial_dependence(model, X, [0, 1], kind="both", ax=ax)
