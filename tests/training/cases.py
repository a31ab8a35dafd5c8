"""Seeded random datasets and configurations that together cover every path of the growers."""

from dataclasses import fields

import numpy as np
import scipy.sparse

from gpuforest.backends import select_backend
from gpuforest.backends.config import Targets, TrainingConfig
from gpuforest.data.dataset import Dataset
from gpuforest.model.criteria import CRITERIA
from gpuforest.model.sampling import SamplingSpec
from gpuforest.training.grow import grow_forest

CLASS_CRITERIA = tuple(each.name for each in CRITERIA if each.is_classification)
GPU_CRITERIA = (*(each.name for each in CRITERIA if each.has_gpu_kernel and each.name), None)


def grow(dataset, config, trees=range(2), device="cpu", n_jobs=1):
    with select_backend(device, n_jobs) as backend:
        return grow_forest(backend, dataset, config, trees).to_host()


def assert_same_forest(actual, expected):
    for name in (field.name for field in fields(expected) if field.init):
        actual_value, expected_value = getattr(actual, name), getattr(expected, name)
        if isinstance(expected_value, np.ndarray):
            np.testing.assert_array_equal(actual_value, expected_value, name, strict=True)
            assert actual_value.tobytes() == expected_value.tobytes(), name
        else:
            assert actual_value == expected_value, name


def make_random_matrix(rng, n_rows, n_columns, dtype, sparse=False):
    """Return continuous, tied, rare, constant and categorical columns, and the category counts."""
    values, category_counts = np.empty((n_rows, n_columns)), np.zeros(n_columns, np.int32)
    has_missing, has_categories = rng.random(2) < 0.4
    for index, column in enumerate(values.T):
        column_type = rng.choice(["real", "real", "tied", "rare", "constant", "category"])
        column[:] = rng.normal(size=n_rows) * 10.0 ** rng.integers(-3, 4)
        if column_type in ("tied", "category"):
            column[:] = rng.integers(0, size := rng.integers(2, 12), n_rows)
            category_counts[index] = size * (
                column_type == "category" and has_categories and not sparse
            )
        elif column_type != "real":
            column[rng.random(n_rows) < (0.9 if column_type == "rare" else 1)] = 0
        if sparse:
            column[rng.random(n_rows) < rng.choice([0, 0.5, 0.95])] = 0
        if has_missing and rng.random() < 0.5:
            column[rng.random(n_rows) < rng.choice([0.05, 0.5])] = np.nan
    return values.astype(dtype), category_counts if category_counts.any() else None


def random_targets(rng, values, criterion):
    n_outputs = rng.choice([1, 1, 1, 2, 3])
    ranks = np.argsort(np.argsort(np.nan_to_num(values), axis=0), axis=0) / len(values)
    signal = ranks @ rng.normal(size=(values.shape[1], n_outputs))
    signal += rng.normal(size=signal.shape) * 0.3
    if criterion in CLASS_CRITERIA:
        n_classes = rng.choice([2, 2, 3, 7, 40], n_outputs)
        labels = np.argsort(np.argsort(signal, axis=0), axis=0) * n_classes // len(values)
        return Targets(np.ascontiguousarray(labels, np.int32), tuple(n_classes.tolist()))
    if criterion == "poisson":
        return Targets(rng.poisson(np.exp(signal.clip(-3, 3))) * rng.choice([1.0, 0.37]))
    return Targets(signal.round(rng.choice([0, 12])) * rng.choice([1, 1e-6]) + rng.choice([0, 50]))


def random_case(seed, criterion, n_rows, random_thresholds, dtype=np.float32, sparse=False):
    rng = np.random.default_rng([seed, n_rows])
    n_columns = int(rng.choice([1, 3, 6, 11, 24]))
    values, category_counts = make_random_matrix(rng, n_rows, n_columns, dtype, sparse)
    targets = random_targets(rng, values, criterion) if criterion else None

    def choose_randomly(value, default=None, probability=0.25):
        return value if rng.random() < probability else default

    weights = [None, None, rng.integers(0, 4, n_rows) * 1.0, rng.lognormal(0, 2, n_rows)][seed % 4]
    if weights is not None:
        weights[0] = 1
    method = rng.choice(["all", "all", "bootstrap" if criterion else "subsample"])
    sample_count = 0 if method == "all" else max(1, int(n_rows * rng.choice([0.5, 1])))
    sampling = SamplingSpec(
        str(method), seed, n_rows, sample_count, weights, choose_randomly(True, False)
    )
    if method == "bootstrap" and criterion in CLASS_CRITERIA:
        targets = Targets(targets.values, targets.n_classes, choose_randomly(True, False, 0.4))
    monotonic = None
    if targets and targets.values.shape[1] == 1 and targets.n_classes in ((), (2,)):
        monotonic = choose_randomly(
            rng.integers(-1, 2, n_columns).astype(np.int8), probability=0.35
        )
    target_variance = targets.values.var() if targets and not targets.n_classes else 1
    config = TrainingConfig(
        sampling,
        targets,
        criterion,
        max_features=int(rng.choice([1, rng.integers(1, n_columns + 1), n_columns]))
        if criterion
        else 1,
        random_thresholds=random_thresholds,
        random_missing=choose_randomly(random_thresholds, criterion is None),
        features_per_tree=choose_randomly(int(rng.integers(1, n_columns + 1)), probability=0.15),
        max_depth=choose_randomly(int(rng.integers(1, 6))),
        min_samples_split=choose_randomly(int(rng.integers(2, 20)), 2),
        min_samples_leaf=choose_randomly(int(rng.integers(1, 9)), 1),
        min_weight_fraction_leaf=choose_randomly(rng.random() * 0.05, 0.0),
        min_impurity_decrease=choose_randomly(rng.random() * 0.003 * target_variance, 0.0),
        monotonic=monotonic,
    )
    return Dataset(scipy.sparse.csr_array(values) if sparse else values, category_counts), config
