"""The disk cache of machine code: one checksummed file per function, signature and toolchain.

Numba's own cache ignores changes to callees in other files, shares an index between writers without
a lock, and raises its I/O errors in the caller. Here every failure is a miss.
"""

import hashlib
import logging
import os
import uuid
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

import numba

from gpuforest._runtime import compile_worker, numba_hooks
from gpuforest._runtime.code_hash import compute_code_hash
from gpuforest._runtime.compile_notice import show_compile_notice
from gpuforest._runtime.cpu_targets import list_portable_targets

MAX_CACHE_BYTES = 256 << 20
_SUBDIRECTORY = "gpuforest-compiled"
# Only the precompile command writes to it.
PACKAGE_CACHE_DIRECTORY = Path(__file__).parents[1] / "__pycache__" / _SUBDIRECTORY
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_logger = logging.getLogger(__name__)


class CompileCache:
    """The cache of one compiled function. Numba calls it under its compiler lock."""

    def __init__(self, function: Any) -> None:
        self._function = function

    @property
    def cache_path(self) -> str:
        return os.pathsep.join(map(str, _list_read_directories()))

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Return the cached compilation result for `signature`, or None."""
        names = self._list_entry_names(signature, context)
        for name, directory in product(names, _list_read_directories()):
            if (result := _load_entry(directory / name, context)) is not None:
                return result
        show_compile_notice()
        try:
            path = get_cache_directory() / names[0]
        except (FileNotFoundError, IndexError):  # the result cannot be cached
            return None
        compile_worker.handle_cache_miss(path)
        return _load_entry(path, context)

    def save_overload(self, signature: Any, result: Any) -> None:
        """Store the compilation result for `signature`, if that is possible."""
        try:
            name = self._list_entry_names(signature, result.target_context)[0]
            path = get_cache_directory() / name
            _write_entry(path, numba_hooks.serialize_result(result))
            _evict_entries(path.parent)
        except Exception as error:
            _logger.debug("Cannot cache %s: %r", self._function.__name__, error)

    def _list_entry_names(self, signature: Any, context: Any) -> list[str]:
        """Return the file name for this CPU, and then those for the portable targets it runs."""
        name = self._function.__name__
        try:
            key = compute_code_hash(
                self._function, signature, numba_hooks.get_toolchain_key(context)
            )
            host = numba_hooks.get_cpu_target()
        except Exception as error:
            _logger.debug("No cache key for %s: %r", name, error)
            return []
        targets = [host, *list_portable_targets(host)]
        return [f"{name}-{compute_code_hash(key, *target)[:32]}.bin" for target in targets]


def get_cache_directory() -> Path:
    """Return a subdirectory of NUMBA_CACHE_DIR if that is set, else of the user's cache."""
    if numba.config.CACHE_DIR:
        return Path(numba.config.CACHE_DIR) / _SUBDIRECTORY
    directory = numba_hooks.get_user_cache_directory()
    if not directory.is_absolute():
        raise FileNotFoundError("The user has no home directory, and NUMBA_CACHE_DIR is not set.")
    return directory / "compiled"


def _list_read_directories() -> list[Path]:
    directories = [] if numba.config.CACHE_DIR else [PACKAGE_CACHE_DIRECTORY]
    with suppress(FileNotFoundError):
        directories.append(get_cache_directory())
    return directories


def _load_entry(path: Path, context: Any) -> Any:
    try:
        return numba_hooks.deserialize_result(_read_entry(path), context)
    except Exception as error:
        _logger.debug("Cannot load %s: %r", path, error)
        return None


def _compute_checksum(path: Path, payload: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + payload).digest()


def _read_entry(path: Path) -> bytes:
    content = path.read_bytes()
    payload = content[_CHECKSUM_BYTES:]
    if content[:_CHECKSUM_BYTES] != _compute_checksum(path, payload):  # LLVM would abort on it
        raise ValueError(f"The checksum of {path} does not match its content.")
    with suppress(OSError):  # the directory may be read-only
        os.utime(path)
    return payload


def _write_entry(path: Path, payload: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f"{uuid.uuid4().hex}.tmp")
    try:
        temporary_path.write_bytes(_compute_checksum(path, payload) + payload)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def _evict_entries(directory: Path) -> None:
    """Delete the least recently used files beyond MAX_CACHE_BYTES."""
    entries = []
    for path in directory.iterdir():
        with suppress(OSError):  # another process may have deleted it
            status = path.stat()
            entries.append((status.st_mtime_ns, status.st_size, path))
    total_bytes = 0
    for _, size, path in sorted(entries, reverse=True):
        total_bytes += size
        if total_bytes > MAX_CACHE_BYTES:
            with suppress(OSError):
                path.unlink()
