"""The emulator detects errors that a GPU would not report, and accepts correct kernels."""

import numpy as np
import pytest

from gpuforest._runtime import cuda_runtime
from gpuforest.backends.cuda.launch import Program
from tests.emulator import KernelError, skip_if_unavailable
from tests.emulator.build import CompileException
from tests.emulator.snippets import make_program, make_source

HELPERS = """
struct Padded { u8 tag; i64 value; };
__device__ __noinline__ Padded padded(i32 n) { Padded p; p.tag = 1; p.value = n; return p; }
__device__ __noinline__ i32 recurse(i32 n) {
    volatile i32 frame[512];
    frame[0] = n;
    return n < 0 ? 0 : recurse(n + 1) + frame[0];
}
"""
SHARED = "__shared__ i32 s[64];"

# Each runs as 2 blocks of 64 threads, with n = 64 and 64 unwritten elements in `out`.
FAULTS = {
    "no_block_barrier": (
        SHARED + "s[t] = 0; __syncthreads(); s[t] = t; __syncwarp(); out[t] = s[t ^ 32];",
        "race in shared memory: no __syncthreads",
    ),
    "no_warp_barrier": (
        SHARED + "s[t] = 0; __syncthreads(); s[t] = t; out[t] = s[t ^ 1];",
        "race in shared memory: no __syncwarp",
    ),
    "no_barrier_before_reuse": (
        SHARED + "s[t] = t; __syncthreads(); out[t] = s[0]; if (t == 0) s[0] = n;",
        "race in shared memory",
    ),
    "no_barrier_after_atomics": (
        SHARED + "s[t] = 0; __syncthreads(); atomicAdd(s, 1); out[t] = s[0];",
        "race in shared memory",
    ),
    "ballot_as_barrier": (
        SHARED + "s[t] = t; __ballot_sync(ALL, 1); out[t] = s[t ^ 1];",
        "no __syncwarp",
    ),
    "half_warp_barrier": (
        SHARED + "s[t] = 0; __syncthreads(); s[t] = t; __syncwarp(0xffffu << (t & 16));"
        "out[t] = s[t ^ 16];",
        "no __syncwarp",
    ),
    "no_block_barrier_in_global_memory": (
        "out[t] = 0; __syncthreads(); out[t] = t; __syncwarp(); out[t] += out[t ^ 32];",
        "race in global memory: no __syncthreads",
    ),
    "no_warp_barrier_in_global_memory": (
        "out[t] = 0; __syncthreads(); out[t] = t; if (out[t ^ 1] < 0) out[t] = 0;",
        "race in global memory: no __syncwarp",
    ),
    "conflicting_global_byte_writes": ("((u8*)out)[t / 2] = t;", "global memory: no __syncwarp"),
    "conflicting_writes": (SHARED + "s[0] = t;", "between this write and the write"),
    "blocks_write_different_values": ("out[t] = blockIdx.x;", "write by another block"),
    "write_past_end": ("out[t + 1] = t;", "out-of-bounds write of 4 bytes in global"),
    "read_before_start": ("out[t] = t ? 0 : out[-1];", "out-of-bounds read of 4 bytes in global"),
    "write_outside_arena": ("out[(i64)n << 36] = t;", "not device memory"),
    "null_pointer": ("*(i32*)(u64)(n - 64) = t;", "not device memory"),
    "past_static_shared": (SHARED + "i32* p = s; p[t + n] = t;", "out-of-bounds write"),
    "past_dynamic_shared": ("dynamic_shared[t] = t;", "out-of-bounds write of 8 bytes in shared"),
    "past_local_array": ("i32 a[4] = {}; a[t] = 1; out[t] = a[0];", "out-of-bounds index"),
    "unwritten_global": ("out[t] += 1;", "global memory that was never written"),
    "unwritten_atomic": ("atomicAdd(out, 1);", "atomic update .* never written"),
    "unwritten_shared": (SHARED + "out[t] = s[t];", "shared memory that was never written"),
    "other_blocks_shared": (
        SHARED + "if (blockIdx.x == 0) s[t] = t; __syncthreads(); out[t] = s[t];",
        "never written",
    ),
    "misaligned_word": ("*(i64*)(out + 1) = t;", "misaligned"),
    "misaligned_vector": ("*(uint4*)(out + 2) = make_uint4(t, t, t, t);", "misaligned"),
    "two_barriers": ("if (t < 32) __syncthreads();\nelse __syncthreads();", "divergent barrier"),
    "lanes_skip_barrier": ("if (t < 40) __syncthreads();", "divergent barrier"),
    "mask_too_wide": ("if (t % 2) out[t] = __shfl_sync(ALL, t, 1);", "wrong mask"),
    "mask_too_narrow": ("out[t] = __ballot_sync(0xffff, 1);", "leaves out the calling lane"),
    "two_collectives": (
        "out[t] = t % 2 ? __any_sync(ALL, 1) : __ballot_sync(ALL, 1);",
        "another collective",
    ),
    "wide_shift": ("out[t] = 1u << t;", "shift"),
    "division_by_zero": ("out[t] = n / t;", "division by zero"),
    "signed_overflow": ("out[t] = t * n * 1000000;", "signed overflow"),
    "stack_overflow": ("out[t] = recurse(n);", "stack overflow"),
    "infinite_loop": ("while (n) __syncthreads();", "infinite loop"),
    "too_much_static_shared": ("__shared__ u8 s[49153]; s[t] = 0;", "over the limit"),
}

