"""Launch arguments are validated against the kernel's source and arrive unchanged."""

import weakref

import numpy as np
import pytest

from gpuforest._runtime import cuda_context, cuda_runtime
from gpuforest.backends.cuda import launch, source
from gpuforest.backends.cuda.declarations import Declarations
from tests import emulator
from tests.emulator.build import CompileException
from tests.emulator.snippets import PRELUDE, make_program

SOURCE = """
struct __align__(16) Node {
    u8 tag;  // a comment; with a semicolon
    i32 /* and another } */ child;
};
struct Range {
    i16 first;
    f64 scale;
    u8 flag;
};
struct Table {
    u8 tag;
    Range range;
    const CODE* __restrict__ codes;
#if SPARSE
    const i64* starts;
#else
    i32 width;
#endif
    __device__ f64 at(i32 i) const { return codes[range.first + i] * range.scale; }
};

extern "C" __global__ void __launch_bounds__(max_threads(2), 1) echo(
    f64* __restrict__ out, const CODE* optional, u8 small, i64 large, f32 narrow, const f64 wide) {
    const f64 received[] = {optional ? (f64)*optional : -1.0, (f64)small, (f64)large, narrow, wide};
    out[threadIdx.x] = received[threadIdx.x];
}
extern "C" __global__ void read_table(f64* out, Table table) {
    out[threadIdx.x] = table.at(threadIdx.x) + table.tag + table.range.flag;
}
extern "C" __global__ void write_nodes(Node* nodes) {
    nodes[threadIdx.x] = {7, (i32)threadIdx.x};
}
extern "C" __global__ void write_last_word(f64* out, i32 words) {
    dynamic_shared[words - 1] = words;
    *out = dynamic_shared[words - 1];
}
"""
SOURCE = "__host__ __device__ constexpr i32 max_threads(i32 warps) { return 32 * warps; }" + SOURCE


@pytest.fixture
def kernels(cuda):
    return make_program(SOURCE, CODE="u16", SPARSE=False)


@pytest.fixture
def arguments(cuda):
    return {
        "out": cuda.zeros(5),
        "optional": None,
        "small": True,
        "large": -(2**40),
        "narrow": 0.1,
        "wide": np.int32(3),
    }


def test_launch_converts_scalars_to_declared_types(cuda, kernels, arguments):
    kernels.launch("echo", 1, 5, *arguments.values())
    assert arguments["out"].tolist() == [-1, 1, -(2**40), np.float32(0.1), 3]
    arguments.update(optional=cuda.full(1, 9, np.uint16), narrow=np.inf)
    kernels.launch("echo", np.int64(1), 5, *arguments.values())
    assert arguments["out"].tolist() == [9, 1, -(2**40), np.inf, 3]


@pytest.mark.parametrize(
    ("name", "make", "message"),
    [
        ("out", lambda cp: np.zeros(5), "must be a device array"),
        ("out", lambda cp: 0, "must be a device array"),
        ("out", lambda cp: cp.zeros(5, np.float32), "must have dtype float64, not float32"),
        ("out", lambda cp: cp.zeros(10)[::2], "must be C-contiguous"),
        ("out", lambda cp: cp.zeros((5, 2), order="F"), "must be C-contiguous"),
        ("optional", lambda cp: cp.zeros(1, np.uint32), "must have dtype uint16"),
        ("small", lambda cp: 256, "must fit in uint8"),
        ("small", lambda cp: np.int64(-1), "must fit in uint8"),
        ("large", lambda cp: 1.0, "must be an integer"),
        ("large", lambda cp: cp.zeros((), np.int64), "must be an integer"),
        ("narrow", lambda cp: 1e39, "must fit in float32"),
        ("wide", lambda cp: None, "must be a number"),
    ],
)
def test_launch_invalid_argument_error_names_parameter(
    cuda, kernels, arguments, name, make, message
):
    arguments[name] = make(cuda)
    with pytest.raises(TypeError, match=f"echo: `{name}` {message}"):
        kernels.launch("echo", 1, 5, *arguments.values())


def test_launch_invalid_count_name_or_grid_raises(kernels, arguments):
    with pytest.raises(TypeError, match=r"takes 6 arguments \(out, optional, .*\), not 1"):
        kernels.launch("echo", 1, 5, None)
    with pytest.raises(ValueError, match="no kernel 'ecko' among echo, read_table"):
        kernels.launch("ecko", 1, 5)
    for blocks, threads in [(-1, 5), (2**31, 5), (1, 0)]:
        with pytest.raises(ValueError, match="cannot run"):
            kernels.launch("echo", blocks, threads, *arguments.values())


def test_launch_empty_grid_runs_nothing(kernels, arguments):
    kernels.launch("echo", 0, 5, *arguments.values())
    assert arguments["out"].tolist() == [0] * 5


