import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpuforest._runtime.arrays import to_host
from gpuforest.backends import host_scores, select_backend

LENGTHS = np.r_[np.arange(40.0), np.random.default_rng(0).uniform(0, 40, 600)]
FRACTIONS = np.r_[0, 1, 5e-324, 1e-310, 1 - 2**-53, np.random.default_rng(0).random(595)]


def compute_scores(backend, *arguments):
    lengths = backend.asarray(LENGTHS.copy())
    backend.scores_stage.score_path_lengths(backend, lengths, *arguments)
    return to_host(lengths)


def compute_logarithms(backend):
    fractions = backend.asarray(FRACTIONS.reshape(-1, 3).copy())
    backend.scores_stage.take_logarithms(backend, fractions)
    return to_host(fractions).ravel()


@pytest.fixture(autouse=True)
def small_tasks(monkeypatch):
    monkeypatch.setattr(host_scores, "_ROWS_PER_TASK", 64)


def test_score_path_lengths_matches_exp2(backend):
    actual = compute_scores(backend, 1.0, 1.0, 0.0)
    assert_array_equal(actual[:40], 2.0 ** -np.arange(40))
    assert_allclose(actual, np.exp2(-LENGTHS), rtol=1e-15)
    assert set(compute_scores(backend, 0.0, -1.0, 0.25)) == {-0.75}


def test_take_logarithms_matches_numpy(backend):
    with np.errstate(divide="ignore"):
        assert_allclose(compute_logarithms(backend), np.log(FRACTIONS), rtol=1e-14)


def test_scores_on_cuda_equal_cpu_bitwise(cuda):
    with select_backend("cpu") as cpu, select_backend("cuda") as gpu:
        assert_array_equal(
            compute_scores(gpu, 10.3, -1.0, -0.51), compute_scores(cpu, 10.3, -1.0, -0.51)
        )
        assert_array_equal(compute_logarithms(gpu), compute_logarithms(cpu))


def test_find_best_class_on_tie_returns_first(backend):
    fractions = np.random.default_rng(0).integers(0, 3, (300, 7)) / 4
    best = backend.scores_stage.find_best_class(backend, backend.asarray(fractions), 2, 6)
    assert_array_equal(to_host(best), 2 + fractions[:, 2:6].argmax(axis=1))


def test_compute_signs_for_zero_returns_inlier(backend):
    decisions = backend.asarray(np.array([-1e-300, -0.0, 0.0, 0.2]))
    signs = backend.scores_stage.compute_signs(backend, decisions)
    assert to_host(signs).tolist() == [-1, 1, 1, 1]
