// Encoding of a dense matrix as integer codes. The counterpart of backends/cpu/encode.py. Compiled
// for one float type, VALUE, and the integer type of the same size, ORDERED.
#include "binary_search.cuh"
#include "ordered_bits.cuh"

constexpr ORDERED MISSING = sizeof(ORDERED) == 4 ? (ORDERED)MISSING_32 : (ORDERED)MISSING_64;

// A group of adjacent columns, in column-major order.
struct ColumnGroup {
    i32 first_column;
    i32 n_columns;
    i32 n_rows;
    const i32* category_counts;  // for all columns of the dataset, or null
    i64 row_step;                // strides of the output array, in elements
    i64 column_step;

    __device__ __forceinline__ bool is_categorical(i32 column) const {
        return category_counts && category_counts[first_column + column] > 0;
    }
};

// One thread per element. Category codes are copied unchanged. Also flags nonconstant columns and
// finds the first column with an infinity.
extern "C" __global__ void write_ordered_bits(ColumnGroup group, const VALUE* values,
                                              i64 first_element, ORDERED* ordered_bits,
                                              u8* is_nonconstant, i32* first_infinite) {
    const i64 index = global_thread_index();
    if (index >= (i64)group.n_columns * group.n_rows) return;
    const i32 column = (u32)index / group.n_rows, row = (u32)index % group.n_rows;
    ORDERED ordered = to_ordered(values[index]);
    if (is_infinite(ordered)) atomicMin(first_infinite, group.first_column + column);
    if (row > 0 && ordered != to_ordered(values[index - 1]))
        is_nonconstant[group.first_column + column] = 1;
    if (group.is_categorical(column) && ordered != MISSING)
        ordered = (ORDERED)from_ordered(ordered);
    ordered_bits[first_element + row * group.row_step + column * group.column_step] = ordered;
}

// One thread per element of the sorted columns: flags the first of each run of a present value.
extern "C" __global__ void mark_run_starts(const ORDERED* ordered_bits, i64 n_elements, i32 n_rows,
                                           u8* is_run_start) {
    const i64 index = global_thread_index();
    if (index >= n_elements) return;
    const ORDERED ordered = ordered_bits[index];
    is_run_start[index] =
        ordered != MISSING && ((u32)index % n_rows == 0 || ordered != ordered_bits[index - 1]);
}

// Stream compaction, one thread per sorted element: writes the first element of each run.
// `inclusive_prefix_sum` is the scan of the run starts.
extern "C" __global__ void compact_distinct(const ORDERED* ordered_bits,
                                            const i32* inclusive_prefix_sum, i64 n_elements,
                                            ORDERED* distinct) {
    const i64 index = global_thread_index();
    if (index >= n_elements) return;
    const i32 offset = index ? inclusive_prefix_sum[index - 1] : 0;
    if (inclusive_prefix_sum[index] > offset) distinct[offset] = ordered_bits[index];
}

// One thread per element: finds its rank among the column's distinct values. Either `narrow` or
// `wide` is null.
extern "C" __global__ void write_ranks(ColumnGroup group, const VALUE* values,
                                       const ORDERED* distinct, const i64* distinct_start,
                                       u16* narrow, i32* wide) {
    const i64 index = global_thread_index();
    if (index >= (i64)group.n_columns * group.n_rows) return;
    const i32 column = (u32)index / group.n_rows, row = (u32)index % group.n_rows;
    const i32 feature = group.first_column + column;
    const ORDERED ordered = to_ordered(values[index]);
    i32 rank = 0;
    if (ordered == MISSING) {
        rank = MISSING_32;
    } else if (group.is_categorical(column)) {
        rank = (i32)from_ordered(ordered);
    } else {
        const i64 first = distinct_start[feature];
        const i32 n_distinct = (i32)(distinct_start[feature + 1] - first);
        rank = find_last_at_most(distinct + first, n_distinct, ordered);
    }
    const i64 offset = row * group.row_step + feature * group.column_step;
    if (narrow) narrow[offset] = (u16)rank;  // MISSING_32 becomes NARROW_MISSING
    if (wide) wide[offset] = rank;
}
