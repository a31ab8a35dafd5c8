"""Passes over a grown forest, run in batches of trees on the device that stores it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress

from gpuforest._runtime.arrays import get_array_module, is_on_device
from gpuforest._runtime.threads import make_slices, parallel_map
from gpuforest.backends.base import Backend
from gpuforest.backends.cpu.backend import CpuBackend
from gpuforest.backends.cuda.backend import CudaBackend
from gpuforest.model.forest import Forest, concatenate_forests

SCRATCH_BYTES = 8 << 30
# Upper estimates of the scratch memory of a pass.
_BYTES_PER_LEAF = 160
_BYTES_PER_VALUE = 48
# Of leaves times values per leaf. It amortizes a task's Python overhead, and fits in the cache.
HOST_BATCH_VALUES = 1 << 15


def map_tree_batches[Result](
    function: Callable[[Backend, Forest], Result], forest: Forest, n_threads: int = 1
) -> list[Result]:
    """Return `function(backend, batch)` for consecutive batches of the trees of `forest`.

    A GPU takes as many trees as fit in its memory. A CPU task takes one large tree or several small
    ones. The CPU runs if the forest has a host copy, or if the GPU runs out of memory.
    """
    if not forest.has_host_copy:
        with suppress(MemoryError), CudaBackend(forest.feature.device.id, n_threads) as gpu:
            try:
                return [
                    function(gpu, forest.view_trees(trees.start, trees.stop))
                    for trees in make_slices(forest.n_trees, _count_batch_trees(gpu, forest))
                ]
            finally:
                gpu.release_scratch()
    host, cpu = forest.to_host(), CpuBackend(n_threads=1)
    batch_trees = max(1, HOST_BATCH_VALUES * host.n_trees // _count_values(host))
    return parallel_map(
        lambda trees: function(cpu, host.view_trees(trees.start, trees.stop)),
        make_slices(host.n_trees, batch_trees),
        n_threads,
    )


def coalesce_batches(batches: Iterable[Forest], n_threads: int) -> Iterator[Forest]:
    """Yield `batches`, with host batches concatenated until each has a task for every thread."""
    pending: list[Forest] = []
    for batch in batches:
        is_host_batch = not is_on_device(batch.feature)
        if is_host_batch:
            pending.append(batch)
        n_tasks = sum(
            min(each.n_trees, _count_values(each) / HOST_BATCH_VALUES) for each in pending
        )
        if pending and (n_tasks >= n_threads or not is_host_batch):
            yield concatenate_forests(pending)
            pending = []
        if not is_host_batch:
            yield batch
    if pending:
        yield concatenate_forests(pending)


def merge_batches(batches: Sequence[Forest]) -> Forest:
    """Concatenate `batches` on the current GPU if all are there and fit, else on the host."""
    if all(is_on_device(batch.feature) for batch in batches):
        with suppress(MemoryError):
            return concatenate_forests(batches, get_array_module(batches[0].feature))
    return concatenate_forests([batch.to_host() for batch in batches])


def _count_values(forest: Forest) -> int:
    return forest.n_leaves * forest.value_count


def _count_batch_trees(gpu: Backend, forest: Forest) -> int:
    forest_bytes = _BYTES_PER_LEAF * forest.n_leaves + _BYTES_PER_VALUE * forest.values.size
    return max(1, gpu.limit_scratch_bytes(SCRATCH_BYTES) * forest.n_trees // forest_bytes)
