// The constraints that a split must satisfy: leaf size, leaf weight, monotonicity and impurity
// decrease.
#include "statistics.cuh"

// The constraints for one node and one feature.
struct SplitConstraints {
    u32 min_rows;
    u32 min_weight;
    i32 direction;
    f64 origin;
    f64 target_scale;
    f64 lower;
    f64 upper;
};

__device__ __forceinline__ u32 compute_min_leaf_weight(const FitInputs& fit, i32 tree,
                                                       f64 weight_scale) {
    if (fit.min_weight_fraction == 0.0) return 0;
    const f64 min_weight = fit.min_weight_fraction * fit.root_weight[tree] * weight_scale;
    return (u32)-floor(-Min()(min_weight, 2147483648.0));
}

// Returns the split's score, or at most NO_SCORE if it violates a constraint. On a monotonic
// feature, sets `midpoint` to the mean of the children's values.
__device__ __forceinline__ f64 evaluate_split(const FitInputs& fit, const ChildStats& left,
                                              const ChildStats& right,
                                              const SplitConstraints& constraints, f64& midpoint) {
    if (min(left.rows, right.rows) < constraints.min_rows) return NO_SCORE;
    if (min(left.weight, right.weight) < constraints.min_weight) return NO_SCORE;
    if (constraints.direction != 0) {
        const f64 unit = 1.0 / constraints.target_scale;
        const f64 left_value =
            constraints.origin + (f64)left.weighted_target_sum / (f64)left.weight * unit;
        const f64 right_value =
            constraints.origin + (f64)right.weighted_target_sum / (f64)right.weight * unit;
        const f64 low = constraints.direction > 0 ? left_value : right_value;
        const f64 high = constraints.direction > 0 ? right_value : left_value;
        if (!(constraints.lower <= low && low <= high && high <= constraints.upper))
            return NO_SCORE;
        midpoint = (left_value + right_value) * 0.5;
    }
    return Criterion::compute_split_score(fit, left, right);
}

__device__ __forceinline__ bool needs_gain(const FitInputs& fit) {
    return Criterion::USES_GAIN_RATIO || (IS_SUPERVISED && fit.min_decrease > 0.0);
}

// Returns whether a gain in score reaches min_impurity_decrease.
__device__ __forceinline__ bool satisfies_min_decrease(const FitInputs& fit, i32 tree, f64 gain,
                                                       Scales scales) {
    if (!IS_SUPERVISED || fit.min_decrease <= 0.0) return true;
    const f64 target_unit = 1.0 / scales.target;
    const f64 weight_unit = 1.0 / (scales.weight * fit.root_weight[tree] * (f64)fit.n_outputs);
    const f64 decrease = Criterion::compute_impurity_decrease(gain * weight_unit, target_unit);
    return !(decrease * (1.0 + power_of_two(-48)) < fit.min_decrease);
}
