"""Sums over each tree's rows by category. The counterpart of kernels/categories.cu."""

import numpy as np

from gpuforest._runtime import rng
from gpuforest._runtime.jit import (
    Pointer,
    advance,
    get_pointer,
    jit_entry_point,
    jit_inline,
    select_branchless,
)
from gpuforest._runtime.threads import parallel_map
from gpuforest.backends.base import Backend
from gpuforest.backends.categories import (
    CATEGORY_TARGET_BITS,
    MODE_POSITION_MASK,
    MODE_STRIDE,
    MODE_WEIGHT_SHIFT,
    SQUARED_WEIGHT,
    SUM_COUNT,
    WEIGHT,
    WEIGHTED_TARGET,
    CategoryBatch,
    CategoryData,
    CategoryStatistics,
    RareRows,
    allocate_statistics,
    compute_shrinkage,
)
from gpuforest.model.forest import UNSEEN_RANK


def index_rows(backend: Backend, data: CategoryData) -> CategoryData:
    """Return `data`: the CPU reads the rows in their own order."""
    return data


def sum_categories(
    backend: Backend, data: CategoryData, batch: CategoryBatch
) -> CategoryStatistics:
    statistics = allocate_statistics(np, data, len(batch.outputs))

    def sum_tree(tree: int) -> None:
        pair_weights = np.zeros(len(data.pair_label), np.int32)
        _sum_categories(data, batch, tree, statistics, pair_weights)
        if data.pairs.size:
            _find_modes(data, batch, tree, pair_weights, statistics.modes[tree])

    parallel_map(sum_tree, range(len(batch.outputs)), backend.n_threads)
    return statistics


def rank_rare_rows(
    backend: Backend,
    data: CategoryData,
    batch: CategoryBatch,
    statistics: CategoryStatistics,
    rare: RareRows,
) -> tuple[np.ndarray, np.ndarray]:
    ranks = np.empty((len(batch.outputs), len(rare.rows)), np.uint16)
    unseen_ranks = parallel_map(
        lambda tree: _rank_rare_rows(data, batch, tree, statistics, rare, ranks[tree]),
        range(len(ranks)),
        backend.n_threads,
    )
    return ranks, np.array(unseen_ranks, np.int32)


@jit_inline
def _get_target(targets: Pointer, row: int, label: int) -> int:
    return int(np.int64(targets[row]) if label < 0 else np.int64(targets[row] == label))


@jit_inline
def _get_class_position(rng_key: int, label: int, class_count: int) -> int:
    return 1 + rng.permute_index(rng_key, int(np.int64(label)), int(np.int64(class_count)))


@jit_entry_point
def _sum_categories(
    data: CategoryData,
    batch: CategoryBatch,
    tree: int,
    statistics: CategoryStatistics,
    pair_weights: np.ndarray,
) -> None:
    column_count, row_count = data.codes.shape
    weights = advance(get_pointer(batch.weights), tree % len(batch.weights) * row_count)
    sums = advance(get_pointer(statistics.sums), tree * data.category_count * SUM_COUNT)
    has_targets, has_pairs = len(data.targets) > 0, len(data.pairs) > 0
    for column in range(column_count):
        output, label = batch.outputs[tree, column], batch.labels[tree, column]
        codes = advance(get_pointer(data.codes), column * row_count)
        targets = advance(get_pointer(data.targets), output * row_count)
        max_weight = 1 if data.ignores_weights[column] else 2**31
        upper = lower = 0
        for row in range(row_count):  # adding zero is faster than a branch on the weight
            if codes[row] >= 0:
                weight = min(int(np.int64(weights[row])), max_weight)
                target = _get_target(targets, row, label) if has_targets else 0
                category = advance(sums, SUM_COUNT * np.int64(codes[row]))
                category[WEIGHT] += weight
                category[SQUARED_WEIGHT] += weight * (1 if data.has_frequency_weights else weight)
                category[WEIGHTED_TARGET] += weight * target
                upper += weight * (target * target >> CATEGORY_TARGET_BITS)
                lower += weight * (target * target & (1 << CATEGORY_TARGET_BITS) - 1)
        statistics.squared_targets[tree, column, 0] = upper
        statistics.squared_targets[tree, column, 1] = lower
        if has_pairs:
            pairs = advance(get_pointer(data.pairs), (output * column_count + column) * row_count)
            first_pair = data.pair_start[output * data.category_count + data.category_start[column]]
            column_weights = advance(get_pointer(pair_weights), first_pair)
            for row in range(row_count):
                if pairs[row] >= 0:
                    column_weights[pairs[row]] += min(int(np.int64(weights[row])), max_weight)


