// Large nodes: several blocks per node, one tile of rows per block. The kernels run in the order of
// their definitions.
#include "nodes.cuh"
#include "sparse_columns.cuh"

constexpr i32 TILE_THREADS = 256;
constexpr i32 FEATURES_PER_PASS = 8;  // features read per row while it is in the cache

struct LargeState {
    WeightTotals totals;
    Scales scales;
    FeatureSplit best_split;
    PartitionCursor cursor;
    i32 is_splittable;  // not yet known to be a leaf
};

// The large nodes of one level.
struct LargeNodeLevel {
    const Node* nodes;
    const NodeAllocation* allocations;
    LargeState* states;
    TargetRange* ranges;     // per node and output
    BinMapper* bin_mappers;  // per node and candidate
    i32* node_of_tile;
    u32* counters;       // zero-initialized
    CODE* cached_codes;  // per candidate and position, gathered once per level; may be null
    i32 n_positions;
    i32 tile_rows;
    // For sparse input only.
    i32* row_positions;      // per tree and row
    i32 rows_between_trees;  // in `row_positions`; 0 if no two trees share a row
    i32* visited_counts;     // per node and candidate, zero-initialized
    u32* totals;             // per node, a histogram with one counter per lane; zero-initialized

    __device__ __forceinline__ Histogram get_totals(const FitInputs& fit, i32 index) const {
        return {totals + (i64)index * count_components(fit) * WARP, WARP};
    }
    __device__ __forceinline__ i32* get_row_positions(i32 tree) const {
        return row_positions + (i64)tree * rows_between_trees;
    }
    __device__ __forceinline__ SparseNode get_sparse_node(const Batch& batch,
                                                          const Node& node) const {
        return {batch.row_samples(node.depth), get_row_positions(node.tree), node.start, node.end};
    }
    __device__ __forceinline__ Histogram histogram(const FitInputs& fit, i32 index,
                                                   i32 candidate_index, i32 n_counters) const {
        const i64 offset = (i64)allocations[index].first_counter * fit.max_features +
                           (i64)candidate_index * compute_max_counters(fit, nodes[index].n_rows());
        return {counters + offset * count_components(fit), n_counters};
    }
};

// A view of one node in a level, and of the tile that this block reads.
struct LargeNode {
    i32 index;
    Node node;
    LargeState* state;
    TargetRange* ranges;
    BinMapper* bin_mappers;
    const RowSample* row_samples;
    i32 n_rows;
    i32 first_position;

    __device__ __forceinline__ LargeNode(const FitInputs& fit, const LargeNodeLevel& level,
                                         i32 index)
        : index(index), node(level.nodes[index]), state(level.states + index),
          ranges(level.ranges + (i64)index * fit.n_outputs),
          bin_mappers(level.bin_mappers + (i64)index * fit.max_features), row_samples(nullptr),
          n_rows(0), first_position(node.start) {}

    __device__ __forceinline__ LargeNode(const FitInputs& fit, const LargeNodeLevel& level,
                                         const Batch& batch)
        : LargeNode(fit, level, level.node_of_tile[blockIdx.x]) {
        const i32 tile_offset =
            (blockIdx.x - level.allocations[index].first_tile) * level.tile_rows;
        first_position += tile_offset;
        row_samples = batch.row_samples(node.depth) + first_position;
        n_rows = min(node.n_rows() - tile_offset, level.tile_rows);
    }

    __device__ __forceinline__ Code& get_cached_code(const LargeNodeLevel& level,
                                                     i32 candidate_index, i32 row_index) const {
        return (level.cached_codes +
                (first_position + row_index))[(i64)candidate_index * level.n_positions];
    }

    // Warp-wide: visits this tile's part of a sparse candidate column.
    template <class Visit>
    __device__ __forceinline__ void visit_column(const EncodedMatrix& matrix, const Batch& batch,
                                                 const LargeNodeLevel& level, i32 feature,
                                                 Visit visit) const {
        const i32 n_tiles = (node.n_rows() - 1) / level.tile_rows + 1;
        level.get_sparse_node(batch, node)
            .visit_column(matrix, feature, blockIdx.x - level.allocations[index].first_tile,
                          n_tiles, lane_index(), WARP, visit);
    }
};

