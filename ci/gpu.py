"""Run the CuPy tests on the GPU, compare its bits with the CPU's, and benchmark it, in under eight minutes.

Two further parts run only if they are named: `memcheck` and `racecheck`, which need NVIDIA's compute-sanitizer.

Set PYTHON to choose the interpreter. The exit status says whether every result was right; speeds do not change it.
"""

import argparse
import contextlib
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import time

PARTS = ("tests", "bits", "benchmark")
SANITIZERS = ("memcheck", "racecheck")
# Between them, these have every kind of loop and of edge.
SANITIZED = ("tests/backends/cuda/test_rows.py", "tests/backends/test_layouts.py")
MODULES = {"bits": "ci.gpu_bits", "benchmark": "benchmarks.gpu"}
# A run that is stopped at its time limit prints no summary, so each failure is printed as it happens.
GOING_ON = ("--continue-on-collection-errors", "-p", "ci.failures_at_once", "--tb=short", "-W", "default")
NEEDED = ("cupy", "numpy", "array_api_compat", "llvmlite", "platformdirs", "ml_dtypes", "mpmath", "scipy", "pytest")
PACKAGES = {"cupy": "cupy-cuda13x", "array_api_compat": "array-api-compat"}  # where the module has another name
CHECK_SECONDS, TOTAL_SECONDS = 270, 465
LAST_ROUND_SECONDS = 30  # the benchmark needs this long to finish the cases that it has started


def command(part, options, deadline):
    rehearse = options.rehearse
    if part in SANITIZERS:
        sanitizer = ["env", "ACTKIT_TEST_CUPY_POOL=off", "compute-sanitizer", "--tool", part, "--error-exitcode", "1"]
        return [*sanitizer, sys.executable, "-u", "-m", "pytest", "-q", "-m", "cupy", *GOING_ON, *SANITIZED]
    if part != "tests":
        seconds = str(deadline - time.monotonic() - LAST_ROUND_SECONDS)
        words = [*options.cases, "--seconds", seconds, "--record", options.record] if part == "benchmark" else []
        return [sys.executable, "-u", "-m", MODULES[part], *["--rehearse"] * rehearse, *words]
    workers = (
        ["-n", "logical", "--maxprocesses", "14", "--dist", "worksteal"] if importlib.util.find_spec("xdist") else []
    )
    selection = ["tests/backends/cuda/test_harness.py"] if rehearse else workers
    return [sys.executable, "-u", "-m", "pytest", "-q", "-m", "cupy", *GOING_ON, *selection]


def finish(process, deadline):
    try:
        return "passed" if process.wait(max(0, deadline - time.monotonic())) == 0 else "FAILED"
    except subprocess.TimeoutExpired:
        return "OUT OF TIME"


def run_together(parts, options, deadline):
    processes = {part: subprocess.Popen(command(part, options, deadline), start_new_session=True) for part in parts}
    try:
        return {part: finish(process, deadline) for part, process in processes.items()}
    finally:
        for process in processes.values():
            if process.poll() is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # with its workers


def main():
    parser = argparse.ArgumentParser(prog="ci/gpu", description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="a few small cases on host memory, without a GPU")
    parser.add_argument("--only", nargs="+", choices=PARTS + SANITIZERS, default=PARTS, help="run only these parts")
    parser.add_argument(
        "--cases", nargs="+", default=[], metavar="WORD", help="benchmark only these, as in `softmax 768`"
    )
    parser.add_argument("--record", default=os.devnull, metavar="FILE", help="write all the benchmark's times there")
    options = parser.parse_args()
    if missing := " ".join(PACKAGES.get(name, name) for name in NEEDED if not importlib.util.find_spec(name)):
        version = "{}.{}".format(*sys.version_info)
        sys.exit(
            f"{sys.executable} lacks {missing}: install that, or set PYTHON. If this machine has no network, run\n"
            f"  pip download --only-binary :all: --python-version {version} --dest wheels {missing}\n"
            f"on another, bring the folder, and run\n  pip install --no-index --find-links wheels {missing}"
        )

    if set(SANITIZERS) & set(options.only) and not shutil.which("compute-sanitizer"):
        sys.exit("compute-sanitizer is not on the PATH; it comes with the CUDA toolkit")

    from benchmarks import gpu_cases
    from tests.backends.cuda import compilers, has_gpu

    try:
        gpu_cases.select(options.cases)
    except ValueError as error:
        parser.error(str(error))
    if not options.rehearse and not has_gpu():
        sys.exit("There is no GPU here. `ci/gpu --rehearse` tries this command on host memory.")
    os.environ["ACTKIT_TEST_CUPY"] = "host" if options.rehearse else "gpu"
    os.environ["ACTKIT_CACHE"] = "off"
    compilers.cache_folder()

    start, checks = time.monotonic(), [part for part in options.only if part != "benchmark"]
    verdicts = run_together(checks, options, start + (CHECK_SECONDS if "benchmark" in options.only else TOTAL_SECONDS))
    if "benchmark" in options.only:  # alone, so that nothing disturbs it
        verdicts |= run_together(["benchmark"], options, start + TOTAL_SECONDS)
    summary = ", ".join(f"{part} {verdict}" for part, verdict in verdicts.items())
    print(f"\n{summary}, in {time.monotonic() - start:.0f} s")
    sys.exit(any(verdict != "passed" for verdict in verdicts.values()))


if __name__ == "__main__":
    main()
