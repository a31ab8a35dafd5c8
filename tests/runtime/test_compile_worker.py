import errno
import sys
from pathlib import Path

import numba
import pytest

from gpuforest import DecisionTreeRegressor
from gpuforest._runtime import compile_worker
from tests.runtime.test_compile_cache import make_failing_function

# Reports an entry, and then writes it or exits, after the parent has had time to wait for it.
WORKER_SOURCE = """
import pathlib, time
directory = pathlib.Path(__file__).parent
path, action = directory / "cache" / "entry.bin", (directory / "action").read_text()
print(path.name, flush=True)
time.sleep(0.3)
if action == "write":
    path.touch()
if action != "exit":
    time.sleep(600)
"""


@pytest.fixture
def entry_path(tmp_path, monkeypatch):
    (tmp_path / "stub_worker.py").write_text(WORKER_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(compile_worker, "_MODULE", "stub_worker")
    monkeypatch.setattr(compile_worker, "_workers", {})
    monkeypatch.setattr(compile_worker.multiprocessing, "parent_process", lambda: None)
    yield tmp_path / "cache" / "entry.bin"
    compile_worker.stop_worker()


def start_worker(path, action):
    (path.parents[1] / "action").write_text(action)
    with compile_worker.start_on_cache_miss():
        compile_worker.handle_cache_miss(path.with_name("other.bin"))
    return compile_worker._get_worker()


def wait_for_report(worker):
    while worker.current_entry is None and worker.process.poll() is None:
        compile_worker.time.sleep(0.01)


@pytest.mark.parametrize("action", ["write", "exit", "hang"])
def test_miss_of_entry_in_progress_waits_until_written_or_failed(entry_path, monkeypatch, action):
    if action == "hang":
        monkeypatch.setattr(compile_worker, "_TIMEOUT_SECONDS", 0.1)
    worker = start_worker(entry_path, action)
    wait_for_report(worker)
    compile_worker.handle_cache_miss(entry_path)
    assert entry_path.exists() == (action == "write")


def test_worker_starts_once_and_is_killed_at_exit(entry_path):
    worker = start_worker(entry_path, "hang")
    assert start_worker(entry_path, "hang") is worker
    compile_worker.stop_worker()
    assert worker.process.returncode is not None


def test_miss_outside_block_starts_no_worker(entry_path):
    with compile_worker.start_on_cache_miss():
        pass
    compile_worker.handle_cache_miss(entry_path)
    assert compile_worker._get_worker() is None


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (sys, "frozen", True),
        (sys, "executable", None),
        (sys, "executable", "/usr/bin/uwsgi"),
        (compile_worker.multiprocessing, "parent_process", object),
        (compile_worker.subprocess, "Popen", make_failing_function(errno.EAGAIN)),
        (Path, "mkdir", make_failing_function(errno.EROFS)),
    ],
    ids=["frozen", "no-executable", "embedded", "pool", "process-limit", "read-only"],
)
def test_miss_in_restricted_process_starts_no_worker(entry_path, monkeypatch, owner, name, value):
    monkeypatch.setattr(owner, name, value, raising=False)
    assert start_worker(entry_path, "hang") is None


@pytest.mark.parametrize(("n_jobs", "expected"), [(1, 0), (2, 1)])
def test_fit_offers_worker_only_with_several_threads(monkeypatch, n_jobs, expected):
    from gpuforest.backends.cpu import encode

    offers, encode_dataset = [], encode.encode
    monkeypatch.setattr(
        encode,
        "encode",
        lambda *args: offers.extend(compile_worker._offers) or encode_dataset(*args),
    )
    DecisionTreeRegressor(n_jobs=n_jobs, device="cpu").fit([[0.1], [0.2]], [0, 1])
    assert len(offers) == expected


def test_worker_program_fills_cache_without_split_search(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    worker = compile_worker._Worker()
    assert worker.process.wait() == 0
    names = {path.name.rpartition("-")[0] for path in tmp_path.rglob("*.bin")}
    assert {"_pack_trees", "_traverse_blocks"} <= names
    assert "split_nodes" not in names
