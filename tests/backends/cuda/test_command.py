"""`ci/gpu` still works, although no GPU is at hand to run it on."""

import contextlib
import os
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from benchmarks import gpu_cases
from ci import gpu

ROOT = Path(__file__).parents[3]


def rehearse(*words):
    command = [ROOT / "ci" / "gpu", "--rehearse", *words]
    done = subprocess.run(command, env=os.environ | {"PYTHON": sys.executable}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.usefixtures("watch")  # on host memory only
def test_the_rehearsal_passes_and_is_not_repeated(tmp_path):
    first, second = (rehearse("--only", "bits", "benchmark", "--results", tmp_path, "--resume") for _ in range(2))
    assert "bits passed, benchmark passed" in first and "is left out of" not in first
    assert "bits passed earlier" in second and "\nsigmoid/float32" in first and "\nsigmoid/float32" not in second
    for output in (first, second):
        assert re.search(r"speed over torch's, at least 1: \d+ of 9", output)
    assert (tmp_path / "log.txt").read_text() == first + second


def test_the_first_cases_exist_and_are_of_every_kind():
    assert {gpu_cases.BY_NAME[name].kind for name in gpu_cases.FIRST} == set(gpu_cases.KINDS)


@pytest.mark.usefixtures("watch")
def test_the_hosts_time_can_be_measured_without_a_gpu():
    environment = os.environ | {"ACTKIT_TEST_CUPY": "empty"}
    program = "from benchmarks import gpu_host as it; assert it.ratios(True, rounds=1).keys() >= it.TARGETS.keys()"
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, env=environment, check=True)


def with_dependencies(names):
    """Those of the packages that are installed, and all that they need."""
    found = set()
    while names:
        with contextlib.suppress(metadata.PackageNotFoundError):
            if (name := canonicalize_name(names.pop())) not in found:
                names += [Requirement(each).name for each in metadata.requires(name) or () if "extra ==" not in each]
                found.add(name)
    return found


@pytest.mark.usefixtures("watch")
def test_it_needs_only_the_packages_that_it_names():
    named = with_dependencies(["actkit", "torch", *gpu.SMALL.values(), *gpu.COMPILED.values()])
    packages = metadata.packages_distributions()
    absent = [module for module in packages if named.isdisjoint(map(canonicalize_name, packages[module]))]
    program = f"""
import os, sys
sys.modules.update(dict.fromkeys(name for name in {absent} if name not in sys.modules and not os.path.exists(name)))
import pytest
status = pytest.main(["--collect-only", "-qq", "-m", "cupy", "--disable-plugin-autoload", "-p", "pytest_timeout"])
import benchmarks.gpu, ci.gpu_bits
sys.exit(status)
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.slow
def test_a_run_that_is_killed_has_shown_its_failures_and_can_be_resumed(tmp_path):
    tests = "def test_a(): print('ran a')\ndef test_b(): assert 1 == 2\ndef test_c(): os._exit(9)\n"
    (tmp_path / "test_three.py").write_text("import os\n" + tests)
    (passed := tmp_path / "passed.txt").touch()
    command = [sys.executable, "-u", "-m", "pytest", "-qs", *gpu.GOING_ON, tmp_path]
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTEST", gpu.PASSED))}
    for is_first in (True, False):
        done = subprocess.run(command, cwd=ROOT, env=environment | {gpu.PASSED: passed}, capture_output=True, text=True)
        assert done.returncode == 9 and "::test_b" in done.stdout and "assert 1 == 2" in done.stdout
        assert ("ran a" in done.stdout) == is_first
