"""Run the CuPy tests on the GPU, compare its bits with the CPU's, and benchmark it, in under ten minutes.

Results go to a folder as they come, and `--resume` does whatever is missing there. Two further parts run only if they
are named: `memcheck` and `racecheck`, which need NVIDIA's compute-sanitizer.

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
from pathlib import Path

from ci.gpu_progress import PASSED

PARTS = ("tests", "bits", "benchmark")
SANITIZERS = ("memcheck", "racecheck")
# Between them, these have every kind of loop and of edge.
SANITIZED = ("tests/backends/cuda/test_rows.py", "tests/backends/test_layouts.py")
GOING_ON = ("--continue-on-collection-errors", "-p", "ci.gpu_progress", "--tb=short", "-W", "default")
# The package of each module. The small ones are pure Python, so one set of wheels serves any machine.
SMALL = {name: name.replace("_", "-") for name in ("array_api_compat", "platformdirs", "mpmath", "pytest")}
SMALL |= {"pytest_timeout": "pytest-timeout", "xdist": "pytest-xdist"}
COMPILED = {"cupy": "cupy-cuda13x", **{name: name for name in ("numpy", "scipy", "llvmlite", "ml_dtypes")}}
CHECKS_SHARE = 0.45  # of the time, if the benchmark follows
LAST_ROUND_SECONDS = 40  # the benchmark needs this long to finish the cases that it has started


def wheel_commands(packages, version=""):
    names = " ".join(packages)
    return (
        f"On a machine with a network, run\n  pip download --only-binary :all: {version}--dest build/wheels {names}\n"
        f"Bring that folder, and run\n  pip install --no-index --find-links build/wheels {names}"
    )


def command(part, options, deadline):
    python, rehearse = [sys.executable, "-u", "-m"], ["--rehearse"] * options.rehearse
    pytest = [*python, "pytest", "-q", "-m", "cupy", *GOING_ON]
    if part in SANITIZERS:
        sanitizer = ["env", "ACTKIT_TEST_CUPY_POOL=off", "compute-sanitizer", "--tool", part, "--error-exitcode", "1"]
        return [*sanitizer, *pytest, *SANITIZED]
    if part == "bits":
        return [*python, "ci.gpu_bits", *rehearse]
    if part == "benchmark":
        seconds, record = str(deadline - time.monotonic() - LAST_ROUND_SECONDS), options.results / "benchmark.jsonl"
        return [*python, "benchmarks.gpu", *rehearse, *options.cases, "--seconds", seconds, "--record", record]
    workers = ["-n", "logical", "--maxprocesses", "14", "--dist", "worksteal"]
    selection = ["tests/backends/cuda/test_harness.py"] if rehearse else workers
    return ["env", f"{PASSED}={options.results / 'passed.txt'}", *pytest, *selection]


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


def run(options):
    """Each part's verdict. The file of the tests that have passed also lists the checks that have, as a whole."""
    passed, record = options.results / "passed.txt", options.results / "benchmark.jsonl"
    if not options.resume and set(options.only) != {"benchmark"}:
        passed.unlink(missing_ok=True)
    if not options.resume and "benchmark" in options.only and not options.cases:
        record.unlink(missing_ok=True)
    passed.touch()
    start, earlier = time.monotonic(), passed.read_text().splitlines()
    checks = [part for part in options.only if part != "benchmark" and part not in earlier]
    verdicts = run_together(
        checks, options, start + options.seconds * (CHECKS_SHARE if "benchmark" in options.only else 1)
    )
    with passed.open("a") as file:
        file.writelines(f"{part}\n" for part, verdict in verdicts.items() if verdict == "passed")
    if "benchmark" in options.only:  # alone, so that nothing disturbs it
        verdicts |= run_together(["benchmark"], options, start + options.seconds)
    return {part: verdicts.get(part, "passed earlier") for part in options.only}


@contextlib.contextmanager
def logged(path):
    """Append to a file all that this process and its children print."""
    saved = os.dup(1), os.dup(2)
    with subprocess.Popen(["tee", "-a", path], stdin=subprocess.PIPE) as tee:
        try:
            for descriptor in (1, 2):
                os.dup2(tee.stdin.fileno(), descriptor)
            yield
        finally:
            for descriptor, original in enumerate(saved, 1):
                os.dup2(original, descriptor)


def check_machine(options):
    """Stop at once, with the remedy, if this machine cannot run what is asked for."""
    if missing := [package for name, package in (SMALL | COMPILED).items() if not importlib.util.find_spec(name)]:
        version = "--python-version {}.{} ".format(*sys.version_info)
        sys.exit(f"{sys.executable} lacks {', '.join(missing)}; or set PYTHON. {wheel_commands(missing, version)}")
    if set(SANITIZERS) & set(options.only) and not shutil.which("compute-sanitizer"):
        sys.exit("compute-sanitizer is not on the PATH; it comes with the CUDA toolkit")

    from benchmarks import gpu_cases
    from tests.backends.cuda import compilers, has_gpu

    try:
        gpu_cases.select(options.cases)
    except ValueError as error:
        sys.exit(f"--cases: {error}")
    if not options.rehearse and not has_gpu():
        sys.exit("There is no GPU here. `ci/gpu --rehearse` tries this command on host memory.")
    compilers.cache_folder()  # made now, so that the parts share it


def main():
    parser = argparse.ArgumentParser(prog="ci/gpu", description=__doc__)
    parser.add_argument("--wheels", action="store_true", help="say what a machine with no network needs, and stop")
    parser.add_argument("--rehearse", action="store_true", help="a few small cases on host memory, without a GPU")
    parser.add_argument("--only", nargs="+", choices=PARTS + SANITIZERS, default=PARTS, help="run only these parts")
    parser.add_argument("--cases", nargs="+", default=[], metavar="WORD", help="time only these, as in `softmax 768`")
    parser.add_argument("--seconds", type=float, default=570, help="stop after this long (default: 570)")
    parser.add_argument("--results", type=Path, metavar="FOLDER", help="for the log and the times (default: build/gpu)")
    parser.add_argument("--resume", action="store_true", help="leave out what has passed or been timed there")
    options = parser.parse_args()
    if options.wheels:
        print(wheel_commands(SMALL.values()))
        print(f"The machine also needs {', '.join(COMPILED.values())}, and for the peers torch with CUDA.")
        return
    check_machine(options)
    os.environ |= {"ACTKIT_TEST_CUPY": "host" if options.rehearse else "gpu", "ACTKIT_CACHE": "off"}
    options.results = (options.results or Path("build", "gpu-rehearsal" if options.rehearse else "gpu")).resolve()
    options.results.mkdir(parents=True, exist_ok=True)
    with logged(options.results / "log.txt"):
        start, verdicts = time.monotonic(), run(options)
        summary = ", ".join(f"{part} {verdict}" for part, verdict in verdicts.items())
        print(f"\n{summary}, in {time.monotonic() - start:.0f} s. The results are in {options.results}.", flush=True)
    sys.exit(not all(verdict.startswith("passed") for verdict in verdicts.values()))


if __name__ == "__main__":
    main()
