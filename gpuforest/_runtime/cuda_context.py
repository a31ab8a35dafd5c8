"""Device selection that creates no context on any other GPU.

From CUDA 12, `cudaSetDevice` creates a context, which takes hundreds of megabytes and fails on a
full or exclusive GPU. `cupy.cuda.Device` calls it on exit for the previous device, by default 0.
"""

import ctypes
import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any


@contextmanager
def use_device(ordinal: int) -> Iterator[None]:
    """Make GPU `ordinal` current. The previous device is restored only if it has a context."""
    cuda = importlib.import_module("cupy").cuda.runtime
    previous_ordinal = cuda.getDevice()
    cuda.setDevice(ordinal)
    try:
        yield
    finally:
        if previous_ordinal != ordinal and _has_context(previous_ordinal):
            cuda.setDevice(previous_ordinal)


@cache
def load_driver() -> Any:
    """Return the CUDA driver library, since CuPy does not wrap `cuDevicePrimaryCtxGetState`."""
    return ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")


def _has_context(ordinal: int) -> bool:
    flags, is_active = ctypes.c_uint(), ctypes.c_int()
    status = load_driver().cuDevicePrimaryCtxGetState(
        ordinal, ctypes.pointer(flags), ctypes.pointer(is_active)
    )
    return status != 0 or bool(is_active.value)
