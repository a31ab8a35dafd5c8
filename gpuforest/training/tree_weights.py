"""Each row's integer weight in each tree, on the backend's device."""

from collections.abc import Iterator

import numpy as np

from gpuforest._runtime.arrays import Array, get_array_module, to_host
from gpuforest._runtime.threads import make_slices
from gpuforest.backends import Backend
from gpuforest.backends.arithmetic import divide, multiply, round_to_even, sum_rows
from gpuforest.backends.params import MAX_TOTAL_COUNT, NODE_WEIGHT_BITS
from gpuforest.model.sampling import SamplingSpec

BATCH_BYTES = 128 << 20
_UNIT_SCRATCH_BYTES = 24  # per tree and row: the unit counts and two int64 temporaries


class TreeWeights:
    """Bootstrap counts, the sample weights or their product, over the rows of positive weight.

    A tree's total is below 2**31. `counts` are the sample weights if they are integers within that
    limit, and are otherwise empty.
    """

    def __init__(self, backend: Backend, sampling: SamplingSpec, counts: Array) -> None:
        sampling = sampling.drop_zero_weight_rows()
        weights = sampling.weights
        self._backend, self._sampling = backend, sampling
        self._shared: Array = None
        self._factors: Array = None  # int64 fixed-point weights that multiply the counts
        self._factor_scale = 1.0
        if (unit_weights := sampling.get_unit_weights()) is not None:
            self._factor_scale = 2.0 ** (NODE_WEIGHT_BITS - np.frexp(float(unit_weights.max()))[1])
            factors = round_to_even(multiply(unit_weights, self._factor_scale)).astype(np.int64)
            self._factors = backend.xp.maximum(backend.asarray(factors), 1)
        if sampling.method != "all":
            return
        if weights is None:
            self._shared = backend.xp.ones((1, sampling.n_rows), np.int32)
            return
        if not len(counts):
            scaled = multiply(divide(weights, sum_rows(weights)), 2.0**NODE_WEIGHT_BITS)
            counts = get_array_module(scaled).maximum(scaled.astype(np.int32), 1)
        self._shared = backend.asarray(counts[None])

    def split_trees(self, trees: range, bytes_per_tree: int) -> Iterator[range]:
        """Yield batches whose weights fit in memory, with `bytes_per_tree` of other arrays."""
        if self._sampling.method == "bootstrap":
            bytes_per_tree += 4 * self._sampling.n_rows
        if self._sampling.samples_units:
            bytes_per_tree += _UNIT_SCRATCH_BYTES * self._sampling.n_rows
        batch_size = max(1, self._backend.limit_scratch_bytes(BATCH_BYTES) // bytes_per_tree)
        return (trees[batch] for batch in make_slices(len(trees), batch_size))

    def compute_weights(self, trees: range) -> Array:
        """Return int32 weights of shape (len(trees), rows), or (1, rows) without a bootstrap."""
        if self._sampling.method != "bootstrap":
            return self._shared
        counts = self._backend.compute_bootstrap_counts(self._sampling, trees)
        if self._factors is None:
            return counts
        products = counts * self._factors
        divisors = (products.sum(axis=1) >> NODE_WEIGHT_BITS) + 1
        return ((products + divisors[:, None] - 1) // divisors[:, None]).astype(np.int32)

    def compute_totals(self, trees: range) -> np.ndarray:
        """Return the float64 total weight of each tree's bootstrap sample."""
        if self._sampling.groups is None and self._factors is None:
            return np.full(len(trees), float(self._sampling.sample_count))
        totals = []
        for batch in self.split_trees(trees, 0):
            counts = self._backend.compute_bootstrap_counts(self._sampling, batch)
            total = to_host(counts.sum(axis=1, dtype=np.int64))
            if total.max() > MAX_TOTAL_COUNT:
                raise ValueError(
                    f"A tree sampled groups with {total.max()} rows; the limit is 2**31 - 1. "
                    "Lower max_samples."
                )
            if self._factors is not None:
                total = to_host((counts * self._factors).sum(axis=1))
            totals.append(total / self._factor_scale)
        return np.concatenate(totals)
