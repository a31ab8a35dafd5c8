"""`save` and `load` on binary file objects."""

import gzip
import io

import pytest

import gpuforest
from tests.estimators.common import assert_same_forest, make_dataset, make_estimator


class ShortWriter(io.RawIOBase):
    """An unbuffered stream that cannot seek, and accepts 100 bytes per call."""

    content = b""

    def write(self, data):
        self.content += bytes(data[:100])
        return min(len(data), 100)


@pytest.fixture(scope="module")
def model():
    return make_estimator(gpuforest.RandomForestClassifier).fit(*make_dataset())


def test_file_object_at_offset_round_trips_and_stays_open(model):
    buffer = io.BytesIO()
    buffer.write(b"header")
    model.save(buffer)
    buffer.seek(len(b"header"))
    assert_same_forest(gpuforest.load(buffer), model)
    assert not buffer.closed


def test_unseekable_stream_with_short_writes_receives_whole_file(model, tmp_path):
    stream = ShortWriter()
    model.save(stream)
    (tmp_path / "model").write_bytes(stream.content)
    assert_same_forest(gpuforest.load(tmp_path / "model"), model)


def test_gzip_file_round_trips(model, tmp_path):
    with gzip.open(tmp_path / "model.gz", "wb") as file:
        model.save(file)
    with gzip.open(tmp_path / "model.gz") as file:
        assert_same_forest(gpuforest.load(file), model)


def test_text_file_object_raises(model):
    for function in model.save, gpuforest.load:
        with pytest.raises(ValueError, match="text mode"):
            function(io.StringIO())


def test_file_object_without_model_raises():
    with pytest.raises(ValueError, match="Cannot load .*BytesIO.*not a saved gpuforest model"):
        gpuforest.load(io.BytesIO(b"other data"))
