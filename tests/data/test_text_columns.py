import datetime as dt
import io
import json
import unicodedata
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from dateutil import tz
from numpy.testing import assert_array_equal

import gpuforest as gf
from gpuforest.data import Schema, read_training
from gpuforest.data.dataset import UNKNOWN_CATEGORY

nan = np.nan
CONTAINERS = {
    "pandas": lambda texts: pd.DataFrame({"x": texts}),
    "polars": lambda texts: pl.DataFrame({"x": texts}),
    "arrow": lambda texts: pa.table({"x": texts}),
    "object_array": lambda texts: np.array(texts, object)[:, None],
    "list": lambda texts: [[text] for text in texts],
}
DECIMALS = [f"{index}.25" for index in range(40)]
DATETIMES = [
    dt.datetime(2019, 1, 2) + dt.timedelta(days=37 * index, seconds=4321 * index)
    for index in range(30)
]
ERROR_PATTERN = "column ('x'|0) of X.*{}.*Convert the column.*categorical_features"


@pytest.fixture(params=CONTAINERS)
def make_input(request):
    return CONTAINERS[request.param]


def fit_schema(X, **arguments):
    """Return the schema after a round trip through JSON, as in a saved file."""
    record = read_training(X, **arguments)[1].to_record()
    return Schema.from_record(json.loads(json.dumps(record)))


def assert_encoded(make_input, texts, column_type, expected):
    assert_array_equal(read_training(make_input(texts))[0].values[:, 0], expected)
    schema = fit_schema(make_input(texts))
    assert list(schema.get_column_types().values()) == [column_type]
    assert_array_equal(schema.read(make_input(texts * 9)).values[:, 0], list(expected) * 9)
    for text, value in zip(texts, expected, strict=True):
        assert_array_equal(schema.read(make_input([text])).values, [[value]])


def to_seconds(value):
    return value.replace(tzinfo=value.tzinfo or dt.UTC).timestamp()


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["1", " 2.5 ", "-3e2", "+4", ".5", None], [1, 2.5, -300, 4, 0.5, nan]),
        (["1.234", "2.500"], [1.234, 2.5]),
        (["TRUE", "false", " True", "", "0"], [1, 0, 1, nan, 0]),
        (["1,234.50", "1,000", "7"], [1234.5, 1000, 7]),
        (["1,234,567", "1,000", "12,34,567"], [1234567, 1000, 1234567]),
        (["3,14", "1,234", "-0,5", "?"], [3.14, 1.234, -0.5, nan]),
        (["1.234,5", "1.234", "1,5E3"], [1234.5, 1234, 1500]),
        (["1\u202f234,5", "1 000"], [1234.5, 1000]),
        (["1'234.5", "−2"], [1234.5, -2]),
        (["$12", "$1,234", "-$3", "($4)", "$-5", "6", "$ -"], [12, 1234, -3, -4, -5, 6, nan]),
        (["12,50 €", "1.000 €"], [12.5, 1000]),
        (["12%", "0.125 %", "0"], [12, 0.125, 0]),
        (["12-", "1,000.5-", "3"], [-12, -1000.5, 3]),
        ([f"{index}.5 kg" for index in range(25)], np.arange(25) + 0.5),
        (["07.5", "08"], [7.5, 8]),
        (["?", "", None], [nan, nan, nan]),
    ],
)
def test_unambiguous_number_text_is_numeric(make_input, texts, expected):
    assert_encoded(make_input, texts, "numeric", expected)


def test_missing_markers_in_numeric_column_are_missing(make_input):
    markers = ["", " ", "?", "-", "--", ".", "NA", "n/a", "null", "NaN", "#DIV/0!", "#N/A", "#REF!"]
    assert_encoded(make_input, ["1.5", *markers], "numeric", [1.5] + [nan] * len(markers))
    assert np.isnan(fit_schema(make_input([1.5, 2.5])).read(make_input(markers)).values).all()


