"""Runs cases in a process of their own, which is the only way to hold every library to a thread count."""

import gc
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from benchmarks import footprint, suites
from benchmarks.peers import avx2
from benchmarks.timing import Unsupported, measure

THREAD_VARIABLES = [f"{pool}_NUM_THREADS" for pool in ("ACTKIT", "OMP", "MKL", "OPENBLAS", "NUMBA", "NUMEXPR")]
THREAD_VARIABLES += ["NUMEXPR_MAX_THREADS", "NPROC"]  # JAX follows the affinity, or where there is none, NPROC


def run_in_process(jobs, threads, rounds):
    """Yields a row for each (case, contestants), from a process that can use only `threads` cores."""

    def pin():
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])

    settings = dict.fromkeys(THREAD_VARIABLES, str(threads)) | {"JAX_PLATFORMS": "cpu"} | avx2.switches(os.environ)
    settings["ACTKIT_CACHE"] = "off"  # a first call is timed with its compiling
    with subprocess.Popen(
        [sys.executable, "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        cwd=Path(__file__).parent.parent,
        env=os.environ | settings,
        preexec_fn=pin if hasattr(os, "sched_setaffinity") else None,
    ) as process:
        with process.stdin:
            json.dump([jobs, rounds], process.stdin)
        yield from map(json.loads, process.stdout)
    if process.returncode:
        raise SystemExit(f"The benchmark's process ended with status {process.returncode}.")


@np.errstate(all="ignore")
def run_case(case, contestants, rounds):
    try:
        if not contestants:
            return case._asdict() | getattr(footprint, case.suite)(case)
        problem = case.problem()
    except Unsupported as lack:
        return case._asdict() | {"skipped": {"all": str(lack)}}
    results, skipped = measure(problem, contestants, rounds)
    return case._asdict() | {"bytes": problem.traffic, "results": results, "skipped": skipped}


def main():
    jobs, rounds = json.load(sys.stdin)
    with os.fdopen(os.dup(1), "w") as rows:
        os.dup2(2, 1)  # whatever a library prints must not land among the rows
        for case, contestants in jobs:
            print(json.dumps(run_case(suites.Case(*case), contestants, rounds)), file=rows, flush=True)
            gc.collect(1)


if __name__ == "__main__":
    main()
