"""Float arithmetic and alias tables have the same bits on the host and on a GPU."""

import math

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpuforest.backends import arithmetic, select_backend
from gpuforest.backends.sampler import get_sampler
from gpuforest.model.sampling import SamplingSpec


def make_values(*shape):
    rng = np.random.default_rng(len(shape))
    return rng.normal(size=shape) * 10.0 ** rng.integers(-8, 8, shape)


@pytest.mark.parametrize("name", ["add", "subtract", "multiply", "divide"])
@pytest.mark.parametrize("right_shape", [(), (3,), (300, 1), (300, 3)])
def test_operation_on_device_matches_numpy(cuda, name, right_shape):
    left, right = make_values(3, 300).T, np.random.default_rng(5).normal(size=right_shape)
    actual = getattr(arithmetic, name)(cuda.asarray(left), right)
    assert_array_equal(actual.get(), getattr(np, name)(left, right))


def test_operation_with_incompatible_shapes_raises_value_error(cuda):
    with pytest.raises(ValueError, match="broadcast"):
        arithmetic.add(cuda.asarray(np.ones((4, 2))), np.ones(4))


def test_round_to_even_on_device_matches_numpy(cuda):
    values = np.array([-2.5, -0.5, 0.5, 1.5, 2.4999, 2.0**53])
    assert_array_equal(arithmetic.round_to_even(cuda.asarray(values)).get(), np.rint(values))


@pytest.mark.parametrize("row_count", [0, 1, 2, 7, 1001])
def test_sum_rows_is_accurate_and_equal_on_both_devices(cuda, row_count):
    values = np.abs(make_values(row_count, 2))
    expected = arithmetic.sum_rows(values)
    np.testing.assert_allclose(expected, list(map(math.fsum, values.T)), rtol=1e-15)
    assert_array_equal(arithmetic.sum_rows(cuda.asarray(values)), expected)
    assert arithmetic.sum_rows(cuda.asarray(values)[:, 1]) == expected[1]


@pytest.mark.parametrize("class_count", [2, 300])
def test_sum_by_class_on_device_matches_bincount(cuda, class_count):
    labels, weights = np.arange(4500) * 7 % class_count, make_values(4500)
    actual = arithmetic.sum_by_class(cuda.asarray(labels), cuda.asarray(weights), class_count)
    assert_array_equal(actual, np.bincount(labels, weights))


@pytest.mark.parametrize("row_count", [1, 6, 7])
def test_compute_median_on_device_matches_numpy(cuda, row_count):
    values = make_values(row_count)
    assert arithmetic.compute_median(cuda.asarray(values)) == np.median(values)


@pytest.mark.parametrize(
    "weights",
    [
        np.array([1.0, 2.0]),
        np.array([1.0, 1.0, 1.0 - 2.0**-53]),
        np.arange(5000.0) % 3,
        np.random.default_rng(0).random(5000),
        np.random.default_rng(0).lognormal(0, 8, 3000),
        np.append(np.ones(3000), 1e-300),
        np.repeat([1.0, 3.0], 1024),
        np.append(np.ones(2500), 1e6),  # one overfull row
        np.append(np.full(2500, 3.0), 1e-3),  # one underfull row, then only overfull rows
        np.append(np.full(1024, 1e-3), np.ones(3000)),  # the underfull rows end with a tile
        np.random.default_rng(0).choice([0.1, 0.2, 0.3], 3073),  # residuals within an ulp of 1
        1 + 2.0**-52 * np.random.default_rng(0).integers(0, 2, 1500),
    ],
)
def test_alias_table_on_device_matches_host(cuda, weights):
    expected = get_sampler(SamplingSpec("bootstrap", 0, len(weights), 1, weights))
    with select_backend("cuda", 1) as backend:
        sampling = SamplingSpec("bootstrap", 0, len(weights), 1, cuda.asarray(weights))
        actual = backend.sampling_stage.prepare_sampler(backend, sampling)
    assert_array_equal(actual.alias_threshold.get(), expected.alias_threshold)
    assert_array_equal(actual.alias.get(), expected.alias)
