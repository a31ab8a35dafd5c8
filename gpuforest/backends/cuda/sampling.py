"""Row sampling on the device: the host side of kernels/sampling.cu."""

from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from gpuforest._runtime.arrays import Array, get_array_module
from gpuforest.backends.base import Backend
from gpuforest.backends.context import GrowerContext
from gpuforest.backends.cuda.arithmetic import apply_operation, sum_in_order
from gpuforest.backends.cuda.launch import get_program
from gpuforest.backends.cuda.launch_config import TILE_THREADS, count_blocks
from gpuforest.backends.sampler import MAX_PROBABILITY, Sampler, build_sampler, get_sampler
from gpuforest.backends.unit_sampler import UnitSampler, get_unit_sampler
from gpuforest.model.sampling import SamplingSpec

# These mirror constants in the kernels.
ALIAS_THREADS = 1024
HASH_THREADS = 256

_SAMPLES_PER_THREAD = 8
_device_samplers: WeakKeyDictionary[SamplingSpec, Sampler] = WeakKeyDictionary()


def upload_unless_empty(backend: Backend, array: Array) -> Any:
    """Upload `array`, or return None, which a kernel receives as a null pointer, if it is empty."""
    return backend.asarray(array) if array.size else None


def prepare_sampler(backend: Backend, sampling: SamplingSpec) -> Sampler:
    if not backend.is_on_device(sampling.weights):
        return get_sampler(sampling)
    if sampling not in _device_samplers:
        sampler = build_sampler(sampling, _build_alias_table)
        backend.synchronize()  # later calls may use another stream
        _device_samplers[sampling] = sampler
    return _device_samplers[sampling]


def _build_alias_table(weights: Array) -> tuple[Array, Array]:
    cp, row_count = get_array_module(weights), len(weights)
    probabilities = apply_operation("divide", weights, float(weights.max()))  # sync
    scale = row_count / sum_in_order(probabilities)[0]
    apply_operation("multiply", probabilities, scale, probabilities)
    is_underfull = probabilities < 1.0
    underfull, overfull = (
        cp.flatnonzero(mask).astype(np.int32)  # sync
        for mask in (is_underfull, ~is_underfull)
    )
    alias_threshold = cp.full(row_count, MAX_PROBABILITY, np.int32)
    alias = cp.arange(row_count, dtype=np.int32)
    get_program("sampling").launch(
        "fill_alias_table", 1, ALIAS_THREADS,
        probabilities, underfull, len(underfull), overfull, len(overfull), alias_threshold, alias,
    )  # fmt: skip
    return alias_threshold, alias


def compute_bootstrap_counts(backend: Backend, sampling: SamplingSpec, trees: range) -> Array:
    sampling = sampling.make_accessible(backend)
    if sampling.samples_units:
        return _count_unit_samples(backend, get_unit_sampler(sampling), trees)
    sampler = prepare_sampler(backend, sampling)
    return _count_bootstrap_samples(backend, sampler, trees, sampling.n_rows)


def _upload_sampler(backend: Backend, sampler: Sampler | UnitSampler) -> Any:
    fields = {
        name: value if isinstance(value, int) else upload_unless_empty(backend, value)
        for name, value in sampler._asdict().items()
    }
    return get_program("sampling").make_struct(type(sampler).__name__, **fields)


def _count_unit_samples(backend: Backend, sampler: UnitSampler, trees: range) -> Array:
    kernels, device_sampler = get_program("sampling"), _upload_sampler(backend, sampler)
    unit_counts = backend.xp.zeros((len(trees), sampler.unit_count + 1), np.int32)
    blocks_per_tree = count_blocks(sampler.sample_count, TILE_THREADS * _SAMPLES_PER_THREAD)
    kernels.launch(
        "count_unit_samples", blocks_per_tree * len(trees), TILE_THREADS,
        device_sampler, trees.start, blocks_per_tree, unit_counts,
    )  # fmt: skip
    counts = backend.xp.empty((len(trees), len(sampler.row_unit)), np.int32)
    kernels.launch(
        "gather_row_counts", count_blocks(counts.size), TILE_THREADS,
        device_sampler, unit_counts, counts.size, counts.shape[1], counts,
    )  # fmt: skip
    return counts


def _count_bootstrap_samples(
    backend: Backend, sampler: Sampler, trees: range, row_length: int
) -> Array:
    kernels = get_program("sampling")
    counts = backend.xp.zeros((len(trees), row_length), np.int32)
    blocks_per_tree = count_blocks(sampler.sample_count, TILE_THREADS * _SAMPLES_PER_THREAD)
    kernels.launch(
        "count_bootstrap_samples", blocks_per_tree * len(trees), TILE_THREADS,
        _upload_sampler(backend, sampler), trees.start, blocks_per_tree, row_length, counts,
    )  # fmt: skip
    return counts


def hash_values(sample: Array) -> int:
    """Return the checksum of backends/fingerprint.py for a matrix on the current GPU.

    The kernel reads any strides, because each CuPy operation would first have to compile.
    """
    if sample.dtype not in (np.float64, np.float32, np.int32):
        raise TypeError(f"sample must be float64, float32 or int32, got {sample.dtype}.")
    checksum = get_array_module(sample).empty(1, np.int64)
    get_program("sampling").launch(
        "hash_values", 1, HASH_THREADS,
        sample.data.ptr, sample.itemsize, sample.dtype.kind == "i",
        *(stride // sample.itemsize for stride in sample.strides),
        sample.shape[1], sample.size, checksum,
    )  # fmt: skip
    return int(checksum.get()[0])  # sync


def build_row_samples(
    backend: Backend, context: GrowerContext, trees: range
) -> tuple[Array, Array]:
    """Return the trees' concatenated `RowSample`s (uint64) and their offsets (int32)."""
    cp, kernels, n_rows = backend.xp, get_program("sampling"), context.rows_per_tree
    n_elements = len(trees) * n_rows
    grid = count_blocks(n_elements), TILE_THREADS
    if context.config.sampling.method != "bootstrap":
        row_samples = cp.empty(n_elements, np.uint64)
        first_row = context.get_first_row(trees.start)
        row_step = context.get_first_row(trees.start + 1) - first_row
        counts = upload_unless_empty(backend, context.counts)
        kernels.launch(
            "list_all_rows", *grid, counts, n_elements, n_rows, first_row, row_step, row_samples
        )
        return row_samples, cp.arange(0, n_elements + 1, n_rows, dtype=np.int32)
    # The dataset contains only the rows with nonzero weight.
    sampling, rows = context.config.sampling, context.sampler.nonzero_weight_rows
    if sampling.samples_units:
        unit_sampler = get_unit_sampler(sampling).select_rows(rows)
        counts = _count_unit_samples(backend, unit_sampler, trees).ravel()
    else:
        compact_sampler = context.sampler._replace(nonzero_weight_rows=rows[:0])
        counts = _count_bootstrap_samples(backend, compact_sampler, trees, n_rows).ravel()
    inclusive_prefix_sum = cp.cumsum(counts > 0, dtype=np.int32)
    row_samples = cp.empty(int(inclusive_prefix_sum[-1]), np.uint64)  # sync
    kernels.launch(
        "compact_sampled_rows", *grid, counts, inclusive_prefix_sum, n_elements, n_rows, row_samples
    )
    return row_samples, cp.concatenate(
        [cp.zeros(1, np.int32), inclusive_prefix_sum[n_rows - 1 :: n_rows]]
    )
