// Feature sampling, reading of codes, and assignment of rows to bins. The counterpart of
// backends/cpu/binning.py. Compiled for SPARSE or dense input, and for one CODE: i32, or i64 for
// the ordered bits of float64 values.
#include "binary_search.cuh"
#include "rng.cuh"
#include "ordered_bits.cuh"
#include "reduce.cuh"
#include "params.cuh"
#include "thresholds.cuh"

using Code = CODE;
constexpr Code MISSING = sizeof(Code) == 4 ? (Code)MISSING_32 : (Code)MISSING_64;
constexpr u16 NARROW_MISSING = 0xffff;

// Dense codes are in `narrow` or `wide`. Sparse input has `column_start` and wide codes.
struct EncodedMatrix {
    const u16* narrow;
    const CODE* wide;
    i32 row_step;
    i32 column_step;
    const i64* column_start;
    const i32* stored_rows;
    const i32* zero_code;
    const u8* is_nonconstant;
    const i64* value_start;  // offset of a column's distinct values in one of the next two
    const i32* ordered_32;
    const i64* ordered_64;
};

// A feature and the location of its category ranks.
struct Column {
    i32 feature;
    i32 category_start;  // in the tree's row of ranks; negative for a numeric column

    __device__ __forceinline__ bool is_categorical() const { return category_start >= 0; }
};

__device__ __forceinline__ Column get_column(const FitInputs& fit, i32 feature) {
    return {feature, fit.total_categories ? fit.category_start[feature] : -1};
}

__device__ __forceinline__ Column sample_column(const FitInputs& fit, u64 node_key, i32 tree,
                                                i32 candidate_index) {
    i32 feature =
        permute_index(mix(node_key, NODE_FEATURES), candidate_index, fit.features_per_tree);
    if (fit.features_per_tree < fit.n_features) {
        const u64 rng_key = mix(derive_tree_key(fit.seed, fit.first_tree + tree), TREE_FEATURES);
        feature = permute_index(rng_key, feature, fit.n_features);
    }
    if (feature >= fit.n_features) feature = fit.repeated_features[feature - fit.n_features];
    return get_column(fit, feature);
}

__device__ __forceinline__ Code read_sparse_code(const i32* rows, const Code* codes, i32 n_stored,
                                                 i32 row, Code zero) {
    if (n_stored == 0) return zero;
    const i32 index = find_last_at_most(rows, n_stored, row);
    return rows[index] == row ? codes[index] : zero;
}

struct ElementIndex {
    i32 row;
    Column column;
};

// Reads the codes of `get_element(0)` to `get_element(n_elements - 1)`. The growers read the matrix
// only through this function. All loads are issued before any is used, so that their latencies
// overlap.
template <i32 N, class GetElement>
__device__ __forceinline__ void read_codes(const FitInputs& fit, const EncodedMatrix& matrix,
                                           i32 tree, i32 n_elements, Code (&codes)[N],
                                           GetElement get_element) {
#pragma unroll
    for (i32 index = 0; index < N; ++index) {
        codes[index] = MISSING;
        if (index >= n_elements) continue;
        const i32 row = get_element(index).row, feature = get_element(index).column.feature;
        if (SPARSE) {
            const i64 first = matrix.column_start[feature];
            codes[index] = read_sparse_code(matrix.stored_rows + first, matrix.wide + first,
                                            (i32)(matrix.column_start[feature + 1] - first), row,
                                            matrix.zero_code[feature]);
        } else {
            const i64 offset = (i64)row * matrix.row_step + (i64)feature * matrix.column_step;
            codes[index] =
                matrix.narrow ? __ldg(matrix.narrow + offset) : __ldg(matrix.wide + offset);
        }
    }
    if (SPARSE || !(matrix.narrow || fit.total_categories)) return;
#pragma unroll
    for (i32 index = 0; index < N; ++index) {
        Code& code = codes[index];
        if (matrix.narrow && code == NARROW_MISSING) code = MISSING;
        if (code == MISSING) continue;
        const Column column = get_element(index).column;
        if (column.is_categorical()) {
            code =
                fit.category_rank[(i64)tree * fit.total_categories + column.category_start + code];
        }
    }
}

__device__ __forceinline__ Code read_code(const FitInputs& fit, const EncodedMatrix& matrix,
                                          Column column, i32 tree, i32 row) {
    Code codes[1];
    read_codes(fit, matrix, tree, 1, codes, [&](i32) { return ElementIndex{row, column}; });
    return codes[0];
}

__device__ __forceinline__ f64 decode_value(const FitInputs& fit, const EncodedMatrix& matrix,
                                            Column column, Code code) {
    if (column.is_categorical()) return (f64)code;
    if (fit.random_thresholds) return from_ordered(code);
    const i64 index = matrix.value_start[column.feature] + code;
    return matrix.ordered_32 ? from_ordered(matrix.ordered_32[index])
                             : from_ordered(matrix.ordered_64[index]);
}

// Returns a threshold between the values of `max_left_code` and `min_right_code`.
__device__ __forceinline__ f64 compute_threshold(const FitInputs& fit, const EncodedMatrix& matrix,
                                                 Column column, Code max_left_code,
                                                 Code min_right_code) {
    if (min_right_code == MISSING) return ALL_PRESENT_LEFT;
    const f64 low = decode_value(fit, matrix, column, max_left_code);
    const f64 high = decode_value(fit, matrix, column, min_right_code);
    const f64 midpoint = low * 0.5 + high * 0.5;
    const f64 threshold = low <= midpoint && midpoint < high ? midpoint : low;
    return column.is_categorical() ? threshold : align_threshold(threshold, low, high);
}

struct CodeRange {
    CODE min_value;
    CODE max_value;  // of the rows that are not missing
    i32 has_missing;

