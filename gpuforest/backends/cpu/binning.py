"""Reading one feature of a node's rows, and assigning the rows to bins.

The counterpart of kernels/binning.cuh.
"""

from gpuforest._runtime import ordered_bits, rng
from gpuforest._runtime.jit import (
    Pointer,
    advance,
    bit_length,
    count_trailing_zeros,
    get_item_size,
    jit_inline,
)
from gpuforest.backends import params
from gpuforest.backends.cpu.simd import assign_bins_by_shift, count_smaller, match_lanes
from gpuforest.backends.cpu.thresholds import align_threshold, is_random_threshold_aligned
from gpuforest.backends.cpu.vector_ir import LANES
from gpuforest.backends.encoded import NARROW_MISSING, EncodedMatrix
from gpuforest.backends.params import EXACT_ROWS
from gpuforest.model.forest import ALL_PRESENT_LEFT

compute_max_bins = jit_inline(params.compute_max_bins)


@jit_inline
def get_missing_code(matrix: EncodedMatrix) -> int:
    return NARROW_MISSING if matrix.is_narrow else matrix.wide_missing


@jit_inline
def rank_categories(
    codes: Pointer, n_codes: int, category_rank: Pointer, missing_code: int
) -> None:
    for index in range(n_codes):
        if codes[index] != missing_code:
            codes[index] = category_rank[codes[index]]


@jit_inline
def recode_missing(matrix: EncodedMatrix, codes: Pointer, n_codes: int, min_code: int) -> int:
    """Recode NaN as `matrix.wide_missing`, far above all bins. Return the largest other code."""
    missing_code, max_code = get_missing_code(matrix), min_code
    for index in range(n_codes):
        code = codes[index]
        max_code = max(max_code, min_code if code == missing_code else code)
        codes[index] = matrix.wide_missing if code == missing_code else code
    return max_code


@jit_inline
def decode_value(matrix: EncodedMatrix, code: int, is_categorical: bool) -> float:
    if is_categorical:
        return float(code)
    return (
        ordered_bits.from_ordered_32(code)
        if get_item_size(matrix.wide) == 4
        else ordered_bits.from_ordered_64(code)
    )


@jit_inline
def sample_threshold(
    matrix: EncodedMatrix, random_bits: int, min_code: int, max_code: int, is_categorical: bool
) -> tuple[float, int]:
    """Return a threshold uniform between two codes' values, and the largest code to its left.

    The code is that of the aligned threshold, which `align_random_threshold` computes for the best
    feature only.
    """
    if min_code == max_code:
        return ALL_PRESENT_LEFT, min_code
    min_value = decode_value(matrix, min_code, is_categorical)
    max_value = decode_value(matrix, max_code, is_categorical)
    fraction = rng.uniform_float(random_bits)
    threshold = min_value * (1.0 - fraction) + max_value * fraction
    if not min_value <= threshold < max_value:
        threshold = min_value
    if is_categorical:
        return threshold, int(threshold)
    is_aligned = is_random_threshold_aligned(threshold, min_value, max_value)
    if get_item_size(matrix.wide) == 8:
        aligned = align_threshold(threshold, min_value, max_value) if is_aligned else threshold
        return threshold, ordered_bits.to_ordered_64(aligned)
    if is_aligned:
        return threshold, min(int(ordered_bits.to_ordered_32(threshold)), max_code - 1)
    return threshold, int(ordered_bits.floor_to_ordered_32(threshold))


@jit_inline
def align_random_threshold(
    matrix: EncodedMatrix, threshold: float, min_code: int, max_code: int
) -> float:
    """Return the threshold to store for one of `sample_threshold` on a numeric feature."""
    low, high = decode_value(matrix, min_code, False), decode_value(matrix, max_code, False)
    is_aligned = is_random_threshold_aligned(threshold, low, high)
    return align_threshold(threshold, low, high) if is_aligned else threshold


@jit_inline
def assign_bins_by_rank(
    codes: Pointer,
    n_codes: int,
    min_code: int,
    max_code: int,
    has_missing: bool,
    n_rows: int,
    max_bins: int,
    out: Pointer,
) -> int:
    """Write each code's bin to `out`, and return n_bins. Missing values get bin `n_bins`."""
    code_range = max_code - min_code
    if n_rows <= EXACT_ROWS and code_range >= n_codes:
        count_smaller(codes, n_codes, out)
        for index in range(n_codes if has_missing else 0):
            if codes[index] > max_code:
                out[index] = n_codes
        return n_codes
    shift = max(bit_length(code_range) - bit_length(max_bins), 0)
    shift += code_range >> shift >= max_bins
    n_bins = (code_range >> shift) + 1
    assign_bins_by_shift(codes, n_codes, min_code, shift, n_bins, out)
    return n_bins


@jit_inline
def find_code(codes: Pointer, code: int) -> int:
    """Return the first index of `code`, which must be in `codes`."""
    first, matches = 0, match_lanes(codes, code)
    while matches == 0:
        first += LANES
        matches = match_lanes(advance(codes, first), code)
    return first + count_trailing_zeros(matches)
