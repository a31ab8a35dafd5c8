"""Encoding of a dataset as integer codes on the device, one group of columns at a time."""

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from gpuforest._runtime import cuda_runtime
from gpuforest._runtime.arrays import Array
from gpuforest.backends.base import Backend
from gpuforest.backends.config import TrainingConfig
from gpuforest.backends.cuda.inputs import upload_matrix
from gpuforest.backends.cuda.launch import get_program
from gpuforest.backends.cuda.launch_config import LAUNCH_CONFIG, TILE_THREADS, count_blocks
from gpuforest.backends.encode_sparse import encode_sparse
from gpuforest.backends.encoded import NARROW_MISSING
from gpuforest.data.dataset import Dataset

_CODES_PER_SECTOR = 8


class EncodedMatrix(NamedTuple):
    """Mirrors `EncodedMatrix` in kernels/binning.cuh. The codes equal those of the CPU backend."""

    is_nonconstant: Array
    narrow: Array = None
    wide: Array = None
    row_step: int = 0
    column_step: int = 0
    column_start: Array = None
    stored_rows: Array = None
    zero_code: Array = None
    value_start: Array = None
    ordered_32: Array = None
    ordered_64: Array = None

    @property
    def is_sparse(self) -> bool:
        return self.column_start is not None

    @property
    def code_bytes(self) -> int:
        return 4 if self.wide is None else self.wide.itemsize


