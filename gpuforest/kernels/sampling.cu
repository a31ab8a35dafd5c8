// Row sampling for each tree. The counterpart of backends/cpu/sampling.py.
#include "binary_search.cuh"
#include "ordered_bits.cuh"
#include "rng.cuh"

// Mirrors backends/sampler.py. `nonzero_weight_rows` and `alias_threshold` may be null.
struct Sampler {
    u64 seed;
    i32 n_rows;
    i32 sample_count;
    const i32* nonzero_weight_rows;
    const i32* alias_threshold;
    const i32* alias;
};

constexpr i32 ALIAS_THREADS = 1024;

// Returns the probability minus 1 of the row at `index` of `stack`, or 0 if `index` is negative.
__device__ __forceinline__ f64 load_excess(const f64* probabilities, const i32* stack, i32 index) {
    return index < 0 ? 0.0 : probabilities[stack[index]] - 1.0;
}

// One block: the pairing loop of `_fill_alias_table` in backends/sampler.py. `residual` is the
// probability of the top overfull row. While it is at least 1, a step pops an underfull row, and
// otherwise the overfull row itself. Both steps add an excess to it: below 1 it is a multiple of
// 2**-53, so `next - (1 - residual)` and `residual + (next - 1)` round the same exact value.
//
// Each addition depends on the rounding of the previous one, so thread 0 runs them all, in shared
// memory and without branches. Each thread then writes the table entry of one step.
extern "C" __global__ void __launch_bounds__(ALIAS_THREADS)
    fill_alias_table(const f64* probabilities, const i32* underfull_rows, i32 underfull_count,
                     const i32* overfull_rows, i32 overfull_count, i32* alias_threshold, i32* alias) {
    __shared__ f64 underfull_excess[ALIAS_THREADS], overfull_excess[ALIAS_THREADS];
    __shared__ f64 residuals[ALIAS_THREADS];          // before each step
    __shared__ i32 underfull_pops[ALIAS_THREADS + 1];  // before each step, and after the last
    if (overfull_count == 0) return;
    const i32 thread = threadIdx.x;
    i32 underfull_top = underfull_count - 1, overfull_top = overfull_count - 1;
    f64 residual = probabilities[overfull_rows[overfull_top]];
    // The last underfull row may leave the residual below 1, so the steps continue at index -1.
    while (underfull_top >= -1 && overfull_top >= 0) {
        underfull_excess[thread] = load_excess(probabilities, underfull_rows, underfull_top - thread);
        overfull_excess[thread] = load_excess(probabilities, overfull_rows, overfull_top - 1 - thread);
        __syncthreads();
        if (thread == 0) {
            i32 pop_count = 0;
#pragma unroll 16
            for (i32 step = 0; step < ALIAS_THREADS; ++step) {
                const f64 deficit = underfull_excess[pop_count];
                const f64 surplus = overfull_excess[step - pop_count];
                // `residual >= 1.0` as an integer comparison, which has a lower latency.
                const bool is_overfull = (i32)(__double_as_longlong(residual) >> 32) >= 0x3ff00000;
                residuals[step] = residual;
                underfull_pops[step] = pop_count;
                residual += is_overfull ? deficit : surplus;
                pop_count += is_overfull;
            }
            underfull_pops[ALIAS_THREADS] = pop_count;
        }
        __syncthreads();
        const bool is_overfull = residuals[thread] >= 1.0;
        const i32 overfull = overfull_top - (thread - underfull_pops[thread]);
        const i32 popped = is_overfull ? underfull_top - underfull_pops[thread] : overfull;
        const i32 paired = is_overfull ? overfull : overfull - 1;
        if (popped >= 0 && paired >= 0) {
            const i32 row = (is_overfull ? underfull_rows : overfull_rows)[popped];
            const f64 probability = is_overfull ? probabilities[row] : residuals[thread];
            alias_threshold[row] = max(1, (i32)(probability * 0x7fffffff));
            alias[row] = overfull_rows[paired];
        }
        underfull_top -= underfull_pops[ALIAS_THREADS];
        overfull_top -= ALIAS_THREADS - underfull_pops[ALIAS_THREADS];
    }
}

// `blocks_per_tree` blocks per tree: counts the bootstrap samples in `counts`, of shape (n_trees,
// row_length).
extern "C" __global__ void count_bootstrap_samples(Sampler sampler, i64 first_tree,
                                                   i32 blocks_per_tree, i64 row_length,
                                                   i32* counts) {
    const i32 tree = blockIdx.x / blocks_per_tree;
    const u64 rng_key = mix(derive_tree_key(sampler.seed, first_tree + tree), ROW_SAMPLING);
    const i64 step = (i64)blocks_per_tree * blockDim.x;
    for (i64 sample_index = global_thread_index() - tree * step;
         sample_index < sampler.sample_count; sample_index += step) {
        const u64 random = mix(rng_key, sample_index);
        i32 row = uniform_int(random, sampler.n_rows);
        if (sampler.alias_threshold &&
            (i32)(mix(random, 0) & 0x7fffffff) >= sampler.alias_threshold[row]) {
            row = sampler.alias[row];
        }
        atomicAdd(counts + tree * row_length +
                      (sampler.nonzero_weight_rows ? sampler.nonzero_weight_rows[row] : row),
                  1);
    }
}

// Mirrors backends/unit_sampler.py.
struct UnitSampler {
    u64 seed;
    i32 unit_count;
    i32 sample_count;
    i32 is_resampled;
    i32 stratum_count;
    const i32* unit_start;
    const i32* sample_start;
    const u8* has_replacement;
    const i32* row_unit;
};

