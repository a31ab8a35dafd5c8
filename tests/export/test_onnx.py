import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import is_classifier
from sklearn.exceptions import NotFittedError

import gpuforest as gf
from tests.export.cases import FITS, configure, make_case, require_modules


@pytest.fixture(autouse=True)
def require_onnx():
    require_modules("onnx", "onnxruntime")


def create_session(model):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(model.to_onnx().SerializeToString(), options)


def convert_column(column, tensor_type):
    if tensor_type == "tensor(string)":
        return np.array(["" if pd.isna(value) else str(value) for value in column], object)
    if column.dtype.kind in "Mm":
        nanoseconds = column.to_numpy(f"{column.dtype.kind}8[ns]").view(np.int64)
        if tensor_type == "tensor(int64)":
            return nanoseconds
        return np.where(column.isna(), np.nan, nanoseconds // 10**9)
    if tensor_type == "tensor(int64)":
        return column.to_numpy(np.int64, na_value=-(2**63))
    return column.to_numpy(np.float64)


def assert_same_outputs(model, X):
    session = create_session(model)
    if isinstance(X, np.ndarray):
        feed = {"X": X}
    else:
        feed = {item.name: convert_column(X[item.name], item.type) for item in session.get_inputs()}
    first, *others = session.run(None, feed)
    if is_classifier(model):
        assert_array_equal(first, model.predict(X))
        probabilities = model.predict_proba(X)
        for actual, expected in zip(
            others, probabilities if len(others) > 1 else [probabilities], strict=True
        ):
            assert_array_equal(actual, expected, strict=True)
    elif isinstance(model, gf.IsolationForest):
        assert_array_equal(first, model.predict(X), strict=True)
        assert_allclose(*others, model.decision_function(X), rtol=0, atol=1e-15, strict=True)
    else:
        assert_allclose(first, model.predict(X), rtol=1e-13, atol=1e-13, strict=True)


def fit_lookup_tree(values):
    """Return a tree whose prediction identifies each of `values`."""
    X = pd.DataFrame({"key": values})
    X = pd.concat([X] * 40 + [X[-1:]] * 200)
    return gf.DecisionTreeRegressor(random_state=0).fit(X, X.index.to_numpy(float))


@pytest.mark.parametrize("input_type", ["frame", "array"])
@pytest.mark.parametrize("name", FITS)
def test_to_onnx_outputs_equal_predictions(name, input_type):
    model, X = make_case(name, input_type)
    assert_same_outputs(model, X)
    assert_same_outputs(model, X[:1])


def test_to_onnx_frame_has_one_input_per_column():
    session = create_session(make_case("classifier")[0])
    types = {item.name: item.type for item in session.get_inputs()}
    assert list(types) == ["size", "fine", "port", "shop", "grade", "status", "id", "day"]
    assert [name for name in types if types[name] == "tensor(double)"] == ["size", "fine", "day"]
    assert [item.name for item in session.get_outputs()] == ["label", "probabilities"]


def test_to_onnx_tied_probabilities_give_same_labels():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(300, 3)), rng.integers(0, 3, 300)
    model = gf.RandomForestClassifier(6, min_samples_split=3, random_state=0).fit(X, y)
    rows = rng.normal(size=(5000, 3))
    top_two = np.sort(model.predict_proba(rows))[:, -2:]
    assert (np.ptp(top_two, axis=1) < 1e-15).sum() > 10
    assert_same_outputs(model, rows)


@pytest.mark.parametrize("name", ["classifier", "many_classes"])
def test_to_onnx_padded_row_batches_give_same_outputs(name, monkeypatch):
    monkeypatch.setattr("gpuforest.export.onnx_trees._VALUES_PER_BATCH", 5000)
    model, X = make_case(name)
    assert_same_outputs(model, X[:797])


@pytest.mark.parametrize(
    ("categories", "texts"),
    [
        (
            [" Private", "São Paulo", None, "x"],
            [" Private", "pRIVATE  ", "SÃO PAULO", "Sa\u0303o Paulo", "São\xa0Paulo"],
        ),
        (["ab", "AB", None, "x"], [" ab", "AB ", "Ab", "aB", "X"]),
        (["NA", None, "x"], ["NA", "na", "", "  ", "N/A", "nUll", "?", "NaN", "new"]),
        (["a", None, "x"], ["", " "]),
        (pd.Categorical([1, 2.5, None, 7]), ["1", "1.0", "TRUE", "2.5", " 7", "8"]),
        (pd.Categorical([True, None, False]), ["True", "false", "1", "0.0", "maybe"]),
        (["007", "7", None, "x"], ["007", "7", "7.0", "07"]),
    ],
)
def test_to_onnx_category_spellings_match_as_in_predict(categories, texts):
    model = fit_lookup_tree(categories)
    (actual,) = create_session(model).run(None, {"key": np.array(texts, object)})
    assert_array_equal(actual, model.predict(pd.DataFrame({"key": texts})))


@pytest.mark.parametrize("text", ["a\t", "\xa0a", "a\r\n "])
def test_to_onnx_unstrippable_whitespace_fails_at_run_time(text):
    session = create_session(fit_lookup_tree(["a", "b"]))
    with pytest.raises(Exception, match="'key' has outer whitespace"):
        session.run(None, {"key": np.array([text], object)})


