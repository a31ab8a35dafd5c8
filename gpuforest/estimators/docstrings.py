"""Text that several numpydoc docstrings share. A docstring includes an entry as `$name`."""

import re
import textwrap

FRAGMENTS = {
    "X": """\
X : {array-like, dataframe, sparse matrix, device array} of shape (n_samples, n_features)
    The input samples. They may contain missing values. A list of dicts, a dict of columns and one
    dict of scalars are matched by feature name.""",
    "background": """\
background : {array-like, dataframe, sparse matrix, device array}, default=None
    Samples with the columns of X, all of which supply the values of absent features
    (interventional SHAP). None weights each split's children by their training weight
    (path-dependent SHAP).""",
    "y": """\
y : array-like of shape (n_samples,) or (n_samples, n_outputs)
    The class labels or the regression targets.""",
    "ignored_y": """\
y : ignored
    Present for consistency with the scikit-learn API.""",
    "sample_weight": """\
sample_weight : array-like of shape (n_samples,), default=None
    Non-negative sample weights. None weights all samples equally.""",
    "groups": """\
groups : array-like of shape (n_samples,), default=None
    Group labels, such as patient IDs. Each tree then samples whole groups with equal
    probabilities, so a sample is out of bag only together with its group.""",
    "check_input": """\
check_input : bool, default=True
    If False, the columns of X are matched by position and their names are ignored. The other
    checks always run, because the compiled loops depend on them.""",
    "self": """\
self : object
    The fitted estimator.""",
    "device_output": "A CuPy array if X is a device array.",
    "probabilities": """\
probabilities : ndarray of shape (n_samples, n_classes), or a list of them for several outputs
    The columns are in the order of `classes_`. CuPy arrays if X is a device array.""",
    "fitted_attributes": """\
n_features_in_ : int
    The number of features seen in `fit`.
feature_names_in_ : ndarray of shape (n_features,)
    The feature names seen in `fit`. Defined only if X had string column names.
n_outputs_ : int
    The number of outputs.
column_types_ : dict
    'numeric', 'categorical', 'datetime' or 'duration', by column name or index.
is_categorical_ : ndarray of shape (n_features,), dtype=bool, or None
    The mask of the categorical features, or None if there are none.
categories_ : dict
    The fitted categories of each categorical feature, by column name or index.
device_ : str
    'cpu' or 'cuda:N': the device of the latest call, or before the first call on this device
    setting, the device that a large call will use.""",
    "feature_importances": """\
feature_importances_ : ndarray of shape (n_features,)
    Each feature's fraction of the impurity decrease, averaged over the trees.""",
    "expected_value": """\
expected_value_ : float, ndarray or list of ndarray
    The base value of `shap_values`: the output when no feature is known.""",
    "classifier_attributes": """\
classes_ : ndarray of shape (n_classes,), or a list of them for several outputs
    The sorted class labels.
n_classes_ : int or list of int
    The number of classes of each output.""",
    "tree_attributes": """\
tree_ : object
    The nodes, as read-only arrays with the names of scikit-learn's `tree_`, and its methods
    `apply`, `predict` and `decision_path`.
max_features_ : int
    The resolved value of `max_features`.
$feature_importances
$expected_value
$fitted_attributes""",
    "ensemble_attributes": """\
estimator_ : DecisionTreeClassifier or DecisionTreeRegressor
    An unfitted tree with the parameters of the ensemble's trees.
estimators_ : sequence of DecisionTreeClassifier or DecisionTreeRegressor
    The fitted trees, each created on access.
estimators_samples_ : list of ndarray
    The row indices that each tree sampled, with repeats.
$fitted_attributes""",
    "forest_attributes": """\
oob_score_ : float
    The score of the out-of-bag predictions. Defined only if `oob_score` is set.
$feature_importances
$expected_value
$ensemble_attributes""",
    "tuned_attributes": """\
search_results_ : dict of ndarray
    One entry per setting under 'splitter', 'max_features', 'min_samples_split',
    'n_search_trees', 'score' and 'weight'. The best scores are optimistic, as they were selected.
oob_score_ : float
    The accuracy or R² of the out-of-bag predictions. Those samples also tuned the model, so it
    is not a test score. NaN if under two thirds of the sample weight is ever out of bag.
$feature_importances
$expected_value
$ensemble_attributes""",
    "forest_classifier_attributes": """\
$classifier_attributes
oob_decision_function_ : ndarray of shape (n_samples, n_classes[, n_outputs])
    The out-of-bag class probabilities of the training samples; NaN for a sample that is in
    every bootstrap. Defined only if `oob_score` is set.
$forest_attributes""",
    "forest_regressor_attributes": """\
oob_prediction_ : ndarray of shape (n_samples,) or (n_samples, n_outputs)
    The out-of-bag predictions of the training samples; NaN for a sample that is in every
    bootstrap. Defined only if `oob_score` is set.
$forest_attributes""",
}
_PLACEHOLDER = re.compile(r"^( *)\$(\w+)$", re.MULTILINE)


def expand_docstring(docstring: str) -> str:
    """Replace each line `$name` with `FRAGMENTS[name]` at the same indentation."""
    return _PLACEHOLDER.sub(
        lambda match: textwrap.indent(expand_docstring(FRAGMENTS[match[2]]), match[1]), docstring
    )


def expand_docstrings[Class: type](cls: Class) -> Class:
    """Expand the docstrings of `cls` and of the methods that it defines."""
    for member in (cls, *filter(callable, vars(cls).values())):
        if member.__doc__ and "$" in member.__doc__:
            member.__doc__ = expand_docstring(member.__doc__)
    return cls