@pytest.mark.parametrize(
    ("texts", "example"),
    [
        ([*DECIMALS, *["<0.01"] * 30], "<0.01"),
        ([*map(str, range(100)), "see note"] * 3, "see note"),
        ([*map(str, range(10)), "Total"], "Total"),
        ([f"{text} kg" for text in DECIMALS] + ["3 lb"], "3 lb"),
        ([*DECIMALS, "12k"], "12k"),
        ([*DECIMALS, "true"], "true"),
        ([*DECIMALS, "1,5"], "1,5"),
        (["1,234", "12,500", "999"], "1,234"),
        (["1.234 €", "5 €"], "1.234 €"),
        ([f"{symbol}{index}" for symbol in "$€" for index in range(9)], "€0"),
        ([f"{index}%" for index in range(9)] + ["0.5"], "0.5"),
        (["01/02/2020", "03/04/2020"], "01/02/2020.*order of day"),
        (["01.02.2020 10:00"], "order of day"),
        (["19/12/25", "19/12/03", "19/11/30"], "order of day"),
        (["13/02/2020", "02/13/2020"], "02/13/2020"),
        (["2020-01-05 10:00 EST", "2020-07-05 10:00 EDT"], "EDT"),
        ([*map(str, DATETIMES), "pending"], "pending"),
        ([*map(str, DATETIMES), "2020-02-30"], "2020-02-30"),
        (["12:10", "45:10"], "45:10"),
        (["Jan-05", "Jan-20", "Feb-11"], "Jan-05.*order of day"),
        (["01-Jan", "15-Jan", "01-Feb", "15-Feb", "01-Mar"], "01-Feb.*order of day"),
    ],
)
def test_ambiguous_column_raises_unless_declared_categorical(make_input, texts, example):
    with pytest.raises(ValueError, match=ERROR_PATTERN.format(example)):
        read_training(make_input(texts))
    schema = fit_schema(make_input(texts), categorical_features=[0])
    assert list(schema.get_column_types().values()) == ["categorical"]


@pytest.mark.parametrize(
    "texts",
    [
        ["02134", "10001", "94110"],
        ["NA", "DE", "FR"],
        ["-", "+"],
        ["-", "?"],
        ["-", "manager", "clerk"],
        ["yes", "no", "Yes"],
        ["0", "1", "2", "3+"],
        [*map(str, range(1, 11)), "other"],
        [*map(str, range(1000, 1014)), *(f"PC {index}" for index in range(6))],
        ["1.2.3", "1.2.10", "1.10.11"],
        ["3G", "4G", "5G"],
        ["4G"],
        [f"{row}{seat}" for row in range(1, 31) for seat in "ABC"],
        [*map(str, range(20, 34)), *(f"{index}A" for index in range(20, 26))],
        ["1_000", "2_000"],
        ["Jan", "Feb", "May", "May 5"],
        ["1-10", "11-20", "21-30"],
        ["2008-09", "2009-10", "2010-11"],
        [f"{year}/{(year + 1) % 100:02}" for year in range(1999, 2015)],
        ["2001-05", "2006-10", "2011-15", "unknown"],
        ["January", "February", "March"],
        [f"{day}-Jan" for day in range(1, 32)],
        ["Market 12 34", "Augusta 2020"],
    ],
)
def test_non_numeric_text_is_categorical(make_input, texts):
    schema = fit_schema(make_input([*texts * 4, "", "  ", None]))
    assert list(schema.get_categories().values()) == [sorted(texts)]
    assert np.isnan(schema.read(make_input(["", " "])).values).all()


def test_category_dtype_of_number_text_stays_categorical():
    for X in (
        pd.DataFrame({"x": pd.Categorical(["2", "1"])}),
        pl.DataFrame({"x": pl.Series(["2", "1"], dtype=pl.Categorical)}),
        pa.table({"x": pa.array(["2", "1"]).dictionary_encode()}),
    ):
        assert fit_schema(X).get_categories() == {"x": ["1", "2"]}
    integers = pa.table({"x": pa.array([10, None, 2]).dictionary_encode()})
    assert fit_schema(integers).get_categories() == {"x": [2, 10]}


@pytest.mark.parametrize(
    "date_format",
    [
        "%m/%d/%Y %H:%M",
        "%d/%m/%Y",
        "%d.%m.%Y %H:%M:%S",
        "%d-%m-%Y",
        "%m/%d/%y",
        "%d.%m.%y",
        "%Y/%m/%d",
        "%Y-%m",
        "%m/%Y",
        "%d %b %Y",
        "%d-%b-%y",
        "%B %d, %Y",
        "%B %Y",
        "%b-%y",
        "%y-%b",
        "%b '%y",
        "%b %d, %Y, %I:%M %p",
        "%a, %d %b %Y %H:%M:%S GMT",
        "%a %b %d %H:%M:%S %Y",
        "%m/%d/%Y %I:%M:%S %p",
        "%Y%m%d",
        "%Y%m%dT%H%M%S",
        "%Y-%m-%d %H:%M:%S UTC",
        " %Y-%m-%dT%H:%M:%S.%fZ ",
    ],
)
def test_date_text_in_one_format_is_datetime(make_input, date_format):
    texts = [value.strftime(date_format) for value in DATETIMES]
    expected = [to_seconds(dt.datetime.strptime(text, date_format)) for text in texts]
    assert_encoded(make_input, [*texts, "", "0000-00-00"], "datetime", [*expected, nan, nan])