def test_launch_shared_memory_up_to_device_limit_succeeds(cuda, kernels):
    out = cuda.zeros(1)
    for size in (8, cuda_runtime.get_device_limits().shared_bytes_per_block, 49 << 10):
        kernels.launch("write_last_word", 1, 1, out, size // 8, shared_bytes=size)
        assert out.item() == size // 8


def make_table_struct(kernels, codes, **fields):
    range_struct = kernels.make_struct("Range", first=1, scale=0.5, flag=10)
    return kernels.make_struct("Table", tag=100, range=range_struct, codes=codes, **fields)


def test_struct_is_accepted_only_by_programs_with_equal_layout(cuda, kernels):
    table, out = make_table_struct(kernels, cuda.arange(4, dtype=np.uint16), width=0), cuda.zeros(3)
    make_program(SOURCE, CODE="u16", SPARSE=False).launch("read_table", 1, 3, out, table)
    assert out.tolist() == [110.5, 111, 111.5]
    with pytest.raises(TypeError, match="`table` must be this program's struct Table"):
        make_program(SOURCE, CODE="u32", SPARSE=False).launch("read_table", 1, 3, out, table)


def test_struct_keeps_its_arrays_alive(emulated, kernels):
    codes = cuda_runtime.import_cupy().zeros(4, np.uint16)
    alive, table = weakref.ref(codes), make_table_struct(kernels, codes, width=0)
    del codes
    assert alive() is not None
    del table
    assert alive() is None


def test_make_struct_invalid_fields_raises_type_error(cuda, kernels):
    with pytest.raises(TypeError, match=r"missing fields \['width'\], unknown fields \['starts'\]"):
        make_table_struct(kernels, None, starts=None)
    with pytest.raises(TypeError, match="struct Table: `codes` must have dtype uint16"):
        make_table_struct(kernels, cuda.zeros(1), width=0)
    sparse = make_program(SOURCE, CODE="u16", SPARSE=True)
    table = make_table_struct(sparse, None, starts=None)
    assert table.record.view(table.layout.dtype)["starts"] == 0


def test_launch_struct_array_requires_matching_item_size(cuda, kernels):
    nodes = cuda.zeros((3, 4), np.int32)
    kernels.launch("write_nodes", 1, 3, nodes)
    records = nodes.get().view(kernels.get_struct_dtype("Node")).ravel()
    assert records.tolist() == [(7, 0), (7, 1), (7, 2)]
    for invalid in (cuda.zeros((3, 2), np.int32), cuda.zeros((3, 4), np.float32)):
        with pytest.raises(
            TypeError, match="`nodes` must be an integer array whose last axis spans 16"
        ):
            kernels.launch("write_nodes", 1, 3, invalid)


def test_get_struct_dtype_unsupported_declaration_raises(cuda):
    kernels = make_program("struct Pair { i32 a, b; }; struct Loose { int a; };")
    with pytest.raises(ValueError, match="struct Pair: cannot parse the declaration 'i32 a, b'"):
        kernels.get_struct_dtype("Pair")
    with pytest.raises(ValueError, match="'int' is neither a struct nor"):
        kernels.get_struct_dtype("Loose")


@pytest.mark.parametrize(
    ("condition", "expected"),
    [("A", True), ("B", False), ("UNDEFINED", False), ("A == 2", True), ("A == 1", False),
     ("A >= 2", True), ("A >= 3", False)],
)  # fmt: skip
def test_declarations_conditional_selects_branch(condition, expected):
    text = f"struct S {{\n#if {condition}\ni32 taken;\n#else\ni32 other;\n#endif\n}};"
    fields = Declarations(text, {"A": 2, "B": False}).get_struct_type("S").fields
    assert list(fields) == ["taken" if expected else "other"]


@pytest.mark.parametrize(
    "text", ["#ifdef A", "#define A 1", "#if A\n#elif B", "#if A\n#if B", "#if A && B", "#if !A"]
)
def test_declarations_unsupported_directive_raises_value_error(text):
    with pytest.raises(ValueError, match="unsupported"):
        Declarations(text, {})


@pytest.fixture
def gpu_with_sources(monkeypatch):
    sources = {
        "stage.cu": '#include "a.cuh"\n#include "b.cuh"\n'
        'extern "C" __global__ void write_sum(i32* out) { *out = A + B * SCALE; }',
        "a.cuh": PRELUDE + "constexpr i32 A = 1;",
        "b.cuh": '#include "a.cuh"\nconstexpr i32 B = A + 1;',
    }
    monkeypatch.setattr(source, "_read_file", sources.__getitem__)
    emulator.skip_if_unavailable(emulator.get_unavailable_reason())
    with emulator.emulated_gpu(devices=2) as gpu:
        yield gpu


def test_get_program_inlines_headers_once_and_passes_defines(gpu_with_sources):
    out = cuda_runtime.import_cupy().zeros(1, np.int32)
    launch.get_program("stage", SCALE=10).launch("write_sum", 1, 1, out)
    assert out.item() == 21
    options = ("--std=c++17", "--fmad=false", "-DSCALE=10")
    assert gpu_with_sources.compiled == [(source.load_source("stage"), options)]
    assert "#include" not in source.load_source("stage")


def test_get_program_caches_by_defines_and_device(gpu_with_sources):
    cp = cuda_runtime.import_cupy()
    first, out = launch.get_program("stage", SCALE=10, X=1), cp.zeros(1, np.int32)
    assert launch.get_program("stage", X=1, SCALE=10) is first
    assert launch.get_program("stage", SCALE=11, X=1) is not first
    with cp.cuda.Device(1):
        assert launch.get_program("stage", SCALE=10, X=1) is not first
        with pytest.raises(TypeError, match="`out` must be on GPU 1, not GPU 0"):
            launch.get_program("stage", SCALE=10).launch("write_sum", 1, 1, out)


def test_program_started_in_background_compiles_on_its_device(gpu_with_sources):
    with cuda_context.use_device(1):
        launch.get_program("stage", SCALE=10).start_compilation().result()
    assert gpu_with_sources.contexts == {1}


def test_program_with_invalid_source_raises_at_launch(gpu_with_sources):
    program = launch.get_program("stage", SCALE="undeclared")
    program.start_compilation()
    with pytest.raises(CompileException, match="undeclared"):
        program.launch("write_sum", 1, 1, cuda_runtime.import_cupy().zeros(1, np.int32))
