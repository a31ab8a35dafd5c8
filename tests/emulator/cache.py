"""A disk cache of compiler output, keyed by input hash and shared between test processes."""

import hashlib
import tempfile
from pathlib import Path

CACHE_DIRECTORY = Path(__file__).resolve().parents[2] / ".cache" / "kernels"


def get_cached_file(inputs, suffix, write_file):
    """Return the cache file for `inputs`. On a miss, `write_file(temp_path)` creates it."""
    path = CACHE_DIRECTORY / (hashlib.sha256(repr(inputs).encode()).hexdigest()[:32] + suffix)
    if not path.exists():
        CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE_DIRECTORY) as temp_directory:
            temp_path = Path(temp_directory) / path.name
            write_file(temp_path)
            temp_path.replace(path)  # atomic, so no other process reads a partial file
    return path
