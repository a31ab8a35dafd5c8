import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal
from sklearn.base import clone

import gpuforest
from gpuforest import DeviceFallbackWarning, RandomForestClassifier, RandomForestRegressor
from gpuforest.__main__ import main
from gpuforest._runtime import cuda_runtime
from gpuforest._runtime.arrays import to_host
from gpuforest.backends import device_selection
from tests import emulator
from tests.data.test_arrays import DLPackWrapper
from tests.estimators.common import (
    ESTIMATORS,
    PREDICTION_METHODS,
    assert_same_forest,
    make_dataset,
    make_estimator,
)

X, y = make_dataset(60)
X[::9, 1] = np.nan

CALLS = dict.fromkeys(
    PREDICTION_METHODS,
    (),
) | {"nearest": (X[:20], 3), "predict_quantiles": ([0.1, 0.9],)}


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(cuda_runtime, "find_process_problem", lambda: "No GPU here. Plug one in.")
    monkeypatch.setattr(cuda_runtime, "_probe_cache", {})


def as_sequence(result):
    return result if isinstance(result, tuple | list) else [result]


def to_dense(result):
    return result.toarray() if hasattr(result, "toarray") else result


@pytest.mark.parametrize("estimator_class", ESTIMATORS)
def test_methods_on_gpu_match_cpu_and_return_input_array_type(cuda, estimator_class):
    parameters = {"max_depth": 4, "keep_targets": True, "contamination": 0.1}
    parameters = {
        name: value for name, value in parameters.items() if name in estimator_class().get_params()
    }
    on_cpu = make_estimator(estimator_class, device="cpu", **parameters).fit(X, y)
    on_gpu = make_estimator(estimator_class, device="cuda", **parameters).fit(
        cuda.asarray(X), cuda.asarray(y)
    )
    assert (on_cpu.device_, on_gpu.device_) == ("cpu", "cuda:0")
    assert_same_forest(on_cpu, on_gpu)
    for name in ("feature_importances_", "offset_", "expected_value_"):
        assert_array_equal(getattr(on_gpu, name, 0), getattr(on_cpu, name, 0))
    if hasattr(estimator_class, "score"):
        assert on_gpu.score(cuda.asarray(X), cuda.asarray(y)) == on_cpu.score(X, y)

    for name in filter(lambda name: hasattr(estimator_class, name), CALLS):
        expected = as_sequence(getattr(on_cpu, name)(X, *CALLS[name]))
        for model, rows in [(on_gpu, X), (on_gpu, cuda.asarray(X)), (on_cpu, cuda.asarray(X))]:
            actual = as_sequence(getattr(model, name)(rows, *CALLS[name]))
            for part, expected_part in zip(actual, expected, strict=True):
                if rows is not X:
                    assert isinstance(
                        part, cuda.ndarray
                    ) or cuda_runtime.import_cupy_sparse().issparse(part)
                    part = part.get()
                assert isinstance(to_dense(part), np.ndarray), name
                tolerance = 1e-12 if name == "shap_values" else 0
                np.testing.assert_allclose(
                    to_dense(part), to_dense(expected_part), 0, tolerance, err_msg=name
                )


@pytest.mark.filterwarnings("ignore:.*drawn by every tree")
@pytest.mark.parametrize("estimator_class", [RandomForestClassifier, RandomForestRegressor])
def test_warm_start_across_devices_matches_cpu_oob_results(cuda, estimator_class):
    on_cpu = make_estimator(estimator_class, oob_score=True, device="cpu").fit(X, y)
    mixed = make_estimator(
        estimator_class, n_estimators=1, oob_score=True, warm_start=True, device="cuda"
    ).fit(X, y)
    for n_trees, device in [(2, "cpu"), (3, "cuda"), (4, "cuda")]:
        mixed.set_params(n_estimators=n_trees, device=device).fit(X, y)
    assert_same_forest(mixed, on_cpu)
    assert mixed.oob_score_ == on_cpu.oob_score_
    first, second = (m.oob_permutation_importance(X, y, random_state=0) for m in (mixed, on_cpu))
    assert_array_equal(first.importances, second.importances)


