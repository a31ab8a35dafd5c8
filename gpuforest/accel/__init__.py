"""Run scikit-learn's six forest classes on gpuforest, without changing the code that uses them."""

import logging
import sys
from collections.abc import Callable
from typing import Any

from joblib.parallel import LokyBackend, MultiprocessingBackend

from gpuforest.accel import delegation
from gpuforest.accel.patches import Patches

__all__ = ["install", "is_installed", "uninstall"]

_patches = Patches()
_handler = logging.StreamHandler()
_handler.setFormatter(logging.Formatter("[%(name)s] %(message)s"))


def install(verbose: bool = False) -> None:
    """Make the forests of `sklearn.ensemble` fit and predict with gpuforest.

    It also applies to classes that were imported earlier, and in joblib's worker processes.

    Parameters
    ----------
    verbose : bool, default=False
        Whether to report on standard error where each call ran, and the reason for a fallback.

    Examples
    --------
    >>> import gpuforest.accel
    >>> from sklearn.ensemble import RandomForestClassifier
    >>> gpuforest.accel.install()
    >>> RandomForestClassifier(bootstrap=False).fit([[0], [1]], ["a", "b"]).predict([[1]]).tolist()
    ['b']
    >>> gpuforest.accel.uninstall()
    """
    _set_verbose(verbose)
    if not is_installed():
        delegation.patch_forests(_patches)
        _patch_backend(LokyBackend)
        _patch_backend(MultiprocessingBackend)


def uninstall() -> None:
    """Restore scikit-learn's methods. Fitted forests get scikit-learn's trees and keep working."""
    delegation.release_models()
    _patches.restore()
    _set_verbose(False)


def is_installed() -> bool:
    """Return whether `install` is in effect in this process.

    Returns
    -------
    is_installed : bool
        True from `install` until `uninstall`.
    """
    return len(_patches) > 0


def load_ipython_extension(shell: Any) -> None:
    """Implement `%load_ext gpuforest.accel`."""
    install()


def unload_ipython_extension(shell: Any) -> None:
    """Implement `%unload_ext gpuforest.accel`."""
    uninstall()


def _is_verbose() -> bool:
    return _handler in delegation.logger.handlers


def _set_verbose(verbose: bool) -> None:
    if verbose == _is_verbose():
        return
    if verbose:
        _handler.stream = sys.stderr  # a notebook may have replaced it since the import
        delegation.logger.addHandler(_handler)
    else:
        delegation.logger.removeHandler(_handler)
    delegation.logger.setLevel(logging.INFO if verbose else logging.NOTSET)
    delegation.logger.propagate = not verbose  # the root logger would repeat each line


class _WorkerTask:
    """A joblib task that runs with the patches, and leaves the reusable worker without them."""

    def __init__(self, task: Callable[[], Any]) -> None:
        self._task, self._verbose = task, _is_verbose()

    def __call__(self) -> Any:
        if is_installed():  # a forked worker
            return self._task()
        install(self._verbose)
        try:
            return self._task()
        finally:
            uninstall()


def _patch_backend(backend_class: type) -> None:
    submit = backend_class.submit  # type: ignore[attr-defined]

    def submit_with_patches(self: Any, func: Callable[[], Any], callback: Any = None) -> Any:
        return submit(self, _WorkerTask(func), callback)

    _patches.set(backend_class, "submit", submit_with_patches)
