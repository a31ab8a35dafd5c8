// Reading a large node's rows of a sparse column at a cost that follows the stored values. The rows
// that are not visited hold zeros, and their statistics follow from the node's totals.
#include "histogram.cuh"

// A stored value costs about as much as this fraction of one row's binary search.
constexpr i32 STORED_VALUES_PER_SEARCH = 4;

// A large node's rows, and how to find one of them by its row index.
struct SparseNode {
    const RowSample* row_samples;  // of the whole batch
    const i32* row_positions;      // of the node's tree; current only for the rows of large nodes
    i32 start;
    i32 end;

    // Calls `visit(code, row_sample)` for rows that include every stored value of `feature`. The
    // work is divided into `n_parts`, and `n_threads` threads share each part.
    template <class Visit>
    __device__ __forceinline__ void visit_column(const EncodedMatrix& matrix, i32 feature, i32 part,
                                                 i32 n_parts, i32 thread, i32 n_threads,
                                                 Visit visit) const {
        const i64 first = matrix.column_start[feature];
        const i32 n_stored = (i32)(matrix.column_start[feature + 1] - first);
        const i32* rows = matrix.stored_rows + first;
        const Code* codes = matrix.wide + first;
        const bool reads_stored = n_stored / STORED_VALUES_PER_SEARCH < end - start;
        const i32 count = reads_stored ? n_stored : end - start;
        const i32 part_size = (count + n_parts - 1) / n_parts;
        const i32 stop = (i32)min((i64)(part + 1) * part_size, (i64)count);
        for (i32 index = (i32)min((i64)part * part_size, (i64)count) + thread; index < stop;
             index += n_threads) {
            const i32 position = reads_stored ? row_positions[rows[index]] : start + index;
            if (position < start || position >= end) continue;
            const RowSample row_sample = row_samples[position];
            if (!reads_stored) {
                const Code zero = matrix.zero_code[feature];
                visit(read_sparse_code(rows, codes, n_stored, row_sample.row, zero), row_sample);
            } else if (row_sample.row == rows[index]) {  // or else the position is stale
                visit(codes[index], row_sample);
            }
        }
    }
};

// Warp-wide: adds the rows that an accumulated histogram lacks, relative to the accumulated
// `totals`, to the bin of `zero_code`.
__device__ __forceinline__ void add_zero_rows(const FitInputs& fit, const BinMapper& bin_mapper,
                                              Code zero_code, Histogram totals,
                                              Histogram histogram) {
    if (zero_code < bin_mapper.range.min_value || zero_code > bin_mapper.range.max_value) return;
    const i32 first = __shfl_sync(ALL_LANES, bin_mapper.counter_index(fit, zero_code), 0);
    const i32 last = histogram.n_counters - 1, last_total = totals.n_counters - 1;
    for (i32 component = 0; component < count_components(fit); ++component) {
        const bool is_limb = histogram.is_limb(fit, component);
        const auto read = [&](Histogram source, i32 counter) {
            return is_limb ? source.weighted_target_sum(component / 2, counter)
                           : (u64)source.at(component, counter);
        };
        const u64 remainder = read(totals, last_total) - read(histogram, last);
        __syncwarp();
        for (i32 counter = first + lane_index(); remainder && counter <= last; counter += WARP) {
            const u64 sum = read(histogram, counter) + remainder;
            histogram.at(component, counter) = (u32)sum;
            if (is_limb) histogram.at(component + 1, counter) = (u32)(sum >> 32);
        }
        component += is_limb;
    }
    __syncwarp();
}
