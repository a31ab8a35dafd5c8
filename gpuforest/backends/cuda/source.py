"""The source text and compiler options of each stage's kernels."""

import re
from collections.abc import Mapping
from functools import cache
from importlib import resources

type Defines = Mapping[str, int | str]

_INCLUDE = re.compile(r'\s*#\s*include\s+"([^"]+)"')


@cache
def load_source(stage: str) -> str:
    """Return `<stage>.cu` with its headers inlined, since CuPy's disk cache ignores headers."""
    return "\n".join(_expand_includes(f"{stage}.cu", set())) + "\n"


def get_compiler_options(defines: Defines) -> tuple[str, ...]:
    """Return NVRTC's options. Fused multiply-adds would round differently from the CPU."""
    macros = (f"-D{name}={format_define(value)}" for name, value in sorted(defines.items()))
    return ("--std=c++17", "--fmad=false", *macros)


def format_define(value: int | str) -> str:
    """Return the text of a macro's value. A bool becomes 0 or 1."""
    return value if isinstance(value, str) else str(int(value))


def _read_file(file_name: str) -> str:
    return (resources.files("gpuforest") / "kernels" / file_name).read_text(encoding="utf-8")


def _expand_includes(file_name: str, included: set[str]) -> list[str]:
    """Return the lines of a file, with each header inlined at its first `#include` only."""
    if file_name in included:
        return []
    included.add(file_name)
    # The #line directives make compilers report positions in the original files.
    lines = [f'#line 1 "{file_name}"']
    for line_number, line in enumerate(_read_file(file_name).splitlines(), start=1):
        if include := _INCLUDE.match(line):
            lines += _expand_includes(include[1], included)
            lines.append(f'#line {line_number + 1} "{file_name}"')
        else:
            lines.append(line)
    return lines
