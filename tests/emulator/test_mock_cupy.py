"""The mock CuPy is a subset of CuPy's API, rejects what CuPy rejects, and counts costs."""

import importlib
import inspect
import re
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from gpuforest._runtime import cuda_runtime
from tests.emulator import emulated_gpu, kernels, mock_cupy

MATRIX = np.array([[3, 1, 2, 1], [0, 5, 5, 4], [7, 6, 0, 2]], np.int32)


@pytest.fixture
def cp(emulated):
    return cuda_runtime.import_cupy()


def get_parameter_names(function):
    """Return the positional parameter names, in order, and the set of keyword names."""
    if text := re.match(
        r"\s*[\w.]+\((.*)\)", function.__doc__ or ""
    ):  # Cython's embedded signature
        names = [part.split("=")[0].split()[-1] for part in text[1].split(", ") if part]
        return [name for name in names if name != "self"], set(names)
    if inspect.isclass(function):  # skip constructors that only forward their arguments
        constructors = (base.__init__ for base in function.__mro__)
        function = next((c for c in constructors if "*args" not in str(inspect.signature(c))), None)
    if not inspect.isfunction(function):
        return None
    parameters = inspect.signature(function).parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return (
        [p.name for p in named if p.kind == p.POSITIONAL_OR_KEYWORD and p.name != "self"],
        {p.name for p in named if p.kind != p.POSITIONAL_ONLY} - {"self"},
    )


def find_api_differences(name, mock, real_object, is_method=False):
    if inspect.isclass(mock) and mock.__module__.startswith("tests."):
        for member in vars(mock):
            if re.match(r"_[^_]|__(module|dict|weakref|slots|firstlineno|static_\w+)__", member):
                continue
            if not hasattr(real_object, member):
                yield f"{name}.{member} is not in CuPy"
            elif not member.startswith("_"):
                pair = getattr(mock, member), getattr(real_object, member)
                yield from find_api_differences(f"{name}.{member}", *pair, is_method=True)
    if not callable(mock) or not mock.__module__.startswith("tests."):
        return
    if (real := get_parameter_names(real_object)) is None or (
        mocked := get_parameter_names(mock)
    ) is None:
        return
    positional, keywords = mocked
    if is_method and positional[:1] == ["a"]:  # a ROUTINES entry bound as a method
        positional, keywords = positional[1:], keywords - {"a"}
    if positional != real[0][: len(positional)] or not keywords <= real[1]:
        yield f"{name} takes {positional} and {keywords}, but CuPy's takes {real}"


@pytest.mark.filterwarnings("ignore")
def test_mock_names_and_keywords_exist_in_installed_cupy():
    cupy = pytest.importorskip("cupy")
    differences = list(find_api_differences("RawKernel", kernels.RawKernel, cupy.RawKernel))
    differences = [
        line for line in differences if not line.startswith("RawKernel takes")
    ]  # never constructed directly
    for module_name, contents in mock_cupy.MODULE_CONTENTS.items():
        package, _, leaf = module_name.rpartition(".")
        if package.startswith("cupy."):  # these are attributes rather than importable modules
            module = getattr(importlib.import_module(package), leaf)
        else:
            module = importlib.import_module(module_name)
        for name, mock in contents.items():
            differences += find_api_differences(
                f"{module_name}.{name}", mock, getattr(module, name)
            )
    assert differences == []


EXPRESSIONS = [
    "a[1:, ::-2]",
    "a[1, 2]",
    "a[a > 2]",
    "a[xp.asarray([2, 0]), 1:]",
    "a.T.reshape(2, 6)",
    "a.view(np.uint8).ravel()",
    "(7 - a) * a // 2 % 5 << 1 | ~a & np.int32(3)",
    "a.astype(np.float32) >= 2.5",
    "a.sum(axis=0) + a.max() - a.min(axis=0)",
    "(a == 5).any(axis=1) ^ (a > 0).all(axis=1)",
    "a.argmax(axis=1)",
    "xp.diff(xp.cumsum(a, dtype=np.uint32))",
    "xp.sort(a.astype(np.float64), axis=0)",
    "xp.unique(a, return_counts=True)[1]",
    "xp.searchsorted(xp.arange(6), a, side='right')",
    "xp.bincount(a.ravel(), minlength=10)",
    "xp.flatnonzero(a)",
    "xp.where(a > 2, a, -1)",
    "xp.take(a, xp.asarray([3, 3]), axis=1)",
    "xp.repeat(a[0], a[1])",
    "xp.concatenate([a, xp.ones_like(a), xp.full((0, 4), 2, np.int32)])",
    "xp.stack((xp.minimum(a, 2), xp.maximum(a, xp.zeros_like(a))), axis=1)",
    "xp.isnan(xp.asarray([1.0, np.nan]))",
    "xp.ascontiguousarray(a.T)",
]


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_array_expression_matches_numpy(cuda, expression):
    result = eval(expression, {"xp": cuda, "np": np, "a": cuda.asarray(MATRIX)})
    expected = eval(expression, {"xp": np, "np": np, "a": MATRIX})
    assert isinstance(result, cuda.ndarray)
    np.testing.assert_array_equal(result.get(), expected, strict=True)


