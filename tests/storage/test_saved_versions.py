import json
from itertools import product

import pytest

import gpuforest
from gpuforest.storage.archive import VERSION
from tests.storage.samples import (
    NAMES,
    SAVED_DIRECTORY,
    TEXT_SAMPLE,
    TUNED_NAMES,
    compute_outputs,
    compute_text_outputs,
)


@pytest.mark.parametrize(
    ("version", "name"),
    [*product(range(1, VERSION + 1), NAMES), *product(range(2, VERSION + 1), TUNED_NAMES)],
)
def test_load_any_format_version_reproduces_outputs(version, name):
    path = SAVED_DIRECTORY / f"version_{version}" / f"{name}.gpuforest"
    model = gpuforest.load(path)
    assert type(model).__name__ == name
    assert compute_outputs(model) == json.loads(path.with_suffix(".json").read_text())


@pytest.mark.parametrize("version", range(2, VERSION + 1))
def test_load_restores_text_formats_and_tied_targets(version):
    path = SAVED_DIRECTORY / f"version_{version}" / f"{TEXT_SAMPLE}.gpuforest"
    expected = json.loads(path.with_suffix(".json").read_text())
    assert compute_text_outputs(gpuforest.load(path)) == expected
