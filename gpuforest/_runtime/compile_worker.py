"""A second process that compiles into the disk cache while this one compiles something else.

Numba holds a global lock while it compiles, so threads cannot share the work. The worker is only
an optimization: this process compiles whatever it does not find in the cache.
"""

import atexit
import multiprocessing
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numba

_MODULE = "gpuforest.precompile.worker"  # not the user's script, which needs no `__main__` guard
_TIMEOUT_SECONDS = 30  # of the wait for one function
_POLL_SECONDS = 0.02

reports_misses = False  # True in the worker
_offers: list[object] = []  # one per active `start_on_cache_miss` block
_workers: dict[int, "_Worker"] = {}  # by the ID of the process that started it


class _Worker:
    def __init__(self) -> None:
        self.current_entry: str | None = None  # the name of the cache file that it is compiling
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "NUMBA_CACHE_DIR": numba.config.CACHE_DIR,
        }
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", _MODULE],
            env=environment,
            bufsize=0,  # a forked child would inherit the lock of a buffer while it is held
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
        threading.Thread(target=self._read_output, name="gpuforest-worker", daemon=True).start()

    def _read_output(self) -> None:
        assert self.process.stdout is not None
        with self.process:
            for line in self.process.stdout:
                self.current_entry = line.decode(errors="replace").strip()
            self.current_entry = None

    def wait_for_entry(self, path: Path) -> None:
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while self.current_entry == path.name and not path.exists() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)


@contextmanager
def start_on_cache_miss() -> Iterator[None]:
    """Let a cache miss inside this block start the worker, at most once per process."""
    _offers.append(offer := object())
    try:
        yield
    finally:
        _offers.remove(offer)


def handle_cache_miss(path: Path) -> None:
    """Start the worker if it is offered, and wait if it is compiling the cache file `path`."""
    if reports_misses:
        print(path.name, flush=True)  # raises if the parent was killed, which ends the worker
        return
    if _offers and _get_worker() is None and _can_start_worker(path.parent):
        with suppress(OSError, RuntimeError):  # at a limit on processes or threads
            _workers[os.getpid()] = _Worker()
    if worker := _get_worker():
        worker.wait_for_entry(path)


def _can_start_worker(cache_directory: Path) -> bool:
    # In a frozen or embedding application, `sys.executable` would start that application again.
    is_python = Path(sys.executable or "").name.lower().startswith("python")
    if not is_python or getattr(sys, "frozen", False):
        return False
    if multiprocessing.parent_process() is not None:  # its pool already occupies the cores
        return False
    with suppress(OSError):
        cache_directory.mkdir(parents=True, exist_ok=True)
    return cache_directory.is_dir() and os.access(cache_directory, os.W_OK)


def _get_worker() -> _Worker | None:
    return _workers.get(os.getpid())


@atexit.register
def stop_worker() -> None:
    """Kill the worker that this process started, and wait until it has exited."""
    if worker := _get_worker():
        worker.process.kill()
        worker.process.wait()
