"""Kernel launches with validated arguments.

CuPy does not check a kernel's arguments: a wrong count, width or layout silently produces wrong
results. Every launch is therefore checked against the declarations in the kernel's source.
"""

import os
import threading
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from gpuforest._runtime import cuda_runtime
from gpuforest._runtime.compile_notice import show_compile_notice
from gpuforest._runtime.cuda_context import use_device
from gpuforest._runtime.threads import resolve_thread_count
from gpuforest.backends.cuda.argument_types import ArgumentType, PointerType, Struct, StructType
from gpuforest.backends.cuda.declarations import Declarations
from gpuforest.backends.cuda.source import get_compiler_options, load_source

_NOTICE_SECONDS = 0.5  # longer than loading a program from CuPy's disk cache


@dataclass
class _Kernel:
    function: Any
    parameters: dict[str, ArgumentType]
    shared_bytes_allowed: int = 0


class Program:
    """The kernels of one source on the current device. They compile on a background thread."""

    def __init__(self, source: str, /, **defines: int | str) -> None:
        cp = cuda_runtime.import_cupy()
        self.device: int = cp.cuda.runtime.getDevice()
        self.array_type: Any = cp.ndarray
        self._module = cp.RawModule(code=source, options=get_compiler_options(defines))
        self._declarations = Declarations(source, defines)
        self._kernels: dict[str, _Kernel] = {}
        self._lock = threading.Lock()
        self._compilation: Future[None] | None = None

    def start_compilation(self) -> Future[None]:
        """Start to compile the source, if that has not started. The first launch waits for it."""
        with self._lock:
            if self._compilation is None:
                self._compilation = _get_compiler_pool(os.getpid()).submit(self._compile)
            return self._compilation

    def launch(
        self, name: str, blocks: int, threads: int, *args: Any, shared_bytes: int = 0
    ) -> None:
        """Queue a kernel on the current stream, with `shared_bytes` of dynamic shared memory."""
        kernel = self._kernels.get(name) or self._load_kernel(name)
        if len(args) != len(kernel.parameters):
            raise TypeError(
                f"{name} takes {len(kernel.parameters)} arguments "
                f"({', '.join(kernel.parameters)}), not {len(args)}"
            )
        converted = self._convert_values(name, kernel.parameters, args)
        if not 0 <= blocks < 2**31 or threads < 1 or shared_bytes < 0:
            raise ValueError(
                f"{name} cannot run as {blocks} blocks of {threads} threads "
                f"with {shared_bytes} shared bytes"
            )
        if blocks == 0:  # CuPy would run one block
            return
        if shared_bytes > kernel.shared_bytes_allowed:
            self._allow_shared_bytes(kernel, int(shared_bytes))
        kernel.function((int(blocks),), (int(threads),), converted, shared_mem=int(shared_bytes))

    def make_struct(self, name: str, /, **fields: Any) -> Struct:
        """Build a by-value argument. Every field is required, and checked like an argument."""
        layout = self._declarations.get_struct_type(name)
        if fields.keys() != layout.fields.keys():
            missing = [key for key in layout.fields if key not in fields]
            unknown = [key for key in fields if key not in layout.fields]
            raise TypeError(f"struct {name}: missing fields {missing}, unknown fields {unknown}")
        values = self._convert_values(
            f"struct {name}", layout.fields, tuple(fields[key] for key in layout.fields)
        )
        record = np.zeros(1, layout.dtype)
        for (key, expected_type), value in zip(layout.fields.items(), values, strict=True):
            if not isinstance(expected_type, PointerType):
                record[key] = (
                    value.view(expected_type.dtype)
                    if isinstance(expected_type, StructType)
                    else value
                )
            elif value is not None:
                record[key] = value.data.ptr
        # A void dtype, since CuPy takes tens of microseconds per launch to describe the fields.
        return Struct(layout, record.view(f"V{record.itemsize}"), fields)

    def get_struct_dtype(self, name: str) -> np.dtype[Any]:
        """Return the NumPy dtype that has a struct's layout; its pointers become uint64."""
        return self._declarations.get_struct_type(name).dtype

    def _convert_values(
        self, owner: str, variables: dict[str, ArgumentType], values: tuple[Any, ...]
    ) -> tuple[Any, ...]:
        converted = []
        for (name, expected_type), value in zip(variables.items(), values, strict=True):
            try:
                converted.append(expected_type.convert(value, self))
            except TypeError as error:
                raise TypeError(f"{owner}: `{name}` {error}") from None
        return tuple(converted)

    def _compile(self) -> None:
        with use_device(self.device):
            self._module.compile()

    def _load_kernel(self, name: str) -> _Kernel:
        # After a failure, `get_function` compiles again and raises the error on this thread.
        while wait([self.start_compilation()], _NOTICE_SECONDS).not_done:
            show_compile_notice()
        with self._lock:
            if name not in self._kernels:
                parameters = self._declarations.parse_parameters(name)
                self._kernels[name] = _Kernel(self._module.get_function(name), parameters)
            return self._kernels[name]

    def _allow_shared_bytes(self, kernel: _Kernel, shared_bytes: int) -> None:
        # Opt in at any size, because static shared memory counts towards the default 48 KB too.
        # The allowance only grows: another thread may be about to launch with the larger one.
        with self._lock:
            if shared_bytes > kernel.shared_bytes_allowed:
                kernel.function.max_dynamic_shared_size_bytes = shared_bytes
                kernel.shared_bytes_allowed = shared_bytes


_programs: dict[tuple[Any, ...], Program] = {}


@cache
def _get_compiler_pool(process_id: int) -> ThreadPoolExecutor:
    """Return this process's pool. NVRTC is thread-safe, and CuPy calls it without the GIL."""
    return ThreadPoolExecutor(resolve_thread_count(None), thread_name_prefix="gpuforest-nvrtc")


def get_program(stage: str, /, **defines: int | str) -> Program:
    """Return the kernels of `gpuforest/kernels/<stage>.cu` for the current device."""
    device = cuda_runtime.import_cupy().cuda.runtime.getDevice()
    key = (os.getpid(), device, stage, frozenset(defines.items()))
    return _programs.get(key) or _programs.setdefault(key, Program(load_source(stage), **defines))


def clear_caches() -> None:
    """Wait for the running compilations, and clear the cached programs and sources."""
    _get_compiler_pool(os.getpid()).shutdown(cancel_futures=True)
    _get_compiler_pool.cache_clear()
    _programs.clear()
    load_source.cache_clear()
