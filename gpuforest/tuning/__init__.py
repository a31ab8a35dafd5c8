"""The fit of a tuned forest: the out-of-bag search, the blend and the calibration.

The device only grows and traverses trees. Every decision is computed on the host from their
results, without BLAS or libm, so it is the same for every backend and thread count.
"""
