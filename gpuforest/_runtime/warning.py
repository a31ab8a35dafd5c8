"""Warnings attributed to the caller's line, at any call depth."""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import joblib
import sklearn

# Frames in these files are not the user's code. A prefix must be shorter than the file name that it
# matches, so contextlib's has no suffix.
_SKIPPED_PREFIXES = (
    str(Path(__file__).parents[1]) + os.sep,
    str(Path(sklearn.__file__).parent) + os.sep,
    str(Path(joblib.__file__).parent) + os.sep,
    contextlib.__file__.removesuffix(".py"),
)

type DeferredWarning = tuple[str, type[Warning]]

_deferred: ContextVar[list[DeferredWarning] | None] = ContextVar("deferred", default=None)


def warn_caller(message: str, category: type[Warning] = UserWarning) -> None:
    """Issue a warning at the first stack frame outside this package, scikit-learn and joblib."""
    if (deferred := _deferred.get()) is not None:
        deferred.append((message, category))
    else:
        warnings.warn(message, category, stacklevel=2, skip_file_prefixes=_SKIPPED_PREFIXES)


def defer_warnings[Result](
    function: Callable[..., Result], *args: Any
) -> tuple[Result, list[DeferredWarning]]:
    """Return `function(*args)` and its warnings, for a worker process to send to its client."""
    deferred: list[DeferredWarning] = []
    token = _deferred.set(deferred)
    try:
        return function(*args), deferred
    finally:
        _deferred.reset(token)


def issue_worker_warnings(deferred: Iterable[DeferredWarning]) -> None:
    """Issue each distinct warning from `defer_warnings` at the caller's line."""
    for message, category in dict.fromkeys(deferred):
        warn_caller(f"On a Dask worker: {message}", category)
