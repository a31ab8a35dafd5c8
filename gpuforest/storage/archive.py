"""The file container: an uncompressed zip of one JSON document and its .npy arrays."""

import io
import json
import math
import os
import zipfile
from typing import Any, BinaryIO

import numpy as np

from gpuforest.storage.files import PathOrFile, write_file

FORMAT = "gpuforest"
VERSION = 2
DOCUMENT = "model.json"
_ZIP_START, _ZIP_END, _ZIP_END_BYTES = b"PK\x03\x04", b"PK\x05\x06", 22  # record signatures


def write_archive(path: PathOrFile, record: Any, members: dict[str, np.ndarray]) -> None:
    """Write the archive to `path`. On failure, an existing file is unchanged."""
    document = json.dumps({"format": FORMAT, "version": VERSION, "model": record}, allow_nan=False)

    def write_members(file: BinaryIO) -> None:
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr(zipfile.ZipInfo(DOCUMENT), document)
            for name, array in members.items():
                with archive.open(name, "w", force_zip64=array.nbytes > 2**30) as member:
                    np.lib.format.write_array(member, array, (1, 0), allow_pickle=False)

    write_file(path, write_members)


class Reader:
    """Reads each member at most once, so that the bytes read never exceed the file size."""

    def __init__(self, file: BinaryIO) -> None:
        if file.read(len(_ZIP_START)) != _ZIP_START:
            raise ValueError(
                "The file is not a saved gpuforest model. For a pickle, use pickle.load."
            )
        size = file.seek(0, os.SEEK_END)
        file.seek(max(0, size - _ZIP_END_BYTES))
        if file.read(len(_ZIP_END)) != _ZIP_END:
            raise ValueError("The file is truncated, or other data follows the model.")
        self._archive = zipfile.ZipFile(file)
        members = self._archive.infolist()
        self._unread = {member.filename: member for member in members}
        if DOCUMENT not in self._unread:
            raise ValueError(f"The file is not a saved gpuforest model: it has no {DOCUMENT}.")
        if any(member.compress_type != zipfile.ZIP_STORED for member in members):
            raise ValueError("Invalid model file: its members are compressed.")
        if sum(max(member.file_size, member.compress_size) for member in members) > size:
            raise ValueError(
                f"Invalid model file: its member sizes exceed its size of {size} bytes."
            )

    def read_record(self) -> Any:
        """Return the JSON document's `model` record, after checking the format version."""
        match json.loads(self._read_member(DOCUMENT)):
            case {"format": str(name), "version": int(version)} as document if name == FORMAT:
                if version > VERSION:
                    raise ValueError(
                        f"Its format, version {version}, is newer than version {VERSION}, the "
                        "latest that this release reads. Upgrade gpuforest."
                    )
                if version >= 1:  # each version only adds keys
                    return document["model"]
        raise ValueError("The file is not a saved gpuforest model.")

    def read_array(self, name: str) -> np.ndarray:
        """Return the .npy member `name` as a read-only array. Object arrays are rejected."""
        data = self._read_member(name)
        stream = io.BytesIO(data)
        np.lib.format.read_magic(stream)
        shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(stream)
        if is_fortran or dtype.kind not in "biufSUMm":
            raise ValueError(
                f"Invalid model file: {name} has dtype={dtype}, fortran_order={is_fortran}; "
                "expected a primitive dtype in C order."
            )
        if math.prod(shape) * dtype.itemsize != len(data) - stream.tell():
            raise ValueError(f"Invalid model file: the size of {name} does not match {shape=}.")
        return np.frombuffer(data, dtype, offset=stream.tell()).reshape(shape)

    def require_all_read(self) -> None:
        if self._unread:
            raise ValueError(
                f"Invalid model file: {next(iter(self._unread))} is not part of the model."
            )

    def _read_member(self, name: str) -> bytes:
        if name not in self._unread:
            raise ValueError(f"Invalid model file: {name} is missing or is referenced twice.")
        try:
            return self._archive.read(self._unread.pop(name))
        except zipfile.BadZipFile as error:
            raise ValueError(f"Invalid model file: {name} has a bad checksum or header.") from error
