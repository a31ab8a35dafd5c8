"""Level-wise splitting of a batch of trees. The host reads at most six counters per level."""

import itertools
from typing import Any, NamedTuple

import numpy as np

from gpuforest._runtime import cuda_runtime
from gpuforest._runtime.arrays import Array
from gpuforest.backends.base import Backend
from gpuforest.backends.cuda import launch_config
from gpuforest.backends.cuda.argument_types import Struct
from gpuforest.backends.cuda.encode import EncodedMatrix
from gpuforest.backends.cuda.launch import Program, get_program
from gpuforest.backends.cuda.launch_config import (
    LAUNCH_CONFIG,
    SMALL_WARPS,
    TILE_THREADS,
    WARP,
    MediumLaunchShape,
    count_blocks,
)
from gpuforest.backends.params import EXACT_ROWS, GrowerParams
from gpuforest.model.criteria import get_criterion_by_id


class _Counts(NamedTuple):
    """Mirrors `Queues.counts` in kernels/nodes.cuh."""

    small: int
    lower_medium: int
    upper_medium: int
    large: int = 0
    tiles: int = 0
    counters: int = 0

    @property
    def n_parents(self) -> int:
        """The number of nodes that can enqueue children."""
        return self.lower_medium + self.upper_medium + self.large


class SplitPrograms:
    """The programs that split nodes, one per size class, so that they compile concurrently."""

    def __init__(self, params: GrowerParams, code_bytes: int, is_sparse: bool) -> None:
        needs_general_variant = (
            params.n_outputs > 1
            or params.monotonic
            or params.min_weight_fraction
            or params.min_decrease
        )
        defines: dict[str, int | str] = {
            "CRITERION": params.criterion,
            "CODE": f"i{8 * code_bytes}",
            "SPARSE": is_sparse,
            # A variant takes seconds to compile, so only dense 32-bit codes have a specialized one.
            "GENERAL_VARIANT": bool(needs_general_variant) or is_sparse or code_bytes == 8,
        }
        self._params, self._code_bytes, self._defines = params, code_bytes, defines
        self.small = get_program("small_nodes", **defines)

    def get_large(self) -> Program:
        return get_program("large_nodes", **self._defines)

    def get_medium(self, shape: MediumLaunchShape) -> Program:
        return get_program("medium_nodes", **self._defines, WIDE_MEDIUM=shape.overflow_words > 0)

    def list_required(self, rows_per_tree: int) -> list[Program]:
        """Return the programs of the size classes that a tree of `rows_per_tree` rows can have."""
        lower_rows, upper_rows = LAUNCH_CONFIG.lower_medium_rows, LAUNCH_CONFIG.upper_medium_rows
        programs = [self.get_large()] if rows_per_tree > upper_rows else []
        for min_rows, capacity in ((EXACT_ROWS, lower_rows), (lower_rows, upper_rows)):
            if rows_per_tree > min_rows:
                shape = launch_config.compute_medium_shape(self._params, capacity, self._code_bytes)
                programs.append(self.get_medium(shape))
        return [*programs, self.small]


def allocate_records(backend: Backend, kernels: Program, name: str, count: int) -> Array:
    """Allocate uninitialized memory for `count` instances of the struct `name`."""
    return backend.xp.empty((count, kernels.get_struct_dtype(name).itemsize), np.uint8)