@pytest.mark.parametrize(
    "statement",
    [
        "np.asarray(a)",
        "np.concatenate([a, a])",
        "a + host",
        "host + a",
        "host[a[0]]",
        "a[:] = host",
        "range(a[0, 0])",
        "cp.sum(host)",
        "cp.concatenate([a, host])",
        "cp.where(a > 0, a, host)",
        "a.set(host.astype(np.int64))",
        "a / 2",
        "a * 0.5",
        "a.astype(np.float32).sum()",
        "cp.cumsum(a, dtype=np.float64)",
        "a.astype(np.uint64) + a",
        "cp.bincount(a[0], weights=a[0])",
        "cp.asarray(['a'])",
        "cp.empty(1, object)",
    ],
)
def test_unsupported_operation_raises_error(cp, statement):
    with pytest.raises((TypeError, ValueError)):
        exec(statement, {"cp": cp, "np": np, "a": cp.asarray(MATRIX), "host": MATRIX})


def test_assignment_through_view_updates_base(cuda):
    device, host = cuda.asarray(MATRIX), MATRIX.copy()
    for a in (device, host):
        a[a == 5] = 9
        a.T[1] = a[:, 0].astype(np.int64)
        a[2][a[0, 2:]] += 10
        a[0, 2:].fill(-1)
    np.testing.assert_array_equal(device.get(), host)


def test_argsort_is_stable_and_asarray_keeps_fortran_order(cuda):
    keys = np.asfortranarray(np.arange(600).reshape(200, 3) % 7)
    device = cuda.asarray(keys)
    assert not device.flags.c_contiguous
    np.testing.assert_array_equal(device.argsort(axis=0).get(), keys.argsort(0, kind="stable"))


def test_float32_subnormals_flush_in_casts_and_comparisons(cuda):
    tiny = cuda.asarray(np.float32([1e-40]))
    assert not (tiny > 0).any()
    assert tiny.astype(np.float64).item() == 0 != tiny.item()


def test_foreign_array_import_shares_memory(cuda):
    a = cuda.asarray(MATRIX)
    foreign = SimpleNamespace(__cuda_array_interface__=a[:, 1::2].__cuda_array_interface__)
    cuda.asarray(foreign).fill(8)
    assert cuda.from_dlpack(a)[0].tolist() == [3, 8, 2, 8]


def test_sparse_matrix_get_returns_scipy_matrix(cuda):
    arrays = cuda.ones(2), cuda.asarray([2, 0]), cuda.arange(3)
    matrix = cuda_runtime.import_cupy_sparse().csr_matrix(arrays, shape=(2, 3))
    assert matrix.get().toarray().tolist() == [[0, 0, 1], [1, 0, 0]]


def test_counters_record_syncs_transfers_and_memory(emulated, cp):
    counters = emulated.counters
    a = cp.asarray(MATRIX)
    total = (a + 1).sum()
    assert (counters.syncs, counters.bytes_uploaded, counters.bytes_downloaded) == (0, 48, 0)
    assert (counters.live_bytes, counters.peak_bytes) == (2 * 512, 3 * 512)
    counters.reset()
    assert int(total) == 48 and len(a[a > 5]) == 2
    assert (counters.syncs, counters.bytes_uploaded, counters.bytes_downloaded) == (2, 0, 8)


def test_allocation_over_limit_succeeds_after_free():
    with emulated_gpu(memory_bytes=4096):
        cp = cuda_runtime.import_cupy()
        view = cp.empty(3000, np.uint8)[:1]
        with pytest.raises(cp.cuda.memory.OutOfMemoryError):
            cp.empty(2000, np.uint8)
        del view
        assert cp.empty(4096, np.uint8).size == 4096


def test_array_on_other_device_raises_value_error():
    with emulated_gpu(devices=2):
        cp = cuda_runtime.import_cupy()
        with cp.cuda.Device(1):
            a = cp.arange(3)
        assert (a.device.id, a.tolist(), cp.asarray(a).device.id) == (1, [0, 1, 2], 0)
        with pytest.raises(ValueError, match="device 1"):
            a.sum()


def test_async_copy_completes_only_after_wait(cp):
    pinned, device = cuda_runtime.import_cupyx().empty_pinned(1, np.int32), cp.zeros(1, np.int32)
    stream = cp.cuda.Stream(non_blocking=True)
    pinned[0] = 1
    device.set(pinned, stream=stream)
    pinned[0] = 2  # overwritten before the copy runs
    assert device.item() == 0
    cp.cuda.get_current_stream().wait_event(stream.record())
    assert device.item() == 2


def test_emulated_gpu_on_exit_restores_modules():
    before = sys.modules.get("cupy")
    with emulated_gpu():
        assert sys.modules["cupy"] is not before
    assert sys.modules.get("cupy") is before
