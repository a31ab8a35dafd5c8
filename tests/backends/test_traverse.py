from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

from gpuforest._runtime import cuda_runtime
from gpuforest._runtime.arrays import to_host
from gpuforest.backends import select_backend
from gpuforest.backends.cpu import packing, traverse
from gpuforest.backends.cuda import packing as cuda_packing
from gpuforest.backends.cuda import traverse as cuda_traverse
from gpuforest.backends.cuda.launch import Program
from gpuforest.data.dataset import Dataset
from gpuforest.model.forest import ALL_PRESENT_LEFT
from gpuforest.model.sampling import SamplingSpec
from tests.backends.random_forests import (
    compute_preorder_ids,
    make_random_dataset,
    random_forest,
    reference_predict,
    reference_traverse,
)

CATEGORY_COUNTS = [0, 5, 0, 40, 2, 0]
FORESTS = {
    "shallow": {"sizes": [20, 1, 33, 2, 9] * 4},
    "deep": {"sizes": [1500, 1, 700, 2, 40]},
    "only leaves": {"sizes": [1, 1, 1]},
    "one tree": {"sizes": [1100], "pure": 0, "width": 1},
    "one class": {"sizes": [1, 4], "pure": 1, "width": 1},
    "pure": {"sizes": [1100, 30], "pure": 1, "width": 3},
    "seven classes": {"sizes": [60] * 5, "width": 7},
    "many classes": {"sizes": [1200, 50, 50], "width": 1000, "pure": 0.9},
    "several outputs": {"sizes": [30] * 3, "pure": 0, "width": 3},
    "many columns": {"sizes": [1100, 20], "n_features": 700},
    "shallow categories": {"sizes": [20, 1, 30] * 2, "category_counts": CATEGORY_COUNTS},
    "deep categories": {"sizes": [1100, 1, 300], "category_counts": CATEGORY_COUNTS},
    "isolation": {
        "sizes": [30, 1] * 6,
        "pure": 0,
        "width": 1,
        "is_isolation_forest": True,
    },
    "isolation with categories": {
        "sizes": [30, 1, 25],
        "category_counts": CATEGORY_COUNTS,
        "pure": 0,
        "width": 1,
        "is_isolation_forest": True,
    },
}


