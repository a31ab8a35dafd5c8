"""Compile kernels with the real NVRTC, which needs no driver, and parse the ptxas report."""

import functools
import re
from typing import NamedTuple

from tests.emulator.cache import get_cached_file

_INSTRUCTIONS = "Instructions:"
_INEXACT = re.compile(r"\.ftz|\.approx|^fma\.|^(add|sub|mul)\.f(32|64)$")


class KernelReport(NamedTuple):
    registers: int
    stack_bytes: int
    spill_bytes: int  # stores and loads together
    shared_bytes: int  # static


class NvrtcError(Exception):
    """Compilation failed; the message is the compiler log."""


@functools.cache
def get_unavailable_reason():
    """Return the reason why NVRTC cannot be loaded, or None."""
    try:
        get_version()
    except Exception as error:  # the type depends on the version of cuda-bindings
        return f"NVRTC cannot be loaded through cuda-bindings: {error}"
    return None


def get_version():
    from cuda.bindings import nvrtc

    return tuple(_check_status(nvrtc.nvrtcVersion()))


def compile_report(source, options, arch):
    """Return `{kernel name: KernelReport}` for an architecture such as "sm_75" or 75."""
    sections = re.split(
        r"Compiling entry function '(\w+)'", _get_compiler_output(source, options, arch)
    )[1:]
    return {
        name: _parse_report(name, section)
        for name, section in zip(sections[::2], sections[1::2], strict=True)
    }


def find_inexact_instructions(source, options, arch):
    """Return the PTX instructions that flush, fuse or approximate, or that ptxas may fuse."""
    instructions = _get_compiler_output(source, options, arch).rpartition(_INSTRUCTIONS)[2].split()
    return [name for name in instructions if _INEXACT.search(name)]


def _get_compiler_output(source, options, arch):
    options = [
        *options,
        "-ftz=true",  # CuPy appends it
        f"--gpu-architecture=sm_{str(arch).removeprefix('sm_')}",
        "--ptxas-options=-v",
    ]
    if get_version() >= (12, 9):
        options.append("--no-cache")  # ptxas prints no report on a driver cache hit
    return get_cached_file(
        (get_version(), source, options),
        ".txt",
        lambda path: path.write_text(_run_compiler(source, options)),
    ).read_text()


def _parse_report(name, section):
    frame = re.search(
        rf"Function properties for {name}\n\D*(\d+) bytes stack frame, "
        r"(\d+) bytes spill stores, (\d+) bytes spill loads",
        section,
    )
    shared = re.search(r"(\d+) bytes smem", section)
    return KernelReport(
        registers=int(re.search(r"Used (\d+) registers", section)[1]),
        stack_bytes=int(frame[1]),
        spill_bytes=int(frame[2]) + int(frame[3]),
        shared_bytes=int(shared[1]) if shared else 0,
    )


def _run_compiler(source, options):
    from cuda.bindings import nvrtc

    (program,) = _check_status(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
    try:
        encoded = [option.encode() for option in options]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(encoded), encoded)
        log = _read_string(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
        if status:
            raise NvrtcError(log or status.name)
        ptx = _read_string(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    instructions = set(re.findall(r"^\s*(?:@\S+\s+)?([a-z]+\.[\w.]+)", ptx, re.MULTILINE))
    return " ".join([log, _INSTRUCTIONS, *sorted(instructions)])


def _read_string(program, get_size, get_bytes):
    buffer = bytearray(*_check_status(get_size(program)))
    _check_status(get_bytes(program, buffer))
    return buffer.rstrip(b"\0").decode()


def _check_status(result):
    status, *values = result
    if status:
        raise NvrtcError(status.name)
    return values
