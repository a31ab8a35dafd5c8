"""The methods of `tree_`, and the `estimator` attribute."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal
from sklearn.base import is_classifier

import gpuforest
from tests.estimators.common import FORESTS, TREES, make_dataset, make_estimator

X, y = make_dataset()


@pytest.mark.parametrize("estimator_class", TREES)
@pytest.mark.parametrize("targets", [y, np.c_[y, y > 0]], ids=["one_output", "two_outputs"])
@pytest.mark.parametrize("container", [np.asarray, scipy.sparse.csr_matrix])
def test_tree_view_methods_match_sklearn(estimator_class, targets, container):
    model = make_estimator(estimator_class, max_depth=4).fit(X, targets)
    actual, expected, rows = model.tree_, model.to_sklearn().tree_, container(X)
    assert_array_equal(actual.apply(rows), expected.apply(rows), strict=True)
    assert_array_equal(actual.predict(rows), expected.predict(rows), strict=True)
    assert (actual.decision_path(rows) != expected.decision_path(rows)).nnz == 0


@pytest.mark.filterwarnings("error")
def test_tree_view_of_frame_model_reads_categories_with_or_without_names(device):
    frame = pd.DataFrame({"a": X[:, 0], "b": np.array(["u", "v", "w"])[y]})
    forest = make_estimator(gpuforest.RandomForestRegressor, device=device).fit(frame, y)
    view = pickle.loads(pickle.dumps(forest.estimators_[1].tree_))
    for rows in frame, frame.to_numpy():
        assert_array_equal(view.apply(rows), forest.apply(frame)[:, 1])
    with pytest.raises(ValueError, match="expecting 2 features"):
        view.apply(X)


@pytest.mark.parametrize("estimator_class", FORESTS)
def test_estimator_attribute_has_type_and_splitter_of_fitted_trees(estimator_class):
    forest = make_estimator(estimator_class)
    template, tree = forest.estimator, forest.fit(X, y).estimators_[0]
    assert (type(template), template.splitter) == (type(tree), tree.splitter)
    assert is_classifier(template) == is_classifier(forest)
