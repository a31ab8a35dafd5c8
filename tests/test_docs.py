"""Run the Python code blocks of the documentation, and check the paths that it mentions."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "bench/README.md", *sorted((ROOT / "docs").rglob("*.md"))]
CODE_BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
RELATIVE_LINK = re.compile(r"\]\(([^):#]+)(?:#[^)]*)?\)")
SOURCE_PATH = re.compile(r"`([\w/.]+\.(?:py|cuh?|sh))`")


def parametrize_pages(pattern):
    pages = [page for page in PAGES if pattern.search(page.read_text("utf-8"))]
    ids = [page.relative_to(ROOT).as_posix() for page in pages]
    return pytest.mark.parametrize("page", pages, ids=ids)


@pytest.fixture
def headless_matplotlib():
    pyplot = pytest.importorskip("matplotlib.pyplot")
    pyplot.switch_backend("agg")
    yield
    pyplot.close("all")


@parametrize_pages(CODE_BLOCK)
@pytest.mark.filterwarnings("ignore::gpuforest.DeviceFallbackWarning")
def test_code_blocks_in_page_order_run_without_error(
    page, tmp_path, monkeypatch, headless_matplotlib
):
    monkeypatch.chdir(tmp_path)
    text = page.read_text("utf-8")
    namespace = {"__name__": "__main__"}
    for block in CODE_BLOCK.finditer(text):
        # Leading newlines make a traceback show the line numbers of the page.
        padding = "\n" * text.count("\n", 0, block.start(1))
        exec(compile(padding + block[1], page, "exec"), namespace)


@parametrize_pages(RELATIVE_LINK)
def test_relative_links_point_to_existing_files(page):
    targets = RELATIVE_LINK.findall(page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@parametrize_pages(SOURCE_PATH)
def test_source_paths_match_existing_files(page):
    directories = [ROOT / name for name in ("gpuforest", "tests", "bench", "examples", "docs")]
    files = [path for directory in directories for path in directory.rglob("*.*")]
    mentioned = set(SOURCE_PATH.findall(page.read_text("utf-8")))
    assert {name for name in mentioned if not any(file.match(name) for file in files)} == set()
