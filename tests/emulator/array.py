"""Mock of cupy.ndarray: NumPy operations on emulated memory, with CuPy's restrictions."""

import math
import operator
from types import SimpleNamespace

import numpy as np

from tests.emulator import gpu, memory, streams

DLPACK_CUDA = 2

_SCALARS = (bool, int, float, np.bool_, np.number)


class ndarray:
    __array_ufunc__ = None  # NumPy's operators defer to this class, and its ufuncs raise
    __hash__ = None

    def __init__(self, shape, dtype=float, *, order="C"):
        dtype = np.dtype(dtype)
        if dtype.char not in "?bhilqBHILQefdFD" or not dtype.isnative:
            raise ValueError(f"Unsupported dtype {dtype}")
        shape = tuple(map(operator.index, shape if np.iterable(shape) else (shape,)))
        if min(shape, default=0) < 0:
            raise ValueError("Negative dimensions are not allowed")
        allocation = memory.Allocation(math.prod(shape) * dtype.itemsize)
        values = np.ndarray(shape, dtype, memory.get_arena().bytes, allocation.offset, order=order)
        self._bind(values, allocation, allocation.device)

    def _bind(self, values, owner, device_id):
        self._values, self._owner = values, owner
        address = values.__array_interface__["data"][0]
        self.data = SimpleNamespace(ptr=address if values.size else 0, device_id=device_id)
        return self

    def _view(self, values):
        return make_view(values, self._owner, self.data.device_id)

    def _get_shadow(self):
        """Return a view of the shadow bytes, with one opaque element per array element."""
        arena, values = memory.get_arena(), self._values
        dtype = f"u{self.itemsize}" if self.itemsize <= 8 else f"V{self.itemsize}"
        if not values.size:
            return np.empty(values.shape, dtype)
        offset = self.data.ptr - arena.address
        return np.ndarray(values.shape, dtype, arena.shadow, offset, values.strides)

    def _mark_written(self, key=...):
        shadow = self._get_shadow()
        shadow[key] = np.frombuffer(bytes([memory.WRITTEN]) * self.itemsize, shadow.dtype)[0]

    def _copy_with_shadow(self, move):
        """Apply a NumPy function that only copies elements, preserving their unwritten state."""
        result = from_host(move(unwrap(self)))
        result._get_shadow()[...] = move(self._get_shadow())
        gpu.get_current().count(array_operations=1)
        return result

    def _view_or_copy(self, rearrange):
        values = rearrange(self._values)
        if not values.size or np.may_share_memory(values, self._values):
            return self._view(values)
        return self._copy_with_shadow(rearrange)

    shape = property(lambda self: self._values.shape)
    dtype = property(lambda self: self._values.dtype)
    size = property(lambda self: self._values.size)
    ndim = property(lambda self: self._values.ndim)
    nbytes = property(lambda self: self._values.nbytes)
    itemsize = property(lambda self: self._values.itemsize)
    strides = property(lambda self: self._values.strides)
    device = property(lambda self: streams.Device(self.data.device_id))
    T = property(lambda self: self._view(self._values.T))

    @property
    def flags(self):
        return _Flags(self._values.flags)

    def __len__(self):
        return len(self._values)

    def __iter__(self):
        return (self[row] for row in range(len(self)))

    def __repr__(self):
        return f"device {self._values!r}"

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Use `.get()`.")

    def __reduce__(self):
        raise TypeError("a pickled device array would need a GPU to load")

    def __copy__(self):
        return self.copy()

    def __deepcopy__(self, memo):
        with self.device:
            return self.copy()

    @property
    def __cuda_array_interface__(self):
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "descr": self.dtype.descr,
            "data": (self.data.ptr, False),
            "strides": None if self.flags.c_contiguous else self.strides,
            "stream": streams.get_current_stream().ptr or 1,
        }

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        return SimpleNamespace(exported=self)  # no real capsule, which NumPy would read

    def __dlpack_device__(self):
        return DLPACK_CUDA, self.data.device_id

    def get(self, stream=None, order="C", out=None, blocking=True):
        with self.device:
            streams.run_pending_work(stream)
            (stream or streams.get_current_stream())._is_synchronized = blocking
        gpu.get_current().count(syncs=int(blocking), bytes_downloaded=self.nbytes)
        if out is None:
            return self._values.copy(order)
        self._check_host_array(out)
        if not (out.flags.c_contiguous or out.flags.f_contiguous):
            raise RuntimeError("`out` cannot be specified when copying to non-contiguous ndarray")
        out[...] = self._values
        return out

    def set(self, arr, stream=None):
        self._check_host_array(arr)
        if not (self.flags.c_contiguous or self.flags.f_contiguous):
            raise RuntimeError("Cannot set to non-contiguous array")
        gpu.get_current().count(bytes_uploaded=self.nbytes)
        # CUDA reads pageable memory immediately, and pinned memory when the stream runs the copy.
        source = arr if memory.is_pinned(arr) else arr.copy()

        def copy_to_device():
            self._values[...] = source
            self._mark_written()

        (stream or streams.get_current_stream())._defer(copy_to_device)

    def _check_host_array(self, host):
        if not isinstance(host, np.ndarray) or host.dtype != self.dtype:
            raise TypeError(f"Expected a NumPy array of dtype {self.dtype}, got {type(host)}")
        if host.shape != self.shape:
            raise ValueError(f"Shape mismatch: {self.shape} and {host.shape}")

    def item(self):
        return self.get().item()

    def tolist(self):
        return self.get().tolist()

    def __bool__(self):
        return bool(self.get())

    def __int__(self):
        return int(self.get())

    def __float__(self):
        return float(self.get())

    def __getitem__(self, key):
        key, is_basic = _convert_index(key)
        if is_basic:
            return self._view(self._values[key])
        return self._copy_with_shadow(lambda values: values[key])

    def __setitem__(self, key, value):
        key, _ = _convert_index(key)
        gpu.get_current().count(array_operations=1)
        if not isinstance(value, ndarray):
            unwrap(self)[key] = _check_scalar(value)
            self._mark_written(key)
        elif value.dtype == self.dtype:
            unwrap(self)[key] = unwrap(value)
            self._get_shadow()[key] = value._get_shadow()
        else:
            unwrap(self)[key] = _cast(unwrap(value), self.dtype)
            self._mark_written(key)

    def fill(self, value):
        self[...] = _check_scalar(value)

    def sort(self, axis=-1):
        if not self.flags.c_contiguous:
            raise NotImplementedError("Sorting non-contiguous array is not supported.")
        try:  # Thrust's workspace. Along an axis, it sorts pairs of an index and a value.
            memory.Allocation(self.nbytes + 16 * self.size * (self.ndim > 1))
        except MemoryError:
            raise MemoryError("std::bad_alloc") from None
        unwrap(self).sort(axis, kind="stable")
        gpu.get_current().count(array_operations=1)

    def copy(self, order="C"):
        return self._copy_with_shadow(lambda values: values.copy(order))

    def astype(self, dtype, order="K", *, copy=True):
        if np.dtype(dtype) != self.dtype:
            return apply_numpy(lambda values: _cast(values, dtype, order), self)
        if not copy and self._values.astype(dtype, order, copy=False) is self._values:
            return self
        return self.copy(order)

    def view(self, dtype=None):
        if dtype is not None and np.dtype(dtype).kind not in "biufc":
            raise ValueError(f"Unsupported dtype {dtype}")
        return self._view(self._values.view(self.dtype if dtype is None else dtype))

    def reshape(self, *shape, order="C"):
        return self._view_or_copy(lambda values: values.reshape(*shape, order=order))

    def ravel(self, order="C"):
        return self._view_or_copy(lambda values: values.ravel(order))

    def transpose(self, *axes):
        return self._view(self._values.transpose(*axes))


