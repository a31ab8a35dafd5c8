"""The message that tells an interactive user why a first call is slow."""

import multiprocessing
import sys
import threading
from contextlib import suppress

MESSAGE = (
    "gpuforest: compiling for this first call, which takes a few seconds. "
    "`python -m gpuforest precompile` compiles ahead of time."
)
_shown = threading.Lock()  # acquired by the first caller, and never released


def show_compile_notice() -> None:
    """Print MESSAGE once per process, if standard error is a terminal or a notebook."""
    with suppress(AttributeError, OSError, ValueError):  # the stream may be None or closed
        if _is_interactive() and _shown.acquire(blocking=False):
            print(MESSAGE, file=sys.stderr, flush=True)


def _is_interactive() -> bool:
    if multiprocessing.parent_process() is not None:  # every worker of a pool would print it
        return False
    streams = type(sys.stderr).__mro__
    return sys.stderr.isatty() or any(cls.__module__ == "ipykernel.iostream" for cls in streams)
