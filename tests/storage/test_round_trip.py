import datetime
import decimal
import enum
import os
import pickle
import subprocess
import sys
from dataclasses import fields

import joblib
import numpy as np
import pandas as pd
import pytest
import sklearn.ensemble
from sklearn.base import is_classifier
from sklearn.datasets import make_regression
from sklearn.metrics import f1_score

import gpuforest
from gpuforest.storage.arrays import pack, unpack
from tests.storage.samples import NAMES, TUNED_NAMES, compute_outputs, fit_sample, sample_rows


def assert_deep_equal(first, second):
    if hasattr(first, "__dataclass_fields__"):
        for field in fields(first):
            if field.init:
                assert_deep_equal(getattr(first, field.name), getattr(second, field.name))
    elif isinstance(first, np.ndarray):
        np.testing.assert_array_equal(first, second, strict=True)
    else:
        np.testing.assert_equal(first, second)


@pytest.fixture
def reload_model(tmp_path):
    def save_and_load(model):
        model.save(tmp_path / "model")
        return gpuforest.load(tmp_path / "model")

    return save_and_load


@pytest.mark.filterwarnings("ignore:.*drawn by every tree")
@pytest.mark.parametrize("name", NAMES + TUNED_NAMES)
def test_round_trip_restores_all_fitted_state(name, reload_model):
    model = fit_sample(name)
    loaded = reload_model(model)
    assert type(loaded) is type(model)
    assert vars(loaded).keys() == vars(model).keys()
    for key, value in vars(model).items():
        assert_deep_equal(value, getattr(loaded, key))
    assert compute_outputs(loaded) == compute_outputs(model)
    if hasattr(model, "estimators_"):
        assert_deep_equal(model.estimators_samples_, loaded.estimators_samples_)
        assert_deep_equal(model[1].forest_, reload_model(model[1]).forest_)


def test_pickle_and_joblib_preserve_outputs(tmp_path):
    model = fit_sample("RandomForestRegressor")
    joblib.dump(model, tmp_path / "model")
    for copy in (pickle.loads(pickle.dumps(model)), joblib.load(tmp_path / "model", mmap_mode="r")):
        assert compute_outputs(copy) == compute_outputs(model)
        np.testing.assert_array_equal(copy.feature_importances_, model.feature_importances_)


