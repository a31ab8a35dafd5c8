import errno
import os
import subprocess
import sys
from pathlib import Path

import numba
import pytest

from gpuforest._runtime import compile_cache
from gpuforest._runtime.jit import jit_entry_point

HELPER_SOURCE = """
from gpuforest._runtime.jit import jit_inline

@jit_inline
def scale(value):
    return {factor} * value
"""
MAIN_SOURCE = """
from gpuforest._runtime.jit import jit_entry_point
from helper import scale

@jit_entry_point
def run(value):
    return scale(value)

print(run(7), run(0.5), run.stats.cache_hits.total())
"""


def double(value):
    return 2 * value


def call_fresh_dispatcher(value=21):
    """Call `double` as a new process would, and return whether that was a cache hit."""
    function = jit_entry_point(double)
    assert function(value) == 2 * value
    return bool(function.stats.cache_hits)


def make_failing_function(code):
    def fail(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    return fail


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    numba.core.config.reload_config()
    yield compile_cache.get_cache_directory()
    monkeypatch.undo()
    numba.core.config.reload_config()


def test_cache_with_two_signatures_has_one_file_each(cache_directory, tmp_path):
    hits = [call_fresh_dispatcher(value) for value in (21, 0.25, 21, 0.25)]
    assert hits == [False, False, True, True]
    assert cache_directory.parent == tmp_path and len(list(cache_directory.iterdir())) == 2


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda data: b"",
        lambda data: data[:-100],
        lambda data: data[:500] + b"\xff" * 9 + data[509:],
    ],
    ids=["empty", "truncated", "altered"],
)
def test_cache_with_corrupt_file_misses_and_repairs_it(cache_directory, monkeypatch, corrupt):
    call_fresh_dispatcher()
    (path,) = cache_directory.iterdir()
    path.write_bytes(corrupt(path.read_bytes()))
    loads = []
    with monkeypatch.context() as patch:
        patch.setattr(compile_cache.numba_hooks, "deserialize_result", lambda *_: loads.append(1))
        assert not call_fresh_dispatcher()
    assert not loads and call_fresh_dispatcher()


def test_cache_on_full_disk_leaves_no_file(cache_directory, monkeypatch):
    def write_partially(path, data):
        path.write_text("partial")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", write_partially)
        assert not call_fresh_dispatcher()
    assert list(cache_directory.iterdir()) == []
    assert [call_fresh_dispatcher(), call_fresh_dispatcher()] == [False, True]


def test_cache_in_read_only_directory_is_read(cache_directory, monkeypatch):
    call_fresh_dispatcher()
    for owner, name in [(os, "utime"), (Path, "mkdir"), (Path, "write_bytes")]:
        monkeypatch.setattr(owner, name, make_failing_function(errno.EROFS))
    assert call_fresh_dispatcher() and not call_fresh_dispatcher(0.25)


def test_cache_whose_directory_is_a_file_misses(cache_directory):
    cache_directory.touch()
    assert [call_fresh_dispatcher(), call_fresh_dispatcher()] == [False, False]


def test_cache_over_size_limit_evicts_least_recently_used(cache_directory, monkeypatch):
    call_fresh_dispatcher()
    (used_path,) = cache_directory.iterdir()
    stale_path = cache_directory / "stale.bin"
    stale_path.write_bytes(bytes(1 << 20))
    os.utime(used_path, (1, 1))
    os.utime(stale_path, (2, 2))
    monkeypatch.setattr(compile_cache, "MAX_CACHE_BYTES", 1 << 20)
    assert call_fresh_dispatcher() and not call_fresh_dispatcher(0.25)
    assert used_path.exists() and not stale_path.exists()


@pytest.mark.skipif(sys.platform != "linux", reason="XDG_CACHE_HOME applies only to Linux")
def test_cache_directory_by_default_is_in_user_cache(monkeypatch, tmp_path):
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert compile_cache.get_cache_directory() == tmp_path / "gpuforest" / "compiled"


def test_cache_shared_by_concurrent_checkouts_loads_matching_code(tmp_path):
    def start_checkout(name, factor):
        (tmp_path / name).mkdir()
        (tmp_path / name / "helper.py").write_text(HELPER_SOURCE.format(factor=factor))
        (tmp_path / name / "main.py").write_text(MAIN_SOURCE)
        return subprocess.Popen(
            [sys.executable, tmp_path / name / "main.py"],
            env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")},
            stdout=subprocess.PIPE,
            text=True,
        )

    def get_outputs(*processes):
        return [process.communicate()[0].split() for process in processes]

    first, second = get_outputs(start_checkout("first", 2), start_checkout("second", 2))
    assert first[:2] == second[:2] == ["14", "1.0"]
    upgraded, moved = get_outputs(start_checkout("upgraded", 3), start_checkout("moved", 2))
    assert upgraded == ["21", "1.5", "0"] and moved == ["14", "1.0", "2"]


def test_package_with_jit_disabled_imports_and_fit_names_the_cause():
    code = "import gpuforest; print('imported'); gpuforest.DecisionTreeRegressor().fit([[0]], [0])"
    environment = os.environ | {"NUMBA_DISABLE_JIT": "1"}
    child = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True
    )
    assert child.stdout == "imported\n"
    assert "Unset NUMBA_DISABLE_JIT" in child.stderr.splitlines()[-1]
