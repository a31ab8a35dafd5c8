"""Device targets and weights give the results of their host copies, and are not downloaded."""

import io
import pickle
import warnings

import numpy as np
import pytest
from numpy.testing import assert_array_equal, assert_equal

import gpuforest as gf
from gpuforest._runtime import cuda_runtime
from gpuforest._runtime.arrays import is_on_device, to_host
from gpuforest.backends import device_selection
from gpuforest.data import read_weights
from gpuforest.data.device_targets import DeviceTargets
from gpuforest.estimators.inspection import compute_oob_error_curve
from gpuforest.inspection import intervals
from gpuforest.tuning import fit as tuning_fit
from tests import emulator
from tests.data.test_device_inputs import assert_same_forest, cudf  # noqa: F401
from tests.training.test_costs import measure_fit

CATEGORIES = {"categorical_features": [0]}
CASES = {
    "bootstrap": (gf.RandomForestRegressor, {"max_samples": 0.7}),
    "all_rows": (gf.ExtraTreesRegressor, {"min_weight_fraction_leaf": 0.1}),
    "tree": (gf.DecisionTreeClassifier, {"class_weight": "balanced", **CATEGORIES}),
    "balanced": (gf.RandomForestClassifier, {"class_weight": "balanced"}),
    "balanced_subsample": (gf.RandomForestClassifier, {"class_weight": "balanced_subsample"}),
    "categorical_regression": (gf.RandomForestRegressor, CATEGORIES),
    "keep_targets": (gf.RandomForestRegressor, {"keep_targets": True, **CATEGORIES}),
    "oob_classifier": (gf.RandomForestClassifier, {"oob_score": True}),
    "oob_regressor": (gf.RandomForestRegressor, {"oob_score": True, "n_estimators": 8}),
    "tuned_classifier": (gf.TunedForestClassifier, {"n_estimators": 16, "search_effort": 0.01}),
    "tuned_regressor": (gf.TunedForestRegressor, {"n_estimators": 24, "search_effort": 0.01}),
}
UNIT_CASES = {
    "groups": (gf.RandomForestRegressor, {"keep_targets": True, "max_samples": 0.8, **CATEGORIES}),
    "tuned_groups": CASES["tuned_classifier"],
    "strata": (gf.BalancedRandomForestClassifier, {"oob_score": True, **CATEGORIES}),
    "strata_groups": (gf.BalancedRandomForestClassifier, {"bootstrap": True}),
    "strata_callable": (
        gf.BalancedRandomForestClassifier,
        {"sampling_strategy": lambda y: {y[0]: 5}},
    ),
}


def make_data(row_count, output_count=1):
    rng = np.random.default_rng(0)
    X = rng.integers(5, size=(row_count, 2)).astype(np.float32)
    y = (X[:, :1] + rng.integers(2, size=(row_count, output_count))) % 3
    return X, y.squeeze(), rng.random(row_count) * (np.arange(row_count) % 7 > 0) * 3


def make_model(estimator_class, params, **overrides):
    model = estimator_class(random_state=0)
    params = {"n_estimators": 3, "max_depth": 2} | params | overrides
    return model.set_params(**{name: params[name] for name in params.keys() & model.get_params()})


def fit_and_record_warnings(model, *data, **keywords):
    with warnings.catch_warnings(record=True, action="always") as records:
        model.fit(*data, **keywords)
    return [str(record.message) for record in records]


def assert_device_fit_matches_host(case, host_data, device_data, **keywords):
    model, expected = make_model(*case, device="cuda"), make_model(*case, device="cpu")
    messages = fit_and_record_warnings(model, *device_data, **keywords)
    assert messages == fit_and_record_warnings(expected, *host_data, **keywords)
    assert_same_forest(model, expected)
    assert model._state.sampling.to_host().equals(expected._state.sampling)
    assert_equal(model._state.get_attributes(), expected._state.get_attributes())
    assert np.isfinite(getattr(expected, "oob_score_", 0.0))
    X = host_data[0]
    if getattr(model, "keep_targets", False):
        assert_array_equal(model.predict_quantiles(X, 0.3), expected.predict_quantiles(X, 0.3))
    if hasattr(model, "oob_prediction_"):
        assert_array_equal(model.predict_interval(X, 0.5), expected.predict_interval(X, 0.5))


@pytest.mark.parametrize("output_count", [1, 2])
@pytest.mark.parametrize("name", CASES)
def test_fit_with_device_targets_and_weights_matches_host(cuda, name, output_count):
    data = make_data(90, output_count)
    assert_device_fit_matches_host(CASES[name], data, map(cuda.asarray, data))


