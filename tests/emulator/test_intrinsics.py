"""Intrinsics return what CUDA documents. With --hardware, the same cases run on a real GPU."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gpuforest._runtime import cuda_runtime
from gpuforest.backends.cuda.launch import Program
from tests import emulator
from tests.emulator import nvrtc
from tests.emulator.snippets import make_source

HELPERS = """
__device__ const i32 PRIMES[4] = {2, 3, 5, 7};
template <class T, i32 N> __device__ T reverse_block(T value) {
    __shared__ __align__(16) T values[N];
    values[threadIdx.x] = value;
    __syncthreads();
    return values[N - 1 - threadIdx.x];
}
template <class T, class Update> __device__ T reduce_atomically(T start, Update update) {
    __shared__ struct { T total; } shared;
    if (threadIdx.x == 0) shared.total = start;
    __syncthreads();
    update(&shared.total);
    __syncthreads();
    return shared.total;
}
__device__ void increment_with_cas(i32* total) {
    i32 expected = 0, actual;
    while ((actual = atomicCAS(total, expected, expected + 1)) != expected) expected = actual;
}
"""

# (expression, expected value) for thread t of 64. n is 1, but not a compile-time constant.
CASES = {
    "shuffle": ("__shfl_sync(ALL, (i64)t << 33, 37)", lambda t: (t // 32 * 32 + 5) << 33),
    "shuffle_width_8": ("__shfl_sync(ALL, t, 2, 8)", lambda t: t // 8 * 8 + 2),
    "shuffle_up": ("__shfl_up_sync(ALL, -t, 3)", lambda t: 3 - t if t % 32 >= 3 else -t),
    "shuffle_down": ("__shfl_down_sync(ALL, t, 3, 16)", lambda t: t + 3 if t % 16 < 13 else t),
    "shuffle_xor": ("2 * __shfl_xor_sync(ALL, t + 0.5, 5)", lambda t: 2 * (t ^ 5) + 1),
    "ballot": ("__ballot_sync(ALL, t < 36)", lambda t: 2**32 - 1 if t < 32 else 15),
    "ballot_of_halves": ("__ballot_sync(0xffffu << (t & 16), t & 1)", lambda t: 0xAAAA << (t & 16)),
    "any_lane": ("__any_sync(ALL, t == 40) != 0", lambda t: t >= 32),
    "all_lanes": ("__all_sync(ALL, t != 40) != 0", lambda t: t < 32),
    "match": ("__match_any_sync(ALL, (u64)(t % 4) << 40)", lambda t: 0x11111111 << t % 4),
    "block_count": ("__syncthreads_count(t % 4)", lambda t: 48),
    "block_or": ("__syncthreads_or(t == 40) != 0", lambda t: 1),
    "block_and": ("__syncthreads_and(t != 40)", lambda t: 0),
    "shared_in_templates": (
        "reverse_block<i32, 64>(t) + reverse_block<i64, 64>(100 * t)",
        lambda t: 101 * (63 - t),
    ),
    "atomic_add": (
        "reduce_atomically<u64>(1, [&](u64* p) { atomicAdd(p, (u64)t << 32); })",
        lambda t: 2016 << 32 | 1,
    ),
    "atomic_sub": ("reduce_atomically<i32>(0, [&](i32* p) { atomicSub(p, t); })", lambda t: -2016),
    "atomic_min": (
        "reduce_atomically<i64>(0, [&](i64* p) { atomicMin(p, (i64)-t); })",
        lambda t: -63,
    ),
    "atomic_max": (
        "reduce_atomically<u32>(0, [&](u32* p) { atomicMax(p, (u32)-t); })",
        lambda t: 2**32 - 1,
    ),
    "atomic_or": (
        "reduce_atomically<u32>(256, [&](u32* p) { atomicOr(p, (u32)t); })",
        lambda t: 319,
    ),
    "atomic_and": ("reduce_atomically<i32>(-1, [&](i32* p) { atomicAnd(p, ~t); })", lambda t: -64),
    "atomic_cas": (
        "reduce_atomically<i32>(0, [](i32* p) { increment_with_cas(p); })",
        lambda t: 64,
    ),
    "leading_zeros": ("__clz(t) + 100 * __clzll(t)", lambda t: 6432 - 101 * t.bit_length()),
    "first_bit": ("__ffs(t) + __ffsll(t)", lambda t: 2 * (t & -t).bit_length()),
    "set_bits": ("__popc(t) + __popcll((u64)t << 40)", lambda t: 2 * t.bit_count()),
    "bit_reversal": ("__brev(t)", lambda t: int(f"{t:032b}"[::-1], 2)),
    "high_words": ("__umulhi(t, ALL) + __umul64hi(t, ~0ull)", lambda t: 2 * max(t - 1, 0)),
    "ties_to_even": ("__double2ll_rn(t - 9.5)", lambda t: round(t - 9.5)),
    "mixed_signs": ("min(-n, (u32)t)", lambda t: t),
    "constant_array": ("PRIMES[t % 4]", lambda t: (2, 3, 5, 7)[t % 4]),
    "float32_flushes": ("__uint_as_float(n) > 0.0f", lambda t: 0),
    "float64_keeps_subnormals": ("__double_as_longlong(__longlong_as_double(n) * 3)", lambda t: 3),
    "no_fusion": ("(n + 0x1p-30) * (n - 0x1p-30) - n == 0", lambda t: 1),
}
BODIES = {name: f"out[t] = {expression};" for name, (expression, _) in CASES.items()}
BODIES["thread_order"] = "out[1 + blockIdx.x * blockDim.x + t] = atomicAdd((u64*)out, 1ull);"
SOURCE = make_source(BODIES, "i64* out, i32 n", HELPERS)


@pytest.mark.parametrize("name", CASES)
def test_intrinsic_returns_documented_value(cuda, name):
    out = cuda.empty(64, np.int64)
    Program(SOURCE).launch(name, 1, 64, out, 1)
    assert out.tolist() == [CASES[name][1](t) for t in range(64)]


def record_thread_order(kernels):
    out = cuda_runtime.import_cupy().zeros(1 + 7 * 50, np.int64)
    kernels.launch("thread_order", 7, 50, out, 0)
    return out.tolist()[1:]


def test_seed_determines_block_and_thread_order():
    emulator.skip_if_unavailable(emulator.get_unavailable_reason())
    orders = []
    for seed in (1, 1, 2):
        with emulator.emulated_gpu(seed):
            orders.append(record_thread_order(Program(SOURCE)))
    assert orders[0] == orders[1] != orders[2]
    assert sorted(orders[2]) == list(range(350)) != orders[2]


def test_launches_from_several_threads_all_complete(emulated):
    with ThreadPoolExecutor(4) as pool:
        orders = list(pool.map(record_thread_order, [Program(SOURCE)] * 40))
    assert all(sorted(order) == list(range(350)) for order in orders)
    assert emulated.counters.launches == {"thread_order": 40}


def test_nvrtc_compiles_same_source_and_reports_resources():
    emulator.skip_if_unavailable(nvrtc.get_unavailable_reason())
    report = nvrtc.compile_report(SOURCE, ("--std=c++17",), "sm_75")
    assert report.keys() == BODIES.keys()
    assert report["shared_in_templates"].shared_bytes == 64 * (4 + 8)
    assert report["ballot"].registers > 0
    assert report["ballot"][1:] == (0, 0, 0)


def test_nvrtc_reports_stack_and_errors():
    emulator.skip_if_unavailable(nvrtc.get_unavailable_reason())
    text = make_source({"k": "i32 a[99]; for (i32 i = 0; i < n; ++i) a[i] = out[i]; *out = a[t];"})
    assert nvrtc.compile_report(text, (), 90)["k"].stack_bytes >= 99 * 4
    with pytest.raises(nvrtc.NvrtcError, match="snippet.cu.*INFINITY"):
        nvrtc.compile_report(make_source({"k": "*out = INFINITY;"}), (), 90)