// One block per node: samples the candidate features.
extern "C" __global__ void sample_features(FitInputs fit, LargeNodeLevel level) {
    const LargeNode large(fit, level, blockIdx.x);
    const i32 n_tiles = (large.node.n_rows() - 1) / level.tile_rows + 1;
    for (i32 tile = threadIdx.x; tile < n_tiles; tile += blockDim.x) {
        level.node_of_tile[level.allocations[large.index].first_tile + tile] = large.index;
    }
    for (i32 candidate_index = threadIdx.x; candidate_index < fit.max_features;
         candidate_index += blockDim.x) {
        large.bin_mappers[candidate_index] = {
            sample_column(fit, large.node.rng_key, large.node.tree, candidate_index),
            candidate_index,
            CodeRange::empty(),
            {0.0, 0, 0},
            0,
            0,
            0};
    }
    reset_statistics(fit, large.ranges, &large.state->totals);
}

// One block per tile of sparse input: records the position of each row.
extern "C" __global__ void __launch_bounds__(TILE_THREADS)
    record_row_positions(FitInputs fit, Batch batch, LargeNodeLevel level) {
    const LargeNode tile(fit, level, batch);
    i32* const row_positions = level.get_row_positions(tile.node.tree);
    for (i32 index = threadIdx.x; index < tile.n_rows; index += blockDim.x) {
        row_positions[tile.row_samples[index].row] = tile.first_position + index;
    }
}

// One warp per candidate. `init_bins` adds the zeros if some rows were not visited.
__device__ __forceinline__ void
compute_sparse_ranges(const FitInputs& fit, const EncodedMatrix& matrix, const Batch& batch,
                      const LargeNodeLevel& level, const LargeNode& tile) {
    i32* const visited_counts = level.visited_counts + (i64)tile.index * fit.max_features;
    for (i32 candidate_index = warp_index(); candidate_index < fit.max_features;
         candidate_index += warps_per_block()) {
        BinMapper& bin_mapper = tile.bin_mappers[candidate_index];
        CodeRange range = CodeRange::empty();
        i32 n_visited = 0;
        tile.visit_column(matrix, batch, level, bin_mapper.column.feature,
                          [&](Code code, RowSample) {
                              range.add(code);
                              ++n_visited;
                          });
        n_visited = warp_reduce(n_visited, Sum());
        if (n_visited == 0) continue;
        range.merge_into(&bin_mapper.range);
        if (lane_index() == 0) atomicAdd(visited_counts + candidate_index, n_visited);
    }
}

// One block per tile: computes the ranges of the targets and of the candidate features.
extern "C" __global__ void __launch_bounds__(TILE_THREADS, sizeof(Code) == 4 && !SPARSE ? 3 : 2)
    compute_ranges(FitInputs fit, EncodedMatrix matrix, Batch batch, LargeNodeLevel level) {
    const LargeNode tile(fit, level, batch);
    update_ranges(fit, tile.node.tree, tile.row_samples, tile.n_rows, tile.ranges,
                  &tile.state->totals);
    if (SPARSE) return compute_sparse_ranges(fit, matrix, batch, level, tile);
    for (i32 first = 0; first < fit.max_features; first += FEATURES_PER_PASS) {
        const i32 n_candidates = min(fit.max_features - first, FEATURES_PER_PASS);
        Column columns[FEATURES_PER_PASS];
        CodeRange ranges[FEATURES_PER_PASS];
        u32 missing_mask = 0;  // one register instead of eight `has_missing` fields
#pragma unroll
        for (i32 candidate_index = 0; candidate_index < FEATURES_PER_PASS; ++candidate_index) {
            columns[candidate_index] =
                tile.bin_mappers[first + min(candidate_index, n_candidates - 1)].column;
            ranges[candidate_index] = CodeRange::empty();
        }
        for (i32 index = threadIdx.x; index < tile.n_rows; index += blockDim.x) {
            const i32 row = tile.row_samples[index].row;
            Code codes[FEATURES_PER_PASS];
            read_codes(fit, matrix, tile.node.tree, n_candidates, codes, [&](i32 candidate_index) {
                return ElementIndex{row, columns[candidate_index]};
            });
#pragma unroll
            for (i32 candidate_index = 0; candidate_index < FEATURES_PER_PASS; ++candidate_index) {
                if (candidate_index >= n_candidates) break;
                ranges[candidate_index].add(codes[candidate_index]);
                missing_mask |= (u32)(codes[candidate_index] == MISSING) << candidate_index;
                if (level.cached_codes)
                    tile.get_cached_code(level, first + candidate_index, index) =
                        codes[candidate_index];
            }
        }
#pragma unroll
        for (i32 candidate_index = 0; candidate_index < FEATURES_PER_PASS; ++candidate_index) {
            ranges[candidate_index].has_missing = missing_mask >> candidate_index & 1;
            if (candidate_index < n_candidates)
                ranges[candidate_index].merge_into(
                    &tile.bin_mappers[first + candidate_index].range);
        }
    }
}

