"""The private interfaces of scikit-learn that gpuforest uses. No other module accesses one.

tests/runtime/test_sklearn_hooks.py names the interface that a new release removes. The modules
`sklearn.tree` and `sklearn.ensemble` are imported on first use, as only conversions need them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from sklearn.utils._param_validation import (
    Interval,
    RealNotInt,
    StrOptions,
    validate_parameter_constraints,
)
from sklearn.utils._set_output import _wrap_method_output
from sklearn.utils.validation import _check_feature_names_in as check_feature_names_in

__all__ = [
    "Interval",
    "RealNotInt",
    "StrOptions",
    "check_feature_names_in",
    "validate_parameter_constraints",
]

# From scikit-learn 1.10, nodes have a split type and trees record their categorical columns.
_NO_SPLIT, _NUMERIC_SPLIT, _BITSET_SPLIT, _HASH_SPLIT = range(-1, 3)
_NUMERIC_COLUMN = -1
BITSET_SIZE = 256
_CATEGORICAL_ATTRIBUTES = (
    "is_categorical_",
    "_categorical_encoder",
    "_preprocessor",
    "_categorical_counts",
)
# The private attributes that an isolation forest scores with.
ISOLATION_ATTRIBUTES = (
    "_decision_path_lengths",
    "_average_path_length_per_tree",
    "_max_samples",
    "_max_features",
)
# The node fields that have the names of the corresponding `tree_` arrays.
_NODE_FIELDS = (
    "feature",
    "threshold",
    "missing_go_to_left",
    "impurity",
    "n_node_samples",
    "weighted_n_node_samples",
)


def get_output_config(estimator: Any) -> dict[str, Any] | None:
    """Return the setting that `set_output` stored on `estimator`, if any."""
    return getattr(estimator, "_sklearn_output_config", None)


def set_output_config(estimator: Any, config: dict[str, Any] | None) -> None:
    """Replace the setting of `set_output`, unless `config` is None."""
    if config is not None:
        estimator._sklearn_output_config = config


def wrap_output(transform: Callable[..., Any]) -> Callable[..., Any]:
    """Make a `transform` method follow `set_output`, as scikit-learn does at class creation."""
    return _wrap_method_output(transform, "transform")


def validate_parameters(estimator: Any) -> None:
    """Run the check of a scikit-learn estimator's parameters that starts its `fit`."""
    estimator._validate_params()


def get_response_methods(scorer: Any) -> list[str]:
    """Return the names of the estimator methods that `scorer` can take its input from."""
    return np.atleast_1d(getattr(scorer, "_response_method", "predict")).tolist()


def get_score_function(scorer: Any) -> Callable[..., float]:
    """Return the metric that a result of `make_scorer` wraps, and any other callable unchanged."""
    return getattr(scorer, "_score_func", scorer)


def _supports_categories() -> bool:
    from sklearn.tree._tree import NODE_DTYPE

    return "split_kind" in NODE_DTYPE.names


def get_numeric_fit_attributes() -> dict[str, Any]:
    """Return the attributes that scikit-learn's `predict` reads, as a numeric fit sets them."""
    return dict.fromkeys(_CATEGORICAL_ATTRIBUTES if _supports_categories() else ())


def get_categorical_fit_attributes(
    code_counts: np.ndarray, transformer: Any = None, categories: list[np.ndarray] | None = None
) -> dict[str, Any]:
    """Return the attributes of a fit with categories. A forest's trees have no `transformer`.

    `code_counts` is -1 for a numeric column. `transformer` is a fitted `ColumnTransformer` with the
    steps "categorical" and "numerical".
    """
    from sklearn.preprocessing import OrdinalEncoder

    encoder = None
    if categories is not None:
        encoder = OrdinalEncoder()
        encoder.categories_ = categories
    values = (code_counts >= 0, encoder, transformer, code_counts)
    return dict(zip(_CATEGORICAL_ATTRIBUTES, values, strict=True))


def get_categories(estimator: Any) -> dict[int, np.ndarray]:
    """Return the value of each code, by categorical column of a fitted tree or forest."""
    if getattr(estimator, "is_categorical_", None) is None:
        return {}
    columns, counts = (
        np.flatnonzero(estimator.is_categorical_).tolist(),
        estimator._categorical_counts,
    )
    if estimator._categorical_encoder is None:  # a tree of a forest takes the codes themselves
        return {column: np.arange(counts[column]) for column in columns}
    pairs = zip(columns, estimator._categorical_encoder.categories_, strict=True)
    return {column: values[: counts[column]] for column, values in pairs}  # without the final NaN


