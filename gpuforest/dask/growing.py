"""Growing ranges of trees on the workers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import cycle, pairwise
from typing import Any

from distributed import Client, as_completed, get_worker

from gpuforest._runtime.warning import defer_warnings, issue_worker_warnings
from gpuforest.backends.config import TrainingConfig
from gpuforest.data.dataset import Dataset
from gpuforest.estimators.distributed import TreeGrower
from gpuforest.model.forest import Forest, concatenate_forests
from gpuforest.training.grow import ProgressCallback


@dataclass(frozen=True)
class TrainingTask:
    """Trees to grow on the data that `read(*arguments)` returns. Arguments may be futures."""

    trees: range
    read: Callable[..., tuple[Dataset, TrainingConfig]]
    arguments: tuple[Any, ...]


def get_worker_addresses(client: Client) -> list[str]:
    client.wait_for_workers(1)
    return sorted(client.nthreads())


def divide_trees(trees: range, n_ranges: int) -> list[range]:
    """Divide `trees` into at most `n_ranges` nonempty, consecutive ranges of near-equal length."""
    n_ranges = min(n_ranges, len(trees))
    bounds = [len(trees) * index // n_ranges for index in range(n_ranges + 1)]
    return [trees[first:stop] for first, stop in pairwise(bounds)]


def run_training_tasks(
    client: Client, grower: TreeGrower, tasks: Sequence[TrainingTask], progress: ProgressCallback
) -> Forest:
    """Return the concatenated trees of all tasks. Dask reruns the tasks of a lost worker."""
    last_future_by_worker: dict[str, Any] = {}
    futures = []
    for task, worker in zip(tasks, cycle(get_worker_addresses(client))):
        # A task uses all of a worker's threads and much of its memory, so it depends on the
        # worker's previous task.
        last_future_by_worker[worker] = client.submit(
            defer_warnings,
            _grow_trees,
            grower,
            last_future_by_worker.get(worker),
            task.trees,
            task.read,
            *task.arguments,
            workers=[worker],
            allow_other_workers=True,
            pure=False,
        )
        futures.append(last_future_by_worker[worker])
    try:
        results = {}
        for future in as_completed(futures, loop=client.loop):
            forest, _ = results[future.key] = future.result()
            progress(forest.n_trees)
    except BaseException:
        client.cancel(futures)
        raise
    issue_worker_warnings(warning for _, deferred in results.values() for warning in deferred)
    return concatenate_forests([results[future.key][0] for future in futures])


def _grow_trees(
    grower: TreeGrower,
    dependency: object,
    trees: range,
    read: Callable[..., tuple[Dataset, TrainingConfig]],
    *arguments: Any,
) -> Forest:
    dataset, config = read(*arguments)
    return grower.grow_trees(dataset, config, trees, get_worker().state.nthreads)
