// The inputs of a fit. Mirrors backends/params.py, which documents the bit budget.
#include "types.cuh"

constexpr i32 NODE_WEIGHT_BITS = 30, HIGH_PRECISION_WEIGHT_BITS = 61, TARGET_BITS = 31,
              ENTROPY_BITS = 26;
constexpr i32 EXACT_ROWS = 32, MIN_BINS = 64, MAX_BINS = 1024, ROWS_PER_COUNTER = 2;
constexpr u8 MISSING_LEFT = 1, LARGER_LEFT = 2;
constexpr f64 ALL_PRESENT_LEFT = 1.7976931348623157e308;

// A row in one tree's sample, with its bootstrap count.
struct __align__(8) RowSample {
    i32 row;
    u32 count;
};

struct FitInputs {
    u64 seed;
    i32 n_rows;
    i32 n_features;
    i32 features_per_tree;
    i32 max_features;
    i32 n_outputs;
    i32 value_count;
    i32 bin_multiplier;
    u8 random_thresholds;
    u8 random_missing;
    u8 real_weights;
    u8 monotonic;
    u8 sparse_leaves;
    i32 total_categories;
    i32 n_weight_groups;
    i32 max_depth;
    i32 min_rows_split;
    i32 min_rows_leaf;
    f64 min_weight_fraction;
    f64 min_decrease;

    const i32* labels;
    const f64* regression_targets;
    const i32* class_start;
    const i32* weight_group;
    const i8* directions;
    const i32* category_start;
    const i32* repeated_features;

    i64 first_tree;
    const f64* root_weight;
    const f64* weights;
    const u16* category_rank;

    const i64* entropy_terms;  // the lookup table of criteria.cuh
    u32 n_entropy_terms;

    __device__ __forceinline__ i32 label(i32 row, i32 output) const {
        return labels[(i64)row * n_outputs + output];
    }
    __device__ __forceinline__ f64 regression_target(i32 row, i32 output) const {
        return regression_targets[(i64)row * n_outputs + output];
    }
    __device__ __forceinline__ f64 compute_real_weight(RowSample row_sample, i32 tree) const {
        return (f64)row_sample.count *
               weights[(i64)tree * n_weight_groups + weight_group[row_sample.row]];
    }
    __device__ __forceinline__ i32 direction(i32 feature) const {
        return monotonic ? directions[feature] : 0;
    }
};

// A split is stored at the position where its right child starts, which no other split shares.
struct __align__(16) Split {
    f64 threshold;
    i32 feature;
    i32 start;
    i32 end;
    i32 left_turns;
    i32 flags;
};

// A batch of trees during growth, indexed by position. Each node owns a range of positions.
struct Batch {
    RowSample* even_samples;  // for even depths; a split moves its rows to the other buffer
    RowSample* odd_samples;
    u8* starts_leaf;  // 0, or 1 + the index of the buffer with the leaf's samples
    Split* splits;

    __device__ __forceinline__ RowSample* row_samples(i32 depth) const {
        return depth & 1 ? odd_samples : even_samples;
    }
};
