"""The programs that a GPU fit starts in the background are those that it and a predict launch."""

import numpy as np
import pytest
import scipy.sparse

from gpuforest import ExtraTreesRegressor, RandomForestClassifier
from gpuforest.backends.cuda import compilation, launch


@pytest.mark.parametrize(
    ("estimator_class", "n_rows", "convert", "params"),
    [
        (RandomForestClassifier, 20, np.float32, {}),
        (RandomForestClassifier, 1100, np.float32, {"bootstrap": False, "max_depth": 6}),
        (RandomForestClassifier, 100, np.float64, {}),
        (RandomForestClassifier, 20, scipy.sparse.csr_array, {}),
        (ExtraTreesRegressor, 20, np.float64, {}),
        (ExtraTreesRegressor, 20, np.float32, {"ccp_alpha": 0.01}),
        (ExtraTreesRegressor, 20, np.float32, {"monotonic_cst": [1, 0, 0]}),
    ],
)
def test_fit_starts_only_the_programs_that_run(
    emulated, monkeypatch, estimator_class, n_rows, convert, params
):
    started, launched = set(), set()
    start_fit_compilation, launch_kernel = compilation.start_fit_compilation, launch.Program.launch

    def record_start(*args):
        start_fit_compilation(*args)
        started.update(launch._programs.values())

    def record_launch(program, *args, **kwargs):
        launched.add(program)
        launch_kernel(program, *args, **kwargs)

    monkeypatch.setattr(compilation, "start_fit_compilation", record_start)
    monkeypatch.setattr(launch.Program, "launch", record_launch)
    X = np.random.default_rng(0).normal(size=(n_rows, 3))
    y = X.sum(axis=1) > 0
    estimator_class(1, device="cuda", random_state=0, **params).fit(convert(X), y).predict(
        convert(X)
    )
    assert started == launched
