"""`ci/gpu` still works, although no GPU is at hand to run it on."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from ci import gpu

ROOT = Path(__file__).parents[3]
ABSENT = ["array_api_strict", "dask", "zarr", "numexpr", "onnx", "onnxruntime", "jax", "xarray", "skimage", "tqdm"]


@pytest.mark.usefixtures("watch")  # on host memory only
def test_the_rehearsal_passes():
    command = [ROOT / "ci" / "gpu", "--rehearse", "--only", "bits", "benchmark"]
    done = subprocess.run(command, env=os.environ | {"PYTHON": sys.executable}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "bits passed, benchmark passed" in done.stdout
    assert "is left out of" not in done.stdout
    assert "chains' speed over plain CuPy's" in done.stdout


@pytest.mark.usefixtures("watch")
def test_it_needs_no_library_that_a_gpu_machine_usually_lacks():
    program = f"""
import sys, pytest
sys.modules.update(dict.fromkeys({ABSENT}))
status = pytest.main(["--collect-only", "-qq", "-m", "cupy", "--disable-plugin-autoload", "-p", "pytest_timeout"])
import benchmarks.gpu, ci.gpu_bits
sys.exit(status)
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.slow
def test_a_run_that_is_killed_has_shown_its_failures(tmp_path):
    (tmp_path / "test_two.py").write_text("import os\ndef test_first(): assert 1 == 2\ndef test_next(): os._exit(9)\n")
    command = [sys.executable, "-m", "pytest", "-q", *gpu.GOING_ON, tmp_path]
    environment = {name: value for name, value in os.environ.items() if name != "PYTEST_XDIST_WORKER"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 9 and "::test_first" in done.stdout and "assert 1 == 2" in done.stdout
