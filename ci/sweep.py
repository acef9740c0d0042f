"""Runs unary functions on all 2^32 float32 inputs, checks their bounds, and writes docs/accuracy.md."""

import argparse
import json
import math
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from llvmlite import binding
from tqdm import tqdm

import actkit
from reference import samples
from reference.catalog import BY_NAME, UNARY
from reference.formulas import FLOAT64
from tests.machines import Machine, cpu_has_fma

RECORDS = Path(__file__).parents[1] / "docs" / "accuracy.json"
TASK = 1 << 24  # inputs handed to a process at a time
BLOCK = 1 << 16  # inputs whose arrays fit in the L2 cache together
SMALLEST_NORMAL = 2.0**-126
MARGIN = 1e-4  # by which a new record must beat the old one
HOST = Machine(run=None, fma=cpu_has_fma())


class Findings(NamedTuple):
    worst: tuple = (0.0, 0.0)  # the greatest error and its input; a share of the bound, where that varies
    step: tuple = (0.0, 0.0)  # the greatest step against monotonicity in ULP, and its input
    outside: int = 0  # results outside the function's range

    def merge(self, other):
        worst = other.worst if other.worst[0] > self.worst[0] else self.worst
        step = other.step if other.step[0] > self.step[0] else self.step
        return Findings(worst, step, self.outside + other.outside)


def ulp_of(function, true):
    """Traceable code has no frexp, so the leading power of two is found by rounding (Rump's method)."""
    if function.bound.absolute:
        return 2.0**-23
    scaled = np.maximum(abs(true), SMALLEST_NORMAL) * (2.0**29 + 2.0**-23)
    return scaled - scaled * (1 - 2.0**-53)


def step_back(function, x, y, previous_y):
    rise = np.where(x < 0, previous_y - y, y - previous_y)  # consecutive bit patterns move away from zero
    step = 0.0
    for low, high, direction in function.monotone:
        step = np.where((x > low) & (x <= high), -direction * rise, step)
    return step


def is_outside(function, y):
    return (y < function.range[0]) | (y > function.range[1])


@cache
def screen_of(function):
    """One fused float64 pass that flags each result which is wrong outright or sets a new record."""
    bound, spare = function.bound, not cpu_has_fma()

    @actkit.kernel
    def screen(x, y, previous_y, error_limit, step_limit):
        true = function.evaluate(FLOAT64, x)
        ulp = ulp_of(function, true)
        error_limit = ulp * (error_limit * (bound.at(x) + spare) if bound.argument else error_limit)
        step_limit = ulp * step_limit
        distance, step = abs(y - true), step_back(function, x, y, previous_y)
        close, steps_back = distance <= error_limit, step > step_limit
        if bound.floored:
            close, steps_back = close | (distance < SMALLEST_NORMAL), steps_back & (step >= SMALLEST_NORMAL)
        overflows = (abs(true) >= 2.0**128) & (y == np.copysign(np.inf, true))
        right = (close & (y * true >= 0)) | overflows | (np.isnan(y) & np.isnan(true))
        return (~right | steps_back | is_outside(function, y)) & ~(abs(x) > function.reach)

    return screen


@np.errstate(all="ignore")
def measure(function, x, y, previous_y):
    """The slow, plain measurement, with NumPy's and SciPy's references."""
    true = function.reference(x)
    errors, allowed = HOST.judge(function.bound, x, y, true)
    if function.bound.argument:
        errors = np.where(errors > 0, errors / allowed, 0.0)
    steps = step_back(function, x, y.astype(np.float64), previous_y) * np.ones(len(x))
    steps = np.where(steps >= SMALLEST_NORMAL * function.bound.floored, steps / ulp_of(function, true), 0.0)

    def peak(values):
        values = np.where((values > 0) & ~(abs(x) > function.reach), values, 0.0)
        return float(values.max()), float(x[values.argmax()])

    return Findings(peak(errors), peak(steps), int(np.count_nonzero(is_outside(function, y))))


def results_of(function, x):
    return function.kernel(x, out=np.empty_like(x), **function.keywords)