@pytest.mark.parametrize("device_index", [1, 2])
@pytest.mark.parametrize("has_groups", [False, True])
def test_fit_with_one_device_argument_matches_host(cuda, device_index, has_groups):
    data = make_data(90)
    device_data = [
        *data[:device_index],
        cuda.asarray(data[device_index]),
        *data[device_index + 1 :],
    ]
    params = {"class_weight": {0: 0, 1: 0.3}, "oob_score": True, **CATEGORIES}
    groups = np.arange(90) // 2 if has_groups else None
    case = gf.RandomForestClassifier, params
    assert_device_fit_matches_host(case, data, device_data, groups=groups)


@pytest.mark.parametrize("oob_score", ["neg_log_loss", lambda y_true, y_pred: np.mean(y_true)])
def test_fit_with_device_targets_and_custom_oob_score_matches_host(cuda, oob_score):
    data, case = make_data(90), (gf.RandomForestClassifier, {"oob_score": oob_score})
    assert_device_fit_matches_host(case, data, map(cuda.asarray, data))


def test_tuned_regressor_with_residual_trees_matches_host(cuda):
    X = np.random.default_rng(0).normal(size=(200, 4))
    data, case = (X, X.sum(axis=1)), CASES["tuned_regressor"]
    assert make_model(*case, device="cpu").fit(*data).n_residual_trees_ > 0
    assert_device_fit_matches_host(case, data, map(cuda.asarray, data))


@pytest.mark.parametrize("has_weights", [False, True])
@pytest.mark.parametrize("name", UNIT_CASES)
def test_fit_of_sampled_units_with_device_inputs_matches_host(cuda, name, has_weights):
    data, case = make_data(90)[: 2 + has_weights], UNIT_CASES[name]
    groups = np.arange(90) // 2 if "groups" in name else None
    assert_device_fit_matches_host(case, data, map(cuda.asarray, data), groups=groups)


@pytest.mark.filterwarnings("ignore:Some inputs do not have OOB scores")
def test_balanced_forest_with_device_labels_supports_warm_start_and_pickle(cuda):
    X, y, _ = make_data(90)
    case = UNIT_CASES["strata"]
    model = make_model(*case, n_estimators=1, warm_start=True, device="cuda")
    model.fit(X, cuda.asarray(y)).set_params(n_estimators=3).fit(X, cuda.asarray(y))
    expected = make_model(*case, device="cpu").fit(X, y)
    assert_same_forest(model, expected)
    assert_equal(
        pickle.loads(pickle.dumps(model)).estimators_samples_, expected.estimators_samples_
    )


@pytest.mark.parametrize("max_leaf_nodes", [None, 3])
def test_embedding_with_device_weights_matches_host(cuda, max_leaf_nodes):
    data, case = make_data(90), (gf.RandomTreesEmbedding, {"max_leaf_nodes": max_leaf_nodes})
    assert_device_fit_matches_host(case, data, map(cuda.asarray, data))


def test_fit_with_integer_device_weights_matches_host(cuda):
    data = *make_data(90)[:2], np.arange(90) % 3
    case = gf.ExtraTreesRegressor, CATEGORIES
    assert_device_fit_matches_host(case, data, map(cuda.asarray, data))


