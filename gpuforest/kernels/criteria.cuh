// The split criteria, one struct each. A higher score is better.
// The counterpart of backends/cpu/criteria.py. Compiled for one CRITERION, an ID of
// model/criteria.py.
#include "logarithm.cuh"
#include "params.cuh"
#include "reduce.cuh"

constexpr i32 NO_TARGET = 0, GINI = 1, ENTROPY = 2, GAIN_RATIO = 3, SQUARED_ERROR = 4, POISSON = 5;
constexpr i32 DEVIANCE_BITS = 10;  // headroom for the logarithm in a term of the Poisson deviance
constexpr f64 NO_SCORE = -ALL_PRESENT_LEFT;

enum class Task { UNSUPERVISED, CLASSIFICATION, REGRESSION };

// The statistics of the rows in one child of a split.
struct ChildStats {
    u32 rows;
    u32 weight;
    f64 proxy_score;  // the sum of the class terms or regression terms of all outputs
    // The weight of class 1, or the first output's weighted sum. For monotonic constraints.
    i64 weighted_target_sum;
};

// Returns weight * log2(weight) in units of 2 ** -ENTROPY_BITS.
__device__ __forceinline__ i64 evaluate_entropy_series(u32 weight) {
    if (weight <= 1) return 0;
    return __double2ll_rn((f64)weight * portable_log2((f64)weight) * power_of_two(ENTROPY_BITS));
}

// Most GPUs run float64 at 1/32 to 1/64 of the float32 rate, so small weights take a lookup table.
__device__ __forceinline__ i64 compute_entropy_term(const FitInputs& fit, u32 weight) {
    return weight < fit.n_entropy_terms ? __ldg(fit.entropy_terms + weight)
                                        : evaluate_entropy_series(weight);
}

// The primary template is undefined, so an ID without a specialization fails to compile, as does
// a specialization that lacks a member that its task requires.
//
// Every criterion defines TASK, USES_GAIN_RATIO and:
// - compute_split_score: symmetric in the children, so that mirrored splits tie exactly.
// - compute_unsplit_score: the node's score without a split.
// - compute_impurity_decrease: converts a gain per unit of weight to the unit of the impurity.
// A classification criterion adds:
// - compute_class_term: one class's term of `proxy_score`.
// - compute_class_impurity: one class's term of a leaf's impurity.
// A regression criterion adds:
// - IS_SHIFT_INVARIANT: whether a node may subtract its minimum from the targets.
// - compute_regression_term: one output's term of `proxy_score`.
// - compute_loss_exponent: an e for which, with unit = 2 ** e, every scaled loss is in [-1, 1].
// - compute_scaled_loss: one row's loss in a leaf.
// - to_impurity: converts the mean scaled loss to the leaf's impurity.
template <i32 ID> struct CriterionById;

// Accepts the first valid random split, as in an isolation forest.
template <> struct CriterionById<NO_TARGET> {
    static constexpr Task TASK = Task::UNSUPERVISED;
    static constexpr bool USES_GAIN_RATIO = false;

    static __device__ __forceinline__ f64 compute_split_score(const FitInputs&, ChildStats,
                                                              ChildStats) {
        return 0.0;
    }
    static __device__ __forceinline__ f64 compute_unsplit_score(const FitInputs&, ChildStats) {
        return 0.0;
    }
    static __device__ __forceinline__ f64 compute_impurity_decrease(f64, f64) { return 0.0; }
};

// The scores of the criteria whose terms are squares: each child's `proxy_score` over its weight.
struct SquaresScores {
    static __device__ __forceinline__ f64 compute_split_score(const FitInputs&, ChildStats left,
                                                              ChildStats right) {
        const f64 left_weight = left.weight, right_weight = right.weight;
        return (left.proxy_score * right_weight + right.proxy_score * left_weight) /
               (left_weight * right_weight);
    }
    static __device__ __forceinline__ f64 compute_unsplit_score(const FitInputs&, ChildStats node) {
        return node.proxy_score / (f64)node.weight;
    }
};

template <> struct CriterionById<GINI> : SquaresScores {
    static constexpr Task TASK = Task::CLASSIFICATION;
    static constexpr bool USES_GAIN_RATIO = false;

    static __device__ __forceinline__ i64 compute_class_term(const FitInputs&, u32 weight) {
        return (i64)((u64)weight * weight);
    }
    static __device__ __forceinline__ f64 compute_class_impurity(f64 proportion) {
        return proportion * (1.0 - proportion);
    }
    static __device__ __forceinline__ f64 compute_impurity_decrease(f64 gain, f64) { return gain; }
};

template <> struct CriterionById<ENTROPY> {
    static constexpr Task TASK = Task::CLASSIFICATION;
    static constexpr bool USES_GAIN_RATIO = false;

    static __device__ __forceinline__ i64 compute_class_term(const FitInputs& fit, u32 weight) {
        return compute_entropy_term(fit, weight);
    }
    static __device__ __forceinline__ f64 compute_class_impurity(f64 proportion) {
        return proportion * -portable_log2(proportion);
    }
    static __device__ __forceinline__ f64 compute_split_score(const FitInputs& fit, ChildStats left,
                                                              ChildStats right) {
        const i64 child_terms =
            compute_entropy_term(fit, left.weight) + compute_entropy_term(fit, right.weight);
        return (left.proxy_score + right.proxy_score) - (f64)fit.n_outputs * (f64)child_terms;
    }
    static __device__ __forceinline__ f64 compute_unsplit_score(const FitInputs& fit,
                                                                ChildStats node) {
        return node.proxy_score - (f64)fit.n_outputs * (f64)compute_entropy_term(fit, node.weight);
    }
    static __device__ __forceinline__ f64 compute_impurity_decrease(f64 gain, f64) {
        return gain * power_of_two(-ENTROPY_BITS);
    }
};

