import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
from matplotlib.figure import Figure

from gpuforest import IsolationForest, RandomForestClassifier, RandomForestRegressor, plot
from gpuforest.estimators.inspection import compute_oob_error_curve

X = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 4)), columns=list("abcd"))
TARGETS = 3 * X["c"] + X["a"]
LABELS = np.where(TARGETS > 0, "yes", "no")
PARAMS = {"n_estimators": 8, "random_state": 0, "device": "cpu"}


@pytest.fixture
def ax():
    figure = Figure()
    yield figure.subplots()
    figure.draw_without_rendering()


@pytest.fixture(scope="module")
def regressor():
    return RandomForestRegressor(**PARAMS).fit(X, TARGETS)


def get_tick_labels(ax):
    return [label.get_text() for label in ax.get_yticklabels()]


def get_waterfall_ends(ax):
    return ax.patches[-1].get_x(), ax.patches[0].get_x() + ax.patches[0].get_width()


def test_importances_default_shows_impurity_importances(ax, regressor):
    assert plot.importances(regressor, top=2, ax=ax) is ax
    assert get_tick_labels(ax) == ["c", "a"]
    widths = [bar.get_width() for bar in ax.patches]
    np.testing.assert_allclose(widths, regressor.feature_importances_[[2, 0]])


def test_importances_with_permutation_result_shows_quartiles(ax, regressor):
    result = regressor.oob_permutation_importance(X, TARGETS)
    plot.importances(regressor, result, ax=ax)
    assert ax.patches[0].get_width() == pytest.approx(result.importances_mean[2])
    line = ax.collections[0].get_segments()[0]
    np.testing.assert_allclose(line[:, 0], np.percentile(result.importances[2], [25, 75]))


def test_oob_error_without_axes_plots_curve_on_new_figure(regressor):
    plt.switch_backend("agg")
    ax = plot.oob_error(regressor, X, TARGETS, label="forest")
    plt.close(ax.figure)
    np.testing.assert_array_equal(ax.lines[0].get_xdata(), np.arange(1, 9))
    np.testing.assert_array_equal(
        ax.lines[0].get_ydata(), compute_oob_error_curve(regressor, X, TARGETS)
    )
    assert ax.lines[0].get_label() == "forest"


@pytest.mark.parametrize(
    "convert", [lambda rows: rows, lambda rows: pl.DataFrame(rows.to_dict("list"))]
)
def test_contributions_span_expected_value_to_prediction(ax, regressor, convert):
    row = pd.DataFrame([[1.0, 0.0, -1.5, 0.0]], columns=X.columns)
    assert plot.contributions(regressor, convert(row), top=2, ax=ax) is ax
    assert get_tick_labels(ax) == ["c = -1.5", "a = 1", "2 other features"]
    assert get_waterfall_ends(ax) == pytest.approx(
        (regressor.expected_value_, *regressor.predict(row))
    )


@pytest.mark.parametrize(("target", "column"), [(None, 1), ("no", 0)])
def test_contributions_for_class_end_at_its_probability(ax, target, column):
    model = RandomForestClassifier(**PARAMS).fit(X.to_numpy(), LABELS)
    row = scipy.sparse.csr_array([[1.0, 0.0, 2.0, 0.0]])
    plot.contributions(model, row, target=target, ax=ax)
    assert ax.get_xlabel() == f"Probability of class {model.classes_[column]}"
    assert get_waterfall_ends(ax)[1] == pytest.approx(
        model.predict_proba(row)[0, column], abs=1e-12
    )


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        (X[:2], {}, "one row"),
        (X.iloc[0], {}, "one row"),
        (X[:1], {"output": 1}, "output must"),
        (X[:1], {"target": "yes"}, "not a classifier"),
        (X[:1], {"top": 0}, "top must"),
    ],
)
def test_contributions_with_invalid_arguments_raises_value_error(
    ax, regressor, row, options, message
):
    with pytest.raises(ValueError, match=message):
        plot.contributions(regressor, row, ax=ax, **options)


def test_contributions_toward_outlier_have_color_of_outliers(ax):
    model = IsolationForest(contamination=0.1, **PARAMS).fit(X)
    plot.anomaly_scores(model, X, ax=ax)
    inlier_color, outlier_color = (bars[0].get_facecolor() for bars in ax.containers)
    ax.clear()
    plot.contributions(model, pd.DataFrame([[9.0, 0, 0, 0]], columns=X.columns), ax=ax)
    colors = {(bar.get_width() < 0, bar.get_facecolor()) for bar in ax.patches}
    assert colors == {(True, outlier_color), (False, inlier_color)}


@pytest.mark.parametrize("rows", [X, X * 0], ids=["spread", "identical"])
def test_anomaly_scores_histogram_is_divided_at_threshold(ax, rows):
    model = IsolationForest(contamination=0.1, **PARAMS).fit(rows)
    assert plot.anomaly_scores(model, rows, ax=ax) is ax
    threshold = ax.lines[0].get_xdata()[0]
    inliers = sum(bar.get_height() for bar in ax.patches if bar.get_center()[0] < threshold)
    assert threshold == -model.offset_
    assert inliers == np.count_nonzero(model.predict(rows) == 1)
    assert sum(bar.get_height() for bar in ax.patches) == len(rows)