// One block per tile: sums the real-valued weights.
extern "C" __global__ void __launch_bounds__(TILE_THREADS)
    sum_weights(FitInputs fit, Batch batch, LargeNodeLevel level) {
    const LargeNode tile(fit, level, batch);
    accumulate_weights(fit, tile.node.tree, tile.row_samples, tile.n_rows, tile.node.n_rows(),
                       &tile.state->totals);
}

// One block per node: computes the scales and bins. If every candidate is constant, the next
// nonconstant feature replaces candidate 0.
extern "C" __global__ void __launch_bounds__(TILE_THREADS)
    init_bins(FitInputs fit, EncodedMatrix matrix, Batch batch, LargeNodeLevel level) {
    __shared__ CodeRange fallback_range;
    __shared__ i32 fallback_visited;
    const LargeNode large(fit, level, blockIdx.x);
    const Node& node = large.node;
    Scales scales;
    const bool is_splittable =
        compute_scales(fit, node.n_rows(), large.ranges, large.state->totals, scales);
    if (threadIdx.x == 0) {
        large.state->scales = scales;
        large.state->is_splittable = is_splittable;
    }
    if (!is_splittable) return;
    bool is_nonconstant = false;
    for (i32 candidate_index = threadIdx.x; candidate_index < fit.max_features;
         candidate_index += blockDim.x) {
        BinMapper& bin_mapper = large.bin_mappers[candidate_index];
        if (SPARSE && level.visited_counts[(i64)large.index * fit.max_features + candidate_index] <
                          node.n_rows()) {
            bin_mapper.range.add(matrix.zero_code[bin_mapper.column.feature]);
        }
        bin_mapper.init(fit, matrix, node.rng_key, node.n_rows());
        is_nonconstant |= bin_mapper.n_bins > 0;
    }
    is_nonconstant = __syncthreads_or(is_nonconstant);
    const RowSample* row_samples = batch.row_samples(node.depth) + node.start;
    for (i32 candidate_index = fit.max_features;
         !is_nonconstant && candidate_index < fit.features_per_tree; ++candidate_index) {
        const Column column = sample_column(fit, node.rng_key, node.tree, candidate_index);
        if (!matrix.is_nonconstant[column.feature]) continue;
        if (threadIdx.x == 0) fallback_range = CodeRange::empty(), fallback_visited = 0;
        CodeRange range = CodeRange::empty();
        i32 n_visited = 0;
        if (SPARSE) {
            level.get_sparse_node(batch, node)
                .visit_column(matrix, column.feature, 0, 1, threadIdx.x, blockDim.x,
                              [&](Code code, RowSample) {
                                  range.add(code);
                                  ++n_visited;
                              });
        }
#pragma unroll 4
        for (i32 index = threadIdx.x; !SPARSE && index < node.n_rows(); index += blockDim.x) {
            const Code code = read_code(fit, matrix, column, node.tree, row_samples[index].row);
            range.add(code);
            if (level.cached_codes) large.get_cached_code(level, 0, index) = code;
        }
        __syncthreads();
        range.merge_into(&fallback_range);
        if (n_visited) atomicAdd(&fallback_visited, n_visited);
        __syncthreads();
        if (threadIdx.x == 0) {
            if (SPARSE && fallback_visited < node.n_rows()) {
                fallback_range.add(matrix.zero_code[column.feature]);
            }
            large.bin_mappers[0] = {column, candidate_index, fallback_range, {0.0, 0, 0}, 0, 0, 0};
            large.bin_mappers[0].init(fit, matrix, node.rng_key, node.n_rows());
        }
        is_nonconstant = __syncthreads_or(threadIdx.x == 0 && fallback_range.is_nonconstant());
    }
}