def test_date_text_with_offsets_is_converted_to_utc(make_input):
    texts = ["13/01/1970 01:00 +01:00", "13/01/1970 03:00 GMT+3", "12/01/1970 19:00:00 -0500"]
    assert_encoded(make_input, texts, "datetime", [12 * 86_400] * 3)


def test_time_of_day_text_is_duration(make_input):
    texts = ["0:01", "13:00:30.5", "12:00 AM", "1:00 pm", "-"]
    assert_encoded(make_input, texts, "duration", [60, 46_830.5, 0, 46_800, nan])


@pytest.mark.parametrize(
    ("fit_values", "predict_input", "expected"),
    [
        (["13/01/1970"], "01/02/1970", 31 * 86_400),
        (["01/13/1970"], "01/02/1970", 86_400),
        (["01/13/1970"], "1970-01-02", 86_400),
        (["1970-01-01"], "13/01/1970", 12 * 86_400),
        (["19700101"], 19700102, 86_400),
        (["3,14"], "1,234", 1.234),
        (["1,000.5"], "1,234", 1234),
        (["$1"], 2.5, 2.5),
        (["$1"], "$1,234", 1234),
        (["10%", "20%"], "0", 0),
        (["10%", "20%"], 0.0, 0),
        (["Jan-20", "Feb-20"], "Jan-70", 0),
        (["Jan-20", "Feb-20"], "1970-01-02", 86_400),
        (["Jan-20", "Dec-99"], "Feb-70", 31 * 86_400),
        (["2008-09", "2009-10", "2010-11"], "2012-13", UNKNOWN_CATEGORY),
        (["2008-09", "2008-10"], "1970-01", 0),
        (["true", "false"], True, 1),
        ([True, False], "FALSE", 0),
    ],
)
def test_predict_uses_fitted_text_format(make_input, fit_values, predict_input, expected):
    assert fit_schema(make_input(fit_values)).read(make_input([predict_input])).values == [
        [expected]
    ]


@pytest.mark.parametrize(
    ("fit_values", "predict_input"),
    [
        (["13/01/1970"], "01/13/1970"),
        (["1970-01-01"], "01/02/1970"),
        (["01/01/1970"], "01/02/1970"),
        (["3,14"], "3.14"),
        (["1.5"], "1,234"),
        (["0.12"], "12%"),
        (["$1"], "€1"),
        (["$1"], "true"),
        (["5 €"], "1.234"),
        (["10%", "20%"], "0.5"),
        (["10%", "20%"], 0.5),
        ([f"{text} kg" for text in DECIMALS], "3"),
        (["1970-01-01"], "Jan-20"),
        (["1.5"], "<0.01"),
    ],
)
def test_predict_text_outside_fitted_format_raises(make_input, fit_values, predict_input):
    with pytest.raises(ValueError, match=ERROR_PATTERN.format(predict_input)):
        fit_schema(make_input(fit_values)).read(make_input([predict_input]))


@pytest.mark.parametrize("repeats", [1, 9])
@pytest.mark.parametrize(
    ("fit_values", "predict_input", "expected"),
    [
        (["Blue", "Red"], [" red", "BLUE\xa0", "Green"], [1, 0, UNKNOWN_CATEGORY]),
        (["RED", "Red"], ["Red", "red"], [1, UNKNOWN_CATEGORY]),
        (["Zürich", "x"], [unicodedata.normalize("NFD", "Zürich")], [0]),
        (["1.0", "x"], ["1"], [0]),
        (["1.0", "x"], [1], [0]),
        (["1", "x"], ["1.0"], [0]),
        (["02134", "10001"], [2134, 10001], [0, 1]),
        (["07", "7"], [7], [UNKNOWN_CATEGORY]),
        (["DE", "NA"], ["NA", "na", "?"], [1, 1, nan]),
    ],
)
def test_category_variant_matches_only_one_category(
    make_input, fit_values, predict_input, expected, repeats
):
    codes = fit_schema(make_input(fit_values)).read(make_input(predict_input * repeats)).values
    assert_array_equal(codes[:, 0], expected * repeats)


def test_invisible_differences_at_fit_make_one_category(make_input):
    texts = ["São Paulo", " São\xa0Paulo ", unicodedata.normalize("NFD", "São Paulo"), "SÃO PAULO"]
    dataset, schema = read_training(make_input(texts))
    assert list(schema.get_categories().values()) == [["SÃO PAULO", "São Paulo"]]
    assert_array_equal(dataset.values[:, 0], [1, 1, 1, 0])