    __device__ __forceinline__ static CodeRange empty() { return {MISSING, -MISSING, 0}; }
    __device__ __forceinline__ void add(Code code) {
        min_value = min(min_value, code);
        max_value = max(max_value, code == MISSING ? -MISSING : code);
        has_missing |= code == MISSING;
    }
    __device__ __forceinline__ CodeRange reduce_across_warp() const {
        return {warp_reduce(min_value, Min()), warp_reduce(max_value, Max()),
                __any_sync(ALL_LANES, has_missing) != 0};
    }
    // All lanes of a warp must call this.
    __device__ __forceinline__ void merge_into(CodeRange* shared) const {
        const CodeRange warp_range = reduce_across_warp();
        if (lane_index() != 0) return;
        atomicMin(&shared->min_value, warp_range.min_value);
        atomicMax(&shared->max_value, warp_range.max_value);
        if (warp_range.has_missing) atomicOr(&shared->has_missing, 1);
    }
    __device__ __forceinline__ bool is_nonconstant() const {
        return min_value < max_value || (min_value == max_value && has_missing);
    }
};

struct RandomThreshold {
    f64 threshold;
    CODE last_left;
    i32 missing_left;  // the direction of NaN under `random_missing`
};

__device__ __forceinline__ RandomThreshold sample_threshold(const FitInputs& fit,
                                                            const EncodedMatrix& matrix,
                                                            Column column, u64 node_key,
                                                            i32 candidate_index,
                                                            const CodeRange& range) {
    if (range.min_value == range.max_value) return {ALL_PRESENT_LEFT, range.min_value, 0};
    const u64 random = mix(node_key, FIRST_THRESHOLD + candidate_index);
    const f64 low = decode_value(fit, matrix, column, range.min_value);
    const f64 high = decode_value(fit, matrix, column, range.max_value);
    const f64 fraction = uniform_float(random);
    f64 threshold = low * (1.0 - fraction) + high * fraction;
    if (!(low <= threshold && threshold < high)) threshold = low;
    if (!column.is_categorical()) threshold = align_random_threshold(threshold, low, high);
    const Code last_left = column.is_categorical() ? (Code)threshold
                           : sizeof(Code) == 4     ? (Code)floor_to_ordered_32(threshold)
                                                   : (Code)to_ordered(threshold);
    return {threshold, last_left, (i32)(random & 1)};
}

__device__ __forceinline__ i32 compute_max_bins(const FitInputs& fit, i32 n_rows) {
    const i32 rows_per_bin = ROWS_PER_COUNTER * max(fit.value_count, 2);
    if ((i64)n_rows * fit.bin_multiplier <= (i64)MIN_BINS * rows_per_bin) return MIN_BINS;
    // Computed in two terms, since a 64-bit division is slow and the product could overflow.
    const i32 n_bins = min(n_rows / rows_per_bin, MAX_BINS) * fit.bin_multiplier +
                       n_rows % rows_per_bin * fit.bin_multiplier / rows_per_bin;
    return min(max(n_bins, MIN_BINS), MAX_BINS);
}

// With few bins, each has several counters, selected by lane, so that a warp's atomics rarely
// collide.
constexpr i32 SPREAD_COUNTERS = 3 * WARP;

// Returns the maximum number of counters per histogram component for a node of `n_rows`. Mirrored
// in backends/cuda/launch_config.py.
__device__ __forceinline__ i32 compute_max_counters(const FitInputs& fit, i32 n_rows) {
    if (fit.random_thresholds) return n_rows < 4 * WARP ? SPREAD_COUNTERS / 4 : SPREAD_COUNTERS;
    return compute_max_bins(fit, n_rows) + 1;
}

// Maps the codes of one candidate feature in one node to bins. Missing values get an extra bin.
struct BinMapper {
    Column column;
    i32 candidate_index;
    CodeRange range;
    RandomThreshold random_threshold;
    i32 shift;
    i32 n_bins;       // 0 if the feature is constant
    i32 spread_bits;  // each bin has 2 ** spread_bits counters

    __device__ __forceinline__ void init(const FitInputs& fit, const EncodedMatrix& matrix,
                                         u64 node_key, i32 n_rows) {
        random_threshold = {0.0, 0, 0};
        shift = n_bins = spread_bits = 0;
        if (!range.is_nonconstant()) return;
        if (fit.random_thresholds) {
            random_threshold =
                sample_threshold(fit, matrix, column, node_key, candidate_index, range);
            n_bins = 2;
        } else {
            const i32 code_span = (i32)(range.max_value - range.min_value);
            const i32 limit = compute_max_bins(fit, n_rows);
            shift = max(bit_length(code_span) - bit_length(limit), 0);
            shift += code_span >> shift >= limit;
            n_bins = (code_span >> shift) + 1;
        }
        // The most doublings that fit, found without a division.
        const i32 capacity = min(compute_max_counters(fit, n_rows), SPREAD_COUNTERS);
        spread_bits = max(__clz(n_bins + 1) - __clz(capacity), 0);
        spread_bits -= spread_bits > 0 && n_counters() > capacity;
    }
    __device__ __forceinline__ i32 n_counters() const { return (n_bins + 1) << spread_bits; }
    __device__ __forceinline__ i32 counter_index(const FitInputs& fit, Code code) const {
        const i32 bin = code == MISSING         ? n_bins
                        : fit.random_thresholds ? code > random_threshold.last_left
                                                : (i32)(code - range.min_value) >> shift;
        return (bin << spread_bits) | (lane_index() & ((1 << spread_bits) - 1));
    }
    __device__ __forceinline__ Code get_last_code(const FitInputs& fit, i32 bin) const {
        return fit.random_thresholds ? random_threshold.last_left
                                     : range.min_value + (((bin + 1) << shift) - 1);
    }
};
