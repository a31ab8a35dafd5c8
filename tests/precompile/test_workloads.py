import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def report():
    command = [sys.executable, "-m", "tests.precompile.user_calls"]
    process = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def test_workloads_reach_every_entry_point_and_common_signature(report):
    """If this fails, add a call to gpuforest/precompile/workloads.py."""
    assert report == {"unreached": [], "compiled": []}
