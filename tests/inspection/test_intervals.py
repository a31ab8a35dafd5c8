"""`predict_interval` has the requested coverage, and a width that follows the noise."""

import io

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import gpuforest
from gpuforest import ExtraTreesRegressor, RandomForestRegressor, TunedForestRegressor
from gpuforest.inspection import intervals
from tests.estimators.common import make_estimator

pytestmark = pytest.mark.filterwarnings("ignore:.*drawn by every tree")


def make_data(row_count, seed):
    """Return X, y and the standard deviation of the noise, which varies tenfold."""
    random = np.random.default_rng(seed)
    X = random.random((row_count, 3), np.float32)
    deviations = 0.1 + 0.9 * X[:, 1]
    return X, 3 * X[:, 0] + deviations * random.normal(size=row_count), deviations


X, y, _ = make_data(4000, 0)
X_test, y_test, DEVIATIONS = make_data(8000, 1)


def make_model(**parameters):
    defaults = {"n_estimators": 60, "oob_score": True}
    return make_estimator(RandomForestRegressor, **defaults | parameters)


def measure_coverage(bounds, y):
    return ((bounds[..., 0] <= y) & (y <= bounds[..., 1])).mean(axis=0)


@pytest.mark.parametrize(
    ("model", "offset"),
    [
        (make_model(), 0),
        (make_model(min_samples_leaf=20), 1e9),
        (make_model(min_samples_leaf=20, criterion="poisson"), 100),
        (make_model(min_samples_leaf=20, criterion="absolute_error", n_estimators=20), 0),
        (ExtraTreesRegressor(60, bootstrap=True, oob_score=True, random_state=0), 0),
        (make_estimator(TunedForestRegressor, n_estimators=100), 0),
    ],
    ids=["default", "large_leaves", "poisson", "absolute_error", "extra_trees", "tuned"],
)
def test_intervals_have_requested_coverage_and_follow_noise(model, offset):
    predictions = model.fit(X, y + offset).predict(X_test)
    for coverage in (0.8, 0.95, 0.9):
        bounds = model.predict_interval(X_test, coverage)
        assert bounds.shape == (len(X_test), 2)
        assert measure_coverage(bounds, y_test + offset) == pytest.approx(coverage, abs=0.02)
        assert measure_coverage(bounds, predictions) == 1
    widths = bounds[:, 1] - bounds[:, 0]
    assert widths[DEVIATIONS > 0.8].mean() > 1.5 * widths[DEVIATIONS < 0.3].mean()
    assert np.corrcoef(widths, DEVIATIONS)[0, 1] > 0.5
    assert widths.mean() < 2 * np.quantile(np.abs(y_test + offset - predictions), 0.9)


def test_outputs_are_calibrated_separately_on_a_row_limit(monkeypatch):
    monkeypatch.setattr(intervals, "MAX_CALIBRATION_ROWS", 3000)
    model = make_model(min_samples_leaf=3).fit(X, np.column_stack([y, -1000 * y, 0 * y]))
    assert len(model._get_state().out_of_bag.intervals.errors) == 3000
    bounds = model.predict_interval(X_test)
    assert_allclose(measure_coverage(bounds[:, :2], np.outer(y_test, [1, -1000])), 0.9, atol=0.02)
    assert_array_equal(bounds[:, 2], 0)


def test_groups_restore_coverage_on_duplicated_rows():
    groups = np.repeat(np.arange(3000), 3)
    model = make_model().fit(X[groups], y[groups])
    assert measure_coverage(model.predict_interval(X_test), y_test) < 0.5
    model.fit(X[groups], y[groups], groups=groups)
    assert measure_coverage(model.predict_interval(X_test), y_test) == pytest.approx(0.9, abs=0.02)


def test_rows_of_zero_weight_do_not_affect_intervals():
    weights = np.arange(300) % 3 > 0
    first, second = (
        make_model().fit(X[:300], np.where(weights, y[:300], other), weights).predict_interval(X)
        for other in (0, 1e6)
    )
    assert_array_equal(first, second)


@pytest.mark.parametrize("estimator_class", [RandomForestRegressor, TunedForestRegressor])
def test_intervals_are_identical_on_both_devices_and_after_loading(cuda, estimator_class):
    parameters = {"n_estimators": 16}
    if estimator_class is RandomForestRegressor:
        parameters |= {"oob_score": True, "min_samples_leaf": 3}
    cpu, gpu = (
        make_estimator(estimator_class, device=device, **parameters).fit(X[:150], y[:150])
        for device in ("cpu", "cuda")
    )
    expected = cpu.predict_interval(rows := X_test[:40])
    assert_array_equal(gpu.predict_interval(rows), expected)
    assert_array_equal(gpu.predict_interval(cuda.asarray(rows)).get(), expected)
    assert_array_equal(cpu.predict_interval(scipy.sparse.csr_array(rows)), expected)
    assert_array_equal(cpu.set_params(device="cuda").predict_interval(rows), expected)
    gpu.save(file := io.BytesIO())
    assert_array_equal(gpuforest.load(io.BytesIO(file.getvalue())).predict_interval(rows), expected)


@pytest.mark.parametrize("coverage", [0, 1, 90, np.nan, "0.9", None, [0.9]])
def test_invalid_coverage_raises(coverage):
    with pytest.raises(ValueError, match="coverage must be a number between 0 and 1"):
        make_model().fit(X[:20], y[:20]).predict_interval(X[:1], coverage)


def test_coverage_beyond_row_count_raises():
    model = make_model().fit(X[:19], y[:19])
    assert np.isfinite(model.predict_interval(X[:1], 0.95)).all()
    with pytest.raises(ValueError, match="exceeds 19/20"):
        model.predict_interval(X[:1], 0.96)


def test_model_without_out_of_bag_errors_raises():
    with pytest.raises(ValueError, match="requires a fit with oob_score=True"):
        make_model(oob_score=False).fit(X[:20], y[:20]).predict_interval(X[:1])
    with pytest.raises(ValueError, match="oob_score=True"):
        gpuforest.from_sklearn(make_model().fit(X[:20], y[:20]).to_sklearn()).predict_interval(X)