def test_gpu_model_loads_and_predicts_without_cupy(cuda, tmp_path):
    X = np.arange(12.0)[:, None]
    model = gpuforest.DecisionTreeClassifier(device="cuda").fit(X, X[:, 0] > 3)
    model.fit(X, X[:, 0] // 5).save(tmp_path / "saved")
    assert model.device_.startswith("cuda")
    (tmp_path / "pickled").write_bytes(pickle.dumps(model))
    program = (
        "import sys, pickle; sys.modules['cupy'] = None; import gpuforest\n"
        "for model in gpuforest.load(sys.argv[1]), pickle.load(open(sys.argv[2], 'rb')):\n"
        "    print(model.predict([[0.0], [11.0]]), model.device_)"
    )
    command = [sys.executable, "-c", program, tmp_path / "saved", tmp_path / "pickled"]
    assert subprocess.check_output(command, text=True).splitlines() == ["[0. 2.] cpu"] * 2


@pytest.mark.parametrize(
    "labels",
    [
        np.array([-3, 1000], np.int16),
        np.array([0, 2**64 - 1], np.uint64),
        np.array([False, True]),
        np.array([1, 2], np.float32),
        np.array(["", "naïve"]),
        np.array([b"a", b"\xff"]),
        np.array(["2020-01-01", "2021-01-01"], "datetime64[ns]"),
        np.array(["$", "nul\0"], object),
        np.array([1, 2**70], object),
        np.array([b"a", b"\xff"], object),
        np.array([datetime.date(2020, 1, 1), datetime.date(2021, 1, 1)]),
        np.array([datetime.timedelta(-1), datetime.timedelta(0, 0, 1)]),
        np.array(list(pd.to_datetime(["2020-01-01", "2021-01-01"], utc=True))),
    ],
    ids=lambda labels: f"{labels.dtype}-{type(labels[0]).__name__}",
)
def test_round_trip_preserves_label_values_and_dtype(labels, reload_model):
    X = [[0.0], [1.0]]
    loaded = reload_model(gpuforest.DecisionTreeClassifier().fit(X, labels))
    np.testing.assert_array_equal(loaded.predict(X), labels, strict=True)


def test_round_trip_preserves_non_json_parameters(reload_model):
    X, y = np.arange(40.0).reshape(20, 2) % 7, np.arange(20) % 2
    model = gpuforest.RandomForestClassifier(
        np.int64(30),
        class_weight={np.int64(0): 2.0, 1: decimal.Decimal(1)},
        monotonic_cst=(0, 0),
        categorical_features=pd.Series([False, True]),
        oob_score=f1_score,
        random_state=np.random.RandomState(5),
        max_features=1.0,
    ).fit(X, y)
    loaded = reload_model(model)
    assert loaded.class_weight == {0: 2.0, 1: 1}
    assert loaded.oob_score is f1_score
    assert type(loaded.max_features) is float
    assert_deep_equal(model.fit(X, y).forest_, loaded.fit(X, y).forest_)


def test_save_with_custom_code_warns_or_raises(reload_model):
    X, y = np.arange(20.0)[:, None], np.arange(20) % 2
    model = gpuforest.RandomForestClassifier(oob_score=lambda y_true, y_pred: 7.0).fit(X, y)
    with pytest.warns(UserWarning, match="oob_score function"):
        loaded = reload_model(model)
    assert (loaded.oob_score, loaded.oob_score_) == (True, 7.0)

    class Answer(enum.Enum):
        YES = 1

    class Custom(gpuforest.DecisionTreeClassifier):
        pass

    with pytest.raises(ValueError, match="Answer.*pickle"):
        reload_model(gpuforest.DecisionTreeClassifier().fit(X, [Answer.YES] * 20))
    with pytest.raises(ValueError, match="subclass Custom"):
        reload_model(Custom().fit(X, y))


@pytest.mark.parametrize("name", ["RandomForestRegressor", "IsolationForest"])
def test_round_trip_of_converted_model_preserves_outputs(name, reload_model):
    X, y = make_regression(50, 3, random_state=0)
    model = gpuforest.from_sklearn(getattr(sklearn.ensemble, name)(n_estimators=3).fit(X, y))
    assert compute_outputs(reload_model(model), X) == compute_outputs(model, X)


@pytest.mark.parametrize(
    ("name", "n_outputs"), [*((name, 1) for name in NAMES), ("RandomForestRegressor", 8)]
)
def test_file_size_is_at_most_quarter_of_sklearn_pickle(name, n_outputs, tmp_path):
    is_tree = name.startswith("Decision")
    X, y = make_regression(4000 if is_tree else 200, 5, n_targets=n_outputs, random_state=0)
    model = getattr(gpuforest, name)(random_state=0)
    model.fit(X, y.astype(int) % 2 if is_classifier(model) else y).save(tmp_path / "model")
    assert (tmp_path / "model").stat().st_size <= len(pickle.dumps(model.to_sklearn())) / 4


@pytest.mark.parametrize(
    "array",
    [
        np.array([0.0, -0.0, 1.0] * 400),
        np.array([0.0, 0.0, 0.0, -0.0, np.nan, np.inf, 0.1, 0.0, 0.0] * 400).reshape(-1, 3, 3),
        np.append(np.zeros(2000), 256.5),
        np.tile(np.random.default_rng(0).random((3, 4)), (500, 1)),
        np.asfortranarray(np.arange(-5, 2995).reshape(-1, 3)).astype(">i4"),
        np.array([0, 2**31, 2**32], np.int64),
        np.zeros((0, 7)),
    ],
)
def test_pack_round_trip_is_bit_exact(array):
    members = []
    record = pack(array, lambda member: members.append(member) or len(members) - 1)
    unpacked = unpack(record, members.__getitem__)
    assert unpacked.shape == array.shape
    assert unpacked.tobytes() == array.astype(array.dtype.newbyteorder("=")).tobytes()


def test_save_failure_preserves_existing_file(tmp_path, monkeypatch):
    X = sample_rows()
    gpuforest.IsolationForest(n_estimators=2).fit(X).save(tmp_path / "model")
    before = (tmp_path / "model").read_bytes()

    def raise_disk_full(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        gpuforest.IsolationForest(n_estimators=3).fit(X).save(tmp_path / "model")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


def test_save_into_missing_directory_error_names_path(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent.*model"):
        fit_sample("IsolationForest").save(tmp_path / "absent" / "model")
