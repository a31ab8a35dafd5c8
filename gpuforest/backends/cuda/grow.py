"""Tree growth on a GPU, in batches as large as its free memory allows."""

from collections.abc import Callable, Iterator

import numpy as np

from gpuforest._runtime import cuda_runtime
from gpuforest._runtime.arrays import Array, ceil_div
from gpuforest.backends.base import Backend
from gpuforest.backends.context import GrowerContext
from gpuforest.backends.cuda import launch_config, leaves
from gpuforest.backends.cuda.encode import EncodedMatrix
from gpuforest.backends.cuda.launch_config import LAUNCH_CONFIG
from gpuforest.backends.cuda.sampling import build_row_samples, upload_unless_empty
from gpuforest.backends.cuda.split import SplitPrograms, Splitter, allocate_records
from gpuforest.model.forest import Forest


def grow(
    backend: Backend,
    codes: EncodedMatrix,
    context: GrowerContext,
    trees: range,
    progress: Callable[[int], object],
) -> Iterator[Forest]:
    device_arrays: dict[str, Array] = {}
    max_batch_trees = max_trees_by_index = max(
        1, LAUNCH_CONFIG.batch_elements // context.rows_per_tree
    )
    keeps_on_device, n_trees = True, len(trees)
    cached_code_bytes = 0  # large nodes read only the stored values of a sparse column
    if not codes.is_sparse:
        cached_code_bytes = launch_config.compute_cached_code_bytes(
            context.params, context.rows_per_tree, codes.code_bytes
        )
    while trees:
        tree_bytes = _estimate_tree_bytes(context, cached_code_bytes)
        batch_limit = max(
            1, min(max_batch_trees, int(0.8 * cuda_runtime.get_free_bytes()) // tree_bytes)
        )
        n_batches = ceil_div(len(trees), batch_limit)
        batch_trees = trees[: ceil_div(len(trees), n_batches)]  # batches of equal size
        try:
            forest = _grow_batch(
                backend, codes, context, device_arrays, batch_trees, cached_code_bytes > 0
            )
        except MemoryError:  # not only CuPy's subclass, since cuDF installs another allocator
            forest = None
        if forest is None and len(batch_trees) == 1 and cached_code_bytes:
            cached_code_bytes = 0  # the cache is only an optimization
            max_batch_trees = max_trees_by_index
            continue
        if forest is None and len(batch_trees) == 1:
            device_arrays.clear()
            needed_bytes = tree_bytes + sum(array.nbytes for array in context.arrays)
            free_bytes = cuda_runtime.get_free_bytes()
            raise MemoryError(
                f"Growing one tree needs about {needed_bytes / 2**20:,.1f} MiB in addition to the "
                f"encoded X, and {backend.name} has {free_bytes / 2**20:,.1f} MiB free. "
                "Use fewer rows, max_samples, gpuforest.dask, or device='cpu'."
            )
        if forest is None:
            max_batch_trees = len(batch_trees) // 2
            continue
        # Concatenating the batches needs the forest's size again, as does packing it.
        forest_bytes = forest.nbytes * n_trees // len(batch_trees)
        keeps_on_device &= (
            len(batch_trees) == n_trees or forest_bytes < cuda_runtime.get_free_bytes() // 4
        )
        yield forest if keeps_on_device else forest.to_host()
        del forest
        progress(len(batch_trees))
        trees = trees[len(batch_trees) :]


def _estimate_tree_bytes(context: GrowerContext, cached_code_bytes: int) -> int:
    """Estimate the peak memory per tree. A batch that runs out of memory is halved."""
    params, sampling = context.params, context.config.sampling
    n_rows = context.rows_per_tree
    sampling_bytes = 9 * n_rows
    if sampling.method == "bootstrap":
        n_rows = int(n_rows * -np.expm1(-sampling.sample_count / n_rows)) + 1
    n_leaves = min(n_rows // params.min_rows_leaf, 2 ** min(params.max_depth, 31))
    min_large_rows = LAUNCH_CONFIG.upper_medium_rows + 1
    histogram_bytes = (
        4
        * launch_config.count_components(params)
        * launch_config.compute_max_counters(params, min_large_rows)
        + 64
    )
    large_node_bytes = (
        min(n_rows // min_large_rows, n_leaves) * params.max_features * histogram_bytes
    )
    position_bytes = 64 * n_rows
    leaf_bytes = (56 + (8 if params.sparse_leaves else 8 * params.value_count)) * n_leaves
    return (
        max(
            sampling_bytes,
            position_bytes + max(large_node_bytes + cached_code_bytes * n_rows, leaf_bytes),
        )
        + 2 * params.total_categories
    )


def _grow_batch(
    backend: Backend,
    codes: EncodedMatrix,
    context: GrowerContext,
    device_arrays: dict[str, Array],
    trees: range,
    caches_codes: bool,
) -> Forest:
    """Grow `trees`. `device_arrays` caches the uploaded arrays that all batches share."""
    for name, array in context.arrays._asdict().items():
        if name not in device_arrays:
            device_arrays[name] = upload_unless_empty(backend, array)
    cp, params = backend.xp, context.params
    kernels = SplitPrograms(params, codes.code_bytes, codes.is_sparse).small
    row_samples, tree_start = build_row_samples(backend, context, trees)
    tree_arrays = context.build_tree_arrays(trees)
    category_rank = upload_unless_empty(backend, tree_arrays.category_rank)
    entropy_terms = leaves.build_entropy_terms(backend, params, tree_arrays.root_weight.max())
    fit = kernels.make_struct(
        "FitInputs",
        **{name: value for name, value in params._asdict().items() if name != "criterion"},
        **device_arrays,
        first_tree=tree_arrays.first_tree,
        root_weight=backend.asarray(tree_arrays.root_weight),
        weights=upload_unless_empty(backend, tree_arrays.weights),
        category_rank=category_rank,
        entropy_terms=entropy_terms,
        n_entropy_terms=0 if entropy_terms is None else len(entropy_terms),
    )
    batch = kernels.make_struct(
        "Batch",
        even_samples=row_samples[:, None],
        odd_samples=allocate_records(backend, kernels, "RowSample", len(row_samples)),
        starts_leaf=cp.zeros(len(row_samples) + 1, np.uint8),
        splits=allocate_records(backend, kernels, "Split", len(row_samples)),
    )
    Splitter(backend, params, codes, fit, batch, caches_codes, context.rows_per_tree).split(
        tree_start
    )
    leaf_start, arrays = leaves.compute_leaf_statistics(backend, params, fit, batch, tree_start)
    return context.build_forest(leaf_start, category_rank, **arrays)
