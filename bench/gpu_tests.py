"""A pytest plugin that selects only the tests that use the real GPU under --hardware.

Processes that receive the same empty directory as --claims divide those tests among themselves.
"""

from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

import pytest

_PRIORITY_PREFIXES = (
    "tests/training/test_parity.py",
    "tests/backends/",
)  # run first, in case of a timeout


def pytest_addoption(parser: Any) -> None:
    parser.addoption(
        "--claims", type=Path, help="lock directory shared with other pytest processes"
    )


def pytest_collection_modifyitems(config: Any, items: list[Any]) -> None:
    config.hook.pytest_deselected(items=[item for item in items if not _uses_gpu(item)])
    items[:] = sorted(
        filter(_uses_gpu, items),
        key=lambda item: [not item.nodeid.startswith(prefix) for prefix in _PRIORITY_PREFIXES],
    )


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: Any) -> None:
    # Cases of the same test and criterion run in one process, since they compile the same kernels.
    group = f"{item.path} {item.originalname} {_get_parameters(item).get('criterion')}"
    directory = item.config.getoption("--claims")
    if directory and not _try_claim(directory / sha256(group.encode()).hexdigest()):
        pytest.skip("claimed by another process")


@cache
def _try_claim(marker: Path) -> bool:
    try:
        marker.mkdir()
    except FileExistsError:
        return False
    return True


def _get_parameters(item: Any) -> dict[str, Any]:
    return getattr(getattr(item, "callspec", None), "params", {})


def _uses_gpu(item: Any) -> bool:
    requests_gpu = "cuda" in item.fixturenames or _get_parameters(item).get("device") == "cuda"
    return requests_gpu and "emulated" not in item.fixturenames
