"""Mocks of CuPy's array functions. To add one, add an entry to ROUTINES or UFUNCS.

test_mock_cupy.py checks every name and keyword against the installed CuPy.
"""

import inspect
from functools import partial
from typing import NamedTuple

import numpy as np

from tests.emulator import gpu, memory, streams
from tests.emulator.array import DLPACK_CUDA, apply_numpy, from_host, make_view, ndarray, wrap_ufunc


class Routine(NamedTuple):
    parameters: str  # in CuPy's order; those after "*" are keyword-only
    n_device_arrays: int = 1  # how many leading arguments must be device arrays
    exact_on_floats: bool = True
    syncs: int = 0  # synchronizations to read the result's size
    is_method: bool = False  # also a method of ndarray


ROUTINES = {
    "sum": Routine("a axis dtype out keepdims", exact_on_floats=False, is_method=True),
    "cumsum": Routine("a axis dtype out", exact_on_floats=False, is_method=True),
    "diff": Routine("a n axis prepend append", exact_on_floats=False),
    "min": Routine("a axis out keepdims", is_method=True),
    "max": Routine("a axis out keepdims", is_method=True),
    "any": Routine("a axis out keepdims", is_method=True),
    "all": Routine("a axis out keepdims", is_method=True),
    "argmin": Routine("a axis", is_method=True),
    "argmax": Routine("a axis", is_method=True),
    "count_nonzero": Routine("a axis"),
    "sort": Routine("a axis"),
    "argsort": Routine("a axis kind", is_method=True),
    "unique": Routine("ar return_index return_inverse return_counts", syncs=1),
    "searchsorted": Routine("a v side", n_device_arrays=2),
    "bincount": Routine("x * minlength", syncs=2),
    "nonzero": Routine("a", syncs=1, is_method=True),
    "flatnonzero": Routine("a", syncs=1),
    "where": Routine("condition x y"),
    "take": Routine("a indices axis out", is_method=True),
    "repeat": Routine("a repeats axis", is_method=True),
    "concatenate": Routine("tup axis"),
    "stack": Routine("tup axis"),
}
_NUMPY_OVERRIDES = {
    "sort": partial(np.sort, kind="stable"),
    "argsort": partial(np.argsort, kind="stable"),
    "where": lambda condition, x, y: np.where(condition, x, y),
}

# The value says whether the ufunc is exact on floats.
UFUNCS = {
    "minimum": True,
    "maximum": True,
    "isnan": True,
    "isinf": True,
    "isfinite": True,
    "add": False,
    "subtract": False,
    "multiply": False,
}


def _make_routine(name, spec):
    numpy_function = _NUMPY_OVERRIDES.get(name) or getattr(np, name)
    positional, _, by_keyword = (part.split() for part in spec.parameters.partition("*"))
    Parameter = inspect.Parameter
    signature = inspect.Signature(
        [Parameter(key, Parameter.POSITIONAL_OR_KEYWORD, default=None) for key in positional]
        + [Parameter(key, Parameter.KEYWORD_ONLY, default=None) for key in by_keyword]
    )

    def call(*args, **kwargs):
        arguments = signature.bind(*args, **kwargs).arguments
        arrays = [arguments.pop(key, None) for key in positional[: spec.n_device_arrays]]
        for array in arrays[0] if positional[0] == "tup" else arrays:
            if not isinstance(array, ndarray):
                raise TypeError(f"{name} expected a device array, got {type(array)}")
        gpu.get_current().count(syncs=spec.syncs + isinstance(arguments.get("repeats"), ndarray))
        return apply_numpy(
            numpy_function, *arrays, exact_on_floats=spec.exact_on_floats, **arguments
        )

    call.__signature__ = signature
    return call


def empty(shape, dtype=float, order="C"):
    return ndarray(shape, dtype, order=order)


def full(shape, fill_value, dtype=None, order="C"):
    result = empty(shape, np.asarray(fill_value).dtype if dtype is None else dtype, order)
    result.fill(fill_value)
    return result


def zeros(shape, dtype=float, order="C"):
    return full(shape, 0, np.dtype(dtype), order)


def ones(shape, dtype=float, order="C"):
    return full(shape, 1, np.dtype(dtype), order)


def empty_like(prototype, dtype=None):
    order = "F" if _check_device_array(prototype)._values.flags.fnc else "C"
    return empty(prototype.shape, prototype.dtype if dtype is None else dtype, order)