// Entropy selects each feature's threshold. Among the features with at least the mean gain, the
// highest `compute_gain_ratio` wins.
template <> struct CriterionById<GAIN_RATIO> : CriterionById<ENTROPY> {
    static constexpr bool USES_GAIN_RATIO = true;
};

template <> struct CriterionById<SQUARED_ERROR> : SquaresScores {
    static constexpr Task TASK = Task::REGRESSION;
    static constexpr bool USES_GAIN_RATIO = false;
    static constexpr bool IS_SHIFT_INVARIANT = true;

    static __device__ __forceinline__ f64 compute_regression_term(i64 sum, u32) {
        return (f64)sum * (f64)sum;
    }
    static __device__ __forceinline__ f64 compute_impurity_decrease(f64 gain, f64 target_unit) {
        return gain * target_unit * target_unit;
    }
    static __device__ __forceinline__ i32 compute_loss_exponent(f64 min_target, f64 max_target) {
        return exponent_above(max_target - min_target);
    }
    static __device__ __forceinline__ f64 compute_scaled_loss(f64 target, f64 mean,
                                                              f64 inverse_unit) {
        const f64 error = (target - mean) * inverse_unit;
        return error * error;
    }
    static __device__ __forceinline__ f64 to_impurity(f64 mean_loss, f64 unit) {
        return mean_loss * unit * unit;
    }
};

template <> struct CriterionById<POISSON> {
    static constexpr Task TASK = Task::REGRESSION;
    static constexpr bool USES_GAIN_RATIO = false;
    static constexpr bool IS_SHIFT_INVARIANT = false;

    static __device__ __forceinline__ f64 compute_regression_term(i64 sum, u32 weight) {
        if (sum <= 0 || weight == 0) return -from_ordered(INFINITY_64);
        return (f64)sum * portable_log2((f64)sum / (f64)weight);
    }
    static __device__ __forceinline__ f64 compute_split_score(const FitInputs&, ChildStats left,
                                                              ChildStats right) {
        return left.proxy_score + right.proxy_score;
    }
    static __device__ __forceinline__ f64 compute_unsplit_score(const FitInputs&, ChildStats node) {
        return node.proxy_score;
    }
    static __device__ __forceinline__ f64 compute_impurity_decrease(f64 gain, f64 target_unit) {
        return gain * target_unit * LN_2;
    }
    static __device__ __forceinline__ i32 compute_loss_exponent(f64, f64 max_target) {
        return exponent_above(max_target) + DEVIANCE_BITS;
    }
    static __device__ __forceinline__ f64 compute_scaled_loss(f64 target, f64 mean,
                                                              f64 inverse_unit) {
        const f64 ratio = target / mean;
        const bool is_normal = power_of_two(-900) < ratio && ratio < power_of_two(900);
        return is_normal ? target * inverse_unit * portable_log2(ratio) : 0.0;
    }
    static __device__ __forceinline__ f64 to_impurity(f64 mean_loss, f64 unit) {
        return mean_loss * unit * LN_2;
    }
};

using Criterion = CriterionById<CRITERION>;
constexpr bool IS_CLASSIFICATION = Criterion::TASK == Task::CLASSIFICATION;
constexpr bool IS_REGRESSION = Criterion::TASK == Task::REGRESSION;
constexpr bool IS_SUPERVISED = Criterion::TASK != Task::UNSUPERVISED;

// These three let code that is shared between tasks name the members that only one task defines.
template <class C = Criterion>
__device__ __forceinline__ i64 compute_class_term(const FitInputs& fit, u32 weight) {
    if constexpr (C::TASK == Task::CLASSIFICATION)
        return C::compute_class_term(fit, weight);
    else
        return 0;
}

template <class C = Criterion>
__device__ __forceinline__ f64 compute_regression_term(i64 sum, u32 weight) {
    if constexpr (C::TASK == Task::REGRESSION)
        return C::compute_regression_term(sum, weight);
    else
        return 0.0;
}

template <class C = Criterion> __device__ __forceinline__ constexpr bool shifts_targets() {
    if constexpr (C::TASK == Task::REGRESSION)
        return C::IS_SHIFT_INVARIANT;
    else
        return false;
}

// Returns the information gain in units of 2 ** -32 bits, so that the mean over features is exact.
__device__ __forceinline__ i64 quantize_gain(f64 gain, u32 weight, i32 n_outputs) {
    return __double2ll_rn(gain / ((f64)weight * (f64)n_outputs) * power_of_two(32 - ENTROPY_BITS));
}

__device__ __forceinline__ f64 compute_gain_ratio(const FitInputs& fit, f64 gain, u32 left_weight,
                                                  u32 weight) {
    const i64 child_terms =
        compute_entropy_term(fit, left_weight) + compute_entropy_term(fit, weight - left_weight);
    return gain / (f64)(compute_entropy_term(fit, weight) - child_terms);
}
