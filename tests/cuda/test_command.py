"""`ci/gpu` still works, although no GPU is at hand to run it on."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.usefixtures("watch")  # on host memory only
def test_the_rehearsal_passes():
    command = [Path(__file__).parents[2] / "ci" / "gpu", "--rehearse", "--only", "bits", "benchmark"]
    done = subprocess.run(command, env=os.environ | {"PYTHON": sys.executable}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "bits passed, benchmark passed" in done.stdout
    assert "is left out of" not in done.stdout
    assert "chains' speed over plain CuPy's" in done.stdout