def full_like(a, fill_value, dtype=None):
    result = empty_like(a, dtype)
    result.fill(fill_value)
    return result


def zeros_like(a, dtype=None):
    return full_like(a, 0, dtype)


def ones_like(a, dtype=None):
    return full_like(a, 1, dtype)


def arange(start, stop=None, step=1, dtype=None):
    bounds = (0, start) if stop is None else (start, stop)
    return apply_numpy(np.arange, *bounds, step, dtype=dtype, exact_on_floats=False)


def asarray(a, dtype=None, order=None):
    if not isinstance(a, ndarray) and hasattr(a, "__cuda_array_interface__"):
        a = _from_interface(a)
    if not isinstance(a, ndarray):
        host = np.asarray(a, dtype, order)
        result = from_host(host.astype(host.dtype.newbyteorder("="), copy=False))
        streams.get_current_stream()._is_synchronized = False
        gpu.get_current().count(bytes_uploaded=result.nbytes)
        return result
    if a.data.device_id != gpu.get_current().thread.device:
        if not (a.flags.c_contiguous or a.flags.f_contiguous):
            raise NotImplementedError("CuPy cannot copy non-contiguous array between devices.")
        a = from_host(a._values)
    return a.astype(a.dtype if dtype is None else dtype, order or "K", copy=False)


def ascontiguousarray(a, dtype=None):
    result = asarray(_check_device_array(a), dtype, "C")
    return result if result.ndim else result.reshape(1)


def asfortranarray(a, dtype=None):
    return asarray(_check_device_array(a), dtype, "F")


def asnumpy(a, stream=None, order="C"):
    if hasattr(a, "__cuda_array_interface__"):
        return (a if isinstance(a, ndarray) else _from_interface(a)).get(stream, order)
    return np.asarray(a, order=order)


def from_dlpack(array, /):
    if array.__dlpack_device__()[0] != DLPACK_CUDA:
        raise BufferError("the DLPack tensor is not on a CUDA device")
    return array.__dlpack__().exported.view()


def _check_device_array(value):
    if not isinstance(value, ndarray):
        raise TypeError(f"Expected a device array, got {type(value)}")
    return value


def _from_interface(owner):
    interface, arena = owner.__cuda_array_interface__, memory.get_arena()
    shape, dtype, address = interface["shape"], interface["typestr"], interface["data"][0]
    if interface.get("mask") is not None:
        raise ValueError("CuPy currently does not support masked arrays.")
    if 0 in shape:
        return empty(shape, dtype)
    device = arena.get_device(address)
    offset = address - arena.address
    values = np.ndarray(shape, dtype, arena.bytes, offset, interface.get("strides"))
    return make_view(values, owner, device)


class csr_matrix:
    format = "csr"
    ndim = 2

    def __init__(self, arg1, shape=None):
        self.data, indices, indptr = map(_check_device_array, arg1)
        if self.data.dtype.char not in "?fdFD":
            raise ValueError("Only bool, float32, float64, complex64 and complex128 are supported")
        if len(indices) != len(self.data) or len(indptr) != shape[0] + 1:
            raise ValueError("the sizes of data, indices and indptr do not match shape")
        gpu.get_current().count(syncs=1)  # CuPy reads both ends of indptr
        self.indices = indices.astype(np.int32, copy=False)
        self.indptr = indptr.astype(np.int32, copy=False)
        self.shape = tuple(shape)

    dtype = property(lambda self: self.data.dtype)
    nnz = property(lambda self: self.data.size)

    def get(self):
        import scipy.sparse

        arrays = (self.data.get(), self.indices.get(), self.indptr.get())
        return scipy.sparse.csr_matrix(arrays, shape=self.shape)


def issparse(x):
    return isinstance(x, csr_matrix)


FUNCTIONS = {
    **{name: _make_routine(name, spec) for name, spec in ROUTINES.items()},
    **{name: wrap_ufunc(getattr(np, name), exact) for name, exact in UFUNCS.items()},
    **{
        function.__name__: function
        for function in (
            *(empty, zeros, ones, full, arange, empty_like, zeros_like, ones_like, full_like),
            *(asarray, ascontiguousarray, asfortranarray, asnumpy, from_dlpack),
        )
    },
}

for _name, _spec in ROUTINES.items():
    if _spec.is_method:
        setattr(ndarray, _name, FUNCTIONS[_name])
