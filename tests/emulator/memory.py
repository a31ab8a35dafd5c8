"""Emulated device memory: one arena, with a shadow byte that records the state of each byte."""

import functools
import mmap
import threading
from collections import defaultdict, deque

import numpy as np

from tests.emulator import gpu, streams

UNALLOCATED, UNWRITTEN, WRITTEN, POISON = 0, 1, 2, 0xA5  # mirrored in native/memory.h

_ARENA_BYTES = 16 << 30  # address space; pages are committed on first access
_MAP_NORESERVE = 0x4000
_POOL_ROUNDING = 512
_SMALLEST_SLOT = 16 << 10
_LARGE_SLOT = 4 << 20
_QUARANTINE = 8  # freed slots per size withheld from reuse, to detect use after free


class OutOfMemoryError(MemoryError):
    """Mock of cupy.cuda.memory.OutOfMemoryError."""

    def __init__(self, size, total, limit=0):
        super().__init__(size, total, limit)

    def __str__(self):
        return "Out of memory allocating {:,} bytes (allocated so far: {:,} bytes).".format(
            *self.args
        )


class _Arena:
    def __init__(self):
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
        self._maps = [mmap.mmap(-1, _ARENA_BYTES, flags=flags) for _ in range(2)]
        self.bytes, self.shadow = (np.frombuffer(pages, np.uint8) for pages in self._maps)
        self.address, self.shadow_address = self.bytes.ctypes.data, self.shadow.ctypes.data
        self.live = {}  # offset: (size, device)
        self._next_offset = _LARGE_SLOT
        self._freed = defaultdict(deque)
        self._lock = threading.RLock()

    def allocate(self, size, device):
        slot = self._get_slot_bytes(size)
        with self._lock:
            if len(self._freed[slot]) > (_QUARANTINE if slot < _LARGE_SLOT else 0):
                offset = self._freed[slot].popleft()
            elif self._next_offset + slot <= _ARENA_BYTES:
                offset, self._next_offset = self._next_offset, self._next_offset + slot
            else:
                raise OutOfMemoryError(size, self._next_offset)
            self.live[offset] = (size, device)
        self.bytes[offset : offset + size] = POISON
        self.shadow[offset : offset + size] = UNWRITTEN
        return offset

    def free(self, offset):
        size, _ = self.live.pop(offset)
        slot = self._get_slot_bytes(size)
        if slot < _LARGE_SLOT:
            self.shadow[offset : offset + size] = UNALLOCATED
        else:
            for pages in self._maps:
                pages.madvise(mmap.MADV_DONTNEED, offset, slot)  # they read as zeros again
        self._freed[slot].append(offset)

    def get_device(self, address):
        for offset, (size, device) in self.live.copy().items():
            if 0 <= address - self.address - offset < size:
                return device
        raise ValueError(f"{address:#x} is not an address in device memory")

    @staticmethod
    def _get_slot_bytes(size):
        """Return at least twice `size`, so that an overrun does not reach another array."""
        return max(_SMALLEST_SLOT, 2 << size.bit_length())


get_arena = functools.cache(_Arena)


class Allocation:
    """Poisoned memory on the current device, freed with the last array that references it."""

    offset = None

    def __init__(self, size):
        self._gpu = machine = gpu.get_current()
        self._arena = get_arena()
        self.device = machine.thread.device
        self._rounded_size = size + -size % _POOL_ROUNDING
        limit = min(machine.memory_bytes, machine.pool_limits[self.device] or machine.memory_bytes)
        limit = machine.external_pool_bytes or limit
        streams.create_context(self.device)
        with machine.lock:
            if machine.used_bytes[self.device] + self._rounded_size > limit:
                raise OutOfMemoryError(self._rounded_size, machine.used_bytes[self.device], limit)
            self.offset = self._arena.allocate(size, self.device)
            self._record_usage(self._rounded_size)

    def __del__(self):
        if self.offset is not None:
            self._arena.free(self.offset)
            self._record_usage(-self._rounded_size)

    def _record_usage(self, delta):
        with self._gpu.lock:
            counters = self._gpu.counters
            self._gpu.used_bytes[self.device] += delta
            counters.live_bytes += delta
            counters.peak_bytes = max(counters.peak_bytes, counters.live_bytes)


class MemoryPool:
    """Mock of CuPy's default pool that does not cache freed blocks."""

    def malloc(self, size):
        return Allocation(size)

    def used_bytes(self):
        machine = gpu.get_current()
        return machine.used_bytes[machine.thread.device]

    def total_bytes(self):
        return self.used_bytes()

    def free_bytes(self):
        return 0

    def free_all_blocks(self):
        """Do nothing: no freed block is cached."""

    def get_limit(self):
        machine = gpu.get_current()
        return machine.pool_limits[machine.thread.device]

    def set_limit(self, size=None):
        machine = gpu.get_current()
        machine.pool_limits[machine.thread.device] = size or 0


def allocate(size):
    return Allocation(size)


def get_allocator():
    return allocate if gpu.get_current().external_pool_bytes else MemoryPool().malloc


class _PinnedBytes(bytearray):
    """Marks host memory from which copies are asynchronous."""


def empty_pinned(shape, dtype=float):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.ndarray(shape, dtype, buffer=_PinnedBytes(size))


def is_pinned(host):
    while isinstance(host, np.ndarray):
        host = host.base
    return isinstance(host, _PinnedBytes)