def assert_matches_reference(backend, forest, dataset):
    leaves, _ = reference_traverse(forest, dataset)
    assert_array_equal(to_host(backend.apply(forest, dataset)), leaves, strict=True)
    predicted = to_host(backend.predict(forest, dataset))
    assert_array_equal(predicted, reference_predict(forest, dataset), strict=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", FORESTS)
def test_traversal_any_forest_shape_matches_reference(backend, shape, dtype):
    forest = random_forest(**FORESTS[shape])
    for n_rows, missing in [(1, 0.2), (67, 0), (301, 0.1)]:
        assert_matches_reference(
            backend, forest, make_random_dataset(forest, n_rows, dtype, missing)
        )


@pytest.mark.parametrize("shape", ["shallow", "deep", "only leaves"])
def test_apply_with_node_ids_returns_preorder_indices(backend, shape):
    forest = random_forest(**FORESTS[shape])
    dataset = make_random_dataset(forest, 200)
    leaves, _ = reference_traverse(forest, dataset)
    ids = [compute_preorder_ids(forest, tree)[leaves[:, tree]] for tree in range(forest.n_trees)]
    assert_array_equal(to_host(backend.apply(forest, dataset, node_ids=True)), np.transpose(ids))


LAYOUTS = {
    "fortran": np.asfortranarray,
    "strided": lambda values: np.repeat(np.repeat(values, 2, 0), 3, 1)[::2, ::3],
    "reversed": lambda values: values[::-1, ::-1],
    "broadcast": lambda values: np.broadcast_to(values[:1], values.shape),
    "sparse": lambda values: scipy.sparse.csr_matrix(np.where(values < 0.3, 0, values)),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_traversal_any_layout_matches_reference(backend, layout, dtype):
    for shape in ("shallow", "deep"):
        forest = random_forest(**FORESTS[shape])
        values = LAYOUTS[layout](make_random_dataset(forest, 270, dtype).values)
        assert_matches_reference(backend, forest, Dataset(values))


def test_traversal_deep_trees_and_wide_sparse_rows_matches_reference(backend):
    forest = random_forest([3000, 2000], n_features=50_000, lopsided=True)
    values = scipy.sparse.random(40, 50_000, 0.001, "csr", np.float32, random_state=0)
    values.indices, values.indptr = values.indices.astype(np.int64), values.indptr.astype(np.int64)
    assert_matches_reference(backend, forest, Dataset(values))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_traversal_near_thresholds_compares_exactly(backend, dtype):
    tiny, largest = float(np.finfo(np.float32).smallest_subnormal), float(np.finfo(np.float32).max)
    thresholds = np.array(
        [0.0, 1e-320, tiny / 2, tiny, 0.1, 1 + 2**-30, largest, 1e300, ALL_PRESENT_LEFT]
    )
    thresholds = np.concatenate([thresholds, np.negative(thresholds)])
    forest = replace(random_forest([2] * len(thresholds), n_features=1), threshold=thresholds)
    with np.errstate(over="ignore"):
        near = thresholds.astype(dtype)
        near = np.concatenate([near, np.nextafter(near, -np.inf), np.nextafter(near, np.inf)])
    assert_matches_reference(backend, forest, Dataset(near[np.isfinite(near), None]))


@pytest.mark.parametrize("infinity", [np.inf, -np.inf])
@pytest.mark.parametrize("layout", [np.asarray, np.asfortranarray, scipy.sparse.csr_matrix])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_traversal_infinity_in_unused_column_raises(backend, dtype, layout, infinity):
    forest = replace(random_forest([9, 9], n_features=2), n_features=4)
    values = make_random_dataset(forest, 300, dtype).values
    values[299, 2] = infinity
    for operation in (backend.predict, backend.apply):
        with pytest.raises(ValueError, match="infinity in column 'c'"):
            operation(forest, Dataset(layout(values), names=list("abcd")))


@pytest.mark.parametrize("shape", ["shallow", "deep", "deep categories", "many classes"])
def test_predict_out_of_bag_skips_trees_that_sampled_row(backend, shape, monkeypatch):
    monkeypatch.setattr(backend.traverse_stage, "COUNTS_BYTES", 2 * 4 * 150)
    forest = random_forest(**FORESTS[shape])
    dataset, sampling = make_random_dataset(forest, 150), SamplingSpec("bootstrap", 5, 150, 300)
    is_out_of_bag = to_host(backend.compute_bootstrap_counts(sampling, range(forest.n_trees))) == 0
    expected = reference_predict(forest, dataset, is_out_of_bag)
    assert 0 < np.isnan(expected[:, 0]).sum() < 150
    assert_array_equal(to_host(backend.predict_out_of_bag(forest, dataset, sampling)), expected)


def test_predict_inputs_on_either_device_matches_reference(cuda):
    forest = random_forest(**FORESTS["deep categories"])
    dataset = make_random_dataset(forest, 100)
    expected = reference_predict(forest, dataset)
    with select_backend("cuda") as gpu:
        device_forest = forest.to_backend(gpu)
        padded = cuda.asarray(np.repeat(dataset.values, 2, axis=1))
        for values in (cuda.asarray(np.asfortranarray(dataset.values)), padded[:, ::2]):
            for backend in (gpu, select_backend("cpu")):
                predicted = backend.predict(device_forest, replace(dataset, values=values))
                assert_array_equal(to_host(predicted), expected)


@pytest.mark.parametrize("layout", ["fortran", "sparse"])
@pytest.mark.parametrize("shape", ["shallow", "deep"])
def test_cpu_traversal_small_blocks_and_wide_nodes_matches_reference(shape, layout, monkeypatch):
    monkeypatch.setattr(traverse, "BLOCK_BYTES", 3000)
    monkeypatch.setattr(traverse, "MIN_TASK_TRAVERSALS", 100)
    monkeypatch.setattr(traverse, "MAX_TASK_TRAVERSALS", 700)
    monkeypatch.setattr(packing, "LEAVES_PER_TASK", 1)
    monkeypatch.setattr(packing, "NARROW_BITS", 8)
    forest = random_forest(**FORESTS[shape])
    values = LAYOUTS[layout](make_random_dataset(forest, 1001, missing=0.002).values)
    assert_matches_reference(select_backend("cpu", 3), forest, Dataset(values))


def test_cpu_predict_concurrent_calls_match_reference():
    forest = random_forest(**FORESTS["deep"])
    datasets = [make_random_dataset(forest, 5000, seed=seed) for seed in range(6)]
    with ThreadPoolExecutor(6) as pool:
        results = pool.map(
            lambda dataset: select_backend("cpu", 2).predict(forest, dataset), datasets
        )
    for dataset, result in zip(datasets, results, strict=True):
        assert_array_equal(result, reference_predict(forest, dataset))


KERNELS = {
    "traverse_row_per_warp": {"MIN_ROWS_PER_MULTIPROCESSOR": 10**6},
    "traverse_row_per_thread": {"SHARED_NODE_THREADS": (10**6, 10**6), "TILE_THREADS": (32, 64)},
    "traverse_row_per_thread_shared": {"SHARED_NODE_THREADS": (32, 32), "TILE_THREADS": (32, 64)},
}


@pytest.fixture
def launches(cuda, monkeypatch):
    """Count the launches per kernel, on real hardware too."""
    counts, launch = Counter(), Program.launch

    def launch_and_count(program, name, *args, **options):
        counts[name] += 1
        launch(program, name, *args, **options)

    monkeypatch.setattr(Program, "launch", launch_and_count)
    return counts


@pytest.mark.parametrize("nodes", ["narrow", "wide", "float64"])
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(
    "shape",
    [
        {"sizes": [9, 1, 20] * 12, "n_features": 37, "width": 40},
        {"sizes": [12] * 9, "n_features": 9, "width": 1, "pure": 0},
        {"sizes": [12] * 9, "n_features": 70, "width": 4},
        FORESTS["shallow categories"],
        FORESTS["isolation with categories"],
    ],
)
def test_each_traversal_kernel_matches_reference(cuda, launches, shape, kernel, nodes, monkeypatch):
    monkeypatch.setattr(cuda_traverse, "MIN_ROWS_PER_MULTIPROCESSOR", 0)
    for name, value in KERNELS[kernel].items():
        monkeypatch.setattr(cuda_traverse, name, value)
    if nodes == "wide":
        monkeypatch.setattr(cuda_packing, "NARROW_BITS", 0)
    forest = random_forest(**shape)
    dataset = make_random_dataset(forest, 70 if kernel == "traverse_row_per_warp" else 300)
    if nodes == "float64":
        dataset = replace(dataset, values=dataset.values.astype(np.float64))
    with select_backend("cuda") as gpu:
        assert_matches_reference(gpu, forest, dataset)
        column_major = replace(dataset, values=cuda.asarray(np.asfortranarray(dataset.values)))
        assert_array_equal(
            gpu.predict(forest, column_major).get(), reference_predict(forest, dataset)
        )
        assert launches.pop("find_unaligned_threshold", 0) == (nodes == "float64")
        assert launches == {"pack_nodes": 2, kernel: 3}
        complete = replace(
            dataset, values=np.nan_to_num(dataset.values)
        )  # NaN-free tiles use another loop
        assert_array_equal(gpu.predict(forest, complete).get(), reference_predict(forest, complete))
        for row, column, value in [(-1, 5, np.inf), (3, 4, -np.inf)]:
            for rows in (dataset, complete):
                rows.values[row, column] = value
                with pytest.raises(ValueError, match=f"infinity in column {column}"):
                    gpu.predict(forest, rows)


@pytest.mark.parametrize(
    ("kernel", "shape"),
    [
        ("traverse_row_per_thread", {"sizes": [4000] * 5, "n_features": 28}),
        (
            "traverse_row_per_thread_shared",
            {"sizes": [80] * 9, "n_features": 40, "width": 1, "pure": 0},
        ),
    ],
)
def test_predict_default_launch_shapes_matches_reference(
    cuda, launches, kernel, shape, monkeypatch
):
    forest = random_forest(**shape)
    wave = 256 * cuda_runtime.get_device_limits().multiprocessors
    dataset = make_random_dataset(forest, 5 * wave + wave // 2 + 7, missing=0.01)
    monkeypatch.setattr(cuda_traverse, "CHUNK_BYTES", dataset.values[: 2 * wave + 99].nbytes)
    expected = reference_predict(forest, dataset)
    with select_backend("cuda") as gpu:
        assert_array_equal(
            gpu.predict(forest, dataset), expected
        )  # upload and download are streamed
        on_device = replace(dataset, values=cuda.asarray(dataset.values))
        assert_array_equal(gpu.predict(forest, on_device).get(), expected)
    assert launches == {"pack_nodes": 1, kernel: 4}