__device__ __forceinline__ i32 sample_unit(const UnitSampler& sampler, u64 rng_key, i32 index) {
    if (sampler.is_resampled) {
        const i32 stratified_count = sampler.sample_start[sampler.stratum_count];
        index = uniform_int(mix(mix(rng_key, 0), index), stratified_count);
    }
    const i32 stratum = find_last_at_most(sampler.sample_start, sampler.stratum_count, index);
    const i32 first_unit = sampler.unit_start[stratum];
    const i32 size = sampler.unit_start[stratum + 1] - first_unit;
    const u64 stratum_key = mix(rng_key, stratum + 1);
    const i32 position = index - sampler.sample_start[stratum];
    return first_unit + (sampler.has_replacement[stratum]
                             ? uniform_int(mix(stratum_key, position), size)
                             : permute_index(stratum_key, position, size));
}

// `blocks_per_tree` blocks per tree: counts the samples in `unit_counts`, of shape (n_trees,
// unit_count + 1).
extern "C" __global__ void count_unit_samples(UnitSampler sampler, i64 first_tree,
                                              i32 blocks_per_tree, i32* unit_counts) {
    const i64 tree = blockIdx.x / blocks_per_tree;
    const u64 rng_key = mix(derive_tree_key(sampler.seed, first_tree + tree), ROW_SAMPLING);
    i32* tree_counts = unit_counts + tree * ((i64)sampler.unit_count + 1);
    const i64 step = (i64)blocks_per_tree * blockDim.x;
    for (i64 sample_index = global_thread_index() - tree * step;
         sample_index < sampler.sample_count; sample_index += step) {
        atomicAdd(tree_counts + sample_unit(sampler, rng_key, (i32)sample_index), 1);
    }
}

// One thread per (tree, row): copies the count of the row's unit.
extern "C" __global__ void gather_row_counts(UnitSampler sampler, const i32* unit_counts,
                                             i64 n_elements, i64 n_rows, i32* counts) {
    const i64 index = global_thread_index();
    if (index >= n_elements) return;
    const i64 tree = index / n_rows, unit = sampler.row_unit[index - tree * n_rows];
    counts[index] = unit_counts[tree * ((i64)sampler.unit_count + 1) + unit];
}

// Stream compaction, one thread per (tree, row): writes the rows with a nonzero count.
// `inclusive_prefix_sum` is the scan of `counts > 0`.
extern "C" __global__ void compact_sampled_rows(const i32* counts, const i32* inclusive_prefix_sum,
                                                i32 n_elements, i32 n_rows, u64* row_samples) {
    const i64 index = global_thread_index();
    if (index >= n_elements || counts[index] == 0) return;
    row_samples[inclusive_prefix_sum[index] - 1] = (u64)counts[index] << 32 | (u32)index % n_rows;
}

// One thread per (tree, row), without a bootstrap: each tree takes the `n_rows` rows from
// `first_row` + tree * `row_step`.
extern "C" __global__ void list_all_rows(const i32* counts, i32 n_elements, i32 n_rows,
                                         i32 first_row, i32 row_step, u64* row_samples) {
    if (global_thread_index() >= n_elements) return;
    const i32 tree = (i32)global_thread_index() / n_rows, row = (i32)global_thread_index() % n_rows;
    row_samples[global_thread_index()] =
        (u64)(counts ? counts[row] : 1) << 32 | (u32)(first_row + tree * row_step + row);
}

constexpr i32 HASH_THREADS = 256;

// Returns the bits of NumPy's cast to float32, which overflows to infinity.
__device__ __forceinline__ i32 cast_to_float32_bits(f64 value) {
    const i32 bits = (i32)round_to_float32_bits(__double_as_longlong(value));
    const bool overflows = fabs(value) >= 3.4028235677973366e38;  // 2**128 - 2**103
    return overflows ? (bits & ~MISSING_32) | INFINITY_32 : bits;
}

// One block: mirrors `_hash_values` in backends/fingerprint.py. `address` points to a matrix of
// float64, float32 or int32 values, whose strides are in elements.
extern "C" __global__ void hash_values(u64 address, i32 item_bytes, i32 is_integer, i64 row_stride,
                                       i64 column_stride, i64 column_count, i64 count,
                                       i64* checksum) {
    constexpr u64 MULTIPLIER = 0x2545f4914f6cdd1d;
    __shared__ u64 thread_sums[HASH_THREADS];
    u64 sum = 0;
    for (i64 index = threadIdx.x; index < count; index += HASH_THREADS) {
        const i64 offset = index / column_count * row_stride + index % column_count * column_stride;
        i32 bits = item_bytes == 8 ? cast_to_float32_bits(((const f64*)address)[offset])
                                   : ((const i32*)address)[offset];
        if (is_integer) bits = cast_to_float32_bits((f64)bits);
        if ((bits & INFINITY_32) == 0) continue;  // zero or subnormal
        if ((bits & MISSING_32) > INFINITY_32) bits = MISSING_32;  // any NaN
        u64 hash = ((u64)index << 32 ^ (u32)bits) * MULTIPLIER;
        hash = (hash ^ (u64)((i64)hash >> 32)) * MULTIPLIER;
        sum += hash ^ (u64)((i64)hash >> 29);
    }
    thread_sums[threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.x != 0) return;
    for (i32 thread = 1; thread < HASH_THREADS; ++thread) sum += thread_sums[thread];
    *checksum = (i64)sum;
}
