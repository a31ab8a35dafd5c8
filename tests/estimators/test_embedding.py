import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal
from sklearn.datasets import make_circles
from sklearn.svm import LinearSVC

import gpuforest
from gpuforest import RandomTreesEmbedding
from tests.estimators.common import make_dataset, make_estimator

X, _ = make_dataset()


def test_transform_equals_one_hot_encoding_of_leaves(device):
    model = make_estimator(RandomTreesEmbedding, device=device)
    encoded = model.fit_transform(X)
    assert (
        scipy.sparse.issparse(encoded) and encoded.format == "csr" and encoded.dtype == np.float64
    )
    encoded.check_format(full_check=True)
    assert encoded.sum(axis=0).min() >= 1
    assert (encoded != model.one_hot_encoder_.transform(model.apply(X))).nnz == 0
    assert_array_equal((encoded @ encoded.T).toarray() / 4, model.proximity(X))
    assert_array_equal(model.set_params(sparse_output=False).transform(X), encoded.toarray())


def test_feature_names_out_contain_tree_and_node_index():
    model = make_estimator(RandomTreesEmbedding).fit(X)
    names = model.get_feature_names_out()[model.transform(X[:1]).indices]
    nodes = model.apply(X[:1])[0]
    assert names.tolist() == [f"randomtreesembedding_{t}_{n}" for t, n in enumerate(nodes)]


def test_embedding_of_two_circles_is_linearly_separable():
    points, labels = make_circles(200, factor=0.5, noise=0.05, random_state=0)
    encoded = RandomTreesEmbedding(30, max_depth=3, random_state=0).fit_transform(points)
    assert LinearSVC().fit(encoded, labels).score(encoded, labels) == 1.0


def test_embedding_with_gain_based_limits_has_fewer_leaves():
    def count_leaves(**limits):
        return [
            tree.get_n_leaves() for tree in make_estimator(RandomTreesEmbedding, **limits).fit(X)
        ]

    assert count_leaves(max_leaf_nodes=4) == [4] * 4
    assert count_leaves(min_impurity_decrease=1.0) == [1] * 4
    assert 4 < sum(count_leaves(min_impurity_decrease=1e-4)) < sum(count_leaves())


def test_embedding_with_missing_values_routes_them_randomly():
    rows = np.where(np.arange(len(X))[:, None] % 4, X, np.nan)
    stumps = RandomTreesEmbedding(200, max_depth=1, random_state=0).fit(rows)
    assert np.mean(stumps.apply(rows[:1]) == 1) == pytest.approx(0.5, abs=0.12)


def test_set_output_after_save_or_conversion_is_preserved(tmp_path):
    model = (
        make_estimator(RandomTreesEmbedding, sparse_output=False)
        .set_output(transform="pandas")
        .fit(X)
    )
    model.save(tmp_path / "model")
    sklearn_model = model.to_sklearn()
    for copy in (
        gpuforest.load(tmp_path / "model"),
        sklearn_model,
        gpuforest.from_sklearn(sklearn_model),
    ):
        assert copy.transform(X).equals(model.transform(X))
