import sys

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import gpuforest

shap = pytest.importorskip("shap")

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "size": RNG.normal(size=60),
        "plan": RNG.choice(["basic", "$5 to ^$", "pro"], 60),
        "joined": pd.date_range("2020-01-01", periods=60, freq="30D"),
        "delay": pd.to_timedelta(np.arange(60) - 1, unit="h"),
        "price": [f"${index},000" for index in range(1, 61)],
    }
)
TARGETS = FRAME["size"] + (FRAME["plan"] == "pro") + np.arange(60) / 30
LABELS = np.array(["low", "mid", "high"])[np.digitize(TARGETS, [1, 2])]
FRAME.iloc[2] = None
PARAMS = {"n_estimators": 4, "random_state": 0, "device": "cpu"}


@pytest.fixture(scope="module")
def regressor():
    return gpuforest.RandomForestRegressor(**PARAMS).fit(FRAME, TARGETS)


@pytest.fixture
def figure():
    plt.switch_backend("agg")
    yield plt.figure()
    plt.close("all")


@pytest.mark.parametrize("background", [None, FRAME[:20]], ids=["path", "background"])
def test_explain_values_sum_to_prediction(regressor, background):
    explanation = regressor.explain(FRAME, background=background)
    assert explanation.feature_names == list(FRAME)
    expected = regressor.shap_values(FRAME, background=background)
    np.testing.assert_array_equal(explanation.values, expected)
    total = explanation.values.sum(axis=1) + explanation.base_values
    np.testing.assert_allclose(total, regressor.predict(FRAME))


@pytest.mark.parametrize("library", ["pandas", "polars", "pyarrow"])
def test_explain_data_is_numeric_and_display_data_is_readable(regressor, library):
    rows = FRAME[:3].assign(size=[0.5, 1.5, None], plan=["new", "basic", None])
    if library != "pandas":
        rows = pytest.importorskip("pyarrow").table(rows)
    if library == "polars":
        rows = pytest.importorskip("polars").from_arrow(rows)
    explanation = regressor.explain(rows)
    expected = [
        [0.5, 1, 2020, -3600, 1000],
        [1.5, 0, 2020 + 30 / 366, 0, 2000],
        [np.nan, 2, np.nan, np.nan, np.nan],
    ]
    np.testing.assert_allclose(explanation.data, expected, rtol=1e-12)
    assert explanation.display_data.astype(str).tolist() == [
        ["0.5", "new", "2020-01-01", "-1:00:00", "1000.0"],
        ["1.5", "basic", "2020-01-31", "0:00:00", "2000.0"],
        ["nan", "missing", "missing", "missing", "nan"],
    ]


def test_explain_of_records_with_reordered_keys_matches_frame(regressor):
    records = FRAME.iloc[:2, ::-1].to_dict("records")
    actual, expected = regressor.explain(records), regressor.explain(FRAME[:2])
    np.testing.assert_array_equal(actual.values, expected.values)
    assert actual.display_data.tolist() == expected.display_data.tolist()


# shap infers the axes from their lengths, so equal lengths are the hard case.
@pytest.mark.parametrize(("row_count", "feature_count"), [(1, 5), (3, 3), (5, 5), (5, 3), (3, 5)])
def test_explain_of_classifier_is_indexed_by_names(row_count, feature_count):
    frame = FRAME.iloc[:, :feature_count]
    model = gpuforest.RandomForestClassifier(**PARAMS).fit(frame, LABELS)
    rows = frame[:row_count]
    explanation = model.explain(rows)
    for column, label in enumerate(model.classes_):
        selected = explanation[:, :, str(label)]
        total = selected.values.sum(axis=1) + selected.base_values
        np.testing.assert_allclose(total, model.predict_proba(rows)[:, column], atol=1e-13)
        assert selected[0].base_values == model.expected_value_[column]
        assert str(selected[0].display_data[2]) == "2020-01-01"
        np.testing.assert_array_equal(selected[:, "plan"].values, explanation.values[:, 1, column])


def test_explain_of_multioutput_models_has_each_output():
    model = gpuforest.DecisionTreeClassifier(device="cpu")
    model.fit(FRAME, np.column_stack([TARGETS > 1, np.arange(60) % 3]))
    assert [output.shape for output in model.explain(FRAME[:4])] == [(4, 5, 2), (4, 5, 3)]
    model = gpuforest.DecisionTreeRegressor(device="cpu")
    explanation = model.fit(FRAME, np.column_stack([TARGETS, -TARGETS])).explain(FRAME[:4])[:, :, 1]
    total = explanation.values.sum(axis=1) + explanation.base_values
    np.testing.assert_allclose(total, model.predict(FRAME[:4])[:, 1])


def test_explain_of_isolation_forest_with_background_sums_to_path_length():
    model = gpuforest.IsolationForest(**PARAMS).fit(FRAME)
    rows = FRAME[:3].assign(plan=["new", "basic", "pro"])
    explanation = model.explain(rows, background=rows[:2])
    total = explanation.values.sum(axis=1) + explanation.base_values
    np.testing.assert_allclose(total, model.path_length(rows))


def test_explain_of_sparse_or_device_input_has_dense_host_data(cuda):
    X = RNG.normal(size=(20, 2))
    model = gpuforest.RandomForestRegressor(**PARAMS).fit(X, X[:, 0]).set_params(device="cuda")
    for rows in (scipy.sparse.csr_array(X), cuda.asarray(X)):
        explanation = model.explain(rows)
        assert explanation.feature_names == ["x0", "x1"]
        np.testing.assert_array_equal(explanation.data, X)
        np.testing.assert_array_equal(explanation.values, model.shap_values(X))


@pytest.mark.parametrize(
    ("name", "index", "expected_label"),
    [
        ("beeswarm", slice(None), "joined"),
        ("bar", slice(None), "plan"),
        ("bar", 0, "2020 = joined"),
        ("bar", 2, "missing = plan"),
        ("waterfall", 0, "2020-01-01 = joined"),
        ("waterfall", 2, "missing = joined"),
        ("scatter", (slice(None), "plan"), r"\$5 to ^\$"),
        ("scatter", (slice(None), "joined"), "2022"),
    ],
)
def test_shap_plots_draw_strings_dates_and_missing_values(
    regressor, figure, name, index, expected_label
):
    explanation = regressor.explain(FRAME)
    options = {"color": explanation, "ax": figure.gca()} if name == "scatter" else {}
    getattr(shap.plots, name)(explanation[index], show=False, **options)
    figure.canvas.draw()
    ax = figure.axes[0]
    assert expected_label in [
        text.get_text() for text in ax.get_xticklabels() + ax.get_yticklabels()
    ]


def test_explain_without_shap_raises_import_error(regressor, monkeypatch):
    monkeypatch.setitem(sys.modules, "shap", None)
    monkeypatch.delitem(sys.modules, "gpuforest.inspection.explanation", raising=False)
    with pytest.raises(ImportError, match="pip install shap"):
        regressor.explain(FRAME)
