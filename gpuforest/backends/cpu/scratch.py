"""The records and scratch arrays of the CPU grower."""

from typing import Any, NamedTuple

import numpy as np

from gpuforest._runtime.jit import Pointer
from gpuforest.backends.cpu.vector_ir import LANES
from gpuforest.backends.encoded import SparseIndex
from gpuforest.backends.params import MAX_BINS, GrowerParams, compute_max_bins

# A node that may still be split: it owns `Batch.row_samples[start:end]`.
NODE = np.dtype(
    [
        ("rng_key", np.int64),
        ("start", np.int32),
        ("end", np.int32),
        ("tree", np.int32),  # within the batch
        ("depth", np.int32),
        ("left_turns", np.int32),  # on the path from the root
        ("lower", np.float64),  # monotonic bounds on its value
        ("upper", np.float64),
    ],
    align=True,
)

# A split is stored at the position where its right child starts, which is unique to it.
SPLIT = np.dtype(
    [
        ("threshold_bits", np.int64),  # a random threshold's bits, or see leaves.decode_thresholds
        ("feature", np.int32),
        ("start", np.int32),
        ("end", np.int32),
        ("left_turns", np.int32),
        ("flags", np.uint8),
    ],
    align=True,
)


class Batch(NamedTuple):
    """The trees being grown, indexed by position. Each node owns a range of positions."""

    row_samples: Pointer  # int64: see sampling.py
    starts_leaf: Pointer  # uint8
    splits: Pointer  # SPLIT


class Scratch(NamedTuple):
    """One thread's work arrays. statistics.py defines packed weights."""

    # Per row of the current node.
    rows: Pointer  # int32: the index in the dataset
    packed_weights: Pointer  # int64
    components: Pointer  # int32 (n_outputs, n_rows): the histogram component of the row's class
    # int64 (n_outputs, n_rows): weight times target, or the packed weight if the class is 1.
    weighted_targets: Pointer
    class_bit_fields: Pointer  # int64: see histogram.pack_class_bit_fields
    regression_targets: Pointer  # float64 (n_outputs, n_rows)
    temp_buffer: Pointer  # int64
    # Double buffers, for the current feature and for the best one so far.
    codes: Pointer
    bins: Pointer  # int32
    # The components of a bin are a packed weight per class in the node, or else one packed weight
    # followed by a weighted target sum per output.
    histogram: Pointer  # int64 (n_bins + 1, n_components), all zero between features
    scores: Pointer  # float64 (n_bins,)
    totals: Pointer  # int64 (n_components,): the sums over the node
    left: Pointer  # int64 (n_components,): the sums over the left child
    component_start: Pointer  # int64 (n_outputs + 1,)
    component_of_class: Pointer  # int32, all -1 between nodes
    origins: Pointer  # float64 (n_outputs,): subtracted from the targets before quantization
    constant_until: Pointer  # int32 (n_features,): constant in nodes that end at or before this
    entropy_terms: Pointer  # int64: see criteria.get_entropy_lookup_table
    second_buffer_offset: int  # where the second buffer of `codes` and `bins` starts


class SparseScratch(NamedTuple):
    """The fields of `SparseIndex`, and one thread's work arrays for reading it."""

    column_start: Pointer
    rows: Pointer
    zero_code: Pointer
    row_start: Pointer
    columns: Pointer
    position_of_row: Pointer  # int32: in `Batch.row_samples`; outside the tree's range if unsampled
    stored_positions: Pointer  # int32 double buffer: the node's rows that have a stored code
    feature_tags: Pointer  # uint8 (n_features,): see sparse_nodes.tag_stored_features
    temp_bins: Pointer  # int32


def allocate_scratch(
    params: GrowerParams, n_rows: int, code_dtype: Any, entropy_terms: np.ndarray
) -> Scratch:
    """Allocate work arrays for nodes of up to `n_rows` rows. Untouched pages cost no memory."""
    n_components = params.value_count + 1
    rows_times_outputs = max(params.n_outputs, 1) * n_rows + LANES
    buffer_size = n_rows + LANES + 1
    max_bins = compute_max_bins(n_rows, params.value_count, params.bin_multiplier)
    return Scratch(
        rows=np.empty(n_rows + LANES, np.int32),
        packed_weights=np.empty(n_rows + LANES, np.int64),
        components=np.empty(rows_times_outputs, np.int32),
        weighted_targets=np.empty(rows_times_outputs, np.int64),
        class_bit_fields=np.empty(n_rows + LANES, np.int64),
        regression_targets=np.empty(rows_times_outputs),
        temp_buffer=np.empty(n_rows, np.int64),
        codes=np.empty(2 * buffer_size, code_dtype),
        bins=np.empty(2 * buffer_size, np.int32),
        histogram=np.zeros((max_bins + 1) * n_components + LANES, np.int64),
        scores=np.empty(MAX_BINS),
        totals=np.empty(n_components, np.int64),
        left=np.empty(n_components, np.int64),
        component_start=np.zeros(params.n_outputs + 2, np.int64),
        component_of_class=np.full(params.value_count, -1, np.int32),
        origins=np.empty(params.n_outputs + 1),
        constant_until=np.zeros(params.n_features, np.int32),
        entropy_terms=entropy_terms,
        second_buffer_offset=buffer_size,
    )


def allocate_sparse_scratch(
    params: GrowerParams, index: SparseIndex, scratch: Scratch
) -> SparseScratch:
    return SparseScratch(
        *index,
        position_of_row=np.full(params.n_rows, -1, np.int32),
        stored_positions=np.empty(2 * scratch.second_buffer_offset, np.int32),
        feature_tags=np.zeros(params.n_features, np.uint8),
        temp_bins=np.empty(scratch.second_buffer_offset, np.int32),
    )
