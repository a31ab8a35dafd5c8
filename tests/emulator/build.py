"""Compile the emulator's runtime, and CUDA sources against it, with g++."""

import ctypes
import functools
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

from tests.emulator.cache import get_cached_file
from tests.emulator.translate import to_cpp

_NATIVE_DIRECTORY = Path(__file__).parent / "native"
_COMMON_FLAGS = ["-std=c++17", "-fPIC", "-fno-plt", "-fno-exceptions", "-fcf-protection=none"]
_RUNTIME_FLAGS = [*_COMMON_FLAGS, "-O2", "-fno-strict-aliasing", "-shared", "-Wl,-Bsymbolic"]
_KERNEL_FLAGS = [
    *_COMMON_FLAGS,
    *["-O1", "-g1", "-nostdinc", "-fno-builtin", "-fno-strict-aliasing", "-Werror=return-type"],
    *["-ffp-contract=off", "-fno-math-errno", "-msse4.2", "-mpopcnt"],
    "-fmax-errors=5",
    "-fstack-clash-protection",  # a large frame must not step over the guard page
    *["-fno-tree-sink", "-fno-tree-loop-im"],  # do not move loads
    # Only the instrumentation is used: native/memory.h replaces the sanitizer runtimes.
    *["-fsanitize=thread", "--param=tsan-instrument-func-entry-exit=0"],
    "-fsanitize=alignment,bounds-strict,shift-exponent,float-cast-overflow",
    "-fsanitize=integer-divide-by-zero,signed-integer-overflow",
    "-fno-sanitize-recover=all",
]
# CuPy's build flushes only float32 subnormals, whereas x86 has one flag for both widths.
_FLOAT32_INSTRUCTION = re.compile(
    r"^\t(?:(?:add|sub|mul|div|sqrt|min|max|round|u?comi|cmp\w*)ss|cvtss2sd|cvtsd2ss)\t.*$",
    re.MULTILINE,
)
_FLUSH_TO_ZERO_WRAPPER = "\tldmxcsr .Lflush(%rip)\n\\g<0>\n\tldmxcsr .Lkeep(%rip)"
_MXCSR_VALUES = "\t.section .rodata\n\t.align 4\n.Lflush: .long 0x9fc0\n.Lkeep: .long 0x1f80\n"


class CompileException(Exception):
    """Mock of cupy.cuda.compiler.CompileException."""


@functools.cache
def get_unavailable_reason():
    """Return the reason why the emulator cannot run on this machine, or None."""
    if sys.platform != "linux" or platform.machine() != "x86_64":
        return "the kernel emulator needs Linux on x86-64"
    if shutil.which("g++") is None:
        return "the kernel emulator needs g++"
    if int(_get_compiler_version().split(".")[0]) < 11:
        return f"the kernel emulator needs g++ 11 or later, not {_get_compiler_version()}"
    return None


@functools.cache
def load_runtime_library():
    def write_file(path):
        _compile(
            *_RUNTIME_FLAGS,
            _NATIVE_DIRECTORY / "runtime.cpp",
            f"-Wl,-soname,{path.name}",
            "-o",
            path,
        )

    return ctypes.CDLL(
        str(get_cached_file((_get_toolchain_key(), _RUNTIME_FLAGS), ".so", write_file))
    )


@functools.cache
def load_kernel_library(source, options):
    flags = [*_KERNEL_FLAGS, *(option for option in options if option.startswith("-D"))]
    text, runtime = to_cpp(source), Path(load_runtime_library()._name)

    def write_file(path):
        assembly = _compile(
            *flags,
            "-include",
            _NATIVE_DIRECTORY / "cuda.h",
            "-S",
            "-xc++",
            "-",
            "-o",
            "-",
            text=text,
        )
        assembly = _FLOAT32_INSTRUCTION.sub(_FLUSH_TO_ZERO_WRAPPER, assembly) + _MXCSR_VALUES
        link = ["-shared", "-Wl,-z,defs", "-Wl,-Bsymbolic", "-o", path]
        _compile(*link, "-xassembler", "-", "-xnone", runtime, text=assembly)

    inputs = (
        runtime.name,
        flags,
        text,
        _FLOAT32_INSTRUCTION.pattern,
        _FLUSH_TO_ZERO_WRAPPER,
        _MXCSR_VALUES,
    )
    return ctypes.CDLL(str(get_cached_file(inputs, ".so", write_file)))


def dump_ssa(source, options):
    """Return g++'s unoptimized SSA form of CUDA source, with the location of each statement."""
    defines = [option for option in options if option.startswith("-D")]
    flags = [*_COMMON_FLAGS, *defines, "-nostdinc", "-include", _NATIVE_DIRECTORY / "cuda.h"]
    output = ["-fdump-tree-ssa-lineno=stdout", "-S", "-o", os.devnull]
    return _compile(*flags, *output, "-xc++", "-", text=to_cpp(source))


def find_source_lines(library, offset):
    """Return `file:line` of an instruction, and of each call that it was inlined into."""
    if not offset or shutil.which("addr2line") is None:
        return []
    command = ["addr2line", "--inlines", "--basenames", "-e", library._name, hex(offset)]
    output = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    return re.findall(r"^\S+\.cuh?:\d+", output, re.MULTILINE)


@functools.cache
def _get_compiler_version():
    return _compile("-dumpfullversion", "-dumpversion").strip()


def _get_toolchain_key():
    return _get_compiler_version(), [
        path.read_text() for path in sorted(_NATIVE_DIRECTORY.iterdir())
    ]


def _compile(*arguments, text=None):
    process = subprocess.run(
        ["g++", *arguments], input=text, capture_output=True, text=True, check=False
    )
    if process.returncode:
        raise CompileException(process.stderr)
    return process.stdout
