"""Label prediction in chunks of rows."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpuforest import RandomForestClassifier
from gpuforest.inspection import best_classes

N_CLASSES = 100
X = np.random.default_rng(0).normal(size=(2_000, 3)).astype(np.float32)
LABELS = np.random.default_rng(1).integers(0, N_CLASSES, (400, 2))
PROBABILITY_BYTES = 8 * N_CLASSES * len(X)


def fit_on_cpu(y):
    return RandomForestClassifier(3, random_state=0, device="cpu").fit(X[: len(y)], y)


@pytest.mark.parametrize("y", [LABELS[:, 0], LABELS], ids=["one_output", "two_outputs"])
def test_predict_in_chunks_matches_one_chunk(device, monkeypatch, y):
    model = fit_on_cpu(y)
    expected = model.predict(X[:200])
    monkeypatch.setattr(best_classes, "CHUNK_BYTES", 50_000)
    assert_array_equal(model.set_params(device=device).predict(X[:200]), expected, strict=True)


def test_predict_with_many_classes_bounds_host_memory(monkeypatch):
    model = fit_on_cpu(LABELS[:, 0])
    model.predict(X)
    monkeypatch.setattr(best_classes, "CHUNK_BYTES", 50_000)
    tracemalloc.start()
    try:
        model.predict(X)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < PROBABILITY_BYTES / 8


def test_predict_with_many_classes_downloads_only_indices(emulated, monkeypatch):
    model = fit_on_cpu(LABELS[:, 0]).set_params(device="cuda")
    model.predict(X[:1])
    monkeypatch.setattr(best_classes, "CHUNK_BYTES", 100_000)
    emulated.counters.reset()
    model.predict(X[:500])
    assert emulated.counters.bytes_downloaded < 4 * 500 + 1024
