"""The kernels grow the same forest as the CPU, array for array, under any scheduling."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse

from gpuforest.backends.config import Targets, TrainingConfig
from gpuforest.backends.cpu import grow as cpu_grow
from gpuforest.backends.cuda.launch_config import LAUNCH_CONFIG
from gpuforest.backends.params import MAX_TOTAL_COUNT
from gpuforest.data.dataset import Dataset
from gpuforest.model.forest import concatenate_forests
from gpuforest.model.sampling import SamplingSpec
from tests.training.cases import (
    CLASS_CRITERIA,
    GPU_CRITERIA,
    assert_same_forest,
    grow,
    random_case,
    random_targets,
)


@pytest.fixture
def small_shapes(monkeypatch):
    """Shrink the size classes, so that a few hundred rows reach all of them and several tiles."""
    settings = {"lower_medium_rows": 48, "upper_medium_rows": 96, "tile_rows": 150}
    settings |= {"group_elements": 700, "long_column_rows": 300, "tail_depth": 2, "tail_nodes": 6}
    for name, value in settings.items():
        monkeypatch.setattr(LAUNCH_CONFIG, name, value)


def assert_parity(dataset, config, trees=range(3, 5)):
    assert_same_forest(grow(dataset, config, trees, "cuda"), grow(dataset, config, trees))


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("criterion", GPU_CRITERIA)
def test_cuda_dense_input_matches_cpu(cuda, small_shapes, criterion, seed):
    random_thresholds = criterion is None or seed % 3 == 0
    dtype = np.float64 if seed % 2 else np.float32
    assert_parity(*random_case(seed, criterion, 330, random_thresholds, dtype))


@pytest.mark.parametrize("seed", range(20, 26))
@pytest.mark.parametrize("criterion", ["gini", "squared_error", None])
def test_cuda_sparse_input_matches_cpu(cuda, small_shapes, criterion, seed):
    assert_parity(*random_case(seed, criterion, 250, not criterion or seed % 3 == 0, sparse=True))


@pytest.mark.parametrize("random_thresholds", [False, True])
@pytest.mark.parametrize("max_features", [1, 9])
@pytest.mark.parametrize("criterion", ["gini", "squared_error"])
def test_cuda_sparse_columns_of_any_density_match_cpu(
    cuda, small_shapes, criterion, max_features, random_thresholds
):
    """Large nodes scan a rare column's stored values, and search a full column by row."""
    rng, n_rows = np.random.default_rng(0), 900
    densities = [1, 1, 0.9, 0.5, 0.1, 0.01, 0.002, 0.002, 0.002, 0, 0, 0]
    values = rng.normal(size=(n_rows, 12)) * (rng.random((n_rows, 12)) < densities)
    values[:, 1] = np.abs(values[:, 1])  # zero is outside this column's range
    values[::40, 4] = np.nan
    targets = random_targets(rng, values, criterion)
    sampling = SamplingSpec("bootstrap", 0, n_rows, n_rows)
    config = TrainingConfig(
        sampling, targets, criterion, max_features, random_thresholds, max_depth=7
    )
    assert_parity(Dataset(scipy.sparse.csr_array(values.astype(np.float32))), config)


def test_cuda_sparse_large_node_cost_follows_stored_values(emulated):
    rng, n_rows, n_columns = np.random.default_rng(0), 4000, 200
    values = scipy.sparse.random(n_rows, n_columns, 0.001, "csr", np.float32, rng)
    targets = Targets(rng.integers(0, 2, (n_rows, 1), np.int32), (2,))
    config = TrainingConfig(SamplingSpec("all", 0, n_rows), targets, "gini", n_columns, max_depth=1)
    emulated.steps_per_block = n_rows * n_columns  # under one memory access per row and column
    assert_parity(Dataset(values), config)


@pytest.mark.parametrize("seed", range(30, 36))
@pytest.mark.parametrize("criterion", ["gain_ratio", "squared_error"])
def test_cuda_global_histograms_match_cpu(cuda, small_shapes, monkeypatch, criterion, seed):
    monkeypatch.setattr(LAUNCH_CONFIG, "shared_bytes", 400)
    assert_parity(*random_case(seed, criterion, 220, seed % 3 == 0))