class Splitter:
    def __init__(
        self,
        backend: Backend,
        params: GrowerParams,
        codes: EncodedMatrix,
        fit: Struct,
        batch: Struct,
        caches_codes: bool,
        rows_per_tree: int,
    ) -> None:
        self._backend, self._params, self._fit, self._batch = backend, params, fit, batch
        self._programs = SplitPrograms(params, codes.code_bytes, codes.is_sparse)
        self._kernels = self._programs.small
        self._matrix = self._kernels.make_struct("EncodedMatrix", **codes._asdict())
        self._n_positions = len(batch.fields["even_samples"])
        shape, dtype = (params.max_features, self._n_positions), f"i{codes.code_bytes}"
        self._cached_codes = backend.xp.empty(shape, dtype) if caches_codes else None
        self._is_sparse = codes.is_sparse
        # Trees that grow on subsamples have separate rows, so they can share one position map.
        self._rows_between_trees = rows_per_tree if rows_per_tree == params.n_rows else 0
        self._row_positions: Array | None = None
        self._medium_shapes = {
            capacity: launch_config.compute_medium_shape(params, capacity, codes.code_bytes)
            for capacity in (LAUNCH_CONFIG.lower_medium_rows, LAUNCH_CONFIG.upper_medium_rows)
        }

    def split(self, tree_start: Array) -> None:
        """Split nodes until every node is a leaf."""
        n_trees = len(tree_start) - 1
        if self._is_sparse:
            n_rows = (n_trees - 1) * self._rows_between_trees + self._params.n_rows
            self._row_positions = self._backend.xp.zeros(n_rows, np.int32)
        queues = self._allocate_queues(n_trees)
        self._kernels.launch(
            "init_root_nodes", count_blocks(n_trees), TILE_THREADS, self._fit, self._batch, queues,
            tree_start, n_trees,
        )  # fmt: skip
        for n_reads in itertools.count():
            counts = _Counts(*queues.fields["counts"].get().tolist())  # sync
            are_few = not counts.large and counts.n_parents <= LAUNCH_CONFIG.tail_nodes
            is_tail = are_few and n_reads >= LAUNCH_CONFIG.tail_depth
            for _ in range(LAUNCH_CONFIG.levels_per_read if is_tail else 1):
                level = queues.fields
                # Launched first, so that the device works while the host prepares the rest.
                self._kernels.launch(
                    "grow_small_subtrees", count_blocks(counts.small, SMALL_WARPS),
                    SMALL_WARPS * WARP, self._fit, self._matrix, self._batch, level["small"],
                    level["counts"][:1],
                )  # fmt: skip
                if not counts.n_parents:
                    return
                queues = self._allocate_queues(2 * counts.n_parents)
                self._split_large(level, counts, queues)
                self._split_medium(level, "upper_medium", counts.upper_medium, queues)
                self._split_medium(level, "lower_medium", counts.lower_medium, queues)
                # Upper bounds for the next level, in case its counts are not read.
                capacities = {name: len(queues.fields[name]) for name in ("small", "lower_medium")}
                n_upper = min(2 * counts.upper_medium, len(queues.fields["upper_medium"]))
                counts = _Counts(**capacities, upper_medium=n_upper)

    def _allocate_records(self, name: str, count: int) -> Array:
        return allocate_records(self._backend, self._kernels, name, count)

    def _allocate_queues(self, n_nodes: int) -> Struct:
        def allocate(name: str, exclusive_min_rows: int) -> Array:
            return self._allocate_records(
                name, min(n_nodes, self._n_positions // (exclusive_min_rows + 1))
            )

        return self._kernels.make_struct(
            "Queues",
            small=allocate("Node", 1),
            lower_medium=allocate("Node", EXACT_ROWS),
            upper_medium=allocate("Node", LAUNCH_CONFIG.lower_medium_rows),
            large=allocate("Node", LAUNCH_CONFIG.upper_medium_rows),
            allocations=allocate("NodeAllocation", LAUNCH_CONFIG.upper_medium_rows),
            counts=self._backend.xp.zeros(len(_Counts._fields), np.int32),
            lower_medium_rows=LAUNCH_CONFIG.lower_medium_rows,
            upper_medium_rows=LAUNCH_CONFIG.upper_medium_rows,
            tile_rows=LAUNCH_CONFIG.tile_rows,
        )

    def _allocate_sparse_fields(self, n_nodes: int) -> dict[str, Any]:
        """Return the fields of a `LargeNodeLevel` that only sparse input uses."""
        fields = {
            "row_positions": self._row_positions,
            "rows_between_trees": self._rows_between_trees,
            "visited_counts": None,
            "totals": None,
        }
        if self._is_sparse:
            zeros, n_components = (
                self._backend.xp.zeros,
                launch_config.count_components(self._params),
            )
            fields["visited_counts"] = zeros((n_nodes, self._params.max_features), np.int32)
            fields["totals"] = zeros((n_nodes, n_components, WARP), np.uint32)
        return fields

    def _split_large(self, queued: Any, counts: _Counts, queues: Struct) -> None:
        n_nodes, n_tiles = counts.large, counts.tiles
        if not n_nodes:
            return
        kernels = self._programs.get_large()
        cp, params, launch = self._backend.xp, self._params, kernels.launch
        fit, matrix, batch = self._fit, self._matrix, self._batch
        needs_histograms = (
            get_criterion_by_id(params.criterion).is_supervised
            or params.min_rows_leaf > 1
            or params.min_weight_fraction
        )
        n_words = counts.counters * params.max_features * launch_config.count_components(params)
        level = kernels.make_struct(
            "LargeNodeLevel",
            nodes=queued["large"],
            allocations=queued["allocations"],
            states=allocate_records(self._backend, kernels, "LargeState", n_nodes),
            ranges=self._allocate_records("TargetRange", n_nodes * max(params.n_outputs, 1)),
            bin_mappers=self._allocate_records("BinMapper", n_nodes * params.max_features),
            node_of_tile=cp.empty(n_tiles, np.int32),
            counters=cp.zeros(n_words, np.uint32),
            cached_codes=self._cached_codes,
            n_positions=self._n_positions,
            tile_rows=LAUNCH_CONFIG.tile_rows,
            **self._allocate_sparse_fields(n_nodes),
        )
        search_threads = WARP * launch_config.choose_search_warps(params)
        launch("sample_features", n_nodes, search_threads, fit, level)
        if self._is_sparse:
            launch("record_row_positions", n_tiles, TILE_THREADS, fit, batch, level)
        launch("compute_ranges", n_tiles, TILE_THREADS, fit, matrix, batch, level)
        if params.real_weights:
            launch("sum_weights", n_tiles, TILE_THREADS, fit, batch, level)
        launch("init_bins", n_nodes, TILE_THREADS, fit, matrix, batch, level)
        if needs_histograms:
            words = launch_config.count_shared_words(params)
            launch(
                "build_histograms", n_tiles, TILE_THREADS, fit, matrix, batch, level, words,
                shared_bytes=4 * words,
            )  # fmt: skip
        launch("evaluate_splits", n_nodes, search_threads, fit, matrix, level)
        launch("partition_rows", n_tiles, TILE_THREADS, fit, matrix, batch, level)
        blocks = count_blocks(n_nodes, WARP)
        launch("enqueue_children", blocks, WARP, fit, matrix, batch, level, queues, n_nodes)

    def _split_medium(self, level: Any, size: str, max_nodes: int, queues: Struct) -> None:
        if not max_nodes:
            return
        capacity, count_index = queues.fields[f"{size}_rows"], _Counts._fields.index(size)
        shape = self._medium_shapes[capacity]
        name, blocks = "split_medium_nodes", max_nodes
        arguments = [queues, level[size], level["counts"][count_index : count_index + 1], capacity]
        if shape.overflow_words:
            max_blocks_by_memory = cuda_runtime.get_free_bytes() // (4 * 8 * shape.overflow_words)
            blocks = min(
                max_nodes, 1 + min(launch_config.count_resident_blocks() // 4, max_blocks_by_memory)
            )
            overflow = self._backend.xp.empty(blocks * shape.overflow_words, np.uint64)
            name, arguments = (
                "split_wide_medium_nodes",
                [*arguments, overflow, shape.overflow_words],
            )
        self._programs.get_medium(shape).launch(
            name, blocks, WARP * shape.warps, self._fit, self._matrix, self._batch, *arguments,
            shared_bytes=shape.shared_bytes,
        )  # fmt: skip
