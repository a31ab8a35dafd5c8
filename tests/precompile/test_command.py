import errno
import os
import subprocess
import sys
from pathlib import Path

import numba
import pytest

from gpuforest.__main__ import main
from gpuforest._runtime import compile_cache, numba_hooks
from gpuforest._runtime.cpu_targets import CpuTarget, list_portable_targets
from gpuforest.precompile import command
from tests.runtime.test_compile_cache import call_fresh_dispatcher, make_failing_function

V3_FEATURES = "+avx2,+bmi,+bmi2,+f16c,+fma,+lzcnt,+movbe,+xsave"


def run_small_workload(name, device):
    call_fresh_dispatcher()


@pytest.fixture
def package_directory(tmp_path, monkeypatch):
    """Redirect the package's and the user's cache, and reduce the workloads to one function."""
    directory = tmp_path / "package" / compile_cache.PACKAGE_CACHE_DIRECTORY.name
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    numba.core.config.reload_config()
    monkeypatch.setattr(compile_cache, "PACKAGE_CACHE_DIRECTORY", directory)
    monkeypatch.setattr(numba_hooks, "get_user_cache_directory", lambda: tmp_path / "user")
    monkeypatch.setattr(command, "WORKLOADS", ["small"])
    monkeypatch.setattr(command, "run_workload", run_small_workload)
    monkeypatch.setattr(command.cuda_runtime, "find_process_problem", lambda: "No GPU.")
    monkeypatch.setattr(command.cuda_runtime, "get_unavailable_reason", lambda _: "No GPU.")
    yield directory
    monkeypatch.undo()
    numba.core.config.reload_config()


@pytest.mark.parametrize("is_portable", [False, True])
def test_precompiled_cache_serves_read_only_image_and_if_portable_another_cpu(
    package_directory, monkeypatch, is_portable
):
    environment = dict(os.environ)
    assert main(["precompile", *["--portable"] * is_portable]) == 0
    assert dict(os.environ) == environment
    assert len(list(package_directory.iterdir())) == 1

    monkeypatch.setattr(numba_hooks, "get_user_cache_directory", lambda: Path("~"))  # no home
    for owner, name in [(os, "utime"), (Path, "mkdir"), (Path, "write_bytes")]:
        monkeypatch.setattr(owner, name, make_failing_function(errno.EROFS))
    assert call_fresh_dispatcher()
    other_cpu = numba_hooks.get_cpu_target()._replace(name="another-model")
    monkeypatch.setattr(numba_hooks, "get_cpu_target", lambda: other_cpu)
    assert call_fresh_dispatcher() == is_portable


@pytest.mark.parametrize(
    ("features", "expected"),
    [
        (f"+avx512f,{V3_FEATURES}", ["x86-64-v3", "generic"]),
        (V3_FEATURES.replace("+avx2", "-avx2"), ["generic"]),
        ("+neon", ["generic"]),
        ("", ["generic"]),
    ],
)
def test_portable_targets_need_every_feature(features, expected):
    assert [target.name for target in list_portable_targets(CpuTarget("", features))] == expected


def test_precompile_with_unwritable_package_uses_user_cache(package_directory, tmp_path):
    package_directory.parent.touch()
    assert command._choose_cache_directory() == tmp_path / "user" / "compiled"


def test_precompile_without_writable_directory_fails(package_directory, tmp_path, capsys):
    package_directory.parent.touch()
    (tmp_path / "user").touch()
    assert main(["precompile"]) == 1
    assert str(tmp_path / "user") in capsys.readouterr().err


def test_precompile_with_zero_jobs_is_rejected():
    arguments = [sys.executable, "-m", "gpuforest", "precompile", "--jobs", "0"]
    process = subprocess.run(arguments, capture_output=True, text=True)
    assert process.returncode == 2 and "--jobs must be at least 1" in process.stderr


@pytest.mark.skipif(os.name == "nt", reason="needs POSIX file modes")
@pytest.mark.parametrize(("directory_mode", "expected"), [(0o755, 0o644), (0o700, 0o600)])
def test_precompile_with_gpu_runs_workloads_and_shares_cubins(
    emulated, tmp_path, monkeypatch, directory_mode, expected
):
    devices, cubin = [], tmp_path / "kernel.cubin"
    cubin.touch(0o600)
    tmp_path.chmod(directory_mode)
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(command, "_choose_cache_directory", lambda: tmp_path)
    monkeypatch.setattr(command, "_run_workloads", lambda device, *_: devices.append(device))
    assert main(["precompile"]) == 0
    assert devices == ["cpu", "cuda"] and cubin.stat().st_mode & 0o777 == expected