def sweep_task(name, stride, known, start):
    """Inputs from number `start` on, where input k has the bits of k * stride. `known` holds the records to beat."""
    function, count = BY_NAME[name], min(TASK, math.ceil(2**32 / stride) - start)
    kernel, screen = partial(function.kernel, **function.keywords), screen_of(function)
    # Each block begins with the last input of the one before, so that no step is missed.
    bits = (np.arange(start - 1, start + BLOCK) * stride).astype(np.uint32)
    x, y, flags = bits.view(np.float32), np.empty(BLOCK + 1, np.float32), np.empty(BLOCK, bool)
    arrays = x[1:], y[1:], y[:-1]
    error_limit, step_limit = np.zeros(1), np.zeros(1)  # as float64 arrays, they make the screen work in float64
    allowed = 1 if function.bound.argument else function.bound.ulp

    findings = known
    for done in range(0, count, BLOCK):
        kernel(x, out=y)
        if start == done == 0:
            y[0] = np.nan  # nothing comes before the first input
        # The margin keeps ties from flooding the slow path, but never hides an error beyond the bound.
        worst = findings.worst[0]
        error_limit[0] = min(worst + MARGIN, allowed) if worst <= allowed else worst + MARGIN
        step_limit[0] = findings.step[0] + MARGIN
        flagged = screen(*arrays, error_limit, step_limit, out=flags)[: count - done]
        if flagged.any():
            places = np.flatnonzero(flagged)
            findings = findings.merge(measure(function, *(array[places] for array in arrays)))
        bits += np.uint32(BLOCK * stride % 2**32)
    return findings


def sweep(pool, function, stride, progress):
    # A coarse sample sets the first records. Without it, a slowly growing error would set one at every input.
    x = samples.every_nth_float32(stride * math.ceil(32771 / stride))
    findings = known = Findings(measure(function, x, results_of(function, x), np.nan).worst)
    total = math.ceil(2**32 / stride)
    starts = range(0, total, TASK)
    for start, found in zip(starts, pool.map(partial(sweep_task, function.name, stride, known), starts)):
        findings = findings.merge(found)
        progress.update(min(TASK, total - start))
    return findings


@cache
def fast_screen_of(function):
    """The greatest share of the fast bound in a block, from one fused float64 pass."""
    return actkit.kernel(lambda x, y: function.fast_share(x, y, function.evaluate(FLOAT64, x)).max(axis=None))


@np.errstate(all="ignore")
def fast_task(name, stride, start):
    """The greatest share of the fast bound, and its input. The worst block is measured again with NumPy and SciPy."""
    function, stop = BY_NAME[name], min(start + TASK, math.ceil(2**32 / stride))
    steps, screen = (np.arange(BLOCK) * stride).astype(np.uint32), fast_screen_of(function)

    def block(first):
        x = (steps[: stop - first] + np.uint32(first * stride % 2**32)).view(np.float32)
        return x, function.kernel(x, out=np.empty_like(x), precision="fast", **function.keywords)

    x, y = block(max(range(start, stop, BLOCK), key=lambda first: screen(*block(first), dtype="float64")))
    shares = function.fast_share(x, y, function.reference(x))
    return float(shares.max()), float(x[shares.argmax()])


def fast_record(pool, function, stride, progress):
    total, worst = math.ceil(2**32 / stride), (0.0, 0.0)
    starts = range(0, total, TASK)
    for start, found in zip(starts, pool.map(partial(fast_task, function.name, stride), starts)):
        worst = max(worst, found, key=lambda each: each[0])
        progress.update(min(TASK, total - start))
    return {"share": round(worst[0], 4), "input": worst[1], "holds": worst[0] <= 1, "stride": stride, "cpu": cpu_name()}


def cpu_name():
    return os.environ.get("ACTKIT_CPU") or binding.get_host_cpu_name()


