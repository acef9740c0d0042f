"""Run the CuPy tests on the GPU, compare its bits with the CPU's, and benchmark it, in under eight minutes.

Set PYTHON to choose the interpreter. The exit status says whether every result was right; speeds do not change it.
"""

import argparse
import contextlib
import importlib.util
import os
import signal
import subprocess
import sys
import time

PARTS = ("tests", "bits", "benchmark")
MODULES = {"bits": "ci.gpu_bits", "benchmark": "benchmarks.gpu"}
# A run that is stopped at its time limit prints no summary, so each failure is printed as it happens.
GOING_ON = ("--continue-on-collection-errors", "-p", "ci.failures_at_once", "--tb=short")
NEEDED = ("cupy", "numpy", "array_api_compat", "llvmlite", "ml_dtypes", "mpmath", "scipy", "pytest")
CHECK_SECONDS, TOTAL_SECONDS = 270, 465


def command(part, rehearse):
    if part != "tests":
        return [sys.executable, "-u", "-m", MODULES[part], *["--rehearse"] * rehearse]
    workers = ["-n", "auto", "--maxprocesses", "8", "--dist", "worksteal"] if importlib.util.find_spec("xdist") else []
    selection = ["tests/cuda/test_harness.py"] if rehearse else workers
    return [sys.executable, "-u", "-m", "pytest", "-q", "-m", "cupy", *GOING_ON, *selection]


def finish(process, deadline):
    try:
        return "passed" if process.wait(max(0, deadline - time.monotonic())) == 0 else "FAILED"
    except subprocess.TimeoutExpired:
        return "OUT OF TIME"


def run_together(parts, rehearse, deadline):
    processes = {part: subprocess.Popen(command(part, rehearse), start_new_session=True) for part in parts}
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
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="run only these parts")
    options = parser.parse_args()
    if missing := [name for name in NEEDED if not importlib.util.find_spec(name)]:
        sys.exit(f"{sys.executable} lacks {', '.join(missing)}: install them, or set PYTHON")

    from tests.cuda import compilers, has_gpu

    if not options.rehearse and not has_gpu():
        sys.exit("There is no GPU here. `ci/gpu --rehearse` tries this command on host memory.")
    os.environ["ACTKIT_TEST_CUPY"] = "host" if options.rehearse else "gpu"
    compilers.cache_folder()

    start, checks = time.monotonic(), [part for part in options.only if part != "benchmark"]
    verdicts = run_together(checks, options.rehearse, start + CHECK_SECONDS)
    if "benchmark" in options.only:  # alone, so that nothing disturbs it
        verdicts |= run_together(["benchmark"], options.rehearse, start + TOTAL_SECONDS)
    summary = ", ".join(f"{part} {verdict}" for part, verdict in verdicts.items())
    print(f"\n{summary}, in {time.monotonic() - start:.0f} s")
    sys.exit(any(verdict != "passed" for verdict in verdicts.values()))


if __name__ == "__main__":
    main()
