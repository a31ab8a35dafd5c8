"""File output with the semantics of `open(path, "wb")`, except that a failure changes nothing."""

import io
import os
import secrets
import shutil
import stat
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

type PathOrFile = str | os.PathLike[str] | BinaryIO
type Writer = Callable[[BinaryIO], None]


def write_file(path: PathOrFile, write: Writer) -> None:
    """Replace the content of `path`, or append to a file object, what `write` writes to a file."""
    if hasattr(path, "write"):
        # Serializing first keeps the zip's offsets relative to the model, at any file position.
        _write_all(_check_binary(path), _serialize(write))
        return
    try:
        descriptor = os.open(path, os.O_WRONLY | getattr(os, "O_BINARY", 0))
    except FileNotFoundError:
        if not os.path.basename(path):
            raise
        status = None
    else:
        with open(descriptor, "wb") as file:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):  # a pipe or a device
                file.write(_serialize(write))
                return
    has_other_links = status is not None and status.st_nlink != 1
    if has_other_links or not _replace_file(path, write, status):
        _overwrite_file(path, _serialize(write))


def open_for_reading(path: PathOrFile) -> BinaryIO:
    """Return a seekable file of the content of `path`, or of the remainder of a file object."""
    return io.BytesIO(_check_binary(path).read()) if hasattr(path, "read") else open(path, "rb")


def _check_binary(file: Any) -> BinaryIO:
    if isinstance(file, io.TextIOBase):
        raise ValueError("The file object is in text mode. Open it with mode 'wb' or 'rb'.")
    return file


def _write_all(file: BinaryIO, content: memoryview) -> None:
    if not isinstance(file, io.RawIOBase):
        file.write(content.tobytes())  # some file objects accept only bytes
        return
    while content:  # an unbuffered file may write only a prefix
        if (byte_count := file.write(content)) is None:
            raise BlockingIOError("The file object is non-blocking and cannot accept the model.")
        content = content[byte_count:]


def _serialize(write: Writer) -> memoryview:
    buffer = io.BytesIO()
    write(buffer)
    return buffer.getbuffer()


def _replace_file(
    path: str | os.PathLike[str], write: Writer, status: os.stat_result | None
) -> bool:
    """Rename a complete file to `path`. `status` describes the existing file, if there is one.

    Return False if an equivalent file cannot replace that one: its directory is read-only, it has
    another owner, or it is a mount point.
    """
    target = Path(path).resolve()
    temporary_path = target.with_name(f".{secrets.token_hex(8)}.tmp")
    is_writing = False
    try:
        with open(temporary_path, "xb") as file:
            if status is not None:
                if hasattr(os, "fchown"):
                    os.fchown(file.fileno(), status.st_uid, status.st_gid)
                shutil.copystat(target, temporary_path)  # the mode and extended attributes
            is_writing = True
            write(file)
            file.flush()
            os.fsync(file.fileno())
        is_writing = False
        os.replace(temporary_path, target)
    except OSError as error:
        if status is not None and not is_writing:
            return False
        if error.filename is not None:
            error.filename = os.fspath(path)  # the caller does not know the temporary path
        raise
    finally:
        with suppress(OSError):
            temporary_path.unlink()
    return True


def _overwrite_file(path: str | os.PathLike[str], content: memoryview) -> None:
    """Write in place. Nothing is truncated first, so restoring needs no new disk space."""
    with open(path, "r+b", buffering=0) as file:
        previous_content = file.readall()
        try:
            _write_from_start(file, content)
            os.fsync(file.fileno())
        except BaseException:
            _write_from_start(file, memoryview(previous_content))
            file.truncate()
            raise
        file.truncate()


def _write_from_start(file: io.FileIO, content: memoryview) -> None:
    file.seek(0)
    _write_all(file, content)