# Each writes n to every element of `out`.
CORRECT = {
    "same_value_from_all": SHARED + "s[0] = n; __syncthreads(); out[t] = s[0];",
    "neighbouring_bytes": "__shared__ u8 s[64]; s[t] = n; __syncwarp(); out[t] = s[t ^ 1];",
    "global_bytes_after_barrier": "if (blockIdx.x) return; ((u8*)out)[t] = 0; __syncthreads();"
    "out[63 - t] = n;",
    "half_warps": SHARED + "s[t] = n; __syncwarp(0xffffu << (t & 16)); out[t] = s[t ^ 1];",
    "full_warp_returns": "out[t] = n; if (t >= 32) return; __syncthreads();",
    "struct_with_padding": "__shared__ Padded a[64], b[64]; a[t].tag = 0; a[t].value = n;"
    "__syncthreads(); b[t] = a[63 - t]; __syncthreads(); out[t] = b[t ^ 1].value;",
    "stored_call_result": "__shared__ Padded a[64]; a[t] = padded(n); __syncthreads();"
    "out[t] = a[t ^ 1].value;",
    "exchange_first": "atomicExch(out + t, n);",
    "poison_as_a_value": "__shared__ u8 s[64]; s[t] = 0xa5; __syncthreads();"
    "out[t] = s[t ^ 1] - 0xa5 + n;",
}

SOURCE = make_source({name: body for name, (body, _) in FAULTS.items()} | CORRECT, helpers=HELPERS)


@pytest.fixture
def out(emulated):
    emulated.steps_per_block = 100_000
    return cuda_runtime.import_cupy().empty(64, np.int32)


@pytest.mark.parametrize("name", FAULTS)
def test_faulty_kernel_raises_in_any_thread_order(out, name):
    kernels = Program(SOURCE)
    for _ in range(3):
        with pytest.raises(KernelError, match=f"^{name}: .*{FAULTS[name][1]}"):
            kernels.launch(
                name, 2, 64, cuda_runtime.import_cupy().empty_like(out), 64, shared_bytes=256
            )
    kernels.launch("same_value_from_all", 2, 64, out, 64)  # the emulator is still usable
    assert out.tolist() == [64] * 64


@pytest.mark.parametrize("name", CORRECT)
def test_correct_kernel_runs_without_error(out, name):
    Program(SOURCE).launch(name, 20, 64, out, 64)
    assert out.tolist() == [64] * 64


