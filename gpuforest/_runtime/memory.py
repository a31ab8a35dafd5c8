"""The size of the host's memory."""

import os
import sys
from contextlib import suppress
from pathlib import Path

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def get_host_memory_bytes() -> int:
    """Return the size above which an allocation could succeed and its use kill the process."""
    if sys.platform == "win32":  # Windows does not overcommit, so the allocation itself fails
        return sys.maxsize
    physical_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):  # the file is absent, or contains "max"
        return min(physical_bytes, int(_CONTAINER_LIMIT.read_text("ascii")))
    return physical_bytes