// `get_histogram(candidate_index)` is the tile's histogram in shared memory, or the node's in
// global memory.
template <class GetHistogram>
__device__ __forceinline__ void
add_tile_to_histograms(const FitInputs& fit, const EncodedMatrix& matrix,
                       const LargeNodeLevel& level, const LargeNode& tile,
                       const BinMapper* bin_mappers, i32 first, i32 n_candidates,
                       GetHistogram get_histogram) {
    const Scales scales = tile.state->scales;
    const f64 first_origin = get_first_origin(tile.ranges);
    for (i32 index = threadIdx.x; index < tile.n_rows; index += blockDim.x) {
        const RowSample row_sample = tile.row_samples[index];
        Code codes[FEATURES_PER_PASS];
        if (level.cached_codes) {
#pragma unroll
            for (i32 candidate_index = 0; candidate_index < FEATURES_PER_PASS; ++candidate_index) {
                codes[candidate_index] =
                    candidate_index < n_candidates
                        ? tile.get_cached_code(level, first + candidate_index, index)
                        : MISSING;
            }
        } else {
            read_codes(fit, matrix, tile.node.tree, n_candidates, codes, [&](i32 candidate_index) {
                return ElementIndex{row_sample.row, bin_mappers[candidate_index].column};
            });
        }
        const WeightedSample sample =
            make_weighted_sample(fit, row_sample, tile.node.tree, first_origin, scales);
#pragma unroll
        for (i32 candidate_index = 0; candidate_index < FEATURES_PER_PASS; ++candidate_index) {
            if (candidate_index >= n_candidates || bin_mappers[candidate_index].n_bins == 0)
                continue;
            add_sample(fit, get_histogram(candidate_index),
                       bin_mappers[candidate_index].counter_index(fit, codes[candidate_index]),
                       sample, tile.ranges, scales.target);
        }
    }
}

// Adds the tile's rows to the node's totals, and the visited values to the node's histograms.
__device__ __forceinline__ void
build_sparse_histograms(const FitInputs& fit, const EncodedMatrix& matrix, const Batch& batch,
                        const LargeNodeLevel& level, const LargeNode& tile) {
    const Scales scales = tile.state->scales;
    const f64 first_origin = get_first_origin(tile.ranges);
    const auto add_row = [&](Histogram histogram, i32 counter, RowSample row_sample) {
        add_sample(fit, histogram, counter,
                   make_weighted_sample(fit, row_sample, tile.node.tree, first_origin, scales),
                   tile.ranges, scales.target);
    };
    for (i32 index = threadIdx.x; index < tile.n_rows; index += blockDim.x) {
        add_row(level.get_totals(fit, tile.index), lane_index(), tile.row_samples[index]);
    }
    for (i32 candidate_index = warp_index(); candidate_index < fit.max_features;
         candidate_index += warps_per_block()) {
        const BinMapper bin_mapper = tile.bin_mappers[candidate_index];
        if (bin_mapper.n_bins == 0) continue;
        const Histogram histogram =
            level.histogram(fit, tile.index, candidate_index, bin_mapper.n_counters());
        tile.visit_column(matrix, batch, level, bin_mapper.column.feature,
                          [&](Code code, RowSample row_sample) {
                              add_row(histogram, bin_mapper.counter_index(fit, code), row_sample);
                          });
    }
}

