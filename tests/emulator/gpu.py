"""State of the emulated machine: devices, settings and counters."""

import random
import threading
from collections import Counter
from dataclasses import dataclass, field

# A T4's limits, but with few multiprocessors, so that small inputs saturate them.
NAME = "Emulated T4"
MULTIPROCESSORS = 2
MEMORY_BYTES = 15 << 30
MAX_BLOCKS = 2**31 - 1
MAX_THREADS = 1024
MAX_ARGUMENT_BYTES = 4096
DEFAULT_SHARED_BYTES = 48 << 10
OPT_IN_SHARED_BYTES = 64 << 10


@dataclass
class Counters:
    launches: Counter = field(default_factory=Counter)  # by kernel name
    array_operations: int = 0  # calls that launch CuPy's built-in kernels
    syncs: int = 0
    bytes_uploaded: int = 0
    bytes_downloaded: int = 0
    live_bytes: int = 0  # rounded up to 512 for each array, as in CuPy's pool
    peak_bytes: int = 0

    def reset(self):
        """Reset the counters, except for the bytes of live arrays."""
        self.launches = Counter()
        self.array_operations = self.syncs = self.bytes_uploaded = self.bytes_downloaded = 0
        self.peak_bytes = self.live_bytes


class _ThreadState(threading.local):
    def __init__(self):
        self.device = 0
        self.outer_devices = []  # restored by the enclosing `with` blocks
        self.streams = {}  # current stream by device


class Gpu:
    def __init__(self, seed, memory_bytes, devices):
        self.counters = Counters()
        self.compiled = []  # (source, options) of each requested module
        self.steps_per_block = 2 * 10**9  # accesses and barriers before "infinite loop"
        self.memory_bytes = MEMORY_BYTES if memory_bytes is None else memory_bytes
        self.devices = devices
        self.used_bytes = [0] * devices
        self.pool_limits = [0] * devices
        self.contexts = set()  # devices on which the process has a context
        self.context_errors = {}  # by device, the status with which creating a context fails
        self.external_pool_bytes = None  # reserved by an external allocator such as RMM
        self.random = random.Random(seed)
        self.thread = _ThreadState()
        self.null_streams = {}
        self.busy_streams = set()
        # Reentrant, because the garbage collector may free an array at any moment.
        self.lock = threading.RLock()

    def count(self, **increments):
        with self.lock:
            for name, increment in increments.items():
                setattr(self.counters, name, getattr(self.counters, name) + increment)


active_gpus = []  # innermost last


def get_current():
    if not active_gpus:
        raise RuntimeError("the mock CuPy was used outside emulated_gpu()")
    return active_gpus[-1]
