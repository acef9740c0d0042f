"""Predict the speed of actkit's GPU kernels on an H100 from their machine code. A * marks a miss of the target."""

import argparse
import json
import multiprocessing
import os
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

from benchmarks import gpu_cases
from benchmarks.prediction import machine_code, report
from benchmarks.prediction.predict import WrongResult, predict
from benchmarks.prediction.threads import InterpreterError
from tests import cuda
from tests.cuda import compilers

ELEMENTS = 1 << 20  # enough for several blocks on each multiprocessor


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.prediction", description=__doc__)
    words = "a case's name, or parts of names: `gelu softmax 768 float16` gives gelu/float16 and softmax/768/float16"
    parser.add_argument("words", nargs="*", help=words)
    parser.add_argument("--trace", action="store_true", help="print the instructions that one case runs")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures there")
    parser.add_argument("--jobs", type=int, default=1, help="processes to use (default: 1)")
    parser.add_argument("--elements", type=int, default=ELEMENTS, help="the arrays' size (default: %(default)s)")
    options = parser.parse_intermixed_args()
    try:
        options.names = [case.name for case in gpu_cases.select(options.words)]
    except ValueError as error:
        parser.error(str(error))
    if options.trace and len(options.names) > 1:
        parser.error(f"--trace takes one case, not {len(options.names)}, such as {options.names[0]}")
    if min(options.jobs, options.elements) < 1:
        parser.error("--jobs and --elements must be positive")
    return options


def load_cupy():
    """On host memory even beside a GPU, because the interpreter reads the arrays."""
    os.environ["ACTKIT_TEST_CUPY"] = "host"
    try:
        return cuda.load()
    except pytest.skip.Exception as reason:
        sys.exit(str(reason))


def attempt(name, elements, keep_runs):
    """The case's prediction, or the text of its error."""
    case = gpu_cases.BY_NAME[name]
    try:
        inputs = case.arrays(elements)
        prediction = predict(load_cupy(), case.call, inputs, case.call(*inputs))
    except (InterpreterError, WrongResult) as error:
        return str(error)
    except Exception:
        return traceback.format_exc()
    return prediction if keep_runs else replace(prediction, runs=[])


def outcomes(options):
    work = partial(attempt, elements=options.elements, keep_runs=options.trace)
    if options.jobs == 1:
        yield from map(work, options.names)
        return
    compilers.cache_folder()  # made now, so that the workers share it and this process removes it
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        yield from pool.map(work, options.names)


def figures(prediction):
    fields = {name: value for name, value in vars(prediction).items() if name != "runs"}
    derived = {"budget_used": prediction.budget_used, "busiest_pipe": prediction.busiest_pipe}
    return fields | derived | {"misses": report.misses(prediction)}


def main():
    options, predictions, failures = parse_options(), {}, {}
    load_cupy()
    if not machine_code.nvdisasm():
        sys.exit(machine_code.NO_NVDISASM)
    print(report.HEADING)
    for outcome, name in zip(outcomes(options), options.names):
        if isinstance(outcome, str):
            failures[name] = outcome
            print(f"{name:<30}FAILED: {outcome}", flush=True)
            continue
        predictions[name] = outcome
        print(report.line(name, outcome), flush=True)
        if options.trace:
            print(*report.trace(outcome), sep="\n")
    print(*report.targets(predictions, failures), sep="\n")
    if options.json:
        cases = {name: figures(prediction) for name, prediction in predictions.items()}
        options.json.write_text(json.dumps({"cases": cases, "failures": failures}, indent=1) + "\n")
    return 1 if failures else 0
