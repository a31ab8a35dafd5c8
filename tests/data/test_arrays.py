from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

from gpuforest._runtime import cuda_runtime
from gpuforest._runtime.arrays import to_host
from gpuforest._runtime.cuda_context import use_device
from gpuforest.data import Schema, read_training
from gpuforest.data.dataset import UNKNOWN_CATEGORY
from tests import emulator

SMALL = np.array([[0, 3, 1], [1, 0, 0], [0, 0, 1], [1, 2, 0]])


class DLPackWrapper:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class CudaInterfaceWrapper:
    def __init__(self, array):
        self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_floats_are_not_copied(dtype):
    X = SMALL.astype(dtype)
    for view in X, np.asfortranarray(X), X[::-1, ::2]:
        dataset, schema = read_training(view)
        assert dataset.values is view
        assert schema.read(view).values is view
    assert np.shares_memory(read_training(DLPackWrapper(X))[0].values, X)


@pytest.mark.parametrize(
    ("input_dtype", "expected_dtype"),
    [
        *((input_dtype, "f4") for input_dtype in ("?", "i1", "u2", "f2", ">f4")),
        *((input_dtype, "f8") for input_dtype in ("i4", "u4", "i8", ">i8", ">f8", "g", "O", "U4")),
    ],
)
def test_other_dtypes_convert_to_exact_float(input_dtype, expected_dtype):
    dataset, schema = read_training((SMALL > 0).astype(int).astype(input_dtype))
    assert dataset.values.dtype == np.dtype(expected_dtype)
    assert_array_equal(dataset.values, SMALL > 0)
    assert schema.column_encoders is None


def test_unaligned_and_masked_arrays_are_converted():
    unaligned = np.zeros(8 * SMALL.size + 1, np.uint8)[1:].view(np.float64).reshape(SMALL.shape)
    assert read_training(unaligned)[0].values.flags.aligned
    assert Schema.numeric(3).read(unaligned).values.flags.aligned
    masked = np.ma.masked_equal(SMALL, 0)
    assert_array_equal(read_training(masked)[0].values, np.where(SMALL, SMALL, np.nan))


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (np.ones(3), "Reshape your data"),
        (None, "2D array"),
        (np.ones((2, 3, 1)), "dim 3"),
        (np.ones((0, 3)), "0 sample"),
        (np.ones((3, 0)), "0 feature"),
        (SMALL * 1j, "Complex data not supported"),
        (scipy.sparse.csr_array(SMALL * 1j), "Complex data not supported"),
        ([[1, {}, 2]], "column 1.*not 'dict'"),
        (np.broadcast_to(0.0, (2**31, 3)), "at most"),
        (np.broadcast_to(np.int8(0), (3, 2**31)), "at most"),
        (scipy.sparse.coo_array((2**31, 3)), "at most"),
    ],
)
def test_invalid_input_raises_value_error(X, message):
    for read in read_training, Schema.numeric(3).read:
        with pytest.raises(ValueError, match=message):
            read(X)


def test_wrong_feature_count_raises():
    with pytest.raises(ValueError, match="X has 3 features, but Model is expecting 2 features"):
        Schema.numeric(2).read(SMALL.astype(float), "Model")


@pytest.mark.parametrize("dtype", [object, None])
def test_mixed_rows_infer_type_per_column(dtype):
    rows = [["b", 1.5], ["a", np.nan], [np.nan, 3]]
    dataset, schema = read_training(np.array(rows, object) if dtype else rows)
    assert_array_equal(dataset.values, [[1, 1.5], [0, np.nan], [np.nan, 3]])
    assert_array_equal(schema.read(np.array([["c", "2"]])).values, [[UNKNOWN_CATEGORY, 2]])


@pytest.mark.parametrize("categorical_features", [[1], [-2], (False, True, False), np.array([1])])
def test_declared_columns_are_categorical(categorical_features):
    dataset, schema = read_training(SMALL, categorical_features)
    assert_array_equal(dataset.category_counts, [0, 3, 0])
    assert_array_equal(dataset.values[:, 1], [2, 0, 0, 1])
    assert schema.get_category_names(1) == [[0], [2], [3]]
    X_test = np.array([[0, 3.0, 0], [0, 2.5, 0], [0, np.nan, 0]])
    for repeats in 1, 5:
        column = schema.read(np.tile(X_test, (repeats, 1))).values[:, 1]
        assert_array_equal(column, [2, UNKNOWN_CATEGORY, np.nan] * repeats)
    with pytest.raises(ValueError, match="column 1.*infinity"):
        schema.read(np.array([[0, np.inf, 0]]))


@pytest.mark.parametrize("categorical_features", [[3], ["a"], [True], [0.5], "a", 1])
def test_invalid_categorical_features_raises(categorical_features):
    with pytest.raises(ValueError, match="categorical_features"):
        read_training(SMALL, categorical_features)


@pytest.mark.parametrize(
    ("dtype", "base"),
    [(np.int64, 2**62), (np.int64, -(2**63)), (np.uint64, 2**64 - 50), (object, 2**70)],
)
def test_large_integers_stay_distinct(dtype, base):
    X = np.array([[base + step] for step in range(40)], dtype)
    dataset, schema = read_training(X)
    assert_array_equal(np.diff(dataset.values[:, 0]), 1)
    assert_array_equal(schema.read(X[:2]).values, dataset.values[:2])
    assert_array_equal(schema.read(X[5:]).values, dataset.values[5:])


