"""The public estimators, and the functions that take or return one.

`base.BaseTreeEstimator` runs a fit and holds the `FittedState`. `supervised` adds the two tasks,
`tree` and `ensemble` the two structures, and each public class combines them with its defaults.
"""
