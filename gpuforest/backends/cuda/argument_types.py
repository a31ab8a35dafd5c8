"""The C++ types of kernel arguments. Each validates a Python value and converts it for CuPy."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np


class LaunchTarget(Protocol):
    """The device that a pointer argument must be on, and the class of its arrays."""

    device: int
    array_type: Any


@dataclass(frozen=True)
class IntegerType:
    dtype: np.dtype[Any]
    min_value: int
    max_value: int

    def convert(self, value: Any, target: LaunchTarget) -> Any:
        if not isinstance(value, (int, np.integer, np.bool_)):
            raise TypeError(f"must be an integer, not {type(value).__name__}")
        if not self.min_value <= int(value) <= self.max_value:
            raise TypeError(f"must fit in {self.dtype}, got {value}")
        return self.dtype.type(value)


@dataclass(frozen=True)
class FloatType:
    dtype: np.dtype[Any]
    max_value: float

    def convert(self, value: Any, target: LaunchTarget) -> Any:
        if not isinstance(value, (float, int, np.floating, np.integer)):
            raise TypeError(f"must be a number, not {type(value).__name__}")
        if self.max_value < abs(value if isinstance(value, int) else float(value)) < float("inf"):
            raise TypeError(f"must fit in {self.dtype}, got {value}")
        return self.dtype.type(value)


@dataclass(frozen=True)
class PointerType:
    pointee: np.dtype[Any]
    dtype: np.dtype[Any] = field(default=np.dtype(np.uint64), init=False)

    def convert(self, value: Any, target: LaunchTarget) -> Any:
        if value is None:
            return None
        if not isinstance(value, target.array_type):
            actual = type(value)
            raise TypeError(f"must be a device array, not {actual.__module__}.{actual.__name__}")
        if self.pointee.names is None:
            if value.dtype != self.pointee:
                raise TypeError(f"must have dtype {self.pointee}, not {value.dtype}")
        elif (
            value.dtype.kind not in "iu"
            or value.ndim == 0
            or value.shape[-1] * value.itemsize != self.pointee.itemsize
        ):
            raise TypeError(
                f"must be an integer array whose last axis spans {self.pointee.itemsize} bytes, "
                f"not {value.dtype} of shape {value.shape}"
            )
        if not value.flags.c_contiguous:
            raise TypeError("must be C-contiguous")
        if value.data.device_id != target.device and value.size:
            raise TypeError(f"must be on GPU {target.device}, not GPU {value.data.device_id}")
        return value


@dataclass(frozen=True)
class StructType:
    name: str
    fields: dict[str, ArgumentType]
    dtype: np.dtype[Any]
    alignment: int

    def convert(self, value: Any, target: LaunchTarget) -> Any:
        if not isinstance(value, Struct):
            raise TypeError(f"must be a struct {self.name}, not {type(value).__name__}")
        # Equal layouts suffice, so that stages that include the same header can share a struct.
        if value.layout is not self and value.layout != self:
            raise TypeError(f"must be this program's struct {self.name}, not {value.layout.name}")
        return value.record


type ArgumentType = IntegerType | FloatType | PointerType | StructType

# The typedefs of kernels/types.cuh.
SCALAR_TYPES: dict[str, IntegerType | FloatType] = {
    **{f"u{n}": IntegerType(np.dtype(f"uint{n}"), 0, 2**n - 1) for n in (8, 16, 32, 64)},
    **{
        f"i{n}": IntegerType(np.dtype(f"int{n}"), -(2 ** (n - 1)), 2 ** (n - 1) - 1)
        for n in (8, 16, 32, 64)
    },
    **{
        f"f{n}": FloatType(np.dtype(f"f{n // 8}"), float(np.finfo(f"f{n // 8}").max))
        for n in (32, 64)
    },
}


@dataclass(frozen=True, eq=False)
class Struct:
    """A struct argument, passed by value. `Program.make_struct` builds it."""

    layout: StructType
    record: np.ndarray[Any, Any]  # CuPy passes the bytes of a host array of size one by value
    fields: Mapping[str, Any]  # keeps alive the arrays whose addresses are in `record`