def test_dense_and_multi_output_results_for_device_input_are_on_device(cuda):
    embedding = make_estimator(gpuforest.RandomTreesEmbedding, sparse_output=False).fit(X)
    assert_array_equal(embedding.transform(cuda.asarray(X)).get(), embedding.transform(X))
    model = make_estimator(RandomForestClassifier).fit(X, np.c_[y, 7 * (y > 0)])
    assert_array_equal(model.predict(cuda.asarray(X)).get(), model.predict(X))


def test_predict_with_string_labels_returns_host_array(cuda):
    model = make_estimator(RandomForestClassifier).fit(
        cuda.asarray(X), np.array(["a", "b", "c"])[y]
    )
    assert_array_equal(model.predict(cuda.asarray(X)), model.predict(X))


def test_predict_on_device_input_transfers_no_rows(emulated):
    rows = cuda_runtime.import_cupy().asarray(X)
    model = make_estimator(RandomForestClassifier, device="cuda").fit(rows, y)
    model.predict(rows)
    emulated.counters.reset()
    model.predict(rows)
    assert emulated.counters.bytes_downloaded < len(X) and emulated.counters.bytes_uploaded < len(X)


def test_set_params_with_new_device_moves_fitted_model(emulated):
    model = make_estimator(RandomForestClassifier, device="cuda").fit(X, y)
    expected = model.predict_proba(X)
    assert model.set_params(device="cpu").device_ == "cpu"
    emulated.counters.reset()
    assert emulated.counters.live_bytes == 0
    assert_array_equal(model.predict_proba(X), expected)
    assert not emulated.counters.launches
    assert_array_equal(model.set_params(device="cuda").predict_proba(X), expected)
    assert emulated.counters.launches and model.device_ == "cuda:0"


def test_auto_device_for_small_calls_selects_cpu(cuda, monkeypatch):
    monkeypatch.setattr(device_selection, "SMALL_FIT", 2 * X.size)
    monkeypatch.setattr(device_selection, "SMALL_TRAVERSAL", 2 * 10)
    model = RandomForestClassifier(2, max_depth=3, random_state=0).fit(X, y)
    assert model.device_ == "cpu"
    expected = model.predict_proba(X)
    for rows, device in [(X[:10], "cpu"), (X[:11], "cuda:0"), (cuda.asarray(X[:1]), "cuda:0")]:
        assert_array_equal(to_host(model.predict_proba(rows)), expected[: len(rows)])
        assert model.device_ == device
    model.shap_values(X[:1])
    assert model.device_ == "cuda:0"

    assert model.fit(cuda.asarray(X), y).device_ == "cuda:0"
    assert model.set_params(n_estimators=3).fit(X, y).device_ == "cuda:0"
    model.predict(X[:1])
    assert model.device_ == "cuda:0"  # where the forest is
    assert model.set_params(n_estimators=1, device="cuda").fit(X, y).device_ == "cuda:0"


def test_auto_device_selects_cpu_only_for_in_memory_host_input(cuda):
    dask_frames = pytest.importorskip("dask.dataframe")
    rows = np.nan_to_num(X)
    model = RandomForestClassifier(2, max_depth=3, random_state=0)
    expected = model.fit(rows, y).predict_proba(rows)
    on_host = [rows.tolist(), pd.DataFrame(rows), scipy.sparse.csr_array(rows)]
    not_on_host = [
        dask_frames.from_pandas(pd.DataFrame(rows), npartitions=2),
        DLPackWrapper(cuda.asarray(rows)),
    ]
    for inputs, device in [(on_host, "cpu"), (not_on_host, "cuda:0")]:
        for dataset in inputs:
            assert clone(model).fit(dataset, y).device_ == device
            assert_array_equal(to_host(model.predict_proba(dataset)), expected)
            assert model.device_ == device


@pytest.mark.parametrize("integer", [np.int16, np.int32])
def test_is_small_fit_with_narrow_integer_does_not_overflow(integer):
    assert not device_selection.is_small_fit(np.broadcast_to(0.0, (1_000_000, 28)), integer(100))


def test_model_on_second_gpu_accepts_input_from_either_gpu():
    emulator.skip_if_unavailable(emulator.get_unavailable_reason())
    with emulator.emulated_gpu(devices=2) as machine:
        model = make_estimator(RandomForestClassifier, device="cuda:1").fit(X, y)
        expected = model.predict_proba(X)
        assert model.device_ == "cuda:1" and machine.used_bytes[0] == 0
        assert_array_equal(
            model.predict_proba(cuda_runtime.import_cupy().asarray(X)).get(), expected
        )
        with cuda_runtime.import_cupy().cuda.Device(1):
            rows = cuda_runtime.import_cupy().asarray(X)
        assert_array_equal(model.set_params(device="auto").predict_proba(rows).get(), expected)
        assert model.device_ == "cuda:1"


