"""Concurrent compilation of the programs that a fit, and a predict after it, will launch."""

from gpuforest.backends.context import GrowerContext
from gpuforest.backends.cuda.launch import get_program
from gpuforest.backends.cuda.split import SplitPrograms
from gpuforest.data.dataset import Dataset


def start_fit_compilation(dataset: Dataset, context: GrowerContext) -> None:
    """Start the programs in the order of their first launch, and return without waiting."""
    params, value_bytes = context.params, dataset.values.dtype.itemsize
    code_bytes = value_bytes if params.random_thresholds else 4
    bits = 8 * value_bytes
    programs = (
        [] if dataset.is_sparse else [get_program("encode", VALUE=f"f{bits}", ORDERED=f"i{bits}")]
    )
    programs += [
        get_program("sampling"),
        *SplitPrograms(params, code_bytes, dataset.is_sparse).list_required(context.rows_per_tree),
        get_program("leaves", CRITERION=params.criterion),
    ]
    config = context.config
    is_pruned = config.max_leaf_nodes is not None or config.ccp_alpha > 0
    if is_pruned or config.monotonic is not None or config.sampling.method == "subsample":
        programs.append(get_program("node_passes"))  # only an isolation forest has subsamples
    if is_pruned:
        programs.append(get_program("pruning"))
    if params.total_categories and config.sampling.method != "subsample":
        programs.append(get_program("categories"))
    if bits == 64:  # assumes that the thresholds will be aligned, so that predict rounds the rows
        programs.append(get_program("rounding"))
    has_categories = dataset.category_counts is not None
    programs.append(get_program("traverse", VALUE_BITS=32, WIDE=0, CATEGORIES=int(has_categories)))
    if context.config.targets is None or context.config.targets.n_classes:
        programs.append(get_program("scores"))
    for program in programs:
        program.start_compilation()
