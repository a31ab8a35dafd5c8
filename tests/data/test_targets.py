import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpuforest.data import read_labels, read_regression_targets, read_weights


@pytest.mark.parametrize(
    "y",
    [
        np.array([1000, -3, 7, -3]),
        np.array([127, -128, 0, 0], np.int8),
        np.array([2**64 - 1, 2**64 - 2, 2**64 - 1], np.uint64),
        np.array([10**12, 0, 0]),
        np.array([True, False, True]),
        np.array([True]),
        np.array([2.0, -1.0], np.float32),
        np.array(["b", "a", "b"]),
        np.array(["b", "a", "b"], object),
        np.array(["2020-01-02", "2020-01-01"], "M8[D]"),
    ],
)
def test_read_labels_of_any_dtype_round_trips(y):
    indices, (classes,) = read_labels(y, len(y))
    assert (indices.dtype, indices.shape) == (np.int32, (len(y), 1))
    assert_array_equal(classes, np.unique(y), strict=True)
    assert_array_equal(classes[indices[:, 0]], y)


def test_read_labels_of_frame_preserves_dtypes_and_names():
    pd = pytest.importorskip("pandas")
    y = pd.DataFrame({"kind": pd.Categorical(["b", "a"], ["b", "a"]), "size": [3, 9]})
    indices, classes = read_labels(y, 2)
    assert_array_equal(indices, [[1, 0], [0, 1]])
    assert [labels.tolist() for labels in classes] == [["a", "b"], [3, 9]]
    for read in read_labels, read_regression_targets:
        with pytest.raises(ValueError, match="'size'.* NaN"):
            read(y.assign(kind=1, size=pd.array([1, None])), 2)


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (None, "requires y to be passed"),
        ([1, np.nan], "NaN"),
        ([1, None], "NaN"),
        ([1, -np.inf], "infinity"),
        ([1, 2, 3], "inconsistent numbers of samples"),
        ([1j, 2], "Complex data not supported"),
        (np.ones((2, 1, 1)), "1d array"),
        (np.ones((2, 0)), "no columns"),
    ],
)
@pytest.mark.parametrize("read", [read_labels, read_regression_targets])
def test_invalid_targets_raise_value_error(read, y, message):
    with pytest.raises(ValueError, match=message):
        read(y, 2)


@pytest.mark.parametrize(
    ("read", "y", "message"),
    [
        (read_labels, [0.5, 1], "continuous"),
        (read_labels, ["a", np.nan], "NaN"),
        (read_labels, np.array(["a", 1], object), "mixes types"),
        (read_regression_targets, ["a", "b"], "must contain numbers"),
        (read_regression_targets, [0, -1e151], "1e\\+150"),
        (read_weights, [1, -1], "Negative"),
        (read_weights, [0, 0], "zero"),
        (read_weights, [1, np.nan], "NaN"),
        (read_weights, [[1], [1]], "shape"),
    ],
)
def test_values_invalid_for_one_reader_raise_value_error(read, y, message):
    with pytest.raises(ValueError, match=message):
        read(y, 2)


def test_read_weights_returns_copy():
    weights = np.ones(3)
    assert not np.shares_memory(read_weights(weights, 3), weights)
    assert_array_equal(read_weights(2, 3), [2.0, 2.0, 2.0], strict=True)
    assert read_weights(None, 3) is None


def test_cuda_targets_are_downloaded(cuda):
    y = cuda.asarray(np.array([3, 1]))
    assert_array_equal(read_labels(y, 2)[0], [[1], [0]])
    assert_array_equal(read_regression_targets(y, 2), [[3], [1]])
    assert_array_equal(read_weights(y, 2), [3, 1])
