"""Size classes and launch shapes of the grower. They affect scheduling, never the result."""

from dataclasses import dataclass

from gpuforest._runtime import cuda_runtime
from gpuforest._runtime.arrays import ceil_div
from gpuforest.backends.params import GrowerParams, compute_max_bins
from gpuforest.model.criteria import get_criterion_by_id

# These mirror constants in the kernels.
WARP = 32
MAX_WARPS = 8
SMALL_WARPS = 4
TILE_THREADS = 256
LEAF_THREADS = 128
FEATURES_PER_PASS = 8
_SPREAD_COUNTERS = 3 * WARP
_STATIC_SHARED_BYTES = 2048  # upper bound for the kernels that also use dynamic shared memory


@dataclass
class LaunchConfig:
    """Tests shrink these, so that small inputs reach every kernel."""

    lower_medium_rows: int = 256  # both are multiples of 8
    upper_medium_rows: int = 1024
    tile_rows: int = 4096
    cached_code_bytes: int = 128  # limit per row and tree for the codes cached for large nodes
    shared_bytes: int = 72 * 1024  # lets three blocks fit on an H100's multiprocessor
    blocks_per_multiprocessor: int = 8  # of kernels that loop over their work
    group_elements: int = 2**24  # encoded at once
    long_column_rows: int = 2**18  # longer columns are sorted one by one, which uses radix sort
    # From `tail_depth`, with at most `tail_nodes` nodes and no large one, the host reads the queue
    # counts only every `levels_per_read` levels.
    tail_depth: int = 16
    tail_nodes: int = 512
    levels_per_read: int = 4
    batch_elements: int = 2**30  # trees times rows, which keeps positions within int32


LAUNCH_CONFIG = LaunchConfig()


def count_blocks(n_items: int, per_block: int = TILE_THREADS) -> int:
    return ceil_div(n_items, per_block)


def count_resident_blocks() -> int:
    return (
        cuda_runtime.get_device_limits().multiprocessors * LAUNCH_CONFIG.blocks_per_multiprocessor
    )


def get_shared_budget() -> int:
    return min(
        LAUNCH_CONFIG.shared_bytes,
        cuda_runtime.get_device_limits().shared_bytes_per_block - _STATIC_SHARED_BYTES,
    )


def count_components(params: GrowerParams) -> int:
    has_classes = get_criterion_by_id(params.criterion).is_classification
    return (params.value_count if has_classes else 1 + 2 * params.n_outputs) + (
        params.min_rows_leaf > 1
    )


def compute_max_counters(params: GrowerParams, n_rows: int) -> int:
    if params.random_thresholds:
        return _SPREAD_COUNTERS // 4 if n_rows < 4 * WARP else _SPREAD_COUNTERS
    return compute_max_bins(n_rows, params.value_count, params.bin_multiplier) + 1


def compute_cached_code_bytes(params: GrowerParams, rows_per_tree: int, code_bytes: int) -> int:
    """Return the size per row and tree of the code cache for large nodes; 0 disables it."""
    needed_bytes = params.max_features * code_bytes
    has_large_nodes = rows_per_tree > LAUNCH_CONFIG.upper_medium_rows
    return (
        needed_bytes if has_large_nodes and needed_bytes <= LAUNCH_CONFIG.cached_code_bytes else 0
    )


def count_shared_words(params: GrowerParams) -> int:
    """Return the 32-bit words of shared memory for the histograms of one pass over a tile."""
    n_counters = min(params.max_features, FEATURES_PER_PASS) * compute_max_counters(
        params, params.n_rows
    )
    return min(n_counters * count_components(params), get_shared_budget() // 4)


def choose_search_warps(params: GrowerParams, max_warps: int = MAX_WARPS) -> int:
    """Return the smallest warp count that searches all candidates in the fewest rounds."""
    return ceil_div(params.max_features, ceil_div(params.max_features, max_warps))


@dataclass(frozen=True)
class MediumLaunchShape:
    """Mirrors `MediumNodeMemory` in kernels/medium_nodes.cu."""

    warps: int
    shared_bytes: int
    overflow_words: int  # 64-bit words of global memory per block; 0 if shared memory suffices


def compute_medium_shape(params: GrowerParams, capacity: int, code_bytes: int) -> MediumLaunchShape:
    def compute_bytes(warps: int) -> tuple[int, int]:
        histogram_bytes = (
            4 * warps * compute_max_counters(params, capacity) * count_components(params)
        )
        return capacity * (12 + warps * code_bytes), 16 * params.n_outputs + histogram_bytes

    options = [choose_search_warps(params, max_warps) for max_warps in range(MAX_WARPS, 0, -1)]
    for warps in options[: MAX_WARPS - 1]:
        if sum(compute_bytes(warps)) <= get_shared_budget():
            return MediumLaunchShape(warps, sum(compute_bytes(warps)), 0)
    warps = next((warps for warps in options if compute_bytes(warps)[0] <= get_shared_budget()), 1)
    return MediumLaunchShape(warps, compute_bytes(warps)[0], ceil_div(compute_bytes(warps)[1], 8))
