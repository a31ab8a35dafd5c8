"""Mock devices, streams and events.

Kernels run synchronously, so that an error is raised at the launch that caused it. Copies from
pinned memory run as late as CUDA allows, which exposes a missing wait or an early buffer reuse.
"""

import time
from collections import deque

from tests.emulator import gpu

_INVALID_DEVICE, _INVALID_HANDLE = 101, 400


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"CUDA error {status}")
        self.status = status


def create_context(device):
    machine = gpu.get_current()
    if device not in machine.contexts and device in machine.context_errors:
        raise CUDARuntimeError(machine.context_errors[device])
    machine.contexts.add(device)


def set_device(device, /):
    """Set the current device and, as CUDA 12 does, create its context."""
    if not 0 <= device < gpu.get_current().devices:
        raise CUDARuntimeError(_INVALID_DEVICE)
    create_context(device)
    gpu.get_current().thread.device = device


class Driver:
    """Mock of libcuda."""

    def cuDevicePrimaryCtxGetState(self, device, flags, is_active):
        is_active[0] = device in gpu.get_current().contexts
        return 0


class Device:
    def __init__(self, device=None):
        self.id = gpu.get_current().thread.device if device is None else int(device)

    def __int__(self):
        return self.id

    def __eq__(self, other):
        return isinstance(other, Device) and other.id == self.id

    def __hash__(self):
        return self.id

    def __enter__(self):
        thread = gpu.get_current().thread
        thread.outer_devices.append(thread.device)
        return self.use()

    def __exit__(self, *exception):
        set_device(gpu.get_current().thread.outer_devices.pop())

    def use(self):
        set_device(self.id)
        return self

    def synchronize(self):
        machine = gpu.get_current()
        machine.count(syncs=1)
        for stream in machine.busy_streams.copy():
            if stream.device_id == self.id:
                stream._run()

    @property
    def mem_info(self):
        machine = gpu.get_current()
        create_context(self.id)
        reserved_bytes = machine.external_pool_bytes or machine.used_bytes[self.id]
        return machine.memory_bytes - reserved_bytes, machine.memory_bytes


class Stream:
    def __init__(self, null=False, non_blocking=False):
        self._gpu = gpu.get_current()
        self.device_id = self._gpu.thread.device
        self.ptr = 0 if null else id(self)
        self.is_non_blocking = non_blocking
        self._queue = deque()
        self._queued = self._finished = 0
        self._outer = []
        self._is_synchronized = True

    def __enter__(self):
        self._outer.append(get_current_stream())
        return self.use()

    def __exit__(self, *exception):
        self._outer.pop().use()

    def use(self):
        self._require_current_device()
        self._gpu.thread.streams[self.device_id] = self
        return self

    def synchronize(self):
        self._gpu.count(syncs=1)
        self._run()
        self._is_synchronized = True

    @property
    def done(self):
        """False until the host has synchronized with the last operation, even if it finished."""
        return self._is_synchronized and not self._queue

    def record(self, event=None):
        event = event or Event(disable_timing=True)
        event.record(self)
        return event

    def wait_event(self, event):
        if event._stream is not None:
            stream, position = event._stream, event._position
            self._defer(lambda: stream._run(position))

    def _require_current_device(self):
        if self.device_id != self._gpu.thread.device:
            raise CUDARuntimeError(_INVALID_HANDLE)

    def _defer(self, operation):
        with self._gpu.lock:
            self._queue.append(operation)
            self._queued += 1
            self._gpu.busy_streams.add(self)

    def _run(self, position=None):
        with self._gpu.lock:
            while self._queue and (position is None or self._finished < position):
                self._finished += 1
                self._queue.popleft()()
            if not self._queue:
                self._gpu.busy_streams.discard(self)


class Event:
    def __init__(self, block=False, disable_timing=False):
        self._timed = not disable_timing
        self._stream = None

    def record(self, stream=None):
        stream = stream or get_current_stream()
        stream._require_current_device()
        self._stream, self._position, self._time = stream, stream._queued, time.perf_counter()

    def synchronize(self):
        gpu.get_current().count(syncs=1)
        if self._stream is not None:
            self._stream._run(self._position)


def get_elapsed_time(start_event, end_event):
    if not (start_event._timed and end_event._timed):
        raise CUDARuntimeError(_INVALID_HANDLE)
    return (end_event._time - start_event._time) * 1000


def get_current_stream():
    machine = gpu.get_current()
    device = machine.thread.device
    if device not in machine.null_streams:
        machine.null_streams.setdefault(device, Stream(null=True))
    return machine.thread.streams.get(device) or machine.null_streams[device]


def run_pending_work(stream=None):
    """Run every queued operation that must finish before the next one on `stream` starts."""
    stream = stream or get_current_stream()
    stream._is_synchronized = False
    busy = gpu.get_current().busy_streams
    for other in busy.copy():
        # The null stream and the blocking streams of a device wait for each other.
        is_implicitly_ordered = other.device_id == stream.device_id and 0 in (other.ptr, stream.ptr)
        if other is stream or (
            is_implicitly_ordered and not other.is_non_blocking and not stream.is_non_blocking
        ):
            other._run()
