"""A common interface to input arrays of any library and device, and to sparse matrices."""

import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import numpy as np
import scipy.sparse
from sklearn.utils import check_array

from gpuforest._runtime import cuda_runtime
from gpuforest._runtime.arrays import DLPACK_CUDA, Array, is_on_device
from gpuforest._runtime.cuda_context import use_device
from gpuforest._runtime.threads import parallel_map
from gpuforest.data.columns import Column, ColumnStacker, from_array

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
MAX_DIMENSION = 2**31 - 1  # row and column indices are int32
FEW_ROWS = 8  # up to this many rows, a loop over scalars is faster than extracting columns


class Source:
    """An input matrix or data frame before encoding."""

    shape: tuple[int, int]
    names: list[Any] | None = None
    from_device = False
    is_sparse = False

    def to_numeric(self) -> Array | None:
        """Return the input as `Dataset.values` if every column has a numeric dtype, else None."""
        raise NotImplementedError

    def to_numeric_unchecked(self) -> Array | None:
        """Like `to_numeric`, but may ignore a declared categorical dtype."""
        return self.to_numeric()

    def has_long_columns(self) -> bool:
        """Return whether uploading each column is faster than uploading `to_numeric`."""
        return False

    def has_wide_integers(self) -> bool:
        """Return whether `to_numeric` converts any 64-bit integers."""
        raise NotImplementedError

    def get_column(self, index: int) -> Column:
        raise NotImplementedError

    def get_rows(self) -> Iterable[Sequence[Any]] | None:
        """Return all rows as Python objects, or None if that conversion is inexact."""
        return None

    def use_device(self) -> AbstractContextManager[Any]:
        return nullcontext()


class ArraySource(Source):
    def __init__(self, X: Any) -> None:
        self.array = as_array(X)
        self.shape = self.array.shape
        self.from_device = is_on_device(self.array)
        check_shape(self.array)

    def to_numeric(self) -> Array | None:
        return as_floats(self.array) if self.array.dtype.kind in "fiub" else None

    def has_wide_integers(self) -> bool:
        return is_wide_integer(self.array.dtype)

    def get_column(self, index: int) -> Column:
        return from_array(self.array[:, index])

    def get_rows(self) -> Iterable[Sequence[Any]] | None:
        return None if self.from_device else self.array

    def use_device(self) -> AbstractContextManager[Any]:
        return use_device(self.array.device.id) if self.from_device else nullcontext()


class SparseSource(Source):
    is_sparse = True

    def __init__(self, X: Any) -> None:
        check_shape(X)
        self.shape = X.shape
        self.from_device = not scipy.sparse.issparse(X)
        rows = (X.get() if self.from_device else X).tocsr()
        # A new object on the same buffers, since SciPy's checks modify the object.
        self.matrix = scipy.sparse.csr_array((rows.data, rows.indices, rows.indptr), rows.shape)
        self.matrix.check_format()  # compiled loops do not check the indices
        if not self.matrix.has_canonical_format:
            self.matrix = self.matrix.copy()
            self.matrix.sum_duplicates()

    def to_numeric(self) -> Array:
        if self.matrix.dtype.kind == "c":
            raise ValueError("Complex data not supported in X.")
        return self.matrix.astype(get_float_dtype(self.matrix.dtype), copy=False)

    def has_wide_integers(self) -> bool:
        return is_wide_integer(self.matrix.dtype)

    def get_column(self, index: int) -> Column:
        return Column(self.matrix[:, [index]].toarray()[:, 0])


def prefetch_columns(source: Source, stack: ColumnStacker | None) -> Callable[[int], Column]:
    """Return `source.get_column`, with long columns already read on the threads of `stack`."""
    if stack is None or not source.has_long_columns():
        return source.get_column

    def read_column(index: int) -> Column | None:
        with suppress(ValueError, OverflowError):  # raised again where the column is named
            return source.get_column(index)  # the frame libraries factorize without the GIL
        return None

    columns = parallel_map(read_column, range(source.shape[1]), stack.n_threads)
    return lambda index: columns[index] or source.get_column(index)


def as_array(data: Any) -> Array:
    """Return `data` as a NumPy or CuPy array, without a copy if possible."""
    if isinstance(data, np.ma.MaskedArray):
        dtype = get_float_dtype(data.dtype) if data.dtype.kind in "fiub" else object
        return np.asarray(np.ma.filled(data.astype(dtype), np.nan))
    if isinstance(data, np.ndarray):
        return np.asarray(data)
    has_dlpack = hasattr(data, "__dlpack_device__")
    # Prefer DLPack: it synchronizes with the producer's stream, which PyTorch's interface omits.
    if has_dlpack and data.__dlpack_device__()[0] in DLPACK_CUDA:
        cupy = cuda_runtime.import_cupy()
        return _check_aligned(data if isinstance(data, cupy.ndarray) else cupy.from_dlpack(data))
    if hasattr(data, "__cuda_array_interface__"):  # a CPU tensor has it only on its class
        return _check_aligned(cuda_runtime.import_cupy().asarray(data))
    if has_dlpack and not hasattr(data, "__array__"):
        return np.from_dlpack(data)
    return np.asarray(data)


def _check_aligned(array: Array) -> Array:
    """Return `array`, or raise if it is misaligned: reading it would corrupt the CUDA context."""
    strides = (stride for stride, size in zip(array.strides, array.shape, strict=True) if size > 1)
    if any(offset % array.itemsize for offset in (array.data.ptr, *strides)):
        raise ValueError(
            f"The device array's address and strides must be multiples of {array.itemsize} bytes, "
            "the size of its items. Pass an aligned copy."
        )
    return array


def is_sparse(data: Any) -> bool:
    cupyx_sparse = sys.modules.get("cupyx.scipy.sparse")
    return scipy.sparse.issparse(data) or (cupyx_sparse is not None and cupyx_sparse.issparse(data))


def is_wide_integer(dtype: np.dtype) -> bool:
    return dtype.kind in "iu" and dtype.itemsize == 8


def get_float_dtype(dtype: np.dtype) -> np.dtype:
    """Return float32 if it represents every value of `dtype`, else float64."""
    return FLOAT32 if dtype.itemsize <= (4 if dtype.kind == "f" else 2) else FLOAT64


def as_floats(array: Array) -> Array:
    float_dtype = get_float_dtype(array.dtype)
    if array.dtype == float_dtype and (is_on_device(array) or array.flags.aligned):
        return array
    return array.astype(float_dtype)


def check_shape(X: Any) -> None:
    shape = X.shape
    if len(shape) != 2 or 0 in shape:
        # Raises scikit-learn's standard messages, which its estimator checks match.
        placeholder = X if isinstance(X, np.ndarray) else np.broadcast_to(np.nan, shape)
        check_array(placeholder, dtype=None, ensure_all_finite=False, input_name="X")
    if max(shape) > MAX_DIMENSION:
        raise ValueError(
            f"X has shape {shape}; expected at most {MAX_DIMENSION:,} rows and columns."
        )
