"""The mock modules that replace CuPy's in sys.modules."""

import importlib.machinery
import importlib.util
from types import SimpleNamespace

import numpy as np

from tests.emulator import array, build, gpu, kernels, memory, routines, streams

_CUDA_VERSION = 12090
_SCALAR_TYPES = "bool_ int8 int16 int32 int64 uint8 uint16 uint32 uint64 float32 float64"


def _get_device_properties(device, /):
    return {
        "name": gpu.NAME.encode(),
        "major": 7,
        "minor": 5,
        "multiProcessorCount": gpu.MULTIPROCESSORS,
        "sharedMemPerBlock": gpu.DEFAULT_SHARED_BYTES,
        "sharedMemPerBlockOptin": gpu.OPT_IN_SHARED_BYTES,
        "totalGlobalMem": gpu.get_current().memory_bytes,
    }


MODULE_CONTENTS = {
    "cupy": {
        **routines.FUNCTIONS,
        **{name: getattr(np, name) for name in _SCALAR_TYPES.split()},
        "ndarray": array.ndarray,
        "RawModule": kernels.RawModule,
        "get_default_memory_pool": lambda: memory.MemoryPool(),
    },
    "cupy.cuda": {
        "Device": streams.Device,
        "Stream": streams.Stream,
        "Event": streams.Event,
        "MemoryPool": memory.MemoryPool,
        "alloc": memory.allocate,
        "get_allocator": memory.get_allocator,
        "get_current_stream": streams.get_current_stream,
        "get_elapsed_time": streams.get_elapsed_time,
    },
    "cupy.cuda.compiler": {"CompileException": build.CompileException},
    "cupy.cuda.memory": {"OutOfMemoryError": memory.OutOfMemoryError},
    "cupy.cuda.nvrtc": {"getVersion": lambda: (12, 9)},
    "cupy.cuda.runtime": {
        "CUDARuntimeError": streams.CUDARuntimeError,
        "deviceSynchronize": lambda: streams.Device().synchronize(),
        "driverGetVersion": lambda: _CUDA_VERSION,
        "getDevice": lambda: gpu.get_current().thread.device,
        "getDeviceCount": lambda: gpu.get_current().devices,
        "getDeviceProperties": _get_device_properties,
        "memGetInfo": lambda: streams.Device().mem_info,
        "pointerGetAttributes": lambda ptr: SimpleNamespace(
            device=memory.get_arena().get_device(ptr)
        ),
        "runtimeGetVersion": lambda: _CUDA_VERSION,
        "setDevice": streams.set_device,
    },
    "cupyx": {"empty_pinned": memory.empty_pinned},
    "cupyx.scipy": {},
    "cupyx.scipy.sparse": {"csr_matrix": routines.csr_matrix, "issparse": routines.issparse},
}


def make_modules():
    modules = {}
    for name, contents in MODULE_CONTENTS.items():
        spec = importlib.machinery.ModuleSpec(name, loader=None, is_package=True)
        modules[name] = module = importlib.util.module_from_spec(spec)
        vars(module).update(contents)
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(modules[parent], child, module)
    return modules
