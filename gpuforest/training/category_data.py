"""Construction of the `CategoryData` that all trees of a fit share, on the backend's device."""

import numpy as np

from gpuforest._runtime.arrays import Array, get_array_module, to_host
from gpuforest.backends import Backend
from gpuforest.backends.arithmetic import compute_median, divide, multiply, round_to_even, subtract
from gpuforest.backends.categories import CATEGORY_TARGET_BITS, CategoryData
from gpuforest.data.dataset import Dataset


def read_codes(column: Array) -> Array:
    """Return a categorical column's int32 codes, with -1 for missing."""
    return get_array_module(column).where(column >= 0, column, -1).astype(np.int32)


def count_codes(codes: Array, code_count: int) -> np.ndarray:
    """Return how often each of `code_count` codes occurs, on the host. Code -1 is ignored."""
    return to_host(get_array_module(codes).bincount(codes + 1, minlength=code_count + 1))[1:]


def read_category_indices(
    backend: Backend, dataset: Dataset, features: np.ndarray, category_start: np.ndarray
) -> Array:
    """Return `CategoryData.codes` for the categorical `features`."""
    codes = backend.xp.empty((len(features), dataset.n_rows), np.int32)
    for index, feature in enumerate(features.tolist()):
        column = read_codes(backend.asarray(dataset.values[:, feature]))
        codes[index] = backend.xp.where(column < 0, -1, column + int(category_start[index]))
    return codes


def build_category_data(backend: Backend, codes: Array, category_start: np.ndarray) -> CategoryData:
    """Return the data for summing only the weights of each category."""
    xp = backend.xp
    return CategoryData(
        category_count=int(category_start[-1]),
        codes=codes,
        category_start=backend.asarray(category_start.astype(np.int32)),
        ignores_weights=xp.zeros(len(codes), np.uint8),
        has_frequency_weights=False,
        targets=xp.empty((0, 0), np.int32),
        class_counts=xp.empty(0, np.int32),
        pairs=xp.empty((0, 0, 0), np.int32),
        pair_start=xp.empty(0, np.int64),
        pair_label=xp.empty(0, np.int32),
    )


def add_targets(
    backend: Backend, data: CategoryData, targets: Array, class_counts: tuple[int, ...]
) -> CategoryData:
    """Return `data` with `targets`, of shape (rows, outputs), and with pairs if it needs them."""
    integers = (targets if class_counts else _quantize_targets(targets)).T
    data = data._replace(
        targets=backend.asarray(integers.astype(np.int32, order="C")),
        class_counts=backend.asarray(np.array(class_counts, np.int32)),
    )
    return (
        _add_pairs(backend, data, max(class_counts)) if max(class_counts, default=0) > 2 else data
    )


def _quantize_targets(targets: Array) -> Array:
    centered = subtract(targets, np.array([compute_median(column) for column in targets.T]))
    magnitudes = [max(float(column.max()), -float(column.min())) or 1.0 for column in centered.T]
    return round_to_even(
        multiply(divide(centered, np.array(magnitudes)), 2.0**CATEGORY_TARGET_BITS)
    )


def _add_pairs(backend: Backend, data: CategoryData, class_count: int) -> CategoryData:
    """Index the pairs by output, then category, then class."""
    xp, starts = backend.xp, to_host(data.category_start).tolist()
    pairs, pair_keys = xp.empty((len(data.targets), *data.codes.shape), np.int32), []
    for output, labels in enumerate(data.targets):
        for column, codes in enumerate(data.codes):
            key_count = (starts[column + 1] - starts[column]) * class_count
            keys = (codes - starts[column]).astype(np.int64) * class_count + labels
            if key_count <= len(codes):  # listing all pairs, even without rows, avoids a sort
                distinct = xp.arange(key_count, dtype=np.int64)
            else:
                distinct, keys = xp.unique(
                    xp.where(codes < 0, key_count, keys), return_inverse=True
                )
                distinct = distinct[distinct < key_count]  # sync
            pairs[output, column] = xp.where(codes < 0, -1, keys)
            first_category = output * data.category_count + starts[column]
            pair_keys.append(distinct + first_category * class_count)
    keys = xp.concatenate(pair_keys)
    categories = xp.arange(len(data.targets) * data.category_count + 1, dtype=np.int64)
    return data._replace(
        pairs=pairs,
        pair_start=xp.searchsorted(keys, categories * class_count).astype(np.int64),
        pair_label=(keys % class_count).astype(np.int32),
    )
