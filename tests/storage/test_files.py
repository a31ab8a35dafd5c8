"""`save` has the semantics of `open(path, "wb")`, and a failure preserves the old content."""

import errno
import os
import stat
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

import gpuforest

pytestmark = pytest.mark.skipif(os.name != "posix", reason="POSIX file semantics")
requires_root = pytest.mark.skipif(
    os.name != "posix" or os.geteuid() != 0, reason="only root can change a file's owner"
)
OTHER_ID = 54321


@pytest.fixture(scope="module")
def model():
    return gpuforest.DecisionTreeRegressor(device="cpu").fit([[0], [1]], [0, 1])


@pytest.fixture
def expected(model, tmp_path):
    model.save(tmp_path / "reference")
    return (tmp_path / "reference").read_bytes()


@pytest.fixture
def path(expected):
    """Yield an existing file in a world-writable directory."""
    with tempfile.TemporaryDirectory() as directory:
        os.chmod(directory, 0o777)
        path = Path(directory) / "model"
        path.write_bytes(b"old")
        yield path


@contextmanager
def drop_privileges():
    """Run as an unprivileged user, since root ignores permissions."""
    user_id = os.geteuid()
    os.seteuid(user_id or OTHER_ID)
    try:
        yield
    finally:
        os.seteuid(user_id)


def test_save_onto_read_only_file_raises(model, path):
    path.chmod(0o444)
    with drop_privileges(), pytest.raises(PermissionError, match="model"):
        model.save(path)
    assert path.read_bytes() == b"old"


def test_save_in_read_only_directory_overwrites_writable_file(model, path, expected):
    path.write_bytes(bytes(2 * len(expected)))
    path.chmod(0o666)
    path.parent.chmod(0o555)
    with drop_privileges():
        model.save(path)
    assert path.read_bytes() == expected


def test_save_onto_named_pipe_writes_into_it(model, tmp_path, expected):
    os.mkfifo(tmp_path / "pipe")
    with ThreadPoolExecutor(1) as pool:
        saving = pool.submit(model.save, tmp_path / "pipe")
        assert (tmp_path / "pipe").read_bytes() == expected
        saving.result()
    assert (tmp_path / "pipe").is_fifo()


@pytest.mark.parametrize("create_link", [os.symlink, os.link])
def test_save_through_link_writes_its_target(model, path, expected, create_link):
    link = path.with_name("link")
    create_link(path, link)
    model.save(link)
    assert path.read_bytes() == expected and link.samefile(path)


def test_save_through_dangling_symlink_creates_its_target(model, tmp_path, expected):
    (tmp_path / "link").symlink_to("target")
    model.save(tmp_path / "link")
    assert (tmp_path / "target").read_bytes() == expected


def test_save_onto_existing_file_keeps_mode(model, path):
    path.chmod(0o640)
    model.save(path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


@requires_root
def test_save_onto_other_owners_file_keeps_owner_and_group(model, path, expected):
    path.chmod(0o666)
    os.chown(path, 123, 456)
    model.save(path)
    path.write_bytes(b"old")
    with drop_privileges():
        model.save(path)
    assert (path.stat().st_uid, path.stat().st_gid) == (123, 456)
    assert [entry.read_bytes() for entry in path.parent.iterdir()] == [expected]


def test_save_onto_directory_path_raises(model, tmp_path):
    for directory in (tmp_path, f"{tmp_path}/absent/"):
        with pytest.raises(OSError):
            model.save(directory)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("previous_content", [b"old", b"old" * 10_000], ids=["short", "long"])
def test_save_in_place_after_failure_restores_content(model, path, monkeypatch, previous_content):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    path.write_bytes(previous_content)
    os.link(path, path.with_name("link"))
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="No space"):
        model.save(path)
    assert path.read_bytes() == previous_content
