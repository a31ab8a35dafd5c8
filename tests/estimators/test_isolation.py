from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import roc_auc_score

from gpuforest import IsolationForest
from gpuforest.estimators.isolation import compute_average_path_lengths
from tests.estimators.common import make_dataset, make_estimator

X, _ = make_dataset(300)


def compute_average_length(n):
    return float(2 * sum(Fraction(1, k) for k in range(1, n)) - Fraction(2 * (n - 1), n))


def test_average_path_lengths_use_exact_harmonic_numbers():
    assert_allclose(
        compute_average_path_lengths(300)[1:],
        [compute_average_length(n) for n in range(1, 301)],
        atol=2**-30,
    )
    assert compute_average_path_lengths(3)[3] == pytest.approx(5 / 3)


def test_scores_match_reference_formula(device):
    model = make_estimator(IsolationForest, contamination=0.1, device=device).fit(X)
    lengths = []
    for tree in model:
        depths = np.asarray(tree.decision_path(X).sum(axis=1)).ravel() - 1
        lengths.append(
            depths
            + [compute_average_length(int(n)) for n in tree.tree_.n_node_samples[tree.apply(X)]]
        )
        assert tree.get_depth() == 8 and tree.tree_.n_node_samples[0] == model.max_samples_ == 256
    assert_allclose(model.path_length(X), np.mean(lengths, axis=0))
    scores = model.anomaly_score(X)
    assert_allclose(scores, 2 ** (-np.mean(lengths, axis=0) / compute_average_length(256)))
    assert_array_equal(model.score_samples(X), -scores)
    assert_array_equal(model.decision_function(X), -scores - model.offset_)
    assert_array_equal(model.predict(X), np.where(-scores < model.offset_, -1, 1))
    assert np.mean(model.predict(X) == -1) == pytest.approx(0.1, abs=0.02)


def test_anomaly_score_around_two_clusters_ranks_outliers_first():
    def compute_auc(seed):
        random = np.random.default_rng(seed)
        points = 0.3 * random.normal(size=(2100, 2)) + random.choice([-2, 2], size=(2100, 1))
        test_points = np.r_[points[2000:], random.uniform(-4, 4, size=(20, 2))]
        model = IsolationForest(random_state=seed).fit(points[:2000])
        return roc_auc_score(np.arange(120) >= 100, model.anomaly_score(test_points))

    assert np.mean([compute_auc(seed) for seed in range(10)]) >= 0.96


@pytest.mark.parametrize("n_rows", [1, 2, 3, 100, 1000])
@pytest.mark.parametrize("contamination", ["auto", 0.2])
def test_anomaly_score_of_identical_rows_is_one_half(device, n_rows, contamination):
    rows = np.full((n_rows, 2), 0.3)
    model = IsolationForest(n_estimators=7, contamination=contamination, device=device).fit(rows)
    assert set(model.anomaly_score(rows)) == {0.5} and set(model.predict(rows)) == {1}


def test_anomaly_score_with_constant_columns_is_unchanged(device):
    informative, n_trees = X[:64, :2], 300 if device == "cpu" else 60
    unpadded, padded = (
        IsolationForest(n_estimators=n_trees, random_state=0, device=device)
        .fit(rows)
        .anomaly_score(rows)
        for rows in (informative, np.c_[informative, np.ones((64, 200))])
    )
    assert np.abs(unpadded - padded).mean() < 0.15 / np.sqrt(n_trees)


@pytest.mark.parametrize("contamination, minority_label", [(0.05, 1), (0.1, -1), (0.3, -1)])
def test_fit_predict_on_equal_rows_returns_equal_labels(device, contamination, minority_label):
    rows = np.repeat([[0.0], [1.0]], [900, 100], axis=0)
    model = make_estimator(IsolationForest, contamination=contamination, device=device)
    assert_array_equal(model.fit_predict(rows), np.repeat([1, minority_label], [900, 100]))


@pytest.mark.parametrize("bootstrap", [False, True])
def test_fit_with_zero_weight_row_excludes_it(device, bootstrap):
    rows, weights = X[:100].copy(), np.arange(100) != 17
    model = make_estimator(IsolationForest, contamination=0.1, bootstrap=bootstrap, device=device)
    expected = model.fit(rows, sample_weight=weights).decision_function(X)
    assert model.max_samples_ == 99 and 17 not in np.concatenate(model.estimators_samples_)
    rows[17] = 1e6
    assert_array_equal(model.fit(rows, sample_weight=weights).decision_function(X), expected)


def test_max_features_below_all_detects_outlier_in_last_column(device):
    rows = np.random.default_rng(0).random((100, 4))
    rows[-1] = [0.5, 0.5, 0.5, 50]
    model = IsolationForest(n_estimators=60, max_features=0.5, random_state=0, device=device)
    assert model.fit(rows).anomaly_score(rows).argmax() == 99
    assert model.to_sklearn().score_samples(rows).argmin() == 99
    for tree, allowed in zip(model, model.estimators_features_, strict=True):
        assert set(tree.forest_.feature) == set(allowed) and len(allowed) == 2


@pytest.mark.parametrize("setting, expected", [(10, 10), (0.5, 150), (1e-9, 1), ("auto", 256)])
def test_max_samples_sets_subsample_size(setting, expected):
    model = make_estimator(IsolationForest, max_samples=setting).fit(X)
    assert (
        {len(set(rows)) for rows in model.estimators_samples_} == {model.max_samples_} == {expected}
    )


def test_max_samples_above_row_count_warns():
    with pytest.warns(UserWarning, match="max_samples"):
        assert make_estimator(IsolationForest, max_samples=999).fit(X).max_samples_ == 300


@pytest.mark.parametrize(
    "convert", [np.array, np.asfortranarray, scipy.sparse.csr_matrix, "device"]
)
def test_fit_with_infinity_outside_subsamples_raises_value_error(request, convert):
    model = IsolationForest(n_estimators=1, max_samples=4, random_state=0).fit(X)
    rows = X.copy()
    rows[np.setdiff1d(np.arange(300), model.estimators_samples_)[-1], 3] = -np.inf
    convert = request.getfixturevalue("cuda").asarray if convert == "device" else convert
    with pytest.raises(ValueError, match="infinity in column 3"):
        model.fit(convert(rows))


def test_predict_with_unseen_category_returns_outlier(device):
    frame = pd.DataFrame({"x": X[:, 0], "kind": np.tile(["a", "b", "c"], 100)})
    model = IsolationForest(n_estimators=20, random_state=0, device=device).fit(frame)
    assert model.predict(pd.DataFrame({"x": [0.0], "kind": ["new"]})) == [-1]


def test_fit_on_gpu_uploads_only_subsamples(emulated):
    rows = np.random.default_rng(0).random((200_000, 5), np.float32)
    make_estimator(IsolationForest, device="cuda").fit(rows)
    assert emulated.counters.bytes_uploaded < rows.nbytes / 10
