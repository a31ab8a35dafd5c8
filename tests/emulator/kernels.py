"""Mocks of cupy.RawModule and cupy.RawKernel."""

import ctypes
import threading

import numpy as np

from tests.emulator import build, gpu, memory, streams
from tests.emulator.array import ndarray

_launch_lock = threading.Lock()


class KernelError(RuntimeError):
    """A kernel or its launch configuration is invalid or has undefined behaviour on a GPU."""


class _Launch(ctypes.Structure):
    """Mirrors Launch in native/fibers.h."""

    _fields_ = (
        ("get_info", ctypes.c_void_p),
        ("arguments", ctypes.POINTER(ctypes.c_char_p)),
        ("argument_sizes", ctypes.POINTER(ctypes.c_uint64)),
        ("argument_count", ctypes.c_uint64),
        ("blocks", ctypes.c_uint64),
        ("threads", ctypes.c_uint64),
        ("dynamic_shared_bytes", ctypes.c_uint64),
        ("shared_bytes_allowed", ctypes.c_uint64),
        ("seed", ctypes.c_uint64),
        ("steps_per_block", ctypes.c_uint64),
        ("memory", ctypes.c_uint64),
        ("shadow", ctypes.c_uint64),
        ("memory_bytes", ctypes.c_uint64),
        ("fault_offset", ctypes.c_uint64),
        ("fault", ctypes.c_char * 512),
    )


class RawModule:
    def __init__(self, code=None, *, options=()):
        if not isinstance(code, str) or not isinstance(options, tuple):
            raise TypeError("code must be a str, and options a tuple")
        self.code, self.options = code, options
        gpu.get_current().compiled.append((code, options))

    def compile(self):
        build.load_kernel_library(self.code, self.options)

    def get_function(self, name):
        return RawKernel(build.load_kernel_library(self.code, self.options), name)


class RawKernel:
    def __init__(self, library, name):
        self.name, self._library = name, library
        if not hasattr(library, f"emu_get_info_{name}"):
            raise KernelError(f"{name}: the module has no such kernel")
        self._get_info = ctypes.cast(library[f"emu_get_info_{name}"], ctypes.c_void_p)
        self._opt_in_bytes = None

    @property
    def max_dynamic_shared_size_bytes(self):
        return gpu.DEFAULT_SHARED_BYTES if self._opt_in_bytes is None else self._opt_in_bytes

    @max_dynamic_shared_size_bytes.setter
    def max_dynamic_shared_size_bytes(self, size):
        self._check_limit(size, gpu.OPT_IN_SHARED_BYTES, "bytes of shared memory")
        self._opt_in_bytes = size

    def __call__(self, grid, block, args, *, shared_mem=0):
        (blocks,), (threads,) = grid, block
        blocks, threads = max(blocks, 1), max(threads, 1)  # as CuPy does
        values = [self._encode_argument(argument) for argument in args]
        self._check_limit(blocks, gpu.MAX_BLOCKS, "blocks")
        self._check_limit(threads, gpu.MAX_THREADS, "threads")
        self._check_limit(shared_mem, self.max_dynamic_shared_size_bytes, "bytes of shared memory")
        self._check_limit(sum(map(len, values)), gpu.MAX_ARGUMENT_BYTES, "bytes of arguments")
        streams.run_pending_work()

        machine, arena = gpu.get_current(), memory.get_arena()
        launch = _Launch(
            get_info=self._get_info,
            arguments=(ctypes.c_char_p * len(values))(*values),
            argument_sizes=(ctypes.c_uint64 * len(values))(*map(len, values)),
            argument_count=len(values),
            blocks=blocks,
            threads=threads,
            dynamic_shared_bytes=shared_mem,
            shared_bytes_allowed=(
                gpu.DEFAULT_SHARED_BYTES if self._opt_in_bytes is None else gpu.OPT_IN_SHARED_BYTES
            ),
            seed=machine.random.getrandbits(64),
            steps_per_block=machine.steps_per_block,
            memory=arena.address,
            shadow=arena.shadow_address,
            memory_bytes=arena.bytes.size,
        )
        with _launch_lock:
            machine.counters.launches[self.name] += 1
            build.load_runtime_library().emu_launch(ctypes.byref(launch))
        if launch.fault:
            lines = build.find_source_lines(self._library, launch.fault_offset)
            location = f" (at {', from '.join(lines)})" if lines else ""
            raise KernelError(f"{self.name}: {launch.fault.decode()}{location}")

    def _check_limit(self, value, limit, unit):
        if not 0 <= value <= limit:
            raise KernelError(f"{self.name}: {value} {unit} are over the limit of {limit}")

    def _encode_argument(self, argument):
        if argument is None:
            return bytes(8)
        if isinstance(argument, ndarray):
            if argument.size and argument.data.device_id != gpu.get_current().thread.device:
                raise KernelError(f"{self.name}: an argument is on another device")
            return argument.data.ptr.to_bytes(8, "little")
        if isinstance(argument, (int, float, np.generic, np.ndarray)) and np.size(argument) == 1:
            return np.asarray(argument).tobytes()  # Python scalars are passed as 64 bits
        raise TypeError(f"{self.name}: {type(argument)} cannot be passed to a kernel")
