"""`Dataset`: the input representation that every backend accepts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NoReturn

import numpy as np
import scipy.sparse

from gpuforest._runtime.arrays import Array, to_host
from gpuforest.data.columns import to_same_device

UNKNOWN_CATEGORY = -1.0  # the code of a category that was not seen during fit
MAX_CATEGORIES = 65_534  # a category's rank is a uint16, and the last two values are sentinels
MAX_ROWS = 2**30 - 1  # of a training set


@dataclass(frozen=True)
class Dataset:
    """Validated input rows. They may alias the caller's memory, so they are never modified.

    `values` is an aligned 2-D float32 or float64 array in native byte order, with any strides, on
    the host or on the backend's device; or a SciPy CSR matrix of those dtypes in canonical format.
    NaN is a missing value. The inner loops detect infinities.

    `category_counts` is an int32 array of shape (n_columns,), with 0 for a numeric column, or None
    if all columns are numeric, as in sparse input. A categorical column contains category codes,
    NaN or `UNKNOWN_CATEGORY`.
    """

    values: Array
    category_counts: np.ndarray | None = None
    names: Sequence[str] | np.ndarray | None = None
    from_device: bool = False  # the caller passed a device array and expects device arrays back
    # Set only by `Backend.take_subsamples`, for its own grower: the rows are `values[row_indices]`.
    row_indices: np.ndarray | None = None

    @property
    def n_rows(self) -> int:
        return self.values.shape[0] if self.row_indices is None else len(self.row_indices)

    @property
    def n_columns(self) -> int:
        return self.values.shape[1]

    @property
    def is_sparse(self) -> bool:
        return scipy.sparse.issparse(self.values)

    def take(self, rows: Array | slice) -> "Dataset":
        """Return the rows selected by a slice or by indices, on the same device."""
        values = self.values
        if not isinstance(rows, slice):
            rows = to_same_device(values, rows)
            if isinstance(values, np.ndarray) and values.flags.c_contiguous:
                # Much faster than indexing, but it would copy a non-contiguous array in full.
                return replace(self, values=values.take(rows, axis=0))
        return replace(self, values=values[rows])

    def to_host(self) -> "Dataset":
        return replace(self, values=to_host(self.values))

    def raise_infinity_error(self, column: int) -> NoReturn:
        name = column if self.names is None else repr(str(self.names[column]))
        raise ValueError(
            f"Input X contains infinity in column {name}. Use a finite number, or NaN for missing."
        )


def compute_category_starts(category_counts: np.ndarray) -> np.ndarray:
    """Return each column's int32 offset in a row of `Forest.category_rank`; -1 if numeric."""
    offsets = np.cumsum(category_counts) - category_counts
    return np.where(category_counts > 0, offsets, -1).astype(np.int32)