def confirmed_record(function, findings, stride):
    """What the sweep found, with the worst error worked out again in mpmath."""
    found, worst = findings.worst
    x = np.float32([worst])
    judged = HOST.judge(function.bound, x, results_of(function, x), function.exact(x))
    error, allowed = (float(values[0]) for values in judged)
    if function.bound.argument:
        found *= allowed
    if abs(error - found) > 0.001 and min(error, found) <= allowed:
        raise SystemExit(f"{function.name}({worst!r}): the sweep measured {found} ULP, but mpmath gives {error}")
    return {
        "error": round(error, 4),
        "allowed": round(allowed, 4),
        "input": worst,
        "outside": findings.outside,
        "step": round(findings.step[0], 4),
        "step_input": findings.step[1],
        "holds": error <= allowed and not findings.outside,
        "stride": stride,
        "cpu": cpu_name(),
    }


def summary(name, record):
    line = "{name:20} {share:7.3f} of the bound at {input:.9g}"
    if "share" not in record:
        line = "{name:20} {error:7.3f} of {allowed:<6.4g} ULP at {input:<16.9g} {outside} outside the range, "
        line += "greatest step back {step:.3g} ULP at {step_input:.9g}"
    return line.format(name=name, **record) + ("" if record["holds"] else "  BROKEN")


def read_records():
    return json.loads(RECORDS.read_text()) if RECORDS.exists() else {}


def keep(name, record):
    """Stores a record, unless it would replace one from a finer sweep."""
    records = read_records()
    if record["stride"] <= records.get(name, record)["stride"]:
        records[name] = record
        names = [row.name + level for level in ("", "/fast") for row in UNARY]
        lines = (f'  "{each}": {json.dumps(records[each])}' for each in names if each in records)
        RECORDS.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def parse_arguments():
    names = [function.name for function in UNARY]
    parser = argparse.ArgumentParser(prog="ci/sweep", description=__doc__, epilog="Functions: " + ", ".join(names))
    parser.add_argument("functions", nargs="*", help="the functions to sweep (default: all)")
    parser.add_argument("--stride", type=int, default=1, help="take every n-th input; choose an odd n")
    parser.add_argument("--processes", type=int, default=actkit.get_num_threads())
    parser.add_argument("--fast", action="store_true", help='check the bound of precision="fast" instead')
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--no-write", action="store_true", help="only report; leave docs/ as it is")
    mode.add_argument("--page-only", action="store_true", help="sweep nothing; write the page from the stored results")
    arguments = parser.parse_args()
    if unknown := set(arguments.functions) - set(names):
        parser.error(f"no unary function is named {', '.join(sorted(unknown))}; choose from {', '.join(names)}")
    if not 1 <= arguments.stride <= 2**22 or arguments.processes < 1:
        parser.error("--stride must be from 1 to 2^22, and --processes at least 1")
    arguments.functions = [] if arguments.page_only else arguments.functions or names
    return arguments


def main():
    arguments = parse_arguments()
    total, broken = len(arguments.functions) * math.ceil(2**32 / arguments.stride), []
    pool = ProcessPoolExecutor(arguments.processes, multiprocessing.get_context("spawn"), actkit.set_num_threads, (1,))
    with (
        pool,
        tqdm(total=total, unit=" inputs", unit_scale=True, mininterval=0.5 if sys.stderr.isatty() else 60) as bar,
    ):
        for name in arguments.functions:
            bar.set_description(name, refresh=False)
            if arguments.fast:
                record, name = fast_record(pool, BY_NAME[name], arguments.stride, bar), f"{name}/fast"
            else:
                findings = sweep(pool, BY_NAME[name], arguments.stride, bar)
                record = confirmed_record(BY_NAME[name], findings, arguments.stride)
            bar.write(summary(name, record))
            broken += [] if record["holds"] else [name]
            if not arguments.no_write:
                keep(name, record)
    if not arguments.no_write:
        from ci import sweep_page  # it loads the peers, which the worker processes must not pay for

        sweep_page.write(read_records(), RECORDS.parent)
    if broken:
        raise SystemExit(f"broken bounds: {', '.join(broken)}")


if __name__ == "__main__":
    main()
