"""Helpers for arrays that may be on the host or on a device."""

import sys
from typing import Any

import numpy as np

from gpuforest._runtime.cuda_context import use_device

type Array = Any  # a NumPy or a CuPy array
DLPACK_CUDA = (2, 13)  # the DLDeviceType values kDLCUDA and kDLCUDAManaged


def is_on_device(array: Array) -> bool:
    # CuPy's `__cuda_array_interface__` calls into CUDA, which fails in a forked child.
    cupy = sys.modules.get("cupy")
    is_cupy = cupy is not None and isinstance(array, cupy.ndarray)
    return is_cupy or hasattr(array, "__cuda_array_interface__")


def to_host(array: Array) -> np.ndarray:
    if not is_on_device(array):
        return array

    with use_device(array.device.id):
        return array.get()  # sync


def get_array_module(array: Array) -> Any:
    """Return CuPy for a device array, else NumPy."""
    return sys.modules["cupy"] if is_on_device(array) else np


def ceil_div(numerator: int, denominator: int) -> int:
    """Return the quotient, rounded up."""
    return -(-numerator // denominator)