@jit_entry_point
def _find_modes(
    data: CategoryData, batch: CategoryBatch, tree: int, pair_weights: np.ndarray, modes: np.ndarray
) -> None:
    for column in range(len(data.codes)):
        output, rng_key = batch.outputs[tree, column], batch.rng_keys[tree, column]
        if data.class_counts[output] <= 2:
            continue
        pair_start = advance(get_pointer(data.pair_start), output * data.category_count)
        for category in range(data.category_start[column], data.category_start[column + 1]):
            first = second = 0
            for pair in range(pair_start[category], pair_start[category + 1]):
                mode = int(np.int64(pair_weights[pair])) << MODE_WEIGHT_SHIFT
                if mode > 0 and mode | MODE_POSITION_MASK > second:
                    label = data.pair_label[pair]
                    mode |= _get_class_position(rng_key, label, data.class_counts[output])
                    first, second = max(first, mode), max(second, min(first, mode))
            modes[category, 0], modes[category, 1] = first, second


@jit_entry_point
def _rank_rare_rows(
    data: CategoryData,
    batch: CategoryBatch,
    tree: int,
    statistics: CategoryStatistics,
    rare: RareRows,
    ranks: np.ndarray,
) -> int:
    """Fill `ranks`, and return the rank of the rows that are alone in their category."""
    column, row_count = rare.column, data.codes.shape[1]
    output, label = batch.outputs[tree, column], batch.labels[tree, column]
    weights = advance(get_pointer(batch.weights), tree % len(batch.weights) * row_count)
    targets = advance(get_pointer(data.targets), output * row_count)
    midpoints = advance(get_pointer(rare.midpoints), tree * rare.midpoints.shape[1])
    mean, signal = rare.priors[tree, 0], rare.priors[tree, 1]
    has_modes = len(data.pairs) > 0 and data.class_counts[output] > 2
    unseen_rank = UNSEEN_RANK
    for index in range(len(ranks)):
        row = rare.rows[index]
        if weights[row] == 0:
            ranks[index] = UNSEEN_RANK
            continue
        weight = 1 if data.ignores_weights[column] else np.int64(weights[row])
        category = data.codes[column, row]
        sums = advance(
            get_pointer(statistics.sums), (tree * data.category_count + category) * SUM_COUNT
        )
        other_weight, key = np.float64(sums[WEIGHT] - weight), 0.0
        if other_weight > 0:
            squared = sums[SQUARED_WEIGHT] - weight * (1 if data.has_frequency_weights else weight)
            other_target = sums[WEIGHTED_TARGET] - weight * _get_target(targets, row, label)
            shrinkage = compute_shrinkage(other_weight, np.float64(squared), signal)
            key = (1 - shrinkage) * (np.float64(other_target) / other_weight - mean)
            if has_modes:
                first = statistics.modes[tree, category, 0]
                position = _get_class_position(
                    batch.rng_keys[tree, column], targets[row], data.class_counts[output]
                )
                if position == first & MODE_POSITION_MASK:
                    first -= weight << MODE_WEIGHT_SHIFT
                mode = max(first, statistics.modes[tree, category, 1])
                key += MODE_STRIDE * (mode & MODE_POSITION_MASK)
        ranks[index] = rank = _count_smaller(midpoints, rare.midpoints.shape[1], key)
        if other_weight == 0:
            unseen_rank = rank
    return unseen_rank


@jit_inline
def _count_smaller(midpoints: Pointer, count: int, key: float) -> int:
    """Return how many of the ascending `midpoints` are below `key`. The last one is infinite."""
    index = 0
    while count > 1:
        half = count >> 1
        index = select_branchless(midpoints[index + half - 1] < key, index + half, index)
        count -= half
    return index
