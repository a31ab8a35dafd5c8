"""A scan of an entire dataset for infinite values."""

import numpy as np

from gpuforest._runtime.arrays import get_array_module, to_host
from gpuforest._runtime.threads import make_slices, parallel_map
from gpuforest.data.dataset import Dataset

_ELEMENTS_IN_CACHE = 2**19
_ELEMENTS_PER_LAUNCH = 2**27


def check_no_infinity(dataset: Dataset, n_threads: int) -> None:
    """Raise ValueError if `dataset` contains an infinity. The values stay on their device."""
    values = dataset.values
    if dataset.is_sparse:
        columns = values.indices[np.isinf(values.data)]
    else:
        xp = get_array_module(values)
        size, n_threads = (_ELEMENTS_IN_CACHE, n_threads) if xp is np else (_ELEMENTS_PER_LAUNCH, 1)
        lines = values.T if values.flags.f_contiguous else values
        chunks = make_slices(len(lines), max(1, size // lines.shape[1]))
        has_infinity = parallel_map(lambda chunk: xp.isinf(lines[chunk]).any(), chunks, n_threads)
        if not any(has_infinity):  # sync
            return
        columns = np.flatnonzero(to_host(xp.isinf(values).any(axis=0)))
    if len(columns):
        dataset.raise_infinity_error(int(columns.min()))