def test_non_atomic_add_across_blocks_raises_race_error(out):
    bodies = {"atomic": "atomicAdd(out + t, n);", "non_atomic": "out[t] += n;"}
    kernels, totals = Program(make_source(bodies)), cuda_runtime.import_cupy().zeros(64, np.int32)
    kernels.launch("atomic", 3, 64, totals, 2)
    kernels.launch("non_atomic", 1, 64, totals, 2)
    assert totals.tolist() == [8] * 64
    with pytest.raises(KernelError, match="race in global memory between this read and the write"):
        kernels.launch("non_atomic", 2, 64, totals, 2)


BOUNDED = """extern "C" __global__ void __launch_bounds__(2 * 64, 1)
bounded(i32* out) {  // a comment; with a {
    __shared__ i32 tile[1024];
    tile[threadIdx.x] = 0;
    out[threadIdx.x] = 1;
}
"""


def test_kernel_error_names_source_line(out):
    with pytest.raises(KernelError, match=r"thread \d+: .*\(at snippet.cu:5\)"):
        make_program(BOUNDED).launch("bounded", 1, 128, out)


@pytest.mark.parametrize(
    ("threads", "shared_bytes"), [(129, 0), (1025, 0), (32, 65 << 10), (32, 61 << 10)]
)
def test_launch_over_limits_raises_kernel_error(out, threads, shared_bytes):
    with pytest.raises(KernelError, match="bounded: .*over the limit"):
        make_program(BOUNDED).launch("bounded", 1, threads, out, shared_bytes=shared_bytes)


@pytest.mark.parametrize(
    ("scalars", "shared_bytes", "message"),
    [
        ((64,), 0, "argument 1 takes 4 bytes, not 8"),
        ((), 0, "takes 2 arguments, not 1"),
        ((np.int32(64),), 49 << 10, "over the limit"),
        ((np.int32(64),), 48 << 10, "over the limit"),  # with its static shared memory
    ],
)
def test_raw_launch_with_invalid_arguments_raises_kernel_error(out, scalars, shared_bytes, message):
    kernel = cuda_runtime.import_cupy().RawModule(code=SOURCE).get_function("same_value_from_all")
    with pytest.raises(KernelError, match=message):
        kernel((1,), (64,), (out, *scalars), shared_mem=shared_bytes)


def test_access_to_freed_memory_raises_kernel_error(out):
    cp = cuda_runtime.import_cupy()
    freed_pointer = np.uint64(cp.zeros(64, np.int32).data.ptr)
    kernel = cp.RawModule(code=SOURCE).get_function("exchange_first")
    with pytest.raises(KernelError, match="out-of-bounds"):
        kernel((1,), (64,), (freed_pointer, np.int32(1)))


def test_array_copy_preserves_unwritten_state(out):
    kernels = Program(SOURCE)
    out[:32] = np.int32(-0x5A5A5A5B)  # the poison bit pattern
    kernels.launch("unwritten_global", 1, 32, out.copy(), 64)
    with pytest.raises(KernelError, match="never written"):
        kernels.launch("unwritten_global", 1, 33, out.copy(), 64)
    assert out.get()[32:].tobytes() == b"\xa5" * 128


def test_overload_missing_from_cuda_raises_compile_error(out):
    kernels = Program(make_source({"add": "atomicAdd((i64*)out, 1ll);"}))
    with pytest.raises(CompileException, match="atomicAdd"):
        kernels.launch("add", 1, 1, out, 0)


@pytest.mark.parametrize(("ci", "outcome"), [("", pytest.skip), ("true", pytest.fail)])
def test_skip_if_unavailable_skips_locally_and_fails_in_ci(monkeypatch, ci, outcome):
    monkeypatch.setenv("CI", ci)
    skip_if_unavailable(None)
    with pytest.raises(outcome.Exception, match="no compiler"):
        skip_if_unavailable("no compiler")
