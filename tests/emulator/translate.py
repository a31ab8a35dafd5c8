"""Rewrite the CUDA constructs that a header cannot emulate: kernels and shared memory.

Line numbers are preserved.
"""

import itertools
import re

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_KERNEL = re.compile(
    r'extern\s+"C"\s+__global__\s+void\s+(?:__launch_bounds__\s*\(([^{;]*?)\)\s*)?'
    r"(\w+)\s*\(([^()]*)\)\s*\{"
)
_DYNAMIC_SHARED = re.compile(r"\bextern\s+__shared__\s+([^;]*\[\s*\])\s*;")
_STATIC_SHARED = re.compile(
    r"(?:\bstatic\s+)?((?:__align__\(\w+\)\s*|volatile\s+)*)\b__shared__\b((?:[^;{]|\{[^}]*\})*);"
)
_BRACKETED = [r"\[[^\[\]]*\]", r"\([^()]*\)", r"\{[^{}]*\}", r"<[^<>]*>"]


def to_cpp(source):
    source = _COMMENT.sub(lambda comment: " " + "\n" * comment[0].count("\n"), source)
    source = _DYNAMIC_SHARED.sub(r'extern \1 asm("emu_shared_memory");', source)
    serials = itertools.count()
    source = _STATIC_SHARED.sub(lambda match: _rewrite_static_shared(match, next(serials)), source)
    return '#line 1 "kernel.cu"\n' + _KERNEL.sub(_rewrite_kernel, source)


def _rewrite_kernel(match):
    """Prepend to a kernel the exported function through which the runtime looks it up."""
    bounds, name, parameters = (" ".join((part or "").split()) for part in match.groups())
    signature = f"static void {name}({parameters})"
    get_info = f"emu::get_info<{name}>(out{', ' + bounds if bounds else ''});"
    entry = f'extern "C" void emu_get_info_{name}(emu::Kernel* out) {{ {get_info} }}'
    return f"{signature}; {entry} {signature} {{" + "\n" * match[0].count("\n")


def _rewrite_static_shared(match, serial):
    """Turn each variable of a declaration into a reference to instrumented shared memory."""
    declaration = match[1] + match[2]
    declarators = declaration
    for pattern in _BRACKETED:
        while re.search(pattern, declarators):
            declarators = re.sub(pattern, " ", declarators)
    text = f"struct EmuShared{serial} {{ {declaration}; }};"
    for declarator in declarators.split(","):
        name = re.findall(r"\w+", declarator)[-1]
        member, slot = f"EmuShared{serial}::{name}", f"emu_slot{serial}_{name}"
        text += (
            f" static emu::SharedSlot {slot}; auto& {name} = *static_cast<decltype({member})*>("
            f"emu_static_shared(&{slot}, sizeof({member}), __alignof__({member})));"
        )
    return text