@pytest.mark.parametrize("delimiter", [";", "\t"])
def test_csv_read_with_wrong_separator_raises(delimiter):
    X = pd.read_csv(io.StringIO("a,b,c\n1,2,3\n".replace(",", delimiter)))
    with pytest.raises(ValueError, match="separator"):
        read_training(X)


def test_batch_without_any_fitted_category_warns(make_input):
    schema = fit_schema(make_input(["female", "male"]))
    with pytest.warns(UserWarning, match=r"Column ('x'|0).*'F', 'M'.*'female', 'male'"):
        schema.read(make_input(["F", "M", None] * 20))
    with warnings.catch_warnings(action="error"):
        for texts in ["F"], ["F"] * 40 + ["male"], [None] * 40:
            schema.read(make_input(texts))


def test_zero_weight_text_does_not_affect_column_type(make_input):
    dataset, schema = read_training(make_input(["1.5", "2", "invalid", "3"]), weights=[1, 1, 0, 0])
    assert schema.column_encoders is None
    assert_array_equal(dataset.values[:, 0], [1.5, 2, nan, 3])


def test_numeric_column_at_predict_without_fitted_percent_sign_raises(make_input):
    schema = fit_schema(make_input(["10%", "20%"]))
    with pytest.raises(ValueError, match=ERROR_PATTERN.format("0.5")):
        schema.read(make_input([0.5] * 20))
    assert np.isnan(schema.read(make_input([nan] * 20)).values).all()


def test_bare_number_among_percentages_at_fit_raises():
    with pytest.raises(ValueError, match=ERROR_PATTERN.format("0.5")):
        read_training([[f"{index}%"] for index in range(9)] + [[0.5]])


def test_time_with_utc_offset_equals_its_text():
    texts = ["14:00:00+02:00", "01:00:00+02:00", "23:30:00-05:00", "14:00:00"]
    expected = [[12 * 3600], [-3600], [28.5 * 3600], [14 * 3600]]
    for values in texts, map(dt.time.fromisoformat, texts):
        assert_array_equal(read_training([[value] for value in values])[0].values, expected)


def test_time_with_date_dependent_zone_raises():
    with pytest.raises(ValueError, match="column 0.*depends on the date"):
        read_training([[dt.time(14, tzinfo=tz.gettz("CET-1CEST"))]])


def test_duplicate_column_names_are_keyed_by_index():
    X = pd.DataFrame([["u", 1, 2, "w"], ["v", 3, 4, "w"]], columns=["a", "b", "b", "a"])
    model = gf.DecisionTreeRegressor().fit(X, [0, 1])
    assert model.column_types_ == {0: "categorical", 1: "numeric", 2: "numeric", 3: "categorical"}
    assert model.categories_ == {0: ["u", "v"], 3: ["w"]}
    assert model.set_params(categorical_features=["b"]).fit(X, [0, 1]).is_categorical_.all()


def test_object_column_mixing_text_and_typed_values_is_parsed():
    rows = [[1.5, dt.date(1970, 1, 2), 2**60], ["?", "13/01/1970", 2**60 + 1]]
    assert_array_equal(read_training(rows)[0].values, [[1.5, 86_400, 0], [nan, 12 * 86_400, 1]])


@pytest.mark.parametrize("field", [{"date_order": "ydm"}, {"decimal_mark": ";"}, {"symbol": 1}])
def test_record_with_invalid_text_format_raises(field):
    record = read_training([["$1"]])[1].to_record()
    record["columns"][0] |= field
    with pytest.raises(ValueError, match="Invalid column encoder record"):
        Schema.from_record(record)


def test_fit_on_text_columns_matches_typed_columns(device, tmp_path):
    prices = np.arange(30) * 100.5
    typed = pd.DataFrame({"price": prices, "day": DATETIMES, "color": ["Red", "Blue"] * 15})
    text = typed.assign(
        price=[f"{price}".replace(".", ",") for price in prices],
        day=typed["day"].dt.strftime("%d.%m.%Y %H:%M:%S"),
    )
    expected, model = (
        gf.RandomForestRegressor(3, random_state=0, device=device).fit(X, prices)
        for X in (typed, text)
    )
    model.save(tmp_path / "model")
    model = gf.load(tmp_path / "model")
    assert_array_equal(model.predict(text), expected.predict(typed))
    assert model.column_types_ == {"price": "numeric", "day": "datetime", "color": "categorical"}
    assert model.categories_ == {"color": ["Blue", "Red"]}