class _Flags:
    __slots__ = ("c_contiguous", "f_contiguous")

    def __init__(self, flags):
        self.c_contiguous, self.f_contiguous = flags.c_contiguous, flags.f_contiguous

    def __getitem__(self, name):
        return {"C_CONTIGUOUS": self.c_contiguous, "F_CONTIGUOUS": self.f_contiguous}[name]


def make_view(values, owner, device_id):
    return object.__new__(ndarray)._bind(values, owner, device_id)


def from_host(values):
    """Copy `values` to new device memory, without counting a transfer."""
    values = np.asarray(values)
    result = ndarray(values.shape, values.dtype, order="F" if values.flags.fnc else "C")
    result._values[...] = values
    result._mark_written()
    return result


def unwrap(value):
    """Return the NumPy array behind a device array; raise TypeError for a host array."""
    if isinstance(value, ndarray):
        if value.data.device_id != gpu.get_current().thread.device:
            raise ValueError(f"The array is on device {value.data.device_id}, not the current one")
        streams.run_pending_work()
        return value._values
    if isinstance(value, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    if isinstance(value, (list, tuple)):
        return type(value)(map(unwrap, value))
    return value


def apply_numpy(function, *args, exact_on_floats=True, **kwargs):
    """Run a NumPy function on device arrays, and return its result as device arrays."""
    out = kwargs.pop("out", None)
    with np.errstate(all="ignore"):  # a GPU raises no floating-point warnings
        result = function(*unwrap(args), **{key: unwrap(kwargs[key]) for key in kwargs})
    gpu.get_current().count(array_operations=1)
    if isinstance(result, tuple):
        return tuple(map(from_host, result))
    if not exact_on_floats and result.dtype.kind in "fc":
        raise TypeError(
            f"{function.__name__} on floats may round differently in CuPy and NumPy: "
            "compute it in a kernel"
        )
    if out is None:
        return from_host(result)
    np.copyto(unwrap(out), result, casting="same_kind")
    out._mark_written()
    return out


def flush_subnormals(values):
    """Zero the float32 subnormals, as CuPy's kernels do when they compare or cast."""
    if getattr(values, "dtype", None) != np.float32:
        return values
    result = np.array(values)
    result[np.abs(result) < np.finfo(np.float32).tiny] *= 0
    return result


def _cast(values, dtype, order="K"):
    return flush_subnormals(flush_subnormals(values).astype(dtype, order))


def _check_scalar(value):
    if not isinstance(value, _SCALARS):
        raise TypeError(f"Unsupported type {type(value)}: expected a scalar or a device array")
    return value


def _convert_index(key):
    """Return the NumPy index for `key`, and whether it is basic indexing (a view)."""
    indices, is_basic = [], True
    for index in key if isinstance(key, tuple) else (key,):
        if isinstance(index, (ndarray, np.ndarray, list)):
            is_basic = False
            on_device = isinstance(index, ndarray)
            values = unwrap(index) if on_device else np.asarray(index)
            # Boolean indexing synchronizes to read the result's size.
            gpu.get_current().count(
                syncs=int(values.dtype == bool), bytes_uploaded=0 if on_device else values.nbytes
            )
            indices.append(values if on_device else index)
        else:
            indices.append(index)
    if not any(index is ... for index in indices):
        indices.append(...)  # so that a single element is a 0-d view, not a scalar
    return tuple(indices), is_basic


def wrap_ufunc(ufunc, exact_on_floats):
    def call(*args, out=None):
        for value in args:
            if not isinstance(value, ndarray):
                _check_scalar(value)
        if not exact_on_floats:
            return apply_numpy(ufunc, *args, out=out, exact_on_floats=False)
        return apply_numpy(lambda *values: ufunc(*map(flush_subnormals, values)), *args, out=out)

    return call


def _define_operators():
    arithmetic = {
        "add": np.add,
        "sub": np.subtract,
        "mul": np.multiply,
        "truediv": np.true_divide,
        "floordiv": np.floor_divide,
        "mod": np.remainder,
        "pow": np.power,
        "and": np.bitwise_and,
        "or": np.bitwise_or,
        "xor": np.bitwise_xor,
        "lshift": np.left_shift,
        "rshift": np.right_shift,
    }
    unary = {"neg": np.negative, "abs": np.absolute, "invert": np.invert}
    comparisons = {
        "eq": np.equal,
        "ne": np.not_equal,
        "lt": np.less,
        "le": np.less_equal,
        "gt": np.greater,
        "ge": np.greater_equal,
    }
    for name, ufunc in (arithmetic | unary | comparisons).items():
        call = wrap_ufunc(ufunc, exact_on_floats=name in comparisons)
        setattr(ndarray, f"__{name}__", call)
        if name in arithmetic:
            setattr(ndarray, f"__r{name}__", lambda self, other, call=call: call(other, self))
            setattr(
                ndarray, f"__i{name}__", lambda self, other, call=call: call(self, other, out=self)
            )


_define_operators()