@pytest.mark.filterwarnings("ignore:Some inputs do not have OOB scores")
@pytest.mark.parametrize("name", [*CASES, "groups", "strata", "embedding"])
def test_fit_download_size_is_independent_of_row_count(emulated, cuda, monkeypatch, name):
    monkeypatch.setattr(intervals, "MAX_CALIBRATION_ROWS", 50)
    monkeypatch.setattr(tuning_fit, "MAX_CALIBRATION_VALUES", 0)
    monkeypatch.setattr(tuning_fit, "_MIN_CALIBRATION_ROWS", 50)
    cases, sizes = CASES | UNIT_CASES | {"embedding": (gf.RandomTreesEmbedding, {})}, []
    for row_count in (1000, 3000):
        model = make_model(*cases[name], max_depth=1)
        X, y, weights = make_data(row_count)
        # Each level downloads its node counts. Binary features limit a tuned forest's depth too.
        data = list(map(cuda.asarray, (X % 2, y, weights)))
        if name == "groups":
            data.append(np.arange(row_count) // 2)
        cost = measure_fit(emulated, model, *data)
        results = model._state.out_of_bag
        sizes.append(cost.bytes_downloaded - (results.predictions.nbytes if results else 0))
        assert is_on_device(model._state.sampling.weights)
    assert sizes[1] - sizes[0] < 250  # one bit per added row


@pytest.mark.filterwarnings("ignore:Some inputs do not have OOB scores")
@pytest.mark.parametrize("first_device", ["cpu", "cuda"])
def test_warm_start_with_device_inputs_matches_host_without_download(emulated, cuda, first_device):
    data, case = make_data(1500), CASES["oob_classifier"]
    device_data = list(map(cuda.asarray, data))
    model = make_model(*case, n_estimators=1, warm_start=True, device=first_device)
    model.fit(*device_data).set_params(n_estimators=3)
    cost = measure_fit(emulated, model, *device_data)
    assert cost.bytes_downloaded < model.oob_decision_function_.nbytes + 1500
    expected = make_model(*case, device="cpu").fit(*data)
    assert_same_forest(model, expected)
    assert model.oob_score_ == expected.oob_score_
    with pytest.raises(ValueError, match="warm_start requires the X, y, sample_weight"):
        model.set_params(n_estimators=4).fit(*device_data[:2], cuda.asarray(data[2] * 2))


def test_model_with_device_weights_matches_host_after_fit(cuda):
    X, y, weights = make_data(90)
    case, device_weights = (gf.RandomForestRegressor, {"max_depth": None}), cuda.asarray(weights)
    model = make_model(*case, device="cuda").fit(X, y, device_weights)
    expected = make_model(*case, device="cpu").fit(X, y, weights)
    device_weights[:] = 1.0  # the model has its own copy

    def compute_results(model):
        return [
            model.predict_quantiles(X, 0.3),
            compute_oob_error_curve(model, X, y),
            model.oob_permutation_importance(X, y, n_repeats=1, random_state=0).importances,
            model.estimators_samples_,
        ]

    expected_results, file = compute_results(expected), io.BytesIO()
    assert_equal(compute_results(model), expected_results)
    model.save(file)
    file.seek(0)
    for copy in gf.load(file), pickle.loads(pickle.dumps(model)), model.set_params(device="cpu"):
        assert not is_on_device(copy._state.sampling.weights)
        assert_equal(compute_results(copy.set_params(device="cpu")), expected_results)


@pytest.fixture
def two_gpus():
    emulator.skip_if_unavailable(emulator.get_unavailable_reason())
    with emulator.emulated_gpu(devices=2):
        yield cuda_runtime.import_cupy()


@pytest.mark.parametrize("other_gpu_index", [0, 1, 2])
def test_fit_with_one_argument_on_another_gpu_matches_host(two_gpus, other_gpu_index):
    cuda, data = two_gpus, make_data(90)
    device_data = list(map(cuda.asarray, data))
    with cuda.cuda.Device(1):
        device_data[other_gpu_index] = cuda.asarray(data[other_gpu_index])
    case = gf.RandomForestRegressor, {"oob_score": True, "n_estimators": 8, **CATEGORIES}
    model, expected = make_model(*case, device="cuda:0"), make_model(*case, device="cpu")
    assert fit_and_record_warnings(model, *device_data) == fit_and_record_warnings(expected, *data)
    assert_same_forest(model, expected)
    assert model.oob_score_ == expected.oob_score_


def test_fork_hook_caches_host_copy_of_device_weights(emulated, cuda):
    X, y, weights = make_data(90)
    model = make_model(*CASES["bootstrap"], device="cuda").fit(X, y, cuda.asarray(weights))
    device_selection._copy_records_to_host()
    emulated.counters.reset()
    assert len(model.estimators_samples_) == 3
    assert emulated.counters.bytes_downloaded == 0


def read_weights_or_error(weights):
    try:
        return to_host(read_weights(weights, 3))
    except ValueError as error:
        return np.array(str(error))


@pytest.mark.parametrize(
    "weights",
    [
        np.array([True, False, True]),
        np.array([2**64 - 1, 0, 1], np.uint64),
        np.array([0, 1e-40, 0], np.float32),
        np.array([-0.0, 5e-324, 0]),
        np.array(2.0),
        np.array([1, -1, 1]),
        np.array([1, np.nan, 1]),
        np.array([1, np.inf, 1]),
        np.array([1, 1j, 1]),
        np.zeros(3),
        np.ones(2),
        np.ones((3, 1)),
    ],
)
def test_read_weights_on_device_matches_host_result_or_error(cuda, weights):
    actual = read_weights_or_error(DeviceTargets(cuda.asarray(weights), 0))
    assert_array_equal(actual, read_weights_or_error(weights), strict=True)


def test_read_weights_of_cudf_series_stays_on_device_or_reports_null(cudf):  # noqa: F811
    weights = read_weights(DeviceTargets(cudf.Series([1, 0, 2]), 0), 3)
    assert_array_equal(weights.get(), [1.0, 0.0, 2.0], strict=True)
    assert cudf.downloaded_rows == []
    with pytest.raises(ValueError, match="sample_weight contains NaN"):
        read_weights(DeviceTargets(cudf.Series([1, None, 2]), 0), 3)
