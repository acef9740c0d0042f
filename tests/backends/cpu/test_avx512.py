"""The code for AVX-512 keeps its bounds, also where the processor that runs the tests lacks it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.machines import require_level


@pytest.mark.slow
def test_the_bounds_hold_under_emulation():
    require_level("x86-64-v3")
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("the emulation needs Linux and a C compiler")
    files = "functions/test_accuracy.py", "functions/test_fast.py", "image/test_resize.py"
    selection = *(f"tests/{name}" for name in files), "-k", "numpy"
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTEST", "ACTKIT_CPU"))}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "ci.avx512", *selection]
    done = subprocess.run(command, cwd=Path(__file__).parents[3], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
