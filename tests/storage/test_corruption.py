import io
import itertools
import json
import pickle
import zipfile

import numpy as np
import pytest

import gpuforest
from gpuforest.storage import archive, forests
from gpuforest.storage.arrays import unpack
from gpuforest.storage.values import decode, encode
from tests.storage.samples import SAVED_DIRECTORY, compute_outputs

VERSION_1_DIRECTORY = SAVED_DIRECTORY / "version_1"
FOREST_PATH = VERSION_1_DIRECTORY / "RandomForestClassifier.gpuforest"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model"


def rewrite_archive(path, changes, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(FOREST_PATH) as source, zipfile.ZipFile(path, "w", compression) as target:
        for name, data in (
            {name: source.read(name) for name in source.namelist()} | changes
        ).items():
            if data is not None:
                target.writestr(name, data)


def make_npy_bytes(array=None, **header):
    stream = io.BytesIO()
    if header:
        np.lib.format.write_array_header_1_0(stream, {"fortran_order": False, **header})
    else:
        np.save(stream, array)
    return stream.getvalue()


def test_load_truncated_or_extended_file_raises_value_error(path):
    data = FOREST_PATH.read_bytes()
    for corrupt in [data[:size] for size in range(4, len(data), 97)] + [data[:-1], data + b"\0"]:
        path.write_bytes(corrupt)
        with pytest.raises(ValueError, match="truncated, or other data"):
            gpuforest.load(path)


def test_load_with_changed_byte_raises_or_predicts_identically(path):
    data, expected, rejected_count = (
        FOREST_PATH.read_bytes(),
        compute_outputs(gpuforest.load(FOREST_PATH)),
        0,
    )
    offsets = range(0, len(data), 17)
    for offset in offsets:
        path.write_bytes(data[:offset] + bytes([data[offset] ^ 0x41]) + data[offset + 1 :])
        try:
            model = gpuforest.load(path)
        except ValueError:
            rejected_count += 1
        else:  # e.g. a member's timestamp
            assert compute_outputs(model) == expected
    assert rejected_count > 0.8 * len(offsets)


@pytest.mark.parametrize("data", [b"", b"a,b\n1,2\n", pickle.dumps({})])
def test_load_other_file_type_raises_value_error(data, path):
    path.write_bytes(data)
    with pytest.raises(ValueError, match="not a saved gpuforest model"):
        gpuforest.load(path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"model.json": json.dumps({"format": "gpuforest", "version": 99})},
            "version 99, is newer",
        ),
        ({"model.json": None}, "not a saved"),
        ({"model.json": "[" * 100_000}, "Invalid model file"),
        ({"0.npy": None}, "0.npy is missing"),
        ({"extra.npy": make_npy_bytes(np.zeros(1))}, "extra.npy is not part"),
        ({"0.npy": make_npy_bytes(descr="<f8", shape=(10**12,))}, "size of 0.npy does not match"),
        ({"0.npy": make_npy_bytes(np.array([{}]))}, "expected a primitive dtype"),
    ],
)
def test_load_invalid_member_error_names_member(changes, message, path):
    rewrite_archive(path, changes)
    with pytest.raises(ValueError, match=message):
        gpuforest.load(path)


def test_load_compressed_archive_raises_value_error(path):
    rewrite_archive(path, {"0.npy": bytes(10**7)}, zipfile.ZIP_DEFLATED)
    with pytest.raises(ValueError, match="compressed"):
        gpuforest.load(path)


@pytest.mark.parametrize("record", [{"rows": "long"}, {"nonzero": "long", "shape": [10**12]}])
def test_unpack_with_excessive_expansion_raises_value_error(record):
    members = {"distinct": np.ones((1, 1000)), "long": np.zeros(1000, np.uint8)}
    with pytest.raises(ValueError, match="long has .*; expected"):
        unpack(record | {"dtype": "float64", "data": "distinct"}, members.__getitem__)


def drop_last(array):
    return array[:-1]


