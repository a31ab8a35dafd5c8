"""Gives Numba a cache for this exact source, since its own check misses inlined functions."""

import hashlib
import os
from pathlib import Path

_ROOT = Path(__file__).parent.parent
_SOURCE = b"".join(path.read_bytes() for path in sorted(_ROOT.glob("gpuforest/**/*.py")))
_CACHE = _ROOT / ".cache" / "numba" / hashlib.sha256(_SOURCE).hexdigest()[:16]
os.environ.setdefault("NUMBA_CACHE_DIR", str(_CACHE))
