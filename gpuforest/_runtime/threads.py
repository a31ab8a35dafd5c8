"""The thread pool that runs compiled loops.

Numba's threading layers can deadlock after a fork or when called from several threads, so the loops
release the GIL and run on a `ThreadPoolExecutor`.
"""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from typing import Any

import joblib
import numpy as np

_MAX_THREADS = 1024  # the pool starts a thread only when all others are busy


def resolve_thread_count(n_jobs: int | None) -> int:
    """Return the thread count for `n_jobs`: None and -1 are all usable cores, -2 all but one."""
    if n_jobs is not None and n_jobs > 0:
        return int(n_jobs)
    cores = _count_usable_cores(os.getpid())
    return cores if n_jobs is None else max(1, cores + 1 + int(n_jobs))


@cache
def _count_usable_cores(process_id: int) -> int:
    # joblib passes each worker process its CPU quota in this variable.
    quota = os.environ.get("NUMBA_NUM_THREADS", "")
    cores = joblib.cpu_count()
    return max(1, min(cores, int(quota))) if quota.isdigit() else cores


@cache
def _get_pool(process_id: int) -> ThreadPoolExecutor:
    """Return this process's pool. Threads do not survive a fork, hence the cache key."""
    return ThreadPoolExecutor(_MAX_THREADS, thread_name_prefix="gpuforest")


def make_cancel_flag() -> np.ndarray:
    """Return a byte that compiled loops poll, and `parallel_map` sets on an error or Ctrl-C."""
    return np.zeros(1, np.uint8)


def parallel_map[Item, Result](
    task: Callable[[Item], Result],
    items: Sequence[Item],
    n_threads: int,
    cancel: np.ndarray | None = None,
) -> list[Result]:
    """Return `[task(item) for item in items]`. No task is running when this returns or raises.

    With a `cancel` flag the calling thread only waits, so it handles Ctrl-C immediately. Without
    one it also runs tasks, which should then be short.
    """
    n_threads = min(n_threads, len(items))
    if n_threads <= 1 and cancel is None:
        return [task(item) for item in items]
    stop = make_cancel_flag() if cancel is None else cancel
    results: list[Any] = [None] * len(items)
    pending = iter(range(len(items)))
    lock = threading.Lock()

    def run_worker() -> None:
        try:
            while not stop[0]:
                with lock:
                    index = next(pending, None)
                if index is None:
                    return
                results[index] = task(items[index])
        except BaseException:
            stop[0] = 1
            raise

    pool = _get_pool(os.getpid())
    workers = []
    try:
        for _ in range(n_threads - (cancel is None)):
            workers.append(pool.submit(run_worker))
        if cancel is None:
            run_worker()
        while wait(workers, timeout=0.2).not_done:  # Windows cannot interrupt an untimed wait
            pass
    except BaseException:
        stop[0] = 1
        wait(workers)
        raise
    for worker in workers:
        worker.result()
    return results


def make_slices(n_items: int, size: int) -> list[slice]:
    """Split range(n_items) into consecutive slices of at most `size` items."""
    return [slice(first, min(first + size, n_items)) for first in range(0, n_items, size)]