def get_left_codes(tree: Any, nodes: np.ndarray, column: int, category_count: int) -> np.ndarray:
    """Return whether `nodes`, which split `column`, send each category and then a new one left."""
    records = tree.__getstate__()["nodes"][nodes]
    codes = np.arange(category_count + 1, dtype=np.uint32)
    words = records["left_cat_bitset"]
    if (records["split_kind"] == _HASH_SPLIT).any():
        bits = words[:, :1] ^ codes  # the lowbias32 hash of the node's seed and the code
        bits = (bits ^ bits >> 16) * np.uint32(0x7FEB352D)
        bits = (bits ^ bits >> 15) * np.uint32(0x846CA68B)
        bits ^= bits >> 16
    else:
        bits = words[:, codes % BITSET_SIZE // 32] >> codes % 32
    goes_left = (bits & 1).astype(bool)
    if tree._n_categories[column] <= category_count:  # only `build_tree` gives new ones a code
        goes_left[:, category_count] = records["missing_go_to_left"]
    return goes_left


def get_criterion_names() -> set[str]:
    """Return the strings that scikit-learn's trees accept as `criterion`."""
    from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

    return {
        name
        for cls in (DecisionTreeClassifier, DecisionTreeRegressor)
        for constraint in cls._parameter_constraints["criterion"]
        for name in getattr(constraint, "options", ())
    }


def build_tree(
    view: Any,
    values: np.ndarray,
    code_counts: np.ndarray | None = None,
    left_codes: np.ndarray | None = None,
) -> Any:
    """Return a scikit-learn `Tree`.

    `view` has the attributes of a `tree_`, and `values` has shape (nodes, outputs, classes). With
    categories, `code_counts` is -1 for a numeric column, and `left_codes` is bool of shape (splits,
    BITSET_SIZE).
    """
    from sklearn.tree._tree import NODE_DTYPE, Tree

    nodes = np.zeros(view.node_count, NODE_DTYPE)
    nodes["left_child"], nodes["right_child"] = view.children_left, view.children_right
    for name in _NODE_FIELDS:
        nodes[name] = getattr(view, name)
    arguments = [view.n_features, view.n_classes, view.n_outputs]
    if _supports_categories():
        nodes["split_kind"] = np.where(view.children_left < 0, _NO_SPLIT, _NUMERIC_SPLIT)
        arguments.append(np.full(view.n_features, _NUMERIC_COLUMN, np.intp))
    if code_counts is not None and left_codes is not None:
        splits, arguments[-1] = np.flatnonzero(view.children_left >= 0), code_counts
        nodes["split_kind"][splits[code_counts[view.feature[splits]] >= 0]] = _BITSET_SPLIT
        nodes["left_cat_bitset"][splits] = np.packbits(left_codes, 1, "little").view("<u4")
    tree = Tree(*arguments)
    sizes = {"max_depth": view.max_depth, "node_count": view.node_count}
    tree.__setstate__(sizes | {"nodes": nodes, "values": values})
    return tree


def set_temperature_scaling(calibrated: Any, classifier: Any, exponent: float) -> None:
    """Make a `CalibratedClassifierCV` raise `classifier`'s probabilities to `exponent`."""
    from sklearn.calibration import _CalibratedClassifier, _TemperatureScaling

    scaling = _TemperatureScaling()
    scaling.beta_ = exponent
    calibrated.calibrated_classifiers_ = [
        _CalibratedClassifier(
            classifier, [scaling], classes=classifier.classes_, method="temperature"
        )
    ]


def set_feature_count_out(embedding: Any, feature_count: int) -> None:
    """Set the number of output columns of a scikit-learn `RandomTreesEmbedding`."""
    embedding._n_features_out = feature_count


def approximate_average_path_length(sample_count: int) -> float:
    """Return scikit-learn's approximation of c(`sample_count`)."""
    from sklearn.ensemble._iforest import _average_path_length

    return float(_average_path_length([sample_count])[0])


def get_isolation_sizes(forest: Any) -> tuple[int, int]:
    """Return the samples and the features per tree of a scikit-learn `IsolationForest`."""
    return int(forest._max_samples), int(forest._max_features)


def get_isolation_path_lengths(forest: Any, tree_index: int) -> np.ndarray:
    """Return h(x) for a sample that ends at each node of one tree, float64 (nodes,)."""
    depths = forest._decision_path_lengths[tree_index]  # 1 at the root
    return depths + forest._average_path_length_per_tree[tree_index] - 1.0


def set_isolation_path_lengths(forest: Any, path_lengths: Sequence[np.ndarray]) -> None:
    """Make a scikit-learn `IsolationForest` score with `path_lengths`, one array per tree.

    `estimators_`, `max_samples_` and `n_features_in_` must be set. The trees must use the column
    indices of X.
    """
    depths = tuple(estimator.tree_.compute_node_depths() for estimator in forest.estimators_)
    forest._decision_path_lengths = depths
    forest._average_path_length_per_tree = tuple(
        lengths - (depth - 1) for lengths, depth in zip(path_lengths, depths, strict=True)
    )
    forest._max_samples, forest._max_features = forest.max_samples_, forest.n_features_in_
