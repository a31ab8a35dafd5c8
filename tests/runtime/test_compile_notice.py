import io
import sys
import threading

import pytest

from gpuforest._runtime import compile_notice
from tests.runtime.test_compile_cache import cache_directory, call_fresh_dispatcher  # noqa: F401


class Terminal(io.StringIO):
    def isatty(self):
        return True


class NotebookStream(io.StringIO):
    __module__ = "ipykernel.iostream"


@pytest.fixture(autouse=True)
def reset_notice(monkeypatch, cache_directory):  # noqa: F811
    monkeypatch.setattr(compile_notice, "_shown", threading.Lock())
    monkeypatch.setattr(compile_notice.multiprocessing, "parent_process", lambda: None)


@pytest.mark.parametrize(
    ("stream_class", "expected_count"), [(Terminal, 1), (NotebookStream, 1), (io.StringIO, 0)]
)
def test_notice_for_two_compilations_is_printed_once_if_interactive(
    monkeypatch, stream_class, expected_count
):
    monkeypatch.setattr(sys, "stderr", stream_class())
    call_fresh_dispatcher(1)
    call_fresh_dispatcher(0.5)
    assert sys.stderr.getvalue() == expected_count * f"{compile_notice.MESSAGE}\n"


def test_notice_on_cache_hit_is_not_printed(monkeypatch):
    call_fresh_dispatcher()
    monkeypatch.setattr(sys, "stderr", Terminal())
    assert call_fresh_dispatcher()
    assert sys.stderr.getvalue() == ""


def test_notice_in_pool_process_is_not_printed(monkeypatch):
    monkeypatch.setattr(compile_notice.multiprocessing, "parent_process", object)
    monkeypatch.setattr(sys, "stderr", Terminal())
    call_fresh_dispatcher()
    assert sys.stderr.getvalue() == ""


def test_compilation_without_standard_error_succeeds(monkeypatch):
    monkeypatch.setattr(sys, "stderr", None)
    assert not call_fresh_dispatcher()