def test_strided_input_on_another_gpu_matches_cpu():
    emulator.skip_if_unavailable(emulator.get_unavailable_reason())
    expected = (
        make_estimator(RandomForestClassifier, device="cpu").fit(X[:, :-1], y).predict(X[:, :-1])
    )
    with emulator.emulated_gpu(devices=2):
        rows = cuda_runtime.import_cupy().asarray(X)[:, :-1]
        model = make_estimator(RandomForestClassifier, device="cuda:1").fit(rows, y)
        assert_array_equal(model.predict(rows).get(), expected)


def test_fallback_warns_per_fit_and_once_after_loading(no_gpu):
    model = make_estimator(RandomForestClassifier, device="cuda")
    for _ in range(2):
        with pytest.warns(DeviceFallbackWarning, match="Plug one in") as caught:
            model.fit(X, y).predict(X)
            model[0].predict(X)
        assert len(caught) == 1 and model.device_ == "cpu" and model.device == "cuda"
    loaded = pickle.loads(pickle.dumps(model))
    with pytest.warns(DeviceFallbackWarning) as caught:
        for row in X[:5]:
            loaded.predict(row[None])
    assert len(caught) == 1


def test_fallback_under_error_filter_raises_on_every_call(no_gpu, monkeypatch):
    monkeypatch.setattr(device_selection, "SMALL_FIT", 0)
    with warnings.catch_warnings(action="error", category=DeviceFallbackWarning):
        model = make_estimator(RandomForestClassifier).fit(X, y)  # "auto" is silent
        assert model.device_ == "cpu"
        model.set_params(device="cuda")
        for call in (lambda: model.predict(X), lambda: model.predict(X), lambda: model.fit(X, y)):
            with pytest.raises(DeviceFallbackWarning):
                call()


def test_pickle_from_cpu_selects_gpu_after_loading(cuda, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(cuda_runtime, "get_unavailable_reason", lambda ordinal: "No GPU here.")
        saved = pickle.dumps(make_estimator(RandomForestClassifier).fit(X, y))
    assert pickle.loads(saved).device_ == "cuda:0"


def test_absolute_error_on_cuda_fits_on_cpu_and_warns(cuda):
    model = make_estimator(RandomForestRegressor, criterion="absolute_error", device="cuda")
    with pytest.warns(DeviceFallbackWarning, match="absolute_error"):
        model.fit(cuda.asarray(X), y)
    assert model.device_ == "cpu"
    predicted = model.predict(X)
    assert model.device_ == "cuda:0"
    assert_array_equal(predicted, model.set_params(device="cpu").fit(X, y).predict(X))


def test_failed_fit_releases_scratch(cuda, monkeypatch):
    releases = []
    monkeypatch.setattr(cuda_runtime, "release_scratch", lambda: releases.append(True))
    with pytest.raises(ValueError, match="infinity"):
        make_estimator(RandomForestClassifier, device="cuda").fit(X + np.inf, y)
    assert releases


def test_main_without_gpu_prints_reason(no_gpu, capsys):
    assert main() == 0
    assert "cuda: not usable. No GPU here." in capsys.readouterr().out


def test_main_with_gpu_compares_it_with_cpu(cuda, capsys, monkeypatch):
    assert main() == 0
    assert capsys.readouterr().out.count("the same bits") >= 4
    monkeypatch.setattr(gpuforest.__main__, "_fit_small_forest", lambda _, device: [device])
    assert main() == 1
    assert "DIFFERS" in capsys.readouterr().out


def test_multi_output_predict_with_streamed_results_matches_cpu(cuda, monkeypatch):
    model = make_estimator(RandomForestClassifier, device="cpu").fit(X, np.c_[y, y > 0])
    expected = model.predict(X)
    monkeypatch.setattr("gpuforest.backends.cuda.traverse._should_stream_result", lambda *_: True)
    assert_array_equal(model.set_params(device="cuda").predict(X), expected)