@pytest.mark.parametrize("seed", range(40, 46))
@pytest.mark.parametrize("criterion", ["gini", "squared_error"])
def test_cuda_without_code_cache_matches_cpu(cuda, small_shapes, monkeypatch, criterion, seed):
    monkeypatch.setattr(LAUNCH_CONFIG, "cached_code_bytes", 0)
    assert_parity(*random_case(seed, criterion, 330, seed % 3 == 0, sparse=seed == 44))


@pytest.mark.parametrize("random_thresholds", [False, True])
def test_cuda_small_nodes_with_mixed_counts_match_cpu(cuda, random_thresholds):
    rng = np.random.default_rng(0)
    targets = Targets(rng.integers(0, 3, (30, 1), np.int32), (3,))
    sampling = SamplingSpec("bootstrap", 0, 30, 30 * 8)  # bootstrap counts below and above 8
    config = TrainingConfig(sampling, targets, "gini", 2, random_thresholds=random_thresholds)
    assert_parity(Dataset(rng.normal(size=(30, 4))), config, range(8))


@pytest.mark.parametrize("n_rows", [1, 2, 31, 32, 33, 48, 49, 96, 97, 150, 151])
def test_cuda_size_class_boundaries_match_cpu(cuda, small_shapes, n_rows):
    rng = np.random.default_rng(n_rows)
    config = TrainingConfig(
        SamplingSpec("all", 0, n_rows), Targets(rng.normal(size=(n_rows, 1))), "squared_error", 2
    )
    assert_parity(Dataset(rng.normal(size=(n_rows, 3))), config)


@pytest.mark.parametrize("criterion", ["gini", "squared_error"])
def test_cuda_default_launch_config_and_wide_codes_match_cpu(cuda, criterion):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(70_000, 3)).astype(np.float32)
    values[::9, 1] = np.nan
    signal = values[:, :1] + rng.normal(size=(70_000, 1))
    targets = (
        Targets((signal > 0).astype(np.int32), (2,)) if criterion == "gini" else Targets(signal)
    )
    config = TrainingConfig(
        SamplingSpec("bootstrap", 1, 70_000, 9_000), targets, criterion, 2, min_samples_split=20
    )
    assert_parity(Dataset(values), config, range(1))


@pytest.mark.parametrize("random_thresholds", [False, True])
@pytest.mark.parametrize(
    ("criterion", "n_outputs", "n_classes"),
    [("squared_error", 300, 0), ("gini", 200, 3), ("gini", 1, 1000), ("gain_ratio", 1, 1000)],
)
def test_cuda_many_outputs_or_classes_match_cpu(
    cuda, small_shapes, criterion, n_outputs, n_classes, random_thresholds
):
    rng, n_rows = np.random.default_rng(0), 110
    targets = Targets(rng.normal(size=(n_rows, n_outputs)))
    if n_classes:
        labels = rng.integers(0, n_classes, (n_rows, n_outputs), np.int32)
        targets = Targets(labels, (n_classes,) * n_outputs)
    config = TrainingConfig(
        SamplingSpec("all", 0, n_rows), targets, criterion, 2, random_thresholds, max_depth=3
    )
    assert_parity(Dataset(rng.normal(size=(n_rows, 3)).astype(np.float32)), config, range(1))


@pytest.mark.parametrize("criterion", ["gini", "gain_ratio", "squared_error", None])
def test_cuda_all_candidates_constant_matches_cpu(cuda, small_shapes, criterion):
    """Each column is constant after one split. Nodes of over 96 rows end with all constant."""
    rng = np.random.default_rng(0)
    values = np.zeros((600, 12), np.float32)
    values[:, [2, 7]] = rng.integers(0, 2, (600, 2))
    values[:, 9] = np.nan
    values[::50, 4], values[::70, 5] = 1, np.nan
    targets = random_targets(rng, rng.normal(size=(600, 1)), criterion) if criterion else None
    config = TrainingConfig(
        SamplingSpec("all", 0, 600), targets, criterion, 2 if criterion else 1, not criterion
    )
    assert grow(Dataset(values), config).leaf_rows.max() > 96
    assert_parity(Dataset(values), config)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("criterion", "random_thresholds"), [("gini", False), ("gini", True), (None, True)]
)
def test_cuda_subnormal_and_extreme_values_match_cpu(
    cuda, small_shapes, criterion, random_thresholds, dtype
):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    edges = np.array([0, info.smallest_subnormal, info.tiny, 1, info.max], dtype)
    edges = np.concatenate([edges, np.nextafter(edges, dtype(0.5))])
    steps = rng.integers(-40, 40, 200).astype(dtype)
    columns = [
        rng.choice(np.concatenate([edges, -edges]), 200),
        steps * info.smallest_subnormal,
        info.tiny + rng.permutation(steps) * info.smallest_subnormal,
        rng.uniform(-1, 1, 200).astype(dtype) * info.max,
    ]
    targets = Targets(rng.integers(0, 2, (200, 1), np.int32), (2,)) if criterion else None
    config = TrainingConfig(SamplingSpec("all", 0, 200), targets, criterion, 1, random_thresholds)
    dataset = Dataset(np.column_stack(columns))
    assert_parity(dataset, config)
    if dtype == np.float32:
        assert_parity(Dataset(scipy.sparse.csr_array(dataset.values)), config)


