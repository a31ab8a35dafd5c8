import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize_scalar

from gpuforest._runtime.arrays import to_host
from gpuforest.model.tuning import MAX_EXPONENT, MIN_EXPONENT, MIN_OFFSET, ProbabilityCalibration
from gpuforest.tuning.calibration import apply_calibration, calibrate_on_host, fit_calibration


def compute_reference(fractions, exponent, offset):
    terms = (fractions + offset) ** exponent
    return terms / terms.sum(axis=1, keepdims=True)


def test_apply_calibration_on_each_backend_matches_formula_and_host_bits(backend):
    random = np.random.default_rng(0)
    outputs = [random.dirichlet([0.2] * count, 300).round(2) for count in (2, 5)]
    calibration = ProbabilityCalibration(
        exponents=np.array([MIN_EXPONENT, MAX_EXPONENT]), offsets=np.array([MIN_OFFSET, 0.25])
    )
    actual = backend.asarray(np.hstack(outputs))
    apply_calibration(backend, calibration, (2, 5), actual)
    expected = map(compute_reference, outputs, calibration.exponents, calibration.offsets)
    assert_allclose(to_host(actual), np.hstack(list(expected)), rtol=1e-12)
    assert_array_equal(to_host(actual), calibrate_on_host(calibration, (2, 5), np.hstack(outputs)))


def test_apply_calibration_for_near_tie_keeps_argmax(backend):
    larger = np.random.default_rng(0).uniform(0.34, 0.5, 200)
    fractions = backend.asarray(np.column_stack([np.nextafter(larger, 0), larger, 1 - 2 * larger]))
    calibration = ProbabilityCalibration(exponents=np.array([0.5]), offsets=np.array([0.25]))
    apply_calibration(backend, calibration, (3,), fractions)
    assert_array_equal(to_host(fractions).argmax(axis=1), 1)


@pytest.mark.parametrize(("exponent", "offset"), [(0.7, 0.25 / 64), (3.0, 0.25 / 4)])
def test_fit_calibration_recovers_generating_probabilities(exponent, offset):
    random = np.random.default_rng(0)
    fractions = random.multinomial(30, random.dirichlet([0.3] * 4, 30_000)) / 30
    expected = compute_reference(fractions, exponent, offset)
    labels = random.multinomial(1, expected).argmax(axis=1).astype(np.int32)
    calibration = fit_calibration(fractions, labels[:, None], np.ones(len(labels)), (4,))
    assert_allclose(calibrate_on_host(calibration, (4,), fractions), expected, atol=0.02)


def test_fit_calibration_with_weights_minimizes_weighted_log_loss():
    random = np.random.default_rng(1)
    fractions = random.dirichlet([1, 1], 20_000)
    labels = (random.random(20_000) < fractions[:, 1]).astype(np.int32)
    weights = np.where(labels == fractions.argmax(axis=1), 5.0, 1.0)
    calibration = fit_calibration(fractions, labels[:, None], weights, (2,))

    def compute_loss(exponent):
        probabilities = compute_reference(fractions, exponent, calibration.offsets[0])
        return -(weights * np.log(probabilities[np.arange(len(labels)), labels])).sum()

    expected = minimize_scalar(compute_loss, bounds=(MIN_EXPONENT, MAX_EXPONENT)).x
    assert calibration.exponents[0] == pytest.approx(expected, rel=0.01)


def test_fit_calibration_without_errors_limits_confidence_by_row_count():
    labels = np.arange(48, dtype=np.int32) % 2
    fractions = np.eye(2)[labels] * 0.6 + 0.2
    calibration = fit_calibration(fractions, labels[:, None], np.ones(48), (2,))
    assert calibrate_on_host(calibration, (2,), fractions).max() == pytest.approx(0.99, abs=0.002)