def test_integer_precision_loss_warns():
    X = np.array([[0, 0], [0, 2**62], [0, 2**62 + 1], [0, -(2**62)]])
    for dataset in X, scipy.sparse.csr_array(X):
        with pytest.warns(UserWarning, match="Column 1 "):
            read_training(dataset)


@pytest.mark.parametrize("sparse_format", ["csr", "csc", "coo", "lil", "dok", "dia", "bsr"])
def test_sparse_formats_convert_to_csr(sparse_format):
    values = read_training(scipy.sparse.csr_matrix(SMALL).asformat(sparse_format))[0].values
    assert (values.format, values.dtype) == ("csr", np.float64)
    assert_array_equal(values.toarray(), SMALL)


def test_noncanonical_sparse_input_is_not_modified():
    X = scipy.sparse.csr_array(([1.0, 2.0, 4.0], [2, 0, 2], [0, 3]), shape=(1, 3))
    values = read_training(X)[0].values
    assert (values.indices.tolist(), values.data.tolist()) == ([0, 2], [2, 5])
    assert (X.indices.tolist(), X.data.tolist()) == ([2, 0, 2], [1, 2, 4])


def test_sparse_input_with_categories_is_valid_only_at_predict():
    X = scipy.sparse.csr_array(SMALL)
    with pytest.raises(ValueError, match="dense"):
        read_training(X, [1])
    dataset, schema = read_training(SMALL, [1])
    assert_array_equal(schema.read(X).values, dataset.values)


@pytest.mark.parametrize("wrap", [lambda array: array, DLPackWrapper, CudaInterfaceWrapper])
@pytest.mark.parametrize("dtype", [np.float32, np.int64])
@pytest.mark.parametrize("categorical_features", [None, [1]])
def test_cuda_array_encoding_matches_host(cuda, wrap, dtype, categorical_features):
    weights = [0, 1, 1, 1]
    expected, host_schema = read_training(SMALL.astype(dtype), categorical_features, weights)
    X = wrap(cuda.asarray(SMALL.astype(dtype)))
    dataset, schema = read_training(X, categorical_features, weights)
    assert schema.to_record() == host_schema.to_record()
    for result in dataset, schema.read(X):
        assert result.from_device
        assert_array_equal(result.values.get(), expected.values)


def test_cpu_tensor_is_read_as_host_array():
    class Tensor(DLPackWrapper):
        @property
        def __cuda_array_interface__(self):
            raise AttributeError("only for tensors on a GPU")

    dataset, _ = read_training(Tensor(SMALL))
    assert not dataset.from_device
    assert_array_equal(dataset.values, SMALL)


def test_cuda_tensor_prefers_dlpack(cuda):
    tensor = DLPackWrapper(cuda.asarray(SMALL))
    tensor.__cuda_array_interface__ = "not to be read"
    assert_array_equal(read_training(tensor)[0].values.get(), SMALL)


@pytest.mark.parametrize(("offset", "strides"), [(2, (12, 4)), (0, (13, 4))])
def test_misaligned_cuda_array_raises(cuda, offset, strides):
    X = CudaInterfaceWrapper(cuda.zeros((8, 3), np.float32))
    start = X.array.data.ptr + offset
    X.__cuda_array_interface__ |= {"shape": (4, 3), "strides": strides, "data": (start, False)}
    with pytest.raises(ValueError, match="multiples of 4 bytes"):
        read_training(X)


def test_device_array_is_not_downloaded(emulated):
    import cupy

    X = cupy.asarray(np.tile(SMALL, (2500, 1)))
    before = emulated.counters.bytes_downloaded
    read_training(DLPackWrapper(X), [1])
    assert emulated.counters.bytes_downloaded - before < 1000


def test_cuda_sparse_and_large_integer_input_is_exact(cuda):
    from cupyx.scipy.sparse import csr_matrix

    host = scipy.sparse.csr_array(SMALL.astype(np.float32))
    buffers = tuple(map(cuda.asarray, (host.data, host.indices, host.indptr)))
    dataset, _ = read_training(csr_matrix(buffers, shape=host.shape))
    assert dataset.from_device
    assert_array_equal(dataset.values.toarray(), SMALL)
    dataset, _ = read_training(cuda.asarray(SMALL + 2**60))
    assert dataset.from_device
    assert_array_equal(to_host(dataset.values), SMALL)


def test_row_count_over_limit_raises_before_reading():
    with pytest.raises(ValueError, match="at most 1,073,741,823"):
        read_training(np.broadcast_to(np.int8(0), (2**30, 2**20)))


def test_subnormals_are_preserved_with_shifted_column(cuda):
    schema = read_training(np.array([[2**60, 0], [2**60 + 1, 1]]))[1]
    rows = np.array([[2**60, 1e-45], [0, -3e-39]], np.float32)
    assert_array_equal(schema.read(cuda.asarray(rows)).values.get()[:, 1], rows[:, 1].astype(float))


@pytest.mark.parametrize("n_rows", [1, 20])
def test_integer_beyond_float64_range_raises_value_error(n_rows):
    with pytest.raises(ValueError, match="column 1 of X.*too large"):
        Schema.numeric(2).read([[0, 10**400]] * n_rows)


def test_read_of_array_on_second_gpu_creates_no_other_context():
    emulator.skip_if_unavailable(emulator.get_unavailable_reason())
    with emulator.emulated_gpu(devices=2) as machine:
        with use_device(1):
            X = cuda_runtime.import_cupy().asarray(SMALL)
        with ThreadPoolExecutor(1) as pool:  # a new thread's current device is 0
            dataset = pool.submit(Schema.numeric(3).read, X).result()
        assert dataset.values.device.id == 1
        assert machine.contexts == {1}