@pytest.mark.parametrize("criterion", ["gini", "gain_ratio", "squared_error", "poisson"])
@pytest.mark.parametrize("size", ["max integer", "huge", "tiny"])
def test_cuda_extreme_weights_and_targets_match_cpu(cuda, small_shapes, criterion, size):
    rng = np.random.default_rng(0)
    values, scale = (
        rng.normal(size=(200, 2)).astype(np.float32),
        1e-130 if size == "tiny" else 1e130,
    )
    weights = 10 ** rng.uniform(-40, 0, 200) * scale**2
    if size == "max integer":
        weights = rng.multinomial(MAX_TOTAL_COUNT, rng.dirichlet(np.full(200, 0.3))) * 1.0
    targets = Targets(rng.integers(0, 2, (200, 1), np.int32), (2,))
    if criterion not in CLASS_CRITERIA:
        targets = Targets(rng.choice([0, 1e-9, 1, 1], (200, 1)) * scale)
    assert_parity(
        Dataset(values),
        TrainingConfig(SamplingSpec("all", 0, 200, 0, weights), targets, criterion, 2),
    )


def test_cuda_batches_do_not_change_the_forest(cuda, monkeypatch):
    monkeypatch.setattr(LAUNCH_CONFIG, "batch_elements", 200)
    for seed, criterion in enumerate(["gini", "squared_error", None, None, None]):
        assert_parity(*random_case(seed, criterion, 90, criterion is None), range(5))


@pytest.mark.parametrize("layout", [np.ascontiguousarray, np.asfortranarray])
def test_cuda_strided_device_input_matches_cpu(cuda, layout):
    dataset, config = random_case(2, "gini", 80, False)
    padded = cuda.asarray(layout(np.repeat(dataset.values, 2, axis=1)))
    on_device = replace(dataset, values=padded[:, ::2])
    assert_same_forest(grow(on_device, config, device="cuda"), grow(dataset, config))


@pytest.mark.parametrize("seed", range(8))
def test_threads_and_batches_do_not_change_the_forest(monkeypatch, seed):
    dataset, config = random_case(seed, GPU_CRITERIA[seed % 6], 900, seed % 6 == 5, sparse=seed > 5)
    expected = grow(dataset, config, range(3))
    monkeypatch.setattr(cpu_grow, "SHARED_VALUES", 1)
    monkeypatch.setattr(cpu_grow, "BATCH_ROWS", 500)
    assert_same_forest(grow(dataset, config, range(3), n_jobs=2), expected)
    assert_same_forest(grow(dataset, config, range(3), n_jobs=5), expected)
    assert_same_forest(
        concatenate_forests([grow(dataset, config, range(1)), grow(dataset, config, range(1, 3))]),
        expected,
    )


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("criterion", ["gini", "poisson", "absolute_error", None])
def test_grow_sparse_input_matches_dense(criterion, seed):
    dataset, config = random_case(seed, criterion, 500, not criterion or seed % 3 == 0, sparse=True)
    assert_same_forest(grow(dataset, config), grow(Dataset(dataset.values.toarray()), config))


@pytest.mark.parametrize("seed", range(6))
def test_grow_float64_input_matches_float32(seed):
    dataset, config = random_case(seed, "gini", 400, seed % 2 == 0)
    wide = replace(dataset, values=dataset.values.astype(np.float64))
    assert_same_forest(grow(wide, config), grow(dataset, config))