// One block per tile: builds histograms in `shared_words` of shared memory and adds them to the
// node's.
extern "C" __global__ void __launch_bounds__(TILE_THREADS, GENERAL_VARIANT || IS_BLACKWELL ? 2 : 4)
    build_histograms(FitInputs fit, EncodedMatrix matrix, Batch batch, LargeNodeLevel level,
                     i32 shared_words) {
    specialize_params(fit);
    __shared__ BinMapper bin_mappers[FEATURES_PER_PASS];
    const LargeNode tile(fit, level, batch);
    if (!tile.state->is_splittable) return;
    if (SPARSE) return build_sparse_histograms(fit, matrix, batch, level, tile);
    u32* const shared_counters = (u32*)dynamic_shared;
    const i32 words = compute_max_counters(fit, tile.node.n_rows()) * count_components(fit);
    const bool fits_in_shared = words <= shared_words;
    const i32 features_per_pass =
        fits_in_shared ? min(shared_words / words, FEATURES_PER_PASS) : FEATURES_PER_PASS;
    for (i32 first = 0; first < fit.max_features; first += features_per_pass) {
        const i32 n_candidates = min(fit.max_features - first, features_per_pass);
        const auto get_node_histogram = [&](i32 candidate_index) {
            return level.histogram(fit, tile.index, first + candidate_index,
                                   bin_mappers[candidate_index].n_counters());
        };
        const auto get_tile_histogram = [&](i32 candidate_index) {
            return Histogram{shared_counters + candidate_index * words,
                             bin_mappers[candidate_index].n_counters()};
        };
        __syncthreads();
        if ((i32)threadIdx.x < n_candidates)
            bin_mappers[threadIdx.x] = tile.bin_mappers[first + threadIdx.x];
        for (i32 word = threadIdx.x; fits_in_shared && word < n_candidates * words;
             word += blockDim.x) {
            shared_counters[word] = 0;
        }
        __syncthreads();
        if (!fits_in_shared) {
            add_tile_to_histograms(fit, matrix, level, tile, bin_mappers, first, n_candidates,
                                   get_node_histogram);
            continue;
        }
        add_tile_to_histograms(fit, matrix, level, tile, bin_mappers, first, n_candidates,
                               get_tile_histogram);
        __syncthreads();
        for (i32 candidate_index = 0; candidate_index < n_candidates; ++candidate_index)
            merge_histogram(fit, get_tile_histogram(candidate_index),
                            get_node_histogram(candidate_index));
    }
}

// One block per node: scans the histograms for the best split.
extern "C" __global__ void __launch_bounds__(MAX_WARPS* WARP, SEARCH_BLOCKS)
    evaluate_splits(FitInputs fit, EncodedMatrix matrix, LargeNodeLevel level) {
    specialize_params(fit);
    __shared__ FeatureSplit best_of_warp[MAX_WARPS];
    const LargeNode large(fit, level, blockIdx.x);
    if (!large.state->is_splittable) return;
    const Scales scales = large.state->scales;
    if (SPARSE && needs_histogram(fit)) {
        if (warp_index() == 0) accumulate_histogram(fit, level.get_totals(fit, large.index));
        __syncthreads();
    }
    find_best_split(fit, best_of_warp, [&](i32 candidate_index, bool is_first_pass) {
        const BinMapper bin_mapper = large.bin_mappers[candidate_index];
        if (bin_mapper.n_bins == 0) return FeatureSplit::none();
        const Histogram histogram =
            level.histogram(fit, large.index, candidate_index, bin_mapper.n_counters());
        if (is_first_pass && needs_histogram(fit)) {
            accumulate_histogram(fit, histogram);
            if (SPARSE) {
                add_zero_rows(fit, bin_mapper, matrix.zero_code[bin_mapper.column.feature],
                              level.get_totals(fit, large.index), histogram);
            }
        }
        return scan_histogram(fit, bin_mapper, histogram,
                              make_constraints(fit, large.node, bin_mapper.column.feature,
                                               get_first_origin(large.ranges), scales));
    });
    if (threadIdx.x != 0) return;
    const FeatureSplit& best = best_of_warp[0];
    large.state->is_splittable =
        best.exists() && satisfies_min_decrease(fit, large.node.tree, best.gain, scales);
    large.state->best_split = best;
    large.state->cursor = PartitionCursor::empty();
}

// One block per tile.
extern "C" __global__ void __launch_bounds__(TILE_THREADS, sizeof(Code) == 4 && !SPARSE ? 4 : 2)
    partition_rows(FitInputs fit, EncodedMatrix matrix, Batch batch, LargeNodeLevel level) {
    const LargeNode tile(fit, level, batch);
    if (!tile.state->is_splittable) return;
    const FeatureSplit best_split = tile.state->best_split;
    const Code* codes =
        level.cached_codes ? &tile.get_cached_code(level, best_split.slot(fit), 0) : nullptr;
    partition_samples(fit, matrix, batch, tile.node, tile.row_samples, tile.n_rows, best_split,
                      codes, &tile.state->cursor);
}

// One thread per node.
extern "C" __global__ void enqueue_children(FitInputs fit, EncodedMatrix matrix, Batch batch,
                                            LargeNodeLevel level, Queues queues, i32 n_nodes) {
    if (global_thread_index() >= n_nodes) return;
    const LargeNode large(fit, level, (i32)global_thread_index());
    if (large.state->is_splittable) {
        finalize_split(fit, matrix, batch, queues, large.node, large.state->best_split,
                       large.state->cursor);
    } else {
        make_leaf(batch, large.node, large.node.depth);
    }
}
