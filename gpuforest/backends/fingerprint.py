"""A checksum of the training data, used to detect reordered or different rows in later calls."""

import numpy as np
import scipy.sparse

from gpuforest._runtime.arrays import Array, ceil_div, is_on_device
from gpuforest._runtime.cuda_context import use_device
from gpuforest._runtime.threads import make_slices
from gpuforest.data.columns import to_same_device
from gpuforest.data.dataset import Dataset
from gpuforest.data.targets import find_nonzero_rows

# Larger inputs are sampled with a fixed stride, so the cost does not grow with the row count.
MAX_SAMPLED_VALUES = 1 << 15
MIN_SAMPLED_ROWS = 64

_CACHED_VALUES = 1 << 13  # hashed at a time, so that the temporary arrays stay in the cache
_MULTIPLIER = 0x2545_F491_4F6C_DD1D
_EXPONENT_MASK = 0x7F80_0000
_MAGNITUDE_MASK = 0x7FFF_FFFF


def compute_fingerprint(dataset: Dataset, targets: Array, weights: Array | None) -> tuple[int, int]:
    """Return the checksums of the features and of the targets, over rows of positive weight.

    Values are hashed as float32, so the container, dtype and device do not matter. The checksums
    are part of the saved-file format.
    """
    rows = find_nonzero_rows(weights)
    return _hash_matrix(dataset.values, rows), _hash_matrix(targets, rows)


def _hash_matrix(values: Array, rows: Array | None) -> int:
    row_count, column_count = values.shape[0] if rows is None else len(rows), values.shape[1]
    step = ceil_div(row_count, max(MIN_SAMPLED_ROWS, MAX_SAMPLED_VALUES // column_count))

    def take_sample() -> Array:
        return values[::step] if rows is None else values[to_same_device(values, rows[::step])]

    if is_on_device(values):
        from gpuforest.backends.cuda.sampling import hash_values

        with use_device(values.device.id):
            return hash_values(take_sample())
    if scipy.sparse.issparse(sample := take_sample()):
        stored = sample.tocoo()
        return _hash_values(stored.data, stored.row * np.int64(column_count) + stored.col)
    total = 0
    for block in make_slices(len(sample), max(1, _CACHED_VALUES // column_count)):
        indices = np.arange(block.start * column_count, block.stop * column_count, dtype=np.int64)
        total += _hash_values(sample[block], indices)
    return (total + 2**63) % 2**64 - 2**63  # wraps like one int64 sum


def _hash_values(values: np.ndarray, indices: np.ndarray) -> int:
    """Sum a hash of each value and its index. Zeros add nothing, as in a sparse matrix.

    Mirrored in kernels/sampling.cu.
    """
    with np.errstate(over="ignore"):
        bits = values.astype(np.float32, order="C").reshape(-1).view(np.int32).astype(np.int64)
    bits = np.where(bits & _MAGNITUDE_MASK > _EXPONENT_MASK, _MAGNITUDE_MASK, bits)  # any NaN
    hashes = (indices << 32 ^ bits & 0xFFFF_FFFF) * _MULTIPLIER
    hashes = (hashes ^ hashes >> 32) * _MULTIPLIER
    hashes ^= hashes >> 29
    # Subnormals count as zero, because CuPy's casts of X flush them.
    return int(np.where(bits & _EXPONENT_MASK == 0, 0, hashes).sum())