def encode(backend: Backend, dataset: Dataset, config: TrainingConfig) -> EncodedMatrix:
    # Out of workspace, CuPy's sort raises the built-in MemoryError, not its subclass.
    if dataset.is_sparse:
        arrays = _encode_sparse_on_host(dataset, config, backend.n_threads)
        with suppress(MemoryError):
            return EncodedMatrix(**{name: backend.asarray(array) for name, array in arrays.items()})
    else:
        method = (
            _DenseEncoder.encode_ordered_bits
            if config.random_thresholds
            else _DenseEncoder.encode_ranks
        )
        free_bytes = cuda_runtime.get_free_bytes()
        for budget_bytes in (free_bytes, free_bytes // 16):
            with suppress(MemoryError):
                return method(_DenseEncoder(backend, dataset, config, budget_bytes))
    needed_bytes = _estimate_peak_bytes(dataset, config)
    raise MemoryError(
        f"Encoding X needs up to {needed_bytes / 2**20:,.1f} MiB, and {backend.name} "
        f"has {cuda_runtime.get_free_bytes() / 2**20:,.1f} MiB free. Use fewer rows or columns, "
        "gpuforest.dask, or device='cpu'."
    )


def _estimate_peak_bytes(dataset: Dataset, config: TrainingConfig) -> int:
    """Return the peak memory use of encoding if all values are distinct."""
    value_bytes = dataset.values.dtype.itemsize
    if dataset.is_sparse:
        return int(16 * dataset.values.nnz + 32 * dataset.n_columns)
    element_bytes = value_bytes if config.random_thresholds else 2 * value_bytes
    return int(dataset.n_rows * (element_bytes * dataset.n_columns + 4 * value_bytes))


def _encode_sparse_on_host(
    dataset: Dataset, config: TrainingConfig, n_threads: int
) -> dict[str, np.ndarray]:
    codes, index, value_start, values, _ = encode_sparse(
        dataset, use_ranks=not config.random_thresholds, n_threads=n_threads
    )
    assert index is not None
    return {
        "is_nonconstant": (np.diff(index.column_start) > 0).astype(np.uint8),
        "wide": codes.wide,
        "column_start": index.column_start,
        "stored_rows": index.rows,
        "zero_code": index.zero_code,
        "value_start": value_start,
        "ordered_64": np.abs(values, dtype=np.float64).view(np.int64) * np.where(values < 0, -1, 1),
    }


class _DenseEncoder:
    """Needs memory for the result and one column group. Uploads all of X if the budget allows."""

    def __init__(
        self, backend: Backend, dataset: Dataset, config: TrainingConfig, budget_bytes: int
    ) -> None:
        self._backend, self._dataset, self._budget_bytes = backend, dataset, budget_bytes
        cp, values, bits = backend.xp, dataset.values, 8 * dataset.values.itemsize
        self._kernels = get_program("encode", VALUE=f"f{bits}", ORDERED=f"i{bits}")
        self._ordered_dtype = np.dtype(f"int{bits}")
        # In deep nodes each code costs a memory sector, unless candidates share a row's sectors.
        is_row_major = dataset.n_columns <= 2 * _CODES_PER_SECTOR * config.max_features
        self._steps = (dataset.n_columns, 1) if is_row_major else (1, dataset.n_rows)
        self._is_nonconstant = cp.zeros(dataset.n_columns, np.uint8)
        self._first_infinite = cp.full(1, dataset.n_columns, np.int32)
        self._category_counts = (
            None if dataset.category_counts is None else backend.asarray(dataset.category_counts)
        )
        if not backend.is_on_device(values) and values.nbytes < budget_bytes / 4:
            # One transfer in the array's own order is much faster than one transfer per group.
            values = upload_matrix(backend, values)
        self._values = values

    def encode_ordered_bits(self) -> EncodedMatrix:
        ordered_bits = self._backend.xp.empty(self._values.size, self._ordered_dtype)
        for columns in self._make_column_groups():
            self._write_ordered_bits(
                columns, self._steps, columns.start * self._steps[1], ordered_bits
            )
        self._check_no_infinity()
        return EncodedMatrix(
            is_nonconstant=self._is_nonconstant,
            wide=ordered_bits,
            row_step=self._steps[0],
            column_step=self._steps[1],
        )

    def encode_ranks(self) -> EncodedMatrix:
        """Use two passes, so that the codes are allocated in their final dtype after sorting."""
        cp, size = self._backend.xp, self._values.size
        distinct_by_group, counts = zip(
            *map(self._find_distinct, self._make_column_groups()), strict=True
        )
        self._check_no_infinity()
        distinct, count = (
            cp.concatenate(distinct_by_group),
            np.concatenate([[0], *counts], dtype=np.int64),
        )
        del distinct_by_group
        start = self._backend.asarray(count.cumsum())
        narrow = cp.empty(size, np.uint16) if count.max() <= NARROW_MISSING else None
        wide = cp.empty(size, np.int32) if narrow is None else None
        for columns in self._make_column_groups():
            self._launch("write_ranks", columns, self._steps, distinct, start, narrow, wide)
        fields = {f"ordered_{8 * distinct.itemsize}": distinct}
        return EncodedMatrix(
            is_nonconstant=self._is_nonconstant,
            narrow=narrow,
            wide=wide,
            row_step=self._steps[0],
            column_step=self._steps[1],
            value_start=start,
            **fields,
        )

    def _find_distinct(self, columns: range) -> tuple[Array, np.ndarray]:
        """Return each column's sorted distinct ordered bits, concatenated, and their counts."""
        cp, n_rows = self._backend.xp, self._dataset.n_rows
        ordered_bits = cp.empty((len(columns), n_rows), self._ordered_dtype)
        self._write_ordered_bits(columns, (1, n_rows), 0, ordered_bits)
        for sort_input in (
            ordered_bits if n_rows >= LAUNCH_CONFIG.long_column_rows else [ordered_bits]
        ):
            sort_input.sort()
        grid = count_blocks(ordered_bits.size), TILE_THREADS
        is_run_start = cp.empty(ordered_bits.size, np.uint8)
        self._kernels.launch(
            "mark_run_starts", *grid, ordered_bits, ordered_bits.size, n_rows, is_run_start
        )
        inclusive_prefix_sum = cp.cumsum(is_run_start.view(np.bool_), dtype=np.int32)
        ends = inclusive_prefix_sum[n_rows - 1 :: n_rows].get()  # sync
        distinct = cp.empty(int(ends[-1]), self._ordered_dtype)
        self._kernels.launch(
            "compact_distinct",
            *grid,
            ordered_bits,
            inclusive_prefix_sum,
            ordered_bits.size,
            distinct,
        )
        return distinct, np.diff(ends, prepend=0)

    def _make_column_groups(self) -> list[range]:
        max_elements = min(
            LAUNCH_CONFIG.group_elements,
            min(self._budget_bytes, cuda_runtime.get_free_bytes()) // 128,
        )
        step, columns = max(1, max_elements // self._dataset.n_rows), range(self._dataset.n_columns)
        return [columns[first : first + step] for first in columns[::step]]

    def _write_ordered_bits(
        self, columns: range, steps: tuple[int, int], first: int, ordered_bits: Array
    ) -> None:
        self._launch(
            "write_ordered_bits",
            columns,
            steps,
            first,
            ordered_bits,
            self._is_nonconstant,
            self._first_infinite,
        )

    def _launch(self, name: str, columns: range, steps: tuple[int, int], *arguments: Any) -> None:
        """Launch one thread per element of `columns`. `steps` are the strides of the output."""
        values = self._backend.asarray(self._values[:, columns.start : columns.stop].T)
        group = self._kernels.make_struct(
            "ColumnGroup",
            first_column=columns.start,
            n_columns=len(columns),
            n_rows=self._dataset.n_rows,
            category_counts=self._category_counts,
            row_step=steps[0],
            column_step=steps[1],
        )
        self._kernels.launch(
            name, count_blocks(values.size), TILE_THREADS, group,
            self._backend.xp.ascontiguousarray(values), *arguments,
        )  # fmt: skip

    def _check_no_infinity(self) -> None:
        if (column := int(self._first_infinite.get()[0])) < self._dataset.n_columns:  # sync
            self._dataset.raise_infinity_error(column)