@pytest.mark.parametrize(
    ("name", "key_path", "value", "message"),
    [
        ("RandomForestClassifier", ("estimator",), "load", "estimator"),
        ("RandomForestClassifier", ("parameters", "n_jobs"), "many", "n_jobs"),
        ("RandomForestClassifier", ("parameters", "oob_score"), "get_scorer", "get_scorer"),
        ("RandomForestClassifier", ("columns", "n_features"), 2, "columns"),
        ("RandomForestClassifier", ("fitted", "classes"), drop_last, "classes"),
        ("RandomForestClassifier", ("fitted", "forest_"), 0, "forest_"),
        ("RandomForestClassifier", ("forest", "feature", 0), 4, "feature"),
        ("RandomForestClassifier", ("forest", "feature", 0), -1, "feature"),
        ("RandomForestClassifier", ("forest", "feature"), np.float64, "feature"),
        ("RandomForestClassifier", ("forest", "threshold", 0), np.nan, "threshold"),
        ("RandomForestClassifier", ("forest", "threshold"), drop_last, "threshold"),
        ("RandomForestClassifier", ("forest", "flags", 0), 192, "shape of a tree"),
        ("RandomForestClassifier", ("forest", "flags", -1), 0, "shape of a tree"),
        ("RandomForestClassifier", ("forest", "flags", -1), 196, "flags"),
        ("RandomForestClassifier", ("forest", "leaf_start", 1), 0, "leaf_start"),
        ("RandomForestClassifier", ("forest", "leaf_start", -1), 2**31 - 1, "flags"),
        ("RandomForestClassifier", ("forest", "leaf_class", 0), 4, "leaf_class"),
        ("RandomForestClassifier", ("forest", "leaf_rows", 0), 0, "leaf_rows"),
        ("RandomForestClassifier", ("forest", "n_classes"), (4,), "values"),
        ("RandomForestClassifier", ("forest", "level_rank"), drop_last, "level_rank"),
        ("RandomForestClassifier", ("forest", "level_rank", 0), 3, "level_rank"),
        ("RandomForestClassifier", ("bag", "weights"), drop_last, "weights"),
        ("RandomForestClassifier", ("bag", "weights"), np.zeros_like, "weights"),
        ("RandomForestClassifier", ("bag", "n_draws"), -1, "n_draws"),
        ("RandomForestRegressor", ("forest", "leaf_class", 0), 1, "leaf_class"),
        ("RandomForestRegressor", ("forest", "values"), drop_last, "values"),
        ("RandomForestRegressor", ("kept_targets", "rank", 0), 40, "leaf targets"),
        ("DecisionTreeRegressor", ("forest", "split_value"), None, "split_value"),
        ("IsolationForest", ("fitted", "features_per_tree"), 5, "features_per_tree"),
    ],
)
def test_load_invalid_record_error_names_field(name, key_path, value, message, path):
    with open(VERSION_1_DIRECTORY / f"{name}.gpuforest", "rb") as file:
        reader = archive.Reader(file)
        record = parent = decode(reader.read_record(), reader.read_array)
    for key in key_path[:-1]:
        parent = parent[key]
    parent[key_path[-1]] = value(parent[key_path[-1]]) if callable(value) else value
    members = {}

    def store(array):
        members[member := f"{len(members)}.npy"] = array
        return member

    archive.write_archive(path, encode(record, store), members)
    with pytest.raises(ValueError, match=message):
        gpuforest.load(path)


def test_link_children_accepts_exactly_the_binary_trees():
    for n_splits, catalan_number in enumerate([1, 1, 2, 5, 14, 42]):
        leaf_start, shapes = np.array([0, n_splits + 1]), set()
        for flags in itertools.product([0, 64, 128, 192], repeat=n_splits):
            children, pending = np.empty((n_splits, 2), np.int32), np.empty(n_splits + 1, np.int64)
            if forests._link_children(leaf_start, np.array(flags, np.uint8), pending, children):
                shapes.add(children.tobytes())
        assert len(shapes) == catalan_number


def test_decode_random_state_with_invalid_position_raises():
    record = {"$": "random_state", "value": [[0] * 624, 10**6, 0, 0.0]}
    with pytest.raises(ValueError, match="random_state"):
        decode(record, None)