@pytest.mark.parametrize(
    "values",
    [
        pd.array([2**62 + 1, 2**62 + 2, None, 2**62 + 3], "Int64"),
        pd.array([-(2**62) - 1, -(2**62) - 2, -(2**62) - 3], "Int64"),
        pd.to_datetime(
            [1_700_000_000_999_999_999, 1_700_000_001_000_000_000, None, 1_700_000_001_000_000_001]
        ),
    ],
)
def test_to_onnx_column_with_origin_takes_int64(values):
    model = fit_lookup_tree(values)
    assert create_session(model).get_inputs()[0].type == "tensor(int64)"
    X = pd.DataFrame({"key": values})
    assert_array_equal(model.predict(X), X.index)
    assert_same_outputs(model, X)


def test_to_onnx_column_beyond_int64_raises_value_error():
    model = fit_lookup_tree(np.array([2**63 + 1, 2**63 + 2], np.uint64))
    with pytest.raises(ValueError, match="'key'.*neither float64 nor int64"):
        model.to_onnx()


def test_to_onnx_numbers_and_dates_read_from_text_take_floats():
    X = pd.DataFrame(
        {"price": ["1.234,5", "2,5", "?", "7,25"], "day": ["13.01.2024", "14.01.2024"] * 2}
    )
    model = configure(gf.ExtraTreesRegressor).fit(X, [1.0, 2.0, 3.0, 4.0])
    feed = {
        "price": np.array([1234.5, 2.5, np.nan, 7.25]),
        "day": np.array([19735, 19736] * 2) * 86400.0,
    }
    assert_allclose(create_session(model).run(None, feed)[0], model.predict(X))


@pytest.mark.parametrize("dtype", [np.float64, object])
def test_to_onnx_array_with_categories_has_one_input(dtype):
    codes = np.random.default_rng(0).integers(0, [5, 50], (300, 2))
    X = (
        codes.astype(float)
        if dtype is np.float64
        else np.char.add("c", codes.astype(str)).astype(object)
    )
    model = configure(gf.RandomForestRegressor, categorical_features=[0, 1])
    model.fit(X[:100], codes[:100].sum(axis=1) % 7)
    X[::7] = np.nan if dtype is np.float64 else ""
    assert_same_outputs(model, X)


def test_to_onnx_mixed_array_has_one_input_per_column():
    X = np.array([[1.5, "a"], [2.5, "b"], [1.5, "b"]], object)
    model = gf.DecisionTreeRegressor().fit(X, [1.0, 2.0, 3.0])
    (actual,) = create_session(model).run(None, {"x0": X[:, 0].astype(float), "x1": X[:, 1].copy()})
    assert actual.tolist() == [1, 2, 3]


def test_to_onnx_column_named_as_output_renames_output():
    X = pd.DataFrame({"label": [0.0, 1.0], "Unsqueeze_1": [1.0, 0.0], "größe (m)": [1.0, 2.0]})
    model = gf.DecisionTreeClassifier().fit(X, [3, 4])
    assert [output.name for output in model.to_onnx().graph.output] == ["label_", "probabilities"]
    assert_same_outputs(model, X)


def test_to_onnx_outputs_of_different_label_types_are_separate():
    model = gf.DecisionTreeClassifier().fit(
        [[0.0], [1.0]], pd.DataFrame({"a": [1, 2], "b": ["x", "y"]})
    )
    outputs = create_session(model).run(["label_0", "label_1"], {"X": np.array([[0.0], [1.0]])})
    assert [output.tolist() for output in outputs] == [[1, 2], ["x", "y"]]


def test_to_onnx_empty_column_name_raises_value_error():
    model = gf.DecisionTreeRegressor().fit(pd.DataFrame({"": [0.0, 1.0]}), [0.0, 1.0])
    with pytest.raises(ValueError, match="non-empty names"):
        model.to_onnx()


def test_to_onnx_over_size_limit_raises_value_error(monkeypatch):
    model, _ = make_case("many_classes")
    monkeypatch.setattr(
        "gpuforest.export.onnx_graph.MAX_MODEL_BYTES", model.to_onnx().ByteSize() * 3 // 4
    )
    with pytest.raises(ValueError, match="2 GB"):
        model.to_onnx()


def test_to_onnx_unfitted_model_raises_not_fitted_error():
    with pytest.raises(NotFittedError):
        gf.RandomForestClassifier().to_onnx()


@pytest.mark.parametrize("output_count", [1, 2])
@pytest.mark.parametrize("estimator_class", [gf.TunedForestClassifier, gf.TunedForestRegressor])
def test_to_onnx_for_tuned_forest_includes_calibration(estimator_class, output_count):
    X = np.random.default_rng(0).normal(size=(400, 4))
    y = np.digitize(X[:200, :2] + X[:200, 2:], [-1, 1])[:, :output_count].squeeze()
    model = estimator_class(40, random_state=0).fit(X[:200], y)
    if not is_classifier(model):
        assert_same_outputs(model, X)
        return
    labels, *probabilities = create_session(model).run(None, {"X": X})
    assert_array_equal(labels, model.predict(X))
    # Pow rounds differently from the series in `calibrate_fractions`.
    assert_allclose(np.squeeze(probabilities), model.predict_proba(X), rtol=1e-13)
